"""Finds whether the revision being rolled out refuses requests that the stable revision serves.

A refusal is usually the client's fault, so a count alone says nothing. There are three kinds of evidence:

1. Proof. The refused request would have fitted stable's context, or it gave a key or a model name that stable accepts.
   `clients` holds a canary for keys and names, so here they count only after promotion.
2. A live comparison, while both revisions have traffic. A bad client's refusals fall on each revision in proportion to
   its traffic, and a bad revision's do not.
3. The baseline in status, once stable has no traffic. A new bad client then looks just like a bad revision, so a cause
   counts only if the revision changed something that could explain it.

At a step of 0, `paired_outcomes` takes the place of the last two.
"""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from specfleet_api.refusals import RefusalCause
from specfleet_api.status import Cause, RefusalBaseline
from specfleet_operator.decide.analysis.clients import find_lockouts
from specfleet_operator.decide.analysis.refusal_baseline import refusals_by_time_bin
from specfleet_operator.decide.analysis.result import (
    CLEAR,
    SUSPECT,
    AnalysisContext,
    AnalysisResult,
    AnalysisVerdict,
    most_severe,
)
from specfleet_operator.decide.analysis.revision_changes import OVERLOAD_CAUSES, RevisionChanges, find_revision_changes
from specfleet_operator.decide.analysis.sequential import (
    BREACH_SCORE,
    MIN_INCIDENTS,
    RECENT_SECONDS,
    BreachEvidence,
    SampleCounts,
    log_likelihood_ratios,
    sequential_test,
)
from specfleet_operator.series import StatsInterval

# Without proof, a wrong key or name is taken to be a stranger's, so those two causes are never compared.
COMPARED_CAUSES: list[RefusalCause] = [
    cause for cause in RefusalCause if cause not in (RefusalCause.API_KEY, RefusalCause.UNKNOWN_MODEL)
]
LOOKBACK_SECONDS = 600.0
MAX_PROVEN_SHARE = 0.001  # A revision may refuse this share of requests that stable is proven to accept.
MIN_TOLERATED_EXCESS = 0.01  # A revision may always refuse this share of requests more than stable.
MAX_TOLERATED_SHARE = 0.9999

# The live comparison.
# The refusals in one bin of time weigh as one sample. A pod closes an HTTP connection after a refusal and a gRPC
# connection after 2 s, and a gateway picks each route at random, so refusals this far apart were routed independently.
BIN_SECONDS = 5.0
# Longer bins slow the test down where a bad client is the likelier cause: stable refuses such requests too, or the
# revision changed nothing that could explain them.
CAUTIOUS_BIN_SECONDS = 15.0
SHARED_REFUSAL_RATIO = 0.1  # With this many refusals relative to the canary's, stable counts as refusing them too.
MIN_TRAFFIC_SHARE = 0.2  # A smaller canary is tested as if it had this share, so that a few bursts cannot reject it.
MAX_TRAFFIC_SHARE = 0.8  # Above this, stable gets too little traffic to compare with, and the baseline is used.
LIVE_TOLERATED_ODDS = 2.0
LIVE_ODDS_RATIOS = (4.0, 40.0)
LIVE_SUSPECT_SCORE = 1.0

# The comparison with the baseline. That was measured on other traffic, so it proves less.
BASELINE_TOLERATED_ODDS = 4.0
BASELINE_CORRELATION_SECONDS = 10.0  # This is long, so that a short burst decides nothing.
MAX_RATE_OVER_PEAK = 3.0  # Stable's peak rate of refusals may have been measured with only half of the traffic.


@dataclass(frozen=True)
class RefusalCount:
    """The refusals for one cause, among the requests that either had that outcome or were completed."""

    num_refused: int
    num_requests: int

    @classmethod
    def of(cls, intervals: list[StatsInterval], cause: str) -> "RefusalCount":
        num_refused = sum(interval.refused.by_cause.get(cause, 0) for interval in intervals)
        num_completed = sum(interval.num_completed for interval in intervals)
        return cls(num_refused, num_refused + num_completed)

    @property
    def num_completed(self) -> int:
        return self.num_requests - self.num_refused

    @property
    def share(self) -> float:
        return self.num_refused / max(self.num_requests, 1)

    def __str__(self) -> str:
        return f"{self.num_refused} of {self.num_requests} requests ({self.share:.1%})"


def analyze_refusals(context: AnalysisContext) -> AnalysisResult:
    baseline = context.progress.refusal_baseline
    if baseline is None:
        return CLEAR
    results = [_check_context_length(context, baseline), _check_lockouts(context)]

    causes = _recent_causes(context)
    if causes and not context.is_mirrored:
        changes = find_revision_changes(context, baseline)
        if context.is_promoted or context.progress.traffic_percent > 100 * MAX_TRAFFIC_SHARE:
            results += [_compare_with_baseline(context, baseline, cause, changes) for cause in causes]
        elif any(stats.refusals for stats in context.snapshot.stats_of(context.stable)):
            results += [_compare_live(context, cause, changes) for cause in causes]
    return most_severe(results)


