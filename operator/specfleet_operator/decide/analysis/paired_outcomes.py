"""Finds whether a mirrored canary refuses or fails requests that the stable revision answered.

The gateway reports how each pair ended. A bad client's request is refused by both revisions, so it never counts.
"""

from collections import Counter
from collections.abc import Sequence

from specfleet_api.mirror import PairOutcome
from specfleet_api.refusals import RefusalCause
from specfleet_api.status import Cause
from specfleet_operator.decide.analysis.objectives import DEFAULT_ERROR_RATE_FACTOR, MIN_ALLOWED_SHARE
from specfleet_operator.decide.analysis.refusals import (
    BASELINE_CORRELATION_SECONDS,
    MAX_PROVEN_SHARE,
    MAX_TOLERATED_SHARE,
    MIN_TOLERATED_EXCESS,
)
from specfleet_operator.decide.analysis.result import (
    SUSPECT,
    AnalysisContext,
    AnalysisResult,
    AnalysisVerdict,
    most_severe,
)
from specfleet_operator.decide.analysis.sequential import (
    CORRELATION_SECONDS,
    MIN_INCIDENTS,
    RECENT_SECONDS,
    BreachEvidence,
    SampleCounts,
    sequential_test,
)
from specfleet_operator.mirror_series import PairInterval

SUSPECT_SILENCE_SECONDS = 5.0  # A canary that owes responses and has been silent for this long does not advance.
UNREACHABLE_SECONDS = 2.0  # If the operator has not read the canary for this long either, its node may be gone.

STABLE_ANSWERED = (
    PairOutcome.SAME,
    PairOutcome.DIFFERENT,
    PairOutcome.REFUSED,
    PairOutcome.NOT_FOUND,
    PairOutcome.SHED,
    PairOutcome.FAILED,
    PairOutcome.HUNG,
)
FAILURES = (PairOutcome.FAILED, PairOutcome.HUNG)


def analyze_pairs(context: AnalysisContext) -> AnalysisResult:
    series = context.snapshot.gateway.mirror
    intervals = series.intervals_since(context.progress.evidence_since)
    may_be_hung = series.silent_seconds >= SUSPECT_SILENCE_SECONDS or _did_last_pairs_hang(intervals, context.now)
    return most_severe(
        [
            _check_refusals(context, intervals),
            _check_failures(context, intervals),
            _check_shedding(context, intervals),
            SUSPECT if may_be_hung else None,
        ]
    )


def _count(intervals: Sequence[PairInterval], outcomes: Sequence[PairOutcome]) -> int:
    return sum(interval.outcomes[outcome] for interval in intervals for outcome in outcomes)


def _did_last_pairs_hang(intervals: list[PairInterval], now: float) -> bool:
    """The gateway gives up on a hung copy, which ends the silence that it reports, but is no sign of life."""
    last = [interval for interval in intervals[-1:] if interval.end > now - RECENT_SECONDS]
    return 0 < _count(last, [PairOutcome.HUNG]) == _count(last, STABLE_ANSWERED)


def _check_refusals(context: AnalysisContext, intervals: list[PairInterval]) -> AnalysisResult | None:
    """Load does not cause these refusals, so each is proof, and no test is needed."""
    causes: Counter[str] = Counter()
    for interval in context.intervals(context.canary, context.progress.evidence_since):
        causes.update(interval.refused.by_cause)

    # A dropped model name gives 404 too, and `clients` decides about that.
    refusals = [PairOutcome.REFUSED]
    if not causes[RefusalCause.UNKNOWN_MODEL]:
        refusals.append(PairOutcome.NOT_FOUND)
    num_refused = _count(intervals, refusals)
    num_pairs = _count(intervals, STABLE_ANSWERED)
    if num_refused <= MAX_PROVEN_SHARE * num_pairs:
        return None

    refusing = [interval for interval in intervals if _count([interval], refusals)]
    if num_refused < MIN_INCIDENTS:
        return SUSPECT if refusing[-1].end > context.now - RECENT_SECONDS else None

    message = f"it refused {_describe_share(num_refused, num_pairs)}"
    known_causes = [cause for cause in RefusalCause if causes[cause]]
    if known_causes:
        message += f"; its pod counts refusals as {', '.join(known_causes)}"
    cause = Cause(reason="RequestsRefused", message=message)
    return AnalysisResult(AnalysisVerdict.BREACH, cause, refusing[0].start, is_node_independent=True)


