"""An NVIDIA GPU as a device."""

import contextlib
import ctypes
import functools
import platform
import zipfile
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import numpy as np

from collage.errors import DeviceError, GuardFailed, UnavailableError
from collage.runtime.cuda import api as cuda_api
from collage.runtime.cuda.caller import Caller
from collage.runtime.cuda.memory import (
    ALIGNMENT,
    DLPACK_CUDA,
    TO_HOST,
    Growing,
    Memory,
    aligned,
    span,
)
from collage.runtime.cuda.replay import Replay, launch_on
from collage.runtime.cuda.transfers import Transfers
from collage.runtime.device import Device
from collage.runtime.ffi import tvm_ffi
from collage.runtime.packing import Weight
from collage.runtime.spec import Arrays

HOST_CODE = "host.so"
"""A kernel library is a zip of this, and of one serialized TVM CUDA module for each kernel."""
MOST_FLAGS = 1024

_Allocator = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_uint64)
_retired = deque[Any]()
"""Kernels that nothing uses any more. They wait for the next load, which puts its thread's GPU
back afterwards: TVM selects their GPU on whichever thread unloads them."""


class CudaDevice(Device):
    """One stream, and so one context, which this also stands for. Each further context has another.

    The external calls hold this, so it must never hold them: nothing would be freed promptly.
    """

    dlpack_type, alignment = DLPACK_CUDA, ALIGNMENT

    def __init__(
        self, threads: int, index: int = 0, shared: bool = False, cuda_graphs: str = "always"
    ) -> None:
        super().__init__(threads, index, shared, cuda_graphs)
        cuda_api.load_tvm_runtime()
        self.memory = Memory(index, cuda_graphs)
        self.sizes: dict[str, int] = {}
        """The symbols' values on this call."""
        self.stream, self.transfers = self.memory.stream, Transfers(self.memory)
        self.plans: dict[str, Any] = {}
        """The recent plans of each distinct library call."""
        self.kept: dict[object, Any] = {}
        """What each library call uses in this launch. A graph keeps it for as long as it lasts."""
        self._workspace, self._reserved = Growing(self.memory), 0
        self._refused: list[DeviceError] = []
        self._handles: dict[str, Any] = {}
        self._flags: list[tuple[np.ndarray, str]] = []

    @staticmethod
    def lacks(needs: dict[str, Any], index: int = 0) -> str | None:
        if needs["machine"] != platform.machine():
            return f"it was built for {needs['machine']}, and this is {platform.machine()}"
        try:
            gpu = cuda_api.gpu(index)
        except UnavailableError as error:
            return f"it needs a GPU. {str(error).rstrip('.')}"
        major, minor = needs["capability"]
        if gpu.capability[0] != major or gpu.capability[1] < minor:
            return f"its kernels are for sm_{major}{minor}, and the {gpu.name} is {gpu.arch}"
        return None

    def load_library(self, path: Path) -> Any:
        load_kernels = tvm_ffi.get_global_func("ffi.Module.load_from_bytes.cuda")
        with self.selected():
            _retired.clear()
        with zipfile.ZipFile(path) as parts:
            host = path.with_name(HOST_CODE)
            host.write_bytes(parts.read(HOST_CODE))
            library = tvm_ffi.load_module(str(host), keep_module_alive=False)
            for name in parts.namelist():
                if name != HOST_CODE:
                    kernels = self.memory.own(load_kernels(parts.read(name)), _retired.append)
                    library.import_module(kernels)
        self._allocator = _Allocator(functools.partial(_scratch, self.memory, self._refused))
        library["collage_start"](ctypes.cast(self._allocator, ctypes.c_void_p).value)
        return library

    def selected(self) -> AbstractContextManager[None]:
        return cuda_api.selected(self.index)

    def hold(self, weights: Sequence[Weight], arrays: Iterable[np.ndarray]) -> list[Any]:
        memory, tensors = self.memory, []
        address = memory.allocate(sum(aligned(weight.nbytes) for weight in weights))
        for weight, array in zip(weights, arrays, strict=True):
            memory.upload(np.asarray(array, weight.dtype), address)
            tensors.append(memory.tensor(address, weight.shape, weight.dtype))
            address += aligned(weight.nbytes)
        return tensors

    def constants(self, key: Hashable, make: Callable[[], Arrays]) -> dict[str, int]:
        """The addresses of arrays that a library call lays out for itself, uploaded once."""
        if key not in self.held:
            addresses = {role: self.memory.upload(array) for role, array in make().items()}
            self.held[key] = addresses, self.memory  # which owns them
        return dict(self.held[key][0])

    def view(self, address: int, shape: tuple[int, ...], dtype: str) -> Any:
        return self.memory.tensor(address, shape, dtype)

    def through_host(
        self, run: Callable[[Any], Arrays], inputs: Mapping[str, Any], caller: Any = None
    ) -> Arrays:
        """It takes one caller at a time, beside those that the program's own stream serves."""
        caller = caller or Caller(self.index)
        with self.selected():
            resident = {n: x for n, v in inputs.items() if (x := caller.accept(n, v)) is not None}
            outputs = run({**inputs, **{name: np.asarray(x) for name, x in resident.items()}})
            with self._aside.call(caller, resident) as on_device:
                return self._aside.deliver(outputs, caller, on_device)

    def record(self, call: Callable[[], Any]) -> Replay:
        """Run a call whose memory never moves, and make a graph of it."""
        with self._explaining():
            return Replay(call, self.memory)

    def launch(self, call: Callable[[], Any]) -> Any:
        """Enqueue a call that is not worth a graph."""
        with self._explaining():
            return launch_on(self.memory, call)

    def reserve(self, size: int) -> None:
        """Say, while loading, what a call will ask of `workspace`, so that it need not move."""
        self._reserved = max(self._reserved, size)

    def workspace(self, size: int) -> int:
        """Scratch memory for a library call. They run one after another, so they share it."""
        return self._workspace.fit(max(size, self._reserved))

    def handle(self, name: str, create: Callable[[], Any], destroy: Callable[[Any], Any]) -> Any:
        """A library's handle, made once for all of the program's calls into it."""
        if name not in self._handles:
            self._handles[name] = self.memory.own(create(), destroy)
        return self._handles[name]

    def watch(self, message: str) -> Callable[[Any], None]:
        """A call that takes up to `MOST_FLAGS` flags on the device, as int32.

        If one is set, the run raises `IndexError` with this message. With none, it fails a guard.
        """
        memory, size = self.memory, 4 * MOST_FLAGS
        pinned = memory.own(memory.api.create("cudaMallocHost", size), memory.api.cudaFreeHost)
        ctypes.memset(pinned, 0, size)
        flags = np.asarray((ctypes.c_int32 * MOST_FLAGS).from_address(pinned))
        # Guards come first, since an index that was computed from a lost NaN means nothing.
        self._flags.insert(len(self._flags) if message else 0, (flags, message))
        return lambda tensor: memory.copy(pinned, *span(tensor), TO_HOST)

    @property
    def has_flags(self) -> bool:
        return bool(self._flags)

    def check_flags(self) -> None:
        """Once the call has been waited for."""
        for flags, message in self._flags:
            if np.count_nonzero(flags):
                raise IndexError(message) if message else GuardFailed("A guard failed.")

    @functools.cached_property
    def _aside(self) -> Transfers:
        return Transfers(Memory(self.index))

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.memory.wait()  # raises if a kernel has taken the device down with it
            if self._refused:
                raise self._refused.pop() from error
            raise


def _scratch(memory: Memory, refused: list[DeviceError], size: int) -> int | None:
    """Serves the kernels' C code, through which no exception can pass."""
    try:
        return memory.allocate(size)
    except DeviceError as error:
        refused.append(DeviceError(str(error)))
        return None
