"""Normalizations, and softmax."""

import math
from collections.abc import Sequence

import numpy as np

from collage.graph.graph import Expr, dtype_of, shape_of
from collage.optimizer.frontend.clean.convolutions import normalization_terms
from collage.optimizer.frontend.converters.site import Converter, Site, cast, op


def _batch_normalization(site: Site) -> Expr | None:
    terms = normalization_terms(site.node, site.model)
    if terms is None:
        return _batch_statistics(site) if site.setting("training_mode") else None
    dtype = dtype_of(site.inputs[0])
    scale, shift = (site.per_channel(site.weight(term.astype(dtype))) for term in terms)
    return op.add(op.multiply(site.inputs[0], scale), shift)


def _batch_statistics(site: Site) -> Expr:
    """A batch normalization in training, which also gives the running mean and variance."""
    x, scale, shift, *running = site.inputs
    axes, momentum = [0, *range(2, len(site.shape))], site.setting("momentum", 0.9)
    mean = op.mean(x, axes, keepdims=True)
    centred = op.subtract(x, mean)
    unit = op.multiply(centred, _inverse_deviation(site, centred, axes))
    results = [op.add(op.multiply(unit, site.per_channel(scale)), site.per_channel(shift))]
    found = (op.mean(x, axes), op.mean(op.multiply(centred, centred), axes))
    for old, new in zip(running, found, strict=True):
        kept = op.multiply(old, site.scalar(momentum))
        results.append(op.add(kept, op.multiply(new, site.scalar(1 - momentum))))
    return results


def _softmax(site: Site) -> Expr | None:
    shape = site.result_shape
    axis = site.setting("axis", 1 if site.model.opsets[""] < 13 else -1) % len(shape)
    if axis == len(shape) - 1 or site.model.opsets[""] >= 13:
        return op.nn.softmax(site.inputs[0], axis)
    rows = op.reshape(site.inputs[0], (int(np.prod(shape[:axis])), int(np.prod(shape[axis:]))))
    return op.reshape(op.nn.softmax(rows, 1), shape)


def _inverse_deviation(site: Site, centred: Expr, axes: Sequence[int]) -> Expr:
    variance = op.mean(op.multiply(centred, centred), axes, keepdims=True)
    return op.rsqrt(op.add(variance, site.scalar(site.setting("epsilon", 1e-5))))


def _trailing_axes(site: Site) -> tuple[list[int], bool]:
    """The axes to normalize, and whether the scale and the shift have exactly their shape."""
    axis = site.setting("axis", -1) % len(site.shape)
    terms = [term for term in site.inputs[1:] if term is not None]
    fits = all((shape_of(t), dtype_of(t)) == (site.shape[axis:], site.dtype) for t in terms)
    return list(range(axis, len(site.shape))), fits


def _layer_normalization(site: Site) -> Expr | None:
    """TVM's gives no statistics, and takes the axes from the shape of the scale."""
    axes, fits = _trailing_axes(site)
    if fits and not any(site.node.output[1:]):
        return None
    mean = op.mean(site.inputs[0], axes, keepdims=True)
    centred = op.subtract(site.inputs[0], mean)
    inverse = _inverse_deviation(site, centred, axes)
    result = op.multiply(op.multiply(centred, inverse), site.inputs[1])
    result = result if site.input(2) is None else op.add(result, site.inputs[2])
    return [result, *(cast(value, site.dtype, "float32") for value in (mean, inverse))]


def _rms_normalization(site: Site) -> Expr | None:
    axes, fits = _trailing_axes(site)
    if fits:
        return None
    unit = op.multiply(site.inputs[0], _inverse_deviation(site, site.inputs[0], axes))
    return op.multiply(cast(unit, site.dtype, site.result_dtype), site.inputs[1])


def _group_normalization(site: Site) -> Expr:
    """In two passes. TVM's takes the variance as a difference of squares, which cancels."""
    (batch, channels, *rest), groups = site.shape, site.setting("num_groups")
    x = op.reshape(site.inputs[0], (batch, groups, channels // groups, math.prod(rest)))
    centred = op.subtract(x, op.mean(x, [2, 3], keepdims=True))
    unit = op.multiply(centred, _inverse_deviation(site, centred, [2, 3]))
    # Before opset 21 these are by group, and from then on by channel.
    scale, shift = (op.reshape(term, (groups, -1, 1)) for term in site.inputs[1:])
    return op.reshape(op.add(op.multiply(unit, scale), shift), site.shape)


def _mean_variance_normalization(site: Site) -> Expr:
    axes = site.setting("axes", [0, 2, 3])
    centred = op.subtract(site.inputs[0], op.mean(site.inputs[0], axes, keepdims=True))
    deviation = op.sqrt(op.mean(op.multiply(centred, centred), axes, keepdims=True))
    return op.divide(centred, op.add(deviation, site.scalar(1e-9)))


CONVERTERS: dict[str, Converter] = {
    "BatchNormalization": _batch_normalization,
    "GroupNormalization": _group_normalization,
    "LayerNormalization": _layer_normalization,
    "MeanVarianceNormalization": _mean_variance_normalization,
    "RMSNormalization": _rms_normalization,
    "Softmax": _softmax,
}
