"""The ONNX operators of common image and text models, as PyTorch's own functions."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import onnx
import torch
from torch.nn import functional

from collage.errors import CollageError
from collage.graph.model import Model, attributes

Function = Callable[..., Any]


@dataclass(frozen=True)
class Operator:
    """A node of a model of fixed sizes, and the type that stands for float32."""

    node: onnx.NodeProto
    model: Model
    single: Any

    def setting(self, name: str, default: Any = None, index: int | None = None) -> Any:
        """An attribute, which later opsets may give as the constant input at `index`."""
        if index is None or not any(self.node.input[index : index + 1]):
            return attributes(self.node).get(name, default)
        self.require(self.node.input[index] in self.model.constants, f"computed {name}")
        return self.model.constants[self.node.input[index]].tolist()

    def require(self, condition: bool, otherwise: str) -> None:
        if not condition:
            kind = self.node.op_type
            raise CollageError(f"the benchmark has no PyTorch form of {kind} with {otherwise}")

    @property
    def source(self) -> tuple[int, ...]:
        return self.model.spec(self.node.input[0]).dims

    @property
    def result(self) -> tuple[int, ...]:
        return self.model.spec(self.node.output[0]).dims

    def window(self) -> tuple[int, list[int], list[int], list[int], list[int]]:
        """The number of spatial axes, the strides, the dilations, and the pads before and after."""
        rank = len(self.source) - 2
        self.require(self.setting("auto_pad", b"NOTSET") in (b"NOTSET", b"VALID"), "auto_pad")
        strides, dilations = (self.setting(name, [1] * rank) for name in ("strides", "dilations"))
        pads = self.setting("pads", [0] * 2 * rank)
        return rank, strides, dilations, pads[:rank], pads[rank:]


def _last_axis_first(before: list[int], after: list[int]) -> list[int]:
    return [n for pair in zip(before[::-1], after[::-1], strict=True) for n in pair]


def _convolution(op: Operator) -> Function:
    rank, strides, dilations, before, after = op.window()
    convolve, groups = getattr(functional, f"conv{rank}d"), op.setting("group", 1)
    if before == after:
        return lambda x, w, b=None: convolve(x, w, b, strides, before, dilations, groups)
    pads = _last_axis_first(before, after)
    return lambda x, w, b=None: convolve(
        functional.pad(x, pads), w, b, strides, 0, dilations, groups
    )


def _transposed_convolution(op: Operator) -> Function:
    rank, strides, dilations, before, after = op.window()
    op.require(before == after and not op.setting("output_shape"), "uneven padding")
    convolve, groups = getattr(functional, f"conv_transpose{rank}d"), op.setting("group", 1)
    extra = op.setting("output_padding", 0)
    return lambda x, w, b=None: convolve(x, w, b, strides, before, extra, groups, dilations)


def _pool(op: Operator) -> Function:
    rank, strides, dilations, before, after = op.window()
    op.require(len(op.node.output) == 1 and set(dilations) == {1}, "indices or dilations")
    window, ceil = op.setting("kernel_shape"), bool(op.setting("ceil_mode"))
    pads, counted = _last_axis_first(before, after), bool(op.setting("count_include_pad"))
    if op.node.op_type == "MaxPool":
        most = functools.partial(getattr(functional, f"max_pool{rank}d"), ceil_mode=ceil)
        if before == after:
            return lambda x: most(x, window, strides, before)
        return lambda x: most(functional.pad(x, pads, value=-torch.inf), window, strides)
    pool = getattr(functional, f"avg_pool{rank}d")
    if before == after:
        return lambda x: pool(x, window, strides, before, ceil, counted)

    def mean(x: Any) -> Any:
        return pool(functional.pad(x, pads), window, strides, 0, ceil)

    return mean if counted else lambda x: mean(x) / mean(torch.ones_like(x[:1, :1]))


def _gemm(op: Operator) -> Function:
    first, second = op.setting("transA"), op.setting("transB")
    alpha, beta = op.setting("alpha", 1.0), op.setting("beta", 1.0)

    def gemm(a: Any, b: Any, c: Any = None) -> Any:
        a, b = a.mT if first else a, b.mT if second else b
        return a @ b * alpha if c is None else torch.addmm(c, a, b, beta=beta, alpha=alpha)

    return gemm


def _softmax(op: Operator) -> Function:
    function = torch.softmax if op.node.op_type == "Softmax" else torch.log_softmax
    if op.model.opsets[""] >= 13:
        return functools.partial(function, dim=op.setting("axis", -1))
    axis = op.setting("axis", 1)
    return lambda x: function(x.flatten(axis), -1).reshape(x.shape)


def _layer_norm(op: Operator) -> Function:
    op.require(len(op.node.output) == 1, "several outputs")
    shape, epsilon = op.source[op.setting("axis", -1) :], op.setting("epsilon", 1e-5)
    return lambda x, w, b=None: functional.layer_norm(x, shape, w, b, epsilon)


def _batch_norm(op: Operator) -> Function:
    epsilon = op.setting("epsilon", 1e-5)
    return lambda x, w, b, mean, var: functional.batch_norm(x, mean, var, w, b, eps=epsilon)


def _reduction(function: Function) -> Callable[[Operator], Function]:
    def make(op: Operator) -> Function:
        every = [] if op.setting("noop_with_empty_axes") else list(range(len(op.source)))
        axes, keep = op.setting("axes", index=1) or every, bool(op.setting("keepdims", 1))
        return lambda x, *_: function(x, axes, keep) if axes else x

    return make


def _slice(op: Operator) -> Function:
    starts, ends = op.setting("starts", index=1), op.setting("ends", index=2)
    axes = op.setting("axes", range(len(starts)), 3)
    steps = op.setting("steps", [1] * len(starts), 4)
    op.require(min(steps) > 0, "negative steps")
    parts = [slice(None)] * len(op.source)
    for axis, *bounds in zip(axes, starts, ends, steps, strict=True):
        parts[axis] = slice(*slice(*bounds).indices(op.source[axis]))
    return lambda x, *_: x[tuple(parts)]


def _pad(op: Operator) -> Function:
    pads, rank = op.setting("pads", index=1), len(op.source)
    constant = op.setting("mode", b"constant") == b"constant"
    op.require(constant and not any(op.node.input[3:]), "a mode or axes")
    sizes, value = _last_axis_first(pads[:rank], pads[rank:]), op.setting("value", 0.0, 2)
    return lambda x, *_: functional.pad(x, sizes, value=value)


def _split(op: Operator) -> Function:
    axis = op.setting("axis", 0)
    sizes = [op.model.spec(name).dims[axis] for name in op.node.output]
    return lambda x, *_: x.split(sizes, axis) if len(sizes) > 1 else x


def _gather(op: Operator) -> Function:
    leading = (slice(None),) * (op.setting("axis", 0) % len(op.source))
    if op.node.input[1] in op.model.constants and not op.model.spec(op.node.input[1]).dims:
        place = op.setting("indices", index=1)
        return lambda x, _: x[(*leading, place)]
    return lambda x, indices: x[(*leading, indices)]


def _scatter(op: Operator) -> Function:
    axis, reduction = op.setting("axis", 0), op.setting("reduction", b"none")
    op.require(reduction in (b"none", b"add"), f"the reduction {reduction.decode()}")
    scatter = torch.scatter_add if reduction == b"add" else torch.scatter
    return lambda x, indices, updates: scatter(x, axis, indices.long(), updates)


def _cast(op: Operator) -> Function:
    name = op.model.spec(op.node.output[0]).dtype
    dtype = op.single if name == "float32" else getattr(torch, name)
    return lambda x: x.to(dtype)


def _clip(op: Operator) -> Function:
    low, high = op.setting("min", None, 1), op.setting("max", None, 2)
    return lambda x, *_: x if low is None and high is None else x.clamp(low, high)


def _power(op: Operator) -> Function:
    if op.node.input[1] not in op.model.constants or op.model.spec(op.node.input[1]).dims:
        return torch.pow
    exponent = op.setting("exponent", index=1)
    return lambda x, _: x**exponent


def _divide(op: Operator) -> Function:
    whole = "int" in op.model.spec(op.node.output[0]).dtype
    return functools.partial(torch.div, rounding_mode="trunc" if whole else None)


def _to_result(method: str) -> Callable[[Operator], Function]:
    def make(op: Operator) -> Function:
        shape = op.result
        return lambda x, *_: getattr(x, method)(shape)

    return make


def _concatenate(op: Operator) -> Function:
    axis = op.setting("axis")
    return lambda *parts: torch.cat(parts, axis)


def _global_pool(op: Operator) -> Function:
    return functools.partial(torch.mean, dim=list(range(2, len(op.source))), keepdim=True)


def _transpose(op: Operator) -> Function:
    order = op.setting("perm", list(range(len(op.source)))[::-1])
    return functools.partial(torch.permute, dims=order)


def _gelu(op: Operator) -> Function:
    form = op.setting("approximate", b"none").decode()
    return functools.partial(functional.gelu, approximate=form)


def _leaky_relu(op: Operator) -> Function:
    return functools.partial(functional.leaky_relu, negative_slope=op.setting("alpha", 0.01))


def _hard_sigmoid(op: Operator) -> Function:
    alpha, beta = op.setting("alpha", 0.2), op.setting("beta", 0.5)
    return lambda x: (alpha * x + beta).clamp(0, 1)


def _plainly(function: Function) -> Callable[[Operator], Function]:
    return lambda _: function


_SAME_NAME = """
    Abs Add Cos Erf Exp Floor Greater Less Log MatMul Mul Neg Reciprocal Relu Sigmoid Sin Sqrt Sub
    Tanh Where
