"""Rounding a matrix of weights, depth by columns, to integers with a scale for each column."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

TINY = 1e-30
_HALF_SUM = 128  # times 255, it fits in 16 bits
_MOST_COUPLED = 1024  # rows that can make up for each other's errors
_BLOCK = 32
_DAMPING = 0.05


@dataclass(frozen=True)
class Limits:
    """Which integer weights a microkernel can sum without overflow."""

    top: int
    lanes: tuple[int, ...] = (0,)
    """For each of a step's weights, which sum it goes into."""
    most: int = 0
    """If not 0, the most that one such sum's positive weights may come to, and its negative."""
    total: int = 0
    """If not 0, the most that a column's magnitudes may come to."""
    lopsided: bool = False
    """Whether they may go one lower than minus `top`."""


BYTES = Limits(127)
PAIRS = Limits(127, (0, 0, 1, 1), _HALF_SUM)
FOURS = Limits(127, (0, 0, 1, 1, 0, 0, 1, 1), _HALF_SUM)


def least_scales(matrix: np.ndarray, limits: Limits) -> np.ndarray:
    """For each column, the finest scale at which nothing is clipped."""
    scales = np.abs(matrix).max(0) / limits.top
    if limits.most:
        scales = np.maximum(scales, _largest_sums(matrix, limits) / limits.most)
    if limits.total:  # rounding adds up to a half to each
        scales = np.maximum(scales, np.abs(matrix).sum(0) / (limits.total - len(matrix)))
    return np.maximum(scales, TINY).astype(np.float32)


def holds(matrix: np.ndarray, limits: Limits) -> bool:
    """Whether these integers can be summed as they are."""
    if not limits.most:
        return True
    padding = (0, -len(matrix) % len(limits.lanes)), (0, 0)
    return bool(
        _largest_sums(np.pad(matrix.astype(np.int16), padding), limits).max() <= limits.most
    )


def nearest(steps: np.ndarray, limits: Limits) -> np.ndarray:
    """Each weight, in units of its scale, rounded by itself."""
    by_place = steps.reshape(-1, len(limits.lanes), steps.shape[1]).transpose(1, 0, 2)
    room = _Room(limits, by_place.shape[1:])
    return np.stack([room.take(each) for each in by_place], 1).reshape(steps.shape)


def compensated(
    matrix: np.ndarray, scales: np.ndarray, limits: Limits, sample: np.ndarray
) -> np.ndarray:
    """Rounded row by row, each making up for the errors before it as far as the data allows.

    `sample` has rows of the left operand, less their mean. The method is GPTQ's (Frantar et al.).
    """
    depth, unit, scales = len(matrix), len(limits.lanes), np.broadcast_to(scales, matrix.shape)
    size = math.ceil(depth / math.ceil(depth / _MOST_COUPLED) / unit) * unit
    parts = (slice(at, at + size) for at in range(0, depth, size))
    return np.concatenate(
        [_in_turn(matrix[p], scales[p], limits, _feedback(sample[:, p])) for p in parts]
    )


class _Room:
    """Rounds weights in the order of depth, and keeps each step's sums within their limit."""

    def __init__(self, limits: Limits, shape: Sequence[int]) -> None:
        self._limits, self._taken = limits, 0
        self._left = np.empty((2, max(limits.lanes) + 1, *shape), np.float32)

    def take(self, wanted: np.ndarray) -> np.ndarray:
        limits, place = self._limits, self._taken % len(self._limits.lanes)
        rounded = np.minimum(np.maximum(np.rint(wanted), -limits.top - limits.lopsided), limits.top)
        if not limits.most:
            return rounded
        if place == 0:
            self._left[0], self._left[1] = -limits.most, limits.most
        below, above = self._left[:, limits.lanes[place]]
        rounded = np.minimum(np.maximum(rounded, below), above)
        below -= np.minimum(rounded, 0)
        above -= np.maximum(rounded, 0)
        self._taken += 1
        return rounded


def _largest_sums(matrix: np.ndarray, limits: Limits) -> np.ndarray:
    """For each column, the most that any sum's positive weights come to, or its negative."""
    steps, lanes = matrix.reshape(-1, len(limits.lanes), matrix.shape[1]), np.array(limits.lanes)
    parts = (steps[:, lanes == lane] for lane in set(limits.lanes))
    return np.max([(np.abs(part).sum(1) + np.abs(part.sum(1))).max(0) for part in parts], 0) / 2


def _feedback(sample: np.ndarray) -> np.ndarray:
    """Row k holds how much of each earlier row's error it should take on."""
    covariance = (sample.T @ sample).astype(np.float64)
    own = np.diag(covariance)
    doubt = _DAMPING + len(own) / len(sample) / 4  # few samples show links that are not there
    covariance += np.diag(doubt * own + _DAMPING * own.mean() + TINY)
    upper = np.linalg.cholesky(covariance[::-1, ::-1])[::-1, ::-1]
    return np.ascontiguousarray((upper / np.diag(upper)).T, np.float32)


def _in_turn(
    matrix: np.ndarray, scales: np.ndarray, limits: Limits, feedback: np.ndarray
) -> np.ndarray:
    rounded, errors = np.empty_like(matrix), np.empty_like(matrix)
    room = _Room(limits, matrix.shape[1:])
    for start in range(0, len(matrix), _BLOCK):
        block = slice(start, start + _BLOCK)
        for at, row in enumerate(matrix[block] + feedback[block, :start] @ errors[:start], start):
            rounded[at] = room.take((row + feedback[at, start:at] @ errors[start:at]) / scales[at])
            errors[at] = matrix[at] - rounded[at] * scales[at]
    return rounded
