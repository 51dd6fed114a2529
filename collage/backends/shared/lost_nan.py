"""For an engine with operators that lose a NaN: what to guard, and where to cut its regions."""

from collections.abc import Callable

from collage.graph.graph import Graph, Node
from collage.graph.group import Group
from collage.graph.intervals import ANYTHING, Interval, hull
from collage.graph.operators import copied

Loses = Callable[[Node, Interval], bool]
"""Whether a node may give a finite result that it should not, when these values arrive."""


def doubtful(group: Group, loses: Loses) -> list[str]:
    """The values that lead to a node which would lose one."""
    found: set[str] = set()
    for node in (node for node in reversed(group.nodes) if node.inputs):
        arriving = hull(group.graph.intervals[name] for name in node.inputs)
        if loses(node, arriving) or not found.isdisjoint(node.outputs):
            found.update(node.inputs)
    return sorted(found)


def exposed(graph: Graph, loses: Loses) -> set[int]:
    """The first nodes to lose what the model makes itself. A guard must come just before each."""
    made, found = dict(graph.escapes), set[int]()
    for node in graph.nodes:
        if not (own := [made[name] for name in node.inputs if name in made]):
            continue
        if loses(node, hull(own)):
            found.add(node.index)
        elif node.op != "Softmax":
            passed = hull(own) if copied(node.source) or node.op == "Add" else ANYTHING
            floats = (name for name in node.outputs if not graph.intervals[name].finite)
            made |= {name: hull([passed, made.get(name, passed)]) for name in floats}
    return found
