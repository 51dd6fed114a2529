"""One node in its model, as operators' records and rewrite rules see it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper

from collage.graph.model import Model, attributes, renamed
from collage.graph.sizes import Size, Undecided, plainest, surely

UNKNOWN = (NotImplementedError, Undecided, LookupError, ValueError)
"""What reading a node raises if it is not valid, or not known. The reference says what is wrong."""


class Site:
    """A `value` is the position of one of the node's inputs, or any value's name."""

    def __init__(self, node: onnx.NodeProto, model: Model) -> None:
        self.node, self.model, self.settings = node, model, attributes(node)
        self.opset = model.opsets.get("", 0)
        self.assumed: list[Size] = []
        """The sizes that its kernel is right for only if none is below zero."""

    def input(self, index: int) -> str:
        """Empty for one that is left out."""
        return str(self.node.input[index]) if index < len(self.node.input) else ""

    def wants(self, index: int) -> bool:
        """Whether the node has that optional output."""
        return any(self.node.output[index : index + 1])

    def setting(self, name: str, default: Any = None) -> Any:
        return self.settings.get(name, default)

    def shape(self, value: int | str = 0) -> tuple[Any, ...]:
        spec = self.model.spec(self._name(value))
        if spec.shape is None or any(isinstance(size, str) for size in spec.shape):
            raise NotImplementedError(f"the shape of {spec.name!r} is not known")
        return spec.shape

    def dtype(self, value: int | str = 0) -> str:
        return self.model.spec(self._name(value)).dtype

    def constant_at(self, value: int | str) -> np.ndarray | None:
        return self.model.constants.get(self._name(value))

    def numbers(self, index: int, name: str = "", default: Any = None) -> Any:
        """As a list, an input that sizes alone decide, or the attribute that it once was."""
        if not self.input(index):
            return self.setting(name, default)
        if (value := self.model.known(self.input(index))) is None:
            raise NotImplementedError(f"its input {name or index!r} is not a constant")
        return np.ravel(value).tolist()

    @property
    def result_shape(self) -> tuple[Any, ...]:
        return self.shape(self.node.output[0])

    @property
    def result_dtype(self) -> str:
        return self.dtype(self.node.output[0])

    @property
    def varies(self) -> bool:
        """Whether any of its sizes is symbolic."""
        return bool(self.model.mentions([*self.node.input, *self.node.output]))

    def require(self, condition: object, otherwise: str = "it has an unusual form") -> None:
        if not condition:
            raise NotImplementedError(otherwise)

    def assume(self, a: Size, b: Size) -> bool:
        """That `a <= b`. Where that is not sure, each call is checked before the kernel runs."""
        if not surely(a, b):
            self.require(not surely(b + 1, a), f"it needs {a} to be at most {b}")
            self.assumed.append(b - a)
        return True

    def equate(self, a: Size, b: Size) -> bool:
        return self.assume(a, b) and self.assume(b, a)

    def only(self, *known: str, **at_default: object) -> None:
        """Refuse a node that has any other attribute, or one of the last at another value."""
        for name in sorted(self.settings.keys() - set(known)):
            usual = name in at_default and self.settings[name] == at_default[name]
            self.require(usual, f"its attribute {name!r} is not supported")

    def _name(self, value: int | str) -> str:
        return self.input(value) if isinstance(value, int) else value


class Rewrite(Site):
    """Writes the nodes that are to take the node's place. Nothing changes until `replace`."""

    def __init__(self, node: onnx.NodeProto, model: Model) -> None:
        super().__init__(node, model)
        self.nodes: list[onnx.NodeProto] = []

    def op(self, kind: str, *inputs: str, label: str = "", **settings: Any) -> str:
        """`kind` starts with its domain, outside the standard one."""
        return self.several(kind, inputs, 1, label, **settings)[0]

    def several(
        self, kind: str, inputs: Sequence[str], count: int, label: str = "", **settings: Any
    ) -> list[str]:
        """An operator with that many outputs."""
        domain, _, kind = kind.rpartition(".")
        if domain not in self.model.opsets:
            self.model.opsets = self.model.opsets | {domain: 1}
        made = [self._fresh(label or kind) for _ in range(count)]
        self.nodes.append(helper.make_node(kind, inputs, made, made[0], None, domain, **settings))
        return made

    def constant(self, value: object, dtype: str = "float32", label: str = "constant") -> str:
        self.model.constants[name := self._fresh(label)] = np.array(value, dtype)
        return name

    def sizes(self, sizes: Size | Sequence[Size]) -> str:
        """A constant but for the symbols in it."""
        if (array := plainest(sizes, "int64")).dtype != object:
            return self.constant(array, "int64")
        for name, other in self.model.sized.items():  # so that equal nodes are seen to be
            if other.tolist() == array.tolist() and self.dtype(name) == "int64":
                return name
        self.model.sized[name := self._fresh("sizes")] = array
        self.model.set_shape(name, onnx.TensorProto.INT64, array.shape)
        return name

    def reshape(self, value: str, shape: Sequence[Size]) -> str:
        return self.op("Reshape", value, self.sizes(shape))

    def slice(self, value: str, axis: int, start: Size, end: Size, step: int = 1) -> str:
        return self.op("Slice", value, *(self.sizes([n]) for n in (start, end, axis, step)))

    def counting(self, count: Size) -> str:
        return self.op("Range", *map(self.sizes, (0, count, 1)))

    def sum(self, total: str, *terms: str) -> str:
        """Of those that are not left out."""
        for term in filter(None, terms):
            total = self.op("Add", total, term)
        return total

    def take(self, table: str, index: str, dtype: str, axis: int = 0) -> str:
        """An index below zero is an error here, where `Gather` would count from the end."""
        outside, zero = (self.constant(n, dtype) for n in (np.iinfo(np.int32).max, 0))
        index = self.op("Where", self.op("Less", index, zero), outside, index)
        return self.op("Gather", table, index, axis=axis or None)

    def along(self, kind: str, value: str, axis: int, **settings: Any) -> str:
        """An operator whose axes became an input in some opset."""
        if self.opset >= (13 if kind in ("ReduceSum", "Squeeze", "Unsqueeze") else 18):
            return self.op(kind, value, self.constant([axis], "int64"), **settings)
        return self.op(kind, value, axes=[axis], **settings)

    def cast(self, value: str, dtype: str) -> str:
        if self.dtype(value) == dtype:
            return value
        return self.op("Cast", value, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def replace(self, *results: str, through: onnx.NodeProto | None = None) -> None:
        """Make these values the node's outputs, or those of a later node, which then goes too.

        The new node that makes the first one takes the old node's name.
        """
        outputs = (self.node if through is None else through).output
        pairs = list(zip(outputs, [*results, *[""] * len(outputs)], strict=False))
        lost = any(output and not result for output, result in pairs)
        self.require(not lost, "it has an optional output that is not supported")
        names, makers = dict[str, str](), {name: n for n in self.nodes for name in n.output}
        for index, (output, result) in enumerate(pairs):
            if output and (result in names or result not in makers):
                result = self.op("Identity", result)
                makers[result] = self.nodes[-1]
            if output and not index:
                makers[result].name = self.node.name
            names |= {result: output} if output else {}
        self.nodes = [renamed(node, names) for node in self.nodes]
        if through is not None:
            self.model.replace(through)
        self.model.replace(self.node, *self.nodes)

    def _fresh(self, word: str) -> str:
        return self.model.fresh(f"{self.node.name}/{word}")
