"""Enlarging a channels-last image by repeating its pixels: `Resize` by nearest neighbour."""

import math
from collections.abc import Iterator

from collage.backends.api import Family, FusionRule, Match, Refusal, Variant
from collage.backends.shared.expressions import ELEMENTWISE
from collage.backends.shared.numbers import Expr
from collage.backends.tiled.codegen.frame import Frame, KernelWriter
from collage.backends.tiled.codegen.writer import div, ravel, unravel
from collage.backends.tiled.offering import in_float32
from collage.graph import layout
from collage.graph.graph import op_name, shape_of
from collage.targets.cpu.target import CpuTarget

_REPEAT = "relax.repeat"

_RULE = FusionRule(
    "upsampling",
    lambda group: set(group.nodes[0].ops) == {_REPEAT},
    lambda group: all(ELEMENTWISE.issuperset(node.ops) for node in group.nodes[1:]),
)


def variants(match: Match, cpu: CpuTarget) -> Iterator[Variant]:
    group = match.group
    frame = Frame(group, layout.CHANNELS_LAST)
    anchor = value = group.graph.variables[group.nodes[0].outputs[0]]
    factors = [1] * len(shape_of(anchor))
    while (call := group.bindings.get(value)) is not None and op_name(call) == _REPEAT:
        if call.attrs.axis is None:
            raise Refusal("it repeats the elements of a flattened tensor")
        factors[int(call.attrs.axis)] *= int(call.attrs.repeats)
        value = call.args[0]
    source, epilogue = frame.operand(value), frame.epilogue(anchor)
    ends = (source, frame.output)
    if factors[1] > 1:
        raise Refusal("it repeats only pixels, and this repeats channels")
    if not all(isinstance(n, str) and frame.layouts[n] == frame.form for n in ends):
        raise Refusal("its input or its result is not a channels-last image")
    *sizes, width, channels = layout.physical(shape_of(value), frame.form)
    *outer, times, _ = layout.physical(factors, frame.form)
    lines = [size * factor for size, factor in zip(sizes, outer, strict=True)]

    def write(k: KernelWriter) -> None:
        with k.parallel(math.prod(lines)) as line:
            position = [div(at, n) for at, n in zip(unravel(line, lines), outer, strict=True)]
            first = k.let(ravel(position, sizes) * width)
            with k.loop(width) as x, k.loop(times) as copy:
                pixel = k.pin(k[source] + (first + x) * channels)
                row = k.let((line * width + x) * times + copy)

                def vector(at: Expr, count: int) -> None:
                    epilogue.store(k, row, at, (pixel + at).load(count))

                k.tiles(channels, cpu.lanes, vector)

    yield frame.variant("", [source, *epilogue.arguments], write)


FAMILY = Family(in_float32(variants), rules=[_RULE])
