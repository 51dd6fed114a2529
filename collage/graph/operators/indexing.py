"""Gathers and scatters. Indices are checked before a kernel, which keeps to its table anyway."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from collage.graph import dependence
from collage.graph.intervals import Interval
from collage.graph.operators import Limits, Operator, Requirement, Shape, Trait, has
from collage.graph.operators.windows import Window
from collage.graph.relax import Expr, Import, cast, counting, filled, op, tirx
from collage.graph.site import Rewrite, Site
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


def _checked(site: Site, bounds: Sequence[Size]) -> bool:
    """That its indices are inside axes of these sizes. Those that are computed have a guard."""
    if (known := site.model.known(site.input(1))) is None:
        count = math.prod(site.shape(1))
        return all(surely(1, size) or site.assume(count, count * size) for size in bounds)
    for size, places in zip(bounds, known.reshape(-1, len(bounds)).T, strict=True):
        for place in places if places.dtype == object or not places.size else _ends(places):
            site.assume(-size, place), site.assume(place + 1, size)
    return True


def _ends(places: np.ndarray) -> tuple[int, int]:
    return int(places.min()), int(places.max())


def _place(index: Expr, size: Expr) -> Expr:
    index = index.astype("int64")
    return tirx.max(tirx.min(tirx.Select(index < 0, index + size, index), size - 1), 0)


def _axis(site: Site) -> int:
    return int(site.setting("axis", 0)) % len(site.shape())


def _reduction(site: Site) -> str:
    return str(site.setting("reduction", b"none").decode().replace("none", "update"))


def _gather(site: Import) -> Expr:
    return op.take(site.operands[0], site.operands[1], _axis(site), mode="wrap")


def _gathered(site: Site) -> dependence.Along:
    rank, own = len(site.shape()), len(site.shape(1))
    axis = site.setting("axis", 0) % rank
    before, after = ([(at, None) for at in part] for part in (range(axis), range(axis + 1, rank)))
    return dict(enumerate([*before, *((None, at) for at in range(own)), *after]))


def _always_inside(site: Site) -> bool:
    return _checked(site, [site.shape()[_axis(site)]])


def _within_table(site: Site) -> bool:
    """Along every other axis, an element is at its index's own place."""
    for axis, (count, size) in enumerate(zip(site.shape(1), site.shape(), strict=True)):
        site.assume(0 if axis == _axis(site) else count, size)
    return _always_inside(site)


def _points_inside(site: Site) -> bool:
    site.require(bounds := _by_coordinates(site), "its count of coordinates varies")
    return _checked(site, [size for size in bounds if not isinstance(size, str)])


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
    axis = _axis(site)

    def element(at: Sequence[Expr], table: Expr, indices: Expr) -> Expr:
        return table(*at[:axis], _place(indices(*at), table.shape[axis]), *at[axis + 1 :])

    return site.compute(element, *site.operands)


def _points_shape(site: Site) -> Sequence[Size]:
    *outer, rank = site.shape(1)
    return [*outer, *site.shape()[site.setting("batch_dims", 0) + int(rank) :]]


def _gather_points(site: Import) -> Expr:
    batch, (*outer, rank) = site.setting("batch_dims", 0), site.shape(1)

    def element(at: Sequence[Expr], table: Expr, indices: Expr) -> Expr:
        point = (_place(indices(*at[: len(outer)], n), table.shape[batch + n]) for n in range(rank))
        return table(*at[:batch], *point, *at[len(outer) :])

    table = site.fitted(0, [*outer[:batch], *site.shape()[batch:]])
    return site.compute(element, table, site.operands[1])


def _scatter_points(site: Import) -> Expr:
    data, indices, _ = site.operands
    if 0 in site.shape(2):
        return data
    return op.scatter_nd(data, indices, site.fitted(2, _points_shape(site)), _reduction(site))


def _scatter_elements(site: Import) -> Expr:
    data, indices, _ = site.operands
    if 0 in site.shape(2):
        return data
    updates = site.fitted(2, site.shape(1))
    return op.scatter_elements(data, indices, updates, _axis(site), _reduction(site))


def _into_cache(r: Rewrite) -> list[str]:
    """A `TensorScatter`, which writes a run of each sequence's rows."""
    shape, axis = r.shape(1), r.setting("axis", -2) % len(r.shape())
    rows, ones = r.sizes(r.shape()[axis]), [1] * (len(shape) - 1)
    places = r.reshape(r.counting(shape[axis]), [shape[axis], *ones[axis:]])
    if r.input(2):
        first = r.reshape(r.input(2), [shape[0], *ones])
        places, wrong = r.op("Add", first, places), r.op("Less", first, r.sizes(0))
        places = r.op("Mod", places, rows) if r.setting("mode") == b"circular" else places
        places = r.op("Where", wrong, rows, places)
    places = r.op("Expand", places, r.sizes(shape))
    return [r.op("ScatterElements", r.input(0), places, r.input(1), axis=axis)]


