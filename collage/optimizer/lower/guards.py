"""The kernel that checks a value against the `Bounds` that a variant assumes."""

import math
from collections.abc import Sequence

from tvm import tirx

from collage.backends.api import Bounds
from collage.backends.shared.numbers import Expr, cast, splat
from collage.backends.tiled.codegen.reductions import along_row
from collage.backends.tiled.codegen.writer import Writer, ceil_div, index
from collage.graph.sizes import Symbol

_TASK, _LANES = 8192, 16  # elements that stay in the first cache, and in a vector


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
