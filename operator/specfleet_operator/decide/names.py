"""Whether a new revision drops a model name that clients still ask for."""

from specfleet_api.status import Cause, Progress
from specfleet_api.units import format_duration
from specfleet_operator.snapshot import Snapshot

IN_USE = "ModelNameInUse"


def holds(progress: Progress | None) -> bool:
    return bool(progress and progress.hold and progress.hold.reason == IN_USE)


def in_use(snapshot: Snapshot, progress: Progress, now: float) -> Cause | None:
    grace, kept = snapshot.spec.rollout.name_grace, {snapshot.name, *snapshot.spec.model.served_names}
    series = [r.series for r in snapshot.of(snapshot.status.stable_revision) if r.ready]
    used = {
        name
        for one in series
        if one.latest
        for name, use in one.latest.requests_by_name.items()
        if name not in kept and use.idle + now - one.read_at < grace
    }
    if holds(progress) and grace and (used or any(one.latest is None for one in series)):
        return progress.hold  # a pod that a new leader has not yet read may be the one that is asked
    if not used:
        return None
    message = (
        f"it drops the model name {', '.join(sorted(used))[:300]}, which requests have used in the last "
        f"{format_duration(grace)}. Keep the name in model.servedNames, move its clients, or order a promotion."
    )
    return Cause(reason=IN_USE, message=message)
