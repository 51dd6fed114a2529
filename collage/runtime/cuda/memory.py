"""One program's stream and device memory, and DLPack tensors over that memory."""

import contextlib
import ctypes
import weakref
from collections.abc import Callable, Sequence
from ctypes import c_int32, c_int64, c_uint8, c_uint16, c_uint64, c_void_p
from typing import Any

import numpy as np

from collage.errors import CollageError, DeviceError
from collage.runtime.cuda import recording
from collage.runtime.cuda.api import cudart, current, selected
from collage.runtime.ffi import tvm_ffi

DLPACK_CUDA = 2
ALIGNMENT = 256  # what cudaMalloc gives, and what TensorRT and cuBLASLt assume
TO_DEVICE, TO_HOST, ON_DEVICE = 1, 2, 3
DEFAULT_STREAM = 1  # cudaStreamLegacy
_NON_BLOCKING, _NO_TIMING = 1, 2

_Release = tuple[int, Callable[[Any], Any], Any]

_new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, c_void_p, ctypes.c_char_p, c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_CAPSULE_NAME = b"dltensor"


class _ManagedTensor(ctypes.Structure):
    """DLPack's DLManagedTensor."""

    _fields_ = (
        ("data", c_void_p),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("ndim", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", c_void_p),
        ("strides", c_void_p),
        ("byte_offset", c_uint64),
        ("manager", c_void_p),
        ("deleter", c_void_p),
    )


_libc = ctypes.CDLL(None)
_calloc = ctypes.CFUNCTYPE(c_void_p, ctypes.c_size_t, ctypes.c_size_t)(("calloc", _libc))
_FREE = ctypes.cast(_libc.free, c_void_p).value


class Owner:
    """Releases its handles, the last first, when it is dropped, which may be on any thread."""

    def __init__(self) -> None:
        self._releases: list[_Release] = []
        # At exit the driver frees everything, and may be gone before we are.
        weakref.finalize(self, _release, self._releases).atexit = False

    def own(self, handle: Any, release: Callable[[Any], Any]) -> Any:
        """The handle's GPU is the current one now, and is selected again to release it."""
        self._releases.append((current(), release, handle))
        return handle

    def release(self) -> None:
        _release(self._releases)


class Memory(Owner):
    """All that it hands out keeps its address until it is dropped, as a CUDA graph requires."""

    def __init__(self, index: int = 0, cuda_graphs: str = "always") -> None:
        super().__init__()
        self.api, self.index, self._cuda_graphs = cudart(), index, cuda_graphs
        self.capture_failed = self._handed_over = False
        self._event = 0
        with selected(index):
            self.stream = self.api.create("cudaStreamCreateWithFlags", _NON_BLOCKING)
            self.own(self.stream, self.api.cudaStreamDestroy)
        self.graphs: weakref.WeakSet[Owner] = weakref.WeakSet()
        """Whatever holds a graph that was recorded on this stream."""

    @property
    def may_record(self) -> bool:
        """Whether this thread may record a CUDA graph just now."""
        return recording.is_allowed(self._cuda_graphs)

    def allocate(self, size: int) -> int:
        with selected(self.index):
            return int(self.own(self.api.create("cudaMalloc", max(size, 1)), self.api.cudaFree))

    def upload(self, array: np.ndarray, address: int | None = None) -> int:
        """CUDA has read pageable memory by the time that it returns, so the array may go."""
        array = np.asarray(array, array.dtype.newbyteorder("="), order="C")
        address = self.allocate(array.nbytes) if address is None else address
        self.copy(address, array.ctypes.data, array.nbytes, TO_DEVICE)
        return address

    def download(self, tensor: Any) -> np.ndarray:
        array = np.empty(tensor.shape, str(tensor.dtype))
        self.copy(array.ctypes.data, tensor.data_ptr(), array.nbytes, TO_HOST)
        self.wait()
        return array

    def copy(self, target: int, source: int, size: int, direction: int) -> None:
        if size:
            self.api.cudaMemcpyAsync(target, source, size, direction, self.stream)

    def wait(self) -> None:
        self.api.cudaStreamSynchronize(self.stream)
        self._handed_over = False

    def order(self, first: int, then: int) -> None:
        """Have one stream wait for what another has been given so far. The host does not wait."""
        if not self._event:
            made = self.api.create("cudaEventCreateWithFlags", _NO_TIMING)
            self._event = self.own(made, self.api.cudaEventDestroy)
        self.api.cudaEventRecord(self._event, first)
        self.api.cudaStreamWaitEvent(then, self._event, 0)

    def hand_over(self, stream: int) -> None:
        """Leave the wait for a call to a caller's stream."""
        self._handed_over = True
        self.order(self.stream, stream)

    def is_idle(self) -> bool:
        """Whether every call that was handed over has ended."""
        if self._handed_over:
            with selected(self.index), contextlib.suppress(DeviceError):  # "not ready"
                self.api.cudaStreamQuery(self.stream)
                self._handed_over = False
        return not self._handed_over

    def settle(self) -> None:
        """Wait, if a call that was handed over is still running."""
        if not self.is_idle():
            with selected(self.index):
                self.wait()

    def tensor(self, address: int, shape: Sequence[int], dtype: str) -> Any:
        """A tensor over memory that it does not own."""
        kind, header = tvm_ffi.dtype(dtype), ctypes.sizeof(_ManagedTensor)
        # TVM frees the record and its shape with the tensor, which may outlive this object.
        if not (start := _calloc(1, header + 8 * len(shape))):
            raise MemoryError
        (c_int64 * len(shape)).from_address(start + header)[:] = list(shape)
        record = _ManagedTensor.from_address(start)
        record.data, record.device_type, record.ndim = address, DLPACK_CUDA, len(shape)
        record.device_id = self.index
        record.code, record.bits, record.lanes = kind.type_code, kind.bits, 1
        record.shape, record.deleter = start + header, _FREE
        return tvm_ffi.from_dlpack(_new_capsule(start, _CAPSULE_NAME, None))


class Growing(Owner):
    """A block that moves when it has to grow. Every graph that may point into it goes first.

    But where they could not be recorded again, the graphs stay, and so does their old block.
    """

    def __init__(self, memory: Memory) -> None:
        super().__init__()
        self._memory = memory
        self.address = self._size = 0

    def fit(self, size: int) -> int:
        """Its address, once it has this many bytes. If it moves, its contents are lost."""
        if size > self._size:
            api, roomy = self._memory.api, max(size, 2 * self._size)
            if self._size and (self._memory.may_record or not self._memory.graphs):
                self._memory.wait()
                for holder in (*self._memory.graphs, self):
                    holder.release()
                self.address = self._size = 0
            try:
                self.address, self._size = api.create("cudaMalloc", roomy), roomy
            except DeviceError:
                self.address, self._size = api.create("cudaMalloc", size), size
            self.own(self.address, api.cudaFree)
        return self.address


def tensor_of(array: np.ndarray, index: int) -> Any:
    """A tensor that keeps an array alive, whose address is really on that GPU.

    NumPy's deleter is safe on any thread and at exit, which one that is written in Python is not.
    """
    capsule = array.__dlpack__()
    record = _ManagedTensor.from_address(_capsule_pointer(capsule, _CAPSULE_NAME))
    record.device_type, record.device_id = DLPACK_CUDA, index
    return tvm_ffi.from_dlpack(capsule)


def span(tensor: Any) -> tuple[int, int]:
    """Its address, and its length in bytes."""
    return tensor.data_ptr(), tensor.numel() * tensor.dtype.itemsize


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def narrowed(array: np.ndarray, dtype: str) -> np.ndarray:
    """Rounded to nearest even. NumPy has no bfloat16, so that comes as its bits."""
    if dtype != "bfloat16":
        return array.astype(dtype)
    bits = np.ascontiguousarray(array, np.float32).view(np.uint32)
    rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    return np.where(np.isnan(array), 0x7FC0, rounded).astype(np.uint16)


def _release(releases: list[_Release]) -> None:
    while releases:
        index, release, handle = releases.pop()
        with contextlib.suppress(CollageError, RuntimeError):  # the device may have been lost
            with selected(index):
                release(handle)
