"""Finding the sizes in a range at which a model can run, such as the multiples of 32."""

import bisect
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from collage.errors import OptionError
from collage.graph import sizes
from collage.graph.model import Model
from collage.graph.sizes import Dim, Least, Symbol
from collage.optimizer.frontend.shapes.conditions import Condition, conditions
from collage.optimizer.frontend.shapes.inputs import fix_sizes
from collage.optimizer.frontend.shapes.opening import Opened
from collage.optimizer.rewrites.clean import clean
from collage.runtime.spec import Arrays
from collage.settings.sizes import describe, plainest

_LONGEST_PERIOD = 1024  # of good sizes. A short range may not show how they repeat.
_PROBES = np.arange(1, 129)
_MOST_PROBED, _MOST_SEARCHED = 2048, 1 << 20
_MOST_RUNS = 16  # of good sizes, in one period

_Findings = dict[str, tuple[int | range | str, str]]
"""Other sizes for some dimensions, each with a note that says why."""


def with_sizes(
    general: Model, opened: Opened, given: Sequence[Arrays], spans: Mapping[str, int | range]
) -> tuple[Model, list[str]]:
    """The model cleaned at the sizes that it can run, and notes on how those differ from the ask.

    Shapes are unknown past a node whose inputs may not fit, so each finding can lead to another.
    """
    named = {size for name in general.inputs for size in general.spec(name).shape or ()}
    found: _Findings = {}
    ceilings: dict[str, tuple[Dim, int]] = {}
    while True:
        model = general.copy()
        model.general = general
        fix_sizes(model, opened.options, given, {**spans, **{n: s for n, (s, _) in found.items()}})
        for total, most in ceilings.values():
            _limit(model, total, most)
        for symbol in (symbol for symbol in model.symbols if symbol.name in opened.dimensions):
            symbol.usual = tuple(map(symbol.nearest, opened.dimensions[symbol.name].usual))
            symbol.points = symbol.usual[:1]
        clean(model, symbolic=True)
        required = conditions(model)
        more = _tied(required, named, given)
        if not more and (own := dict(_ceilings(required))).keys() - ceilings.keys():
            ceilings |= own
            continue
        for symbol in [symbol for symbol in model.symbols if symbol.given and not more]:
            bearing = [c for c in required if symbol in c.symbols and not c.relates]
            more |= _narrowed(symbol, bearing, given, first=symbol.name not in found)
        if not (more := more or _solved(required)):
            return model, [*(note for _, note in found.values()), *ceilings]
        found |= more


def _tied(required: list[Condition], named: set[object], given: Sequence[Arrays]) -> _Findings:
    """Many files do not say that two inputs share their batch, or that a size is a sum."""
    tied: _Findings = {}
    for condition in (c for c in required if c.test is np.equal and len(c.symbols) > 1):
        alone = (s for s in condition.symbols if s.dim in condition.sides and s.name not in tied)
        for one in sorted(alone, key=lambda s: ("+" in s.name, s.name not in named, s.name))[::-1]:
            (rest,) = (side for side in condition.sides if side != one.dim)
            others = sizes.symbols_in([rest])
            # A sum is written with plus signs, so no name in it may have one.
            text = "+".join(sorted(s.name for s in others))
            plain = rest == sum(s.dim for s in others) and text.count("+") < len(others)
            free = one.usual or (one.name not in named and {s.sizes for s in others} == {one.sizes})
            fresh = one not in others and all(s.name not in tied for s in others)
            if plain and free and fresh and all(_holds_on(condition, call) for call in given):
                tied[one.name] = text, f"{one} is taken to be {text}, as the model pairs them."
                break
    return tied


def _holds_on(condition: Condition, call: Arrays) -> bool:
    own = {s: np.array(n) for s in condition.symbols for n in _sizes_in([call], s)}
    return own.keys() != condition.symbols or bool(condition.holds(own))


def _sizes_in(calls: Sequence[Arrays], symbol: Symbol) -> list[int]:
    return [np.shape(call[symbol.anchor])[symbol.axis] for call in calls if symbol.anchor in call]


def _where(condition: Condition) -> str:
    return f"node {condition.node.name!r} ({condition.node.op_type})"


def _ceilings(required: list[Condition]) -> Iterator[tuple[str, tuple[Dim, int]]]:
    """Sums that have a limit, as the past and the new tokens have in a table of positions."""
    for condition in (each for each in required if not each.relates):
        terms = (fs for side in condition.sides if isinstance(side, Dim) for fs in side.terms)
        pairs = [(f.one, f.other) for factors in terms for f in factors if isinstance(f, Least)]
        for total, most in [condition.sides] if condition.test is np.less_equal else pairs:
            own = sizes.symbols_in([total])
            if not (isinstance(total, Dim) and isinstance(most, int) and len(own) > 1):
                continue
            lows = {s: np.array(s.low) for s in condition.symbols}
            past_it = (condition.holds(lows | {s: most + _PROBES}).any() for s in own)
            plain = total == sum(s.dim for s in own) and bool(condition.holds(lows))
            if plain and not sizes.surely(total, most) and not any(past_it):
                note = f"The module is for {total} up to {most}, the limit of {_where(condition)}."
                yield note, (total, most)


