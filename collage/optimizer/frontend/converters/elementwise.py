"""Operators that work on each element by itself."""

import functools

import numpy as np
from tvm import relax

from collage.graph.graph import Expr, dtype_of
from collage.optimizer.frontend.converters.site import Converter, Site, cast, filled, op


def _clip(site: Site) -> Expr:
    result = site.inputs[0]
    for index, name, bound in ((1, "min", op.maximum), (2, "max", op.minimum)):
        if site.input(index) is not None:
            result = bound(site.inputs[index], result)  # in this order, a NaN passes through
        elif site.setting(name) is not None:
            result = bound(site.scalar(site.setting(name)), result)
        elif (
            "float" in site.dtype
        ):  # a bound that is left out is the type's own, so an infinity is lost
            result = bound(site.scalar(getattr(np.finfo(site.dtype), name)), result)
    return result


def _hard_sigmoid(site: Site) -> Expr:
    alpha, beta = site.setting("alpha", 0.2), site.setting("beta", 0.5)
    if site.node.op_type == "HardSwish":
        alpha = 1 / 6
    line = op.add(op.multiply(site.inputs[0], site.scalar(alpha)), site.scalar(beta))
    gate = op.minimum(site.scalar(1), op.maximum(site.scalar(0), line))
    return op.multiply(site.inputs[0], gate) if site.node.op_type == "HardSwish" else gate


def _sum(site: Site) -> Expr:
    total = functools.reduce(op.add, site.inputs)
    return op.divide(total, site.scalar(len(site.inputs))) if site.node.op_type == "Mean" else total


def _extreme(site: Site) -> Expr:
    """TVM's reduces a stack of the inputs, which loses infinities and NaNs."""
    pick = op.maximum if site.node.op_type == "Max" else op.minimum

    def may_be_nan(index: int) -> bool:
        value = site.literal(index)
        return "float" in site.dtype and (value is None or bool(np.isnan(value).any()))

    first, *others = sorted(range(len(site.inputs)), key=may_be_nan, reverse=True)
    result = site.inputs[first]
    for index in others:
        operand = site.inputs[index]
        result = pick(operand, result)  # a NaN passes through only from the right
        if may_be_nan(index):
            result = op.where(op.isnan(operand), operand, result)
    return result


def _divide(site: Site) -> Expr | None:
    """A CPU traps on whole numbers divided by 0, which here give 0, and on the lowest over -1."""
    remainder = op.mod if site.setting("fmod") else op.floor_mod
    divide = remainder if site.node.op_type == "Mod" else op.divide
    (a, b), known = site.inputs, site.literal(1)
    if "float" in site.dtype:
        return _floored_remainder(site) if divide is op.floor_mod else None
    if known is not None and not np.isin(known, (0, -1)).any():
        return divide(a, b)
    zero, one = site.scalar(0), site.scalar(1)
    traps = op.equal(b, zero)
    otherwise = zero
    if not site.dtype.startswith("u"):
        traps = op.logical_or(traps, op.equal(b, site.scalar(-1)))
        otherwise = op.multiply(a, b) if divide is op.divide else zero
    return op.where(traps, otherwise, divide(a, op.where(traps, one, b)))


def _floored_remainder(site: Site) -> Expr:
    """From the exact remainder. TVM's `a - floor(a / b) * b` rounds, and fails on infinities."""
    (a, b), zero = site.inputs, site.scalar(0)
    rest, negative = op.mod(a, b), op.less(b, zero)
    moved = op.where(op.logical_xor(op.less(rest, zero), negative), op.add(rest, b), rest)
    return op.where(op.equal(rest, zero), op.where(negative, site.scalar(-0.0), zero), moved)


def _power(site: Site) -> Expr | None:
    """TVM's takes only floats of one type, and prints a warning for every cube."""
    base, exponent = site.inputs
    known = site.literal(1)
    whole = int(known) if known is not None and known.ndim == 0 and known in (2, 3) else None
    if "float" in site.dtype and dtype_of(exponent) == site.dtype and whole != 3:
        return None
    if whole:  # exact for large integers too
        return functools.reduce(op.multiply, [base] * whole)
    wide = (cast(value, dtype_of(value), "float64") for value in site.inputs)
    return cast(op.power(*wide), "float64", site.dtype)


def _shift(site: Site) -> Expr:
    """LLVM leaves a shift by the type's width or more undefined."""
    (value, count), bits = site.inputs, 8 * np.dtype(site.dtype).itemsize
    inside = op.logical_and(
        op.greater_equal(count, site.scalar(0)), op.less(count, site.scalar(bits))
    )
    shift = op.left_shift if site.setting("direction") == b"LEFT" else op.right_shift
    last = op.where(inside, count, site.scalar(bits - 1))
    return op.where(inside, shift(value, last), shift(shift(value, last), site.scalar(1)))


