"""Forming an engine's regions from the nodes that it supports."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Set

from collage.graph.graph import Graph
from collage.graph.group import Group

SEGMENTS = 8


def largest(graph: Graph, nodes: Set[int]) -> list[Group]:
    """`nodes` as few regions as a sweep finds, with no cycle among them or through the outside."""
    stages: list[int] = []  # how often the longest path to a node has left the set
    regions = defaultdict(list)
    for index, before in enumerate(graph.predecessors):
        leaves = index not in nodes
        stages.append(max((stages[i] + (leaves and i in nodes) for i in before), default=0))
        if not leaves:
            regions[stages[index]].append(index)
    return [Group(graph, tuple(indices)) for indices in regions.values()]


def runs(graph: Graph, nodes: Set[int]) -> list[Group]:
    """`nodes` as unbroken runs of the graph's order. Any two such runs can be placed together."""
    parts = itertools.groupby(range(len(graph.nodes)), key=nodes.__contains__)
    return [Group(graph, tuple(indices)) for inside, indices in parts if inside]


def segments(graph: Graph, nodes: Set[int], unbroken: Iterable[Group]) -> list[Group]:
    """About eight runs of equal work, cut where little data crosses and no group is split."""
    size = len(graph.nodes)
    split, crossing = [0] * (size + 1), [0] * (size + 1)
    for group in unbroken:
        split[group.indices[0] + 1] += 1
        split[group.indices[-1] + 1] -= 1
    for name, producer in graph.producers.items():
        crossing[producer + 1] += graph.specs[name].nbytes
        crossing[max(graph.consumers[name], default=producer) + 1] -= graph.specs[name].nbytes
    price = list(zip(itertools.accumulate(split), itertools.accumulate(crossing), strict=True))
    done = [0.0, *itertools.accumulate(node.work for node in graph.nodes)]
    near = defaultdict(list)
    for position in range(1, size):
        near[round(done[position] / (done[-1] or 1) * SEGMENTS)].append(position)
    cuts = {min(near[k], key=price.__getitem__) for k in range(1, SEGMENTS) if near[k]}
    found = []
    for run in runs(graph, nodes):
        start, end = run.indices[0], run.indices[-1] + 1
        bounds = [start, *sorted(cut for cut in cuts if start < cut < end), end]
        found += [Group(graph, tuple(range(a, b))) for a, b in itertools.pairwise(bounds)]
    return [group for group in found if len(group.indices) > 1]
