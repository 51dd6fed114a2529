"""Arithmetic, logic and casts, which work on each element by itself."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from collage.graph import dependence, intervals
from collage.graph.intervals import Interval, hull, numbers_of, rising
from collage.graph.operators import Limits, Operator, Requirement, Shape, Trait
from collage.graph.relax import Expr, Import, cast, filled, op, tirx
from collage.graph.site import Site
from collage.graph.sizes import (
    MOST_MINIMUMS,
    Dim,
    Size,
    Undecided,
    bounds,
    greatest,
    least,
    minimums,
    quotient,
    surely,
    symbols_in,
)

_SLOP = Interval(1 - 1e-6, 1 + 1e-6)  # what a float may be off by when it is cut to an integer


def elementwise(
    names: str,
    traits: Trait = Trait.NONE,
    between: Callable[..., Interval] | None = None,
    any_size: bool | Callable[[Site], bool] = True,
    **facets: Any,
) -> Operator:
    """`between` gives its bounds, where those depend on nothing but its inputs' bounds."""
    if between:
        facets["bounds"] = lambda site, x: between(*x)
    traits |= Trait.ELEMENTWISE | Trait.ALL_DATA
    facets |= {"requires": _same_sizes, "along": dependence.broadcasting, "shape": _result_shape}
    return Operator(names, traits, any_size=any_size, **facets)


def _same_sizes(site: Site) -> Iterator[Requirement]:
    return broadcast([site.shape(name) for name in site.node.input if name])


def broadcast(shapes: Sequence[Sequence[Size]]) -> Iterator[Requirement]:
    """A size that is 1 fits any other, so only those that can be more must agree."""
    for column in itertools.zip_longest(*(shape[::-1] for shape in shapes)):
        sizes = [size for size in column if size is not None and bounds(size)[1] > 1]
        yield from ((np.equal, sizes[0], size) for size in sizes[1:])


def _result_shape(site: Site) -> Shape:
    return broadcast_shape(site, [site.shape(name) for name in site.node.input if name])


def broadcast_shape(site: Site, shapes: Sequence[Sequence[Size]]) -> Shape:
    columns = itertools.zip_longest(*(shape[::-1] for shape in shapes), fillvalue=1)
    return [_common(site, set(column) - {1}) for column in columns][::-1]


def _common(site: Site, sizes: set[Size]) -> Size | None:
    """That of some sizes, of which each is either that or 1.

    None where they are the inputs' own, since those are tied to each other instead, and where its
    formula would be too deep to reason about.
    """
    known = site.model.broadcasts
    parts = frozenset(part for size in sizes for part in known.get(size, [size]))
    if fixed := [size for size in parts if isinstance(size, int)]:
        return fixed[0]
    if len(parts) < 2:
        return next(iter(parts), 1)
    for size in parts:
        if all(surely(1, other) and surely(other, size) for other in parts):
            return size
    if all(symbol.given for symbol in symbols_in(parts)):
        return None
    if unstretched := [size for size in parts if surely(2, size) or _is_multiple(size)]:
        return min(unstretched, key=lambda size: (len(str(size)), str(size)))
    if len(parts) + sum(len(minimums(size)) for size in parts) > MOST_MINIMUMS:
        return None
    low, high = (functools.reduce(pick, sorted(parts, key=str)) for pick in (least, greatest))
    if (common := high * least(low, 1)) not in parts:
        known[common] = parts
    return common


def _is_multiple(size: Size) -> bool:
    return isinstance(size, Dim) and math.gcd(*size.terms.values()) > 1


def stretched(site: Import, index: int) -> Expr:
    """An operand whose every axis is the result's or 1, even where that depends on the call."""
    shape, whole = site.shape(index), site.result_shape[::-1]
    wanted = [1 if own == 1 else size for own, size in zip(shape[::-1], whole, strict=False)][::-1]
    if list(shape) == wanted:
        return site.operands[index]
    for own, size in zip(shape, wanted, strict=True):
        site.equate((own - 1) * (own - size), 0)

    def element(at: Sequence[Expr], x: Expr) -> Expr:
        return x(*(tirx.min(place, size - 1) for place, size in zip(at, x.shape, strict=True)))

    return site.compute(element, site.operands[index], shape=wanted)


