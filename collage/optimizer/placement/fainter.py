"""How much fainter than the user's calls an input may be, and still take the narrow kernels."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from collage.backends.api import Bounds
from collage.optimizer.measure.model_errors import ModelErrors
from collage.optimizer.placement.placer import Placement
from collage.optimizer.placement.verify import HeldOut

_FACTORS = 0.7, 0.5, 0.25
_MOST_CALLS = 8
_SHARE = 0.5
"""Of the budget. Pictures that are faint by nature had up to 1.9 times the error of faded ones."""


def allowed(
    usual: Mapping[str, Bounds],
    placements: Sequence[Placement],
    held_out: HeldOut,
    errors: ModelErrors,
) -> Mapping[str, Bounds]:
    """`usual`, with the least deviation as low as faded calls stay well within the budget.

    Several such inputs stay as they are, since they could fade in too many ways to try.
    """
    names = [name for name, bounds in usual.items() if bounds.least_deviation]
    if len(names) != 1:
        return usual
    (name,), reached = names, 1.0
    for factor in _FACTORS:
        # Less contrast, and less light.
        for centre in (np.mean, np.min):
            calls = [
                call | {name: _faded(call[name], centre(call[name]), factor)}
                for call in held_out.calls[:_MOST_CALLS]
            ]
            worst = max(errors.on_others(calls, each.candidates).mean for each in placements)
            if worst > _SHARE * held_out.budget.max_error:
                return _lowered(usual, name, reached)
        reached = factor
    return _lowered(usual, name, reached)


def _faded(value: np.ndarray, centre: np.floating, factor: float) -> np.ndarray:
    return np.asarray(centre + (value - centre) * factor, value.dtype)


def _lowered(usual: Mapping[str, Bounds], name: str, factor: float) -> Mapping[str, Bounds]:
    least = usual[name].least_deviation * factor
    return {**usual, name: replace(usual[name], least_deviation=least)}
