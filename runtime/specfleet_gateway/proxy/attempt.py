"""One attempt to get a response, or the rest of a stream, from one upstream."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from copy import deepcopy
from functools import cached_property
from http import HTTPStatus
from typing import Protocol

from opentelemetry.trace import Span, StatusCode

from specfleet_gateway.proxy.egress import Egress, UpstreamBroken, UpstreamResponse
from specfleet_gateway.proxy.request import RequestState
from specfleet_gateway.routing.upstream import Upstream
from specfleet_protocol.grpc import GENERATE_PATH
from specfleet_protocol.limits import MAX_BODY_BYTES
from specfleet_protocol.preamble import skip_preamble
from specfleet_protocol.resume.wire import CHECKPOINTS_HEADER, FINGERPRINT_HEADER, NONCE_HEADER, CheckpointReader
from specfleet_protocol.wire import starts_with_server_error
from specfleet_serving.observability.otlp import trace_headers

# This much of a response can be held back from the client. The rest of a longer one is passed on as it comes.
MAX_WITHHELD_BYTES = MAX_BODY_BYTES
SMALL_PART_BYTES = 2**14  # A part up to this size is soon gone, and is not counted against the budget.
_EVENT_ENDS = (b"\n\n", b"\n\r\n")


class AttemptListener(Protocol):
    """It is called in the attempt's own task, so it must neither wait nor raise."""

    def on_advance(self) -> None: ...

    def on_close(self) -> None: ...