def _clip(site: Import) -> Expr:
    result = site.operands[0]
    for index, name, bound in ((1, "min", op.maximum), (2, "max", op.minimum)):
        if site.operand(index) is not None:
            result = bound(site.operands[index], result)  # in this order, a NaN passes through
        elif site.setting(name) is not None:
            result = bound(site.scalar(site.setting(name)), result)
        elif (
            "float" in site.dtype()
        ):  # a bound that is left out is the type's own, so an infinity is lost
            result = bound(site.scalar(getattr(np.finfo(site.dtype()), name)), result)
    return result


def _clip_bounds(site: Site, x: list[Interval]) -> Interval:
    result, *given = x
    for index, name, pick in ((1, "min", max), (2, "max", min)):
        if site.input(index):
            result = intervals.extreme(pick, result, given.pop(0))
        elif (bound := site.setting(name)) is not None:
            result = intervals.extreme(pick, result, Interval(bound, bound))
    return result


def _sum(site: Import) -> Expr:
    total = functools.reduce(op.add, site.operands)
    return (
        op.divide(total, site.scalar(len(site.operands))) if site.node.op_type == "Mean" else total
    )


def _extreme(site: Import) -> Expr:
    """TVM's reduces a stack of the inputs, which loses infinities and NaNs."""
    pick = op.maximum if site.node.op_type == "Max" else op.minimum

    def may_be_nan(index: int) -> bool:
        value = site.literal(index)
        return "float" in site.dtype() and (value is None or bool(np.isnan(value).any()))

    first, *others = sorted(range(len(site.operands)), key=may_be_nan, reverse=True)
    result = site.operands[first]
    for index in others:
        operand = site.operands[index]
        result = pick(operand, result)  # a NaN passes through only from the right
        if may_be_nan(index):
            result = op.where(op.isnan(operand), operand, result)
    return result


def _divide(site: Import) -> Expr | None:
    """A CPU traps on whole numbers divided by 0, which here give 0, and on the lowest over -1."""
    remainder = op.mod if site.setting("fmod") else op.floor_mod
    divide = remainder if site.node.op_type == "Mod" else op.divide
    (a, b), known = site.operands, site.literal(1)
    if "float" in site.dtype():
        return _floored_remainder(site) if divide is op.floor_mod else None
    if known is not None and not np.isin(known, (0, -1)).any():
        return divide(a, b)
    zero, one = site.scalar(0), site.scalar(1)
    traps = op.equal(b, zero)
    otherwise = zero
    if not site.dtype().startswith("u"):
        traps = op.logical_or(traps, op.equal(b, site.scalar(-1)))
        otherwise = op.multiply(a, b) if divide is op.divide else zero
    return op.where(traps, otherwise, divide(a, op.where(traps, one, b)))


def _floored_remainder(site: Import) -> Expr:
    """From the exact remainder. TVM's `a - floor(a / b) * b` rounds, and fails on infinities."""
    (a, b), zero = site.operands, site.scalar(0)
    rest, negative = op.mod(a, b), op.less(b, zero)
    moved = op.where(op.logical_xor(op.less(rest, zero), negative), op.add(rest, b), rest)
    return op.where(op.equal(rest, zero), op.where(negative, site.scalar(-0.0), zero), moved)


def _division_bounds(site: Site, x: list[Interval]) -> Interval | None:
    floats = "float" in site.dtype()
    if site.node.op_type == "Div":
        return intervals.ratio(*x) if floats else intervals.quotient(*x)
    return None if floats else intervals.remainder(x[0], x[1], bool(site.setting("fmod")))


def _division_domain(site: Site, x: list[Interval]) -> Limits:
    """The lowest integer over -1 ends the reference's process."""
    whole, traps = numbers_of(site.dtype()), Interval(-1, -1).within(x[1])
    return {} if "float" in site.dtype() else {0: Interval(whole.low + traps, whole.high), 1: None}


def _divided(a: Size, b: Size) -> Size:
    """Rounding towards zero, as ONNX does."""
    exact = quotient(a, b)
    if exact is None and (bounds(a)[0] < 0 or not isinstance(b, int) or b < 1):
        raise Undecided(f"{a} divided by {b}")
    return a // b if exact is None else exact


def _equal(a: Size, b: Size) -> bool:
    if a == b or surely(a + 1, b) or surely(b + 1, a):
        return bool(a == b)
    raise Undecided(f"whether {a} is {b}")


def _product_bounds(site: Site, x: list[Interval]) -> Interval:
    squares = site.input(0) == site.input(1)
    return intervals.power(x[0], Interval(2, 2)) if squares else intervals.product(*x)


