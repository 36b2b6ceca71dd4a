"""Keeps a revision's pods off the nodes whose GPU, driver, disk or memory has failed them.

A node is barred for one revision only. An image that no node's driver can run fails on every node in turn, and must not
take those nodes away from the stable revision.
"""

from collections.abc import Iterable

from specfleet_api.status import FaultyNode
from specfleet_operator.decide.health.pod_faults import NODE_FAULT, find_node_fault
from specfleet_operator.decide.health.pod_sizes import find_larger_size
from specfleet_operator.decide.health.restarts import backoff_seconds
from specfleet_operator.decide.reconcile_state import ReconcileState
from specfleet_operator.snapshot import Replica, Snapshot

EXPIRY_SECONDS = 3600.0
INITIAL_RETRY_SECONDS = 30.0  # Before a pod that fits nowhere else may try the node again. Each failure doubles it.
MAX_FAULTY_NODES = 32


def barred_nodes(entries: Iterable[FaultyNode], revision: str) -> frozenset[str]:
    return frozenset(entry.node for entry in entries if entry.revision == revision and entry.barred)


def needs_rescheduling(replica: Replica, entries: Iterable[FaultyNode], now: float) -> bool:
    """Whether the pod is too small, is on a faulty node, or waits for room and avoids a node that is no longer barred.

    A pod's disk, node and affinity cannot be edited, so in each case it has to be replaced.
    """
    if find_larger_size(replica):
        return True
    if replica.is_unschedulable:
        return bool(replica.avoided_nodes - barred_nodes(entries, replica.revision))
    fault = find_node_fault(replica, now)
    return fault is not None and fault.node is not None


def update_faulty_nodes(state: ReconcileState) -> None:
    for replica in (*state.snapshot.replicas, *state.snapshot.pool_replicas):
        _bar_node_if_faulty(state, replica)

    status = state.status
    status.faulty_nodes = [entry for entry in status.faulty_nodes if not _should_forget(state, entry)]
    for entry in status.faulty_nodes:
        if _should_retry(state, entry):
            entry.barred = False


def _bar_node_if_faulty(state: ReconcileState, replica: Replica) -> None:
    fault = find_node_fault(replica, state.now)
    if fault is None or fault.node is None:
        return
    entries = state.status.faulty_nodes
    earlier = next(
        (entry for entry in entries if entry.revision == replica.revision and entry.node == fault.node), None
    )
    if earlier and earlier.barred:
        return

    new_entry = FaultyNode(
        node=fault.node,
        revision=replica.revision,
        message=fault.cause.message,
        time=state.now,
        since=(earlier.since or earlier.time) if earlier else state.now,
        failures=earlier.failures + 1 if earlier else 1,
    )
    other_entries = [entry for entry in entries if entry is not earlier]
    state.status.faulty_nodes = [new_entry, *other_entries][:MAX_FAULTY_NODES]
    if earlier is None:
        message = f"Node {fault.node} is at fault, so the pod is moved to another node. {fault.cause.message}"
        state.record_decision(NODE_FAULT, message, is_warning=True)


def _affected_replicas(snapshot: Snapshot, entry: FaultyNode) -> list[Replica]:
    """An entry's `revision` may also be the name of a draft pool."""
    return snapshot.replicas_of(entry.revision) + snapshot.replicas_in_pool(entry.revision)


def _should_forget(state: ReconcileState, entry: FaultyNode) -> bool:
    has_recovered = not entry.barred and any(
        replica.ready and replica.node == entry.node and replica.ready_changed_at > entry.time
        for replica in _affected_replicas(state.snapshot, entry)
    )
    return has_recovered or state.now - entry.time >= EXPIRY_SECONDS


def _should_retry(state: ReconcileState, entry: FaultyNode) -> bool:
    """The fault may have passed, as when a driver was still loading, and the node may be the only one with room."""
    has_no_room = any(replica.is_unschedulable for replica in _affected_replicas(state.snapshot, entry))
    return has_no_room and state.now - entry.time >= backoff_seconds(INITIAL_RETRY_SECONDS, entry.failures - 1)
