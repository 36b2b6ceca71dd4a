"""A measurement, and the verdict on it."""

import operator
from dataclasses import dataclass, field
from typing import Any

RELATIONS = {"at least": operator.ge, "at most": operator.le, "under": operator.lt}


@dataclass(frozen=True)
class Figure:
    name: str
    value: float | None  # None if it could not be measured, and then the note says why
    unit: str
    target: tuple[str, float] | None = None  # one of RELATIONS, and a bound
    note: str = ""
    details: dict[str, Any] = field(default_factory=dict)

    @property
    def verdict(self) -> str:
        if self.value is None:
            return "not measured"
        if self.target is None:
            return "reported"
        return "met" if RELATIONS[self.target[0]](self.value, self.target[1]) else "missed"

    @property
    def passes(self) -> bool:
        return self.verdict in ("met", "reported")

    def cells(self) -> tuple[str, ...]:
        measured = "" if self.value is None else f"{self.value:.4g} {self.unit}"
        target = f"{self.target[0]} {self.target[1]:g}" if self.target else ""
        return self.name, measured, target, self.verdict, self.note

    def __str__(self) -> str:
        name, measured, target, verdict, note = self.cells()
        return f"{name}: " + "; ".join(filter(None, (measured, target and f"target {target}", verdict, note)))