def floats_only(site: Site, x: list[Interval]) -> Limits:
    """The domain of an operator under which integers soon overflow."""
    return {} if "float" in site.dtype() else dict.fromkeys(range(len(x)))


def _power(site: Import) -> Expr | None:
    """TVM's takes only floats of one type, and prints a warning for every cube."""
    base, known = site.operands[0], site.literal(1)
    whole = int(known) if known is not None and known.ndim == 0 and known in (2, 3) else None
    if "float" in site.dtype() and site.dtype(1) == site.dtype() and whole != 3:
        return None
    if whole:  # exact for large integers too
        return functools.reduce(op.multiply, [base] * whole)
    wide = (cast(site.operands[at], site.dtype(at), "float64") for at in range(2))
    return cast(op.power(*wide), "float64", site.dtype())


def _shift(site: Import) -> Expr:
    """LLVM leaves a shift by the type's width or more undefined."""
    (value, count), bits = site.operands, 8 * np.dtype(site.dtype()).itemsize
    inside = op.logical_and(
        op.greater_equal(count, site.scalar(0)), op.less(count, site.scalar(bits))
    )
    shift = op.left_shift if site.setting("direction") == b"LEFT" else op.right_shift
    last = op.where(inside, count, site.scalar(bits - 1))
    return op.where(inside, shift(value, last), shift(shift(value, last), site.scalar(1)))


def _is_infinite(site: Import) -> Expr:
    signs = {"detect_negative": -np.inf, "detect_positive": np.inf}
    tests = [op.equal(site.operands[0], site.scalar(signs[s])) for s in signs if site.setting(s, 1)]
    return functools.reduce(op.logical_or, tests) if tests else filled(site.shape(), 0, "bool")


def _sign(site: Import) -> Expr:
    x = site.operands[0]
    return op.where(op.isnan(x), x, op.sign(x)) if "float" in site.dtype() else op.sign(x)


def _cast(site: Import) -> Expr | None:
    """What does not fit becomes the lowest integer, as on x86. To LLVM it would be anything.

    T5 casts the logarithm of zero, and then drops the result.
    """
    if site.dtype() != "float32" or site.result_dtype not in ("int32", "int64"):
        return None
    lowest = float(np.iinfo(site.result_dtype).min)
    fits = op.less(op.abs(site.operands[0]), site.scalar(-lowest))
    return op.astype(op.where(fits, site.operands[0], site.scalar(lowest)), site.result_dtype)


def _same_bits(site: Import) -> Expr:
    site.require(site.result_dtype != "bool", "not every byte is true or false")
    bits = cast(site.operands[0], site.dtype(), site.dtype().replace("bool", "uint8"))
    return site.compute(lambda at, x: tirx.reinterpret(site.result_dtype, x(*at)), bits)


def _cast_bounds(site: Site, x: list[Interval]) -> Interval:
    if site.result_dtype == "bool":
        return intervals.truth(x[0])
    if "float" not in site.dtype() or "float" in site.result_dtype:
        return x[0]
    exact = x[0].low == x[0].high and x[0].low in (0, 1)  # as a mask is
    return x[0] if exact else rising(np.trunc)(intervals.product(x[0], _SLOP))


def _cast_domain(site: Site, x: list[Interval]) -> Limits:
    if "float" not in site.dtype() or "int" not in site.result_dtype:
        return {}
    whole = numbers_of(site.result_dtype)
    return {0: Interval(whole.low * 0.999, whole.high * 0.999) if whole.high > 255 else whole}


def _where_bounds(site: Site, x: list[Interval]) -> Interval:
    if x[0].low == x[0].high:
        return x[1] if x[0].low else x[2]
    test = site.model.producer(site.input(0))
    replaces_nan = test and test.op_type == "IsNaN" and test.input[0] == site.input(2)
    return hull([x[1], replace(x[2], nan=False) if replaces_nan else x[2]])


def _extremes(name: str, pick: Callable[..., Any], ufunc: np.ufunc, traits: Trait) -> Operator:
    return elementwise(
        name,
        Trait.EXACT | traits,
        functools.partial(intervals.extreme, pick),
        on_sizes=greatest if pick is max else least,
        on_floats=lambda *values: functools.reduce(ufunc, values),
        relax=_extreme,
    )


def _rounding(name: str, ufunc: np.ufunc) -> Operator:
    return elementwise(name, Trait.EXACT | Trait.STEP, rising(ufunc), on_floats=ufunc)


