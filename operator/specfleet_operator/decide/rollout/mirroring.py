"""A step of 0, at which the gateway sends the canary copies of requests, and no client gets its responses.

The canary has one pod, which stays out of the Service and out of the gateway's weights. It gets a copy of each request
that goes to one stable pod, the source. So it has that pod's load and prefix cache hits, however many replicas there
are, and `analysis.paired_times` and `analysis.paired_outcomes` can compare the two directly.
"""

from dataclasses import dataclass

from specfleet_api.mirror import PairOutcome
from specfleet_api.status import Cause, MirroredAnswers, RolloutProgress, Status
from specfleet_operator.decide.analysis.paired_times import mirror_source
from specfleet_operator.decide.analysis.sequential import RECENT_SECONDS
from specfleet_operator.decide.placement.replicas import Placement, has_no_room
from specfleet_operator.decide.progress import (
    MIRROR_UNAVAILABLE,
    awaits_golden_check,
    gets_synthetic_traffic,
    is_at_mirror_step,
    is_held_for,
    is_out_of_traffic,
)
from specfleet_operator.snapshot import Replica, Snapshot

FIRST_COPY_SECONDS = 30.0  # While clients send requests, a gateway that can mirror has sent a copy within this time.


@dataclass(frozen=True)
class MirrorPlan:
    revision: str
    canary_pod: str
    source_pod: str | None  # None while the stable revision has no pod that serves.


def plan_mirror(snapshot: Snapshot, status: Status, placement: Placement) -> MirrorPlan | None:
    progress = status.rollout
    if not (progress and is_at_mirror_step(snapshot.spec, progress)):
        return None
    if is_out_of_traffic(progress) or awaits_golden_check(progress):
        return None
    pods = [
        replica.name
        for replica in snapshot.replicas_of(progress.revision)
        if can_take_copies(replica) and replica.name not in placement.retiring
    ]
    if not pods:
        return None
    source = mirror_source(snapshot, status.stable_revision)
    return MirrorPlan(progress.revision, min(pods), source.name if source else None)


def can_take_copies(replica: Replica) -> bool:
    """Its statistics must have been read, since they show which API keys it accepts."""
    return replica.ready and replica.series.latest is not None


def can_mirror(snapshot: Snapshot) -> bool:
    """Whether requests pass through a gateway to a stable pod. Until they do, the step waits."""
    has_gateway = snapshot.gateway.is_selected and snapshot.gateway.num_up_to_date > 0
    return has_gateway and mirror_source(snapshot, snapshot.status.stable_revision) is not None


def seconds_without_copy(snapshot: Snapshot, progress: RolloutProgress, now: float) -> float | None:
    """For how long clients have sent requests while no gateway has copied any. None if that is not the case.

    The time ends with the last request, since a lone one may have come before the gateways had their new routes.
    """
    if snapshot.gateway.mirror.num_started or gets_synthetic_traffic(progress):
        return None
    since = now - RECENT_SECONDS
    if not is_held_for(progress, MIRROR_UNAVAILABLE):
        since = max(since, progress.since)
    arrivals = [
        interval.start
        for series in snapshot.series_of(snapshot.status.stable_revision)
        for interval in series.traffic_since(since)
        if interval.histogram("time_to_first_token")
    ]
    return max(arrivals) - min(arrivals) if arrivals else None


def find_obstacle(snapshot: Snapshot, progress: RolloutProgress, now: float) -> Cause | None:
    """Says why the step cannot work, where waiting would not help."""
    if not is_at_mirror_step(snapshot.spec, progress) or snapshot.spec.replicas == 0:
        return None
    message = _describe_obstacle(snapshot, progress, now)
    return Cause(reason=MIRROR_UNAVAILABLE, message=message) if message else None


def _describe_obstacle(snapshot: Snapshot, progress: RolloutProgress, now: float) -> str | None:
    spec = snapshot.spec
    if spec.gateway is None:
        return "the gateway was removed"

    may_replace_only_pod = (snapshot.status.held_replicas or spec.replicas) == 1 and spec.rollout.max_unavailable > 0
    is_full = has_no_room(snapshot, progress.revision, snapshot.replicas) and not snapshot.num_terminating
    # A canary that awaits a second opinion has failed once. If it finds no room, that verdict stands.
    if may_replace_only_pod and (spec.rollout.max_surge == 0 or is_full) and not progress.node_retry:
        return "it has no room to run beside the stable revision's only pod"

    has_ready_pod = any(replica.ready for replica in snapshot.replicas_of(progress.revision))
    if has_ready_pod and progress.capacity == 0 and not mirror_source(snapshot, snapshot.status.stable_revision):
        return "the stable revision has had no pod that serves since before the rollout"

    seconds = seconds_without_copy(snapshot, progress, now)
    patience = 0 if is_held_for(progress, MIRROR_UNAVAILABLE) else FIRST_COPY_SECONDS
    if progress.phase == "Analysing" and seconds is not None and seconds >= patience:
        return (
            "clients send requests, and no gateway reports a copy. Check that gateway.image is not of an earlier "
            "release, and that the operator can reach the gateway's admin port"
        )
    return None


def record_answers(snapshot: Snapshot, progress: RolloutProgress) -> None:
    """Called only when the canary leaves the step, since fresh counts would mean a write of status at every scrape."""
    series = snapshot.gateway.mirror
    num_different = series.total(PairOutcome.DIFFERENT)
    num_compared = num_different + series.total(PairOutcome.SAME)
    stored = snapshot.status.rollout
    if num_compared and stored and stored.revision == progress.revision:
        progress.mirrored_answers = MirroredAnswers(compared=num_compared, different=num_different)


def with_answers(cause: Cause, progress: RolloutProgress) -> Cause:
    """Adds to the reason for a promotion or a rollback how often the canary's answers differed from stable's."""
    answers = progress.mirrored_answers
    if answers is None:
        return cause
    figures = f"{answers.different} of {answers.compared} mirrored answers ({answers.different / answers.compared:.1%})"
    return Cause(reason=cause.reason, message=f"{cause.message}; {figures} differed from the stable revision's")