def _recent_causes(context: AnalysisContext) -> list[RefusalCause]:
    intervals = context.intervals(context.canary, context.now - RECENT_SECONDS)
    causes = [cause for cause in COMPARED_CAUSES if RefusalCount.of(intervals, cause).num_refused]
    if context.snapshot.status.gateway and RefusalCause.OTHER_ENDPOINT in causes:
        causes.remove(RefusalCause.OTHER_ENDPOINT)  # A gateway splits only completions by weight.
    return causes


def _breach(cause: str, message: str, onset: float | None) -> AnalysisResult:
    return AnalysisResult(
        AnalysisVerdict.BREACH,
        Cause(reason="RequestsRefused", message=message),
        onset,
        is_node_independent=cause not in OVERLOAD_CAUSES,  # A slow node can cause a 429, but no other refusal.
    )


def _tolerated_share(stable_share: float, odds_ratio: float) -> float:
    """The share of requests that is refused at `odds_ratio` times stable's odds."""
    share = odds_ratio * stable_share / (1 + (odds_ratio - 1) * stable_share)
    return min(max(share, stable_share + MIN_TOLERATED_EXCESS), MAX_TOLERATED_SHARE)


def _check_context_length(context: AnalysisContext, baseline: RefusalBaseline) -> AnalysisResult | None:
    since = max(context.progress.evidence_since, context.now - LOOKBACK_SECONDS)
    intervals = context.intervals(context.canary, since)
    refusing_intervals = []
    num_refused = 0
    for interval in intervals:
        by_length = interval.refused.by_length
        num_fitting_stable = sum(count for length, count in by_length.items() if length <= baseline.max_context)
        if num_fitting_stable:
            refusing_intervals.append(interval)
            num_refused += num_fitting_stable

    count = RefusalCount(num_refused, num_refused + sum(interval.num_completed for interval in intervals))
    if count.share <= MAX_PROVEN_SHARE:
        return None
    if num_refused < MIN_INCIDENTS:
        is_recent = any(interval.end > context.now - RECENT_SECONDS for interval in refusing_intervals)
        return SUSPECT if is_recent else None

    cause = RefusalCause.CONTEXT_LENGTH
    message = f"it refused {count} as {cause} that fit the stable revision's context of {baseline.max_context} tokens"
    return _breach(cause, message, onset=min(interval.start for interval in refusing_intervals))


def _check_lockouts(context: AnalysisContext) -> AnalysisResult | None:
    if not context.is_promoted:
        return None
    promotion_times = [result.time for result in context.snapshot.status.results_with("Promoted")]
    since = max([context.now - LOOKBACK_SECONDS, *promotion_times])
    for lockout in find_lockouts(context.snapshot, context.progress, since):
        if lockout.num_refused >= MIN_INCIDENTS:
            message = (
                f"it refused {lockout.num_refused} requests as {lockout.cause} that the previous revision would serve"
            )
            return _breach(lockout.cause, message, lockout.onset)
    return None


def _routing_cusum(
    canary_bins: dict[int, float], stable_bins: dict[int, float], traffic_share: float, odds_ratio: float
) -> tuple[float, int]:
    """A CUSUM of the evidence that refusals fall on the canary at `odds_ratio` times the odds that its traffic gives.

    A bin weighs at most as much as one refusal, so the test holds however the refusals within it are clustered.
    Returns the score, and the bin in which it last left zero.
    """
    evidence_if_canary, evidence_if_stable = log_likelihood_ratios(traffic_share, odds_ratio)
    score = 0.0
    onset_bin = 0
    for index in sorted(canary_bins.keys() | stable_bins.keys()):
        if score == 0:
            onset_bin = index
        on_canary = canary_bins.get(index, 0.0)
        on_stable = stable_bins.get(index, 0.0)
        evidence = on_canary * evidence_if_canary + on_stable * evidence_if_stable
        score = max(score + evidence / max(on_canary + on_stable, 1), 0.0)
    return score, onset_bin


