"""Clients that are as hard to move as any: each keeps its connection while a canary answers, and retries nothing."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field
from typing import Any

import grpc

from specfleet_api.pod import GRPC_PORT, HTTP_PORT
from specfleet_checks.client import Client, RequestFailed
from specfleet_protocol.v1 import inference_pb2
from specfleet_protocol.v1.inference_pb2_grpc import InferenceStub

# With a seed a model always gives the same answer, so the text tells which revision served.
REQUEST: dict[str, Any] = {"prompt": "Once upon a", "max_tokens": 8, "temperature": 1, "seed": 1}


@dataclass
class Reply:
    sent: float = field(default_factory=time.monotonic)
    text: str = ""
    arrivals: list[float] = field(default_factory=list)

    def add(self, text: str) -> None:
        if text:
            self.text += text
            self.arrivals.append(time.monotonic())


Connection = contextlib.AbstractAsyncContextManager[Callable[[Reply], Any]]


@contextlib.asynccontextmanager
async def over_http(host: str) -> AsyncIterator[Callable[[Reply], Any]]:
    async with Client(f"http://{host}:{HTTP_PORT}", timeout=30) as client:
        yield lambda reply: client.generate(**REQUEST, on_text=reply.add)


@contextlib.asynccontextmanager
async def over_grpc(host: str) -> AsyncIterator[Callable[[Reply], Any]]:
    options = [("grpc.use_local_subchannel_pool", 1), ("grpc.service_config_disable_resolution", 1)]
    async with grpc.aio.insecure_channel(f"{host}:{GRPC_PORT}", options) as channel:

        async def ask(reply: Reply) -> None:
            async for piece in InferenceStub(channel).Generate(inference_pb2.GenerateRequest(**REQUEST), timeout=30):
                reply.add(piece.text)

        yield ask


@dataclass
class Seeker:
    connect: Callable[[], Connection]
    stable_text: str
    from_canary: list[Reply] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)
    answered: int = 0
    stable_in_a_row: int = 0
    moves: int = 0  # times that a connection which the canary had answered was next answered by stable

    async def run(self) -> None:
        while True:
            try:
                async with self.connect() as ask:
                    await self._stay(ask)
            except (RequestFailed, grpc.RpcError) as error:
                self.failures.append(str(error))
            await asyncio.sleep(0.05)

    async def _stay(self, ask: Callable[[Reply], Any]) -> None:
        on_canary = False
        while True:
            await ask(reply := Reply())
            self.answered += 1
            if reply.text == self.stable_text:
                self.stable_in_a_row += 1
                self.moves += on_canary
                return
            on_canary, self.stable_in_a_row = True, 0
            self.from_canary.append(reply)
