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
    from tvm.relax import BlockBuilder, Expr, Var
else:
    BlockBuilder = Expr = Var = object


class _Lazy:
    def __init__(self, module: str) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        return getattr(importlib.import_module(self._module), name)


op, te, tirx, _relax = (_Lazy(f"tvm.{name}") for name in ("relax.op", "te", "tirx", "relax"))


class Import(Site):
    """One node to import, with its `operands` in Relax. `weight` adds one that is worked out."""

    def __init__(
        self,
        node: onnx.NodeProto,
        model: Model,
        operands: Sequence[Expr],
        weight: Callable[[np.ndarray], Var],
        builder: BlockBuilder,
    ) -> None:
        super().__init__(node, model)
        self.operands, self.weight, self._builder = operands, weight, builder

    def fitted(self, index: int, shape: Sequence[Size]) -> Expr:
        """An operand that is valid only if it has this shape, which is then assumed."""
        if (own := self.shape(index)) == tuple(shape):
            return self.operands[index]
        for pair in zip(own, shape, strict=True):
            self.equate(*pair)
        return self.compute(lambda at, x: x(*at), self.operands[index], shape=shape)

    def compute(
        self,
        element: Callable[..., Expr],
        *operands: Expr,
        shape: Sequence[Size] | None = None,
        sizes: Sequence[Size] = (),
    ) -> Expr:
        """A tensor in TIR, of the result's shape. `element` gets a place, the operands and `sizes`.

        It must take any size that varies from those, and not from the model.
        """
        whole = [*(self.result_shape if shape is None else shape)]

        def tensor(numbers: Sequence[Expr], *tensors: Expr) -> Expr:
            extents, others = numbers[: len(whole)], numbers[len(whole) :]
            return te.compute(extents, lambda *at: element(at, *tensors, *others), "element")

        numbers = _relax.ShapeExpr([*map(expression, [*whole, *sizes])])
        return self._builder.emit_te(tensor, numbers, *map(self._builder.emit, operands))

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
    if step < 0:  # TVM miscounts such a range
        return op.subtract(counting(start), counting(0, count, -step))
    return op.arange(*map(expression, (start, start + count * step, step)), "int64")


def of_sizes(array: np.ndarray, dtype: str) -> Expr:
    """A small tensor whose elements are sizes."""
    parts = [counting(size) for size in array.flat]
    flat = op.concat(parts) if len(parts) > 1 else parts[0]
    return cast(op.reshape(flat, array.shape), "int64", dtype)
