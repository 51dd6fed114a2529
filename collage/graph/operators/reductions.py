"""Along whole axes. TVM's reductions skip the work around a sum over no axes, and fail on none."""

import functools
import math
import operator
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from collage.graph import dependence
from collage.graph.intervals import Interval, numbers_of, of_size, product
from collage.graph.operators import Limits, Operator, Requirement, Shape, Trait
from collage.graph.operators.elementwise import floats_only
from collage.graph.relax import Expr, Import, cast, counting, filled, op
from collage.graph.site import Site
from collage.graph.sizes import Dim, Size

Over = Callable[..., Expr]
"""Applies a Relax reduction to a value, over the node's axes."""

_EXACT_SUM = 2**52  # ONNX Runtime adds integers up as doubles


def _axes(site: Site) -> list[int]:
    rank = len(site.shape())
    every = () if site.setting("noop_with_empty_axes") else range(rank)
    return sorted({axis % rank for axis in site.numbers(1, "axes") or every})


def _reduce(form: Callable[[Over, Expr], Expr], empty: float, floats: bool, site: Import) -> Expr:
    """`empty` is its value for no terms. With `floats`, integers are converted first."""
    own = site.dtype()
    if 0 in site.shape():
        return filled(site.result_shape, _nearest(empty, own), own)
    axes = _axes(site)

    def over(reduction: Over, x: Expr, keep: bool = False) -> Expr:
        return reduction(x, axes, keep or bool(site.setting("keepdims", 1))) if axes else x

    dtype = "float64" if floats and "float" not in own else "uint8" if own == "bool" else own
    return cast(form(over, cast(site.operands[0], own, dtype)), dtype, own)


def _log_sum_exp(over: Over, x: Expr) -> Expr:
    peak = over(op.max, x, keep=True)
    peak = op.where(op.isfinite(peak), peak, op.zeros_like(peak))
    total = op.add(op.log(over(op.sum, op.exp(op.subtract(x, peak)), keep=True)), peak)
    return over(lambda x, axes, keep: x if keep else op.squeeze(x, axes), total)


def _nearest(value: float, dtype: str) -> float:
    """What stands for an infinity in a type that has none."""
    if "float" in dtype or np.isfinite(value):
        return value
    if dtype == "bool":
        return value > 0
    return np.iinfo(dtype).max if value > 0 else np.iinfo(dtype).min


def never_empty(site: Site) -> bool:
    """That it reduces one element at least, wherever it has an output."""
    kept = [size for size in site.result_shape if isinstance(size, Dim)]
    for size in (size for size in site.shape() if isinstance(size, Dim)):
        if size in kept:
            kept.remove(size)
        else:
            site.assume(1, size)
    return True


def _running(site: Import) -> Expr:
    (axis,), x = site.numbers(1), site.operands[0]
    scan = op.cumsum if site.node.op_type == "CumSum" else op.cumprod

    def turned(value: Expr) -> Expr:
        return op.flip(value, axis) if site.setting("reverse") else value

    return turned(scan(turned(x), axis, exclusive=bool(site.setting("exclusive"))))


def _hardmax(site: Import) -> Expr:
    shape = site.shape()
    axis = site.setting("axis", 1 if site.opset < 13 else -1) % len(shape)
    end = len(shape) if site.opset < 13 else axis + 1
    rows = [math.prod(part) for part in (shape[:axis], shape[axis:end], shape[end:])]
    best = op.argmax(op.reshape(site.operands[0], rows), 1, keepdims=True)
    hit = op.equal(best, op.reshape(counting(0, rows[1]), (rows[1], 1)))
    return op.reshape(op.astype(hit, site.dtype()), shape)


def top_count(site: Site) -> Size:
    """The `k` of a `TopK`."""
    count: Size = np.ravel(site.numbers(1, "k")).tolist()[0]
    return count


def _top_types(site: Site) -> list[tuple[str, Shape]]:
    shape = list(site.shape())
    shape[site.setting("axis", -1)] = top_count(site)
    return [(site.dtype(), shape), ("int64", shape)]


def _enough(site: Site) -> Iterator[Requirement]:
    yield np.less_equal, top_count(site), site.shape()[site.setting("axis", -1)]


def axis_sizes(site: Site) -> list[Interval]:
    """The bounds of the first input's sizes. An unknown rank counts as one axis of any size."""
    shape = site.model.spec(site.input(0)).shape
    return [Interval(0, numbers_of("int64").high)] if shape is None else list(map(of_size, shape))


