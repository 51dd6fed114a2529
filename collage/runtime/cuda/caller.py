"""What a caller brings to a call on a GPU: its stream, and arrays that are there already."""

import ctypes
import itertools
import threading
from collections.abc import Hashable, Mapping, Set
from typing import Any

import numpy as np

from collage.errors import DeviceError, InputError
from collage.runtime.cuda.api import cudart, selected
from collage.runtime.cuda.memory import DEFAULT_STREAM, DLPACK_CUDA, TO_HOST, Memory, span
from collage.runtime.ffi import tvm_ffi
from collage.runtime.native.arrays import Resident
from collage.runtime.outputs import shared_memory
from collage.runtime.spec import Arrays

_PER_THREAD_STREAM = 2
_ADDRESSES = range(4096, 1 << 64)  # every other stream's handle is one
_STREAMS = "Pass a stream of PyTorch, CuPy or cuda.core, or its handle as an int."

_local = threading.local()


class Caller:
    def __init__(self, index: int, stream: Any = None) -> None:
        self.index = index
        self.stream = None if stream is None else _usable(_handle(stream), index)
        """The stream that it gave, which then waits for the call in its place."""
        self.into: Arrays = {}
        """Its own array for some outputs: NumPy's, or a `DeviceArray`."""
        self.kept: Mapping[str, str] = {}
        """The outputs that stay on the GPU as a stream's state, each with its input."""
        self.last: Mapping[str, int] = {}
        """The outputs of which only the last position is wanted, each with that axis."""

    @property
    def key(self) -> Hashable:
        """Equal for calls that are sure to be in order."""
        if self.stream in (None, _PER_THREAD_STREAM):
            return self.stream, threading.get_ident()
        return self.stream

    def accept(self, name: str, value: Any, role: str = "Input") -> "DeviceArray | None":
        """None unless the value is on a GPU."""
        where = getattr(value, "__dlpack_device__", None)
        if where is None or where()[0] != DLPACK_CUDA:
            return None
        with selected(self.index):
            stream = self.stream or thread_memory(self.index).stream
            return DeviceArray.of(f"{role} {name!r}", value, self.index, stream)

    def accept_output(self, name: str, value: Any) -> "DeviceArray | None":
        return self.accept(name, value, "The tensor for output")

    def stand_in(self, inspected: Set[str], name: str, value: object) -> Resident | None:
        array = self.accept(name, value)
        return None if array is None else array.stand_in(name in inspected)

    def check_apart(self) -> None:
        """Raise if two of the arrays in `into` share memory."""
        for (name, a), (other, b) in itertools.combinations(self.into.items(), 2):
            if _overlap(a, b):
                raise shared_memory(name, other)

    def overwrites(self, inputs: Mapping[str, Any]) -> bool:
        return any(_overlap(a, b) for a in self.into.values() for b in inputs.values())


class DeviceArray:
    """An array that is on the GPU already. It is ready in the order of `stream`, or else now."""

    def __init__(self, tensor: tvm_ffi.Tensor, index: int, stream: int | None = None) -> None:
        self.tensor, self.stream, self._index = tensor, stream, index
        self.shape, self.dtype = tuple(tensor.shape), np.dtype(str(tensor.dtype))

    @classmethod
    def of(cls, label: str, value: Any, index: int, stream: int) -> "DeviceArray":
        """A caller's own."""
        if (ordinal := value.__dlpack_device__()[1]) != index:
            raise InputError(
                f"{label} is on GPU {ordinal}, and the module is on GPU {index}. "
                f"Move it there, or load the module with device={ordinal}."
            )
        # Given a stream, its owner makes that wait for whatever is still using the array.
        tensor = tvm_ffi.from_dlpack(value.__dlpack__(stream=stream))
        if not tensor.is_contiguous():
            raise InputError(f"{label} is a strided view on the GPU. Pass a contiguous copy of it.")
        try:
            return cls(tensor, index, stream)
        except TypeError:
            raise InputError(
                f"{label} is {tensor.dtype}. Convert it to the model's own type."
            ) from None

    def stand_in(self, with_values: bool) -> Resident:
        """What the native module gets in its place."""
        return (
            Resident.copied(self) if with_values else Resident.blank(self, self.shape, self.dtype)
        )

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        api, array = cudart(), np.empty(self.shape, self.dtype)
        if size := array.nbytes:
            with selected(self._index):
                source = self.tensor.data_ptr()
                stream = self.stream or thread_memory(self._index).stream
                api.cudaMemcpyAsync(array.ctypes.data, source, size, TO_HOST, stream)
                api.cudaStreamSynchronize(stream)
        return array


def thread_memory(index: int) -> Memory:
    """A stream of this thread's own, for what is done before a call has borrowed a context."""
    memories: dict[int, Memory] = vars(_local).setdefault("memories", {})
    if index not in memories:
        memories[index] = Memory(index)
    return memories[index]


def _overlap(a: object, b: object) -> bool:
    if isinstance(a, DeviceArray) and isinstance(b, DeviceArray):
        (start, size), (later, length) = sorted([span(a.tensor), span(b.tensor)])
        return bool(length) and later < start + size
    return isinstance(a, np.ndarray) and isinstance(b, np.ndarray) and np.shares_memory(a, b)


def _handle(stream: Any) -> int:
    if protocol := getattr(stream, "__cuda_stream__", None):
        handle = (protocol() if callable(protocol) else protocol)[1]
    else:
        handle = getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))
    if isinstance(handle, bool) or not isinstance(handle, int):
        raise InputError(f"cuda_stream cannot be a {type(stream).__name__}. {_STREAMS}")
    if handle not in (0, DEFAULT_STREAM, _PER_THREAD_STREAM) and handle not in _ADDRESSES:
        raise InputError(f"cuda_stream={handle} is not the handle of a stream. {_STREAMS}")
    return handle or DEFAULT_STREAM  # DLPack does not allow 0


def _usable(handle: int, index: int) -> int:
    api, capturing, ordinal = cudart(), ctypes.c_int(), ctypes.c_int()
    with selected(index):
        try:
            api.cudaStreamIsCapturing(handle, ctypes.byref(capturing))
            if not capturing.value:
                api.cudaStreamGetDevice(handle, ctypes.byref(ordinal))
        except DeviceError:
            thread_memory(index).wait()  # raises if it is the device that has failed
            raise InputError(f"CUDA does not know cuda_stream={handle:#x}. {_STREAMS}") from None
    if capturing.value:
        raise InputError(
            "cuda_stream is recording a CUDA graph, and a module replays a graph of its own. "
            "Call the module outside the recording."
        )
    if ordinal.value != index:
        raise InputError(
            f"cuda_stream is on GPU {ordinal.value}, and the module is on GPU {index}. "
            f"Pass a stream of that GPU, or load the module with device={ordinal.value}."
        )
    return handle
