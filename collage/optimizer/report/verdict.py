"""The report's first line: whether the module beats the engine that a user would call instead."""

import statistics
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

Report = Mapping[str, Any]

MODULE = "collage"
ENGINES = {"onnxruntime": "ONNX Runtime", "openvino": "OpenVINO", "tensorrt": "TensorRT"}
"""As their makers write them."""
_LEVEL = 1.03  # a ratio this near to 1 is a tie, however steady the rounds were


def speedup(times: Mapping[str, Sequence[float]]) -> dict[str, Any]:
    """From the milliseconds of `MODULE` and of each engine, in each round of one race."""
    own = times[MODULE]
    # An engine that has left the race early is judged by the rounds that it was in.
    ratios = {n: np.divide(t, own[: len(t)]) for n, t in times.items() if n != MODULE}
    ms = statistics.median(own)
    engines = {name: ms * float(np.median(each)) for name, each in ratios.items()}
    over = min(engines, key=engines.__getitem__)
    low, median, high = map(float, np.quantile(ratios[over], [0.25, 0.5, 0.75]))
    figures = {"median": median, "low": low, "high": high}
    return figures | {"over": over, "ms": ms, "engines": engines}


def outcome(found: Report) -> str:
    """Of one race: "win", "tie" or "loss"."""
    if found["low"] > 1 and found["median"] > _LEVEL:
        return "win"
    return "loss" if found["high"] < 1 and found["median"] < 1 / _LEVEL else "tie"


def line(report: Report) -> str:
    if not (found := report.get("speedup")):
        why = report.get("not_raced", "an earlier version made this module")
        return (
            f"Not raced against an engine: {why}. "
            "To compare, run collage benchmark MODULE --against MODEL."
        )
    points = [point for point in report.get("points", ()) if point.get("speedup")]
    text = claim(found) + (f" at {_sizes(points[0])}" if points else "")
    others = [point["speedup"] for point in points[1:]]
    if others:
        least, most = (f"{pick(each['median'] for each in others):.2f}" for pick in (min, max))
        spread = least if least == most else f"{least} to {most}"
        text += f"; {spread} times at the other size{'s' * (len(others) > 1)}"
        unwon = [point for point in points[1:] if outcome(point["speedup"]) != "win"]
        text += "".join(f", a {outcome(p['speedup'])} at {_sizes(p)}" for p in unwon)
    won = all(outcome(each) == "win" for each in (found, *others))
    return f"{text}." if won else f"{text}. {_advice(report)}".rstrip()


def claim(found: Report) -> str:
    engine = ENGINES.get(found["over"], found["over"])
    ratio, spread = f"{found['median']:.2f}", f"({found['low']:.2f} to {found['high']:.2f})"
    return {
        "win": f"{ratio} times as fast as {engine} {spread}",
        "tie": f"A tie with {engine}: {ratio} times its speed {spread}",
        "loss": f"Slower than {engine}: {ratio} times its speed {spread}",
    }[outcome(found)]


def _sizes(point: Report) -> str:
    return ", ".join(f"{name}={size}" for name, size in point["sizes"].items())


def _advice(report: Report) -> str:
    """The first thing that this run left untried, if there is one."""
    environment, races = report["environment"], [report, *report.get("points", ())]
    ahead = {r["speedup"]["over"] for r in races if r.get("speedup") and not _wins(r)}
    if missing := sorted(ahead - environment["versions"].keys()):
        return f"Adding {missing[0]} to --backends lets Collage use it."
    if budget := report.get("budget"):
        faster = budget["curve"][-1]["least_budget"] > budget["max_error"]
        return "A larger --max-error could help." * (faster and not budget["curve"][-1]["chosen"])
    if environment["precision"] != "fp32":  # which allows an error already
        return ""
    if environment["target"] != "cpu":
        return "--precision fp16 could help."
    return "Allowing a small error could help: try --max-error 0.01 with real --inputs."


def _wins(race: Report) -> bool:
    return outcome(race["speedup"]) == "win"
