"""Made-up calls for a decoder, whose mask, positions and lengths must agree with its cache."""

from collections.abc import Callable, Collection, Mapping

import numpy as np

from collage.graph import sizes, state
from collage.graph.model import Model
from collage.graph.sizes import Symbol
from collage.runtime.spec import Arrays

_PAST_WHEN_DECODING, _PROMPT = 0.85, 0.7  # of the way through a range, on a logarithmic scale
_FEWEST = 32  # tokens in either, whatever the real calls have


def agreeing(call: Arrays, past: int, new: int, tokens: Collection[str] = ()) -> Arrays:
    """For a call that adds `new` rows to a cache of `past`. `tokens` are known to be indices."""
    made = dict(call)
    for name, value in call.items():
        if not isinstance(value, np.ndarray) or "encoder" in name:
            continue
        whole, length = value.dtype.kind in "biu", value.shape[-1:]
        if whole and "position" in name and length == (new,):
            own = past + np.arange(new)
        elif whole and name == "seqlens_k":
            own = np.array(past + new - 1)
        elif "mask" in name and value.ndim == 2 and length == (past + new,) and name not in tokens:
            own = np.array(1)
        else:
            continue
        made[name] = np.broadcast_to(own, value.shape).astype(value.dtype, order="C")
    return made


def for_model(model: Model, call: Arrays, hints: Mapping[str, int]) -> Arrays:
    for cache in state.caches(model)[:1]:
        own = sizes.measure((symbol for symbol in model.symbols if symbol.given), call)
        if all(symbol.given for symbol in sizes.symbols_in([cache.added])):
            new = sizes.over(cache.added, {s: own[s.name] for s in model.symbols if s.given})
            return agreeing(call, call[cache.past].shape[-2], int(new), hints)
    return call


def points(model: Model, between: Callable[[Symbol, float], int]) -> list[dict[Symbol, int]]:
    """Where to measure: one token late in a text, and a prompt. Empty for other models."""
    symbols, caches = [symbol for symbol in model.symbols if symbol.given], state.growing(model)
    if not caches:
        return []
    past, new = (sizes.symbols_in([size]) for size in (caches[0].rows, caches[0].added))

    def late(symbol: Symbol, part: float) -> int:
        return (
            symbol.nearest(max(*symbol.usual, _FEWEST)) if symbol.usual else between(symbol, part)
        )

    usual = {s: s.usual[0] if s.usual else between(s, 0.5 if s.axis else 0.0) for s in symbols}
    usual |= {symbol: symbol.low for symbol in past | new}
    token = usual | {symbol: late(symbol, _PAST_WHEN_DECODING) for symbol in past}
    return [token, usual | {symbol: late(symbol, _PROMPT) for symbol in new}][: 1 + bool(new)]
