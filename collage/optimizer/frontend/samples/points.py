"""The sizes at which a model with ranges is measured and checked, and data of those sizes."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from collage.errors import GuardFailed, UnavailableError
from collage.graph import work
from collage.graph.indices import Indices
from collage.graph.model import Model
from collage.graph.sizes import Symbol, over, stored
from collage.optimizer.accuracy.provoked import provoked
from collage.optimizer.accuracy.reference import OnnxRuntimeReference
from collage.optimizer.frontend.samples import bodies, decoders, generate, make_samples, overriding
from collage.optimizer.frontend.samples.caches import with_own_caches
from collage.optimizer.frontend.samples.resizing import resized
from collage.runtime.sizes import Sizes, evaluate
from collage.runtime.spec import Arrays, TensorSpec

_MEASURED = (0.5, 0.0, 0.85)  # of the way through each stated range, on a logarithmic scale
_MOST_POINTS = 3
_APART = 4.0  # times the elements: points that are closer would tell the same
_ENOUGH = 1 << 20  # elements in all of a call's values, for kernels to be chosen as for larger ones
_AFFORDABLE = 3  # times those of the largest point, for a call that is only checked
_FAR = 4  # times an open dimension's usual size

_At = dict[Symbol, int]


def spread(
    model: Model, indices: Indices, given: list[Arrays], rng: np.random.Generator
) -> tuple[list[Arrays], list[Arrays]]:
    """Calls to measure on, the most typical first, and more to check on. Real ones come first."""
    symbols = [symbol for symbol in model.symbols if symbol.given]

    def sized(sizes: Sizes) -> Arrays:
        specs = [_at(model.spec(name), sizes) for name in model.inputs]
        if given:
            made = at_sizes(model, given[0], sizes)
        else:
            made = generate(specs, indices.hints, rng, model.defaults)
        return decoders.for_model(model, made, indices.hints)

    by_size = sorted(given, key=_elements)
    real = [by_size[len(given) // 2], by_size[0], by_size[-1]] if given else []
    elements, decoding = work.volume(model), decoders.points(model, _between)

    def volume(at: _At) -> int:
        return int(over(elements, at))

    measured = decoding or [
        {s: s.usual[at] if s.usual else _between(s, part) for s in symbols}
        for at, part in enumerate(_MEASURED)
    ]
    measured += [] if decoding else _larger(measured[-1], volume)
    most = max(_AFFORDABLE * max(map(volume, measured)), _ENOUGH)
    wanted = [*measured, *_corners(symbols, lambda at: volume(at) <= most, rng)]
    made = [sized({s.name: size for s, size in _under_ceilings(at).items()}) for at in wanted]
    made[-1] = overriding(model, made[-1], rng)
    made = with_own_caches(model, made, sized)
    if real and all(symbol.usual for symbol in symbols) and not decoding:
        made[: len(real)] = real  # which have just those sizes
    valid = _valid(model, [call for call in made if all(call is not own for own in real)])
    points: list[Arrays] = []
    usual = [sample for sample in made[: len(measured)] if id(sample) in valid]
    if decoding:  # a token and a prompt are unlike, whatever their sizes
        points = list({_shapes(call): call for call in usual}.values())
    for sample in () if points else (*real, *usual):
        ratios = (_elements(sample) / _elements(other) for other in points)
        if len(points) < _MOST_POINTS and all(max(r, 1 / r) >= _APART for r in ratios):
            points.append(sample)
    if not points:
        OnnxRuntimeReference(model, 1).values(made[0], model.outputs)  # raises, and says why
    unlike = {_shapes(call): call for call in made if id(call) in valid}
    others = make_samples(model, indices, given, rng) if len(given) == 1 else given
    return points, [s for s in (*others, *unlike.values()) if all(s is not p for p in points)]


def at_sizes(model: Model, call: Arrays, sizes: Sizes) -> Arrays:
    return {name: _resized(call[name], _at(model.spec(name), sizes)) for name in model.inputs}


def _larger(largest: _At, volume: Callable[[_At], int]) -> list[_At]:
    """If even that is tiny: the kernels that suit it would be slow on the large calls to come."""
    at, growing = largest, [symbol for symbol in largest if symbol.usual]
    for symbol in [s for s in growing if not s.axis] * 6 or growing * 6:
        if volume(at) < _ENOUGH:
            at = at | {symbol: symbol.nearest(2 * at[symbol])}
    return [at] * (at != largest)


def _corners(
    symbols: list[Symbol], affordable: Callable[[_At], bool], rng: np.random.Generator
) -> Iterator[_At]:
    """The least, the largest, each top with the others' bottoms, and somewhere in between.

    An open dimension goes to its top only where that is cheap, and else a little past the usual.
    """
    lows = {s: s.low for s in symbols}
    yield lows
    yield {s: s.low if s.usual else int(s.high) for s in symbols}
    for s in symbols:
        usual = max(s.usual, default=s.high)
        tops = (
            lows | {s: s.nearest(n)} for n in (s.high, usual * 1.3 + 2) if n <= _FAR * usual + 2
        )
        yield next((at for at in tops if not s.usual or affordable(at)), lows)
    yield {s: _between(s, rng.uniform(0.4, 0.8) if s.usual else rng.random()) for s in symbols}


def _under_ceilings(at: _At) -> _At:
    """With the largest of a sum that is too large made smaller."""
    for total, most in (ceiling for symbol in at for ceiling in symbol.ceilings):
        for s in sorted(total.symbols, key=lambda each: (-at[each], each.name)):
            at = at | {s: s.nearest(at[s] - max(total.fold(at.get) - most + s.step - 1, 0))}
    return at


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


def record(model: Model, points: Sequence[Arrays], outer: Sequence[Symbol] = ()) -> list[str]:
    """Note each symbol's value at each point. Some are found out only by running the model.

    Where one is then 0, it has the value at which its kernels are measured. Gives notes.
    """
    own = [symbol for symbol in model.symbols if symbol not in outer]
    found, seen = [symbol.anchor for symbol in own if not symbol.given], list(points)
    if found:
        values = OnnxRuntimeReference(model, 0).each(points, found)
        seen = [point | each for point, each in zip(points, values, strict=True)]
    for symbol in own:
        symbol.points = tuple(int(np.shape(s[symbol.anchor])[symbol.axis]) for s in seen)
    unseen = [s for s in own if not s.given and not any(s.points)]
    if (empty := [s for s in own if not s.given and 0 in s.points]) and (other := provoked(model)):
        results = OnnxRuntimeReference(other, 0).attempts(points, found)
        seen = [a | b if isinstance(b, dict) else a for a, b in zip(seen, results, strict=True)]
        for s in empty:
            pairs = zip(s.points, seen, strict=True)
            s.points = tuple(size or int(np.shape(each[s.anchor])[s.axis]) for size, each in pairs)
    for node in (node for node in model.nodes if node.name in model.control):
        with contextlib.suppress(UnavailableError):
            bodies.find(model, node, points)
        for body in model.control[node.name].bodies:
            if first := next(iter(body.samples.values()), None):
                calls = [body.samples.get(at, first) for at in range(len(points))]
                record(body.model, calls, model.symbols)
    return [
        f"On the calls that were measured, the model found nothing for {s.anchor!r}. The kernels "
        f"that read it were checked {'on made-up finds' if any(s.points) else 'only so'}. To check "
        "the whole module on real finds, have such a call in --inputs."
        for s in unseen[:1]
    ]


def _between(symbol: Symbol, part: float) -> int:
    shift = 1 - min(symbol.low, 1)
    low, high = symbol.low + shift, max(symbol.usual, default=symbol.high) + shift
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


def _shapes(sample: Arrays) -> tuple[object, ...]:
    return tuple(getattr(value, "shape", None) for value in sample.values())


def _elements(sample: Arrays) -> int:
    return max(sum(np.size(v) for v in sample.values() if isinstance(v, np.ndarray)), 1)


def _valid(model: Model, samples: list[Arrays]) -> set[int]:
    """Made-up data may not suit the model, and nor may every mix of sizes within the ranges."""
    try:
        reference = OnnxRuntimeReference(model, 0)
    except UnavailableError:
        return set(map(id, samples))
    return {id(sample) for sample, ran in zip(samples, reference.runs(samples), strict=True) if ran}
