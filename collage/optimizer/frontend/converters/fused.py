"""Those of ONNX Runtime's fused operators that stay one node."""

import math

import numpy as np
from tvm import relax

from collage.graph import attention
from collage.graph.attention import Grouped
from collage.graph.graph import Expr, dtype_of, in_tir, shape_of
from collage.optimizer.frontend.converters import symbolic
from collage.optimizer.frontend.converters.site import Converter, Site, filled, op


def _simplified_normalization(site: Site) -> Expr:
    axis = site.setting("axis", -1) % len(site.shape)
    if site.wants(1) or site.dtype != "float32" or shape_of(site.inputs[1]) != site.shape[axis:]:
        raise NotImplementedError("it gives its statistics, or has another type or shape")
    axes = list(range(axis, len(site.shape)))
    return op.nn.rms_norm(*site.inputs, axes, site.setting("epsilon", 1e-5))


def _product_in_blocks(site: Site) -> Expr:
    """At full accuracy, whatever `accuracy_level` allows."""
    x, packed, scales, points, order, bias = map(site.input, range(6))
    bits, size, depth = site.setting("bits", 4), site.setting("block_size"), site.setting("K")
    columns, count = site.setting("N"), -(-depth // size)
    whole = points is None or dtype_of(points) == "uint8"
    if bits not in (4, 8) or order is not None or not whole or site.dtype != "float32":
        raise NotImplementedError("it takes 4 or 8 bits, in order, with whole zero points")

    def first(matrix: Expr, kept: int) -> Expr:
        return op.take(matrix, symbolic.counting(0, kept, 1), 1, mode="clip")

    def steps(value: Expr, kept: int) -> Expr:
        stored = math.prod(shape_of(value)) // columns
        value = op.astype(op.reshape(value, (columns, stored, 1)), "int32")
        if bits == 4:
            shifted = op.right_shift(value, site.weight(np.array([0, 4], np.int32)))
            value = op.bitwise_and(shifted, relax.const([15], "int32"))
        if bits == 4 and kept % 2:
            value = first(op.reshape(value, (columns, 2 * stored)), kept)
        return op.astype(op.reshape(value, (columns, count, kept // count)), "float32")

    middle = site.scalar(1 << bits - 1) if points is None else steps(points, count)
    moved = op.subtract(steps(packed, count * size), middle)
    matrix = op.reshape(
        op.multiply(moved, op.reshape(scales, (columns, count, 1))), (columns, count * size)
    )
    matrix = first(matrix, depth) if depth % size else matrix
    result = op.matmul(x, op.permute_dims(matrix, [1, 0]))
    return result if bias is None else op.add(result, bias)


def _grouped_attention(site: Site) -> Expr:
    """As `graph.attention` describes it. Its lengths have been checked."""
    own = Grouped.of(site.node, site.model)
    batch, length, total, depth, shared = own.batch, own.length, own.total, own.depth, own.shared
    counts, zero = (own.heads, shared, shared), relax.const(0, "int64")

    def shaped(x: Expr, *shape: object) -> Expr:
        return op.reshape(x, in_tir(shape))

    def heads(at: int) -> Expr:
        x, start = site.inputs[0 if own.packed else at], sum(counts[:at]) * depth
        x = op.strided_slice(x, [2], [start], [start + counts[at] * depth]) if own.packed else x
        return op.permute_dims(shaped(x, batch, length, counts[at], depth), [0, 2, 1, 3])

    lengths = op.add(op.astype(shaped(site.inputs[5], batch, 1), "int64"), relax.const(1, "int64"))
    start = op.maximum(op.subtract(lengths, symbolic.counting(length, 1, 1)), zero)
    positions, rows = op.add(start, symbolic.counting(0, length, 1)), symbolic.counting(0, total, 1)

    def turned(x: Expr) -> Expr:
        if not own.turned:
            return x
        half, places = own.turned // 2, np.arange(depth)
        first = places % 2 == 0 if own.interleaved else places < half
        angles = np.minimum(places // 2 if own.interleaved else places % half, half - 1)
        partners = np.where(first, 1, -1) * (1 if own.interleaved else half) + places
        moves = places < own.turned

        def table(at: int) -> Expr:
            own_rows = op.take(site.inputs[at], positions, 0, mode="clip")
            spread = op.take(own_rows, site.weight(angles), 2, mode="clip")
            return shaped(spread, batch, 1, length, depth)

        other = op.take(x, site.weight(np.where(moves, partners, places)), 3, mode="clip")
        other = op.multiply(other, site.weight(np.where(first, -1, 1).astype(np.float32)))
        result = op.add(op.multiply(x, table(7)), op.multiply(other, table(8)))
        return op.where(site.weight(moves), result, x)

    def present(past: Expr, new: Expr) -> Expr:
        if own.past == 0:
            return new
        shift = op.subtract(symbolic.counting(own.past, 1, 1), start)
        source = op.where(op.less(rows, start), rows, op.add(rows, shift))
        kept = shaped(op.less(source, symbolic.counting(total, 1, 1)), batch, 1, total, 1)
        source = shaped(op.minimum(source, symbolic.counting(total - 1, 1, 1)), batch, 1, total, 1)
        whole = in_tir((batch, shared, total, depth))
        taken = op.gather_elements(op.concat([past, new], 2), op.broadcast_to(source, whole), 2)
        return op.where(kept, taken, filled((1,), 0, "float32"))

    key, value = present(site.input(3), turned(heads(1))), present(site.input(4), heads(2))
    query = shaped(turned(heads(0)), batch, shared, own.heads // shared, length, depth)
    across = op.permute_dims(shaped(key, batch, shared, 1, total, depth), [0, 1, 2, 4, 3])
    scores = op.multiply(op.matmul(query, across), site.scalar(own.scale))
    if own.cap > 0:
        scores = op.multiply(op.tanh(op.divide(scores, site.scalar(own.cap))), site.scalar(own.cap))
    back = op.subtract(shaped(positions, batch, 1, 1, length, 1), rows)
    seen = op.logical_and(
        op.greater_equal(back, zero), op.less(rows, shaped(lengths, batch, 1, 1, 1, 1))
    )
    if own.window:
        seen = op.logical_and(seen, op.less(back, relax.const(own.window, "int64")))
    weights = op.nn.softmax(op.where(seen, scores, site.scalar(-np.inf)), -1)
    weights = op.where(seen, weights, site.scalar(0))
    context = op.matmul(weights, shaped(value, batch, shared, 1, total, depth))
    context = op.permute_dims(context, [0, 3, 1, 2, 4])
    return [shaped(context, batch, length, own.heads * depth), key, value]


CONVERTERS: dict[str, Converter] = {
    "SimplifiedLayerNormalization": _simplified_normalization,
    "com.microsoft.MatMulNBits": _product_in_blocks,
    attention.OPERATOR: _grouped_attention,
}
