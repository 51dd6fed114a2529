"""How much fainter than the user's calls an input may be, and still take the narrow kernels."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from collage.backends.api import Bounds
from collage.optimizer.measure.model_errors import ModelErrors
from collage.optimizer.placement.placer import Placement
from collage.optimizer.placement.verify import HeldOut

_FACTORS = 0.7, 0.5, 0.25
_COMMON = 0.5
"""Real inputs are often this much fainter, so it is worth a placement of its own to admit them."""
_MOST_CALLS = 8
_SHARE = 0.5
"""Of the budget. Pictures that are faint by nature had up to 1.9 times the error of faded ones."""


@dataclass(frozen=True)
class Fainter:
    """It tries the held-out calls with less contrast, and with less light."""

    usual: Mapping[str, Bounds]
    """What the inputs are like on the user's calls."""
    held_out: HeldOut
    errors: ModelErrors

    @property
    def _name(self) -> str | None:
        """None for several such inputs, since they could fade in too many ways to try."""
        names = [name for name, bounds in self.usual.items() if bounds.least_deviation]
        return names[0] if len(names) == 1 else None

    def allowed(self, placements: Sequence[Placement]) -> Mapping[str, Bounds]:
        """`usual`, with the least deviation as low as faded calls stay well within the budget."""
        if (name := self._name) is None:
            return self.usual
        reached = itertools.takewhile(lambda own: self.excess(placements, own) <= 1, _FACTORS)
        least = self.usual[name].least_deviation * min(reached, default=1.0)
        return {**self.usual, name: replace(self.usual[name], least_deviation=least)}

    def excess(self, placements: Sequence[Placement], factor: float = _COMMON) -> float:
        """The error of calls that are faded so far, over what they may have."""
        if (name := self._name) is None:
            return 0.0
        worst = 0.0
        for centre in (np.mean, np.min):
            calls = [
                call | {name: _faded(call[name], centre(call[name]), factor)}
                for call in self.held_out.calls[:_MOST_CALLS]
            ]
            errors = (self.errors.on_others(calls, each.candidates).mean for each in placements)
            worst = max(worst, *errors)
        most = _SHARE * self.held_out.budget.max_error
        return worst / most if most else math.inf if worst else 0.0


def _faded(value: np.ndarray, centre: np.floating, factor: float) -> np.ndarray:
    return np.asarray(centre + (value - centre) * factor, value.dtype)
