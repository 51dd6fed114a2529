"""Choosing which of the backends' offers are worth measuring."""

import difflib
import fnmatch
from collections import defaultdict
from collections.abc import Iterable, Mapping, Set
from dataclasses import replace

from collage.backends.api import Backend, Calibration, Engine, FusionRule, Match
from collage.backends.registry import UNTUNED, Lineup
from collage.errors import OptionError
from collage.graph.graph import Graph
from collage.optimizer.candidates import generation
from collage.optimizer.candidates.matching import Matcher
from collage.optimizer.candidates.offers import Candidate, EngineOffers, Offers, OperatorOffers
from collage.targets.base import Target


class Catalog:
    """The candidates of one run, and the `CatalogView` that backends are given.

    It starts with each backend's largest groups and the pieces that let them meet. Smaller ones
    are added only where the placement cannot do without them.
    """

    def __init__(
        self, graph: Graph, lineup: Lineup, target: Target, pins: Mapping[str, str]
    ) -> None:
        self.graph, self.lineup, self.target = graph, lineup, target
        matcher = Matcher(graph)
        self.offers: dict[str, Offers] = {
            name: EngineOffers(backend, graph, target)
            if isinstance(backend, Engine)
            else OperatorOffers(backend, graph, target, matcher)
            for name, backend in lineup.backends.items()
        }
        self.pins = self._resolve(pins)
        self.candidates: list[Candidate] = []
        self._listed: set[tuple[str, Match]] = set()
        self.bodies: dict[Match, list[Catalog]] = {}
        """For each branch or loop that the executor can run, those of its subgraphs."""
        for index in graph.bodies:
            for match in self.offers[UNTUNED].exactly((index,)):
                self._look_inside(match)

    def _look_inside(self, match: Match) -> None:
        """A subgraph gets no engine, nor a backend that has to prepare itself for a graph."""
        backends = {
            name: backend
            for name, backend in self.lineup.backends.items()
            if not isinstance(backend, Engine) and type(backend).prepare is Backend.prepare
        }
        chosen = tuple(name for name in self.lineup.chosen if name in backends)
        lineup = replace(self.lineup, backends=backends, chosen=chosen)
        graphs = self.graph.bodies[match.group.indices[0]]
        inner = [Catalog(graph, lineup, self.target, {}) for graph in graphs]
        gaps = (own.graph.nodes[index] for own in inner for index in sorted(own.gaps(backends)))
        if node := next(gaps, None):
            why = f": {node.opaque}" if node.opaque else ""
            self.offers[UNTUNED].settle(match, f"only an engine can take {node.name!r}{why}")
        else:
            self.bodies[match] = inner

    @property
    def wide(self) -> list[Candidate]:
        """The candidates that spend none of an error budget."""
        return [candidate for candidate in self.candidates if not candidate.precision]

    def backend(self, name: str) -> Backend:
        found: Backend = self.lineup.backends[name]
        return found

    def version(self, name: str) -> str:
        return self.lineup.versions[name]

    def competes(self, name: str) -> bool:
        return name in self.lineup.chosen

    def largest(self, name: str, nodes: Set[int]) -> list[Match]:
        return self.offers[name].cover(nodes)

    def grown(self, rule: FusionRule) -> list[Match]:
        graph = self.graph
        return [match for node in graph.nodes for match in generation.grow(graph, rule, node.index)]

    def gaps(self, backends: Iterable[str]) -> frozenset[int]:
        """The nodes that none of these backends applies to."""
        everything = frozenset(range(len(self.graph.nodes)))
        return everything.difference(*(self.offers[name].applies for name in backends))

    def allowed(self, name: str) -> frozenset[int]:
        """The nodes that a backend may be placed on."""
        free = self.gaps([] if self.competes(name) else self.lineup.chosen)
        pinned = {index for index, backend in self.pins.items() if backend == name}
        return (free - self.pins.keys()) | pinned

    def add(self, name: str, matches: Iterable[Match]) -> bool:
        """List the matches' candidates, and say whether any was new."""
        count = len(self.candidates)
        for match in matches:
            if (name, match) not in self._listed:
                self._listed.add((name, match))
                self.candidates += self.offers[name].candidates(match)
        return len(self.candidates) > count

    def add_usual(self) -> None:
        operators = [name for name, o in self.offers.items() if isinstance(o, OperatorOffers)]
        for name in operators:
            self.add(name, self.offers[name].cover(self.allowed(name)))
        for name in self.lineup.chosen:  # for that backend's baseline
            gaps = self.gaps([name]) & self.allowed(UNTUNED)
            self.add(UNTUNED, self.offers[UNTUNED].cover(gaps))
        self._add_remainders()
        for name, offers in self.offers.items():
            if isinstance(offers, OperatorOffers):
                own = dict.fromkeys(c.match for c in self.candidates if c.backend is offers.backend)
                self.add(name, offers.merged(list(own)))
        unbroken = {candidate.group for candidate in self.candidates}
        only_engines = self.gaps(operators)
        for name, offers in self.offers.items():
            if isinstance(offers, EngineOffers):
                allowed = self.allowed(name)
                self.add(name, offers.cover(allowed))
                self.add(name, offers.segments(allowed, unbroken))
                self.add(name, offers.runs(allowed & (only_engines | self.pins.keys())))

    def add_narrow(self, calibration: Calibration) -> None:
        """List the narrow candidates of every match that is listed, and of their merges."""
        for offers in self.offers.values():
            own = list(dict.fromkeys(c.match for c in self.wide if c.backend is offers.backend))
            for match in (*own, *offers.only_narrow()):
                self.candidates += offers.narrow(match, calibration)

    def add_smaller(self, nodes: Set[int], backends: Iterable[str]) -> bool:
        """Offer `nodes` singly on the first kind of backend that has something new for them."""
        names = list(backends)
        engines = [name for name in names if isinstance(self.offers[name], EngineOffers)]
        operators = [name for name in names if name not in engines]
        added = False
        for index in sorted(nodes):
            tiers = [[self.pins[index]]] if index in self.pins else [operators, engines, [UNTUNED]]
            for tier in tiers:
                if sum(self.add(name, self.offers[name].exactly((index,))) for name in tier):
                    added = True
                    break
        return added

    def _add_remainders(self) -> None:
        """Where two groups compete for some nodes, offer what is left of each without them."""
        listed = sorted(self._listed, key=lambda pair: (pair[0], pair[1].group.indices))
        holders = defaultdict(set)
        for _, match in listed:
            for index in match.group.indices:
                holders[index].add(match.group.indices)
        for name, match in listed:
            members = match.group.members
            for rival in sorted({other for index in members for other in holders[index]}):
                splits_the_middle = members.issuperset(rival) and rival[0] != min(members)
                if not splits_the_middle:
                    self.add(name, self.offers[name].cover(members.difference(rival)))

    def _resolve(self, pins: Mapping[str, str]) -> dict[int, str]:
        """A node's exact name counts before any glob, and a later glob before an earlier one."""
        by_name = {node.name: node.index for node in self.graph.nodes}
        resolved: dict[int, str] = {}
        for glob, backend in sorted(pins.items(), key=lambda pin: pin[0] in by_name):
            names = [glob] if glob in by_name else fnmatch.filter(by_name, glob)
            if not names:
                near = difflib.get_close_matches(glob, by_name, n=1)
                raise OptionError(
                    f"--pin {glob}={backend} matches no node of the cleaned model. "
                    + (f"Did you mean {near[0]!r}?" if near else "--list shows the nodes.")
                )
            resolved.update((by_name[name], backend) for name in names)
        return resolved
