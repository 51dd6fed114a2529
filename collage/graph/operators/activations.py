"""Activation functions."""

import math
from collections.abc import Callable

from collage.graph.intervals import Interval, extreme
from collage.graph.operators import Trait, fused
from collage.graph.operators.elementwise import elementwise
from collage.graph.relax import Expr, Import, op
from collage.graph.site import Rewrite

_NUMBERS = dict.fromkeys([b"Relu", b"Sigmoid", b"Tanh", b"Softplus", b"Softsign"], 0)
_NUMBERS |= {b"Elu": 1, b"LeakyRelu": 1, b"HardSigmoid": 2}
"""How many of `alpha` and `beta` each activation of a fused operator takes."""


def within(low: float, high: float) -> Callable[[Interval], Interval]:
    return lambda x: Interval(low, high, x.nan)


def _hard_sigmoid(site: Import) -> Expr:
    alpha, beta = site.setting("alpha", 0.2), site.setting("beta", 0.5)
    if site.node.op_type == "HardSwish":
        alpha = 1 / 6
    line = op.add(op.multiply(site.operands[0], site.scalar(alpha)), site.scalar(beta))
    gate = op.minimum(site.scalar(1), op.maximum(site.scalar(0), line))
    return op.multiply(site.operands[0], gate) if site.node.op_type == "HardSwish" else gate


def _thresholded(site: Import) -> Expr:
    above = op.greater(site.operands[0], site.scalar(site.setting("alpha", 1.0)))
    return op.where(above, site.operands[0], site.scalar(0))


def _exponential_unit(site: Import) -> Expr:
    """TVM's has float32 constants, whatever the input's type."""
    x, zero, scaled = site.operands[0], site.scalar(0), site.node.op_type == "Selu"
    alpha = site.setting("alpha", 1.67326319217681884765625 if scaled else 1.0)
    below = op.subtract(op.exp(op.minimum(zero, x)), site.scalar(1))
    result = op.add(op.multiply(below, site.scalar(alpha)), op.maximum(zero, x))
    gamma = site.setting("gamma", 1.05070102214813232421875)
    return op.multiply(result, site.scalar(gamma)) if scaled else result


def _celu(site: Import) -> Expr:
    x, zero, alpha = site.operands[0], site.scalar(0), site.scalar(site.setting("alpha", 1.0))
    below = op.subtract(op.exp(op.divide(op.minimum(zero, x), alpha)), site.scalar(1))
    return op.add(op.multiply(below, alpha), op.maximum(zero, x))


def _swish(site: Import) -> Expr:
    x, alpha = site.operands[0], site.setting("alpha", 1.0)
    return op.multiply(x, op.sigmoid(x if alpha == 1 else op.multiply(x, site.scalar(alpha))))


def _mish(site: Import) -> Expr:
    """With one exponential. TVM's takes the logarithm of 1 plus a tiny number."""
    power, two = op.exp(op.minimum(site.scalar(20), site.operands[0])), site.scalar(2)
    grown = op.multiply(power, op.add(power, two))
    return op.multiply(site.operands[0], op.divide(grown, op.add(grown, two)))


def _softplus(site: Import) -> Expr:
    """Relax has no `log1p`, so a series stands in where adding 1 would round too much away."""
    x, one = site.operands[0], site.scalar(1)
    small = op.exp(op.negative(op.abs(x)))
    tail = op.subtract(op.divide(small, site.scalar(3)), site.scalar(0.5))
    series = op.multiply(small, op.add(op.multiply(small, tail), one))
    is_tiny = op.less(small, site.scalar(1e-4 if site.dtype() == "float64" else 0.02))
    logarithm = op.where(is_tiny, series, op.log(op.add(small, one)))
    return op.add(op.maximum(site.scalar(0), x), logarithm)


def _gated(r: Rewrite, x: str, gate: str) -> list[str]:
    return [r.op("Mul", r.op("Mul", x, r.op("Add", gate, r.constant(1))), r.constant(0.5))]


def _gelu(r: Rewrite) -> list[str]:
    x = r.sum(*r.node.input)
    return _gated(r, x, r.op("Erf", r.op("Mul", x, r.constant(math.sqrt(0.5)))))


def _fast_gelu(r: Rewrite) -> list[str]:
    x, scale = r.sum(*r.node.input), math.sqrt(2 / math.pi)
    curved = r.op("Mul", r.op("Mul", x, x), r.constant(0.044715 * scale))
    return _gated(r, x, r.op("Tanh", r.op("Mul", x, r.op("Add", curved, r.constant(scale)))))


def _quick_gelu(r: Rewrite) -> list[str]:
    x, alpha = r.input(0), r.setting("alpha", 1.702)
    return [r.op("Mul", x, r.op("Sigmoid", x if alpha == 1 else r.op("Mul", x, r.constant(alpha))))]


def activated(r: Rewrite, x: str, numbers: list[float]) -> list[str]:
    """By the function that a fused operator's attribute names."""
    if not (kind := r.setting("activation")):
        return [x]
    if kind == b"Clip":
        return [r.op("Clip", x, *map(r.constant, numbers))]
    r.require(kind in _NUMBERS, f"its activation is {kind.decode(errors='replace')}")
    settings = dict(zip(("alpha", "beta")[: _NUMBERS[kind]], numbers, strict=False))
    return [r.op(kind.decode(), x, label="", **settings)]


OPERATORS = [
    elementwise("Relu", Trait.EXACT | Trait.ENDS_MASK, lambda x: extreme(max, x, Interval(0, 0))),
    elementwise("Sigmoid", Trait.ENDS_MASK, within(0, 1)),
    elementwise("Tanh", Trait.ENDS_MASK, within(-1, 1)),
    elementwise("Erf", between=within(-1, 1)),
    elementwise("HardSigmoid", between=within(0, 1), relax=_hard_sigmoid),
    elementwise("HardSwish", Trait.STAYS_FINITE, relax=_hard_sigmoid),
    elementwise("Elu Selu", Trait.STAYS_FINITE, relax=_exponential_unit),
    elementwise("Mish", Trait.STAYS_FINITE, relax=_mish),
    elementwise("Softplus", Trait.STAYS_FINITE, relax=_softplus),
    elementwise("Gelu LeakyRelu Softsign", Trait.STAYS_FINITE),
    elementwise("Celu", Trait.STAYS_FINITE, relax=_celu),
    elementwise("Swish", Trait.STAYS_FINITE, relax=_swish),
    elementwise(
        "PRelu",
        Trait.STAYS_FINITE | Trait.MAY_WRAP,
        any_size=lambda site: not site.model.mentions([site.input(1)]),
    ),
    elementwise("Shrink", Trait.STEP | Trait.MAY_WRAP),
    elementwise("ThresholdedRelu", Trait.STEP, relax=_thresholded),
    fused("com.microsoft.BiasGelu com.microsoft.Gelu", _gelu),
    fused("com.microsoft.FastGelu", _fast_gelu),
    fused("com.microsoft.QuickGelu", _quick_gelu),
]
