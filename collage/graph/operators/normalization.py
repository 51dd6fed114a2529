"""Normalizations, and softmax."""

import functools
import math
from collections.abc import Sequence

import numpy as np

from collage.graph import dependence
from collage.graph.intervals import Interval
from collage.graph.operators import Operator, Shape, Trait, fused
from collage.graph.operators.windows import fixed_channels, fixed_weights
from collage.graph.relax import Expr, Import, cast, op
from collage.graph.site import Rewrite, Site


def scale_and_shift(site: Site) -> tuple[np.ndarray, np.ndarray] | None:
    """A batch normalization as those for each channel, in float64, if it is no more than that."""
    trains = site.setting("training_mode") or any(site.node.output[1:])
    terms = [term.astype(float) for term in map(site.constant_at, range(1, 5)) if term is not None]
    if trains or not site.setting("spatial", 1) or len(terms) < 4:
        return None
    gamma, beta, mean, variance = terms
    scale = gamma / np.sqrt(variance + site.setting("epsilon", 1e-5))
    return scale, beta - mean * scale


def _batch_normalization(site: Import) -> Expr | None:
    if (terms := scale_and_shift(site)) is None:
        return _batch_statistics(site) if site.setting("training_mode") else None
    scale, shift = (site.per_channel(site.weight(term.astype(site.dtype()))) for term in terms)
    return op.add(op.multiply(site.operands[0], scale), shift)


def _batch_statistics(site: Import) -> Expr:
    """A batch normalization in training, which also gives the running mean and variance."""
    x, scale, shift, *running = site.operands
    axes, momentum = [0, *range(2, len(site.shape()))], site.setting("momentum", 0.9)
    mean = op.mean(x, axes, keepdims=True)
    centred = op.subtract(x, mean)
    unit = op.multiply(centred, _inverse_deviation(site, centred, axes))
    results = [op.add(op.multiply(unit, site.per_channel(scale)), site.per_channel(shift))]
    found = (op.mean(x, axes), op.mean(op.multiply(centred, centred), axes))
    for old, new in zip(running, found, strict=True):
        kept = op.multiply(old, site.scalar(momentum))
        results.append(op.add(kept, op.multiply(new, site.scalar(1 - momentum))))
    return results


def _softmax(site: Import) -> Expr | None:
    shape = site.result_shape
    axis = site.setting("axis", 1 if site.opset < 13 else -1) % len(shape)
    if axis == len(shape) - 1 or site.opset >= 13:
        return op.nn.softmax(site.operands[0], axis)
    rows = op.reshape(site.operands[0], (math.prod(shape[:axis]), math.prod(shape[axis:])))
    return op.reshape(op.nn.softmax(rows, 1), shape)


def _beside_softmax(site: Site) -> dependence.Along:
    return (dependence.from_axis(1) if site.opset < 13 else dependence.one_axis(-1))(site)


def _by_rows(site: Site) -> dependence.Along:
    """A scale or a shift may have the axes before the rows too."""
    every = dependence.broadcasting(site)
    return {axis: every[axis] for axis in dependence.from_axis(-1)(site)}


def _by_channel(site: Site) -> dependence.Along:
    site.require(not site.setting("training_mode") and not site.wants(1))
    site.require(site.setting("spatial", 1))
    return dependence.except_for(lambda site: [1])(site)


def _inverse_deviation(site: Import, centred: Expr, axes: Sequence[int]) -> Expr:
    variance = op.mean(op.multiply(centred, centred), axes, keepdims=True)
    return op.rsqrt(op.add(variance, site.scalar(site.setting("epsilon", 1e-5))))


def _to_unit_norm(site: Import) -> Expr:
    """A row of zeros stays so."""
    x, squares, zero = site.operands[0], site.setting("p", 2) == 2, site.scalar(0)
    total = op.sum(op.multiply(x, x) if squares else op.abs(x), site.setting("axis", -1), True)
    return op.where(op.equal(total, zero), zero, op.divide(x, op.sqrt(total) if squares else total))


