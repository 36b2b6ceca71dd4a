"""The states that a rollout can be in, and the one function that names the current one.

A state is not stored. Each decision derives it afresh from status and the pods, so a new leader needs nothing else.
`reconcile._take_action` has the action for each.

A state is not the stored `status.rollout.phase`, which is one of its inputs. The phase Paused comes only from a breach.
A user's pause is a flag with no state of its own: analysis goes on, and `steps` does not end the step.
"""

from dataclasses import dataclass

from specfleet_api.resource import Spec
from specfleet_api.sections.golden import GoldenSpec
from specfleet_api.status import Cause, RolloutProgress, Status
from specfleet_operator.decide.analysis.canary import analyze, find_pod_failure
from specfleet_operator.decide.analysis.clients import find_client_cutoff
from specfleet_operator.decide.analysis.result import AnalysisContext, AnalysisResult, AnalysisVerdict
from specfleet_operator.decide.health.pod_faults import MISCONFIGURED
from specfleet_operator.decide.placement.pools import is_pool_degraded
from specfleet_operator.decide.progress import (
    POOL_UNAVAILABLE,
    UserControl,
    awaits_golden_check,
    is_held_for,
    is_paused_by_user,
    user_control,
)
from specfleet_operator.decide.rollout import mirroring
from specfleet_operator.snapshot import Snapshot


@dataclass(frozen=True)
class FirstRevision:
    """There is no stable revision to compare with, so one ready pod is enough for promotion."""


@dataclass(frozen=True)
class PausedOnBreach:
    """Under `onBreach: Pause`, a breach has taken the canary out of traffic until a user acts."""


@dataclass(frozen=True)
class PromotionRequested:
    """A user has asked for promotion, which skips the steps and holds but still waits for a ready pod."""


@dataclass(frozen=True)
class CutsOffClients:
    """The canary drops a model name or an API key that is in use, or turns TLS on or off."""

    cause: Cause


@dataclass(frozen=True)
class CannotMirror:
    """A step of 0 cannot work. The rollout is held if the spec names that step, and skips it if it is the default."""

    cause: Cause
    should_skip: bool


@dataclass(frozen=True)
class AwaitingGoldenCheck:
    """The canary gets no traffic until it passes the golden check."""

    golden: GoldenSpec
    observed_breach: Cause | None = None  # Its pods fail, but `onBreach` is Observe.


@dataclass(frozen=True)
class GoldenCheckRemoved:
    """The canary was waiting for a golden check that the spec no longer asks for."""


@dataclass(frozen=True)
class DraftPoolRestored:
    """The rollout was held for lack of its draft pool, which is back."""


@dataclass(frozen=True)
class CannotRun:
    """The revision is misconfigured, or its pods fail while a user waits to promote it. `onBreach` does not apply."""

    cause: Cause
    analysis: AnalysisResult


@dataclass(frozen=True)
class MetricsUnavailable:
    """None of the revision's ready pods can be scraped, so it cannot be analysed."""

    cause: Cause


@dataclass(frozen=True)
class DraftsTooCostly:
    """There is a marginal breach, which a lower K should end."""

    cause: Cause
    lower_k: int


@dataclass(frozen=True)
class ExternalBreach:
    """There is a breach, but load or a missing draft pool explains it, so a rollback would not help."""

    cause: Cause


@dataclass(frozen=True)
class RevisionBreach:
    """The revision is responsible for a breach, and `onBreach` is Rollback or Pause."""

    cause: Cause
    analysis: AnalysisResult


@dataclass(frozen=True)
class BreachSuspected:
    """There are signs of a breach. The rollout waits until there is enough evidence either way."""


@dataclass(frozen=True)
class Progressing:
    """Nothing stops the canary from going through its steps. Under `onBreach: Observe`, not even a breach does."""

    analysis: AnalysisResult


@dataclass(frozen=True)
class Watching:
    """As Progressing, for a promoted revision in its watch window."""

    analysis: AnalysisResult


