"""The id by which one request is followed from its client, through a gateway, to a pod's log and span."""

import re
import uuid

REQUEST_ID_HEADER = "x-request-id"
# Anthropic's SDK reads the second.
RESPONSE_ID_HEADERS = (REQUEST_ID_HEADER, "request-id")
# Envoy applies the same pattern, so it must mean the same to RE2.
REQUEST_ID_PATTERN = "[!-~]+"
MAX_REQUEST_ID_LENGTH = 128
PROBE_ID_PREFIX = "probe-"
MIRROR_ID_PREFIX = "mirror-"

_VALID_ID = re.compile(REQUEST_ID_PATTERN)


def take_or_make_request_id(sent: str | None) -> str:
    """Keeps a client's id if it is short, visible ASCII. Such an id need not be unique, so nothing is keyed by it."""
    if sent and len(sent) <= MAX_REQUEST_ID_LENGTH and _VALID_ID.fullmatch(sent):
        return sent
    return str(uuid.uuid4())


def make_mirror_id(original_id: str) -> str:
    return f"{MIRROR_ID_PREFIX}{original_id}"[:MAX_REQUEST_ID_LENGTH]


def make_probe_id() -> str:
    return f"{PROBE_ID_PREFIX}{uuid.uuid4()}"
