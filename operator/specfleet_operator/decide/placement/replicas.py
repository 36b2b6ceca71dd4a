"""Picks the replicas that realize a desired state: which the Service selects, which to create and which to delete.

Each replica falls into one of three sets. A broken one must be replaced. Of the others, the best of each desired
revision are kept, and the rest are surplus. A surplus replica goes on serving for as long as too few kept ones are
ready. After that it retires: it leaves the Service, drains, and is deleted.
"""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace

from specfleet_operator.decide.health.faulty_nodes import needs_rescheduling
from specfleet_operator.decide.health.pod_faults import HUNG_SECONDS, crashed_groups, is_hung, seconds_without_step
from specfleet_operator.decide.health.restarts import is_due_for_replacement
from specfleet_operator.decide.placement.desired import DesiredState
from specfleet_operator.snapshot import Replica, Snapshot

MIN_DRAIN_SECONDS = 5.0  # A pod stays this long after it leaves the Service, to tell kept-alive clients to move.
DRAINED_IDLE_SECONDS = 1.0  # After this long without traffic it counts as drained.
REPLACE_HUNG_SECONDS = 2 * HUNG_SECONDS  # By then the hang has counted against the pod's revision.


@dataclass(frozen=True)
class Placement:
    serving: frozenset[str]  # The replicas that the Service selects.
    draining: frozenset[str]  # Those that have left it, and ask their clients to reconnect.
    create: tuple[str, ...]  # The revision of each new replica.
    delete: dict[str, float]  # The grace period of each, in seconds.
    retiring: frozenset[str]  # Those that are no longer wanted, whether they are deleted now or still drain.
    excluded_node: str | None = None  # New pods of the revision being rolled out must avoid it.
    finishing: frozenset[str] = frozenset()  # The draining ones that may still have requests.
    crashed_groups: tuple[Replica, ...] = ()  # Their crash history passes to their replacements.


def best_first(replicas: list[Replica]) -> list[Replica]:
    """Acting on this order does not change it, so that successive decisions keep the same replicas."""
    return sorted(
        replicas,
        key=lambda replica: (not replica.ready, not replica.in_service, replica.obstacle is not None, replica.name),
    )


def place_replicas(snapshot: Snapshot, desired: DesiredState, now: float) -> Placement:
    broken = [replica for replica in snapshot.replicas if _must_be_replaced(replica, desired, now)]
    usable = best_first([replica for replica in snapshot.replicas if replica not in broken])

    # If the cluster has no room for a surge, parked pods give way and `maxUnavailable` is used. A terminating pod is
    # about to make room, so it spares the pods that exist. Even then, nothing is created that could take that room.
    max_pods_to_fill = desired.max_pods
    if has_no_room(snapshot, desired.primary.revision, usable):
        max_pods_to_fill = min(desired.max_pods, desired.num_serving)
    max_pods_to_keep = desired.max_pods if snapshot.num_terminating else max_pods_to_fill

    kept = _replicas_to_keep(desired, usable, max_pods_to_keep)
    missing = _missing_replicas(desired, usable, kept, max_pods_to_fill)
    surplus = [replica for replica in usable if replica not in kept]
    members = _service_members(desired, kept, surplus)

    # Surplus replicas that still serve make room for the missing ones, as far as `min_serving` allows.
    stand_ins = [replica for replica in members if replica in surplus]
    num_over_limit = len(kept) + len(stand_ins) + missing.total() - max_pods_to_keep
    for _ in range(min(num_over_limit, len(members) - desired.min_serving, len(stand_ins))):
        members.remove(stand_ins.pop())

    serving = frozenset(replica.name for replica in members + _joining_when_ready(desired, kept))
    retiring = [replica for replica in surplus if replica not in members] + broken
    ever_served = [
        replica for replica in snapshot.replicas if replica.in_service or replica.left_service_at is not None
    ]
    num_running = len(usable) + sum(not replica.finished for replica in broken)
    max_new_replicas = max(desired.max_pods - num_running, 0)
    draining = [replica for replica in ever_served if replica.name not in serving]
    drain_timeout = snapshot.spec.rollout.drain_timeout
    return Placement(
        serving=serving,
        # Draining starts at once. A client that reconnects before kube-proxy has caught up is simply asked again.
        draining=frozenset(replica.name for replica in draining),
        finishing=frozenset(replica.name for replica in draining if not _is_drained(replica, drain_timeout, now)),
        create=tuple(missing.elements())[:max_new_replicas],
        delete=_deletions(retiring, drain_timeout, now),
        retiring=frozenset(replica.name for replica in retiring),
        excluded_node=desired.excluded_node,
        crashed_groups=crashed_groups(retiring, now),
    )


def with_revision_deleted(placement: Placement, snapshot: Snapshot) -> Placement:
    """While the record of the spec's revision is recreated, its pods are deleted and new ones wait."""
    outdated = {replica.name: 0.0 for replica in snapshot.replicas_of(snapshot.revision)}
    return replace(placement, create=(), delete=placement.delete | outdated)


def _must_be_replaced(replica: Replica, desired: DesiredState, now: float) -> bool:
    if needs_rescheduling(replica, desired.faulty_nodes, now):
        return True
    if desired.excluded_node and replica.node == desired.excluded_node and replica.revision == desired.primary.revision:
        return True

    secondary = desired.secondary
    if secondary and secondary.is_parked and replica.revision == secondary.revision:
        # A parked pod that crashed or hung is kept, since a breach may have paused it for a user to examine.
        return not replica.crashed and is_due_for_replacement(replica, now)
    return is_due_for_replacement(replica, now) or seconds_without_step(replica, now) >= REPLACE_HUNG_SECONDS


