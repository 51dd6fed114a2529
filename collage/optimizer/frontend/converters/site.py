"""What a converter is given, and small pieces of Relax that several of them need."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from tvm import relax

from collage.graph.graph import Expr, dtype_of, in_tir, shape_of
from collage.graph.model import Model, attributes

op = relax.op


@dataclass(frozen=True)
class Site:
    """One node to convert."""

    node: onnx.NodeProto
    model: Model
    inputs: list[Expr]
    weight: Callable[[np.ndarray], Expr]
    """Adds a weight that is worked out from the model's own."""

    def input(self, index: int) -> Expr:
        return self.inputs[index] if index < len(self.inputs) else None

    def setting(self, name: str, default: Any = None) -> Any:
        return attributes(self.node).get(name, default)

    def literal(self, index: int) -> np.ndarray | None:
        """An input's value, if it is part of the model's structure."""
        name = self.node.input[index] if self.input(index) is not None else ""
        known = name in self.model.constants and self.model.is_literal(name)
        return self.model.constants[name] if known else None

    def numbers(self, index: int, name: str) -> list[Any] | None:
        """A setting that early opsets give as an attribute, and later ones as an input."""
        if self.input(index) is None:
            value = self.setting(name)
        elif (value := self.literal(index)) is None:
            raise NotImplementedError(f"its input {name!r} is not a constant")
        return None if value is None else list(np.ravel(value).tolist())

    def wants(self, index: int) -> bool:
        """Whether the node has that optional output."""
        return any(self.node.output[index : index + 1])

    @property
    def opset(self) -> int:
        return self.model.opsets[""]

    @property
    def shape(self) -> tuple[int, ...]:
        """That of the first input."""
        return shape_of(self.inputs[0])

    @property
    def dtype(self) -> str:
        """That of the first input."""
        return dtype_of(self.inputs[0])

    @property
    def result_shape(self) -> tuple[int, ...]:
        return self.model.spec(self.node.output[0]).dims

    @property
    def result_dtype(self) -> str:
        return self.model.spec(self.node.output[0]).dtype

    def scalar(self, value: float) -> Expr:
        return relax.const(value, self.dtype)

    def per_channel(self, value: Expr) -> Expr:
        return op.reshape(value, (1, *shape_of(value), *[1] * (len(self.result_shape) - 2)))

    def along(self, axis: int, values: np.ndarray) -> Expr:
        """A table that broadcasts against the result along one axis."""
        return self.weight(values.reshape(-1, *[1] * (len(self.result_shape) - axis - 1)))


Converter = Callable[[Site], Expr | None]
"""Gives the node's output, or a list of them. None leaves the node to TVM's own converter.

`NotImplementedError` leaves it to an engine.
"""


def filled(shape: Sequence[int], value: float, dtype: str) -> Expr:
    return op.full(relax.ShapeExpr(in_tir(shape)), relax.const(value, dtype), dtype)


def cast(value: Expr, source: str, dtype: str) -> Expr:
    return value if source == dtype else op.astype(value, dtype)
