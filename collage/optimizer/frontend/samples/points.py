"""The sizes at which a model with ranges is measured and checked, and data of those sizes."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from collage.errors import GuardFailed, UnavailableError
from collage.graph.indices import Indices
from collage.graph.model import Model
from collage.graph.sizes import Symbol, stored
from collage.optimizer.accuracy.reference import OnnxRuntimeReference
from collage.optimizer.frontend.samples import decoders, generate, overriding
from collage.optimizer.frontend.samples.caches import with_own_caches
from collage.optimizer.frontend.samples.resizing import resized
from collage.runtime.sizes import Sizes, evaluate
from collage.runtime.spec import Arrays, TensorSpec

_MEASURED = (0.5, 0.0, 0.85)  # of the way through each range, on a logarithmic scale
_MOST_POINTS = 3
_APART = 4.0  # times the elements: points that are closer would tell the same


def spread(
    model: Model, indices: Indices, given: list[Arrays], rng: np.random.Generator
) -> tuple[list[Arrays], list[Arrays]]:
    """Calls to measure on, the most typical first, and more to check on. Real ones come first."""
    symbols = [symbol for symbol in model.symbols if symbol.given]

    def call(fractions: Any) -> Arrays:
        return sized({s.name: _between(s, at) for s, at in zip(symbols, fractions, strict=True)})

    def sized(sizes: Sizes) -> Arrays:
        specs = [_at(model.spec(name), sizes) for name in model.inputs]
        if not given:
            made = generate(specs, indices.hints, rng, model.defaults)
        else:
            made = {spec.name: _resized(given[0][spec.name], spec) for spec in specs}
        return decoders.for_model(model, made, indices.hints)

    by_size = sorted(given, key=_elements)
    real = [by_size[len(given) // 2], by_size[0], by_size[-1]] if given else []
    decoding = decoders.fractions(model)
    measured = decoding or [[part] * len(symbols) for part in _MEASURED]
    made = list(map(call, measured))
    # The largest, each range's top with the others' bottoms, and somewhere that is nothing special.
    corners = [[1.0] * len(symbols), *np.eye(len(symbols))[: len(symbols) * (len(symbols) > 1)]]
    made += [call(part) for part in (*corners, rng.random(len(symbols)))]
    made[-1] = overriding(model, made[-1], rng)
    made = with_own_caches(model, made, sized)
    valid = _valid(model, made)
    points: list[Arrays] = []
    usual = [sample for sample in made[: len(measured)] if id(sample) in valid]
    if decoding:  # a token and a prompt are unlike, whatever their sizes
        points = list({tuple(map(np.shape, call.values())): call for call in usual}.values())
    for sample in () if points else (*real, *usual):
        ratios = (_elements(sample) / _elements(other) for other in points)
        if len(points) < _MOST_POINTS and all(max(r, 1 / r) >= _APART for r in ratios):
            points.append(sample)
    if not points:
        OnnxRuntimeReference(model, 1).values(made[0], model.outputs)  # raises, and says why
    others = [*given, *(sample for sample in made if id(sample) in valid)]
    return points, [sample for sample in others if all(sample is not p for p in points)]


def fitted(model: Model, as_asked: Model, given: list[Arrays]) -> list[Arrays]:
    """Real calls with their defaults, at the nearest sizes in ranges that have been narrowed."""
    asked = {symbol.name: symbol.sizes for symbol in as_asked.symbols}
    symbols, calls = [symbol for symbol in model.symbols if symbol.given], []
    for call in given:
        whole = model.defaults | call
        if whole.keys() == set(model.inputs):  # or checking it says what is wrong
            own = {s: np.shape(whole[s.anchor])[s.axis] for s in symbols}
            sizes = {s.name: s.nearest(n) if n in asked[s.name] else n for s, n in own.items()}
            moves = any(sizes[symbol.name] != size for symbol, size in own.items())
            for name in model.inputs if moves else whole.keys() - call.keys():
                whole[name] = _resized(whole[name], _at(model.spec(name), sizes))
        calls.append(whole)
    return calls


def past_guards(
    model: Model, points: list[Arrays], mended: Callable[[Arrays], Iterable[Arrays]]
) -> list[Arrays]:
    """With a call that is like it, for each that a guard refuses before it has found a size."""
    found, reference = (
        [s.anchor for s in model.symbols if not s.given],
        OnnxRuntimeReference(model, 0),
    )

    def passing(point: Arrays) -> Arrays:
        calls = [point, *mended(point)]
        for call, result in zip(calls, reference.attempts(calls, found), strict=True):
            if not isinstance(result, GuardFailed):
                return call
        raise NotImplementedError("its guard refuses a call that it would be measured on")

    return list(map(passing, points)) if found else points


def record(model: Model, points: Sequence[Arrays]) -> None:
    """Note each symbol's value at each point. Some are found out only by running the model."""
    found = [symbol.anchor for symbol in model.symbols if not symbol.given]
    seen = list(points)
    if found:
        values = OnnxRuntimeReference(model, 0).each(points, found)
        seen = [point | own for point, own in zip(points, values, strict=True)]
    for symbol in model.symbols:
        symbol.points = tuple(int(np.shape(s[symbol.anchor])[symbol.axis]) for s in seen)


def _between(symbol: Symbol, part: float) -> int:
    shift = 1 - min(symbol.low, 1)
    low, high = symbol.low + shift, symbol.high + shift
    return symbol.nearest(low * (high / low) ** part - shift)


def _at(spec: TensorSpec, sizes: Sizes) -> TensorSpec:
    if not _is_sized(spec):
        return spec
    return TensorSpec(spec.name, evaluate([stored(size) for size in spec.dims], sizes), spec.dtype)


def _resized(value: object, spec: TensorSpec) -> object:
    return resized(value, spec.dims) if isinstance(value, np.ndarray) and _is_sized(spec) else value


def _is_sized(spec: TensorSpec) -> bool:
    """Strings can be too, though they have no place in planned memory."""
    return spec.shape is not None and not any(isinstance(size, str) for size in spec.shape)


def _elements(sample: Arrays) -> int:
    return max(sum(np.size(v) for v in sample.values() if isinstance(v, np.ndarray)), 1)


def _valid(model: Model, samples: list[Arrays]) -> set[int]:
    """Made-up data may not suit the model, and nor may every mix of sizes within the ranges."""
    try:
        reference = OnnxRuntimeReference(model, 0)
    except UnavailableError:
        return set(map(id, samples))
    return {id(sample) for sample, ran in zip(samples, reference.runs(samples), strict=True) if ran}
