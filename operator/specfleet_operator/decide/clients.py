"""Whether a new revision would cut off the stable one's clients. No SLO would show it: they never reach the engine."""

from specfleet_api.status import Cause, Progress
from specfleet_api.units import format_duration
from specfleet_operator.series import Series
from specfleet_operator.snapshot import Snapshot

NAME_IN_USE = "ModelNameInUse"
PROTOCOL_IN_USE = "ProtocolInUse"


def _held_for(progress: Progress | None, *reasons: str) -> bool:
    return bool(progress and progress.hold and progress.hold.reason in reasons)


def holds(progress: Progress | None) -> bool:
    return _held_for(progress, NAME_IN_USE, PROTOCOL_IN_USE)


def _dropped_name(snapshot: Snapshot, progress: Progress, stable: list[Series], now: float) -> Cause | None:
    grace, kept = snapshot.spec.rollout.name_grace, {snapshot.name, *snapshot.spec.model.served_names}
    used = {
        name
        for one in stable
        if one.latest
        for name, use in one.latest.requests_by_name.items()
        if name not in kept and use.idle + now - one.read_at < grace
    }
    if _held_for(progress, NAME_IN_USE) and (used or any(one.latest is None for one in stable)):
        return progress.hold  # a pod that a new leader has not yet read may be the one that is asked
    if not used:
        return None
    message = (
        f"it drops the model name {', '.join(sorted(used))[:300]}, which requests have used in the last "
        f"{format_duration(grace)}. Keep the name in model.servedNames, move its clients, or order a promotion."
    )
    return Cause(reason=NAME_IN_USE, message=message)


def _changed_protocol(snapshot: Snapshot, progress: Progress, stable: list[Series], now: float) -> Cause | None:
    record, grace = snapshot.records.get(snapshot.status.stable_revision or ""), snapshot.spec.rollout.name_grace
    secure = snapshot.spec.tls_secret_ref is not None
    if record is None or secure == bool(record.blueprint.tls_secret) or progress.probing:  # probes are no clients
        return None
    used = any(one.intervals and now - one.intervals[-1].end < grace for one in stable)
    if _held_for(progress, PROTOCOL_IN_USE) and any(not one.latest or now - one.first_read < grace for one in stable):
        return progress.hold  # a new leader has not watched for long enough to know that the clients are gone
    message = (
        f"it turns TLS {'on' if secure else 'off'}, which would cut off the clients of the last "
        f"{format_duration(grace)}. Order a promotion when they are ready to switch."
    )
    return Cause(reason=PROTOCOL_IN_USE, message=message) if used else None


def cut_off(snapshot: Snapshot, progress: Progress, now: float) -> Cause | None:
    if not snapshot.spec.rollout.name_grace:
        return None
    stable = [r.series for r in snapshot.of(snapshot.status.stable_revision) if r.ready]
    return _dropped_name(snapshot, progress, stable, now) or _changed_protocol(snapshot, progress, stable, now)
