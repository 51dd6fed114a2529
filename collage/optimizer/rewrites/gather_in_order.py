"""A gather that takes every element in its own order is a reshape.

Exporters index a mask by `Range`s in that way, which would hide where each element goes.
"""

import math
from collections.abc import Sequence

import numpy as np

from collage.graph.model import Model
from collage.graph.operators import Trait, has, operator
from collage.graph.rows import Spot, find
from collage.graph.site import Rewrite, Site
from collage.graph.sizes import Size
from collage.optimizer.rewrites.rule import Rule, Stage

Counters = dict[Spot, tuple[Size, Size]]
"""A tensor of integers as a sum of coordinates: by each one's spot, its size and its factor."""


class GatherInOrder(Rule):
    stage, pattern = Stage.FUSE, "Gather GatherND"

    def rewrite(self, r: Rewrite) -> None:
        r.require(
            not any(r.settings.values()) and math.prod(r.shape()) == math.prod(r.result_shape)
        )
        table, shape = r.shape(), r.shape(1)
        if operator(r.node) == "Gather":
            r.require(_counts(r.model, r.input(1), table[0], 1), "it moves elements")
        elif (known := r.constant_at(1)) is not None:
            every = np.indices(table[: shape[-1]]).reshape(shape[-1], -1).T
            r.require(np.array_equal(known.reshape(-1, shape[-1]), every), "it moves elements")
        else:
            joined = r.model.producer(r.input(1))
            if joined is None or operator(joined) != "Concat":
                raise NotImplementedError("its coordinates are computed")
            r.require(
                Site(joined, r.model).shape() == (*shape[:-1], 1) and len(joined.input) == shape[-1]
            )
            for axis, name in enumerate(joined.input):
                stride = math.prod(table[axis + 1 : shape[-1]])
                r.require(_counts(r.model, name, table[axis], stride), "it moves elements")
        r.replace(r.reshape(r.input(0), r.result_shape))


def _counts(model: Model, name: str, size: Size, stride: Size) -> bool:
    """Whether its elements, in order, count up to `size`, each number `stride` times in a row."""
    shape = model.spec(name).dims
    if (known := model.constants.get(name)) is not None:
        return bool((known.ravel() == np.arange(known.size) // int(stride) % int(size)).all())
    counters = _counters(model, name)
    in_order = all(spot.stride(shape) == factor * stride for spot, (_, factor) in counters.items())
    return in_order and math.prod(own for own, _ in counters.values()) == size


def _counters(model: Model, name: str) -> Counters:
    if (known := model.known(name)) is not None and known.size == 1 and known.item() == 0:
        return {}
    if (node := model.producer(name)) is None:
        raise NotImplementedError("its indices are data")
    site, kind = Site(node, model), operator(node)

    def lined_up(at: int) -> Counters:
        shift, own = len(site.result_shape) - len(site.shape(at)), _counters(model, site.input(at))
        return {Spot(spot.axis + shift, spot.inner): each for spot, each in own.items()}

    if kind == "Range" and site.numbers(0) == [0] and site.numbers(2) == [1]:
        return {Spot(0): (size, 1) for size in site.result_shape if size != 1}
    if has(node, Trait.RESHAPES):
        return _reshaped(_counters(model, site.input(0)), site.shape(), site.result_shape)
    if kind == "Expand":
        return lined_up(0)
    if kind == "Add" and (first := lined_up(0)).keys().isdisjoint(second := lined_up(1)):
        return first | second
    for at in (0, 1) if kind == "Mul" else ():
        if (factor := model.known(site.input(at))) is not None and factor.size == 1:
            return {
                spot: (size, own * factor.item()) for spot, (size, own) in lined_up(1 - at).items()
            }
    raise NotImplementedError("its indices are computed")


def _reshaped(counters: Counters, old: Sequence[Size], new: Sequence[Size]) -> Counters:
    moved = {}
    for spot, (size, factor) in counters.items():
        if (found := find(spot.stride(old), size, new)) is None:
            raise NotImplementedError("a reshape splits one of its coordinates")
        moved[found] = size, factor
    return moved
