"""The state that grows from call to call, as a key-value cache does."""

from dataclasses import dataclass

from collage.graph import attention
from collage.graph.model import Model
from collage.graph.sizes import Dim, Size, surely


@dataclass(frozen=True)
class Cache:
    """An input, and the output that is longer than it along the last axis but one."""

    past: str
    present: str
    rows: Size
    added: Size
    appends: bool
    """Whether the output begins with the input's own rows."""


def caches(model: Model) -> list[Cache]:
    found = []
    for present, past in model.state.items():
        old, new = model.spec(past), model.spec(present)
        if past in model.inputs and not (old.opaque or new.opaque) and len(old.dims) > 1:
            others = [(*spec.dims[:-2], spec.dims[-1], spec.dtype) for spec in (old, new)]
            if others[0] == others[1] and surely(old.dims[-2] + 1, new.dims[-2]):
                rows, appends = old.dims[-2], _begins_with(model, present, past)
                found.append(Cache(past, present, rows, new.dims[-2] - rows, appends))
    return found


def _begins_with(model: Model, name: str, past: str) -> bool:
    if name == past or (node := model.producer(name)) is None:
        return name == past
    if (kind := f"{node.domain}.{node.op_type}") == attention.OPERATOR:
        return _begins_with(model, node.input[2 + list(node.output).index(name)], past)
    widens = kind == ".Cast" and model.spec(name).dtype in ("float32", model.spec(past).dtype)
    return (widens or kind == ".Concat") and _begins_with(model, node.input[0], past)


def growing(model: Model) -> list[Cache]:
    """Those whose length has a range, so that a stream can keep them."""
    return [cache for cache in caches(model) if isinstance(cache.rows, Dim)]
