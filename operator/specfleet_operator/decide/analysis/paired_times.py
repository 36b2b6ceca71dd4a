"""Compares a mirrored canary's latency with that of the stable pod whose requests it gets.

Latency drifts with the load and the prompts, so a pod alone must be watched for a long time before a small excess is
certain. The two pods of a pair drift together, which leaves their ratio steady, and a few seconds are enough to measure
it. The stable revision's own percentile is known from its whole life. Multiplied by the ratio, it says where the
canary's percentile will settle.

That forecast alone is no breach, since a slower revision may have a shorter tail. It only prolongs the step, for a
while, to see whether the canary does go over the limit.
"""

import math
import statistics
from collections import Counter
from dataclasses import dataclass

from specfleet_api.resource import LatencyObjective
from specfleet_api.stats import upper_bound
from specfleet_operator.decide.analysis.objectives import ObjectiveViolation, latency_objective, percentile_of
from specfleet_operator.decide.analysis.result import AnalysisContext
from specfleet_operator.decide.analysis.sequential import RECENT_SECONDS, BreachEvidence
from specfleet_operator.decide.analysis.step_times import MAX_NOISE_SLOWDOWN
from specfleet_operator.series import LATENCIES, StatsInterval, merge_intervals
from specfleet_operator.snapshot import Replica, Snapshot

MIN_PAIRED_SECONDS = 8.0
MIN_PAIRED_INTERVALS = 8
MAX_SUSPECT_SECONDS = 300.0  # A forecast prolongs the step until it has lasted this long.
RATIO_CORRELATION_SECONDS = 5.0  # Ratios that are this close in time weigh as one.
STANDARD_ERRORS = 3.5  # The ratio must exceed the tolerated one by this many.


@dataclass(frozen=True)
class LatencyRatio:
    """The canary's latency over the source's, as a geometric mean."""

    mean: float
    lower_bound: float
    seconds: float  # The time in which both had samples.


def mirror_source(snapshot: Snapshot, stable: str | None) -> Replica | None:
    """The stable pod whose requests are mirrored."""
    serving = [replica for replica in snapshot.replicas_of(stable) if replica.is_serving]
    return min(serving, key=lambda replica: replica.name, default=None)


def find_paired_violations(context: AnalysisContext, canaries: list[Replica]) -> list[ObjectiveViolation]:
    source = mirror_source(context.snapshot, context.stable)
    if source is None:
        return []
    since = max(context.progress.evidence_since, context.now - RECENT_SECONDS)
    canary_intervals = [interval for replica in canaries for interval in replica.series.traffic_since(since)]
    source_intervals = source.series.traffic_since(since)

    violations = []
    for name in LATENCIES:
        slo = getattr(context.snapshot.spec.slo, name)
        ratio = latency_ratio(name, canary_intervals, source_intervals) if slo else None
        violation = _check_ratio(context, name, slo, ratio, canary_intervals) if ratio else None
        if violation:
            violations.append(violation)
    return violations


def _check_ratio(
    context: AnalysisContext, name: str, slo: LatencyObjective, ratio: LatencyRatio, intervals: list[StatsInterval]
) -> ObjectiveViolation | None:
    headroom = slo.limit / _lifetime_percentile(context, name, slo.percentile)
    tolerated_ratio = max(headroom, MAX_NOISE_SLOWDOWN)
    if ratio.mean <= tolerated_ratio:
        return None

    objective = latency_objective(name, slo)
    traffic = merge_intervals(intervals)
    counts = objective.count_samples(traffic)
    is_over_limit = counts.num_over > objective.allowed_share * counts.num_samples
    is_breach = is_over_limit and ratio.lower_bound > tolerated_ratio
    if not is_breach and context.now - context.progress.since >= MAX_SUSPECT_SECONDS:
        return None

    evidence = BreachEvidence(
        is_breach=is_breach,
        is_suspect=True,
        onset=traffic.start,
        num_samples=counts.num_samples,
        num_over=counts.num_over,
        num_far_over=counts.num_far_over,
    )
    figures = f"{ratio.mean:.1f}x the stable revision's on the same requests, in {ratio.seconds:.1f}s"
    return ObjectiveViolation(objective, evidence, f"{objective.describe_breach(traffic)} ({figures})")


def latency_ratio(
    name: str, canary_intervals: list[StatsInterval], source_intervals: list[StatsInterval]
) -> LatencyRatio | None:
    """Pods are scraped at slightly different times, so each two intervals weigh as much as they overlap."""
    source_means = _mean_log_latencies(name, source_intervals)
    log_ratios = []
    overlaps: list[float] = []
    num_paired = 0
    for interval, canary_mean in _mean_log_latencies(name, canary_intervals):
        num_before = len(overlaps)
        for source_interval, source_mean in source_means:
            overlap = min(interval.end, source_interval.end) - max(interval.start, source_interval.start)
            if overlap > 0:
                log_ratios.append(canary_mean - source_mean)
                overlaps.append(overlap)
        num_paired += len(overlaps) > num_before

    seconds = sum(overlaps)
    if seconds < MIN_PAIRED_SECONDS or num_paired < MIN_PAIRED_INTERVALS:
        return None
    mean = statistics.fmean(log_ratios, overlaps)
    variance = statistics.fmean([(log_ratio - mean) ** 2 for log_ratio in log_ratios], overlaps)
    standard_error = math.sqrt(variance * RATIO_CORRELATION_SECONDS / seconds)
    return LatencyRatio(math.exp(mean), math.exp(mean - STANDARD_ERRORS * standard_error), seconds)


def _mean_log_latencies(name: str, intervals: list[StatsInterval]) -> list[tuple[StatsInterval, float]]:
    means = []
    for interval in intervals:
        histogram = interval.histogram(name)
        if histogram:
            log_latencies = [math.log(upper_bound(bucket)) for bucket in histogram]
            means.append((interval, statistics.fmean(log_latencies, list(histogram.values()))))
    return means


def _lifetime_percentile(context: AnalysisContext, name: str, percentile: float) -> float:
    """The stable revision's, from its pods' own counters, which a new leader has too. It is infinite without any."""
    histogram: Counter[int] = Counter()
    for stats in context.snapshot.stats_of(context.stable):
        histogram += Counter(getattr(stats, name).counts)
    return percentile_of(histogram, percentile) if histogram else math.inf
