"""Matrix products: by a packed weight, and batched between two computed operands."""

import functools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

from collage.backends.api import Family, Match, Pattern, Refusal, Variant
from collage.backends.dsl import anything, op
from collage.backends.shared.numbers import Expr
from collage.backends.shared.rules import among, anchored
from collage.backends.tiled.codegen import strided
from collage.backends.tiled.codegen.frame import Epilogue, Frame, KernelWriter
from collage.backends.tiled.codegen.matrix import Matrix
from collage.backends.tiled.codegen.product import Product, TileWork
from collage.backends.tiled.codegen.strided import Strided
from collage.backends.tiled.codegen.tile import best_tiles, panels
from collage.backends.tiled.codegen.writer import ceil_div, unravel
from collage.backends.tiled.families import blocked
from collage.backends.tiled.formats.base import Format, Operands
from collage.backends.tiled.formats.table import FLOAT32
from collage.backends.tiled.offering import check_roundable, in_each_format
from collage.graph.graph import shape_of
from collage.graph.group import Group
from collage.graph.sizes import samples
from collage.runtime.packing import Weight
from collage.targets.cpu.target import CpuTarget

_MOST_PROJECTIONS = 4  # each adds its own code


def variants(match: Match, cpu: CpuTarget, format: Format) -> Iterator[Variant]:
    members = [member.group for member in match.members or [match]]
    if _projection(members[0]):
        yield from _by_weights(match.group, members, cpu, format)
    elif format is FLOAT32:
        yield from _of_two_values(Frame(match.group), cpu)


def _parallel(matches: Sequence[Match]) -> Iterator[tuple[str, Sequence[Match]]]:
    """Products of one operand by weights of one size."""
    alike: dict[object, dict[int, Match]] = defaultdict(dict)
    for match in sorted(matches, key=lambda match: len(match.group.indices)):
        if match.family is FAMILY and match.rule and (kind := _projection(match.group)):
            alike[kind][match.group.indices[0]] = match
    for longest in alike.values():
        members = [longest[seed] for seed in sorted(longest)][:_MOST_PROJECTIONS]
        made = {name for member in members for name in member.group.outputs}
        if len(members) > 1 and all(made.isdisjoint(m.group.inputs) for m in members):
            yield "parallel_projections", members


def _of_two_values(frame: Frame, cpu: CpuTarget) -> Iterator[Variant]:
    left, right, epilogue = parts(frame)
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


def _projection(group: Group) -> tuple[Strided, tuple[int, ...]] | None:
    """What a group multiplies by a weight, and that weight's size. Equal ones can be merged."""
    left, right, _ = parts(Frame(group))
    return (left, right.shape) if _is_weight_matrix(right) else None


def _by_weights(
    group: Group, members: Sequence[Group], cpu: CpuTarget, format: Format
) -> Iterator[Variant]:
    """One operand by a weight or, in one loop, by several of one size, each with its epilogue."""
    frame = Frame(group)
    lefts, rights, epilogues = zip(*(parts(Frame(member)) for member in members), strict=True)
    (depth, columns), rows = rights[0].shape[-2:], math.prod(epilogues[0].shape[:-1])
    left, matrices = (
        lefts[0].reshape((rows, depth)),
        [r.argument.reshape(depth, columns) for r in rights],
    )
    if format.calibration:
        check_roundable([member.nodes[0] for member in members], left.argument)
        if group.graph.specs[left.argument].dims != lefts[0].shape or left.strides[1] != 1 < depth:
            raise Refusal("its left operand is transposed")
    if format.calibration and format.run == 1:
        yield from (
            blocked.fitted(frame, matrices[0], epilogues[0], cpu, format)
            if members == [group]
            else ()
        )
        return
    operands = format.for_rows(members, left.argument, matrices)
    for product in format.products(len(members), rows, depth, columns, cpu, 4 * depth):
        packed = [panels(weight, product.tile) for weight in operands.weights]
        arguments = [left.argument, *packed, *operands.arguments]
        arguments += [argument for epilogue in epilogues for argument in epilogue.arguments]
        write = functools.partial(_multiply, product, left, operands, packed, epilogues)
        yield frame.variant(
            product.name, arguments, write, format, narrow=operands.narrow, guards=operands.guards
        )


def parts(frame: Frame) -> tuple[Strided, Strided, Epilogue]:
    anchor, call = frame.find("relax.matmul")
    if min(len(shape_of(operand)) for operand in call.args) < 2:
        raise Refusal("an operand is a vector, not a matrix")
    left, right = (strided.source(frame, operand) for operand in call.args)
    return left, right, frame.epilogue(anchor)


def _is_weight_matrix(operand: Strided) -> bool:
    return isinstance(operand.argument, Weight) and math.prod(operand.shape[:-2]) == 1


def _multiply(
    product: Product,
    left: Strided,
    operands: Operands,
    packed: Sequence[Weight],
    epilogues: Sequence[Epilogue],
    k: KernelWriter,
) -> None:
    given = Matrix(k[left.argument], *left.shape, *left.strides)
    matrix, rescale = operands.rows(k, given, product.tile)

    def accumulate(work: TileWork) -> None:
        first = k.pin(matrix.start + work.row * matrix.down)
        rows = [first + row * matrix.down for row in range(work.sums.rows)]
        product.multiply(work, rows, matrix.across)

    def finish(member: int, row: Expr, column: Expr, vector: Expr) -> None:
        epilogues[member].store(k, row, column, rescale(member, row, column, vector))

    def expect(member: int, row: Expr, column: Expr) -> None:
        epilogues[member].prefetch(k, row, column)

    weights, long = [k[weight] for weight in packed], any(each.is_long for each in epilogues)
    product.write(k, weights, accumulate, finish, expect=expect, by_rows=long)


def _batched(
    product: Product, left: Strided, right: Strided, epilogue: Epilogue, k: KernelWriter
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


_TRANSPOSED = op("permute_dims")(anything())
FAMILY = Family(
    in_each_format(variants),
    patterns=(  # as in the gradients of a product
        Pattern("transposed_matmul", op("matmul")(_TRANSPOSED, anything()).named("product")),
        Pattern("matmul_transposed", op("matmul")(anything(), _TRANSPOSED).named("product")),
    ),
    rules=[anchored("dense", among(["relax.matmul"]))],
    merges=_parallel,
)
