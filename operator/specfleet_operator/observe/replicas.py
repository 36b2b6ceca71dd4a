"""Turns pods into replicas. A replica is a single pod or, with pipeline parallelism, a group with a pod per stage."""

from collections.abc import Iterable
from dataclasses import replace

from pydantic import ValidationError

from specfleet_api.pod import REVISION_LABEL, Exit, PodSize
from specfleet_api.resource import RUNTIME_CONTAINER
from specfleet_api.units import parse_time
from specfleet_operator.kube.client import JsonObject
from specfleet_operator.kube.labels import (
    AVOIDED_NODES_ANNOTATION,
    CRASHES_ANNOTATION,
    GROUP_LABEL,
    POOL_LABEL,
    SIZE_ANNOTATION,
    STAGES_LABEL,
)
from specfleet_operator.kube.names import stage_pod_name
from specfleet_operator.observe.pods import (
    container_status,
    failed_init_container,
    find_condition,
    find_obstacle,
    has_ended,
    is_disrupted,
    is_in_service,
    is_ready,
    last_exit,
    running_since,
)
from specfleet_operator.series import StatsSeries
from specfleet_operator.snapshot import CRASH_HISTORY, ContainerExit, CrashHistory, Replica

CRASH_HISTORY_RESET_SECONDS = 3600.0  # If a group has run this long, the crashes of its predecessors no longer count.


def replica_name(pod: JsonObject) -> str:
    """A replica is named after the pod that takes its requests, which in a group is the first stage."""
    group = pod["metadata"]["labels"].get(GROUP_LABEL)
    return stage_pod_name(group, 0) if group else pod["metadata"]["name"]


def group_by_replica(pods: Iterable[JsonObject]) -> dict[str, list[JsonObject]]:
    replicas: dict[str, list[JsonObject]] = {}
    for pod in sorted(pods, key=lambda pod: pod["metadata"]["name"]):
        replicas.setdefault(replica_name(pod), []).append(pod)
    return replicas


def num_stages(pod: JsonObject) -> int:
    value = pod["metadata"]["labels"].get(STAGES_LABEL, "")
    return int(value) if value.isdecimal() else 1


def is_replica_ready(pods: list[JsonObject]) -> bool:
    return len(pods) == num_stages(pods[0]) and all(is_ready(pod) for pod in pods)


def read_replica(pods: list[JsonObject], series: StatsSeries, left_service_at: float | None) -> Replica:
    stages = [_read_pod(pod, series, left_service_at) for pod in pods]
    if GROUP_LABEL in pods[0]["metadata"]["labels"]:
        return _combine_stages(pods, stages)
    return stages[0]


def _read_pod(pod: JsonObject, series: StatsSeries, left_service_at: float | None) -> Replica:
    metadata = pod["metadata"]
    name = metadata["name"]
    labels = metadata["labels"]
    node = pod.get("spec", {}).get("nodeName")
    runtime = container_status(pod, RUNTIME_CONTAINER)
    annotations = metadata.get("annotations", {})
    ready_changed_at = parse_time(
        find_condition(pod, "Ready").get("lastTransitionTime") or metadata["creationTimestamp"]
    )

    # If it has been ready since it last started, as on a node that then died, its earlier exit is not the cause.
    started_at = running_since(runtime)
    has_recovered = started_at is not None and ready_changed_at > started_at and not is_ready(pod)
    runtime_exit = None if has_recovered else last_exit(name, runtime, node)
    return Replica(
        name=name,
        revision=labels.get(REVISION_LABEL) or labels.get(POOL_LABEL, ""),
        ready=is_ready(pod),
        ready_changed_at=ready_changed_at,
        in_service=is_in_service(pod),
        left_service_at=left_service_at,
        finished=has_ended(pod),
        obstacle=find_obstacle(pod),
        restarts=runtime.get("restartCount", 0),
        last_exit=runtime_exit or last_exit(name, failed_init_container(pod), node),
        running_since=started_at,
        series=series,
        address=pod["status"].get("podIP"),
        node=node,
        avoided_nodes=frozenset(annotations.get(AVOIDED_NODES_ANNOTATION, "").split()),
        memory_limit=_memory_limit(pod),
        sized_for=PodSize.from_message(annotations.get(SIZE_ANNOTATION, "")) or PodSize(),
        has_shared_cache=_has_shared_cache(pod),
    )


def _has_shared_cache(pod: JsonObject) -> bool:
    """Of a pod's volumes, `LiveObjects` keeps only the cache."""
    return any(not volume.keys() & {"emptyDir", "hostPath"} for volume in pod.get("spec", {}).get("volumes", ()))


def _memory_limit(pod: JsonObject) -> str | None:
    for container in pod.get("spec", {}).get("containers", ()):
        if container["name"] == RUNTIME_CONTAINER:
            return container.get("resources", {}).get("limits", {}).get("memory")
    return None


def _combine_stages(pods: list[JsonObject], stages: list[Replica]) -> Replica:
    """A group's pods are never restarted. When one of them ends, the whole group is finished and gets replaced."""
    is_incomplete = len(pods) < num_stages(pods[0])
    is_finished = is_incomplete or any(stage.last_exit or stage.finished for stage in stages)
    blocked_stage = next((stage for stage in stages if stage.obstacle), None)

    # When a pod is deleted or evicted the other stages exit too, but that is no fault of the revision.
    was_disrupted = is_incomplete or any(is_disrupted(pod) for pod in pods)
    crash = None if was_disrupted else _root_cause(stages)
    history = _crash_history(pods[0], crash)
    crash_counts = history.counts if history else {}
    inherited_exit = history.last if history and not was_disrupted else None

    # A group turns unready with its first stage to do so, and ready with its last.
    unready_times = [stage.ready_changed_at for stage in stages if not stage.ready]
    ready_changed_at = min(unready_times, default=max(stage.ready_changed_at for stage in stages))
    if crash:
        ready_changed_at = max(crash.time, ready_changed_at)

    return replace(
        stages[0],
        name=replica_name(pods[0]),
        ready=not unready_times and not is_finished,
        ready_changed_at=ready_changed_at,
        finished=is_finished,
        obstacle=blocked_stage.obstacle if blocked_stage else None,
        blocked_pod=blocked_stage.name if blocked_stage else None,
        blocked_node=blocked_stage.node if blocked_stage else None,
        restarts=max(crash_counts.values(), default=0),
        crashes=crash_counts,
        last_exit=crash or inherited_exit,
        num_stages=num_stages(pods[0]),
        incomplete=is_incomplete,
        crashed=crash is not None,
    )


def _root_cause(stages: list[Replica]) -> ContainerExit | None:
    """Picks the exit that most likely caused the others.

    A stage that loses its peer exits with code 0, or with the code of an ordinary crash. Any other code therefore ranks
    first, then an ordinary crash, then 0. Among equals, the earliest exit is the cause.
    """

    def rank(container_exit: ContainerExit) -> tuple[bool, bool, float]:
        return container_exit.code == 0, container_exit.code == Exit.CRASHED, container_exit.time

    return min((stage.last_exit for stage in stages if stage.last_exit), key=rank, default=None)


def _crash_history(pod: JsonObject, crash: ContainerExit | None) -> CrashHistory | None:
    """The crashes of the groups that this one replaces, unless it ran for a long time before its own `crash`."""
    metadata = pod["metadata"]
    if crash and crash.time - parse_time(metadata["creationTimestamp"]) >= CRASH_HISTORY_RESET_SECONDS:
        return None
    try:
        return CRASH_HISTORY.validate_json(metadata["annotations"][CRASHES_ANNOTATION])
    except (KeyError, ValidationError):
        return None
