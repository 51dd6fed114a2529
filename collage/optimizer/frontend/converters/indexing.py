"""Gathers and scatters. Indices wrap, which serves negative ones and keeps all inside the table."""

import math

import numpy as np
from tvm import relax

from collage.graph.graph import Expr, dtype_of, shape_of
from collage.optimizer.frontend.converters.site import Converter, Site, cast, filled, op


def _wrapped(site: Site, bounds: int | tuple[int, ...]) -> Expr:
    if not np.all(bounds):
        raise NotImplementedError("it indexes an empty table")
    if (known := site.model.constants.get(site.node.input[1])) is not None:
        return site.weight(np.asarray(known % np.array(bounds, np.int64)))
    indices = cast(site.inputs[1], dtype_of(site.inputs[1]), "int64")
    return op.floor_mod(indices, relax.const(np.array(bounds), "int64"))


def _axis(site: Site) -> int:
    return int(site.setting("axis", 0)) % len(site.shape)


def _reduction(site: Site) -> str:
    return str(site.setting("reduction", b"none").decode().replace("none", "update"))


def _gather(site: Site) -> Expr:
    return op.take(site.inputs[0], site.inputs[1], _axis(site), mode="wrap")


def _gather_elements(site: Site) -> Expr:
    return op.gather_elements(site.inputs[0], _wrapped(site, site.shape[_axis(site)]), _axis(site))


def _gather_points(site: Site) -> Expr:
    batch, rank = site.setting("batch_dims", 0), shape_of(site.inputs[1])[-1]
    return op.gather_nd(site.inputs[0], _wrapped(site, site.shape[batch : batch + rank]), batch)


def _scatter_points(site: Site) -> Expr:
    data, indices, updates = site.inputs
    if 0 in shape_of(updates):
        return data
    bounds = site.shape[: shape_of(indices)[-1]]
    return op.scatter_nd(data, _wrapped(site, bounds), updates, _reduction(site))


def _scatter_elements(site: Site) -> Expr:
    (data, _, updates), axis = site.inputs, _axis(site)
    if 0 in (extent := shape_of(updates)):
        return data
    if all(extent[i] == size for i, size in enumerate(site.shape) if i not in (0, axis)):
        return op.scatter_elements(data, site.inputs[1], updates, axis, _reduction(site))
    # TVM steps through the data by the sizes of the indices, so here it gets flat places.
    indices, places = _wrapped(site, site.shape[axis]), None
    for i, size in enumerate(extent):
        at = indices if i == axis else site.along(i, np.arange(size, dtype=np.int64))
        step = relax.const(site.shape[i], "int64")
        places = at if places is None else op.add(op.multiply(places, step), at)
    return _scatter_flat(site, data, places, updates)


def _unpool(site: Site) -> Expr:
    if site.input(2) is not None:
        raise NotImplementedError("runtimes disagree on what the indices mean with output_shape")
    zeros = filled(site.result_shape, 0, site.dtype)
    return _scatter_flat(site, zeros, _wrapped(site, math.prod(site.result_shape)), site.inputs[0])


def _scatter_flat(site: Site, data: Expr, places: Expr, updates: Expr) -> Expr:
    count = math.prod(shape_of(updates))
    places, updates = op.reshape(places, (count,)), op.reshape(updates, (count,))
    data = op.reshape(data, (math.prod(site.result_shape),))
    scattered = op.scatter_elements(data, places, updates, 0, _reduction(site))
    return op.reshape(scattered, site.result_shape)


def _one_hot(site: Site) -> Expr:
    axis = site.setting("axis", -1) % len(site.result_shape)
    depth = site.result_shape[axis]
    indices = op.expand_dims(cast(site.inputs[0], site.dtype, "int64"), axis)
    ahead, behind = (site.along(axis, np.arange(n, n + depth, dtype=np.int64)) for n in (0, -depth))
    hit = op.logical_or(op.equal(indices, ahead), op.equal(indices, behind))
    off, on = (op.strided_slice(site.inputs[2], [0], [i], [i + 1]) for i in range(2))
    return op.where(hit, on, off)


def _unchecked(site: Site) -> Expr:
    raise NotImplementedError("its kernel would read whichever image a region names, unchecked")


CONVERTERS: dict[str, Converter] = {
    "Gather": _gather,
    "GatherElements": _gather_elements,
    "GatherND": _gather_points,
    "MaxRoiPool": _unchecked,
    "MaxUnpool": _unpool,
    "OneHot": _one_hot,
    "RoiAlign": _unchecked,
    "Scatter": _scatter_elements,
    "ScatterElements": _scatter_elements,
    "ScatterND": _scatter_points,
}
