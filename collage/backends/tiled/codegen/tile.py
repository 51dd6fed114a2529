"""A tile of a product: a few rows by a few vectors, held in registers over the whole reduction.

The right-hand operand is packed into panels one tile wide, so that it is read front to back.
"""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tvm import tirx

from collage.backends.shared.numbers import Expr, bits_as, lanes_of, size_of, splat, vector_of
from collage.backends.tiled.codegen.microkernel import MULTIPLY_ADD, Microkernel
from collage.backends.tiled.codegen.writer import (
    Pointer,
    Register,
    Writer,
    ceil_div,
    index,
    least,
    narrow,
    round_up,
    shuffle,
)
from collage.graph.sizes import Dim, bounds
from collage.runtime.packing import Weight
from collage.targets.cpu.target import CpuTarget

LINE = 16  # floats in a cache line
_MOST_ROWS, _MOST_VARYING_ROWS, _MOST_VECTORS = 14, 8, 8
_LONGEST_SUM, _BLOCK = 4096, 512  # terms in one go, and in each block of more
_MOST_JOINED = 4  # vectors
_STRETCH = 32  # bytes
_FMA_IN_FLIGHT = 8  # two units, four cycles each


@dataclass(frozen=True)
class Tile:
    rows: int
    vectors: int
    lanes: int
    microkernel: Microkernel = MULTIPLY_ADD

    @property
    def columns(self) -> int:
        return self.vectors * self.lanes

    def __str__(self) -> str:
        return f"{self.rows}x{self.columns} {self.microkernel.name}".strip()

    def effort(self, rows: int, columns: int) -> float:
        """Issue slots for one step of the reduction over a whole matrix. It only ranks tiles."""
        total = 0.0
        for height, down in _parts(rows, self.rows):
            for width, across in _parts(ceil_div(columns, self.lanes), self.vectors):
                loads = height + 1.5 * width
                total += down * across * (max(height * width, loads, _FMA_IN_FLIGHT) + 0.15 * loads)
        return total


