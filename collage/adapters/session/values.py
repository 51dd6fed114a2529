"""ONNX Runtime's own types at a session's edges: its values, and its errors."""

import functools
import sys
from typing import Any

import numpy as np

from collage.errors import InputError
from collage.runtime.externals import onnxruntime as engine
from collage.runtime.native.arrays import array_at

_BY_NUMBER = "? float32 uint8 int8 uint16 int16 int32 int64 ? bool float16 float64 uint32 uint64"
"""ONNX's element types."""
_DLPACK_CUDA = 2


def at_address(device: str, index: int, element: Any, shape: Any, address: int) -> Any:
    """An array over that memory. `element` is a NumPy type, or ONNX's number for one."""
    check_device(device)
    names = dict(enumerate(_BY_NUMBER.split()))
    if isinstance(element, int) and (element := names.get(element, "?")) == "?":
        raise as_theirs(InputError("Only numbers that NumPy has a type for can be bound."))
    array = array_at(address, tuple(map(int, shape)), np.dtype(element).name)
    if device == "cpu" or not array.size:
        return array
    from collage.adapters.session.gpu import GpuArray

    return GpuArray.at(array, index)


def check_device(device: str) -> None:
    if device not in ("cpu", "cuda"):
        raise as_theirs(InputError(f"A session takes memory on cpu or cuda, not on {device}."))


def dtype_of(kind: str) -> str | None:
    """Of a type such as "tensor(float)", if NumPy has one."""
    name = kind.removeprefix("tensor(").removesuffix(")")
    name = {"float": "float32", "double": "float64"}.get(name, name)
    return name if name in _BY_NUMBER.split() else None


def is_theirs(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("onnxruntime"), "OrtValue", ()))


def is_on_gpu(value: Any) -> bool:
    """Of a value that has been unwrapped."""
    return hasattr(value, "__dlpack_device__") and value.__dlpack_device__()[0] == _DLPACK_CUDA


def unwrapped(value: Any) -> Any:
    """An `OrtValue` as an array over its memory, which lasts as long as it does."""
    if not is_theirs(value):
        return value
    if value.data_type() == "tensor(string)":
        return value.numpy()
    device, address = value.device_name(), value.data_ptr() if all(value.shape()) else 0
    index = value.__dlpack_device__()[1] if device == "cuda" else 0
    return at_address(device, index, value.element_type(), value.shape(), address)


def wrapped(array: Any) -> Any:
    """The value keeps the array, and shares its memory."""
    if is_theirs(array):
        return array
    kind = engine.library().OrtValue
    return kind.from_dlpack(array) if is_on_gpu(array) else kind.ortvalue_from_numpy(array)


def as_theirs(error: InputError, kind: str = "InvalidArgument") -> InputError:
    """The error as one that a client's `except` for ONNX Runtime's catches too."""
    errors = sys.modules.get("onnxruntime.capi.onnxruntime_pybind11_state")
    if errors is None or type(error).__module__ == __name__:
        return error
    cause = type(error.__cause__)
    theirs: Any = cause if cause.__module__ == errors.__name__ else getattr(errors, kind)
    ours: Any = type(error)
    both: InputError = _both(ours, theirs)(*error.args)
    return both


@functools.cache
def _both(ours: type, theirs: type) -> type:
    def reduce(error: Exception) -> tuple[type, tuple[Any, ...]]:  # it has no name to be found by
        return ours, error.args

    return type(ours.__name__, (ours, theirs), {"__module__": __name__, "__reduce__": reduce})
