"""What a model's nodes require of sizes that vary."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx

from collage.graph.model import Model
from collage.graph.sizes import Dim, Symbol, Undecided, bounds, over, quotient, surely, symbols_in
from collage.optimizer.frontend.shapes.inference import Operands

_BROADCASTING = {"Add", "And", "Div", "Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"}
_BROADCASTING |= {"Max", "Mean", "Min", "Mod", "Mul", "Or", "Pow", "PRelu", "Sub", "Sum", "Where"}
_WINDOWS = {"AveragePool", "Conv", "ConvInteger", "ConvTranspose", "MaxPool", "QLinearConv"}
_CACHING = {"GroupQueryAttention", "MultiHeadAttention"}


def _divides(part: np.ndarray, total: np.ndarray) -> np.ndarray:
    return total % np.maximum(part, 1) == 0


@dataclass(frozen=True)
class Condition:
    test: Callable[[np.ndarray, np.ndarray], np.ndarray]
    sides: tuple[Any, Any]
    node: onnx.NodeProto = field(compare=False)

    @property
    def symbols(self) -> frozenset[Symbol]:
        return symbols_in(self.sides)

    @property
    def relates(self) -> bool:
        """Whether it ties different dimensions to each other, and so rules out no size of one."""
        one, other = (symbols_in([side]) for side in self.sides)
        return self.test is np.equal and len(self.symbols) > 1 and one != other

    def holds(self, values: Mapping[Symbol, np.ndarray]) -> np.ndarray:
        return self.test(*(over(side, values) for side in self.sides))


def conditions(model: Model) -> list[Condition]:
    """Those on the inputs' sizes that do not plainly hold, in the order of the nodes."""
    found = []
    for node in model.nodes:
        if (not node.domain or node.op_type in _CACHING) and model.mentions(node.input):
            try:
                found += [Condition(t, (a, b), node) for t, a, b in _of(Operands(node, model))]
            except (Undecided, IndexError):  # it reads a value of unknown shape
                continue
    open_ones = (c for c in dict.fromkeys(found) if c.symbols and c.sides[0] != c.sides[1])
    return [c for c in open_ones if all(symbol.given for symbol in c.symbols)]


def _of(x: Operands) -> Iterator[tuple[Any, Any, Any]]:
    kind, count = x.node.op_type, len(x.node.input)
    if kind in _BROADCASTING:
        yield from _broadcast([x.shape(i) for i in range(count)])
    elif kind == "Expand":
        yield from _broadcast([x.shape(), x.numbers(1)])
    elif kind in ("Gemm", "MatMul"):
        left, right = x.shape(), x.shape(1)
        yield np.equal, left[-1 - x.setting("transA", 0)], right[-2:][x.setting("transB", 0)]
        yield from _broadcast([left[:-2], right[:-2]])
    elif kind == "Concat":
        first, axis = x.shape(), x.setting("axis", 0) % len(x.shape())
        for other in map(x.shape, range(1, count)):
            yield from ((np.equal, first[i], other[i]) for i in range(len(first)) if i != axis)
    elif kind == "Reshape":
        source, target = x.shape(), x.numbers(1, "shape")
        if not x.setting("allowzero"):
            target = [source[axis] if size == 0 else size for axis, size in enumerate(target)]
        total, wanted = math.prod(source), math.prod(size for size in target if size != -1)
        if all(surely(1, size) for size in target if isinstance(size, Dim)):
            if -1 not in target:
                yield np.equal, wanted, total
            elif quotient(total, wanted) is None:
                yield _divides, wanted, total
    elif kind in _CACHING:
        heads, grouped = x.setting("num_heads"), kind == "GroupQueryAttention"
        shared, cache = x.setting("kv_num_heads", heads), x.shape(3 if grouped else 6)
        yield np.equal, cache[1], shared
        yield np.equal, cache[3], x.shape()[2] // (heads + 2 * shared * (not x.node.input[1]))
    elif kind == "SpaceToDepth":
        yield from ((_divides, x.setting("blocksize"), size) for size in x.shape()[2:])
    elif kind in _WINDOWS:
        sizes = (x.model.spec(x.node.output[0]).shape or ())[2:]
        yield from ((np.less, 0, n) for n in sizes if isinstance(n, Dim) and not surely(1, n))


def _broadcast(shapes: Sequence[Sequence[Any]]) -> Iterator[tuple[Any, Any, Any]]:
    """A size that is 1 fits any other, so only those that can be more must agree."""
    for column in itertools.zip_longest(*(shape[::-1] for shape in shapes)):
        sizes = [size for size in column if isinstance(size, Dim) and bounds(size)[1] > 1]
        yield from ((np.equal, sizes[0], size) for size in sizes[1:])
