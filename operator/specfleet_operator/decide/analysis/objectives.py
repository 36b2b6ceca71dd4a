"""The objectives that a revision must meet: those of `spec.slo`, or else a comparison with the stable revision."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Literal

from pydantic.alias_generators import to_camel, to_pascal

from specfleet_api.resource import LatencyObjective, SloSpec
from specfleet_api.stats import bucket_of, upper_bound
from specfleet_api.units import format_duration
from specfleet_operator.decide.analysis.sequential import (
    BREACH_SCORE,
    FAR_OVER_RATIO,
    BreachEvidence,
    SampleCounts,
    sequential_test,
)
from specfleet_operator.decide.analysis.step_times import StepTimeBaseline
from specfleet_operator.series import LATENCIES, StatsInterval, StatsSeries, total_since

# With no SLO, this share of a canary's steps may take longer than this many times the stable revision's.
MAX_SLOW_STEP_SHARE = 0.25
MAX_SLOWDOWN = 1.5
# After promotion, stable no longer runs alongside to show how fast the node itself is, so more is tolerated.
MAX_SLOWDOWN_AFTER_PROMOTION = 2.0

# With no SLO on errors, a canary may have this many times stable's error rate, within these bounds.
DEFAULT_ERROR_RATE_FACTOR = 2
MIN_DEFAULT_ERROR_RATE = 0.01
MAX_DEFAULT_ERROR_RATE = 0.99
MIN_ALLOWED_SHARE = 1e-6  # The sequential test needs some tolerance, even for `errorRate: 0%`.

# Pairs show whether a mirrored revision is slower. If they did not, a slow spell is most likely drift, so a breach of a
# latency objective takes this much evidence.
BREACH_SCORE_BESIDE_PAIRS = 20.0


@dataclass(frozen=True)
class Objective:
    reason: str  # What a breach of it is reported as.
    kind: Literal["latency", "errors", "speed"]
    allowed_share: float  # The share of samples that may be over the limit.
    count_samples: Callable[[StatsInterval], SampleCounts]
    describe_breach: Callable[[StatsInterval], str]
    breach_score: float = BREACH_SCORE


@dataclass(frozen=True)
class ObjectiveViolation:
    """A breach or a suspected breach."""

    objective: Objective
    evidence: BreachEvidence
    message: str


def percentile_of(histogram: dict[int, int], percentile: float) -> float:
    """In seconds, rounded up to the end of a bucket."""
    rank = sum(histogram.values()) * percentile / 100
    buckets = sorted(histogram)
    cumulative_counts = accumulate(histogram[bucket] for bucket in buckets)
    return upper_bound(next(bucket for bucket, count in zip(buckets, cumulative_counts, strict=True) if count >= rank))


def _counts(interval: StatsInterval, num_samples: int, num_over: int, num_far_over: int = 0) -> SampleCounts:
    return SampleCounts(interval.start, interval.end, interval.busy_seconds, num_samples, num_over, num_far_over)


def latency_objective(name: str, slo: LatencyObjective) -> Objective:
    # The bucket that holds the limit counts as within it.
    limit_bucket = bucket_of(slo.limit)
    far_over_bucket = bucket_of(slo.limit * FAR_OVER_RATIO)

    def count_samples(interval: StatsInterval) -> SampleCounts:
        histogram = interval.histogram(name)
        return _counts(
            interval,
            num_samples=sum(histogram.values()),
            num_over=sum(count for bucket, count in histogram.items() if bucket > limit_bucket),
            num_far_over=sum(count for bucket, count in histogram.items() if bucket > far_over_bucket),
        )

    def describe_breach(traffic: StatsInterval) -> str:
        measured = format_duration(percentile_of(traffic.histogram(name), slo.percentile))
        return f"{to_camel(name)} P{slo.percentile:g} is {measured}, over the limit of {format_duration(slo.limit)}"

    return Objective(to_pascal(name), "latency", 1 - slo.percentile / 100, count_samples, describe_breach)


def _error_objective(max_error_rate: float) -> Objective:
    def count_samples(interval: StatsInterval) -> SampleCounts:
        return _counts(interval, num_samples=interval.num_completed, num_over=interval.failed)

    def describe_breach(traffic: StatsInterval) -> str:
        return f"errorRate is {traffic.failed / traffic.num_completed:.1%}, over the limit of {max_error_rate:.1%}"

    return Objective("ErrorRate", "errors", max(max_error_rate, MIN_ALLOWED_SHARE), count_samples, describe_breach)


def _speed_objective(stable_step_times: StepTimeBaseline, max_slowdown: float) -> Objective:
    def count_samples(interval: StatsInterval) -> SampleCounts:
        slowdowns = {}
        for key, num_steps in interval.steps.items():
            stable_seconds = stable_step_times.measured_seconds(key)
            if stable_seconds:
                slowdowns[key] = interval.step_seconds[key] / num_steps / stable_seconds

        def num_steps_over(limit: float) -> int:
            return sum(interval.steps[key] for key, slowdown in slowdowns.items() if slowdown > limit)

        return _counts(
            interval,
            num_samples=num_steps_over(0),
            num_over=num_steps_over(max_slowdown),
            num_far_over=num_steps_over(max_slowdown * FAR_OVER_RATIO),
        )

    def describe_breach(_: StatsInterval) -> str:
        return f"with no slo set, engine steps may take at most {max_slowdown:g}x as long as the stable revision's"

    return Objective("SlowerThanStable", "speed", MAX_SLOW_STEP_SHARE, count_samples, describe_breach)


def slo_objectives(slo: SloSpec) -> list[Objective]:
    objectives = [latency_objective(name, getattr(slo, name)) for name in LATENCIES if getattr(slo, name)]
    if slo.error_rate is not None:
        objectives.append(_error_objective(slo.error_rate))
    return objectives


def canary_objectives(
    slo: SloSpec,
    *,
    stable_step_times: StepTimeBaseline,
    stable_traffic: StatsInterval,
    is_promoted: bool,
    has_pairs: bool,
) -> list[Objective]:
    """The SLO's objectives, and defaults in place of what it leaves out."""
    objectives = slo_objectives(slo)
    has_slo = bool(objectives)
    if has_pairs:
        objectives = [
            replace(objective, breach_score=BREACH_SCORE_BESIDE_PAIRS) if objective.kind == "latency" else objective
            for objective in objectives
        ]

    if slo.error_rate is None:
        stable_error_rate = stable_traffic.failed / max(stable_traffic.num_completed, 1)
        max_error_rate = max(MIN_DEFAULT_ERROR_RATE, DEFAULT_ERROR_RATE_FACTOR * stable_error_rate)
        objectives.append(_error_objective(min(max_error_rate, MAX_DEFAULT_ERROR_RATE)))
    if not has_slo:
        max_slowdown = MAX_SLOWDOWN_AFTER_PROMOTION if is_promoted else MAX_SLOWDOWN
        objectives.append(_speed_objective(stable_step_times, max_slowdown))
    return objectives


