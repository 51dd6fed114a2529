"""What one backend offers on one graph."""

import functools
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence, Set
from dataclasses import dataclass, replace
from functools import cached_property

from collage.backends.api import (
    Backend,
    Calibration,
    Engine,
    Family,
    Match,
    OnlyNarrow,
    Refusal,
    Variant,
)
from collage.backends.shared.rules import finite, makes_nan
from collage.errors import UsageError, first_line
from collage.graph.form import Form
from collage.graph.graph import Graph
from collage.graph.group import Group
from collage.graph.model import OWN_DOMAIN, RELAX_DOMAIN
from collage.graph.sizes import Size, Undecided
from collage.optimizer.candidates import generation, regions
from collage.optimizer.candidates.matching import Matcher
from collage.targets.base import Target
from collage.workers import forked

_FIXED_ONLY = "it takes only fixed sizes"
ONE_THREAD = "one thread"
ASK_SECONDS = 120.0
"""For an engine to say whether it takes one node."""


@dataclass(frozen=True, eq=False)
class Candidate:
    backend: Backend
    match: Match
    variant: Variant

    @property
    def group(self) -> Group:
        return self.match.group

    @cached_property
    def inputs(self) -> tuple[tuple[str, str], ...]:
        return tuple((name, self.variant.layout(name)) for name in self.group.inputs)

    @cached_property
    def outputs(self) -> tuple[tuple[str, str], ...]:
        return tuple((name, self.variant.layout(name)) for name in self.group.outputs)

    @property
    def precision(self) -> str | None:
        """The format that it rounds to under an error budget, if it does."""
        return self.variant.narrow.precision if self.variant.narrow else None

    @property
    def guarded(self) -> bool:
        """Whether it may ask for the plain path."""
        return self.variant.guards or bool(self.variant.assumes)

    @property
    def assumes(self) -> tuple[Size, ...]:
        """Sizes that it is right for only if none is negative. An engine takes any."""
        nodes = () if isinstance(self.backend, Engine) else self.group.nodes
        return tuple(margin for node in nodes for margin in node.assumes)

    @property
    def stops_early(self) -> bool:
        """Whether it has a guard other than bounds on each element, which can be told later."""
        spread = any(bounds.least_deviation for bounds in self.variant.assumes.values())
        return spread or self.variant.guards or bool(self.assumes)

    @property
    def layouts(self) -> list[str]:
        return [layout for _, layout in (*self.inputs, *self.outputs)]

    def given_finite(self) -> "Candidate | None":
        """The same behind a guard, if that keeps every NaN and infinity from it."""
        group = self.group
        assumes = finite(group, group.inputs) | dict(self.variant.assumes)
        if assumes == self.variant.assumes or makes_nan(group):
            return None
        return replace(self, variant=replace(self.variant, assumes=assumes))

    def on_one_thread(self) -> "Candidate":
        name = ", ".join(filter(None, [self.variant.name, ONE_THREAD]))
        return replace(self, variant=replace(self.variant, name=name, one_thread=True))

    @cached_property
    def identity(self) -> tuple[object, ...]:
        """Equal for candidates that are the same kernel, wherever they are in whichever model."""
        match = self.match
        names = (self.backend.name, match.rule, match.pattern, self.variant.name)
        checked = [at for at, name in enumerate(self.group.inputs) if name in self.variant.assumes]
        return (self.group.key, *names, *self.layouts, *checked)


