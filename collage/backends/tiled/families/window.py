"""Windows that keep channels apart: pools, and depthwise or narrowly grouped convolution.

A vector is a run of channels, and a tile is a run of output pixels along the last axis.
"""

import functools
import math
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

from tvm import tirx

from collage.backends.api import Argument, Family, Match, Refusal, Variant
from collage.backends.shared.expressions import ANCHOR
from collage.backends.shared.numbers import Expr, cast, splat
from collage.backends.shared.rules import among, anchored
from collage.backends.tiled.codegen.frame import Epilogue, Frame, KernelWriter
from collage.backends.tiled.codegen.functions import maximum_or_nan
from collage.backends.tiled.codegen.geometry import Axis, Geometry, inside
from collage.backends.tiled.codegen.reductions import sum_of_vectors
from collage.backends.tiled.codegen.writer import (
    Pointer,
    Register,
    ceil_div,
    div,
    index,
    mod,
    ravel,
    shuffle,
    unravel,
)
from collage.backends.tiled.offering import in_float32
from collage.graph import layout
from collage.graph.graph import Var, op_name, shape_of
from collage.graph.sizes import samples
from collage.runtime.packing import Weight
from collage.targets.cpu.target import CpuTarget

POOLS = tuple(f"relax.nn.{kind}_pool{rank}d" for kind in ("max", "avg") for rank in (1, 2, 3))
_MOST_TAPS = 64  # along the last axis, which is unrolled


def suits(geometry: Geometry, cpu: CpuTarget) -> bool:
    """Whether several of a convolution's groups fit in one vector."""
    width = geometry.channels // geometry.groups
    narrow = width < cpu.lanes and min(cpu.lanes, geometry.channels) % width == 0
    same = geometry.channels == geometry.filters
    return geometry.groups > 1 and same and narrow and geometry.window[-1] <= _MOST_TAPS


def convolutions(
    frame: Frame, anchor: Var, call: Any, geometry: Geometry, weight: Weight, cpu: CpuTarget
) -> Iterator[Variant]:
    yield from _variants(frame, anchor, call, geometry, packed(geometry, weight, cpu), cpu)


