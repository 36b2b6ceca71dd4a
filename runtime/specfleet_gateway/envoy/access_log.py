"""Turns the access log of Envoy's front listener into the gateway's.

Only that listener sees a request once and to its end: the router sees each attempt, and none of what Envoy refuses.
Envoy writes to a pipe, and not to the gateway's standard output, because a path may be a client's text, and because
Envoy would keep every line in memory while that output was blocked.
"""

import json
from http import HTTPStatus

from specfleet_protocol.grpc.replies import to_http_status
from specfleet_protocol.openai import TOKENIZER_INFO_PATH
from specfleet_protocol.request_id import REQUEST_ID_HEADER, take_or_make_request_id
from specfleet_protocol.wire import POST_PATHS
from specfleet_serving.observability.access_log import CANCELLED, AccessEntry, loggable_path

ROUTE_HEADER = "x-specfleet-route"  # The router says in this who answered.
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
    "attempts": "%UPSTREAM_REQUEST_ATTEMPT_COUNT%",
    "duration_ms": "%DURATION%",
    "first_byte_ms": "%COMMON_DURATION(DS_RX_BEG:DS_TX_BEG:ms)%",
    "bytes_received": "%BYTES_RECEIVED%",
    "bytes_sent": "%BYTES_SENT%",
}

_CLIENT_LEFT_FLAGS = {"DownstreamConnectionTermination", "DownstreamRemoteReset"}


def parse_envoy_line(line: bytes) -> AccessEntry:
    fields = json.loads(line.decode(errors="replace"), strict=False)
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
        error=_error(status, fields["flags"]),
        duration_ms=fields["duration_ms"],
        route=fields["route"],
        attempts=fields["attempts"],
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
