"""A graph network's step in one kernel: gather rows, scale them, and add them where they go.

No tensor with a row for each edge is built.
"""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from tvm import tirx

from collage.backends.api import Argument, Family, Match, Pattern, Refusal, Variant
from collage.backends.dsl import Shape, anything, op
from collage.backends.shared.numbers import Expr, splat
from collage.backends.tiled.codegen.frame import Epilogue, Frame, KernelWriter
from collage.backends.tiled.codegen.writer import Pointer, ceil_div, index, least
from collage.backends.tiled.offering import in_float32
from collage.graph.graph import op_name, shape_of
from collage.graph.group import Group
from collage.runtime.packing import Weight
from collage.targets.cpu.target import CpuTarget


def _patterns(targets: Shape, suffix: str) -> Iterator[Pattern]:
    gathered = op("take")(anything("table"), anything("sources")).named("gather")
    messages = op("multiply")(gathered, anything("scales")) | gathered
    summed = op("scatter_elements")(anything("start"), targets, messages).named("scatter")
    biased = op("add")(summed, anything())
    for name, shape in (("", summed), ("_add", biased), ("_add_relu", op("nn.relu")(biased))):
        yield Pattern(f"edges{name}{suffix}", shape)


# The targets come spread over the columns already if they are constant, or others read them so.
_PATTERNS = (
    *_patterns(op("broadcast_to")(anything("column"), anything()), ""),
    *_patterns(anything("targets"), "_spread"),
)


@dataclass(frozen=True)
class _Edges:
    count: Any
    table: Argument
    table_rows: Any
    start: Argument
    sources: Argument
    targets: Argument
    target_step: Any
    scales: Argument | None
    epilogue: Epilogue


def variants(match: Match, cpu: CpuTarget) -> Iterator[Variant]:
    group, scatter, gather = match.group, match["scatter"], match["gather"]
    if scatter.attrs.reduction != "add":
        raise Refusal(f"it takes only a scatter that adds, not {scatter.attrs.reduction}")
    if scatter.attrs.axis or gather.attrs.axis:
        raise Refusal("it gathers and scatters only with axis=0")
    if len(match.shape("table")) != 2 or len(match.shape("sources")) != 1:
        raise Refusal("it takes only a matrix and a list of its rows")
    (count, width), rows = match.shape("gather"), match.shape("start")[0]
    if shape_of(scatter.args[2]) != (count, width) or match.shape("start") != (rows, width):
        raise Refusal("its rows change width on the way")
    if "scales" in match and match.shape("scales") != (count, 1):
        raise Refusal("it takes only one scale for each edge")
    target = "column" if "column" in match else "targets"
    if not _names_rows(group, match.parts[target], count):
        raise Refusal("the elements of a row may go to different rows")
    sources = _indices(match, "sources", match.shape("table")[0])
    targets = _indices(match, target, rows)
    frame = Frame(group, integers=[sources, targets])
    table, start = (frame.operand(match.parts[name]) for name in ("table", "start"))
    scales = frame.operand(match.parts["scales"]) if "scales" in match else None
    epilogue, step = frame.epilogue(match.parts["scatter"]), match.shape(target)[1]
    edges = _Edges(
        count, table, match.shape("table")[0], start, sources, targets, step, scales, epilogue
    )
    arguments = [table, start, sources, targets, *filter(None, [scales]), *epilogue.arguments]
    for shared in (True, False)[: min(cpu.threads, 2)]:
        write = functools.partial(_write, edges, shared, cpu.lanes)
        name = "a part for each thread" if shared else "1 part"
        yield frame.variant(name, arguments, write, sums_in_output=True)


def _names_rows(group: Group, value: Any, count: Any) -> bool:
    """Whether it is a matrix whose columns are all the same."""
    graph, shape = group.graph, shape_of(value)
    if len(shape) != 2 or shape[0] != count or shape[1] == 1:
        return bool(shape == (count, 1))
    if weight := graph.weights.get(value):
        array = weight.pack(graph.constants[weight.source])
        return bool(np.all(array == array[:, :1]))
    if (maker := graph.producers.get(graph.names.get(value, ""))) is None:
        return False
    call = dict(graph.nodes[maker].bindings).get(value, value)
    spreads = op_name(call) == "relax.broadcast_to" and shape_of(call.args[0]) == (count, 1)
    if spreads and len(graph.successors[maker]) == 1 and graph.names[value] not in graph.results:
        raise Refusal("it is better off reading the targets before they are spread")
    return spreads


def _indices(match: Match, name: str, bound: Any) -> Argument:
    """Those that are computed or given have been checked by the time that the kernel runs."""
    argument = match.argument(name)
    if isinstance(argument, Weight):
        array = match.group.graph.constants[argument.source]
        if not (-bound <= int(array.min(initial=0)) and int(array.max(initial=0)) < bound):
            raise Refusal("an index is outside its table")
    return argument


def _write(edges: _Edges, shared: bool, lanes: int, k: KernelWriter) -> None:
    """Each part owns some rows of the result and reads every edge, so no two add to one place."""
    (rows, width), result = edges.epilogue.shape, k[edges.epilogue.frame.output]
    parts = k.let(k.threads()) if shared else 1
    share = ceil_div(rows, parts)
    with k.parallel(parts) as part:
        first = k.let(index(part * share))
        end = k.let(least(first + index(share), index(rows)))
        with k.loop(end - first) as at:
            _copy_row(k, first + at, width, lanes, result, k[edges.start])
        with k.loop(edges.count) as edge:
            target = _row(k, k[edges.targets] + edge * index(edges.target_step), rows)
            with k.when(not shared or tirx.all(first <= target, target < end)):
                source = _row(k, k[edges.sources] + edge, edges.table_rows)
                scale = k.let((k[edges.scales] + edge).load()) if edges.scales else 1.0
                into = k.pin(result + target * index(width))
                table = k.pin(k[edges.table] + source * index(width))

                def add(column: Expr, count: int) -> None:
                    message = (table + column).load(count) * splat(scale, count)
                    k.store(into + column, message + (into + column).load(count))

                _vectors(k, width, lanes, add)
        with k.loop(end - first) as at:
            row = k.let(first + at)

            def finish(column: Expr, count: int) -> None:
                total = (result + (row * index(width) + column)).load(count)
                edges.epilogue.store(k, row, column, total)

            _vectors(k, width, lanes, finish)


def _copy_row(
    k: KernelWriter, row: Expr, width: Any, lanes: int, to: Pointer, source: Pointer
) -> None:
    to, source = (k.pin(pointer + row * index(width)) for pointer in (to, source))
    _vectors(k, width, lanes, lambda at, count: k.store(to + at, (source + at).load(count)))


def _vectors(k: KernelWriter, width: Any, lanes: int, body: Any) -> None:
    """The rest in powers of two, so that a load can be served from the store before it."""

    def pieces(start: Expr, count: int) -> None:
        for size in (1 << bit for bit in reversed(range(count.bit_length())) if count >> bit & 1):
            body(start, size)
            start = start + size

    k.tiles(width, lanes, pieces)


def _row(k: KernelWriter, place: Pointer, count: Any) -> Expr:
    number = k.let(tirx.Cast("int32", place.raw()))
    return k.let(tirx.Select(number < 0, number + index(count), number))


FAMILY = Family(in_float32(variants), patterns=_PATTERNS)
