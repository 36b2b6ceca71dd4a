"""What both ports do for a gateway that resumes streams: they read its headers, and mark each group of events."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from http import HTTPStatus
from typing import TypeVar

from specfleet_protocol.errors import RequestError
from specfleet_protocol.outputs import CompletionDelta, Usage
from specfleet_protocol.request import GenerationRequest
from specfleet_protocol.resume.checkpoints import NONCE_BYTES, Checkpoint, Origin, decode_checkpoints, encode_checkpoint
from specfleet_protocol.resume.wire import (
    CHECKPOINTS_HEADER,
    CONTINUATION_HEADER,
    FINGERPRINT_HEADER,
    MAX_CHECKPOINT_BYTES,
    NONCE_HEADER,
    MarkKind,
)
from specfleet_runtime.server.outputs.collector import OutputCollector
from specfleet_runtime.server.outputs.replay import request_digest
from specfleet_runtime.server.state import ServerState
from specfleet_serving.resources.memory_budget import MemoryLease
from specfleet_serving.resources.offload import run_parser

DECODED_BYTES_PER_BYTE = 24  # Checkpoints take up to this many times their size as objects.
_NONCE = re.compile(f"[0-9a-f]{{{2 * NONCE_BYTES}}}")
_SIZE = re.compile("[1-9][0-9]{0,8}")

Request = TypeVar("Request", bound=GenerationRequest)


def num_checkpoint_bytes(headers: Mapping[str, str]) -> int:
    """It is 0 unless the request is a continuation."""
    size = headers.get(CONTINUATION_HEADER)
    if size is None:
        return 0
    if not _SIZE.fullmatch(size) or int(size) > MAX_CHECKPOINT_BYTES:
        raise RequestError(f"The header {CONTINUATION_HEADER} must be a number from 1 to {MAX_CHECKPOINT_BYTES}.")
    return int(size)


async def with_resume_options(
    request: Request,
    headers: Mapping[str, str],
    checkpoint_data: bytes,
    fingerprint: str,
    lease: MemoryLease,
    *,
    is_stream: bool,
) -> Request:
    nonce = headers.get(NONCE_HEADER)
    if nonce is None and CONTINUATION_HEADER not in headers:
        return request
    if nonce is None or not _NONCE.fullmatch(nonce):
        raise RequestError(f"The header {NONCE_HEADER} must be {2 * NONCE_BYTES} lowercase hex digits.")

    writes_checkpoints = headers.get(CHECKPOINTS_HEADER) == "1" and is_stream
    options = replace(request.resume, nonce=nonce, writes_checkpoints=writes_checkpoints)
    if CONTINUATION_HEADER in headers:
        if not writes_checkpoints:
            raise RequestError(f"Only a stream with the header {CHECKPOINTS_HEADER} can be continued.")
        lease.grow(len(checkpoint_data) * DECODED_BYTES_PER_BYTE)
        checkpoints = await run_parser(len(checkpoint_data), lambda: decode_checkpoints(checkpoint_data, fingerprint))
        assert checkpoints[0].origin
        options = replace(options, checkpoints=checkpoints, created=checkpoints[0].origin.created)
    return replace(request, resume=options)


class StreamMarker:
    """Makes the marks of one stream. They are all empty unless the request has asked for checkpoints."""

    def __init__(
        self,
        state: ServerState,
        request: GenerationRequest,
        collector: OutputCollector,
        encode_mark: Callable[[MarkKind, bytes], bytes],
    ) -> None:
        options = request.resume
        fingerprint = state.require_service().fingerprint
        self.headers = {FINGERPRINT_HEADER: fingerprint} if options.writes_checkpoints else {}
        self._state = state
        self._is_enabled = options.writes_checkpoints
        self._encode_mark = encode_mark
        self._origin: Origin | None = None  # It goes with the next checkpoint.
        if options.writes_checkpoints and not options.checkpoints:
            self._origin = Origin(fingerprint, request_digest(collector.completions, options.nonce), options.created)

    def after_deltas(self, deltas: Sequence[CompletionDelta], usage: Usage | None) -> bytes:
        if not self._is_enabled:
            return b""
        if usage:
            return self._encode_mark(MarkKind.LAST, b"")
        checkpoint = Checkpoint(tuple(delta.progress for delta in deltas if delta.progress), self._origin)
        self._origin = None
        kind = MarkKind.LEAVING if self._state.stopping else MarkKind.MORE
        return self._encode_mark(kind, encode_checkpoint(checkpoint))

    def after_error(self, error: RequestError) -> bytes:
        """The server's own failure gets no mark, so the gateway drops its events and goes on elsewhere."""
        has_checkpoint = self._origin is None
        if error.status == HTTPStatus.TOO_MANY_REQUESTS and has_checkpoint:
            return b""  # Its memory is full, but another pod may have room for the rest.
        is_final = self._is_enabled and error.status < HTTPStatus.INTERNAL_SERVER_ERROR
        return self._encode_mark(MarkKind.LAST, b"") if is_final else b""
