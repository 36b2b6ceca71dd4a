"""How a golden check ends. `specfleet eval` writes it, and the operator reads it from a Job's termination message."""

from dataclasses import dataclass
from typing import Literal

Verdict = Literal["Passed", "Drifted", "Invalid", "Unreachable"]
EXIT_CODES: dict[Verdict, int] = {"Passed": 0, "Drifted": 1, "Invalid": 2, "Unreachable": 3}
STARTER_DIGEST = "9283bc3828"  # of the starter set's file: what a revision failed of other cases is no baseline


@dataclass(frozen=True)
class GoldenSummary:
    verdict: Verdict
    message: str  # one printable line, which holds no prompt and no answer
    passed: int = 0
    failed: int = 0
    skipped: int = 0
