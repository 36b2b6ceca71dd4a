"""The servers to which Envoy passes clients' requests, on private Unix sockets. Each hands them to the router."""