def _parts(total: int, size: int) -> list[tuple[int, int]]:
    return [(size, total // size), (total % size, int(total % size > 0))]


def best_tiles(
    rows: Expr, columns: int, cpu: CpuTarget, count: int, microkernel: Microkernel = MULTIPLY_ADD
) -> list[Tile]:
    """The most promising tiles that fit the registers, each of another width."""
    vectors, tiles, most = ceil_div(columns, cpu.lanes), [], _MOST_ROWS
    if isinstance(rows, Dim):  # each remainder has its own code, so there must be few
        rows, most = math.lcm(*range(1, _MOST_VARYING_ROWS + 1)), _MOST_VARYING_ROWS
    for width in range(1, min(vectors, _MOST_VECTORS) + 1):
        free = cpu.registers - width * microkernel.held - microkernel.spare
        tallest = min(free // width, most, rows)
        options = [Tile(height, width, cpu.lanes, microkernel) for height in range(tallest, 0, -1)]
        tiles += [min(options, key=lambda tile: tile.effort(rows, columns))] if options else []
    tiles.sort(key=lambda tile: tile.effort(rows, columns))
    limit = 1.2 * tiles[0].effort(rows, columns)
    return [tile for tile in tiles[:count] if tile.effort(rows, columns) <= limit]


def panels(weight: Weight, tile: Tile) -> Weight:
    """From [batch, depth, columns] to [batch, panel, step, tile columns by run], zero-padded."""
    (batch, depth, columns), run = weight.shape, tile.microkernel.run
    steps, across = round_up(depth, tile.microkernel.unit) // run, ceil_div(columns, tile.columns)
    padded = tile.microkernel.convert(weight).pad(1, steps * run).pad(2, across * tile.columns)
    if run == 1:
        return padded.reshape(batch, steps, across, tile.columns).transpose(0, 2, 1, 3)
    return padded.reshape(batch, steps, run, across, tile.columns).transpose(0, 3, 1, 4, 2)


class Accumulators:
    """One tile's sums."""

    def __init__(self, k: Writer, tile: Tile, rows: int, columns: int, padded: bool = True) -> None:
        """With `padded`, whole vectors may be read past the last column."""
        self._k, self._lanes, self._microkernel = k, tile.lanes, tile.microkernel
        self._kept = [min(tile.lanes, columns - start) for start in range(0, columns, tile.lanes)]
        self._widths = [tile.lanes] * len(self._kept) if padded else self._kept
        self.rows, self.vectors = rows, len(self._kept)
        self._sums: list[list[Register]] = [
            [k.register(vector_of(0, tile.microkernel.sums, width)) for width in self._widths]
            for _ in range(rows)
        ]

    def multiply(
        self,
        left: Sequence[Pointer],
        right: Pointer,
        depth: int,
        right_step: int,
        left_step: int = 1,
        ahead: "Lookahead | None" = None,
        most: float = 0,
    ) -> None:
        """Add the product of one row at each of `left` with `depth` rows from `right`.

        `depth` is a whole number of the microkernel's steps. If it is no size of the model, it
        comes with the `most` that it can be.
        """
        k, right, microkernel = self._k, self._k.pin(right), self._microkernel
        run, unit = microkernel.run, microkernel.unit

        def step(number: Expr) -> None:
            starts = [number * unit + at if at else number * unit for at in range(0, unit, run)]
            vectors = [
                [
                    k.let(self._weights(right + (s * right_step + at * self._lanes * run), width))
                    for s in starts
                ]
                for at, width in enumerate(self._widths)
            ]
            if ahead:
                line = 4 * LINE // size_of(right.dtype)
                for at in range(0, ahead.lines * microkernel.words * line, line):
                    k.prefetch(ahead.start + (number * (ahead.pace * unit) + at))
            for pointer, sums in zip(left, self._sums, strict=True):
                words = [k.let(self._word(pointer + start * left_step)) for start in starts]
                for total, own, width in zip(sums, vectors, self._widths, strict=True):
                    pairs = zip((splat(word, width) for word in words), own, strict=True)
                    total.set(microkernel.dot(total.get(), *itertools.chain(*pairs)))

        if microkernel.sums == "int32" or (most or bounds(depth)[1]) <= _LONGEST_SUM:
            with k.loop(depth // unit) as number:
                step(number)
        else:
            self._in_blocks(depth // unit, step)

    def multiply_sparse(
        self, left: Sequence[Pointer], right: Pointer, depth: int, right_step: int
    ) -> None:
        """Like `multiply`, for bytes that are nearly all zero. It skips each stretch that is."""
        k = self._k

        def stretch(start: Expr, count: int) -> None:
            words = (bits_as("int32", (row + start).raw(count)) for row in left)
            seen = k.let(functools.reduce(operator.or_, words))
            lanes = [shuffle([seen], [at]) for at in range(count // 4)] if count > 4 else [seen]
            with k.when(tirx.NE(functools.reduce(operator.or_, lanes), index(0))):
                rows = [row + start for row in left]
                self.multiply(rows, right + start * right_step, count, right_step)

        k.tiles(depth, _STRETCH, stretch)

    def update(self, change: Callable[[int, int, Expr], Expr]) -> None:
        """Replace each of the sums with `change(row, vector, sums)`."""
        for row, sums in enumerate(self._sums):
            for at, total in enumerate(sums):
                total.set(change(row, at, total.get()))

    def drain(self, finish: Callable[[int, int, Expr], None], by_rows: bool = False) -> None:
        """Call `finish(row, column, vector)` with each of the sums.

        With `by_rows`, a short row is one vector. Its parts then go through a long chain of
        arithmetic side by side, and none waits for its own last step.
        """
        if by_rows and 1 < self.vectors <= _MOST_JOINED and set(self._kept) == {self._lanes}:
            for row, sums in enumerate(self._sums):
                finish(
                    row, 0, self._k.let(shuffle([s.get() for s in sums], range(sum(self._kept))))
                )
            return
        for row, sums in enumerate(self._sums):
            for at, (total, kept) in enumerate(zip(sums, self._kept, strict=True)):
                finish(row, at * self._lanes, narrow(total.get(), kept))

    def _in_blocks(self, steps: Expr, step: Callable[[Expr], None]) -> None:
        """Each block starts from zero, since a large sum would drop most of each term's bits."""
        k, sums = self._k, [total for row in self._sums for total in row]
        earlier = [k.register(total.get()) for total in sums]
        with k.loop(ceil_div(steps, _BLOCK)) as block:
            first = k.let(block * _BLOCK)
            for total in sums:
                total.set(vector_of(0, self._microkernel.sums, lanes_of(total.get())))
            with k.loop(least(_BLOCK, index(steps) - first)) as at:
                step(first + at)
            for total, before in zip(sums, earlier, strict=True):
                before.set(before.get() + total.get())
        for total, before in zip(sums, earlier, strict=True):
            total.set(before.get())

    def _word(self, left: Pointer) -> Expr:
        run = self._microkernel.run
        return left.load() if run == 1 else bits_as("int32", left.raw(run))

    def _weights(self, right: Pointer, lanes: int) -> Expr:
        run = self._microkernel.run
        return right.load(lanes) if run == 1 else right.raw(lanes * run)


@dataclass(frozen=True)
class Lookahead:
    """A tile's share of fetching the next panel from memory: `pace` weights for each row."""

    start: Pointer
    pace: Expr
    lines: int

    def after(self, steps: Expr) -> "Lookahead":
        return Lookahead(self.start + steps * self.pace, self.pace, self.lines)