def _limit(model: Model, total: Dim, most: int) -> None:
    """`total` is in the symbols of an earlier attempt."""
    own = total.fold(lambda symbol: model.spec(symbol.anchor).dims[symbol.axis])
    for symbol in (symbols := sizes.symbols_in([own])):
        spare = most - own.fold(lambda each: each.low)
        symbol.high = min(symbol.high, symbol.low + max(spare, 0) // symbol.step * symbol.step)
        symbol.ceilings += ((own, most),) * (len(symbols) > 1)


def _solved(required: list[Condition]) -> _Findings:
    """Open dimensions that must come to a number together, as a picture's patches often must."""
    for condition in (each for each in required if each.relates):
        if all(s.usual for s in condition.symbols) and any(type(n) is int for n in condition.sides):
            square = np.arange(_MOST_PROBED)
            values = {
                s: np.r_[s.usual[0], square if s.axis else np.full_like(square, s.usual[0])]
                for s in condition.symbols
            }
            for at in np.flatnonzero(condition.holds(values))[:1]:
                return {s.name: _just(s, int(own[at]), condition) for s, own in values.items()}
    return {}


def _just(symbol: Symbol, size: int, condition: Condition) -> tuple[int, str]:
    return size, f"{symbol} is taken to be {size}, as the model needs at {_where(condition)}."


def _narrowed(
    symbol: Symbol, required: list[Condition], given: Sequence[Arrays], first: bool
) -> _Findings:
    """Fewer sizes for the symbol, if some of its sizes cannot run."""
    if not required:
        return {}
    asked = symbol.sizes
    span = _between_ends(symbol, required) if len(asked) > _MOST_PROBED else asked
    head = span[:_MOST_PROBED]
    tried = range(head.start, head.stop + _LONGEST_PERIOD * head.step, head.step)
    telling = np.r_[asked[0], head, asked[-1]]
    culprit = next((c for c in required if not _runs(symbol, telling, [c]).all()), None)
    if culprit is None:
        return {}
    good, seen = _runs(symbol, tried, required), _sizes_in(given, symbol)
    if not good[: len(head)].any():
        if not first or symbol.usual:
            return {}
        nearest = f", such as one with {tried[int(good.argmax())]}" if good.any() else ""
        raise OptionError(
            f"The model cannot run at any size in {symbol}={describe(asked)}: the shapes do not "
            f"fit at {_where(culprit)}. Give another range{nearest}."
        )
    choices = (
        range(s.start, span.stop if s[-1] + s.step > head[-1] else s.stop, s.step)
        for s in _progressions(tried, good)
    )
    best = min(
        filter(None, choices),
        key=lambda s: (s.start % s.step > 0, -sum(n in s for n in seen), s.step, s.start % s.step),
        default=asked,
    )
    if symbol.usual and seen and not any(size in best for size in seen):  # a 1 may be broadcast
        return {symbol.name: _just(symbol, seen[0], culprit)} if len(set(seen)) == 1 else {}
    if best == asked:
        return {}
    if symbol.usual and len(best) == 1:
        return {symbol.name: _just(symbol, best[0], culprit)}
    others = "other sizes" if symbol.usual else f"every size in {describe(asked)}"
    note = (
        f"The module is for {symbol}={describe(plainest(best))}, since the shapes at "
        f"{_where(culprit)} do not fit at {others}."
    )
    return {symbol.name: (plainest(best), note)}


def _between_ends(symbol: Symbol, required: list[Condition]) -> range:
    """Of a long range, the part from the first size that can run to the last."""
    every, own = symbol.sizes, [each for each in required if len(each.symbols) == 1]

    def good(start: int, count: int) -> np.ndarray:
        return np.flatnonzero(_runs(symbol, every[start : start + count], own))

    found = (int(at) for count in (_MOST_PROBED, _MOST_SEARCHED) for at in good(0, count)[:1])
    if (first := next(found, None)) is None:
        return every
    places = range(len(every))
    end = bisect.bisect_left(places, True, first, key=lambda at: not good(at, _LONGEST_PERIOD).size)
    return every[first:end]


def _runs(symbol: Symbol, tried: range | np.ndarray, required: list[Condition]) -> np.ndarray:
    """Which sizes can run with some sizes of the other symbols."""
    own = np.arange(tried.start, tried.stop, tried.step) if isinstance(tried, range) else tried
    good = np.ones((len(tried), 1), bool)
    for condition in required:
        others = {other: _probes(other) for other in condition.symbols - {symbol}}
        good = good & condition.holds({symbol: own[:, None]} | others)
    return np.asarray(np.any(good, axis=1))


def _probes(symbol: Symbol) -> np.ndarray:
    """Its first sizes, its first multiple of each small number, and its last size."""
    steps = np.r_[_PROBES - 1, -symbol.low % _PROBES // symbol.step, len(symbol.sizes)]
    return symbol.low + symbol.step * np.minimum(steps, len(symbol.sizes) - 1)


def _progressions(tried: range, good: np.ndarray) -> Iterator[range]:
    """The evenly spaced sets of good sizes that last from the first good one to the last."""
    first, last = map(int, np.flatnonzero(good)[[0, -1]])
    tried, good = tried[first : last + 1], good[first : last + 1]
    starts = np.flatnonzero(good[1:] & ~good[:-1]).tolist()
    periods = (start - starts[0] for start in starts[1 : _MOST_RUNS + 1]) if starts else [1]
    period = next((p for p in periods if np.array_equal(good[p:], good[:-p])), 0)
    for step in (step for step in range(1, period + 1) if not period % step):
        yield from (tried[start::step] for start in range(step) if good[start::step].all())
