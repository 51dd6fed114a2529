"""Rounding an image with one scale that suits the call, as `fitting.layer.zoomed` does in NumPy.

The range of an image is known only once all of it is made, and a second pass over floats would cost
much of what integers save. So it is rounded with the scale that suited the calibration, and the
integers are looked at. If they were clipped or are too small, it is made again with another.
"""

import contextlib
from collections.abc import Iterator

from tvm import tirx

from collage.backends.shared.numbers import Expr, cast, lanes_of, splat, widened
from collage.backends.tiled.codegen import rounding
from collage.backends.tiled.codegen.frame import KernelWriter
from collage.backends.tiled.codegen.functions import ROUNDER, like
from collage.backends.tiled.codegen.reductions import folded
from collage.backends.tiled.codegen.writer import Pointer, ceil_div, index
from collage.backends.tiled.formats.fitting.layer import ATTEMPTS, BLANK_ZOOM, LEAST_USED, Grid
from collage.runtime.packing import Weight

_TASK = 1 << 15  # elements


class Zoom:
    def __init__(
        self, k: KernelWriter, before: Weight, grid: Grid, dtype: str, signed: bool, lanes: int
    ) -> None:
        """`before` has each channel's gain, the zero point, and a usual call's count of steps."""
        self._k, self._grid, self._dtype, self._signed, self._lanes = k, grid, dtype, signed, lanes
        self._fitted, self._channels = k[before], before.shape[1]
        self._point = k.let((self._fitted + self._channels).load() + ROUNDER)
        self._factor, self._gains = k.register(splat(1, 1)), k.scratch(self._channels)
        self.zero = k.let(rounding.whole(dtype, self._point))

    def convert(self, vector: Expr, channel: Expr, step: int = 1) -> Expr:
        lanes, grid = lanes_of(vector), self._grid
        shifted = widened(vector) * (self._gains + channel).load(lanes, step)
        shifted += splat(self._point, lanes)
        return rounding.saturated(self._k, self._dtype, shifted, grid.lowest, grid.highest)

    def inverse(self) -> Expr:
        return self._k.let(1.0 / self._factor.get())

    @contextlib.contextmanager
    def attempts(self, image: Pointer, size: Expr) -> Iterator[None]:
        """Around the code that fills `image`. If no scale suits it, the call's guard fails."""
        k, grid, factor = self._k, self._grid, self._factor
        due, tasks = k.register(index(1)), ceil_div(size, _TASK)
        ends = k.scratch(2 * tasks, "int32")
        with k.loop(ATTEMPTS) as attempt, k.when(due.get() > 0):

            def zoomed(at: Expr, count: int) -> None:
                gains = (self._fitted + at).load(count)
                k.store(self._gains + at, gains * splat(factor.get(), count))

            k.vectors(self._channels, self._lanes, zoomed)
            yield
            low, high = self._ends(image, size, ends, tasks)
            used = k.let(cast("float32", high - low))
            usual = k.let((self._fitted + 2 * self._channels).load())
            clipped = high >= grid.highest
            clipped = tirx.any(clipped, low <= grid.lowest) if self._signed else clipped
            blank, last = tirx.EQ(high, low), tirx.EQ(attempt, index(ATTEMPTS - 1))
            again = tirx.any(clipped, used < usual * LEAST_USED)
            due.set(cast("int32", tirx.all(again, tirx.Not(tirx.all(blank, last)))))
            closer = tirx.Select(blank, like(BLANK_ZOOM, used), usual / (used + 1.0))
            with k.when(due.get() > 0):
                factor.set(factor.get() * tirx.Select(clipped, like(0.5, used), closer))
        k.require(due.get() < 1)

    def _ends(self, image: Pointer, size: Expr, ends: Pointer, tasks: Expr) -> list[Expr]:
        """The least and the greatest of the integers and the zero point."""
        k, picks = self._k, (tirx.min, tirx.max)
        with k.parallel(tasks) as task:
            part, wide = k.pin(image + task * _TASK), 4 * self._lanes
            found = [k.register(splat(self.zero, wide)) for _ in picks]
            rests = [k.register(self.zero) for _ in picks]
            count = k.let(tirx.min(index(size) - task * _TASK, _TASK))
            with k.loop(count // wide) as at:
                for pick, end in zip(picks, found, strict=True):
                    end.set(pick(end.get(), (part + at * wide).raw(wide)))
            with k.loop(count % wide) as at:
                for pick, end in zip(picks, rests, strict=True):
                    end.set(pick(end.get(), (part + (count - 1 - at)).raw()))
            for side, (pick, end, rest) in enumerate(zip(picks, found, rests, strict=True)):
                own = pick(folded(k, pick, end.get()), rest.get())
                k.store(ends + (2 * task + side), cast("int32", own))
        whole = [k.register(cast("int32", self.zero)) for _ in picks]
        with k.loop(tasks) as task:
            for side, (pick, end) in enumerate(zip(picks, whole, strict=True)):
                end.set(pick(end.get(), (ends + (2 * task + side)).raw()))
        return [end.get() for end in whole]
