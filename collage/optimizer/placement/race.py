"""Racing placements as whole modules."""

import dataclasses
import functools
import statistics
from collections.abc import Iterable, Mapping, Sequence

from collage.optimizer.accuracy.checks import Checks, unlimited
from collage.optimizer.candidates.offers import Candidate
from collage.optimizer.lower.build import Builder
from collage.optimizer.lower.steps import Piece
from collage.optimizer.measure.batching import heats
from collage.optimizer.measure.isolation import TrialRunner, timeout
from collage.optimizer.measure.trials import TrialMaker
from collage.optimizer.placement.placer import Placement
from collage.runtime.jobs import Outcome, Trial
from collage.runtime.spec import Arrays
from collage.runtime.timing import turn_seconds
from collage.workers.process import WorkerError

_ROUNDS, _PROFILED_TURNS = 9, 3
_PROGRAMS_KEPT = 12


class Racer:
    def __init__(
        self,
        builder: Builder,
        maker: TrialMaker,
        runner: TrialRunner,
        checks: Checks,
        points: Sequence[Arrays],
    ) -> None:
        self._points = points
        self._maker, self._runner, self._checks = maker, runner, checks
        self._lowering = builder.lowering
        self.link = functools.lru_cache(_PROGRAMS_KEPT)(builder.model)
        self.history: list[list[dict[Placement, float]]] = [[] for _ in points]
        """By point, for the report: the milliseconds of those that finished each race."""

    def trial(self, placement: Placement, point: int = 0) -> Trial:
        check = self._checks.of(self._points[point])
        if placement.narrow:  # its error has been measured already
            check = unlimited(check)
        sizes = self._checks.sizes(check[0])
        return self._maker.of_model(self.link(placement.candidates), check, sizes)

    def race(
        self, placements: Iterable[Placement], point: int, rounds: int = _ROUNDS
    ) -> dict[Placement, Outcome]:
        """Each one's errors and, if they pass the checks, its times."""
        trials = {each: self.trial(each, point) for each in dict.fromkeys(placements)}
        seconds = turn_seconds(min(placement.predicted_ms for placement in trials))
        outcomes: dict[Placement, Outcome] = {}
        for heat in self._runner.race(trials, rounds if len(trials) > 1 else 1, seconds):
            outcomes.update(zip(heat, _on_one_scale(list(heat.values())), strict=True))
        if self._checks.widen(outcomes.values()):
            return self.race(trials, point, rounds)
        self.history[point].append({p: own.ms for p, own in outcomes.items() if not own.fault})
        return {placement: outcomes[placement] for placement in trials}

    def lead(self, proposed: Placement, leader: Placement, point: int) -> float:
        """How many times as fast as the leader it is in a race, or 0 if it fails."""
        outcomes = self.race([leader, proposed], point)
        rounds = zip(outcomes[leader].times_ms, outcomes[proposed].times_ms, strict=False)
        return statistics.median([theirs / ours for theirs, ours in rounds] or [0.0])

    def profile(
        self, placements: Mapping[Placement, Sequence[Piece]], point: int
    ) -> list[tuple[Piece, float]]:
        """Each piece's milliseconds in its place, for as many placements as fit in memory."""
        trials = next(heats({each: self.trial(each, point) for each in placements}))
        pieces = [placements[each] for each in trials]
        counts = [self._lowering.calls(own) for own in pieces]
        seconds = _PROFILED_TURNS * turn_seconds(next(iter(trials)).predicted_ms)
        job, patience = self._runner.bench.profile, timeout(trials.values(), _ROUNDS)
        times = self._runner.call(job, list(trials.values()), counts, seconds, timeout=patience)
        if isinstance(times, WorkerError):
            return []
        return [
            pair for each in zip(pieces, times, strict=True) for pair in zip(*each, strict=True)
        ]

    def shares_out(self, candidate: Candidate) -> bool:
        return self._lowering.shares_out(candidate)


def _on_one_scale(outcomes: list[Outcome]) -> list[Outcome]:
    """Take out what each round's noise did to all of its contestants alike."""
    rounds = max(len(outcome.times_ms) for outcome in outcomes)
    if not rounds:
        return outcomes
    full = [outcome for outcome in outcomes if len(outcome.times_ms) == rounds]
    pace = [statistics.fmean(o.times_ms[i] / o.ms for o in full) for i in range(rounds)]
    return [
        dataclasses.replace(o, times_ms=[ms / p for ms, p in zip(o.times_ms, pace, strict=False)])
        for o in outcomes
    ]
