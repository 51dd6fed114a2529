"""The second level of search, on real modules."""

from collections.abc import Sequence
from typing import Any

from collage.optimizer.candidates.offers import Candidate
from collage.optimizer.candidates.roundings import roundings
from collage.optimizer.measure.batching import fit_together
from collage.optimizer.placement import profiled
from collage.optimizer.placement.placer import Placement, Placer
from collage.optimizer.placement.race import Racer
from collage.optimizer.placement.search.evolution import Cover, Evolution
from collage.settings.options import Options

_ROUNDS = 8


def refine(
    placer: Placer, racer: Racer, point: int, ranked: Sequence[Placement], options: Options
) -> tuple[Placement, dict[str, Any]]:
    """The best placement, starting from these with the fastest first, and how the search went.

    It rounds nowhere but where the first does.
    """
    own = roundings(ranked[0].candidates)
    ranked = [p for p in ranked if roundings(p.candidates) <= own and placer.holds(p)]
    narrow = [c for c in placer.catalog.candidates if c.precision and roundings([c]) <= own]
    offered = placer.neighbourhood(ranked) + narrow
    if not placer.copying_ms(ranked[0].candidates):  # no race shows what a stream would lose
        ranked = [placement for placement in ranked if not placer.copying_ms(placement.candidates)]
        offered = [candidate for candidate in offered if not placer.copying_ms([candidate])]
    if options.search == "evolution":
        return _evolve(placer, racer, point, ranked, offered, options)
    return profiled.refine(placer, racer, point, ranked[0], offered, options.time_budget)


def _evolve(
    placer: Placer,
    racer: Racer,
    point: int,
    ranked: Sequence[Placement],
    offered: list[Candidate],
    options: Options,
) -> tuple[Placement, dict[str, Any]]:
    problem, usable = placer.problem(offered)
    numbers = {candidate: index for index, candidate in enumerate(usable)}
    known = {
        tuple(numbers[candidate] for candidate in placement.candidates): placement
        for placement in ranked
    }

    def placement_of(cover: Cover) -> Placement:
        chosen = tuple(usable[index] for index in cover)
        return known.get(cover) or Placement(chosen, problem.total(cover), ranked[0].exact)

    def race(covers: list[Cover]) -> list[list[float]]:
        placements = [placement_of(cover) for cover in covers]
        outcomes = racer.race(filter(placer.holds, placements), point, _ROUNDS)
        return [outcomes[each].times_ms if each in outcomes else [] for each in placements]

    if not fit_together([racer.trial(ranked[0], point)] * 2):
        return ranked[0], {"generations": [], "stopped": "two modules this large are never raced"}
    kinds = [placer.kind(candidate) for candidate in usable]
    evolution = Evolution(problem, kinds, race, options.seed)
    best = evolution.run(list(known), options.time_budget)
    return placement_of(best), {"generations": evolution.history, "stopped": evolution.stopped}
