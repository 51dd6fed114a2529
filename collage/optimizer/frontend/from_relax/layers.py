"""Convolutions, pools, normalizations, attention and losses, as ONNX."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from collage.optimizer.frontend.from_relax.writer import Exporter, RelaxCall, Value


def _reordered(call: RelaxCall, value: str, source: str, wanted: str) -> str:
    call.require(sorted(source) == sorted(wanted))
    order = [source.index(letter) for letter in wanted]
    return value if source == wanted else call.op("Transpose", value, perm=order)


def _space(call: RelaxCall) -> str:
    return "DHW"[5 - len(call.shape()) :]


def _window(call: RelaxCall) -> dict[str, Any]:
    names = {"strides": "strides", "pads": "padding", "dilations": "dilation"}
    return {name: [int(n) for n in getattr(call.attrs, own)] for name, own in names.items()}


def _convolution(call: RelaxCall) -> Value:
    attrs, space, settings = call.attrs, _space(call), _window(call)
    call.require(call.dtype(0) == call.dtype(1) == call.result_dtype and "float" in call.dtype())
    if transposed := call.expr.op.name.endswith("transpose"):
        settings["output_padding"] = [int(n) for n in attrs.output_padding]
    image = _reordered(call, call.args[0], attrs.data_layout, f"NC{space}")
    order = ("IO" if transposed else "OI") + space
    weight = _reordered(call, call.args[1], attrs.kernel_layout, order)
    kind = "ConvTranspose" if transposed else "Conv"
    result = call.op(kind, image, weight, group=int(attrs.groups), **settings)
    return _reordered(call, result, f"NC{space}", attrs.out_layout)


def _pool(call: RelaxCall) -> Value:
    attrs, plain = call.attrs, f"NC{_space(call)}"
    call.require("float" in call.dtype())
    settings = _window(call) | {"kernel_shape": [int(n) for n in attrs.pool_size]}
    if averages := "avg" in call.expr.op.name:
        settings["count_include_pad"] = int(attrs.count_include_pad)
    image = _reordered(call, call.args[0], attrs.layout, plain)
    kind = "AveragePool" if averages else "MaxPool"
    result = call.op(kind, image, ceil_mode=int(attrs.ceil_mode), **settings)
    return _reordered(call, result, plain, attrs.out_layout)


def _adaptive_pool(call: RelaxCall) -> Value:
    attrs, space = call.attrs, _space(call)
    image = _reordered(call, call.args[0], attrs.layout, f"NC{space}")
    before = [call.shape()[attrs.layout.index(letter)] for letter in space]
    after = [call.result_shape[attrs.out_layout.index(letter)] for letter in space]
    call.require(not any(np.mod(before, after)))
    if math.prod(after) == 1:
        result = call.op("GlobalAveragePool", image)
    else:
        steps = np.floor_divide(before, after).tolist()
        result = call.op("AveragePool", image, kernel_shape=steps, strides=steps)
    return _reordered(call, result, f"NC{space}", attrs.out_layout)


def _resize(call: RelaxCall) -> Value:
    attrs = call.attrs
    mode = attrs.coordinate_transformation_mode
    call.require(attrs.layout == "NCHW" and call.dtype() == call.result_dtype == "float32")
    if attrs.method == "linear":
        call.require(mode in ("half_pixel", "align_corners") and min(call.result_shape[2:]) > 1)
        settings = {"mode": "linear"}
    else:
        call.require(attrs.method == "nearest_neighbor" and mode == "asymmetric")
        call.require(attrs.rounding_method in ("", "floor"))
        call.require(not any(np.mod(call.result_shape, call.shape())))
        settings = {"mode": "nearest", "nearest_mode": "floor"}
    inputs = call.args[0], "", "", call.integers(call.result_shape)
    return call.op("Resize", *inputs, coordinate_transformation_mode=mode, **settings)


def _standardized(call: RelaxCall, x: str, axes: Sequence[int]) -> tuple[str, str, str]:
    """With the mean and the variance."""
    mean = call.reduce("Mean", x, axes)
    centred = call.op("Sub", x, mean)
    variance = call.reduce("Mean", call.op("Mul", centred, centred), axes)
    deviation = call.op("Sqrt", call.op("Add", variance, call.scalar(call.attrs.epsilon)))
    return call.op("Div", centred, deviation), mean, variance


def _along(call: RelaxCall, vector: str, axis: int) -> str:
    return call.reshape(vector, [-1] + [1] * (len(call.shape()) - 1 - axis))


def _affine(call: RelaxCall, unit: str, axis: int) -> str:
    call.require(call.attrs.scale and call.attrs.center)
    scale, shift = (_along(call, term, axis) for term in call.args[1:3])
    return call.op("Add", call.op("Mul", unit, scale), shift)


def _batch_norm(call: RelaxCall) -> Value:
    attrs, rank, (x, scale, shift, *moving) = call.attrs, len(call.shape()), call.args
    axis = int(attrs.axis) % rank
    if not attrs.scale:
        scale = call.writer.constant(np.ones(call.shape(1)), call.dtype())
    if not attrs.center:
        shift = call.writer.constant(np.zeros(call.shape(1)), call.dtype())
    if not attrs.training and axis == 1:
        terms = x, scale, shift, *moving
        return call.op("BatchNormalization", *terms, epsilon=float(attrs.epsilon)), *moving
    if attrs.training:
        unit, *found = _standardized(call, x, [a for a in range(rank) if a != axis])
        for index, statistic in enumerate(found):
            new = call.op("Mul", call.reshape(statistic, [-1]), call.scalar(attrs.momentum))
            old = call.op("Mul", moving[index], call.scalar(1 - attrs.momentum))
            moving[index] = call.op("Add", old, new)
    else:
        mean, variance = (_along(call, term, axis) for term in moving)
        deviation = call.op("Sqrt", call.op("Add", variance, call.scalar(attrs.epsilon)))
        unit = call.op("Div", call.op("Sub", x, mean), deviation)
    scaled = call.op("Mul", unit, _along(call, scale, axis))
    return call.op("Add", scaled, _along(call, shift, axis)), *moving


def _last_axes(call: RelaxCall) -> list[int]:
    rank = len(call.shape())
    axes = [int(axis) % rank for axis in call.attrs.axes]
    call.require(axes == list(range(rank - len(axes), rank)) and call.dtype() != "float16")
    return axes


def _layer_norm(call: RelaxCall) -> Value:
    call.require(call.attrs.scale and call.attrs.center)
    settings = {"axis": _last_axes(call)[0], "epsilon": float(call.attrs.epsilon)}
    return call.op("LayerNormalization", *call.args, **settings)


def _rms_norm(call: RelaxCall) -> Value:
    x, scale = call.args
    power = call.reduce("Mean", call.op("Mul", x, x), _last_axes(call))
    size = call.op("Sqrt", call.op("Add", power, call.scalar(call.attrs.epsilon)))
    return call.op("Mul", call.op("Div", x, size), scale)


def _group_norm(call: RelaxCall) -> Value:
    shape, attrs = call.shape(), call.attrs
    call.require(attrs.channel_axis == 1 and list(attrs.axes) == list(range(2, len(shape))))
    call.require(call.dtype() != "float16")
    groups = call.reshape(call.args[0], (shape[0], int(getattr(attrs, "num_groups", shape[1])), -1))
    return _affine(call, call.reshape(_standardized(call, groups, [2])[0], shape), 1)


def _attention(call: RelaxCall) -> Value:
    (_, queries, heads, width), (_, keys, shared, _) = call.shape(0), call.shape(1)
    attrs = call.attrs
    call.require(heads == shared and attrs.window_size is None)
    orders = ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3])
    q, k, v = (call.op("Transpose", x, perm=p) for x, p in zip(call.args, orders, strict=False))
    scale = width**-0.5 if attrs.scale is None else float(attrs.scale)
    scores = call.op("Mul", call.op("MatMul", q, k), call.scalar(scale))
    for bias in call.args[3:]:
        scores = call.op("Add", scores, bias)
    if attrs.causal_mask is not None:
        call.require(keys >= queries)
        seen = np.tri(queries, keys, 0 if attrs.causal_mask == "TopLeft" else keys - queries)
        mask = call.writer.constant(np.where(seen, 0, -np.inf), call.dtype())
        scores = call.op("Add", scores, mask)
    context = call.op("MatMul", call.op("Softmax", scores, axis=-1), v)
    return call.op("Transpose", context, perm=orders[0])


def _cross_entropy(call: RelaxCall) -> Value:
    shape = call.shape()
    total = call.reduce("Sum", call.op("Mul", *call.args), range(len(shape)), keep=False)
    return call.op("Div", total, call.scalar(-shape[0] if len(shape) > 1 else -1))


def _targets(call: RelaxCall, first: int) -> tuple[str, str, str]:
    """For a loss whose predictions are that argument: its targets, with a class axis of 1 and 0
    for those ignored; which are kept; and each one's weight, negated and shared out."""
    shape, targets = call.shape(first), call.args[first + 1]
    call.require(len(shape) > 1)
    targets = call.cast(targets, call.dtype(first + 1), "int64")
    targets = call.reshape(targets, (shape[0], 1, *shape[2:]))
    ignored = call.op("Equal", targets, call.integers(call.attrs.ignore_index))
    targets = call.op("Where", ignored, call.integers(0), targets)
    weights = call.args[first + 2 :]
    weight = call.op("Gather", weights[0], targets) if weights else call.scalar(1)
    weight = call.op("Where", ignored, call.scalar(0), weight)
    if call.attrs.reduction == "mean":
        weight = call.op("Div", weight, call.reduce("Sum", weight, range(len(shape))))
    return targets, ignored, call.op("Neg", weight)


