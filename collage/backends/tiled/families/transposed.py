"""Transposed convolution as one product and a gather, so that no zero is ever multiplied."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence

from collage.backends.api import Family, Match, Refusal, Variant
from collage.backends.shared.numbers import Expr
from collage.backends.shared.rules import among, anchored
from collage.backends.tiled.codegen.frame import Epilogue, Frame, KernelWriter
from collage.backends.tiled.codegen.geometry import Axis, Geometry, inside
from collage.backends.tiled.codegen.product import Product, TileWork, products
from collage.backends.tiled.codegen.tile import panels
from collage.backends.tiled.codegen.writer import ceil_div, div, mod, ravel, unravel
from collage.backends.tiled.families import winograd
from collage.backends.tiled.offering import in_float32
from collage.graph import layout
from collage.graph.sizes import expected_top
from collage.runtime.packing import Weight
from collage.runtime.sizes import MOST_FOUND_ELEMENTS
from collage.targets.cpu.target import CpuTarget

OPERATORS = tuple(f"relax.nn.conv{rank}d_transpose" for rank in (1, 2, 3))
_MOST_OVERLAP = 128  # windows that meet in one output pixel, which are unrolled


def variants(match: Match, cpu: CpuTarget) -> Iterator[Variant]:
    group = match.group
    frame = Frame(group, layout.CHANNELS_LAST)
    anchor, call = frame.find(*OPERATORS)
    g, weight, source = Geometry.of(call), frame.weight(call.args[1]), frame.operand(call.args[0])
    if any(axis.dilation > 1 for axis in g.axes):
        raise Refusal("it is dilated")
    if any(axis.before < 0 for axis in g.axes):
        raise Refusal("its padding is negative")
    overlap = math.prod(a.size if _is_short(a) else ceil_div(a.taps, a.stride) for a in g.axes)
    if overlap > _MOST_OVERLAP:
        raise Refusal(f"more than {_MOST_OVERLAP} windows overlap")
    if not isinstance(source, str):
        raise Refusal("its input is constant")
    depth, filters, epilogue = g.channels // g.groups, g.filters // g.groups, frame.epilogue(anchor)
    rows, columns = math.prod(g.sizes), g.taps * filters
    if expected_top(rows * columns * g.groups) > MOST_FOUND_ELEMENTS:
        raise Refusal("its windows have 2^31 elements in all")
    matrix = weight.reshape(g.groups, depth, filters, g.taps).transpose(0, 1, 3, 2)
    for product in products(g.groups, rows, depth, columns, cpu, 4 * g.channels):
        packed = panels(matrix.reshape(g.groups, depth, columns), product.tile)
        write = functools.partial(_write, g, product, source, packed, epilogue)
        yield frame.variant(product.name, [source, packed, *epilogue.arguments], write)
    doubled = len(g.axes) == 2 and all(axis.taps == 2 * axis.stride for axis in g.axes)
    if doubled and g.groups == 1 and not g.filters % cpu.lanes and not group.symbols:
        yield from _by_phases(frame, source, g, weight, epilogue, cpu)


def _by_phases(
    frame: Frame, source: str, g: Geometry, weight: Weight, epilogue: Epilogue, cpu: CpuTarget
) -> Iterator[Variant]:
    """A window of two strides is a 2x2 convolution, with filters for each place in a stride."""
    strides = [axis.stride for axis in g.axes]
    axes = (Axis(a.size, ceil_div(a.out + a.before, a.stride), 2, 1, 1, 1, 1) for a in g.axes)
    plain = Geometry(g.batch, g.channels, math.prod(strides) * g.filters, 1, tuple(axes))
    split = weight.reshape(g.channels, g.filters, 2, strides[0], 2, strides[1])
    flipped = split.take(2, [1, 0]).take(4, [1, 0]).transpose(3, 5, 1, 0, 2, 4)

    def store(k: KernelWriter, place: Sequence[Expr], column: Expr, vector: Expr) -> None:
        (image, *pixel), (*phases, channel) = place, unravel(column, (*strides, g.filters))
        own = zip(g.axes, pixel, phases, strict=True)
        position = [k.let(at * axis.stride + phase - axis.before) for axis, at, phase in own]
        with k.when(inside(position, g.outs[1:])):
            epilogue.store(k, ravel([image, *position], g.outs), channel, vector)

    yield from winograd.variants(frame, source, plain, flipped, epilogue, cpu, store)


def _is_short(axis: Axis) -> bool:
    """Whether it has fewer input pixels than there are windows to meet in one output."""
    return isinstance(axis.size, int) and axis.size * axis.stride < axis.taps


def _write(
    g: Geometry, product: Product, source: str, packed: Weight, epilogue: Epilogue, k: KernelWriter
) -> None:
    filters, stride = g.filters // g.groups, g.groups * product.columns
    windows, zeros = k.scratch(product.rows * stride), k.zeros(filters)

    def accumulate(work: TileWork) -> None:
        first = k.pin(k[source] + (work.row * g.channels + work.batch * product.depth))
        product.multiply(work, [first + row * g.channels for row in range(work.sums.rows)])

    def finish(group: Expr, row: Expr, column: Expr, vector: Expr) -> None:
        k.store(windows + (row * stride + group * product.columns + column), vector)

    def expect(group: Expr, row: Expr, column: Expr) -> None:
        k.prefetch(windows + (row * stride + group * product.columns + column))

    product.write(k, k[packed], accumulate, finish, expect=expect)
    # A signal is one long line, so there the threads share its pixels.
    outer, inner = (k.parallel, k.loop) if len(g.axes) > 1 else (k.loop, k.parallel)
    with outer(math.prod(g.outs[:-1])) as line, inner(g.outs[-1]) as x, k.loop(g.groups) as group:
        batch, *position = (*unravel(line, g.outs[:-1]), x)
        choices = []  # along each axis, the input pixels and taps that can reach this output
        for axis, at in zip(g.axes, position, strict=True):
            near, phase = (
                k.let(div(at + axis.before, axis.stride)),
                k.let(mod(at + axis.before, axis.stride)),
            )
            if _is_short(axis):
                choices.append([(i, phase + (near - i) * axis.stride) for i in range(axis.size)])
            else:
                steps = range(ceil_div(axis.taps, axis.stride))
                choices.append([(near - step, phase + step * axis.stride) for step in steps])
        parts = []
        for choice in itertools.product(*choices):
            pixel, tap = zip(*choice, strict=True)
            offset = (
                ravel([batch, *pixel], g.sizes) * stride
                + ravel([group, *tap], (g.groups, *g.window)) * filters
            )
            parts.append(
                k.choose(inside([*pixel, *tap], (*g.sizes[1:], *g.window)), windows + offset, zeros)
            )

        def channels(start: Expr, lanes: int) -> None:
            first, *rest = ((part + start).load(lanes) for part in parts)
            epilogue.store(k, line * g.outs[-1] + x, group * filters + start, sum(rest, first))

        k.vectors(filters, product.tile.lanes, channels)


FAMILY = Family(in_float32(variants), rules=[anchored("transposed", among(OPERATORS))])
