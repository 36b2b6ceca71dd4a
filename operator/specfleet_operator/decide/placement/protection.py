"""Which replicas an autoscaler must not evict in order to remove their node."""

from specfleet_operator.decide.health.pod_faults import find_fault
from specfleet_operator.decide.placement.desired import DesiredState
from specfleet_operator.decide.placement.replicas import Placement
from specfleet_operator.snapshot import Snapshot


def protected_replicas(snapshot: Snapshot, desired: DesiredState, placement: Placement, now: float) -> frozenset[str]:
    """These are the two cases that the disruption budget lets through.

    It allows the only replica to be evicted, or no node could ever be drained. It also allows any unready pod to be
    evicted, though one that is loading would lose its download.
    """
    protected = set()
    for replica in snapshot.replicas:
        is_only_replica = desired.num_serving == 1 and replica.ready and replica.name in placement.serving
        is_loading = not replica.ready and (replica.is_unschedulable or find_fault(replica, now) is None)
        if is_only_replica or is_loading:
            protected.add(replica.name)
    return frozenset(protected)
