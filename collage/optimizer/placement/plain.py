"""The plain path: a placement that assumes nothing, for the calls that fail a guard."""

from collections.abc import Sequence

from collage.backends.api import Engine
from collage.backends.registry import UNTUNED
from collage.optimizer.candidates.offers import Candidate
from collage.optimizer.placement.placer import Placement, Placer
from collage.optimizer.placement.search.problem import NoCoverError


def place(placer: Placer, placements: Sequence[Placement]) -> Placement | None:
    """On the backends that these need anyway, and untuned TVM. None if those cannot do it.

    Few calls take it, so little is measured for it: one new variant of a group at a time.
    """
    catalog = placer.catalog
    used = {candidate for placement in placements for candidate in placement.candidates}
    backends = {UNTUNED, *(candidate.backend.name for candidate in used)}
    everything = frozenset(range(len(catalog.graph.nodes)))
    offered = dict.fromkeys(c for c in placements[0].candidates if _is_plain(c))

    def more(nodes: frozenset[int]) -> bool:
        """Offer something else for these nodes: the best of what is listed, or smaller groups."""
        for smaller in (False, True):
            for name in backends if smaller else ():
                offers = catalog.offers[name]
                alone = (match for node in nodes for match in offers.exactly((node,)))
                catalog.add(name, [*offers.cover(nodes), *alone])
            left = [c for c in catalog.wide if c not in offered and _is_plain(c)]
            left = [c for c in left if c.backend.name in backends and c.group.members & nodes]
            if catalog.target.asynchronous:  # where an engine is slow to build, for each layer
                left = [c for c in left if not isinstance(c.backend, Engine)] or left * smaller
            known = [c for c in left if placer.measurer.known(c)]
            own = [c for c in left if c.backend.name != UNTUNED and c.group.members <= nodes]
            firsts = {_place(c): c for c in reversed(own or left)}
            measured = set(map(_place, known))
            if new := known + [c for key, c in firsts.items() if key not in measured]:
                offered.update(dict.fromkeys(new))
                placer.passed_over.difference_update(new)
                return True
        return False

    more(everything.difference(*(candidate.group.indices for candidate in offered)))
    while True:
        try:
            return placer.solve(list(offered), guards=False)
        except NoCoverError as stuck:
            if not more(frozenset(placer.orphans(list(offered)) | {stuck.node})):
                return None


def _place(candidate: Candidate) -> tuple[object, ...]:
    """Equal for the variants of which one is enough."""
    return candidate.backend.name, candidate.group, *candidate.layouts


def _is_plain(candidate: Candidate) -> bool:
    return not (candidate.guarded or candidate.precision)
