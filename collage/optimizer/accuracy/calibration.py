"""What a model's values are like on the user's calls, for backends that round them."""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from collage.backends.api import Bounds, Channels
from collage.graph.graph import Graph
from collage.graph.operators import Trait, has, record
from collage.optimizer.accuracy.reference import Reference
from collage.runtime.packing import Weight
from collage.runtime.spec import Arrays

_MOST_ROWS, _MOST_ELEMENTS = 2048, 1 << 20
"""In one value's sample of rows."""
_DEVIATIONS, _LEAST_MARGIN = 2.5, 1.1
"""A guard allows so many deviations of a logarithm over the calls, and this factor beyond any."""
_MANY = 64  # elements, from which their deviation says something


class Calibrator:
    """The `Calibration` that backends are given. It runs the reference only when it is asked."""

    def __init__(
        self,
        graph: Graph,
        reference: Reference,
        calls: Sequence[Arrays],
        formats: Sequence[str],
        unfitted: Sequence[Arrays] = (),
    ) -> None:
        """Nothing is fitted to the `unfitted` calls, but a guard must let them through."""
        self._every_call = [*calls, *unfitted]
        self.formats = frozenset(formats)
        self._graph, self._reference, self._calls = graph, reference, calls
        self._found: dict[tuple[str, int], Channels] = {}
        self._usual: dict[str, Bounds] = {}

    def channels(self, name: str, axis: int) -> Channels:
        if (key := self._key(name, axis)) not in self._found:
            self._gather([each for each in {key, *self._likely()} if each not in self._found])
        return self._found[key]

    def usual(self, name: str) -> Bounds:
        if name not in self._usual:
            given = name in self._graph.model.inputs
            names = [name] if given else sorted({name, *(other for other, _ in self._likely())})
            each = self._every_call if given else self._reference.each(self._every_call, names)
            seen = np.array([[_measures(values[n]) for n in names] for values in each])
            self._usual |= {n: _with_margin(*seen[:, at].T) for at, n in enumerate(names)}
        return self._usual[name]

    def weight(
        self, name: str, shape: Sequence[int], dtype: str, make: Callable[[], np.ndarray]
    ) -> Weight:
        def made() -> np.ndarray:
            array = np.ascontiguousarray(make())
            if (array.shape, array.dtype.name) != (tuple(shape), dtype):
                raise TypeError(
                    f"the weight {name!r} is {array.dtype}{list(array.shape)}, "
                    f"and was promised as {dtype}{list(shape)}"
                )
            return array

        source = f"collage/narrow/{name}"
        self._graph.calibrated.setdefault(source, functools.cache(made))
        return Weight(source, tuple(shape), dtype)

    def _key(self, name: str, axis: int) -> tuple[str, int]:
        return name, axis % len(self._graph.specs[name].dims)

    def _likely(self) -> list[tuple[str, int]]:
        """The left operand of each product by a weight. One run of the reference serves all."""
        graph = self._graph
        return [
            self._key(name, 1 if has(node.source, Trait.CONVOLUTION) else -1)
            for node in graph.nodes
            if has(node.source, Trait.PRODUCT) and record(node.source).weights and not node.opaque
            for name, other in [node.source.input[:2]]
            if name not in graph.constants and other in graph.constants
            if graph.specs[name].dtype == "float32"
        ]

    def _gather(self, keys: list[tuple[str, int]]) -> None:
        tallies = {key: _Tally(len(self._calls)) for key in keys}
        for values in self._reference.each(self._calls, sorted({name for name, _ in keys})):
            for (name, axis), tally in tallies.items():
                tally.add(np.moveaxis(values[name], axis, -1))
        while tallies:
            key, tally = tallies.popitem()
            self._found[key] = tally.finish()


def _measures(value: np.ndarray) -> list[float]:
    """The largest magnitude, and the deviation."""
    return [np.abs(value).max(initial=0), value.std(dtype=float) if np.size(value) >= _MANY else 0]


def _with_margin(peaks: np.ndarray, deviations: np.ndarray) -> Bounds:
    def beyond(sizes: np.ndarray) -> float:
        logs = np.log(sizes)
        return float(
            max(np.exp(logs.mean() + _DEVIATIONS * logs.std()), _LEAST_MARGIN * sizes.max())
        )

    peak = min(beyond(peaks[peaks > 0]), Bounds.high) if peaks.any() else 0.0
    return Bounds(-peak, peak, 1 / beyond(1 / deviations) if deviations.all() else 0.0)


class _Tally:
    def __init__(self, calls: int) -> None:
        self._calls, self._count = calls, 0
        self._rng = np.random.default_rng(0)
        self._parts: list[tuple[np.ndarray, ...]] = []

    def add(self, value: np.ndarray) -> None:
        """`value` has its channels last."""
        *outer, width = value.shape
        axes, count = tuple(range(len(outer))), math.prod(outer)
        share = max(min(_MOST_ROWS, _MOST_ELEMENTS // max(width, 1)) // self._calls, 1)
        chosen = self._rng.choice(count, min(share, count), replace=False)
        rows = value[np.unravel_index(chosen, outer)] if outer else value[None]
        low, high = value.min(axes, initial=np.inf), value.max(axes, initial=-np.inf)
        self._parts.append((low, high, value.sum(axes), np.square(value).sum(axes), rows))
        self._count += count

    def finish(self) -> Channels:
        lows, highs, sums, squares, rows = zip(*self._parts, strict=True)
        mean, power = (np.sum(each, 0) / max(self._count, 1) for each in (sums, squares))
        low, high, each = np.min(lows, 0), np.max(highs, 0), (np.array(lows), np.array(highs))
        return Channels(low, high, mean, power, np.concatenate(rows), *each)