def _reversed_sequences(r: Rewrite) -> list[str]:
    time, batch, shape = r.setting("time_axis", 0), r.setting("batch_axis", 1), r.shape()

    def along(axis: int, vector: str) -> str:
        return r.reshape(vector, [size if at == axis else 1 for at, size in enumerate(shape)])

    outside, steps = r.sizes(shape[time] + 1), along(time, r.counting(shape[time]))
    lengths = r.op("Where", r.op("Less", r.input(1), r.sizes(0)), outside, r.input(1))
    lengths = along(batch, lengths)
    mirrored = r.op("Sub", r.op("Sub", lengths, r.sizes(1)), steps)
    places = r.op("Where", r.op("Less", steps, lengths), mirrored, steps)
    return [r.op("GatherElements", r.input(0), r.op("Expand", places, r.sizes(shape)), axis=time)]


def _unpooled(site: Site) -> Shape:
    site.require(not site.input(2))
    own = Window(site)
    axes = zip(
        site.shape()[2:], own.strides, own.kernel, own.pads, own.pads[own.rank :], strict=False
    )
    return [*site.shape()[:2], *((n - 1) * step + taps - a - b for n, step, taps, a, b in axes)]


def _unpool(site: Import) -> Expr:
    if site.operand(2) is not None:
        raise NotImplementedError("runtimes disagree on what the indices mean with output_shape")
    both = site.fitted(1, site.shape()), site.operands[0]
    places, updates = (op.reshape(each, (math.prod(site.shape()),)) for each in both)
    zeros = filled([math.prod(site.result_shape)], 0, site.dtype())
    return op.reshape(op.scatter_elements(zeros, places, updates), site.result_shape)


def _one_hot_shape(site: Site) -> Shape:
    shape, (depth,) = list(site.shape()), site.numbers(1)
    shape.insert(
        site.setting("axis", -1) % (len(shape) + 1), depth if isinstance(depth, Dim) else int(depth)
    )
    return shape


def _one_hot(site: Import) -> Expr:
    axis = site.setting("axis", -1) % len(site.result_shape)
    depth, ones = site.result_shape[axis], [1] * (len(site.result_shape) - axis - 1)
    indices = op.expand_dims(cast(site.operands[0], site.dtype(), "int64"), axis)
    ahead, behind = (op.reshape(counting(n, depth), [depth, *ones]) for n in (0, -depth))
    hit = op.logical_or(op.equal(indices, ahead), op.equal(indices, behind))
    off, on = (op.strided_slice(site.operands[2], [0], [i], [i + 1]) for i in range(2))
    return op.where(hit, on, off)


def _gathering(name: str, traits: Trait = Trait.NONE, **facets: Any) -> Operator:
    return Operator(name, traits | Trait.ALL_DATA, copies=slice(1), domain=_inside, **facets)


def _scatter_domain(site: Site, x: list[Interval]) -> Limits:
    """Which of two updates to one place wins is not defined. The reference's extremes lose NaN."""
    numbers = Interval(-math.inf, math.inf)
    return {0: numbers, 1: None, 2: numbers} if _reduction(site) in ("max", "min") else {1: None}


def _scattering(name: str, **facets: Any) -> Operator:
    traits = Trait.SELECTS | Trait.MAY_WRAP | Trait.ALL_DATA
    return Operator(name, traits, copies=slice(0, 3, 2), domain=_scatter_domain, **facets)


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
    _gathering("GatherElements", table=_along_axis, relax=_gather_elements, any_size=_within_table),
    _gathering(
        "GatherND",
        table=_by_coordinates,
        shape=_points_shape,
        relax=_gather_points,
        any_size=_points_inside,
    ),
    _scattering(
        "Scatter ScatterElements",
        table=_along_axis,
        relax=_scatter_elements,
        any_size=_within_table,
    ),
    _scattering("ScatterND", table=_by_coordinates, relax=_scatter_points, any_size=_points_inside),
    Operator("TensorScatter", spelling=_into_cache),
    Operator("ReverseSequence", copies=slice(1), spelling=_reversed_sequences),
    Operator(
        "MaxUnpool",
        settings=(2,),
        table=lambda site: [math.prod(site.result_shape)],
        shape=_unpooled,
        domain=lambda *_: {0: None},
        relax=_unpool,
        any_size=True,
    ),
    Operator(
        "OneHot",
        Trait.SELECTS,
        settings=(1, 2),
        extents=1,
        copies=slice(2, 3),
        shape=_one_hot_shape,
        relax=_one_hot,
        any_size=True,
    ),
]
