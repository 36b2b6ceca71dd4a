"""What the rollout's state asks for: a weight and a number of pods for each revision."""

import math
from dataclasses import dataclass

from specfleet_api.status import Status
from specfleet_operator.decide import clients
from specfleet_operator.snapshot import Snapshot


@dataclass(frozen=True)
class Share:
    revision: str
    pods: int
    weight: int  # percent of traffic
    proven: bool = False  # its pods serve as soon as they are ready, and lost ones are replaced first
    parked: bool = False  # its pods are kept while there is room, and never replaced


@dataclass(frozen=True)
class Intent:
    lead: Share  # the revision being moved towards
    other: Share | None
    capacity: int  # pods that should serve
    max_pods: int
    min_serving: int
    condemned: frozenset[str] = frozenset()  # revisions that serve only in need
    barred_node: str | None = None  # the lead's pods leave it, and none is put there


def canary_pods(replicas: int, weight: int) -> int:
    if weight == 100 or replicas <= 1:
        return replicas
    return min(max(math.floor(replicas * weight / 100 + 0.5), 1), replicas - 1)


def past_deadline(snapshot: Snapshot, status: Status, now: float) -> bool:
    progress = status.rollout
    waiting = progress is not None and progress.phase == "Waiting" and progress.stopped_at is None
    return bool(waiting and progress and now - progress.since >= snapshot.spec.rollout.progress_deadline)


def stable_size(snapshot: Snapshot, status: Status) -> int:
    held = status.held_replicas if status.stable_revision != snapshot.revision else None
    return held or snapshot.spec.replicas


def intent(snapshot: Snapshot, status: Status, now: float) -> Intent:
    spec, progress, stable = snapshot.spec, status.rollout, status.stable_revision
    size = stable_size(snapshot, status) if stable else spec.replicas
    surge, unavailable = spec.rollout.max_surge, spec.rollout.max_unavailable
    condemned = frozenset(ending.revision for ending in status.history if ending.outcome == "RolledBack")
    if progress is None or stable is None or progress.phase in ("Paused", "Watching") or clients.holds(progress):
        parked = status.previous_revision if status.warm_until else None
        if progress and (progress.phase == "Paused" or clients.holds(progress)):
            parked = progress.revision
            condemned |= {parked}
        other = Share(parked, size, 0, parked=True) if parked else None
        lead = Share(stable or snapshot.revision, size, 100, proven=True)
        return Intent(lead, other, size, size + surge, size - unavailable, condemned)

    weight = spec.rollout.steps[min(progress.step, len(spec.rollout.steps) - 1)]
    pods, canaries = canary_pods(spec.replicas, weight), snapshot.of(progress.revision)
    if progress.hold:
        pods, unavailable = min(pods, len(canaries)), 0
    elif past_deadline(snapshot, status, now):
        # Give back the capacity that a canary which never came has borrowed.
        pods, unavailable = min(pods, sum(replica.ready for replica in canaries) + surge), 0
    # A held cut applies at the last step, which is what shows whether the new revision can carry it.
    capacity = spec.replicas if weight == 100 and sum(r.ready for r in canaries) >= spec.replicas > 0 else size
    lead, other = Share(progress.revision, pods, weight), Share(stable, size, 100 - weight, proven=True)
    barred = progress.doubt.node if progress.doubt else None
    return Intent(lead, other, capacity, size + surge, size - unavailable, condemned, barred)
