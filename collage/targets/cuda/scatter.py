"""Scatters with a thread for each update, where TVM's make them one after another."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from tvm import te, tirx, topi
from tvm.script.ir_builder import IRBuilder
from tvm.script.ir_builder import tirx as T

REDUCTIONS = ("update", "add", "mul", "max", "min")
_ADDED_AT_ONCE = ("float32", "float64", "int32", "uint32")


def points(data: Any, indices: Any, updates: Any, reduction: str) -> Any:
    """`ScatterND`."""
    outer, rank = len(indices.shape) - 1, int(indices.shape[-1])

    def place(at: Sequence[Any]) -> list[Any]:
        named = (_wrapped(indices(*at[:outer], axis), data.shape[axis]) for axis in range(rank))
        return [*named, *at[outer:]]

    return _scattered(data, updates, updates.shape, place, reduction)


def elements(data: Any, indices: Any, updates: Any, axis: int, reduction: str) -> Any:
    """`ScatterElements`."""
    axis %= len(data.shape)

    def place(at: Sequence[Any]) -> list[Any]:
        return [*at[:axis], _wrapped(indices(*at), data.shape[axis]), *at[axis + 1 :]]

    return _scattered(data, updates, indices.shape, place, reduction)


def _scattered(
    data: Any,
    updates: Any,
    shape: Sequence[Any],
    place: Callable[[Sequence[Any]], list[Any]],
    reduction: str,
) -> Any:
    """`place` gives the element of `data` that one of the updates, of this shape, goes to."""
    count, size = (math.prod(own, start=tirx.const(1, "int64")) for own in (shape, data.shape))
    places = te.compute((count,), lambda n: flat(place(_indices(n, shape)), data.shape), "places")
    if reduction == "update":  # of several for one place the last wins, as on a CPU
        last = _combined(size, "int64", [places], lambda *_: tirx.const(-1), lambda _, n: n, "max")

        def element(*at: Any) -> Any:
            n = last[flat(at, data.shape)]
            return tirx.if_then_else(n < 0, data(*at), updates(*_indices(n, shape)))

        return te.compute(data.shape, element, "scatter")
    dtype = str(data.dtype)
    if not dtype.endswith(("32", "64")):  # the atomic operations take only whole words
        dtype = "float32" if "float" in dtype else "int32"
    totals = _combined(
        size,
        dtype,
        [places, data, updates],
        lambda given, n: given[1][tuple(_indices(n, data.shape))],
        lambda given, n: given[2][tuple(_indices(n, shape))],
        reduction,
    )
    return topi.cast(topi.reshape(totals, data.shape), data.dtype)


def _combined(
    size: Any,
    dtype: str,
    tensors: Sequence[Any],
    start: Callable[[Sequence[Any], Any], Any],
    update: Callable[[Sequence[Any], Any], Any],
    reduction: str,
) -> Any:
    """A vector of starting values, with each update combined into the place that tensors[0] names.

    Floats that meet in one place do so in no fixed order, so their last digits may vary.
    """

    def write(given: Sequence[Any], results: Sequence[Any]) -> Any:
        (totals,) = results
        with IRBuilder() as builder, T.seq_scope():
            with T.parallel(0, size) as n:
                T.buffer_store(totals, tirx.Cast(dtype, start(given, n)), [n])
            with T.parallel(0, given[0].shape[0]) as n:
                _atomically(totals[given[0][n]], tirx.Cast(dtype, update(given, n)), reduction)
        return builder.get()

    return te.extern([(size,)], tensors, write, dtype=dtype, name="combined")


def _atomically(total: Any, value: Any, reduction: str) -> None:
    dtype, address = str(value.ty), tirx.address_of(total)
    if reduction == "add" and dtype in _ADDED_AT_ONCE:
        T.evaluate(tirx.call_extern(dtype, "atomicAdd", address, value))
    else:  # these are in prelude.h
        T.evaluate(tirx.call_extern("int32", f"collage_atomic_{reduction}", address, value))


def _wrapped(index: Any, size: Any) -> Any:
    return tirx.floormod(index.astype("int64"), size)


def flat(at: Sequence[Any], shape: Sequence[Any]) -> Any:
    place = tirx.const(0, "int64")
    for index, size in zip(at, shape, strict=True):
        place = place * size + index
    return place


def _indices(place: Any, shape: Sequence[Any]) -> list[Any]:
    return [place // math.prod(shape[axis + 1 :]) % size for axis, size in enumerate(shape)]
