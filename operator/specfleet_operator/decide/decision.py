"""One reconciliation's whole decision, as a pure function of a snapshot and a clock."""

from dataclasses import dataclass, replace

from specfleet_api.status import FIRST_FORMAT, GATES_FORMAT, Cause, Pin, Precision, Status
from specfleet_operator.decide import ceiling, conditions, gateway, golden, memory, objectives, pools, records, rollout
from specfleet_operator.decide.intent import Intent, intent
from specfleet_operator.decide.ledger import Event, Ledger
from specfleet_operator.decide.placement import Placement, place
from specfleet_operator.revisions import Findings, Memory
from specfleet_operator.series import Series
from specfleet_operator.snapshot import Snapshot

FAST, BUSY, IDLE = 0.5, 2.0, 4.0  # seconds between readings
MAX_PROBED = 8  # pods of the canary


@dataclass(frozen=True)
class Decision:
    status: Status
    events: list[Event]
    placement: Placement
    ceilings: dict[str, int]  # K by revision
    findings: dict[str, Findings]
    forget: set[str]  # records to delete
    pause: float  # seconds until the next reading
    memories: dict[str, Memory | None]
    probed: tuple[str, ...]  # pods to send synthetic probes to
    pools: pools.PoolPlacement
    capacity: int  # replicas that should serve
    checks: golden.Checks
    gateway_unneeded: bool  # its clients have gone, so its pods may

    @property
    def gateway_leads(self) -> bool:
        return gateway.in_front(self.status)


def _series(ledger: Ledger, revision: str | None) -> list[Series]:
    return [replica.series for replica in ledger.snapshot.of(revision)]


def _pinned(ledger: Ledger, pin: Pin, revision: str, k: int, limit: int | None) -> ceiling.Move | None:
    if ledger.now < pin.until:
        move = ceiling.Move(pin.k, "a person pinned it")
    else:
        before = pin.k_before if revision == ledger.status.stable_revision else limit
        move = ceiling.Move(ceiling.highest(ledger.snapshot.spec.speculation, before), "the pin has ended")
    return move if move.k != k else None


def _moved(ledger: Ledger, revision: str, k: int, changed_at: float | None, limit: int | None) -> int:
    speculation = ledger.snapshot.spec.speculation
    if limit is not None:
        allowed = [value for value in speculation.allowed_k if value <= ceiling.highest(speculation, limit)]
        speculation = speculation.model_copy(update={"allowed_k": allowed})
    if pin := ledger.status.pin:
        move = _pinned(ledger, pin, revision, k, limit)
    else:
        move = ceiling.next_k(k, _series(ledger, revision), speculation, changed_at or 0.0, ledger.now)
    if move:
        ledger.tell("KChanged", f"Revision {revision}: K {k} -> {move.k}: {move.why}")
    return move.k if move else k


def _steer(ledger: Ledger) -> None:
    """Each revision has its own K, since each may have its own drafters."""
    status, progress = ledger.status, ledger.status.rollout
    if progress:
        k = _moved(ledger, progress.revision, progress.k, progress.k_changed_at, progress.k_limit)
        if k != progress.k:
            progress.k, progress.k_changed_at = k, ledger.now
    if progress and status.stable_revision in (None, progress.revision):
        status.k, status.k_changed_at = progress.k, progress.k_changed_at
    elif status.stable_revision and status.k is not None:
        k = _moved(ledger, status.stable_revision, status.k, status.k_changed_at, None)
        if k != status.k:
            status.k, status.k_changed_at = k, ledger.now
    if status.pin and ledger.now >= status.pin.until:
        status.pin = None


def _report_acceptance(ledger: Ledger) -> None:
    """A change of K or of revision is a write anyway, and brings the figure up to date."""
    status, before, reported = ledger.status, ledger.snapshot.status, None
    same = (status.k, status.stable_revision) == (before.k, before.stable_revision)
    if same and status.acceptance_rate is not None and status.acceptance_probes:
        reported = ceiling.Estimate(status.acceptance_rate, status.acceptance_probes)
    if estimate := ceiling.acceptance(reported, _series(ledger, status.stable_revision), ledger.now):
        status.acceptance_rate, status.acceptance_probes = estimate


def _judge_stable(ledger: Ledger) -> None:
    """With no rollout under way a breach is only reported."""
    stable = ledger.status.stable_revision
    if stable is None or ledger.status.rollout:
        return
    verdicts = objectives.worst(objectives.stated(ledger.snapshot.spec.slo), _series(ledger, stable), 0.0, ledger.now)
    ledger.suspect = bool(verdicts)
    if verdicts and verdicts[0].finding.breached:
        message = f"{verdicts[0].message}; no rollout is under way, so there is nothing to go back to"
        ledger.report_breach(stable, Cause(reason="NothingToRollBackTo", message=message))


