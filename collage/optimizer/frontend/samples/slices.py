"""Parts of the user's large calls, which tell as much as the whole ones in far less time."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from collage.graph import sizes
from collage.graph.model import Model
from collage.graph.rows import batched_inputs
from collage.graph.work import product_weights, total_work, volume
from collage.optimizer.accuracy.reference import OnnxRuntimeReference
from collage.optimizer.frontend.samples import points
from collage.runtime.spec import Arrays

_USES, _WORK = 512, 2e9
"""For each thread, a slice uses each weight so often, and has so much work."""
_MOST_VOLUME = 1 << 28  # elements in all of a call's values
_FOR_A_CHECK = 4  # times fewer rows


def sliced(model: Model, calls: Sequence[Arrays], threads: int) -> list[Arrays]:
    """Each call itself, or else its first rows, or a corner of it if even one row is huge."""
    symbols = [symbol for symbol in model.symbols if symbol.given]
    if model.state or not (symbols and calls):
        return list(calls)
    names, work, elements = batched_inputs(model), total_work(model), volume(model)
    enough = threads * max(2 * _USES * product_weights(model), _WORK)

    def part(call: Arrays) -> Arrays:
        at = {symbol: np.shape(call[symbol.anchor])[symbol.axis] for symbol in symbols}
        share = min(enough / _count(work, at), _MOST_VOLUME / _count(elements, at))
        if names and (rows := math.ceil(share * len(call[names[0]]))) < len(call[names[0]]):
            call = call | {name: call[name][:rows].copy() for name in names}
        return _cropped(model, call, symbols, lambda at: _count(elements, at) <= _MOST_VOLUME)

    return list(map(part, calls))


def for_a_check(model: Model) -> Callable[[Arrays], Arrays]:
    """Of a call that has been sliced and is not timed, fewer rows yet."""
    names = batched_inputs(model)
    return lambda call: call | {n: call[n][: math.ceil(len(call[n]) / _FOR_A_CHECK)] for n in names}


def _count(elements: sizes.Size, at: dict[sizes.Symbol, int]) -> float:
    return max(float(sizes.over(elements, at)), 1)


def _cropped(
    model: Model,
    call: Arrays,
    symbols: list[sizes.Symbol],
    fits: Callable[[dict[sizes.Symbol, int]], bool],
) -> Arrays:
    """The longest open dimension is halved in turn. The model must run what is left."""
    at = whole = {symbol: np.shape(call[symbol.anchor])[symbol.axis] for symbol in symbols}
    while not fits(at) and (
        open_ := [s for s in symbols if s.usual and s.nearest(at[s] / 2) < at[s]]
    ):
        longest = max(open_, key=at.__getitem__)
        at = at | {longest: longest.nearest(at[longest] / 2)}
    if at == whole:
        return call
    corner = points.at_sizes(model, call, {symbol.name: size for symbol, size in at.items()})
    return corner if all(OnnxRuntimeReference(model, 0).runs([corner])) else call
