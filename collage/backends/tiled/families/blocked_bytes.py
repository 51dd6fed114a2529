"""`MatMulNBits` with its left operand rounded to bytes, which `accuracy_level=4` allows.

As in ONNX Runtime, each block of a row has a scale of its own. A word holds eight of a column's
weights. A mask takes the even four, and a shift and a mask the odd four, so the left operand is
stored in that order. The weights are the unsigned side of the dot product, and small enough that
32 of their products fit in a sum of 16 bits.
"""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain

from tvm import tirx

from collage.backends.api import Variant
from collage.backends.shared.numbers import Expr, bits_as, cast, lanes_of, splat, vector_of
from collage.backends.shared.rules import finite
from collage.backends.tiled.codegen.frame import Epilogue, Frame, KernelWriter
from collage.backends.tiled.codegen.functions import ROUNDER, like, maximum
from collage.backends.tiled.codegen.product import Product, TileWork
from collage.backends.tiled.codegen.reductions import folded
from collage.backends.tiled.codegen.tile import LINE, Tile, panels
from collage.backends.tiled.codegen.writer import Pointer, Register, ceil_div, index, shuffle
from collage.backends.tiled.formats import table
from collage.backends.tiled.formats.fitting.blocks import Blocks
from collage.backends.tiled.formats.fitting.weights import TINY
from collage.backends.tiled.formats.integers import IntegerFormat
from collage.graph.sizes import bounds, samples
from collage.runtime.packing import Weight
from collage.targets.cpu.target import CpuTarget

_VECTORS, _LARGEST_BLOCK, _UNROLLED = 2, 256, 4
_ROWS_BY_HALVES = 4  # their wider sums are used once in a block, and can wait in memory
_AHEAD = 768  # words
_ROUNDER_BITS = 0x4B400000


