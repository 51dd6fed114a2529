"""Joins the catalog, the measurer and the search: from a set of backends to a placement."""

import contextlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from collage.backends.api import Engine
from collage.backends.registry import BUILT_IN, UNTUNED
from collage.cache import Cost
from collage.errors import ModelError
from collage.graph.layout import PLAIN
from collage.graph.model import Model
from collage.optimizer.candidates.catalog import Catalog
from collage.optimizer.candidates.offers import Candidate
from collage.optimizer.lower.steps import Conversion, Piece, with_conversions
from collage.optimizer.measure.handover import Handovers
from collage.optimizer.measure.hard_checks import HardChecker
from collage.optimizer.measure.measurer import Measurer
from collage.optimizer.placement.search import dp
from collage.optimizer.placement.search.greedy import longest_first
from collage.optimizer.placement.search.problem import NoCoverError, Option, Problem


@dataclass(frozen=True)
class Placement:
    candidates: tuple[Candidate, ...]
    """In execution order."""
    predicted_ms: float = field(compare=False)
    exact: bool = field(default=True, compare=False)

    @property
    def narrow(self) -> bool:
        """Whether it rounds, under an error budget."""
        return any(candidate.precision for candidate in self.candidates)

    @property
    def libraries(self) -> frozenset[str]:
        """The backends that must be installed where it runs."""
        return frozenset(c.backend.name for c in self.candidates if is_library(c))

    @property
    def guarded(self) -> bool:
        return any(candidate.guarded for candidate in self.candidates)


