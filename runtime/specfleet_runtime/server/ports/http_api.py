"""The routes of the HTTP API.

One handler serves every generation endpoint, through that endpoint's converters in `specfleet_protocol.endpoints`.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler
from pydantic_core import to_json

from specfleet_protocol.endpoints import GENERATION_ENDPOINTS, TOKENIZATION_ENDPOINTS, error_body
from specfleet_protocol.errors import RequestError, quoted
from specfleet_protocol.http_endpoint import ERROR_HEADERS, HttpEndpoint, Json, ResponseEncoder, TokenizationEndpoint
from specfleet_protocol.openai import DETOKENIZE_PATH, MODELS_PATH, TOKENIZER_INFO_PATH
from specfleet_protocol.openai.requests import parse_detokenize_request
from specfleet_protocol.openai.responses import detokenize_body, model_card
from specfleet_protocol.openapi import openapi_document
from specfleet_protocol.resume.wire import event_mark
from specfleet_runtime.server.outputs.collector import OutputCollector
from specfleet_runtime.server.ports.encoding import encode_outputs
from specfleet_runtime.server.ports.http_body import parse_body, read_body
from specfleet_runtime.server.ports.resuming import StreamMarker, num_checkpoint_bytes, with_resume_options
from specfleet_runtime.server.state import ServerState
from specfleet_runtime.server.telemetry.access import note_error
from specfleet_serving.auth.api_keys import authorization_of
from specfleet_serving.observability.access_log import CANCELLED
from specfleet_serving.resources.memory_budget import MemoryBudget, MemoryLease

REQUEST_BYTES = 2**17  # Any request takes this much memory, with what its connection may have left to send.
SLICE_BYTES = 2**16  # A client must read this much within each send timeout.
STREAM_HEADERS = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}

LeasedHandler = Callable[[web.Request, MemoryLease], Awaitable[web.StreamResponse]]


class HttpApi:
    def __init__(self, state: ServerState, budget: MemoryBudget) -> None:
        self._state = state
        self._budget = budget
        self._openapi_json: bytes | None = None
        self._openapi_lock = asyncio.Lock()

    def routes(self) -> list[web.RouteDef]:
        generation_routes = [
            web.post(path, self._with_lease(partial(self._generate, endpoint)))
            for path, endpoint in GENERATION_ENDPOINTS.items()
        ]
        tokenization_routes = [
            web.post(path, self._with_lease(partial(self._tokenize, endpoint)))
            for path, endpoint in TOKENIZATION_ENDPOINTS.items()
        ]
        return [
            *generation_routes,
            *tokenization_routes,
            web.post(DETOKENIZE_PATH, self._with_lease(self._detokenize)),
            web.get(TOKENIZER_INFO_PATH, self._with_lease(self._tokenizer_info)),
            web.get(MODELS_PATH, self._list_models),
            web.get(MODELS_PATH + "/{name:.+}", self._get_model),
            web.get("/openapi.json", self._openapi),
        ]

    @web.middleware
    async def error_middleware(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        """Gives an error the shape of its endpoint's API."""
        to_body = partial(error_body, request.path)
        try:
            return await handler(request)
        except web.HTTPException as routing_error:
            message = f"{routing_error.reason}: {request.method} {quoted(request.path)}."
            headers = {"Allow": routing_error.headers["Allow"]} if "Allow" in routing_error.headers else None
            note_error(str(routing_error.status))
            error = self._state.record_error(RequestError(message), is_generation=False)
            return _json_response(to_body(error), routing_error.status, headers)
        except Exception as fault:
            error = self._state.record_error(fault, is_generation=request.path in GENERATION_ENDPOINTS)
            return _json_response(to_body(error), error.status, ERROR_HEADERS.get(error.status))

    def _with_lease(self, handler: LeasedHandler) -> Handler:
        async def handle(http: web.Request) -> web.StreamResponse:
            async with self._budget.request(self._caller(http), REQUEST_BYTES) as lease:
                return await handler(http, lease)

        return handle

    def _caller(self, http: web.Request) -> bytes:
        """Handlers ask again after the upload, since the key may have been revoked meanwhile."""
        return self._state.caller(authorization_of(http.headers))

    async def _generate(self, endpoint: HttpEndpoint[Any], http: web.Request, lease: MemoryLease) -> web.StreamResponse:
        json_start = num_checkpoint_bytes(http.headers)  # A continuation's body begins with its checkpoints.
        body = await read_body(http, lease, extra_bytes=json_start)
        arrived = time.monotonic()  # The upload does not count, since its pace is the client's.
        service = self._state.require_service()
        with service.recorder.track(http.headers, arrived, is_chat=endpoint.is_chat) as record:
            request = await parse_body(body[json_start:], endpoint.parse_request, lease)
            request = await with_resume_options(
                request,
                http.headers,
                body[:json_start],
                service.fingerprint,
                lease,
                is_stream=request.streaming.enabled,
            )
            caller = self._caller(http)
            encoder = endpoint.make_encoder(request, service.resolve_model(request.model), service.token_bytes)
            async with service.generate(request, caller, record, encoder.skip_events) as collector:
                record.response_id = encoder.response_id
                if request.streaming.enabled:
                    marker = StreamMarker(self._state, request, collector, event_mark)
                    return await self._stream(http, collector, encoder, marker, lease)
                completions, usage = await collector.collect_all()
                return await self._send(http, await encode_outputs(encoder.encode_response, completions, usage), lease)

    async def _tokenize(
        self, endpoint: TokenizationEndpoint, http: web.Request, lease: MemoryLease
    ) -> web.StreamResponse:
        request = await parse_body(await read_body(http, lease), endpoint.parse_request, lease)
        caller = self._caller(http)
        body = to_json(endpoint.response_body(await self._state.require_service().tokenize(request, caller)))
        lease.grow(len(body))
        return await self._send(http, body, lease)

    async def _detokenize(self, http: web.Request, lease: MemoryLease) -> web.StreamResponse:
        request = await parse_body(await read_body(http, lease), parse_detokenize_request, lease)
        caller = self._caller(http)
        body = to_json(detokenize_body(await self._state.require_service().detokenize(request, caller)))
        lease.grow(len(body))
        return await self._send(http, body, lease)

    async def _tokenizer_info(self, http: web.Request, lease: MemoryLease) -> web.StreamResponse:
        body = to_json(self._state.require_service().tokenizer_info)
        lease.grow(len(body))
        return await self._send(http, body, lease)

    async def _list_models(self, _: web.Request) -> web.Response:
        cards = [self._model_card(name) for name in self._state.require_service().names]
        return _json_response({"object": "list", "data": cards})

    async def _get_model(self, http: web.Request) -> web.Response:
        return _json_response(self._model_card(http.match_info["name"]))

    def _model_card(self, name: str) -> Json:
        service = self._state.require_service()
        return model_card(service.resolve_model(name), service.created, service.info.max_context)

    async def _openapi(self, _: web.Request) -> web.Response:
        async with self._openapi_lock:
            if self._openapi_json is None:
                names = self._state.require_service().names
                self._openapi_json = to_json(await asyncio.to_thread(openapi_document, names))
        return web.Response(body=self._openapi_json, content_type="application/json")

    async def _stream(
        self,
        http: web.Request,
        collector: OutputCollector,
        encoder: ResponseEncoder,
        marker: StreamMarker,
        lease: MemoryLease,
    ) -> web.StreamResponse:
        response = web.StreamResponse(headers=STREAM_HEADERS | marker.headers)
        with _until_client_leaves():
            await response.prepare(http)
            try:
                async with lease.evictable():
                    async for deltas, usage in collector:
                        events = await encode_outputs(encoder.encode_events, deltas, usage)
                        events += marker.after_deltas(deltas, usage)
                        await self._write(http, response, events, lease, is_last=usage is not None)
            except ConnectionError:
                raise
            except Exception as fault:
                # The status line has been sent, so the error must be an event.
                error = self._state.record_error(fault, is_generation=True)
                events = encoder.encode_error_events(error) + marker.after_error(error)
                await self._write(http, response, events, lease, is_last=True)
        return response

    async def _send(self, http: web.Request, body: bytes, lease: MemoryLease) -> web.StreamResponse:
        if len(body) <= SLICE_BYTES:
            return web.Response(body=body, content_type="application/json")
        response = web.StreamResponse(headers={"Content-Type": "application/json", "Content-Length": str(len(body))})
        with _until_client_leaves():
            await response.prepare(http)
            await self._write(http, response, body, lease, is_last=True)
        return response

    async def _write(
        self, http: web.Request, response: web.StreamResponse, data: bytes, lease: MemoryLease, is_last: bool
    ) -> None:
        """A client that stops reading is cut off, or its output would be held for as long as it liked."""
        # A request that has been evicted holds no lease, so its last event cannot wait for the client.
        timeout_seconds = self._state.send_timeout if lease.size else 0
        try:
            with lease.waiting():
                for start in range(0, len(data), SLICE_BYTES):
                    end = start + SLICE_BYTES
                    write = response.write_eof if is_last and end >= len(data) else response.write
                    async with asyncio.timeout(timeout_seconds):
                        await write(data[start:end])
        except (TimeoutError, asyncio.CancelledError) as interruption:
            if http.transport:
                http.transport.abort()  # Nothing can follow half a write.
            if isinstance(interruption, TimeoutError):
                raise ConnectionAbortedError from None
            raise


@contextmanager
def _until_client_leaves() -> Iterator[None]:
    try:
        yield
    except ConnectionError:
        note_error(CANCELLED)


def _json_response(body: Json, status: int = 200, headers: dict[str, str] | None = None) -> web.Response:
    return web.Response(body=to_json(body), status=status, headers=headers, content_type="application/json")
