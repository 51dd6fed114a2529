"""Calls that a group's real values seldom are, made from its types and from what can arrive.

Each comes with the reference's answers, less those that have no one right value, and with an
allowance for how far the reference itself moves when the inputs move by their own rounding.
"""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass

import numpy as np

from collage.errors import ModelError, UnavailableError
from collage.graph.group import Group
from collage.graph.intervals import Interval, numbers_of
from collage.graph.model import RELAX_DOMAIN
from collage.graph.operators import Trait, has
from collage.optimizer.accuracy import exactness
from collage.optimizer.accuracy.reference import OnnxRuntimeReference
from collage.runtime.compare import Tolerance, distance, pieces
from collage.runtime.externals.region import size_name
from collage.runtime.jobs import Check
from collage.runtime.sizes import Sizes
from collage.runtime.spec import Arrays
from collage.settings.options import TOLERANCES

OFFSET, LARGE, TIES = "a large offset", "large values", "ties and masked rows"
EXTREMES, INFINITIES, NAN = "extremes", "infinities", "NaN"
KINDS = OFFSET, LARGE, TIES, EXTREMES, INFINITIES, NAN

_JITTER = 2.5e-3  # of the tolerance: in float32, two steps or so
_TRANSFORMED_JITTER = 0.1  # Winograd's sums are off by that much of their terms
_MARGIN = 4.0  # times the spread
_GROSS = 10.0  # times the tolerance, on calls that look for faults and not for lost digits
_MUCH_WORK = 1e8  # with which one jittered call has enough elements to show the spread
_MASKING = -1e4
_HUGE = 1e30


@dataclass(frozen=True)
class Source:
    """What the hard values for one input are made from."""

    real: np.ndarray
    interval: Interval
    narrow: bool = False
    """Whether kernels may compute in a type with less range than float32."""
    into_softmax: bool = False

    @property
    def is_mask(self) -> bool:
        return bool(self.real.min() <= _MASKING and self.real.max() <= 0)

    @property
    def finite(self) -> Interval:
        whole = numbers_of(self.real.dtype.name)
        return Interval(max(whole.low, self.interval.low), min(whole.high, self.interval.high))


def hard_checks(
    group: Group,
    inputs: Arrays,
    expected: Arrays,
    tolerance: Tolerance,
    sizes: Sizes,
    threads: int,
    kinds: Container[str] = KINDS,
) -> dict[str, Check]:
    """By the kind of their values. The arguments are those of a real call, in plain layouts."""
    model = group.graph.model
    if any(n.random or n.finds or n.source.domain == RELAX_DOMAIN for n in group.nodes):
        return {}
    narrow = tolerance.rtol > TOLERANCES["fp32"]
    answers, masks = exactness.answers(group, narrow), exactness.masks(group)
    sources = {
        name: Source(np.asarray(inputs[name]), interval, narrow, name in masks)
        for name, interval in exactness.feeds(group).items()
        if np.size(inputs[name])
    }
    settled = [n for n in expected if n not in answers.unsettled and not model.spec(n).opaque]
    exact = [name for name in settled if name not in answers.rounded]
    rng, real = np.random.default_rng(0), {name: inputs[name] for name in group.inputs}
    calls: dict[str, tuple[list[str], list[Arrays]]] = {}
    for kind, names in _judged(group, answers, settled, exact, narrow):
        if kind not in kinds:
            continue
        made = {name: make(kind, source, rng) for name, source in sources.items()}
        made = {name: value for name, value in made.items() if value is not sources[name].real}
        if names and made:
            moved = (
                [] if set(names) <= set(exact) else _jittered(group, real | made, tolerance, rng)
            )
            calls[kind] = names, [real | made, *moved]
    results = _reference(group, [c for _, each in calls.values() for c in each], sizes, threads)
    checks = {}
    for kind, (names, each) in calls.items():
        want, *others = (next(results) for _ in each)
        if want is None:  # such as an index that has been computed to be outside its table
            continue
        if kind not in (INFINITIES, NAN):  # what overflows depends on the order of the work
            names = [name for name in names if name in exact or np.isfinite(want[name]).all()]
        slack = {name: tolerance.slack[name] for name in names if name in tolerance.slack}
        for name in set(names).difference(exact):
            scale = max(distance(value[name], value[name])[1] for value in (want, expected))
            spreads = (_spread(other[name], want[name]) for other in others if other)
            allowed = scale * tolerance.rtol * (1 if kind == OFFSET else _GROSS)
            slack[name] = max(slack.get(name, 0), allowed + _MARGIN * max(spreads, default=0))
        if names:
            rtol = 0.0 if kind == EXTREMES else tolerance.rtol
            allowance = dataclasses.replace(tolerance, rtol=rtol, slack=slack, shares={})
            checks[kind] = each[0], {name: want[name] for name in names}, allowance
    return checks


