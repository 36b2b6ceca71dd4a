"""Turns the access log of Envoy's front listener into the gateway's.

Only that listener sees what Envoy refuses, and when a response has left. The router adds what only it knows.
Envoy writes to a pipe, and not to the gateway's standard output, because a path may be a client's text, and because
Envoy would keep every line in memory while that output was blocked.
"""

import json
import string
from dataclasses import dataclass
from http import HTTPStatus
from urllib.parse import quote

from cachetools import FIFOCache

from specfleet_gateway.limits import MAX_CONNECTIONS
from specfleet_protocol.grpc.replies import to_http_status
from specfleet_protocol.openai import TOKENIZER_INFO_PATH
from specfleet_protocol.request_id import REQUEST_ID_HEADER, take_or_make_request_id
from specfleet_protocol.wire import POST_PATHS
from specfleet_serving.observability.access_log import CANCELLED, AccessEntry, loggable_path

ROUTE_HEADER = "x-specfleet-route"  # The router says in this who answered.
REQUEST_KEY_HEADER = "x-specfleet-request-key"  # Envoy sets it. Unlike a request's id, it is unique.
FLUSH_MILLISECONDS = 100

# A number after a colon is the length at which Envoy cuts the value.
ENVOY_LOG_FORMAT = {
    "start_time": "%START_TIME(%s.%3f)%",
    "request_id": f"%REQ({REQUEST_ID_HEADER}):256%",
    "method": "%REQ(:METHOD):16%",
    "path": "%REQ(:PATH):256%",
    "status": "%RESPONSE_CODE%",
    "grpc_status": "%GRPC_STATUS_NUMBER%",
    "flags": "%RESPONSE_FLAGS_LONG%",
    "route": f"%RESP({ROUTE_HEADER})%",
    "request_key": f"%REQ({REQUEST_KEY_HEADER}):64%",
    "duration_ms": "%DURATION%",
    "first_byte_ms": "%COMMON_DURATION(DS_RX_BEG:DS_TX_BEG:ms)%",
    "bytes_received": "%BYTES_RECEIVED%",
    "bytes_sent": "%BYTES_SENT%",
}

_CLIENT_LEFT_FLAGS = {"DownstreamConnectionTermination", "DownstreamRemoteReset"}


@dataclass
class Outcome:
    """What became of a request within the router."""

    attempts: int = 0
    resumes: int = 0
    error: str | None = None  # why a response that had begun was ended


class Outcomes:
    """Keeps each request's outcome until Envoy logs the request. A few never are, so their number is limited."""

    def __init__(self) -> None:
        self._by_key: FIFOCache[str, Outcome] = FIFOCache(MAX_CONNECTIONS)

    def begin(self, request_key: str) -> Outcome:
        outcome = Outcome()
        self._by_key[request_key] = outcome
        return outcome

    def take(self, request_key: str) -> Outcome:
        return self._by_key.pop(request_key, None) or Outcome()


def route_header_value(route: str) -> str:
    """gRPC's metadata must be ASCII."""
    return quote(route, safe=string.punctuation + " ")


def parse_envoy_line(line: bytes, outcomes: Outcomes) -> AccessEntry:
    fields = json.loads(line.decode(errors="replace"), strict=False)
    outcome = outcomes.take(fields["request_key"])
    status = fields["status"] or None
    if fields["grpc_status"]:
        status = to_http_status(fields["grpc_status"])

    path = (fields["path"] or "").partition("?")[0]
    return AccessEntry(
        # Envoy has not yet looked at the id of a request that it refuses as malformed.
        request_id=take_or_make_request_id(fields["request_id"]),
        method=fields["method"],
        path=loggable_path(path, (*POST_PATHS, TOKENIZER_INFO_PATH)),
        start_time=float(fields["start_time"]),
        status=status,
        error=outcome.error or _error(status, fields["flags"]),
        duration_ms=fields["duration_ms"],
        route=fields["route"],
        attempts=outcome.attempts,
        resumes=outcome.resumes or None,
        first_byte_ms=fields["first_byte_ms"],
        bytes_received=fields["bytes_received"],
        bytes_sent=fields["bytes_sent"],
    )


def _error(status: int | None, flags: str) -> str | None:
    """`flags` are Envoy's names for what went wrong with a connection, or a hyphen."""
    if _CLIENT_LEFT_FLAGS.intersection(flags.split(",")):
        return CANCELLED
    if flags != "-":
        return flags
    return str(int(status)) if status and status >= HTTPStatus.BAD_REQUEST else None