_division = functools.partial(
    elementwise, bounds=_division_bounds, domain=_division_domain, relax=_divide
)
_COMPARISONS = {"Equal": _equal, "Less": operator.lt, "LessOrEqual": operator.le}
_COMPARISONS |= {"Greater": operator.gt, "GreaterOrEqual": operator.ge}

OPERATORS = [
    elementwise("Add", between=intervals.total, on_sizes=operator.add, on_floats=np.add),
    elementwise("Sum", between=intervals.total, relax=_sum),
    elementwise("Mean", Trait.STAYS_FINITE, relax=_sum),
    elementwise(
        "Sub",
        between=lambda a, b: intervals.total(a, intervals.negative(b)),
        on_sizes=operator.sub,
        on_floats=np.subtract,
    ),
    elementwise("Mul", bounds=_product_bounds, on_sizes=operator.mul, on_floats=np.multiply),
    _division("Div", Trait.MAY_BE_INFINITE, on_sizes=_divided, on_floats=np.divide),
    _division("Mod", Trait.STEP, on_sizes=lambda a, b: a - _divided(a, b) * b),
    elementwise("Pow", Trait.MAY_BE_INFINITE, intervals.power, domain=floats_only, relax=_power),
    elementwise(
        "Reciprocal",
        Trait.MAY_BE_INFINITE,
        functools.partial(intervals.ratio, Interval(1, 1)),
        on_floats=np.reciprocal,
    ),
    elementwise("Sqrt", between=rising(np.sqrt, 0), on_floats=np.sqrt),
    elementwise("Exp", Trait.MAY_BE_INFINITE | Trait.ENDS_MASK, rising(np.exp)),
    elementwise("Log", Trait.MAY_BE_INFINITE, rising(np.log, 0)),
    elementwise("Cos Sin", Trait.STAYS_FINITE),
    elementwise("Acos Acosh Asin Asinh Atan Atanh Cosh Sinh Tan"),
    elementwise("Abs", Trait.EXACT, intervals.absolute, on_sizes=lambda a: a if a >= 0 else -a),
    elementwise(
        "Neg", Trait.EXACT, intervals.negative, on_sizes=operator.neg, on_floats=np.negative
    ),
    elementwise("Sign", Trait.EXACT | Trait.STEP, lambda x: Interval(-1, 1, x.nan), relax=_sign),
    _rounding("Ceil", np.ceil),
    _rounding("Floor", np.floor),
    _rounding("Round", np.rint),
    _extremes("Max", max, np.maximum, Trait.ENDS_MASK),
    _extremes("Min", min, np.minimum, Trait.NONE),
    elementwise(
        "Clip",
        Trait.EXACT | Trait.ENDS_MASK | Trait.SATURATES,
        bounds=_clip_bounds,
        domain=lambda site, x: {1: None, 2: None},
        relax=_clip,
    ),
    *(
        elementwise(name, between=functools.partial(intervals.compared, test), on_sizes=test)
        for name, test in _COMPARISONS.items()
    ),
    elementwise("IsNaN", Trait.FINDS_NAN),
    elementwise("IsInf", Trait.FINDS_NAN, relax=_is_infinite),
    elementwise("And", between=functools.partial(intervals.extreme, min)),
    elementwise("Or", between=functools.partial(intervals.extreme, max)),
    elementwise("Not", between=lambda x: Interval(1 - x.high, 1 - x.low)),
    elementwise("Xor"),
    elementwise("BitwiseAnd", between=intervals.masked),
    elementwise("BitwiseOr BitwiseXor", between=intervals.bits),
    elementwise("BitwiseNot", Trait.MAY_WRAP),
    elementwise("BitShift", Trait.MAY_WRAP, relax=_shift),
    elementwise(
        "Where",
        Trait.SELECTS,
        copies=slice(1, 3),
        bounds=_where_bounds,
        on_sizes=lambda condition, a, b: a if condition else b,
    ),
    elementwise(
        "Cast",
        Trait.MAY_BE_INFINITE | Trait.KEEPS_HALF,
        on_sizes=lambda size: size,
        on_floats=np.asarray,
        bounds=_cast_bounds,
        domain=_cast_domain,
        relax=_cast,
    ),
    Operator("BitCast", Trait.KEEPS_HALF, relax=_same_bits, any_size=True),
    Operator("CastLike", Trait.KEEPS_HALF),
]
