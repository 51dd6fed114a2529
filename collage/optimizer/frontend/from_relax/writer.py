"""A model that is being written, and one Relax call to add to it."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import helper
from tvm import relax, tirx

from collage.errors import ModelError
from collage.graph.graph import Expr, dtype_of
from collage.graph.model import RELAX_DOMAIN, Model
from collage.runtime.spec import NATIVE_DTYPES

_OPSET, _IR_VERSION = 20, 9

Value = Any
"""A tensor's name, a tuple of values, or a Relax literal such as a number or a shape."""


class Writer:
    def __init__(self) -> None:
        self.model = Model([], [], [], {}, {}, {"": _OPSET}, _IR_VERSION)
        self._taken: set[str] = set()
        self._counts: dict[str, int] = {}
        self.scope = ""
        """The name of the variable that is being bound."""

    def fresh(self, wanted: str) -> str:
        name = wanted
        while name in self._taken:
            self._counts[wanted] = self._counts.get(wanted, 0) + 1
            name = f"{wanted}_{self._counts[wanted]}"
        self._taken.add(name)
        return name

    def node(
        self, kind: str, inputs: Iterable[str], count: int, domain: str = "", **attributes: Any
    ) -> list[str]:
        outputs = [self.fresh(f"{self.scope}/value") for _ in range(count)]
        node = helper.make_node(kind, list(inputs), outputs, domain=domain, **attributes)
        self.model.nodes.append(node)
        return outputs

    def own(
        self, kind: str, inputs: Iterable[str], types: Sequence[relax.Type], **more: Any
    ) -> list[str]:
        """A node that only Collage knows, with outputs of these Relax types."""
        self.model.opsets[RELAX_DOMAIN] = 1
        outputs = self.node(kind, inputs, len(types), RELAX_DOMAIN, **more)
        for name, relax_type in zip(outputs, types, strict=True):
            self.declare(name, relax_type)
        return outputs

    def constant(self, value: object, dtype: str | None = None) -> str:
        name = self.fresh(f"{self.scope}/constant")
        self.model.constants[name] = np.asarray(value, dtype)
        return name

    def declare(self, name: str, relax_type: relax.Type) -> None:
        if not is_fixed(relax_type):
            raise ModelError(
                f"The variable {self.scope!r} holds {relax_type}, and Collage needs tensors whose "
                "shapes follow from the inputs' shapes. Give it such a type, or compute it outside."
            )
        self.model.set_shape(name, element(relax_type.dtype.dtype), map(int, relax_type.shape))


@dataclass(frozen=True)
class RelaxCall:
    """One call of an operator, all of whose tensors have fixed shapes."""

    writer: Writer
    expr: Expr
    args: Sequence[Value]

    @property
    def attrs(self) -> Any:
        return self.expr.attrs

    @property
    def result_shape(self) -> tuple[int, ...]:
        return tuple(map(int, self.expr.ty.shape))

    @property
    def result_dtype(self) -> str:
        return dtype_of(self.expr)

    def shape(self, index: int = 0) -> tuple[int, ...]:
        return tuple(map(int, self.expr.args[index].ty.shape))

    def dtype(self, index: int = 0) -> str:
        return dtype_of(self.expr.args[index])

    def op(self, kind: str, *inputs: str, **attributes: Any) -> str:
        return self.writer.node(kind, inputs, 1, **attributes)[0]

    def scalar(self, value: float) -> str:
        """Of the first argument's type."""
        return self.writer.constant(value, self.dtype())

    def integers(self, values: object) -> str:
        return self.writer.constant(values, "int64")

    def reshape(self, value: str, shape: Iterable[int]) -> str:
        shape = list(shape)
        return self.op("Reshape", value, self.integers(shape), allowzero=int(0 in shape))

    def expand(self, value: str, shape: Iterable[int]) -> str:
        return self.op("Expand", value, self.integers(list(shape)))

    def cast(self, value: str, source: str, dtype: str) -> str:
        return value if source == dtype else self.op("Cast", value, to=element(dtype))

    def reduce(self, kind: str, value: str, axes: Iterable[int], keep: bool = True) -> str:
        listed = self.integers([int(axis) for axis in axes])
        return self.op(f"Reduce{kind}", value, listed, keepdims=int(keep))

    def require(self, condition: object) -> None:
        if not condition:
            raise NotImplementedError


Exporter = Callable[[RelaxCall], Value]
"""Writes a call as ONNX nodes. `NotImplementedError` keeps it as Relax, which no engine takes."""


def element(dtype: object) -> int:
    return int(helper.np_dtype_to_tensor_dtype(np.dtype(str(dtype))))


def is_fixed(kind: relax.Type) -> bool:
    return (
        isinstance(kind, relax.TensorType)
        and isinstance(kind.shape, relax.ShapeExpr)
        and all(isinstance(size, tirx.IntImm) for size in kind.shape)
        and kind.dtype is not None
        and str(kind.dtype.dtype) in NATIVE_DTYPES
    )


def leaves(kind: relax.Type) -> list[relax.Type]:
    """The types in a type, with tuples opened."""
    if isinstance(kind, relax.TupleType):
        return [leaf for field in kind.fields for leaf in leaves(field)]
    return [kind]


def nested(kind: relax.Type, items: Any, join: Callable[[list[Any]], Any] = tuple) -> Any:
    """Items from an iterator, one for each of a type's leaves, in that type's tuples."""
    if isinstance(kind, relax.TupleType):
        return join([nested(field, items, join) for field in kind.fields])
    return next(items)


def tensors(value: Value) -> list[str]:
    if isinstance(value, tuple):
        return [name for item in value for name in tensors(item)]
    return [value] if isinstance(value, str) else []


def producer(model: Model, name: str) -> onnx.NodeProto | None:
    return next((node for node in reversed(model.nodes) if name in node.output), None)
