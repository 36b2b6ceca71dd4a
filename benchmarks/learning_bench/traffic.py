"""Sends one kind of task to a server: at a steady rate, or as fast as the server takes it."""

import asyncio
import random
import time
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from cpu_bench.server import CpuServer
from learning_bench.tasks import prompts
from specfleet_checks.client import Client, TimedCompletion

MAX_TOKENS = 128
TEMPERATURES = {"writing": 0.7}  # The other kinds are greedy.
SATURATING_STREAMS = 16


@dataclass(frozen=True)
class Request:
    prompt: str
    temperature: float

    async def send(self, client: Client, **options: Any) -> TimedCompletion:
        """The seed follows from the prompt, so that every server must give the same answer."""
        return await client.generate(
            [{"role": "user", "content": self.prompt}],
            max_tokens=MAX_TOKENS,
            temperature=self.temperature,
            seed=zlib.crc32(self.prompt.encode()),
            **options,
        )


Answers = dict[Request, str]


def requests_of(kind: str) -> Iterator[Request]:
    return (Request(prompt, TEMPERATURES.get(kind, 0.0)) for prompt in prompts(kind))


def poisson_arrivals(requests_per_second: float, seconds: float) -> list[float]:
    """Given their number, the arrivals of a Poisson process are spread uniformly."""
    rng = random.Random(0)
    return sorted(rng.uniform(0, seconds) for _ in range(round(requests_per_second * seconds)))


async def send_at(server: CpuServer, requests: Iterator[Request], arrivals: list[float]) -> Answers:
    """Each request is sent at its time, whether or not earlier ones have been answered."""
    started = time.monotonic()
    sent = {}
    async with Client(server.url) as client, asyncio.TaskGroup() as group:
        for arrival, request in zip(arrivals, requests, strict=False):
            await asyncio.sleep(started + arrival - time.monotonic())
            sent[request] = group.create_task(request.send(client))
    return {request: task.result().text for request, task in sent.items()}


async def saturate(server: CpuServer, requests: Iterable[Request]) -> Answers:
    answers = {}
    unsent = iter(requests)

    async def stream(client: Client) -> None:
        for request in unsent:
            answers[request] = (await request.send(client)).text

    async with Client(server.url) as client:
        await asyncio.gather(*(stream(client) for _ in range(SATURATING_STREAMS)))
    return answers


async def send_together(server: CpuServer, requests: list[Request], **options: Any) -> list[TimedCompletion]:
    async with Client(server.url) as client:
        return await asyncio.gather(*(request.send(client, **options) for request in requests))


def require_same(answers: object, expected: object) -> None:
    if answers != expected:
        raise SystemExit("An answer changed with learning or with K.")
