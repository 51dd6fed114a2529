"""Arrays as the native module takes and gives them."""

import ctypes
from types import SimpleNamespace

import numpy as np
from numpy.typing import DTypeLike

_ONNX = [
    "-",
    "float32",
    "uint8",
    "int8",
    "uint16",
    "int16",
    "int32",
    "int64",
    "-",
    "bool",
    "float16",
    "float64",
    "uint32",
    "uint64",
]
DTYPES = tuple(None if name == "-" else np.dtype(name) for name in _ONNX)
"""By ONNX's numbers, which are the native module's."""
_ONE_ELEMENT = bytes(8)


class Resident(np.ndarray):
    """Stands for an `array` that is in a device's memory. It has that one's shape and type."""

    array: object

    @classmethod
    def blank(cls, array: object, shape: tuple[int, ...], dtype: DTypeLike) -> "Resident":
        """It is read-only, by which the native module knows that it has none of the values."""
        own = cls(shape, dtype, _ONE_ELEMENT, 0, (0,) * len(shape))
        own.array = array
        return own

    @classmethod
    def copied(cls, array: object) -> "Resident":
        """For one whose values are checked, or choose a branch."""
        own = np.asarray(array).view(cls)
        own.array = array
        return own

    @staticmethod
    def behind(value: object) -> object:
        return value.array if isinstance(value, Resident) else value


def type_number(dtype: str) -> int:
    """-1 for a type that only an engine takes."""
    return _ONNX.index(dtype) if dtype in _ONNX else -1


def empty_aligned(shape: tuple[int, ...], dtype: np.dtype, alignment: int = 64) -> np.ndarray:
    size = dtype.itemsize
    for extent in shape:
        size *= extent
    raw = np.empty(size + alignment, np.uint8)
    address = ctypes.addressof(ctypes.c_char.from_buffer(raw.data))  # quicker than `raw.ctypes`
    return np.ndarray(shape, dtype, raw, -address % alignment)


def array_at(address: int, shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """A writable array over memory that it does not keep alive."""
    kind = np.dtype(dtype)
    if 0 in shape:
        return np.empty(shape, kind)
    interface = {"version": 3, "shape": shape, "typestr": kind.str, "data": (address, False)}
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def contiguous(value: object) -> object:
    is_array = isinstance(value, np.ndarray | np.generic) and not isinstance(value, Resident)
    return np.asarray(value, order="C") if is_array else value
