"""Elementwise functions as vector arithmetic. The C library's would be called lane by lane.

The coefficients are minimax fits. In float32 each function is within 3e-7 of the true value,
relatively, and passes a NaN through.
"""

import math
from collections.abc import Callable, Sequence

from tvm import tirx

from collage.backends.shared.numbers import Expr, bits_as, cast, lanes_of, splat, vector_of
from collage.backends.tiled.codegen.writer import Writer

_EXP = (1.0, 1.0, 0.5, 0.166664988, 0.0416664569, 0.00836986153, 0.00139345317)
_EXP2 = (1.0, 0.693146978, 0.240222421, 0.0555073374, 0.00967151281, 0.00132647272)
_SINE = (1.0, -0.166666595, 0.00833306614, -0.000198095944, 2.60576087e-06)
_PI = (3.1415927410125732, -8.742278000372485e-08)  # multiples of the first are exact in float64
_WIDEST_ANGLE = 0x4B800000  # the bits of 2**24
_LN2_HIGH = 0.693359375  # few bits, so that multiples of it are exact
ROUNDER = 1.5 * 2**23  # adding it leaves the nearest whole number in the low bits

# x * P(x^2) / Q(x^2), up to a point where the function rounds to 1 and the fit is above that.
_ERF = (
    4.2,
    (1.12837915, 0.19040681, 0.0527487729, 0.00376563278, 0.000284883266, 2.05008709e-06),
    (1.0, 0.502076383, 0.114109258, 0.0149692483, 0.00116253968, 3.80917412e-05),
)
_TANH = (
    10.0,
    (1.0, 0.133810277, 0.00349559049, 2.06091185e-05, 1.33547064e-08),
    (1.0, 0.467143433, 0.0258769913, 0.000328563857, 7.7765778e-07),
)


def like(value: float, x: Expr) -> Expr:
    return splat(value, lanes_of(x))


def maximum(a: Expr, b: Expr) -> Expr:
    """One instruction. If either is NaN, the result is `b`."""
    return tirx.Select(a > b, a, b)


def minimum(a: Expr, b: Expr) -> Expr:
    return tirx.Select(a < b, a, b)


def maximum_or_nan(a: Expr, b: Expr) -> Expr:
    """NaN if either is."""
    return _or_nan(maximum(a, b), a)


def _or_nan(result: Expr, x: Expr) -> Expr:
    """All ones are a NaN, so a comparison's mask is simply merged in."""
    ones, none = (vector_of(number, "int32", lanes_of(x)) for number in (-1, 0))
    return bits_as("float32", bits_as("int32", result) | tirx.Select(tirx.EQ(x, x), none, ones))


def _clamp(k: Writer, x: Expr, low: float, high: float) -> Expr:
    return k.let(minimum(like(high, x), k.let(maximum(like(low, x), x))))


def _polynomial(k: Writer, coefficients: Sequence[float], x: Expr) -> Expr:
    total = like(coefficients[-1], x)
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + like(coefficient, x)
    return k.let(total)


def _odd_ratio(k: Writer, x: Expr, fit: tuple[float, Sequence[float], Sequence[float]]) -> Expr:
    x = _clamp(k, x, -fit[0], fit[0])
    square = k.let(x * x)
    ratio = k.let(x * _polynomial(k, fit[1], square) / _polynomial(k, fit[2], square))
    return _clamp(k, ratio, -1, 1)  # rounding may take it past, and then `1 - y * y` is negative


def _exp_halved(k: Writer, x: Expr) -> Expr:
    """Half of exp(x), so that the power of two fits at the top of the range. Zero below -87."""
    x = _clamp(k, x, -87.5, 89.2)
    shifted = k.let(x * like(1 / math.log(2), x) + like(ROUNDER + 126, x))
    whole = k.let(shifted - like(ROUNDER + 126, x))
    rest = whole * like(-_LN2_HIGH, x) + x
    rest = k.let(whole * like(_LN2_HIGH - math.log(2), x) + rest)
    return _polynomial(k, _EXP, rest) * bits_as("float32", bits_as("int32", shifted) << 23)


