"""A copy of what status remembers, for a restore from backup, which brings back everything but status."""

from specfleet_api.status import Status
from specfleet_operator.decide import ceiling
from specfleet_operator.decide.ledger import Ledger
from specfleet_operator.revisions import Memory
from specfleet_operator.snapshot import Snapshot


def recall(ledger: Ledger) -> str | None:
    """Fills in a status that knows no stable revision. Returns the canary that a person had paused."""
    status = ledger.status
    kept = [(revision, record.memory) for revision, record in ledger.snapshot.records.items() if record.memory]
    if status.stable_revision or not kept:
        return None
    # There are two only if the backup was taken while it moved from one record to the next.
    stable, memory = max(kept, key=lambda pair: max((ending.time for ending in pair[1].history), default=0))
    memory = memory.model_copy(deep=True)
    status.stable_revision, status.rollout = stable, None
    status.history, status.orders, status.pin = memory.history, memory.orders, memory.pin
    status.k, status.k_changed_at = ceiling.highest(ledger.snapshot.spec.speculation), ledger.now
    rejected = ", ".join(ending.revision for ending in status.history if ending.outcome == "RolledBack")
    ledger.tell("Restored", f"From its records, revision {stable} is stable; rejected: {rejected or 'none'}")
    return memory.paused


def changes(snapshot: Snapshot, status: Status) -> dict[str, Memory | None]:
    """By revision, the new copy before the old one's removal."""
    record, progress = snapshot.records.get(status.stable_revision or ""), status.rollout
    if record is None or status.stable_revision is None:
        return {}
    paused = progress.revision if progress and progress.paused else None
    memory = Memory(history=status.history, orders=status.orders, pin=status.pin, paused=paused)
    # Compared as stored, where times are rounded.
    same = record.memory and record.memory.model_dump_json() == memory.model_dump_json()
    written: dict[str, Memory | None] = {} if same else {status.stable_revision: memory}
    stale = [revision for revision, other in snapshot.records.items() if other.memory and other is not record]
    return written | dict.fromkeys(stale)
