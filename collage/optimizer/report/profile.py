"""A running module's times beside the report's costs, as JSON and as a Chrome trace."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from collage.errors import ModuleFileError
from collage.runtime.files import replacing
from collage.runtime.profile import Timings

FORMAT = 1
_TRACED_RUNS = 20

ProfileRow = dict[str, Any]


def steps_of(report: dict[str, Any]) -> list[ProfileRow]:
    """The groups and the layout conversions, in execution order."""
    if any("calls" not in group for group in report["groups"]):
        raise ModuleFileError("The module's report lists no calls. Optimize the model again.")

    def step(kind: str, row: dict[str, Any], *keys: str) -> ProfileRow:
        return {"kind": kind} | {key: row[key] for key in keys} | {"predicted_ms": row["cost_ms"]}

    placed = [
        (row["before"], step("conversion", row, "value", "from", "to") | {"calls": 1})
        for row in report["conversions"]
    ]
    placed += [
        (row["id"], step("group", row, "id", "backend", "pattern", "variant", "nodes", "calls"))
        for row in report["groups"]
    ]
    return [step for _, step in sorted(placed, key=lambda pair: pair[0])]


def summarize(steps: list[ProfileRow], timings: Timings) -> dict[str, Any]:
    medians, tails = np.percentile(timings.ms, (50, 90), axis=0).reshape(2, -1).tolist()
    return {
        "format": FORMAT,
        "runs": len(timings.ms),
        "overhead_ms": timings.overhead_ms,
        "ms": sum(medians),
        "predicted_ms": sum(step["predicted_ms"] for step in steps),
        "steps": [
            step | {"ms": median, "p90_ms": tail}
            for step, median, tail in zip(steps, medians, tails, strict=True)
        ],
    }


def write_trace(path: Path, title: str, steps: list[ProfileRow], timings: Timings) -> None:
    """The last runs, end to end: the timing's own cost is not in them, and so leaves no gaps."""
    track = {"pid": 1, "tid": 1}
    events: list[dict[str, Any]] = [
        track | {"ph": "M", "name": "process_name", "args": {"name": title}},
        track | {"ph": "M", "name": "thread_name", "args": {"name": "steps"}},
        {"pid": 1, "tid": 0, "ph": "M", "name": "thread_name", "args": {"name": "runs"}},
    ]
    now = 0  # in whole nanoseconds, or rounding would make neighbours overlap

    def span(name: str, category: str, length: int) -> dict[str, Any]:
        return track | {
            "ph": "X",
            "name": name,
            "cat": category,
            "ts": now / 1e3,
            "dur": length / 1e3,
        }

    for number, run in enumerate(np.rint(timings.ms[-_TRACED_RUNS:] * 1e6).astype(int).tolist()):
        events.append(span(f"run {number}", "run", sum(run)) | {"tid": 0})
        for step, length in zip(steps, run, strict=True):
            events.append(span(*_label(step), length) | {"args": step})
            now += length
    trace = {"traceEvents": events, "displayTimeUnit": "ms", "otherData": {"format": FORMAT}}
    with replacing(path) as file:
        file.write(json.dumps(trace).encode())


def _label(step: ProfileRow) -> tuple[str, str]:
    if step["kind"] == "conversion":
        return f"{step['from']} to {step['to']}", "conversion"
    return f"{step['id']} {step['pattern']} ({step['backend']})", step["backend"]
