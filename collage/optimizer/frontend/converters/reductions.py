"""The `Reduce` operators. TVM's skip the work around a sum over no axes, and fail on no terms."""

from collections.abc import Callable

import numpy as np

from collage.graph.graph import Expr
from collage.optimizer.frontend.converters.site import Converter, Site, cast, filled, op

Reduce = Callable[[Callable[..., Expr], Expr], Expr]
"""Applies a Relax reduction to a value, over the node's axes."""

_FORMS: dict[str, Callable[[Reduce, Expr], Expr]] = {
    "ReduceL1": lambda over, x: over(op.sum, op.abs(x)),
    "ReduceL2": lambda over, x: op.sqrt(over(op.sum, op.multiply(x, x))),
    "ReduceLogSum": lambda over, x: op.log(over(op.sum, x)),
    "ReduceMax": lambda over, x: over(op.max, x),
    "ReduceMean": lambda over, x: over(op.mean, x),
    "ReduceMin": lambda over, x: over(op.min, x),
    "ReduceProd": lambda over, x: over(op.prod, x),
    "ReduceSum": lambda over, x: over(op.sum, x),
    "ReduceSumSquare": lambda over, x: over(op.sum, op.multiply(x, x)),
}
_NEED_FLOATS = {"ReduceL2", "ReduceLogSum", "ReduceLogSumExp", "ReduceMean"}
_OF_NOTHING = {"ReduceLogSum": -np.inf, "ReduceLogSumExp": -np.inf, "ReduceProd": 1}
_OF_NOTHING |= {"ReduceMax": -np.inf, "ReduceMin": np.inf}


def _reduce(site: Site) -> Expr:
    kind, keeps = site.node.op_type, bool(site.setting("keepdims", 1))
    if 0 in site.shape:
        return filled(site.result_shape, _nearest(_OF_NOTHING.get(kind, 0), site.dtype), site.dtype)
    axes = site.numbers(1, "axes")
    if not axes and not site.setting("noop_with_empty_axes"):
        axes = list(range(len(site.shape)))
    axes = sorted({axis % len(site.shape) for axis in axes or ()})

    def over(reduction: Callable[..., Expr], x: Expr, keepdims: bool = keeps) -> Expr:
        return reduction(x, axes, keepdims) if axes else x

    dtype = "uint8" if site.dtype == "bool" else site.dtype
    if kind in _NEED_FLOATS and "float" not in dtype:
        dtype = "float64"
    x = cast(site.inputs[0], site.dtype, dtype)
    if kind != "ReduceLogSumExp":
        return cast(_FORMS[kind](over, x), dtype, site.dtype)
    peak = over(op.max, x, True)
    peak = op.where(op.isfinite(peak), peak, op.zeros_like(peak))
    total = op.add(op.log(over(op.sum, op.exp(op.subtract(x, peak)), True)), peak)
    return cast(op.reshape(total, site.result_shape), dtype, site.dtype)


def _nearest(value: float, dtype: str) -> float:
    """What stands for an infinity in a type that has none."""
    if "float" in dtype or np.isfinite(value):
        return value
    if dtype == "bool":
        return value > 0
    return np.iinfo(dtype).max if value > 0 else np.iinfo(dtype).min


CONVERTERS: dict[str, Converter] = dict.fromkeys([*_FORMS, "ReduceLogSumExp"], _reduce)
