"""Translates the rollout's status into a number of pods and a traffic weight for each revision."""

import math
from dataclasses import dataclass

from specfleet_api.resource import Spec
from specfleet_api.status import FaultyNode, RolloutProgress, Status
from specfleet_operator.decide.progress import (
    awaits_golden_check,
    is_at_mirror_step,
    is_out_of_traffic,
    is_past_deadline,
    step_weight,
)
from specfleet_operator.snapshot import Replica, Snapshot


@dataclass(frozen=True)
class DesiredRevision:
    revision: str
    num_pods: int
    weight: int  # Its percentage of the traffic.
    is_proven: bool = False  # It is no canary: its pods serve as soon as they are ready, and are replaced first.
    is_parked: bool = False  # Its pods get no traffic. They are kept while there is room, and never replaced.


@dataclass(frozen=True)
class DesiredState:
    # The primary is the revision that the deployment is moving towards. That is the canary while it has traffic, with
    # stable as the secondary. Otherwise it is stable, and the secondary is a parked revision, if there is one.
    primary: DesiredRevision
    secondary: DesiredRevision | None
    num_serving: int
    max_pods: int  # This includes `maxSurge`.
    min_serving: int  # This allows for `maxUnavailable`.

    # These serve only if too few other pods are ready.
    last_resort_revisions: frozenset[str] = frozenset()  # Rejected, or held out of traffic.
    unscraped_pods: frozenset[str] = frozenset()  # Canary pods whose statistics cannot be analysed.
    # These never serve, because they have not passed the golden check or a step of 0.
    unchecked_revisions: frozenset[str] = frozenset()

    excluded_node: str | None = None  # During a node retry, the primary's pods leave this node.
    faulty_nodes: tuple[FaultyNode, ...] = ()


def num_canary_pods(spec: Spec, weight: int) -> int:
    replicas = spec.replicas
    if weight == 100 or replicas <= 1:
        return replicas
    if weight == 0:
        return 1  # It gets copies of one stable pod's requests.
    proportional = replicas * weight / 100

    if spec.gateway:
        # A gateway gives the canary its exact weight, so its pods are rounded up to carry that.
        max_pods = replicas if spec.rollout.max_surge else replicas - 1
        return min(math.ceil(proportional), max_pods)

    # A Service splits traffic by pods, so this takes the nearest split that leaves each revision a pod.
    nearest = math.floor(proportional + 0.5)
    return min(max(nearest, 1), replicas - 1)


def desired_state(snapshot: Snapshot, status: Status, now: float) -> DesiredState:
    progress = status.rollout
    stable = status.stable_revision
    if progress and stable and progress.phase != "Watching" and not is_out_of_traffic(progress):
        return _with_canary(snapshot, status, progress, stable, now)
    return _without_canary(snapshot, status)


def _without_canary(snapshot: Snapshot, status: Status) -> DesiredState:
    """One revision gets all the traffic. The previous revision or a held canary may be parked beside it."""
    progress = status.rollout
    size = _stable_size(snapshot, status)
    last_resort = _rejected_revisions(status)
    parked = status.previous_revision if status.warm_until else None
    excluded_node = None
    if progress and is_out_of_traffic(progress):
        parked = progress.revision
        last_resort |= {parked}
    elif progress and progress.node_retry:
        excluded_node = progress.node_retry.node

    return DesiredState(
        primary=DesiredRevision(status.stable_revision or snapshot.revision, size, weight=100, is_proven=True),
        secondary=DesiredRevision(parked, size, weight=0, is_parked=True) if parked else None,
        num_serving=size,
        max_pods=size + snapshot.spec.rollout.max_surge,
        min_serving=size - snapshot.spec.rollout.max_unavailable,
        last_resort_revisions=last_resort,
        unchecked_revisions=_unchecked_revisions(snapshot, status),
        excluded_node=excluded_node,
        faulty_nodes=tuple(status.faulty_nodes),
    )


def _with_canary(
    snapshot: Snapshot, status: Status, progress: RolloutProgress, stable: str, now: float
) -> DesiredState:
    spec = snapshot.spec
    weight = step_weight(spec, progress)
    canaries = snapshot.replicas_of(progress.revision)

    # A canary that is held or overdue does not grow, and gives back the capacity that it borrowed from stable.
    num_pods = 1 if awaits_golden_check(progress) else num_canary_pods(spec, weight)
    max_unavailable = spec.rollout.max_unavailable
    if progress.hold:
        num_pods = min(num_pods, len(canaries))
        max_unavailable = 0
    elif is_past_deadline(progress, spec, now):
        num_ready = sum(replica.ready for replica in canaries)
        num_pods = min(num_pods, num_ready + spec.rollout.max_surge)
        max_unavailable = 0

    # A held scale-down applies at the step of 100%, which shows whether the new revision can cope with fewer pods.
    size = _stable_size(snapshot, status)
    if weight == 0:
        max_unavailable = min(max_unavailable, max(size - 1, 0))  # The canary answers nobody, so stable keeps a pod.
    unscraped = _unscraped_pods(canaries, now)
    num_usable = sum(replica.ready and replica.name not in unscraped for replica in canaries)
    serves_alone = weight == 100 and not awaits_golden_check(progress) and num_usable >= spec.replicas > 0

    return DesiredState(
        primary=DesiredRevision(progress.revision, num_pods, weight),
        secondary=DesiredRevision(stable, size, weight=100 - weight, is_proven=True),
        num_serving=spec.replicas if serves_alone else size,
        max_pods=size + spec.rollout.max_surge,
        min_serving=size - max_unavailable,
        last_resort_revisions=_rejected_revisions(status),
        unscraped_pods=unscraped,
        unchecked_revisions=_unchecked_revisions(snapshot, status),
        excluded_node=progress.node_retry.node if progress.node_retry else None,
        faulty_nodes=tuple(status.faulty_nodes),
    )


def _stable_size(snapshot: Snapshot, status: Status) -> int:
    if status.held_replicas and status.stable_revision not in (None, snapshot.revision):
        return status.held_replicas
    return snapshot.spec.replicas


def _rejected_revisions(status: Status) -> frozenset[str]:
    return frozenset(result.revision for result in status.results_with("RolledBack"))


def _unscraped_pods(canaries: list[Replica], now: float) -> frozenset[str]:
    """A canary pod joins the Service only once it is scraped. One that has joined stays while a new leader scrapes."""
    return frozenset(
        replica.name
        for replica in canaries
        if replica.series.is_unreadable(now) or not (replica.in_service or replica.series.latest)
    )


def _awaits_check(spec: Spec, progress: RolloutProgress) -> bool:
    return awaits_golden_check(progress) or is_at_mirror_step(spec, progress)


def _unchecked_revisions(snapshot: Snapshot, status: Status) -> frozenset[str]:
    """Status does not say whether an earlier canary had passed, but one that has been in the Service must have."""
    passed = {status.stable_revision, status.previous_revision}
    for replica in snapshot.replicas:
        if replica.in_service or replica.left_service_at is not None:
            passed.add(replica.revision)
    progress = status.rollout
    if progress and status.stable_revision and _awaits_check(snapshot.spec, progress):
        passed.discard(progress.revision)
    elif progress:
        passed.add(progress.revision)
    return frozenset(replica.revision for replica in snapshot.replicas if replica.revision not in passed)
