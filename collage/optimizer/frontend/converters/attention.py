"""The one-operator attention, spelled out, so that one pattern matches both forms."""

import functools

import numpy as np
import onnx
from tvm import relax

from collage.graph.graph import Expr, dtype_of, shape_of
from collage.optimizer.frontend.converters.site import Converter, Site, filled, op
from collage.optimizer.frontend.masks import PAST_LOWEST, lowest_hides

_KNOWN = {"is_causal", "kv_num_heads", "q_num_heads", "qk_matmul_output_mode", "scale", "softcap"}
_KNOWN |= {"left_window_size", "right_window_size", "softmax_precision"}


def _attention(site: Site) -> Expr:
    if unknown := {attribute.name for attribute in site.node.attribute} - _KNOWN:
        raise NotImplementedError(f"its attribute {min(unknown)!r} is not known")
    if site.setting("softmax_precision", 1) != onnx.TensorProto.FLOAT:
        raise NotImplementedError("it asks for a softmax in another precision than float32")
    flat, (batch, *_, queries, width) = len(site.shape) == 3, site.shape
    heads = site.setting("q_num_heads") if flat else site.shape[1]
    shared = site.setting("kv_num_heads") if flat else shape_of(site.inputs[1])[1]
    past = 0 if site.input(4) is None else shape_of(site.inputs[4])[2]
    keys = past + shape_of(site.inputs[1])[-2]

    def by_head(index: int, count: int) -> Expr:
        x = site.inputs[index]
        if flat:
            x = op.permute_dims(op.reshape(x, (*shape_of(x)[:2], count, -1)), [0, 2, 1, 3])
        return op.concat([site.inputs[index + 3], x], 2) if index and past else x

    presents = key, value = by_head(1, shared), by_head(2, shared)
    if heads != shared:
        key, value = (op.repeat(x, heads // shared, 1) for x in presents)
    scores = op.matmul(by_head(0, heads), op.permute_dims(key, [0, 1, 3, 2]))
    scale = site.setting("scale", (width // heads if flat else width) ** -0.5)
    capped = scaled = op.multiply(scores, site.scalar(scale))
    if (cap := site.setting("softcap", 0)) > 0:
        capped = op.multiply(op.tanh(op.divide(scaled, site.scalar(cap))), site.scalar(cap))
    mask, may_see_nothing = _mask(site, batch, queries, keys, past)
    masked = capped if mask is None else op.add(capped, mask)
    weights = op.nn.softmax(masked, -1)
    if may_see_nothing:
        blind = op.equal(op.max(mask, -1, keepdims=True), site.scalar(-np.inf))
        weights = op.where(blind, site.scalar(0), weights)
    context = op.matmul(weights, value)
    if flat:
        context = op.reshape(op.permute_dims(context, [0, 2, 1, 3]), site.result_shape)
    shown = (scaled, capped, masked, weights)[site.setting("qk_matmul_output_mode", 0)]
    return [context, *presents, shown][: len(site.node.output)]


def _mask(site: Site, batch: int, queries: int, keys: int, past: int) -> tuple[Expr | None, bool]:
    """What is added to the scores, and whether it might hide all of a query's keys."""
    mask, lengths = site.input(3), site.input(6)
    zero, hidden = site.scalar(0), site.scalar(-np.inf)
    if mask is not None:
        *outer, covered = shape_of(mask)
        selects = dtype_of(mask) == "bool"
        if covered < keys:
            rest = filled((*outer, keys - covered), 0 if selects else -np.inf, dtype_of(mask))
            mask = op.concat([mask, rest], -1)
        if dtype_of(mask) == "float32" and lowest_hides():
            mask = op.multiply(mask, site.scalar(PAST_LOWEST))
        mask = op.where(mask, zero, hidden) if selects else mask
    left = site.setting("left_window_size", -1)
    right = 0 if site.setting("is_causal") else site.setting("right_window_size", -1)
    ahead = np.arange(keys) - np.arange(queries)[:, None]
    if lengths is None:
        seen = ((left < 0) | (ahead - past >= -left)) & ((right < 0) | (ahead - past <= right))
        if mask is not None:
            return mask if seen.all() else op.where(site.weight(seen), mask, hidden), True
        window = None if seen.all() else site.weight(np.where(seen, 0, -np.inf).astype(site.dtype))
        return window, not seen.any(1).all()
    # The queries are the last of the keys that are not padding.
    lengths = op.reshape(lengths, (batch, 1, 1, 1))
    offsets = op.subtract(site.weight(ahead + queries), lengths)
    tests = [op.less(site.weight(np.arange(keys)), lengths)]
    tests += [op.greater_equal(offsets, relax.const(-left, "int64"))] * (left >= 0)
    tests += [op.less_equal(offsets, relax.const(right, "int64"))] * (right >= 0)
    return op.where(
        functools.reduce(op.logical_and, tests), zero if mask is None else mask, hidden
    ), True


CONVERTERS: dict[str, Converter] = {"Attention": _attention}
