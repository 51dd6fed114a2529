"""The dimensions that the user gives no size, and the sizes that a module is tuned for there."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from collage.graph.model import Model
from collage.optimizer.frontend.shapes.inputs import UNNAMED, by_name, name_for, names_in
from collage.runtime.sizes import NO_LIMIT
from collage.runtime.spec import Arrays, TensorSpec
from collage.settings.options import Options
from collage.settings.sizes import plainest

# Guesses, on a typical, a small and a large call.
_BATCH, _TOKENS, _PAST, _SAMPLES = (1, 1, 4), (128, 16, 128), (384, 0, 384), (16000, 4000, 16000)
_PIXELS, _VOXELS = (224, 64, 224), (32, 16, 32)
_SPARE, _SPARE_ON_A_GUESS = 1.25, 4  # times the largest size, in a range that has to end
_FAR = 1 << 14  # a top at which each size can still be tried


@dataclass(frozen=True)
class Dimension:
    low: int
    usual: tuple[int, ...]
    """As for a `Symbol`."""
    seen: tuple[int, ...] = ()
    """Its size in each real call."""

    @property
    def closed(self) -> int | range:
        """The sizes that matter most, for a model or a device that cannot have them all."""
        if not self.seen:
            return range(self.low, max(self.usual) * _SPARE_ON_A_GUESS + 1)
        low, high = min(self.seen), max(self.seen)
        first = min(low, max(math.floor(low / _SPARE), 1))
        return low if low == high else range(first, math.ceil(high * _SPARE) + 1)

    @property
    def spans(self) -> list[int | range]:
        """The ranges to choose from, widest first. Models often treat a size of 1 apart."""
        every = self.seen or self.usual
        lows, tops = (self.low, min(*every, 2)), (NO_LIMIT, max(_FAR, 16 * max(every)))
        spans = [plainest(range(low, top + 1)) for low in lows for top in tops]
        return list(dict.fromkeys([*spans, self.closed] if self.seen else spans))


@dataclass(frozen=True)
class Opened:
    options: Options
    """With the widest range for each of the dimensions."""
    dimensions: dict[str, Dimension] = field(default_factory=dict)


def opened(model: Model, options: Options, given: Sequence[Arrays]) -> Opened:
    specs = {n: model.spec(n) for n in model.inputs if model.types[n].HasField("tensor_type")}
    shapes = by_name(options.input_shapes, model, "--input-shapes", "NAME:1x3x224x224")
    taken, settled = [*names_in(specs), *options.dims], set(options.dims)
    places: dict[str, list[tuple[TensorSpec, int]]] = defaultdict(list)
    calls = sorted(given, key=lambda call: sum(np.size(value) for value in _arrays(call)))
    for name, spec in specs.items():
        ranks = {np.ndim(call[name]) for call in calls if name in call}
        if name in model.defaults and not ranks and name not in shapes:
            continue
        ranks |= {len(shape) for shape in (spec.shape, shapes.get(name)) if shape is not None}
        if len(ranks) != 1:
            continue  # sizing the inputs says what is wrong
        spec = replace(spec, shape=spec.shape or (UNNAMED,) * ranks.pop())
        for axis, size in enumerate(spec.dims):
            if name in shapes and shapes[name][axis] is not None:
                settled.add(str(size))
            elif isinstance(size, str):
                places[name_for(name, axis, taken) if size == UNNAMED else size].append(
                    (spec, axis)
                )
    dimensions = {
        name: _dimension(name, own, model, calls)
        for name, own in places.items()
        if name not in settled
    }
    dims = dict(options.dims)
    for name, dimension in dimensions.items():
        spec, axis = places[name][0]
        if spec.dims[axis] == UNNAMED:
            own = list(shapes.get(spec.name, [None] * len(spec.dims)))
            shapes[spec.name] = (*own[:axis], dimension.spans[0], *own[axis + 1 :])
        else:
            dims[name] = dimension.spans[0]
    return Opened(replace(options, dims=dims, input_shapes=shapes), dimensions)


def _arrays(call: Arrays) -> list[np.ndarray]:
    return [value for value in call.values() if isinstance(value, np.ndarray)]


def _dimension(
    name: str, places: list[tuple[TensorSpec, int]], model: Model, calls: Sequence[Arrays]
) -> Dimension:
    """`calls` has the smallest first."""
    (spec, axis), kept = places[0], model.state.values()
    grows = "encoder" not in spec.name and all(
        own.name in kept and at == len(own.dims) - 2 > 0 for own, at in places
    )
    low = 0 if grows else 1
    if seen := tuple(np.shape(call[spec.name])[axis] for call in calls if spec.name in call):
        return Dimension(min(low, *seen), (seen[len(seen) // 2], seen[0], seen[-1]), seen)
    return Dimension(low, _PAST if grows else _guess(name, spec, axis))


def _guess(name: str, spec: TensorSpec, axis: int) -> tuple[int, ...]:
    rank, name = len(spec.dims), name.lower()
    if "batch" in name or (not axis and rank > 1 and not re.search("seq|len|time|frame", name)):
        return _BATCH
    if "float" not in spec.dtype and spec.dtype != "uint8":
        return _TOKENS
    if rank > 3:
        return _PIXELS if rank == 4 else _VOXELS
    alone = axis == rank - 1 and all(size == 1 for size in spec.dims[1:-1])
    return _SAMPLES if alone and re.search("sample|wav|audio", name + spec.name) else _TOKENS
