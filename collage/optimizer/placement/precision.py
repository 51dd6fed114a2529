"""Placing precision: the fastest placement whose measured error fits the budget."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from collage.backends.api import Engine
from collage.backends.registry import UNTUNED
from collage.optimizer.accuracy.budget import Budget, Error
from collage.optimizer.candidates.offers import Candidate
from collage.optimizer.measure.layer_errors import LayerErrors
from collage.optimizer.measure.model_errors import ModelErrors
from collage.optimizer.placement.placer import Placement, Placer
from collage.optimizer.placement.search.tradeoff import Point, Tradeoff
from collage.workers.progress import Progress

_PAYS = 0.97  # of the time in float32: less of a gain may be noise, and is not worth any error
_MEASUREMENTS, _MORE_IF_NONE_FITS = 5, 5
_MOST_FAILURES = 4
_NEAR_ENOUGH = 0.95  # of the budget
_WORTH_ANOTHER = 0.997  # of the time of the best that fits
_COMPETITIVE = 1.3
_CURVE_POINTS = 8
_LEAST_ERROR = 1e-12


@dataclass(frozen=True)
class Proposal:
    placement: Placement
    predicted: float
    """Its error by the sum of its groups' squares."""


class PrecisionPlacer:
    """Squares only propose. The whole model's error on the user's calls decides."""

    def __init__(
        self, budget: Budget, layers: LayerErrors, whole: ModelErrors, progress: Progress
    ) -> None:
        self.layers, self.whole, self._progress = layers, whole, progress
        self.limit = budget.max_error
        """What a placement's cautious error must be within."""
        self._failures = 0
        self._scale = 1.0
        """The latest measured error over its prediction."""
        self._tradeoffs: dict[Placer, tuple[Tradeoff, list[Candidate]]] = {}
        self._tried: dict[Placer, list[Proposal]] = {}

    def fits(self, placement: Placement) -> bool:
        return not placement.narrow or self.whole.error(placement.candidates).cautious <= self.limit

    def tighten(self, limit: float) -> None:
        """After a module has failed on the held-out calls. In the end nothing narrow fits."""
        self._failures += 1
        self.limit = limit if limit > 0 and self._failures < _MOST_FAILURES else -1.0

    def place(self, placer: Placer, wide: Placement) -> list[Placement]:
        """Narrow placements that fit, and are worth a race. The cheapest is first."""
        offered = placer.neighbourhood([wide])
        narrow = self._paying(placer, offered)
        self.layers.measure(narrow)
        narrow = [c for c in narrow if self.layers.error(c) is not None]
        self._tried[placer] = []
        self._tradeoffs.pop(placer, None)
        if not narrow or self.limit < 0 or not (best := self._search(placer, offered + narrow)):
            return []
        found = [best]
        # Backends' costs err differently, so the best on its main backend of kernels races too.
        used = Counter(c.backend.name for c in best.candidates if not isinstance(c.backend, Engine))
        if not used:
            used = Counter(c.backend.name for c in narrow if not isinstance(c.backend, Engine))
        alone = {UNTUNED, *(name for name, _ in used.most_common(1))}
        own = [c for c in narrow if c.backend.name in alone]
        if own and any(c.backend.name not in alone for c in best.candidates):
            kept = [c for c in offered if c.backend.name in alone or c in wide.candidates]
            found += filter(None, [self._search(placer, kept + own)])
        for candidate in narrow:
            if len(candidate.group.indices) == len(placer.graph.nodes):
                whole = placer.solve([candidate])
                if whole.predicted_ms <= _COMPETITIVE * best.predicted_ms and self.fits(whole):
                    found.append(whole)
        return list(dict.fromkeys(found))

    def curve(self, placer: Placer, winner: Placement) -> list[tuple[Placement, Error, bool]]:
        """Placements from float32 to the fastest, each with its error, and whether it was measured.

        Any other's is its prediction, scaled as that of the nearest one that was.
        """
        proposals = [*self._tried.get(placer, ()), Proposal(winner, self._predicted(winner))]
        self.whole.error(winner.candidates)  # a replayed one has not been measured yet
        scales = [
            (proposal.predicted, error)
            for proposal in proposals
            if (error := self.whole.known(proposal.placement.candidates))
            if proposal.predicted and error.mean < math.inf
        ]
        if placer in self._tradeoffs:
            tradeoff, usable = self._tradeoffs[placer]
            proposals += [_proposal(point, usable) for point in tradeoff.curve(_CURVE_POINTS)]
        found = {}
        for proposal in proposals:
            placement, own = proposal.placement, proposal.predicted
            if error := self.whole.known(placement.candidates):
                found[placement] = error, True
            elif scales:
                near, error = min(scales, key=lambda scale: abs(math.log(scale[0] / own)))
                found[placement] = (
                    Error(error.mean * own / near, error.cautious * own / near),
                    False,
                )
        return [(placement, *known) for placement, known in found.items()]

    def _predicted(self, placement: Placement) -> float:
        return math.hypot(*map(self._error, placement.candidates))

    def _error(self, candidate: Candidate) -> float:
        """Never 0 for a narrow one, since its error has been seen on only a few calls."""
        return (
            max(self.layers.error(candidate) or 0.0, _LEAST_ERROR) if candidate.precision else 0.0
        )

    def _paying(self, placer: Placer, wide: Sequence[Candidate]) -> list[Candidate]:
        """The narrow candidates that work, less those that are no faster than a wide one."""
        narrow = [c for c in placer.catalog.candidates if c.precision]

        def ms(candidate: Candidate) -> float:
            cost = placer.cost(candidate)
            return math.inf if cost is None or cost.ms is None else cost.ms

        working = sorted((c for c in wide if ms(c) < math.inf), key=ms, reverse=True)
        placer.measurer.measure(narrow, beside=working)  # the last for each group counts
        least: dict[object, float] = {}
        for candidate in wide:
            key = candidate.group, candidate.inputs, candidate.outputs
            least[key] = min(least.get(key, math.inf), ms(candidate))
        return [
            c for c in narrow if ms(c) < _PAYS * least.get((c.group, c.inputs, c.outputs), math.inf)
        ]

    def _search(self, placer: Placer, offered: Sequence[Candidate]) -> Placement | None:
        """Bisect on the predicted error, stepping by the ratio of the measured one to it."""
        tradeoff, usable = self._tradeoff(placer, offered)
        best: Placement | None = None
        low, high, target = 0.0, math.inf, self.limit / self._scale
        for step in range(_MEASUREMENTS + _MORE_IF_NONE_FITS):
            proposal = _proposal(tradeoff.within(target), usable)
            while not placer.holds(proposal.placement):
                tradeoff, usable = self._tradeoff(placer, offered, again=True)
                proposal = _proposal(tradeoff.within(target), usable)
            placement, predicted = proposal.placement, proposal.predicted
            stuck = (
                placement.predicted_ms > _WORTH_ANOTHER * best.predicted_ms
                if best
                else not predicted
            )
            if stuck and step == 0:  # the prediction may be too gloomy, or in other units
                target = min((p.error for p in tradeoff.curve(_CURVE_POINTS)[1:]), default=0.0)
                continue
            if stuck:
                break
            error = self.whole.error(placement.candidates)
            self._tried[placer].append(proposal)
            self._progress.doing(f"Error {error.mean:.3g} at about {placement.predicted_ms:.3g} ms")
            if 0 < error.cautious < math.inf:
                self._scale = error.cautious / predicted
            if error.cautious <= self.limit:
                best, low = placement, predicted
            else:
                high = predicted
            near = _NEAR_ENOUGH * self.limit < error.cautious <= self.limit
            if near or (best and step + 1 >= _MEASUREMENTS):
                break
            aim = self.limit * (1 + _NEAR_ENOUGH) / 2
            target = predicted * aim / error.cautious if error.cautious > 0 else math.inf
            if not low and target:  # the longer that nothing fits, the larger the steps
                target = min(target, high * _NEAR_ENOUGH ** (step**2))
            elif not low < target < high and high < math.inf:
                target = _halfway(tradeoff, low, high)
        return best

    def _tradeoff(
        self, placer: Placer, offered: Sequence[Candidate], again: bool = False
    ) -> tuple[Tradeoff, list[Candidate]]:
        """The first, which has every backend, is kept for the curve."""
        problem, usable = placer.problem(offered)
        found = Tradeoff(problem, list(map(self._error, usable))), usable
        if placer not in self._tradeoffs or (again and not self._tried[placer]):
            self._tradeoffs[placer] = found
        return found


def _halfway(tradeoff: Tradeoff, low: float, high: float) -> float:
    """A predicted error between two, for when measured errors are not in step with predictions."""
    inside = [point.error for point in tradeoff.curve(_CURVE_POINTS) if low < point.error < high]
    return inside[len(inside) // 2] if inside else math.sqrt(low * high)


def _proposal(point: Point, usable: Sequence[Candidate]) -> Proposal:
    chosen = tuple(usable[index] for index in point.chosen)
    return Proposal(Placement(chosen, point.cost, point.exact), point.error)
