"""Names the situation of a revision on trial: is it in breach, and who is to blame?"""

from collections import Counter
from dataclasses import dataclass
from typing import Literal

from specfleet_api.status import Cause, Progress
from specfleet_operator.decide import ceiling, objectives, pools
from specfleet_operator.decide.curve import baseline
from specfleet_operator.decide.faults import hung_for, revision_fault
from specfleet_operator.decide.objectives import Verdict
from specfleet_operator.decide.sequential import RECENT
from specfleet_operator.series import Interval, total
from specfleet_operator.snapshot import Replica, Snapshot

TOLERANCE = 1.3  # a slowdown at equal work that noise and the coarseness of "equal" can explain
SMALLER_CACHE = 0.9
CHEAPER = 0.95  # a lower K must bring time per token down to this to explain a breach
STUCK = 5.0  # seconds without a finished step, during which a canary is not moved on
POOL_UNAVAILABLE = "PoolUnavailable"

Kind = Literal["Clear", "Suspect", "Unreadable", "Load", "Speculation", "Breach"]


@dataclass(frozen=True)
class Situation:
    kind: Kind
    cause: Cause | None = None
    k: int = 0  # for Speculation: the ceiling to try
    onset: float | None = None  # when the evidence of a breach began


@dataclass(frozen=True)
class Trial:
    snapshot: Snapshot
    progress: Progress
    stable: str  # the revision that it is compared with
    k: int
    now: float

    def window(self, revision: str, since: float) -> Interval:
        return total(self.snapshot.series_of(revision), since)

    def kv_tokens(self, revision: str) -> int | None:
        record = self.snapshot.records.get(revision)
        return record.findings.kv_tokens if record and record.findings else None


def _lost_capacity(trial: Trial, window: Interval) -> str | None:
    serving = sum(replica.serves for replica in trial.snapshot.replicas)
    gives_up_pods = trial.snapshot.spec.rollout.max_unavailable or trial.snapshot.status.held_replicas
    if gives_up_pods and serving < trial.progress.capacity:
        return f"the rollout left {serving} pods serving, of {trial.progress.capacity} before"
    ours, theirs = trial.kv_tokens(trial.progress.revision), trial.kv_tokens(trial.stable)
    if window.queued and ours and theirs and ours < SMALLER_CACHE * theirs:
        return f"requests queue for a KV cache of {ours} tokens, where the stable revision has {theirs}"
    return None


def _worse_drafts(trial: Trial, window: Interval) -> str | None:
    """Equal steps can still yield fewer tokens."""
    stable = trial.snapshot.series_of(trial.stable)
    theirs = next(ceiling.windows(stable, 0.0, trial.now), None)
    if theirs is None or window.probes.count < ceiling.MIN_PROBES:
        return None
    depth = ceiling.highest(trial.snapshot.spec.speculation)
    ratio = min(ceiling.time_per_token(window.probes, depth), 1) / min(ceiling.time_per_token(theirs, depth), 1)
    return (
        f"with its drafts a token takes {ratio:.1f}x as long as with the stable revision's"
        if ratio > TOLERANCE
        else None
    )


def _cheaper_k(trial: Trial, verdict: Verdict, window: Interval) -> int | None:
    if trial.snapshot.status.pin:
        return None
    if verdict.finding.far > verdict.finding.over / 2 or window.probes.count < ceiling.MIN_PROBES:
        return None
    lower = [
        (ceiling.time_per_token(window.probes, k), k) for k in trial.snapshot.spec.speculation.allowed_k if k < trial.k
    ]
    return (
        min(lower)[1] if lower and min(lower)[0] <= CHEAPER * ceiling.time_per_token(window.probes, trial.k) else None
    )


def _blame(trial: Trial, verdict: Verdict) -> Situation:
    def because(kind: Kind, why: str, k: int = 0) -> Situation:
        reason = "Overloaded" if kind == "Load" else verdict.objective.reason
        return Situation(kind, Cause(reason=reason, message=f"{verdict.message}; {why}"), k, verdict.finding.onset)

    onset = verdict.finding.onset
    if verdict.objective.kind == "errors":
        stable = trial.snapshot.series_of(trial.stable)
        shared = objectives.assess(verdict.objective, stable, trial.progress.evidence_since, trial.now)
        return because("Load", "the stable revision fails too") if shared else because("Breach", "not so on stable")
    window = trial.window(trial.progress.revision, onset)
    slowdown = baseline(trial.snapshot, trial.stable, onset).slowdown(window)
    compared = f"steps take {slowdown or 0:.1f}x as long as the stable revision's at equal work"
    if verdict.objective.kind == "speed" or (slowdown and slowdown > TOLERANCE):
        return because("Breach", compared)
    if pools.is_lacking(trial.snapshot, trial.progress.revision, trial.now):
        message = f"{verdict.message}; its draft pool is not all there, which may explain it"
        return Situation("Load", Cause(reason=POOL_UNAVAILABLE, message=message), onset=onset)
    if (k := _cheaper_k(trial, verdict, window)) is not None:
        return because("Speculation", "drafts cost more than they save", k)
    if why := _lost_capacity(trial, window) or _worse_drafts(trial, window):
        return because("Breach", why)
    if slowdown:
        return because("Load", f"{compared}, so load explains it")
    if window.queued > window.busy / 2:
        return because("Load", "requests are queueing, and the stable revision has no step times to compare")
    return because("Breach", "no queue explains it, and the stable revision has no step times to compare")


def _judge(trial: Trial, replicas: list[Replica]) -> Situation:
    snapshot, now = trial.snapshot, trial.now
    if found := revision_fault(replicas, now):
        return Situation("Breach", found.cause, onset=found.onset)
    ready = [replica.series for replica in replicas if replica.ready]
    if ready and all(series.unreadable(now) for series in ready):
        message = f"/stats cannot be read on any of the {len(ready)} ready pods"
        return Situation("Unreadable", Cause(reason="MetricsUnavailable", message=message))
    recent = now - RECENT
    tests = objectives.for_canary(
        snapshot.spec.slo,
        baseline(snapshot, trial.stable, recent),
        trial.window(trial.stable, recent),
        promoted=trial.progress.phase == "Watching",
    )
    verdicts = objectives.worst(list(tests), [r.series for r in replicas], trial.progress.evidence_since, now)
    if blamed := [_blame(trial, verdict) for verdict in verdicts if verdict.finding.breached]:
        return min(blamed, key=lambda situation: ("Breach", "Speculation", "Load").index(situation.kind))
    stuck = any(hung_for(replica, now) >= STUCK for replica in replicas if replica.ready)
    return Situation("Suspect" if verdicts or stuck else "Clear")


def examine(trial: Trial) -> Situation:
    """Most pods must agree on a breach. Where one node holds most of them, so must the pods on the other nodes."""
    doubt = trial.progress.doubt
    replicas = [r for r in trial.snapshot.of(trial.progress.revision) if not (doubt and r.node == doubt.node)]
    situation = _judge(trial, replicas)
    if situation.kind != "Breach":
        return situation
    node, pods = Counter(replica.node for replica in replicas).most_common(1)[0]
    elsewhere = [r for r in replicas if r.node != node and r.series.since(trial.now - RECENT)]
    if pods > len(replicas) / 2 and elsewhere and (second := _judge(trial, elsewhere)).kind != "Breach":
        return second
    return situation
