"""Winograd convolution for small windows (Lavin and Gray): fewer products, for more additions.

Each result is a sum over its whole tile, in which the pixels outside its window cancel only up to
rounding. So a guard checks that no tile is far larger than one of its windows, or is not finite.
"""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from tvm import tirx

from collage.backends.api import Argument, Variant
from collage.backends.shared.numbers import Expr, splat
from collage.backends.tiled.codegen.frame import Epilogue, Frame, KernelWriter
from collage.backends.tiled.codegen.functions import like, minimum
from collage.backends.tiled.codegen.geometry import Geometry, inside
from collage.backends.tiled.codegen.product import Product, TileWork
from collage.backends.tiled.codegen.reductions import across, folded
from collage.backends.tiled.codegen.tile import LINE, Tile, best_tiles, panels
from collage.backends.tiled.codegen.toom_cook import PRODUCTS_PER_WEIGHT, matrices, transformed
from collage.backends.tiled.codegen.writer import (
    Loop,
    Pointer,
    ceil_div,
    index,
    ravel,
    round_up,
    unravel,
)
from collage.graph.sizes import expected_top, samples
from collage.runtime.packing import Weight
from collage.runtime.sizes import MOST_FOUND_ELEMENTS
from collage.targets.cpu.target import CpuTarget

_SIZES = (2, 3, 4, 5, 6)
_MOST_CONTRAST = {3: 1e4, 4: 100, 5: 32, 6: 16, 7: 14, 8: 14}
"""By the side of a tile's input: its norm over one window's, up to which what leaks into that
window is about 1e-4 of its result at worst. Trained networks stay under 8 on pictures."""
_FEWEST_CHANNELS = 16
_STAGES = 3  # the input's transform, the products and the output's transform
_TASKS_A_THREAD = 4  # so that one which is ahead can take some from another

Store = Callable[[KernelWriter, Sequence[Expr], Expr, Expr], None]
"""Takes a vector of results in place of the epilogue: its image and pixel, filter and values."""


