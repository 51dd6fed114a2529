"""Formats of integers. Weights are fitted to the user's data, and scales are taken from the call.

Their kernels read and write float32. The left operand is rounded inside the kernel, and the sums
are scaled back before the epilogue, so any of them can stand beside any other kernel.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from tvm import tirx

from collage.backends.api import Argument, Emulation, Narrow
from collage.backends.shared.numbers import Expr, bits_as, cast, lanes_of, splat, vector_of
from collage.backends.tiled.codegen import rounding
from collage.backends.tiled.codegen.frame import KernelWriter
from collage.backends.tiled.codegen.functions import ROUNDER, like, maximum, minimum
from collage.backends.tiled.codegen.geometry import Axis, Geometry
from collage.backends.tiled.codegen.matrix import Matrix
from collage.backends.tiled.codegen.reductions import along_row, folded
from collage.backends.tiled.codegen.tile import Tile
from collage.backends.tiled.codegen.writer import Pointer, Writer, ceil_div, index, least, round_up
from collage.backends.tiled.formats.base import Format, Operands, Rescale
from collage.backends.tiled.formats.fitting.layer import COARSE, Grid, Layer, for_images, for_rows
from collage.backends.tiled.formats.fitting.weights import TINY, Limits
from collage.backends.tiled.formats.instructions import Step
from collage.backends.tiled.formats.zoom import Zoom
from collage.graph.graph import Graph, Node
from collage.graph.group import Group
from collage.graph.model import attributes
from collage.runtime.packing import Weight

Exact = Callable[..., np.ndarray]

_ROWS_A_TASK = 4  # so that one row's range is found while the last one's is still on its way
_CHAINS = 4


@dataclass(frozen=True)
class IntegerFormat(Format):
    limits: Limits | None = None
    """What its weights must keep to, if they are bytes."""
    by_halves: tuple[Step, Step] | None = None
    """If its `dot` goes through 16 bits: the products in those, and adding them to the sums."""

    def for_rows(
        self, members: Sequence[Group], source: Argument, matrices: Sequence[Weight]
    ) -> Operands:
        graph, nodes = members[0].graph, [member.nodes[0] for member in members]
        (depth, columns), calibration = matrices[0].shape, self.calibration
        assert calibration and isinstance(source, str)

        def fit(grid: Grid, width: int) -> tuple[np.ndarray, ...]:
            joined = np.concatenate([array_of(graph, matrix) for matrix in matrices], 1)
            return for_rows(joined, calibration.channels(source, -1), grid, width)

        width = round_up(depth, self.unit)
        layer = self._fitted(graph, nodes, (1, width, len(nodes) * columns), fit)
        each = layer.integers.reshape(width, len(nodes), columns).transpose(1, 0, 2)
        emulations, restores = dict[int, Emulation](), {}
        for at, node in enumerate(nodes):
            own = range(at * columns, (at + 1) * columns)
            multiply = functools.partial(layer.by_rows, slice(own.start, own.stop))
            emulations[node.index] = functools.partial(multiplied, multiply, node)
            axes = (0, 2, 1) if attributes(node.source).get("transB") else (0, 1, 2)
            restores[node.source.input[1]] = layer.factors(depth, own, *axes)
        weights = [each.take(0, [at]) for at in range(len(nodes))]
        doubtful = any(member.keeps_nan for member in members)
        narrow = replace(self.rounding(emulations, restores), by_rows=True)
        return Rounded(weights, narrow, layer=layer, doubtful=doubtful)

    def for_image(
        self, group: Group, source: Argument, g: Geometry, weight: Weight, whole: bool = False
    ) -> "Rounded | None":
        """With `whole`, its kernel will round every pixel, also those that no window reads."""
        graph, node, width = group.graph, group.nodes[0], round_up(g.channels, self.unit)
        if g.groups > 1 or width > 2 * g.channels:  # it would spend on zeros all that it saves
            return None
        calibration = self.calibration
        assert calibration and isinstance(source, str)
        signed = not graph.intervals[source].low >= 0

        def fit(grid: Grid, width: int) -> tuple[np.ndarray, ...]:
            taps = array_of(graph, weight).reshape(g.filters, g.channels, -1)
            taps = np.ascontiguousarray(taps.transpose(2, 1, 0))
            return for_images(taps, calibration.channels(source, 1), grid, width, signed)

        layer = self._fitted(graph, [node], (g.taps, width, g.filters), fit)
        emulations = {
            node.index: functools.partial(_convolved, layer, () if whole else g.axes, signed)
        }
        narrow = self.rounding(
            emulations, {weight.source: layer.factors(g.channels, range(g.filters), 2, 1, 0)}
        )
        matrix = layer.integers.reshape(1, *layer.integers.shape)
        return Rounded([matrix], narrow, layer=layer, doubtful=True, signed=signed)

    def rounding(
        self, emulations: Mapping[int, Emulation], restores: Mapping[str, Sequence[Weight]]
    ) -> Narrow:
        limited = self.limits and self.limits.most
        method = self.name.removeprefix(self.precision).strip() if limited else ""
        return Narrow(self.precision, method, emulations, restores)

    def _fitted(
        self,
        graph: Graph,
        nodes: Sequence[Node],
        shape: tuple[int, int, int],
        fit: Callable[[Grid, int], tuple[np.ndarray, ...]],
    ) -> Layer:
        assert self.calibration
        grid = Grid.of(self.left, self.limits, shape[0] * shape[1])
        name = f"{'+'.join(str(node.index) for node in nodes)}/{self.name}"
        fitting = functools.partial(fit, grid, shape[1])
        return Layer.fitted(name, shape, grid, fitting, self.calibration, graph.weight)


@dataclass(frozen=True, kw_only=True)
class Rounded(Operands):
    layer: Layer
    doubtful: bool
    """Whether there can be values that it finds no scale for."""
    signed: bool = True
    """Whether an image's values can be below zero."""

    @property
    def arguments(self) -> list[Argument]:
        return [self.layer.before, self.layer.after]

    @property
    def guards(self) -> bool:
        return self.doubtful

    def rows(self, k: KernelWriter, matrix: Matrix, tile: Tile) -> tuple[Matrix, Rescale]:
        """As `Layer.by_rows` rounds."""
        layer, depth, lanes, dtype = self.layer, matrix.columns, tile.lanes, tile.microkernel.left
        grid, width, columns = layer.grid, layer.before.shape[1], self.weights[0].shape[2]
        copy, found = k.scratch(matrix.rows * width, dtype), k.scratch(4 * matrix.rows)
        gains, offsets, direction = (k[layer.before] + part * width for part in range(3))

        def evened(line: Pointer, usual: Expr, at: Expr, count: int) -> Expr:
            offset = (offsets + at).load(count) * splat(usual, count)
            return k.let((line + at).load(count) * (gains + at).load(count) + offset)

        with k.parallel(ceil_div(matrix.rows, _ROWS_A_TASK)) as task:
            first = k.let(task * _ROWS_A_TASK)
            rows = k.let(least(_ROWS_A_TASK, index(matrix.rows) - first))

            def places(at: Expr) -> tuple[Pointer, Pointer]:
                """A row, and its scale, minus its zero point, and its share of the mean."""
                return k.pin(matrix.start + (first + at) * matrix.down), found + 4 * (first + at)

            with k.loop(rows) as at:
                line, own = places(at)
                usual = along_row(
                    k,
                    "sum",
                    depth,
                    lanes,
                    lambda c, n: (line + c).load(n) * (direction + c).load(n),
                )
                k.store(own + 2, bits_as("float32", bits_as("int32", usual) & COARSE))
                if self.doubtful:
                    k.require(tirx.abs(usual) < math.inf)
            with k.loop(rows) as at:
                line, own = places(at)
                usual = k.let((own + 2).load())
                low, high = _range(k, depth, lanes, functools.partial(evened, line, usual))
                k.store(own, maximum(k.let(high - low), like(TINY, low)))
                k.store(own + 1, low)
            with k.loop(rows) as at:
                line, own = places(at)
                into, size = k.pin(copy + (first + at) * width), k.let(own.load())
                factor, usual = k.let(like(grid.span, size) / size), k.let((own + 2).load())
                below = k.let(k.let((own + 1).load() * factor + ROUNDER) - (ROUNDER + grid.lowest))
                point = k.let(like(ROUNDER, below) - below)
                k.store(own, size * (1 / grid.span))
                k.store(own + 1, below)

                def convert(c: Expr, n: int) -> None:
                    shifted = evened(line, usual, c, n) * splat(factor, n) + splat(point, n)
                    k.store(into + c, rounding.whole(dtype, shifted))

                k.vectors(depth, 4 * lanes, convert)
                if width > depth:
                    k.store(into + depth, vector_of(0, dtype, width - depth))

        def rescale(member: int, row: Expr, column: Expr, sums: Expr) -> Expr:
            lanes, at = lanes_of(sums), k[layer.after] + (member * columns + column)
            scale, total, shift = ((at + n * layer.after.shape[1]).load(lanes) for n in range(3))
            own, below, usual = ((found + (4 * row + n)).load(lanes, 0) for n in range(3))
            return (below * total + cast("float32", sums)) * own * scale + shift * usual

        return Matrix(copy, matrix.rows, width, width), rescale

    def image(
        self, k: KernelWriter, geometry: Geometry, image: Pointer, planar: bool, tile: Tile
    ) -> tuple[Geometry, Pointer, Rescale]:
        zoom = self.zoom(k, tile)
        source = rounding.Image(geometry, image, planar, zoom.convert, zoom.zero)
        geometry, copy = source.room(k, tile)
        with zoom.attempts(copy, math.prod(geometry.sizes) * geometry.channels):
            source.write(k, geometry, copy, tile.lanes)
        return geometry, copy, self.unzoomed(k, zoom)

    def zoom(self, k: KernelWriter, tile: Tile) -> Zoom:
        grid, dtype = self.layer.grid, tile.microkernel.left
        return Zoom(k, self.layer.before, grid, dtype, self.signed, tile.lanes)

    def unzoomed(self, k: KernelWriter, zoom: Zoom) -> Rescale:
        after, undo = self.layer.after, zoom.inverse()

        def rescale(member: int, row: Expr, column: Expr, sums: Expr) -> Expr:
            at, lanes = k[after] + column, lanes_of(sums)
            scale, shift = at.load(lanes), (at + 2 * after.shape[1]).load(lanes)
            return (cast("float32", sums) * scale + shift) * splat(undo, lanes)

        return rescale