def _nll_loss(call: RelaxCall) -> Value:
    targets, ignored, factor = _targets(call, 0)
    picked = call.op("GatherElements", call.args[0], targets, axis=1)
    losses = call.op("Mul", call.op("Where", ignored, call.scalar(0), picked), factor)
    if call.attrs.reduction == "none":
        return call.reshape(losses, call.result_shape)
    return call.reduce("Sum", losses, range(len(call.shape())), keep=False)


def _nll_loss_backward(call: RelaxCall) -> Value:
    targets, _, factor = _targets(call, 1)
    (batch, count, *rest), slope = call.result_shape, call.args[0]
    if call.attrs.reduction == "none":
        slope = call.reshape(slope, (batch, 1, *rest))
    classes = call.integers(np.arange(count).reshape(count, *[1] * len(rest)))
    hit = call.op("Equal", targets, classes)
    return call.op("Where", hit, call.op("Mul", factor, slope), call.scalar(0))


EXPORTERS: dict[str, Exporter] = {
    **{f"nn.conv{n}d{kind}": _convolution for n in "123" for kind in ("", "_transpose")},
    **{f"nn.{kind}_pool{n}d": _pool for n in "123" for kind in ("avg", "max")},
    **{f"nn.adaptive_avg_pool{n}d": _adaptive_pool for n in "123"},
    "grad.nll_loss_backward": _nll_loss_backward,
    "image.resize2d": _resize,
    "nn.attention": _attention,
    "nn.attention_bias": _attention,
    "nn.batch_norm": _batch_norm,
    "nn.cross_entropy_with_logits": _cross_entropy,
    "nn.dropout": lambda s: (s.args[0], s.expand(s.scalar(1), s.shape())),
    "nn.group_norm": _group_norm,
    "nn.instance_norm": _group_norm,
    "nn.layer_norm": _layer_norm,
    "nn.nll_loss": _nll_loss,
    "nn.rms_norm": _rms_norm,
}