def _terms(site: Site) -> Interval:
    """How many elements of the first input go into one of the result."""
    axes, known = axis_sizes(site), site.model.spec(site.input(0)).shape is not None
    chosen = site.constant_at(1) if site.input(1) else site.setting("axes")
    if known and chosen is not None and np.size(chosen) and site.node.op_type != "TopK":
        axes = [axes[axis] for axis in np.ravel(chosen)]
    return Interval(math.prod(axis.low for axis in axes), math.prod(axis.high for axis in axes))


def among_terms(site: Site, x: list[Interval]) -> Interval | None:
    return x[0] if _terms(site).low else None


def _mean_bounds(site: Site, x: list[Interval]) -> Interval | None:
    return replace(x[0], nan=not x[0].finite) if _terms(site).low else None


def _sum_bounds(site: Site, x: list[Interval]) -> Interval | None:
    return None if "float" in site.dtype() else product(x[0], Interval(0, _terms(site).high))


def _sum_domain(site: Site, x: list[Interval]) -> Limits:
    if "float" in site.dtype() or (shape := site.model.spec(site.input(0)).shape) is None:
        return {}
    count = math.prod(size if isinstance(size, int) else 4096 for size in shape)
    most = min(numbers_of(site.dtype()).high, _EXACT_SUM) // max(count, 1)
    return {0: Interval(-most, most)}


def _place(site: Site, x: list[Interval]) -> Interval:
    axes, axis = axis_sizes(site), site.setting("axis", -1 if site.node.op_type == "TopK" else 0)
    return Interval(0, max(axes[axis % len(axes)].high - 1, 0))


def _reduction(
    name: str,
    form: Callable[[Over, Expr], Expr],
    traits: Trait,
    empty: float = 0,
    floats: bool = False,
    **facets: Any,
) -> Operator:
    domain = _sum_domain if Trait.SUM in traits else None if Trait.PICKS in traits else floats_only
    facets = {"any_size": never_empty if Trait.PICKS in traits else True, "domain": domain} | facets
    facets["along"] = dependence.except_for(_axes)
    relax = functools.partial(_reduce, form, empty, floats)
    return Operator(f"Reduce{name}", traits | Trait.REDUCES, settings=(1,), relax=relax, **facets)


def _squares(over: Over, x: Expr) -> Expr:
    return over(op.sum, op.multiply(x, x))


_GROWS = Trait.STAYS_FINITE | Trait.MAY_WRAP
_WRAPS, _PICKS = Trait.MAY_WRAP, Trait.PICKS

OPERATORS = [
    _reduction(
        "Sum", lambda over, x: over(op.sum, x), Trait.SUM | Trait.STAYS_FINITE, bounds=_sum_bounds
    ),
    _reduction(
        "Mean",
        lambda over, x: over(op.mean, x),
        Trait.SUM,
        floats=True,
        bounds=_mean_bounds,
        any_size=never_empty,
    ),
    _reduction("L1", lambda over, x: over(op.sum, op.abs(x)), Trait.SUM | _GROWS),
    _reduction("L2", lambda over, x: op.sqrt(_squares(over, x)), _GROWS, floats=True),
    _reduction("SumSquare", _squares, _GROWS),
    _reduction("Prod", lambda over, x: over(op.prod, x), _WRAPS, 1, on_sizes=operator.mul),
    _reduction("LogSum", lambda over, x: op.log(over(op.sum, x)), _WRAPS, -np.inf, True),
    _reduction("LogSumExp", _log_sum_exp, _WRAPS, -np.inf, True, any_size=never_empty),
    _reduction("Max", lambda over, x: over(op.max, x), _PICKS, -np.inf, bounds=among_terms),
    _reduction("Min", lambda over, x: over(op.min, x), _PICKS, np.inf, bounds=among_terms),
    Operator(
        "ArgMax ArgMin", _PICKS, along=dependence.one_axis(0), bounds=_place, any_size=never_empty
    ),
    Operator("Hardmax", _PICKS | Trait.STEP, relax=_hardmax, any_size=True),
    Operator(
        "TopK",
        _PICKS,
        settings=(1,),
        extents=1,
        types=_top_types,
        requires=_enough,
        along=dependence.one_axis(-1),
        bounds=lambda *given: [among_terms(*given), _place(*given)],
    ),
    Operator(
        "CumSum",
        Trait.STAYS_FINITE,
        settings=(1,),
        along=dependence.except_for(lambda site: site.numbers(1)),
        bounds=_sum_bounds,
        relax=_running,
        any_size=True,
    ),
    Operator(
        "CumProd",
        _WRAPS,
        settings=(1,),
        along=dependence.except_for(lambda site: site.numbers(1)),
        domain=floats_only,
        relax=_running,
        any_size=True,
    ),
]
