"""Writing the ordinary nodes that take the place of one node."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper

from collage.graph.model import Model, attributes
from collage.optimizer.frontend.clean.names import fresh
from collage.optimizer.frontend.shapes.arithmetic import plainest


class Unusual(Exception):
    """The node has a form that is left to an engine."""


class Rewrite:
    """`names` are those in use, and gains the new ones."""

    def __init__(self, node: onnx.NodeProto, model: Model, names: set[str]) -> None:
        self.node, self.model, self.settings = node, model, attributes(node)
        self._names = names
        self._nodes: list[onnx.NodeProto] = []

    @property
    def opset(self) -> int:
        return self.model.opsets.get("", 0)

    def input(self, index: int) -> str:
        return str(self.node.input[index]) if index < len(self.node.input) else ""

    def shape(self, value: str) -> tuple[Any, ...]:
        """Of a value that the model has already."""
        return self.model.spec(value).dims

    def only(self, *known: str, **at_default: Any) -> None:
        """Refuse a node that has any other attribute, or one of the last at another value."""
        for name in sorted(self.settings.keys() - set(known)):
            if name not in at_default or self.settings[name] != at_default[name]:
                raise Unusual(f"its attribute {name!r} is not supported")

    def several(
        self, kind: str, inputs: Sequence[str], count: int, domain: str, **settings: Any
    ) -> list[str]:
        """An operator with that many outputs."""
        outputs = [self._fresh(kind) for _ in range(count)]
        self._nodes.append(
            helper.make_node(kind, inputs, outputs, outputs[0], None, domain, **settings)
        )
        return outputs

    def reshape(self, value: str, shape: Sequence[Any]) -> str:
        return self.op("Reshape", value, self.sizes(shape))

    def slice(self, value: str, axis: int, start: Any, end: Any, step: int = 1) -> str:
        return self.op("Slice", value, *(self.sizes([n]) for n in (start, end, axis, step)))

    def counting(self, count: Any) -> str:
        return self.op("Range", *map(self.sizes, (0, count, 1)))

    def rows(self, table: str, index: str, dtype: str) -> str:
        """An index below zero is an error here, where `Gather` would count from the end."""
        outside, below = self.constant(self.shape(table)[0], dtype), self.constant(0, dtype)
        return self.op(
            "Gather", table, self.op("Where", self.op("Less", index, below), outside, index)
        )

    def op(self, kind: str, *inputs: str, label: str = "", **settings: Any) -> str:
        name = self._fresh(label or kind)
        self._nodes.append(helper.make_node(kind, inputs, [name], name, **settings))
        return name

    def along(self, kind: str, value: str, axis: int, **settings: Any) -> str:
        """An operator whose axes became an input in some opset."""
        if self.opset >= (13 if kind in ("ReduceSum", "Squeeze", "Unsqueeze") else 18):
            return self.op(kind, value, self.constant([axis], "int64"), **settings)
        return self.op(kind, value, axes=[axis], **settings)

    def cast(self, value: str, dtype: str) -> str:
        if self.model.spec(value).dtype == dtype:
            return value
        return self.op("Cast", value, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def constant(self, value: Any, dtype: str = "float32") -> str:
        self.model.constants[name := self._fresh("constant")] = np.array(value, dtype)
        return name

    def sizes(self, sizes: Any) -> str:
        """A constant but for the symbols in it."""
        if (array := plainest(np.array(sizes, object), "int64")).dtype != object:
            return self.constant(array, "int64")
        for name, other in self.model.sized.items():  # so that equal nodes are seen to be
            if other.tolist() == array.tolist() and self.model.spec(name).dtype == "int64":
                return name
        self.model.sized[name := self._fresh("sizes")] = array
        self.model.set_shape(name, onnx.TensorProto.INT64, array.shape)
        return name

    def giving(self, *results: str) -> list[onnx.NodeProto]:
        """The nodes, with these as the outputs. What makes the first takes the old node's name."""
        for index, (result, output) in enumerate(zip(results, self.node.output, strict=True)):
            if not output and index:
                continue
            if all(result not in node.output for node in self._nodes):
                result = self.op("Identity", result)
            for node in self._nodes:
                if result in node.output and not index:
                    node.name = self.node.name
                for names in (node.input, node.output):
                    names[:] = [output or name if name == result else name for name in names]
        return self._nodes

    def _fresh(self, word: str) -> str:
        return fresh(f"{self.node.name}/{word}", self._names)
