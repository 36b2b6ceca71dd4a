"""Says why a deployment is not Ready although nothing is wrong: it is still on its way, or a user has paused it."""

from specfleet_api.status import Cause, RolloutProgress
from specfleet_operator.decide import gateway, golden
from specfleet_operator.decide.health.scheduling import describe_wait_for_node
from specfleet_operator.decide.placement.desired import DesiredRevision, DesiredState
from specfleet_operator.decide.progress import (
    CLIENT_HOLDS,
    METRICS_UNAVAILABLE,
    awaits_golden_check,
    gets_synthetic_traffic,
    is_at_mirror_step,
    is_held_for,
    is_paused_by_user,
    rollout_steps,
)
from specfleet_operator.decide.reconcile_state import ReconcileState
from specfleet_operator.decide.rollout import mirroring
from specfleet_operator.decide.status.components import WAITING_FOR_NODE, find_gateway_transition


def find_paused_cause(state: ReconcileState) -> Cause | None:
    progress = state.status.rollout
    if not (progress and is_paused_by_user(progress)):
        return None
    message = (
        f"A user paused revision {progress.revision} at step {progress.step + 1}, with "
        f"{_traffic_share(state, progress)}. Run `kubectl specfleet resume` to go on."
    )
    return Cause(reason="Paused", message=message)


def find_reconciling_cause(state: ReconcileState, desired: DesiredState) -> Cause | None:
    progress = state.status.rollout
    primary = desired.primary
    wait_for_node = _find_wait_for_node(state, primary)
    if wait_for_node and not (progress and progress.hold):
        return wait_for_node
    is_canary_silent = progress and is_held_for(progress, METRICS_UNAVAILABLE) and progress.phase != "Watching"
    if progress and (not primary.is_proven or is_held_for(progress, *CLIENT_HOLDS) or is_canary_silent):
        return _describe_canary(state, progress)

    num_serving = sum(replica.is_serving for replica in state.snapshot.replicas_of(primary.revision))
    if num_serving < primary.num_pods:
        message = f"{num_serving} of {primary.num_pods} replicas of revision {primary.revision} are serving."
        return Cause(reason="Loading", message=message)
    return find_gateway_transition(state)


def _find_wait_for_node(state: ReconcileState, primary: DesiredRevision) -> Cause | None:
    message = describe_wait_for_node(state.snapshot, primary.revision, is_canary=not primary.is_proven)
    if message is None:
        return None

    progress = state.status.rollout
    faulty_node = next((entry for entry in state.status.faulty_nodes if entry.revision == primary.revision), None)
    failure = (progress and progress.node_retry) or faulty_node
    if failure:
        message += f" It avoids node {failure.node}, where the revision failed: {failure.message}"
    return Cause(reason=WAITING_FOR_NODE, message=message)


def _traffic_share(state: ReconcileState, progress: RolloutProgress) -> str:
    if is_at_mirror_step(state.snapshot.spec, progress):
        return "mirrored requests only"
    unit = "requests" if gateway.is_in_front(state.status) else "pods"
    return f"{progress.traffic_percent}% of the {unit}"


def _describe_canary(state: ReconcileState, progress: RolloutProgress) -> Cause:
    rollout_spec = state.snapshot.spec.rollout
    num_steps = len(rollout_steps(state.snapshot.spec, progress))
    position = f"Revision {progress.revision} is at step {progress.step + 1} of {num_steps}"

    if progress.hold:
        message = f"{position}, held: {progress.hold.message}"
        if progress.dropped_keys and not state.snapshot.replicas_of(progress.revision):
            message += (
                " Its pods were removed to make room for the stable revision, so run `kubectl specfleet retry` "
                "after you change the Secret."
            )
        return Cause(reason=progress.hold.reason, message=message)

    golden_check = _describe_golden_check(state, progress)
    if golden_check:
        return golden_check

    if progress.phase == "Waiting":
        retry = progress.node_retry
        awaited = f"a pod on a node other than {retry.node}" if retry else "its pods"
        if is_at_mirror_step(state.snapshot.spec, progress) and not mirroring.can_mirror(state.snapshot):
            awaited = "a gateway and a stable pod whose requests it can mirror"
        return Cause(reason="Loading", message=f"{position}, waiting for {awaited}.")
    if gets_synthetic_traffic(progress):
        return Cause(reason="Probing", message=f"{position}. It had no traffic, so it is sent synthetic probes.")

    message = f"{position}, with {_traffic_share(state, progress)}."
    if state.is_breach_suspected and state.now - progress.since >= rollout_spec.step_duration:
        message += " A breach is suspected, so the step goes on until it is confirmed or ruled out."
    elif not progress.had_traffic:
        message += " It has had no traffic, so there is no evidence yet."
    return Cause(reason="Analysing", message=message)


def _describe_golden_check(state: ReconcileState, progress: RolloutProgress) -> Cause | None:
    settings = state.snapshot.spec.golden
    if settings is None or not awaits_golden_check(progress):
        return None
    check = golden.canary_check(state, settings, progress)
    if check is None:
        return None

    message = f"Revision {progress.revision} is waiting for its golden check."
    run = golden.find_run(state.snapshot, check)
    if run and run.error and not run.summary:
        message += f" The Job has not started: {run.error}."
    return Cause(reason="Checking", message=message)
