"""The placement problem."""

import heapq
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

Tensor = Any
"""Any hashable name."""
Layout = str
Port = tuple[Tensor, Layout]


@dataclass(frozen=True)
class Option:
    """One way to run a set of nodes. Nodes are numbered in a topological order."""

    nodes: tuple[int, ...]
    cost: float
    backend: str = ""
    inputs: tuple[Port, ...] = ()
    outputs: tuple[Port, ...] = ()
    """Every tensor that it makes and that is needed outside it."""


@dataclass(frozen=True)
class Problem:
    size: int
    options: Sequence[Option]
    producers: Mapping[Tensor, int] = field(default_factory=dict)
    """The node that makes each tensor, other than the model's inputs."""
    given: Mapping[Tensor, Layout] = field(default_factory=dict)
    """The layout that each of the model's inputs arrives in."""
    wanted: Mapping[Tensor, Layout] = field(default_factory=dict)
    """The layout that each of the model's outputs must leave in."""
    conversions: Mapping[tuple[Tensor, Layout, Layout], float] = field(default_factory=dict)
    """Paid once for each layout that a tensor is read in but not made in. Absent: impossible."""
    switching: Mapping[str, float] = field(default_factory=dict)
    """Paid on each entry to a backend, unless it takes the whole model."""

    def price(self, option: Option) -> float:
        whole = len(option.nodes) == self.size
        return option.cost + (0.0 if whole else self.switching.get(option.backend, 0.0))

    def total(self, chosen: Sequence[int]) -> float:
        """The cost of a placement by its parts."""
        options = [self.options[index] for index in chosen]
        made = dict(self.given) | {t: layout for option in options for t, layout in option.outputs}
        read = {port for option in options for port in option.inputs} | set(self.wanted.items())
        return sum(map(self.price, options)) + sum(
            self.conversions[tensor, made[tensor], layout]
            for tensor, layout in read
            if made[tensor] != layout
        )

    def in_order(self, chosen: Sequence[int]) -> list[int] | None:
        """The options in an order that they can run in, or None if they form a cycle."""
        owner = {node: index for index in chosen for node in self.options[index].nodes}
        waiting: dict[int, int] = {}
        readers: dict[int, list[int]] = {index: [] for index in chosen}
        for index in chosen:
            tensors = (tensor for tensor, _ in self.options[index].inputs)
            sources = {owner[self.producers[t]] for t in tensors if t in self.producers}
            waiting[index] = len(sources)
            for source in sources:
                readers[source].append(index)
        ready = sorted((max(self.options[i].nodes), i) for i in chosen if not waiting[i])
        order = []
        while ready:
            order.append(heapq.heappop(ready)[1])
            for reader in readers[order[-1]]:
                waiting[reader] -= 1
                if not waiting[reader]:
                    heapq.heappush(ready, (max(self.options[reader].nodes), reader))
        return order if len(order) == len(chosen) else None


@dataclass(frozen=True)
class Solution:
    chosen: list[int]
    """Indices into the options, in execution order."""
    cost: float
    exact: bool
    """False if the graph was so wide that some states had to be dropped."""


class NoCoverError(Exception):
    """No placement gets past `node`."""

    def __init__(self, node: int) -> None:
        super().__init__(f"no option fits node {node}")
        self.node = node
