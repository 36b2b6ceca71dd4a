"""Measures the GPU path against its targets for an H100. Exits with 1 if one is missed or cannot be measured."""

import argparse
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from gpu_bench.figures import Figure
from gpu_bench.report import Report
from gpu_bench.sections import SECTIONS, run_apart
from gpu_bench.sizes import REAL, TOY, Sizes

RESULTS = Path(__file__).parents[1] / "results"
WHOLE_RUN = ("under", 8)

Run = Callable[[str, Sizes, float], Iterator[Figure]]


def main(arguments: list[str] | None = None, run: Run = run_apart) -> int:
    parser = argparse.ArgumentParser("gpu_bench", description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=f"any of {', '.join(SECTIONS)}; all by default")
    parser.add_argument("--output", type=Path, default=RESULTS, help="the folder for the results")
    parser.add_argument("--toy", action="store_true", help="try the benchmark itself, on a CPU; figures mean nothing")
    options = parser.parse_args(arguments)
    if unknown := [section for section in options.sections if section not in SECTIONS]:
        parser.error(f"there is no section {unknown[0]!r}; choose from {', '.join(SECTIONS)}")
    chosen = [s for s in SECTIONS if s == "bandwidth" or s in options.sections or not options.sections]
    whole = len(chosen) == len(SECTIONS)
    # Only a whole run on a GPU may replace the results that the docs are drawn from.
    report = Report(options.output / f"{'toy' if options.toy else 'gpu' if whole else 'gpu-partial'}.json")
    sizes = TOY if options.toy else REAL

    started = time.monotonic()
    *_, card = run("bandwidth", sizes, 0.0)
    if card.value is None:
        print(f"Nothing was measured or written: {card.note}")
        return 1
    report.machine, report.seconds["bandwidth"] = card.details["machine"], time.monotonic() - started
    _add(report, "bandwidth", card)
    for section in chosen[1:]:
        start = time.monotonic()
        for figure in run(section, sizes, card.value * 1e9):
            _add(report, section, figure)
        report.seconds[section] = time.monotonic() - start
    report.finished = True
    _add(report, "run", Figure("The run", (time.monotonic() - started) / 60, "minutes", WHOLE_RUN if whole else None))
    return _conclude(report)


def _add(report: Report, section: str, figure: Figure) -> None:
    report.figures.append((section, figure))
    report.save()
    print(figure, flush=True)


def _conclude(report: Report) -> int:
    """The last line is the first target that did not pass, or else the first target."""
    judged = [figure for _, figure in report.figures if figure.verdict != "reported"]
    failed = [figure for figure in judged if not figure.passes]
    print(f"\n{report.table()}\n\nWrote {report.path} and its table.")
    print(f"{len(judged) - len(failed)} of {len(judged)} passed. Card: {report.machine['card']}.")
    print(next(iter(failed + judged), report.figures[0][1]))
    return int(bool(failed))
