"""Random ONNX graphs. ONNX Runtime runs each node as it is added, so all that follow fit it."""

import math
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
import onnx
from onnx import helper, numpy_helper

from collage.runtime.externals import onnxruntime as engine

T = TypeVar("T")

_LARGEST = 40_000  # elements
_MAGNITUDES = (0.02, 60.0)  # beyond these, rounding alone could exceed the tolerance
SIZES = (1, 2, 3, 4, 5, 6, 7, 8, 9, 11, 13, 16, 17)
WIDTHS = (*SIZES, 19, 24, 31, 32, 33, 40, 65)


class Unfit(Exception):
    """A step drew something that ONNX forbids or that is too large, and is drawn again."""


class Draft:
    """A graph so far, with the value of each name on one call. Nodes are named after outputs."""

    def __init__(self, seed: int) -> None:
        self.rng = np.random.default_rng(seed)
        self.opset = self.one_of([18, 19, 20, 21, 23])
        self.values: dict[str, np.ndarray] = {}
        self.nodes: list[onnx.NodeProto] = []
        self._made: dict[object, str] = {}

    def one_of(self, choices: Sequence[T]) -> T:
        return choices[int(self.rng.integers(len(choices)))]

    def chance(self, probability: float) -> bool:
        return bool(self.rng.random() < probability)

    def numbers(self, low: int, high: int, count: int) -> list[int]:
        return [int(n) for n in self.rng.integers(low, high + 1, count)]

    def shape(self, name: str) -> tuple[int, ...]:
        return self.values[name].shape

    def axis(self, name: str) -> int:
        """Any of a value's axes, counted from either end."""
        return self.one_of(range(-len(self.shape(name)), len(self.shape(name))))

    def input(self, *shape: int) -> str:
        return self._keep("x", self.rng.standard_normal(shape).astype(np.float32))

    def constant(self, value: Any) -> str:
        array = np.asarray(value)
        array = array.astype(np.float32) if array.dtype.kind == "f" else array
        key = (array.dtype, array.shape, array.tobytes())
        if key not in self._made:
            self._made[key] = self._keep("w", array)
        return self._made[key]

    def weight(self, *shape: int, terms: int = 1) -> str:
        """Often one that the graph has already. `terms` of its elements will be summed."""
        twins = [n for n in self._floats("w") if self.shape(n) == shape]
        if twins and self.chance(0.5):
            return self.one_of(twins)
        return self.constant(self.rng.standard_normal(shape) / math.sqrt(terms))

    def operand(self, *shape: int, terms: int = 1, computed: float = 0.3) -> str:
        """A weight or, by that chance, a value of the graph or a new input."""
        if not self.chance(computed):
            return self.weight(*shape, terms=terms)
        fitting = [name for name in self._floats("xv") if self.shape(name) == shape]
        return self.one_of(fitting) if fitting else self.input(*shape)

    def pick(self, least: int = 1, most: int = 5) -> str:
        """A value of such a rank: mostly the newest, or else any, which forks the graph."""
        fitting = [n for n in self._floats("xv") if least <= len(self.shape(n)) <= most]
        if not fitting:
            raise Unfit
        return fitting[-1] if self.chance(0.65) else self.one_of(fitting)

    def others(self, name: str) -> list[str]:
        return [other for other in self._floats("xv") if other != name]

    def op(self, kind: str, *operands: str, outputs: int = 1, **attributes: Any) -> str:
        """An equal node is reused, as cleaning would, so that the edges here are those placed."""
        if (key := (kind, operands, outputs, repr(sorted(attributes.items())))) in self._made:
            return self._made[key]
        names = [f"v{len(self.values) + index}" for index in range(outputs)]
        node = helper.make_node(kind, operands, names, names[0], **attributes)
        try:
            results = self.evaluate(self._proto([node], names))
        except Exception as error:
            raise Unfit from error
        for array in results.values():
            size = np.abs(array).max(initial=0) if array.dtype.kind == "f" else 1
            if not (0 < array.size <= _LARGEST and _MAGNITUDES[0] < size < _MAGNITUDES[1]):
                raise Unfit
        self.nodes.append(node)
        self.values.update(results)
        self._made[key] = names[0]
        return names[0]

    def attempt(self, step: Any) -> None:
        before = dict(self.values), list(self.nodes), dict(self._made)
        try:
            step(self)
        except Unfit:
            self.values, self.nodes, self._made = before

    def model(self) -> onnx.ModelProto:
        """Its outputs are all that nothing reads, and a few values that are read too."""
        read = {name for node in self.nodes for name in node.input}
        made = [name for node in self.nodes for name in node.output]
        return self._proto(self.nodes, [n for n in made if n not in read or self.chance(0.08)])

    def feed(self, model: onnx.ModelProto) -> dict[str, np.ndarray]:
        return {value.name: self.values[value.name] for value in model.graph.input}

    def evaluate(self, model: onnx.ModelProto) -> dict[str, np.ndarray]:
        session = engine.open_session(model.SerializeToString(), 1, optimize=False)
        names = [value.name for value in model.graph.output]
        return dict(zip(names, session.run(names, self.feed(model)), strict=True))

    def _floats(self, kinds: str) -> list[str]:
        return [n for n, a in self.values.items() if n[0] in kinds and a.dtype == np.float32]

    def _keep(self, kind: str, array: np.ndarray) -> str:
        name = f"{kind}{len(self.values)}"
        self.values[name] = array
        return name

    def _proto(self, nodes: list[onnx.NodeProto], outputs: list[str]) -> onnx.ModelProto:
        made = {"", *(name for node in nodes for name in node.output)}
        given = {n: self.values[n] for node in nodes for n in node.input if n not in made}
        inputs = [
            helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(a.dtype), a.shape)
            for n, a in given.items()
            if n[0] != "w"
        ]
        weights = [numpy_helper.from_array(a, n) for n, a in given.items() if n[0] == "w"]
        results = [onnx.ValueInfoProto(name=name) for name in outputs]
        graph = helper.make_graph(nodes, "random", inputs, results, weights)
        opsets = [helper.make_opsetid("", self.opset)]
        return helper.make_model(graph, ir_version=10, opset_imports=opsets)
