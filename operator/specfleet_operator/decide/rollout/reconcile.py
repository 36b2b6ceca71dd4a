"""Takes in changes to the spec and users' commands, names the rollout's state, and takes the action for that state."""

from typing import assert_never

from specfleet_api.status import Cause, RolloutProgress
from specfleet_operator.decide.analysis import objectives
from specfleet_operator.decide.analysis.clients import find_dropped_keys
from specfleet_operator.decide.analysis.refusal_baseline import next_baseline
from specfleet_operator.decide.progress import (
    TrafficSource,
    UserControl,
    set_traffic_source,
    set_user_control,
    update_clock,
    user_control,
)
from specfleet_operator.decide.reconcile_state import ReconcileState
from specfleet_operator.decide.rollout import commands, golden_gate, holds, spec_changes, states, steps, transitions


def reconcile_rollout(state: ReconcileState) -> None:
    _apply_spec_and_commands(state)

    progress = state.status.rollout
    if progress:
        _update_dropped_keys(state, progress)
        _take_action(state, progress)

    _update_derived_fields(state)


def _take_action(state: ReconcileState, progress: RolloutProgress) -> None:
    rollout_state = states.determine_rollout_state(state.snapshot, state.status, progress, state.now)
    match rollout_state:
        case states.FirstRevision():
            cause = Cause(reason="FirstRevision", message="it is the first revision, so there is nothing to compare")
            transitions.promote_when_ready(state, progress, cause)

        case states.PromotionRequested():
            cause = Cause(reason="Ordered", message="a user requested its promotion")
            transitions.promote_when_ready(state, progress, cause)

        case states.PausedOnBreach():
            state.breach = progress.hold

        case states.CutsOffClients(cause):
            holds.hold_for_clients(state, progress, cause)

        case states.CannotMirror(cause, should_skip):
            if should_skip:
                steps.skip_mirror_step(state, progress, cause)
            else:
                holds.hold(progress, cause)

        case states.AwaitingGoldenCheck(golden, observed_breach):
            if observed_breach:
                holds.report_breach_without_hold(state, progress, observed_breach)
            golden_gate.apply_golden_result(state, progress, golden)

        # These two only lift an obstacle, so the state is determined again without it.
        case states.GoldenCheckRemoved():
            set_traffic_source(progress, TrafficSource.CLIENTS)
            progress.hold = None
            _take_action(state, progress)

        case states.DraftPoolRestored():
            progress.evidence_since = state.now  # It is not judged on how it did without its pool.
            _take_action(state, progress)

        case states.MetricsUnavailable(cause):
            holds.hold_for_metrics(state, progress, cause)

        case states.ExternalBreach(cause):
            state.report_breach(progress.revision, cause)
            holds.hold(progress, cause)

        case states.DraftsTooCostly(cause, lower_k):
            transitions.restart_step_with_lower_k(state, progress, cause, lower_k)

        case states.CannotRun(cause, analysis):
            progress.hold = None
            transitions.fail(state, progress, cause, analysis, should_pause=False)

        case states.RevisionBreach(cause, analysis):
            holds.report_breach_without_hold(state, progress, cause)
            should_pause = state.snapshot.spec.slo.on_breach == "Pause"
            transitions.fail(state, progress, cause, analysis, should_pause=should_pause)

        case states.BreachSuspected():
            holds.note_suspicion(state, progress)

        case states.Progressing(analysis):
            holds.note_nonblocking_result(state, progress, analysis)
            steps.advance_canary(state, progress)

        case states.Watching(analysis):
            holds.note_nonblocking_result(state, progress, analysis)
            steps.advance_watch_window(state, progress)

        case _:
            assert_never(rollout_state)


def _apply_spec_and_commands(state: ReconcileState) -> None:
    backup = spec_changes.restore_lost_status(state)
    spec_changes.track_replicas(state)
    spec_changes.sync_rollout_with_spec(state)

    progress = state.status.rollout
    if backup and progress and progress.revision == backup.paused_revision:
        set_user_control(progress, UserControl.PAUSED)

    # A command may end a rollout or allow a new one, and the next command must see that.
    while commands.run_next_command(state):
        spec_changes.sync_rollout_with_spec(state)


def _update_dropped_keys(state: ReconcileState, progress: RolloutProgress) -> None:
    """Once the canary is paused by a breach, promoted or about to be, the last result stands."""
    is_canary = state.status.stable_revision is not None and progress.phase in ("Waiting", "Analysing")
    if is_canary and user_control(progress) is not UserControl.PROMOTE:
        progress.dropped_keys = find_dropped_keys(state.snapshot, progress)


def _update_derived_fields(state: ReconcileState) -> None:
    status = state.status
    if status.warm_until is not None and state.now >= status.warm_until:
        status.warm_until = None

    progress = status.rollout
    if progress:
        update_clock(progress, state.now)
        stable = states.replaced_revision(status, progress)
        if stable:
            progress.refusal_baseline = next_baseline(state.snapshot, progress, stable, state.now)
    spec_changes.update_canary_revision(status)


def report_stable_breach(state: ReconcileState) -> None:
    """Checks the SLO when no rollout is under way. A breach is then only reported."""
    stable = state.status.stable_revision
    if stable is None or state.status.rollout:
        return

    slo_objectives = objectives.slo_objectives(state.snapshot.spec.slo)
    violations = objectives.find_violations(slo_objectives, state.snapshot.series_of(stable), since=0.0, now=state.now)
    state.is_breach_suspected = bool(violations)
    breach = next((violation for violation in violations if violation.evidence.is_breach), None)
    if breach:
        message = f"{breach.message}; no rollout is under way, so there is nothing to roll back to"
        state.report_breach(stable, Cause(reason="NothingToRollBackTo", message=message))
