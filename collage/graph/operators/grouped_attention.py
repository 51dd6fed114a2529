"""`GroupQueryAttention`, which stays one node. `graph.attention` says what it computes."""

import functools
import math
from collections.abc import Iterator

import numpy as np

from collage.graph.attention import OPERATOR, Grouped
from collage.graph.operators import Requirement, Shape, Trait, fused
from collage.graph.operators.attention import fits_cache
from collage.graph.relax import Expr, Import, cast, const, counting, filled, op
from collage.graph.site import Rewrite, Site

_CHECKED = "/checked lengths"


def _with_checked_lengths(r: Rewrite) -> list[str] | None:
    """The same node, after a lookup that refuses wrong lengths."""
    if r.input(5).endswith(_CHECKED):
        return None
    own = Grouped.of(r.node, r.model)
    fewest = r.op("Min", *(r.sizes([(own.length - 1) * n]) for n in (1, own.past)))
    lengths = r.cast(r.reshape(r.input(5), [own.batch]), "int64")
    lengths = r.op("Where", r.op("Less", lengths, fewest), r.sizes([own.total]), lengths)
    lengths = r.op("Gather", r.counting(own.total), lengths, label="seqlens_k")
    lengths = r.op("Cast", lengths, to=6, label=_CHECKED[1:])
    inputs = [*r.node.input[:5], lengths, *r.node.input[6:]]
    return r.several(OPERATOR, inputs, len(r.node.output), **r.settings)


def _requires(site: Site) -> Iterator[Requirement]:
    yield from fits_cache(site, 3) if site.input(3) else ()
    if site.setting("do_rotary"):
        past = site.shape(3)[2] if site.input(3) else 0
        yield np.less_equal, past + site.shape()[1], site.shape(7)[0]


def _types(site: Site) -> list[tuple[str, Shape]]:
    own = Grouped.of(site.node, site.model)
    cache = site.dtype(), [own.batch, own.kv_heads, own.total, own.depth]
    return [(site.dtype(), [own.batch, own.length, own.heads * own.depth]), cache, cache]


def _grouped_attention(site: Import) -> Expr:
    own = Grouped.of(site.node, site.model)
    batch, length, total, depth, kv_heads = (
        own.batch,
        own.length,
        own.total,
        own.depth,
        own.kv_heads,
    )
    counts, zero = (own.heads, kv_heads, kv_heads), const(0, "int64")
    scalar, dtype = functools.partial(const, dtype="float32"), site.dtype()
    operands = [
        x if x is None or at in (5, 6) else cast(x, dtype, "float32")
        for at, x in enumerate(map(site.operand, range(9)))
    ]

    def shaped(x: Expr, *shape: object) -> Expr:
        return op.reshape(x, shape)

    def heads(at: int) -> Expr:
        x, start = operands[0 if own.packed else at], sum(counts[:at]) * depth
        x = op.strided_slice(x, [2], [start], [start + counts[at] * depth]) if own.packed else x
        return op.permute_dims(shaped(x, batch, length, counts[at], depth), [0, 2, 1, 3])

    lengths = op.add(op.astype(shaped(operands[5], batch, 1), "int64"), const(1, "int64"))
    start = op.maximum(op.subtract(lengths, counting(length)), zero)
    positions, rows = op.add(start, counting(0, length)), counting(0, total)

    def turned(x: Expr) -> Expr:
        if not own.rotary_dims:
            return x
        half, places = own.rotary_dims // 2, np.arange(depth)
        first = places % 2 == 0 if own.interleaved else places < half
        angles = np.minimum(places // 2 if own.interleaved else places % half, half - 1)
        partners = np.where(first, 1, -1) * (1 if own.interleaved else half) + places
        moves = places < own.rotary_dims

        def table(at: int) -> Expr:
            own_rows = op.take(operands[at], positions, 0, mode="clip")
            spread = op.take(own_rows, site.weight(angles), 2, mode="clip")
            return shaped(spread, batch, 1, length, depth)

        other = op.take(x, site.weight(np.where(moves, partners, places)), 3, mode="clip")
        other = op.multiply(other, site.weight(np.where(first, -1, 1).astype(np.float32)))
        result = op.add(op.multiply(x, table(7)), op.multiply(other, table(8)))
        return op.where(site.weight(moves), result, x)

    def present(past: Expr, new: Expr) -> Expr:
        if own.past == 0:
            return new
        shift = op.subtract(counting(own.past), start)
        source = op.where(op.less(rows, start), rows, op.add(rows, shift))
        kept = shaped(op.less(source, counting(total)), batch, 1, total, 1)
        source = shaped(op.minimum(source, counting(total - 1)), batch, 1, total, 1)
        whole = batch, kv_heads, total, depth
        taken = op.gather_elements(op.concat([past, new], 2), op.broadcast_to(source, whole), 2)
        return op.where(kept, taken, filled((1,), 0, "float32"))

    key, value = present(operands[3], turned(heads(1))), present(operands[4], heads(2))
    query = shaped(turned(heads(0)), batch, kv_heads, own.heads // kv_heads, length, depth)
    across = op.permute_dims(shaped(key, batch, kv_heads, 1, total, depth), [0, 1, 2, 4, 3])
    scores = op.multiply(op.matmul(query, across), scalar(own.scale))
    if own.cap > 0:
        scores = op.multiply(op.tanh(op.divide(scores, scalar(own.cap))), scalar(own.cap))
    back = op.subtract(shaped(positions, batch, 1, 1, length, 1), rows)
    seen = op.logical_and(
        op.greater_equal(back, zero), op.less(rows, shaped(lengths, batch, 1, 1, 1, 1))
    )
    if own.window:
        seen = op.logical_and(seen, op.less(back, const(own.window, "int64")))
    weights = op.nn.softmax(op.where(seen, scores, scalar(-np.inf)), -1)
    weights = op.where(seen, weights, scalar(0))
    context = op.matmul(weights, shaped(value, batch, kv_heads, 1, total, depth))
    context = op.permute_dims(context, [0, 3, 1, 2, 4])
    results = shaped(context, batch, length, own.heads * depth), key, value
    return [cast(result, "float32", dtype) for result in results]


OPERATORS = [
    fused(
        OPERATOR,
        _with_checked_lengths,
        types=_types,
        traits=Trait.KEEPS_HALF,  # or its whole cache would be converted twice for each token
        requires=_requires,
        work=lambda site, _: 4 * math.prod(site.result_shape) * site.shape(site.node.output[-1])[2],
        relax=_grouped_attention,
        any_size=True,
    )
]
