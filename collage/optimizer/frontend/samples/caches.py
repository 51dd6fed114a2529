"""Key-value caches that a decoder has made itself, for calls that are otherwise made up.

On a cache of noise, a decoder amplifies its own rounding until two right answers have nothing in
common. So one that rounds could not be checked there.
"""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from collage.errors import ModelError, UnavailableError
from collage.graph import sizes, state
from collage.graph.model import Model
from collage.optimizer.accuracy.reference import OnnxRuntimeReference
from collage.optimizer.accuracy.tolerance import rounds_values
from collage.optimizer.frontend.samples.resizing import resized
from collage.runtime.sizes import Sizes
from collage.runtime.spec import Arrays

_MOST_STEPS = 32
"""After these, the rows so far are repeated."""


def with_own_caches(
    model: Model, calls: Sequence[Arrays], made_up: Callable[[Sizes], Arrays]
) -> list[Arrays]:
    """The calls, each with the start of one conversation. `made_up` gives a call of any sizes."""
    caches = state.caches(model)
    needed = max((call[cache.past].shape[-2] for call in calls for cache in caches), default=0)
    if not needed or not rounds_values(model):
        return list(calls)
    symbols, first = [symbol for symbol in model.symbols if symbol.given], caches[0].past
    past, new = (sizes.symbols_in([size]) for size in (caches[0].rows, caches[0].added))
    rows: Arrays = {}
    step: Arrays = {}

    def steps() -> Iterator[Arrays]:
        """The reference asks for each only after it has answered the one before."""
        for _ in range(_MOST_STEPS):
            if (have := rows[first].shape[-2] if rows else 0) >= needed:
                return
            wanted = {s: have if s in past else needed - have if s in new else 1 for s in symbols}
            call = made_up({symbol.name: symbol.nearest(size) for symbol, size in wanted.items()})
            step.update(_holding(call, caches, rows))
            yield step

    try:
        for values in OnnxRuntimeReference(model, 0).each(steps(), [c.present for c in caches]):
            for cache in caches:
                added = values[cache.present][..., step[cache.past].shape[-2] :, :]
                earlier = rows.get(cache.past, added[..., :0, :])
                rows[cache.past] = np.concatenate([earlier, added], axis=-2)
    except (ModelError, UnavailableError):  # made-up data may not suit the model
        return list(calls)
    return [_holding(call, caches, rows) for call in calls]


def _holding(call: Arrays, caches: Sequence[state.Cache], rows: Arrays) -> Arrays:
    """With zeros, where there are no rows yet."""
    shapes = {cache.past: call[cache.past] for cache in caches}
    return call | {n: resized(rows.get(n, old[..., :0, :]), old.shape) for n, old in shapes.items()}
