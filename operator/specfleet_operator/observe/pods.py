"""Reads the status of one pod: whether it is ready, what keeps it from running, and how its containers exited."""

import re

from specfleet_api.resource import RUNTIME_CONTAINER
from specfleet_api.status import Cause
from specfleet_api.units import parse_time
from specfleet_operator.kube.client import JsonObject
from specfleet_operator.kube.labels import IN_SERVICE_GATE, SERVING_LABEL
from specfleet_operator.snapshot import DISK_FULL, ContainerExit

MAX_POD_MESSAGE_LENGTH = 600
STUCK_TERMINATING_SECONDS = 30.0  # After its grace period.
# Only the kubelet's message tells an eviction at the pod's own limit, which is the same on every node, from the others.
OWN_DISK_LIMIT_MESSAGE = re.compile(r"exceeds the (total )?limit|exceeded its local ephemeral storage limit")

# These are values of a container's `state.waiting.reason`.
NORMAL_WAITS = {"ContainerCreating", "PodInitializing"}
PULL_FAILURES = {"ErrImagePull", "ImagePullBackOff", "ErrImageNeverPull", "InvalidImageName"}


def find_condition(obj: JsonObject, condition_type: str) -> JsonObject:
    """Returns an empty dictionary if the object has no such condition."""
    conditions = obj.get("status", {}).get("conditions", ())
    return next((condition for condition in conditions if condition["type"] == condition_type), {})


def has_condition(obj: JsonObject, condition_type: str) -> bool:
    return find_condition(obj, condition_type).get("status") == "True"


def container_status(pod: JsonObject, name: str) -> JsonObject:
    """Returns an empty dictionary until the kubelet has reported the container."""
    statuses = pod["status"].get("containerStatuses", ())
    return next((status for status in statuses if status["name"] == name), {})


def is_ready(pod: JsonObject) -> bool:
    """A pod that only our own readiness gate keeps out of the Service could serve, and so counts as ready."""
    return has_condition(pod, "Ready") or is_held_by_gate(pod)


def has_gate(pod: JsonObject) -> bool:
    return {"conditionType": IN_SERVICE_GATE} in pod["spec"].get("readinessGates", ())


def is_held_by_gate(pod: JsonObject) -> bool:
    """The kubelet gives this reason only while every container is ready."""
    ready = find_condition(pod, "Ready")
    return ready.get("reason") == "ReadinessGatesNotReady" and IN_SERVICE_GATE in ready.get("message", "")


def has_left_service(pod: JsonObject) -> bool:
    is_gate_closed = find_condition(pod, IN_SERVICE_GATE).get("status") == "False"
    return is_gate_closed or pod["metadata"]["labels"].get(SERVING_LABEL) == "false"


def is_in_service(pod: JsonObject) -> bool:
    return pod["metadata"]["labels"].get(SERVING_LABEL) == "true" and not has_left_service(pod)


def is_stuck_terminating(pod: JsonObject, now: float) -> bool:
    """A pod on a dead node stays until the node returns or is deleted. It serves nothing, and will free nothing."""
    deadline = pod["metadata"].get("deletionTimestamp")
    if deadline is None:
        return False
    is_node_lost = find_condition(pod, "DisruptionTarget").get("reason") == "DeletionByTaintManager"
    return is_node_lost or now >= parse_time(deadline) + STUCK_TERMINATING_SECONDS


def has_ended(pod: JsonObject) -> bool:
    return pod["status"].get("phase") in ("Failed", "Succeeded")


def is_disrupted(pod: JsonObject) -> bool:
    """Whether Kubernetes ended the pod: by eviction, preemption or a node's shutdown."""
    return _was_failed_by_kubelet(pod) or has_condition(pod, "DisruptionTarget")


def _was_failed_by_kubelet(pod: JsonObject) -> bool:
    """A pod has a reason of its own only if its node evicted it or would not admit it."""
    return pod["status"].get("phase") == "Failed" and "reason" in pod["status"]


