"""The kernels that check a value against the `Bounds` that a variant assumes."""

import math
from collections.abc import Sequence

import numpy as np
from tvm import te, tirx

from collage.backends.api import Bounds
from collage.backends.shared.numbers import Expr, cast, splat, widened
from collage.backends.tiled.codegen.reductions import along_row
from collage.backends.tiled.codegen.writer import Writer, ceil_div, index
from collage.graph import sizes
from collage.graph.graph import Graph, in_tir
from collage.graph.sizes import Symbol
from collage.runtime.cuda.device import MOST_FLAGS
from collage.runtime.spec import NATIVE_DTYPES, Arrays

_TASK, _LANES = 8192, 16  # elements that stay in the first cache, and in a vector
_FOR_A_FLAG = 1024  # elements, at least


def within(shape: Sequence[Expr], dtype: str, bounds: Bounds, symbols: Sequence[Symbol]) -> Expr:
    """It returns 1 if the value is outside them."""
    k, size = Writer(symbols), math.prod(shape)
    values, outside, tasks = k.argument(shape, dtype), k.register(index(0)), ceil_div(size, _TASK)
    total, squares = (k.register(tirx.const(0, "float64")) for _ in range(2))
    with k.when(index(size) > 0):
        sums, first = k.scratch(2 * tasks), k.let(values.load())
        with k.parallel(tasks) as task:
            part = k.pin(values + task * _TASK)
            count = k.let(tirx.min(index(size) - task * _TASK, _TASK))

            def strays(at: Expr, n: int) -> Expr:
                x, (no, yes) = k.let((part + at).load(n)), (splat(each, n) for each in (0, 1))
                below = tirx.Select(x <= splat(bounds.high, n), no, yes)
                return tirx.Select(x >= splat(bounds.low, n), below, yes)

            def moved(at: Expr, n: int) -> Expr:
                return k.let((part + at).load(n) - splat(first, n))

            def squared(at: Expr, n: int) -> Expr:
                return (x := moved(at, n)) * x

            with k.when(along_row(k, "sum", count, _LANES, strays, _TASK) > 0.0):
                outside.set(index(1))
            for at, term in enumerate((moved, squared) if bounds.least_deviation else ()):
                k.store(sums + (2 * task + at), along_row(k, "sum", count, _LANES, term, _TASK))
        if bounds.least_deviation:
            with k.loop(tasks) as task:
                for at, each in enumerate((total, squares)):
                    own = cast("float64", (sums + (2 * task + at)).load())
                    each.set(each.get() + own / cast("float64", index(size)))
            least = tirx.const(bounds.least_deviation**2, "float64")
            with k.when(squares.get() - total.get() * total.get() < least):
                outside.set(index(1))
    k.give(outside.get())
    return k.finish()


def flag_count(shape: Sequence[Expr]) -> int:
    most = min(sizes.bounds(math.prod(shape))[1], MOST_FLAGS * _FOR_A_FLAG)
    return max(math.ceil(most / _FOR_A_FLAG), 1)


def flagged(shape: Sequence[Expr], dtype: str, bounds: Bounds, symbols: Sequence[Symbol]) -> Expr:
    """For a GPU: a flag for each part of the value, so that one launch sets them all."""
    values, count = te.placeholder(tuple(dims := in_tir(shape)), dtype), flag_count(shape)
    size = math.prod(dims, start=tirx.const(1, "int64"))
    step = te.reduce_axis((0, each := tirx.max((size + count - 1) // count, 1)), "step")

    def strays(part: Expr) -> Expr:
        place = part * each + step
        at = (place // math.prod(dims[axis + 1 :]) % n for axis, n in enumerate(dims))
        inside = tirx.all((x := widened(values(*at))) >= bounds.low, x <= bounds.high)
        return te.sum(tirx.if_then_else(place < size, tirx.Select(inside, 0, 1), 0), axis=step)

    flags = te.compute((count,), strays, "flags")
    return te.create_prim_func([*(symbol.variable for symbol in symbols), values, flags])


def finite_by_inputs(graph: Graph, calls: Sequence[Arrays]) -> dict[str, frozenset[str]]:
    """The values that are finite if some of the model's inputs are, each with those inputs.

    An input that is not finite on one of the `calls`, as a mask may be, vouches for nothing.
    """
    found = {
        name: frozenset([name])
        for name in graph.model.inputs
        if graph.specs[name].dtype in ("float32", "float16") and not graph.specs[name].opaque
        if all(np.isfinite(call[name]).all() for call in calls)
    }
    for node in graph.nodes:
        read = [name for name in node.inputs if not graph.intervals[name].finite]
        if read and all(name in found for name in read):
            inputs = frozenset[str]().union(*(found[name] for name in read))
            natives = (name for name in node.outputs if graph.specs[name].dtype in NATIVE_DTYPES)
            found |= {name: inputs for name in natives if name not in graph.escapes}
    return found
