"""What a broken collector and the risk score cost a real model. The smallest is the one that has most to lose."""

import asyncio
import random
import time
from contextlib import ExitStack

import launcher
from collector import broken
from cpu_bench.figures import interval
from serving_bench import servers
from specfleet_checks.client import Client
from telemetry_bench.bounds import flood

TARGET = 0.01
STARTS, ROUNDS, TOKENS = 4, 20, 48
FLAGS = ("--device=cpu", "--weights=fp8", "--kv-cache-size=64Mi", "--k=0", "--drain-timeout=0")
FILLING = 128, {"prompt": "a", "max_tokens": 1, "n": 8}  # 25 spans each, which overflow the queue


async def _rounds(urls: dict[str, str]) -> dict[str, list[float]]:
    """Each server answers the same request in turn, in an order that changes."""
    seconds: dict[str, list[float]] = {name: [] for name in urls}
    for _ in range(ROUNDS):
        for name in random.sample(list(urls), len(urls)):
            async with Client(urls[name]) as client:
                started = time.perf_counter()
                await client.generate(servers.SENTENCE, max_tokens=TOKENS, temperature=0, ignore_eos=True)
                seconds[name].append(time.perf_counter() - started)
    return seconds


def _start_and_time() -> dict[str, list[float]]:
    with ExitStack() as stack:
        variants = {"plain": [], "plain again": [], "no score": ["--no-risk-score"]}
        variants |= {how: [f"--otlp-endpoint={stack.enter_context(broken(how))}"] for how in ("dead", "hung")}
        urls = {}
        for name in random.sample(list(variants), len(variants)):  # the order decides who gets which memory
            urls[name] = stack.enter_context(launcher.serve(servers.SMALL, *FLAGS, *variants[name])).ready().url
            asyncio.run(flood(urls[name], *FILLING))
        return asyncio.run(_rounds(urls))


def measure() -> servers.Result:
    runs = [_start_and_time() for _ in range(STARTS)]
    seconds = {name: [one for run in runs for one in run[name]] for name in runs[0]}
    mean = sum(seconds["plain"]) / len(seconds["plain"])
    print(f"Time for {TOKENS} tokens of {servers.SMALL}, {1e3 * mean:.0f} ms, in {STARTS * ROUNDS} rounds")

    def cost(what: str, tried: str, base: str) -> float:
        low, middle, high = (ratio - 1 for ratio in interval(seconds[tried], seconds[base]))
        print(f"  {what}: {middle:+.2%} (95% interval {low:+.2%} to {high:+.2%})")
        return middle

    cost("a second server with the same flags", "plain again", "plain")
    score = cost("the risk score", "plain", "no score")
    worst = max(cost(f"a {how} collector, against none", how, "plain") for how in ("dead", "hung"))
    return worst < TARGET, f"the score costs {score:.1%} of speed, and a broken collector {worst:.1%}"
