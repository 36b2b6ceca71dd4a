"""OpenAI's endpoints."""

import asyncio
import time
from contextlib import suppress
from http import HTTPStatus

from aiohttp import web
from aiohttp.typedefs import Handler
from pydantic_core import to_json

from specfleet_protocol.errors import RequestError, quoted
from specfleet_protocol.requests import MAX_BODY_BYTES, ChatRequest, CompletionRequest
from specfleet_protocol.responses import Json, Responses, error_body, model_card
from specfleet_runtime.server.generation import Generation
from specfleet_runtime.server.state import State

INLINE_BYTES = 2**16  # checking a larger body on the loop could delay other streams
ERROR_HEADERS = {
    HTTPStatus.UNAUTHORIZED: {"WWW-Authenticate": "Bearer"},
    HTTPStatus.TOO_MANY_REQUESTS: {"Retry-After": "1"},
    HTTPStatus.SERVICE_UNAVAILABLE: {"Retry-After": "1"},
}
STREAM_HEADERS = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
DONE = b"data: [DONE]\n\n"


class OpenAIApi:
    def __init__(self, state: State) -> None:
        self._state = state

    def routes(self) -> list[web.RouteDef]:
        return [
            web.post("/v1/completions", self._completion),
            web.post("/v1/chat/completions", self._chat),
            web.get("/v1/models", self._models),
            web.get("/v1/models/{name:.+}", self._model),
        ]

    @web.middleware
    async def errors(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            return await handler(request)
        except web.HTTPException as refusal:
            message = f"{refusal.reason}: {request.method} {quoted(request.path)}."
            allowed = {"Allow": refusal.headers["Allow"]} if "Allow" in refusal.headers else None
            return _json(error_body(RequestError(message)), refusal.status, allowed)
        except Exception as fault:
            error = self._state.explain(fault)
            return _json(error_body(error), error.status, ERROR_HEADERS.get(error.status))

    async def _models(self, _: web.Request) -> web.Response:
        return _json({"object": "list", "data": [self._card(name) for name in self._state.warm().names]})

    async def _model(self, request: web.Request) -> web.Response:
        return _json(self._card(request.match_info["name"]))

    def _card(self, name: str) -> Json:
        service = self._state.warm()
        return model_card(service.resolve(name), service.created, service.info.max_context)

    async def _completion(self, request: web.Request) -> web.StreamResponse:
        return await self._answer(request, CompletionRequest)

    async def _chat(self, request: web.Request) -> web.StreamResponse:
        return await self._answer(request, ChatRequest)

    async def _answer(self, http: web.Request, kind: type[CompletionRequest | ChatRequest]) -> web.StreamResponse:
        body = await _body(http)
        arrived = time.monotonic()  # after the upload, whose pace is the client's
        service = self._state.warm()
        request: CompletionRequest | ChatRequest
        request = kind.from_json(body) if len(body) <= INLINE_BYTES else await asyncio.to_thread(kind.from_json, body)
        responses = Responses(request, service.resolve(request.model))
        async with service.generate(request, arrived) as generation:
            if not request.stream:
                return _json(responses.whole(await generation.whole()))
            stream = web.StreamResponse(headers=STREAM_HEADERS)
            with suppress(ConnectionError):  # the client left
                await stream.prepare(http)
                await self._stream(stream, generation, responses)
            return stream

    async def _stream(self, stream: web.StreamResponse, generation: Generation, responses: Responses) -> None:
        try:
            async for delta in generation:
                events = b"".join(map(_event, responses.chunks(delta)))
                await (stream.write_eof(events + DONE) if delta.finish else stream.write(events))
        except ConnectionError:
            raise
        except Exception as fault:  # the status line has gone, so the error is an event
            await stream.write_eof(_event(error_body(self._state.explain(fault))) + DONE)


async def _body(request: web.Request) -> bytes:
    try:
        if (request.content_length or 0) <= MAX_BODY_BYTES:
            return await request.read()
    except web.HTTPRequestEntityTooLarge:
        pass  # chunked or compressed, so its size was not known
    except (web.RequestPayloadError, ConnectionError):
        raise RequestError("The body is cut short, or does not match its Content-Encoding.") from None
    raise RequestError(f"The body is over the limit of {MAX_BODY_BYTES} bytes.", HTTPStatus.REQUEST_ENTITY_TOO_LARGE)


def _event(body: Json) -> bytes:
    return b"data: " + to_json(body) + b"\n\n"


def _json(body: Json, status: int = 200, headers: dict[str, str] | None = None) -> web.Response:
    return web.Response(body=to_json(body), status=status, headers=headers, content_type="application/json")
