"""The state that grows from call to call, as a key-value cache does."""

from dataclasses import dataclass

from collage.graph.model import Model
from collage.graph.sizes import Dim, Size, surely


@dataclass(frozen=True)
class Cache:
    """An input, and the output that is longer than it along the last axis but one."""

    past: str
    present: str
    rows: Size
    added: Size


def caches(model: Model) -> list[Cache]:
    found = []
    for present, past in model.state.items():
        old, new = model.spec(past), model.spec(present)
        if past in model.inputs and not (old.opaque or new.opaque) and len(old.dims) > 1:
            others = [(*spec.dims[:-2], spec.dims[-1], spec.dtype) for spec in (old, new)]
            if others[0] == others[1] and surely(old.dims[-2] + 1, new.dims[-2]):
                found.append(Cache(past, present, old.dims[-2], new.dims[-2] - old.dims[-2]))
    return found


def growing(model: Model) -> list[Cache]:
    """Those whose length has a range, so that a stream can keep them."""
    return [cache for cache in caches(model) if isinstance(cache.rows, Dim)]
