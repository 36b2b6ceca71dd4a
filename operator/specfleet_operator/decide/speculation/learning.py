"""Decides when a drafter is learned, which replica learns it, and which drafter all replicas are to use.

    Phase         Ends when
    Idle          acceptance is low and learning has not been tried for hours, or acceptance has fallen since it stopped
    Learning      the learner's candidates have not added a point of acceptance for a while, or the learner is gone
    Unsupported   a pod of the stable revision is able to learn

The learner itself judges each candidate, on traffic that the candidate has not seen. `sharing` passes the winner on.
"""

from collections import Counter

from specfleet_api.sections.learning import LearningStatus
from specfleet_api.stats import Improvement
from specfleet_api.units import format_duration
from specfleet_operator.decide.reconcile_state import ReconcileState
from specfleet_operator.decide.speculation.choose_k import estimate_acceptance, probe_windows, wilson_bound
from specfleet_operator.decide.speculation.sharing import Peer, configs_by_revision, peers_of

LOW_ACCEPTANCE = 0.8  # Above this there is too little left to win.
MIN_FALL = 0.05
Z_TO_START = 2.5  # The confidence that a start needs, in standard errors.
RETRY_SECONDS = 6 * 3600

# Learning pays for as long as its record of acceptance rises by this much within this time, or this many candidates.
MIN_GAIN = 0.01
PATIENCE_SECONDS = 600
PATIENCE_CANDIDATES = 3
MAX_PATIENCE_SECONDS = 3600  # A learner with no traffic, or no time to spare, scores no candidates.
TURN_FALL = 0.1  # If acceptance falls by this much while learning, the traffic has turned and the record starts anew.

SHORT_DIGEST_LENGTH = 12
OLD_RUNTIME = "The runtime's image is of an earlier release."


def reconcile_learning(state: ReconcileState) -> None:
    status = state.status
    config = configs_by_revision(state.snapshot).get(status.stable_revision or "")
    if config is None:
        if status.learning and state.snapshot.spec.speculation.learning is None:
            state.record_decision("LearningStopped", "speculation.learning was removed, so pods drop what they learned")
            status.learning = None
        return

    if status.learning is None or status.learning.lineage != config.lineage:
        message = "Learning starts when there is traffic and acceptance is low."
        status.learning = LearningStatus(lineage=config.lineage, since=state.now, message=message)
    learning = status.learning

    _update_support(state, learning)
    peers = peers_of(state.snapshot, learning.lineage, state.now)
    if learning.phase == "Learning":
        _follow_learner(state, learning, peers)
    if not _has_heard_from_all(state, learning.lineage, peers):
        return
    if learning.phase == "Idle":
        _replace_lost_drafter(state, learning, peers)
        _start_if_it_pays(state, learning, peers)
    holders = [peer for peer in peers if peer.drafter and peer.drafter == learning.drafter]
    learning.replicas = sum(peer.replica.is_serving for peer in holders)


def _update_support(state: ReconcileState, learning: LearningStatus) -> None:
    all_stats = state.snapshot.stats_of(state.status.stable_revision)
    refusals = [stats.engine.learning.refusal if stats.engine.learning else OLD_RUNTIME for stats in all_stats]
    if refusals and all(refusals) and learning.phase != "Unsupported":
        learning.phase = "Unsupported"
        learning.message = refusals[0]
        learning.since = state.now
        learning.learner = None
        message = f"Revision {state.status.stable_revision} cannot learn a drafter. {refusals[0]}"
        state.record_event("LearningUnsupported", message, is_warning=True)
    elif not all(refusals) and learning.phase == "Unsupported":
        _become_idle(state, learning, "A pod is now able to learn.")


def _has_heard_from_all(state: ReconcileState, lineage: str, peers: list[Peer]) -> bool:
    """A pod that has just started, or that a new leader has yet to scrape, may turn out to have the drafter."""
    for replica in state.snapshot.replicas_of(state.status.stable_revision):
        if not replica.ready or replica.series.is_unreadable(state.now):
            continue
        stats = replica.series.fresh_stats(state.now)
        if not (stats and stats.sharing and stats.sharing.lineage == lineage):
            return False
    return bool(peers)


def _become_idle(state: ReconcileState, learning: LearningStatus, message: str) -> None:
    learning.phase = "Idle"
    learning.message = message
    learning.since = state.now
    learning.learner = None
    learning.best_acceptance = None


def _restart_patience(state: ReconcileState, learning: LearningStatus, learner: Peer) -> None:
    learning.since = state.now
    learning.candidates = learner.learning.num_candidates


# While a replica learns.


def _follow_learner(state: ReconcileState, learning: LearningStatus, peers: list[Peer]) -> None:
    replicas = state.snapshot.replicas_of(state.status.stable_revision)
    replica = next((replica for replica in replicas if replica.name == learning.learner), None)
    if replica is None or not replica.is_serving or replica.series.is_unreadable(state.now):
        _become_idle(state, learning, f"The learner {learning.learner} no longer serves the stable revision.")
        return
    learner = next((peer for peer in peers if peer.name == learning.learner), None)
    if learner is None:
        return  # A new leader has yet to scrape it.

    stats = learner.learning
    has_changed_drafter = learner.drafter != (learning.drafter or "")
    has_made_no_change = not (stats.num_improvements or stats.num_reverts)
    has_reset_counters = stats.num_candidates < learning.candidates or stats.num_improvements < learning.improvements
    if has_reset_counters or (has_changed_drafter and has_made_no_change):
        _become_idle(state, learning, f"The learner {learner.name} has restarted.")
        return

    # The server takes a moment to follow its engine, whose figures would meanwhile describe another drafter.
    if has_changed_drafter and learner.drafter == stats.drafter:
        _adopt_from_learner(state, learning, learner)
    _stop_unless_it_pays(state, learning, learner)


