"""A contest's figures, and the same rows as CSV and as a Markdown table."""

import csv
import io
import re
import statistics
from collections.abc import Sequence
from typing import Any

import numpy as np

from collage.optimizer.report.terminal import printable
from collage.tools.experiments.build import OK, Record

_COLUMNS = (
    *("model", "batch", "label", "kind", "backends", "search", "threads", "precision", "cache"),
    *("build", "seed", "status", "reason", "ms", "ms_q1", "ms_q3", "against", "speedup"),
    *("speedup_q1", "speedup_q3", "best_backend", "over_best_backend", "placement"),
    *("optimize_seconds", "reused", "measured", "cached", "max_error", "difference", "device"),
    *("budget", "error", "formats"),
)


def with_figures(rows: Sequence[Record]) -> list[Record]:
    """One contest's rows, with their medians, quartiles and speed-ups."""
    return [row | _figures(row, rows) if row["status"] == OK else row for row in rows]


def _figures(row: Record, rows: Sequence[Record]) -> Record:
    found: Record = {}
    if row.get("baselines") and row["winner_ms"]:
        best = min(row["baselines"], key=row["baselines"].get)
        ratio = row["baselines"][best] / row["winner_ms"]
        found = {"best_backend": best, "over_best_backend": ratio}
    if row.get("shares"):
        found["placement"] = ", ".join(f"{b} {share:.0%}" for b, share in row["shares"].items())
    if row.get("times_ms"):
        rival = _rival(row, [other for other in rows if other.get("times_ms")])
        found |= _spread("ms", row["times_ms"]) | {"against": rival["label"]}
        # Round by round, since a slow spell of the machine falls on both alike.
        ratios = [a / b for a, b in zip(rival["times_ms"], row["times_ms"], strict=True)]
        found |= _spread("speedup", ratios) | {"speedups": ratios}
    return found


def _rival(row: Record, timed: Sequence[Record]) -> Record:
    """The fastest peer under the same conditions, or else the first cell."""
    own = row["target"], row["threads"], throughout(row)
    peers = (r for r in timed if r["kind"] == "peer")
    peers = (r for r in peers if (r["target"], r["threads"], r["precision"]) == own)
    return min(peers, key=lambda peer: statistics.median(peer["times_ms"]), default=timed[0])


def throughout(row: Record) -> str:
    """The precision that a cell's peers run in. They have no way to keep to a budget."""
    return str(row["precision"] if row.get("budget") is None else "fp32")


def quartiles(values: Sequence[float]) -> list[float]:
    return [float(value) for value in np.percentile(values, (25, 50, 75))]


def _spread(name: str, values: Sequence[float]) -> Record:
    return dict(zip((f"{name}_q1", name, f"{name}_q3"), quartiles(values), strict=True))


def subject(row: Record) -> str:
    return row["model"] if row["batch"] is None else f"{row['model']}, batch {row['batch']}"


def as_csv(rows: Sequence[Record]) -> str:
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(_COLUMNS)
    writer.writerows([_inert(row.get(key)) for key in _COLUMNS] for row in rows)
    return text.getvalue()


def _inert(value: Any) -> Any:
    """Text that a spreadsheet would take for a formula gets a quote in front."""
    if isinstance(value, float):
        return f"{value:.6g}"
    if isinstance(value, list):
        value = " ".join(value)
    if not isinstance(value, str):
        return value
    # After a semicolon too, which starts a cell where that is the separator.
    return re.sub(r"(^|;)(?=[\s\"]*[=+\-@])", r"\1'", printable(value).replace("\n", " "))


def table(rows: Sequence[Record]) -> list[list[str]]:
    """A heading and a line for each row, less the columns that are empty."""
    several = any(row.get("build", 1) > 1 for row in rows)
    lines = [
        {
            "Model": subject(row),
            "Cell": row["label"] + (f", build {row['build']}" * several if "build" in row else ""),
            "Latency, ms": _ranged(row, "ms", _digits),
            "Speed-up": _ranged(row, "speedup", "{:.2f}".format),
            "Over its best backend": _shown(row, "{over_best_backend:.2f} ({best_backend})"),
            "Placement": _shown(row, "{placement}"),
            "Error": _shown(row, "{error:.2g}"),
            "Formats": _shown(row, "{formats}"),
            "Optimizing, s": "reused"
            if row.get("reused")
            else _shown(row, "{optimize_seconds:.0f}"),
            "Problem": _shown(row, "{status}: {reason}"),
        }
        for row in rows
    ]
    columns = [key for key in (lines[0] if lines else ()) if any(line[key] for line in lines)]
    return [columns, *([line[key] for key in columns] for line in lines)]


def as_markdown(title: str, rows: Sequence[Record]) -> str:
    heading, *lines = table(rows)
    cells = [heading, ["---"] * len(heading), *([_plain(c) for c in line] for line in lines)]
    text = f"# {_plain(title)}\n\n" + "".join(f"| {' | '.join(line)} |\n" for line in cells)
    if rivals := ", ".join(dict.fromkeys(_plain(r["against"]) for r in rows if "against" in r)):
        text += (
            "\nLatencies and speed-ups are medians of interleaved rounds, with their quartiles. "
            f"Speed-ups are over the row that has 1.00 throughout: {rivals}.\n"
        )
    return text


def _plain(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&~$])", r"\\\1", printable(text).replace("\n", " "))


def _shown(row: Record, form: str) -> str:
    try:
        return form.format_map(row)
    except KeyError:
        return ""


def _digits(value: float) -> str:
    return f"{value:.3g}" if value < 100 else f"{value:.0f}"


def _ranged(row: Record, key: str, form: Any) -> str:
    if key not in row:
        return ""
    middle, low, high = (form(row[key + end]) for end in ("", "_q1", "_q3"))
    return middle if low == high else f"{middle} ({low} to {high})"
