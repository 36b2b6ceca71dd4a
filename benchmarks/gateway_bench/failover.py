"""Two regions, each a real server behind a delayed link. Under steady traffic the near one dies, and comes back."""

import asyncio
import random
import time
from collections.abc import Callable
from dataclasses import dataclass

import aiohttp

from gateway_bench.gateway import gateway
from gateway_bench.link import Link
from serving_bench import servers

TARGET_SECONDS = 2
NEAR_DELAY, FAR_DELAY = 0.001, 0.04  # seconds, each way
RATE = 40  # requests a second; every other one is streamed
TOKENS, STEP_SECONDS = 10, 0.01
DEATHS = 3  # of each kind
DEAD_SECONDS = 3
PATIENCE = aiohttp.ClientTimeout(total=20)


@dataclass
class Request:
    sent: float
    begun: float | None = None  # when the first byte of a good answer came
    route: str = ""
    whole: bool = False


async def _ask(session: aiohttp.ClientSession, request: Request, stream: bool) -> None:
    body = {"prompt": servers.SENTENCE, "max_tokens": TOKENS, "ignore_eos": True, "stream": stream}
    try:
        async with session.post("/v1/completions", json=body, raise_for_status=True) as response:
            first = await response.content.readany()
            request.begun, request.route = time.monotonic(), response.headers["x-specfleet-route"]
            request.whole = b'"length"' in first + await response.read()
    except (aiohttp.ClientError, TimeoutError):
        pass


async def _outage(url: str, near: Link, kill: Callable[[], None]) -> tuple[list[Request], float, float]:
    """The requests, when the region died, and how long traffic took to return once it was back."""
    requests: list[Request] = []
    async with (
        aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0), timeout=PATIENCE) as session,
        asyncio.TaskGroup() as asking,
    ):

        async def send_until(done: Callable[[], bool]) -> None:
            while not done():
                requests.append(Request(time.monotonic()))
                asking.create_task(_ask(session, requests[-1], stream=len(requests) % 2 == 0))
                await asyncio.sleep(1 / RATE)

        due = time.monotonic() + random.uniform(0.5, 1)  # anywhere between two checks
        await send_until(lambda: time.monotonic() > due)
        died = time.monotonic()
        kill()
        await send_until(lambda: time.monotonic() > died + DEAD_SECONDS)
        near.cut()  # what comes back has forgotten its connections
        near.mend()
        back = time.monotonic()
        async with asyncio.timeout(PATIENCE.total):
            await send_until(lambda: any(one.route == "primary" and one.sent > back for one in requests))
        return requests, died, time.monotonic() - back


def measure() -> servers.Result:
    print(
        f"A region dies under {RATE} requests a second; its fallback is {2e3 * FAR_DELAY:.0f} ms away, there and back"
    )
    worst, failed = 0.0, 0
    with (
        servers.scripted(STEP_SECONDS) as primary,
        servers.scripted(STEP_SECONDS) as fallback,
        Link(primary.http, NEAR_DELAY) as near,
        Link(fallback.http, FAR_DELAY) as far,
        gateway("--backend", near.url, "--fallback", far.url, "--redact=secrets") as front,
    ):
        for manner, kill in {"resets": near.cut, "silence": lambda: setattr(near, "dark", True)}.items():
            for _ in range(DEATHS):
                requests, died, recovery = asyncio.run(_outage(front.url, near, kill))
                longest = max(one.begun - max(one.sent, died) for one in requests if one.begun)
                lost, cut = sum(not one.begun for one in requests), sum(not one.whole for one in requests)
                print(
                    f"  With {manner}: waits of up to {longest:.2f} s; of {len(requests)} requests, {lost} failed "
                    f"before they began and {cut - lost} after; traffic was back in {recovery:.1f} s"
                )
                worst, failed = max(worst, longest), failed + lost
    figure = f"failover takes at most {worst:.2f} s, and {failed} requests failed that had not begun"
    return worst < TARGET_SECONDS and not failed, figure
