"""Winograd's method along one axis: for sound, long windows, strides and dilations.

A long window is cut into chunks as long as a tile, so that each chunk reads the transform of a
later tile. A stride or a dilation deals the pixels out to phases, each with its own tiles. Every
plane of the transform is then an ordinary convolution, with a shorter window on that axis.

Pixels outside a window cancel only up to rounding. So a tile that is far larger than one of its
windows, or is not finite, is computed directly. Sound has such tiles wherever a silence ends.
"""

import functools
import itertools
import math
import operator
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from tvm import tirx

from collage.backends.api import Argument, Variant
from collage.backends.shared.numbers import Expr, splat
from collage.backends.tiled.codegen import patches
from collage.backends.tiled.codegen.frame import Epilogue, Frame, KernelWriter
from collage.backends.tiled.codegen.functions import like, minimum
from collage.backends.tiled.codegen.geometry import Axis, Geometry, inside
from collage.backends.tiled.codegen.product import Product, TileWork
from collage.backends.tiled.codegen.reductions import across, filled, folded
from collage.backends.tiled.codegen.tile import LINE, Tile, best_tiles, panels
from collage.backends.tiled.codegen.toom_cook import (
    PRODUCTS_PER_WEIGHT,
    WIDEST,
    matrices,
    transformed,
)
from collage.backends.tiled.codegen.writer import (
    Pointer,
    ceil_div,
    div,
    index,
    least,
    mod,
    neighbours,
    ravel,
    round_up,
    shuffle,
    unravel,
)
from collage.backends.tiled.formats.table import FLOAT32
from collage.graph.sizes import expected_top, samples
from collage.runtime.packing import Weight
from collage.runtime.sizes import MOST_FOUND_ELEMENTS
from collage.targets.cpu.target import CpuTarget

_MOST_CONTRAST = {3: 64, 4: 64, 5: 32, 6: 24, 7: 18, 8: 12}
"""By a tile's inputs: its norm over one window's, up to which 1e-4 of a result leaks at worst."""
_FEWEST_FILTERS = 16
_WORTH = 0.8  # of the direct method's effort
_BLOCK = 48  # tiles, whose sums wait in the cache for their transform


@dataclass(frozen=True)
class _Cut:
    """A convolution with one axis in tiles of `size` results, and in chunks of `side` taps."""

    whole: Geometry
    number: int
    size: int
    side: int

    @property
    def axis(self) -> Axis:
        return self.whole.axes[self.number]

    @property
    def span(self) -> int:
        return self.size + self.side - 1

    @property
    def chunks(self) -> int:
        return int(ceil_div(self.axis.taps, self.side * self.axis.stride))

    @functools.cached_property
    def plane(self) -> Geometry:
        """The convolution of each plane. A pixel of its input or of its result is a tile."""
        axes, (stride, dilation) = list(self.whole.axes), (self.axis.stride, self.axis.dilation)
        tiles = ceil_div(self.axis.out, self.size * dilation)
        size = (tiles + self.chunks - 1) * stride * dilation
        axes[self.number] = Axis(
            size, tiles * dilation, self.chunks * stride, stride, dilation, 0, 0
        )
        return replace(self.whole, axes=tuple(axes))

    def first(self, tile: Expr, phases: int) -> Expr:
        """Where a tile starts, if its pixels are `phases` apart."""
        return div(tile, phases) * (self.size * phases) + mod(tile, phases)

    @property
    def effort(self) -> float:
        """Over that of the direct method."""
        g, plane = self.whole, self.plane
        pixels, tiles, sources = (
            samples(math.prod(n))[0] for n in (g.outs, plane.outs, plane.sizes)
        )
        products = max(tiles, PRODUCTS_PER_WEIGHT) * plane.taps * g.channels * g.filters
        transforms = 16 * sources * max(g.channels, LINE) + 12 * tiles * g.filters
        direct = max(pixels, PRODUCTS_PER_WEIGHT) * g.taps * g.channels * g.filters
        return float(self.span * (products + transforms) / direct)

    def packed(self, weight: Weight, tile: Tile) -> Weight:
        g, stride = self.whole, self.axis.stride
        outer, inner = math.prod(g.window[: self.number]), math.prod(g.window[self.number + 1 :])
        taps = weight.pad(2 + self.number, self.chunks * self.side * stride)
        taps = taps.reshape(g.filters, g.channels, outer * self.chunks, self.side, stride * inner)
        taps = taps.transpose(3, 2, 4, 1, 0)
        taps = taps.reshape(self.side, self.plane.taps * g.channels, g.filters)
        return panels(taps, tile).mix(matrices(self.size, self.side)[1].tolist())


