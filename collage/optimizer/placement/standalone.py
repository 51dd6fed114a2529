"""Preferring a module that stands alone, since its user must ship each library that it calls."""

import contextlib
from collections.abc import Callable

from collage.optimizer.candidates.roundings import roundings
from collage.optimizer.placement.placer import Placement, Placer, is_library
from collage.optimizer.placement.race import Racer
from collage.optimizer.placement.search.problem import NoCoverError

WORTH_SHIPPING = 1.03
"""How many times as fast an engine or a library must make the whole module."""
_WORTH_A_RACE = 1.12  # times the cost with the library


def with_fewer_libraries(
    placer: Placer, racer: Racer, point: int, best: Placement, fits: Callable[[Placement], bool]
) -> tuple[Placement, float]:
    """Less each library that does not earn its place, and how many times as fast that is.

    Only candidates that have been measured take a library's place, and none rounds anywhere new.
    """
    speed = 1.0
    for name in sorted(best.libraries):
        if name not in best.libraries:
            continue
        own, allowed = roundings(best.candidates), best.libraries - {name}
        narrow = [c for c in placer.catalog.candidates if c.precision and roundings([c]) <= own]
        every = (*placer.neighbourhood([best]), *narrow)
        offered = [c for c in every if not is_library(c) or c.backend.name in allowed]
        with contextlib.suppress(NoCoverError):
            other = placer.solve(offered)
            close = other.predicted_ms <= _WORTH_A_RACE * placer.priced(best).predicted_ms
            copies = placer.copying_ms(other.candidates) > placer.copying_ms(best.candidates)
            if close and not copies and fits(other):
                if (ratio := racer.lead(other, best, point)) * WORTH_SHIPPING > 1:
                    best, speed = other, speed * ratio
    return best, speed
