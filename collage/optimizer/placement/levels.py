"""Both levels of search, at one size: by the costs of the parts, then by racing whole modules."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from collage.backends.api import Backend, Engine
from collage.errors import ModelError
from collage.optimizer.candidates.catalog import Catalog
from collage.optimizer.candidates.offers import Candidate
from collage.optimizer.placement import replay, shortlist
from collage.optimizer.placement.placer import Placement, Placer
from collage.optimizer.placement.precision import PrecisionPlacer
from collage.optimizer.placement.race import Racer
from collage.optimizer.placement.refine import refine
from collage.optimizer.placement.search.evolution import INTERRUPTED
from collage.optimizer.placement.search.problem import NoCoverError
from collage.optimizer.placement.standalone import WORTH_SHIPPING, with_fewer_libraries
from collage.runtime.jobs import Outcome
from collage.settings.options import Options
from collage.workers.progress import Progress

_COMPETITIVE = 1.3  # times the best
_WORTH_A_LONG_RACE = 1.2  # times the best, for a model with too many candidates to measure all
_SLOW_TO_LOAD, _SLOW_TO_RUN_MS = 256 << 20, 100.0  # a race leaves these out, if far behind
_WORTH_ITS_ERROR = 1.02  # times the speed of float32


@dataclass(eq=False)
class Search:
    """It holds the best placement so far at every moment, so an interrupt loses nothing."""

    point: int
    catalog: Catalog
    placer: Placer
    racer: Racer
    options: Options
    progress: Progress
    replayed: Sequence[Candidate] | None = None
    """The candidates of a placement that the user has given."""
    precision: PrecisionPlacer | None = None
    """Only under an error budget."""
    contenders: frozenset[str] = frozenset()
    """Backends that race alone, however far behind their costs are."""
    sparing: bool = False
    """Whether few calls will take this graph, so that any placement on kernels will do."""
    winner: Placement | None = field(default=None, init=False)
    baselines: dict[str, float] = field(default_factory=dict, init=False)
    """The whole model's milliseconds on each backend alone."""
    far_behind: dict[str, float] = field(default_factory=dict, init=False)
    """The same by its costs, for each backend that was not worth a race."""
    course: dict[str, Any] = field(default_factory=dict, init=False)
    """How the search went, for the report."""
    _shortlist: shortlist.Shortlist | None = field(default=None, init=False)

    @property
    def sizes(self) -> dict[str, int]:
        return {s.name: s.points[self.point] for s in self.catalog.graph.model.symbols if s.given}

    def run(self) -> None:
        thorough = self.options.search == "evolution" or self.replayed is not None
        if self.sparing and self._place_sparingly():
            return
        if not thorough and shortlist.applies(self.catalog):
            self._shortlist = shortlist.Shortlist(self.placer, self.point)
            self._shortlist.run()
        first = self.place()
        narrow = self._narrow(first)
        self.winner = narrow[0] if narrow else first
        free = self.replayed is None and not self.catalog.pins
        for checked in (False, True):  # a rival is tried on hard values only once one has won
            others, baselines = self._rivals(first, checked) if free else ([], {})
            self.progress.doing("Racing whole modules")
            outcomes = self.racer.race([*narrow, first, *others, *baselines.values()], self.point)
            leads = self._costs_decide() and not outcomes[self.winner].fault
            ranked = [self.winner] if leads else _competitive(outcomes, self.placer)
            if not ranked or self.placer.holds(ranked[0]):
                break
        self.baselines = {n: outcomes[p].ms for n, p in baselines.items() if not outcomes[p].fault}
        if not outcomes[first].fault and first.predicted_ms:
            scale = outcomes[first].ms / first.predicted_ms
            self.far_behind = {name: ms * scale for name, ms in self.far_behind.items()}
        if not ranked:
            return  # the final check finds the group at fault
        self.winner, self.course["winner_ms"] = ranked[0], outcomes[ranked[0]].ms
        if self.options.search != "op" and self.replayed is None:
            self._refine(ranked)
        if self.replayed is None and not self._costs_decide():
            fits = self.precision.fits if self.precision else lambda _: True
            parts = self.placer, self.racer, self.point, self.winner, fits
            self.winner, speed = with_fewer_libraries(*parts)
            self.course["winner_ms"] /= speed

    def _place_sparingly(self) -> bool:
        """With one candidate measured for each group. Says whether that gave a placement."""
        placer, firsts = self.placer, shortlist.firsts(self.catalog)
        placer.passed_over = set(self.catalog.wide).difference(firsts)
        try:
            self.winner = placer.place_sparingly(checked=True)
        except (ModelError, NoCoverError):
            placer.passed_over = set()
            return False
        self.course = {"level": "op", "winner_ms": None}
        return True

    def place(self) -> Placement:
        """The first level alone: the cheapest placement by its parts."""
        if self.replayed is None:
            winner = self.placer.place(self.catalog.lineup.chosen, last_resort=True)
        else:
            winner = replay.place(self.placer, self.replayed)
        self.winner, self.course = winner, {"level": "op", "winner_ms": None}
        return winner

    def _narrow(self, wide: Placement) -> list[Placement]:
        """Placements that spend the error budget, if there is one. The cheapest is first."""
        if self.precision is None or self.replayed is not None:
            return []
        return self.precision.place(self.placer, wide)

    def _rivals(
        self, first: Placement, checked: bool
    ) -> tuple[list[Placement], dict[str, Placement]]:
        """Other placements that are worth a race, and the whole model on each backend alone."""
        lineup, placer, rivals, baselines = self.catalog.lineup, self.placer, [], {}
        self.far_behind = {}
        # Engines' and kernels' costs err differently, so one that spares the engines races too.
        operators = [n for n in lineup.chosen if not isinstance(lineup.backends[n], Engine)]
        with contextlib.suppress(NoCoverError):
            rivals += [placer.place_sparingly(checked)] if operators else []
        heavy = sum(array.nbytes for array in placer.graph.constants.values()) > _SLOW_TO_LOAD
        hopeless = 2 * first.predicted_ms if heavy else 5 * first.predicted_ms + _SLOW_TO_RUN_MS
        offering = {candidate.backend.name for candidate in self.catalog.wide}
        for name in (name for name in lineup.chosen if name in offering or not self._shortlist):
            likely = self._shortlist.alone_ms(name) if self._shortlist else 0.0
            if likely > _WORTH_A_LONG_RACE * first.predicted_ms and name not in self.contenders:
                self.far_behind[name] = likely
                continue
            with contextlib.suppress(ModelError):  # it cannot run the model, even with untuned TVM
                baselines[name] = placer.place_greedily(name, checked)
                alone = placer.place([name], checked=checked)
                if alone.predicted_ms > hopeless and name not in self.contenders:
                    self.far_behind[name] = baselines.pop(name).predicted_ms
                if alone.predicted_ms <= _COMPETITIVE * first.predicted_ms:
                    rivals.append(alone)
        return rivals, baselines

    def _costs_decide(self) -> bool:
        """Whether a backend has costs of its own, which no race may overrule."""
        backends = self.catalog.lineup.backends.values()
        return self.options.search == "op" and any(
            type(backend).cost is not Backend.cost for backend in backends
        )

    def _refine(self, ranked: list[Placement]) -> None:
        self.progress.doing(
            f"Refining for up to {self.options.time_budget:g} s; Ctrl-C keeps the best"
        )
        self.winner, course = refine(self.placer, self.racer, self.point, ranked, self.options)
        gain = course["generations"][-1]["gain"] if course["generations"] else 1.0
        if self.precision and not self.precision.fits(self.winner):  # errors can cancel
            self.winner, gain = ranked[0], 1.0
        ms = self.course["winner_ms"] / gain
        self.course = {"level": self.options.search, **course, "winner_ms": ms}
        if course["stopped"] == INTERRUPTED:
            raise KeyboardInterrupt  # it is meant for the other sizes too


def _competitive(outcomes: dict[Placement, Outcome], placer: Placer) -> list[Placement]:
    """Those that are right and not far behind, fastest first."""
    times = {
        p: outcome.ms * _WORTH_ITS_ERROR**p.narrow * WORTH_SHIPPING ** len(p.libraries)
        + placer.copying_ms(p.candidates)
        for p, outcome in outcomes.items()
        if not outcome.fault
    }
    limit = _COMPETITIVE * min(times.values(), default=0.0)
    return sorted((p for p in times if times[p] <= limit), key=times.__getitem__)