def array_of(graph: Graph, weight: Weight) -> np.ndarray:
    return weight.pack(graph.weight(weight.source))


def multiplied(
    multiply: Callable[[np.ndarray], np.ndarray], node: Node, exact: Exact, *operands: np.ndarray
) -> np.ndarray:
    """An `Emulation` of a product, whose rounded form is `multiply`."""
    x, weight, *added = operands
    result = multiply(x.reshape(-1, x.shape[-1]))
    result *= attributes(node.source).get("alpha", 1.0)
    result = result.reshape(*[1] * (weight.ndim - x.ndim), *x.shape[:-1], result.shape[-1])
    return result + exact(np.zeros_like(x)) if added else result


def _convolved(
    layer: Layer, axes: Sequence[Axis], signed: bool, exact: Exact, *operands: np.ndarray
) -> np.ndarray:
    x, weight, *_ = operands
    read: list[slice] = [slice(None)]
    for axis, size in zip(axes, x.shape[2:], strict=False):
        span = (axis.taps - 1) * axis.dilation + 1
        end = (size + axis.before + axis.after - span) // axis.stride * axis.stride + span
        step = axis.stride if axis.taps == 1 else 1
        read.append(slice(-axis.before % step, max(end - axis.before, 0), step))
    steps, matrix, shift = layer.as_floats(np.moveaxis(x, 1, -1), tuple(read), signed)
    filters, channels, *window = weight.shape
    taps = matrix.reshape(math.prod(window), -1, filters)[:, :channels]
    result = exact(np.moveaxis(steps, -1, 1), taps.transpose(2, 1, 0).reshape(weight.shape))
    return np.asarray(result + shift.reshape(-1, *[1] * len(window)))


def _range(
    k: Writer, depth: int, lanes: int, vector: Callable[[Expr, int], Expr]
) -> tuple[Expr, Expr]:
    """The least and the greatest of a row and zero."""
    count = 1 << min(_CHAINS * lanes, depth).bit_length() - 1
    low, high = k.register(splat(0, count)), k.register(splat(0, count))

    def step(at: Expr, count: int) -> None:
        value = vector(at, count)
        low.set(minimum(value, low.get()))
        high.set(maximum(value, high.get()))

    k.vectors(depth, count, step)
    return folded(k, minimum, low.get()), folded(k, maximum, high.get())
