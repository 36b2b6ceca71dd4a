"""Decode speed with no pool, a dead one and a live one. Targets take turns on one core; the pool has another.

Linux only.
"""

import argparse
import asyncio
import os
import socket
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import islice
from pathlib import Path
from statistics import geometric_mean

import launcher
from cpu_bench import traffic
from cpu_bench.figures import NEVER_UNDER, interval
from cpu_bench.server import FLAGS, Server
from operator_bench.report import conclude, machine
from serving_bench.servers import LARGE, SMALL
from specfleet_checks import workload

CONNECT_SECONDS = 30
SIDES = ("none", "dead", "live")


@contextmanager
def _on(core: int) -> Iterator[None]:
    """Processes that start meanwhile inherit it."""
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {core})
    yield
    os.sched_setaffinity(0, before)


def _start(stack: ExitStack, model: str, draft: str) -> dict[str, Server]:
    cores, one_thread = sorted(os.sched_getaffinity(0)), {"OMP_NUM_THREADS": "1"}
    if len(cores) < 2:
        raise SystemExit("This needs two cores.")
    refusing = stack.enter_context(socket.socket())  # bound and not listening, as a pod whose pool has died
    refusing.bind(("127.0.0.1", 0))
    with _on(cores[1]):
        command = [launcher.SPECFLEET, "pool", draft, *FLAGS, "--grpc-port", 0]
        pool = stack.enter_context(launcher.Launched(command, launcher.keyless() | one_thread))
    flags = list[str](), [f"--draft-pool=127.0.0.1:{refusing.getsockname()[1]}"], [f"--draft-pool={pool.grpc}"]
    servers = {}
    for side, own in zip(SIDES, flags, strict=True):
        with _on(cores[0]):  # one at a time, since each measures its costs as it starts
            server = stack.enter_context(launcher.serve(model, *FLAGS, *own, environment=one_thread))
        servers[side] = Server(server.ready().url, server.admin, server.process.pid, Path(os.devnull))
    pool.ready()
    deadline = time.monotonic() + CONNECT_SECONDS
    while not ((stats := servers["live"].stats().engine.pool) and stats.connected):
        if time.monotonic() > deadline:
            raise SystemExit(f"The target did not connect to its pool. {stats and stats.refusal}")
        time.sleep(0.1)
    return servers


async def _measure(servers: dict[str, Server], rounds: int, tokens: int) -> dict[str, list[float]]:
    """Seconds a token. A round puts one prompt to every side, in rotating order."""
    times: dict[str, list[float]] = {side: [] for side in SIDES}
    for turn, prompt in enumerate(islice(traffic.short(workload.built_in()), rounds)):
        texts = set()
        for side in SIDES[turn % len(SIDES) :] + SIDES[: turn % len(SIDES)]:
            burst = await servers[side].unseen([prompt], max_tokens=tokens)
            times[side].append(burst.time_per_token)
            texts.add(burst.answers[0].text)
        if len(texts) > 1:
            raise SystemExit("An answer changed with the pool.")
        print(f"  {prompt.category}: " + ", ".join(f"{side} {1 / times[side][-1]:.1f}" for side in SIDES), "tokens/s")
    return times


def main() -> None:
    parser = argparse.ArgumentParser(prog="pool_bench", description=__doc__)
    parser.add_argument("--model", default=LARGE)
    parser.add_argument("--draft", default=SMALL)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--tokens", type=int, default=32, help="in each answer")
    options = parser.parse_args()
    if min(options.rounds, options.tokens) < 2:
        parser.error("--rounds and --tokens must be at least 2")
    machine()
    with ExitStack() as stack:
        servers = _start(stack, options.model, options.draft)
        times = asyncio.run(_measure(servers, options.rounds, options.tokens))
        if stats := servers["live"].stats().engine.pool:
            print(f"Of {stats.asked} steps, {stats.in_time} had the pool's draft, and {stats.right} a right one")
    for side in SIDES:
        low, ratio, high = interval(times["none"], times[side])
        print(f"{side}: {1 / geometric_mean(times[side]):.1f} tokens/s, {ratio:.3f}x (95%: {low:.3f}-{high:.3f})")
    dead = interval(times["none"], times["dead"])[1]
    conclude(dead >= NEVER_UNDER, f"against a target of {NEVER_UNDER}x, speed with a dead pool is {dead:.3f}x")


if __name__ == "__main__":
    main()