def _check_failures(context: AnalysisContext, intervals: list[PairInterval]) -> AnalysisResult | None:
    """Unlike a pod's own count of errors, this has the responses that broke off or never came."""
    # Copies also fail while the canary's node is cut off, or its pod is evicted. Those are not the revision's fault.
    all_series = context.snapshot.series_of(context.canary)
    reachable_since = min((max(series.first_read_at, series.reconnected_at) for series in all_series), default=0.0)
    intervals = [interval for interval in intervals if interval.start >= reachable_since]

    error_rate = context.snapshot.spec.slo.error_rate
    min_share = MIN_TOLERATED_EXCESS if error_rate is None else max(error_rate, MIN_ALLOWED_SHARE)
    evidence = _test(intervals, FAILURES, PairOutcome.STABLE_FAILED, min_share, CORRELATION_SECONDS, context.now)
    is_readable = any(context.now - series.read_at < UNREACHABLE_SECONDS for series in all_series)
    if evidence.is_breach and not is_readable:
        return SUSPECT

    message = f"it failed {_describe_share(evidence.num_over, evidence.num_samples)}"
    num_hung = _count([interval for interval in intervals if interval.start >= evidence.onset], [PairOutcome.HUNG])
    if num_hung:
        message += f", and {num_hung} of those hung"
    return _to_result(evidence, Cause(reason="ErrorRate", message=message))


def _check_shedding(context: AnalysisContext, intervals: list[PairInterval]) -> AnalysisResult | None:
    """A canary starts with an empty prefix cache and may shed until that has filled, so this test is a slow one."""
    shed = [PairOutcome.SHED]
    evidence = _test(
        intervals, shed, PairOutcome.STABLE_SHED, MIN_TOLERATED_EXCESS, BASELINE_CORRELATION_SECONDS, context.now
    )
    message = f"it responded with 429 to {_describe_share(evidence.num_over, evidence.num_samples)}"
    return _to_result(evidence, Cause(reason="RequestsRefused", message=message))


def _test(
    intervals: list[PairInterval],
    canary_only: Sequence[PairOutcome],
    stable_only: PairOutcome,
    min_share: float,
    correlation_seconds: float,
    now: float,
) -> BreachEvidence:
    """Two equal pods each fail some requests that the other answers, so the canary may fail twice as many as stable."""
    paired = [*STABLE_ANSWERED, stable_only]
    stable_share = _count(intervals, [stable_only]) / max(_count(intervals, paired), 1)
    allowed_share = min(max(min_share, DEFAULT_ERROR_RATE_FACTOR * stable_share), MAX_TOLERATED_SHARE)
    samples = [
        SampleCounts(
            interval.start,
            interval.end,
            busy_seconds=interval.end - interval.start,
            num_samples=_count([interval], paired),
            num_over=_count([interval], canary_only),
        )
        for interval in intervals
    ]
    return sequential_test(samples, allowed_share, now, correlation_seconds)


def _to_result(evidence: BreachEvidence, cause: Cause) -> AnalysisResult | None:
    if evidence.is_breach:
        return AnalysisResult(AnalysisVerdict.BREACH, cause, evidence.onset)
    return SUSPECT if evidence.is_suspect else None


def _describe_share(count: int, num_pairs: int) -> str:
    return (
        f"{count} of {num_pairs} mirrored requests ({count / max(num_pairs, 1):.1%}) where the stable revision answered"
    )
