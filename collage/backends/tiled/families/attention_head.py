"""One head's queries, keys and values, as attention's two products read them."""

import math
from dataclasses import dataclass

from tvm import tirx

from collage.backends.shared.numbers import Expr, bits_as, cast, lanes_of, splat, vector_of
from collage.backends.tiled.codegen.functions import ROUNDER, like, maximum
from collage.backends.tiled.codegen.matrix import Matrix
from collage.backends.tiled.codegen.reductions import along_row, folded
from collage.backends.tiled.codegen.rounding import whole
from collage.backends.tiled.codegen.writer import Pointer, Writer, ceil_div, least, round_up
from collage.backends.tiled.formats.fitting.weights import TINY
from collage.graph.sizes import bounds


@dataclass(frozen=True)
class Head:
    """In float32, where they lie."""

    query: Matrix
    key: Matrix
    """A row for each key. Its elements have 32 bits, which packing moves whatever they hold."""
    value: Matrix

    def score(self, query: Expr, key: Expr, sums: Expr) -> Expr:
        return sums

    def weights(self, scores: Pointer) -> Pointer:
        """What the second product reads."""
        return scores

    def weigh(
        self,
        k: Writer,
        powers: Pointer,
        factors: Pointer,
        rows: Expr,
        keys: Expr,
        stride: Expr,
        lanes: int,
    ) -> None:
        """Make the `weights` from the scores' powers, and change each row's factor to suit."""


@dataclass(frozen=True)
class RoundedHead(Head):
    """In 16-bit integers. Each row has its own scale, so one that a mask hides affects no other."""

    scales: tuple[Pointer, Pointer, Pointer]
    """Of the queries, the keys and the values."""
    rounded_weights: Pointer
    reach: int

    @classmethod
    def of(cls, k: Writer, head: Head, powers: Expr, stride: Expr, lanes: int) -> "RoundedHead":
        """There is room for that many `powers`. Queries and keys must have an even length."""
        depth, keys = head.query.columns, head.key.rows
        first, second = _reach(depth), _reach(bounds(keys)[1])
        scales = k.scratch(head.query.rows), k.scratch(stride), k.scratch(stride)
        for each in scales[1:]:
            k.fill(each + keys, stride - keys)
        query = _rounded(k, head.query, scales[0], first, lanes)
        key = _rounded(k, head.key, scales[1], first, lanes)
        value = _in_pairs(k, head.value, scales[2], second, lanes)
        words = Matrix(k.pin(key.start, "float32"), keys, depth // 2, depth // 2)
        return cls(query, words, value, scales, k.pin(k.scratch(powers, "int16")), second)

    def score(self, query: Expr, key: Expr, sums: Expr) -> Expr:
        lanes, (of_queries, of_keys, _) = lanes_of(sums), self.scales
        return (
            cast("float32", sums)
            * (of_queries + query).load(lanes, 0)
            * (of_keys + key).load(lanes)
        )

    def weights(self, scores: Pointer) -> Pointer:
        return self.rounded_weights

    def weigh(
        self,
        k: Writer,
        powers: Pointer,
        factors: Pointer,
        rows: Expr,
        keys: Expr,
        stride: Expr,
        lanes: int,
    ) -> None:
        with k.loop(rows) as row:
            line, into = (k.pin(each + row * stride) for each in (powers, self.rounded_weights))

            def scaled(at: Expr, count: int) -> Expr:
                return (line + at).load(count) * (self.scales[2] + at).load(count)

            size = k.let(along_row(k, "max of numbers", keys, lanes, scaled))
            size = k.let(maximum(size, like(TINY, size)))
            factor = k.let(like(self.reach, size) / size)
            k.store(factors + row, (factors + row).load() * (size * (1 / self.reach)))

            def convert(at: Expr, count: int) -> None:
                k.store(
                    into + at, whole("int16", scaled(at, count) * splat(factor, count) + ROUNDER)
                )

            k.tiles(keys, lanes, convert)
            k.store(into + keys, vector_of(0, "int16", 1))


def _reach(terms: float) -> int:
    """The largest integer of which so many products can be summed in 32 bits."""
    return min(math.isqrt((2**31 - 1) // int(terms)), 2**15 - 1)


def _find_scales(k: Writer, matrix: Matrix, scales: Pointer, reach: int, lanes: int) -> None:
    """For each row, the step that takes its largest magnitude to `reach`."""
    count = 1 << min(lanes, matrix.columns).bit_length() - 1
    with k.loop(matrix.rows) as row:
        largest = k.register(splat(TINY, count))

        def step(at: Expr, count: int) -> None:
            size = k.let(tirx.abs(_load(matrix, row, at, count)))
            largest.set(maximum(size, largest.get()))

        k.vectors(matrix.columns, count, step)
        k.store(scales + row, folded(k, maximum, largest.get()) * (1 / reach))


def _load(matrix: Matrix, row: Expr, at: Expr, count: int) -> Expr:
    return (matrix.start + (row * matrix.down + at * matrix.across)).load(count, matrix.across)


def _shifted(matrix: Matrix, factor: Expr, row: Expr, at: Expr, count: int) -> Expr:
    return _load(matrix, row, at, count) * splat(factor, count) + splat(ROUNDER, count)


def _rounded(k: Writer, matrix: Matrix, scales: Pointer, reach: int, lanes: int) -> Matrix:
    _find_scales(k, matrix, scales, reach, lanes)
    width = matrix.columns
    copy = k.pin(k.scratch(matrix.rows * width, "int16"))
    with k.loop(matrix.rows) as row:
        factor = k.let(1.0 / (scales + row).load())

        def convert(at: Expr, count: int) -> None:
            steps = whole("int16", _shifted(matrix, factor, row, at, count))
            k.store(copy + (row * width + at), steps)

        k.vectors(width, 2 * lanes, convert)
    return Matrix(copy, matrix.rows, width, width)


def _in_pairs(k: Writer, matrix: Matrix, scales: Pointer, reach: int, lanes: int) -> Matrix:
    """Each two rows interleaved. An odd last one is paired with itself, and meets a zero."""
    _find_scales(k, matrix, scales, reach, lanes)
    width, pairs = round_up(matrix.columns, lanes), ceil_div(matrix.rows, 2)
    words = k.pin(k.scratch(pairs * width, "int32"))
    with k.loop(pairs) as pair:
        rows = k.let(2 * pair), k.let(least(2 * pair + 1, matrix.rows - 1))
        factors = [k.let(1.0 / (scales + row).load()) for row in rows]

        def convert(at: Expr, count: int) -> None:
            own = zip(factors, rows, strict=True)
            low, high = (bits_as("int32", _shifted(matrix, f, r, at, count)) for f, r in own)
            both = (low & vector_of(0xFFFF, "int32", count)) | (high << 16)
            k.store(words + (pair * width + at), both)

        k.vectors(matrix.columns, lanes, convert)
    return Matrix(k.pin(words, "int16"), matrix.rows, matrix.columns, width)
