"""Operators that make, move or index elements, as ONNX."""

import math

import numpy as np

from collage.optimizer.frontend.from_relax.writer import Exporter, RelaxCall, Value, producer

_RESHAPES = ("expand_dims", "flatten", "nn.batch_flatten", "reshape", "squeeze")
_MARKERS = ["builtin.stop_lift_params", "grad.end_checkpoint", "grad.no_grad"]
_MARKERS += ["grad.start_checkpoint", "hint_on_device", "to_vdevice"]
_PADDINGS = {"constant": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}


def _numbers(call: RelaxCall, items: Value) -> list[int]:
    call.require(all(hasattr(item, "value") for item in items))
    return [item.value for item in items]


def _filled(number: float) -> Exporter:
    return lambda s: s.expand(s.writer.constant(number, s.result_dtype), s.result_shape)


def _full(call: RelaxCall) -> Value:
    return call.expand(call.cast(call.args[1], call.dtype(1), call.result_dtype), call.result_shape)


def _arange(call: RelaxCall) -> Value:
    start, _, step = _numbers(call, call.args)
    return call.writer.constant(start + step * np.arange(*call.result_shape), call.result_dtype)


def _transpose(call: RelaxCall) -> Value:
    rank, axes = len(call.shape()), call.attrs.axes
    order = range(rank)[::-1] if axes is None else [int(axis) % rank for axis in axes]
    return call.op("Transpose", call.args[0], perm=list(order)) if rank > 1 else call.args[0]


def _concatenate(call: RelaxCall) -> Value:
    call.require(call.attrs.axis is not None)
    return call.op("Concat", *call.args[0], axis=int(call.attrs.axis))


def _stack(call: RelaxCall) -> Value:
    axis = int(call.attrs.axis or 0)
    parts = (call.op("Unsqueeze", part, call.integers([axis])) for part in call.args[0])
    return call.op("Concat", *parts, axis=axis)


def _split(call: RelaxCall) -> Value:
    axis, parts = int(call.attrs.axis), getattr(call.expr.ty, "fields", ())
    call.require(parts)
    sizes = [int(list(part.shape)[axis]) for part in parts]
    call.require(sum(sizes) == call.shape()[axis])
    inputs = call.args[0], call.integers(sizes)
    return tuple(call.writer.node("Split", inputs, len(sizes), axis=axis))


def _slice(call: RelaxCall) -> Value:
    axes, starts, ends, *steps = (call.integers(_numbers(call, part)) for part in call.args[1:])
    return call.op("Slice", call.args[0], starts, ends, axes, *steps)


def _flip(call: RelaxCall) -> Value:
    axis = int(call.attrs.axis)
    bounds = (-1, -call.shape()[axis] - 1, axis, -1)
    return call.op("Slice", call.args[0], *(call.integers([bound]) for bound in bounds))