def _trailing_axes(site: Import) -> tuple[list[int], bool]:
    """The axes to normalize, and whether the scale and the shift have exactly their shape."""
    axis = site.setting("axis", -1) % len(site.shape())
    terms = filter(None, site.node.input[1:])
    fits = all((site.shape(t), site.dtype(t)) == (site.shape()[axis:], site.dtype()) for t in terms)
    return list(range(axis, len(site.shape()))), fits


def _layer_normalization(site: Import) -> Expr | None:
    """TVM's gives no statistics, and takes the axes from the shape of the scale."""
    axes, fits = _trailing_axes(site)
    if fits and not any(site.node.output[1:]):
        return None
    mean = op.mean(site.operands[0], axes, keepdims=True)
    centred = op.subtract(site.operands[0], mean)
    inverse = _inverse_deviation(site, centred, axes)
    result = op.multiply(op.multiply(centred, inverse), site.operands[1])
    result = result if site.operand(2) is None else op.add(result, site.operands[2])
    return [result, *(cast(value, site.dtype(), "float32") for value in (mean, inverse))]


def _rms_normalization(site: Import) -> Expr | None:
    axes, fits = _trailing_axes(site)
    if fits:
        return None
    unit = op.multiply(site.operands[0], _inverse_deviation(site, site.operands[0], axes))
    return op.multiply(cast(unit, site.dtype(), site.result_dtype), site.operands[1])


def _simplified(site: Import) -> Expr:
    axes, fits = _trailing_axes(site)
    usual = fits and site.dtype() == "float32" and not site.wants(1)
    site.require(usual, "it gives its statistics, or has another type or shape")
    return op.nn.rms_norm(*site.operands, axes, site.setting("epsilon", 1e-5))


def _fixed_rows(site: Site) -> bool:
    rows = site.shape()[site.setting("axis", -1) :]
    return fixed_weights(site) and all(isinstance(size, int) for size in rows)


def _like_input(site: Site) -> list[tuple[str, Shape]]:
    """ONNX infers nothing for these, at least in older versions."""
    site.require(len(site.node.output) == 1)
    shape = site.model.spec(site.input(0)).shape
    site.require(shape is not None and site.dtype(1) == site.dtype())
    return [(site.dtype(), [None if isinstance(size, str) else size for size in shape or ()])]