def _cuts(g: Geometry) -> Iterator[_Cut]:
    for number, axis in enumerate(g.axes):
        side = ceil_div(axis.taps, axis.stride)
        if side > 1 and 1 in (axis.stride, axis.dilation):
            yield from (_Cut(g, number, size, side) for size in range(2, WIDEST - side + 2))
            yield from (_Cut(g, number, size, size) for size in (3, 4) if size < side)


def variants(
    frame: Frame,
    source: Argument,
    planar: bool,
    g: Geometry,
    weight: Weight,
    epilogue: Epilogue,
    cpu: CpuTarget,
) -> Iterator[Variant]:
    cuts = _cuts(g) if g.groups == 1 and g.filters >= _FEWEST_FILTERS else ()
    cut = min(cuts, key=lambda cut: cut.effort, default=None)
    if cut is None or cut.effort > _WORTH or not isinstance(source, str):
        return
    if expected_top(math.prod(cut.plane.sizes) * WIDEST * (g.channels + 1)) > MOST_FOUND_ELEMENTS:
        return  # its scratch would outgrow 32-bit offsets
    tiles = samples(math.prod(cut.plane.outs))[0]
    block = ceil_div(tiles, round_up(ceil_div(tiles, _BLOCK), cpu.threads))
    (tile,) = best_tiles(block, g.filters, cpu, 1)
    (plain,) = best_tiles(cut.size, g.filters, cpu, 1)
    products = (
        _product(cut.span, round_up(block, tile.rows), cut.plane, tile),
        _product(1, cut.size, g, plain),
    )
    operands = FLOAT32.for_image(frame.group, source, g, weight)
    assert operands
    weights = cut.packed(weight, tile), panels(operands.weights[0], plain)

    def write(k: KernelWriter) -> None:
        whole, image, _ = operands.image(k, g, k[source], planar, tile)
        kernel = _Kernel(k, replace(cut, whole=whole), image, *products, epilogue)
        kernel.write(k[weights[0]], k[weights[1]])

    name = f"winograd {cut.size} along {cut.number + 2}, {tile} by {products[0].rows}"
    yield frame.variant(name, [source, *weights, *epilogue.arguments], write)


def _product(batch: int, rows: int, g: Geometry, tile: Tile) -> Product:
    return Product(batch, rows, g.taps * g.channels, g.filters, tile, ceil_div(rows, tile.rows))