def has_no_room(snapshot: Snapshot, revision: str, replicas: Iterable[Replica]) -> bool:
    if "exceeded quota" in snapshot.api_errors.get(revision, ""):
        return True
    return any(replica.revision == revision and replica.is_unschedulable for replica in replicas)


def _can_serve_as_primary(replica: Replica, desired: DesiredState) -> bool:
    return (
        replica.revision == desired.primary.revision
        and replica.ready
        and replica.name not in desired.unscraped_pods
        and replica.revision not in desired.unchecked_revisions
    )


def _num_pods_by_revision(desired: DesiredState, replicas: list[Replica], max_pods: int) -> dict[str, int]:
    """The primary gets all of its pods. The secondary gets the room that is left, or more to keep `min_serving`."""
    primary = desired.primary
    secondary = desired.secondary
    if secondary is None:
        return {primary.revision: primary.num_pods}

    num_primary_ready = min(sum(_can_serve_as_primary(replica, desired) for replica in replicas), primary.num_pods)
    num_needed = desired.min_serving - num_primary_ready if secondary.is_proven else 0
    num_secondary = min(secondary.num_pods, max(max_pods - primary.num_pods, num_needed, 0))
    # The secondary comes first, so that lost stable pods are created before a canary's.
    return {secondary.revision: num_secondary, primary.revision: primary.num_pods}


def _replicas_to_keep(desired: DesiredState, replicas: list[Replica], max_pods: int) -> list[Replica]:
    kept = []
    for revision, num_pods in _num_pods_by_revision(desired, replicas, max_pods).items():
        of_revision = [replica for replica in replicas if replica.revision == revision]
        kept += of_revision[:num_pods]
    return kept


def _missing_replicas(
    desired: DesiredState, replicas: list[Replica], kept: list[Replica], max_pods: int
) -> Counter[str]:
    wanted = Counter(_num_pods_by_revision(desired, replicas, max_pods))
    missing = wanted - Counter(replica.revision for replica in kept)
    if desired.secondary and desired.secondary.is_parked:
        del missing[desired.secondary.revision]
    return missing


def _service_members(desired: DesiredState, kept: list[Replica], surplus: list[Replica]) -> list[Replica]:
    """The ready replicas whose split comes nearest to the weights. If those are too few, others make up the number."""

    def eligible(replicas: list[Replica]) -> list[Replica]:
        return [
            replica for replica in replicas if replica.ready and replica.revision not in desired.unchecked_revisions
        ]

    def is_last_resort(replica: Replica) -> bool:
        return replica.revision in desired.last_resort_revisions or replica.name in desired.unscraped_pods

    members = [replica for replica in kept if _can_serve_as_primary(replica, desired)]
    secondary = desired.secondary
    if secondary and secondary.weight:
        num_secondary = max(round(len(members) * secondary.weight / max(desired.primary.weight, 1)), 1)
        members += [replica for replica in eligible(kept) if replica.revision == secondary.revision][:num_secondary]

    spare = [replica for replica in eligible(kept + surplus) if replica not in members]
    num_short = max(desired.num_serving - len(members), 0)
    members += [replica for replica in spare if not is_last_resort(replica)][:num_short]

    # Below half of the capacity, even a bad revision's pods are better than overwhelming the few good ones.
    num_short_of_half = max(math.ceil(desired.num_serving / 2) - len(members), 0)
    members += [replica for replica in spare if is_last_resort(replica)][:num_short_of_half]
    return members


def _joining_when_ready(desired: DesiredState, kept: list[Replica]) -> list[Replica]:
    """A proven revision's pods are labelled while they load, so that they serve even if the operator is then down.

    A pipeline group is not, because it must wait until all of its pods are ready.
    """
    revisions = {
        each.revision for each in (desired.primary, desired.secondary) if each and each.is_proven and each.weight
    }
    return [
        replica for replica in kept if not replica.ready and replica.revision in revisions and replica.num_stages == 1
    ]


def _deletions(retiring: list[Replica], drain_timeout: float, now: float) -> dict[str, float]:
    grace_periods = {}
    for replica in retiring:
        if replica.crashed or is_hung(replica, now):
            grace_periods[replica.name] = 0.0  # Its requests will never finish, and it may hold the only GPU.
        elif replica.is_serving:
            continue  # It leaves the Service in this reconcile, and is deleted in a later one.
        elif not replica.ready or replica.left_service_at is None:
            grace_periods[replica.name] = drain_timeout
        elif _is_drained(replica, drain_timeout, now):
            grace_periods[replica.name] = max(drain_timeout - (now - replica.left_service_at), 0)
    return grace_periods


def _is_drained(replica: Replica, drain_timeout: float, now: float) -> bool:
    if not replica.ready:
        return True
    if replica.left_service_at is None:
        return False
    drain_seconds = now - replica.left_service_at
    is_idle = drain_seconds >= MIN_DRAIN_SECONDS and replica.series.idle_seconds(now) >= DRAINED_IDLE_SECONDS
    return is_idle or drain_seconds >= drain_timeout
