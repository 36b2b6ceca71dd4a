"""Finds whether the revision being rolled out is in breach, and if so, what caused the breach.

A rollback helps only if the revision is the cause. So a breach of a latency objective is attributed by comparing the
revision with stable, and may turn out to be due to load, to a missing draft pool or to the cost of drafts.

`objectives` counts the samples that are over each limit, `sequential` decides when they amount to a breach, and
`step_times` makes the comparison. `rollout.transitions.fail` acts on a breach, and may try another node before it rolls
the revision back. At a step of 0, `paired_times` and `paired_outcomes` also compare the two on the same requests.
"""

from collections import Counter

from specfleet_api.status import Cause, RolloutProgress
from specfleet_operator.decide.analysis import objectives
from specfleet_operator.decide.analysis.objectives import ObjectiveViolation
from specfleet_operator.decide.analysis.paired_outcomes import analyze_pairs
from specfleet_operator.decide.analysis.paired_times import find_paired_violations
from specfleet_operator.decide.analysis.refusals import analyze_refusals
from specfleet_operator.decide.analysis.result import (
    CLEAR,
    SUSPECT,
    AnalysisContext,
    AnalysisResult,
    AnalysisVerdict,
    most_severe,
)
from specfleet_operator.decide.analysis.sequential import RECENT_SECONDS
from specfleet_operator.decide.analysis.step_times import MAX_NOISE_SLOWDOWN, step_time_baseline
from specfleet_operator.decide.health.pod_faults import find_revision_fault, seconds_without_step
from specfleet_operator.decide.health.scheduling import has_no_room_for_retry
from specfleet_operator.decide.placement.pools import is_pool_degraded
from specfleet_operator.decide.progress import (
    METRICS_UNAVAILABLE,
    POOL_UNAVAILABLE,
    can_recreate_canary,
    is_held_for,
    may_have_lost_node,
)
from specfleet_operator.decide.speculation.choose_k import (
    MIN_PROBES,
    highest_allowed_k,
    probe_windows,
    relative_time_per_token,
)
from specfleet_operator.series import StatsInterval
from specfleet_operator.snapshot import Replica, Snapshot

MAX_TIME_AT_LOWER_K = 0.95  # To explain a breach, a lower K must bring the time per token down to this share.
SUSPECT_HANG_SECONDS = 5.0  # A canary that has finished no step for this long does not advance.


def analyze(context: AnalysisContext) -> AnalysisResult:
    replicas = analyzed_replicas(context.snapshot, context.progress)
    return (
        find_pod_failure(context.snapshot, context.progress, context.now)
        or _find_unreadable(context, replicas)
        or _analyze_traffic(context, replicas)
    )


def _analyze_traffic(context: AnalysisContext, replicas: list[Replica]) -> AnalysisResult:
    results = [_check_objectives_across_nodes(context, replicas), analyze_refusals(context)]
    if context.is_mirrored:
        for violation in find_paired_violations(context, replicas):
            results.append(_attribute_breach(context, violation) if violation.evidence.is_breach else SUSPECT)
        results.append(analyze_pairs(context))
    return most_severe(results)


def analyzed_replicas(snapshot: Snapshot, progress: RolloutProgress) -> list[Replica]:
    """During a node retry, the pods on the first node have already been judged, and are left out."""
    replicas = snapshot.replicas_of(progress.revision)
    if progress.node_retry is None:
        return replicas
    return [replica for replica in replicas if replica.node != progress.node_retry.node]


def find_pod_failure(snapshot: Snapshot, progress: RolloutProgress, now: float) -> AnalysisResult | None:
    """Finds a breach that shows without traffic: the revision's pods fail to start, crash or hang."""
    retry = progress.node_retry
    if retry and has_no_room_for_retry(snapshot, progress, now):
        message = f"{retry.message}; no other node has room to try it again"
        return AnalysisResult(AnalysisVerdict.BREACH, Cause(reason=retry.reason, message=message), retry.onset)

    fault = find_revision_fault(analyzed_replicas(snapshot, progress), now)
    if fault is None:
        return None
    return AnalysisResult(AnalysisVerdict.BREACH, fault.cause, fault.onset, failed_node=fault.node)


