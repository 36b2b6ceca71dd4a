"""What a section finds."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from scipy import stats

NEVER_UNDER = 0.97


@dataclass(frozen=True)
class Row:
    what: str
    ratio: float
    target: float
    met: bool
    detail: str
    data: dict[str, Any] = field(default_factory=dict)  # for the plots

    def __str__(self) -> str:
        return (
            f"{'met   ' if self.met else 'MISSED'} {self.what}: {self.detail}. Target {self.target}x: {self.ratio:.2f}x"
        )


def beside(what: str, ours: float, theirs: float, target: float, **data: Any) -> Row:
    detail = f"{ours:.1f} against {theirs:.1f} tokens/s"
    return Row(what, ours / theirs, target, ours / theirs >= target, detail, data)


def paired(what: str, tried: list[float], base: list[float], control: list[float], **data: Any) -> Row:
    """From the times of the same work. It is missed only if its whole interval lies under the target."""
    (low, ratio, high), noise = interval(base, tried), interval(base, control)
    detail = f"95% interval {low:.2f}-{high:.2f}; A/A {noise[1]:.2f} ({noise[0]:.2f}-{noise[2]:.2f})"
    return Row(what, ratio, NEVER_UNDER, high >= NEVER_UNDER, detail, data | {"low": low, "high": high})


def interval(slow: list[float], fast: list[float]) -> tuple[float, float, float]:
    """The geometric mean of the pairs' ratios, between Student's 95% bounds."""
    logs = np.log(slow) - np.log(fast)
    reach = stats.t.ppf(0.975, len(logs) - 1) * stats.sem(logs)
    low, middle, high = np.exp(logs.mean() + np.array([-reach, 0, reach])).tolist()
    return low, middle, high
