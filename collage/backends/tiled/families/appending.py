"""Adding rows to a cache. In a stream the past is in place already, and only they are written."""

import functools
import math
from collections.abc import Iterator

from tvm import tirx

from collage.backends.api import Family, Match, Refusal, Variant
from collage.backends.shared.numbers import Expr
from collage.backends.tiled.codegen import strided
from collage.backends.tiled.codegen.frame import Frame, KernelWriter
from collage.backends.tiled.codegen.strided import Strided
from collage.backends.tiled.codegen.writer import Pointer, Writer, index
from collage.backends.tiled.offering import in_float32
from collage.graph.graph import Graph
from collage.graph.group import Group
from collage.graph.state import Cache
from collage.targets.cpu.target import CpuTarget


def matches(graph: Graph) -> Iterator[Match]:
    """Each such `Concat`, alone and with the reshapes and transposes that only lead to it."""
    for name, cache in graph.caches.items():
        if name != cache.present or name not in graph.producers:
            continue
        node = graph.nodes[graph.producers[name]]
        if node.op != "Concat" or node.opaque or node.inputs[:-1] != (cache.past,):
            continue
        indices, source = [node.index], node.inputs[1]
        while source in graph.producers and graph.consumers[source] == indices[:1]:
            before = graph.nodes[graph.producers[source]]
            if (
                before.op not in ("Reshape", "Transpose")
                or before.opaque
                or source in graph.results
            ):
                break
            indices, source = [before.index, *indices], before.inputs[0]
        for own in dict.fromkeys([(node.index,), tuple(indices)]):
            yield Match(Group(graph, own), "append")


def variants(match: Match, cpu: CpuTarget) -> Iterator[Variant]:
    group = match.group
    frame = Frame(group)
    cache, (_, call) = group.graph.caches[frame.output], frame.find("relax.concat")
    new = strided.source(frame, call.args[0].fields[1])
    if not isinstance(new.shape[-1], int):
        raise Refusal("the width of a new row varies")
    if new.strides[-1] != 1 < new.shape[-1]:
        raise Refusal("the elements of a new row are not side by side")
    write = functools.partial(_write, cache, new, cpu.lanes)
    yield frame.variant("", [cache.past, new.argument], write, roomy=(cache.past, cache.present))


def copy_rows(
    k: Writer, source: Pointer, into: Pointer, rows: Expr, width: int, lanes: int
) -> None:
    with k.loop(rows) as row:
        line, place = k.pin(source + row * width), k.pin(into + row * width)
        k.vectors(width, lanes, lambda at, count: k.store(place + at, (line + at).load(count)))


def _write(cache: Cache, new: Strided, lanes: int, k: KernelWriter) -> None:
    *batch, added, width = new.shape
    room = k.let(k.room(cache.present, cache.rows + added))

    def head(number: Expr, with_past: bool) -> None:
        into, rows = k.pin(k[cache.present] + number * room * width), new.matrix(k, number, batch)
        if with_past:
            copy_rows(
                k, k[cache.past] + number * cache.rows * width, into, cache.rows, width, lanes
            )
        with k.loop(added) as row:
            place = into + (cache.rows + row) * width
            copy_rows(k, rows + row * new.strides[-2], place, 1, width, lanes)

    with k.when(k.rooms[cache.present] > 0), k.loop(math.prod(batch)) as number:
        head(number, False)
    with k.when(tirx.EQ(k.rooms[cache.present], index(0))), k.parallel(math.prod(batch)) as number:
        head(number, True)


FAMILY = Family(in_float32(variants), matches=matches)