def variants(
    frame: Frame, source: str, weights: Blocks, epilogue: Epilogue, cpu: CpuTarget
) -> Iterator[Variant]:
    *outer, depth = frame.group.graph.specs[source].dims
    rows, (columns, count, _), size = math.prod(outer), weights.packed.shape, weights.size
    usable = (row for row in table.integer(cpu) if row.run == 4)
    # With 8 bits, only VNNI's sums are wide enough.
    usable = (row for row in usable if weights.bits == 4 or (row.left == "uint8" and row.needs))
    if not (microkernel := next(usable, None)) or depth % size or size > _LARGEST_BLOCK:
        return
    words = weights.packed.words()
    words = words.reshape(1, columns, count * words.shape[2]).transpose(0, 2, 1)
    tallest = max(
        (cpu.registers - 8) // (2 * _VECTORS), _ROWS_BY_HALVES if microkernel.by_halves else 1
    )
    height = int(min(tallest, bounds(rows)[1]))
    tile = Tile(height, min(_VECTORS, ceil_div(columns, cpu.lanes)), cpu.lanes)

    def in_panels(each: Weight) -> Weight:
        return panels(each.reshape(1, columns, count).transpose(0, 2, 1), tile)

    points = weights.points and in_panels(weights.points)
    packed = replace(
        weights, packed=panels(words, tile), scales=in_panels(weights.scales), points=points
    )
    chunk = max(cpu.private_cache // (4 * depth * height), 2)
    chunk = min(chunk, ceil_div(max(samples(rows)), height)) if isinstance(rows, int) else chunk
    product = Product(1, rows, words.shape[1], columns, tile, chunk)
    kernel = _Kernel(product, microkernel, source, depth, size, packed, epilogue)
    own = [packed.packed, packed.scales, *filter(None, [points, weights.shift])]
    name = f"{tile} int{weights.bits} weights by {microkernel.name}"
    arguments, assumes = [source, *own, *epilogue.arguments], finite(frame.group, [source])
    yield frame.variant(name, arguments, kernel.write, microkernel, assumes=assumes)


@dataclass(frozen=True)
class _Kernel:
    product: Product
    microkernel: IntegerFormat
    source: str
    depth: int
    size: int
    weights: Blocks
    """In panels."""
    epilogue: Epilogue

    @property
    def _run(self) -> int:
        """The words of a column that are multiplied in one go."""
        return min(self.size * self.weights.bits // 32, _UNROLLED)

    def write(self, k: KernelWriter) -> None:
        shift = self.weights.shift

        def finish(_: Expr, row: Expr, column: Expr, vector: Expr) -> None:
            value = vector + (k[shift] + column).load(lanes_of(vector)) if shift else vector
            self.epilogue.store(k, row, column, value)

        # LLVM would unroll a loop whose count it knows, take the sums one by one, and spill.
        run = k.let(k.register(index(self._run)).get()) if self.microkernel.by_halves else self._run
        accumulate = functools.partial(self._accumulate, k, run, *self._left(k))
        self.product.write(k, k[self.weights.packed], accumulate, finish)

    def _left(self, k: KernelWriter) -> tuple[Pointer, Pointer, Pointer]:
        """The rows in bytes, and for each block its scale and what its zero points take off."""
        rows, size, count = self.product.rows, self.size, self.depth // self.size
        steps, scales = k.scratch(rows * self.depth, "int8"), k.scratch(rows * count)
        sums, lanes = k.scratch(rows * count, "int32"), min(size, 2 * self.product.tile.lanes)
        order = [at & ~7 | (at & 3) << 1 | (at & 4) >> 2 for at in range(lanes)]
        with k.parallel(rows) as row, k.loop(count) as block:
            number = k.let(row * count + block)
            parts = [
                k.let((k[self.source] + (number * size + at)).load(lanes))
                for at in range(0, size, lanes)
            ]
            largest = functools.reduce(maximum, (k.let(tirx.abs(part)) for part in parts))
            largest = k.let(folded(k, maximum, k.let(largest)))
            factor = splat(k.let(like(127, largest) / maximum(like(TINY, largest), largest)), lanes)
            whole = [bits_as("int32", part * factor + ROUNDER) - _ROUNDER_BITS for part in parts]
            whole = list(map(k.let, whole))
            for at, part in zip(range(0, size, lanes), whole, strict=True):
                own = shuffle([cast("int8", part)], order) if self.weights.bits == 4 else part
                k.store(steps + (number * size + at), own)
            total = folded(k, lambda a, b: a + b, k.let(sum(whole[1:], whole[0])))
            k.store(sums + number, total * (-1 if self.weights.points else -self.weights.middle))
            k.store(scales + number, largest * (1 / 127))
        return steps, scales, sums

    def _accumulate(
        self,
        k: KernelWriter,
        run: Expr,
        left: Pointer,
        scales: Pointer,
        sums: Pointer,
        work: TileWork,
    ) -> None:
        weights, tile, count = self.weights, self.product.tile, self.depth // self.size
        rows, vectors, lanes = range(work.sums.rows), range(work.sums.vectors), tile.lanes
        in_a_word = 32 // weights.bits
        steps, first = self.size // in_a_word, k.let(work.row * count)
        unrolled = self._run
        with k.loop(count) as block:
            place = k.let(work.column * count + block * tile.columns)
            own_scales, own_sums = (k.pin(each + (first + block)) for each in (scales, sums))

            def start(row: int) -> Expr:
                total = splat((own_sums + row * count).raw(), lanes)
                return vector_of(0, "int32", lanes) if weights.points else total

            parts = [[k.register(start(row)) for _ in vectors] for row in rows]
            k.prefetch(k[weights.scales] + (place + _AHEAD // steps))
            with k.loop(steps // unrolled) as outer:
                number = k.let(block * steps + outer * unrolled)
                words = k.pin(work.panel + number * tile.columns)
                values = k.pin(left + (work.row * self.depth + number * in_a_word))
                for line in range(0, unrolled * tile.columns, LINE):
                    k.prefetch(words + (_AHEAD + line))
                self._multiply(k, parts, words, values, run)

            def scaled(row: int, vector: int, total: Expr) -> Expr:
                value, at = cast("float32", parts[row][vector].get()), place + vector * lanes
                if weights.points:
                    below = splat(cast("float32", (own_sums + row * count).raw()), lanes)
                    value = below * (k[weights.points] + at).load(lanes) + value
                scale = (k[weights.scales] + at).load(lanes) * (own_scales + row * count).load(
                    lanes, 0
                )
                return value * scale + total

            work.sums.update(scaled)

    def _multiply(
        self,
        k: KernelWriter,
        parts: list[list[Register]],
        words: Pointer,
        values: Pointer,
        steps: Expr,
    ) -> None:
        """Add that many words of each column, by each row's values, to the `parts`."""
        tile, runs = self.product.tile, 8 // self.weights.bits
        if not self.microkernel.by_halves:
            sums, dot = parts, self.microkernel.dot
        else:
            halves, widen = self.microkernel.by_halves
            zero = vector_of(0, "int16", 2 * tile.lanes)
            sums = [[k.register(zero) for _ in row] for row in parts]

            def dot(total: Expr, *operands: Expr) -> Expr:
                return total + halves(*operands)

        with k.loop(steps) as step:
            places = (step * tile.columns + v * tile.lanes for v in range(len(parts[0])))
            loaded = [k.let((words + place).raw(tile.lanes)) for place in places]
            for run in range(runs):
                weights = [self._unpacked(k, word, run) for word in loaded]
                for row, own in enumerate(sums):
                    at = values + (row * self.depth + 4 * (step * runs + run))
                    signed = bits_as("int8", k.let(splat(bits_as("int32", at.raw(4)), tile.lanes)))
                    for total, weight in zip(own, weights, strict=True):
                        total.set(dot(total.get(), weight, signed))
        if sums is not parts:
            for part, short in zip(chain(*parts), chain(*sums), strict=True):
                part.set(widen(part.get(), short.get()))

    def _unpacked(self, k: KernelWriter, word: Expr, run: int) -> Expr:
        if self.weights.bits == 8:
            return word
        return k.let((word >> 4 if run else word) & vector_of(0x0F0F0F0F, "int32", lanes_of(word)))