class Attempt:
    """`advance` makes the request, and then reads the response a part at a time. Its owner must close it."""

    def __init__(self, egress: Egress, state: RequestState, upstream: Upstream, cut: "Attempt | None" = None) -> None:
        """`cut` is the attempt whose stream this one continues."""
        self.upstream = upstream
        self.data = b""  # the part that `advance` has read
        self.has_ended = False  # `data` is the last part.
        self.is_broken = False
        self.last_heard_at = time.monotonic()
        self.reader: CheckpointReader | None = None  # Only a stream that can be resumed has one.
        # Its upstream has fallen silent since it last sent this attempt anything.
        self.is_in_doubt = upstream.is_silent
        self.on_doubt: Callable[[], None] | None = None
        self.listener: AttemptListener | None = None

        self._egress = egress
        self._state = state
        self._response: UpstreamResponse | None = None
        self._starts_with_error = False
        self._withheld = bytearray()
        self._partial_event = bytearray()
        self._num_charged_bytes = 0
        self._is_continuation = cut is not None
        if cut:
            # The cut attempt may yet go on, so it keeps its own reader.
            self.reader = deepcopy(cut.reader)
            assert self.reader
            self.reader.restart()

        self._cleanup = ExitStack()
        self._cleanup.enter_context(upstream.track_request(self._doubt))
        self.span: Span = self._cleanup.enter_context(state.attempt_span(upstream))

    @property
    def response(self) -> UpstreamResponse:
        assert self._response
        return self._response

    @property
    def has_response_begun(self) -> bool:
        return self._response is not None

    @property
    def status(self) -> int:
        """A stream that starts with an error has the status that a plain response would have."""
        if self._starts_with_error:
            return int(HTTPStatus.INTERNAL_SERVER_ERROR)
        if self.is_stream and self.data:
            return self.response.http_status  # Whatever its trailers say comes after this data.
        return self.response.status

    @cached_property
    def is_event_stream(self) -> bool:
        return self.response.headers.get("content-type", "").lower().startswith("text/event-stream")

    @property
    def is_stream(self) -> bool:
        return self.is_event_stream or self._state.request.path == GENERATE_PATH

    @property
    def fingerprint(self) -> str | None:
        """Pods that have the same one can continue each other's streams."""
        return None if self.upstream.is_fallback else self.response.headers.get(FINGERPRINT_HEADER)

    async def advance(self) -> None:
        """Sets `data`, or else `is_broken`. Once the first part is read, it can be cancelled and called again."""
        self.data = b""
        try:
            if self._response:
                self.data = await self._read()
            else:
                await self._send()
                self.data = await self._read_start()
        except UpstreamBroken:
            self.is_broken = True
            # The request itself may have broken it, so only a health check marks the upstream as down.
            self.upstream.health_check_requested.set()
        self._charge()
        if self.listener:
            self.listener.on_advance()

    def mark_failed(self, reason: str) -> None:
        self.span.set_status(StatusCode.ERROR, reason)

    def close(self) -> None:
        if self.listener:
            self.listener.on_close()
        self._cleanup.close()
        self._state.hold(-self._num_charged_bytes)
        self._num_charged_bytes = 0

    async def _send(self) -> None:
        request = self._state.request
        headers = dict(trace_headers(self.span))
        if request.is_generation and not self.upstream.is_fallback:
            headers |= {NONCE_HEADER: self._state.nonce, CHECKPOINTS_HEADER: "1"}
        checkpoints = bytes(self.reader.checkpoints) if self.reader else b""
        self._response = await self._egress.send(self.upstream, request, headers, checkpoints)
        self._cleanup.callback(self._response.close)

        if not (self.fingerprint and self.is_stream):
            self.reader = None
        elif not self.reader:
            self.reader = CheckpointReader(request.is_grpc)

    async def _read_start(self) -> bytes:
        """Reads a stream up to its first token, and any other response whole. Until then it can be tried again."""
        if self._is_continuation and self.reader:
            return await self._read()

        while not self.has_ended and len(self._withheld) < MAX_WITHHELD_BYTES:
            part = await self._read()
            self._withheld += part
            if self.is_event_stream:
                part = skip_preamble(part)
                self._starts_with_error = starts_with_server_error(part)
            if part and self.is_stream:
                break
            self._charge()
        start = bytes(self._withheld)
        self._withheld.clear()
        return start

    async def _read(self) -> bytes:
        """Of a stream it returns only whole events, so that another pod's events, or an error, can follow them."""
        while True:
            chunk = await self.response.read()
            self.last_heard_at = time.monotonic()
            self.upstream.record_activity(self.last_heard_at)
            self.is_in_doubt = False
            if not chunk:
                return self._end()

            if self.reader:
                part = self.reader.feed(chunk)
            elif self.is_event_stream:
                part = self._take_whole_events(chunk)
            else:
                part = chunk
            if part:
                return part
            self._charge()

    def _end(self) -> bytes:
        """A pod hands its stream over by ending it with no last mark. Over gRPC, a refusal also ends it so."""
        if self.reader and not self.reader.is_complete:
            status = self.response.status
            is_refusal = HTTPStatus.BAD_REQUEST <= status < HTTPStatus.INTERNAL_SERVER_ERROR
            has_run_out_of_room = status == HTTPStatus.TOO_MANY_REQUESTS and self.reader.num_events > 0
            if has_run_out_of_room or not is_refusal:
                raise UpstreamBroken
        self.has_ended = True
        return bytes(self._partial_event)

    def _take_whole_events(self, chunk: bytes) -> bytes:
        buffer = self._partial_event
        search_start = max(len(buffer) - 2, 0)  # An event's end may begin in the chunk before.
        buffer += chunk
        end = 0
        for ending in _EVENT_ENDS:
            position = buffer.rfind(ending, search_start)
            if position >= 0:
                end = max(end, position + len(ending))
        events = bytes(buffer[:end])
        del buffer[:end]
        return events

    def _charge(self) -> None:
        """Counts what it holds against the memory budget."""
        num_bytes = len(self._withheld) + len(self._partial_event)
        if len(self.data) > SMALL_PART_BYTES:
            num_bytes += len(self.data)
        if self.reader:
            num_bytes += self.reader.num_bytes
        if self._response:
            num_bytes += self._response.num_buffered_bytes
        growth = num_bytes - self._num_charged_bytes
        self._num_charged_bytes = num_bytes
        self._state.hold(growth)

    def _doubt(self) -> None:
        self.is_in_doubt = True
        if self.on_doubt:
            self.on_doubt()
