"""Reading an image at places that are data."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from collage.graph.intervals import Interval
from collage.graph.operators import Operator, Requirement, Shape, Trait
from collage.graph.operators.windows import Window
from collage.graph.relax import Expr, Import, tirx
from collage.graph.site import Rewrite, Site

_CUBIC = -0.75
_FARTHEST, _NO_PLACE = 2.0**30, 2.0**62


class Tap(NamedTuple):
    """One of the pixels that make up a sample, in TIR."""

    place: tuple[Expr, ...]
    """Always inside the image."""
    weight: Expr
    counts: Expr
    """If this is false, the pixel is taken to be zero."""


def taps(
    site: Site, point: Sequence[Expr], sizes: Sequence[Expr], let: Callable[[Expr], Expr]
) -> Iterator[Tap]:
    """Those of a `GridSample` at one point, whose coordinates are in the order of `sizes`."""
    axes = [list(_along(site, x, size, let)) for x, size in zip(point, sizes, strict=True)]
    for parts in itertools.product(*axes):
        places, weights, counts = zip(*parts, strict=True)
        yield Tap(places, let(functools.reduce(operator.mul, weights)), let(tirx.all(*counts)))


def _along(
    site: Site, x: Expr, size: Expr, let: Callable[[Expr], Expr]
) -> Iterator[tuple[Expr, Expr, Expr]]:
    mode, padding = site.setting("mode", b"linear"), site.setting("padding_mode", b"zeros")
    aligned, dtype = int(bool(site.setting("align_corners"))), x.ty.dtype
    size, number = tirx.Cast("int32", size), functools.partial(tirx.const, dtype=dtype)
    span = tirx.Cast(dtype, size - aligned)
    x = let((x + 1) * number(0.5) * span if aligned else ((x + 1) * span - 1) * number(0.5))
    # As in ONNX Runtime, what is not a place at all stands for the image's first edge.
    x = let(tirx.Select(tirx.abs(x) < number(_NO_PLACE), x, number((aligned - 1) / 2)))
    x = let(tirx.max(tirx.min(x, number(_FARTHEST)), number(-_FARTHEST)))
    whole = let(tirx.nearbyint(x) if mode == b"nearest" else tirx.floor(x))
    part, first = let(x - whole), let(tirx.Cast("int32", whole))
    weights = {0: number(1)} if mode == b"nearest" else {0: 1 - part, 1: part}
    if mode.endswith(b"cubic"):
        a = number(_CUBIC)
        weights = {at: ((a + 2) * t - (a + 3)) * t * t + 1 for at, t in ((0, part), (1, 1 - part))}
        far = (-1, part + 1), (2, 2 - part)
        weights |= {at: ((a * t - 5 * a) * t + 8 * a) * t - 4 * a for at, t in far}
    for shift, weight in weights.items():
        at, counts = first + shift, tirx.const(True, "bool")
        if padding == b"reflection":
            at = let(tirx.floormod(at, tirx.max(2 * (size - aligned), 1)))
            at = tirx.min(at, 2 * size - 1 - aligned - at)
        elif padding == b"zeros":
            counts = let(tirx.all(at >= 0, at < size))
        yield let(tirx.max(tirx.min(at, size - 1), 0)), let(weight), counts


def _grid_sample(site: Import) -> Expr:
    site.require(site.dtype() == site.dtype(1) in ("float32", "float64"), "it takes wide floats")
    for size in site.shape()[2:]:
        site.assume(1, size)

    def element(at: Sequence[Expr], image: Expr, grid: Expr) -> Expr:
        (item, channel, *place), sizes = at, image.shape[2:]
        point = [grid(item, *place, axis) for axis in reversed(range(len(sizes)))]
        zero = tirx.const(0, image.dtype)
        terms = (
            tirx.Select(tap.counts, image(item, channel, *tap.place), zero) * tap.weight
            for tap in taps(site, point, sizes, lambda value: value)
        )
        return functools.reduce(operator.add, terms)

    grid = site.fitted(1, [site.shape()[0], *site.shape(1)[1:]])
    return site.compute(element, site.operands[0], grid)


def _same_batch(site: Site) -> Iterator[Requirement]:
    yield np.equal, site.shape()[0], site.shape(1)[0]


def _sampled(site: Site) -> list[tuple[str, Shape]]:
    return [(site.dtype(), [*site.shape()[:2], *site.shape(1)[1:-1]])]


def _deformed(r: Rewrite) -> list[str]:
    """Each tap of the window is sampled, and a pointwise convolution adds them up."""
    (batch, channels, *sizes), (_, _, *outs), own = r.shape(), r.shape(2), Window(r)
    r.require(len(sizes) == 2 and r.dtype() == "float32", "it takes images of float32")
    groups, count = r.setting("offset_group", 1), math.prod(own.kernel)
    offsets = r.reshape(r.input(2), [batch * groups, count, 2, *outs])
    image = r.reshape(r.input(0), [batch * groups, channels // groups, *sizes])
    # A grid holds shares of a side. Only a power of two leaves a whole pixel's place unrounded.
    sides = [1 << (n - 1).bit_length() if isinstance(n, int) else n for n in sizes]
    if sides != sizes:
        added = (side - size for side, size in zip(sides, sizes, strict=True))
        image = r.op("Pad", image, r.constant([*[0] * 6, *added], "int64"))
    coordinates = []
    for axis in (1, 0):
        shifts = np.indices(own.kernel)[axis] * own.dilations[axis] - own.pads[axis] + 0.5
        starts = r.op(
            "Range", *map(r.sizes, (0, outs[axis] * own.strides[axis], own.strides[axis]))
        )
        starts = r.reshape(r.cast(starts, "float32"), [outs[axis], *[1] * (1 - axis)])
        moved = r.op("Gather", offsets, r.constant(axis, "int64"), axis=2)
        place = r.sum(starts, r.constant(shifts.reshape(count, 1, 1)), moved)
        place = r.op(
            "Div", r.op("Mul", place, r.constant(2)), r.cast(r.sizes(sides[axis]), "float32")
        )
        place = r.op("Sub", place, r.constant(1))
        coordinates.append(r.reshape(place, [batch * groups, count * outs[0], outs[1], 1]))
    seen = r.op("GridSample", image, r.op("Concat", *coordinates, axis=3))
    if r.input(4):
        seen = r.op(
            "Mul", seen, r.reshape(r.input(4), [batch * groups, 1, count * outs[0], outs[1]])
        )
    filters = r.reshape(r.input(1), [own.filters[0], own.filters[1] * count, 1, 1])
    operands = r.reshape(seen, [batch, channels * count, *outs]), filters, r.input(3)
    return [r.op("Conv", *filter(None, operands), group=r.setting("group", 1))]


def _unchecked(site: Import) -> Expr:
    raise NotImplementedError("its kernel would read whichever image a region names, unchecked")


OPERATORS = [
    Operator(
        "GridSample com.microsoft.GridSample",
        Trait.SAMPLES | Trait.ERRATIC | Trait.ALL_DATA,
        types=_sampled,
        requires=_same_batch,
        work=lambda site, results: 8 * results,
        domain=lambda site, x: {1: Interval(-8, 8)},
        relax=_grid_sample,
        any_size=True,
    ),
    Operator("DeformConv", weights=1, spelling=_deformed),
    Operator("MaxRoiPool", relax=_unchecked),
    Operator(
        "RoiAlign",
        Trait.SAMPLES | Trait.ERRATIC,
        unchecked_index=2,
        work=lambda site, results: 32 * results,
        relax=_unchecked,
    ),
]