def packed(geometry: Geometry, weight: Weight, cpu: CpuTarget) -> Weight:
    channels, lanes = geometry.channels, min(cpu.lanes, geometry.channels)
    starts = [min(start, channels - lanes) for start in range(0, channels, lanes)]
    taken = weight.take(0, [start + lane for start in starts for lane in range(lanes)])
    vectors = taken.reshape(len(starts), lanes, channels // geometry.groups, geometry.taps)
    return vectors.transpose(0, 3, 2, 1)


def pools(match: Match, cpu: CpuTarget, framed: type[Frame] = Frame) -> Iterator[Variant]:
    frame = framed(match.group, layout.CHANNELS_LAST)
    anchor, call = frame.find(*POOLS)
    geometry = Geometry.of(call)
    if geometry.window[-1] > _MOST_TAPS:
        raise Refusal(f"its window is wider than {_MOST_TAPS}")
    yield from _variants(frame, anchor, call, geometry, None, cpu)


def _variants(
    frame: Frame, anchor: Var, call: Any, geometry: Geometry, packed: Weight | None, cpu: CpuTarget
) -> Iterator[Variant]:
    for kernel in kernels(frame, anchor, call, geometry, packed, cpu):
        yield frame.variant(f"{kernel.pixels} pixels", kernel.arguments, kernel.write)


def kernels(
    frame: Frame, anchor: Var, call: Any, geometry: Geometry, packed: Weight | None, cpu: CpuTarget
) -> Iterator["Window"]:
    source, prologue = activated_input(frame, call.args[0])
    epilogue, out = frame.epilogue(anchor), geometry.outs[-1]
    widest = max(cpu.registers - geometry.window[-1] - 4, 4) if packed else cpu.registers // 2
    if geometry.axes[-1].varies:  # what is left of a line is taken in powers of two
        widths = [1 << min(most, widest, max(samples(out))).bit_length() - 1 for most in (16, 8)]
    else:
        widths = [ceil_div(out, ceil_div(out, min(most, widest))) for most in (14, 8)]
    for pixels in dict.fromkeys(widths if packed else widths[1:]):
        yield Window(geometry, call, source, packed, prologue, epilogue, pixels, cpu.lanes)


def activated_input(frame: Frame, value: Var) -> tuple[str, Epilogue]:
    """The input that `value` is a function of, and that function."""
    root = frame.read(value, {})
    loads = [term for term in root.walk() if term.argument is not None]
    if (
        len(loads) != 1
        or not isinstance(name := loads[0].argument, str)
        or loads[0].shape != shape_of(value)
    ):
        raise Refusal("only an activation of one computed tensor can be fused before it")
    known = {frame.group.graph.variables[name]: ANCHOR}
    return name, Epilogue(frame, frame.read(value, known), shape_of(value))


@dataclass(frozen=True)
class Window:
    geometry: Geometry
    call: Any
    source: str
    packed: Weight | None
    prologue: Epilogue
    epilogue: Epilogue
    pixels: int
    lanes: int
    image: Pointer | None = None
    """What it reads in place of the source, such as that in bytes."""
    factor: Expr = None
    """For the sums of such an image."""

    @property
    def arguments(self) -> list[Argument]:
        return [self.source, *([self.packed] if self.packed else []), *self.epilogue.arguments]

    def write(self, k: KernelWriter) -> None:
        with k.parallel(math.prod(self.geometry.outs[:-1])) as line:
            self.line(k, line)

    def line(self, k: KernelWriter, line: Expr, ring: int = 0) -> None:
        """With `ring`, the source has only that many lines, each in the place of an earlier one."""
        g = self.geometry
        position = [k.let(at) for at in unravel(line, g.outs[:-1])]

        def tile(pixels: range, shift: Expr) -> None:
            one = functools.partial(self._tile, k, line, position, ring, pixels, shift)
            k.vectors(g.channels, self.lanes, one)

        if g.axes[-1].varies:
            k.tiles(g.outs[-1], self.pixels, lambda at, n: tile(range(n), k.let(at)))
        else:
            self._fixed_line(k, tile)

    def _fixed_line(self, k: KernelWriter, tile: Callable[[range, Expr], None]) -> None:
        """Each tile that touches an edge has its own code. Those clear of both share one body."""
        axis = self.geometry.axes[-1]
        starts = range(0, axis.out, self.pixels)
        inner = [
            start
            for start in starts
            if start + self.pixels <= axis.out
            and axis.source(start, 0) >= 0
            and axis.source(start + self.pixels - 1, axis.taps - 1) < axis.size
        ]
        for start in starts:
            pixels = range(start, min(start + self.pixels, axis.out))
            if start not in inner:
                tile(pixels, 0)
            elif start == inner[0]:
                with k.loop(len(inner)) as repeat:
                    tile(pixels, repeat * self.pixels)

    def _tile(
        self,
        k: KernelWriter,
        line: Expr,
        position: list[Expr],
        ring: int,
        pixels: range,
        shift: Expr,
        channel: Expr,
        lanes: int,
    ) -> None:
        """A vector of channels, at each of `pixels` moved along by `shift`."""
        g, (*outer, axis) = self.geometry, self.geometry.axes
        peak = "max_pool" in op_name(self.call)
        sums = {pixel: k.register(splat(-math.inf if peak else 0.0, lanes)) for pixel in pixels}
        with k.loop(math.prod(g.window[:-1])) as tap:
            taps = unravel(tap, g.window[:-1])
            at = [k.let(a.source(p, t)) for a, p, t in zip(outer, position[1:], taps, strict=True)]
            with k.when(inside(at, g.sizes[1:-1])):
                start = [0, mod(at[0], ring)] if ring else [position[0], *at]
                offset = ravel([*start, shift * axis.stride], g.sizes) * g.channels
                image = self.image or k[self.source]
                row = k.pin(image + (offset + channel))
                weights = None
                if self.packed:
                    vector, size = (
                        div(channel + (lanes - 1), lanes),
                        math.prod(self.packed.shape[2:]),
                    )
                    weights = k.pin(k[self.packed] + (vector * g.taps + tap * axis.taps) * size)
                self._row(k, row, weights, sums, shift, lanes, peak)
        scale = None if peak or self.packed else self._share(k, outer, position[1:])
        for pixel, total in sums.items():
            value = total.get()
            if self.factor is not None:
                value = value * splat(self.factor, lanes)
            if scale is not None:
                value = value * splat(scale * self._share_in_line(k, pixels, pixel, shift), lanes)
            self.epilogue.store(k, line * axis.out + shift + pixel, channel, value)

    def _row(
        self,
        k: KernelWriter,
        row: Pointer,
        weights: Pointer | None,
        sums: dict[int, Register],
        shift: Expr,
        lanes: int,
        peak: bool,
    ) -> None:
        """Each input pixel is loaded once, and goes to every output whose window holds it."""
        g, axis = self.geometry, self.geometry.axes[-1]
        width = g.channels // g.groups
        uses: dict[int, list[tuple[Register, int]]] = {}
        for pixel, total in sums.items():
            for tap in range(axis.taps):
                x = axis.source(pixel, tap)
                if axis.varies or 0 <= x < axis.size:
                    uses.setdefault(x, []).append((total, tap))
        for member in range(width):
            factors = [
                k.let((weights + (tap * width + member) * lanes).load(lanes))
                for tap in range(axis.taps if weights else 0)
                if weights
            ]
            for x in sorted(uses):
                sure = not axis.varies or self._is_clear(x, len(sums))
                with (
                    nullcontext()
                    if sure
                    else k.when(inside([shift * axis.stride + x], [axis.size]))
                ):
                    value = self._input(k, row + x * g.channels, member, lanes)
                    for total, tap in uses[x]:
                        if weights:
                            total.add_product(value, factors[tap])
                        else:
                            total.set(
                                maximum_or_nan(value, total.get()) if peak else value + total.get()
                            )

    def _input(self, k: KernelWriter, pixel: Pointer, member: int, lanes: int) -> Expr:
        """In a group of several channels, each lane takes this member of its own group."""
        width, loaded = self.geometry.channels // self.geometry.groups, k.let(pixel.load(lanes))
        value = self.prologue.evaluate(k, self.prologue.root, 0, 0, lanes, {ANCHOR: loaded})
        if width == 1:
            return value
        return k.let(shuffle([value], [i // width * width + member for i in range(lanes)]))

    def _is_clear(self, x: int, count: int) -> bool:
        """Whether a tile of `count` pixels finds this input inside the line, wherever it is."""
        axis = self.geometry.axes[-1]
        beyond = axis.after + (axis.stride - 1) * bool(getattr(self.call.attrs, "ceil_mode", False))
        return 0 <= x <= axis.source(count - 1, axis.taps - 1) - beyond

    def _bounds(self, axis: Axis) -> tuple[int, int]:
        """The positions that count towards an average."""
        padding = bool(self.call.attrs.count_include_pad)
        return (-axis.before, axis.size + axis.after) if padding else (0, axis.size)

    def _share_in_line(self, k: KernelWriter, pixels: range, pixel: int, shift: Expr) -> Expr:
        """One over the number of taps that count along the last axis."""
        axis = self.geometry.axes[-1]
        sources, (low, high) = [axis.source(pixel, t) for t in range(axis.taps)], self._bounds(axis)
        if not axis.varies:
            return 1 / max(sum(low <= x < high for x in sources), 1)
        if all(self._is_clear(x, len(pixels)) for x in sources):
            return 1 / axis.taps
        return self._share(k, [axis], [shift + pixel])

    def _share(self, k: KernelWriter, axes: list[Axis], position: list[Expr]) -> Expr:
        """One over the number of taps that count along these axes."""
        count = splat(1.0, 1)
        for axis, at in zip(axes, position, strict=True):
            (low, high), taps = self._bounds(axis), k.register(splat(0.0, 1))
            with (
                k.loop(axis.taps) as tap,
                k.when(inside([index(axis.source(at, tap) - low)], [high - low])),
            ):
                taps.set(taps.get() + 1.0)
            count = count * tirx.max(taps.get(), 1.0)
        return k.let(1.0 / count)


def averages(match: Match, cpu: CpuTarget, framed: type[Frame] = Frame) -> Iterator[Variant]:
    """A mean over all of an image's pixels."""
    frame = framed(match.group, layout.CHANNELS_LAST)
    anchor, call = frame.find("relax.mean")
    source, prologue = activated_input(frame, call.args[0])
    batch, channels, *sizes = shape_of(call.args[0])
    if frame.layouts[source] != layout.CHANNELS_LAST:
        raise Refusal("its input is not a channels-last image")
    pixels, epilogue = math.prod(sizes), frame.epilogue(anchor)
    lanes = min(4 * cpu.lanes, channels)

    def write(k: KernelWriter) -> None:
        blocks = ceil_div(channels, lanes)
        with k.parallel(batch * blocks) as task:
            image, block = unravel(task, (batch, blocks))

            def body(count: int) -> None:
                start = block * lanes

                def vector(pixel: Expr) -> Expr:
                    place = k[source] + ((image * pixels + pixel) * channels + start)
                    loaded = {ANCHOR: k.let(place.load(count))}
                    return prologue.evaluate(k, prologue.root, 0, 0, count, loaded)

                total = sum_of_vectors(k, pixels, count, vector)
                share = 1 / (pixels if isinstance(pixels, int) else cast("float32", index(pixels)))
                epilogue.store(k, image, start, total * splat(share, count))

            k.split(block, channels, lanes, body)

    yield frame.variant("", [source, *epilogue.arguments], write)


def is_global_average(call: Any) -> bool:
    if op_name(call) != "relax.mean" or call.attrs.axis is None:
        return False
    rank = len(shape_of(call.args[0]))
    return rank > 3 and sorted(int(axis) % rank for axis in call.attrs.axis) == list(range(2, rank))


POOLING = Family(in_float32(pools), rules=[anchored("pool", among(POOLS), activated=True)])
AVERAGING = Family(
    in_float32(averages), rules=[anchored("average", is_global_average, activated=True)]
)
