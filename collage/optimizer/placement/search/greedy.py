"""Placement without measuring, as a library's own integration would do it."""

from collections.abc import Iterable


def longest_first(*tiers: Iterable[tuple[int, ...]]) -> list[tuple[int, ...]]:
    """Sets of nodes that do not overlap: from each tier in turn, the longest that still fits."""
    taken: set[int] = set()
    chosen = []
    for tier in tiers:
        for nodes in sorted(set(tier), key=lambda nodes: (-len(nodes), nodes)):
            if taken.isdisjoint(nodes):
                taken.update(nodes)
                chosen.append(nodes)
    return chosen
