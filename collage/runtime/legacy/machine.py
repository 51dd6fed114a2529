"""Starting Relax's VM on a stored program."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from collage.runtime import Cell, forks
from collage.runtime.context import Action
from collage.runtime.cpu import openmp
from collage.runtime.cpu.c_calls import CallList
from collage.runtime.device import Device, as_file
from collage.runtime.ffi import load_runtime, tvm_ffi
from collage.runtime.legacy.program import VmProgram
from collage.runtime.native.arrays import array_at

_DLPACK_CPU, _POOLED_ALLOCATOR = 1, 2
_RUN, _SKIP = 0, 1  # what a hook tells the VM
# External names are global to the process, and a VM binds them when it starts.
_STARTING = forks.Lock()


class Machine:
    def __init__(self, program: VmProgram, device: Device) -> None:
        self._device, self._kept = device, list[Any]()
        load_runtime()
        if device.is_host:
            openmp.library()  # its kernels' own threads are OpenMP's
        with as_file(program.library) as path:
            self._library = device.load_library(path)
            path.with_name("bytecode").write_bytes(program.bytecode)
            read = tvm_ffi.get_global_func("relax.ExecutableLoadFromFile")
            self.executable = read(str(path.with_name("bytecode")))
        self.executable.import_module(self._library)
        if device.is_host:
            self._library["collage_start"](device.threads)

    def start(self, functions: Mapping[str, Callable[..., Any]]) -> None:
        device, self.vm = self._device, self.executable["vm_load_executable"]()
        own = () if device.is_host else (device.dlpack_type, device.index, _POOLED_ALLOCATOR)
        with _STARTING:
            for symbol, function in functions.items():
                tvm_ffi.register_global_func(symbol, self._for_the_vm(function), override=True)
            try:
                self.vm["vm_initialization"](*own, _DLPACK_CPU, 0, _POOLED_ALLOCATOR)
            finally:
                for symbol in functions:
                    tvm_ffi.remove_global_func(symbol)

    def calls(self, again: Action) -> list[Action]:
        """The VM allocates and reshapes as ever, but the calls that `again` makes are only noted.

        A VM cannot drop its hook, so it is slower afterwards.
        """
        calls: list[Action] = []
        recording = True

        def hook(function: Any, symbol: str, before: bool, result: Any, *arguments: Any) -> int:
            if not (recording and before) or symbol.startswith("vm.builtin."):
                return _RUN
            calls.append(functools.partial(function, *arguments))
            return _SKIP

        self.vm["set_instrument"](hook)
        try:
            again()
            return calls.copy()
        finally:
            recording = False
            calls.clear()  # the VM holds the hook, where Python's collector cannot see

    def _for_the_vm(self, function: Callable[..., Any]) -> Any:
        if isinstance(function, CallList):
            self._kept.append((function, tables := function.laid_out()[1]))
            return self._library["collage_bind"](tables[0].ctypes.data)
        return _with_arrays(function) if self._device.is_host else function


def _with_arrays(function: Callable[..., Any]) -> Callable[..., None]:
    """An external on the host, as a function of Relax's VM's tensors."""
    seen: dict[int, tuple[Any, Any]] = {}

    def array(at: int, tensor: Any) -> Any:
        key = tensor.data_ptr(), tuple(tensor.shape)
        if at not in seen or seen[at][0] != key:
            seen[at] = key, array_at(*key, str(tensor.dtype))
        return seen[at][1]

    def call(*given: Any) -> None:
        function(*(x if isinstance(x, Cell) else array(at, x) for at, x in enumerate(given)))

    return call
