"""Says why a deployment cannot reach its spec without a user's help, which makes it Stalled."""

from specfleet_api.resource import RETRY_ANNOTATION
from specfleet_api.status import Cause
from specfleet_api.units import format_duration
from specfleet_operator.decide.health.pod_faults import CRASH_LOOP, MISCONFIGURED, NODE_FAULT, find_fault
from specfleet_operator.decide.health.scheduling import describe_wait_for_node, wait_after_failure_seconds
from specfleet_operator.decide.placement.desired import DesiredRevision, DesiredState
from specfleet_operator.decide.placement.replicas import Placement
from specfleet_operator.decide.progress import (
    GOLDEN_NOT_RUN,
    METRICS_UNAVAILABLE,
    MIRROR_UNAVAILABLE,
    NODE_LOSS_SECONDS,
    UserControl,
    gets_synthetic_traffic,
    is_held_for,
    is_past_deadline,
    may_have_lost_node,
    user_control,
)
from specfleet_operator.decide.reconcile_state import ReconcileState
from specfleet_operator.decide.status.components import find_gateway_failure
from specfleet_operator.revision_diff import with_changes
from specfleet_operator.snapshot import PROBE_JOB, Snapshot

RECORD_MISSING = "RecordMissing"
RETRY_ADVICE = f"Change the spec, or retry with `kubectl specfleet retry` or a new {RETRY_ANNOTATION} annotation."
PODS_REMOVED_ADVICE = "Its pods were removed to make room for the stable revision, so run `kubectl specfleet retry`."


def find_stalled_cause(state: ReconcileState, desired: DesiredState, placement: Placement) -> Cause | None:
    """Only the first cause is reported."""
    snapshot = state.snapshot
    primary = desired.primary
    return (
        # This comes first because the advice for the others assumes that stable's pods can be replaced.
        _missing_record(snapshot, primary.revision, placement)
        or _rolled_back(state)
        or _paused_on_breach(state)
        or snapshot.service_conflict
        or _mirror_unavailable(state)
        or _no_working_node(state, primary)
        or _pod_cannot_start(state, primary, placement)
        or _pod_refused(snapshot, primary.revision, placement)
        or _metrics_unavailable(state)
        or _synthetic_traffic_failed(state)
        or _golden_check_not_run(state)
        or find_gateway_failure(state)
        or find_network_error(snapshot)
        or _deadline_exceeded(state, primary)
    )


def _missing_record(snapshot: Snapshot, revision: str, placement: Placement) -> Cause | None:
    can_be_recreated = revision == snapshot.revision
    if revision not in placement.create or revision in snapshot.records or can_be_recreated:
        return None
    message = f"A pod of revision {revision} cannot be created: its ControllerRevision was deleted"
    return Cause(reason=RECORD_MISSING, message=message)


def _rolled_back(state: ReconcileState) -> Cause | None:
    rejection = state.status.rejection(state.snapshot.revision)
    if rejection is None:
        return None
    reason = MISCONFIGURED if rejection.reason == MISCONFIGURED else "RolledBack"
    message = f"Revision {rejection.revision} was rolled back: {rejection.message}"
    return Cause(reason=reason, message=f"{with_changes(message, rejection.changed_fields)}. {RETRY_ADVICE}")


def _paused_on_breach(state: ReconcileState) -> Cause | None:
    progress = state.status.rollout
    if not (progress and progress.phase == "Paused" and progress.hold):
        return None
    message = f"Revision {progress.revision} is out of traffic: {progress.hold.message}"
    return Cause(reason="PausedOnBreach", message=f"{with_changes(message, progress.changed_fields)}. {RETRY_ADVICE}")


def _no_working_node(state: ReconcileState, primary: DesiredRevision) -> Cause | None:
    """This lasts until the pods are ready or have found other nodes, so that it does not flap at each retry."""
    entries = [entry for entry in state.status.faulty_nodes if entry.revision == primary.revision]
    if not entries:
        return None
    faulty_nodes = {entry.node for entry in entries}
    replicas = state.snapshot.replicas_of(primary.revision)
    placed = [replica for replica in replicas if replica.ready or (replica.node and replica.node not in faulty_nodes)]
    if len(placed) >= primary.num_pods:
        return None

    previous = state.snapshot.status.condition("Stalled")
    was_stalled = previous is not None and previous.reason == NODE_FAULT
    has_no_room = any(replica.is_unschedulable and replica.avoided_nodes for replica in replicas)
    # An autoscaler may bring a working node. But where several nodes have failed, a new one is likely to fail too.
    waited_seconds = state.now - min(entry.since or entry.time for entry in entries)
    is_hopeless = len(entries) > 1 or waited_seconds >= wait_after_failure_seconds(state.snapshot.spec)
    if not (was_stalled or (has_no_room and is_hopeless) or _is_rollout_overdue(state)):
        return None
    message = (
        f"Revision {primary.revision} cannot run on node {', '.join(sorted(faulty_nodes))}, and no other node has "
        f"room. {entries[0].message}"
    )
    return Cause(reason=NODE_FAULT, message=message)