def _is_infinite(site: Site) -> Expr:
    signs = {"detect_negative": -np.inf, "detect_positive": np.inf}
    tests = [op.equal(site.inputs[0], site.scalar(signs[s])) for s in signs if site.setting(s, 1)]
    return functools.reduce(op.logical_or, tests) if tests else filled(site.shape, 0, "bool")


def _sign(site: Site) -> Expr:
    x = site.inputs[0]
    return op.where(op.isnan(x), x, op.sign(x)) if "float" in site.dtype else op.sign(x)


def _thresholded(site: Site) -> Expr:
    above = op.greater(site.inputs[0], site.scalar(site.setting("alpha", 1.0)))
    return op.where(above, site.inputs[0], site.scalar(0))


def _exponential_unit(site: Site) -> Expr:
    """TVM's has float32 constants, whatever the input's type."""
    x, zero, scaled = site.inputs[0], site.scalar(0), site.node.op_type == "Selu"
    alpha = site.setting("alpha", 1.67326319217681884765625 if scaled else 1.0)
    below = op.subtract(op.exp(op.minimum(zero, x)), site.scalar(1))
    result = op.add(op.multiply(below, site.scalar(alpha)), op.maximum(zero, x))
    gamma = site.setting("gamma", 1.05070102214813232421875)
    return op.multiply(result, site.scalar(gamma)) if scaled else result


def _mish(site: Site) -> Expr:
    """With one exponential. TVM's takes the logarithm of 1 plus a tiny number."""
    power, two = op.exp(op.minimum(site.scalar(20), site.inputs[0])), site.scalar(2)
    grown = op.multiply(power, op.add(power, two))
    return op.multiply(site.inputs[0], op.divide(grown, op.add(grown, two)))


def _softplus(site: Site) -> Expr:
    """Relax has no `log1p`, so a series stands in where adding 1 would round too much away."""
    x, one = site.inputs[0], site.scalar(1)
    small = op.exp(op.negative(op.abs(x)))
    tail = op.subtract(op.divide(small, site.scalar(3)), site.scalar(0.5))
    series = op.multiply(small, op.add(op.multiply(small, tail), one))
    is_tiny = op.less(small, site.scalar(1e-4 if site.dtype == "float64" else 0.02))
    logarithm = op.where(is_tiny, series, op.log(op.add(small, one)))
    return op.add(op.maximum(site.scalar(0), x), logarithm)


def _dropout(site: Site) -> Expr:
    """One that is in training draws random numbers, and never comes here."""
    if site.opset < 12 and site.wants(1):
        raise NotImplementedError("before opset 12, its mask is not defined outside training")
    return [site.inputs[0], filled(site.shape, 1, "bool")]


def _eye(site: Site) -> Expr:
    rows, columns = (op.arange(0, size, 1, "int64") for size in site.shape)
    diagonal = op.add(
        op.reshape(rows, (site.shape[0], 1)), relax.const(site.setting("k", 0), "int64")
    )
    return cast(op.equal(diagonal, columns), "bool", site.result_dtype)


def _cast(site: Site) -> Expr | None:
    """What does not fit becomes the lowest integer, as on x86. To LLVM it would be anything.

    T5 casts the logarithm of zero, and then drops the result.
    """
    if site.dtype != "float32" or site.result_dtype not in ("int32", "int64"):
        return None
    lowest = float(np.iinfo(site.result_dtype).min)
    fits = op.less(op.abs(site.inputs[0]), site.scalar(-lowest))
    return op.astype(op.where(fits, site.inputs[0], site.scalar(lowest)), site.result_dtype)


CONVERTERS: dict[str, Converter] = {
    "Cast": _cast,
    "BitShift": _shift,
    "Clip": _clip,
    "Div": _divide,
    "Dropout": _dropout,
    "Elu": _exponential_unit,
    "EyeLike": _eye,
    "HardSigmoid": _hard_sigmoid,
    "HardSwish": _hard_sigmoid,
    "IsInf": _is_infinite,
    "Max": _extreme,
    "Mean": _sum,
    "Min": _extreme,
    "Mish": _mish,
    "Mod": _divide,
    "Pow": _power,
    "Selu": _exponential_unit,
    "Sign": _sign,
    "Softplus": _softplus,
    "Sum": _sum,
    "ThresholdedRelu": _thresholded,
}
