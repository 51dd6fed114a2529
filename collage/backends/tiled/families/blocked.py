"""Products of floats by weights in blocks of 4 or 8 bits, such as `MatMulNBits`.

They are for few rows, where the time goes on reading the weights. A 32-bit word holds several of a
column's weights. Each is masked where it lies, which leaves it too large by a power of two, and so
the left operand is first divided by those powers.
"""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from collage.backends.api import Family, Match, Narrow, Refusal, Variant
from collage.backends.shared.expressions import ELEMENTWISE
from collage.backends.shared.numbers import Expr, bits_as, cast, lanes_of, splat, vector_of
from collage.backends.shared.rules import finite
from collage.backends.tiled.codegen.frame import Epilogue, Frame, KernelWriter
from collage.backends.tiled.codegen.product import Product, TileWork
from collage.backends.tiled.codegen.reductions import along_row
from collage.backends.tiled.codegen.tile import LINE, Tile, panels
from collage.backends.tiled.codegen.writer import Pointer, ceil_div, div, shuffle
from collage.backends.tiled.families import blocked_bytes
from collage.backends.tiled.formats.base import Format
from collage.backends.tiled.formats.fitting import blocks
from collage.backends.tiled.formats.fitting.blocks import Blocks
from collage.backends.tiled.formats.integers import array_of, multiplied
from collage.backends.tiled.offering import in_float32
from collage.graph.graph import Graph
from collage.graph.group import Group
from collage.graph.model import attributes
from collage.graph.operators import operator
from collage.graph.sizes import samples
from collage.runtime.packing import Weight
from collage.targets.cpu.target import CpuTarget

_MOST_ROWS, _BYTES_ALLOWED = 4, 4
_FEW_ROWS = 4  # with more, a product is not bound by reading its weights
_AHEAD = 512  # words


def matches(graph: Graph) -> Iterator[Match]:
    """Each `MatMulNBits`, alone and with the run of elementwise nodes that only it leads to."""
    for node in graph.nodes:
        if operator(node.source) != "com.microsoft.MatMulNBits":
            continue
        indices = [node.index]
        while len(after := graph.successors[indices[-1]]) == 1:
            ops, last = graph.nodes[after[0]].ops, graph.nodes[indices[-1]]
            if not (ops and ELEMENTWISE.issuperset(ops) and graph.results.isdisjoint(last.outputs)):
                break
            indices += after
        for own in dict.fromkeys([(node.index,), tuple(indices)]):
            yield Match(Group(graph, own), "matmul_in_blocks")


