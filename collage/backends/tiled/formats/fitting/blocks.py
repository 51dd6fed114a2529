"""Weights of 8 or 4 bits, with a scale for each block of a column. The left operand stays wide."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from collage.backends.api import Calibration, Channels
from collage.backends.tiled.formats.fitting import weights
from collage.backends.tiled.formats.fitting.weights import TINY, Limits
from collage.runtime.packing import Weight, to_bfloat16

BLOCK = 32
_CLIPS = {4: (1.0, 0.92, 0.84), 8: (1.0,)}


@dataclass(frozen=True)
class Blocks:
    """Each is columns by blocks, as `MatMulNBits` has them."""

    bits: int
    packed: Weight
    """Unsigned, with a third axis of bytes."""
    scales: Weight
    points: Weight | None = None
    """With none, every zero point is the middle of the range."""
    shift: Weight | None = None
    """For each column, what to add."""

    @classmethod
    def planned(
        cls,
        name: str,
        bits: int,
        depth: int,
        columns: int,
        fit: Callable[[], tuple[np.ndarray, ...]],
        calibration: Calibration,
    ) -> "Blocks":
        """Nothing is fitted until a weight is read."""
        fit, count = functools.cache(fit), depth // BLOCK

        def part(number: int, label: str, dtype: str, *size: int) -> Weight:
            return calibration.weight(f"{name}/{label}", size, dtype, lambda: fit()[number])

        packed = part(0, "integers", "uint8", columns, count, BLOCK * bits // 8)
        scales, shift = (
            part(1, "scales", "uint16", columns, count),
            part(2, "shift", "float32", columns),
        )
        return cls(bits, packed, scales, shift=shift)

    @property
    def size(self) -> int:
        return self.packed.shape[2] * 8 // self.bits

    @property
    def middle(self) -> int:
        return 1 << self.bits - 1

    @property
    def factors(self) -> tuple[Weight, Weight]:
        """Their product is the weights, if there are no `points`."""
        steps = self.packed.nibbles() if self.bits == 4 else self.packed
        return steps.astype("int16").less([self.middle]), self.scales.reshape(*self.scales.shape, 1)

    def multiply(self, arrays: Callable[[str], np.ndarray], x: np.ndarray) -> np.ndarray:
        """For blocks that were `planned`."""
        assert self.shift
        steps, scales = (factor.pack(arrays(factor.source)) for factor in self.factors)
        matrix = (steps * _widened(scales)).reshape(len(steps), -1)
        return np.asarray(x @ matrix.T + arrays(self.shift.source))


def fitted(matrix: np.ndarray, seen: Channels, bits: int) -> tuple[np.ndarray, ...]:
    """The arrays of `Blocks.planned`, for a matrix that is depth by columns."""
    matrix, middle = np.ascontiguousarray(matrix), 1 << bits - 1
    blocks = matrix.reshape(-1, BLOCK, matrix.shape[1])
    # A scale has a sign, so that the largest weight takes the one step more below zero.
    low, high = blocks.min(1, keepdims=True), blocks.max(1, keepdims=True)
    whole = np.where(high > -low, high, np.minimum(low, -TINY)) / -middle
    variance = np.maximum(seen.mean_square - seen.mean**2, 0)
    power = (variance + variance.mean() / 4 + TINY).reshape(-1, BLOCK, 1)

    def error(scales: np.ndarray) -> np.ndarray:
        rounded = np.rint(blocks / scales).clip(-middle, middle - 1) * scales
        return np.asarray((np.square(rounded - blocks) * power).sum(1, keepdims=True))

    choices = [_widened(to_bfloat16(whole * clip)) for clip in _CLIPS[bits]]
    scales = np.choose(np.argmin([error(each) for each in choices], 0), choices)
    each = np.broadcast_to(scales, blocks.shape).reshape(matrix.shape)
    limits = Limits(middle - 1, lopsided=True)
    steps = weights.compensated(matrix, each, limits, seen.rows - seen.mean)
    shift = np.asarray(seen.mean @ (matrix - steps * each), np.float32)
    packed = (steps + middle).astype(np.uint8).T.reshape(matrix.shape[1], -1, BLOCK)
    packed = packed[..., ::2] | packed[..., 1::2] << 4 if bits == 4 else packed
    return packed, to_bfloat16(scales[:, 0].T), shift


def _widened(bits: np.ndarray) -> np.ndarray:
    return (bits.astype(np.uint32) << 16).view(np.float32)
