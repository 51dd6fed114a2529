"""Channels-last convolution: choosing among the algorithms, and the direct one."""

import functools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from tvm import tirx

from collage.backends.api import Argument, Match, Variant
from collage.backends.shared.numbers import Expr
from collage.backends.tiled.codegen import operands
from collage.backends.tiled.codegen.frame import Frame, Fused, KernelWriter
from collage.backends.tiled.codegen.geometry import Geometry, inside
from collage.backends.tiled.codegen.product import Product, TileWork, in_each_format
from collage.backends.tiled.codegen.tile import panels
from collage.backends.tiled.codegen.writer import (
    Pointer,
    interleave,
    least,
    neighbours,
    ravel,
    unravel,
)
from collage.backends.tiled.microkernels.table import Microkernel
from collage.backends.tiled.ops import window, winograd
from collage.graph import layout
from collage.graph.group import Group
from collage.runtime.packing import Weight
from collage.targets.cpu.target import CpuTarget

OPERATORS = ("relax.nn.conv1d", "relax.nn.conv2d", "relax.nn.conv3d")
FEW_CHANNELS = 16  # fewer make too short a reduction, so a row of taps is taken at once


def longest(matches: Iterable[Match]) -> dict[int, Match]:
    """The longest convolution among these that starts at each node."""
    ordered = sorted(matches, key=lambda match: len(match.group.indices))
    return {match.group.indices[0]: match for match in ordered if match.rule == "convolution"}


def variants(group: Group, cpu: CpuTarget) -> Iterator[Variant]:
    frame = Frame(group, layout.CHANNELS_LAST)
    anchor, call = frame.find(*OPERATORS)
    geometry, weight = Geometry.of(call).cropped(frame.weight(call.args[1]))
    if window.suits(geometry, cpu):
        yield from window.convolutions(frame, anchor, call, geometry, weight, cpu)
        return
    source = frame.operand(call.args[0])
    if isinstance(source, Weight):
        source = source.transpose(*layout.axes(layout.CHANNELS_LAST, len(source.shape)))
    epilogue = frame.epilogue(anchor)
    fast = list(winograd.variants(frame, source, geometry, weight, epilogue, cpu))
    yield from fast
    if geometry.channels < FEW_CHANNELS and isinstance(source, str):
        # Such an input is mostly the model's own, and the copy that pads it can transpose it too.
        plain = Frame(group, layout.CHANNELS_LAST, plain=[source])
        if plain.layouts != frame.layouts:
            yield from direct(plain, source, geometry, weight, plain.epilogue(anchor), cpu, 2)
    yield from direct(frame, source, geometry, weight, epilogue, cpu, 1 if fast else 3)


def direct(
    frame: Frame,
    source: Argument,
    geometry: Geometry,
    weight: Weight,
    epilogue: Fused,
    cpu: CpuTarget,
    tiles: int,
    only: Microkernel | None = None,
) -> Iterator[Variant]:
    groups, rows = geometry.groups, math.prod(geometry.outs)
    columns, channels = geometry.filters // groups, geometry.channels // groups
    depth = geometry.taps * channels
    matrix = weight.reshape(groups, columns, channels, geometry.taps).transpose(0, 3, 2, 1)
    shape = (geometry.batch, geometry.channels, *geometry.sizes[1:])
    planar = (
        isinstance(source, str) and frame.layouts[source] == layout.PLAIN and layout.differ(shape)
    )
    for product in in_each_format(
        groups, rows, depth, columns, cpu, geometry.row_bytes, tiles, only
    ):
        microkernel = product.tile.microkernel
        if microkernel.run > 1 and (geometry.channels < FEW_CHANNELS or channels % microkernel.run):
            continue  # a run must not reach from one pixel into the next
        packed = panels(matrix.reshape(groups, depth, columns), product.tile)
        kernel = _Direct(geometry, product, source, planar, packed, epilogue)
        arguments = [source, packed, *epilogue.arguments]
        yield frame.variant(product.name, arguments, kernel.write, microkernel)


