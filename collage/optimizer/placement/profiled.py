"""The second level: timing steps in their places in the model, and placing by those times.

A group that is timed alone does not find what the step before it left in the caches, or on which
core. One run of a module times all its steps, so a few modules try a runner-up at every group.
"""

import statistics
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from collage.optimizer.candidates.offers import Candidate
from collage.optimizer.lower.steps import Piece
from collage.optimizer.placement.placer import Placement, Placer
from collage.optimizer.placement.race import Racer
from collage.optimizer.placement.search.evolution import INTERRUPTED

_RUNNERS_UP = 2
_CLOSE = 1.12  # times a group's cost alone, within which another may be faster in its place
_LEAST_GAIN = 1.01  # by the costs, and then in a race
_SMALL_MS, _SMALL_SHARE, _SMALL_KINDS = 0.01, 0.03, 8
"""Steps under this long are tried on one thread, if they take that much of the model's time."""


def refine(
    placer: Placer,
    racer: Racer,
    point: int,
    leader: Placement,
    offered: list[Candidate],
    limit: float,
) -> tuple[Placement, dict[str, Any]]:
    """The best placement, and how the search went. No timing is begun after `limit` seconds."""
    start, best = time.monotonic(), leader
    course: dict[str, Any] = {"generations": [], "stopped": "the time budget ran out"}
    if len(leader.candidates) < 2:
        return leader, course | {"stopped": "it has no steps to time apart"}
    try:
        if limit > 0:
            serial = _on_one_thread(placer, racer, leader)
            offered = [*offered, *serial.values()]
            placer.catalog.candidates += serial.values()
            rivals = [
                _swapped(leader, each) for each in (*_runners_up(placer, leader, offered), serial)
            ]
            entrants = list(dict.fromkeys([leader, *rivals]))
            if times := racer.profile({p: placer.pieces(p) for p in entrants}, point):
                _revise(placer, leader, times, offered)
            best = leader = placer.priced(leader)
        if time.monotonic() - start < limit:
            proposed, gain = placer.solve(offered), 1.0
            course["stopped"] = "no other placement was faster with its steps timed in place"
            if proposed.predicted_ms * _LEAST_GAIN < leader.predicted_ms:
                gain = racer.lead(proposed, leader, point)
                if gain > _LEAST_GAIN:
                    best, course["stopped"] = proposed, "the faster placement also won a race"
            figures = {"seconds": time.monotonic() - start, "tried": len(entrants) - 1}
            course["generations"] = [figures | {"gain": gain if best is proposed else 1.0}]
    except KeyboardInterrupt:
        course["stopped"] = INTERRUPTED
    return best, course


def _ms(placer: Placer, piece: Piece) -> float:
    cost = placer.cost(piece)
    return float("inf") if cost is None or cost.ms is None else cost.ms


def _runners_up(
    placer: Placer, leader: Placement, offered: Iterable[Candidate]
) -> list[dict[Candidate, Candidate]]:
    """For each chosen candidate that has them: the next cheapest that fits its place, and so on."""
    fitting = defaultdict(list)
    for candidate in sorted(offered, key=lambda each: _ms(placer, each)):
        if not candidate.variant.one_thread:
            fitting[candidate.group, candidate.inputs, candidate.outputs].append(candidate)
    swaps: list[dict[Candidate, Candidate]] = [{} for _ in range(_RUNNERS_UP)]
    for chosen in leader.candidates:
        others = (
            c for c in fitting[chosen.group, chosen.inputs, chosen.outputs] if c is not chosen
        )
        close = (c for c in others if _ms(placer, c) <= _CLOSE * _ms(placer, chosen))
        # Another library's threads would change what every step of the module costs.
        for swap, other in zip(
            swaps, (c for c in close if c.backend is chosen.backend), strict=False
        ):
            swap[chosen] = other
    return swaps


def _on_one_thread(placer: Placer, racer: Racer, leader: Placement) -> dict[Candidate, Candidate]:
    """For the small steps that take the most time together: the same kernel with no helpers."""
    kinds = defaultdict(list)
    for chosen in leader.candidates:
        small = _ms(placer, chosen) < _SMALL_MS and not chosen.variant.one_thread
        if small and racer.shares_out(chosen):
            kinds[chosen.identity].append(chosen)

    def total(alike: Iterable[Candidate]) -> float:
        return sum(_ms(placer, each) for each in alike)

    tried = [c for alike in sorted(kinds.values(), key=total)[-_SMALL_KINDS:] for c in alike]
    if total(tried) <= _SMALL_SHARE * leader.predicted_ms:
        return {}
    serial = {chosen: chosen.on_one_thread() for chosen in tried}
    placer.measurer.measure(serial.values(), beside=tried)
    return {c: own for c, own in serial.items() if _ms(placer, own) < float("inf")}


def _swapped(leader: Placement, swaps: dict[Candidate, Candidate]) -> Placement:
    return replace(leader, candidates=tuple(swaps.get(each, each) for each in leader.candidates))


def _revise(
    placer: Placer,
    leader: Placement,
    times: Sequence[tuple[Piece, float]],
    offered: list[Candidate],
) -> None:
    """A piece that was not timed in place changes as much as the leader's did on its nodes."""
    symbol, samples = placer.measurer.symbol, defaultdict(list)
    for piece, ms in times:
        samples[symbol(piece)].append(ms)
    timed = {name: statistics.fmean(each) for name, each in samples.items()}

    def change(pieces: Iterable[Piece]) -> float:
        pairs = [(timed[symbol(p)], placer.measurer.measured_ms(p)) for p in pieces]
        before = sum(ms for _, ms in pairs)
        return sum(ms for ms, _ in pairs) / before if before else 1.0

    owners = {index: c for c in leader.candidates for index in c.group.indices}
    changes = {
        symbol(c): change({owners[index] for index in c.group.indices})
        for c in offered
        if symbol(c) not in timed
    }
    placer.measurer.revise(timed, changes, change(placer.pieces(leader)))