def _pod_cannot_start(state: ReconcileState, primary: DesiredRevision, placement: Placement) -> Cause | None:
    snapshot = state.snapshot
    replicas = snapshot.replicas_of(primary.revision)
    for replica in replicas:
        fault = None if replica.name in placement.retiring else find_fault(replica, state.now)
        if fault is None or replica.is_unschedulable:
            continue
        if fault.cause.reason == NODE_FAULT and replica.crashed:
            continue  # The group is about to be tried on other nodes.
        return fault.cause

    # A crash loop is still reported while one crashed group gives way to the next.
    previous = snapshot.status.condition("Stalled")
    if previous and previous.reason == CRASH_LOOP and any(replica.crashed for replica in replicas):
        return Cause(reason=previous.reason, message=previous.message)
    return None


def _pod_refused(snapshot: Snapshot, revision: str, placement: Placement) -> Cause | None:
    error = snapshot.api_errors.get(revision)
    if error and revision in placement.create:
        return Cause(reason="PodRefused", message=f"A pod of revision {revision} cannot be created: {error}")
    return None


def _metrics_unavailable(state: ReconcileState) -> Cause | None:
    status = state.status
    progress = status.rollout
    if progress is None or status.canary_revision is None or status.stable_revision is None:
        return None
    if user_control(progress) is UserControl.PROMOTE or may_have_lost_node(progress, state.now):
        return None

    replicas = state.snapshot.replicas_of(progress.revision)
    if progress.hold and is_held_for(progress, METRICS_UNAVAILABLE):
        message = f"Revision {progress.revision} is out of traffic: {progress.hold.message}."
        if not replicas:
            message += f" {PODS_REMOVED_ADVICE}"
        return Cause(reason=METRICS_UNAVAILABLE, message=message)

    unreadable = [replica for replica in replicas if replica.ready and replica.series.is_unreadable(state.now)]
    # A pod that has only just fallen silent may be on a dead node, and will then be replaced.
    pods = [replica.name for replica in unreadable if state.now - replica.series.read_at >= NODE_LOSS_SECONDS]
    if not pods:
        return None
    message = f"Pod {min(pods)} of revision {progress.revision} is out of traffic, because its /stats cannot be read."
    return Cause(reason=METRICS_UNAVAILABLE, message=message)


def _synthetic_traffic_failed(state: ReconcileState) -> Cause | None:
    progress = state.status.rollout
    if not (progress and gets_synthetic_traffic(progress) and progress.phase == "Analysing") or progress.had_traffic:
        return None

    deadline = state.snapshot.spec.rollout.progress_deadline
    if progress.stopped_at is None and state.now - progress.since >= deadline:
        message = (
            f"No synthetic probe has reached revision {progress.revision} in {format_duration(deadline)}. "
            "Read the log of the probe Job."
        )
        return Cause(reason="ProbesFailed", message=message)
    error = state.snapshot.api_errors.get(PROBE_JOB)
    return Cause(reason="ProbesFailed", message=f"The probe Job cannot be created: {error}") if error else None


def _mirror_unavailable(state: ReconcileState) -> Cause | None:
    progress = state.status.rollout
    if not (progress and progress.hold and is_held_for(progress, MIRROR_UNAVAILABLE)):
        return None
    message = (
        f"Revision {progress.revision} cannot be judged on mirrored requests: {progress.hold.message}. "
        "To go on without that, take 0 out of rollout.steps."
    )
    return Cause(reason=MIRROR_UNAVAILABLE, message=message)


def _golden_check_not_run(state: ReconcileState) -> Cause | None:
    progress = state.status.rollout
    if not (progress and progress.hold and is_held_for(progress, GOLDEN_NOT_RUN)):
        return None
    message = (
        f"Revision {progress.revision} gets no traffic, because its golden check could not run: "
        f"{progress.hold.message}."
    )
    if not state.snapshot.replicas_of(progress.revision):
        message += f" {PODS_REMOVED_ADVICE}"
    return Cause(reason=GOLDEN_NOT_RUN, message=message)


def find_network_error(snapshot: Snapshot) -> Cause | None:
    service_error = snapshot.api_errors.get("services")
    if service_error:
        return Cause(reason="NetworkRefused", message=f"The API server refused a Service: {service_error}")
    policy_error = snapshot.api_errors.get("networkpolicies")
    if policy_error:
        message = f"The API server refused a NetworkPolicy, so the pods that need it are not created: {policy_error}"
        return Cause(reason="NetworkRefused", message=message)
    return None


def _is_rollout_overdue(state: ReconcileState) -> bool:
    progress = state.status.rollout
    return progress is not None and is_past_deadline(progress, state.snapshot.spec, state.now)


def _deadline_exceeded(state: ReconcileState, primary: DesiredRevision) -> Cause | None:
    deadline = state.snapshot.spec.rollout.progress_deadline
    is_stable_pod_overdue = primary.is_proven and any(
        not replica.ready and state.now - replica.ready_changed_at >= deadline
        for replica in state.snapshot.replicas_of(primary.revision)
    )
    if not (_is_rollout_overdue(state) or is_stable_pod_overdue):
        return None

    wait = describe_wait_for_node(state.snapshot, primary.revision, is_canary=not primary.is_proven)
    if wait:
        message = f"No node has had room in {format_duration(deadline)} (rollout.progressDeadline). {wait}"
        return Cause(reason="Unschedulable", message=message)
    message = (
        f"No new pod of revision {primary.revision} has become ready in {format_duration(deadline)} "
        "(rollout.progressDeadline)."
    )
    return Cause(reason="ProgressDeadlineExceeded", message=message)
