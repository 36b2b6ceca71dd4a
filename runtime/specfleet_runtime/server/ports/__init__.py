"""Where requests come in and answers go out: HTTP, gRPC, and the port for probes."""
