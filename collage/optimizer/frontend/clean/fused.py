"""ONNX Runtime's fused operators, as ordinary ones that any backend can take.

Backends then find their own patterns in those. A few stay whole, and are imported as they are:
`GroupQueryAttention`, `MatMulNBits` and `SimplifiedLayerNormalization`.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx

from collage.graph.model import Model
from collage.graph.operators import operator
from collage.graph.sizes import Undecided
from collage.optimizer.frontend.clean import fused_attention, rotary
from collage.optimizer.frontend.clean.rewrite import Rewrite, Unusual

Results = list[str]
"""A value for each of the node's outputs. It may be empty for one that the node does not name."""

_OLDEST_OPSET = 11
_ACTIVATIONS = {
    b"Relu": (),
    b"Sigmoid": (),
    b"Tanh": (),
    b"Softplus": (),
    b"Softsign": (),
    b"Elu": ("alpha",),
    b"LeakyRelu": ("alpha",),
    b"HardSigmoid": ("alpha", "beta"),
}


def is_fused(node: onnx.NodeProto) -> bool:
    return operator(node) in _OPENERS or operator(node) == "com.microsoft.MatMulNBits"


def opened(node: onnx.NodeProto, model: Model, names: set[str]) -> list[onnx.NodeProto] | None:
    """The nodes that replace `node`, or None."""
    if operator(node) not in _OPENERS or model.origin is not None:
        return None
    r = Rewrite(node, model, names)
    try:
        for spec in map(model.spec, filter(None, node.input)):
            if spec.shape is None or any(isinstance(size, str) for size in spec.shape):
                raise Unusual(f"the shape of {spec.name!r} is not known")
            if "float" in spec.dtype and spec.dtype != "float32":
                raise Unusual(f"it works on {spec.dtype}")
        if r.opset < _OLDEST_OPSET:
            raise Unusual(f"the model's opset is before {_OLDEST_OPSET}")
        if (results := _OPENERS[operator(node)](r)) is None:
            return None
        results += [""] * (len(node.output) - len(results))
        if any(name and not result for name, result in zip(node.output, results, strict=False)):
            raise Unusual("it has an optional output that is not supported")
    except Unusual as reason:
        model.unopened[node.name] = str(reason)
        return None
    except (Undecided, IndexError, KeyError, ValueError):  # the reference says what is wrong
        model.unopened[node.name] = "its operands do not fit each other at every size"
        return None
    return r.giving(*results[: len(node.output)])


def _sum(r: Rewrite, *terms: str) -> str:
    return functools.reduce(functools.partial(r.op, "Add"), filter(None, terms))


def _layer_norm(r: Rewrite, x: str, gain: str, shift: str, epsilon: float) -> str:
    if r.opset >= 17:
        return r.op("LayerNormalization", x, gain, *filter(None, [shift]), epsilon=epsilon)
    centred = r.op("Sub", x, r.along("ReduceMean", x, -1))
    variance = r.along("ReduceMean", r.op("Mul", centred, centred), -1)
    unit = r.op("Div", centred, r.op("Sqrt", r.op("Add", variance, r.constant(epsilon))))
    return _sum(r, r.op("Mul", unit, gain), shift)


def _skip(r: Rewrite, simplified: bool) -> Results:
    r.only("epsilon")
    x, skip, gain, epsilon = *map(r.input, range(3)), r.settings.get("epsilon", 1e-12)
    total = _sum(r, x, r.input(3 if simplified else 4), skip)
    if simplified:
        result = r.op("SimplifiedLayerNormalization", total, gain, axis=-1, epsilon=epsilon)
    else:
        result = _layer_norm(r, total, gain, r.input(3), epsilon)
    return [result, "", "", total]


def _embed(r: Rewrite) -> Results:
    r.only("epsilon", "mask_index_type")
    ids, segments, words, places, kinds, gain, shift, mask, positions = map(r.input, range(9))
    batch, length = r.shape(ids)
    placed = (
        r.rows(places, positions, "int32")
        if positions
        else r.op("Gather", places, r.counting(length))
    )
    total = _sum(
        r, r.rows(words, ids, "int32"), placed, segments and r.rows(kinds, segments, "int32")
    )
    if mask:
        ones = r.cast(r.op("Equal", mask, r.constant(1, "int32")), "int32")
        lengths = r.along("ReduceSum", ones, 1, keepdims=0)
    else:
        lengths = r.op("Expand", r.constant(0, "int32"), r.sizes([batch]))
    return [_layer_norm(r, total, gain, shift, r.settings.get("epsilon", 1e-12)), lengths, total]


def _gated(r: Rewrite, x: str, gate: str) -> Results:
    return [r.op("Mul", r.op("Mul", x, r.op("Add", gate, r.constant(1))), r.constant(0.5))]


def _gelu(r: Rewrite) -> Results:
    x = _sum(r, *r.node.input)
    return _gated(r, x, r.op("Erf", r.op("Mul", x, r.constant(math.sqrt(0.5)))))


def _fast_gelu(r: Rewrite) -> Results:
    x, scale = _sum(r, *r.node.input), math.sqrt(2 / math.pi)
    curved = r.op("Mul", r.op("Mul", x, x), r.constant(0.044715 * scale))
    return _gated(r, x, r.op("Tanh", r.op("Mul", x, r.op("Add", curved, r.constant(scale)))))


def _quick_gelu(r: Rewrite) -> Results:
    x, alpha = r.input(0), r.settings.get("alpha", 1.702)
    return [r.op("Mul", x, r.op("Sigmoid", x if alpha == 1 else r.op("Mul", x, r.constant(alpha))))]


