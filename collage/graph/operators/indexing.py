"""Gathers and scatters. Indices wrap, which serves negative ones and keeps all inside the table."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from collage.graph import dependence
from collage.graph.intervals import Interval
from collage.graph.operators import Limits, Operator, Requirement, Trait, has
from collage.graph.relax import Expr, Import, cast, const, filled, op
from collage.graph.site import Site
from collage.graph.sizes import Dim, Size, surely


def _along_axis(site: Site) -> Sequence[Size | str]:
    table = site.model.spec(site.input(0)).shape
    return table[site.setting("axis", 0) % len(table) :][:1] if table else ()


def _by_coordinates(site: Site) -> Sequence[Size | str]:
    table, index = (site.model.spec(name).shape for name in site.node.input[:2])
    known = table and index and isinstance(index[-1], int)
    return table[site.setting("batch_dims", 0) :][: index[-1]] if table and index and known else ()


def _inside(site: Site, x: list[Interval]) -> Limits:
    whole = site.model.spec(site.input(0)).shape or ()
    axes = whole if site.node.op_type == "GatherND" else _along_axis(site)
    size = min((size if isinstance(size, int) else 1 for size in axes), default=1)
    return {1: Interval(-size, size - 1)}


def _wrapped(site: Import, bounds: Sequence[int]) -> Expr:
    """The second input, as an index into axes of these sizes."""
    site.require(all(bounds), "it indexes an empty table")
    sizes = np.array(bounds if site.node.op_type.endswith("ND") else bounds[0], np.int64)
    if (known := site.constant_at(1)) is not None:
        return site.weight(np.asarray(known % sizes))
    return op.floor_mod(cast(site.operands[1], site.dtype(1), "int64"), const(sizes, "int64"))


def _axis(site: Import) -> int:
    return int(site.setting("axis", 0)) % len(site.shape())


def _reduction(site: Import) -> str:
    return str(site.setting("reduction", b"none").decode().replace("none", "update"))


def _gather(site: Import) -> Expr:
    return op.take(site.operands[0], site.operands[1], _axis(site), mode="wrap")


def _gathered(site: Site) -> dependence.Along:
    rank, own = len(site.shape()), len(site.shape(1))
    axis = site.setting("axis", 0) % rank
    before, after = ([(at, None) for at in part] for part in (range(axis), range(axis + 1, rank)))
    return dict(enumerate([*before, *((None, at) for at in range(own)), *after]))


def _always_inside(site: Site) -> bool:
    size, index = site.shape()[site.setting("axis", 0)], site.model.known(site.input(1))
    places = () if index is None else index.ravel().tolist()
    return surely(1, size) and all(surely(-size, i) and surely(i + 1, size) for i in places)


def _counts_inside(site: Site) -> Iterator[Requirement]:
    """Positions that a `Range` counts out must all be in their table."""
    maker = site.model.producer(site.input(1))
    while maker and has(maker, Trait.KEEPS_ALL):
        maker = site.model.producer(maker.input[0])
    if (
        maker
        and maker.op_type == "Range"
        and (counted := Site(maker, site.model)).numbers(2) == [1]
    ):
        yield np.less_equal, counted.numbers(1)[0], site.shape()[site.setting("axis", 0)]


def _gather_elements(site: Import) -> Expr:
    return op.gather_elements(
        site.operands[0], _wrapped(site, [site.shape()[_axis(site)]]), _axis(site)
    )


def _gather_points(site: Import) -> Expr:
    batch, rank = site.setting("batch_dims", 0), site.shape(1)[-1]
    return op.gather_nd(site.operands[0], _wrapped(site, site.shape()[batch : batch + rank]), batch)


def _scatter_points(site: Import) -> Expr:
    data, _, updates = site.operands
    if 0 in site.shape(2):
        return data
    bounds = site.shape()[: site.shape(1)[-1]]
    return op.scatter_nd(data, _wrapped(site, bounds), updates, _reduction(site))


def _scatter_elements(site: Import) -> Expr:
    (data, _, updates), axis = site.operands, _axis(site)
    if 0 in (extent := site.shape(2)):
        return data
    if all(extent[i] == size for i, size in enumerate(site.shape()) if i not in (0, axis)):
        return op.scatter_elements(data, site.operands[1], updates, axis, _reduction(site))
    # TVM steps through the data by the sizes of the indices, so here it gets flat places.
    indices, places = _wrapped(site, [site.shape()[axis]]), None
    for i, size in enumerate(extent):
        at = indices if i == axis else site.along(i, np.arange(size, dtype=np.int64))
        step = const(site.shape()[i], "int64")
        places = at if places is None else op.add(op.multiply(places, step), at)
    return _scatter_flat(site, data, places, updates)


def _whole_rows(site: Site) -> bool:
    """Whether it scatters those, to places that are checked on each call."""
    table, places, updates = map(site.shape, range(3))
    if site.setting("axis") or site.model.known(site.input(1)) is not None:
        return False
    fits = places == updates and table[1:] == places[1:] and surely(1, table[0])
    return fits and surely(1, places[0]) and not any(isinstance(n, Dim) for n in table[1:])


def _unpool(site: Import) -> Expr:
    if site.operand(2) is not None:
        raise NotImplementedError("runtimes disagree on what the indices mean with output_shape")
    zeros = filled(site.result_shape, 0, site.dtype())
    return _scatter_flat(
        site, zeros, _wrapped(site, [math.prod(site.result_shape)]), site.operands[0]
    )


def _scatter_flat(site: Import, data: Expr, places: Expr, updates: Expr) -> Expr:
    places, updates = (op.reshape(each, (math.prod(site.shape(1)),)) for each in (places, updates))
    data = op.reshape(data, (math.prod(site.result_shape),))
    scattered = op.scatter_elements(data, places, updates, 0, _reduction(site))
    return op.reshape(scattered, site.result_shape)


def _one_hot(site: Import) -> Expr:
    axis = site.setting("axis", -1) % len(site.result_shape)
    depth = site.result_shape[axis]
    indices = op.expand_dims(cast(site.operands[0], site.dtype(), "int64"), axis)
    ahead, behind = (site.along(axis, np.arange(n, n + depth, dtype=np.int64)) for n in (0, -depth))
    hit = op.logical_or(op.equal(indices, ahead), op.equal(indices, behind))
    off, on = (op.strided_slice(site.operands[2], [0], [i], [i + 1]) for i in range(2))
    return op.where(hit, on, off)


def _unchecked(site: Import) -> Expr:
    raise NotImplementedError("its kernel would read whichever image a region names, unchecked")


def _gathering(name: str, traits: Trait = Trait.NONE, **facets: Any) -> Operator:
    return Operator(name, traits | Trait.ALL_DATA, copies=slice(1), domain=_inside, **facets)


def _scattering(name: str, **facets: Any) -> Operator:
    """Which of two updates to one place wins is not defined."""
    traits = Trait.SELECTS | Trait.MAY_WRAP | Trait.ALL_DATA
    return Operator(name, traits, copies=slice(0, 3, 2), domain=lambda *_: {1: None}, **facets)


OPERATORS = [
    _gathering(
        "Gather",
        Trait.MOVES,
        table=_along_axis,
        along=_gathered,
        requires=_counts_inside,
        relax=_gather,
        any_size=_always_inside,
    ),
    _gathering("GatherElements", table=_along_axis, relax=_gather_elements),
    _gathering("GatherND", table=_by_coordinates, relax=_gather_points),
    _scattering("Scatter", table=_along_axis, relax=_scatter_elements),
    _scattering(
        "ScatterElements", table=_along_axis, relax=_scatter_elements, any_size=_whole_rows
    ),
    _scattering("ScatterND", table=_by_coordinates, relax=_scatter_points),
    Operator(
        "MaxUnpool",
        settings=(2,),
        table=lambda site: [math.prod(site.result_shape)],
        domain=lambda *_: {0: None},
        relax=_unpool,
    ),
    Operator("OneHot", Trait.SELECTS, settings=(1, 2), copies=slice(2, 3), relax=_one_hot),
    Operator("MaxRoiPool", relax=_unchecked),
    Operator("RoiAlign", unchecked_index=2, relax=_unchecked),
    Operator("NegativeLogLikelihoodLoss SoftmaxCrossEntropyLoss", unchecked_index=1),
]