@dataclass(frozen=True)
class _Direct:
    """A product whose rows are output pixels. No patch is copied: each tap has its own pointers."""

    geometry: Geometry
    product: Product
    source: Argument
    planar: bool
    packed: Weight
    epilogue: Fused

    def write(self, k: KernelWriter) -> None:
        geometry, image, zeros = self.geometry, k[self.source], None
        padded = any(axis.padded for axis in geometry.axes)
        if self.planar or (padded and geometry.channels < FEW_CHANNELS):
            geometry, image = self._copy_padded(k)
        elif padded:
            zeros = k.zeros(geometry.channels // geometry.groups)
        pixels = operands.Matrix(image, math.prod(geometry.sizes), *[geometry.channels] * 2)
        image = operands.for_tile(k, pixels, self.product.tile).start

        def finish(group: Expr, row: Expr, column: Expr, vector: Expr) -> None:
            self.epilogue.store(k, row, group * self.product.columns + column, vector)

        def expect(group: Expr, row: Expr, column: Expr) -> None:
            self.epilogue.prefetch(k, row, group * self.product.columns + column)

        tile = functools.partial(accumulate, k, self.product, geometry, image, zeros)
        self.product.write(k, k[self.packed], tile, finish, expect=expect)

    def _copy_padded(self, k: KernelWriter) -> tuple[Geometry, Pointer]:
        old, channels = self.geometry, self.geometry.channels
        new = replace(old, axes=tuple(replace(a, size=a.reach, before=0) for a in old.axes))
        shape = (old.batch, channels, *old.sizes[1:])
        first, across, *steps = layout.strides(
            shape, layout.PLAIN if self.planar else layout.CHANNELS_LAST
        )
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
                row = k.pin(k[self.source] + offset)

                def copy(x: Expr, count: int) -> None:
                    at, to = (
                        row + (x + start - last.before) * steps[-1],
                        into + (x + start) * channels,
                    )
                    if self.planar:
                        k.store(
                            to, interleave([(at + c * across).load(count) for c in range(channels)])
                        )
                    else:
                        k.store(to, at.load(count * channels))

                k.tiles(count if some else 0, self.product.tile.lanes, copy)
        return new, image


def accumulate(
    k: KernelWriter,
    product: Product,
    geometry: Geometry,
    image: Pointer,
    zeros: Pointer | None,
    work: TileWork,
    sparse: bool = False,
) -> None:
    """One tile. Padding is read from `zeros`, unless the image has its own."""
    axes, channels, rows = geometry.axes, geometry.channels, range(work.sums.rows)
    run = channels // geometry.groups
    image, width = image + work.batch * run, product.tile.columns

    def multiply(pointers: list[Pointer], done: Expr, depth: int) -> None:
        if sparse:
            work.sums.multiply_sparse(pointers, work.panel + done * width, depth, width)
        else:
            ahead = work.ahead and work.ahead.after(done)
            work.sums.multiply(pointers, work.panel + done * width, depth, width, 1, ahead)

    if geometry.pointwise:
        first = k.pin(image + work.row * channels)
        multiply([first + row * channels for row in rows], 0, product.depth)
        return
    window = geometry.window
    if zeros is None and geometry.groups == 1 and axes[-1].dilation == 1:
        run, window = run * window[-1], (*window[:-1], 1)
    corners = []
    for batch, *position in neighbours(k, work.row, len(rows), geometry.outs):
        corner = [k.let(axis.source(at, 0)) for axis, at in zip(axes, position, strict=True)]
        corners.append((corner, k.let(ravel([batch, *corner], geometry.sizes) * channels)))
    with k.loop(math.prod(window)) as tap:
        shifts = [k.let(at * a.dilation) for a, at in zip(axes, unravel(tap, window), strict=True)]
        shifted = k.pin(image + ravel([0, *shifts], geometry.sizes) * channels)
        pointers, tests = [], []
        for corner, offset in corners:
            if zeros is None:
                pointers.append(k.pin(shifted + offset))
                continue
            checked = [i for i, axis in enumerate(axes) if axis.padded]
            tests.append(
                inside([corner[i] + shifts[i] for i in checked], [axes[i].size for i in checked])
            )
            pointers.append(k.choose(tests[-1], shifted + offset, zeros))
        skippable = tests and not any(isinstance(test, bool) for test in tests)
        with k.when(tirx.any(*tests) if skippable else True):
            multiply(pointers, tap * run, run)
