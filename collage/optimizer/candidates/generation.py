"""Generating patterns from a fusion rule, along the post-dominator tree."""

from collage.backends.api import FusionRule, Match
from collage.graph.graph import Graph
from collage.graph.group import Group

MAX_NODES = 24


def grow(graph: Graph, rule: FusionRule, seed: int) -> list[Match]:
    """The groups that start at `seed`, smallest first.

    Each adds the next post-dominator and all the nodes on the way to it, so only its last node's
    values leave it. Such groups can form no cycle.
    """
    group = Group(graph, (seed,))
    if group.nodes[0].opaque or not rule.starts(group):
        return []
    matches = [_match(group, rule)] if rule.fuses(group) else []
    while added := _up_to_post_dominator(graph, group.indices[-1]):
        group = Group(graph, group.indices + added)
        if len(group.indices) > MAX_NODES or any(node.opaque for node in group.nodes):
            break
        results = frozenset(graph.variables[name] for name in group.nodes[-1].outputs)
        if group.hidden(results) or not rule.fuses(group):
            break
        matches.append(_match(group, rule))
    return matches


def _up_to_post_dominator(graph: Graph, start: int) -> tuple[int, ...]:
    sink = graph.post_dominators.get(start)
    if sink is None:
        return ()
    seen, stack = {sink}, [start]
    while stack and len(seen) <= MAX_NODES:
        fresh = [index for index in graph.successors[stack.pop()] if index not in seen]
        seen.update(fresh)
        stack += fresh
    return () if stack else tuple(sorted(seen))


def _match(group: Group, rule: FusionRule) -> Match:
    operators = [node.op.lower() for node in group.nodes]
    if len(operators) > 5:
        operators[3:-1] = [f"{len(operators) - 4}more"]
    return Match(group, "_".join(operators), rule.name)
