"""Bar charts of an experiment's rows. Each bar is a median, and its error bar the quartiles."""

import io
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from collage.optimizer.report.terminal import printable
from collage.tools.experiments.build import OK, Record
from collage.tools.experiments.results import quartiles, subject

Bars = dict[tuple[str, str], list[float]]
"""The samples for each group along the axis, and each series within it."""


def draw(title: str, rows: Sequence[Record]) -> Iterator[tuple[str, bytes]]:
    """Each plot that has anything to show, as its name and a PNG."""
    latency, speedup, alone, seconds, errors = (
        defaultdict[tuple[str, str], list[float]](list) for _ in range(5)
    )
    rows = [row for row in rows if row["status"] == OK]
    fullest: dict[str, Record] = {}
    for row in rows:
        bar = subject(row), row["label"]
        if row.get("times_ms"):
            latency[bar] += row["times_ms"]
            speedup[bar] += row["speedups"]
        if row["kind"] == "cell" and not row["reused"]:
            seconds[bar].append(row["optimize_seconds"])
        if "error" in row:
            errors[bar].append(row["error"])
        if "best_backend" in row:
            if len(row["baselines"]) >= len(fullest.get(bar[0], row)["baselines"]):
                fullest[bar[0]] = row
    for row in rows:
        if "best_backend" in row and row["label"] == fullest[subject(row)]["label"]:
            for name, ms in ({"Collage": row["winner_ms"]} | row["baselines"]).items():
                series = name if name == "Collage" else f"{name} alone"
                alone[subject(row), series].append(row["winner_ms"] / ms)
    rivals = {row["against"] for row in rows if "against" in row}
    peers = any(row["kind"] == "peer" for row in rows)
    rival = "the faster engine" if peers else rivals.pop() if len(rivals) == 1 else "the first cell"
    charts = {
        "latency": (latency, "Latency, ms (lower is better)", None),
        "speedup": (speedup, f"Speed-up over {rival}", 1.0),
        "baselines": (alone, "Speed relative to Collage", 1.0),
        "optimize-time": (seconds, "Time to optimize, s", None),
        "error": (errors, "Error on held-out calls (lower is better)", None),
    }
    for name, (bars, measure, level) in charts.items():
        if bars:
            # Names are the user's: a $ starts no formula, and a missing glyph is no cause to warn.
            with matplotlib.rc_context({"text.parse_math": False}):
                with warnings.catch_warnings(action="ignore", category=UserWarning):
                    image = io.BytesIO()
                    figure = chart(bars, title, measure, level)
                    figure.savefig(image, format="png", dpi=110, metadata={"Software": None})
            yield name, image.getvalue()


def chart(bars: Bars, title: str, measure: str, level: float | None) -> Figure:
    groups, series = (list(dict.fromkeys(names)) for names in zip(*bars, strict=True))
    inches = min(max(7.0, 3.0 + 0.22 * len(groups) * (len(series) + 1)), 60.0)
    figure = Figure((inches, 3.8), layout="constrained")
    axes, width = figure.subplots(), 0.84 / len(series)
    colours: Any = matplotlib.colormaps["tab10" if len(series) <= 10 else "tab20"]
    handles: list[Any] = []
    for number, name in enumerate(series):
        own = {i: bars[group, name] for i, group in enumerate(groups) if (group, name) in bars}
        places = [i + (number - (len(series) - 1) / 2) * width for i in own]
        spreads = [quartiles(values) for values in own.values()]
        middles = [middle for _, middle, _ in spreads]
        handles.append(axes.bar(places, middles, width * 0.92, color=colours(number % colours.N)))
        for place, (low, middle, high) in zip(places, spreads, strict=True):
            if low < high:
                errors = [[middle - low], [high - middle]]
                axes.errorbar(place, middle, errors, color="0.15", linewidth=0.9, capsize=2)
            axes.annotate(
                f"{middle:.2f}" if level else f"{middle:.3g}" if middle < 100 else f"{middle:.0f}",
                (place, high),
                (0, 3),
                textcoords="offset points",
                ha="center",
                va="bottom",
                fontsize=7.5,
                rotation=90 if len(series) > 3 and len(groups) > 2 else 0,
            )
    if level:
        axes.axhline(level, color="0.4", linewidth=0.8, linestyle="--", zorder=0.8)
    axes.set_xticks(
        range(len(groups)), [printable(g).replace(", batch", "\nbatch") for g in groups]
    )
    axes.set(ylabel=printable(measure), axisbelow=True)
    axes.set_title(printable(title), loc="left")
    axes.margins(y=0.14)
    axes.grid(axis="y", color="0.92")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(handles, series, loc="outside right center", frameon=False, fontsize=9)
    return figure
