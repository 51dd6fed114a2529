"""`DynamicQuantizeLinear`: one pass finds a tensor's range, and another rounds it to bytes."""

import functools
import math
from collections.abc import Iterator

from tvm import tirx

from collage.backends.api import Family, FusionRule, Match, Variant
from collage.backends.shared.numbers import Expr, bits_as, cast, lanes_of, splat
from collage.backends.tiled.codegen.frame import Frame, KernelWriter
from collage.backends.tiled.codegen.functions import ROUNDER, like, maximum, minimum
from collage.backends.tiled.codegen.reductions import along_row
from collage.backends.tiled.codegen.writer import Pointer, ceil_div
from collage.backends.tiled.offering import in_float32
from collage.graph.group import Group
from collage.targets.cpu.target import CpuTarget

_TASK = 4096  # elements, which stay in the first cache while they are read twice

_RULE = FusionRule(
    "quantization",
    lambda group: group.nodes[0].op == "DynamicQuantizeLinear",
    lambda group: len(group.nodes) == 1,
)


def variants(match: Match, cpu: CpuTarget) -> Iterator[Variant]:
    group = match.group
    frame = Frame(group, integers=group.outputs)
    yield frame.variant("", group.inputs, functools.partial(_write, group, cpu.lanes))


def _write(group: Group, lanes: int, k: KernelWriter) -> None:
    (source,) = group.inputs
    size = math.prod(group.graph.specs[source].dims)
    names = group.nodes[0].source.output
    steps, *parameters = (k[name] if name in group.outputs else None for name in names)
    low, high = _range(k, k[source], size, lanes)
    scale = k.let(tirx.Select(tirx.EQ(low, high), like(1, low), (high - low) / like(255, low)))
    point = k.let(_rounded(k, like(0, low) - low / scale, like(0, low)))
    for place, value in zip(parameters, (scale, cast("uint8", point)), strict=True):
        if place:
            k.store(place, value)
    if not steps:
        return
    offset = k.let(cast("float32", point))
    with k.parallel(ceil_div(size, _TASK)) as task:
        line, into = (k.pin(start + task * _TASK) for start in (k[source], steps))

        def vector(at: Expr, count: int) -> None:
            ratio = (line + at).load(count) / splat(scale, count)
            k.store(into + at, cast("uint8", _rounded(k, ratio, splat(offset, count))))

        k.clipped(task, size, _TASK, lambda count: k.tiles(count, 4 * lanes, vector))


def _range(k: KernelWriter, values: Pointer, size: Expr, lanes: int) -> tuple[Expr, Expr]:
    """The least and the greatest of the values and zero."""
    tasks = ceil_div(size, _TASK)
    ends = k.scratch(2 * tasks)
    with k.parallel(tasks) as task:
        line = k.pin(values + task * _TASK)

        def part(count: Expr) -> None:
            for at, op in enumerate(("min of numbers", "max of numbers")):
                end = along_row(k, op, count, lanes, lambda c, n: (line + c).load(n), _TASK)
                k.store(ends + (2 * task + at), end)

        k.clipped(task, size, _TASK, part)
    low, high = k.register(splat(0, 1)), k.register(splat(0, 1))
    with k.loop(tasks) as task:
        low.set(minimum((ends + 2 * task).load(), low.get()))
        high.set(maximum((ends + (2 * task + 1)).load(), high.get()))
    return low.get(), high.get()


def _rounded(k: KernelWriter, x: Expr, point: Expr) -> Expr:
    """`x` to the nearest whole number, ties to even, plus `point`, and held to a byte's range."""
    x = k.let(maximum(k.let(x), like(0, x) - point))
    x = k.let(minimum(x, like(255, x) - point) + like(ROUNDER, x))
    return bits_as("int32", x + point) - bits_as("int32", splat(ROUNDER, lanes_of(x)))


FAMILY = Family(in_float32(variants), rules=[_RULE])
