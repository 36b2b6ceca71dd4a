"""Two ranks on a core each, beside one rank on one core, through HTTP and without speculation."""

import asyncio
import secrets
from collections.abc import Callable
from contextlib import ExitStack
from statistics import geometric_mean

from cpu_bench.figures import interval
from cpu_bench.server import Burst, burst
from launcher import Launched
from parallel_bench import groups
from specfleet_checks.workload import Prompt

TARGET = 1.6
FLAGS = "--k", 0, "--kv-cache-size", "512Mi"
ROUNDS, TOKENS = 8, 20
COUNT = Prompt("", "Count to a hundred.")
STREAMS, PROMPT_WORDS = 24, 400
SIDES: dict[str, tuple[int, dict[str, str]]] = {
    "one rank": (1, {}),
    "one process with two threads, which shows what the memory allows": (1, {"OMP_NUM_THREADS": "2"}),
    "two ranks over gloo": (2, {"SPECFLEET_SHARED_MEMORY": "0"}),
    "two ranks over shared memory": (2, {}),
}


def tensor(model: str, weights: str) -> groups.Result:
    flags = *FLAGS, "--weights", weights
    with ExitStack() as stack:
        servers = [stack.enter_context(groups.start(model, n, 1, *flags, **own)) for n, own in SIDES.values()]
        times = _rounds(servers, ROUNDS, [COUNT], TOKENS, lambda run: run.time_per_token)
    print(
        f"One stream of {model} with {weights} weights: one rank takes {geometric_mean(times[0]) * 1000:.1f} ms a token"
    )
    for name, own in list(zip(SIDES, times, strict=True))[1:]:
        low, ratio, high = interval(times[0], own)
        print(f"  {name}: {geometric_mean(own) * 1000:.1f} ms, {ratio:.2f}x (95% interval {low:.2f}-{high:.2f})")
    return ratio >= TARGET, f"two ranks decode {ratio:.2f}x as fast as one"


def pipeline(model: str, weights: str) -> groups.Result:
    """It has no target. Two stages can only beat one process if they work at the same time."""
    cases = {
        "A token of one stream": ([COUNT], TOKENS, lambda run: run.time_per_token),
        f"{STREAMS} requests at once": ([COUNT] * STREAMS, TOKENS, lambda run: run.seconds),
        f"A prompt of {PROMPT_WORDS} words": ([Prompt("", "word " * PROMPT_WORDS)], 1, lambda run: run.seconds),
    }
    with ExitStack() as stack:
        servers = [stack.enter_context(groups.start(model, 1, n, *FLAGS, "--weights", weights)) for n in (1, 2)]
        for name, case in cases.items():
            one, two = map(geometric_mean, _rounds(servers, 2, *case))
            print(f"{name}: {one * 1000:.0f} ms with one stage, {two * 1000:.0f} ms with two, {one / two:.2f}x")
    return True, f"two stages read a prompt {one / two:.2f}x as fast as one"


def _rounds(
    servers: list[Launched], count: int, prompts: list[Prompt], tokens: int, figure: Callable[[Burst], float]
) -> list[list[float]]:
    """Each server's figures. They take turns in rotating order, each time as a new tenant."""
    for server in servers:
        groups.pin(server)
    figures: list[list[float]] = [[] for _ in servers]
    for turn in range(count):
        for side in ((turn + offset) % len(servers) for offset in range(len(servers))):
            run = burst(servers[side].url, prompts, max_tokens=tokens, ignore_eos=True, cache_salt=secrets.token_hex(8))
            figures[side].append(figure(asyncio.run(run)))
    return figures
