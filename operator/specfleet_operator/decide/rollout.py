"""A rollout's transitions: start, step, hold, promote, watch, pause and roll back."""

from specfleet_api.status import Cause, Phase, Progress
from specfleet_api.units import format_duration
from specfleet_operator.decide import ceiling
from specfleet_operator.decide.analysis import Situation, Trial, examine
from specfleet_operator.decide.intent import canary_pods
from specfleet_operator.decide.ledger import Ledger

OBSERVED = 10.0  # seconds for which a new leader watches a canary itself before it moves it on
CHECKPOINT = 60.0  # seconds of traffic between writes of the watch window's clock


def advance(ledger: Ledger) -> None:
    _follow_replicas(ledger)
    _follow_retry(ledger)
    _follow_revision(ledger)
    status, progress = ledger.status, ledger.status.rollout
    if progress and status.stable_revision is None:
        if ledger.snapshot.spec.replicas == 0 or any(r.ready for r in ledger.snapshot.of(progress.revision)):
            _promote(ledger, progress, Cause(reason="FirstRevision", message="it is the first"))
    elif progress and progress.phase == "Paused":
        ledger.breach = progress.hold
    elif progress:
        _try(ledger, progress)
    if status.warm_until is not None and ledger.now >= status.warm_until:
        status.warm_until = None
    progress = status.rollout
    status.canary_revision = progress.revision if progress and progress.phase != "Watching" else None


def _follow_replicas(ledger: Ledger) -> None:
    status, replicas = ledger.status, ledger.snapshot.spec.replicas
    before = status.observed_replicas or 0
    if ledger.snapshot.revision != status.latest_revision:
        # The cut may only be safe with the new revision, so stable keeps its size until that is promoted.
        if status.latest_revision != status.stable_revision:
            before = status.held_replicas or before
        cut = replicas < before and ledger.snapshot.revision != status.stable_revision
        status.held_replicas = before if cut else None
    elif replicas != before:
        status.held_replicas = None
        if status.rollout:
            status.rollout.capacity = min(status.rollout.capacity, replicas)
    status.observed_replicas, status.latest_revision = replicas, ledger.snapshot.revision


def _follow_retry(ledger: Ledger) -> None:
    snapshot, status = ledger.snapshot, ledger.status
    progress = status.rollout
    if snapshot.retry_token not in (None, status.retry_token):
        status.retry_token = snapshot.retry_token
        if rejection := status.rejection(snapshot.revision):
            status.history.remove(rejection)
        if progress and progress.revision == snapshot.revision and progress.phase in ("Paused", "Waiting"):
            status.rollout = None
    elif progress and progress.phase == "Paused" and snapshot.spec.slo.on_breach != "Pause":
        status.rollout = None  # it is tried again, under the new policy


def _follow_revision(ledger: Ledger) -> None:
    snapshot, status = ledger.snapshot, ledger.status
    if status.rollout and status.rollout.revision != snapshot.revision:
        if status.rollout.phase != "Watching":
            cause = Cause(reason="SpecChanged", message=f"the spec moved on to revision {snapshot.revision}")
            ledger.conclude(status.rollout.revision, "Superseded", cause)
        status.rollout = None
    if status.rollout or snapshot.revision == status.stable_revision or status.rejection(snapshot.revision):
        return
    serving = sum(replica.ready and replica.serving for replica in snapshot.replicas)
    status.rollout = Progress(
        revision=snapshot.revision,
        since=ledger.now,
        evidence_since=ledger.now,
        capacity=min(serving, status.held_replicas or snapshot.spec.replicas),
        k=ceiling.highest(snapshot.spec.speculation),
    )
    status.previous_revision = status.warm_until = None
    steps = ", ".join(f"{step}%" for step in snapshot.spec.rollout.steps)
    plan = f"against {status.stable_revision}, in steps of {steps}" if status.stable_revision else "as the first"
    ledger.tell("RolloutStarted", f"Revision {snapshot.revision} starts {plan}")


def _try(ledger: Ledger, progress: Progress) -> None:
    status, watching = ledger.status, progress.phase == "Watching"
    stable = status.previous_revision if watching else status.stable_revision
    assert stable is not None
    situation = examine(Trial(ledger.snapshot, progress, stable, progress.k, ledger.now))
    if _react(ledger, progress, situation):
        return
    if watching:
        _watch(ledger, progress)
    else:
        _step(ledger, progress)