def check_objective(
    objective: Objective, all_series: list[StatsSeries], since: float, now: float
) -> ObjectiveViolation | None:
    """Tests each pod that has had traffic, and takes the median result, so that one bad pod decides nothing."""
    results = []
    for series in all_series:
        intervals = [objective.count_samples(interval) for interval in series.traffic_since(since)]
        if any(interval.num_samples for interval in intervals):
            evidence = sequential_test(intervals, objective.allowed_share, now, breach_score=objective.breach_score)
            results.append((evidence, series))
    if not results:
        return None

    results.sort(key=lambda result: (result[0].is_breach, result[0].is_suspect))
    evidence, median_series = results[(len(results) - 1) // 2]  # In a tie, the better pod decides.
    if not evidence.is_suspect:
        return None

    traffic = total_since([median_series], evidence.onset)
    figures = f"{evidence.num_over} of {evidence.num_samples} samples over, in {traffic.end - traffic.start:.1f}s"
    return ObjectiveViolation(objective, evidence, f"{objective.describe_breach(traffic)} ({figures})")


def find_violations(
    objectives: list[Objective], all_series: list[StatsSeries], since: float, now: float
) -> list[ObjectiveViolation]:
    results = [check_objective(objective, all_series, since, now) for objective in objectives]
    return [violation for violation in results if violation]
