"""Sizes that a model works out in floats, as in `Cast(Floor(Mul(Cast(size), 0.75)))`.

The floats are computed at every size in the range, with the model's own rounding. Where they
become whole numbers again, the result is a formula that gives each of those exactly, or nothing.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np
import onnx

from collage.graph.model import Model
from collage.graph.sizes import MOST_ENUMERATED, Dim, bounds
from collage.optimizer.frontend.shapes import arithmetic

_LARGEST_DIVISOR = 1024
_FLOATS = {"float32", "float64"}
_UNKNOWN = object()
_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "Add": np.add,
    "Cast": np.asarray,
    "Ceil": np.ceil,
    "Div": np.divide,
    "Floor": np.floor,
    "Max": lambda *values: functools.reduce(np.maximum, values),
    "Min": lambda *values: functools.reduce(np.minimum, values),
    "Mul": np.multiply,
    "Neg": np.negative,
    "Reciprocal": np.reciprocal,
    "Round": np.rint,
    "Sqrt": np.sqrt,
    "Sub": np.subtract,
}


@dataclass(frozen=True)
class _Curve:
    """A number for each value of a size, from its least."""

    size: Dim
    values: np.ndarray


class FloatSizes:
    """Follows floats that sizes alone decide through the nodes, which it is shown in order."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._followed: dict[str, np.ndarray] = {}

    def fold(self, node: onnx.NodeProto, evaluate: arithmetic.Evaluate) -> list[np.ndarray] | None:
        """The node's outputs, if they turn out to be whole sizes or constants."""
        model, names = self._model, [name for name in node.input if name]
        if node.domain or not any(n in self._followed or n in model.sized for n in names):
            return None
        known = {name: self._followed.get(name, model.known(name)) for name in names}
        specs = [model.spec(name) for name in node.output if name]
        dtypes = {spec.dtype for spec in (*specs, *map(model.spec, names))}
        if any(value is None for value in known.values()) or not arithmetic.are_small(specs):
            return None
        if dtypes.isdisjoint(_FLOATS) or dtypes - _FLOATS - {"int32", "int64"}:
            return None
        if node.op_type in _ELEMENTWISE:
            types = model.spec(names[0]).dtype, specs[0].dtype
            apply = functools.partial(_apply, _ELEMENTWISE[node.op_type], *types)
            operands = (np.asarray(known[name], object) for name in names)
            results = [np.asarray(np.frompyfunc(apply, len(names), 1)(*operands), object)]
        else:
            results = arithmetic.moved(node, model, known, evaluate) or []
        if not any(
            item is _UNKNOWN or isinstance(item, _Curve) for r in results for item in r.flat
        ):
            pairs = zip(results, specs, strict=False)
            return [arithmetic.plainest(result, spec.dtype) for result, spec in pairs] or None
        self._followed.update((spec.name, r) for spec, r in zip(specs, results, strict=True))
        return None


def scaled(size: Any, scale: float) -> Any:
    """A size times a scale, rounded down as `Resize` does it. None if no formula gives that."""
    if scale == int(scale):
        return size * int(scale)
    result = _apply(np.multiply, "float32", "int64", size, scale)
    return None if result is _UNKNOWN else result


def _apply(function: Callable[..., Any], source: str, dtype: str, *operands: Any) -> Any:
    items = [_curve(item) if isinstance(item, Dim) else item for item in operands]
    sizes = {item.size for item in items if isinstance(item, _Curve)}
    if len(sizes) > 1 or any(item is _UNKNOWN for item in items):
        return _UNKNOWN
    with np.errstate(all="ignore"):
        arrays = (np.asarray(getattr(item, "values", item)).astype(source) for item in items)
        values = np.asarray(function(*arrays))
    if not (np.abs(values) < 2**31).all():
        return _UNKNOWN
    values = values.astype(dtype)
    if (values == values.flat[0]).all():
        return values.flat[0].item()
    return _Curve(sizes.pop(), values) if dtype in _FLOATS else _formula(sizes.pop(), values)


def _curve(size: Dim) -> Any:
    """Over its simplest part, so that `8*n+1` is tried only at the values that it can have."""
    shift = size.terms.get((), 0)
    factor = math.gcd(*(size - shift).terms.values())
    low, high = bounds(part := (size - shift) // factor)
    if high - low >= MOST_ENUMERATED:
        return _UNKNOWN
    return _Curve(part, factor * np.arange(int(low), int(high) + 1) + shift)


def _formula(size: Dim, values: np.ndarray) -> Any:
    """As `(a * size + b) // c`, with the least `c` that fits."""
    values = values.astype(np.int64)
    places = np.arange(len(values)) + int(bounds(size)[0])
    slope = Fraction(int(values[-1] - values[0]), len(values) - 1)
    for divisor in range(1, _LARGEST_DIVISOR + 1):
        factor = round(slope * divisor)
        if (
            math.gcd(factor, divisor) > 1
            or abs(Fraction(factor, divisor) - slope) * len(values) > 2
        ):
            continue
        gaps = divisor * values - factor * places
        if (least := int(gaps.max())) <= (most := int(gaps.min()) + divisor - 1):
            return (size * factor + min(max(0, least), most)) // divisor
    return _UNKNOWN
