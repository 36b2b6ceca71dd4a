"""Derives the conditions from the rest of status.

Ready, Reconciling and Stalled follow kstatus, which Flux reads. At most one of them is True, and the last two are
present only while they are. Available says whether clients are served, by whichever revision.
"""

from specfleet_api.status import Cause, Condition
from specfleet_operator.decide.analysis.objectives import slo_objectives
from specfleet_operator.decide.placement.desired import DesiredState
from specfleet_operator.decide.placement.replicas import Placement
from specfleet_operator.decide.reconcile_state import ReconcileState
from specfleet_operator.decide.status import components
from specfleet_operator.decide.status.components import GPU_DEGRADED, POOL_DEGRADED, UNPROTECTED, ConditionValue
from specfleet_operator.decide.status.reconciling import find_paused_cause, find_reconciling_cause
from specfleet_operator.decide.status.stalled import RECORD_MISSING, find_network_error, find_stalled_cause


def update_conditions(state: ReconcileState, desired: DesiredState, placement: Placement) -> None:
    stored = state.snapshot.status
    values = _condition_values(state, desired, placement)

    conditions = []
    for condition_type, value in values.items():
        if value is not None:
            previous = stored.condition(condition_type)
            conditions.append(_to_condition(state, condition_type, value, previous))
            if previous is None or previous.reason != value.cause.reason:
                _record_warning(state, condition_type, value.cause)

    of_other_controllers = [condition for condition in stored.conditions if condition.type not in values]
    state.status.conditions = conditions + of_other_controllers
    state.status.observed_generation = state.snapshot.generation


def _condition_values(
    state: ReconcileState, desired: DesiredState, placement: Placement
) -> dict[str, ConditionValue | None]:
    """Every condition that the operator owns. None leaves it out of status."""
    stalled = find_stalled_cause(state, desired, placement)
    paused = find_paused_cause(state)
    reconciling = None if stalled or paused else find_reconciling_cause(state, desired)
    not_ready = stalled or paused or reconciling
    return {
        "Ready": ConditionValue("False", not_ready) if not_ready else _ready(state, desired),
        "Reconciling": _true_if(reconciling),
        "Stalled": _true_if(stalled),
        "Available": _available(state, desired),
        "SLOMet": _slo_met(state),
        "Outdated": _true_if(_find_older_runtime(state)),
        "PoolReady": components.pool_ready(state),
        "GatewayReady": components.gateway_ready(state),
        "GoldenPassed": components.golden_passed(state),
        GPU_DEGRADED: _true_if(components.find_degraded_gpu(state.snapshot)),
        UNPROTECTED: _true_if(components.find_budget_error(state.snapshot)),
    }


def _true_if(cause: Cause | None) -> ConditionValue | None:
    return ConditionValue("True", cause) if cause else None


def _to_condition(
    state: ReconcileState, condition_type: str, value: ConditionValue, previous: Condition | None
) -> Condition:
    return Condition(
        type=condition_type,
        status=value.status,
        reason=value.cause.reason,
        message=value.cause.message,
        observed_generation=state.snapshot.generation,
        last_transition_time=previous.last_transition_time
        if previous and previous.status == value.status
        else state.now,
    )


def _record_warning(state: ReconcileState, condition_type: str, cause: Cause) -> None:
    """Records a Warning event for those conditions that need a user's attention, when their reason is new."""
    is_stalled = condition_type == "Stalled"
    is_rolled_back = state.status.rejection(state.snapshot.revision)  # The RolledBack event has reported that.
    needs_attention = (
        (is_stalled and not is_rolled_back)
        or condition_type in (GPU_DEGRADED, UNPROTECTED)
        or cause.reason in (RECORD_MISSING, POOL_DEGRADED)
    )
    if needs_attention and is_stalled:
        state.record_decision(cause.reason, cause.message, is_warning=True)
    elif needs_attention:
        state.record_event(cause.reason, cause.message, is_warning=True)


def _ready(state: ReconcileState, desired: DesiredState) -> ConditionValue:
    stable = state.status.stable_revision
    if desired.primary.num_pods == 0:
        message = f"Revision {stable} is scaled to 0 replicas, so requests will fail."
    else:
        message = f"Revision {stable} serves."

    last_result = next((result for result in state.status.history if result.revision == stable), None)
    if last_result and last_result.reason == "NoEvidence":
        message += f" It was promoted {last_result.message}."
    return ConditionValue("True", Cause(reason="Serving", message=message))


def _available(state: ReconcileState, desired: DesiredState) -> ConditionValue:
    snapshot = state.snapshot
    num_serving = state.status.ready_replicas

    is_service_refused = not snapshot.has_service and "services" in snapshot.api_errors
    unreachable = find_network_error(snapshot) if is_service_refused else snapshot.service_conflict
    if unreachable:
        return ConditionValue("False", unreachable)

    if num_serving == 0:
        message = "The deployment is scaled to 0 replicas." if desired.num_serving == 0 else "No replica is serving."
        return ConditionValue("False", Cause(reason="NoPodServing", message=message))

    gateway_outage = components.find_gateway_outage(state)
    if gateway_outage:
        return ConditionValue("False", gateway_outage)
    return ConditionValue("True", Cause(reason="PodsServing", message=f"Replicas serving: {num_serving}."))


def _slo_met(state: ReconcileState) -> ConditionValue | None:
    # A breach keeps its first figures while it lasts, and lasts until it has clearly ended. Both save writes.
    previous = state.snapshot.status.condition("SLOMet")
    if previous and previous.status == "False":
        is_same_breach = state.breach.reason == previous.reason if state.breach else state.is_breach_suspected
        if is_same_breach:
            return ConditionValue("False", Cause(reason=previous.reason, message=previous.message))

    if state.breach:
        return ConditionValue("False", state.breach)
    if slo_objectives(state.snapshot.spec.slo):
        return ConditionValue("True", Cause(reason="NoBreach", message="No objective is in breach."))
    return None


def _find_older_runtime(state: ReconcileState) -> Cause | None:
    stable = state.status.stable_revision
    image = state.snapshot.newer_images.get(stable or "")
    if image is None:
        return None
    message = f"Revision {stable} keeps the runtime image that it started with. The next revision gets {image}."
    return Cause(reason="OlderRuntime", message=message)
