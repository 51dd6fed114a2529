"""What an unmeasured candidate is likely to cost, from how its like did on similar groups."""

import math
import re
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from statistics import NormalDist

_USUAL, _USUAL_WEIGHT = 0.06, 0.15
"""With no evidence, a later variant is this much slower than the first, as a logarithm."""
_NOISE, _DOUBT = 0.05, 0.2  # of that logarithm: with plenty of evidence, and further with none
_HOPELESS = math.log(4)


@dataclass(frozen=True)
class Entry:
    """A candidate, as far as it can be likened to those for other groups."""

    backend: str
    variant: str
    rank: int
    """Its place among its backend's variants for the group."""
    operator: str
    """The group's heaviest."""
    against: str
    """The variant that was measured first for the group."""
    shape: tuple[float, ...]
    """Logarithms of the group's sizes."""

    @cached_property
    def method(self) -> tuple[str, ...]:
        return _words(self.variant)

    @cached_property
    def rival(self) -> tuple[str, ...]:
        return _words(self.against)

    @property
    def kind(self) -> tuple[object, ...]:
        """Equal for those that tell of each other."""
        return self.backend, self.operator, self.method, self.rival


def _words(variant: str) -> tuple[str, ...]:
    """A variant's name less its sizes: "winograd" of "winograd 4, 6x64 by 17"."""
    return tuple(re.findall(r"[a-z]{3,}\d*|bf16", variant))


class Outlook:
    def __init__(self) -> None:
        self._seen: dict[object, list[tuple[Entry, float]]] = defaultdict(list)
        self._hopeless: dict[object, list[tuple[Entry, float]]] = defaultdict(list)

    def add(self, entry: Entry, ratio: float) -> None:
        """`ratio` is its cost over that of the first that was measured for its group."""
        self._seen[entry.kind].append(pair := (entry, math.log(ratio)))
        if pair[1] > _HOPELESS:
            self._hopeless[entry.kind[:-1]].append(pair)

    def knows(self, entry: Entry) -> bool:
        return bool(self._evidence(entry))

    def ratio(self, entry: Entry) -> float:
        """The likeliest, which is 1 if nothing like it has been measured."""
        evidence = self._evidence(entry)
        weight = sum(w for w, _ in evidence)
        return math.exp(sum(w * log for w, log in evidence) / weight) if weight else 1.0

    def gain(self, entry: Entry, to_beat: float) -> float:
        """By how much its ratio is expected to fall below `to_beat`, counting a miss as 0."""
        evidence = [(_USUAL_WEIGHT, _USUAL), *self._evidence(entry)]
        weight = sum(w for w, _ in evidence)
        mean = sum(w * log for w, log in evidence) / weight
        spread = math.sqrt(_NOISE**2 + _DOUBT**2 * _USUAL_WEIGHT / weight)
        lead, unit = (math.log(to_beat) - mean) / spread, NormalDist()
        return to_beat * unit.cdf(lead) - math.exp(mean + spread**2 / 2) * unit.cdf(lead - spread)

    def _evidence(self, entry: Entry) -> list[tuple[float, float]]:
        """Weights and logarithms. A method that is hopeless on one kind of group is on others."""
        seen = self._seen.get(entry.kind) or self._hopeless.get(entry.kind[:-1], [])
        return [(_likeness(entry, other), log) for other, log in seen]


def _likeness(one: Entry, other: Entry) -> float:
    variants = 1.0 if one.variant == other.variant else 0.6 if one.rank == other.rank else 0.15
    return variants / (1 + math.dist(one.shape, other.shape))
