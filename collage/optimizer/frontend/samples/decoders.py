"""Made-up calls for a decoder, whose mask, positions and lengths must agree with its cache."""

from collections.abc import Collection, Mapping

import numpy as np

from collage.graph import sizes, state
from collage.graph.model import Model
from collage.runtime.spec import Arrays

_PAST_WHEN_DECODING, _PROMPT = 0.85, 0.7  # of the way through a range, on a logarithmic scale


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


def fractions(model: Model) -> list[list[float]]:
    """Where in each range to measure: one token late in a text, and a prompt. Empty for others."""
    symbols, caches = [symbol for symbol in model.symbols if symbol.given], state.growing(model)
    if not caches:
        return []
    past, new = (sizes.symbols_in([size]) for size in (caches[0].rows, caches[0].added))
    others = [
        0.0 if symbol.anchor in model.inputs and not symbol.axis else 0.5 for symbol in symbols
    ]
    return [
        [
            own[0] if s in past else own[1] if s in new else rest
            for s, rest in zip(symbols, others, strict=True)
        ]
        for own in ((_PAST_WHEN_DECODING, 0.0), (0.0, _PROMPT))[: 1 + bool(new)]
    ]
