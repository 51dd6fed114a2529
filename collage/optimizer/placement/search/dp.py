"""The cheapest cover of a graph, by dynamic programming over its frontier.

The walk always covers the first uncovered node, so every node before it is covered. A state is
the few nodes covered beyond it, which tensors wait on uncovered nodes (to rule out cycles between
groups), and the layouts that each live tensor is made and read in.
"""

import gc
import itertools
import math
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from collage.optimizer.placement.search.problem import (
    Layout,
    NoCoverError,
    Problem,
    Solution,
    Tensor,
)

MAX_STATES = 256

# Masks count nodes from the frontier, so their size follows the graph's width, not its length.
Waits = frozenset[tuple[int, frozenset[int]]]
Shape = tuple[int, Waits]
Use = tuple[Layout | None, frozenset[Layout]]  # made in (None: not made yet), and read in
Uses = frozenset[tuple[int, Use]]
Entry = tuple[float, Any]  # the cost so far, and the choices as a linked list
_UNUSED: Use = (None, frozenset())


@dataclass(frozen=True)
class _Move:
    """An option, with tensors as numbers."""

    index: int
    mask: int
    nodes: frozenset[int]
    cost: float
    reads: tuple[int, ...]
    makes: tuple[int, ...]
    ports: tuple[tuple[int, Layout, bool], ...]
    """Tensor, layout, and whether it is made here, for the tensors whose layout can vary."""


def solve(problem: Problem, max_states: int = MAX_STATES) -> Solution:
    collecting = gc.isenabled()
    gc.disable()  # the walk makes no cycles, and collections would rescan its growing tables
    try:
        return _Walk(problem, max_states).run()
    finally:
        if collecting:
            gc.enable()


