"""Sets and releases a rollout's hold, according to what analysis found."""

from specfleet_api.status import Cause, RolloutProgress
from specfleet_operator.decide.analysis.result import AnalysisResult, AnalysisVerdict
from specfleet_operator.decide.progress import (
    API_KEY_IN_USE,
    CLIENT_HOLDS,
    METRICS_UNAVAILABLE,
    MIRROR_UNAVAILABLE,
    enter_phase,
    is_held_for,
)
from specfleet_operator.decide.reconcile_state import ReconcileState


def hold(progress: RolloutProgress, cause: Cause) -> None:
    """A hold for the same reason keeps its message, since new figures would mean a write of status at every scrape."""
    if not is_held_for(progress, cause.reason):
        progress.hold = cause


def hold_for_clients(state: ReconcileState, progress: RolloutProgress, cause: Cause) -> None:
    if cause.reason == API_KEY_IN_USE and cause != progress.hold:
        state.record_decision(cause.reason, f"Revision {progress.revision} is held: {cause.message}", is_warning=True)
    progress.hold = cause


def hold_for_metrics(state: ReconcileState, progress: RolloutProgress, cause: Cause) -> None:
    had_responded = any(series.latest for series in state.snapshot.series_of(progress.revision))
    if had_responded and progress.silent_since is None:
        progress.silent_since = state.now
    hold(progress, cause)


def report_breach_without_hold(state: ReconcileState, progress: RolloutProgress, cause: Cause) -> None:
    progress.hold = None
    state.report_breach(progress.revision, cause)


def note_suspicion(state: ReconcileState, progress: RolloutProgress) -> None:
    """A hold for a breach lasts until not even a suspicion is left, so that it cannot flap. Other holds have ended."""
    state.is_breach_suspected = True
    if is_held_for(progress, *CLIENT_HOLDS, METRICS_UNAVAILABLE, MIRROR_UNAVAILABLE):
        _release(state, progress)


def note_nonblocking_result(state: ReconcileState, progress: RolloutProgress, analysis: AnalysisResult) -> None:
    if analysis.cause:  # A breach, under `onBreach: Observe`.
        report_breach_without_hold(state, progress, analysis.cause)
    elif analysis.verdict is AnalysisVerdict.SUSPECT:
        note_suspicion(state, progress)
    else:
        _release(state, progress)


def _release(state: ReconcileState, progress: RolloutProgress) -> None:
    if progress.hold and progress.phase == "Analysing":
        enter_phase(progress, "Analysing", state.now)  # The step starts again.
    progress.hold = None
