"""Draws acceptance and speed over time, through all the phases."""

import math
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from harness.plots import BLUE, GREY, ORANGE, save
from learning_bench.phase import LOADED_STREAMS, PhaseResult


def draw(phases: list[PhaseResult], file: Path) -> None:
    figure = Figure(figsize=(7.5, 4.4), layout="constrained")
    acceptance_axes, speed_axes = figure.subplots(2, sharex=True)
    start = 0.0
    for phase in phases:
        minutes = [start + point.minute for point in phase.points]
        acceptance = [math.nan if point.acceptance is None else point.acceptance for point in phase.points]
        acceptance_axes.plot(minutes, acceptance, color=BLUE)
        acceptance_axes.text((start + minutes[-1]) / 2, 1.02, phase.kind, ha="center")

        speedups = [point.speedup or math.nan for point in phase.points]
        loaded = phase.comparisons[-1]
        labels = ("Learning", f"Default, after the same traffic ({LOADED_STREAMS} streams)") if not start else ("", "")
        speed_axes.plot(minutes, speedups, color=BLUE, label=labels[0])
        speed_axes.plot(minutes[-1], loaded.real_speedup / loaded.gain, "o", color=ORANGE, label=labels[1])
        if start:
            for axes in (acceptance_axes, speed_axes):
                axes.axvline(start, color=GREY, linewidth=0.8, linestyle=":")
        start = minutes[-1]

    acceptance_axes.set(ylabel="Acceptance", ylim=(0, 1))
    acceptance_axes.yaxis.set_major_formatter(PercentFormatter(1))
    speed_axes.axhline(1, color=GREY, linewidth=0.8)
    speed_axes.set(ylabel="Speed over K = 0", xlabel="Minutes of traffic", xlim=(0, start * 1.01))
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    save(figure, file)
