"""Finding a batch's real tokens, and putting their rows back or adding them up."""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace

from tvm import tirx

from collage.backends.api import Family, Match, Variant
from collage.backends.shared.numbers import Expr, cast, splat
from collage.backends.shared.rules import nodes_of
from collage.backends.tiled.codegen.frame import Frame, KernelWriter
from collage.backends.tiled.codegen.reductions import along_row, sum_of_vectors
from collage.backends.tiled.codegen.writer import Pointer, index
from collage.backends.tiled.offering import in_float32
from collage.graph.group import Group
from collage.graph.model import attributes
from collage.targets.cpu.target import CpuTarget


def _equals(mask: Pointer, number: int) -> Expr:
    return tirx.EQ(mask.raw(), tirx.const(number, mask.dtype))


def _tokens(match: Match, cpu: CpuTarget) -> Iterator[Variant]:
    group = match.group
    frame = Frame(group, integers=[*group.inputs, *group.outputs])
    write = functools.partial(_list_tokens, group, cpu.lanes)
    variant = frame.variant("", group.inputs, write, guards=True)
    yield replace(
        variant, settings=replace(variant.settings, count=functools.partial(_count, group))
    )


def _count(group: Group, k: KernelWriter) -> Expr:
    """One for each sequence at least. With fewer, the guard fails."""
    node, specs = group.nodes[0], [group.graph.specs[name] for name in group.inputs]
    total, real = k.register(index(0)), attributes(node.source)["real"][0]
    mask = k[group.inputs[0]]
    with k.loop(math.prod(specs[0].dims)) as place:
        total.set(total.get() + cast("int32", _equals(mask + place, real)))
    return tirx.max(total.get(), index(specs[0].dims[0]))


def _list_tokens(group: Group, lanes: int, k: KernelWriter) -> None:
    node, specs = group.nodes[0].source, group.graph.specs
    settings, (batch, length) = attributes(node), specs[node.input[0]].dims
    masks = [(k[name], real) for name, real in zip(node.input, settings["real"], strict=False)]
    offsets, places, positions, slots = (
        k[name] if name in group.outputs else None for name in node.output
    )
    count = k.register(index(0))

    def note(table: Pointer | None, at: Expr, number: Expr) -> None:
        if table:
            k.store(table + at, cast("int64", index(number)))

    def is_token(place: Expr) -> Expr:
        return _equals(masks[0][0] + place, masks[0][1])

    with k.loop(batch) as item:
        note(offsets, item, first := k.let(count.get()))
        with k.loop(length) as position:
            place = k.let(item * length + position)
            for mask, real in masks:
                agrees = (_equals(mask + place, each) for each in (real, 1 - real))
                k.require(tirx.Select(is_token(place), *agrees))
            note(slots, place, tirx.Select(is_token(place), count.get(), index(-1)))
            with k.when(is_token(place)):
                note(places, count.get(), place)
                note(positions, count.get(), position)
                count.set(count.get() + 1)
        k.require(count.get() > first)
        for position in settings.get("read", ()):
            k.require(is_token(item * length + position + length * (position < 0)))
    note(offsets, batch, count.get())
    for name in node.input[len(masks) :]:
        size, values = math.prod(specs[name].dims), k[name]
        nothing = along_row(k, "sum", size, lanes, functools.partial(_times_zero, values))
        k.require(tirx.EQ(nothing, nothing))


def _times_zero(values: Pointer, at: Expr, count: int) -> Expr:
    """NaN for what is not finite."""
    return (values + at).load(count) * splat(0, count)


Write = Callable[[Group, Pointer, Pointer, Pointer, Expr, int, KernelWriter], None]


def _of_rows(write: Write) -> Callable[[Match, CpuTarget], Iterator[Variant]]:
    """For a kernel of packed rows and a table, which gets those, its output and a row's width."""

    def variants(match: Match, cpu: CpuTarget) -> Iterator[Variant]:
        group = match.group
        names = [*group.nodes[0].source.input, *group.outputs]
        frame, width = (
            Frame(group, integers=names[1:2]),
            math.prod(group.graph.specs[names[0]].dims[2:]),
        )
        yield frame.variant(
            "",
            names[:2],
            lambda k: write(group, k[names[0]], k[names[1]], k[names[2]], width, cpu.lanes, k),
        )

    return variants


def _spread(
    group: Group,
    rows: Pointer,
    slots: Pointer,
    result: Pointer,
    width: Expr,
    lanes: int,
    k: KernelWriter,
) -> None:
    filler = attributes(group.nodes[0].source)["filler"]
    with k.parallel(math.prod(group.graph.specs[group.outputs[0]].dims[:2])) as place:
        slot, into = k.let(cast("int32", (slots + place).raw())), k.pin(result + place * width)
        with k.when(slot >= 0):
            row = k.pin(rows + slot * width)
            k.tiles(width, lanes, lambda at, count: k.store(into + at, (row + at).load(count)))
        with k.when(slot < 0):
            k.tiles(width, lanes, lambda at, count: k.store(into + at, splat(filler, count)))


def _sums(
    group: Group,
    rows: Pointer,
    offsets: Pointer,
    result: Pointer,
    width: Expr,
    lanes: int,
    k: KernelWriter,
) -> None:
    with k.parallel(group.graph.specs[group.outputs[0]].dims[0]) as item:
        start, end = (k.let(cast("int32", (offsets + (item + n)).raw())) for n in (0, 1))

        def columns(at: Expr, count: int) -> None:
            first = k.pin(rows + (start * width + at))
            total = sum_of_vectors(
                k, end - start, count, lambda row: (first + row * width).load(count)
            )
            k.store(result + (item * width + at), total)

        k.tiles(width, 4 * lanes, columns)


TOKENS = Family(in_float32(_tokens), matches=nodes_of("collage.Tokens", "tokens"))
SPREAD = Family(in_float32(_of_rows(_spread)), matches=nodes_of("collage.Spread", "spread"))
SUMS = Family(in_float32(_of_rows(_sums)), matches=nodes_of("collage.SequenceSum", "sequence_sum"))