class Placer:
    def __init__(
        self, catalog: Catalog, measurer: Measurer, hard: HardChecker, handovers: Handovers
    ) -> None:
        self.catalog, self.measurer, self.graph = catalog, measurer, catalog.graph
        self._hard, self._handovers = hard, handovers
        self.handover_ms: dict[str, float] = {}
        self.passed_over: set[Candidate] = set()
        """Those that are not worth measuring, unless the others fail."""
        self._allowed: dict[str, frozenset[int]] = {}

    def place(
        self, backends: Sequence[str], last_resort: bool = False, checked: bool = True
    ) -> Placement:
        """The cheapest placement on these backends, with untuned TVM where they leave a gap.

        With `last_resort`, a node that has no other may get a candidate that fails on hard values.
        """
        catalog = self.catalog
        spare = set(catalog.gaps(backends)) | catalog.pins.keys()
        while True:
            offered = [
                c
                for c in catalog.wide
                if c.backend.name in backends
                or (c.backend.name == UNTUNED and c.group.members <= spare)
            ]
            try:
                with contextlib.suppress(NoCoverError):
                    if len(kept := self._in_place(offered)) < len(offered):
                        return self.solve(kept, checked)
                return self.solve(offered, checked)
            except NoCoverError as stuck:
                nodes = self.orphans(offered) | {stuck.node}
                if self._take_up(c for c in offered if not nodes.isdisjoint(c.group.indices)):
                    continue
                if not catalog.add_smaller(nodes, backends):
                    if nodes <= spare and not (last_resort and self.excuse(offered, stuck.node)):
                        raise self._no_backend(stuck.node) from None
                    spare |= nodes

    def place_sparingly(self, checked: bool) -> Placement:
        """The cheapest placement that gives engines only the nodes that nothing else can run."""
        catalog = self.catalog
        engines = [
            name for name, each in catalog.lineup.backends.items() if isinstance(each, Engine)
        ]
        try:
            return self.place(
                [n for n in catalog.lineup.chosen if n not in engines], checked=checked
            )
        except ModelError:
            own = [
                c for c in catalog.wide if c.backend.name not in engines and self.measurer.known(c)
            ]
            left = self.orphans(own)
            catalog.add_smaller(left, engines)
            theirs = [
                c for c in catalog.wide if c.backend.name in engines and c.group.members <= left
            ]
            return self.solve(self._in_place(own) + theirs, checked)

    def place_greedily(self, name: str, checked: bool = True) -> Placement:
        """One backend's baseline: its longest matches first, and untuned TVM for what is left."""
        by_cost = self.place([name], checked=checked)
        if not any(candidate.backend.name == name for candidate in by_cost.candidates):
            raise ModelError(f"{name} runs no part of the model.")
        gaps = self.catalog.gaps([name])
        working = [c for c in self.catalog.wide if self._works(c)]
        own = self._in_place([c for c in working if c.backend.name == name])
        spare = [c for c in working if c.backend.name == UNTUNED and c.group.members <= gaps]
        chosen = set(longest_first(*([c.group.indices for c in tier] for tier in (own, spare))))
        try:  # only variants and layouts are left to choose
            kept = [c for c in dict.fromkeys(own + spare) if c.group.indices in chosen]
            return self.solve(kept, checked)
        except NoCoverError:
            return by_cost

    def cost(self, piece: Piece) -> Cost | None:
        """None if it has not been measured."""
        if not self.measurer.known(piece):
            return None
        fault = None if isinstance(piece, Conversion) else self._hard.fault(piece)
        return Cost(fault=fault) if fault else self.measurer.cost(piece)

    def holds(self, placement: Placement) -> bool:
        """Whether all its candidates are right on hard values too."""
        wide = (c for c in placement.candidates if not c.precision)  # no budget covers hard values
        self._hard.check(wide, self.catalog.wide)
        return not any(map(self._hard.fault, placement.candidates))

    def excuse(self, offered: Iterable[Candidate], node: int) -> bool:
        """Allow the smallest groups with this node that fail only on hard values, if any do."""
        failed = [c for c in offered if node in c.group.members and self._hard.fault(c)]
        least = min((len(c.group.indices) for c in failed), default=0)
        for candidate in failed:
            if len(candidate.group.indices) == least:
                self._hard.excuse(candidate)
        return bool(failed)

    def kind(self, candidate: Candidate) -> str:
        """Equal for candidates that are the same kernel in different places."""
        return self.measurer.symbol(candidate)

    def neighbourhood(self, placements: Iterable[Placement]) -> list[Candidate]:
        """The wide candidates that a search around these placements may use."""
        entered = {candidate for placement in placements for candidate in placement.candidates}
        return [c for c in self.catalog.wide if c in entered or self._may_use(c)]

    def _may_use(self, candidate: Candidate) -> bool:
        """Whether it has a cost, and is not untuned TVM's where a named backend would do."""
        name = candidate.backend.name
        if name not in self._allowed:
            self._allowed[name] = self.catalog.allowed(name)
        return self.measurer.known(candidate) and candidate.group.members <= self._allowed[name]

    def solve(
        self, offered: Sequence[Candidate], checked: bool = True, guards: bool = True
    ) -> Placement:
        """The cheapest placement of those that are right.

        Only what it would use is tried on hard values. Without `checked`, that is left to `holds`.
        With `guards`, one that fails only on NaN or infinities may be used behind a guard.
        """
        while True:
            problem, usable = self.problem(offered)
            solution = dp.solve(problem)
            chosen = tuple(usable[index] for index in solution.chosen)
            placement = Placement(chosen, solution.cost, solution.exact)
            if not checked or self.holds(placement):
                return placement
            # Their other variants are as likely to fail, and would each cost another search.
            failed = {(c.backend.name, c.group) for c in chosen if self._hard.fault(c)}
            keys = {group.key for _, group in failed}
            self._take_up(c for c in offered if c.group.key in keys)
            alike = [c for c in usable if (c.backend.name, c.group) in failed and not c.precision]
            self._hard.check(alike)
            offered = [*offered, *(self._guarded(alike) if guards else ())]

    def _guarded(self, candidates: Iterable[Candidate]) -> list[Candidate]:
        """Those that only lose a NaN or an infinity, listed anew behind a guard."""
        catalog = self.catalog
        due = filter(self._hard.needs_finite, candidates)
        found = {old: new for old in due if (new := old.given_finite())}
        catalog.candidates[:] = [found.get(each, each) for each in catalog.candidates]
        return list(found.values())

    def problem(self, offered: Sequence[Candidate]) -> tuple[Problem, list[Candidate]]:
        """The search's view of those candidates that work, measuring whatever has no cost yet."""
        graph = self.graph
        offered = [candidate for candidate in offered if candidate not in self.passed_over]
        conversions = list(conversions_between(offered, graph.model))
        copies = (copy for candidate in offered for copy in self._copies(candidate))
        self.measurer.measure([*offered, *conversions, *copies])
        usable = [candidate for candidate in offered if self._works(candidate)]
        for candidate in usable:
            engine, whole = candidate.backend, len(candidate.group.indices) == len(graph.nodes)
            if isinstance(engine, Engine) and not whole and engine.name not in self.handover_ms:
                self.handover_ms[engine.name] = self._handovers.ms(engine.name)
        return self.as_measured(usable), usable

    def as_measured(self, usable: Sequence[Candidate]) -> Problem:
        """The same for candidates that work, with only the conversions that have a cost so far."""
        graph, conversions = self.graph, conversions_between(usable, self.graph.model)
        return Problem(
            size=len(graph.nodes),
            options=[
                Option(c.group.indices, ms, c.backend.name, c.inputs, c.outputs)
                for c in usable
                for ms in [(self.measurer.cost(c).ms or 0.0) + self.copying_ms([c])]
            ],
            producers=graph.producers,
            given=dict.fromkeys(graph.model.inputs, PLAIN),
            wanted={name: PLAIN for name in graph.model.outputs if name in graph.producers},
            conversions={
                (c.value, c.source, c.layout): cost.ms
                for c in conversions
                if (cost := self.cost(c)) and cost.ms is not None
            },
            switching=self.handover_ms,
        )

    def copying_ms(self, candidates: Iterable[Candidate]) -> float:
        """What a stream would save if these kept its caches in place, which no timing shows."""
        copies = {copy for candidate in candidates for copy in self._copies(candidate)}
        return sum(cost.ms or 0.0 for cost in map(self.cost, copies) if cost)

    def _in_place(self, offered: list[Candidate]) -> list[Candidate]:
        """Less those that copy a cache at a node where another does not.

        That is not left to timing, since a copy costs more with every token.
        """
        keeping = {
            i for c in offered if c.variant.roomy and not self._copies(c) for i in c.group.indices
        }
        caches, nodes = self.graph.caches, self.graph.nodes
        keeping = {i for i in keeping if not caches.keys().isdisjoint(nodes[i].inputs)}
        return [c for c in offered if keeping.isdisjoint(c.group.indices) or not self._copies(c)]

    def _copies(self, candidate: Candidate) -> set[Conversion]:
        caches, group = self.graph.caches, candidate.group
        names = caches.keys() & (*group.inputs, *group.outputs) if caches else ()
        compact = (caches[name] for name in names if name not in candidate.variant.roomy)
        return {Conversion(cache.present, PLAIN, PLAIN) for cache in compact}

    def priced(self, placement: Placement) -> Placement:
        """With its cost as it now stands, at these sizes. It may have been found at others."""
        self._take_up(placement.candidates)
        return replace(self.solve(placement.candidates), exact=placement.exact)

    def pieces(self, placement: Placement) -> list[Piece]:
        model = self.graph.model
        given, wanted = (
            [(name, PLAIN) for name in names] for names in (model.inputs, model.outputs)
        )
        return with_conversions(placement.candidates, given, wanted)

    def _take_up(self, candidates: Iterable[Candidate]) -> bool:
        """Have these measured after all, and say whether any had been passed over."""
        count = len(self.passed_over)
        self.passed_over.difference_update(list(candidates))
        return len(self.passed_over) < count

    def _works(self, candidate: Candidate) -> bool:
        cost = self.cost(candidate)
        return cost is not None and not cost.fault

    def orphans(self, offered: Sequence[Candidate]) -> set[int]:
        """The nodes that no working candidate holds."""
        working = (c for c in offered if self._works(c))
        return set(range(len(self.graph.nodes))).difference(*(c.group.indices for c in working))

    def _no_backend(self, index: int) -> ModelError:
        catalog, node = self.catalog, self.graph.nodes[index]
        reasons = {UNTUNED: node.opaque} if node.opaque else {}
        for name, offers in catalog.offers.items():
            for match, reason in offers.refusals.items():
                if match.group.indices == (index,):
                    reasons[name] = reason
        for candidate in catalog.candidates:
            if candidate.group.indices == (index,) and (cost := self.cost(candidate)):
                if cost.fault:
                    reasons[candidate.backend.name] = cost.fault
        if pinned := catalog.pins.get(index):
            able = [
                n for n, o in catalog.offers.items() if index in o.supported and n not in reasons
            ]
            why = reasons.get(pinned) or node.opaque or "none of its patterns matches that node"
            return ModelError(
                f"Node {node.name!r} ({node.op}) is pinned to {pinned}, which cannot run it: "
                f"{why}. "
                + (f"Pin it to {' or '.join(able)}, or drop the pin." if able else "Drop the pin.")
            )
        target = catalog.lineup.target
        others = [
            name
            for name, entry in BUILT_IN.items()
            if entry.engine and target in entry.targets and name not in catalog.offers
        ]
        why = "; ".join(f"{name}: {reason.rstrip('.')}" for name, reason in reasons.items())
        fix = (
            f"An engine could: install {' or '.join(sorted(others))}, and name it in --backends."
            if others
            else ""
        )
        return ModelError(
            f"No backend can run node {node.name!r} ({node.op}). {why}. {fix}".strip()
        )


def is_library(candidate: Candidate) -> bool:
    entry = BUILT_IN.get(candidate.backend.name)
    return bool(entry and entry.packages) or isinstance(candidate.backend, Engine)


def conversions_between(offered: Iterable[Candidate], model: Model) -> Iterable[Conversion]:
    """All that any placement of these candidates could need."""
    made: dict[str, set[str]] = defaultdict(set, {name: {PLAIN} for name in model.inputs})
    read: dict[str, set[str]] = defaultdict(set, {name: {PLAIN} for name in model.outputs})
    for candidate in offered:
        for forms, ports in ((read, candidate.inputs), (made, candidate.outputs)):
            for name, form in ports:
                forms[name].add(form)
    for name, sources in made.items():
        for source in sorted(sources):
            yield from (Conversion(name, source, f) for f in sorted(read[name] - {source}))