def _find_unreadable(context: AnalysisContext, replicas: list[Replica]) -> AnalysisResult | None:
    ready_series = [replica.series for replica in replicas if replica.ready]

    # A successful scrape ends the hold, as does the loss of the pods. A new leader, which has tried none, does not.
    if is_held_for(context.progress, METRICS_UNAVAILABLE):
        can_start_again = not replicas and can_recreate_canary(context.snapshot.spec)
        were_pods_lost = not ready_series and may_have_lost_node(context.progress, context.now)
        if can_start_again or were_pods_lost or any(series.fresh_stats(context.now) for series in ready_series):
            return None
        return AnalysisResult(AnalysisVerdict.UNREADABLE, context.progress.hold)

    if ready_series and all(series.is_unreadable(context.now) for series in ready_series):
        message = f"/stats cannot be read on any of its {len(ready_series)} ready pods"
        return AnalysisResult(AnalysisVerdict.UNREADABLE, Cause(reason=METRICS_UNAVAILABLE, message=message))
    return None


def _check_objectives_across_nodes(context: AnalysisContext, replicas: list[Replica]) -> AnalysisResult:
    """Most pods must be in breach. If one node holds most of the pods, most of those on other nodes must be too."""
    result = _check_objectives(context, replicas)
    if result.verdict is not AnalysisVerdict.BREACH:
        return result

    busiest_node, num_pods = Counter(replica.node for replica in replicas).most_common(1)[0]
    since = context.now - RECENT_SECONDS
    elsewhere = [
        replica for replica in replicas if replica.node != busiest_node and replica.series.traffic_since(since)
    ]
    if num_pods > len(replicas) / 2 and elsewhere:
        result_elsewhere = _check_objectives(context, elsewhere)
        if result_elsewhere.verdict is not AnalysisVerdict.BREACH:
            return result_elsewhere
    return result


def _check_objectives(context: AnalysisContext, replicas: list[Replica]) -> AnalysisResult:
    since = context.now - RECENT_SECONDS
    canary_objectives = objectives.canary_objectives(
        context.snapshot.spec.slo,
        stable_step_times=step_time_baseline(context.snapshot, context.stable, since),
        stable_traffic=context.total_traffic(context.stable, since),
        is_promoted=context.is_promoted,
        has_pairs=context.has_pairs,
    )
    all_series = [replica.series for replica in replicas]
    violations = objectives.find_violations(canary_objectives, all_series, context.progress.evidence_since, context.now)

    breaches = [violation for violation in violations if violation.evidence.is_breach]
    if breaches:
        return most_severe(_attribute_breach(context, breach) for breach in breaches)
    may_be_hung = any(
        seconds_without_step(replica, context.now) >= SUSPECT_HANG_SECONDS for replica in replicas if replica.ready
    )
    return SUSPECT if violations or may_be_hung else CLEAR


def _explained(
    breach: ObjectiveViolation, verdict: AnalysisVerdict, reason: str, explanation: str, lower_k: int = 0
) -> AnalysisResult:
    cause = Cause(reason=reason, message=f"{breach.message}; {explanation}")
    return AnalysisResult(verdict, cause, breach.evidence.onset, lower_k)


def _due_to_revision(breach: ObjectiveViolation, explanation: str) -> AnalysisResult:
    return _explained(breach, AnalysisVerdict.BREACH, breach.objective.reason, explanation)


def _due_to_load(breach: ObjectiveViolation, explanation: str) -> AnalysisResult:
    return _explained(breach, AnalysisVerdict.EXTERNAL_BREACH, "Overloaded", explanation)