class Offers(ABC):
    def __init__(self, backend: Backend, graph: Graph, target: Target) -> None:
        self.backend, self.graph, self.target = backend, graph, target
        self.refusals: dict[Match, str] = {}
        self.narrow_refusals: dict[Match, str] = {}
        self._candidates: dict[Match, list[Candidate]] = {}
        self._only_narrow: set[Match] = set()
        self._families = backend.families()

    def candidates(self, match: Match) -> list[Candidate]:
        """Empty if the backend refuses the match."""
        if match not in self._candidates:
            found, refusal = self._asked(match, None)
            self._candidates[match] = found
            if refusal is not None and not (match.members and match in self._only_narrow):
                self.refusals[match] = refusal
        return self._candidates[match]

    def settle(self, match: Match, variants: Sequence[Variant] | str) -> None:
        """Give a match these variants in place of the backend's own, or this reason for none."""
        if isinstance(variants, str):
            self.refusals[match], variants = variants, ()
        self._candidates[match] = [Candidate(self.backend, match, each) for each in variants]

    def narrow(self, match: Match, calibration: Calibration) -> list[Candidate]:
        """The further candidates that an error budget allows."""
        found, refusal = self._asked(match, calibration)
        if refusal is not None:
            self.narrow_refusals[match] = refusal
        return [c for c in found if c.precision in calibration.formats]

    def only_narrow(self) -> list[Match]:
        """The matches that it would have listed, but that only an error budget allows."""
        return []

    def _asked(
        self, match: Match, calibration: Calibration | None
    ) -> tuple[list[Candidate], str | None]:
        """What the backend offers, or else why it offers nothing."""
        try:
            if match.group.symbols and not self.backend.symbolic:
                raise Refusal(_FIXED_ONLY)
            family = match.family or self._families[0]
            variants = list(family.variants(match, self.target, calibration))
        except Refusal as refusal:
            if isinstance(refusal, OnlyNarrow):
                self._only_narrow.add(match)
            return [], str(refusal)
        except Undecided as doubt:
            return [], f"{_FIXED_ONLY} here: it needs to know {doubt}"
        except (UsageError, OSError):
            raise
        except Exception as error:
            return [], f"its backend failed on it: {type(error).__name__}: {first_line(error)}"
        found = [Candidate(self.backend, match, v) for v in variants if self._in_range(v)]
        if self.target.asynchronous and any(each.stops_early for each in found):
            return [], "it needs a kind of guard that only a CPU has"
        return list({c.identity: c for c in found}.values()), None

    def _in_range(self, variant: Variant) -> bool:
        """Measuring cannot tell: equal layers are measured once, and only some may overflow."""
        narrow = (name for name, form in variant.layouts.items() if Form(form).dtype == "float16")
        return all(self.graph.can_hold(name, "float16") for name in narrow)

    @cached_property
    def supported(self) -> frozenset[int]:
        """The nodes that it can run by themselves."""
        return frozenset(node.index for node in self.graph.nodes if self.exactly((node.index,)))

    @cached_property
    def applies(self) -> frozenset[int]:
        """The nodes on which untuned TVM makes way for it."""
        return self.supported

    @abstractmethod
    def exactly(self, indices: tuple[int, ...]) -> list[Match]:
        """The ways that it accepts just these nodes."""

    @abstractmethod
    def cover(self, allowed: Set[int]) -> list[Match]:
        """Its largest groups within `allowed`. They may overlap."""


class OperatorOffers(Offers):
    """From DPL patterns and fusion rules."""

    def __init__(self, backend: Backend, graph: Graph, target: Target, matcher: Matcher) -> None:
        super().__init__(backend, graph, target)
        self._written: dict[int, list[Match]] = defaultdict(list)
        self._chains: dict[int, list[list[Match]]] = {}
        self._rules = [
            (family, rule)
            for family in self._families
            for rule in family.rules
            if not rule.targets or target.name in rule.targets
        ]
        self._passed_over: dict[Match, None] = {}
        """The matches that a cover would have had, but for their having only narrow variants."""
        for family in self._families:
            found = [pair for pattern in family.patterns for pair in matcher.find(pattern)]
            found += [(match, match.group.cycle()) for match in family.matches(graph)]
            for match, reason in found:
                if reason:
                    self.refusals[match] = reason
                else:
                    self._written[match.group.indices[0]].append(replace(match, family=family))

    @cached_property
    def applies(self) -> frozenset[int]:
        """Also those that it takes only together, as a backend of one fused pattern does."""
        written = [match for matches in self._written.values() for match in matches]
        fused = (m for m in written if self.supported.isdisjoint(m.group.indices))
        return self.supported.union(*(m.group.indices for m in fused if self.candidates(m)))

    def exactly(self, indices: tuple[int, ...]) -> list[Match]:
        generated = (match for chain in self._generated(indices[0]) for match in chain)
        matches = (*self._written[indices[0]], *generated)
        found = [m for m in matches if m.group.indices == indices and self.candidates(m)]
        if found or len(indices) == 1:
            return found
        return [m for m in self.merged(self.cover(set(indices))) if m.group.indices == indices]

    def merged(self, matches: Sequence[Match]) -> list[Match]:
        """The backend's own merges of these matches, where they are legal."""
        legal = [match for family in self._families for match in self._merges(family, matches)]
        return self._accepted(legal, frozenset(range(len(self.graph.nodes))))

    def only_narrow(self) -> list[Match]:
        return list(self._passed_over)

    def _merges(self, family: Family, matches: Sequence[Match]) -> Iterator[Match]:
        for name, members in family.merges(matches):
            indices = [index for member in members for index in member.group.indices]
            group = Group(self.graph, tuple(sorted(indices)))
            match = Match(group, name, members=tuple(members), family=family)
            if len(set(indices)) < len(indices):
                self.refusals[match] = "its parts overlap"
            elif reason := match.group.cycle():
                self.refusals[match] = reason
            else:
                yield match

    def cover(self, allowed: Set[int]) -> list[Match]:
        found: list[Match] = []
        holders: dict[int, list[Match]] = defaultdict(list)
        for seed in sorted(allowed):
            found += self._accepted(self._written[seed], allowed)
            for chain in self._generated(seed):
                for match in reversed(chain):
                    members = match.group.members
                    if any(members < other.group.members for other in holders[seed]):
                        break  # it only splits a group that is one kernel already
                    if self._accepted([match], allowed):
                        found.append(match)
                        for index in members:
                            holders[index].append(match)
                        break
        return found

    def _accepted(self, matches: Iterable[Match], allowed: Set[int]) -> list[Match]:
        inside = [match for match in matches if match.group.members <= allowed]
        accepted = [match for match in inside if self.candidates(match)]
        self._passed_over |= {match: None for match in inside if match in self._only_narrow}
        return accepted

    def _generated(self, seed: int) -> list[list[Match]]:
        if seed not in self._chains:
            self._chains[seed] = [
                [replace(match, family=family) for match in generation.grow(self.graph, rule, seed)]
                for family, rule in self._rules
            ]
        return self._chains[seed]