def _count(ledger: Ledger, wish: Intent, placement: Placement) -> None:
    snapshot, status = ledger.snapshot, ledger.status
    serving = [replica for replica in snapshot.replicas if replica.ready and replica.serving]
    status.ready_replicas = len(serving)
    status.scraped_replicas = sum(not replica.series.unreadable(ledger.now) for replica in serving)
    status.replicas = sum(
        replica.name in placement.serving
        or (replica.revision == wish.lead.revision and replica.name not in placement.retiring)
        for replica in snapshot.replicas
    )
    if status.gateway:
        status.gateway.weights = gateway.weights(snapshot, wish, placement)
    if (progress := status.rollout) and status.gateway and gateway.in_front(status):
        progress.traffic_percent = status.gateway.weights.get(progress.revision, 0)
    elif progress:
        ours = sum(replica.revision == progress.revision for replica in serving)
        progress.traffic_percent = round(100 * ours / max(len(serving), 1))
    if info := next((one.latest.info for one in _series(ledger, status.stable_revision) if one.latest), None):
        status.precision = Precision(device=info.device, weights=info.weights, kv_cache=info.kv_cache)


def _time_recovery(ledger: Ledger, wish: Intent) -> None:
    last = ledger.status.history[0] if ledger.status.history else None
    if last is None or last.outcome != "RolledBack" or last.seconds_to_recover is not None or not wish.lead.proven:
        return
    serving = [replica.revision for replica in ledger.snapshot.replicas if replica.ready and replica.serving]
    if serving.count(wish.lead.revision) == len(serving) >= wish.lead.pods:
        last.seconds_to_recover = round(ledger.now - last.time, 1)


def _probed(ledger: Ledger, placement: Placement) -> tuple[str, ...]:
    """The canary's pods, and one of stable's, whose step times they are compared with."""
    progress = ledger.status.rollout
    if not (progress and progress.probing):
        return ()
    canary, stable = (
        sorted(r.name for r in ledger.snapshot.of(revision) if r.ready and r.name in placement.serving)
        for revision in (progress.revision, ledger.status.stable_revision)
    )
    return (*canary[:MAX_PROBED], *stable[:1]) if canary else ()


def _pause(ledger: Ledger, placement: Placement) -> float:
    """Readings are frequent only where a decision may be near."""
    replicas, progress, now = ledger.snapshot.replicas, ledger.status.rollout, ledger.now
    on_trial = progress and progress.phase != "Paused" and any(r.ready for r in ledger.snapshot.of(progress.revision))
    if placement.retiring or (progress and on_trial and (progress.phase != "Watching" or ledger.suspect)):
        return FAST
    return BUSY if any(replica.series.since(now - 30) for replica in replicas) else IDLE


def decide(snapshot: Snapshot, now: float) -> Decision:
    ledger = Ledger(snapshot, now, snapshot.status.model_copy(deep=True))
    status = ledger.status
    rollout.advance(ledger)
    gateway.follow(ledger)
    golden.follow(ledger)
    status.format = GATES_FORMAT if status.gateway or (status.rollout and status.rollout.unchecked) else FIRST_FORMAT
    _judge_stable(ledger)
    _steer(ledger)
    _report_acceptance(ledger)
    wish = intent(snapshot, status, now)
    placement, forget = place(snapshot, wish, now), records.unneeded(snapshot, status)
    if records.redrawn(snapshot, status):
        forget.add(snapshot.revision)
        outdated = {replica.name: 0.0 for replica in snapshot.of(snapshot.revision)}
        placement = replace(placement, create=(), delete=placement.delete | outdated)
    _count(ledger, wish, placement)
    _time_recovery(ledger, wish)
    drafting = pools.place(ledger, placement)
    conditions.settle(ledger, wish, placement)
    ceilings = {status.stable_revision: status.k} if status.stable_revision and status.k is not None else {}
    if status.rollout:
        ceilings[status.rollout.revision] = status.rollout.k
    findings = {key: value for key, value in records.learnt(snapshot, status).items() if key not in forget}
    memories = {key: value for key, value in memory.changes(snapshot, status).items() if key not in forget}
    pause, probed = _pause(ledger, placement), _probed(ledger, placement)
    return Decision(
        status=status,
        events=ledger.events,
        placement=placement,
        ceilings=ceilings,
        findings=findings,
        forget=forget,
        pause=pause,
        memories=memories,
        probed=probed,
        pools=drafting,
        capacity=wish.capacity,
        checks=golden.checks(ledger),
        gateway_unneeded=gateway.is_unneeded(snapshot, status, now),
    )