def _tile(call: RelaxCall) -> Value:
    shape = (1,) * (len(call.result_shape) - len(call.shape())) + call.shape()
    call.require(all(shape))
    counts = [whole // part for whole, part in zip(call.result_shape, shape, strict=True)]
    return call.op("Tile", call.reshape(call.args[0], shape), call.integers(counts))


def _repeat(call: RelaxCall) -> Value:
    shape, axis = call.shape(), call.attrs.axis
    split = len(shape) if axis is None else int(axis) % len(shape) + 1
    before, after = shape[:split], shape[split:]
    spread = call.reshape(call.args[0], (*before, 1, *after))
    spread = call.expand(spread, (*before, int(call.attrs.repeats), *after))
    return call.reshape(spread, call.result_shape)


def _triangle(upper: bool) -> Exporter:
    def export(call: RelaxCall) -> Value:
        (offset,) = _numbers(call, call.args[1:])
        return call.op("Trilu", call.args[0], call.integers(offset), upper=int(upper))

    return export


def _pad(call: RelaxCall) -> Value:
    widths = [int(width) for width in call.attrs.pad_width]
    pads, value = call.integers(widths[::2] + widths[1::2]), call.scalar(call.attrs.pad_value)
    return call.op("Pad", call.args[0], pads, value, mode=_PADDINGS[call.attrs.pad_mode])


def _index(call: RelaxCall, position: int) -> str:
    call.require(isinstance(call.args[position], str))
    return call.cast(call.args[position], call.dtype(position), "int64")


def _take(call: RelaxCall) -> Value:
    table, axis, mode = call.args[0], int(call.attrs.axis or 0), call.attrs.mode
    call.require(mode != "nan")
    if isinstance(call.args[1], str):
        indices = _index(call, 1)
    else:
        indices = call.integers(*_numbers(call, call.args[1:]))
    if mode == "wrap":
        indices = call.op("Mod", indices, call.integers(call.shape()[axis]))
    elif mode == "clip":
        indices = call.op("Clip", indices, call.integers(0), call.integers(call.shape()[axis] - 1))
    return call.op("Gather", table, indices, axis=axis)


def _gather_elements(call: RelaxCall) -> Value:
    """Of whole rows, it is a plain gather. Gradients of a scatter have that form."""
    (table, indices), axis, shape = call.args, int(call.attrs.axis), call.shape(1)
    if axis == 0 and shape[1:] == call.shape()[1:] and (rows := _row_numbers(call, indices, shape)):
        return call.op("Gather", table, rows, axis=0)
    return call.op("GatherElements", table, _index(call, 1), axis=axis)


def _row_numbers(call: RelaxCall, indices: str, shape: tuple[int, ...]) -> str | None:
    model = call.writer.model
    node = producer(model, indices)
    if node is None or node.op_type != "Expand" or model.spec(node.input[0]).dtype != "int64":
        return None
    column = (shape[0], *[1] * (len(shape) - 1))
    same = model.spec(node.input[0]).shape == column
    return call.reshape(node.input[0], shape[:1]) if same else None


def _reduction(call: RelaxCall) -> str:
    call.require(call.attrs.reduction != "mean")
    return str(call.attrs.reduction).replace("update", "none")


def _scatter_elements(call: RelaxCall) -> Value:
    settings = {"axis": int(call.attrs.axis), "reduction": _reduction(call)}
    return call.op("ScatterElements", call.args[0], _index(call, 1), call.args[2], **settings)


def _scatter_points(call: RelaxCall) -> Value:
    if call.shape(1)[1:] == (1,) and call.attrs.reduction == "add":
        return _add_slices(call, call.args[0], _index(call, 1), call.args[2], call.shape(2), 0)
    inputs = call.args[0], _index(call, 1), call.args[2]
    return call.op("ScatterND", *inputs, reduction=_reduction(call))


def _take_backward(call: RelaxCall) -> Value:
    shape = call.result_shape
    axis = int(call.attrs.axis or 0) % len(shape)
    spread = (*shape[:axis], math.prod(call.shape(2)), *shape[axis + 1 :])
    updates = call.args[0] if call.shape() == spread else call.reshape(call.args[0], spread)
    return _add_slices(call, _filled(0)(call), _index(call, 2), updates, spread, axis)


def _add_slices(
    call: RelaxCall, table: str, indices: str, updates: str, shape: tuple[int, ...], axis: int
) -> str:
    line = call.reshape(indices, [size if at == axis else 1 for at, size in enumerate(shape)])
    inputs = table, call.expand(line, shape), updates
    return call.op("ScatterElements", *inputs, axis=axis, reduction="add")


def _index_tensor(call: RelaxCall) -> Value:
    """NumPy's indexing by arrays, as a gather, whose indices are checked."""
    parts, kinds = call.args[1], call.expr.args[1].ty.fields
    shape = call.result_shape[: len(call.result_shape) - len(call.shape()) + len(parts)]
    wide = (call.cast(p, str(k.dtype.dtype), "int64") for p, k in zip(parts, kinds, strict=True))
    columns = [call.reshape(call.expand(part, shape), (*shape, 1)) for part in wide]
    return call.op("GatherND", call.args[0], call.op("Concat", *columns, axis=-1))


EXPORTERS: dict[str, Exporter] = {
    **dict.fromkeys(_RESHAPES, lambda s: s.reshape(s.args[0], s.result_shape)),
    **dict.fromkeys(_MARKERS, lambda s: s.args[0]),
    **dict.fromkeys(("zeros", "zeros_like"), _filled(0)),
    **dict.fromkeys(("ones", "ones_like"), _filled(1)),
    **dict.fromkeys(("full", "full_like"), _full),
    "arange": _arange,
    "broadcast_to": lambda s: s.expand(s.args[0], s.result_shape),
    "concat": _concatenate,
    "flip": _flip,
    "gather_elements": _gather_elements,
    "gather_nd": lambda s: s.op(
        "GatherND", s.args[0], _index(s, 1), batch_dims=int(s.attrs.batch_dims)
    ),
    "grad.take_backward": _take_backward,
    "index_tensor": _index_tensor,
    "nn.pad": _pad,
    "permute_dims": _transpose,
    "repeat": _repeat,
    "scatter_elements": _scatter_elements,
    "scatter_nd": _scatter_points,
    "shape_of": lambda s: s.expr.args[0].ty.shape,
    "split": _split,
    "stack": _stack,
    "strided_slice": _slice,
    "take": _take,
    "tile": _tile,
    "tril": _triangle(upper=False),
    "triu": _triangle(upper=True),
    "wrap_param": lambda s: s.cast(s.args[0], s.dtype(), s.result_dtype),
}
