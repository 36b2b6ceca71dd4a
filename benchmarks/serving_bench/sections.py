"""Runs those of a benchmark's sections that the command line names."""

import argparse
from collections.abc import Callable, Collection, Mapping

from operator_bench.report import conclude, machine
from serving_bench.servers import Result


def chosen(program: str, sections: Collection[str]) -> list[str]:
    parser = argparse.ArgumentParser(prog=program)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=f"any of {', '.join(sections)}; all by default")
    names = parser.parse_args().sections or list(sections)
    if unknown := set(names) - set(sections):
        parser.error(f"there is no section {min(unknown)!r}")
    return names


def run(program: str, sections: Mapping[str, Callable[[], Result]]) -> None:
    names = chosen(program, sections)
    machine()
    results = [sections[name]() for name in names]
    conclude(
        all(met for met, _ in results), "; ".join(figure if met else f"{figure} (missed)" for met, figure in results)
    )