def variants(
    frame: Frame,
    source: Argument,
    geometry: Geometry,
    weight: Weight,
    epilogue: Epilogue,
    cpu: CpuTarget,
    store: Store | None = None,
) -> Iterator[Variant]:
    """For 3x3 or 2x2 on the last two axes. A third, in front, joins the reduction."""
    g, side = geometry, geometry.window[-1]
    if len(g.axes) < 2 or g.groups > 1 or min(g.channels, g.filters) < _FEWEST_CHANNELS:
        return
    if side not in (2, 3) or any(
        (axis.taps, axis.stride, axis.dilation) != (side, 1, 1) for axis in g.axes[-2:]
    ):
        return
    area, guards = (
        side * side,
        isinstance(source, str) and frame.group.graph.specs[source].dtype == "float32",
    )
    depth = g.taps // area * g.channels

    def tiles(size: int) -> Expr:
        return math.prod(g.outs[:-2]) * math.prod(ceil_div(out, size) for out in g.outs[-2:])

    def count(size: int) -> int:
        return samples(tiles(size))[0]

    def effort(size: int) -> float:
        transforms = count(size) * 6 * size * (1 / g.filters + 1 / depth)
        return (size + side - 1) ** 2 * (max(count(size), PRODUCTS_PER_WEIGHT) + transforms)

    direct = area * max(samples(math.prod(g.outs))[0], PRODUCTS_PER_WEIGHT)
    for size in sorted((s for s in _SIZES if effort(s) < direct), key=effort)[:3]:
        planes, transform = (size + side - 1) ** 2, matrices(size, side)[1]
        taps = weight.reshape(g.filters, g.channels, g.taps // area, area).transpose(3, 2, 1, 0)
        row_bytes = 4 * planes * (g.channels + g.filters)
        if expected_top(tiles(size) * row_bytes) > 4 * MOST_FOUND_ELEMENTS:
            continue  # its scratch would outgrow 32-bit offsets
        for block in _blocks(count(size), row_bytes, planes * depth * g.filters * 4, g, cpu):
            tile = best_tiles(block or tiles(size), g.filters, cpu, 1)[0]
            packed = panels(taps.reshape(area, depth, g.filters), tile).mix(
                np.kron(transform, transform).tolist()
            )
            kernel = _Winograd(g, size, block, tile, source, packed, epilogue, store, guards)
            name = f"winograd {size}, {tile}" + (f" by {block}" if block else "")
            arguments = [source, packed, *epilogue.arguments]
            yield frame.variant(name, arguments, kernel.write, guards=guards)


def _blocks(
    tiles: int, row_bytes: int, weight_bytes: int, g: Geometry, cpu: CpuTarget
) -> list[int]:
    """How many tiles a thread takes through all three stages at once. 0: a stage at a time."""
    if (
        math.prod(g.window[:-2]) > 1
        or tiles < 12 * cpu.threads
        or weight_bytes > 4 * tiles * row_bytes
    ):
        return [0]
    most = max(cpu.private_cache // 2 // row_bytes, 24)
    block = ceil_div(tiles, round_up(ceil_div(tiles, most), cpu.threads))
    return [block] if tiles * row_bytes > 8 * weight_bytes else [block, 0]


@dataclass(frozen=True)
class _Winograd:
    geometry: Geometry
    size: int
    block: int
    tile: Tile
    source: Argument
    packed: Weight
    epilogue: Epilogue
    store: Store | None
    guards: bool

    @property
    def span(self) -> int:
        """The inputs that a tile reads, along one axis."""
        return self.size + self.geometry.window[-1] - 1

    @property
    def transforms(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        return matrices(self.size, self.geometry.window[-1])

    @property
    def grid(self) -> tuple[int, ...]:
        return tuple(ceil_div(out, self.size) for out in self.geometry.outs[-2:])

    def write(self, k: KernelWriter) -> None:
        total = math.prod(self.geometry.outs[:-2]) * math.prod(self.grid)
        zeros = k.zeros(self.geometry.channels)
        if self.block:
            self._in_blocks(k, zeros, total)
        else:
            data, sums = (k.scratch(self.span**2 * size) for size in self._plane_sizes(total))
            self._stages(k, zeros, data, sums, 0, total, total, [k.parallel] * _STAGES)

    def _in_blocks(self, k: KernelWriter, zeros: Pointer, total: Expr) -> None:
        """A task takes a block through every stage, unless too many threads would then be idle.

        Then the same code runs once for each stage, and a task takes a part of a block.
        """
        blocks, threads = index(ceil_div(total, self.block)), k.threads()
        apart = k.let(4 * blocks < 3 * round_up(blocks, threads))
        parts = k.let(tirx.Select(apart, ceil_div(_TASKS_A_THREAD * threads, blocks), index(1)))
        data_size, sums_size = (self.span**2 * size for size in self._plane_sizes(self.block))
        size = index(data_size + sums_size)
        shared = k.scratch(tirx.Select(apart, blocks * size, index(0)))
        turns = tirx.Select(apart, index(_STAGES), index(1))
        with k.loop(turns) as turn, k.parallel(blocks * parts) as task:
            block, part = map(k.let, unravel(task, (blocks, parts)))
            own = k.scratch(tirx.Select(apart, index(0), size))
            data = k.choose(apart, shared + block * size, own)

            def stage(number: int) -> Loop:
                due = tirx.any(tirx.Not(apart), tirx.EQ(turn, index(number)))
                return lambda count: k.part_of(tirx.Select(due, index(count), 0), part, parts)

            loops, first = [stage(number) for number in range(_STAGES)], block * self.block
            self._stages(k, zeros, data, data + data_size, first, self.block, total, loops)

    def _sources(self, tiles: Expr) -> Expr:
        """With a third axis, each frame is transformed once, padding frames included."""
        frames = math.prod(axis.reach for axis in self.geometry.axes[:-2])
        return tiles if self.block else self.geometry.batch * frames * math.prod(self.grid)

    def _plane_sizes(self, tiles: Expr) -> list[Expr]:
        """Of the data and the sums. An odd count of lines spreads planes over the cache's sets."""
        sizes = self._sources(tiles) * self.geometry.channels, tiles * self.geometry.filters
        return [round_up(size, 2 * LINE) + LINE for size in sizes]

    def _stages(
        self,
        k: KernelWriter,
        zeros: Pointer,
        data: Pointer,
        sums: Pointer,
        first: Expr,
        tiles: int,
        total: int,
        loops: Sequence[Loop],
    ) -> None:
        g, planes, grid = self.geometry, self.span**2, math.prod(self.grid)
        (data_plane, sums_plane), frames = self._plane_sizes(tiles), [a.reach for a in g.axes[:-2]]
        if self.block and g.axes[:-2]:
            frames = [axis.out for axis in g.axes[:-2]]
        with loops[0](self._sources(tiles)) as at:
            batch, *position = unravel(first + at, (g.batch, *frames, *self.grid))
            if frames:
                axis = g.axes[0]
                position[0] = (
                    axis.source(position[0], 0) if self.block else position[0] - axis.before
                )
            present = inside([first + at], [total]) if self.block and total % tiles else True
            self._transform_input(
                k, batch, position, present, zeros, data + at * g.channels, data_plane
            )
        product = Product(
            planes,
            tiles,
            math.prod(g.window[:-2]) * g.channels,
            g.filters,
            self.tile,
            ceil_div(max(samples(tiles)), self.tile.rows),
        )

        def accumulate(work: TileWork) -> None:
            plane, rows = data + work.batch * data_plane, range(work.sums.rows)
            if self.block or not frames:
                start = k.pin(plane + work.row * g.channels)
                product.multiply(work, [start + row * g.channels for row in rows])
                return
            axis, width, starts = g.axes[0], self.tile.columns, []
            for row in rows:
                batch, frame, rest = unravel(work.row + row, (g.batch, axis.out, grid))
                starts.append(
                    k.let(ravel([batch, frame * axis.stride, rest], (g.batch, axis.reach, grid)))
                )
            with k.loop(axis.taps) as tap:
                left = [
                    k.pin(plane + (s + tap * axis.dilation * grid) * g.channels) for s in starts
                ]
                right, ahead = (
                    work.panel + tap * g.channels * width,
                    work.ahead and work.ahead.after(tap * g.channels),
                )
                work.sums.multiply(left, right, g.channels, width, 1, ahead)

        def finish(plane: Expr, row: Expr, column: Expr, vector: Expr) -> None:
            k.store(sums + (plane * sums_plane + row * g.filters + column), vector)

        product.write(k, k[self.packed], accumulate, finish, loops[1])
        with (
            loops[2](tiles) as at,
            k.when(inside([first + at], [total]) if self.block and total % tiles else True),
        ):
            self._transform_output(k, first + at, sums + at * g.filters, sums_plane)

    def _transform_input(
        self,
        k: KernelWriter,
        batch: Expr,
        position: list[Expr],
        present: Expr,
        zeros: Pointer,
        into: Pointer,
        plane: int,
    ) -> None:
        g, span = self.geometry, range(self.span)
        *frame, top, left = position
        top, left = (
            k.let(at * self.size - a.before) for at, a in zip((top, left), g.axes[-2:], strict=True)
        )
        if present is not True:  # a tile past the end reads only zeros
            top = k.let(tirx.Select(present, index(top), index(g.sizes[-2])))
        corner = k.pin(k[self.source] + ravel([batch, *frame, top, left], g.sizes) * g.channels)
        pixels = [
            [
                k.choose(
                    inside([*frame, top + y, left + x], g.sizes[1:]),
                    corner + (y * g.sizes[-1] + x) * g.channels,
                    zeros,
                )
                for x in span
            ]
            for y in span
        ]
        into, matrix = k.pin(into), self.transforms[0]
        if self.guards:
            self._guard(k, pixels, top + g.axes[-2].before, left + g.axes[-1].before)

        def channels(start: Expr, lanes: int) -> None:
            rows = [
                transformed(k, matrix, [k.let((p + start).load(lanes)) for p in row])
                for row in pixels
            ]
            for x in span:
                for y, value in enumerate(transformed(k, matrix, [row[x] for row in rows])):
                    k.store(into + ((y * len(span) + x) * plane + start), value)

        k.vectors(g.channels, self.tile.lanes, channels)

    def _guard(self, k: KernelWriter, pixels: list[list[Pointer]], top: Expr, left: Expr) -> None:
        """By sums of squares, which a NaN or an infinity reaches too."""
        g, size, lanes, side = self.geometry, self.size, self.tile.lanes, self.geometry.window[-1]

        def added(parts: Sequence[Expr]) -> Expr:
            return k.let(sum(parts[1:], parts[0]))

        def along(row: list[Pointer]) -> list[Expr]:
            """For each window's part of a row of pixels, and then for all of it."""
            squares = [k.register(splat(0, lanes)) for _ in row]

            def channels(start: Expr, count: int) -> None:
                for total, pixel in zip(squares, row, strict=True):
                    total.add_product(*[k.let((pixel + start).load(count))] * 2)

            k.vectors(g.channels, lanes, channels)
            each = [total.get() for total in squares]
            runs = [added(each[x : x + side]) for x in range(size)]
            return [*runs, added([*runs[::side], *each[round_up(size, side) :]])]

        rows, (height, width) = [along(row) for row in pixels], g.outs[-2:]
        whole, windows = added([row[-1] for row in rows]), []
        for y, x in itertools.product(range(size), repeat=2):
            own = added([row[x] for row in rows[y : y + side]])
            if not (_always(y, height, size) and _always(x, width, size)):
                own = k.let(tirx.Select(inside([top + y, left + x], [height, width]), own, whole))
            windows.append(own)
        windows += [whole] * (-len(windows) % lanes)
        blank, least = splat(side * side * g.channels, lanes), []  # a blank window counts as ones
        for at in range(0, len(windows), lanes):
            sums = across(k, windows[at : at + lanes])
            least.append(k.let(tirx.Select(sums > like(0, sums), sums, blank)))
        smallest = folded(k, minimum, k.let(functools.reduce(tirx.min, least)))
        total = folded(k, operator.add, whole)
        k.require(tirx.all(total * _MOST_CONTRAST[self.span] ** -2 <= smallest, total < math.inf))

    def _transform_output(self, k: KernelWriter, tile: Expr, sums: Pointer, plane: int) -> None:
        g, size, span = self.geometry, self.size, range(self.span)
        height, width = g.outs[-2:]
        image, top, left = unravel(tile, (math.prod(g.outs[:-2]), *self.grid))
        top, left, sums = k.let(top * size), k.let(left * size), k.pin(sums)
        corner, matrix = k.let((image * height + top) * width + left), self.transforms[2]

        def channels(start: Expr, lanes: int) -> None:
            columns = [
                transformed(
                    k,
                    matrix,
                    [
                        k.let((sums + ((y * len(span) + x) * plane + start)).load(lanes))
                        for y in span
                    ],
                )
                for x in span
            ]
            for y in range(size):
                with k.when(_always(y, height, size) or inside([top + y], [height])):
                    for x, value in enumerate(
                        transformed(k, matrix, [column[y] for column in columns])
                    ):
                        with k.when(_always(x, width, size) or inside([left + x], [width])):
                            if self.store:
                                self.store(k, (image, top + y, left + x), start, value)
                            else:
                                self.epilogue.store(k, corner + (y * width + x), start, value)

        k.vectors(g.filters, self.tile.lanes, channels)


def _always(offset: int, extent: Expr, size: int) -> bool:
    """Whether this place in a tile is inside the image, even in the last tile."""
    rest = extent % size
    return offset < ((rest or size) if isinstance(rest, int) else 1)