class _Kernel:
    def __init__(
        self,
        k: KernelWriter,
        cut: _Cut,
        image: Pointer,
        product: Product,
        direct: Product,
        epilogue: Epilogue,
    ) -> None:
        """`product` is for a block of tiles in every plane, and `direct` for one tile's results."""
        self._k, self._cut, self._image, self._epilogue = k, cut, image, epilogue
        self._product, self._direct = product, direct
        pixels, channels = math.prod(cut.plane.sizes), cut.whole.channels
        # An odd count of lines spreads the planes over the cache's sets.
        self._data_plane, self._sums_plane = (
            round_up(size, 2 * LINE) + LINE
            for size in (pixels * channels, product.rows * product.columns)
        )
        self._zeros, self._data = k.zeros(channels), k.scratch(cut.span * self._data_plane)
        self._squares = k.scratch(pixels * WIDEST)
        """For each tile of the input, the sum of squares of each of its pixels."""

    def write(self, packed: Pointer, plain: Pointer) -> None:
        k, plane, block = self._k, self._cut.plane, self._product.rows
        *lines, length = plane.sizes if len(plane.axes) > 1 else (*plane.sizes, 1)
        with k.parallel(math.prod(lines)) as line:
            outer = [k.let(at) for at in unravel(line, lines)]
            with k.loop(length) as last:
                position = [*outer, last][: len(plane.sizes)]
                self._transform_input(position, k.let(line * length + last))
        total = k.let(math.prod(plane.outs))
        with k.parallel(ceil_div(total, block)) as task:
            first, sums = k.let(task * block), k.scratch(self._cut.span * self._sums_plane)
            self._multiply(packed, first, total, sums)
            with k.loop(block) as at, k.when(inside([first + at], [total])):
                position = [k.let(n) for n in unravel(first + at, plane.outs)]
                where, number = list(position), self._cut.number + 1
                where[number] = k.let(self._cut.first(where[number], self._cut.axis.dilation))
                level = k.let(self._is_level(position, where[number]))
                with k.when(level):
                    self._transform_output(where, k.pin(sums + at * plane.filters))
                with k.when(tirx.Not(level)):
                    self._compute_directly(where, plain)

    def _transform_input(self, position: Sequence[Expr], tile: Expr) -> None:
        k, cut, g, axis = self._k, self._cut, self._cut.whole, self._cut.axis
        phases, where = axis.stride * axis.dilation, list(position)
        where[cut.number + 1] = start = k.let(
            cut.first(where[cut.number + 1], phases) - axis.before
        )
        corner = k.pin(self._image + ravel(where, g.sizes) * g.channels)
        step = phases * math.prod(g.sizes[cut.number + 2 :]) * g.channels
        pixels = [
            k.choose(inside([start + n * phases], [axis.size]), corner + n * step, self._zeros)
            for n in range(cut.span)
        ]
        into, matrix = k.pin(self._data + tile * g.channels), matrices(cut.size, cut.side)[0]
        totals = [k.register(splat(0, WIDEST)) for _ in range(WIDEST)]

        def square(at: Expr, count: int) -> None:
            for total, pixel in zip(totals, pixels, strict=False):
                total.add_product(*[k.let(filled((pixel + at).load(count), WIDEST, 0))] * 2)

        def transform(at: Expr, count: int) -> None:
            values = transformed(k, matrix, [k.let((pixel + at).load(count)) for pixel in pixels])
            for plane, value in enumerate(values):
                k.store(into + (plane * self._data_plane + at), value)

        k.tiles(g.channels, WIDEST, square)
        k.store(self._squares + tile * WIDEST, across(k, [total.get() for total in totals]))
        k.vectors(g.channels, self._product.tile.lanes, transform)

    def _multiply(self, packed: Pointer, first: Expr, total: Expr, sums: Pointer) -> None:
        k, product, g = self._k, self._product, self._cut.plane

        def accumulate(work: TileWork) -> None:
            image, row = self._data + work.batch * self._data_plane, k.let(first + work.row)
            with k.when(inside([row], [total])):
                run = neighbours(k, row, work.sums.rows, g.outs)  # which may go past the end
                tiles = ([least(batch, g.batch - 1), *rest] for batch, *rest in run)
                self._accumulate(product, g, image, work, tiles)

        def finish(plane: Expr, row: Expr, column: Expr, vector: Expr) -> None:
            k.store(sums + (plane * self._sums_plane + row * g.filters + column), vector)

        product.write(k, packed, accumulate, finish, k.loop)

    def _compute_directly(self, first: Sequence[Expr], packed: Pointer) -> None:
        k, cut, g, axis = self._k, self._cut, self._cut.whole, self._cut.axis
        before, (start, *after) = first[: cut.number + 1], first[cut.number + 1 :]

        def accumulate(work: TileWork) -> None:
            along = (start + (work.row + row) * axis.dilation for row in range(work.sums.rows))
            pixels = ([*before, least(at, axis.out - 1), *after] for at in along)
            self._accumulate(self._direct, g, self._image, work, pixels)

        def finish(_: Expr, row: Expr, column: Expr, vector: Expr) -> None:
            self._store(first, row, column, vector)

        self._direct.write(k, packed, accumulate, finish, k.loop)

    def _accumulate(
        self,
        product: Product,
        g: Geometry,
        image: Pointer,
        work: TileWork,
        pixels: Iterable[Sequence[Expr]],
    ) -> None:
        zeros = self._zeros if any(axis.padded for axis in g.axes) else None
        patches.accumulate(self._k, product, g, image, zeros, replace(work, batch=0), pixels=pixels)

    def _store(self, first: Sequence[Expr], number: Expr, column: Expr, vector: Expr) -> None:
        """One of the results of the tile that starts at `first`, unless it is past the end."""
        cut, where = self._cut, list(first)
        where[cut.number + 1] += number * cut.axis.dilation
        with self._k.when(inside([where[cut.number + 1]], [cut.axis.out])):
            self._epilogue.store(self._k, ravel(where, cut.whole.outs), column, vector)

    def _is_level(self, position: Sequence[Expr], start: Expr) -> Expr:
        """By sums of squares, which a NaN or an infinity reaches too. A lane is a window."""
        k, cut, axis = self._k, self._cut, self._cut.axis

        def real_taps(tap: int) -> int:
            """Of those that one of a plane's taps stands for. The rest fill up the last chunk."""
            chunk, phase = divmod(tap, axis.stride)
            return len(range(phase, axis.taps, axis.stride)[chunk * cut.side :][: cut.side])

        whole = windows = nothing = splat(0, WIDEST)
        for count, run in itertools.groupby(range(cut.chunks * axis.stride), real_taps):
            squares = self._squares_under(position, list(run))
            whole = k.let(whole + squares)
            for tap in range(count):
                windows = k.let(windows + shuffle([squares, nothing], range(tap, tap + WIDEST)))
        end = tirx.min(index(axis.out), index(start + cut.size * axis.dilation))
        real = tirx.Ramp(index(start), index(axis.dilation), WIDEST) < tirx.Broadcast(end, WIDEST)
        smallest = folded(k, minimum, k.let(tirx.Select(real, windows, like(math.inf, windows))))
        total = folded(k, operator.add, whole)
        return tirx.all(total * _MOST_CONTRAST[cut.span] ** -2 <= smallest, total < math.inf)

    def _squares_under(self, position: Sequence[Expr], taps: Sequence[int]) -> Expr:
        """Added up over this run of a plane's taps, and over all those of its other axes."""
        k, g, (batch, *outs) = self._k, self._cut.plane, position
        total = k.register(splat(0, WIDEST))

        def add(where: list[Expr]) -> None:
            if (number := len(where)) == len(g.axes):
                place = self._squares + ravel([batch, *where], g.sizes) * WIDEST
                total.set(total.get() + place.load(WIDEST))
                return
            axis = g.axes[number]
            run = taps if number == self._cut.number else range(axis.taps)
            with k.loop(len(run)) as tap:
                at = k.let(axis.source(outs[number], run[0] + tap))
                with k.when(not axis.padded or inside([at], [axis.size])):
                    add([*where, at])

        add([])
        return total.get()

    def _transform_output(self, first: Sequence[Expr], sums: Pointer) -> None:
        k, cut = self._k, self._cut
        matrix = matrices(cut.size, cut.side)[2]

        def filters(at: Expr, count: int) -> None:
            planes = (sums + (plane * self._sums_plane + at) for plane in range(cut.span))
            values = transformed(k, matrix, [k.let(plane.load(count)) for plane in planes])
            for number, value in enumerate(values):
                self._store(first, number, at, value)

        k.vectors(cut.whole.filters, self._product.tile.lanes, filters)
