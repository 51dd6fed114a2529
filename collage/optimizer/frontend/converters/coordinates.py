"""Vectors of float32 coordinates: NumPy's where their length is fixed, and else a kernel's.

The same formulas then serve both, with the same rounding.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from collage.graph.graph import Expr, in_tir
from collage.optimizer.frontend.converters.site import Site, op
from collage.optimizer.frontend.converters.symbolic import counting

_OPERATORS: dict[np.ufunc, Callable[..., Expr]] = {
    np.absolute: op.abs,
    np.add: op.add,
    np.bitwise_and: op.logical_and,
    np.ceil: op.ceil,
    np.divide: op.divide,
    np.floor: op.floor,
    np.greater: op.greater,
    np.greater_equal: op.greater_equal,
    np.less: op.less,
    np.less_equal: op.less_equal,
    np.maximum: op.maximum,
    np.minimum: op.minimum,
    np.multiply: op.multiply,
    np.not_equal: op.not_equal,
    np.subtract: op.subtract,
}


class Computed(np.lib.mixins.NDArrayOperatorsMixin):
    """A vector that the kernel computes on each call."""

    def __init__(self, site: Site, value: Expr) -> None:
        self.site, self.value = site, value

    def __array_ufunc__(self, function: np.ufunc, method: str, *operands: Any) -> "Computed":
        return self.apply(_OPERATORS[function], *operands)

    def apply(self, operator: Callable[..., Expr], *operands: Any) -> "Computed":
        return Computed(self.site, operator(*map(self._operand, operands)))

    def _operand(self, item: Any) -> Expr:
        # A number is a weight, since TVM turns division by a constant into multiplication.
        if isinstance(item, Computed):
            return item.value
        return self.site.weight(np.array(item, np.float32).reshape(-1))


def numbers(site: Site, count: Any) -> Any:
    """From 0 up to `count`."""
    if isinstance(count, int):
        return np.arange(count, dtype=np.float32)
    return Computed(site, op.astype(counting(0, count, 1), "float32"))


def number(site: Site, size: Any) -> Any:
    if isinstance(size, int):
        return np.float32(size)
    return Computed(site, op.astype(counting(size, 1, 1), "float32"))


def where(condition: Any, yes: Any, no: Any) -> Any:
    if isinstance(condition, Computed):
        return condition.apply(op.where, condition, yes, no)
    return np.where(condition, yes, no) if np.ndim(condition) else yes if condition else no


def tensor(site: Site, vector: Any, dtype: str, axis: int | None = None) -> Expr:
    """With `axis`, in a shape that broadcasts against the result along it."""
    if not isinstance(vector, Computed):
        table = vector.astype(dtype)
        return site.weight(table) if axis is None else site.along(axis, table)
    value = vector.value if dtype == "float32" else op.astype(vector.value, dtype)
    ones = [] if axis is None else [1] * (len(site.result_shape) - axis - 1)
    return op.reshape(value, in_tir([site.result_shape[-1 - len(ones)], *ones])) if ones else value
