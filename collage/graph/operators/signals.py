"""Fourier transforms as matrix products, which run near a CPU's peak, and their windows.

A short transform is one product. A long one is split by Cooley and Tukey's method, until its parts
are short. A signal's last axis holds a real part, or a real and an imaginary one.
"""

import math

import numpy as np

from collage.graph.operators import Operator, Trait
from collage.graph.site import Rewrite
from collage.graph.sizes import Size, bounds, least, surely

_SHORT = 512  # points
_LONGEST_PRODUCT = 2048  # points, for a length that is prime, or that varies


def _turns(rows: int, columns: int, length: int, sign: int) -> np.ndarray:
    """Powers of the root of unity. Those on an axis are exact, so a real result stays real."""
    steps = np.outer(np.arange(rows), np.arange(columns)) % length
    turns = np.exp(sign * 2j * np.pi * steps / length)
    return np.where(4 * steps % length, turns, turns.round())


def _basis(length: int, parts: int, kept: int, sign: int) -> np.ndarray:
    """From each point's parts to the two parts of each of the first `kept` frequencies."""
    turns = _turns(length, kept, length, sign)
    pairs = np.array([[turns.real, turns.imag], [-turns.imag, turns.real]])[:parts]
    return pairs.transpose(2, 0, 3, 1).reshape(length * parts, 2 * kept)


def _computed_basis(r: Rewrite, length: Size, parts: int, kept: Size, sign: int) -> str:
    """The same for a length that varies. A quarter turn on, a cosine is each of the other parts."""
    steps = r.op("Mul", r.reshape(r.counting(length), [length, 1]), r.counting(kept))
    steps, whole = (
        r.cast(each, r.dtype()) for each in (r.op("Mod", steps, r.sizes(length)), r.sizes(length))
    )
    angles = r.op("Div", r.op("Mul", steps, r.constant(sign * 2 * np.pi, r.dtype())), whole)
    shifts = r.constant(np.pi / 2 * np.array([[[0, -1]], [[1, 0]]])[:parts], r.dtype())
    basis = r.op("Cos", r.op("Add", r.reshape(angles, [length, 1, kept, 1]), shifts))
    return r.reshape(basis, [length * parts, 2 * kept])


def _transformed(
    r: Rewrite, x: str, rows: Size, length: Size, parts: int, kept: Size, sign: int
) -> str:
    """The first `kept` frequencies of each row, in any shape that ends with a row's."""
    outer = _factor(length)
    if outer == 1:
        most = bounds(length)[1]
        r.require(most <= _LONGEST_PRODUCT, f"its length, {length}, is long and cannot be split")
        if isinstance(length, int) and isinstance(kept, int):
            basis = r.constant(_basis(length, parts, kept, sign), r.dtype())
        else:
            basis = _computed_basis(r, length, parts, kept, sign)
        return r.op("MatMul", r.reshape(x, [rows, length * parts]), basis)

    def swapped(value: str, *shape: Size) -> str:
        return r.op("Transpose", r.reshape(value, [rows, *shape]), perm=[0, 2, 1, 3])

    inner = int(length) // outer
    x = _transformed(r, swapped(x, outer, inner, parts), rows * inner, outer, parts, outer, sign)
    x, turns = swapped(x, inner, outer, 2), _turns(outer, inner, int(length), sign)
    factors = np.stack([turns.real] * 2, -1), np.stack([-turns.imag, turns.imag], -1)
    crossed = r.op("Gather", x, r.constant([1, 0], "int64"), axis=3)
    terms = zip((x, crossed), factors, strict=True)
    x = r.sum(*(r.op("Mul", value, r.constant(factor, r.dtype())) for value, factor in terms))
    count = (kept + outer - 1) // outer
    x = swapped(_transformed(r, x, rows * outer, inner, 2, count, sign), outer, count, 2)
    x = r.reshape(x, [rows, count * outer, 2])
    return x if count * outer == kept else r.slice(x, 1, 0, kept)


def _factor(length: Size) -> int:
    """The one to split a length by, which is the nearest to its square root."""
    if not isinstance(length, int) or length <= _SHORT:
        return 1
    return next(n for n in range(math.isqrt(length), 0, -1) if length % n == 0)


