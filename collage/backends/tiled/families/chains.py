"""Convolutions in a row, as one kernel in which the values between them stay bytes.

Each rounds its results for the next as it makes them, straight into that one's padded image. A
result that something else reads too, such as a residual, is also stored in float32.
"""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace

import numpy as np

from collage.backends.api import (
    Argument,
    Calibration,
    Family,
    Match,
    Narrow,
    OnlyNarrow,
    Refusal,
    Variant,
)
from collage.backends.shared.numbers import Expr, splat
from collage.backends.tiled.codegen import rounding
from collage.backends.tiled.codegen.frame import Frame, KernelWriter, Sink
from collage.backends.tiled.families import convolution, window
from collage.backends.tiled.families.convolution import Direct, Site
from collage.backends.tiled.formats.base import Format
from collage.backends.tiled.formats.fitting.layer import Grid, for_depthwise, zoomed
from collage.backends.tiled.formats.fitting.weights import BYTES
from collage.backends.tiled.formats.integers import Exact, IntegerFormat, Rounded, array_of
from collage.backends.tiled.formats.zoom import Zoom
from collage.backends.tiled.offering import check_roundable, in_each_format
from collage.graph import layout
from collage.graph.group import Group
from collage.graph.sizes import samples
from collage.runtime.packing import Weight
from collage.targets.cpu.target import CpuTarget

_LONGEST = 3  # equal blocks of a network then share a kernel
_CHOICES = 2  # of tiles for the members: all their first, all their second


def merges(matches: Sequence[Match]) -> Iterator[tuple[str, list[Match]]]:
    """The longest paths of convolutions, each cut where its values are smallest."""
    longest = convolution.longest(
        m for m in matches if set(m.group.nodes[0].ops) & {*convolution.OPERATORS}
    )
    free = [longest[seed] for seed in sorted(longest)]
    while len(path := _longest_path(free)) > 1:
        yield from (("conv_chain", piece) for piece in _cut(path) if len(piece) > 1)
        taken = {index for match in path for index in match.group.indices}
        free = [match for match in free if taken.isdisjoint(match.group.indices)]


def _longest_path(matches: Sequence[Match]) -> list[Match]:
    ending: dict[str, list[Match]] = {}
    for match in matches:
        path = [*ending.get(match.group.nodes[0].source.input[0], ()), match]
        for name in match.group.outputs:
            ending[name] = max(ending.get(name, []), path, key=len)
    return max(ending.values(), key=len, default=[])


def _cut(path: list[Match]) -> list[list[Match]]:
    """Each piece begins by reading its input in float32, so the least of those is read."""
    best: list[tuple[int, list[list[Match]]]] = [(0, [])]
    for end in range(1, len(path) + 1):
        starts = range(max(end - _LONGEST, 0), end)
        ways = ((best[s][0] + _read(path[s]), [*best[s][1], path[s:end]]) for s in starts)
        best.append(min(ways, key=lambda way: way[0]))
    return best[-1][1]


def _read(match: Match) -> int:
    group = match.group
    return samples(math.prod(group.graph.specs[group.nodes[0].source.input[0]].dims))[0]


def variants(match: Match, cpu: CpuTarget, format: Format) -> Iterator[Variant]:
    if not format.calibration:
        raise OnlyNarrow("it runs only under an error budget")
    if not isinstance(format, IntegerFormat) or format.precision != "int8":
        return
    first, *others = (Site.of(member.group) for member in match.members)
    sites = [(first.geometry.groups == 1 and first.as_given()) or first, *others]
    frame = Frame(match.group, layout.CHANNELS_LAST, [str(first.source)] * sites[0].planar)
    for site in sites:
        check_roundable(site.frame.group.nodes[:1], site.source)
        if any(frame.layouts.get(n, f) != f for n, f in site.frame.layouts.items()) or (
            site.planar and site is not sites[0]
        ):
            raise Refusal("its convolutions want one value in two layouts")
    if all(site.geometry.groups > 1 for site in sites):
        raise Refusal("all its convolutions have groups of channels")
    for rank in range(_CHOICES):
        parts = [
            _Depthwise.of(site, at > 0 and not rank, cpu, format.calibration)
            if site.geometry.groups > 1
            else _Dense.of(
                site, at > 0, rank, site.frame.output in match.group.outputs, cpu, format
            )
            for at, site in enumerate(sites)
        ]
        inner = {site.frame.output for site in sites}
        used = [first.source, *(each for part in parts for each in part.arguments)]
        narrow = format.rounding(
            {at: each for part in parts for at, each in part.narrow.emulations.items()},
            {at: each for part in parts for at, each in part.narrow.restores.items()},
        )
        yield frame.variant(
            "; ".join(part.name for part in parts),
            [each for each in used if each not in inner],
            functools.partial(_write, match.group, parts),
            format,
            narrow=narrow,
            guards=True,
        )


@dataclass(frozen=True)
class _Intake:
    """How one convolution gets its image from the one before."""

    take: Callable[[Expr, Expr, Expr], None]
    attempts: AbstractContextManager[None]
    """Around the code that makes the image."""
    work: Callable[[KernelWriter], None]
    """Writes its own."""


def _write(group: Group, parts: Sequence["_Dense | _Depthwise"], k: KernelWriter) -> None:
    work: Callable[[KernelWriter], None] = parts[0].write
    for part, reader in itertools.pairwise(parts):
        name, intake = part.site.frame.output, reader.intake(k)
        kept = name in group.outputs or any(name in other.arguments for other in parts)
        if (kept or not intake) and name not in group.outputs:
            k = k.plugged({name: k.scratch(math.prod(part.site.epilogue.shape))})
        with intake.attempts if intake else contextlib.nullcontext():
            work(k.plugged(sinks={name: Sink(intake.take, kept)}) if intake else k)
        work = intake.work if intake else reader.write
    work(k)


