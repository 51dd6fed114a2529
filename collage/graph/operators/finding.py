"""Operators whose results have a size that depends on their inputs' values."""

import math

from collage.graph.intervals import Interval
from collage.graph.operators import Operator, Shape, Trait
from collage.graph.operators.reductions import axis_sizes
from collage.graph.site import Rewrite, Site
from collage.graph.sizes import Size, least

_A_FEW = 8


def _places(site: Site, x: list[Interval]) -> Interval:
    return Interval(0, max((axis.high - 1 for axis in axis_sizes(site)), default=0))


def _with_some_set(r: Rewrite) -> list[str]:
    first = r.op("Less", r.counting(math.prod(r.shape())), r.sizes(_A_FEW))
    return [r.op("Or", r.cast(r.input(0), "bool"), r.reshape(first, r.shape()))]


def _compress(r: Rewrite) -> list[str]:
    """A condition that goes on past the axis is cut short."""
    x, axis = r.input(0), r.setting("axis")
    size = math.prod(r.shape()) if axis is None else r.shape()[axis]
    r.require(r.opset >= 11, "the model's opset is before 11")
    wanted = r.input(1) if r.shape(1) == (size,) else r.slice(r.input(1), 0, 0, size)
    places = r.along("Squeeze", r.op("NonZero", wanted), 0)
    return [r.op("Gather", r.reshape(x, [size]) if axis is None else x, places, axis=axis or 0)]


def _items(site: Site) -> Size:
    axis = site.setting("axis")
    size: Size = math.prod(site.shape()) if axis is None else site.shape()[axis]
    return size


def _unique_types(site: Site) -> list[tuple[str, Shape]]:
    shape = [None] if (axis := site.setting("axis")) is None else list(site.shape())
    shape[axis or 0] = None
    return [(site.dtype(), shape), *(("int64", [size]) for size in (None, _items(site), None))]


def _most_kept(site: Site) -> Size:
    batch, classes, boxes = site.shape(1)
    limit = site.constant_at(2)
    each = boxes if limit is None or not limit.size else least(boxes, max(limit.item(), 0))
    most: Size = batch * classes * each
    return most


def _with_any_score(r: Rewrite) -> list[str]:
    limit = r.constant_at(2)
    few = min(limit.item(), _A_FEW) if limit is not None and limit.size else 1
    return [r.input(0), r.input(1), r.sizes([few]), r.input(3)]


OPERATORS = [
    Operator(
        "NonZero",
        types=lambda site: [("int64", [max(len(site.shape()), 1), None])],
        most=lambda site: math.prod(site.shape()),
        provoked=_with_some_set,
        bounds=_places,
    ),
    Operator("Compress", copies=slice(1), spelling=_compress),
    Operator("Unique", Trait.PICKS, types=_unique_types, most=_items),
    Operator(
        "NonMaxSuppression",
        Trait.ERRATIC | Trait.PICKS | Trait.ALL_DATA,
        most=_most_kept,
        provoked=_with_any_score,
        domain=lambda site, x: {0: Interval(-1e9, 1e9), 2: None, 3: None, 4: None},
    ),
]
