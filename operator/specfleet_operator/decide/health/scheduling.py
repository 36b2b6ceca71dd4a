"""How long a pod waits for a node.

A pod that fits nowhere is what makes an autoscaler add a node, and nothing on the pod says whether one is coming. So
waiting counts as progress until `rollout.progressDeadline`. After a failure on another node, the wait is shorter.
"""

from specfleet_api.resource import Spec
from specfleet_api.status import RolloutProgress
from specfleet_operator.snapshot import Snapshot

MAX_WAIT_AFTER_FAILURE_SECONDS = 600.0
NO_ROOM_ADVICE = "If there is no room for an extra pod, set rollout.maxUnavailable to 1 or more."


def wait_after_failure_seconds(spec: Spec) -> float:
    return min(spec.rollout.progress_deadline, MAX_WAIT_AFTER_FAILURE_SECONDS)


def has_no_room_for_retry(snapshot: Snapshot, progress: RolloutProgress, now: float) -> bool:
    """Whether to give up on trying the revision on another node. It waits only while that costs no capacity."""
    replicas = snapshot.replicas_of(progress.revision)
    if not replicas or snapshot.num_terminating or not all(replica.is_unschedulable for replica in replicas):
        return False

    num_others_ready = sum(replica.ready for replica in snapshot.replicas)
    if num_others_ready < min(progress.capacity, snapshot.spec.replicas):
        return True
    waiting_since = min(replica.ready_changed_at for replica in replicas)
    return now - waiting_since >= wait_after_failure_seconds(snapshot.spec)


def describe_wait_for_node(snapshot: Snapshot, revision: str, *, is_canary: bool) -> str | None:
    """None unless one of the revision's pods is unschedulable."""
    for replica in snapshot.replicas_of(revision):
        if replica.is_unschedulable and replica.obstacle:
            message = f"Pod {replica.blocked_pod or replica.name} has no node: {replica.obstacle.message}"
            has_advice = is_canary and not snapshot.spec.rollout.max_unavailable
            return f"{message} {NO_ROOM_ADVICE}" if has_advice else message
    return None
