"""Starts and supersedes rollouts as the spec changes, and recovers a status that a restore has lost."""

from specfleet_api.status import Cause, RolloutProgress, Status
from specfleet_operator.decide.progress import TrafficSource, rollout_steps, set_traffic_source
from specfleet_operator.decide.reconcile_state import ReconcileState
from specfleet_operator.decide.rollout.transitions import add_to_history
from specfleet_operator.decide.speculation import fleet_k
from specfleet_operator.decide.speculation.choose_k import highest_allowed_k
from specfleet_operator.revision_diff import changed_fields, with_changes
from specfleet_operator.revisions import StatusBackup


def restore_lost_status(state: ReconcileState) -> StatusBackup | None:
    """A restore from backup brings back everything but status. Returns the backup of it that was used, if any."""
    status = state.status
    if status.stable_revision:
        return None
    records = state.snapshot.records
    backups = {revision: record.status_backup for revision, record in records.items() if record.status_backup}
    if not backups:
        return None

    def last_result_time(revision: str) -> float:
        return max((result.time for result in backups[revision].history), default=0)

    # There are two only if the cluster was backed up while the annotation moved from one record to the next.
    stable = max(backups, key=last_result_time)
    backup = backups[stable].model_copy(deep=True)
    status.stable_revision = stable
    status.rollout = None
    status.history = backup.history
    status.receipts = backup.receipts
    status.pin = backup.pin
    fleet_k.set_stable_k(state, highest_allowed_k(state.snapshot.spec.speculation))

    rejected = ", ".join(result.revision for result in status.results_with("RolledBack")) or "none"
    message = f"Status was restored from ControllerRevisions. Revision {stable} is stable; rejected: {rejected}"
    state.record_decision("Restored", message)
    return backup


def track_replicas(state: ReconcileState) -> None:
    """Holds back a scale-down that comes with a new revision, since it may be safe only with that revision.

    The stable revision keeps its size, in `held_replicas`, until the new one is promoted. A change of `replicas` alone
    applies at once.
    """
    status = state.status
    revision = state.snapshot.revision
    replicas = state.snapshot.spec.replicas
    replicas_before = status.observed_replicas or 0

    if revision != status.latest_revision:
        if status.latest_revision != status.stable_revision:  # The last edit's scale-down may be held too.
            replicas_before = status.held_replicas or replicas_before
        is_held = replicas < replicas_before and revision != status.stable_revision
        status.held_replicas = replicas_before if is_held else None
    elif replicas != replicas_before:
        status.held_replicas = None
        if status.rollout:
            status.rollout.capacity = min(status.rollout.capacity, replicas)

    status.observed_replicas = replicas
    status.latest_revision = revision


def sync_rollout_with_spec(state: ReconcileState) -> None:
    """Ends a rollout that the spec has left behind, and starts one if its revision is neither stable nor rejected."""
    status = state.status
    revision = state.snapshot.revision
    progress = status.rollout
    if progress and progress.revision != revision:
        if progress.phase != "Watching":
            cause = Cause(reason="SpecChanged", message=f"the spec changed to revision {revision}")
            add_to_history(state, progress.revision, "Superseded", cause, progress.changed_fields)
        status.rollout = None
    elif progress and progress.phase == "Paused" and state.snapshot.spec.slo.on_breach != "Pause":
        status.rollout = None  # It starts again, under the new policy.

    if status.rollout is None and revision != status.stable_revision and not status.rejection(revision):
        _start_rollout(state)
    update_canary_revision(status)


def update_canary_revision(status: Status) -> None:
    progress = status.rollout
    status.canary_revision = progress.revision if progress and progress.phase != "Watching" else None


def _start_rollout(state: ReconcileState) -> None:
    snapshot = state.snapshot
    status = state.status
    stable = status.stable_revision
    progress = RolloutProgress(
        revision=snapshot.revision,
        since=state.now,
        evidence_since=state.now,
        capacity=min(len(snapshot.serving_replicas), status.held_replicas or snapshot.spec.replicas),
        k=highest_allowed_k(snapshot.spec.speculation),
    )
    status.rollout = progress
    status.previous_revision = None
    status.warm_until = None
    if stable is None:
        state.record_decision("RolloutStarted", f"Revision {snapshot.revision} starts as the first revision")
        return

    steps = snapshot.spec.rollout.steps
    progress.began_mirrored = steps[0] == 0 if steps else snapshot.spec.gateway is not None
    if snapshot.spec.golden:
        set_traffic_source(progress, TrafficSource.GOLDEN_CHECK)
    if stable in snapshot.records:
        progress.changed_fields = changed_fields(snapshot.records[stable].resolved, snapshot.spec_fields) or None
    weights = ", ".join(f"{weight}%" for weight in rollout_steps(snapshot.spec, progress))
    message = f"Revision {snapshot.revision} starts to replace {stable}, in steps of {weights}"
    state.record_decision("RolloutStarted", with_changes(message, progress.changed_fields))
