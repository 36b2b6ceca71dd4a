"""The results of a run, on disk after every figure."""

import json
from dataclasses import asdict
from datetime import UTC, datetime
from pathlib import Path

from gpu_bench.figures import Figure

COLUMNS = ("Figure", "Measured", "Target on an H100", "Verdict", "Note")


class Report:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.machine: dict[str, str] = {"card": "unknown"}
        self.figures: list[tuple[str, Figure]] = []  # with their sections
        self.seconds: dict[str, float] = {}  # by section
        self.finished = False
        self._date = datetime.now(UTC).date().isoformat()

    def save(self) -> None:
        figures = [{"section": section, **asdict(f), "verdict": f.verdict} for section, f in self.figures]
        results = {"date": self._date, "finished": self.finished, "seconds": self.seconds, "figures": figures}
        self.path.parent.mkdir(parents=True, exist_ok=True)
        for path, text in (
            (self.path, json.dumps(self.machine | results, indent=1)),
            (self.path.with_suffix(".md"), self.table()),
        ):
            staged = path.with_suffix(".new")  # a run that is killed leaves the last whole file
            staged.write_text(text + "\n")
            staged.replace(path)

    def table(self) -> str:
        about = ", ".join(f"{key} {value}" for key, value in self.machine.items())
        rows = [COLUMNS, ["---"] * len(COLUMNS), *(figure.cells() for _, figure in self.figures)]
        lines = ["| " + " | ".join(" ".join(cell.split()).replace("|", r"\|") for cell in row) + " |" for row in rows]
        state = "" if self.finished else " The run did not finish."
        return "\n".join([f"Random weights in real shapes, {self._date}: {about}.{state}", "", *lines])
