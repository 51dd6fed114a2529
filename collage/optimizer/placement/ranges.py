"""Which placement serves which part of a model's ranges."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field

from collage.graph import sizes
from collage.graph.graph import Graph
from collage.optimizer.placement.placer import Placement
from collage.optimizer.placement.race import Racer
from collage.optimizer.placement.standalone import WORTH_SHIPPING

_WORTH_ITS_OWN = 1.05  # times the speed: another placement costs loading time, and maybe memory
_ROUNDS = 5


@dataclass(frozen=True)
class Span:
    placement: Placement
    least_work: int = 0
    """It serves the calls from this much work on, up to the next span's."""
    times: dict[int, float | None] = field(default_factory=dict)
    """Milliseconds at each of the measured points that it serves."""


def divide(graph: Graph, racer: Racer, winners: Sequence[Placement]) -> list[Span]:
    """One placement for all sizes, and another only where a point's own is clearly faster.

    `winners` has each point's own.
    """
    entrants, points, work = list(dict.fromkeys(winners)), range(len(winners)), graph.work
    if not any(symbol.given for symbol in graph.model.symbols):
        return [Span(winners[0], times={0: None})]
    races = [racer.race(entrants, point, _ROUNDS) for point in points]
    sound = [p for p in entrants if not any(race[p].fault for race in races)]
    if not sound:  # the final check finds the group at fault
        return [Span(winners[0], times=dict.fromkeys(points))]

    def overall(placement: Placement) -> float:
        ms = statistics.geometric_mean(race[placement].ms for race in races)
        return ms * WORTH_SHIPPING ** len(placement.libraries)

    common = min(sound, key=overall)
    spans: list[Span] = []
    below = 0
    for number in sorted(points, key=lambda number: sizes.at(work, number)):
        race, here = races[number], sizes.at(work, number)
        # One more library must earn its place in the whole module at this point alone.
        shipped = common.libraries.union(*(span.placement.libraries for span in spans))
        extra = {p: WORTH_SHIPPING ** (len(races) * len(p.libraries - shipped)) for p in sound}
        best = min(sound, key=lambda p: race[p].ms * extra[p])
        needed = max(_WORTH_ITS_OWN, extra[best])
        chosen = best if race[common].ms > needed * race[best].ms else common
        if not spans or (chosen != spans[-1].placement and here > below):
            spans.append(Span(chosen, math.isqrt(below * here) + 1 if spans else 0))
        spans[-1].times[number], below = race[spans[-1].placement].ms, here
    return spans


def serving(spans: Sequence[Span], point: int) -> Placement:
    return next(span.placement for span in spans if point in span.times)
