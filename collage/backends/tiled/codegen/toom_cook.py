"""The transforms of Winograd's method along one axis, and the code that applies them."""

import functools
from collections.abc import Sequence

import numpy as np

from collage.backends.shared.numbers import Expr
from collage.backends.tiled.codegen.functions import like
from collage.backends.tiled.codegen.writer import Writer

_POINTS = (0, 1, -1, 2, -2, 0.5, -0.5)
WIDEST = len(_POINTS) + 1
"""The most inputs of a tile."""
PRODUCTS_PER_WEIGHT = 20  # about what a core multiplies while one weight comes from memory


@functools.cache
def matrices(size: int, taps: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The input, weight and output transforms of F(size, taps), by Toom-Cook interpolation."""
    points = np.array(_POINTS[: size + taps - 2], np.float64)
    others = [np.delete(points, index) for index in range(len(points))]
    data = [np.append(np.poly(rest)[::-1], 0) for rest in others] + [np.poly(points)[::-1]]
    weight = [
        p ** np.arange(taps) / np.prod(p - rest) for p, rest in zip(points, others, strict=True)
    ]
    output = np.vander(points, size, increasing=True).T
    return np.array(data), np.array([*weight, np.eye(taps)[-1]]), np.c_[output, np.eye(size)[-1]]


def transformed(k: Writer, matrix: np.ndarray, vectors: Sequence[Expr]) -> list[Expr]:
    """`matrix @ vectors`. The points come in pairs +p and -p, which share half of their sums."""
    matrix, vectors = matrix.copy(), list(vectors)
    for a, b in _mirrored(matrix.T):
        vectors[a], vectors[b] = k.let(vectors[a] + vectors[b]), k.let(vectors[a] - vectors[b])
        matrix[:, a], matrix[:, b] = (
            (matrix[:, a] + matrix[:, b]) / 2,
            (matrix[:, a] - matrix[:, b]) / 2,
        )
    pairs = _mirrored(matrix)
    for a, b in pairs:
        matrix[a], matrix[b] = (matrix[a] + matrix[b]) / 2, (matrix[a] - matrix[b]) / 2
    results = [_combine(k, row, vectors) for row in matrix]
    for a, b in pairs:
        results[a], results[b] = k.let(results[a] + results[b]), k.let(results[a] - results[b])
    return results


def _mirrored(rows: np.ndarray) -> list[tuple[int, int]]:
    pairs = [(a, a + 1) for a in range(1, len(rows) - 1, 2)]
    return [
        (a, b)
        for a, b in pairs
        if np.array_equal(abs(rows[a]), abs(rows[b])) and np.count_nonzero(rows[a]) > 2
    ]


def _combine(k: Writer, factors: np.ndarray, vectors: Sequence[Expr]) -> Expr:
    parts = sorted(
        ((float(f), v) for f, v in zip(factors, vectors, strict=True) if f), key=lambda p: p[0] != 1
    )
    (factor, total), *rest = parts
    total = total if factor == 1 else total * like(factor, total)
    for factor, vector in rest:
        if abs(factor) == 1:
            total = total + vector if factor == 1 else total - vector
        else:
            total = vector * like(factor, vector) + total
    return k.let(total)
