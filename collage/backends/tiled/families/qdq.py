"""The groups of a model that is already quantized: one operator, from bytes to bytes.

In the QDQ form that is a float operator between `DequantizeLinear` and `QuantizeLinear` nodes.
Elementwise work after it joins the group, through any number of such roundings.
"""

from collections.abc import Iterable, Iterator

from collage.backends.api import Family, Match, Refusal, Variant
from collage.backends.shared.expressions import ALONG_ROWS, ELEMENTWISE
from collage.backends.tiled.codegen.quantized_frame import (
    BYTES,
    DEQUANTIZE,
    QUANTIZE,
    QuantizedFrame,
)
from collage.backends.tiled.families import integer, rows, window
from collage.backends.tiled.offering import in_float32
from collage.graph.graph import Graph, Node
from collage.graph.group import Group
from collage.targets.cpu.target import CpuTarget

_MOST_NODES = 24
_ROW_WORK = ELEMENTWISE | ALONG_ROWS | {QUANTIZE, DEQUANTIZE}
_EPILOGUE = ELEMENTWISE | {QUANTIZE, DEQUANTIZE}


def matches(graph: Graph) -> Iterator[Match]:
    for node in graph.nodes:
        if node.opaque or _is_private(graph, node):
            continue
        on_bytes = any(graph.specs[n].dtype in BYTES for n in node.inputs if n in graph.specs)
        is_pool = node.op == "MaxPool" or node.op.startswith("QLinear")
        if node.op in integer.OPERATORS and (on_bytes or len(_with_feeders(graph, node)) > 2):
            yield from _chains(graph, node)
        elif _with_feeders(graph, node)[:-1] or (on_bytes and is_pool):
            if _ROW_WORK.issuperset(node.ops) or not set(window.POOLS).isdisjoint(node.ops):
                yield from _chains(graph, node)
    for node in graph.nodes:  # for where they stand beside something else
        if node.ops in ((QUANTIZE,), (DEQUANTIZE,)) and node.inputs[0] not in graph.constants:
            yield _match(graph, node, [node.index])


def variants(match: Match, cpu: CpuTarget) -> Iterable[Variant]:
    group = match.group
    if len(group.outputs) > 1:
        raise Refusal("it has several outputs")
    if products := [node for node in group.nodes if node.op in integer.OPERATORS]:
        return integer.variants(group, products[0], cpu)
    if any(op in window.POOLS for node in group.nodes for op in node.ops):
        return window.pools(match, cpu, QuantizedFrame)
    if any(map(window.is_global_average, group.bindings.values())):
        return window.averages(match, cpu, QuantizedFrame)
    return rows.variants(match, cpu, QuantizedFrame)


def _is_private(graph: Graph, node: Node) -> bool:
    """Whether it dequantizes a value for one reader alone."""
    alone = len(graph.successors[node.index]) == 1 and graph.results.isdisjoint(node.outputs)
    return node.ops == (DEQUANTIZE,) and alone


def _with_feeders(graph: Graph, node: Node) -> list[int]:
    before = graph.predecessors[node.index]
    return [*(index for index in before if _is_private(graph, graph.nodes[index])), node.index]


def _chains(graph: Graph, first: Node) -> Iterator[Match]:
    """The operator with more and more of what follows. It may end at each rounding."""
    indices, last = set(_with_feeders(graph, first)), first
    while True:
        added = _continuation(graph, last) if len(indices) < _MOST_NODES else []
        if not added or graph.specs[last.outputs[0]].dtype in BYTES:
            yield _match(graph, first, indices)
        if not added:
            return
        indices, last = indices.union(added), graph.nodes[max(added)]


def _continuation(graph: Graph, last: Node) -> list[int]:
    """The elementwise nodes up to the next that all paths from `last` go through."""
    found, at, end = set[int](), last.index, graph.post_dominators.get(last.index)
    if end is not None and _is_private(graph, graph.nodes[end]):
        end = graph.post_dominators.get(end)
    waiting = [] if end is None else list(graph.successors[at])
    while waiting and len(found) <= _MOST_NODES:
        node = graph.nodes[waiting.pop()]
        is_cast = node.op == "Cast" and last.op.endswith("Integer") and node.index == end
        if node.opaque or not (is_cast or _EPILOGUE.issuperset(node.ops)):
            return []
        if graph.specs[node.outputs[0]].dims != graph.specs[last.outputs[0]].dims:
            return []
        found.update(_with_feeders(graph, node))
        waiting += [] if node.index == end else graph.successors[node.index]
    return [] if waiting else sorted(found)


def _match(graph: Graph, first: Node, indices: Iterable[int]) -> Match:
    return Match(Group(graph, tuple(sorted(indices))), f"quantized_{first.op.lower()}")


FAMILY = Family(in_float32(variants), matches=matches)
