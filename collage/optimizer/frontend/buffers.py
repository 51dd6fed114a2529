"""Caches that a client keeps at their full length, and may bind as both the past and the present.

`GroupQueryAttention` reads only as many rows of those as the mask is long. So such a model is
optimized as one whose cache grows, and the native module serves both kinds of call by one program.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from collage.graph import attention, state
from collage.graph.model import Model
from collage.graph.operators import operator
from collage.optimizer.frontend.shapes.inputs import name_for, names_in
from collage.optimizer.frontend.state import tokens_and_masks
from collage.runtime.spec import Arrays
from collage.runtime.state import BUFFERS
from collage.settings.options import Options

_LENGTHS = "total", "added"


def as_growing(
    model: Model, options: Options, given: Sequence[Arrays]
) -> tuple[Options, list[Arrays]]:
    """With only the rows that are in use. A fixed length becomes a range in `model`."""
    caches, (tokens, masks) = _only_attended(model), tokens_and_masks(model)
    ranks = [len(model.spec(name).shape or ()) for name in (*masks[:1], *caches)]
    if not caches or ranks != [2] + [4] * len(caches):
        return options, list(given)
    model.metadata = model.metadata | {BUFFERS: True}

    def shortened(call: Arrays) -> Arrays:
        if any(np.ndim(call.get(name, 0)) < 2 for name in (tokens, masks[0], *caches)):
            return call
        total, added = np.shape(call[masks[0]])[-1], np.shape(call[tokens])[1]
        if not all(added <= total <= np.shape(call[name])[-2] for name in caches):
            return call
        return call | {name: np.asarray(call[name])[..., : total - added, :] for name in caches}

    dims, (rows, length) = dict(options.dims), (model.spec(n).dims for n in (caches[0], masks[0]))
    full, mask = dims.get(str(rows[2]), rows[2]), dims.get(str(length[-1]))
    if isinstance(full, int):
        presents = (out["shape"] for out in model.metadata["outputs"] if out["name"] in model.state)
        declared = isinstance(rows[2], int) and all(own[2:3] == [full] for own in presents)
        longest = mask[-1] if isinstance(mask, range) else mask
        if not (declared or (isinstance(longest, int) and longest <= full)):
            return options, list(given)
        taken = names_in({name: model.spec(name) for name in model.inputs})
        past = rows[2] if isinstance(rows[2], str) else name_for(caches[0], 2, taken)
        for name in caches:
            shape = model.spec(name).dims
            model.set_shape(
                name, model.types[name].tensor_type.elem_type, (*shape[:2], past, shape[3])
            )
        dims = {name: size for name, size in dims.items() if name != length[-1]}
        dims[past] = range(full)
    return replace(options, dims=dims), list(map(shortened, given))


def _only_attended(model: Model) -> list[str]:
    """All the state, if nothing else in the model could tell that it has more rows."""
    for present, past in model.state.items():
        users = model.users(past)
        if len(users) != 1 or operator(users[0]) != attention.OPERATOR or model.users(present):
            return []
        if (past, present) not in zip(users[0].input[3:5], users[0].output[1:], strict=False):
            return []
    return list(model.state.values())


def lengths(model: Model) -> dict[str, tuple[str, int]]:
    """Once it has sizes: the input and the axis that give a call's `total` and `added` rows."""
    caches = state.growing(model) if model.metadata.get(BUFFERS) else []
    own = {(cache.rows + cache.added, cache.added) for cache in caches}
    if len(own) != 1 or len(caches) != len(model.state):
        return {}
    specs = (model.spec(name) for name in model.inputs if name not in model.state.values())
    places = {n: (spec.name, axis) for spec in specs for axis, n in enumerate(spec.shape or ())}
    found = {key: places[n] for key, n in zip(_LENGTHS, own.pop(), strict=True) if n in places}
    return found if len(found) == len(_LENGTHS) else {}