def find_obstacle(pod: JsonObject) -> Cause | None:
    """What keeps the pod from running. Crashes of the runtime itself are not obstacles: see `last_exit`."""
    status = pod["status"]
    scheduled = find_condition(pod, "PodScheduled")
    if scheduled.get("reason") == "Unschedulable":
        return Cause(reason="Unschedulable", message=scheduled.get("message", "")[:MAX_POD_MESSAGE_LENGTH])
    if _was_failed_by_kubelet(pod):
        message = status.get("message", "")[:MAX_POD_MESSAGE_LENGTH]
        return Cause(reason=DISK_FULL if OWN_DISK_LIMIT_MESSAGE.search(message) else status["reason"], message=message)

    for field, is_init in (("initContainerStatuses", True), ("containerStatuses", False)):
        for container in status.get(field, ()):
            obstacle = _container_obstacle(pod, container, is_init=is_init)
            if obstacle:
                return obstacle
    return None


def _container_obstacle(pod: JsonObject, container: JsonObject, *, is_init: bool) -> Cause | None:
    name = container["name"]
    waiting = container.get("state", {}).get("waiting", {})
    waiting_reason = waiting.get("reason")
    if waiting_reason in PULL_FAILURES:
        return Cause(reason="ImagePullFailed", message=f"image {container['image']} cannot be pulled")

    is_sidecar = name != RUNTIME_CONTAINER and bool(container_status(pod, RUNTIME_CONTAINER))
    # After a configuration error, the container no longer gets as far as its last exit, so that is not the cause.
    if (is_init or is_sidecar) and waiting_reason != "CreateContainerConfigError":
        failure = _unrecovered_failure(pod, container)
        if failure:
            reason = "InitContainerFailed" if is_init else "SidecarFailed"
            return Cause(reason=reason, message=f"container {name}: {failure.description}")

    if not waiting_reason or waiting_reason in NORMAL_WAITS:
        return None
    if waiting_reason == "CrashLoopBackOff" and name == RUNTIME_CONTAINER:
        return None
    message = f"container {name}: {waiting.get('message', waiting_reason)}"
    return Cause(reason=waiting_reason, message=message[:MAX_POD_MESSAGE_LENGTH])


def _unrecovered_failure(pod: JsonObject, container: JsonObject) -> ContainerExit | None:
    """The last exit of a user's container that has failed and is not ready again.

    Such a container cycles through running, terminated and waiting. It gets the same cause in all three states.
    """
    failure = last_exit(pod["metadata"]["name"], container)
    if failure is None or failure.code == 0 or container.get("ready") or has_ended(pod):
        return None
    return failure


def last_exit(pod_name: str, container: JsonObject, node: str | None = None) -> ContainerExit | None:
    terminated = container.get("state", {}).get("terminated") or container.get("lastState", {}).get("terminated")
    if not terminated:
        return None

    # Without a termination message the kubelet gives the log's tail, and a traceback's last line names the cause.
    last_line = terminated.get("message", "").strip().rpartition("\n")[2]
    finished_at = terminated.get("finishedAt")
    started_at = terminated.get("startedAt")
    return ContainerExit(
        code=terminated["exitCode"],
        reason=terminated.get("reason", "Error"),
        message=last_line[:MAX_POD_MESSAGE_LENGTH],
        time=parse_time(finished_at) if finished_at else 0.0,
        pod=pod_name,
        node=node,
        run_seconds=parse_time(finished_at) - parse_time(started_at) if finished_at and started_at else 0.0,
    )


def running_since(container: JsonObject) -> float | None:
    started_at = container.get("state", {}).get("running", {}).get("startedAt")
    return parse_time(started_at) if started_at else None


def failed_init_container(pod: JsonObject) -> JsonObject:
    """Under `restartPolicy: Never`, an init container that fails ends the pod, and the runtime never runs."""
    if pod["status"].get("phase") == "Failed":
        for container in pod["status"].get("initContainerStatuses", ()):
            if container.get("state", {}).get("terminated", {}).get("exitCode"):
                return container
    return {}


def describe_start_failure(pod: JsonObject, container_name: str) -> str | None:
    """For a pod of the gateway or of a Job: how its container last exited, or else what keeps it from running."""
    pod_name = pod["metadata"]["name"]
    container_exit = last_exit(pod_name, container_status(pod, container_name))
    if container_exit:
        return f"pod {pod_name}: {container_exit.description}"
    obstacle = find_obstacle(pod)
    return f"pod {pod_name}: {obstacle.message}" if obstacle else None
