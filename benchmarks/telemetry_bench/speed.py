"""What a broken collector and the risk score cost a real model. The smallest is the one that has most to lose.

Two servers with the same flags differ by several percent, which would hide either cost. So times are compared only
between requests to one server, and servers are compared by the CPU time of the process that holds the exporters.
"""

import asyncio
import random
import time
from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

import aiohttp

import launcher
from collector import broken
from cpu_bench.figures import interval
from serving_bench import servers
from telemetry_bench.bounds import flood

TARGET = 0.01
ROUNDS, TOKENS = 60, 32
FLAGS = ("--device=cpu", "--weights=fp8", "--kv-cache-size=64Mi", "--k=0", "--drain-timeout=0")
BODY = {"prompt": servers.SENTENCE, "max_tokens": TOKENS, "temperature": 0, "ignore_eos": True}
FILLING = 128, {"prompt": "a", "max_tokens": 1, "n": 8}  # 25 spans each, which overflow the queue
TRACED, UNTRACED = ({"json": BODY, "headers": {"traceparent": f"00-{1:032}-{1:016}-0{kept}"}} for kept in (1, 0))


async def _in_turn(url: str, *requests: Mapping[str, Any]) -> list[list[float]]:
    seconds: list[list[float]] = [[] for _ in requests]
    async with aiohttp.ClientSession(url, raise_for_status=True) as session:
        for _ in range(ROUNDS):
            for index in random.sample(range(len(requests)), len(requests)):
                started = time.perf_counter()
                async with session.post("/v1/completions", **requests[index]) as response:
                    await response.read()
                seconds[index].append(time.perf_counter() - started)
    return seconds


def _slowdown(what: str, tried: list[float], base: list[float]) -> tuple[float, float]:
    """The low end of its interval, and the estimate."""
    low, middle, high = (ratio - 1 for ratio in interval(tried, base))
    print(f"  {what}: {middle:+.1%} of {1e3 * sum(base) / ROUNDS:.0f} ms (95% interval {low:+.1%} to {high:+.1%})")
    return low, middle


def _score() -> float:
    """`logprobs: 0` has the engine do just what the score needs."""
    with launcher.serve(servers.SMALL, *FLAGS, "--no-risk-score") as server:
        scored, plain = asyncio.run(_in_turn(server.ready().url, {"json": BODY | {"logprobs": 0}}, {"json": BODY}))
    return _slowdown("the score's log-probabilities", scored, plain)[1]


def _collector(how: str) -> tuple[float, float, float]:
    """The least slowdown that a trace may be causing, the server's CPU time, and the traced requests' time."""
    with nullcontext("") if how == "no" else broken(how) as url:
        environment = {"OTEL_EXPORTER_OTLP_ENDPOINT": url}
        with launcher.serve(servers.SMALL, *FLAGS, environment=environment) as server:
            asyncio.run(flood(server.ready().url, *FILLING))
            before = servers.cpu_seconds(server.process.pid)
            traced, untraced = asyncio.run(_in_turn(server.url, TRACED, UNTRACED))
            cpu = servers.cpu_seconds(server.process.pid) - before
    least, _ = _slowdown(f"{how} collector, a traced request against an untraced one", traced, untraced)
    print(f"  {how} collector, the server's process: {1e3 * cpu / ROUNDS:.1f} ms of CPU for the two")
    return least, cpu, sum(traced)


def measure() -> servers.Result:
    """All of the extra CPU time counts as lost, and is charged to the traced requests alone."""
    print(f"Answers of {TOKENS} tokens from {servers.SMALL}, in {ROUNDS} pairs")
    score, (_, usual, _) = _score(), _collector("no")
    runs = [_collector(how) for how in ("dead", "hung")]
    cost = max((cpu - usual) / seconds for _, cpu, seconds in runs)
    met = cost < TARGET and all(least < TARGET for least, _, _ in runs)
    return met, f"the score costs {score:.1%} of speed, and a broken collector {cost:.1%}"
