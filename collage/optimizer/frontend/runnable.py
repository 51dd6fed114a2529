"""Finding the sizes in a range at which a model can run, such as the multiples of 32."""

from collections.abc import Iterator, Sequence

import numpy as np

from collage.errors import OptionError
from collage.graph.model import Model
from collage.graph.sizes import MOST_ENUMERATED, Symbol
from collage.optimizer.frontend.shapes.conditions import Condition, conditions
from collage.optimizer.frontend.shapes.inputs import fix_sizes
from collage.optimizer.rewrites.clean import clean
from collage.runtime.spec import Arrays
from collage.settings.options import Options
from collage.settings.sizes import describe, plainest

_PAST_THE_RANGE = 1024  # sizes: a short range may not show how the good ones repeat
_PROBES = np.arange(1, 129)
_MOST_PROBED = 8192
_MOST_RUNS = 16  # of good sizes, in one period


def with_sizes(
    general: Model, options: Options, given: Sequence[Arrays]
) -> tuple[Model, list[str]]:
    """The model cleaned at the sizes that it can run, and notes on how those differ from the ask.

    Shapes are unknown past a node whose inputs may not fit, so each finding can lead to another.
    """
    named = {size for name in general.inputs for size in general.spec(name).shape or ()}
    found: dict[str, int | range | str] = {}
    notes: dict[str, str] = {}
    while True:
        model = general.copy()
        model.general = general
        fix_sizes(model, options, given, found)
        clean(model, symbolic=True)
        required = conditions(model)
        if tied := _same_dimensions(required, named, given):
            found |= tied
            notes |= {
                b: f"{b} is taken to be {a}, as the model pairs them." for b, a in tied.items()
            }
            continue
        narrower = {}
        for symbol in (symbol for symbol in model.symbols if symbol.given):
            own = [c for c in required if symbol in c.symbols and not c.relates]
            if result := _narrowed(symbol, own, given, first=symbol.name not in found):
                narrower[symbol.name], notes[symbol.name] = result
        if not narrower:
            return model, list(notes.values())
        found |= narrower


def _same_dimensions(
    required: list[Condition], named: set[object], given: Sequence[Arrays]
) -> dict[str, str]:
    """A file with no names for its dimensions cannot say that two inputs share their batch."""
    tied: dict[str, str] = {}
    for condition in (c for c in required if c.test is np.equal and len(c.symbols) == 2):
        kept, other = sorted(condition.symbols, key=lambda s: (s.name not in named, s.name))
        plain = set(condition.sides) == {kept.dim, other.dim} and kept.sizes == other.sizes
        agree = _sizes_in(given, kept) == _sizes_in(given, other)
        # It is then a sum of one term, which a name with a plus sign in it cannot be.
        if plain and agree and other.name not in named and "+" not in kept.name:
            tied[other.name] = kept.name
    return tied


def _sizes_in(calls: Sequence[Arrays], symbol: Symbol) -> list[int]:
    return [np.shape(call[symbol.anchor])[symbol.axis] for call in calls if symbol.anchor in call]


def _narrowed(
    symbol: Symbol, required: list[Condition], given: Sequence[Arrays], first: bool
) -> tuple[int | range, str] | None:
    """Fewer sizes for the symbol, and why, if some of its sizes cannot run."""
    asked = symbol.sizes
    if not required or len(asked) > MOST_ENUMERATED:
        return None
    tried = range(asked.start, asked.stop + _PAST_THE_RANGE * asked.step, asked.step)
    good, culprit = _runs(symbol, tried, required)
    if culprit is None:
        return None
    what, node = f"{symbol.name}={describe(asked)}", culprit.node
    where = f"node {node.name!r} ({node.op_type})"
    if not good[: len(asked)].any():
        if not first:
            return None
        nearest = f", such as one with {tried[int(good.argmax())]}" if good.any() else ""
        raise OptionError(
            f"The model cannot run at any size in {what}: the shapes do not fit at {where}. "
            f"Give another range{nearest}."
        )
    seen = _sizes_in(given, symbol)
    choices = (range(s.start, min(s.stop, asked.stop), s.step) for s in _progressions(tried, good))
    best = min(
        filter(None, choices),
        key=lambda s: (s.start % s.step > 0, -sum(n in s for n in seen), s.step, s.start % s.step),
        default=None,
    )
    if best is None:
        return None
    return plainest(best), (
        f"The module is for {symbol.name}={describe(plainest(best))}, since the shapes at {where} "
        f"do not fit at every size in {describe(asked)}."
    )


def _runs(
    symbol: Symbol, tried: range, required: list[Condition]
) -> tuple[np.ndarray, Condition | None]:
    """Which sizes can run with some sizes of the other symbols, and what stops one in the range."""
    values = {symbol: np.arange(tried.start, tried.stop, tried.step)[:, None]}
    good, culprit = np.ones((len(tried), 1), bool), None
    for condition in required:
        if len(condition.symbols) == 1 or len(tried) <= _MOST_PROBED:
            others = {other: _probes(other) for other in condition.symbols - {symbol}}
            good = good & condition.holds(values | others)
            if culprit is None and not good[: len(symbol.sizes)].any(axis=1).all():
                culprit = condition
    return np.any(good, axis=1), culprit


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
