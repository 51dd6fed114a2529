"""The measures of error that `--metric` names, other than the relative L2 distance."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from collage.optimizer.accuracy.budget import relative_l2
from collage.runtime.spec import Arrays
from collage.settings.options import Metric

_BEST = 32
"""In a longer row, `ranking` looks only at this many of the highest scores of each answer."""


@dataclass(frozen=True)
class Named:
    """The error of a call is that of its worst output."""

    name: str

    def __call__(self, outputs: Arrays, reference: Arrays) -> float:
        return max(self._of(outputs[name], want) for name, want in reference.items())

    def _of(self, got: object, want: object) -> float:
        """An output with no rows of floats to compare keeps the usual error."""
        usual = relative_l2(got, want)
        if not (isinstance(got, np.ndarray) and isinstance(want, np.ndarray)):
            return usual
        if got.shape != want.shape or want.dtype.kind != "f" or not math.isfinite(usual):
            return usual
        if want.size < 2 or (self.name == "top1" and want.shape[-1] < 2):
            return usual
        width = np.squeeze(want).shape[-1]  # a reranker's scores are a column
        rows = (each.reshape(-1, width).astype(np.float64) for each in (got, want))
        return float(_OF_ROWS[self.name](*rows).mean())


def function(metric: str | Metric) -> Metric | None:
    """None for the relative L2 distance."""
    if not isinstance(metric, str):
        return metric
    return Named(metric) if metric in _OF_ROWS else None


def _cosine(got: np.ndarray, want: np.ndarray) -> np.ndarray:
    """One less the cosine of the angle between the rows, in a form that does not cancel."""
    got, want = (np.where(np.isfinite(want), each, 0) for each in (got, want))
    norms = [np.linalg.norm(each, axis=1, keepdims=True) for each in (got, want)]
    one, other = (x / np.where(n, n, 1) for x, n in zip((got, want), norms, strict=True))
    lost = np.equal(norms[0], 0) != np.equal(norms[1], 0)
    return np.where(lost[:, 0], 1.0, np.square(one - other).sum(axis=1) / 2)


def _top1(got: np.ndarray, want: np.ndarray) -> np.ndarray:
    """Whether the class that now scores highest did not."""
    return np.asarray(want[np.arange(len(want)), got.argmax(axis=1)] < want.max(axis=1))


def _ranking(got: np.ndarray, want: np.ndarray) -> np.ndarray:
    """The share of the reference's unequal pairs that are no longer in their order."""
    shares = []
    for own, right in zip(got, want, strict=True):
        best = np.union1d(np.argsort(-own)[:_BEST], np.argsort(-right)[:_BEST])
        now, before = (np.greater.outer(row[best], row[best]) for row in (own, right))
        shares.append((before & ~now).sum() / max(before.sum(), 1))
    return np.array(shares)


_OF_ROWS: dict[str, Callable[[np.ndarray, np.ndarray], np.ndarray]] = {
    "cosine": _cosine,
    "top1": _top1,
    "ranking": _ranking,
}
