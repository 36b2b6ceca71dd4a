"""Reads the state of the gateway from its Deployment and pods, the Service and the NetworkPolicies."""

from specfleet_api.pod import Exit
from specfleet_api.units import parse_time
from specfleet_operator.decide.health.pod_faults import CRASH_LOOP_RESTARTS
from specfleet_operator.kube.client import JsonObject, without_object_name
from specfleet_operator.kube.labels import GATEWAY_LABEL, SPEC_HASH_ANNOTATION
from specfleet_operator.kube.ownership import is_terminating
from specfleet_operator.manifests.gateway import GATEWAY_CONTAINER
from specfleet_operator.observe.pods import (
    MAX_POD_MESSAGE_LENGTH,
    container_status,
    describe_start_failure,
    find_condition,
    find_obstacle,
    is_ready,
    is_stuck_terminating,
    last_exit,
)
from specfleet_operator.snapshot import ObservedGateway


def read_gateway(
    *,
    service: JsonObject | None,
    policies: list[JsonObject],
    deployment: JsonObject | None,
    pods: list[JsonObject],
    desired_spec_hash: str | None,
    now: float,
) -> ObservedGateway:
    pods = [pod for pod in pods if not is_stuck_terminating(pod, now)]
    staying_pods = [pod for pod in pods if not is_terminating(pod)]
    current_pods = [pod for pod in staying_pods if _spec_hash(pod) == desired_spec_hash]
    waiting_pod = next((pod for pod in current_pods if _is_unschedulable(pod)), None)
    return ObservedGateway(
        exists=deployment is not None,
        is_selected=service is not None and GATEWAY_LABEL in service["spec"].get("selector", {}),
        is_policy_in_force=any(_admits_gateway(policy) for policy in policies),
        num_ready=sum(is_ready(pod) for pod in staying_pods),
        num_up_to_date=sum(is_ready(pod) for pod in current_pods),
        num_outdated=sum(_spec_hash(pod) != desired_spec_hash for pod in pods),
        start_error=_start_error(deployment or {}, current_pods),
        scheduling_error=describe_start_failure(waiting_pod, GATEWAY_CONTAINER) if waiting_pod else None,
        unschedulable_since=parse_time(waiting_pod["metadata"]["creationTimestamp"]) if waiting_pod else 0.0,
    )


def _is_unschedulable(pod: JsonObject) -> bool:
    return find_condition(pod, "PodScheduled").get("reason") == "Unschedulable"


def _spec_hash(pod: JsonObject) -> str | None:
    return pod["metadata"].get("annotations", {}).get(SPEC_HASH_ANNOTATION)


def _admits_gateway(policy: JsonObject) -> bool:
    """This identifies the policy that keeps clients from bypassing the gateway."""
    for rule in policy["spec"].get("ingress", ()):
        for peer in rule.get("from", ()):
            if GATEWAY_LABEL in peer.get("podSelector", {}).get("matchLabels", {}):
                return True
    return False


def _start_error(deployment: JsonObject, pods: list[JsonObject]) -> str | None:
    # A pod whose container is still reported as ready has lost its node, and will be replaced.
    unready_pods = [pod for pod in pods if not (is_ready(pod) or container_status(pod, GATEWAY_CONTAINER).get("ready"))]
    failing_pods = [pod for pod in unready_pods if not (_is_unschedulable(pod) or _may_recover_by_restarting(pod))]
    errors = [_describe_pod_failure(pod) for pod in failing_pods]

    replica_failure = find_condition(deployment, "ReplicaFailure")
    if replica_failure.get("status") == "True":
        message = without_object_name(replica_failure.get("message", ""))
        errors.append(f"a pod {message[:MAX_POD_MESSAGE_LENGTH]}")

    # Any fixed choice among the errors keeps status from changing between reconciles.
    return min((error for error in errors if error), default=None)


def _describe_pod_failure(pod: JsonObject) -> str | None:
    description = describe_start_failure(pod, GATEWAY_CONTAINER)
    crash = last_exit(pod["metadata"]["name"], container_status(pod, GATEWAY_CONTAINER))
    if crash and crash.reason == "OOMKilled":
        return f"{description}: it ran out of memory, so raise the memory in gateway.resources"
    return description


def _may_recover_by_restarting(pod: JsonObject) -> bool:
    """As for the runtime, a single crash is not a failure to start, unless its cause is bound to recur."""
    obstacle = find_obstacle(pod)
    if obstacle and obstacle.reason != "CrashLoopBackOff":
        return False

    container = container_status(pod, GATEWAY_CONTAINER)
    crash = last_exit(pod["metadata"]["name"], container)
    if crash is None or crash.code == Exit.MISCONFIGURED or crash.reason == "OOMKilled":
        return False
    return container["restartCount"] < CRASH_LOOP_RESTARTS
