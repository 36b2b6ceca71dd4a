"""What a page of an allowed origin may do. A server and a gateway both answer browsers with these values."""

from specfleet_protocol.request_id import RESPONSE_ID_HEADERS

ALLOWED_METHODS = "GET, POST"
EXPOSED_HEADERS = ", ".join([*RESPONSE_ID_HEADERS, "retry-after"])
PREFLIGHT_MAX_AGE = "600"  # in seconds
