"""The operators that are a whole attention, spelled as an exporter spells one."""

import functools
from collections.abc import Sequence

import numpy as np
import onnx

from collage.errors import UnavailableError
from collage.graph.operators import Requirement, Trait, fused
from collage.graph.relax import Expr, Import, const, filled, op
from collage.graph.site import Rewrite, Site
from collage.graph.sizes import Size
from collage.runtime.externals import onnxruntime as engine

_LOWEST = float(np.finfo(np.float32).min)
_USUAL = {"is_causal", "kv_num_heads", "q_num_heads", "scale"}
_WINDOW = {"left_window_size", "right_window_size"}
_PROBE = """<ir_version: 10, opset_import: ["": 23]>
    g (float[1,1,2,2] x, float[2,2] mask) => (float[1,1,2,2] y) { y = Attention(x, x, x, mask) }"""


@functools.cache
def _hiding() -> float:
    """A query whose whole mask is this or less gives zeros. Older references need an infinity."""
    model, ones = onnx.parser.parse_model(_PROBE), np.ones((1, 1, 2, 2), np.float32)
    try:
        session = engine.open_session(model.SerializeToString(), 1, optimize=False)
    except UnavailableError:
        return -np.inf
    (result,) = engine.run(session, {"x": ones, "mask": ones[0, 0] * _LOWEST})
    return -np.inf if result.any() else _LOWEST


