"""What an operator's import to Relax is written with. TVM is imported only once that is used."""

import importlib
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx

from collage.graph.model import Model
from collage.graph.site import Site
from collage.graph.sizes import Dim, Size

if TYPE_CHECKING:
    from tvm.relax import Expr, Var
else:
    Expr = Var = object


class _Lazy:
    def __init__(self, module: str) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        return getattr(importlib.import_module(self._module), name)


op, _relax = _Lazy("tvm.relax.op"), _Lazy("tvm.relax")


class Import(Site):
    """One node to import, with its `operands` in Relax. `weight` adds one that is worked out."""

    def __init__(
        self,
        node: onnx.NodeProto,
        model: Model,
        operands: Sequence[Expr],
        weight: Callable[[np.ndarray], Var],
    ) -> None:
        super().__init__(node, model)
        self.operands, self.weight = operands, weight

    def operand(self, index: int) -> Expr | None:
        return self.operands[index] if self.input(index) else None

    def literal(self, index: int) -> np.ndarray | None:
        """An input's value, if it is part of the model's structure."""
        value = self.constant_at(index)
        return value if value is not None and self.model.is_literal(self.input(index)) else None

    def scalar(self, value: float) -> Expr:
        """Of the first input's type."""
        return const(value, self.dtype())

    def per_channel(self, value: Expr) -> Expr:
        _, channels, *rest = self.result_shape
        return op.reshape(value, (1, channels, *[1] * len(rest)))

    def along(self, axis: int, values: np.ndarray) -> Expr:
        """A table that broadcasts against the result along one axis."""
        return self.weight(values.reshape(-1, *[1] * (len(self.result_shape) - axis - 1)))


def const(value: object, dtype: str = "float32") -> Expr:
    return _relax.const(value, dtype)


def expression(size: Size) -> Expr:
    return size.expression() if isinstance(size, Dim) else size


def filled(shape: Sequence[Size], value: float, dtype: str) -> Expr:
    return op.full(_relax.ShapeExpr(list(map(expression, shape))), const(value, dtype), dtype)


def cast(value: Expr, source: str, dtype: str) -> Expr:
    return value if source == dtype else op.astype(value, dtype)


def counting(start: Size, count: Size = 1, step: int = 1) -> Expr:
    """A vector of int64."""
    if isinstance(start, int) and isinstance(count, int):
        return const(start + step * np.arange(count), "int64")
    return op.arange(*map(expression, (start, start + count * step, step)), "int64")


def of_sizes(array: np.ndarray, dtype: str) -> Expr:
    """A small tensor whose elements are sizes."""
    parts = [counting(size) for size in array.flat]
    flat = op.concat(parts) if len(parts) > 1 else parts[0]
    return cast(op.reshape(flat, array.shape), "int64", dtype)
