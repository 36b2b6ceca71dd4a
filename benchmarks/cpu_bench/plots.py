"""Draws the performance page's plots from the saved rows."""

from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from cpu_bench.figures import Row

COLOURS = {"K = 5": "#1f6fb2", "K = 0": "#8a8a8a", "peer": "#d9822b"}


def draw(sections: dict[str, list[Row]], folder: Path) -> None:
    for name, section, plot in (("speed-up", "categories", _speed_up), ("load", "loads", _load)):
        if section in sections:
            figure = Figure(figsize=(7.5, 3.8), layout="constrained")
            plot(axes := figure.subplots(), sections)
            axes.legend(frameon=False)
            save(figure, folder / f"{name}.svg")


def save(figure: Figure, file: Path) -> None:
    """The same figure gives the same file."""
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "same"}):
        figure.savefig(file, metadata={"Date": None})


def _speed_up(axes: Axes, sections: dict[str, list[Row]]) -> None:
    own = {row.what.removeprefix("Category "): row.ratio for row in sections["categories"]}
    rates = sections["one-stream"][0].data["categories"] if "one-stream" in sections else {}
    places = {name: place for place, name in enumerate(own)}
    axes.bar([p - 0.2 for p in places.values()], list(own.values()), 0.4, color=COLOURS["K = 0"], label="over K = 0")
    if ratios := {places[name] + 0.2: ours / theirs for name, (ours, theirs) in rates.items() if name in places}:
        axes.bar(list(ratios), list(ratios.values()), 0.4, color=COLOURS["peer"], label="over the best Q8_0 peer")
    axes.axhline(1, color="black", linewidth=0.6)
    axes.set_xticks(list(places.values()), list(places), rotation=35, ha="right")
    axes.set(ylabel="Speed-up of one stream's decoding")
    axes.margins(y=0.2)


def _load(axes: Axes, sections: dict[str, list[Row]]) -> None:
    lines = {
        label: [
            (row.data["streams"], row.data["throughput"][side], row.data["time_per_token"][side])
            for row in sections["loads"]
            if "streams" in row.data
        ]
        for side, label in enumerate(("K = 5", "K = 0"))
    }
    peers = [row.data["peer"] for row in sections.get("streams", ()) if row.data]
    lines["peer"] = [(peer["streams"], peer["throughput"], peer["time_per_token"]) for peer in peers]
    for label, points in lines.items():
        if points:
            _, rates, times = zip(*points, strict=True)
            axes.plot(rates, [1e3 * time for time in times], "o-", color=COLOURS[label], label=label)
        for streams, rate, time in points:
            axes.annotate(str(streams), (rate, 1e3 * time), (-4, 6), textcoords="offset points", color=COLOURS[label])
    axes.set(
        xlabel="Tokens a second, prefill included (points are labelled with their streams)",
        ylabel="Milliseconds a token",
        xlim=0,
        ylim=0,
    )