def _adopt_from_learner(state: ReconcileState, learning: LearningStatus, learner: Peer) -> None:
    """One trial may both withdraw a drafter and crown a new one."""
    stats = learner.learning
    if stats.num_reverts > learning.reverts:
        message = (
            f"A drafter of {learner.name} did worse on later traffic than the one before, and all replicas drop it"
        )
        state.record_event("DrafterReverted", message)

    improvement = stats.improvement
    if improvement and stats.num_improvements > learning.improvements:
        message = (
            f"Drafter {_short(learner.drafter)}, learned by {learner.name}, raises acceptance from "
            f"{improvement.acceptance_before:.1%} to {improvement.acceptance_after:.1%} on {improvement.num_tokens} "
            "tokens that it had not trained on. All replicas get it"
        )
        state.record_event("DrafterImproved", message)
        if _is_progress(improvement, learning.best_acceptance):
            learning.best_acceptance = round(improvement.acceptance_after, 4)
            _restart_patience(state, learning, learner)

    learning.drafter = learner.drafter
    learning.improvements = stats.num_improvements
    learning.reverts = stats.num_reverts


def _is_progress(improvement: Improvement, best_acceptance: float | None) -> bool:
    """A candidate that is no better wins now and then by chance, for ever. It sets a record ever more rarely."""
    if best_acceptance is None or improvement.acceptance_before < best_acceptance - TURN_FALL:
        best_acceptance = improvement.acceptance_before
    return improvement.acceptance_after >= best_acceptance + MIN_GAIN


def _stop_unless_it_pays(state: ReconcileState, learning: LearningStatus, learner: Peer) -> None:
    num_candidates = learner.learning.num_candidates - learning.candidates
    patience = PATIENCE_SECONDS if num_candidates >= PATIENCE_CANDIDATES else MAX_PATIENCE_SECONDS
    if state.now - learning.since < patience:
        return

    estimate = estimate_acceptance(None, state.snapshot.series_of(state.status.stable_revision), state.now)
    learning.acceptance_rate = estimate.rate if estimate else None
    message = (
        f"{num_candidates} candidates in {format_duration(patience)} added less than a point of acceptance. "
        "Learning starts again when acceptance falls"
    )
    state.record_decision("LearningStopped", f"Pod {learner.name} stops learning: {message}")
    _become_idle(state, learning, f"{message}.")


# While none does.


def _replace_lost_drafter(state: ReconcileState, learning: LearningStatus, peers: list[Peer]) -> None:
    """If no pod has the drafter in status, the one that most pods have takes its place, such as one from a volume."""
    if any(peer.drafter == learning.drafter for peer in peers):
        return
    counts = Counter(peer.drafter for peer in peers if peer.drafter)
    successor = max(counts, key=counts.__getitem__, default=None)
    if learning.drafter and successor is None:
        message = f"No pod has drafter {_short(learning.drafter)} any more, so one is learned anew"
        state.record_event("DrafterLost", message, is_warning=True)
        learning.acceptance_rate = None
    learning.drafter = successor


def _start_if_it_pays(state: ReconcileState, learning: LearningStatus, peers: list[Peer]) -> None:
    stable = state.status.stable_revision
    able = [peer for peer in peers if peer.replica.revision == stable and peer.replica.is_serving]
    up_to_date = [peer for peer in able if peer.drafter == (learning.drafter or "")]
    if not up_to_date or not any(state.snapshot.spec.speculation.allowed_k):
        return
    why = _why_to_start(state, learning)
    if why is None:
        return

    unknown_keys = _unknown_excluded_keys(state)
    if unknown_keys:
        why += f". No API key in force has the excluded fingerprint {min(unknown_keys)}"
    learner = up_to_date[0]
    learning.phase = "Learning"
    learning.message = f"{why[0].upper()}{why[1:]}."
    learning.learner = learner.name
    learning.acceptance_rate = None
    learning.improvements = learner.learning.num_improvements
    learning.reverts = learner.learning.num_reverts
    _restart_patience(state, learning, learner)
    state.record_decision("LearningStarted", f"Pod {learner.name} learns a drafter from its traffic: {why}")


def _why_to_start(state: ReconcileState, learning: LearningStatus) -> str | None:
    reached = learning.acceptance_rate
    may_retry = reached is None or state.now - learning.since >= RETRY_SECONDS
    all_series = state.snapshot.series_of(state.status.stable_revision)
    for window in probe_windows(all_series, learning.since, state.now):
        upper_bound = wilson_bound(window, Z_TO_START)
        rate = f"{window.matched / window.count:.0%} in {window.count} sampled drafts"
        if reached is not None and upper_bound < min(reached - MIN_FALL, LOW_ACCEPTANCE):
            return f"acceptance has fallen from {reached:.0%} to {rate}"
        if may_retry and upper_bound < LOW_ACCEPTANCE:
            return f"acceptance is only {rate}"
    return None


def _unknown_excluded_keys(state: ReconcileState) -> set[str]:
    """Such a key was mistyped or replaced, and its tenant may not be left out after all."""
    spec = state.snapshot.spec.speculation.learning
    unknown = set(spec.excluded_keys if spec else ())
    for stats in state.snapshot.stats_of(state.status.stable_revision):
        if stats.refusals and stats.refusals.keys:
            unknown -= stats.refusals.keys.accepted.keys()
    return unknown


def _short(drafter: str | None) -> str:
    return (drafter or "")[:SHORT_DIGEST_LENGTH]
