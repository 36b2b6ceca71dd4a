"""What every benchmark prints around its own figures."""

import argparse
import os
import re
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NoReturn


def machine() -> None:
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    name = processor[1] if processor else os.uname().machine
    print(f"{len(os.sched_getaffinity(0))} cores of {name}; load average {os.getloadavg()[0]:.1f} at the start")


def conclude(met: bool, figure: str) -> NoReturn:
    print(f"{'Met' if met else 'MISSED'}: {figure}")
    sys.exit(0 if met else 1)


def run_sections(program: str, sections: Mapping[str, Callable[[], tuple[bool, str]]]) -> NoReturn:
    """Those named on the command line. Each returns whether its target was met, and its figure."""
    parser = argparse.ArgumentParser(prog=program)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=f"any of {', '.join(sections)}; all by default")
    names = parser.parse_args().sections or list(sections)
    if unknown := set(names) - sections.keys():
        parser.error(f"there is no section {min(unknown)!r}")
    machine()
    results = [sections[name]() for name in names]
    conclude(
        all(met for met, _ in results), "; ".join(figure if met else f"{figure} (missed)" for met, figure in results)
    )