RolloutState = (
    FirstRevision
    | PausedOnBreach
    | PromotionRequested
    | CutsOffClients
    | CannotMirror
    | AwaitingGoldenCheck
    | GoldenCheckRemoved
    | DraftPoolRestored
    | CannotRun
    | MetricsUnavailable
    | DraftsTooCostly
    | ExternalBreach
    | RevisionBreach
    | BreachSuspected
    | Progressing
    | Watching
)


def determine_rollout_state(snapshot: Snapshot, status: Status, progress: RolloutProgress, now: float) -> RolloutState:
    """The first state that applies wins. This changes nothing."""
    spec = snapshot.spec
    if status.stable_revision is None:
        return FirstRevision()
    if progress.phase == "Paused":
        return PausedOnBreach()

    if user_control(progress) is UserControl.PROMOTE:
        failure = find_pod_failure(snapshot, progress, now)
        return CannotRun(failure.cause, failure) if failure and failure.cause else PromotionRequested()

    is_promoted = progress.phase == "Watching"
    cutoff = None if is_promoted else find_client_cutoff(snapshot, progress, now)
    if cutoff:
        return CutsOffClients(cutoff)

    obstacle = mirroring.find_obstacle(snapshot, progress, now)
    if obstacle and not find_pod_failure(snapshot, progress, now):
        return CannotMirror(obstacle, should_skip=spec.rollout.steps is None and not is_paused_by_user(progress))

    if awaits_golden_check(progress):
        if spec.golden is None:
            return GoldenCheckRemoved()
        # Without traffic, all that can be judged is whether its pods run.
        failure = find_pod_failure(snapshot, progress, now)
        if failure is None:
            return AwaitingGoldenCheck(spec.golden)
        return _blocking_state(failure, spec) or AwaitingGoldenCheck(spec.golden, observed_breach=failure.cause)

    # The action for DraftPoolRestored sets `evidence_since` to now and asks again, and must then get another state.
    has_evidence_without_pool = is_held_for(progress, POOL_UNAVAILABLE) and progress.evidence_since != now
    if has_evidence_without_pool and not is_pool_degraded(snapshot, progress.revision, now):
        return DraftPoolRestored()

    stable = replaced_revision(status, progress)
    assert stable is not None  # A watch window starts only if there is a previous revision.
    analysis = analyze(AnalysisContext(snapshot, progress, stable, now))
    blocking_state = _blocking_state(analysis, spec)
    if blocking_state:
        return blocking_state

    # A rollout that is waiting for pods goes on counting them, since that alone does not move it to another step.
    is_suspect = analysis.verdict is AnalysisVerdict.SUSPECT
    if is_suspect and spec.slo.on_breach != "Observe" and progress.phase != "Waiting":
        return BreachSuspected()
    return Watching(analysis) if is_promoted else Progressing(analysis)


def _blocking_state(analysis: AnalysisResult, spec: Spec) -> RolloutState | None:
    """The state for a problem that analysis found. None if there is none, or if `onBreach` says only to report it."""
    cause = analysis.cause
    if cause is None:
        return None
    if cause.reason == MISCONFIGURED:
        return CannotRun(cause, analysis)
    if analysis.verdict is AnalysisVerdict.UNREADABLE:
        return MetricsUnavailable(cause)

    if spec.slo.on_breach == "Observe":
        return None
    if analysis.verdict is AnalysisVerdict.DRAFTS_TOO_COSTLY:
        return DraftsTooCostly(cause, analysis.lower_k)
    if analysis.verdict is AnalysisVerdict.EXTERNAL_BREACH:
        return ExternalBreach(cause)
    return RevisionBreach(cause, analysis)


def replaced_revision(status: Status, progress: RolloutProgress) -> str | None:
    """The revision that the rollout is compared with, and that a rollback returns to."""
    return status.previous_revision if progress.phase == "Watching" else status.stable_revision
