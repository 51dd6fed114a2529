"""A fusion rule that several backends share: one heavy operator, and cheap ones around it."""

from collections.abc import Callable, Container, Iterable
from typing import Any

from collage.backends.api import Argument, Bounds, FusionRule, Match
from collage.backends.shared.expressions import ELEMENTWISE
from collage.graph.graph import Graph, op_name
from collage.graph.group import Group
from collage.graph.operators import operator

LOSES_NAN = "it does not keep NaN and infinity as they are, and the model can make them here"
_FREE = ELEMENTWISE | {"relax.reshape"}


def finite(
    group: Group, names: Iterable[Argument], types: Container[str] = ("float32",)
) -> dict[str, Bounds]:
    """`Variant.assumes`, for a kernel that does not keep a NaN or an infinity in these inputs."""
    graph = group.graph
    return {
        name: Bounds()
        for name in names
        if isinstance(name, str) and group.keeps_nan and name in group.inputs
        if graph.specs[name].dtype in types and not graph.intervals[name].finite
    }


def makes_nan(group: Group) -> bool:
    """Whether one of its nodes may give another a NaN or an infinity, though no input has any."""
    return any(
        name in group.graph.escapes and name not in group.inputs
        for node in group.nodes
        for name in node.inputs
    )


def nodes_of(kind: str, pattern: str) -> Callable[[Graph], list[Match]]:
    """Finds each node of one operator, by itself."""
    return lambda graph: [
        Match(Group(graph, (node.index,)), pattern)
        for node in graph.nodes
        if operator(node.source) == kind
    ]


def among(operators: Iterable[str]) -> Callable[[Any], bool]:
    names = frozenset(operators)
    return lambda call: op_name(call) in names


def anchored(name: str, is_anchor: Callable[[Any], bool], activated: bool = False) -> FusionRule:
    """One anchor with elementwise work after it and, if `activated`, one such node before it."""

    def anchors(group: Group) -> int:
        return sum(map(is_anchor, group.bindings.values()))

    def starts(group: Group) -> bool:
        if anchors(group) or not activated or not _FREE.issuperset(group.nodes[0].ops):
            return anchors(group) == 1
        after = group.graph.successors[group.indices[0]]
        return (
            len(group.inputs) == len(after) == 1 and anchors(Group(group.graph, tuple(after))) == 1
        )

    def fuses(group: Group) -> bool:
        alone = (Group(group.graph, (node.index,)) for node in group.nodes)
        others = [op for one in alone if not anchors(one) for op in one.nodes[0].ops]
        return anchors(group) == 1 and ELEMENTWISE.issuperset(others)

    return FusionRule(name, starts, fuses)