def make(kind: str, source: Source, rng: np.random.Generator) -> np.ndarray:
    """Hard values of one kind, or the real array itself where the kind means nothing for it."""
    real = source.real
    maker = (_FLOATS if real.dtype.kind == "f" else _INTEGERS).get(kind)
    if maker is None or (real.dtype.kind == "b" and kind != TIES):
        return real
    with np.errstate(over="ignore", invalid="ignore"):
        values = maker(source, rng)
    return real if values is None else np.asarray(values, real.dtype).reshape(real.shape)


def _judged(
    group: Group, answers: exactness.Answers, settled: list[str], exact: list[str], narrow: bool
) -> Iterator[tuple[str, list[str]]]:
    yield OFFSET, [name for name in settled if name not in answers.after_offset]
    yield from ((kind, settled) for kind in (LARGE, TIES))
    yield EXTREMES, [] if narrow else exact
    defined = [name for name in settled if name not in answers.after_infinity]
    decided = [n for n in defined if n in exact and not exactness.is_float(group.graph.model, n)]
    yield INFINITIES, defined if group.keeps_nan else decided
    yield NAN, [name for name in settled if group.keeps_nan and name not in answers.after_nan]


def _reference(
    group: Group, calls: list[Arrays], sizes: Sizes, threads: int
) -> Iterator[Arrays | None]:
    """None for each call that the reference refuses."""
    nodes = [node.source for node in group.nodes]
    part = dataclasses.replace(
        group.graph.model, nodes=nodes, inputs=list(group.inputs), general=None
    )
    fed = {size_name(name): np.array([size]) for name, size in sizes.items()}
    results: list[Arrays | None] = []
    while len(results) < len(calls):
        with contextlib.suppress(ModelError, UnavailableError):
            rest = [call | fed for call in calls[len(results) :]]
            for result in OnnxRuntimeReference(part, threads).each(rest, group.outputs):
                results.append(result)
        results.append(None)
    return iter(results)


def _jittered(
    group: Group, call: Arrays, tolerance: Tolerance, rng: np.random.Generator
) -> list[Arrays]:
    traits = (Trait.CONVOLUTION, Trait.REDUCES | Trait.NORMALIZES)
    convolves, normalizes = (any(has(n.source, each) for n in group.nodes) for each in traits)
    share = _TRANSFORMED_JITTER if convolves and not normalizes else _JITTER
    size = np.float32(share * max(tolerance.rtol, TOLERANCES["fp32"]))
    floats = [n for n, v in call.items() if isinstance(v, np.ndarray) and v.dtype.kind == "f"]

    def moved(value: np.ndarray) -> np.ndarray:
        signs, copy = rng.integers(2, size=value.shape, dtype=np.int8), np.array(value, order="C")
        with np.errstate(over="ignore", invalid="ignore"):
            for own, up in pieces(copy, signs):
                steps = own * (size * (2 * up - 1))
                own[:] = np.where(np.abs(own) < np.float32(_HUGE), own + steps, own)
        return copy

    count = 1 if sum(node.work for node in group.nodes) > _MUCH_WORK else 3
    return [call | {n: moved(call[n]) for n in floats} for _ in range(count if floats else 0)]


def _spread(other: np.ndarray, want: np.ndarray) -> float:
    spread = 0.0
    for a, b in pieces(np.asarray(other), np.asarray(want)):
        both = np.isfinite(a) & np.isfinite(b)
        spread = max(spread, float(np.abs(a[both].astype(float) - b[both]).max(initial=0)))
    return spread


def _rows(values: np.ndarray) -> np.ndarray:
    """A copy, along the last axis."""
    return np.array(values, order="C").reshape(-1, values.shape[-1] if values.ndim else 1)


