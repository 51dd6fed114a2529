"""Measuring only those of a large model's candidates that are likely to gain anything."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from collage.backends.api import Backend, Engine
from collage.backends.registry import UNTUNED
from collage.errors import ModelError
from collage.graph.graph import Node
from collage.graph.group import Group
from collage.graph.sizes import at
from collage.optimizer.candidates.catalog import Catalog
from collage.optimizer.candidates.offers import Candidate
from collage.optimizer.placement.placer import Placement, Placer
from collage.optimizer.placement.search.outlook import Entry, Outlook
from collage.optimizer.placement.search.problem import NoCoverError

MANY = 100
"""Different candidates. Up to this many are all measured."""
WAVES, WAVE = 3, 16
"""After the first candidate for each group: how often it measures more, and how many."""
_WORTH_MEASURING = 0.0015  # of the model's time, that a candidate must be expected to save
_OF_A_KIND = 2  # in one wave: for one group, and of a method that has not been tried
_PROMISING = 1.15  # times the kernels' cost, within which an engine's segments are measured
_MUCH_UNTUNED = 0.25  # of the time of a segment's nodes


def by_timing(catalog: Catalog) -> bool:
    """Not where a backend has costs of its own, or on a GPU, which has few variants."""
    backends = catalog.lineup.backends.values()
    return not catalog.target.asynchronous and all(type(b).cost is Backend.cost for b in backends)


def applies(catalog: Catalog) -> bool:
    return by_timing(catalog) and len({candidate.identity for candidate in catalog.wide}) > MANY


def firsts(catalog: Catalog) -> list[Candidate]:
    """One candidate for each group in each of its layouts, and engines' largest regions.

    Untuned TVM has one only where it may be needed.
    """
    wide, everything = catalog.wide, frozenset(range(len(catalog.graph.nodes)))
    engines = [name for name, each in catalog.lineup.backends.items() if isinstance(each, Engine)]
    kernels = [c for c in wide if c.backend.name not in (*engines, UNTUNED)]
    order = list(catalog.lineup.backends)  # so that the first has all of its own placement
    kernels.sort(key=lambda candidate: order.index(candidate.backend.name))
    bare = everything.difference(*(c.group.indices for c in kernels))
    kernels += [
        c for c in wide if c.backend.name == UNTUNED and not bare.isdisjoint(c.group.indices)
    ]
    chosen: dict[object, object] = {}
    for candidate in kernels:
        chosen.setdefault((candidate.group.key, *candidate.layouts), candidate.identity)
    wanted, theirs = (
        set(chosen.values()),
        everything.difference(*(c.group.indices for c in kernels)),
    )
    largest = {m.group for n in engines for m in catalog.largest(n, catalog.allowed(n))}
    regions = (c for c in wide if c.backend.name in engines)
    return [c for c in kernels if c.identity in wanted] + [
        c for c in regions if c.group in largest or c.group.members <= theirs
    ]


class Shortlist:
    """At one size. It tells the placer what to pass over."""

    def __init__(self, placer: Placer, point: int) -> None:
        self._placer, self._point, self._catalog = placer, point, placer.catalog
        self._ranks: dict[Candidate, int] = {}
        self._alike: dict[object, list[Candidate]] = defaultdict(list)
        counts: Counter[object] = Counter()
        for candidate in self._catalog.wide:
            self._ranks[candidate] = counts[key := (candidate.backend.name, candidate.match)]
            counts[key] += 1
            self._alike[candidate.identity].append(candidate)
        self._firsts = firsts(self._catalog)
        self._bases: dict[str, Candidate] = {}
        """By a group's key: the cheapest of those that were measured first."""
        self._outlook = Outlook()
        self._placement: Placement | None = None

    def run(self) -> None:
        placer, measurer = self._placer, self._placer.measurer
        measurer.recall(self._ranks)
        placer.passed_over = {c for c in self._ranks if not measurer.known(c)}
        placer.passed_over -= set(self._firsts)
        try:
            for wave in range(WAVES + 1):
                self._placement = placed = placer.place_sparingly(checked=False)
                self._learn()
                if wave == WAVES or not (due := self._most_promising(placed)):
                    break
                self._measure(due)
        except (ModelError, NoCoverError):  # placing with all of them will say why, if it fails too
            placer.passed_over, self._placement = set(), None
        else:
            self._measure(c for c in self._firsts if isinstance(c.backend, Engine))
            self._measure(self._segments(placed))

    def alone_ms(self, name: str) -> float:
        """About what the model would take on one backend. Where nothing is known, it is level.

        It is 0 for the one that has most of the time, which is always worth a race.
        """
        catalog, placed = self._catalog, self._placement
        shares: dict[str, float] = defaultdict(float)
        for chosen in placed.candidates if placed else ():
            shares[chosen.backend.name] += self._ms(chosen) or 0.0
        if placed is None or name == max(shares, key=shares.__getitem__, default=name):
            return 0.0
        if isinstance(catalog.backend(name), Engine):
            return placed.predicted_ms + self._engine_excess(name, placed)
        by_node: dict[tuple[str, int], list[Candidate]] = defaultdict(list)
        for candidate in self._ranks:
            by_node[candidate.backend.name, _heaviest(candidate.group).index].append(candidate)
        total = placed.predicted_ms
        for chosen in placed.candidates:
            index, ms = _heaviest(chosen.group).index, self._ms(chosen) or 0.0
            rivals = by_node[name, index] or by_node[UNTUNED, index]
            same = [c for c in rivals if c.group == chosen.group]
            known = [cost for c in same if (cost := self._ms(c)) is not None]
            likely = (ms * self._outlook.ratio(self._entry(c, chosen)) for c in same or rivals)
            total += min(known or likely, default=ms) - ms
        return total

    def _ms(self, candidate: Candidate) -> float | None:
        cost = self._placer.cost(candidate)
        return None if cost is None else cost.ms

    def _measure(self, due: Iterable[Candidate]) -> None:
        every = [alike for candidate in due for alike in self._alike[candidate.identity]]
        self._placer.passed_over.difference_update(every)
        self._placer.measurer.measure(every, beside=self._bests().values())

    def _bests(self) -> dict[str, Candidate]:
        """The cheapest candidate so far, by its group's key."""
        return self._cheapest(alike[0] for alike in self._alike.values())

    def _cheapest(self, candidates: Iterable[Candidate]) -> dict[str, Candidate]:
        costs = {c: ms for c in candidates if (ms := self._ms(c)) is not None}
        return {c.group.key: c for c in sorted(costs, key=costs.__getitem__, reverse=True)}

    def _learn(self) -> None:
        self._bases, self._outlook = self._bests() | self._cheapest(self._firsts), Outlook()
        for candidate, *_ in self._alike.values():
            base = self._bases.get(candidate.group.key)
            if base and base.identity != candidate.identity:
                if (ms := self._ms(candidate)) and (base_ms := self._ms(base)):
                    self._outlook.add(self._entry(candidate, base), ms / base_ms)

    def _entry(self, candidate: Candidate, base: Candidate) -> Entry:
        group, specs = candidate.group, candidate.group.graph.specs
        sides = ([specs[n] for n in side] for side in (group.inputs, group.outputs))
        elements = [sum(math.prod(s.dims) for s in side if not s.opaque) for side in sides]
        sizes = [sum(node.work for node in group.nodes), *(at(n, self._point) for n in elements)]
        return Entry(
            candidate.backend.name,
            candidate.variant.name,
            self._ranks[candidate],
            _heaviest(group).op,
            base.variant.name,
            tuple(math.log1p(size) for size in sizes),
        )

    def _most_promising(self, placed: Placement) -> list[Candidate]:
        owners = {index: c for c in placed.candidates for index in c.group.indices}
        bests = self._bests()
        priced = {c.group.members: bests[c.group.key] for c in self._ranks if c.group.key in bests}

        def to_beat(candidate: Candidate) -> float:
            """The cost of the groups that it would replace, less that of what it leaves of them."""
            replaced = {owners[index] for index in candidate.group.indices}
            left = frozenset().union(*(c.group.members for c in replaced)) - candidate.group.members
            if left and left not in priced:
                return 0.0
            whole = sum(self._ms(each) or 0.0 for each in replaced)
            return whole - (self._ms(priced[left]) or 0.0) if left else whole

        gains: dict[Candidate, tuple[float, Entry]] = {}
        for alike in self._alike.values():
            first = alike[0]
            if first not in self._placer.passed_over or isinstance(first.backend, Engine):
                continue
            if not (targets := [ms for ms in map(to_beat, alike) if ms > 0]):
                continue
            base = self._bases.get(first.group.key, owners[_heaviest(first.group).index])
            unit = (self._ms(base) if base.group.key == first.group.key else None) or targets[0]
            entry, mean = self._entry(first, base), sum(targets) / len(targets)
            gains[first] = len(targets) * unit * self._outlook.gain(entry, mean / unit), entry
        due: list[Candidate] = []
        taken: Counter[object] = Counter()
        for candidate, (gain, entry) in sorted(gains.items(), key=lambda item: -item[1][0]):
            if len(due) == WAVE or gain < _WORTH_MEASURING * placed.predicted_ms:
                break
            untried = [] if self._outlook.knows(entry) else [entry.kind]
            if all(taken[key] < _OF_A_KIND for key in (candidate.group.key, *untried)):
                taken.update([candidate.group.key, *untried])
                due.append(candidate)
        return due

    def _segments(self, placed: Placement) -> list[Candidate]:
        """Those of an engine that is not far behind, and those where kernels are mostly untuned."""
        waiting = [c for c in self._ranks if c in self._placer.passed_over]
        waiting = [c for c in waiting if isinstance(c.backend, Engine)]
        near = {
            name: self._engine_excess(name, placed) < (_PROMISING - 1) * placed.predicted_ms
            for name in {candidate.backend.name for candidate in waiting}
        }
        untuned = [c for c in placed.candidates if c.backend.name == UNTUNED]
        return [
            c
            for c in waiting
            if near[c.backend.name]
            or self._within(c, untuned) > _MUCH_UNTUNED * self._within(c, placed.candidates)
        ]

    def _engine_excess(self, name: str, placed: Placement) -> float:
        """What its largest regions cost beyond the groups that are placed on their nodes."""
        catalog = self._catalog
        largest = {match.group for match in catalog.largest(name, catalog.allowed(name))}
        regions = [c for c in self._firsts if c.backend.name == name and c.group in largest]
        costs = {c.group: (c, ms) for c in regions if (ms := self._ms(c)) is not None}
        return sum(ms - self._within(c, placed.candidates) for c, ms in costs.values())

    def _within(self, region: Candidate, placed: Sequence[Candidate]) -> float:
        inside = (c for c in placed if _heaviest(c.group).index in region.group.members)
        return sum(self._ms(candidate) or 0.0 for candidate in inside)


def _heaviest(group: Group) -> Node:
    return max(group.nodes, key=lambda node: node.work)
