"""Where requests come in and answers go out: HTTP, gRPC, and the port for probes."""

QUIET_SECONDS = 1  # a kept-alive connection that has been silent for this long is taken to be idle
LAST_WRITE_SECONDS = 1  # for which a port that closes lets its handlers send their errors
