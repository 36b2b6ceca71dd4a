"""One connection over HTTP or gRPC. Neither retries, and each reports only the errors that its library raises."""

import asyncio
import io
import json
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import aiohttp
import grpc

from soak.responses import ReceivedResponse
from specfleet_api.pod import GRPC_PORT, HTTP_PORT
from specfleet_checks.client import read_sse_events
from specfleet_protocol.v1 import inference_pb2 as pb
from specfleet_protocol.v1.inference_pb2_grpc import InferenceStub

HTTP_STATUSES = {grpc.StatusCode.INVALID_ARGUMENT: 400, grpc.StatusCode.NOT_FOUND: 404}
FINISH_REASONS = {pb.FINISH_REASON_STOP: "stop", pb.FINISH_REASON_LENGTH: "length"}
READ_BUFFER_BYTES = 256  # so that what a slow client has yet to read stays in the socket


@dataclass(frozen=True)
class SoakRequest:
    fields: dict[str, Any]
    raw_body: bytes | None = None  # is sent over HTTP in place of the fields
    is_streamed: bool = True  # Over gRPC it always is.
    read_pause_seconds: float = 0.0  # after each chunk
    stalls_upload: bool = False  # Over HTTP, only half of the body is ever sent.


# It fills in the response as chunks arrive, so that one that is cancelled shows what came before.
Send = Callable[[SoakRequest, ReceivedResponse], Coroutine[None, None, None]]


@asynccontextmanager
async def http_connection(host: str, port: int = HTTP_PORT) -> AsyncIterator[Send]:
    async with aiohttp.ClientSession(
        f"http://{host}:{port}",
        connector=aiohttp.TCPConnector(keepalive_timeout=4),
        headers={"Content-Type": "application/json"},
        timeout=aiohttp.ClientTimeout(sock_connect=20),
        read_bufsize=READ_BUFFER_BYTES,
    ) as session:
        yield partial(_send_http, session)


@asynccontextmanager
async def grpc_connection(host: str, port: int = GRPC_PORT) -> AsyncIterator[Send]:
    options = [("grpc.use_local_subchannel_pool", 1), ("grpc.enable_http_proxy", 0)]
    async with grpc.aio.insecure_channel(f"ipv4:{host}:{port}", options) as channel:
        yield partial(_send_grpc, InferenceStub(channel))


async def _send_http(session: aiohttp.ClientSession, request: SoakRequest, received: ReceivedResponse) -> None:
    path = "/v1/chat/completions" if "messages" in request.fields else "/v1/completions"
    body = _json_body(request) if request.raw_body is None else request.raw_body
    data = _first_half_only(body) if request.stalls_upload else io.BytesIO(body)
    try:
        async with session.post(path, data=data) as response:
            if not response.ok:
                received.error = f"{response.status} {await response.text()}"
                received.status = response.status
            elif request.is_streamed:
                async for event in read_sse_events(response):
                    _add_event(event, received)
                    await asyncio.sleep(request.read_pause_seconds)
            else:
                await asyncio.sleep(request.read_pause_seconds)
                _add_event(await response.json(), received)
    except aiohttp.ClientError as error:
        received.error = f"{type(error).__name__}: {error}"


def _json_body(request: SoakRequest) -> bytes:
    fields = dict(request.fields)
    if "messages" in fields and "logprobs" in fields:
        fields |= {"logprobs": True, "top_logprobs": fields["logprobs"]}
    if request.is_streamed:
        fields |= {"stream": True, "stream_options": {"include_usage": True}}
    return json.dumps(fields).encode()


async def _first_half_only(body: bytes) -> AsyncIterator[bytes]:
    yield body[: len(body) // 2]
    await asyncio.Future()


def _add_event(event: dict[str, Any], received: ReceivedResponse) -> None:
    """Takes a chunk or a whole response, of either the chat or the completions API."""
    if "error" in event:
        received.error = json.dumps(event["error"])
    if event.get("usage"):
        received.completion_tokens = event["usage"]["completion_tokens"]
    for choice in event.get("choices", ()):
        message = choice.get("delta") or choice.get("message") or {}
        text = choice.get("text") or message.get("content") or ""
        scores = choice.get("logprobs") or {}
        logprobs = scores.get("token_logprobs") or [token["logprob"] for token in scores.get("content") or ()]
        received.add(choice["index"], text, logprobs, choice.get("finish_reason"))
        received.token_ids += choice.get("token_ids") or ()


async def _send_grpc(stub: InferenceStub, request: SoakRequest, received: ReceivedResponse) -> None:
    call = stub.Generate(pb.GenerateRequest(**request.fields))
    try:
        async for chunk in call:
            logprobs = [token.logprob for token in chunk.logprobs]
            received.add(chunk.index, chunk.text, logprobs, FINISH_REASONS.get(chunk.finish_reason))
            received.token_ids += chunk.token_ids
            if chunk.HasField("usage"):
                received.completion_tokens = chunk.usage.completion_tokens
            await asyncio.sleep(request.read_pause_seconds)
    except grpc.aio.AioRpcError as error:
        received.status = HTTP_STATUSES.get(error.code())
        received.error = f"{error.code().name}: {error.details()}"
    finally:
        call.cancel()
