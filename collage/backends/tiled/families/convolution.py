"""Channels-last convolution: choosing among the algorithms, and the direct one."""

import functools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from collage.backends.api import Argument, Family, Match, Variant
from collage.backends.shared.numbers import Expr
from collage.backends.shared.rules import among, anchored
from collage.backends.tiled.codegen.frame import Epilogue, Frame, KernelWriter
from collage.backends.tiled.codegen.geometry import Geometry
from collage.backends.tiled.codegen.patches import accumulate
from collage.backends.tiled.codegen.product import Product
from collage.backends.tiled.codegen.tile import panels
from collage.backends.tiled.codegen.writer import (
    Pointer,
)
from collage.backends.tiled.families import window, winograd, winograd_line
from collage.backends.tiled.formats.base import FEW_CHANNELS, Format, Operands, Rescale
from collage.backends.tiled.formats.table import FLOAT32
from collage.backends.tiled.offering import check_roundable, in_each_format
from collage.graph import layout
from collage.graph.graph import Var, shape_of
from collage.graph.group import Group
from collage.runtime.packing import Weight
from collage.targets.cpu.target import CpuTarget

OPERATORS = ("relax.nn.conv1d", "relax.nn.conv2d", "relax.nn.conv3d")
_RULE = anchored("convolution", among(OPERATORS), activated=True)


def longest(matches: Iterable[Match]) -> dict[int, Match]:
    """The longest convolution among these that starts at each node."""
    ordered = sorted(matches, key=lambda match: len(match.group.indices))
    return {match.group.indices[0]: match for match in ordered if match.family is FAMILY}


def variants(match: Match, cpu: CpuTarget, format: Format) -> Iterator[Variant]:
    site = Site.of(match.group, cropped=not format.calibration)
    frame, geometry, weight = site.frame, site.geometry, site.weight
    if window.suits(geometry, cpu):
        if format is FLOAT32:
            yield from window.convolutions(frame, site.anchor, site.call, geometry, weight, cpu)
        return
    if format.calibration:
        if format.run > 1:
            check_roundable(match.group.nodes[:1], site.source)
            yield from (site.as_given() or site).variants(cpu, format)
        return
    fast = []
    if format is FLOAT32:
        fast = list(winograd.variants(frame, site.source, geometry, weight, site.epilogue, cpu))
    if format is FLOAT32 and not fast:
        best = site.as_given() or site
        parts = best.source, best.planar, geometry, weight, best.epilogue
        fast = list(winograd_line.variants(best.frame, *parts, cpu))
    yield from fast
    if given := site.as_given():
        yield from given.variants(cpu, format, 2)
    yield from site.variants(cpu, format, 1 if fast else 3)


@dataclass(frozen=True)
class Site:
    """A convolution by a weight, and the elementwise work after it."""

    frame: Frame
    anchor: Var
    call: Expr
    geometry: Geometry
    weight: Weight

    @classmethod
    def of(cls, group: Group, cropped: bool = False) -> "Site":
        frame = Frame(group, layout.CHANNELS_LAST)
        anchor, call = frame.find(*OPERATORS)
        geometry, weight = Geometry.of(call), frame.weight(call.args[1])
        return cls(
            frame, anchor, call, *(geometry.cropped(weight) if cropped else (geometry, weight))
        )

    @functools.cached_property
    def source(self) -> Argument:
        found = self.frame.operand(self.call.args[0])
        if isinstance(found, Weight):
            return found.transpose(*layout.axes(layout.CHANNELS_LAST, len(found.shape)))
        return found

    @functools.cached_property
    def epilogue(self) -> Epilogue:
        return self.frame.epilogue(self.anchor)

    @property
    def planar(self) -> bool:
        plain = isinstance(self.source, str) and self.frame.layouts[self.source] == layout.PLAIN
        return plain and layout.differ(shape_of(self.call.args[0]))

    def as_given(self) -> "Site | None":
        """Few channels are mostly the model's input, and the copy that pads it can transpose it."""
        if self.geometry.channels >= FEW_CHANNELS or not isinstance(self.source, str):
            return None
        plain = Frame(self.frame.group, layout.CHANNELS_LAST, plain=[self.source])
        return replace(self, frame=plain) if plain.layouts != self.frame.layouts else None

    def kernels(
        self, operands: Operands, cpu: CpuTarget, format: Format, tiles: int = 1
    ) -> list["Direct"]:
        (matrix,), rows = operands.weights, math.prod(self.geometry.outs)
        groups, depth, columns = matrix.shape
        found = format.products(groups, rows, depth, columns, cpu, self.geometry.row_bytes, tiles)
        return [Direct(self, product, operands, panels(matrix, product.tile)) for product in found]

    def variants(self, cpu: CpuTarget, format: Format, tiles: int = 1) -> Iterator[Variant]:
        operands = format.for_image(self.frame.group, self.source, self.geometry, self.weight)
        for kernel in self.kernels(operands, cpu, format, tiles) if operands else ():
            arguments, own = [self.source, *kernel.arguments], kernel.operands
            yield self.frame.variant(
                kernel.product.name,
                arguments,
                kernel.write,
                format,
                narrow=own.narrow,
                guards=own.guards,
            )


@dataclass(frozen=True)
class Direct:
    """A product whose rows are output pixels. No patch is copied: each tap has its own pointers."""

    site: Site
    product: Product
    operands: Operands
    packed: Weight

    @property
    def arguments(self) -> list[Argument]:
        """All but the image."""
        return [self.packed, *self.operands.arguments, *self.site.epilogue.arguments]

    def write(self, k: KernelWriter) -> None:
        site, tile = self.site, self.product.tile
        self.multiply(k, *self.operands.image(k, site.geometry, k[site.source], site.planar, tile))

    def multiply(
        self, k: KernelWriter, geometry: Geometry, image: Pointer, rescale: Rescale
    ) -> None:
        product, epilogue, zeros = self.product, self.site.epilogue, None
        if any(axis.padded for axis in geometry.axes):
            zeros = k.zeros(geometry.channels // geometry.groups)

        def finish(group: Expr, row: Expr, column: Expr, vector: Expr) -> None:
            epilogue.store(
                k, row, group * product.columns + column, rescale(0, row, column, vector)
            )

        def expect(group: Expr, row: Expr, column: Expr) -> None:
            epilogue.prefetch(k, row, group * product.columns + column)

        tile = functools.partial(accumulate, k, product, geometry, image, zeros)
        product.write(k, k[self.packed], tile, finish, expect=expect, by_rows=epilogue.is_long)


FAMILY = Family(in_each_format(variants), rules=[_RULE])
