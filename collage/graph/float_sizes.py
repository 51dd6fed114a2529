"""Sizes that a model works out in floats, as in `Cast(Floor(Mul(Cast(size), 0.75)))`.

The floats are computed at every size in the range, with the model's own rounding. Where they
become whole numbers again, the result is a formula that gives each of those exactly, or None.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np

from collage.graph.sizes import MOST_ENUMERATED, Dim, Size, bounds

_LARGEST_DIVISOR = 1024
_WHOLE_IN_FLOAT32 = 1 << 24


@dataclass(frozen=True)
class Curve:
    """A number for each value of a size, from its least."""

    size: Dim
    values: np.ndarray


def scaled(size: Size, scale: float, assume: Callable[[Size, Size], object]) -> Size | None:
    """A size times a scale, rounded down as `Resize` does it.

    A size that has no limit is given one, by `assume`.
    """
    if scale == int(scale):
        return size * int(scale)
    operand: Size | Curve | None = size
    if isinstance(size, Dim) and bounds(size)[1] == math.inf:
        if operand := _curve(size, limited=True):
            assume(size, int(operand.values[-1]))
    result: Size | None = apply(np.multiply, "float32", "int64", operand, scale)
    return result


def apply(function: Callable[..., Any], source: str, dtype: str, *operands: Any) -> Any:
    """Of numbers, sizes and curves, which it reads as `source`. The result is such a `dtype`."""
    items = [_curve(item) if isinstance(item, Dim) else item for item in operands]
    sizes = {item.size for item in items if isinstance(item, Curve)}
    if len(sizes) > 1 or any(item is None for item in items):
        return None
    with np.errstate(all="ignore"):
        arrays = (np.asarray(getattr(item, "values", item)).astype(source) for item in items)
        values = np.asarray(function(*arrays))
    if not (np.abs(values) < 2**31).all():
        return None
    values = values.astype(dtype)
    if (values == values.flat[0]).all():
        return values.flat[0].item()
    return Curve(sizes.pop(), values) if "float" in dtype else _formula(sizes.pop(), values)


def _curve(size: Dim, limited: bool = False) -> Curve | None:
    """Over its simplest part, so that `8*n+1` is tried only at the values that it can have."""
    shift = size.terms.get((), 0)
    factor = math.gcd(*(count for factors, count in size.terms.items() if factors))
    part = Dim({factors: count // factor for factors, count in size.terms.items() if factors})
    low, high = bounds(part)
    if limited:
        high = min(low + MOST_ENUMERATED - 1, (_WHOLE_IN_FLOAT32 - shift) // factor)
    if not 0 <= high - low < MOST_ENUMERATED:
        return None
    return Curve(part, factor * np.arange(int(low), int(high) + 1) + shift)


def _formula(size: Dim, values: np.ndarray) -> Size | None:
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
    return None
