"""How many connections and requests a gateway takes, so that Envoy runs out of neither descriptors nor memory."""

from dataclasses import dataclass
from typing import Self

from specfleet_serving.transport.connections import raise_descriptor_limit

MAX_REQUESTS = 16_384
MAX_CONNECTIONS = 2 * MAX_REQUESTS
# Envoy lets no more through than these, in a request or in a response.
MAX_HEADER_BYTES = 2**16
MAX_HEADERS = 128
RESERVED_DESCRIPTORS = 128  # These are for Envoy's files, its listeners and its admin socket.
# Besides its client's connection, Envoy has three for a request: to the router, from it, and to the upstream.
DESCRIPTORS_PER_REQUEST = 3
MIN_REQUEST_BYTES = 2**16  # Envoy takes about this much for a request with no body.
ENVOY_BYTES_PER_BODY_BYTE = 3  # at most
ENVOY_CONNECTIONS_BYTES = 2**28  # for all its connections together


@dataclass(frozen=True)
class GatewayLimits:
    max_connections: int  # from clients
    max_requests: int  # in flight
    min_lease_bytes: int  # Any request counts as at least this much of the memory budget.
    envoy_heap_bytes: int  # Near this size, Envoy closes its idle connections early.

    @classmethod
    def for_this_process(cls, max_held_bytes: int) -> Self:
        """Call it before Envoy starts, so that Envoy inherits the raised limit on descriptors."""
        # Half of the descriptors are for clients' connections, and half for their requests.
        half_of_descriptors = (raise_descriptor_limit() - RESERVED_DESCRIPTORS) // 2
        max_requests = min(MAX_REQUESTS, half_of_descriptors // DESCRIPTORS_PER_REQUEST)
        # The memory budget must fill before Envoy's circuit breakers do, since they refuse whoever comes last.
        max_leases = max_requests * 3 // 4
        return cls(
            max_connections=min(MAX_CONNECTIONS, half_of_descriptors),
            max_requests=max_requests,
            min_lease_bytes=max(MIN_REQUEST_BYTES, max_held_bytes // max_leases),
            envoy_heap_bytes=ENVOY_BYTES_PER_BODY_BYTE * max_held_bytes + ENVOY_CONNECTIONS_BYTES,
        )