def power_of_two(k: Writer, x: Expr) -> Expr:
    """For x up to zero, as in a softmax. Zero below -126."""
    x = k.let(maximum(like(-127, x), x))
    shifted = k.let(x + like(ROUNDER + 127, x))
    rest = k.let(x - k.let(shifted - like(ROUNDER + 127, x)))
    return _polynomial(k, _EXP2, rest) * bits_as("float32", bits_as("int32", shifted) << 23)


def weight(k: Writer, score: Expr, peak: Expr) -> Expr:
    """exp(score - peak), where no score is above the peak."""
    return power_of_two(k, k.let((score - peak) * like(1 / math.log(2), score)))


def _wave(k: Writer, x: Expr, cosine: bool) -> Expr:
    """Half turns are taken off in float64. The C library gets a vector with too many for that."""
    lanes, wide = lanes_of(x), k.let(cast("float64", x))
    over_pi, offset, high, low = (
        vector_of(number, "float64", lanes) for number in (1 / math.pi, cosine / 2, *_PI)
    )
    turns = k.let(tirx.nearbyint(wide * over_pi + offset))
    rest = k.let(cast("float32", wide - (turns - offset) * high - (turns - offset) * low))
    value = _clamp(k, k.let(rest * _polynomial(k, _SINE, k.let(rest * rest))), -1, 1)
    value = bits_as("float32", bits_as("int32", value) ^ (cast("int32", turns) << 31))
    result = k.register(value if cosine else tirx.Select(tirx.EQ(x, like(0, x)), x, value))
    size = bits_as("int32", tirx.abs(x))
    if lanes > 1:
        size = tirx.call_llvm_pure_intrin("int32", "llvm.vector.reduce.smax", size)
    with k.when(size > _WIDEST_ANGLE):
        result.set(tirx.cos(x) if cosine else tirx.sin(x))
    return result.get()


def _sigmoid(k: Writer, x: Expr) -> Expr:
    return like(0.5, x) / (_exp_halved(k, k.let(x * like(-1, x))) + like(0.5, x))


def _extreme(pick: Callable[[Expr, Expr], Expr], a: Expr, b: Expr) -> Expr:
    """NaN if either is. Against a constant, as in Relu and Clip, the order alone sees to that."""
    if _is_number(b):
        a, b = b, a
    return pick(a, b) if _is_number(a) else _or_nan(pick(a, b), a)


def _is_number(x: Expr) -> bool:
    x = x.value if isinstance(x, tirx.Broadcast) else x
    return isinstance(x, tirx.FloatImm) and not math.isnan(x.value)


FUNCTIONS: dict[str, Callable[..., Expr]] = {
    "add": lambda k, a, b: a + b,
    "subtract": lambda k, a, b: a - b,
    "multiply": lambda k, a, b: a * b,
    "divide": lambda k, a, b: a / b,
    "maximum": lambda k, a, b: _extreme(maximum, a, b),
    "minimum": lambda k, a, b: _extreme(minimum, a, b),
    "negative": lambda k, x: x * like(-1, x),
    "abs": lambda k, x: tirx.abs(x),
    "sqrt": lambda k, x: tirx.sqrt(x),
    "exp": lambda k, x: _exp_halved(k, x) * like(2, x),
    "erf": lambda k, x: _odd_ratio(k, x, _ERF),
    "tanh": lambda k, x: _odd_ratio(k, x, _TANH),
    "sigmoid": _sigmoid,
    "sin": lambda k, x: _wave(k, x, cosine=False),
    "cos": lambda k, x: _wave(k, x, cosine=True),
    "where": lambda k, mask, a, b: tirx.Select(mask > like(0, mask), a, b),
    "isnan": lambda k, x: tirx.Select(tirx.EQ(x, x), like(0, x), like(1, x)),
    "leaky": lambda k, x, slope: tirx.Select(x < like(0, x), x * slope, x),
    "bits": lambda k, x: bits_as("int32", x),
}
"""By Relax's names. Each takes the writer and then operands that are already evaluated."""
