"""The router is Envoy's external processor. Each ext_proc stream is one attempt to send a request to one upstream.

An attempt authenticates the client, prepares the request (only the first time), chooses an upstream, forwards the
request, and waits for the first token. It then either relays the response or tells Envoy to retry. Nothing reaches the
client before that choice, and no request is retried after it.
"""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from http import HTTPStatus

import grpc
from opentelemetry.trace import Span, SpanKind, StatusCode, Tracer, set_span_in_context

from specfleet_gateway.envoy.access_log import ROUTE_HEADER
from specfleet_gateway.envoy.config import RETRY_HEADER
from specfleet_gateway.envoy.ext_proc import BodyTransform, ExtProcStream, ResponseStart, StreamClosed, StreamHandler
from specfleet_gateway.metrics import GatewayMetrics
from specfleet_gateway.proxy.outlier_detection import FirstTokenTimer
from specfleet_gateway.proxy.preprocessor import RequestPreprocessor, check_endpoint, request_path
from specfleet_gateway.proxy.retries import FailoverPolicy, RetryState, RetryStore
from specfleet_gateway.redaction import Restorer
from specfleet_gateway.routing.access import AccessControl
from specfleet_gateway.routing.route_table import RouteTable
from specfleet_protocol.errors import RequestError
from specfleet_serving.auth.api_keys import authorization_of
from specfleet_serving.observability.faults import internal_error
from specfleet_serving.observability.otlp import REQUEST_ID_ATTRIBUTE, extract_trace_context, trace_headers
from specfleet_serving.resources.memory_budget import MemoryLease

LOCAL_REPLY_ROUTE = "gateway"  # the route under which metrics count the router's own refusals

RelayResponse = Callable[[], Awaitable[None]]


