"""What a backend can have measured while it prepares."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from collage.backends.api import Backend, Match, Variant
from collage.cache import Cache, Cost
from collage.graph.group import Group
from collage.optimizer.accuracy.reference import Reference
from collage.optimizer.candidates.catalog import Catalog
from collage.optimizer.candidates.offers import Candidate
from collage.optimizer.lower.build import Builder, BuildError
from collage.optimizer.measure.isolation import TrialRunner
from collage.optimizer.measure.measurer import Measurer
from collage.optimizer.measure.trials import TrialMaker
from collage.runtime.compare import Tolerance
from collage.runtime.spec import Arrays
from collage.workers.process import JobRunner
from collage.workers.progress import Progress


@dataclass(eq=False)
class BackendMeasurer:
    """The `MeasurerView` that `Backend.prepare` is given."""

    cache: Cache
    worker: JobRunner
    progress: Progress
    _catalog: Catalog
    _measurer: Measurer
    _builder: Builder
    _runner: TrialRunner
    _reference: Reference
    _tolerance: Tolerance
    _last: dict[Group, tuple[Arrays, dict[Any, Any]]] = field(default_factory=dict, init=False)
    """The values at the last group's edges. A tuner asks about one group many times over."""

    def best_ms(self, backend: str, matches: Sequence[Match]) -> list[float | None]:
        offered = [self._catalog.offers[backend].candidates(match) for match in matches]
        self._measurer.measure(candidate for each in offered for candidate in each)
        times = ([self._measurer.cost(candidate).ms for candidate in each] for each in offered)
        return [min((ms for ms in each if ms is not None), default=None) for each in times]

    def compare(self, backend: Backend, match: Match, variants: Sequence[Variant]) -> list[Cost]:
        self.cache.new_edition()
        pieces = [Candidate(backend, match, variant) for variant in variants]
        folder, costs, trials = self._builder.folder, {}, {}
        # A cache of their own, so that the losers' kernels do not fill the user's.
        with contextlib.closing(Cache(folder / "compared")) as scratch:
            builder = Builder(self._builder.lowering, scratch, folder)
            maker = TrialMaker(builder, self._reference, self._tolerance)
            builder.compile(pieces)
            if pieces and match.group not in self._last:
                self._last = {match.group: (maker.values(self._measurer.sample, pieces), {})}
            for piece in pieces:
                try:
                    trials[piece] = maker.of_piece(piece, *self._last[match.group])
                except BuildError as error:
                    costs[piece] = Cost(fault=str(error))
        for outcomes in self._runner.measure([trials]):
            costs |= {p: Cost(None if o.fault else o.ms, o.fault) for p, o in outcomes.items()}
        return [costs[piece] for piece in pieces]