def _react(ledger: Ledger, progress: Progress, situation: Situation) -> bool:
    """Returns whether the rollout goes no further for now."""
    cause, policy = situation.cause, ledger.snapshot.spec.slo.on_breach
    was_held, progress.hold = progress.hold, None
    ledger.suspect = situation.kind == "Suspect"
    if cause is None:
        if was_held and ledger.suspect:
            progress.hold = was_held  # a hold ends when the doubt does, so that it cannot flap
        elif was_held and progress.phase != "Watching":
            progress.since = ledger.now
        return ledger.suspect and policy != "Observe" and progress.phase != "Waiting"
    if cause.reason == "Misconfigured":  # whatever the policy: it can never serve
        _roll_back(ledger, progress, cause)
        return True
    if situation.kind == "Speculation" and policy != "Observe":
        why = f"Revision {progress.revision}: K {progress.k} -> {situation.k}: {cause.message}"
        ledger.tell("KChanged", why)
        progress.k = progress.k_limit = situation.k
        progress.since = progress.evidence_since = progress.k_changed_at = ledger.now
        return True
    if situation.kind != "Unreadable":
        ledger.report_breach(progress.revision, cause)
        if policy == "Observe":
            return False
    if situation.kind != "Breach":
        # Fresh figures would mean a write at every reading.
        progress.hold = was_held if was_held and was_held.reason == cause.reason else cause
    elif policy == "Pause":
        _restore_stable(ledger, progress)
        progress.phase, progress.since, progress.hold = "Paused", ledger.now, cause
    else:
        _roll_back(ledger, progress, cause)
    return True


def _enter(progress: Progress, phase: Phase, now: float) -> None:
    progress.phase, progress.since = phase, now


def _step(ledger: Ledger, progress: Progress) -> None:
    spec, now = ledger.snapshot.spec, ledger.now
    progress.step = min(progress.step, len(spec.rollout.steps) - 1)
    replicas = ledger.snapshot.of(progress.revision)
    ready = [replica for replica in replicas if replica.ready and replica.serving]
    progress.had_traffic |= any(replica.series.since(progress.evidence_since) for replica in replicas)
    if len(ready) < canary_pods(spec.replicas, spec.rollout.steps[progress.step]):
        if progress.phase != "Waiting" or len(ready) > progress.ready_replicas:
            _enter(progress, "Waiting", now)
    elif progress.phase == "Waiting":
        _enter(progress, "Analysing", now)
    elif not ready or _observed(ledger, progress):
        if progress.step + 1 == len(spec.rollout.steps):
            _promote(ledger, progress, _grounds(ledger, progress))
        else:
            progress.step += 1
            _enter(progress, "Waiting", now)
    progress.ready_replicas = max(progress.ready_replicas, len(ready))


def _observed(ledger: Ledger, progress: Progress) -> bool:
    duration, now = ledger.snapshot.spec.rollout.step_duration, ledger.now
    series = [replica.series for replica in ledger.snapshot.of(progress.revision)]
    return now - progress.since >= duration and any(
        one.fresh(now) and one.read_at >= progress.since and now - one.first_read >= min(duration, OBSERVED)
        for one in series
    )


def _grounds(ledger: Ledger, progress: Progress) -> Cause:
    if ledger.breach:
        return Cause(reason="BreachObserved", message=f"onBreach is Observe, and {ledger.breach.message}")
    if not progress.had_traffic:
        return Cause(reason="NoEvidence", message="on health alone: it had no traffic, so there is no evidence")
    intervals = [i for r in ledger.snapshot.of(progress.revision) for i in r.series.since(progress.evidence_since)]
    tokens = sum(sum(interval.histogram("time_per_token").values()) for interval in intervals)
    requests = sum(interval.succeeded + interval.failed for interval in intervals)
    took = format_duration(ledger.now - progress.evidence_since)
    return Cause(reason="AnalysisPassed", message=f"no breach in {requests} requests and {tokens} tokens, after {took}")


def _promote(ledger: Ledger, progress: Progress, cause: Cause) -> None:
    status, rollout = ledger.status, ledger.snapshot.spec.rollout
    status.previous_revision, status.stable_revision = status.stable_revision, progress.revision
    status.k, status.k_changed_at = progress.k, progress.k_changed_at
    if status.previous_revision:
        status.warm_until = ledger.now + rollout.keep_warm
    _enter(progress, "Watching", ledger.now)
    if not (status.previous_revision and rollout.watch_window):
        status.rollout = None
    ledger.conclude(progress.revision, "Promoted", cause)
    ledger.tell("Promoted", f"Revision {progress.revision} is stable: {cause.message}")


def _watch(ledger: Ledger, progress: Progress) -> None:
    window = ledger.snapshot.spec.rollout.watch_window
    series = [replica.series for replica in ledger.snapshot.of(progress.revision)]
    busy = max((sum(interval.busy for interval in one.since(progress.since)) for one in series), default=0)
    if progress.watched_seconds + busy >= window:
        ledger.status.rollout = None
    elif busy >= CHECKPOINT:
        progress.watched_seconds += round(busy)
        progress.since = ledger.now


def _restore_stable(ledger: Ledger, progress: Progress) -> None:
    status = ledger.status
    if progress.phase == "Watching":
        status.stable_revision, status.previous_revision, status.warm_until = status.previous_revision, None, None
        status.k, status.k_changed_at = ceiling.highest(ledger.snapshot.spec.speculation), ledger.now


def _roll_back(ledger: Ledger, progress: Progress, cause: Cause) -> None:
    _restore_stable(ledger, progress)
    ledger.status.rollout = ledger.breach = None
    ledger.conclude(progress.revision, "RolledBack", cause)
    back = f"Revision {progress.revision} is rejected and {ledger.status.stable_revision} serves"
    ledger.tell("RolledBack", f"{back}: {cause.message}", warning=True)
