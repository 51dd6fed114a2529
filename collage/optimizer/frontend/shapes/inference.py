"""Output shapes that ONNX's own inference cannot give, since they are arithmetic on symbols."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from collage.graph import attention
from collage.graph.model import Model, attributes
from collage.graph.operators import operator
from collage.graph.sizes import Dim, Undecided, quotient, surely
from collage.optimizer.frontend.shapes import floats

Shape = list[Any]
"""With None for a size that is not known."""

_TO_THE_END = 2**31 - 1


@dataclass(frozen=True)
class Operands:
    node: onnx.NodeProto
    model: Model

    def shape(self, index: int = 0) -> Shape:
        shape = self.model.spec(self.node.input[index]).shape
        if shape is None or any(isinstance(size, str) for size in shape):
            raise Undecided("an input's shape")
        return list(shape)

    def setting(self, name: str, default: Any = None) -> Any:
        return attributes(self.node).get(name, default)

    def numbers(self, index: int, name: str = "", default: Any = None) -> Any:
        """An input that is known, or the attribute that it was in early opsets."""
        if index >= len(self.node.input) or not self.node.input[index]:
            return self.setting(name, default)
        if (value := self.model.known(self.node.input[index])) is None:
            raise Undecided("an input's value")
        return np.ravel(value).tolist()


def infer(node: onnx.NodeProto, model: Model) -> Shape | None:
    """The shape of the node's first output, if a rule here knows better than ONNX."""
    if node.domain or node.op_type not in _RULES:
        return None
    try:
        return _RULES[node.op_type](Operands(node, model))
    except (Undecided, IndexError, ValueError):  # the reference says what is wrong with it
        return None


def of_fused(node: onnx.NodeProto, model: Model) -> list[Shape]:
    """The shapes of all its outputs, if it is one of the fused operators that stay whole."""
    x, kind = Operands(node, model), operator(node)
    try:
        if kind == attention.OPERATOR:
            own = attention.Grouped.of(node, model)
            cache = [own.batch, own.shared, own.total, own.depth]
            return [[own.batch, own.length, own.heads * own.depth], cache, cache]
        if len(node.output) == 1 and model.spec(node.input[0]).dtype == "float32":
            if kind == "com.microsoft.MatMulNBits":
                return [[*x.shape()[:-1], x.setting("N")]]
            return [x.shape()] if kind == "SimplifiedLayerNormalization" else []
    except (NotImplementedError, Undecided, LookupError, ValueError):
        pass
    return []


def _reshape(x: Operands) -> Shape:
    target, source = x.numbers(1, "shape"), x.shape()
    if not x.setting("allowzero"):
        for axis, size in enumerate(target):
            if size == 0:
                target[axis] = source[axis]
    if any(isinstance(size, Dim) and not surely(0, size) for size in target):
        raise Undecided("a size that may be -1")
    if -1 in target:
        target[target.index(-1)] = quotient(math.prod(source), -math.prod(target))
    return list(target)


def _flatten(x: Operands) -> Shape:
    shape, axis = x.shape(), x.setting("axis", 1)
    return [math.prod(shape[:axis]), math.prod(shape[axis:])]


def _concatenate(x: Operands) -> Shape:
    shapes, axis = [x.shape(i) for i in range(len(x.node.input))], x.setting("axis", 0)
    result = list(shapes[0])
    result[axis] = sum(shape[axis] for shape in shapes)
    return result


def _expand(x: Operands) -> Shape:
    shape, target = x.shape(), x.numbers(1)
    rank = max(len(shape), len(target))
    pairs = zip(*([1] * (rank - len(s)) + s for s in (shape, target)), strict=True)
    return [a if b in (1, a) else b if a == 1 else None for a, b in pairs]


def _tile(x: Operands) -> Shape:
    return [size * count for size, count in zip(x.shape(), x.numbers(1), strict=True)]


