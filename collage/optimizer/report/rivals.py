"""What each other backend would cost on a group's nodes, and why a cheaper rival was not chosen.

It goes by the costs and the races that the search has left, and measures nothing.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from typing import Any

from collage.optimizer.candidates.offers import Candidate
from collage.optimizer.candidates.roundings import roundings
from collage.optimizer.placement.levels import Search
from collage.optimizer.placement.placer import Placement
from collage.optimizer.placement.search import dp
from collage.optimizer.placement.search.greedy import longest_first
from collage.optimizer.placement.search.problem import NoCoverError

_MOST_NEIGHBOURS = 48  # nodes outside a group that a comparison with it may take in


class Rivals:
    """Of one placement, at the size of one search."""

    def __init__(self, search: Search, placement: Placement) -> None:
        self._search, self._placement, placer = search, placement, search.placer
        listed = dict.fromkeys((*placement.candidates, *search.catalog.candidates))
        costs = {c: cost.ms for c in listed if (cost := placer.cost(c)) and cost.ms is not None}
        self.costs = dict(sorted(costs.items(), key=lambda item: item[1]))
        """Of the candidates that work, the cheapest first."""
        self._problem = placer.as_measured(list(self.costs))
        self._numbers = {candidate: number for number, candidate in enumerate(self.costs)}
        self._owners = {i: c for c in placement.candidates for i in c.group.indices}
        self._total = self._price(placement.candidates)
        self._allowed = {name: search.catalog.allowed(name) for name in search.catalog.offers}
        self._holders: dict[int, list[Candidate]] = defaultdict(list)
        for candidate in self.costs:
            for index in candidate.group.indices:
                self._holders[index].append(candidate)

    def cover(self, chosen: Candidate, backend: str) -> list[Candidate]:
        """A backend's cheapest way to run a group's nodes, if it takes several candidates.

        It may take in some neighbours, and leave to others the nodes that it has no time for. If
        nothing fits together, it is the backend's longest candidates, which leave nodes out.
        """
        rivals = [c for c in self._holding(chosen.group.indices) if c.backend.name == backend]
        if not rivals or any(c.group.indices == chosen.group.indices for c in rivals):
            return []
        nodes = self._widened(chosen.group.members, rivals)
        inside = [c for c in self._holding(sorted(nodes)) if c.group.members <= nodes]
        inside = [c for c in inside if chosen.precision or not c.precision]
        own = [c for c in inside if c.backend.name == backend]
        bare = nodes.difference(*(c.group.indices for c in own))
        try:
            parts = self._cheapest(nodes, own + [c for c in inside if c.group.members <= bare])
        except NoCoverError:
            cheapest = {c.group.indices: c for c in sorted(own, key=self.costs.__getitem__)[::-1]}
            parts = [cheapest[indices] for indices in longest_first(cheapest)]
        return parts if len(parts) > 1 and not chosen.group.members <= bare else []

    def priced(self, parts: Sequence[Candidate]) -> dict[str, Any]:
        """Their `cost_ms` and, if that is less than for the groups on just these nodes, `lost`."""
        nodes = [index for part in parts for index in part.group.indices]
        replaced, ms = {self._owners[i] for i in nodes}, sum(self.costs[part] for part in parts)
        fits = sum(len(c.group.indices) for c in replaced) == len(nodes)
        cheaper = fits and ms < sum(self.costs[c] for c in replaced)
        return {"cost_ms": ms} | ({"lost": self._cause(parts, replaced)} if cheaper else {})

    def _cause(self, parts: Sequence[Candidate], replaced: set[Candidate]) -> dict[str, Any]:
        search, placer = self._search, self._search.placer
        if search.replayed is not None:
            return {"cause": "replayed"}
        if any(not c.group.members <= self._allowed[c.backend.name] for c in {*parts} - replaced):
            return {"cause": "barred"}
        if placer.copying_ms(parts) > placer.copying_ms(replaced):
            return {"cause": "copies"}
        swapped = [*parts, *(c for c in self._placement.candidates if c not in replaced)]
        if (total := self._price(swapped)) == math.inf:
            return {"cause": "unfit"}
        if total >= self._total:
            return {"cause": "overheads", "ms": total - self._total}
        if not roundings(parts) <= roundings(replaced):
            error, ours = self._error(parts), self._error(replaced)
            if error is None or error > (ours or 0.0):
                return {"cause": "error", "error": error, "chosen": ours}
        if self._problem.in_order([self._numbers[c] for c in swapped]) is None:
            return {"cause": "unfit"}
        if race := self._race(set(parts)):
            return {"cause": "race", "ms": race[0], "chosen": race[1]}
        own = search.winner and set(search.winner.candidates) == set(self._placement.candidates)
        cause = "unraced" if own else "sizes"
        return {"cause": cause, "share": 1 - total / self._total}

    def _race(self, parts: set[Candidate]) -> tuple[float, float] | None:
        """The last times of a module that has these and costs less, and of the one that led."""
        for times in self._search.racer.history[self._search.point][::-1]:
            others = [p for p in times if not parts.issubset(p.candidates)]
            having = [p for p in times if p not in others]
            cheaper = [times[p] for p in having if self._price(p.candidates) < self._total]
            if cheaper and others:
                return min(cheaper), times.get(self._placement) or min(times[p] for p in others)
        return None

    def _price(self, candidates: Iterable[Candidate]) -> float:
        """With conversions and entries to engines. It is endless if any of that has no cost."""
        try:
            return self._problem.total([self._numbers[candidate] for candidate in candidates])
        except KeyError:
            return math.inf

    def _error(self, candidates: Collection[Candidate]) -> float | None:
        assert self._search.precision is not None
        errors = [self._search.precision.layers.error(candidate) for candidate in candidates]
        return None if None in errors else math.hypot(*filter(None, errors))

    def _holding(self, nodes: Iterable[int]) -> list[Candidate]:
        return list(dict.fromkeys(c for index in nodes for c in self._holders[index]))

    def _widened(self, own: frozenset[int], rivals: list[Candidate]) -> frozenset[int]:
        """With the groups that the rivals must reach into, to run these nodes at all."""
        nodes = own
        for rival in sorted(rivals, key=lambda c: len(c.group.members - own)):
            reached = (c.group.indices for c in rivals if c.group.members <= nodes)
            if not rival.group.members <= nodes and (rival.group.members & own).difference(
                *reached
            ):
                wider = nodes.union(*(self._owners[i].group.indices for i in rival.group.indices))
                nodes = wider if len(wider) <= len(own) + _MOST_NEIGHBOURS else nodes
        return nodes

    def _cheapest(self, nodes: frozenset[int], offered: list[Candidate]) -> list[Candidate]:
        """For these nodes, between the layouts that the rest of the placement has."""
        whole, places = self._problem, {index: at for at, index in enumerate(sorted(nodes))}
        producers = {name: places[whole.producers[name]] for c in offered for name, _ in c.outputs}
        rest = [c for c in self._placement.candidates if c.group.indices[0] not in nodes]
        made = dict(whole.given) | dict(port for c in rest for port in c.outputs)
        read = dict(whole.wanted) | dict(port for c in rest for port in c.inputs)
        options = (whole.options[self._numbers[candidate]] for candidate in offered)
        problem = replace(
            whole,
            size=len(nodes),
            options=[replace(o, nodes=tuple(places[i] for i in o.nodes)) for o in options],
            producers=producers,
            given={name: made[name] for c in offered for name, _ in c.inputs if name in made},
            wanted={name: read[name] for name in producers if name in read},
        )
        return [offered[at] for at in dp.solve(problem).chosen]
