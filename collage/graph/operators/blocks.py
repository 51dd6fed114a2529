"""Products and lookups in matrices of 4 or 8 bits, which have a scale for each block of a row."""

import math

import numpy as np

from collage.graph import dependence
from collage.graph.operators import Operator, Shape, fused
from collage.graph.operators.products import product_work
from collage.graph.relax import Expr, Import, const, counting, op
from collage.graph.site import Rewrite, Site


def _product_in_blocks(site: Import) -> Expr:
    """At full accuracy, whatever `accuracy_level` allows."""
    x, _, scales, points, order, bias = map(site.operand, range(6))
    bits, size, depth = site.setting("bits", 4), site.setting("block_size"), site.setting("K")
    columns, count = site.setting("N"), -(-depth // size)
    whole = points is None or site.dtype(3) == "uint8"
    if bits not in (4, 8) or order is not None or not whole or site.dtype() != "float32":
        raise NotImplementedError("it takes 4 or 8 bits, in order, with whole zero points")

    def first(matrix: Expr, kept: int) -> Expr:
        return op.take(matrix, counting(0, kept), 1, mode="clip")

    def steps(index: int, kept: int) -> Expr:
        stored = math.prod(site.shape(index)) // columns
        value = op.astype(op.reshape(site.operands[index], (columns, stored, 1)), "int32")
        if bits == 4:
            shifted = op.right_shift(value, site.weight(np.array([0, 4], np.int32)))
            value = op.bitwise_and(shifted, const([15], "int32"))
        if bits == 4 and kept % 2:
            value = first(op.reshape(value, (columns, 2 * stored)), kept)
        return op.astype(op.reshape(value, (columns, count, kept // count)), "float32")

    middle = site.scalar(1 << bits - 1) if points is None else steps(3, count)
    moved = op.subtract(steps(1, count * size), middle)
    matrix = op.reshape(
        op.multiply(moved, op.reshape(scales, (columns, count, 1))), (columns, count * size)
    )
    matrix = first(matrix, depth) if depth % size else matrix
    result = op.matmul(x, op.permute_dims(matrix, [1, 0]))
    return result if bias is None else op.add(result, bias)


def _types(site: Site) -> list[tuple[str, Shape]]:
    site.require(site.dtype() == "float32")
    return [("float32", [*site.shape()[:-1], site.setting("N")])]


def _gather_in_blocks(r: Rewrite) -> list[str]:
    """The rows are taken first, so only those are unpacked. One outside the table is zeros."""
    r.only("bits", "block_size", "gather_axis", "quantize_axis")
    (table, index, scales, points), bits = map(r.input, range(4)), r.setting("bits", 4)
    size, dtype = r.setting("block_size", 128), r.dtype(table)
    along = r.setting("gather_axis", 0) % 2, r.setting("quantize_axis", 1) % 2
    usual = len(r.shape(table)) == 2 and along == (0, 1) and (bits in (4, 8))
    r.require(usual, "it takes rows of a matrix, with blocks of 4 or 8 bits along them")
    if dtype != "uint8" and not r.model.constants.keys() >= {table, points or table}:
        raise NotImplementedError(f"its table of {dtype} is computed")
    outer, count = r.shape(index), r.shape(scales)[1]
    width = r.shape(table)[1] * (8 // bits if dtype == "uint8" else 1)
    r.require(width == count * size, "its blocks do not divide a row")
    kind, height = r.dtype(index), r.shape(table)[0]
    above = r.op("Greater", index, r.constant(height - 1, kind))
    outside = r.op("Or", r.op("Less", index, r.constant(-height, kind)), above)
    index = r.op("Where", outside, r.constant(0, kind), index)

    def steps(name: str, kept: int) -> str:
        if dtype != "uint8":
            name = r.constant(r.model.constants[name].astype(np.int8), "int8")
        whole = r.cast(r.op("Gather", name, index), "float32")
        if dtype == "uint8" and bits == 4:
            upper = r.op("Floor", r.op("Mul", whole, r.constant(1 / 16)))
            halves = r.op("Sub", whole, r.op("Mul", upper, r.constant(16))), upper
            whole = r.op("Concat", *(r.along("Unsqueeze", half, -1) for half in halves), axis=-1)
            whole = r.reshape(whole, [*outer, 2 * r.shape(name)[1]])
            whole = r.slice(whole, -1, 0, kept) if 2 * r.shape(name)[1] > kept else whole
        return r.reshape(whole, [*outer, count, kept // count])

    middle = 1 << bits - 1 if dtype == "uint8" else 0
    moved = r.op("Sub", steps(table, width), steps(points, count) if points else r.constant(middle))
    factors = r.reshape(r.op("Gather", scales, index), [*outer, count, 1])
    factors = r.op("Where", r.reshape(outside, [*outer, 1, 1]), r.constant(0), factors)
    return [r.reshape(r.op("Mul", moved, factors), [*outer, width])]


OPERATORS = [
    Operator(
        "com.microsoft.MatMulNBits",
        types=_types,
        work=product_work,
        along=dependence.by_rows,
        relax=_product_in_blocks,
        any_size=lambda site: site.setting("K") == site.shape()[-1],
    ),
    fused("com.microsoft.GatherBlockQuantized", _gather_in_blocks),
]
