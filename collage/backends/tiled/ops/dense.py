"""Matrix products: by a packed weight, and batched between two computed operands."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence

from collage.backends.api import Pattern, Refusal, Variant
from collage.backends.dsl import anything, op
from collage.backends.shared.numbers import Expr
from collage.backends.tiled.codegen import operands, strided
from collage.backends.tiled.codegen.frame import Frame, Fused, KernelWriter
from collage.backends.tiled.codegen.product import Product, TileWork, in_each_format
from collage.backends.tiled.codegen.strided import Strided
from collage.backends.tiled.codegen.tile import best_tiles, panels
from collage.backends.tiled.codegen.writer import Pointer, ceil_div, unravel
from collage.backends.tiled.microkernels.table import Microkernel
from collage.graph.graph import shape_of
from collage.graph.group import Group
from collage.graph.sizes import samples
from collage.runtime.packing import Weight
from collage.targets.cpu.target import CpuTarget

_TRANSPOSED = op("permute_dims")(anything())
PATTERNS = (  # as in the gradients of a product
    Pattern("transposed_matmul", op("matmul")(_TRANSPOSED, anything()).named("product")),
    Pattern("matmul_transposed", op("matmul")(anything(), _TRANSPOSED).named("product")),
)


def variants(group: Group, cpu: CpuTarget) -> Iterator[Variant]:
    frame = Frame(group)
    left, right, epilogue = parts(frame)
    if _is_weight_matrix(right):
        yield from by_weights(group, [group], cpu)
        return
    batch, rows = math.prod(frame.shape[:-2]), frame.shape[-2]
    depth, columns = right.shape[-2:]
    for tile in best_tiles(rows, int(columns), cpu, 2):
        product = Product(
            batch, rows, depth, columns, tile, ceil_div(max(samples(rows)), tile.rows)
        )
        write = functools.partial(_batched, product, left, right, epilogue)
        yield frame.variant(
            product.name, [left.argument, right.argument, *epilogue.arguments], write
        )


def projection(group: Group) -> tuple[Strided, tuple[int, ...]] | None:
    """What a group multiplies by a weight, and that weight's size. Equal ones can be merged."""
    left, right, _ = parts(Frame(group))
    return (left, right.shape) if _is_weight_matrix(right) else None


def by_weights(
    group: Group, members: Sequence[Group], cpu: CpuTarget, only: Microkernel | None = None
) -> Iterator[Variant]:
    """One operand by a weight or, in one loop, by several of one size, each with its epilogue."""
    frame = Frame(group)
    lefts, rights, epilogues = zip(*(parts(Frame(member)) for member in members), strict=True)
    depth, columns = rights[0].shape[-2:]
    rows = math.prod(epilogues[0].shape[:-1])
    left = lefts[0].reshape((rows, depth))
    for product in in_each_format(len(members), rows, depth, columns, cpu, 4 * depth, only=only):
        packed = [panels(r.argument.reshape(1, depth, columns), product.tile) for r in rights]
        arguments = [left.argument, *packed, *(a for e in epilogues for a in e.arguments)]
        write = functools.partial(_by_weights, product, left, packed, epilogues)
        yield frame.variant(product.name, arguments, write, product.tile.microkernel)


def parts(frame: Frame) -> tuple[Strided, Strided, Fused]:
    anchor, call = frame.find("relax.matmul")
    if min(len(shape_of(operand)) for operand in call.args) < 2:
        raise Refusal("an operand is a vector, not a matrix")
    left, right = (strided.source(frame, operand) for operand in call.args)
    return left, right, frame.epilogue(anchor)


def _is_weight_matrix(operand: Strided) -> bool:
    return isinstance(operand.argument, Weight) and math.prod(operand.shape[:-2]) == 1


def _by_weights(
    product: Product,
    left: Strided,
    packed: Sequence[Weight],
    epilogues: Sequence[Fused],
    k: KernelWriter,
) -> None:
    matrix = operands.Matrix(k[left.argument], *left.shape, *left.strides)
    matrix = operands.for_tile(k, matrix, product.tile)
    multiply(k, product, matrix, [k[weight] for weight in packed], epilogues)


def multiply(
    k: KernelWriter,
    product: Product,
    matrix: operands.Matrix,
    packed: Sequence[Pointer],
    epilogues: Sequence[Fused],
    rescale: Callable[[int, Expr, Expr, Expr], Expr] | None = None,
) -> None:
    """`rescale(member, row, column, sums)` gives what sums of integers stand for."""

    def accumulate(work: TileWork) -> None:
        first = k.pin(matrix.start + work.row * matrix.down)
        rows = [first + row * matrix.down for row in range(work.sums.rows)]
        product.multiply(work, rows, matrix.across)

    def finish(member: int, row: Expr, column: Expr, vector: Expr) -> None:
        value = rescale(member, row, column, vector) if rescale else vector
        epilogues[member].store(k, row, column, value)

    def expect(member: int, row: Expr, column: Expr) -> None:
        epilogues[member].prefetch(k, row, column)

    product.write(k, packed, accumulate, finish, expect=expect)


def _batched(
    product: Product, left: Strided, right: Strided, epilogue: Fused, k: KernelWriter
) -> None:
    tile, batch = product.tile, epilogue.shape[:-2]
    across, size = ceil_div(product.columns, tile.columns), product.depth * tile.columns
    packed = k.scratch(product.batch * across * size)
    with k.parallel(product.batch * across) as task:
        index, panel = unravel(task, (product.batch, across))
        matrix = right.matrix(k, index, batch) + panel * tile.columns * right.strides[-1]

        def pack(columns: int) -> None:
            steps, shape = right.strides[-2:], (product.depth, columns)
            strided.pack_panel(
                k, packed + task * size, tile.columns, matrix, steps, shape, tile.lanes
            )

        k.split(panel, product.columns, tile.columns, pack)

    def accumulate(work: TileWork) -> None:
        down, step = left.strides[-2:]
        first = k.pin(left.matrix(k, work.batch, batch) + work.row * down)
        product.multiply(work, [first + row * down for row in range(work.sums.rows)], step)

    def finish(index: Expr, row: Expr, column: Expr, vector: Expr) -> None:
        epilogue.store(k, index * product.rows + row, column, vector)

    product.write(k, packed, accumulate, finish)