"""
OPERATORS: dict[str, Callable[[Operator], Function]] = {
    **{name: _plainly(getattr(torch, name.lower())) for name in _SAME_NAME.split()},
    **dict.fromkeys(("Flatten", "Reshape", "Squeeze", "Unsqueeze"), _to_result("reshape")),
    "And": _plainly(torch.logical_and),
    "AveragePool": _pool,
    "BatchNormalization": _batch_norm,
    "Cast": _cast,
    "Clip": _clip,
    "Concat": _concatenate,
    "Conv": _convolution,
    "ConvTranspose": _transposed_convolution,
    "Div": _divide,
    "Equal": _plainly(torch.eq),
    "Expand": _to_result("expand"),
    "Gather": _gather,
    "Gelu": _gelu,
    "Gemm": _gemm,
    "GlobalAveragePool": _global_pool,
    "HardSigmoid": _hard_sigmoid,
    "HardSwish": _plainly(functional.hardswish),
    "Identity": _plainly(torch.clone),
    "IsNaN": _plainly(torch.isnan),
    "LayerNormalization": _layer_norm,
    "LeakyRelu": _leaky_relu,
    "LogSoftmax": _softmax,
    "MaxPool": _pool,
    "Not": _plainly(torch.logical_not),
    "Pad": _pad,
    "Pow": _power,
    "ReduceMax": _reduction(torch.amax),
    "ReduceMean": _reduction(torch.mean),
    "ReduceSum": _reduction(torch.sum),
    "ScatterElements": _scatter,
    "Slice": _slice,
    "Softmax": _softmax,
    "Split": _split,
    "Transpose": _transpose,
}
