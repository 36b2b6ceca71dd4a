"""One server learns each kind of task in turn, and is compared with a default server that has had the same traffic.

A kind takes about 1.5 times `--minutes`, plus three minutes. The first takes another fifth of `--minutes`, for P99.
"""

import argparse
import asyncio
import json
from dataclasses import asdict
from pathlib import Path

from cpu_bench.server import send_burst, serving
from harness.report import BenchmarkResult, combine, conclude, print_machine
from learning_bench import plot
from learning_bench.phase import PhaseResult, PhaseSettings, run_phase
from learning_bench.tasks import KINDS
from specfleet_checks.bench.load_generator import WARM_UP_PROMPT

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
DEFAULT_KINDS = ["support", "sql", "writing"]
NUM_JUDGED_KINDS = 2  # The first, and the one that the traffic turns to. The others are only reported.
MIN_GAIN = 1.5
MAX_P99_RATIO = 1.1
MAX_SPEEDUP_ERROR = 0.1


def parse_args(arguments: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("learning_bench", description=__doc__)
    kinds_help = f"any of {', '.join(KINDS)}, in order; {' '.join(DEFAULT_KINDS)} by default"
    parser.add_argument("kinds", nargs="*", metavar="KIND", help=kinds_help)
    parser.add_argument("--minutes", type=float, default=20, help="of traffic, for each kind")
    parser.add_argument("--load", type=float, default=0.5, help="as a share of the default server's capacity")
    parser.add_argument("--rounds", type=int, default=24, choices=range(2, 1000), metavar="N", help="unseen prompts")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--results", type=Path, default=Path("benchmarks/results"), help="a folder")
    args = parser.parse_args(arguments)
    args.kinds = args.kinds or DEFAULT_KINDS
    if set(args.kinds) - set(KINDS) or len(set(args.kinds)) < len(args.kinds):
        parser.error(f"the kinds are {', '.join(KINDS)}, and each may come once")
    if not (args.minutes > 0 and 0 < args.load < 1):
        parser.error("--minutes must be above 0, and --load between 0 and 1")
    return args


async def run(args: argparse.Namespace) -> list[PhaseResult]:
    """The results are saved after each phase."""
    settings = PhaseSettings(args.minutes * 60, args.load, args.rounds)
    args.results.mkdir(parents=True, exist_ok=True)
    phases: list[PhaseResult] = []
    with serving(args.model, drafters=()) as learner, serving(args.model, drafters=()) as default:
        for server in (learner, default):
            await send_burst(server.url, [WARM_UP_PROMPT], max_tokens=8)
        for kind in args.kinds:
            phases.append(await run_phase(learner, default, kind, settings, compares_latency=not phases))
            _print_phase(phases[-1])
            saved = {"model": args.model, **asdict(settings), "phases": [asdict(phase) for phase in phases]}
            (args.results / "learning.json").write_text(json.dumps(saved, indent=1) + "\n")
            plot.draw(phases, args.results / "learning.svg")
    return phases


def _print_phase(phase: PhaseResult) -> None:
    training_share = sum(point.training_share for point in phase.points) / len(phase.points)
    print(f"{phase.kind}: {phase.num_requests} requests, with the same answers; training took {training_share:.0%}")
    for each in phase.comparisons:
        low, high = each.gain_interval
        print(
            f"  {each.streams} at a time: {each.gain:.2f}x the default server ({low:.2f}-{high:.2f}), at "
            f"{each.tokens_per_second:.0f} tokens/s each. Over K = 0: {each.real_speedup:.2f}x, and it reported "
            f"{each.reported_speedup:.2f}x"
        )
    if phase.p99_learning and phase.p99_not_learning:
        print(f"  P99: {phase.p99_learning * 1e3:.1f} ms learning, {phase.p99_not_learning * 1e3:.1f} ms not")


def judge(phases: list[PhaseResult]) -> BenchmarkResult:
    results = []
    for index, phase in enumerate(phases):
        gain = phase.comparisons[0].gain
        results.append(BenchmarkResult(gain >= MIN_GAIN or index >= NUM_JUDGED_KINDS, f"{phase.kind} {gain:.2f}x"))

    first = phases[0]
    if first.p99_learning and first.p99_not_learning:
        ratio = first.p99_learning / first.p99_not_learning
        results.append(BenchmarkResult(ratio <= MAX_P99_RATIO, f"P99 while learning {ratio:.2f}x"))
    else:
        results.append(BenchmarkResult(False, "too little traffic for a P99"))

    error = max(abs(each.speedup_error) for phase in phases for each in phase.comparisons)
    results.append(BenchmarkResult(error <= MAX_SPEEDUP_ERROR, f"the reported speed-up is within {error:.0%}"))
    return combine(results)


if __name__ == "__main__":
    options = parse_args()
    print_machine()
    conclude(*judge(asyncio.run(run(options))))
