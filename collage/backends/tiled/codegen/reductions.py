"""Sums and maxima along an axis of any length.

A float32 sum drops more of each term as it grows. So a long one is made of short ones, which are
added up in float64.
"""

import functools
import math
from collections.abc import Callable

from collage.backends.shared.numbers import Expr, cast, lanes_of, splat, vector_of
from collage.backends.tiled.codegen.functions import maximum, maximum_or_nan, minimum
from collage.backends.tiled.codegen.writer import Writer, ceil_div, div, index, least, mod, shuffle
from collage.graph.sizes import Dim, samples, surely

_CHAINS = 4  # independent partial results, to hide the latency of adding
_SHORT = 128  # terms that one float32 may sum
_BLOCK = 32  # terms in each part of a longer sum

_COMBINE: dict[str, tuple[float, Callable[[Expr, Expr], Expr]]] = {
    "sum": (0.0, lambda a, b: a + b),
    "max": (-math.inf, maximum_or_nan),
    "max of numbers": (-math.inf, maximum),
    "min of numbers": (math.inf, minimum),
}
"""Each reduction's starting value and its step. The last two pass over NaN, and are quicker."""


def along_row(
    k: Writer, op: str, width: Expr, lanes: int, vector: Callable[[Expr, int], Expr], most: int = 0
) -> Expr:
    """The sum or an extreme of a row, of which `vector(column, count)` gives a part.

    A width that is no size of the model comes with the `most` that it can be.
    """
    neutral, function = _COMBINE[op]
    vectors = min(_CHAINS, ceil_div(most or max(samples(width)), lanes))

    def combine(a: Expr, b: Expr) -> Expr:
        return k.let(function(a, b) if op == "sum" else function(k.let(a), k.let(b)))

    def part(first: Expr, length: Expr) -> Expr:
        chains = [k.register(splat(neutral, lanes)) for _ in range(vectors)]

        def step(start: Expr, count: int) -> None:
            for chain, offset in zip(chains, range(0, count, lanes), strict=False):
                value = vector(first + start + offset, min(lanes, count - offset))
                chain.set(combine(filled(value, lanes, neutral), chain.get()))

        k.tiles(length, lanes * vectors, step)
        return functools.reduce(combine, [chain.get() for chain in chains])

    if op != "sum" or surely(most or width, _SHORT * lanes * vectors):
        total = part(0, width)
    else:
        size = _BLOCK * lanes * vectors
        wide, full = k.register(vector_of(0, "float64", lanes)), div(width, size)
        with k.loop(full) as block:
            wide.set(cast("float64", part(k.let(block * size), size)) + wide.get())
        total = cast("float64", part(full * size, mod(width, size))) + wide.get()
    while (half := lanes_of(total) // 2) >= 1:
        total = combine(shuffle([total], range(half)), shuffle([total], range(half, 2 * half)))
    return cast("float32", total)


def folded(k: Writer, pick: Callable[[Expr, Expr], Expr], value: Expr) -> Expr:
    """One of a vector's lanes, whose count is a power of two."""
    while half := lanes_of(value) // 2:
        parts = (k.let(shuffle([value], range(at, at + half))) for at in (0, half))
        value = k.let(pick(*parts))
    return value


def across(k: Writer, vectors: list[Expr]) -> Expr:
    """One vector, with the sum of each of as many as it has lanes."""
    even, odd = (range(start, 2 * lanes_of(vectors[0]), 2) for start in (0, 1))
    while len(vectors) > 1:
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [k.let(shuffle(pair, even) + shuffle(pair, odd)) for pair in pairs]
    return vectors[0]


def sum_of_vectors(k: Writer, count: Expr, lanes: int, vector: Callable[[Expr], Expr]) -> Expr:
    """The sum of `vector(0)` to `vector(count - 1)`, lane by lane."""

    def part(first: Expr, length: Expr) -> Expr:
        total = k.register(splat(0.0, lanes))
        with k.loop(length) as at:
            total.set(total.get() + vector(first + at))
        return total.get()

    if isinstance(count, int | Dim) and surely(count, _SHORT):
        return part(0, count)
    wide = k.register(vector_of(0, "float64", lanes))
    with k.loop(ceil_div(count, _BLOCK)) as block:
        first = k.let(block * _BLOCK)
        wide.set(cast("float64", part(first, least(_BLOCK, index(count) - first))) + wide.get())
    return cast("float32", wide.get())


def filled(value: Expr, lanes: int, filler: float) -> Expr:
    if lanes_of(value) == 1:
        value = shuffle([splat(value, 2), splat(filler, 2)], [0, 2])
    while (count := lanes_of(value)) < lanes:
        value = shuffle([value, splat(filler, count)], range(min(2 * count, lanes)))
    return value
