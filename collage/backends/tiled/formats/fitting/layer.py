"""A product by weights in integers: its scales, fitted to the user's data, and its arithmetic.

Each channel of the left operand is first multiplied by a gain and its weights divided by that,
which evens out the channels. The integer sums are scaled back by column, and shifted so that the
result has the right mean. All that is added is in proportion to the call's own values, so a call
that is ten times as large has the same relative error.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from collage.backends.api import Calibration, Channels
from collage.backends.tiled.formats.fitting import weights
from collage.backends.tiled.formats.fitting.weights import TINY, Limits
from collage.runtime.packing import Weight

_QUIET_CHANNEL, _QUIET_WEIGHTS = 0.25, 0.05  # of the mean size: nothing is taken to be smaller
_HEADROOM = 1.2  # times the range that calibration saw
COARSE = -(1 << 19)
"""Keeps five digits of a float, so that the order of a sum seldom changes how a row is rounded."""
ATTEMPTS, LEAST_USED, BLANK_ZOOM = 6, 0.7, 256.0
"""An image is rounded again, up to so many times, until it uses that share of the usual steps."""


@dataclass(frozen=True)
class Grid:
    """The integers that the two operands may be."""

    lowest: int
    highest: int
    limits: Limits
    dtype: str
    """That of the weights."""

    @classmethod
    def of(cls, left: str, limits: Limits | None, depth: int) -> "Grid":
        """With no `limits`, the operands share the bits that a sum of 32 leaves them."""
        if limits:
            return cls(int(np.iinfo(left).min), int(np.iinfo(left).max), limits, "int8")
        reach = 1 << min((33 - math.ceil(math.log2(depth))) // 2, 14)
        return cls(-reach, reach - 1, Limits(2**15 - 1, total=2**31 // reach - 1), "int16")

    @property
    def span(self) -> int:
        """One short of all the steps, since rounding the zero point may move both ends."""
        return self.highest - self.lowest - 1


@dataclass(frozen=True)
class Layer:
    grid: Grid
    before: Weight
    """Three rows, of which the first is each channel's gain. See `for_rows` and `for_images`."""
    integers: Weight
    after: Weight
    """For each column: the scale, the sum of its integers, and the shift."""
    arrays: Callable[[str], np.ndarray]

    @classmethod
    def fitted(
        cls,
        name: str,
        shape: tuple[int, int, int],
        grid: Grid,
        fit: Callable[[], tuple[np.ndarray, ...]],
        calibration: Calibration,
        arrays: Callable[[str], np.ndarray],
    ) -> "Layer":
        """`shape` is taps, channels and columns. Nothing is fitted until a weight is read."""
        (taps, channels, columns), fit = shape, functools.cache(fit)

        def part(number: int, label: str, dtype: str, *size: int) -> Weight:
            return calibration.weight(f"{name}/{label}", size, dtype, lambda: fit()[number])

        before = part(0, "before", "float32", 3, channels)
        integers = part(1, "integers", grid.dtype, taps * channels, columns)
        return cls(grid, before, integers, part(2, "after", "float32", 3, columns), arrays)

    def factors(self, channels: int, columns: range, *axes: int) -> list[Weight]:
        """Their product is the rounded weights: taps by channels by columns, then transposed."""
        width = self.before.shape[1]
        taps = self.integers.shape[0] // width
        integers = self.integers.reshape(taps, width, self.integers.shape[1])
        factors = (
            integers.take(1, range(channels)).take(2, columns),
            self.before.take(0, [0]).take(1, range(channels)).reshape(1, channels, 1),
            self.after.take(0, [0]).take(1, columns).reshape(1, 1, len(columns)),
        )
        return [factor.transpose(*axes) for factor in factors]

    def by_rows(self, columns: slice, x: np.ndarray) -> np.ndarray:
        """The product of a matrix, each row of which is rounded within its own range."""
        gain, offset, direction = self.arrays(self.before.source)[:, : x.shape[1]]
        grid, usual = self.grid, ((x @ direction).view(np.int32) & COARSE).view(np.float32)[:, None]
        x = (x.astype(np.float64) * gain + offset * usual).astype(np.float32)
        low, high = x.min(1, initial=0, keepdims=True), x.max(1, initial=0, keepdims=True)
        size = np.maximum(high - low, np.float32(TINY))
        factor = (np.float32(grid.span) / size).astype(np.float64)
        point = grid.lowest - np.rint(low * factor)
        steps = (np.rint(x * factor + point) - point).astype(np.float32)
        scale, _, shift = self.arrays(self.after.source)[:, columns]
        integers = self.arrays(self.integers.source)[: x.shape[1], columns].astype(np.float32)
        return np.asarray(steps @ integers * (size / grid.span) * scale + shift * usual)

    def as_floats(
        self, x: np.ndarray, read: tuple[slice, ...], signed: bool
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """With one scale for all that is `read`: `x` (channels last), the weights and the shift."""
        before = self.arrays(self.before.source)
        steps, zoom = zoomed(x, read, before, self.grid, signed)
        scale, sums, shift = self.arrays(self.after.source)
        weights = self.arrays(self.integers.source) * scale
        return steps / zoom, weights, (shift + before[1, 0] * sums * scale) / zoom


def zoomed(
    x: np.ndarray, read: tuple[slice, ...], before: np.ndarray, grid: Grid, signed: bool
) -> tuple[np.ndarray, np.float32]:
    """An image's steps from its zero point, and the factor that its gains needed."""
    gain, (point, usual), factor = before[0, : x.shape[-1]], before[1:, 0], np.float32(1)
    for _ in range(ATTEMPTS):
        steps = np.rint(x.astype(np.float64) * (gain * factor) + point)
        steps, zoom = steps.clip(grid.lowest, grid.highest), factor
        low, high = steps[read].min(initial=point), steps[read].max(initial=point)
        used = np.float32(high - low)
        if high >= grid.highest or (signed and low <= grid.lowest):
            factor = factor * np.float32(0.5)
        elif used < usual * np.float32(LEAST_USED):
            factor = factor * (usual / (used + 1) if used else np.float32(BLANK_ZOOM))
        else:
            break
    return steps - point, zoom


def for_rows(matrix: np.ndarray, seen: Channels, grid: Grid, width: int) -> tuple[np.ndarray, ...]:
    """`Layer`'s arrays, for `by_rows`. `matrix` is channels by columns.

    After the gains come what is added to a row that is the mean, and the direction whose product
    with a row says how much of the mean it has.
    """
    centre = np.where(seen.low < 0, seen.mean, 0)  # what a ReLU leaves at zero is exact there
    gain = _gain(matrix[None], seen, centre)
    mean = (seen.mean * gain).astype(np.float64)
    direction = gain * mean / max(mean @ mean, TINY)
    rest = (seen.rows - np.outer(seen.rows @ direction, seen.mean)) * gain
    sample = _padded(rest, 1, width) if grid.dtype == "int8" else None
    integers, after = _rounded(matrix[None], seen.mean, centre, gain, grid, width, sample)
    return _padded(np.stack([gain, -centre * gain, direction]), 1, width), integers, after


def for_images(
    taps: np.ndarray, seen: Channels, grid: Grid, width: int, signed: bool
) -> tuple[np.ndarray, ...]:
    """`Layer`'s arrays, for `as_floats`. `taps` is taps by channels by columns."""
    centre = np.zeros_like(seen.mean)  # so that padding is exact
    before = on_grid(_gain(taps, seen, centre), seen, grid, signed)
    integers, after = _rounded(taps, seen.mean, centre, before[0], grid, width, None)
    after[2] -= before[1, 0] * after[1] * after[0]
    return _padded(before, 1, width), integers, after


def for_depthwise(seen: Channels, grid: Grid) -> np.ndarray:
    """As `on_grid`, each channel by its own size, and with zero as the zero point."""
    size = np.maximum(seen.high, -seen.low)
    size = np.maximum(size, _QUIET_CHANNEL * size.mean()) if size.any() else np.ones_like(size)
    return _with_usual(grid.highest / (_HEADROOM * size), 0, seen)


def on_grid(gain: np.ndarray, seen: Channels, grid: Grid, signed: bool) -> np.ndarray:
    """An image's gains, its zero point, and how many steps a usual call uses: a row of each."""
    low, high = (seen.low * gain).min(initial=0), (seen.high * gain).max(initial=0)
    size, spare = _HEADROOM * (high - low) if high > low else 1.0, 2 * signed
    factor = (grid.span - 2 * spare) / size  # the last step on each side says that it was clipped
    return _with_usual(gain * factor, grid.lowest + spare - np.rint(_HEADROOM * low * factor), seen)


def _with_usual(gain: np.ndarray, point: float, seen: Channels) -> np.ndarray:
    used = (seen.highs * gain).max(1, initial=0) - (seen.lows * gain).min(1, initial=0)
    rows = gain, np.full_like(gain, point), np.full_like(gain, np.median(used))
    return np.array(rows, np.float32)


def _gain(taps: np.ndarray, seen: Channels, centre: np.ndarray) -> np.ndarray:
    """It leaves each channel and its weights equally far from the usual size."""
    power = np.maximum(seen.mean_square - 2 * centre * seen.mean + centre**2, 0)
    values, own = np.sqrt(power), np.sqrt(np.einsum("tcn,tcn->c", taps, taps))
    values = values / values.mean() + _QUIET_CHANNEL if values.any() else np.ones_like(values)
    own = own / own.mean() + _QUIET_WEIGHTS if own.any() else np.ones_like(own)
    return np.asarray(np.sqrt(own / values), np.float32)


def _rounded(
    taps: np.ndarray,
    mean: np.ndarray,
    centre: np.ndarray,
    gain: np.ndarray,
    grid: Grid,
    width: int,
    sample: np.ndarray | None,
) -> tuple[np.ndarray, np.ndarray]:
    count, channels, columns = taps.shape
    matrix = _padded(taps / gain[:, None], 1, width).reshape(-1, columns)
    scale = weights.least_scales(matrix, grid.limits)
    if sample is None:
        steps = weights.nearest(matrix / scale, grid.limits)
    else:
        steps = weights.compensated(matrix, scale, grid.limits, sample)
    found = ((mean - centre) * gain) @ steps.reshape(count, width, columns).sum(0)[:channels]
    shift = mean @ taps.sum(0) - found * scale
    return steps.astype(grid.dtype), np.array([scale, steps.sum(0), shift], np.float32)


def _padded(array: np.ndarray, axis: int, size: int) -> np.ndarray:
    extra = [(0, size - n if at == axis else 0) for at, n in enumerate(array.shape)]
    return np.ascontiguousarray(np.pad(array, extra) if size > array.shape[axis] else array, "f4")