def variants(match: Match, cpu: CpuTarget) -> Iterator[Variant]:
    group = match.group
    graph, node = group.graph, group.nodes[0]
    if any(graph.specs[name].opaque for name in (*group.inputs, *group.outputs)):
        raise Refusal("its shapes are not known")
    frame, settings = Frame(group), attributes(node.source)
    source, *names = [*node.source.input, "", "", ""][:6]
    if source not in group.inputs or any(name not in graph.constants for name in names if name):
        raise Refusal("it is not a product of a computed value by constants")
    bits, size, columns = settings.get("bits", 4), settings["block_size"], settings["N"]
    count = ceil_div(settings["K"], size)
    packed, scales, points, order, bias = (
        Weight(name, array.shape, array.dtype.name) if array is not None else None
        for name in names
        for array in [graph.constants.get(name)]
    )
    if bits not in (4, 8):
        raise Refusal(f"it takes weights of 4 or 8 bits, not {bits}")
    if order:
        raise Refusal("it takes blocks only in order, and these have a g_idx")
    if points and points.dtype != "uint8":
        raise Refusal(f"it takes zero points of uint8, not {points.dtype}")
    if not (packed and scales):
        raise Refusal("it lacks its weights or their scales")
    if points:
        points = points.reshape(columns, math.prod(points.shape) // columns)
        points = (points.nibbles() if bits == 4 else points).take(1, range(count))
    packed = packed.reshape(columns, count, size * bits // 8)
    weights = Blocks(bits, packed, scales.reshape(columns, count), points, bias)
    epilogue = frame.epilogue(graph.variables[node.outputs[0]])
    yield from _by_blocks(frame, source, weights, epilogue, cpu)
    if settings.get("accuracy_level") == _BYTES_ALLOWED:
        yield from blocked_bytes.variants(frame, source, weights, epilogue, cpu)


def fitted(
    frame: Frame, matrix: Weight, epilogue: Epilogue, cpu: CpuTarget, format: Format
) -> Iterator[Variant]:
    """A product of floats, with only its weights rounded under an error budget."""
    graph, node, calibration = frame.group.graph, frame.group.nodes[0], format.calibration
    source, (depth, columns) = node.source.input[0], matrix.shape
    if min(samples(math.prod(epilogue.shape[:-1]))) > _FEW_ROWS or depth % blocks.BLOCK:
        return
    assert calibration
    bits = int(format.precision.removeprefix("int"))

    def fit() -> tuple[np.ndarray, ...]:
        return blocks.fitted(array_of(graph, matrix), calibration.channels(source, -1), bits)

    name = f"{node.index}/blocks of int{bits}"
    weights = Blocks.planned(name, bits, depth, columns, fit, calibration)
    multiply = functools.partial(weights.multiply, graph.weight)
    turned = attributes(node.source).get("transB")
    restores = [w if turned else w.transpose(1, 2, 0) for w in weights.factors]
    emulations = {node.index: functools.partial(multiplied, multiply, node)}
    narrow = Narrow(format.precision, "weights only", emulations, {matrix.source: restores}, True)
    yield replace(next(_by_blocks(frame, source, weights, epilogue, cpu)), narrow=narrow)


def _by_blocks(
    frame: Frame, source: str, weights: Blocks, epilogue: Epilogue, cpu: CpuTarget
) -> Iterator[Variant]:
    *outer, depth = frame.group.graph.specs[source].dims
    rows, (columns, count, _) = math.prod(outer), weights.packed.shape
    words = weights.packed.words()
    words = words.reshape(1, columns, count * words.shape[2]).transpose(0, 2, 1)
    vectors = min(cpu.registers // 8, ceil_div(columns, cpu.lanes))
    tile = Tile(min(max(samples(rows)), _MOST_ROWS), vectors, cpu.lanes)

    def in_panels(each: Weight) -> Weight:
        return panels(each.reshape(1, columns, count).transpose(0, 2, 1), tile)

    chunk = min(ceil_div(max(samples(rows)), tile.rows), max(cpu.private_cache // (32 * depth), 1))
    product = Product(1, rows, words.shape[1], columns, tile, chunk)
    points = weights.points and in_panels(weights.points)
    packed = replace(weights, packed=panels(words, tile), scales=in_panels(weights.scales))
    kernel = _Blocked(
        product, source, depth, weights.size, replace(packed, points=points), epilogue
    )
    own = [packed.packed, packed.scales, *filter(None, [points, weights.shift])]
    name = f"{tile} int{weights.bits} weights"
    arguments, assumes = [source, *own, *epilogue.arguments], finite(frame.group, [source])
    yield frame.variant(name, arguments, kernel.write, assumes=assumes)
    if assumes:
        yield frame.variant(f"{name}, centred", arguments, replace(kernel, centred=True).write)


@dataclass(frozen=True)
class _Blocked:
    product: Product
    source: str
    depth: int
    size: int
    weights: Blocks
    """In panels."""
    epilogue: Epilogue
    centred: bool = False
    """Whether each weight has its zero point taken off. That is slower, and keeps an infinity."""

    @property
    def _count(self) -> int:
        return int(ceil_div(self.depth, self.size))

    @property
    def _in_a_word(self) -> int:
        return 32 // self.weights.bits

    def write(self, k: KernelWriter) -> None:
        shift = self.weights.shift

        def finish(_: Expr, row: Expr, column: Expr, vector: Expr) -> None:
            value = vector + (k[shift] + column).load(lanes_of(vector)) if shift else vector
            self.epilogue.store(k, row, column, value)

        accumulate = functools.partial(self._accumulate, k, *self._left(k))
        self.product.write(k, k[self.weights.packed], accumulate, finish)

    def _left(self, k: KernelWriter) -> tuple[Pointer, Pointer]:
        """The rows in whole blocks and divided by the powers, and minus each block's sum."""
        rows, size, width = self.product.rows, self.size, self._count * self.size
        copy, sums = k.scratch(rows * width), k.scratch(rows * self._count)
        powers = [2.0 ** (-self.weights.bits * at) for at in range(self._in_a_word - 1)] + [1.0]
        with k.parallel(rows) as row:
            line, into = k.pin(k[self.source] + row * self.depth), k.pin(copy + row * width)
            factors = k.let(shuffle([splat(power, 1) for power in powers], range(len(powers))))

            def block(start: Expr, count: int) -> None:
                lanes = self.product.tile.lanes
                total = along_row(k, "sum", count, lanes, lambda c, n: (line + start + c).load(n))
                k.store(sums + (row * self._count + div(start, size)), total * -1.0)

            def divided(at: Expr, count: int) -> None:
                k.store(into + at, (line + at).load(count) * shuffle([factors], range(count)))

            k.tiles(self.depth, size, block)
            k.tiles(self.depth, len(powers), divided)
            k.fill(into + self.depth, width - self.depth)
        return copy, sums

    def _accumulate(self, k: KernelWriter, left: Pointer, sums: Pointer, work: TileWork) -> None:
        weights, tile, count = self.weights, self.product.tile, self._count
        rows, vectors = range(work.sums.rows), range(work.sums.vectors)
        steps, lanes = self.size // self._in_a_word, tile.lanes
        with k.loop(count) as block:
            place = k.let(work.column * count + block * tile.columns)

            def point(vector: int) -> Expr:
                if not weights.points:
                    return splat(weights.middle, lanes)
                return (k[weights.points] + (place + vector * lanes)).load(lanes)

            def start(row: int, vector: int) -> Expr:
                total = (sums + ((work.row + row) * count + block)).load(lanes, 0)
                return splat(0, lanes) if self.centred else total * point(vector)

            parts = [[k.register(start(row, vector)) for vector in vectors] for row in rows]
            with k.loop(steps) as step:
                number = k.let(block * steps + step)
                words = k.pin(work.panel + number * tile.columns)
                values = k.pin(left + (work.row * count * self.size + number * self._in_a_word))
                for line in range(0, tile.columns, LINE):
                    k.prefetch(words + (_AHEAD + line))
                loaded = [k.let((words + vector * lanes).raw(lanes)) for vector in vectors]
                for at in range(self._in_a_word):
                    each = [k.let(self._weight(word, at)) for word in loaded]
                    if self.centred:
                        power = 2.0 ** (weights.bits * (at % (self._in_a_word - 1)))
                        each = [k.let(each[v] - point(v) * power) for v in vectors]
                    for row in rows:
                        value = k.let((values + (row * count * self.size + at)).load(lanes, 0))
                        for part, weight in zip(parts[row], each, strict=True):
                            part.add_product(value, weight)

            def scaled(row: int, vector: int, total: Expr) -> Expr:
                scale = (k[weights.scales] + (place + vector * lanes)).load(lanes)
                return parts[row][vector].get() * scale + total

            work.sums.update(scaled)

    def _weight(self, word: Expr, at: int) -> Expr:
        """The last is shifted down, since its top bit would be taken for a sign."""
        bits = self.weights.bits
        if at == self._in_a_word - 1:
            return cast("float32", bits_as("int32", bits_as("uint32", word) >> (32 - bits)))
        return cast(
            "float32", word & vector_of((1 << bits) - 1 << bits * at, "int32", lanes_of(word))
        )


FAMILY = Family(in_float32(variants), matches=matches)
