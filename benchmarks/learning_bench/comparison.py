"""Measures the learning server on unseen prompts: against the default server, and against itself at K = 0."""

import secrets
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

from cpu_bench.server import CpuServer
from harness.comparison import ratio_interval, rotated
from learning_bench.traffic import Request, require_same, send_together
from specfleet_api.settings import DEFAULT_K
from specfleet_checks.client import TimedCompletion


@dataclass(frozen=True)
class Comparison:
    streams: int
    gain: float  # The default server's decoding time over the learning server's.
    gain_interval: tuple[float, float]  # 95%, for the geometric mean of the rounds.
    tokens_per_second: float  # Of each stream, on the learning server.
    reported_speedup: float  # Over K = 0, from the counters that `status.speedup` is made of.
    real_speedup: float  # Over K = 0, as clients timed it.

    @property
    def speedup_error(self) -> float:
        return self.reported_speedup / self.real_speedup - 1


async def compare(
    learner: CpuServer, default: CpuServer, requests: Iterator[Request], streams: int, num_rounds: int
) -> Comparison:
    runs: dict[str, list[list[TimedCompletion]]] = {"learner": [], "default": [], "plain": []}
    reported_seconds = 0.0
    reported_plain_seconds = 0.0
    for round_index in range(num_rounds):
        batch = list(islice(requests, streams))
        for name in rotated(list(runs), round_index):
            if name == "plain":
                runs[name].append(await _send_at_k0(learner, batch))
            elif name == "default":
                runs[name].append(await send_together(default, batch))
            else:
                before = learner.stats().engine.decode_times
                runs[name].append(await send_together(learner, batch))
                after = learner.stats().engine.decode_times
                reported_seconds += after.seconds - before.seconds
                reported_plain_seconds += after.plain_seconds - before.plain_seconds
        for rounds in runs.values():
            require_same([each.text for each in rounds[-1]], [each.text for each in runs["plain"][-1]])

    seconds = {name: [sum(each.decode_seconds for each in run) for run in rounds] for name, rounds in runs.items()}
    num_tokens = sum(each.decoded_tokens for run in runs["learner"] for each in run)
    low, _, high = ratio_interval(seconds["default"], seconds["learner"])
    return Comparison(
        streams=streams,
        gain=sum(seconds["default"]) / sum(seconds["learner"]),
        gain_interval=(low, high),
        tokens_per_second=num_tokens / sum(seconds["learner"]),
        reported_speedup=reported_plain_seconds / reported_seconds,
        real_speedup=sum(seconds["plain"]) / sum(seconds["learner"]),
    )


async def _send_at_k0(server: CpuServer, batch: list[Request]) -> list[TimedCompletion]:
    """It comes from a new tenant, so that neither run finds the other's prefix, or its answer to draft from."""
    await server.set_k(0)
    completions = await send_together(server, batch, cache_salt=secrets.token_hex(8))
    await server.set_k(DEFAULT_K)
    return completions
