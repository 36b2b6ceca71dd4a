"""Plays the meltdown at forced K, with no speculation and with the defaults, and then twice during a rollout."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from meltdown import plot
from meltdown.run import Run, record
from meltdown.traffic import TIME_PER_TOKEN, TIME_TO_FIRST_TOKEN, Script
from operator_bench import real_pods
from operator_bench.real_pods import Deployment
from specfleet_api.resource import CONTAINER
from specfleet_sandbox.demo.workload import MODEL, SLOWER_MODEL

WHOLE, SHORT, CALM = Script(20, 60, 90), Script(5, 30, 35), Script(15, 15, 15)
SETTLING = 5  # seconds after the surge that count for neither phase
PLOT = Path("benchmarks/results/meltdown.svg")

DRAFT = {"type": "model", "name": MODEL}
SLO = {
    "timePerToken": {"percentile": 99, "limit": f"{TIME_PER_TOKEN}s"},
    "timeToFirstToken": {"percentile": 95, "limit": f"{TIME_TO_FIRST_TOKEN}s"},
}
FORCING = {"spec": {"containers": [{"name": CONTAINER, "env": [{"name": "SPECFLEET_FORCE_K", "value": "1"}]}]}}
SPECS: dict[str, dict[str, Any]] = {
    "Forced K = 5": {"speculation": {"drafters": [DRAFT], "allowedK": [5], "minAcceptance": 0}, "podTemplate": FORCING},
    "No speculation": {"speculation": {"allowedK": [0]}, "slo": SLO},
    "Defaults": {"speculation": {"drafters": [DRAFT, {"type": "suffix"}]}, "slo": SLO},
}


def _describe(label: str, run: Run) -> None:
    surge = run.script.begins, run.script.ends
    ends = Counter("met both SLOs" if o.good else "late" if o.answer else o.status or "lost" for o in run.sent(*surge))
    fullest = max(stats.engine.kv_usage for _, stats in run.readings)
    print(f"{label}: P99 {1e3 * (run.p99(*surge) or 0):.0f} ms, cache up to {fullest:.0%}, outcomes {dict(ends)}")


def _targets(forced: Run, plain: Run, ours: Run) -> Iterator[tuple[bool, str]]:
    surge, calms = (WHOLE.begins, WHOLE.ends), ((0, WHOLE.begins), (WHOLE.ends + SETTLING, WHOLE.length))
    slower = (ours.p99(*surge) or 0) / (plain.p99(*surge) or 0)
    yield slower <= 1.1, f"P99 {slower:.2f}x that of no speculation"
    for other, name, target in ((plain, "no speculation", 0.97), (forced, "forced K = 5", 1.5)):
        own, theirs = ours.goodput(*surge), other.goodput(*surge)
        yield own >= target * theirs, f"goodput {own:.2f} a second against {theirs:.2f} with {name}"
    before, after = (plain.time_per_token(*calm) / ours.time_per_token(*calm) for calm in calms)
    yield before > 1 and after >= 0.9 * before, f"a speed-up of {before:.2f}x before and {after:.2f}x after"


async def _through_a_rollout(deployment: Deployment) -> tuple[bool, str]:
    """The new revision differs by an annotation alone, so it is as healthy as the old."""
    change = {"podTemplate": {"metadata": {"annotations": {"example.com/try": "2"}}}}
    await deployment.patch({"spec": change | {"rollout": {"steps": [50], "stepDuration": "30s"}}})
    status = await deployment.until(lambda status: status.canary_revision and status.ready_replicas > 1)
    _describe("During the canary", await record(deployment, SHORT, seed=1))
    revision = status.latest_revision or ""
    for seed in range(2, 12):
        if (status := await deployment.until(bool)).stable_revision == revision or status.rejection(revision):
            break
        await record(deployment, CALM, seed)
    if status.stable_revision == revision:
        _describe("In the watch window", await record(deployment, SHORT, seed=12))
    status = await deployment.until(bool)
    if rejection := status.rejection(revision):
        return False, f"a healthy revision was rolled back: {rejection.message}"
    promoted = status.stable_revision == revision
    return promoted, "nothing was rolled back" if promoted else "the canary was never promoted"


async def measure() -> tuple[bool, str]:
    runs, verdicts = {}, []
    for label, spec in SPECS.items():
        async with real_pods.deployed(model=SLOWER_MODEL, **spec) as deployment:
            runs[label] = await record(deployment, WHOLE)
            _describe(label, runs[label])
            if len(runs) == len(SPECS):
                plot.draw(runs, PLOT)
                verdicts += [*_targets(*runs.values()), await _through_a_rollout(deployment)]
    return all(met for met, _ in verdicts), "; ".join(text + " (missed)" * (not met) for met, text in verdicts)


real_pods.main("meltdown", measure)
