"""What every benchmark prints around its own figures."""

import os
import re
import sys
from pathlib import Path
from typing import NoReturn


def machine() -> None:
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    name = processor[1] if processor else os.uname().machine
    print(f"{len(os.sched_getaffinity(0))} cores of {name}; load average {os.getloadavg()[0]:.1f} at the start")


def conclude(met: bool, figure: str) -> NoReturn:
    print(f"{'Met' if met else 'MISSED'}: {figure}")
    sys.exit(0 if met else 1)