def _range(x: Operands) -> Shape:
    (start,), (limit,), (step,) = map(x.numbers, range(3))
    if not isinstance(step, int) or step < 1 or not surely(start, limit):
        raise Undecided("a range that may be empty")
    return [(limit - start + step - 1) // step]


def _pad(x: Operands) -> Shape:
    shape, pads = x.shape(), x.numbers(1, "pads")
    axes = x.numbers(3, default=range(len(shape)))
    for axis, before, after in zip(axes, pads, pads[len(axes) :], strict=False):
        shape[axis] += before + after
    return shape


def slices(x: Operands) -> dict[int, tuple[Any, Any, int] | None]:
    """For each axis of a `Slice`: the first index, how many and the step. None if that varies."""
    shape, starts = x.shape(), x.numbers(1, "starts")
    axes, steps = x.numbers(3, "axes", range(len(starts))), x.numbers(4, default=[1] * len(starts))
    found: dict[int, tuple[Any, Any, int] | None] = {}
    for axis, start, end, step in zip(axes, starts, x.numbers(2, "ends"), steps, strict=True):
        size, axis = shape[axis], axis % len(shape)
        found[axis] = None
        if not any(isinstance(value, Dim) for value in (size, start, end, step)):
            taken = range(*slice(max(start, -size), end, step).indices(size))
            found[axis] = taken.start, len(taken), step
        elif isinstance(step, int) and step > 0:
            first, last = _position(start, size), _position(end, size)
            if first is not None and last is not None and surely(first, last):
                found[axis] = first, (last - first + step - 1) // step, step
    return found


def _position(index: Any, size: Any) -> Any:
    if surely(_TO_THE_END, index) or surely(size, index):
        return size
    if surely(index, -_TO_THE_END) or (surely(index, -1) and surely(size + index, 0)):
        return 0
    index = index + size if surely(index, -1) else index
    return index if surely(0, index) and surely(index, size) else None


def _slice(x: Operands) -> Shape:
    shape = x.shape()
    for axis, taken in slices(x).items():
        shape[axis] = taken and taken[1]
    return shape


def _window(x: Operands) -> Shape:
    (batch, channels, *sizes), kind = x.shape(), x.node.op_type
    weight = 3 if kind == "QLinearConv" else 1
    kernel = x.setting("kernel_shape") or x.shape(weight)[2:]
    rank, mode = len(kernel), x.setting("auto_pad", b"NOTSET")
    strides, dilations = (x.setting(name, [1] * rank) for name in ("strides", "dilations"))
    pads, extra = x.setting("pads", [0] * 2 * rank), x.setting("output_padding", [0] * rank)
    if x.setting("output_shape") or x.setting("ceil_mode"):
        raise Undecided("an unusual window")
    if "Conv" in kind:
        first, second, *_ = x.shape(weight)
        channels = second * x.setting("group", 1) if "Transpose" in kind else first
    for i, (size, stride) in enumerate(zip(sizes, strides, strict=True)):
        reach = (kernel[i] - 1) * dilations[i] + 1 - pads[i] - pads[rank + i]
        if kind == "ConvTranspose":
            sizes[i] = None if mode.startswith(b"SAME") else (size - 1) * stride + reach + extra[i]
        else:
            sizes[i] = (size - (1 if mode.startswith(b"SAME") else reach)) // stride + 1
    return [batch, channels, *sizes]


def _resize(x: Operands) -> Shape:
    if x.setting("keep_aspect_ratio_policy", b"stretch") != b"stretch":
        raise Undecided("an unusual resize")
    shape = x.shape()
    axes = x.setting("axes", range(len(shape)))
    if not (sizes := x.numbers(3)):
        scales = x.numbers(max(min(len(x.node.input) - 1, 2), 1), "scales")
        sizes = [floats.scaled(shape[i], scale) for i, scale in zip(axes, scales, strict=True)]
    for axis, size in zip(axes, sizes, strict=True):
        shape[axis] = size
    return shape


def _blocks(x: Operands) -> Shape:
    (batch, channels, *sizes), side = x.shape(), x.setting("blocksize")
    if x.node.op_type == "DepthToSpace":
        return [batch, channels // side**2, *(size * side for size in sizes)]
    return [batch, channels * side**2, *(size // side for size in sizes)]


_RULES: dict[str, Callable[[Operands], Shape]] = {
    "AveragePool": _window,
    "Concat": _concatenate,
    "ConstantOfShape": lambda x: list(x.numbers(0)),
    "Conv": _window,
    "ConvInteger": _window,
    "ConvTranspose": _window,
    "QLinearConv": _window,
    "DepthToSpace": _blocks,
    "Expand": _expand,
    "Flatten": _flatten,
    "MaxPool": _window,
    "Pad": _pad,
    "Range": _range,
    "Reshape": _reshape,
    "Resize": _resize,
    "Slice": _slice,
    "SpaceToDepth": _blocks,
    "Tile": _tile,
    "Upsample": _resize,
}
