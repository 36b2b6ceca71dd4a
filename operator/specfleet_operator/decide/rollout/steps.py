"""Moves a healthy revision through the canary steps, and then through the watch window.

Each step has two phases. It is Waiting until the step's pods serve, and then Analysing for `stepDuration`.
"""

from specfleet_api.status import Cause, RolloutProgress
from specfleet_api.units import format_duration
from specfleet_operator.decide.analysis.canary import analyzed_replicas
from specfleet_operator.decide.placement.desired import num_canary_pods
from specfleet_operator.decide.progress import (
    TrafficSource,
    enter_phase,
    gets_synthetic_traffic,
    is_at_mirror_step,
    is_paused_by_user,
    rollout_steps,
    set_traffic_source,
    step_weight,
    update_clock,
)
from specfleet_operator.decide.reconcile_state import ReconcileState
from specfleet_operator.decide.rollout import mirroring
from specfleet_operator.decide.rollout.transitions import promote
from specfleet_operator.snapshot import Replica, Snapshot

MIN_OBSERVED_SECONDS = 10.0  # A new leader scrapes a canary for this long itself before it advances it.
WATCH_CHECKPOINT_SECONDS = 60.0  # The watch window's clock is written to status after this much traffic.


def advance_canary(state: ReconcileState, progress: RolloutProgress) -> None:
    spec = state.snapshot.spec
    now = state.now
    update_clock(progress, now)  # A hold may just have ended.

    # `rollout.steps` and `rollout.probes` can be edited during a rollout.
    progress.step = min(progress.step, len(rollout_steps(spec, progress)) - 1)
    if spec.rollout.probes is None:
        set_traffic_source(progress, TrafficSource.CLIENTS)

    replicas = analyzed_replicas(state.snapshot, progress)
    num_serving = _num_with_traffic(state.snapshot, progress, replicas)
    had_traffic_before = progress.had_traffic
    if any(replica.series.traffic_since(progress.evidence_since) for replica in replicas):
        progress.had_traffic = True

    if num_serving < num_canary_pods(spec, step_weight(spec, progress)):
        # Each additional pod restarts the clock of the progress deadline.
        if progress.phase != "Waiting" or num_serving > progress.ready_replicas:
            enter_phase(progress, "Waiting", now)
    elif progress.phase == "Waiting":
        enter_phase(progress, "Analysing", now)
    elif num_serving and spec.rollout.probes and not progress.had_traffic:
        if now - progress.since >= spec.rollout.probes.after:
            set_traffic_source(progress, TrafficSource.SYNTHETIC)
    elif gets_synthetic_traffic(progress) and not had_traffic_before:
        enter_phase(progress, "Analysing", now)  # The step starts again with the first synthetic request.
    elif not is_paused_by_user(progress) and (num_serving == 0 or _is_step_complete(state, progress)):
        _finish_step(state, progress)  # With `replicas: 0` there is nothing to observe, so a step ends at once.

    progress.ready_replicas = max(progress.ready_replicas, num_serving)


def _num_with_traffic(snapshot: Snapshot, progress: RolloutProgress, replicas: list[Replica]) -> int:
    """The canary's pods that requests can reach. At a step of 0 those are copies."""
    if not is_at_mirror_step(snapshot.spec, progress):
        return sum(replica.is_serving for replica in replicas)
    return sum(map(mirroring.can_take_copies, replicas)) if mirroring.can_mirror(snapshot) else 0


def skip_mirror_step(state: ReconcileState, progress: RolloutProgress, obstacle: Cause) -> None:
    message = f"Revision {progress.revision} skips the step of 0, so clients will meet it: {obstacle.message}"
    state.record_decision("MirrorSkipped", message, is_warning=True)
    progress.hold = None
    _finish_step(state, progress)


def _is_step_complete(state: ReconcileState, progress: RolloutProgress) -> bool:
    """The step must have lasted its time, and this leader must have recent statistics from within it."""
    step_duration = state.snapshot.spec.rollout.step_duration
    if state.now - progress.since < step_duration:
        return False
    is_mirrored = is_at_mirror_step(state.snapshot.spec, progress)
    if is_mirrored and mirroring.seconds_without_copy(state.snapshot, progress, state.now) is not None:
        return False
    return any(
        series.fresh_stats(state.now)
        and series.read_at >= progress.since
        and state.now - series.first_read_at >= min(step_duration, MIN_OBSERVED_SECONDS)
        for series in state.snapshot.series_of(progress.revision)
    )


def _finish_step(state: ReconcileState, progress: RolloutProgress) -> None:
    mirroring.record_answers(state.snapshot, progress)
    if progress.step + 1 == len(rollout_steps(state.snapshot.spec, progress)):
        promote(state, progress, _promotion_cause(state, progress))
        return
    progress.step += 1
    progress.silent_since = None
    progress.node_retry = None
    enter_phase(progress, "Waiting", state.now)


def _promotion_cause(state: ReconcileState, progress: RolloutProgress) -> Cause:
    if state.breach:
        return Cause(reason="BreachObserved", message=f"onBreach is Observe, and {state.breach.message}")
    if not progress.had_traffic:
        return Cause(reason="NoEvidence", message="on health alone: it had no traffic, so there is no evidence")

    all_series = state.snapshot.series_of(progress.revision)
    intervals = [interval for series in all_series for interval in series.traffic_since(progress.evidence_since)]
    num_requests = sum(interval.num_completed for interval in intervals)
    num_tokens = sum(sum(interval.histogram("time_per_token").values()) for interval in intervals)
    traffic = f"{num_requests} requests and {num_tokens} tokens"
    if gets_synthetic_traffic(progress):
        traffic += ", with synthetic probes"
    duration = format_duration(state.now - progress.evidence_since)
    return Cause(reason="AnalysisPassed", message=f"no breach in {traffic}, after {duration}")


def advance_watch_window(state: ReconcileState, progress: RolloutProgress) -> None:
    """The window counts only time with traffic, as the busiest pod saw it."""
    busy_seconds_by_pod = [
        sum(interval.busy_seconds for interval in series.traffic_since(progress.since))
        for series in state.snapshot.series_of(progress.revision)
    ]
    busy_seconds = max(busy_seconds_by_pod, default=0)

    if progress.watched_seconds + busy_seconds >= state.snapshot.spec.rollout.watch_window:
        state.status.rollout = None
    elif busy_seconds >= WATCH_CHECKPOINT_SECONDS:
        progress.watched_seconds += round(busy_seconds)
        progress.since = state.now
        progress.node_retry = None  # It has run well on the other node.
