"""Nodes with symbolic sizes. A kernel checks no size, so each must be right for every one."""

import math
from typing import Any

import numpy as np
from onnx import numpy_helper
from tvm import relax

from collage.graph.graph import Expr, in_tir, shape_of
from collage.graph.sizes import Dim, surely
from collage.optimizer.frontend.converters import elementwise, reductions
from collage.optimizer.frontend.converters.site import Converter, Site, cast, filled, op
from collage.optimizer.frontend.indices import index_bounds
from collage.optimizer.frontend.shapes import inference

# Their inputs agree in size wherever TVM finds the shape that ONNX does.
_PLAIN = {*elementwise.CONVERTERS, *reductions.CONVERTERS}
_PLAIN |= {"Abs", "Add", "And", "Cast", "Ceil", "Clip", "Cos", "Div", "Elu", "Equal", "Erf", "Exp"}
_PLAIN |= {"Floor", "Gelu", "Greater", "GreaterOrEqual", "HardSigmoid", "HardSwish", "Identity"}
_PLAIN |= {"IsInf", "IsNaN", "LeakyRelu", "Less", "LessOrEqual", "Log", "Max", "Min", "Mul", "Neg"}
_PLAIN |= {"Not", "Or", "Pow", "Reciprocal", "Relu", "Round", "Sigmoid", "Sign", "Sin", "Softplus"}
_PLAIN |= {"Sqrt", "Sub", "Sum", "Tanh", "Where", "Xor", "Transpose", "Softmax", "LogSoftmax"}
_PLAIN |= {"AveragePool", "GlobalAveragePool", "GlobalMaxPool", "MaxPool", "Concat", "Trilu"}
_PLAIN |= {"ArgMax", "ArgMin", "CumSum", "DequantizeLinear", "QuantizeLinear"}
_PLAIN |= {"DynamicQuantizeLinear", "QLinearAdd", "QLinearMul", "QLinearSigmoid"}
_WEIGHTED = {"BatchNormalization", "Conv", "ConvTranspose", "InstanceNormalization", "PRelu"}
_WEIGHTED |= {"GroupNormalization", "LayerNormalization", "LRN", "RMSNormalization", "Resize"}
_WEIGHTED |= {"Upsample", "ConvInteger", "QLinearConv", "QLinearGlobalAveragePool"}
_WEIGHTED |= {"SimplifiedLayerNormalization"}
_RESHAPES = {"Flatten", "Reshape", "Squeeze", "Unsqueeze"}
_NEED_A_TERM = ("ArgM", "Global", "ReduceLogSumExp", "ReduceM")


def refusal(site: Site) -> str | None:
    kind = site.node.op_type
    specs = [site.model.spec(name) for name in site.node.input if name]
    if kind in _RESHAPES:
        fits = math.prod(site.shape) == math.prod(site.result_shape)
    elif kind in ("Gemm", "MatMul"):
        left, right = (spec.dims for spec in specs[:2])
        inner = left[-1 - site.setting("transA", 0)], right[-2:][site.setting("transB", 0)]
        fits = inner[0] == inner[1]
    elif kind in ("MatMulInteger", "QGemm", "QLinearMatMul"):
        depth = site.shape[-1 - site.setting("transA", 0)]
        fits = isinstance(depth, int) and not any(spec.symbolic for spec in specs[1:])
    elif kind in ("GroupQueryAttention", "MatMulNBits"):  # the first checks its own
        fits = site.setting("K", site.shape[-1]) == site.shape[-1]
    elif kind == "Attention":
        query, key, value = (spec.dims for spec in specs[:3])
        fits = query[0] == key[0] and key[:-1] == value[:-1] and query[-1] == key[-1]
    elif kind in _WEIGHTED:
        matched = specs[0].dims[1:2] if "Conv" in kind or "Batch" in kind else ()
        fits = not any(isinstance(d, Dim) for d in matched) and not any(
            s.symbolic for s in specs[1:]
        )
        if kind.endswith(("LayerNormalization", "RMSNormalization")):
            fits &= all(isinstance(d, int) for d in site.shape[site.setting("axis", -1) :])
    elif kind == "Gather":
        (size,), index = index_bounds(site.node, site.model), site.model.known(site.node.input[1])
        fits = surely(1, size) and (
            index is None
            or all(surely(-size, i) and surely(i + 1, size) for i in index.ravel().tolist())
        )
    elif kind == "ScatterElements":  # of whole rows, at places that are checked on each call
        table, places, updates = (spec.dims for spec in specs)
        fits = places == updates and table[1:] == places[1:] and surely(1, table[0])
        fits &= not site.setting("axis") and site.model.known(site.node.input[1]) is None
        fits &= not any(isinstance(size, Dim) for size in table[1:]) and surely(1, places[0])
    elif kind == "Split":
        fits = isinstance(site.shape[site.setting("axis", 0)], int)
    elif kind in _PLAIN or kind in CONVERTERS:
        fits = not kind.startswith(_NEED_A_TERM) or _never_empty(site)
    else:
        return f"TVM's {kind} is used only with fixed sizes"
    return None if fits else "it is not valid, or not the same, for every size of its inputs"


def _never_empty(site: Site) -> bool:
    """Whether it reduces one element at least, wherever it has an output."""
    kept = [size for size in site.result_shape if isinstance(size, Dim)]
    for size in (size for size in site.shape if isinstance(size, Dim)):
        if size in kept:
            kept.remove(size)
        elif not surely(1, size):
            return False
    return True


