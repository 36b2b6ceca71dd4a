"""The conditions of a deployment's components: the gateway, draft pools, golden checks and GPUs."""

from dataclasses import dataclass
from typing import Literal

from specfleet_api.sections.draft_pool import PoolStatus
from specfleet_api.status import Cause
from specfleet_operator.decide import gateway, golden
from specfleet_operator.decide.health.pod_faults import OOM_KILLED, find_fault
from specfleet_operator.decide.placement.pools import pool_connection
from specfleet_operator.decide.progress import GOLDEN_NOT_RUN
from specfleet_operator.decide.reconcile_state import ReconcileState
from specfleet_operator.snapshot import Snapshot

GPU_DEGRADED = "GpuDegraded"
POOL_DEGRADED = "PoolDegraded"
UNPROTECTED = "Unprotected"
WAITING_FOR_NODE = "WaitingForNode"
GATEWAY_BYPASSED = "The Service still sends requests straight to the pods, with no redaction."

POOL_CONNECT_SECONDS = 60.0  # The time allowed to find a ready pool, since DNS may have cached that there was none.
# The most characters that a pod may put into status.
MAX_POOL_REFUSAL_LENGTH = 600
MAX_SELF_CHECK_LENGTH = 300


@dataclass(frozen=True)
class ConditionValue:
    status: Literal["True", "False", "Unknown"]
    cause: Cause


def gateway_ready(state: ReconcileState) -> ConditionValue | None:
    """True only when every request to the Service is treated as the spec says."""
    cause = find_gateway_failure(state) or find_gateway_transition(state)
    if cause:
        return ConditionValue("False", cause)
    spec = state.snapshot.spec.gateway
    if spec is None:
        return None
    message = f"The gateway serves, with redaction {spec.redaction}."
    return ConditionValue("True", Cause(reason="GatewayServing", message=message))


def find_gateway_failure(state: ReconcileState) -> Cause | None:
    snapshot = state.snapshot
    if snapshot.spec.gateway is None:
        return None

    policy_error = snapshot.api_errors.get("networkpolicies")
    deployment_error = snapshot.api_errors.get("deployments")
    start_error = snapshot.gateway.start_error
    if state.now - snapshot.gateway.unschedulable_since >= snapshot.spec.rollout.progress_deadline:
        start_error = start_error or snapshot.gateway.scheduling_error
    if start_error:
        message = f"The gateway cannot start: {start_error}."
    elif policy_error:
        message = f"The API server refused a NetworkPolicy, so the pods that need it are not created: {policy_error}."
    elif deployment_error:
        message = f"The API server refused the gateway's Deployment: {deployment_error}."
    else:
        return None

    if not gateway.is_in_front(state.status):
        message += f" {GATEWAY_BYPASSED}"
    return Cause(reason="GatewayFailed", message=message)


def find_gateway_transition(state: ReconcileState) -> Cause | None:
    gateway_status = state.status.gateway
    if gateway_status is None:
        return None
    spec = state.snapshot.spec
    if spec.gateway is None:
        return Cause(reason="GatewayLeaving", message="Clients are moving from the gateway back to the pods.")

    observed = state.snapshot.gateway
    if observed.scheduling_error:
        message = f"The gateway waits for a node: {observed.scheduling_error}"
        return Cause(
            reason=WAITING_FOR_NODE,
            message=message if gateway.is_in_front(state.status) else f"{message} {GATEWAY_BYPASSED}",
        )

    is_policy_done = observed.is_policy_in_force or not spec.network_policy.enabled
    if not observed.is_selected and not gateway.is_in_front(state.status):
        message = f"No gateway pod is ready yet. {GATEWAY_BYPASSED}"
    elif observed.num_up_to_date < spec.gateway.replicas or observed.num_outdated:
        outdated = f"; {observed.num_outdated} with earlier settings remain" if observed.num_outdated else ""
        message = f"{observed.num_up_to_date} of {spec.gateway.replicas} gateway pods are ready{outdated}."
    elif not (observed.is_selected and gateway_status.sealed and is_policy_done):
        message = "Clients are moving from the pods to the gateway."
    else:
        return None
    return Cause(reason="GatewayStarting", message=message)


def find_gateway_outage(state: ReconcileState) -> Cause | None:
    if gateway.is_in_front(state.status) and not state.snapshot.gateway.num_ready:
        message = "The Service sends requests to the gateway, which has no ready pod."
        return Cause(reason="NoGatewayServing", message=message)
    return None


def pool_ready(state: ReconcileState) -> ConditionValue | None:
    """Reports one pool: the first that has a problem, or else the first that is still loading."""
    pools = state.status.pools
    if not pools:
        return None
    for pool in pools:
        problem = _find_pool_pod_problem(state, pool) or _find_pool_connection_problem(state, pool)
        if problem:
            return ConditionValue("False", Cause(reason=POOL_DEGRADED, message=f"{_describe_pool(pool)} {problem}"))
    for pool in pools:
        if pool.ready_replicas < pool.replicas:
            return ConditionValue("False", Cause(reason="PoolLoading", message=_describe_pool(pool)))

    num_ready = sum(pool.ready_replicas for pool in pools)
    return ConditionValue("True", Cause(reason="PoolServing", message=f"Draft pool replicas serving: {num_ready}."))


