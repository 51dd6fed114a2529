"""Loading the native library."""

import ctypes
import enum
import functools
from collections.abc import Callable
from ctypes import c_char_p, c_double, c_int, c_int64, c_void_p, py_object
from typing import Any, NoReturn

import numpy as np

from collage.errors import GuardFailed, InputError, RangeError, UnavailableError
from collage.runtime.ffi import tvm_ffi
from collage.runtime.native import arrays, build

_SIGNATURES: dict[str, tuple[Any, ...]] = {  # the result, and then the parameters
    "python_start": (None, py_object),
    "start": (None, c_int),
    "limits": (py_object, c_char_p),
    "context": (c_void_p, c_void_p, c_void_p, c_void_p),
    "drop_context": (None, c_void_p),
    "set_function": (None, c_void_p, c_int64, c_void_p, c_void_p),
    "set_callback": (None, c_void_p, c_int64, py_object, py_object),
    "symbols": (c_void_p, c_void_p),
    "address": (c_void_p, c_void_p, c_int64),
    "lay_out": (c_int64, c_void_p, c_void_p),
    "serve": (py_object, c_void_p, py_object, py_object, py_object),
    "run": (c_double, c_void_p, c_int64, c_int64),
    "disturb": (None, c_void_p, c_void_p, c_int64, c_int),
    "module": (c_void_p, c_void_p, py_object),
    "drop_module": (None, c_void_p),
    "cut_at": (None, c_void_p, c_int64),
    "forget_seats": (None, c_void_p),
    "counts": (py_object, c_void_p),
    "server": (py_object, c_void_p),
    "choose": (py_object, c_void_p, py_object),
    "stream": (c_void_p, c_void_p, c_int),
    "drop_stream": (None, c_void_p),
    "reset": (None, c_void_p),
    "rewind": (py_object, c_void_p, c_int64),
    "fork": (None, c_void_p, c_void_p),
    "set_state": (None, c_void_p, c_int64, py_object),
    "state": (py_object, c_void_p, c_int64),
}
_KERNELS_CALL = {
    "__TVMBackendParallelLaunch": "launch",
    "__TVMBackendAllocWorkspace": "take_scratch",
    "__TVMBackendFreeWorkspace": "give_scratch",
    "__collage_announce": "announce",
    "__collage_threads": "threads",
}
_OBJECT_HEADER = 24  # sizeof(TVMFFIObject)


class Status(enum.IntEnum):
    """As in call.h."""

    OK, MISMATCH, BAD_INPUT, OUT_OF_RANGE, GUARD_FAILED, NO_MEMORY, FAILED = range(7)


_ERRORS = {
    Status.BAD_INPUT: InputError,
    Status.OUT_OF_RANGE: RangeError,
    Status.GUARD_FAILED: GuardFailed,
    Status.NO_MEMORY: MemoryError,
}


class Library:
    """Its entry points, as attributes. They keep the GIL, and release it themselves to run."""

    def __init__(self) -> None:
        path = build.library()
        try:
            self._library = ctypes.PyDLL(str(path))
        except OSError as error:
            raise UnavailableError(
                f"Collage's native library cannot be loaded: {error}. Install Collage anew on "
                "this system, in a folder that is not mounted noexec."
            ) from None
        for name, (result, *parameters) in _SIGNATURES.items():
            function = self._library[f"collage_{name}"]
            function.restype, function.argtypes = result, parameters
            setattr(self, name, function)
        types = np.ndarray, arrays.Resident, arrays.DTYPES
        makers = np.empty, arrays.empty_aligned, arrays.contiguous, arrays.array_at
        self.python_start((*types, *makers, _fail))  # as `python` in python.h has them

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"{name} has no declared signature")

    def entry(self, name: str) -> int:
        return ctypes.cast(self._library[f"collage_{name}"], c_void_p).value or 0

    def serve_kernels(self, find: Callable[[str], int | None]) -> None:
        """Give a library of CPU kernels these threads and this scratch memory, not TVM's.

        `find` gives the address of one of its symbols.
        """
        for symbol, name in _KERNELS_CALL.items():
            if address := find(symbol):
                c_void_p.from_address(address).value = self.entry(name)


@functools.cache
def native() -> Library:
    """It stays for the life of the process, as its threads do."""
    return Library()


def entry_of(function: tvm_ffi.Function) -> tuple[int, int]:
    """A TVM function's C entry point, and the handle that this takes first."""
    handle = function.__chandle__()
    return c_void_p.from_address(handle + _OBJECT_HEADER).value or 0, handle


def _fail(status: Status, message: bytes) -> NoReturn:
    """Raise what a status means."""
    if message:
        raise _ERRORS.get(status, RuntimeError)(message.decode(errors="replace"))
    tvm, error = ctypes.PyDLL(None), c_void_p()
    tvm.TVMFFIErrorMoveFromRaised(ctypes.byref(error))
    if not error.value:  # a kernel gives no error when it gets no scratch
        raise MemoryError("There is no memory left for this call's values.")
    fields = (c_char_p * 3).from_address(error.value + _OBJECT_HEADER)  # two texts, with lengths
    kind, text = ((fields[at] or b"").decode(errors="replace") for at in (0, 2))
    tvm.TVMFFIObjectDecRef(error)
    raise tvm_ffi.core.ERROR_NAME_TO_TYPE.get(kind, RuntimeError)(text)
