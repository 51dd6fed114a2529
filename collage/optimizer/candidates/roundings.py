"""Where narrow candidates round, and how."""

from collections.abc import Iterable
from dataclasses import dataclass

from collage.backends.api import Narrow
from collage.optimizer.candidates.offers import Candidate


@dataclass(frozen=True)
class Rounding:
    """One backend's way to round at one site. Candidates that share it err alike there."""

    site: tuple[int, ...]
    """One node, if the backend can emulate it, or else a whole group's."""
    backend: str
    narrow: Narrow


def roundings(candidates: Iterable[Candidate]) -> frozenset[Rounding]:
    return frozenset(
        Rounding(site, candidate.backend.name, narrow)
        for candidate in candidates
        if (narrow := candidate.variant.narrow)
        for site in _sites(candidate, narrow)
    )


def _sites(candidate: Candidate, narrow: Narrow) -> list[tuple[int, ...]]:
    if narrow.emulations:
        return [(index,) for index in narrow.emulations]
    return [candidate.group.indices]