def _scaled(
    source: Source, rng: np.random.Generator, offset: float, scale: float
) -> np.ndarray | None:
    """In units of the real values' deviation. Where they are bounded, the bounds are reached."""
    if source.is_mask or not np.isfinite(source.real).all():
        return None
    real, (low, high) = source.real, (source.finite.low, source.finite.high)
    if not (deviation := float(real.std(dtype=float))):
        real, deviation = real + rng.standard_normal(real.shape), 1.0
    if offset and offset * deviation > high > low + deviation:
        return np.clip(high * (1 - np.abs(real) / (offset * deviation)), low, high)
    return np.clip(real * scale + offset * deviation, low, high)


def _float_ties(source: Source, rng: np.random.Generator) -> np.ndarray:
    real, finite = source.real, source.finite
    if source.is_mask:
        rows = _rows(real)
        rows[0] = max(real.min(), finite.low)
        return rows
    few = np.clip([-1.5, -1, 0, 0, 0.5, 1, 2.5], finite.low, finite.high).astype(real.dtype)
    rows = _rows(np.asarray(few[rng.integers(len(few), size=real.shape, dtype=np.int8)]))
    if source.into_softmax and not source.narrow:
        rows[0] = finite.low
    elif len(rows) > 2:
        rows[0], rows[-1] = few[2], few[-1]
    return rows


def _sprinkled(source: Source, rng: np.random.Generator, values: list[float]) -> np.ndarray | None:
    """A few, so that most answers stay numbers, and a whole row of the first."""
    if not values:
        return None
    rows = _rows(source.real)
    places = rng.choice(rows.size, min(rows.size, max(len(values), min(rows.size // 16, 4))), False)
    rows.flat[places] = np.resize(values, len(places))
    if len(rows) > 2:
        rows[rng.integers(len(rows))] = values[0]
    return rows


def _infinities(source: Source, rng: np.random.Generator) -> np.ndarray | None:
    ends = (source.interval.low, source.interval.high)
    return _sprinkled(source, rng, [end for end in ends if math.isinf(end)])


def _among(source: Source, rng: np.random.Generator, numbers: list[int]) -> np.ndarray:
    low, high = math.ceil(source.finite.low), math.floor(source.finite.high)
    few = np.array([min(max(number, low), high) for number in numbers], source.real.dtype)
    return _rows(np.asarray(few[rng.integers(len(few), size=source.real.shape, dtype=np.int8)]))


def _offset_integers(source: Source, rng: np.random.Generator) -> np.ndarray:
    """Near each other and far from zero, as timestamps are."""
    base = int(source.finite.high) * 3 // 4
    return _among(source, rng, [base + step for step in range(-8, 8)])


def _large_integers(source: Source, rng: np.random.Generator) -> np.ndarray:
    """The ends, and just past what floats and narrower integers hold."""
    low, high = int(source.finite.low), int(source.finite.high)
    edges = [sign * (2**bits + 1) for bits in (0, 7, 15, 24, 31, 32, 53) for sign in (1, -1)]
    return _among(source, rng, [low, low + 1, high - 1, high, high // 3, low // 3, 0, *edges])


def _integer_ties(source: Source, rng: np.random.Generator) -> np.ndarray:
    rows = _among(source, rng, [0, 1, 1, 2])
    rows[0] = min(max(0, source.finite.low), source.finite.high)
    return rows


def _extreme_integers(source: Source, rng: np.random.Generator) -> np.ndarray:
    rows = _among(source, rng, [int(source.finite.low), int(source.finite.high)])
    rows[-1], rows[0] = int(source.finite.high), int(source.finite.low)
    return rows


_Maker = Callable[[Source, np.random.Generator], np.ndarray | None]
_FLOATS: dict[str, _Maker] = {
    OFFSET: lambda source, rng: _scaled(source, rng, 4 if source.narrow else 100, 1),
    LARGE: lambda source, rng: _scaled(source, rng, 0, 4 if source.narrow else 300),
    TIES: _float_ties,
    EXTREMES: lambda source, rng: _sprinkled(source, rng, [source.finite.low, source.finite.high]),
    INFINITIES: _infinities,
    NAN: lambda source, rng: _sprinkled(source, rng, [math.nan] * source.interval.nan),
}
_INTEGERS: dict[str, _Maker] = {
    OFFSET: _offset_integers,
    LARGE: _large_integers,
    TIES: _integer_ties,
    EXTREMES: _extreme_integers,
}
