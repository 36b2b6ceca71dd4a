"""Draws the runs on one time axis."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from cpu_bench.plots import COLOURS, save
from meltdown.run import Run
from meltdown.traffic import SURGE_RATE, TIME_PER_TOKEN

WINDOW = 6  # seconds that each point looks back over
LINES = {"Forced K = 5": COLOURS["peer"], "No speculation": COLOURS["K = 0"], "Defaults": COLOURS["K = 5"]}


def draw(runs: dict[str, Run], file: Path) -> None:
    figure, script = Figure(figsize=(7.5, 7), layout="constrained"), runs["Defaults"].script
    latency, goodput, acceptance, depth = panels = figure.subplots(4, sharex=True, height_ratios=(3, 3, 2, 1.3))
    times = np.arange(WINDOW, script.length + 1)
    for label, colour in LINES.items():
        run, style = runs[label], {"color": colour, "label": label}
        latency.plot(times, [1e3 * (run.p99(at - WINDOW, at) or np.nan) for at in times], **style)
        goodput.plot(times, [run.goodput(at - WINDOW, at) for at in times], **style)
        acceptance.plot(times, np.array([run.acceptance(at - WINDOW, at) for at in times], float), **style)
        depth.step(*zip(*((at, stats.engine.k) for at, stats in run.readings), strict=True), where="post", **style)
    latency.axhline(1e3 * TIME_PER_TOKEN, color="black", linewidth=0.6, linestyle="--", label="SLO")
    latency.set(ylabel="P99 ms a token", ylim=0)
    latency.set_title(f"Shaded: {SURGE_RATE:g} unpredictable requests a second, and long prompts", size="medium")
    latency.legend(frameon=False)
    goodput.set(ylabel="Goodput, requests/s", ylim=0)
    acceptance.set(ylabel="Acceptance", ylim=(0, 1.05))
    depth.set(ylabel="K", xlabel="Seconds", xlim=(0, script.length), ylim=(-0.5, 5.5))
    for axes in panels:
        axes.axvspan(script.begins, script.ends, color="black", alpha=0.06, linewidth=0)
    save(figure, file)
