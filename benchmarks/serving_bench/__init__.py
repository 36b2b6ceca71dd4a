"""The serving targets: what HTTP and gRPC cost, what a cached prefix saves, and how long a restart takes."""