class EngineOffers(Offers):
    """From the set of nodes that an engine supports."""

    def __init__(self, backend: Engine, graph: Graph, target: Target) -> None:
        super().__init__(backend, graph, target)
        self._taken, self._apart = set(), backend.apart(graph)
        groups = [Group(graph, (node.index,)) for node in graph.nodes]
        jobs = [functools.partial(backend.refuses, group.nodes[0], group) for group in groups]
        direct = ((index, job()) for index, job in enumerate(jobs))
        for index, reason in forked.run(jobs, 1, ASK_SECONDS) if backend.forkable else direct:
            if graph.nodes[index].random and not backend.replays:
                reason = "it cannot draw the reference's random numbers, so it cannot be checked"
            if graph.nodes[index].finds and not backend.finds_sizes:
                reason = "the size of its output is known only once it has run"
            if graph.nodes[index].source.domain in (RELAX_DOMAIN, OWN_DOMAIN):
                reason = "it has no ONNX form"
            if graph.nodes[index].symbols and not backend.symbolic:
                reason = _FIXED_ONLY
            if reason:
                self.refusals[self._match(groups[index])] = str(reason)
            else:
                self._taken.add(index)

    def exactly(self, indices: tuple[int, ...]) -> list[Match]:
        group = Group(self.graph, indices)
        nodes = self._joined(self._taken) if len(indices) > 1 else self._taken
        return self._accepted([group]) if group.members <= nodes and not group.cycle() else []

    def cover(self, allowed: Set[int]) -> list[Match]:
        return self._accepted(regions.largest(self.graph, self._joined(allowed)), allowed)

    def runs(self, allowed: Set[int]) -> list[Match]:
        return self._accepted(regions.runs(self.graph, self._joined(allowed)), allowed)

    def segments(self, allowed: Set[int], unbroken: Iterable[Group]) -> list[Match]:
        return self._accepted(regions.segments(self.graph, self._joined(allowed), unbroken))

    def _joined(self, allowed: Set[int]) -> Set[int]:
        return (self._taken & allowed) - self._apart

    def _accepted(self, groups: Iterable[Group], allowed: Set[int] = frozenset()) -> list[Match]:
        """With those of the `allowed` nodes that stay apart."""
        alone = (Group(self.graph, (at,)) for at in sorted(self._taken & allowed & self._apart))
        return [match for match in map(self._match, (*groups, *alone)) if self.candidates(match)]

    def _match(self, group: Group) -> Match:
        return Match(group, "model" if len(group.indices) == len(self.graph.nodes) else "region")