def _group_normalization(site: Import) -> Expr:
    """In two passes. TVM's takes the variance as a difference of squares, which cancels."""
    (batch, channels, *rest), groups = site.shape(), site.setting("num_groups")
    x = op.reshape(site.operands[0], (batch, groups, channels // groups, math.prod(rest)))
    centred = op.subtract(x, op.mean(x, [2, 3], keepdims=True))
    unit = op.multiply(centred, _inverse_deviation(site, centred, [2, 3]))
    # Before opset 21 these are by group, and from then on by channel.
    scale, shift = (op.reshape(term, (groups, -1, 1)) for term in site.operands[1:])
    return op.reshape(op.add(op.multiply(unit, scale), shift), site.shape())


def _mean_variance_normalization(site: Import) -> Expr:
    axes = site.setting("axes", [0, 2, 3])
    centred = op.subtract(site.operands[0], op.mean(site.operands[0], axes, keepdims=True))
    deviation = op.sqrt(op.mean(op.multiply(centred, centred), axes, keepdims=True))
    return op.divide(centred, op.add(deviation, site.scalar(1e-9)))


def _layer_norm(r: Rewrite, x: str, gain: str, shift: str, epsilon: float) -> str:
    if r.opset >= 17:
        return r.op("LayerNormalization", x, gain, *filter(None, [shift]), epsilon=epsilon)
    centred = r.op("Sub", x, r.along("ReduceMean", x, -1))
    variance = r.along("ReduceMean", r.op("Mul", centred, centred), -1)
    unit = r.op("Div", centred, r.op("Sqrt", r.op("Add", variance, r.constant(epsilon))))
    return r.sum(r.op("Mul", unit, gain), shift)


def _skip(r: Rewrite, simplified: bool) -> list[str]:
    r.only("epsilon")
    x, skip, gain, epsilon = *map(r.input, range(3)), r.setting("epsilon", 1e-12)
    total = r.sum(x, r.input(3 if simplified else 4), skip)
    if simplified:
        result = r.op("SimplifiedLayerNormalization", total, gain, axis=-1, epsilon=epsilon)
    else:
        result = _layer_norm(r, total, gain, r.input(3), epsilon)
    return [result, "", "", total]


def _embed(r: Rewrite) -> list[str]:
    r.only("epsilon", "mask_index_type")
    ids, segments, words, places, kinds, gain, shift, mask, positions = map(r.input, range(9))
    batch, length = r.shape(ids)
    placed = (
        r.take(places, positions, "int32")
        if positions
        else r.op("Gather", places, r.counting(length))
    )
    total = r.sum(
        r.take(words, ids, "int32"), placed, segments and r.take(kinds, segments, "int32")
    )
    if mask:
        ones = r.cast(r.op("Equal", mask, r.constant(1, "int32")), "int32")
        lengths = r.along("ReduceSum", ones, 1, keepdims=0)
    else:
        lengths = r.op("Expand", r.constant(0, "int32"), r.sizes([batch]))
    return [_layer_norm(r, total, gain, shift, r.setting("epsilon", 1e-12)), lengths, total]


_TRAITS = Trait.NORMALIZES | Trait.STAYS_FINITE

OPERATORS = [
    Operator(
        "BatchNormalization",
        _TRAITS,
        along=_by_channel,
        relax=_batch_normalization,
        any_size=fixed_channels,
    ),
    Operator("InstanceNormalization", _TRAITS, along=dependence.by_batch, any_size=fixed_weights),
    Operator(
        "GroupNormalization",
        _TRAITS | Trait.BY_SQUARES,
        types=_like_input,
        along=dependence.by_batch,
        relax=_group_normalization,
        any_size=fixed_weights,
    ),
    Operator(
        "LayerNormalization",
        _TRAITS,
        along=_by_rows,
        relax=_layer_normalization,
        any_size=_fixed_rows,
    ),
    Operator(
        "RMSNormalization", _TRAITS, along=_by_rows, relax=_rms_normalization, any_size=_fixed_rows
    ),
    Operator(
        "SimplifiedLayerNormalization",
        _TRAITS,
        types=_like_input,
        along=_by_rows,
        relax=_simplified,
        any_size=_fixed_rows,
    ),
    Operator(
        "MeanVarianceNormalization",
        Trait.NORMALIZES | Trait.BY_SQUARES,
        relax=_mean_variance_normalization,
        any_size=True,
    ),
    Operator(
        "LpNormalization",
        Trait.NORMALIZES,
        along=dependence.one_axis(-1),
        relax=_to_unit_norm,
        any_size=True,
    ),
    Operator("LRN", Trait.ERRATIC, along=dependence.by_batch, any_size=True),
    Operator(
        "Softmax",
        Trait.ENDS_MASK,
        logits=0,
        bounds=lambda site, x: Interval(0, 1, not x[0].finite),
        along=_beside_softmax,
        relax=_softmax,
        any_size=True,
    ),
    Operator("LogSoftmax", Trait.STAYS_FINITE, along=_beside_softmax, any_size=True),
    fused("com.microsoft.EmbedLayerNormalization", _embed),
    fused("com.microsoft.SkipLayerNormalization", functools.partial(_skip, simplified=False)),
    fused(
        "com.microsoft.SkipSimplifiedLayerNormalization", functools.partial(_skip, simplified=True)
    ),
]