@dataclass(frozen=True)
class _Dense:
    site: Site
    kernel: Direct
    operands: Rounded

    @classmethod
    def of(
        cls, site: Site, inner: bool, rank: int, stored: bool, cpu: CpuTarget, format: IntegerFormat
    ) -> "_Dense":
        group, geometry = site.frame.group, site.geometry
        if not (operands := format.for_image(group, site.source, geometry, site.weight, inner)):
            raise Refusal("one of its convolutions has too few channels")
        own = site.kernels(operands, cpu, format)
        own = [each for each in own if each.product.streams == (stored and not rank)] or own
        return cls(site, own[min(rank, len(own) - 1)], operands)

    @property
    def name(self) -> str:
        return self.kernel.product.name

    @property
    def narrow(self) -> Narrow:
        assert self.operands.narrow
        return self.operands.narrow

    @property
    def arguments(self) -> list[Argument]:
        return self.kernel.arguments

    def write(self, k: KernelWriter) -> None:
        self.kernel.write(k)

    def intake(self, k: KernelWriter) -> _Intake:
        zoom = self.operands.zoom(k, tile := self.kernel.product.tile)
        geometry, image, place = rounding.bordered(k, self.site.geometry, tile, zoom.zero)
        channels = self.site.geometry.channels
        if geometry.channels > channels:  # what no result is written to is looked at too
            size = math.prod(geometry.sizes) * geometry.channels
            k.tiles(size, 4 * tile.lanes, lambda at, n: k.store(image + at, splat(zoom.zero, n)))

        def take(pixel: Expr, channel: Expr, vector: Expr) -> None:
            k.store(place(pixel) + channel, zoom.convert(vector, channel))

        def work(k: KernelWriter) -> None:
            self.kernel.multiply(k, geometry, image, self.operands.unzoomed(k, zoom))

        return _Intake(
            take, zoom.attempts(image, math.prod(geometry.sizes) * geometry.channels), work
        )


@dataclass(frozen=True)
class _Depthwise:
    """Its sums are short, so they stay in float32. Its input may be bytes, scaled by channel."""

    site: Site
    kernel: window.Window
    narrow: Narrow
    before: Weight | None = None
    """As `Zoom` takes it, if the input is bytes."""
    signed: bool = True

    @classmethod
    def of(cls, site: Site, rounds: bool, cpu: CpuTarget, calibration: Calibration) -> "_Depthwise":
        geometry, group, weight, source = (
            site.geometry,
            site.frame.group,
            site.weight,
            str(site.source),
        )
        if not window.suits(geometry, cpu):
            raise Refusal("one of its convolutions has wide groups of channels")
        graph, node, channels = group.graph, group.nodes[0], geometry.channels
        narrow, before, signed = Narrow("int8"), None, not graph.intervals[source].low >= 0
        if rounds and geometry.groups == channels:

            @functools.cache
            def fitted() -> np.ndarray:
                return for_depthwise(calibration.channels(source, 1), _grid(signed))

            def divided() -> np.ndarray:
                return np.asarray((array_of(graph, site.weight).T / fitted()[0]).T)

            def emulation(exact: Exact, x: np.ndarray, *_: np.ndarray) -> np.ndarray:
                steps, zoom = zoomed(np.moveaxis(x, 1, -1), (), fitted(), _grid(signed), signed)
                return exact(np.moveaxis(steps / zoom, -1, 1), divided())

            before = calibration.weight(f"{node.index}/gains", [3, channels], "float32", fitted)
            weight = calibration.weight(f"{node.index}/divided", weight.shape, "float32", divided)
            narrow = Narrow("int8", emulations={node.index: emulation})
        packed = window.packed(geometry, weight, cpu)
        kernel = next(window.kernels(site.frame, site.anchor, site.call, geometry, packed, cpu))
        return cls(site, kernel, narrow, before, signed)

    @property
    def dtype(self) -> str:
        return "int8" if self.signed else "uint8"

    @property
    def name(self) -> str:
        return f"{self.kernel.pixels} pixels" + f" of {self.dtype}" * bool(self.before)

    @property
    def arguments(self) -> list[Argument]:
        """All but the image, unless what follows reads that too."""
        return [*self.kernel.arguments[1:], *filter(None, [self.before])]

    def write(self, k: KernelWriter) -> None:
        self.kernel.write(k)

    def intake(self, k: KernelWriter) -> _Intake | None:
        if not self.before:
            return None
        channels = self.site.geometry.channels
        zoom = Zoom(k, self.before, _grid(self.signed), self.dtype, self.signed, self.kernel.lanes)
        image = k.scratch(size := math.prod(self.site.geometry.sizes) * channels, self.dtype)

        def take(pixel: Expr, channel: Expr, vector: Expr) -> None:
            k.store(image + (pixel * channels + channel), zoom.convert(vector, channel))

        def work(k: KernelWriter) -> None:
            replace(self.kernel, image=image, factor=zoom.inverse()).write(k)

        return _Intake(take, zoom.attempts(image, size), work)


def _grid(signed: bool) -> Grid:
    return Grid.of("int8" if signed else "uint8", BYTES, 1)


FAMILY = Family(in_each_format(variants), merges=merges)
