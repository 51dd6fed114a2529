"""The operators that are a whole attention, spelled as an exporter spells one."""

from typing import Any

import numpy as np

from collage.graph.attention import Grouped
from collage.optimizer.frontend.clean.rewrite import Rewrite, Unusual
from collage.optimizer.frontend.masks import PAST_LOWEST, lowest_hides

_LOWEST = float(np.finfo(np.float32).min)
_CHECKED = "/checked lengths"


def projected(r: Rewrite) -> list[str]:
    """`com.microsoft.Attention`, which makes its queries, keys and values from one input."""
    known = "num_heads", "scale", "mask_filter_value", "unidirectional", "qkv_hidden_sizes"
    r.only(*known, do_rotary=0, past_present_share_buffer=0, rotary_embedding_dim=0)
    x, weights, bias, mask, past, added = map(r.input, range(6))
    (batch, length, _), heads = r.shape(x), r.settings["num_heads"]
    widths = r.settings.get("qkv_hidden_sizes") or [r.shape(weights)[1] // 3] * 3
    parts = []
    for start, width in zip(np.cumsum([0, *widths]).tolist(), widths, strict=False):
        part = r.op("MatMul", x, r.slice(weights, 1, start, start + width))
        part = r.op("Add", part, r.slice(bias, 0, start, start + width)) if bias else part
        parts.append(_by_head(r, part, [batch, length, heads, width // heads]))
    query, key, value = parts
    keys = length + (r.shape(past)[3] if past else 0)
    if past:
        earlier = (r.op("Gather", past, r.constant(at, "int64")) for at in range(2))
        key, value = (r.op("Concat", *p, axis=2) for p in zip(earlier, parts[1:], strict=True))
    masks = [added, _mask(r, mask, batch, length, keys)]
    result = _attend(r, query, key, value, widths[0] // heads, masks)
    present = r.op("Concat", *(r.along("Unsqueeze", each, 0) for each in (key, value)), axis=0)
    return [_joined(r, result, [batch, length, widths[2]]), present]


def multi_head(r: Rewrite) -> list[str]:
    r.only("num_heads", "scale", "mask_filter_value", "unidirectional")
    *given, bias, mask, added, past_key, past_value = map(r.input, range(8))
    if not all(given) or len(r.shape(given[0])) != 3 or any(r.node.input[8:]):
        raise Unusual("its operands are packed together, or its cache has a length of its own")
    (batch, length, width), heads, start = r.shape(given[0]), r.settings["num_heads"], 0
    parts, shapes = [], []
    for name in given:
        if len(shape := r.shape(name)) == 3:
            part = r.op("Add", name, r.slice(bias, 0, start, start + shape[2])) if bias else name
            start, name = (
                start + shape[2],
                _by_head(r, part, [*shape[:2], heads, shape[2] // heads]),
            )
            shape = batch, heads, shape[1], shape[2] // heads
        elif past_key or any(r.node.output[1:]):
            raise Unusual("it has a cache beside keys that are split into heads already")
        parts.append(name)
        shapes.append(shape)
    (query, key, value), keys = parts, shapes[1][2] + (r.shape(past_key)[2] if past_key else 0)
    if past_key:
        key, value = (
            r.op("Concat", *pair, axis=2) for pair in ((past_key, key), (past_value, value))
        )
    if r.settings.get("unidirectional") and shapes[1][2] != length:
        raise Unusual("it is causal, with other lengths for its queries and its keys")
    masks = [added, _mask(r, mask, batch, length, keys)]
    result = _attend(r, query, key, value, width // heads, masks)
    return [_joined(r, result, [batch, length, heads * shapes[2][3]]), key, value]


def standard(r: Rewrite) -> list[str] | None:
    """Only one with a mask, or a decoder's whose sizes vary. Any other is imported whole."""
    query, key, value, mask, past_key, past_value, lengths = map(r.input, range(7))
    flat, causal = len(r.shape(query)) == 3, r.settings.get("is_causal")
    heads = r.settings["q_num_heads"] if flat else r.shape(query)[1]
    shared = r.settings["kv_num_heads"] if flat else r.shape(key)[1]
    decodes = (causal or past_key or heads != shared) and r.model.mentions(r.node.input)
    others = r.settings.keys() - {"is_causal", "kv_num_heads", "q_num_heads", "scale"}
    unusual = lengths or any(r.node.output[3:]) or any(r.settings[name] > 0 for name in others)
    unusual = unusual or any("window" in name for name in others if r.settings[name] >= 0)
    if unusual or not (mask or decodes):
        return None
    batch, length, new = r.shape(query)[0], r.shape(query)[-2], r.shape(key)[-2]
    keys = new + (r.shape(past_key)[2] if past_key else 0)
    if mask and r.shape(mask)[-1] != keys:
        return None
    depth, width = (r.shape(name)[-1] // (shared if flat else 1) for name in (key, value))
    if flat:
        query = _by_head(r, query, [batch, length, heads, depth])
        key = _by_head(r, key, [batch, new, shared, depth])
        value = _by_head(r, value, [batch, new, shared, width])
    if past_key:
        key, value = (
            r.op("Concat", *pair, axis=2) for pair in ((past_key, key), (past_value, value))
        )

    def repeated(x: str, size: int) -> str:
        spaced = r.reshape(x, [batch, shared, 1, keys, size])
        spread = r.op("Expand", spaced, r.sizes([batch, shared, heads // shared, keys, size]))
        return r.reshape(spread, [batch, heads, keys, size])

    if mask and r.model.spec(mask).dtype == "bool":
        mask = r.op("Where", mask, r.constant(0), r.constant(-np.inf))
    elif mask and lowest_hides():
        mask = r.op("Mul", mask, r.constant(PAST_LOWEST))
    masks = [mask]
    if causal:
        masks = [
            r.op(
                "Where",
                _later(r, length, keys, keys - new),
                r.constant(-np.inf),
                mask or r.constant(0),
            )
        ]
    used = (key, value) if heads == shared else (repeated(key, depth), repeated(value, width))
    result = _attend(r, query, *used, depth, masks, may_see_nothing=bool(mask))
    return [_joined(r, result, [batch, length, heads * width]) if flat else result, key, value]


def grouped(r: Rewrite) -> list[str] | None:
    """`GroupQueryAttention` stays whole. A lookup before it refuses wrong lengths."""
    if r.input(5).endswith(_CHECKED):
        return None
    try:
        own = Grouped.of(r.node, r.model)
    except NotImplementedError as reason:
        raise Unusual(str(reason)) from None
    fewest = r.op("Min", *(r.sizes([(own.length - 1) * n]) for n in (1, own.past)))
    lengths = r.cast(r.reshape(r.input(5), [own.batch]), "int64")
    lengths = r.op("Where", r.op("Less", lengths, fewest), r.sizes([own.total]), lengths)
    lengths = r.op("Gather", r.counting(own.total), lengths, label="seqlens_k")
    lengths = r.op("Cast", lengths, to=6, label=_CHECKED[1:])
    inputs = [*r.node.input[:5], lengths, *r.node.input[6:]]
    return r.several(r.node.op_type, inputs, len(r.node.output), r.node.domain, **r.settings)


def _by_head(r: Rewrite, x: str, shape: list[Any]) -> str:
    return r.op("Transpose", r.reshape(x, shape), perm=[0, 2, 1, 3])


def _joined(r: Rewrite, x: str, shape: list[Any]) -> str:
    return r.reshape(r.op("Transpose", x, perm=[0, 2, 1, 3]), shape)


def _attend(
    r: Rewrite,
    query: str,
    key: str,
    value: str,
    depth: int,
    masks: list[str],
    may_see_nothing: bool = False,
) -> str:
    added = [mask for mask in masks if mask]
    while len(added) > 1:
        added[-2:] = [r.op("Add", *added[-2:])]
    scores = r.op("MatMul", query, r.op("Transpose", key, perm=[0, 1, 3, 2]))
    scores = r.op("Mul", scores, r.constant(r.settings.get("scale") or depth**-0.5))
    weights = r.op("Softmax", r.op("Add", scores, *added) if added else scores, axis=3)
    if may_see_nothing:
        blind = r.op("Equal", r.along("ReduceMax", added[0], -1), r.constant(-np.inf))
        weights = r.op("Where", blind, r.constant(0), weights)
    return r.op("MatMul", weights, value)


def _later(r: Rewrite, length: Any, keys: Any, past: Any) -> str:
    """For each query, the keys that come after its own."""
    own = r.reshape(r.op("Add", r.counting(length), r.sizes([past])), [length, 1])
    return r.op("Less", own, r.counting(keys))


def _mask(r: Rewrite, mask: str, batch: Any, length: Any, keys: Any) -> str:
    """What ONNX Runtime adds to the scores. A later key's number replaces that for padding."""
    padding = mask and _padding(r, mask, batch, length, keys)
    if not r.settings.get("unidirectional"):
        return padding
    later = _later(r, length, keys, keys - length)
    return r.op("Where", later, r.constant(_LOWEST), padding or r.constant(0))


def _padding(r: Rewrite, mask: str, batch: Any, length: Any, keys: Any) -> str:
    shape, places = r.shape(mask), r.cast(r.counting(keys), "int32")
    if shape in ((batch, keys), (batch, length, keys)):
        seen = r.op("Greater", mask, r.constant(0, "int32"))
    elif shape == (batch,):
        seen = r.op("Less", places, r.reshape(mask, [batch, 1]))
    elif shape == (2 * batch,):
        ends, starts = (r.reshape(r.slice(mask, 0, n, n + batch), [batch, 1]) for n in (0, batch))
        seen = r.op("And", r.op("Less", places, ends), r.op("Not", r.op("Less", places, starts)))
    else:
        raise Unusual("its mask has an unusual shape")
    filler = r.constant(r.settings.get("mask_filter_value", -10000.0))
    added = r.op("Where", seen, r.constant(0), filler)
    return r.reshape(added, [batch, 1, length if len(shape) == 3 else 1, keys])
