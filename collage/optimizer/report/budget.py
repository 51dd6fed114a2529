"""The report's account of an error budget, and each group's format."""

import math
from collections import Counter
from typing import Any

from collage.graph.form import Form
from collage.optimizer.accuracy.metrics import Named
from collage.optimizer.candidates.offers import Candidate
from collage.optimizer.placement.placer import Placement, Placer
from collage.optimizer.placement.precision import PrecisionPlacer
from collage.optimizer.placement.search.evolution import INTERRUPTED
from collage.optimizer.placement.verify import HeldOut
from collage.runtime.jobs import Outcome
from collage.settings.options import PRECISIONS

_BY_TYPE = {"bfloat16": "bf16", "float16": "fp16"}
_BY_OPERATOR = {"MatMulInteger": "int8", "ConvInteger": "int8", "MatMulNBits": "int4"}
_BY_OPERATOR |= {"QLinearMatMul": "int8", "QLinearConv": "int8", "QGemm": "int8"}


def precision_of(candidate: Candidate) -> str:
    """The narrowest format that it computes in, by a budget, by `--precision`, or by the file."""
    group = candidate.group
    found = [candidate.precision, *candidate.variant.name.replace(",", " ").split()]
    found += [_BY_TYPE.get(Form(form).dtype or "") for form in candidate.layouts]
    found += [_BY_TYPE.get(group.graph.specs[name].dtype) for name in group.outputs]
    found += [_BY_OPERATOR.get(node.op) for node in group.nodes]
    return candidate.precision or next((p for p in reversed(PRECISIONS) if p in found), "fp32")


def with_budget(
    report: dict[str, Any],
    held_out: HeldOut,
    outcome: Outcome,
    precision: PrecisionPlacer,
    placer: Placer,
    winner: Placement,
) -> dict[str, Any]:
    """The report with its `budget`, and why no group is narrow, if none is."""
    budget, error = held_out.budget, held_out.error(outcome)
    curve = _curve(precision, placer, winner, report["latency_ms"]["p50"])
    placed = (group for each in report.get("placements", [report]) for group in each["groups"])
    notes = []
    if not any("rounding" in group for group in placed):
        stopped = report["search"].get("stopped") == INTERRUPTED
        why = INTERRUPTED if stopped else _why_wide(placer, curve, budget.max_error)
        notes.append(f"The module stays in fp32: {why}.")
    if error > budget.max_error:
        notes.append(f"Even in fp32 the error is {error:.2g}, from the order of its sums.")
    return report | {
        "notes": [*report["notes"], *notes],
        "budget": {
            "max_error": budget.max_error,
            "error": error,
            "metric": budget.metric is not None,
            "metric_name": budget.metric.name if isinstance(budget.metric, Named) else None,
            "calls": len(held_out.real),
            "held_out": len(held_out.calls),
            "curve": curve,
        },
    }


def _curve(
    precision: PrecisionPlacer, placer: Placer, winner: Placement, ms: float
) -> list[dict[str, Any]]:
    """By rising error. Times are the sums of costs, scaled so that the winner has its own."""
    scale = ms / winner.predicted_ms if winner.predicted_ms else 1.0
    points: list[dict[str, Any]] = [
        {
            "error": error.mean,
            "least_budget": _rounded_up(error.cautious),
            "ms": placement.predicted_ms * scale,
            "measured": measured,
            "chosen": placement == winner,
            "formats": dict(Counter(map(precision_of, placement.candidates))),
        }
        for placement, error, measured in precision.curve(placer, winner)
        if error.cautious < math.inf
    ]
    (chosen,) = (point for point in points if point["chosen"])
    kept: list[dict[str, Any]] = []
    for point in sorted(points, key=lambda point: (point["error"], not point["chosen"])):
        beats_it = point["error"] <= chosen["error"] and point["ms"] <= chosen["ms"]
        if point is chosen or not (beats_it or (kept and point["ms"] >= kept[-1]["ms"])):
            kept.append(point)
    return kept


def _rounded_up(error: float) -> float:
    """To two digits."""
    if error <= 0:
        return 0.0
    unit = 10.0 ** (math.floor(math.log10(error)) - 1)
    return float(f"{math.ceil(error / unit) * unit:.2g}")


def _why_wide(placer: Placer, curve: list[dict[str, Any]], most: float) -> str:
    costs = [placer.cost(c) for c in placer.catalog.candidates if c.precision]
    if not costs:
        return "no backend here offers a narrow format that is allowed for its layers"
    if all(cost and cost.fault for cost in costs):
        return "every narrow candidate failed, and `collage inspect` says how"
    if (least := min((p["least_budget"] for p in curve if not p["chosen"]), default=0)) > most:
        return f"nothing narrow fits --max-error {most:g}. Some would fit about {least:g}"
    return "no narrow format that fits the budget was faster here"
