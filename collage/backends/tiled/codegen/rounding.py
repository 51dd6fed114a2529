"""Rounding values to integers, and copying an image into the form that a microkernel reads."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from tvm import tirx

from collage.backends.shared.numbers import Expr, bits_as, cast, splat
from collage.backends.tiled.codegen.functions import ROUNDER, like, maximum, minimum
from collage.backends.tiled.codegen.geometry import Geometry, inside
from collage.backends.tiled.codegen.tile import Tile
from collage.backends.tiled.codegen.writer import (
    Pointer,
    Writer,
    interleave,
    least,
    ravel,
    round_up,
    unravel,
)


def whole(dtype: str, shifted: Expr) -> Expr:
    """The integer in a float to which `ROUNDER` has been added."""
    return cast(dtype, bits_as("int32", shifted))


def saturated(k: Writer, dtype: str, shifted: Expr, lowest: int, highest: int) -> Expr:
    """`whole`, held to a range. A NaN becomes the highest."""
    below = k.let(minimum(k.let(shifted), like(ROUNDER + highest, shifted)))
    return whole(dtype, maximum(below, like(ROUNDER + lowest, shifted)))


def bordered(
    k: Writer, old: Geometry, tile: Tile, zero: Expr
) -> tuple[Geometry, Pointer, Callable[[Expr], Pointer]]:
    """Room for a convolution's rounded input, with its padding written, and each pixel's place."""
    width = round_up(old.channels, tile.microkernel.unit)  # the weights are zero past the channels
    axes = (replace(a, size=a.before + a.size + a.after, before=0, after=0) for a in old.axes)
    new = replace(old, channels=width, axes=tuple(axes))
    image = k.scratch(math.prod(new.sizes) * width, tile.microkernel.left)
    if new.sizes == old.sizes:
        return new, image, lambda pixel: image + pixel * width

    def pad(into: Pointer, pixels: Expr) -> None:
        k.tiles(pixels * width, 4 * tile.lanes, lambda at, n: k.store(into + at, splat(zero, n)))

    last = old.axes[-1]
    with k.loop(math.prod(new.sizes[:-1])) as line:
        into, (_, *position) = (
            k.pin(image + line * new.sizes[-1] * width),
            unravel(line, new.sizes[:-1]),
        )
        pad(into, last.before)
        pad(into + (last.before + last.size) * width, last.after)
        within = inside(
            [at - a.before for at, a in zip(position, old.axes, strict=False)], old.sizes[1:-1]
        )
        with k.when(not within if isinstance(within, bool) else tirx.Not(within)):
            pad(into + last.before * width, last.size)

    def place(pixel: Expr) -> Pointer:
        batch, *position = unravel(pixel, old.sizes)
        moved = (at + axis.before for at, axis in zip(position, old.axes, strict=True))
        return image + ravel([batch, *moved], new.sizes) * width

    return new, image, place


@dataclass(frozen=True)
class Image:
    """A convolution's input, and how its elements become those that the microkernel reads."""

    geometry: Geometry
    start: Pointer
    planar: bool
    convert: Callable[[Expr, Expr, int], Expr]
    """Of a vector as it is stored, its first channel, and the step in channels between lanes."""
    zero: Expr
    """What padding becomes."""

    def copy(self, k: Writer, tile: Tile) -> tuple[Geometry, Pointer]:
        new, copy = self.room(k, tile)
        self.write(k, new, copy, tile.lanes)
        return new, copy

    def room(self, k: Writer, tile: Tile) -> tuple[Geometry, Pointer]:
        """Channels last and in whole steps, with its padding, and less the pixels never read."""
        old, width = self.geometry, round_up(self.geometry.channels, tile.microkernel.unit)
        axes = (
            replace(a, size=a.out, stride=1) if a.taps == 1 else replace(a, size=a.reach)
            for a in old.axes
        )
        new = replace(old, channels=width, axes=tuple(replace(a, before=0) for a in axes))
        return new, k.scratch(math.prod(new.sizes) * width, tile.microkernel.left)

    def write(self, k: Writer, new: Geometry, copy: Pointer, lanes: int) -> None:
        (self._by_lines if self.planar else self._by_pixels)(k, new, copy, lanes)

    def _sources(self, k: Writer, position: list[Expr]) -> list[Expr]:
        pairs = zip(position, self.geometry.axes, strict=False)
        return [k.let(at * (a.stride if a.taps == 1 else 1) - a.before) for at, a in pairs]

    def _fill(self, k: Writer, into: Pointer, size: Expr, lanes: int) -> None:
        k.tiles(size, 4 * lanes, lambda at, n: k.store(into + at, splat(self.zero, n)))

    def _by_pixels(self, k: Writer, new: Geometry, copy: Pointer, lanes: int) -> None:
        old = self.geometry
        with k.parallel(math.prod(new.sizes)) as pixel:
            into, source, within = k.pin(copy + pixel * new.channels), pixel, True
            if not old.pointwise:
                batch, *position = unravel(pixel, new.sizes)
                position = self._sources(k, position)
                source = ravel([batch, *position], old.sizes)
                if any(axis.padded for axis in old.axes):
                    within = inside(position, old.sizes[1:])
            with k.when(within):
                line = k.pin(self.start + source * old.channels)
                k.vectors(
                    old.channels,
                    4 * lanes,
                    lambda at, n: k.store(into + at, self.convert((line + at).raw(n), at, 1)),
                )
                self._fill(k, into + old.channels, new.channels - old.channels, lanes)
            with k.when(not within if isinstance(within, bool) else tirx.Not(within)):
                self._fill(k, into, new.channels, lanes)

    def _by_lines(self, k: Writer, new: Geometry, copy: Pointer, lanes: int) -> None:
        """For a few channels, each of which is a plane, and windows of several pixels."""
        old, last = self.geometry, self.geometry.axes[-1]
        length, plane = new.sizes[-1] * new.channels, math.prod(old.sizes[1:])
        count = least(last.size, last.reach - last.before)
        with k.parallel(math.prod(new.sizes[:-1])) as line:
            batch, *position = unravel(line, new.sizes[:-1])
            position, into = self._sources(k, position), k.pin(copy + line * length)
            self._fill(k, into, length, lanes)
            with k.when(inside(position, old.sizes[1:-1])):
                first = ravel([batch * old.channels, *position, 0], old.sizes)
                row = k.pin(self.start + first)

                def pixels(x: Expr, n: int) -> None:
                    channels = range(old.channels)
                    own = [self.convert((row + (c * plane + x)).raw(n), c, 0) for c in channels]
                    own += [splat(self.zero, n)] * (new.channels - old.channels)
                    k.store(into + (x + last.before) * new.channels, interleave(own))

                k.tiles(max(count, 0) if isinstance(count, int) else count, lanes, pixels)