def constant(array: np.ndarray, dtype: str) -> Expr:
    """A small tensor whose elements are sizes."""
    parts = [counting(size, 1, 1) for size in array.flat]
    flat = op.concat(parts) if len(parts) > 1 else parts[0]
    return cast(op.reshape(flat, array.shape), "int64", dtype)


def counting(start: Any, count: Any, step: int) -> Expr:
    if isinstance(start, int) and isinstance(count, int):
        return relax.const(start + step * np.arange(count), "int64")
    ends = (_prim(value) for value in (start, start + count * step, step))
    return op.arange(*ends, "int64")


def _prim(size: Any) -> Any:
    return size.expression() if isinstance(size, Dim) else size


def _range(site: Site) -> Expr:
    x = inference.Operands(site.node, site.model)
    if "int" not in site.result_dtype:
        raise NotImplementedError("it counts in floats")
    counted = counting(x.numbers(0)[0], site.result_shape[0], x.numbers(2)[0])
    return cast(counted, "int64", site.result_dtype)


def _constant_of_shape(site: Site) -> Expr:
    value = site.setting("value")
    number = 0 if value is None else numpy_helper.to_array(value).item()
    return filled(site.result_shape, number, site.result_dtype)


def _expand(site: Site) -> Expr:
    pairs = zip(site.shape[::-1], site.result_shape[::-1], strict=False)
    if any(own not in (1, size) for own, size in pairs):
        raise NotImplementedError("whether it repeats an axis depends on the sizes")
    same = site.shape == site.result_shape
    return site.inputs[0] if same else op.broadcast_to(site.inputs[0], site.result_shape)


def _slice(site: Site) -> Expr:
    result = site.inputs[0]
    for axis, taken in inference.slices(inference.Operands(site.node, site.model)).items():
        assert taken is not None  # or the node would have found out a size
        first, count, step = taken
        if step == 1 and count != site.shape[axis]:
            ends = [_prim(first)], [_prim(first + count)]
            result = op.strided_slice(result, [axis], *ends, assume_inbound=True)
        elif step != 1:
            result = op.take(result, counting(first, count, step), axis, mode="clip")
    return result


def _pad(site: Site) -> Expr:
    x, result = inference.Operands(site.node, site.model), site.inputs[0]
    mode = site.setting("mode", b"constant")
    pads, (value,) = x.numbers(1, "pads"), np.ravel(x.numbers(2, "value", 0))
    axes = x.numbers(3, default=range(len(site.shape)))
    if not all(surely(0, size) for size in pads):
        raise NotImplementedError("its padding may be negative")
    shape = list(shape_of(result))
    for axis, before, after in zip(axes, pads, pads[len(axes) :], strict=False):
        axis %= len(shape)
        if (before or after) and mode != b"constant":
            result = op.take(
                result, _padded_places(mode, shape[axis], before, after), axis, mode="clip"
            )
        elif before or after:
            first, last = (
                [filled([*shape[:axis], size, *shape[axis + 1 :]], value, site.dtype)]
                if size
                else []
                for size in (before, after)
            )
            result = op.concat([*first, result, *last], axis)
            shape[axis] += before + after
    return result


def _padded_places(mode: bytes, size: Any, before: Any, after: Any) -> Expr:
    """Where each element of a padded axis is in the input, once clipped to that."""
    reach = {b"edge": [0], b"reflect": [before, after]}.get(mode)
    if reach is None or not all(surely(width + 1, size) for width in reach):
        raise NotImplementedError("its padding may go past the input's other end")
    places = counting(-before, before + size + after, 1)
    if mode == b"edge":
        return places
    return op.minimum(op.abs(places), op.subtract(counting(2 * (size - 1), 1, 1), places))


def _tile(site: Site) -> Expr:
    counts = inference.Operands(site.node, site.model).numbers(1)
    pairs = list(zip(counts, site.shape, strict=True))
    spaced = op.reshape(site.inputs[0], in_tir(n for _, size in pairs for n in (1, size)))
    repeated = op.broadcast_to(spaced, in_tir(n for pair in pairs for n in pair))
    return op.reshape(repeated, in_tir(site.result_shape))


def _blocks(site: Site) -> Expr:
    (batch, channels, height, width), side = site.shape, site.setting("blocksize")
    if site.node.op_type == "SpaceToDepth":
        if height % side != 0 or width % side != 0:
            raise NotImplementedError("its blocks do not divide every size")
        split, order = (channels, height // side, side, width // side, side), (0, 3, 5, 1, 2, 4)
    elif site.setting("mode", b"DCR") == b"DCR":
        split, order = (side, side, channels // side**2, height, width), (0, 3, 4, 1, 5, 2)
    else:
        split, order = (channels // side**2, side, side, height, width), (0, 1, 4, 2, 5, 3)
    blocks = op.reshape(site.inputs[0], in_tir((batch, *split)))
    return op.reshape(op.permute_dims(blocks, order), in_tir(site.result_shape))


def _shape(site: Site) -> Expr:
    sizes = site.shape[site.setting("start", 0) : site.setting("end")]
    return constant(
        np.array(sizes if site.node.op_type == "Shape" else math.prod(sizes), object), "int64"
    )


CONVERTERS: dict[str, Converter] = {
    "ConstantOfShape": _constant_of_shape,
    "DepthToSpace": _blocks,
    "Expand": _expand,
    "Pad": _pad,
    "Range": _range,
    "Shape": _shape,
    "Size": _shape,
    "Slice": _slice,
    "SpaceToDepth": _blocks,
    "Tile": _tile,
}
