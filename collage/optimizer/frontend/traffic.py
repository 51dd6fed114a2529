"""The calls that the verdict is on: the user's own, in parts that are raced apart."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from collage.optimizer.frontend.branches import Case
from collage.runtime.spec import Arrays

_APART, _MOST_CLASSES = 4.0, 3  # times the elements, from one class of sizes to the next
_MOST_CALLS = 16


@dataclass(frozen=True)
class Stratum:
    """The calls that take one branch, and are of about one size."""

    when: str
    count: int
    calls: list[Arrays]
    """A sample, in such an order that its first few are a fair one too."""


def strata(calls: Sequence[Arrays], cases: Sequence[Case]) -> list[Stratum]:
    by_case: dict[str, list[Arrays]] = defaultdict(list)
    for call in calls:
        taken = (str(case) for case in cases if case.takes(call))
        by_case[next(taken, "other branches" if cases else "")].append(call)
    found = []
    for case, own in by_case.items():
        classes = _by_size(sorted(own, key=_elements))
        for members in classes:
            when = ", ".join(filter(None, [case, _shapes(members) if classes[1:] else ""]))
            found.append(Stratum(when, len(members), _spread(members)))
    return found


def _elements(call: Arrays) -> int:
    return max(sum(np.size(value) for value in call.values() if isinstance(value, np.ndarray)), 1)


def _by_size(rising: list[Arrays]) -> list[list[Arrays]]:
    least, span = _elements(rising[0]), _elements(rising[-1]) / _elements(rising[0])
    count = min(int(math.log(span, _APART)) + 1, _MOST_CLASSES)
    classes: dict[int, list[Arrays]] = defaultdict(list)
    for call in rising:
        place = math.log(_elements(call) / least, span) if count > 1 else 0
        classes[min(int(place * count), count - 1)].append(call)
    return list(classes.values())


def _shapes(rising: list[Arrays]) -> str:
    largest = rising[-1]
    name = max(largest, key=lambda name: _elements({name: largest[name]}))
    ends = ("x".join(map(str, np.shape(call.get(name, ())))) for call in (rising[0], largest))
    return f"{name} of {' to '.join(dict.fromkeys(ends))}"


def _spread(rising: list[Arrays]) -> list[Arrays]:
    """The middle, then the quartiles, and so on: van der Corput's sequence."""
    parts = (int(f"{n:b}"[::-1], 2) / 2 ** n.bit_length() for n in range(1, 2 * _MOST_CALLS))
    places = dict.fromkeys(int(part * len(rising)) for part in parts)
    return [rising[place] for place in places][:_MOST_CALLS]