def _fitted(r: Rewrite, x: str, size: Size, wanted: Size) -> str:
    """Rows of points, cut or filled up with zeros."""
    if not surely(size, wanted):
        x, size = r.slice(x, 1, 0, wanted), least(size, wanted)
    return x if size == wanted else r.op("Pad", x, r.sizes([0, 0, 0, 0, wanted - size, 0]))


def _dft(r: Rewrite) -> list[str]:
    r.require(r.dtype() in ("float32", "float64"), f"it works on {r.dtype()}")
    (*shape, parts), inverse, half = r.shape(), r.setting("inverse"), r.setting("onesided")
    (axis,) = np.ravel(r.numbers(2, "axis", 1 if r.opset < 20 else -2)) % (len(shape) + 1)
    size, to_real = shape.pop(axis), bool(inverse and half)
    (length,) = r.numbers(1, "dft_length", [2 * (size - 1) if to_real else size])
    order = [at for at in range(len(shape) + 1) if at != axis] + [int(axis), len(shape) + 1]
    rows, spectrum = math.prod(shape), length // 2 + 1
    x = r.input(0) if order == sorted(order) else r.op("Transpose", r.input(0), perm=order)
    x = r.reshape(x, [rows, size, parts])
    if to_real:  # each frequency stands for its mirror image too, unless it is its own
        counts = np.where(2 * np.arange(int(spectrum)) % length, 2, 1)[:, None]
        x, size = (
            r.op("Mul", _fitted(r, x, size, spectrum), r.constant(counts, r.dtype())),
            spectrum,
        )
    kept = spectrum if half and not inverse else length
    x = _transformed(
        r, _fitted(r, x, size, length), rows, length, parts, kept, 1 if inverse else -1
    )
    x = r.reshape(x, [*shape, kept, 2])
    x = r.slice(x, -1, 0, 1) if to_real else x
    x = r.op("Div", x, r.cast(r.sizes(length), r.dtype())) if inverse else x
    return [x if order == sorted(order) else r.op("Transpose", x, perm=np.argsort(order).tolist())]


def _stft(r: Rewrite) -> list[str]:
    r.require(r.dtype() in ("float32", "float64"), f"it works on {r.dtype()}")
    (batch, size, parts), (step,) = (*r.shape(), 1)[:3], r.numbers(1, "frame_step")
    (length,) = r.shape(2) if r.input(2) else r.numbers(3, "frame_length", [size])
    kept = length // 2 + 1 if r.setting("onesided", 1) else length
    frames, x = (size - length) // step + 1, r.reshape(r.input(0), [batch, size, parts])
    window = r.constant_at(2) if r.input(2) else np.ones(int(length))
    if window is not None and _factor(length) == 1 and r.dtype() == "float32":
        r.require(length <= _LONGEST_PRODUCT, f"its length, {length}, is long and cannot be split")
        basis = _basis(length, parts, kept, -1).reshape(length, parts, -1).T * window
        x = r.op("Conv", r.op("Transpose", x, perm=[0, 2, 1]), r.constant(basis), strides=[step])
        x = r.op("Transpose", x, perm=[0, 2, 1])
    else:
        starts = r.op("Range", *map(r.sizes, (0, frames * step, step)))
        places = r.op("Add", r.reshape(starts, [frames, 1]), r.counting(length))
        x = r.op("Gather", x, places, axis=1)
        x = r.op("Mul", x, r.reshape(r.input(2), [length, 1])) if r.input(2) else x
        x = _transformed(r, x, batch * frames, length, parts, kept, -1)
    return [r.reshape(x, [batch, frames, kept, 2])]


OPERATORS = [
    Operator("BlackmanWindow HammingWindow HannWindow", settings=(0,)),
    Operator("MelWeightMatrix", settings=(0, 1, 2, 3, 4)),
    Operator("DFT", Trait.ERRATIC | Trait.FOURIER, settings=(1, 2), spelling=_dft),
    Operator("STFT", Trait.ERRATIC | Trait.FOURIER, settings=(1, 3), spelling=_stft),
]