@dataclass
class Router:
    route_table: RouteTable
    access: AccessControl
    preprocessor: RequestPreprocessor
    failover: FailoverPolicy
    retry_store: RetryStore
    min_lease_bytes: int
    metrics: GatewayMetrics
    tracer: Tracer
    local_handlers: Mapping[str, StreamHandler]  # for the paths that the gateway serves itself

    async def process(self, stream: ExtProcStream) -> bool:
        """Returns False if the call must fail. After an orderly end, Envoy would pass the rest on unrestored."""
        try:
            await stream.read_headers()
            await self._handle(stream)
        except StreamClosed:
            pass
        except grpc.aio.BaseError:
            raise  # The stream is gone, which is no fault of the gateway's.
        except Exception as fault:
            error = fault if isinstance(fault, RequestError) else internal_error(fault)
            if stream.has_response_begun:
                return False
            self.metrics.requests.labels(LOCAL_REPLY_ROUTE, int(error.status)).inc()
            await stream.send_error(error)
        return True

    async def _handle(self, stream: ExtProcStream) -> None:
        method = stream.headers[":method"]
        path = request_path(stream.headers)
        authorization = authorization_of(stream.headers)

        if path != "/health":
            self.access.authenticate(authorization, uses_model=method == "POST")
        if path in self.local_handlers:
            await self.local_handlers[path](stream)
            return
        check_endpoint(method, path)

        with self.retry_store.attempt(stream.retry_key, self.access.caller(authorization)) as lease:
            async with lease.evictable():
                lease.cover(self.min_lease_bytes)
                with ExitStack() as on_response_end:
                    relay_response = await self._attempt(stream, lease, on_response_end)
                    if relay_response:
                        self.retry_store.remove(stream.retry_key)
                        await relay_response()

    async def _attempt(
        self, stream: ExtProcStream, lease: MemoryLease, on_response_end: ExitStack
    ) -> RelayResponse | None:
        """Returns None if Envoy was told to retry.

        The caller does the relaying, so that no frame keeps the request's body alive during a long response.
        """
        with lease.waiting():
            body = await stream.read_body(on_growth=lease.cover)

        state = self.retry_store.get(stream.retry_key)
        parent = state.trace_context if state else extract_trace_context(stream.headers)
        span = self.tracer.start_span("route", parent, SpanKind.SERVER, {REQUEST_ID_ATTRIBUTE: stream.request_id})
        on_response_end.callback(span.end)

        try:
            if state is None:
                state = await self._admit(stream, body, lease, span)
            del body  # Only the prepared body is needed from here on.

            upstream = self.failover.choose_upstream(state)
            on_response_end.enter_context(upstream.track_request())
            await _forward(stream, state, span)
            response = await self._wait_for_response(stream, state)

            retry_reason = self.failover.resolve_attempt(state, response)
            if retry_reason:
                span.set_status(StatusCode.ERROR, retry_reason)
                await stream.send_local_reply(HTTPStatus.SERVICE_UNAVAILABLE, b"", {RETRY_HEADER: retry_reason})
                return None

            assert response
            return self._accept_response(stream, state, response, span)
        except RequestError as error:
            _set_span_status(span, error.status)
            raise

    async def _admit(self, stream: ExtProcStream, body: bytes, lease: MemoryLease, span: Span) -> RetryState:
        request = await self.preprocessor.prepare(stream.headers, body, lease)
        lease.mark_admitted()
        revision_name = self.route_table.next_revision() if request.is_generation else None
        state = RetryState(request, revision_name, set_span_in_context(span), lease)
        self.retry_store.add(stream.retry_key, state)
        return state

    async def _wait_for_response(self, stream: ExtProcStream, state: RetryState) -> ResponseStart | None:
        """Returns None if the health checker finds the upstream dead meanwhile, and another can be tried."""
        upstream = state.upstream
        deadline = asyncio.timeout(None)

        def fail_over() -> None:
            if self.failover.can_fail_over(state) and not deadline.expired():
                deadline.reschedule(0)

        upstream.failover_callbacks.add(fail_over)
        try:
            with FirstTokenTimer(self.route_table, self.metrics, upstream, state.request) as timer:
                async with deadline:
                    response = await stream.read_response_start()
                timer.record_response(response.status)
                return response
        except TimeoutError:
            return None
        finally:
            upstream.failover_callbacks.discard(fail_over)

    def _accept_response(
        self, stream: ExtProcStream, state: RetryState, response: ResponseStart, span: Span
    ) -> RelayResponse:
        upstream = state.upstream
        _set_span_status(span, response.status)
        self.metrics.requests.labels(upstream.route, response.status).inc()

        restore = None
        if state.request.placeholder_values:
            restorer = Restorer(state.request.path, state.request.placeholder_values, response.headers)
            restore = _charge_to_lease(restorer.feed, state.lease)
        return partial(
            stream.relay_response,
            response,
            extra_headers={ROUTE_HEADER: upstream.route},
            transform=restore,
            on_message=upstream.record_activity,
        )


async def _forward(stream: ExtProcStream, state: RetryState, span: Span) -> None:
    upstream = state.upstream
    span.set_attributes(
        {
            "specfleet.route": upstream.route,
            "server.address": upstream.host,
            "server.port": upstream.port,
            "http.request.resend_count": len(state.tried) - 1,
        }
    )
    headers, body = await state.request.for_upstream(upstream)
    await stream.forward_request(headers | trace_headers(span), body)


def _charge_to_lease(restore: BodyTransform, lease: MemoryLease) -> BodyTransform:
    """The restorer buffers the whole of a response that is not streamed, so what it holds counts against the budget."""
    size_before = lease.size

    def charge_and_restore(chunk: bytes, is_last: bool) -> bytes:
        lease.grow(len(chunk))
        restored = restore(chunk, is_last)
        if restored and not is_last:
            lease.resize(size_before)
        return restored

    return charge_and_restore


def _set_span_status(span: Span, status: int) -> None:
    span.set_attribute("http.response.status_code", int(status))
    if status >= HTTPStatus.INTERNAL_SERVER_ERROR:
        span.set_status(StatusCode.ERROR)
