"""The loop nest of a matrix product, around the tiles that a microkernel computes."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from collage.backends.shared.numbers import Expr
from collage.backends.tiled.codegen.geometry import inside
from collage.backends.tiled.codegen.microkernel import MULTIPLY_ADD, Microkernel
from collage.backends.tiled.codegen.tile import LINE, Accumulators, Lookahead, Tile, best_tiles
from collage.backends.tiled.codegen.writer import (
    Loop,
    Pointer,
    Writer,
    ceil_div,
    index,
    least,
    round_up,
    unravel,
)
from collage.graph.sizes import Dim, samples, surely
from collage.targets.cpu.target import CpuTarget


@dataclass(frozen=True)
class TileWork:
    """One tile of a product."""

    sums: Accumulators
    batch: Expr
    row: Expr
    panel: Pointer
    ahead: Lookahead | None
    column: Expr


@dataclass(frozen=True)
class Product:
    """`batch` products of [rows, depth] by packed [depth, columns].

    Rows are taken `chunk` tiles at a time, and every panel passes over a chunk before the next.
    """

    batch: Expr
    rows: Expr
    depth: Expr
    columns: int
    tile: Tile
    chunk: int
    streams: bool = False
    """Whether the results are too many for the cache, so that their lines are fetched ahead."""
    spread: int = 1
    """Where rows vary, `chunk` is the most, and the chunks are made a multiple of this many."""
    lines: int = 1
    """Where rows vary, the most cache lines of the next panel to fetch at each step."""

    @property
    def name(self) -> str:
        whole = surely(self.rows, self.chunk * self.tile.rows)
        name = f"{self.tile}" if whole else f"{self.tile} by {self.chunk * self.tile.rows}"
        name += ", by rows" * (self.spread > 1) + f", {self.lines} ahead" * (self.lines > 1)
        return f"{name}, streamed" if self.streams else name

    def write(
        self,
        k: Writer,
        packed: Pointer | Sequence[Pointer],
        accumulate: Callable[[TileWork], None],
        finish: Callable[[Expr, Expr, Expr, Expr], None],
        loop: Loop | None = None,
        expect: Callable[[Expr, Expr, Expr], None] | None = None,
        by_rows: bool = False,
    ) -> None:
        """`finish(batch, row, column, vector)` receives the sums that `accumulate` has made.

        `expect(batch, row, column)` is told of each cache line of them before they are made. Where
        `packed` is a list, each of the batch has its own weights and code, and `batch` is a number.
        `loop` goes over the tiles, in place of a parallel loop. `by_rows` is that of `drain`.
        """
        tile = self.tile
        down, across = ceil_div(self.rows, tile.rows), ceil_div(self.columns, tile.columns)
        chunks, each, pace = (
            ceil_div(down, self.chunk),
            self.chunk,
            ceil_div(tile.columns, self.chunk),
        )
        lines, level = ceil_div(pace, LINE), self.chunk == 1 or down % self.chunk == 0
        if isinstance(down, Dim) and self.chunk > 1:
            chunks = k.let(round_up(index(chunks), self.spread))
            each, lines, level = k.let(ceil_div(down, chunks)), self.lines, False
            pace = k.let(least(ceil_div(tile.columns, each), lines * LINE))
        extents = (chunks, self.batch, across, each)
        size = self.depth * tile.columns
        with (loop or k.parallel)(math.prod(extents)) as task:
            chunk, batch, column_tile, inner = map(k.let, unravel(task, extents))
            row_tile = k.let(chunk * each + inner)

            def one(batch: Expr, panel: Pointer) -> None:
                ahead = None
                if self.chunk > 1 and self.batch * across != 1:
                    start = k.pin(panel + (size + inner * self.depth * pace))
                    ahead = Lookahead(start, pace, lines)

                def body(rows: int, columns: int) -> None:
                    row, column = k.let(row_tile * tile.rows), k.let(column_tile * tile.columns)
                    if expect and self.streams:
                        for r, c in itertools.product(range(rows), range(0, columns, LINE)):
                            expect(batch, row + r, column + c)
                    sums = Accumulators(k, tile, rows, columns)
                    accumulate(TileWork(sums, batch, row, panel, ahead, column))
                    sums.drain(lambda r, c, v: finish(batch, row + r, column + c, v), by_rows)

                def across_columns(rows: int) -> None:
                    k.split(column_tile, self.columns, tile.columns, functools.partial(body, rows))

                k.split(row_tile, self.rows, tile.rows, across_columns)

            with k.when(level or index(row_tile) < index(down)):
                if isinstance(packed, Pointer):
                    one(batch, packed + (batch * across + column_tile) * size)
                else:
                    for member, own in enumerate(packed):
                        with k.when(len(packed) == 1 or inside([batch - member], [1])):
                            one(member, own + column_tile * size)

    def multiply(self, work: TileWork, left: Sequence[Pointer], left_step: int = 1) -> None:
        work.sums.multiply(left, work.panel, self.depth, self.tile.columns, left_step, work.ahead)


def products(
    batch: int,
    rows: Expr,
    depth: int,
    columns: int,
    cpu: CpuTarget,
    row_bytes: int,
    tiles: int = 3,
    microkernel: Microkernel = MULTIPLY_ADD,
) -> list[Product]:
    """The variants to measure: the best tile in each order that may win, then the other tiles.

    `row_bytes` is what a row of the left operand would take in float32.
    """
    depth, row_bytes = round_up(depth, microkernel.unit), ceil_div(row_bytes, microkernel.run)
    weight_bytes = 4 * batch * depth * columns // microkernel.run
    if isinstance(rows, Dim):
        (tile,) = best_tiles(rows, columns, cpu, 1, microkernel)
        chunk = max(cpu.private_cache // 2 // (tile.rows * row_bytes), 2)
        return _varying(Product(batch, rows, depth, columns, tile, chunk), weight_bytes, cpu)
    found: list[Product] = []
    for tile in best_tiles(rows, columns, cpu, tiles, microkernel):
        chunks = _chunks(ceil_div(rows, tile.rows), tile.rows * row_bytes, weight_bytes, cpu)
        found += [
            Product(batch, rows, depth, columns, tile, c) for c in chunks[: 1 if found else None]
        ]
    if 4 * batch * rows * columns > cpu.private_cache // 2:
        found += [replace(p, streams=True) for p in found if p.tile == found[0].tile]
    return found


def _varying(plain: Product, weight_bytes: int, cpu: CpuTarget) -> list[Product]:
    """One tile, so that every variant reads the same packed weights, in the orders that may win."""
    tile, cache = plain.tile, cpu.private_cache
    fewest, most = (ceil_div(pick(samples(plain.rows)), tile.rows) for pick in (min, max))
    found = [plain]
    if fewest * LINE < tile.columns and weight_bytes > cache // 4:
        found.append(replace(plain, lines=min(tile.vectors, 2)))
    if most >= 4 * cpu.threads and cpu.threads > 1:
        found.append(replace(plain, spread=cpu.threads))
    if most >= 8 * cpu.threads and weight_bytes <= cache // 2:
        found.append(replace(plain, chunk=1))
    if 4 * plain.batch * most * tile.rows * plain.columns > cache // 2:
        found.append(replace(found[-1], streams=True))
    return found


def _chunks(tiles: int, tile_bytes: int, weight_bytes: int, cpu: CpuTarget) -> list[int]:
    cache = cpu.private_cache
    fitting = ceil_div(tiles * tile_bytes, cache // 2)
    by_rows = ceil_div(tiles, round_up(fitting, cpu.threads))  # each thread has its own rows
    by_columns = ceil_div(tiles, fitting)
    if weight_bytes <= cache // 4 and tiles >= 8 * cpu.threads:
        chunks = [1, by_rows]  # the weights stay in cache, so rows can stream past them
    elif weight_bytes < tiles * tile_bytes:
        chunks = [by_rows, 1 if weight_bytes <= cache // 2 else tiles]
    else:
        chunks = [by_columns, by_rows, tiles]
    return list(dict.fromkeys(chunks))
