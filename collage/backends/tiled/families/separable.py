"""A depthwise convolution with the 1x1 convolutions before and after it, a line at a time.

The large images between them are never stored whole. Each thread takes a band of lines, and keeps
only those that the window still needs, which stay in its own cache.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tvm import tirx

from collage.backends.api import Argument, Family, Match, Refusal, Variant
from collage.backends.shared.numbers import Expr
from collage.backends.tiled.codegen.frame import Epilogue, Frame, KernelWriter
from collage.backends.tiled.codegen.geometry import Geometry
from collage.backends.tiled.codegen.product import Product, TileWork
from collage.backends.tiled.codegen.tile import best_tiles, panels
from collage.backends.tiled.codegen.writer import div, index, mod, unravel
from collage.backends.tiled.families import convolution, window
from collage.backends.tiled.offering import in_float32
from collage.graph import layout
from collage.graph.group import Group
from collage.graph.operators import Trait, has
from collage.runtime.packing import Weight
from collage.targets.cpu.target import CpuTarget


def merges(matches: Sequence[Match]) -> Iterator[tuple[str, list[Match]]]:
    """Each 2D convolution in groups, with those of its neighbours that nothing else needs."""
    longest = convolution.longest(match for match in matches if not match.group.symbols)
    pointwise = [match for match in longest.values() if _is_pointwise(match.group)]
    making = {match.group.outputs[-1]: match for match in pointwise}
    reading = {_image(match.group): match for match in pointwise}
    taken = {index for match in pointwise for index in match.group.indices}
    for match in (match for seed, match in longest.items() if seed not in taken):
        if (geometry := _geometry(match.group)).groups == 1 or len(geometry.axes) != 2:
            continue
        before, after = making.get(_image(match.group)), reading.get(match.group.outputs[-1])
        members = [before] if before and _feeds(before.group, match.group) else []
        members += [match, after] if after and _feeds(match.group, after.group) else [match]
        if len(members) > 1:
            yield "separable_conv", members


def _geometry(group: Group) -> Geometry:
    return Geometry.of(Frame(group).find(*convolution.OPERATORS)[1])


def _is_pointwise(group: Group) -> bool:
    geometry = _geometry(group)
    convolves = has(group.nodes[0].source, Trait.CONVOLUTION)
    return geometry.pointwise and geometry.groups == 1 and convolves


def _image(group: Group) -> str:
    return str(group.nodes[0].source.input[0])


def _feeds(maker: Group, reader: Group) -> bool:
    """Whether all that the one makes is the other's image, and is read nowhere else."""
    graph, (name, *others) = maker.graph, maker.outputs
    alone = graph.consumers[name] == [reader.indices[0]] and name not in graph.results
    return alone and not others


def variants(match: Match, cpu: CpuTarget) -> Iterator[Variant]:
    frames = [Frame(member.group, layout.CHANNELS_LAST) for member in match.members]
    place = 1 if _is_pointwise(frames[0].group) else 0
    anchor, call = frames[place].find(*convolution.OPERATORS)
    geometry, weight = Geometry.of(call).cropped(frames[place].weight(call.args[1]))
    inner = [frame.output for frame in frames[:-1]]
    between = sum(4 * math.prod(frame.shape[1:]) for frame in frames[:-1])
    if not window.suits(geometry, cpu) or between < cpu.private_cache * cpu.threads // 2:
        return
    whole = Frame(match.group, layout.CHANNELS_LAST)
    if any(
        frame.layouts[name] != layout.CHANNELS_LAST
        for frame in frames
        for name in frame.layouts.keys() & inner
    ):
        raise Refusal("its images are not channels-last")
    before = _Pointwise.of(frames[0], cpu) if place else None
    after = _Pointwise.of(frames[-1], cpu) if place < len(frames) - 1 else None
    packed = window.packed(geometry, weight, cpu)
    for middle in window.kernels(frames[place], anchor, call, geometry, packed, cpu):
        used = [*middle.arguments, *(a for part in (before, after) if part for a in part.arguments)]
        arguments = [each for each in used if each not in inner]
        kernel = _Separable(before, middle, after)
        yield whole.variant(f"{middle.pixels} pixels", arguments, kernel.write)


@dataclass(frozen=True)
class _Pointwise:
    source: str
    product: Product
    """For one line."""
    packed: Weight
    epilogue: Epilogue

    @classmethod
    def of(cls, frame: Frame, cpu: CpuTarget) -> "_Pointwise":
        anchor, call = frame.find(*convolution.OPERATORS)
        g, source = Geometry.of(call), frame.operand(call.args[0])
        if not isinstance(source, str):
            raise Refusal("its image is constant")
        tile = best_tiles(g.outs[-1], g.filters, cpu, 1)[0]
        matrix = frame.weight(call.args[1]).reshape(1, g.filters, g.channels).transpose(0, 2, 1)
        product = Product(1, g.outs[-1], g.channels, g.filters, tile, 1)
        return cls(source, product, panels(matrix, tile), frame.epilogue(anchor))

    @property
    def arguments(self) -> list[Argument]:
        return [self.source, self.packed, *self.epilogue.arguments]

    def line(self, k: KernelWriter, line: Expr) -> None:
        product, first = self.product, k.let(line * self.product.rows)

        def accumulate(work: TileWork) -> None:
            start = k.pin(k[self.source] + (first + work.row) * product.depth)
            product.multiply(work, [start + row * product.depth for row in range(work.sums.rows)])

        def finish(_: Expr, row: Expr, column: Expr, vector: Expr) -> None:
            self.epilogue.store(k, first + row, column, vector)

        product.write(k, k[self.packed], accumulate, finish, k.loop)


@dataclass(frozen=True)
class _Separable:
    before: _Pointwise | None
    middle: window.Window
    after: _Pointwise | None

    def write(self, k: KernelWriter) -> None:
        g = self.middle.geometry
        down, across = g.axes
        bands = k.level_parts(g.batch, down.out)
        ring = (down.taps - 1) * down.dilation + 1
        wide, narrow = across.size * g.channels, across.out * g.channels
        with k.parallel(g.batch * bands) as task:
            image, band = map(k.let, unravel(task, (g.batch, bands)))
            kept = k.scratch(ring * wide) if self.before else None
            made = k.scratch(narrow) if self.after else None
            top = k.let(div(down.out * band, bands))
            with k.part_of(down.out, band, bands) as y:
                line = k.let(image * down.out + y)
                if self.before and kept:
                    end = k.let(index(down.source(y, 0) + ring))
                    new = tirx.Select(index(y) > index(top), min(down.stride, ring), ring)
                    start = k.let(tirx.max(end - new, 0))
                    with k.loop(k.let(tirx.min(end, down.size) - start)) as at:
                        own = k.let(image * down.size + start + at)
                        # Each part addresses a whole image, of which only this line is there.
                        place = k.pin(kept + (mod(start + at, ring) - own) * wide)
                        self.before.line(k.plugged({self.middle.source: place}), own)
                    k = k.plugged({self.middle.source: kept})
                if self.after and made:
                    k = k.plugged({self.after.source: k.pin(made + line * -narrow)})
                self.middle.line(k, line, ring if self.before else 0)
                if self.after:
                    self.after.line(k, line)


FAMILY = Family(in_float32(variants), merges=merges)
