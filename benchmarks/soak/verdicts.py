"""What a run proves. Each verdict is also missed if the run never put it to the test."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from scipy.stats import theilslopes

from soak.crowd import Outcome
from soak.fleet import holds_anything
from soak.kills import PARTS
from soak.processes import OURS, Life, Lives
from soak.replies import Ending
from soak.run import Record, Turn
from specfleet_api.stats import PodStats
from specfleet_api.status import Status

LONG_LIFE = 0.4  # of the run, for a process's memory to be judged
WARM_UP = 1 / 3  # of a life, in which caches of bounded size may fill
MOST_MEBIBYTES, MOST_FILES = 5, 16  # of growth over the rest
SHOWN = 5


class Verdict(NamedTuple):
    figure: str
    faults: list[str]


def _shown(outcomes: Sequence[Outcome], what: str) -> list[str]:
    examples = [f"{o.route}, {o.protocol}, {o.manner}: {o.ending}: {o.note}" for o in outcomes[:SHOWN]]
    return [f"{len(outcomes)} {what}", *examples] if outcomes else []


def _spells(turns: Sequence[Turn]) -> Iterator[tuple[str, PodStats, PodStats]]:
    """A route, and one of its pods before and after a calm."""
    for turn in turns:
        for route, pods in turn.audit.items():
            before = {stats.boot: stats for stats in turn.before[route].values()}
            yield from ((route, before[stats.boot], stats) for stats in pods.values() if stats.boot in before)


def tokens(outcomes: Sequence[Outcome], turns: Sequence[Turn]) -> Verdict:
    wrong = [outcome for outcome in outcomes if outcome.ending is Ending.WRONG]
    faults, answered = _shown(wrong, "differed from the reference"), Counter[tuple[str, str]]()
    for outcome in outcomes:
        answered[outcome.route, outcome.protocol] += outcome.ending is Ending.ANSWERED
    faults += [f"nothing was answered over {key[1]} at the {key[0]}" for key, count in answered.items() if not count]
    accepted: defaultdict[str, Counter[int]] = defaultdict(Counter)
    for route, old, new in _spells(turns):
        if old.engine.k == new.engine.k:
            accepted[route][new.engine.k] += sum(new.engine.accepted_by_depth) - sum(old.engine.accepted_by_depth)
    for route in sorted({route for route, _ in answered}):
        if sum(count > 0 for k, count in accepted[route].items() if k) < 2:
            faults.append(f"drafts were accepted under fewer than two values of K behind the {route}")
    total, ks = sum(map(Counter.total, accepted.values())), sorted(set().union(*accepted.values()))
    figure = f"{len(wrong)} wrong and {answered.total()} right answers"
    return Verdict(f"{figure}, with {total} draft tokens accepted and K at {ks}", faults)


def pages(turns: Sequence[Turn]) -> Verdict:
    audits = [(pod, stats) for turn in turns for pods in turn.audit.values() for pod, stats in pods.items()]
    lost = {pod: stats.engine for pod, stats in audits if holds_anything(stats)}
    faults = [
        f"with no client, {pod} held {engine.kv_usage:.0%} of its cache, {engine.swapped_pages} swapped pages and "
        f"{engine.running + engine.waiting} requests"
        for pod, engine in lost.items()
    ]
    audited = [turn.audit for turn in turns if turn.audit]
    faults += [f"no pod behind the {route} could be read" for audit in audited for route in audit if not audit[route]]
    for route, pods in audited[-1].items() if audited else ():
        if not {stats.boot for stats in pods.values()} & {stats.boot for stats in audited[0][route].values()}:
            faults.append(f"no engine behind the {route} lived from the first audit to the last")
    engines = {stats.boot: stats.engine for _, stats in audits}.values()
    swaps, preemptions = sum(engine.swaps for engine in engines), sum(engine.preemptions for engine in engines)
    if not (0 < swaps < preemptions and any(engine.prefix_hits for engine in engines)):
        faults.append("pages were not swapped, recomputed and shared, all three")
    return Verdict(
        f"{len(lost)} pods lost pages in {len(audits)} audits, after {preemptions} preemptions and {swaps} swaps",
        faults,
    )


def _explains(turn: Turn, outcome: Outcome) -> bool:
    overlaps = outcome.ended >= turn.struck and outcome.sent <= (turn.recovered or math.inf)
    return overlaps and turn.kill.may_fail(outcome.route, outcome.begun)


def endings(outcomes: Sequence[Outcome], turns: Sequence[Turn]) -> Verdict:
    lost = [o for o in outcomes if o.ending in (Ending.HUNG, Ending.CUT_SILENTLY, Ending.MISJUDGED)]
    failed = [outcome for outcome in outcomes if outcome.ending is Ending.FAILED]
    unexplained = [outcome for outcome in failed if not any(_explains(turn, outcome) for turn in turns)]
    faults = _shown(lost, "had neither an answer nor the right error") + _shown(unexplained, "failed with no cause")
    if not (cut := sum(outcome.begun for outcome in failed)):
        faults.append("no kill cut a stream")
    figure = f"{len(lost)} of {len(outcomes)} requests were left without an answer or an error"
    return Verdict(f"{figure}; {len(failed)} got an error, {cut} of them mid-stream", faults)


def growth(life: Life) -> tuple[float, float]:
    """In mebibytes and in open files, along the median slope, which a passing peak does not tilt."""
    start = int(len(life.times) * WARM_UP)
    times = life.times[start:]
    memory, files = (theilslopes(values[start:], times).slope for values in (life.mebibytes, life.files))
    return memory * (times[-1] - times[0]), files * (times[-1] - times[0])


def memory(lives: Lives, seconds: float) -> Verdict:
    figures, faults = [], []
    for kind in OURS:
        long = [life for key, life in lives.items() if key[0] == kind and _span(life) >= LONG_LIFE * seconds]
        if not long:
            faults.append(f"no {kind} lived for {LONG_LIFE:.0%} of the run")
            continue
        (mebibytes, _), life = max(((growth(life), life) for life in long), key=lambda pair: pair[0])
        figures.append(f"{kind} {mebibytes:+.1f} of {life.mebibytes[-1]:.0f} ({_span(life) / 60:.0f} min)")
        if mebibytes > MOST_MEBIBYTES:
            faults.append(f"the {kind} grew by {mebibytes:.1f} MiB")
        if (files := max(growth(life)[1] for life in long)) > MOST_FILES:
            faults.append(f"the {kind} gained {files:.0f} open files")
    return Verdict(f"growth in MiB: {', '.join(figures)}", faults)


def _span(life: Life) -> float:
    return life.times[-1] - life.times[0]


def recovery(turns: Sequence[Turn], statuses: Mapping[str, Status], warnings: Sequence[str] = ()) -> Verdict:
    faults = [f"not Ready again after {turn.kill}" for turn in turns if turn.recovered is None]
    faults += [f"the {part} was never killed" for part in PARTS if all(turn.kill.part != part for turn in turns)]
    faults += [f"the operator warned of {warning}" for warning in warnings]
    for route, status in statuses.items():
        if rejection := status.rejection(status.latest_revision or ""):
            faults.append(f"the revision behind the {route} was rolled back: {rejection.message}")
        elif not (status.rollout and status.rollout.phase == "Watching"):
            faults.append(f"the revision behind the {route} was not in its watch window at the end")
    times = [turn.recovered - turn.struck for turn in turns if turn.recovered is not None]
    return Verdict(
        f"Ready again after {len(times)} of {len(turns)} kills, within {max(times, default=0):.0f} s", faults
    )


def of(record: Record) -> list[Verdict]:
    return [
        tokens(record.outcomes, record.turns),
        pages(record.turns),
        endings(record.outcomes, record.turns),
        memory(record.lives, record.seconds),
        recovery(record.turns, record.statuses, record.warnings),
    ]
