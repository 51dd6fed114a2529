"""A beam search's step: each beam's cache is its parent's and the new rows, in one copy."""

import math
from collections.abc import Iterator

from tvm import tirx

from collage.backends.api import Family, Match, Refusal, Variant
from collage.backends.shared.numbers import cast
from collage.backends.tiled.codegen.frame import Frame, KernelWriter
from collage.backends.tiled.codegen.writer import div, index, mod
from collage.backends.tiled.families.appending import copy_rows
from collage.backends.tiled.offering import in_float32
from collage.graph.graph import Graph
from collage.graph.group import Group
from collage.graph.model import attributes
from collage.targets.cpu.target import CpuTarget


def matches(graph: Graph) -> Iterator[Match]:
    for node in (node for node in graph.nodes if node.op == "Concat" and not node.opaque):
        first, rank = node.source.input[0], len(graph.specs[node.outputs[0]].dims)
        joins_rows = rank > 2 and attributes(node.source)["axis"] % rank == rank - 2
        if not joins_rows or len(set(node.source.input)) != 2 or len(node.source.input) != 2:
            continue
        if first in graph.producers and first not in graph.results:
            gather = graph.nodes[graph.producers[first]]
            alone = gather.op == "Gather" and graph.consumers[first] == [node.index]
            if alone and not gather.opaque and not attributes(gather.source).get("axis"):
                yield Match(Group(graph, (gather.index, node.index)), "reorder_append")


def variants(match: Match, cpu: CpuTarget) -> Iterator[Variant]:
    group, specs = match.group, match.group.graph.specs
    (past, parents), (_, new) = (node.source.input for node in group.nodes)
    if not {past, parents, new} <= set(group.inputs) or len(specs[parents].dims) != 1:
        raise Refusal("it takes a cache by a list of parents, none of them constant")
    frame, (before, *inner, rows, width) = Frame(group, integers=[parents]), specs[past].dims
    if not isinstance(width, int):
        raise Refusal("the width of a row varies")
    heads, added = math.prod(inner), specs[new].dims[-2]

    def write(k: KernelWriter) -> None:
        with k.parallel(frame.shape[0] * heads) as head:
            parent = k.let(cast("int32", (k[parents] + div(head, heads)).raw()))
            parent = k.let(tirx.Select(parent < 0, parent + index(before), parent))
            source = k.pin(k[past] + (parent * heads + mod(head, heads)) * rows * width)
            into = k.pin(k[frame.output] + head * (rows + added) * width)
            copy_rows(k, source, into, rows, width, cpu.lanes)
            copy_rows(
                k, k[new] + head * added * width, into + rows * width, added, width, cpu.lanes
            )

    yield frame.variant("", [past, parents, new], write)


FAMILY = Family(in_float32(variants), matches=matches)
