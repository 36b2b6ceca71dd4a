"""The router takes a request from Envoy, and passes it to an upstream through Envoy again.

It authenticates the client, prepares the request, and tries upstreams until one gives a first token. Nothing reaches
the client before that. It then relays the response, which may move from pod to pod.
"""

import re
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass
from http import HTTPStatus

from opentelemetry.trace import Span, SpanKind, StatusCode, Tracer

from specfleet_gateway.envoy.access_log import ROUTE_HEADER, Outcomes, route_header_value
from specfleet_gateway.proxy.attempt import Attempt
from specfleet_gateway.proxy.client import CallHandler, ClientCall
from specfleet_gateway.proxy.preprocessor import RequestPreprocessor, check_endpoint, request_path
from specfleet_gateway.proxy.race import race
from specfleet_gateway.proxy.request import RequestState, is_plain_header
from specfleet_gateway.proxy.resumption import ResumingStream, StreamBroken
from specfleet_gateway.proxy.retries import Failover, Upstreams
from specfleet_gateway.redaction import Restorer
from specfleet_protocol.errors import RequestError
from specfleet_protocol.resume.wire import FINGERPRINT_HEADER, CheckpointReader, broken_stream_events
from specfleet_serving.auth.api_keys import authorization_of
from specfleet_serving.observability.faults import internal_error
from specfleet_serving.observability.otlp import REQUEST_ID_ATTRIBUTE, extract_trace_context
from specfleet_serving.resources.memory_budget import MemoryBudget, MemoryLease

LOCAL_REPLY_ROUTE = "gateway"  # the route under which metrics count the router's own refusals

_DROPPED_HEADERS = ("connection", "content-length", "keep-alive", "transfer-encoding", FINGERPRINT_HEADER)
_GRPC_METADATA = re.compile(r"grpc-(status|message|retry-pushback-ms)|x-[a-z0-9-]+(?<!-bin)")


@dataclass
class Router:
    upstreams: Upstreams
    preprocessor: RequestPreprocessor
    budget: MemoryBudget
    min_lease_bytes: int
    outcomes: Outcomes
    tracer: Tracer
    local_handlers: Mapping[str, CallHandler]  # for the paths that the gateway serves itself

    async def process(self, call: ClientCall) -> None:
        try:
            await self._handle(call)
        except Exception as fault:
            if not call.has_response_begun:
                error = _as_request_error(fault)
                self.upstreams.metrics.requests.labels(LOCAL_REPLY_ROUTE, int(error.status)).inc()
                await call.refuse(error)
            elif not isinstance(fault, ConnectionError):  # That says that the client has left.
                await call.break_off(_as_request_error(fault), None)

    async def _handle(self, call: ClientCall) -> None:
        method = call.headers[":method"]
        path = request_path(call.headers)
        authorization = authorization_of(call.headers)
        access = self.upstreams.access

        if path != "/health":
            access.authenticate(authorization, uses_model=method == "POST")
        if path in self.local_handlers:
            await self.local_handlers[path](call)
            return
        check_endpoint(method, path)

        async with self.budget.request(access.caller(authorization), self.min_lease_bytes) as lease:
            body = await call.read_body(lease)
            attributes = {REQUEST_ID_ATTRIBUTE: call.request_id}
            span = self.tracer.start_span("route", extract_trace_context(call.headers), SpanKind.SERVER, attributes)
            try:
                state = await self._admit(call, body, lease, span)
                del body  # Only the prepared body is needed from here on.
                attempt = await race(Failover(self.upstreams, state), self.upstreams.timeout_seconds)
                with closing(ResumingStream(self.upstreams, state, attempt)) as stream:
                    await self._respond(call, state, stream)
            except RequestError as error:
                _set_span_status(span, error.status)
                raise
            finally:
                span.end()

    async def _admit(self, call: ClientCall, body: bytes, lease: MemoryLease, span: Span) -> RequestState:
        request = await self.preprocessor.prepare(call.headers, body, lease)
        lease.mark_admitted()
        return RequestState(request, lease, self.outcomes.begin(call.request_key), self.tracer, span)

    async def _respond(self, call: ClientCall, state: RequestState, stream: ResumingStream) -> None:
        first = stream.attempt
        route = first.upstream.route
        _set_span_status(first.span, first.status)
        self.upstreams.metrics.requests.labels(route, first.status).inc()
        headers = _headers_for_client(first.response.headers, state.request.is_grpc)
        for name in first.response.trailers:
            headers.pop(name, None)  # A gRPC call that fails at once has only trailers, and they are sent as such.
        call.begin_response(first.response.http_status, headers | {ROUTE_HEADER: route_header_value(route)})

        try:
            async with state.lease.evictable():
                await _relay(call, state, stream)
        except ConnectionError:
            raise
        except Exception as fault:
            error = _as_request_error(fault)
            reason = error.reason if isinstance(error, StreamBroken) else "gateway"
            self.upstreams.metrics.streams_broken.labels(route, reason).inc()
            state.outcome.error = error.label
            stream.close()
            await call.break_off(error, _error_events(state.request.path, error, stream.attempt))


async def _relay(call: ClientCall, state: RequestState, stream: ResumingStream) -> None:
    """One restorer serves the whole response, so a placeholder is restored even if two pods each wrote a part of it."""
    request = state.request
    restorer = None
    if request.placeholder_values:
        restorer = Restorer(request.path, request.placeholder_values, stream.attempt.response.headers)

    while True:
        attempt = stream.attempt
        data = attempt.data
        if restorer:
            num_held_before = restorer.num_buffered_bytes
            data = restorer.feed(data, attempt.has_ended)
            if not attempt.has_ended:  # What it held in the end stays counted until the client has it.
                state.hold(restorer.num_buffered_bytes - num_held_before)
        if attempt.has_ended:
            await call.end_response(data, _headers_for_client(attempt.response.trailers, is_grpc=True))
            return
        if data:
            await call.write(data)
        await stream.advance_stream()


def _headers_for_client(headers: Mapping[str, str], is_grpc: bool) -> dict[str, str]:
    kept = {name: value for name, value in headers.items() if name not in _DROPPED_HEADERS and is_plain_header(value)}
    if is_grpc:
        return {name: value for name, value in kept.items() if _GRPC_METADATA.fullmatch(name)}
    return kept


def _error_events(path: str, error: RequestError, attempt: Attempt) -> bytes | None:
    if not attempt.is_event_stream:
        return None
    return broken_stream_events(path, error, attempt.reader or CheckpointReader(is_grpc=False))


def _as_request_error(fault: Exception) -> RequestError:
    return fault if isinstance(fault, RequestError) else internal_error(fault)


def _set_span_status(span: Span, status: int) -> None:
    span.set_attribute("http.response.status_code", int(status))
    if status >= HTTPStatus.INTERNAL_SERVER_ERROR:
        span.set_status(StatusCode.ERROR)
