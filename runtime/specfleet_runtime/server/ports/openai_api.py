"""OpenAI's endpoints, and vLLM's two for tokens."""

import asyncio
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from http import HTTPStatus
from typing import TypeVar

from aiohttp import web
from aiohttp.typedefs import Handler
from pydantic_core import to_json

from specfleet_protocol.answers import Delta, Usage
from specfleet_protocol.body import fields_of
from specfleet_protocol.errors import RequestError, quoted
from specfleet_protocol.offload import parsed
from specfleet_protocol.openapi import document
from specfleet_protocol.requests import (
    MAX_BODY_BYTES,
    UPLOAD_SECONDS,
    ChatRequest,
    CompletionRequest,
    Detokenize,
    body_too_large,
    tokenize_request,
)
from specfleet_protocol.responses import ERROR_HEADERS, Json, Responses, error_body, model_card
from specfleet_runtime.server.output.answers import Answers
from specfleet_runtime.server.ports.offload import shaped
from specfleet_runtime.server.state import State

SLICE_BYTES = 2**16  # the most that a client must take within the send timeout
STREAM_HEADERS = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
DONE = b"data: [DONE]\n\n"

T = TypeVar("T")


class OpenAIApi:
    def __init__(self, state: State) -> None:
        self._state = state

    def routes(self) -> list[web.RouteDef]:
        return [
            web.post("/v1/completions", self._completion),
            web.post("/v1/chat/completions", self._chat),
            web.post("/tokenize", self._tokenize),
            web.post("/detokenize", self._detokenize),
            web.get("/v1/models", self._models),
            web.get("/v1/models/{name:.+}", self._model),
            web.get("/openapi.json", self._openapi),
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

    async def _openapi(self, _: web.Request) -> web.Response:
        return _json(await asyncio.to_thread(document, self._state.warm().names))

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

    async def _tokenize(self, http: web.Request) -> web.StreamResponse:
        request = await _parse(await _body(http), tokenize_request)
        return await self._send(http, to_json(await self._state.warm().tokenize(request)))

    async def _detokenize(self, http: web.Request) -> web.StreamResponse:
        request = await _parse(await _body(http), Detokenize.from_fields)
        return await self._send(http, to_json(await self._state.warm().detokenize(request)))

    async def _answer(self, http: web.Request, kind: type[CompletionRequest | ChatRequest]) -> web.StreamResponse:
        body = await _body(http)
        arrived = time.monotonic()  # after the upload, whose pace is the client's
        service = self._state.warm()
        with service.recorder.exchange(kind is ChatRequest, http.headers, arrived) as exchange:
            request: CompletionRequest | ChatRequest = await _parse(body, kind.from_fields)
            caller = self._state.caller(http.headers.get("Authorization", ""))
            async with service.generate(request, caller, exchange) as answers:
                responses = Responses(request, exchange.model, service.spell)
                exchange.response_id = responses.id
                return await self._respond(http, answers, responses, request.stream)

    async def _respond(
        self, http: web.Request, answers: Answers, responses: Responses, streamed: bool
    ) -> web.StreamResponse:
        if not streamed:
            deltas, usage = await answers.whole()
            return await self._send(http, await shaped(lambda *a: to_json(responses.whole(*a)), deltas, usage))
        stream = web.StreamResponse(headers=STREAM_HEADERS)
        with suppress(ConnectionError):  # the client left
            await stream.prepare(http)
            await self._stream(http, stream, answers, responses)
        return stream

    async def _stream(
        self, http: web.Request, stream: web.StreamResponse, answers: Answers, responses: Responses
    ) -> None:
        def events(deltas: Sequence[Delta], usage: Usage | None) -> bytes:
            return b"".join(map(_event, responses.chunks(deltas, usage))) + (DONE if usage else b"")

        try:
            async for deltas, usage in answers:
                await self._write(http, stream, await shaped(events, deltas, usage), last=usage is not None)
        except ConnectionError:
            raise
        except Exception as fault:  # the status line has gone, so the error is an event
            await self._write(http, stream, _event(error_body(self._state.explain(fault))) + DONE, last=True)

    async def _send(self, http: web.Request, body: bytes) -> web.StreamResponse:
        if len(body) <= SLICE_BYTES:
            return web.Response(body=body, content_type="application/json")
        response = web.StreamResponse(headers={"Content-Type": "application/json", "Content-Length": str(len(body))})
        with suppress(ConnectionError):
            await response.prepare(http)
            await self._write(http, response, body, last=True)
        return response

    async def _write(self, http: web.Request, response: web.StreamResponse, data: bytes, last: bool) -> None:
        """A client that stops reading is cut off, or its answer would be held for as long as it liked."""
        try:
            for start in range(0, len(data), SLICE_BYTES):
                write = response.write_eof if last and start + SLICE_BYTES >= len(data) else response.write
                async with asyncio.timeout(self._state.send_timeout):
                    await write(data[start : start + SLICE_BYTES])
        except TimeoutError:
            if http.transport:
                http.transport.abort()
            raise ConnectionAbortedError from None


async def _parse(body: bytes, check: Callable[[Json], T]) -> T:
    return await parsed(len(body), lambda: check(fields_of(body)))


async def _body(request: web.Request) -> bytes:
    try:
        if (request.content_length or 0) <= MAX_BODY_BYTES:
            async with asyncio.timeout(UPLOAD_SECONDS):
                return await request.read()
    except TimeoutError:
        raise RequestError(f"The body did not arrive within {UPLOAD_SECONDS} s.", HTTPStatus.REQUEST_TIMEOUT) from None
    except web.HTTPRequestEntityTooLarge:
        pass  # chunked or compressed, so its size was not known
    except (web.RequestPayloadError, ConnectionError):
        raise RequestError("The body is cut short, or does not match its Content-Encoding.") from None
    raise body_too_large()


def _event(body: Json) -> bytes:
    return b"data: " + to_json(body) + b"\n\n"


def _json(body: Json, status: int = 200, headers: dict[str, str] | None = None) -> web.Response:
    return web.Response(body=to_json(body), status=status, headers=headers, content_type="application/json")