def _compare_live(context: AnalysisContext, cause: str, changes: RevisionChanges) -> AnalysisResult | None:
    progress = context.progress
    since = max(progress.evidence_since, progress.since)  # Before this step, traffic was split differently.
    canary_intervals = context.intervals(context.canary, since)
    stable_intervals = context.intervals(context.stable, since)
    canary = RefusalCount.of(canary_intervals, cause)
    stable = RefusalCount.of(stable_intervals, cause)
    stable_lookback = RefusalCount.of(context.intervals(context.stable, context.now - LOOKBACK_SECONDS), cause)
    if canary.share <= _tolerated_share(max(stable.share, stable_lookback.share), LIVE_TOLERATED_ODDS):
        return None

    # The canary has had more than its weight if stable's pods were down or could not be scraped.
    observed_share = canary.num_completed / max(canary.num_completed + stable.num_completed, 1)
    traffic_share = max(progress.traffic_percent / 100, observed_share, MIN_TRAFFIC_SHARE)

    is_shared_with_stable = stable_lookback.num_refused >= SHARED_REFUSAL_RATIO * canary.num_refused
    is_revision_likely = changes.could_explain(cause) and not is_shared_with_stable
    bin_seconds = BIN_SECONDS if is_revision_likely else CAUTIOUS_BIN_SECONDS
    canary_bins = refusals_by_time_bin(canary_intervals, cause, bin_seconds)
    stable_bins = refusals_by_time_bin(stable_intervals, cause, bin_seconds)
    score, onset_bin = max(_routing_cusum(canary_bins, stable_bins, traffic_share, ratio) for ratio in LIVE_ODDS_RATIOS)
    if score >= BREACH_SCORE:
        message = f"it refused {canary} as {cause}, where the stable revision refused {stable}"
        return _breach(cause, message, onset=max(onset_bin * bin_seconds, since))

    # Short steps hold few requests, so a likely cause keeps the canary at its step from the first refusal.
    is_suspect = score >= LIVE_SUSPECT_SCORE or (is_revision_likely and score > 0)
    is_recent = max(canary_bins, default=0) * bin_seconds > context.now - RECENT_SECONDS
    return SUSPECT if is_suspect and is_recent else None


def _compare_with_baseline(
    context: AnalysisContext, baseline: RefusalBaseline, cause: str, changes: RevisionChanges
) -> AnalysisResult | None:
    if baseline.shares is None or not changes.could_explain(cause):
        return None
    stable_share = baseline.shares.get(cause, 0.0)
    if stable_share >= MAX_TOLERATED_SHARE:
        return None  # Stable refused every request too.

    progress = context.progress
    samples = _pooled_samples(context.intervals(context.canary, progress.evidence_since), cause)
    allowed_share = _tolerated_share(stable_share, BASELINE_TOLERATED_ODDS)
    evidence = sequential_test(samples, allowed_share, context.now, BASELINE_CORRELATION_SECONDS)
    if not (evidence.num_over and _exceeds_peak_rate(context, baseline, cause, evidence)):
        return None
    if not context.is_promoted and not evidence.is_breach and context.now - progress.since < RECENT_SECONDS:
        return SUSPECT  # A short last step would otherwise end before the test could decide.
    if not evidence.is_suspect:
        return None
    if not (changes.point_to(cause) or _have_completions_fallen(context, baseline, cause, evidence)):
        return None
    if not evidence.is_breach:
        return SUSPECT

    count = RefusalCount(evidence.num_over, evidence.num_samples)
    message = f"it refused {count} as {cause}, where the stable revision refused {stable_share:.1%}"
    return _breach(cause, message, evidence.onset)


def _pooled_samples(intervals: Iterable[StatsInterval], cause: str) -> list[SampleCounts]:
    """Counts all pods together, in order of time, because one client's requests move from pod to pod."""
    bins: dict[int, list[StatsInterval]] = defaultdict(list)
    for interval in intervals:
        bins[math.floor(interval.end / BIN_SECONDS)].append(interval)

    samples = []
    for index in sorted(bins):
        count = RefusalCount.of(bins[index], cause)
        start = min(interval.start for interval in bins[index])
        end = max(interval.end for interval in bins[index])
        busy_seconds = min(end - start, BIN_SECONDS)
        samples.append(SampleCounts(start, end, busy_seconds, count.num_requests, num_over=count.num_refused))
    return samples


def _exceeds_peak_rate(
    context: AnalysisContext, baseline: RefusalBaseline, cause: str, evidence: BreachEvidence
) -> bool:
    """A bad client's share of the requests also grows when other clients go quiet, but its rate does not."""
    seconds = max(context.now - evidence.onset, BASELINE_CORRELATION_SECONDS)
    return evidence.num_over / seconds > MAX_RATE_OVER_PEAK * baseline.peak_rates.get(cause, 0.0)


def _have_completions_fallen(
    context: AnalysisContext, baseline: RefusalBaseline, cause: str, evidence: BreachEvidence
) -> bool:
    """A new client's refusals come on top of the usual completions. A bad revision's come in their place."""
    count = RefusalCount.of(context.intervals(context.canary, evidence.onset), cause)
    num_expected = baseline.answers_per_second * (context.now - evidence.onset)
    return count.num_completed + count.num_refused / 2 < num_expected
