"""One phase of the benchmark: a kind of task arrives, the learning server learns it, and the result is measured."""

import asyncio
import time
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice

from cpu_bench.server import CpuServer
from learning_bench import traffic
from learning_bench.comparison import Comparison, compare
from learning_bench.traffic import Answers, Request
from specfleet_api.learning import LEARNING_ANNOTATION, LearningConfig
from specfleet_api.stats import LearningStats, PodStats
from specfleet_operator.decide.analysis.objectives import percentile_of
from specfleet_operator.series import interval_between

POINTS_PER_PHASE = 20
LATENCY_POINTS = 4  # P99 is compared over this last part of the phase.
LOADED_STREAMS = 4
CAPACITY_REQUESTS_PER_ROUND = 6


@dataclass(frozen=True)
class PhaseSettings:
    seconds: float
    load: float  # As a share of the default server's capacity.
    num_rounds: int


@dataclass(frozen=True)
class Point:
    """What the learning server reported for the time since the point before."""

    minute: float  # Of the phase.
    acceptance: float | None
    speedup: float | None
    time_per_token_p99: float | None
    training_share: float  # Of the time.
    num_improvements: int


@dataclass(frozen=True)
class PhaseResult:
    kind: str
    capacity: float  # In requests a second.
    num_requests: int
    points: list[Point]
    comparisons: list[Comparison]
    p99_learning: float | None  # Seconds for each token.
    p99_not_learning: float | None


async def run_phase(
    learner: CpuServer, default: CpuServer, kind: str, settings: PhaseSettings, compares_latency: bool
) -> PhaseResult:
    """Only one server works at a time. The default server gets the same requests, but as fast as it takes them."""
    requests = traffic.requests_of(kind)
    first_requests = list(islice(requests, CAPACITY_REQUESTS_PER_ROUND * settings.num_rounds))
    started = time.monotonic()
    expected = await traffic.saturate(default, first_requests)
    capacity = len(first_requests) / (time.monotonic() - started)
    print(f"{kind}: the default server answers {capacity:.2f} requests a second")

    # The learning server begins with the requests that the default server has just had.
    arrivals = traffic.poisson_arrivals(settings.load * capacity, settings.seconds)
    await set_learning(learner, trains=True)
    readings, answers = await asyncio.gather(
        _watch(learner, settings.seconds), traffic.send_at(learner, chain(first_requests, requests), arrivals)
    )
    num_requests = len(answers)
    await set_learning(learner, trains=False)
    await _catch_up(default, answers, expected)

    comparisons = [
        await compare(learner, default, requests, streams=1, num_rounds=settings.num_rounds),
        await compare(learner, default, requests, LOADED_STREAMS, max(settings.num_rounds // LOADED_STREAMS, 2)),
    ]
    p99_not_learning = await _p99_again(learner, requests, arrivals, settings.seconds) if compares_latency else None
    points = [_point(readings[index], readings[index + 1], index, settings) for index in range(POINTS_PER_PHASE)]
    p99_learning = _p99(readings[-1 - LATENCY_POINTS], readings[-1])
    return PhaseResult(kind, capacity, num_requests, points, comparisons, p99_learning, p99_not_learning)


async def set_learning(server: CpuServer, trains: bool) -> None:
    """Does what the operator does."""
    server.annotate(LEARNING_ANNOTATION, LearningConfig(lineage="bench", trains=trains).model_dump_json())
    while (stats := _learning(server.stats())).mode != ("train" if trains else "hold"):
        if stats.refusal:
            raise SystemExit(f"The server cannot learn: {stats.refusal}")
        await asyncio.sleep(0.05)


def _learning(stats: PodStats) -> LearningStats:
    return stats.engine.learning or LearningStats(refusal="It reports nothing of learning.")


async def _watch(server: CpuServer, seconds: float) -> list[PodStats]:
    started = time.monotonic()
    readings = [server.stats()]
    for index in range(POINTS_PER_PHASE):
        await asyncio.sleep(started + seconds * (index + 1) / POINTS_PER_PHASE - time.monotonic())
        readings.append(await asyncio.to_thread(server.stats))
        learning = _learning(readings[-1])
        probes = interval_between(readings[-2], readings[-1], 0, 0).probes
        print(
            f"  {(time.monotonic() - started) / 60:5.1f} min: {probes.matched} of {probes.count} probes right; "
            f"{learning.num_improvements} of {learning.num_candidates} candidates have won so far"
        )
    return readings


async def _catch_up(default: CpuServer, answers: Answers, expected: Answers) -> None:
    expected = expected | await traffic.saturate(default, [request for request in answers if request not in expected])
    traffic.require_same(answers, {request: expected[request] for request in answers})


async def _p99_again(
    learner: CpuServer, requests: Iterator[Request], arrivals: list[float], seconds: float
) -> float | None:
    """Repeats the arrivals of the phase's last part with new prompts, and with the learned drafter but no training."""
    start = seconds * (1 - LATENCY_POINTS / POINTS_PER_PHASE)
    before = learner.stats()
    await traffic.send_at(learner, requests, [arrival - start for arrival in arrivals if arrival >= start])
    return _p99(before, learner.stats())


def _p99(before: PodStats, after: PodStats) -> float | None:
    histogram = interval_between(before, after, 0, 0).histogram("time_per_token")
    return percentile_of(histogram, 99) if histogram else None


def _point(before: PodStats, after: PodStats, index: int, settings: PhaseSettings) -> Point:
    seconds = settings.seconds / POINTS_PER_PHASE
    interval = interval_between(before, after, 0, seconds)
    probes = interval.probes
    return Point(
        minute=(index + 1) * seconds / 60,
        acceptance=probes.matched / probes.count if probes.count else None,
        speedup=interval.plain_seconds / interval.decode_seconds if interval.decode_seconds else None,
        time_per_token_p99=_p99(before, after),
        training_share=(_learning(after).train_seconds - _learning(before).train_seconds) / seconds,
        num_improvements=_learning(after).num_improvements - _learning(before).num_improvements,
    )