def _attention(site: Import) -> Expr:
    """The standard operator, where it has stayed whole."""
    site.only(*_USUAL, *_WINDOW, "qk_matmul_output_mode", "softcap", softmax_precision=1)
    flat, (batch, *_, queries, width) = len(site.shape()) == 3, site.shape()
    heads = site.setting("q_num_heads") if flat else site.shape()[1]
    shared = site.setting("kv_num_heads") if flat else site.shape(1)[1]
    past = 0 if site.operand(4) is None else site.shape(4)[2]
    keys = past + site.shape(1)[-2]

    def by_head(index: int, count: int) -> Expr:
        x = site.operands[index]
        if flat:
            x = op.permute_dims(op.reshape(x, (*site.shape(index)[:2], count, -1)), [0, 2, 1, 3])
        return op.concat([site.operands[index + 3], x], 2) if index and past else x

    presents = key, value = by_head(1, shared), by_head(2, shared)
    if heads != shared:
        key, value = (op.repeat(x, heads // shared, 1) for x in presents)
    scores = op.matmul(by_head(0, heads), op.permute_dims(key, [0, 1, 3, 2]))
    scale = site.setting("scale", (width // heads if flat else width) ** -0.5)
    capped = scaled = op.multiply(scores, site.scalar(scale))
    if (cap := site.setting("softcap", 0)) > 0:
        capped = op.multiply(op.tanh(op.divide(scaled, site.scalar(cap))), site.scalar(cap))
    mask, may_see_nothing = _whole_mask(site, queries, keys, past)
    if site.input(6):
        seen, may_see_nothing = _within_lengths(site, batch, queries, keys), True
        padding = op.where(seen, site.scalar(0), site.scalar(-np.inf))
        mask = padding if mask is None else op.add(mask, padding)
    masked = capped if mask is None else op.add(capped, mask)
    if site.input(6) and not site.input(3):  # the reference then replaces the padding's scores
        masked = op.where(seen, capped, site.scalar(float(np.finfo(site.dtype()).min)))
    weights = op.nn.softmax(masked, -1)
    if may_see_nothing:
        limit = site.scalar(_hiding() if site.dtype() == "float32" else -np.inf)
        blind = op.less_equal(op.max(mask, -1, keepdims=True), limit)
        weights = op.where(blind, site.scalar(0), weights)
    context = op.matmul(weights, value)
    if flat:
        context = op.reshape(op.permute_dims(context, [0, 2, 1, 3]), site.result_shape)
    shown = (scaled, capped, masked, weights)[site.setting("qk_matmul_output_mode", 0)]
    return [context, *presents, shown][: len(site.node.output)]


def _whole_mask(site: Import, queries: int, keys: int, past: int) -> tuple[Expr | None, bool]:
    """What is added to the scores, and whether it might hide all of a query's keys."""
    mask, zero, hidden = site.operand(3), site.scalar(0), site.scalar(-np.inf)
    if mask is not None:
        *outer, covered = site.shape(3)
        selects = site.dtype(3) == "bool"
        if covered < keys:
            rest = filled((*outer, keys - covered), 0 if selects else -np.inf, site.dtype(3))
            mask = op.concat([mask, rest], -1)
        mask = op.where(mask, zero, hidden) if selects else mask
    (left, right), ahead = _reach(site), np.arange(keys) - np.arange(queries)[:, None] - past
    seen = ((left < 0) | (ahead >= -left)) & ((right < 0) | (ahead <= right))
    if seen.all() or site.input(6):
        return mask, mask is not None
    window = site.weight(np.where(seen, 0, -np.inf).astype(site.dtype()))
    return (window, not seen.any(1).all()) if mask is None else (op.add(mask, window), True)


def _reach(site: Site) -> tuple[int, int]:
    """How many keys a query sees before its own, and after it. Below zero, it sees all."""
    right = 0 if site.setting("is_causal") else site.setting("right_window_size", -1)
    return site.setting("left_window_size", -1), right


def _within_lengths(site: Import, batch: int, queries: int, keys: int) -> Expr:
    """The keys that each query sees. The queries are the last of those that are not padding."""
    (left, right), lengths = _reach(site), op.reshape(site.operands[6], (batch, 1, 1, 1))
    ahead = np.arange(keys) - np.arange(queries)[:, None]
    offsets = op.subtract(site.weight(ahead + queries), lengths)
    tests = [op.less(site.weight(np.arange(keys)), lengths)]
    tests += [op.greater_equal(offsets, const(-left, "int64"))] * (left >= 0)
    tests += [op.less_equal(offsets, const(right, "int64"))] * (right >= 0)
    return functools.reduce(op.logical_and, tests)


def _standard(r: Rewrite) -> list[str] | None:
    """Only one with a mask, or a decoder's whose sizes vary. Any other is imported whole."""
    query, key, value, mask, past_key, past_value, lengths = map(r.input, range(7))
    flat, causal = len(r.shape(query)) == 3, r.setting("is_causal")
    heads = r.settings["q_num_heads"] if flat else r.shape(query)[1]
    shared = r.settings["kv_num_heads"] if flat else r.shape(key)[1]
    decodes = (causal or past_key or heads != shared) and r.varies
    others = r.settings.keys() - _USUAL
    unusual = lengths or any(r.node.output[3:]) or any(r.settings[name] > 0 for name in others)
    unusual = unusual or any(r.setting(name, -1) >= 0 for name in _WINDOW)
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
    key, value = _after(r, past_key, key), _after(r, past_value, value)

    def repeated(x: str, size: int) -> str:
        spaced = r.reshape(x, [batch, shared, 1, keys, size])
        spread = r.op("Expand", spaced, r.sizes([batch, shared, heads // shared, keys, size]))
        return r.reshape(spread, [batch, heads, keys, size])

    if mask and r.dtype(mask) == "bool":
        mask = r.op("Where", mask, r.constant(0), r.constant(-np.inf))
    later = _causal(r, "", length, keys, keys - new, -np.inf) if causal else ""
    added = r.sum(mask, later) if mask else later
    used = (key, value) if heads == shared else (repeated(key, depth), repeated(value, width))
    result = _attend(r, query, *used, depth, added, may_see_nothing=bool(mask))
    return [_joined(r, result, [batch, length, heads * width]) if flat else result, key, value]


def _projected(r: Rewrite) -> list[str]:
    """`com.microsoft.Attention`, which makes its queries, keys and values from one input."""
    known = "num_heads", "scale", "mask_filter_value", "unidirectional", "qkv_hidden_sizes"
    r.only(*known, do_rotary=0, past_present_share_buffer=0, rotary_embedding_dim=0)
    x, weights, bias, mask, past, added = map(r.input, range(6))
    (batch, length, _), heads = r.shape(x), r.settings["num_heads"]
    widths = r.setting("qkv_hidden_sizes") or [r.shape(weights)[1] // 3] * 3
    parts = []
    for start, width in zip(np.cumsum([0, *widths]).tolist(), widths, strict=False):
        part = r.op("MatMul", x, r.slice(weights, 1, start, start + width))
        part = r.sum(part, bias and r.slice(bias, 0, start, start + width))
        parts.append(_by_head(r, part, [batch, length, heads, width // heads]))
    query, key, value = parts
    keys = length + (r.shape(past)[3] if past else 0)
    if past:
        earlier = (r.op("Gather", past, r.constant(at, "int64")) for at in range(2))
        key, value = (r.op("Concat", *p, axis=2) for p in zip(earlier, parts[1:], strict=True))
    masks = _mask(r, added, mask, batch, length, keys)
    result = _attend(r, query, key, value, widths[0] // heads, masks)
    present = r.op("Concat", *(r.along("Unsqueeze", each, 0) for each in (key, value)), axis=0)
    return [_joined(r, result, [batch, length, widths[2]]), present]


def _multi_head(r: Rewrite) -> list[str]:
    r.only("num_heads", "scale", "mask_filter_value", "unidirectional")
    *given, bias, mask, added, past_key, past_value = map(r.input, range(8))
    usual = all(given) and len(r.shape(given[0])) == 3 and not any(r.node.input[8:])
    r.require(usual, "its operands are packed together, or its cache has a length of its own")
    (batch, length, width), heads, start = r.shape(given[0]), r.settings["num_heads"], 0
    parts, shapes = [], []
    for name in given:
        if len(shape := r.shape(name)) == 3:
            part = r.op("Add", name, r.slice(bias, 0, start, start + shape[2])) if bias else name
            name = _by_head(r, part, [*shape[:2], heads, shape[2] // heads])
            start += shape[2]
            shape = batch, heads, shape[1], shape[2] // heads
        elif past_key or any(r.node.output[1:]):
            raise NotImplementedError(
                "it has a cache beside keys that are split into heads already"
            )
        parts.append(name)
        shapes.append(shape)
    (query, key, value), keys = parts, shapes[1][2] + (r.shape(past_key)[2] if past_key else 0)
    key, value = _after(r, past_key, key), _after(r, past_value, value)
    if r.setting("unidirectional") and shapes[1][2] != length:
        raise NotImplementedError("it is causal, with other lengths for its queries and its keys")
    masks = _mask(r, added, mask, batch, length, keys)
    result = _attend(r, query, key, value, width // heads, masks)
    return [_joined(r, result, [batch, length, heads * shapes[2][3]]), key, value]


def _after(r: Rewrite, past: str, new: str) -> str:
    return r.op("Concat", past, new, axis=2) if past else new


def _by_head(r: Rewrite, x: str, shape: Sequence[Size]) -> str:
    return r.op("Transpose", r.reshape(x, shape), perm=[0, 2, 1, 3])


def _joined(r: Rewrite, x: str, shape: Sequence[Size]) -> str:
    return r.reshape(r.op("Transpose", x, perm=[0, 2, 1, 3]), shape)


def _attend(
    r: Rewrite,
    query: str,
    key: str,
    value: str,
    depth: int,
    mask: str,
    may_see_nothing: bool = False,
) -> str:
    scores = r.op("MatMul", query, r.op("Transpose", key, perm=[0, 1, 3, 2]))
    scores = r.op("Mul", scores, r.constant(r.setting("scale") or depth**-0.5))
    weights = r.op("Softmax", r.sum(scores, mask), axis=3)
    if may_see_nothing:
        blind = r.op("LessOrEqual", r.along("ReduceMax", mask, -1), r.constant(_hiding()))
        weights = r.op("Where", blind, r.constant(0), weights)
    return r.op("MatMul", weights, value)


def _causal(r: Rewrite, mask: str, length: Size, keys: Size, past: Size, hidden: float) -> str:
    """The mask, with `hidden` in place of its numbers for the keys after a query's own."""
    own = r.reshape(r.op("Add", r.counting(length), r.sizes([past])), [length, 1])
    later = r.op("Less", own, r.counting(keys))
    return r.op("Where", later, r.constant(hidden), mask or r.constant(0))


def _mask(r: Rewrite, added: str, mask: str, batch: Size, length: Size, keys: Size) -> str:
    """What ONNX Runtime adds to the scores."""
    mask = mask and _padding(r, mask, batch, length, keys)
    if r.setting("unidirectional"):
        mask = _causal(r, mask, length, keys, keys - length, _LOWEST)
    return r.sum(added, mask) if added else mask


def _padding(r: Rewrite, mask: str, batch: Size, length: Size, keys: Size) -> str:
    shape, places = r.shape(mask), r.cast(r.counting(keys), "int32")
    if shape in ((batch, keys), (batch, length, keys)):
        seen = r.op("Greater", mask, r.constant(0, "int32"))
    elif shape == (batch,):
        seen = r.op("Less", places, r.reshape(mask, [batch, 1]))
    elif shape == (2 * batch,):
        ends, starts = (r.reshape(r.slice(mask, 0, n, n + batch), [batch, 1]) for n in (0, batch))
        seen = r.op("And", r.op("Less", places, ends), r.op("Not", r.op("Less", places, starts)))
    else:
        raise NotImplementedError("its mask has an unusual shape")
    filler = r.constant(r.setting("mask_filter_value", -10000.0))
    added = r.op("Where", seen, r.constant(0), filler)
    return r.reshape(added, [batch, 1, length if len(shape) == 3 else 1, keys])


def _same_heads(site: Site) -> bool:
    query, key, value = map(site.shape, range(3))
    return query[0] == key[0] and key[:-1] == value[:-1] and query[-1] == key[-1]


def fits_cache(site: Site, past: int) -> list[Requirement]:
    """What its heads require of the cache, which is that input."""
    heads, cache = site.setting("num_heads"), site.shape(past)
    kv_heads = site.setting("kv_num_heads", heads)
    depth = site.shape()[2] // (heads + 2 * kv_heads * (not site.input(1)))
    return [(np.equal, cache[1], kv_heads), (np.equal, cache[3], depth)]


_TRAITS = Trait.PRODUCT | Trait.ALL_DATA

OPERATORS = [
    fused("Attention", _standard, traits=_TRAITS, logits=3, relax=_attention, any_size=_same_heads),
    fused("com.microsoft.Attention", _projected),
    fused("com.microsoft.MultiHeadAttention", _multi_head, requires=lambda x: fits_cache(x, 6)),
]
