"""Folding a model's arithmetic on its own sizes, where those are symbols."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import onnx

from collage.graph.model import Model, attributes
from collage.graph.sizes import Dim, Undecided, bounds, quotient, surely
from collage.runtime.spec import TensorSpec

_MOST_ELEMENTS = 64
_MOVING = {"Concat", "Expand", "Flatten", "Gather", "Identity", "Reshape", "Slice", "Split"}
_MOVING |= {"Squeeze", "Tile", "Transpose", "Unsqueeze"}


def _equal(a: Any, b: Any) -> bool:
    if a == b or surely(a + 1, b) or surely(b + 1, a):
        return bool(a == b)
    raise Undecided(f"whether {a} is {b}")


def _divide(a: Any, b: Any) -> Any:
    """Rounding towards zero, as ONNX does."""
    exact = quotient(a, b)
    if exact is None and (bounds(a)[0] < 0 or not isinstance(b, int) or b < 1):
        raise Undecided(f"{a} divided by {b}")
    return a // b if exact is None else exact


_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "Add": lambda a, b: a + b,
    "Sub": lambda a, b: a - b,
    "Mul": lambda a, b: a * b,
    "Neg": lambda a: -a,
    "Abs": lambda a: a if a >= 0 else -a,
    "Div": _divide,
    "Mod": lambda a, b: a - _divide(a, b) * b,
    "Min": lambda a, b: a if surely(a, b) else b if surely(b, a) else min(a, b),
    "Max": lambda a, b: b if surely(a, b) else a if surely(b, a) else max(a, b),
    "Where": lambda condition, a, b: a if condition else b,
    "Equal": _equal,
    "Less": lambda a, b: a < b,
    "LessOrEqual": lambda a, b: a <= b,
    "Greater": lambda a, b: a > b,
    "GreaterOrEqual": lambda a, b: a >= b,
}

Evaluate = Callable[[dict[str, np.ndarray]], list[np.ndarray]]
"""Runs the node on plain arrays, by name."""


def fold(node: onnx.NodeProto, model: Model, evaluate: Evaluate) -> list[np.ndarray] | None:
    """The outputs of a node whose inputs are all known, some of them only as symbols."""
    names = [name for name in node.input if name]
    specs = [model.spec(name) for name in node.output if name]
    if not are_small(specs) or not all(spec.dtype in ("int64", "int32", "bool") for spec in specs):
        return None
    values = [np.asarray(model.known(name), object) for name in names]
    try:
        results = _compute(node, model, names, values, evaluate)
    except Exception:  # it stays a node
        return None
    return results and [plainest(r, s.dtype) for r, s in zip(results, specs, strict=True)]


def are_small(specs: list[TensorSpec]) -> bool:
    fixed = not any(spec.opaque or spec.symbolic for spec in specs)
    return fixed and sum(math.prod(spec.dims) for spec in specs) <= _MOST_ELEMENTS


def plainest(array: np.ndarray, dtype: str) -> np.ndarray:
    """Numbers, unless some element is symbolic."""
    array = np.asarray(array, object)
    return array if any(isinstance(item, Dim) for item in array.flat) else array.astype(dtype)


def _compute(
    node: onnx.NodeProto, model: Model, names: list[str], values: list[Any], evaluate: Evaluate
) -> list[Any] | None:
    kind = node.op_type
    if kind in _ELEMENTWISE:
        return [np.frompyfunc(_ELEMENTWISE[kind], len(values), 1)(*values)]
    if kind == "Cast" and attributes(node)["to"] != onnx.TensorProto.BOOL:
        return values
    if (
        kind == "ReduceProd"
        and values[0].ndim == 1
        and not attributes(node).get("noop_with_empty_axes")
    ):
        return [np.prod(values[0], keepdims=bool(attributes(node).get("keepdims", 1)))]
    return moved(node, model, dict(zip(names, values, strict=True)), evaluate)


def moved(
    node: onnx.NodeProto, model: Model, values: Mapping[str, Any], evaluate: Evaluate
) -> list[np.ndarray] | None:
    """The outputs of a node that only moves elements, whatever those are."""
    data = list(values if node.op_type == "Concat" else node.input[:1])
    if node.op_type not in _MOVING or values.keys() - data - model.constants.keys():
        return None
    # The operator moves each element's number instead, and that says where the element goes.
    elements: list[Any] = []
    feed = {name: model.constants[name] for name in values if name not in data}
    for name in data:
        numbers = np.arange(values[name].size, dtype=model.spec(name).dtype) + len(elements)
        feed[name] = numbers.reshape(values[name].shape)
        elements += np.asarray(values[name], object).flat
    table = np.array(elements, object)
    try:
        results = evaluate(feed)
    except Exception:  # it stays a node, and the reference says what is wrong with it
        return None
    return [np.asarray(table[places.astype(int)], object) for places in results]
