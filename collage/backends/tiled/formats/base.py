"""What a number format is, and those that are floats."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from collage.backends.api import Argument, Calibration, Narrow
from collage.backends.shared.numbers import Expr, splat
from collage.backends.tiled.codegen.frame import KernelWriter
from collage.backends.tiled.codegen.geometry import Geometry, inside
from collage.backends.tiled.codegen.matrix import Matrix
from collage.backends.tiled.codegen.microkernel import Microkernel
from collage.backends.tiled.codegen.product import Product, products
from collage.backends.tiled.codegen.tile import Tile
from collage.backends.tiled.codegen.writer import (
    Pointer,
    interleave,
    least,
    round_up,
    unravel,
)
from collage.graph import layout
from collage.graph.form import Form, arranged
from collage.graph.group import Group
from collage.runtime.packing import Weight
from collage.targets.cpu.target import CpuTarget

FEW_CHANNELS = 16  # fewer make too short a reduction, so a row of taps is taken at once

Rescale = Callable[[int, Expr, Expr, Expr], Expr]
"""`rescale(member, row, column, sums)` gives what a vector of sums stands for."""


def as_they_are(member: int, row: Expr, column: Expr, sums: Expr) -> Expr:
    return sums


@dataclass(frozen=True)
class Operands:
    """A product's operands in one format. Here, floats: converting them is all that it takes."""

    weights: Sequence[Weight]
    """For each member of the kernel: groups by depth by columns, to be packed."""
    narrow: Narrow | None = None

    @property
    def arguments(self) -> list[Argument]:
        """What it reads beside the weights."""
        return []

    @property
    def guards(self) -> bool:
        return False

    def rows(self, k: KernelWriter, matrix: Matrix, tile: Tile) -> tuple[Matrix, Rescale]:
        """`matrix` itself if the microkernel can read it in place, or else a converted copy."""
        microkernel, columns = tile.microkernel, matrix.columns
        whole_runs = matrix.across == 1 and columns % microkernel.run == 0
        if microkernel.run == 1 or (whole_runs and matrix.start.dtype == microkernel.left):
            return matrix, as_they_are
        width = round_up(columns, microkernel.run)
        copy = k.scratch(matrix.rows * width, microkernel.left)
        with k.parallel(matrix.rows) as row:
            source, into = k.pin(matrix.start + row * matrix.down), k.pin(copy + row * width)

            def convert(at: Expr, count: int) -> None:
                k.store(into + at, (source + at * matrix.across).load(count, matrix.across))

            k.vectors(columns, 2 * tile.lanes, convert)
            if width > columns:
                k.store(into + columns, splat(0, width - columns))
        return Matrix(copy, matrix.rows, width, width), as_they_are

    def image(
        self, k: KernelWriter, geometry: Geometry, image: Pointer, planar: bool, tile: Tile
    ) -> tuple[Geometry, Pointer, Rescale]:
        """A convolution's input with its channels last. It may have its padding written in."""
        padded = any(axis.padded for axis in geometry.axes)
        if planar or (padded and geometry.channels < FEW_CHANNELS):
            geometry, image = _with_padding(k, geometry, image, planar, tile.lanes)
        pixels = Matrix(image, math.prod(geometry.sizes), *[geometry.channels] * 2)
        return geometry, self.rows(k, pixels, tile)[0].start, as_they_are


@dataclass(frozen=True)
class Format(Microkernel):
    """A microkernel, and how values get into its types and back. This class is for floats."""

    precision: str = "fp32"
    calibration: Calibration | None = field(default=None, compare=False)
    """Under an error budget, the data to fit it to."""

    def products(
        self,
        batch: int,
        rows: Expr,
        depth: int,
        columns: int,
        cpu: CpuTarget,
        row_bytes: int,
        tiles: int = 3,
    ) -> list[Product]:
        """The loop nests to measure. A narrow format has fewer, since there are several such."""
        found = products(
            batch, rows, depth, columns, cpu, row_bytes, tiles ** (self.run == 1), self
        )
        if self.calibration or self.sums != "float32":
            return [*[p for p in found if not p.streams][:2], *[p for p in found if p.streams][:1]]
        return found

    def for_rows(
        self, members: Sequence[Group], source: Argument, matrices: Sequence[Weight]
    ) -> Operands:
        """For products of one matrix, each by its own weight: depth by columns."""
        return Operands([each.reshape(1, *each.shape) for each in matrices], self._narrow(members))

    def for_image(
        self, group: Group, source: Argument, g: Geometry, weight: Weight
    ) -> Operands | None:
        """For a convolution. None if the format does not suit it."""
        columns, channels = g.filters // g.groups, g.channels // g.groups
        if self.run > 1 and (g.channels < FEW_CHANNELS or channels % self.run):
            return None  # a run must not reach from one pixel into the next
        matrix = weight.reshape(g.groups, columns, channels, g.taps).transpose(0, 3, 2, 1)
        matrix = matrix.reshape(g.groups, g.taps * channels, columns)
        return Operands([matrix], self._narrow([group]))

    def _narrow(self, members: Sequence[Group]) -> Narrow | None:
        def emulation(exact: Callable[..., np.ndarray], *operands: np.ndarray) -> np.ndarray:
            return exact(*(arranged(x, Form(layout.PLAIN, "bfloat16")) for x in operands[:2]))

        emulations = {member.indices[0]: emulation for member in members}
        return Narrow(self.precision, "", emulations, by_rows=True) if self.calibration else None


def _with_padding(
    k: KernelWriter, old: Geometry, source: Pointer, planar: bool, lanes: int
) -> tuple[Geometry, Pointer]:
    channels = old.channels
    new = replace(old, axes=tuple(replace(a, size=a.reach, before=0) for a in old.axes))
    shape = (old.batch, channels, *old.sizes[1:])
    first, across, *steps = layout.strides(shape, layout.PLAIN if planar else layout.CHANNELS_LAST)
    last, length = old.axes[-1], new.sizes[-1] * channels
    start = max(last.before, 0)
    count = least(last.size + last.before, last.reach) - start
    image = k.scratch(math.prod(new.sizes) * channels)
    with k.parallel(math.prod(new.sizes[:-1])) as line:
        batch, *position = unravel(line, new.sizes[:-1])
        position = [at - axis.before for at, axis in zip(position, old.axes, strict=False)]
        into = k.pin(image + line * length)
        k.fill(into, length)
        some = count > 0 if isinstance(count, int) else True
        with k.when(some and inside(position, old.sizes[1:-1])):
            offset = batch * first + sum(
                at * step for at, step in zip(position, steps, strict=False)
            )
            row = k.pin(source + offset)

            def copy(x: Expr, count: int) -> None:
                at, to = (
                    row + (x + start - last.before) * steps[-1],
                    into + (x + start) * channels,
                )
                if planar:
                    k.store(
                        to, interleave([(at + c * across).load(count) for c in range(channels)])
                    )
                else:
                    k.store(to, at.load(count * channels))

            k.tiles(count if some else 0, lanes, copy)
    return new, image
