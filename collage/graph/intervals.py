"""Arithmetic on bounds that hold for every element of a tensor."""

import functools
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from collage.graph import sizes
from collage.runtime.spec import NATIVE_DTYPES

_LARGEST_SIZE = 2**31 - 1


@dataclass(frozen=True)
class Interval:
    low: float
    high: float
    nan: bool = False
    wraps: bool = False
    """Whether the node that makes these integers may have a result that their type cannot hold."""

    @property
    def finite(self) -> bool:
        return not self.nan and self.magnitude < math.inf

    @property
    def magnitude(self) -> float:
        return max(-self.low, self.high)

    def within(self, other: "Interval") -> bool:
        return bool(other.low <= self.low and self.high <= other.high)

    def __str__(self) -> str:
        return f"{self.low}..{self.high}"


ANYTHING = Interval(-math.inf, math.inf, nan=True)


@functools.cache
def numbers_of(dtype: str) -> Interval:
    """The finite values of a type."""
    if dtype not in NATIVE_DTYPES:
        return ANYTHING
    if dtype == "bool":
        return Interval(0, 1)
    if "float" in dtype:
        return Interval(float(np.finfo(dtype).min), float(np.finfo(dtype).max))
    return Interval(int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))


def hull(parts: Iterable[Interval]) -> Interval:
    lows, highs, nans = zip(*((part.low, part.high, part.nan) for part in parts), strict=True)
    return Interval(min(lows), max(highs), any(nans))


def of_size(size: sizes.Size | str) -> Interval:
    if isinstance(size, str):
        return Interval(0, _LARGEST_SIZE)
    if not isinstance(size, sizes.Dim):
        return Interval(size, size)
    ends = sizes.bounds(size)
    low, high = (math.copysign(_LARGEST_SIZE, end) if math.isinf(end) else end for end in ends)
    return Interval(int(low), int(high))


def clipped(x: Interval, to: Interval) -> Interval:
    return Interval(min(max(x.low, to.low), to.high), max(min(x.high, to.high), to.low), x.nan)


def _spanning(ends: list[float], *operands: Interval) -> Interval:
    if any(end != end for end in ends):
        return ANYTHING
    return Interval(min(ends), max(ends), any(operand.nan for operand in operands))


def _corners(function: Callable[[float, float], float], a: Interval, b: Interval) -> Interval:
    return _spanning([function(x, y) for x in (a.low, a.high) for y in (b.low, b.high)], a, b)


def total(*terms: Interval) -> Interval:
    return functools.reduce(functools.partial(_corners, lambda x, y: x + y), terms)


def negative(x: Interval) -> Interval:
    return Interval(-x.high, -x.low, x.nan)


def product(a: Interval, b: Interval) -> Interval:
    if any(x.magnitude == math.inf and y.low <= 0 <= y.high for x, y in ((a, b), (b, a))):
        return ANYTHING
    return _corners(lambda x, y: x * y, a, b)


def ratio(a: Interval, b: Interval) -> Interval:
    if b.low <= 0 <= b.high:
        return ANYTHING
    found = _corners(lambda x, y: x / y, a, b)
    return clipped(found, numbers_of("float32")) if a.finite else found


def quotient(a: Interval, b: Interval) -> Interval:
    if b.low <= 0 <= b.high:
        return Interval(0 if min(a.low, b.low) >= 0 else -a.magnitude, a.magnitude)
    return _corners(lambda x, y: abs(x) // abs(y) * (1 if (x < 0) == (y < 0) else -1), a, b)


def remainder(a: Interval, b: Interval, truncated: bool) -> Interval:
    sign, most = a if truncated else b, max(b.magnitude - 1, 0)
    return Interval(-most if sign.low < 0 else 0, most if sign.high > 0 else 0)


def absolute(x: Interval) -> Interval:
    return Interval(max(x.low, -x.high, 0), x.magnitude, x.nan)


def power(base: Interval, exponent: Interval) -> Interval:
    if exponent.low != exponent.high or exponent.low not in (1, 2, 3, 4):
        return ANYTHING
    factor = base if exponent.low % 2 else absolute(base)
    ends = [math.prod([end] * int(exponent.low)) for end in (factor.low, factor.high)]
    found = _spanning(ends, base)
    return clipped(found, numbers_of("float32")) if base.finite else found


def extreme(pick: Callable[..., float], *operands: Interval) -> Interval:
    return _spanning([pick(x.low for x in operands), pick(x.high for x in operands)], *operands)


def rising(function: Callable[[float], float], start: float = -math.inf) -> Callable[..., Interval]:
    def rule(x: Interval) -> Interval:
        with np.errstate(all="ignore"):
            ends = [float(function(float(end))) for end in (x.low, x.high)]
        return _spanning(ends, x) if x.low >= start else ANYTHING

    return rule


def bits(*operands: Interval) -> Interval:
    width = max(int(max(-x.low - 1, x.high)).bit_length() for x in operands)
    return Interval(0 if min(x.low for x in operands) >= 0 else -(2**width), 2**width - 1)


def masked(*operands: Interval) -> Interval:
    masks = [x.high for x in operands if x.low >= 0]
    return Interval(0, min(masks)) if masks else bits(*operands)


def truth(x: Interval) -> Interval:
    return Interval(int(x.low > 0 or x.high < 0), int(x.nan or x.magnitude > 0))


def compared(test: Callable[..., bool], a: Interval, b: Interval) -> Interval:
    """Floats that are computed may be off by their rounding, so only those of a mask decide it."""
    exact = (isinstance(x.low, int) or x.low == x.high for x in (a, b))
    if not (a.finite and b.finite and all(exact)):
        return Interval(0, 1)
    gaps = [a.low - b.high, a.high - b.low]
    outcomes = {int(test(gap, 0)) for gap in (*gaps, *[0] * (gaps[0] <= 0 <= gaps[1]))}
    return Interval(min(outcomes), max(outcomes))