def _describe_pool(pool: PoolStatus) -> str:
    description = f"{pool.ready_replicas} of {pool.replicas} replicas of draft pool {pool.name} are ready."
    if pool.ready_replicas == 0:
        description += f" Revision {', '.join(pool.revisions)} uses only its local drafters."
    return description


def _find_pool_pod_problem(state: ReconcileState, pool: PoolStatus) -> str | None:
    snapshot = state.snapshot
    for replica in snapshot.replicas_in_pool(pool.name):
        is_overdue = (
            not replica.ready and state.now - replica.ready_changed_at >= snapshot.spec.rollout.progress_deadline
        )
        if replica.is_unschedulable and not is_overdue:
            continue  # An autoscaler may be adding a node.
        fault = find_fault(replica, state.now)
        if fault and fault.cause.reason == OOM_KILLED:
            fields = "speculation.pool.resources and speculation.pool.model.kvCacheSize"
            return f"{OOM_KILLED}: {fault.cause.message}. For a draft pool, the fields are {fields}"
        if fault:
            return f"{fault.cause.reason}: {fault.cause.message}"
        if is_overdue:
            return f"Pod {replica.name} has not become ready within rollout.progressDeadline"

    error = snapshot.api_errors.get(pool.name)
    if error and pool.ready_replicas < pool.replicas:
        return f"A pod of draft pool {pool.name} cannot be created: {error}"
    return None


def _find_pool_connection_problem(state: ReconcileState, pool: PoolStatus) -> str | None:
    """Looks at what the target model's pods report about the pool."""
    snapshot = state.snapshot
    ready_times = [replica.ready_changed_at for replica in snapshot.replicas_in_pool(pool.name) if replica.ready]
    pool_ready_at = min(ready_times, default=state.now)

    users = [replica for revision in pool.revisions for replica in snapshot.replicas_of(revision)]
    for replica in users:
        connection = pool_connection(replica, state.now)
        if connection is None:
            continue
        if connection.refusal:
            return f"The pool refuses pod {replica.name}: {connection.refusal[:MAX_POOL_REFUSAL_LENGTH]}"
        both_ready_seconds = state.now - max(pool_ready_at, replica.ready_changed_at)
        if not connection.connected and both_ready_seconds >= POOL_CONNECT_SECONDS:
            return f"Pod {replica.name} cannot reach the pool."
    return None


def golden_passed(state: ReconcileState) -> ConditionValue | None:
    """The stable revision's result. It does not affect Ready, because the operator can do nothing about it."""
    snapshot = state.snapshot
    if snapshot.spec.golden is None:
        return None
    result = golden.stable_result(state)
    if result and result.verdict == "Drifted":
        return ConditionValue("False", golden.describe_result(result))

    cronjob_error = snapshot.api_errors.get("cronjobs")
    if cronjob_error:
        message = f"The nightly check's CronJob was refused: {cronjob_error}"
        return ConditionValue("Unknown", Cause(reason=GOLDEN_NOT_RUN, message=message))
    job_error = golden.job_creation_error(snapshot)
    if job_error:
        return ConditionValue("Unknown", job_error)
    if result is None:
        message = "The stable revision has not been checked yet."
        return ConditionValue("Unknown", Cause(reason="Checking", message=message))
    return ConditionValue("True" if result.verdict == "Passed" else "Unknown", golden.describe_result(result))


def find_budget_error(snapshot: Snapshot) -> Cause | None:
    error = snapshot.api_errors.get("poddisruptionbudgets")
    if error is None or not snapshot.spec.disruption_budget.enabled:
        return None
    message = f"The API server refused a PodDisruptionBudget, so a node drain may evict every pod at once: {error}"
    return Cause(reason="BudgetRefused", message=message)


def find_degraded_gpu(snapshot: Snapshot) -> Cause | None:
    """Finds pods whose GPU passed its self-check only with features turned off, and names the one that lost most."""
    ready = [replica for replica in snapshot.replicas if replica.ready]
    self_checks = {}
    for replica in ready:
        self_check = replica.series.latest.info.self_check if replica.series.latest else None
        if self_check and self_check.dropped:
            self_checks[replica] = self_check

    if not self_checks:
        # A new leader has not scraped the pods yet, and must not end the condition only to announce it again.
        previous = snapshot.status.condition(GPU_DEGRADED)
        has_unscraped_pod = any(replica.series.latest is None for replica in ready)
        return Cause(reason=previous.reason, message=previous.message) if previous and has_unscraped_pod else None

    worst = min(self_checks, key=lambda replica: (-len(self_checks[replica].dropped), replica.name))
    on_node = f" on node {worst.node}" if worst.node else ""
    message = f"The GPU self-check of pod {worst.name}{on_node} {str(self_checks[worst])[:MAX_SELF_CHECK_LENGTH]}."
    if len(self_checks) > 1:
        message += f" Pods with a degraded GPU: {len(self_checks)}."
    if "dependent launch" in self_checks[worst].dropped:
        return Cause(reason="DependentLaunchDropped", message=message)
    return Cause(reason="OverlapDropped", message=message)