class _Walk:
    def __init__(self, problem: Problem, max_states: int) -> None:
        self.problem, self.max_states, self.exact = problem, max_states, True
        layouts: dict[Tensor, set[Layout]] = defaultdict(set)
        for option in problem.options:
            for tensor, layout in (*option.inputs, *option.outputs):
                layouts[tensor].add(layout)
        for tensor, layout in (*problem.given.items(), *problem.wanted.items()):
            layouts[tensor].add(layout)
        self.tensors = list(layouts)
        self.layouts = list(layouts.values())
        self.producer = [problem.producers.get(tensor) for tensor in self.tensors]
        self.moves = self._moves({tensor: number for number, tensor in enumerate(self.tensors)})
        floor = [math.inf] * problem.size  # the least that each node can cost
        self.touched_by: list[list[tuple[int, int]]] = [[] for _ in self.tensors]
        for first, moves in enumerate(self.moves):
            for move in moves:
                for node in move.nodes:
                    floor[node] = min(floor[node], move.cost / len(move.nodes))
                for number in (*move.reads, *move.makes):
                    self.touched_by[number].append((first, move.mask))
        self.floors = [0.0, *itertools.accumulate(f if f < math.inf else 0.0 for f in floor)]
        """Of all the nodes before each."""
        self.touched_by = [sorted(set(pairs), reverse=True) for pairs in self.touched_by]
        self.regrets: dict[tuple[int, Use | None, Use | None], float] = {}

    def _moves(self, numbers: dict[Tensor, int]) -> list[list[_Move]]:
        cheapest: dict[Any, int] = {}
        options, price = self.problem.options, self.problem.price
        for index, option in enumerate(options):
            key = (option.nodes, option.inputs, option.outputs)
            if key not in cheapest or price(option) < price(options[cheapest[key]]):
                cheapest[key] = index
        moves: list[list[_Move]] = [[] for _ in range(self.problem.size)]
        for index in cheapest.values():
            option = options[index]
            first = min(option.nodes)
            ports = [(numbers[tensor], layout, False) for tensor, layout in option.inputs]
            ports += [(numbers[tensor], layout, True) for tensor, layout in option.outputs]
            moves[first].append(
                _Move(
                    index=index,
                    mask=sum(1 << (node - first) for node in option.nodes),
                    nodes=frozenset(option.nodes),
                    cost=price(option),
                    reads=tuple(number for number, _, made in ports if not made),
                    makes=tuple(number for number, _, made in ports if made),
                    ports=tuple(port for port in ports if len(self.layouts[port[0]]) > 1),
                )
            )
        return moves

    def run(self) -> Solution:
        empty: frozenset[Any] = frozenset()
        pending: dict[int, dict[Shape, dict[Uses, Entry]]] = defaultdict(dict)
        pending[0][0, empty] = {empty: (0.0, None)}
        reached = 0
        for position in range(self.problem.size):
            for shape, states in self._prune(position, pending.pop(position, {})).items():
                reached = position
                for move in self.moves[position]:
                    if not move.mask & shape[0]:
                        self._advance(position, shape, states, move, pending)
        finals = [e for states in pending[self.problem.size].values() for e in states.values()]
        if not finals:
            raise NoCoverError(reached)
        chosen, link = [], min(finals, key=lambda entry: entry[0])[1]
        while link:
            index, link = link
            chosen.append(index)
        order = self.problem.in_order(chosen)
        assert order is not None
        return Solution(order, self.problem.total(order), self.exact)

    def _advance(
        self,
        position: int,
        shape: Shape,
        states: dict[Uses, Entry],
        move: _Move,
        pending: dict[int, dict[Shape, dict[Uses, Entry]]],
    ) -> None:
        covered = shape[0] | move.mask
        waits = self._waits(position, covered, shape, move)
        if waits is None:
            return
        step = (~covered & (covered + 1)).bit_length() - 1
        known = {number for uses in states for number, _ in uses}
        known.update(port[0] for port in move.ports)
        dead = [number for number in known if not self._live(number, position, covered)]
        into = None
        for uses, (cost, link) in states.items():
            after = dict(uses)
            cost += move.cost
            for number, layout, made in move.ports:
                cost += self._use(after, number, layout, made)
            if cost == math.inf:
                continue
            for number in dead:
                after.pop(number, None)
            key = frozenset(after.items())
            if into is None:
                into = pending[position + step].setdefault((covered >> step, waits), {})
            if key not in into or cost < into[key][0]:
                into[key] = (cost, (move.index, link))

    def _live(self, number: int, position: int, covered: int) -> bool:
        """Whether some option that still fits would read or make the tensor."""
        for first, mask in self.touched_by[number]:
            if first <= position:
                return False
            if not (covered >> (first - position)) & mask:
                return True
        return False

    def _waits(self, position: int, covered: int, shape: Shape, move: _Move) -> Waits | None:
        """The uncovered nodes that each live tensor waits on, or None if `move` closes a cycle."""
        before = dict(shape[1])
        needs: set[int] = set()
        for number in move.reads:
            node = self.producer[number]
            if node is not None and node >= position and not shape[0] >> (node - position) & 1:
                needs.add(node)
            else:
                needs.update(before.get(number, ()))
        if not needs.isdisjoint(move.nodes):
            return None
        after = {
            number: nodes if nodes.isdisjoint(move.nodes) else (nodes - move.nodes) | needs
            for number, nodes in before.items()
        }
        after.update(dict.fromkeys(move.makes, frozenset(needs)))
        return frozenset(
            (number, nodes)
            for number, nodes in after.items()
            if nodes and self._live(number, position, covered)
        )

    def _use(self, uses: dict[int, Use], number: int, layout: Layout, made: bool) -> float:
        """Record that a tensor is made or read in `layout`, and return the conversions now due."""
        source, read = uses.get(number) or self._untouched(number)
        if made:
            uses[number] = (layout, read - {layout})
            return sum(self._conversion(number, layout, other) for other in read)
        if layout == source or layout in read:
            return 0.0
        uses[number] = (source, read | {layout})
        return 0.0 if source is None else self._conversion(number, source, layout)

    def _untouched(self, number: int) -> Use:
        tensor = self.tensors[number]
        if tensor in self.problem.given:
            return self.problem.given[tensor], frozenset()
        wanted = self.problem.wanted.get(tensor)
        return _UNUSED if wanted is None else (None, frozenset([wanted]))

    def _conversion(self, number: int, source: Layout, layout: Layout) -> float:
        if source == layout:
            return 0.0
        return self.problem.conversions.get((self.tensors[number], source, layout), math.inf)

    def _prune(
        self, position: int, shapes: dict[Shape, dict[Uses, Entry]]
    ) -> dict[Shape, dict[Uses, Entry]]:
        shapes = {shape: self._undominated(states) for shape, states in shapes.items()}
        if sum(map(len, shapes.values())) <= self.max_states:
            return shapes
        self.exact = False
        # The state with the least covered ahead always stays: it is the least likely dead end.
        ranked, least_ahead = [], min(covered for covered, _ in shapes)
        for shape, states in shapes.items():
            credit = self._least_cost(position, shape[0])
            best = min(entry[0] for entry in states.values())
            safest = shape[0] == least_ahead
            ranked += [
                (-math.inf if safest and entry[0] == best else entry[0] - credit, shape, uses)
                for uses, entry in states.items()
            ]
        kept: dict[Shape, dict[Uses, Entry]] = defaultdict(dict)
        for _, shape, uses in sorted(ranked, key=lambda row: row[0])[: self.max_states]:
            kept[shape][uses] = shapes[shape][uses]
        return kept

    def _least_cost(self, position: int, covered: int) -> float:
        """Of the nodes in a mask, a run at a time: an engine's region may have thousands."""
        total, edges = 0.0, covered ^ (covered << 1)
        while edges:
            end = edges.bit_length() - 1
            start = (edges := edges ^ (1 << end)).bit_length() - 1
            edges ^= 1 << start
            total += self.floors[position + end] - self.floors[position + start]
        return total

    def _undominated(self, states: dict[Uses, Entry]) -> dict[Uses, Entry]:
        """Drop each state that a cheaper one beats, whatever conversions may lie ahead."""
        if len(states) == 1:
            return states
        kept: dict[Uses, Entry] = {}
        leaders: list[tuple[float, Uses, dict[int, Use]]] = []
        for uses, entry in sorted(states.items(), key=lambda item: item[1][0]):
            own = dict(uses)
            for cost, leader, theirs in leaders:
                for number in {number for number, _ in uses ^ leader}:
                    cost += self._regret(number, theirs.get(number), own.get(number))
                if cost <= entry[0]:
                    break
            else:
                kept[uses] = entry
                if len(leaders) < 8:
                    leaders.append((entry[0], uses, own))
        return kept

    def _regret(self, number: int, use: Use | None, rival: Use | None) -> float:
        """The most that a tensor's later conversions can cost in state `use` beyond `rival`."""
        key = (number, use, rival)
        if key not in self.regrets:
            (source, read), (other, other_read) = (u or self._untouched(number) for u in key[1:])
            layouts = self.layouts[number]
            if source is None or other is None:
                extra = read - other_read
                regret = max(sum(self._conversion(number, s, t) for t in extra) for s in layouts)
            else:
                regret = 0.0
                for layout in layouts - read:
                    ours = self._conversion(number, source, layout)
                    theirs = 0 if layout in other_read else self._conversion(number, other, layout)
                    regret += ours - theirs if ours > theirs else 0.0
            self.regrets[key] = regret
        return self.regrets[key]
