"""The scores of a few queries, from keys that are read where they lie."""

from collections.abc import Callable, Sequence

from collage.backends.shared.numbers import Expr
from collage.backends.tiled.codegen.reductions import across
from collage.backends.tiled.codegen.writer import Pointer, Writer, ceil_div, index, least


def width_for(depth: int, lanes: int) -> int:
    """The widest vector that divides a head."""
    return min(lanes, depth & -depth)


def scores(
    k: Writer,
    queries: Sequence[Pointer],
    keys: Pointer,
    down: Expr,
    shape: tuple[Expr, int],
    lanes: int,
    finish: Callable[[int, Expr, Expr], None],
) -> None:
    """Call `finish(query, key, vector)` over `shape`: keys by depth. The last vector is filled up.

    Packing the keys would cost as much as this, so each has a vector of sums, which are then added
    across all at once.
    """
    (count, depth), width = shape, width_for(shape[1], lanes)
    with k.loop(ceil_div(index(count), width)) as vector:
        first = k.let(vector * width)
        rows = [k.pin(keys + least(first + at, index(count) - 1) * down) for at in range(width)]
        for number, query in enumerate(queries):
            sums = [k.register(query.load(width) * row.load(width)) for row in rows]
            with k.loop(depth // width - 1) as step:
                at = k.let((step + 1) * width)
                part = k.let((query + at).load(width))
                for total, row in zip(sums, rows, strict=True):
                    total.add_product(part, (row + at).load(width))
            finish(number, first, across(k, [total.get() for total in sums]))