def _attribute_breach(context: AnalysisContext, breach: ObjectiveViolation) -> AnalysisResult:
    """Tries each explanation in turn. The first that fits decides."""
    snapshot = context.snapshot
    if breach.objective.kind == "errors":
        stable_series = snapshot.series_of(context.stable)
        if objectives.check_objective(breach.objective, stable_series, context.progress.evidence_since, context.now):
            return _due_to_load(breach, "the stable revision has errors too")
        return _due_to_revision(breach, "the stable revision is within the limit")

    onset = breach.evidence.onset
    traffic = context.total_traffic(context.canary, onset)
    slowdown = step_time_baseline(snapshot, context.stable, onset).slowdown(traffic)
    comparison = f"engine steps take {slowdown or 0:.1f}x as long as the stable revision's for batches of the same size"
    if breach.objective.kind == "speed" or (slowdown and slowdown > MAX_NOISE_SLOWDOWN):
        return _due_to_revision(breach, comparison)

    if is_pool_degraded(snapshot, context.canary, context.now):
        explanation = "its draft pool is short of replicas or unreachable, which may explain that"
        return _explained(breach, AnalysisVerdict.EXTERNAL_BREACH, POOL_UNAVAILABLE, explanation)

    lower_k = _find_faster_k(context, breach, traffic)
    if lower_k is not None:
        explanation = "drafts cost more time than they save"
        return _explained(breach, AnalysisVerdict.DRAFTS_TOO_COSTLY, breach.objective.reason, explanation, lower_k)

    regression = _describe_lost_capacity(context, traffic) or _describe_worse_drafts(context, traffic)
    if regression:
        return _due_to_revision(breach, regression)

    if slowdown:
        return _due_to_load(breach, f"{comparison}, so the cause is load and not the revision")
    if traffic.queued_seconds > traffic.busy_seconds / 2:
        return _due_to_load(breach, "requests are queueing, and the stable revision has no step times to compare")
    return _due_to_revision(breach, "requests are not queueing, and the stable revision has no step times to compare")


def _find_faster_k(context: AnalysisContext, breach: ObjectiveViolation, traffic: StatsInterval) -> int | None:
    """A lower K gains only a little, so it is tried only if most of the slow samples are near the limit."""
    is_marginal = breach.evidence.num_far_over <= breach.evidence.num_over / 2
    if context.snapshot.status.pin or not is_marginal or traffic.probes.count < MIN_PROBES:
        return None

    current_k = context.progress.k
    lower_ks = [k for k in context.snapshot.spec.speculation.allowed_k if k < current_k]
    if not lower_ks:
        return None
    best_time, best_k = min((relative_time_per_token(traffic.probes, k), k) for k in lower_ks)
    current_time = relative_time_per_token(traffic.probes, current_k)
    return best_k if best_time <= MAX_TIME_AT_LOWER_K * current_time else None


def _describe_lost_capacity(context: AnalysisContext, traffic: StatsInterval) -> str | None:
    lost_pods = context.describe_lost_pods()
    if lost_pods:
        return lost_pods
    smaller_cache = context.describe_smaller_cache()
    if smaller_cache and traffic.queued_seconds:
        return f"requests queue for {smaller_cache}"
    return None


def _describe_worse_drafts(context: AnalysisContext, traffic: StatsInterval) -> str | None:
    """Steps that take the same time still yield fewer tokens if fewer draft tokens are accepted."""
    stable_series = context.snapshot.series_of(context.stable)
    stable_probes = next(probe_windows(stable_series, 0.0, context.now), None)
    if stable_probes is None or traffic.probes.count < MIN_PROBES:
        return None

    # A pod does not draft when that would slow it down, so neither time counts as more than 1.
    k = highest_allowed_k(context.snapshot.spec.speculation)
    canary_time = min(relative_time_per_token(traffic.probes, k), 1)
    stable_time = min(relative_time_per_token(stable_probes, k), 1)
    ratio = canary_time / stable_time
    if ratio > MAX_NOISE_SLOWDOWN:
        return f"with its drafts a token takes {ratio:.1f}x as long as with the stable revision's"
    return None