def _matmul(r: Rewrite) -> Results:
    r.only("alpha", "transA", "transB", "transBatchA", "transBatchB")

    def operand(name: str, letter: str) -> str:
        axes = list(range(rank := len(r.shape(name))))
        if r.settings.get(f"transBatch{letter}") and rank > 2:
            axes = [*axes[1:-1], 0, axes[-1]]
        if r.settings.get(f"trans{letter}") and rank > 1:
            axes[-2:] = axes[:-3:-1]
        return name if axes == sorted(axes) else r.op("Transpose", name, perm=axes)

    product, alpha = r.op("MatMul", *map(operand, r.node.input, "AB")), r.settings.get("alpha", 1)
    return [product if alpha == 1 else r.op("Mul", product, r.constant(alpha))]


def _activated(r: Rewrite, x: str, numbers: list[float]) -> Results:
    if not (kind := r.settings.get("activation")):
        return [x]
    if kind == b"Clip":
        return [r.op("Clip", x, *map(r.constant, numbers))]
    if kind not in _ACTIVATIONS:
        raise Unusual(f"its activation is {kind.decode(errors='replace')}")
    settings: dict[str, Any] = dict(zip(_ACTIVATIONS[kind], numbers, strict=False))
    return [r.op(kind.decode(), x, **settings)]


def _convolution(r: Rewrite) -> Results:
    own = {name: value for name, value in r.settings.items() if not name.startswith("activation")}
    result = _sum(r, r.op("Conv", *filter(None, r.node.input[:3]), **own), r.input(3))
    return _activated(r, result, r.settings.get("activation_params", []))


def _gemm(r: Rewrite) -> Results:
    own = {name: value for name, value in r.settings.items() if not name.startswith("activation")}
    keys = (f"activation_{name}" for name in ("alpha", "beta"))
    numbers = [r.settings[key] for key in keys if key in r.settings]
    return _activated(r, r.op("Gemm", *r.node.input, **own), numbers)


def _gather_in_blocks(r: Rewrite) -> Results:
    """The rows are taken first, so only those are unpacked. One outside the table is zeros."""
    r.only("bits", "block_size", "gather_axis", "quantize_axis")
    (table, index, scales, points), bits = map(r.input, range(4)), r.settings.get("bits", 4)
    size, dtype = r.settings.get("block_size", 128), r.model.spec(table).dtype
    along = r.settings.get("gather_axis", 0) % 2, r.settings.get("quantize_axis", 1) % 2
    if len(r.shape(table)) != 2 or along != (0, 1) or bits not in (4, 8):
        raise Unusual("it takes rows of a matrix, with blocks of 4 or 8 bits along them")
    if dtype != "uint8" and not r.model.constants.keys() >= {table, points or table}:
        raise Unusual(f"its table of {dtype} is computed")
    outer, count = r.shape(index), r.shape(scales)[1]
    width = r.shape(table)[1] * (8 // bits if dtype == "uint8" else 1)
    if width != count * size:
        raise Unusual("its blocks do not divide a row")
    kind, height = r.model.spec(index).dtype, r.shape(table)[0]
    above = r.op("Greater", index, r.constant(height - 1, kind))
    outside = r.op("Or", r.op("Less", index, r.constant(-height, kind)), above)
    index = r.op("Where", outside, r.constant(0, kind), index)

    def steps(name: str, kept: int) -> str:
        if dtype != "uint8":
            name = r.constant(r.model.constants[name].astype(np.int8), "int8")
        whole = r.cast(r.op("Gather", name, index), "float32")
        if dtype == "uint8" and bits == 4:
            upper = r.op("Floor", r.op("Mul", whole, r.constant(1 / 16)))
            halves = r.op("Sub", whole, r.op("Mul", upper, r.constant(16))), upper
            whole = r.op("Concat", *(r.along("Unsqueeze", half, -1) for half in halves), axis=-1)
            whole = r.reshape(whole, [*outer, 2 * r.shape(name)[1]])
            whole = r.slice(whole, -1, 0, kept) if 2 * r.shape(name)[1] > kept else whole
        return r.reshape(whole, [*outer, count, kept // count])

    middle = 1 << bits - 1 if dtype == "uint8" else 0
    moved = r.op("Sub", steps(table, width), steps(points, count) if points else r.constant(middle))
    factors = r.reshape(r.op("Gather", scales, index), [*outer, count, 1])
    factors = r.op("Where", r.reshape(outside, [*outer, 1, 1]), r.constant(0), factors)
    return [r.reshape(r.op("Mul", moved, factors), [*outer, width])]


_OPENERS: dict[str, Callable[[Rewrite], Results | None]] = {
    "Attention": fused_attention.standard,
    "RotaryEmbedding": rotary.standard,
    "com.microsoft.Attention": fused_attention.projected,
    "com.microsoft.BiasGelu": _gelu,
    "com.microsoft.EmbedLayerNormalization": _embed,
    "com.microsoft.FastGelu": _fast_gelu,
    "com.microsoft.FusedConv": _convolution,
    "com.microsoft.FusedGemm": _gemm,
    "com.microsoft.FusedMatMul": _matmul,
    "com.microsoft.GatherBlockQuantized": _gather_in_blocks,
    "com.microsoft.Gelu": _gelu,
    "com.microsoft.GroupQueryAttention": fused_attention.grouped,
    "com.microsoft.MultiHeadAttention": fused_attention.multi_head,
    "com.microsoft.QuickGelu": _quick_gelu,
    "com.microsoft.RotaryEmbedding": rotary.contributed,
    "com.microsoft.SkipLayerNormalization": functools.partial(_skip, simplified=False),
    "com.microsoft.SkipSimplifiedLayerNormalization": functools.partial(_skip, simplified=True),
}
