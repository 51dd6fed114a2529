"""Loading the executor that a module carries."""

import ctypes
import enum
import functools
from ctypes import c_double, c_int, c_int64, c_void_p, py_object
from typing import Any, NoReturn

from collage.errors import GuardFailed, RangeError
from collage.runtime import host
from collage.runtime.device import as_file
from collage.runtime.ffi import tvm_ffi
from collage.runtime.sizes import MOST_FOUND_ELEMENTS

_SIGNATURES: dict[str, tuple[Any, ...]] = {  # the result, and then the parameters
    "start": (None, c_int, c_void_p),
    "context": (c_void_p, c_void_p, c_void_p, c_void_p),
    "drop_context": (None, c_void_p),
    "set_function": (None, c_void_p, c_int64, c_void_p, c_void_p),
    "symbols": (c_void_p, c_void_p),
    "tensor": (c_void_p, c_void_p, c_int64),
    "lay_out": (c_int, c_void_p, c_void_p, c_void_p),
    "disturb": (None, c_void_p, c_void_p, c_int64, c_int),
    "python_bind": (c_void_p, c_void_p, py_object),
    "python_drop": (None, c_void_p),
    "python_set_function": (None, c_void_p, c_int64, py_object),
    "python_offer": (py_object, c_void_p, c_int),
    "python_run": (c_double, c_void_p, c_int64, c_int64),
}
_KERNELS_CALL = {
    "__TVMBackendParallelLaunch": "launch",
    "__TVMBackendAllocWorkspace": "take_scratch",
    "__TVMBackendFreeWorkspace": "give_scratch",
}
_OBJECT_HEADER = 24  # sizeof(TVMFFIObject)
_CALLERS = c_int()
"""How many calls are under way in the process, on any executor."""


class Status(enum.IntEnum):
    """As in executor.h."""

    OK, UNFIT, TOO_SMALL, TOO_LARGE, NO_MEMORY, STEP_FAILED, GUARD_FAILED = range(7)


class Executor:
    """Its entry points, as attributes. They keep the GIL, and release it themselves to run."""

    def __init__(self, code: bytes) -> None:
        with as_file(code) as path:
            self._library = ctypes.PyDLL(str(path))
        for name, (result, *parameters) in _SIGNATURES.items():
            function = self._library[f"collage_{name}"]
            function.restype, function.argtypes = result, parameters
            setattr(self, name, function)
        self.refresh()

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"{name} has no declared signature")

    def refresh(self) -> None:
        """Tell it how many cores the process has now."""
        self.start(host.cores(), ctypes.addressof(_CALLERS))

    def address(self, name: str) -> int:
        return ctypes.cast(self._library[f"collage_{name}"], c_void_p).value or 0

    def serve_kernels(self, find: Any) -> None:
        """Give a library of CPU kernels this executor's threads and scratch memory, not TVM's.

        `find` gives the address of one of its symbols, or None.
        """
        for symbol, name in _KERNELS_CALL.items():
            if address := find(symbol):
                c_void_p.from_address(address).value = self.address(name)


@functools.cache
def load(code: bytes) -> Executor:
    """It stays for the life of the process, as its threads do."""
    return Executor(code)


def entry_of(function: Any) -> tuple[int, int]:
    """A TVM function's C entry point, and the handle that this takes first."""
    handle = function.__chandle__()
    return c_void_p.from_address(handle + _OBJECT_HEADER).value or 0, handle


def fail(status: int, kind: bytes = b"", message: bytes = b"") -> NoReturn:
    """Raise what a status means. A kernel's own error has a `kind`."""
    if status == Status.GUARD_FAILED:
        raise GuardFailed("A guard failed on these values.")
    if status == Status.TOO_SMALL:
        raise RangeError("The inputs are too small for one of the model's windows.")
    if status == Status.TOO_LARGE:
        raise RangeError(f"A size found at run time exceeds {MOST_FOUND_ELEMENTS:,} elements.")
    if status == Status.NO_MEMORY or not kind:  # a kernel gives no error when it gets no scratch
        raise MemoryError("There is no memory left for this call's values.")
    error = tvm_ffi.core.ERROR_NAME_TO_TYPE.get(kind.decode(), RuntimeError)
    raise error(message.decode(errors="replace"))
