"""An error budget: what the error of a call is, and when a module's errors fit."""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from collage.errors import OptionError, first_line
from collage.runtime.spec import Arrays

_LEAST_MARGIN, _MOST_MARGIN = 0.15, 0.5
"""The margin for unseen calls is one standard deviation over the calls, within these of the mean.

It is not the standard error. Calls come from a few sources, and unseen ones from a few others.
"""


@dataclass(frozen=True)
class Error:
    mean: float
    cautious: float
    """With a margin for calls that are unlike these. This is what must fit the budget."""


@dataclass(frozen=True)
class Budget:
    max_error: float
    metric: Callable[[Arrays, Arrays], float] | None = None

    def of_call(self, outputs: Arrays, reference: Arrays) -> list[float]:
        """The error of each output or, by the user's metric, of them all."""
        if self.metric is None:
            return [relative_l2(outputs[name], want) for name, want in reference.items()]
        try:
            result: Any = self.metric(dict(outputs), dict(reference))
            error = float(np.asarray(result).item())
        except Exception as fault:
            raise OptionError(
                f"metric= failed: {type(fault).__name__}: {first_line(fault)}. It is given two "
                "dicts of arrays by output name, and must return one number."
            ) from fault
        return [math.inf if math.isnan(error) else error]

    def check_metric(self, reference: Arrays) -> None:
        """Refuse a metric by which not even the reference fits, such as an accuracy."""
        if self.metric and (error := self.of_call(reference, reference)[0]) > self.max_error + 1e-6:
            raise OptionError(
                f"metric= gives {error:g} for the reference's own answers, which is over "
                f"max_error={self.max_error:g}. It must be an error: 0 for equal answers, and more "
                "for worse ones."
            )


def over_calls(errors: Sequence[Sequence[float]]) -> Error:
    """That of the worst output, from each call's `Budget.of_call`."""
    each = [_averaged(column) for column in zip(*errors, strict=True)]
    return Error(max(e.mean for e in each), max(e.cautious for e in each))


def _averaged(errors: Sequence[float]) -> Error:
    if not all(map(math.isfinite, errors)):
        return Error(math.inf, math.inf)
    mean = statistics.fmean(errors)
    least, most = (share * abs(mean) for share in (_LEAST_MARGIN, _MOST_MARGIN))
    return Error(mean, mean + min(max(statistics.pstdev(errors), least), most))


def relative_l2(got: Any, want: Any) -> float:
    """The distance over the reference's norm. For text, the share of elements that differ."""
    got, want = _flat(got), _flat(want)
    if got.shape != want.shape:
        return 1.0
    if want.dtype.kind in "OUS":
        return float(np.mean(got != want)) if want.size else 0.0
    got, want = got.astype(np.float64), want.astype(np.float64)
    if not (finite := np.isfinite(want)).all():
        if not np.array_equal(got[~finite], want[~finite], equal_nan=True):
            return math.inf
        got, want = got[finite], want[finite]
    distance, norm = (math.sqrt(np.square(each).sum()) for each in (got - want, want))
    if not math.isfinite(distance):
        return math.inf
    return distance / norm if norm else float(distance > 0)


def _flat(value: Any) -> np.ndarray:
    """A tensor, a sequence or a map as one vector."""
    if isinstance(value, dict):
        value = [value[key] for key in sorted(value)]
    if isinstance(value, list):
        return np.concatenate([_flat(item) for item in value] or [np.zeros(0)])
    return np.asarray(value).reshape(-1)
