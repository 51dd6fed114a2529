"""The report's first line: whether the module beats the engine that a user would call instead."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

Report = Mapping[str, Any]

MODULE = "collage"
ENGINES = {"onnxruntime": "ONNX Runtime", "openvino": "OpenVINO", "tensorrt": "TensorRT"}
"""As their makers write them."""
_LEVEL = 1.03  # a ratio this near to 1 is a tie, however steady the rounds were


def speedup(times: Mapping[str, Sequence[float]], varied: bool = False) -> dict[str, Any]:
    """From the milliseconds of `MODULE` and of each engine, in each round of one race.

    If the rounds are `varied` in their calls, their totals count, and not their medians.
    """
    own = np.array(times[MODULE])
    # An engine that has left the race early is judged by the rounds that it was in.
    paired = {name: (np.array(t), own[: len(t)]) for name, t in times.items() if name != MODULE}
    ratios = {n: a.sum() / b.sum() if varied else np.median(a / b) for n, (a, b) in paired.items()}
    over, ms = min(ratios, key=ratios.__getitem__), float((np.mean if varied else np.median)(own))
    low, high = np.quantile(np.divide(*paired[over]), [0.25, 0.75])
    return _figures(ms, {name: ms * ratio for name, ratio in ratios.items()}, low, high)


def combined(parts: Sequence[Report]) -> dict[str, Any]:
    """For the mean call on one engine, from races that each stand for so many `calls`."""
    calls = [part["calls"] for part in parts]

    def mean(values: Iterable[float]) -> float:
        return float(np.average(list(values), weights=calls))

    names = [name for name in parts[0]["engines"] if all(name in p["engines"] for p in parts)]
    engines = {name: mean(part["engines"][name] for part in parts) for name in names}
    over, ms = min(engines, key=engines.__getitem__), mean(part["ms"] for part in parts)
    low, high = (
        mean(p["engines"][over] * p[end] / p["median"] for p in parts) / ms
        for end in ("low", "high")
    )
    left_out = {name: why for part in parts for name, why in part["left_out"].items()}
    found = _figures(ms, engines, low, high) | {"left_out": left_out, "calls": sum(calls)}
    return found | ({"parts": list(parts)} if parts[1:] else {})


def _figures(ms: float, engines: dict[str, float], low: float, high: float) -> dict[str, Any]:
    over = min(engines, key=engines.__getitem__)
    ratio = float(engines[over] / ms)
    figures = {"median": ratio, "low": min(float(low), ratio), "high": max(float(high), ratio)}
    return figures | {"over": over, "ms": ms, "engines": {n: float(t) for n, t in engines.items()}}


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
    text = claim(found, rivals_precision(report))
    if count := found.get("calls"):
        text += f" on your {count} calls" if count > 1 else " on your call"
        others = {f"with {part['when']}": part for part in found.get("parts", ())}
    else:
        text += f" at {_sizes(points[0])}" if points else ""
        others = {f"at {_sizes(point)}": point["speedup"] for point in points[1:]}
        if others:
            least, most = (f"{f(o['median'] for o in others.values()):.2f}" for f in (min, max))
            spread = least if least == most else f"{least} to {most}"
            text += f"; {spread} times at the other size{'s' * (len(others) > 1)}"
    unwon = {where: own for where, own in others.items() if outcome(own) != "win"}
    text += "".join(f", a {outcome(own)} {where}" for where, own in unwon.items())
    behind = [*unwon.values(), *[found] * (outcome(found) != "win")]
    return f"{text}. {_advice(report, behind)}".rstrip() if behind else f"{text}."


def rivals_precision(report: Report) -> str:
    """What follows an engine's name, where the module may round and the engine does not."""
    return " in fp32" * ("budget" in report)


def claim(found: Report, precision: str = "") -> str:
    engine = f"{ENGINES.get(found['over'], found['over'])}{precision}"
    ratio, spread = f"{found['median']:.2f}", f"({found['low']:.2f} to {found['high']:.2f})"
    return {
        "win": f"{ratio} times as fast as {engine} {spread}",
        "tie": f"A tie with {engine}: {ratio} times its speed {spread}",
        "loss": f"Slower than {engine}: {ratio} times its speed {spread}",
    }[outcome(found)]


def _sizes(point: Report) -> str:
    return ", ".join(f"{name}={size}" for name, size in point["sizes"].items())


def _advice(report: Report, behind: list[Report]) -> str:
    """The first thing that this run left untried, if there is one."""
    environment, ahead = report["environment"], {race["over"] for race in behind}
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
