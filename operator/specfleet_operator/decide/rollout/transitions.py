"""The ways in which a rollout ends or starts over, whether analysis or a user's command brings them about."""

from specfleet_api.status import Cause, NodeRetry, Outcome, RolloutProgress, RolloutResult
from specfleet_operator.decide.analysis.result import AnalysisResult
from specfleet_operator.decide.progress import (
    TrafficSource,
    UserControl,
    enter_phase,
    gets_synthetic_traffic,
    is_breach_accepted,
    set_traffic_source,
    set_user_control,
)
from specfleet_operator.decide.reconcile_state import ReconcileState
from specfleet_operator.decide.rollout import mirroring
from specfleet_operator.decide.speculation import fleet_k
from specfleet_operator.decide.speculation.choose_k import KChange, highest_allowed_k
from specfleet_operator.revision_diff import with_changes
from specfleet_operator.snapshot import Snapshot

MAX_HISTORY = 20
NUM_PROTECTED_RESULTS = 2  # The newest results are never dropped in favour of an old rejection.


def add_to_history(
    state: ReconcileState, revision: str, outcome: Outcome, cause: Cause, changed_fields: list[str] | None
) -> RolloutResult:
    result = RolloutResult(
        revision=revision,
        outcome=outcome,
        time=state.now,
        reason=cause.reason,
        message=cause.message,
        changed_fields=changed_fields,
    )
    history = [result, *state.status.history]
    if len(history) > MAX_HISTORY:
        # Rejections outlast other results, because they are what keeps a bad revision from running again.
        droppable = [old for old in history[NUM_PROTECTED_RESULTS:] if old.outcome != "RolledBack"]
        history.remove(droppable[-1] if droppable else history[-1])
    state.status.history = history
    return result


def promote_when_ready(state: ReconcileState, progress: RolloutProgress, cause: Cause) -> None:
    has_ready_pod = any(replica.ready for replica in state.snapshot.replicas_of(progress.revision))
    if has_ready_pod or state.snapshot.spec.replicas == 0:
        promote(state, progress, cause)


def promote(state: ReconcileState, progress: RolloutProgress, cause: Cause) -> None:
    status = state.status
    rollout_spec = state.snapshot.spec.rollout
    status.previous_revision = status.stable_revision
    status.stable_revision = progress.revision
    fleet_k.adopt_rollout_k(status, progress)
    if status.previous_revision:
        status.warm_until = state.now + rollout_spec.keep_warm

    enter_phase(progress, "Watching", state.now)
    set_user_control(progress, UserControl.NONE)
    set_traffic_source(progress, TrafficSource.CLIENTS)
    progress.node_retry = None
    has_watch_window = status.previous_revision and rollout_spec.watch_window and not is_breach_accepted(progress)
    if not has_watch_window:
        status.rollout = None

    mirroring.record_answers(state.snapshot, progress)
    cause = mirroring.with_answers(cause, progress)
    add_to_history(state, progress.revision, "Promoted", cause, progress.changed_fields)
    message = f"Revision {progress.revision} is stable: {cause.message}"
    state.record_decision("Promoted", with_changes(message, progress.changed_fields))


def restart_step_with_lower_k(state: ReconcileState, progress: RolloutProgress, cause: Cause, lower_k: int) -> None:
    fleet_k.limit_rollout_k(state, progress, KChange(lower_k, cause.message))
    progress.hold = None
    progress.evidence_since = state.now
    enter_phase(progress, progress.phase, state.now)


def fail(
    state: ReconcileState, progress: RolloutProgress, cause: Cause, analysis: AnalysisResult, *, should_pause: bool
) -> None:
    """Rolls the revision back or pauses it, unless its node may be the cause and it can be tried on another first."""
    node = _node_to_leave(state.snapshot, progress, analysis)
    if node is not None:
        _start_node_retry(state, progress, cause, node, onset=analysis.onset or state.now)
    elif should_pause:
        _pause_on_breach(state, progress, cause)
    else:
        onset = progress.node_retry.onset if progress.node_retry else analysis.onset
        roll_back(state, progress, cause, onset)


def _node_to_leave(snapshot: Snapshot, progress: RolloutProgress, analysis: AnalysisResult) -> str | None:
    """The one node on which the breach was seen, if the revision is worth trying on another."""
    if progress.node_retry or analysis.is_node_independent:
        return None
    nodes = {replica.node for replica in snapshot.replicas_of(progress.revision) if replica.node}
    other_ready = [replica for replica in snapshot.replicas if replica.ready and replica.revision != progress.revision]
    is_other_node_known = any(replica.node not in nodes for replica in other_ready)

    if analysis.failed_node in nodes:
        # Its pods serve nothing, so nothing is lost by trying. There is little point only if the stable revision runs
        # on this node and on no other, which suggests that there is no other.
        is_only_node = other_ready and not is_other_node_known and progress.phase != "Watching"
        return None if is_only_node else analysis.failed_node

    # Its pods do serve, so the other revisions must have half of the capacity to stand in for them.
    can_be_spared = 2 * len(other_ready) >= progress.capacity
    return nodes.pop() if len(nodes) == 1 and is_other_node_known and can_be_spared else None


def _start_node_retry(state: ReconcileState, progress: RolloutProgress, cause: Cause, node: str, onset: float) -> None:
    progress.node_retry = NodeRetry(reason=cause.reason, message=cause.message, node=node, onset=onset)
    progress.ready_replicas = 0
    progress.had_traffic = False
    progress.evidence_since = state.now
    enter_phase(progress, "Watching" if progress.phase == "Watching" else "Waiting", state.now)
    message = (
        f"Revision {progress.revision} failed on node {node}, and is tried on another in case the node is the cause: "
        f"{cause.message}"
    )
    state.record_decision("SecondOpinion", message, is_warning=True)


def _pause_on_breach(state: ReconcileState, progress: RolloutProgress, cause: Cause) -> None:
    if progress.phase == "Watching":
        make_stable(state, state.status.previous_revision)
    enter_phase(progress, "Paused", state.now)
    progress.hold = cause
    mirroring.record_answers(state.snapshot, progress)
    progress.node_retry = None
    set_user_control(progress, UserControl.NONE)
    if gets_synthetic_traffic(progress):
        set_traffic_source(progress, TrafficSource.CLIENTS)


def roll_back(state: ReconcileState, progress: RolloutProgress, cause: Cause, onset: float | None = None) -> None:
    if progress.phase == "Watching":
        make_stable(state, state.status.previous_revision)
    mirroring.record_answers(state.snapshot, progress)
    result = reject(state, progress.revision, mirroring.with_answers(cause, progress), progress.changed_fields)
    if onset is not None:
        result.seconds_to_decide = round(max(state.now - onset, 0), 1)


def make_stable(state: ReconcileState, revision: str | None) -> None:
    """Goes back to a revision that was stable before."""
    status = state.status
    status.stable_revision = revision
    status.previous_revision = None
    status.warm_until = None
    fleet_k.set_stable_k(state, status.pin.k if status.pin else highest_allowed_k(state.snapshot.spec.speculation))


def reject(state: ReconcileState, revision: str, cause: Cause, changed_fields: list[str] | None) -> RolloutResult:
    """Ends the rollout, and keeps the revision from being rolled out again until a user retries it."""
    state.status.rollout = None
    state.breach = None
    message = f"Revision {revision} is rolled back to {state.status.stable_revision}: {cause.message}"
    state.record_decision("RolledBack", with_changes(message, changed_fields), is_warning=True)
    return add_to_history(state, revision, "RolledBack", cause, changed_fields)
