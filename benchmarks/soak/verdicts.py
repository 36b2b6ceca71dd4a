"""Judges a finished soak. Each check also fails if the run never exercised what it checks."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from scipy.stats import theilslopes

from soak.deployments import VIA_GATEWAY, is_idle
from soak.kills import COMPONENTS, NODE, RUNTIME
from soak.processes import PRODUCT_KINDS, Histories
from soak.responses import RequestEnding
from soak.run import SoakRecord, SoakRound
from soak.traffic import EXPECTED_ENDINGS, UNSEEDED_STREAM, SoakOutcome
from specfleet_api.status import Status

MIN_LIFETIME_SHARE = 0.4  # of the run, for a process's memory to be judged
WARM_UP_SHARE = 1 / 3  # of a process's life, in which caches of bounded size may fill
# The growth that is allowed over the rest of its life.
MAX_GROWTH_MIB = 5
MAX_GROWTH_FILES = 16
NUM_EXAMPLES = 5


class SoakVerdict(NamedTuple):
    figure: str
    faults: list[str]


def check_all(record: SoakRecord) -> list[SoakVerdict]:
    return [
        check_outputs(record.outcomes, record.rounds),
        check_pages(record.rounds),
        check_endings(record.outcomes, record.rounds),
        check_resuming(record.outcomes, record.rounds),
        check_memory(record.histories, record.seconds),
        check_recovery(record.rounds, record.final_statuses, record.warnings),
    ]


def _faults_with_examples(outcomes: Sequence[SoakOutcome], what: str) -> list[str]:
    if not outcomes:
        return []
    examples = [
        f"{outcome.route}, {outcome.protocol}, {outcome.behavior}: {outcome.ending}: {outcome.details}"
        for outcome in outcomes[:NUM_EXAMPLES]
    ]
    return [f"{len(outcomes)} {what}", *examples]


def _accepted_tokens_by_route_and_k(rounds: Sequence[SoakRound]) -> defaultdict[str, Counter[int]]:
    """Counts between each recovery and its audit, in the engines that kept one K for that whole time."""
    accepted: defaultdict[str, Counter[int]] = defaultdict(Counter)
    for soak_round in rounds:
        for route, pods in soak_round.audit.items():
            engines_before = {stats.boot: stats.engine for stats in soak_round.after_recovery[route].values()}
            for stats in pods.values():
                before = engines_before.get(stats.boot)
                after = stats.engine
                if before and before.k == after.k:
                    accepted[route][after.k] += sum(after.accepted_by_depth) - sum(before.accepted_by_depth)
    return accepted


def check_outputs(outcomes: Sequence[SoakOutcome], rounds: Sequence[SoakRound]) -> SoakVerdict:
    """No output may differ from its reference, while draft tokens are accepted and K moves."""
    wrong = [outcome for outcome in outcomes if outcome.ending is RequestEnding.WRONG]
    faults = _faults_with_examples(wrong, "differed from the reference")

    answered = [outcome for outcome in outcomes if outcome.ending is RequestEnding.ANSWERED]
    tried_paths = {(outcome.route, outcome.protocol) for outcome in outcomes}
    working_paths = {(outcome.route, outcome.protocol) for outcome in answered}
    for route, protocol in sorted(tried_paths - working_paths):
        faults.append(f"nothing was answered over {protocol} at the {route}")

    accepted = _accepted_tokens_by_route_and_k(rounds)
    for route in sorted({outcome.route for outcome in outcomes}):
        ks_with_accepted_tokens = [k for k, count in accepted[route].items() if k > 0 and count > 0]
        if len(ks_with_accepted_tokens) < 2:
            faults.append(f"drafts were accepted under fewer than two values of K behind the {route}")

    num_accepted = sum(by_k.total() for by_k in accepted.values())
    all_ks = sorted({k for by_k in accepted.values() for k in by_k})
    figure = f"{len(wrong)} wrong and {len(answered)} right answers"
    return SoakVerdict(f"{figure}, with {num_accepted} draft tokens accepted and K at {all_ks}", faults)


def check_pages(rounds: Sequence[SoakRound]) -> SoakVerdict:
    """With no traffic no pod may hold a page, though its pages have been shared, swapped and recomputed."""
    audits = [soak_round.audit for soak_round in rounds if soak_round.audit]
    readings = [(pod, stats) for audit in audits for pods in audit.values() for pod, stats in pods.items()]
    leaking = {pod: stats.engine for pod, stats in readings if not is_idle(stats)}
    faults = [
        f"with no client, {pod} held {engine.kv_usage:.0%} of its cache, {engine.swapped_pages} swapped pages and "
        f"{engine.running + engine.waiting} requests"
        for pod, engine in leaking.items()
    ]
    for audit in audits:
        faults += [f"no pod behind the {route} could be read" for route, pods in audit.items() if not pods]

    if audits:
        for route, last_pods in audits[-1].items():
            first_boots = {stats.boot for stats in audits[0][route].values()}
            if not any(stats.boot in first_boots for stats in last_pods.values()):
                faults.append(f"no engine behind the {route} lived from the first audit to the last")

    engines = {stats.boot: stats.engine for _, stats in readings}.values()  # the last reading of each
    num_swaps = sum(engine.swaps for engine in engines)
    num_preemptions = sum(engine.preemptions for engine in engines)
    if not (0 < num_swaps < num_preemptions and any(engine.prefix_hits for engine in engines)):
        faults.append("pages were not swapped, recomputed and shared, all three")

    figure = f"{len(leaking)} pods lost pages in {len(readings)} audits"
    return SoakVerdict(f"{figure}, after {num_preemptions} preemptions and {num_swaps} swaps", faults)


def _overlaps(soak_round: SoakRound, outcome: SoakOutcome) -> bool:
    return outcome.ended_at >= soak_round.killed_at and outcome.sent_at <= (soak_round.recovered_at or math.inf)


def _explains(soak_round: SoakRound, outcome: SoakOutcome) -> bool:
    return _overlaps(soak_round, outcome) and soak_round.kill.may_fail(outcome.route)


def check_endings(outcomes: Sequence[SoakOutcome], rounds: Sequence[SoakRound]) -> SoakVerdict:
    """Every request must get its output or an error, and every error must be explained by a kill."""
    lost_endings = (RequestEnding.HUNG, RequestEnding.CUT_SILENTLY, RequestEnding.WRONG_STATUS)
    lost = [outcome for outcome in outcomes if outcome.ending in lost_endings]
    failed = [outcome for outcome in outcomes if outcome.ending is RequestEnding.FAILED]
    unexplained = [outcome for outcome in failed if not any(_explains(soak_round, outcome) for soak_round in rounds)]
    faults = _faults_with_examples(lost, "had neither an answer nor the right error")
    faults += _faults_with_examples(unexplained, "failed with no cause")

    num_cut = sum(outcome.had_output for outcome in failed)
    if not num_cut:
        faults.append("no kill cut a stream")
    figure = f"{len(lost)} of {len(outcomes)} requests were left without an answer or an error"
    return SoakVerdict(f"{figure}; {len(failed)} got an error, {num_cut} of them mid-stream", faults)


def check_resuming(outcomes: Sequence[SoakOutcome], rounds: Sequence[SoakRound]) -> SoakVerdict:
    """Behind the gateway no request may be harmed by the loss of a runtime pod or its node, and streams must move."""
    losses = [soak_round for soak_round in rounds if soak_round.kill.tests_resuming]
    exposed = [
        outcome
        for outcome in outcomes
        if outcome.route == VIA_GATEWAY and any(_overlaps(soak_round, outcome) for soak_round in losses)
    ]
    harmed = [outcome for outcome in exposed if outcome.ending not in EXPECTED_ENDINGS]
    faults = _faults_with_examples(harmed, "were harmed by the loss of a runtime pod or its node")

    for component in (RUNTIME, NODE):
        if not any(soak_round.num_resumed for soak_round in losses if soak_round.kill.component == component):
            faults.append(f"no stream was resumed after the loss of a {component}")
    num_unseeded = sum(outcome.behavior == UNSEEDED_STREAM for outcome in exposed)
    if not num_unseeded:
        faults.append("no stream without a seed met a loss")

    num_resumed = sum(soak_round.num_resumed for soak_round in losses)
    figure = f"{len(harmed)} of {len(exposed)} requests at the gateway were harmed during {len(losses)} losses"
    return SoakVerdict(f"{figure}, with {num_resumed} streams resumed and {num_unseeded} unseeded ones scored", faults)


def _growth(times: list[float], values: list[float]) -> float:
    """The growth after the warm-up, along the median slope, which a passing peak does not tilt."""
    first = int(len(times) * WARM_UP_SHARE)
    return theilslopes(values[first:], times[first:]).slope * (times[-1] - times[first])


def check_memory(histories: Histories, run_seconds: float) -> SoakVerdict:
    """No long-lived process may leak memory or open files."""
    figures = []
    faults = []
    for kind in PRODUCT_KINDS:
        long_lived = [
            history
            for (process_kind, _), history in histories.items()
            if process_kind == kind and history.seconds >= MIN_LIFETIME_SHARE * run_seconds
        ]
        if not long_lived:
            faults.append(f"no {kind} lived for {MIN_LIFETIME_SHARE:.0%} of the run")
            continue

        worst = max(long_lived, key=lambda history: _growth(history.times, history.memory_mib))
        growth_mib = _growth(worst.times, worst.memory_mib)
        figures.append(f"{kind} {growth_mib:+.1f} of {worst.memory_mib[-1]:.0f} ({worst.seconds / 60:.0f} min)")
        if growth_mib > MAX_GROWTH_MIB:
            faults.append(f"the {kind} grew by {growth_mib:.1f} MiB")

        growth_files = max(_growth(history.times, history.open_files) for history in long_lived)
        if growth_files > MAX_GROWTH_FILES:
            faults.append(f"the {kind} gained {growth_files:.0f} open files")
    return SoakVerdict(f"growth in MiB: {', '.join(figures)}", faults)


def check_recovery(
    rounds: Sequence[SoakRound], statuses: Mapping[str, Status], warnings: Sequence[str] = ()
) -> SoakVerdict:
    """Every component must be killed and be Ready again, with no warning and no rollback."""
    faults = []
    recovery_seconds = []
    for soak_round in rounds:
        if soak_round.recovered_at is None:
            faults.append(f"not Ready again after {soak_round.kill}")
        else:
            recovery_seconds.append(soak_round.recovered_at - soak_round.killed_at)

    killed = {soak_round.kill.component for soak_round in rounds}
    faults += [f"the {component} was never killed" for component in COMPONENTS if component not in killed]
    faults += [f"the operator warned of {warning}" for warning in warnings]
    for route, status in statuses.items():
        rejection = status.rejection(status.latest_revision or "")
        if rejection:
            faults.append(f"the revision behind the {route} was rolled back: {rejection.message}")
        elif not (status.rollout and status.rollout.phase == "Watching"):
            faults.append(f"the revision behind the {route} was not in its watch window at the end")

    figure = f"Ready again after {len(recovery_seconds)} of {len(rounds)} kills"
    return SoakVerdict(f"{figure}, within {max(recovery_seconds, default=0):.0f} s", faults)
