"""Learns how much memory and disk each revision's pods should request.

The operator cannot look at a model: it may be private, or in a volume. A revision's first pod therefore starts with the
smallest requests. Before it downloads any weights, the runtime works out what the model needs, and if that is more, it
exits and says so. Status keeps the figures, and the pod is replaced by one that requests them.
"""

from collections.abc import Iterable

from specfleet_api.pod import Exit, PodSize
from specfleet_api.status import ModelNeeds
from specfleet_operator.decide.reconcile_state import ReconcileState
from specfleet_operator.snapshot import Replica


def pod_size(needs: Iterable[ModelNeeds], revision: str) -> PodSize:
    """`revision` may also be the name of a draft pool."""
    entry = next((entry for entry in needs if entry.revision == revision), None)
    return PodSize(entry.memory_gib, entry.disk_gib) if entry else PodSize()


def find_larger_size(replica: Replica) -> PodSize | None:
    """What the pod has asked for, if that is more than it was created with. To ask for no more is a plain crash."""
    last_exit = replica.last_exit
    if replica.ready or last_exit is None or last_exit.code != Exit.NEEDS_LARGER_POD:
        return None
    reported = PodSize.from_message(last_exit.message)
    if reported is None:
        return None
    size = reported.at_least(replica.sized_for)
    return None if size == replica.sized_for else size


def update_needs(state: ReconcileState) -> None:
    snapshot = state.snapshot
    pools = [record.resolved.pool for record in snapshot.records.values()]
    recorded = {*snapshot.records, *(pool.name for pool in pools if pool)}
    needs = {entry.revision: entry for entry in state.status.needs if entry.revision in recorded}

    for replica in (*snapshot.replicas, *snapshot.pool_replicas):
        known_size = pod_size(needs.values(), replica.revision)
        # The pods that already have a larger size bring it back after a restore has lost the status.
        size = (find_larger_size(replica) or replica.sized_for).at_least(known_size)
        if size != known_size and replica.revision in recorded:
            needs[replica.revision] = ModelNeeds(
                revision=replica.revision, memory_gib=size.memory_gib, disk_gib=size.disk_gib
            )
            if size != replica.sized_for:
                state.record_event("PodResized", f"Pod {replica.name} is replaced by a larger one. {size.message}")
    state.status.needs = list(needs.values())
