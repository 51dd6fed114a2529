"""Loading a program: the code and the weights that all its callers share."""

import ctypes
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from collage.runtime import externals, host
from collage.runtime.context import Context
from collage.runtime.cpu import openmp
from collage.runtime.cpu.c_calls import CallList
from collage.runtime.cpu.context import CpuContext
from collage.runtime.device import Device, as_file, device_class
from collage.runtime.ffi import load_runtime
from collage.runtime.native.frame import Code, Frame, NativeFunction
from collage.runtime.native.library import entry_of, native
from collage.runtime.native.table import Table
from collage.runtime.packing import Weight
from collage.runtime.program import BUILT_IN, BaseProgram, Program

Held = dict[Weight, Any]
"""The packed weights of a module's programs. Each is packed once, and never written again."""


class BaseLoaded(ABC):
    """What loading means in every version of the format."""

    concurrent = False
    """Whether callers can run at once on the CPU, each in a context of its own."""
    many_streams = False
    """Whether they can on a GPU, where each context has a stream."""
    survives_fork = fork_safe = False
    """As for an external."""

    def __init__(
        self,
        program: BaseProgram,
        weights: Mapping[str, np.ndarray],
        device: Device,
        held: Held,
        shared: Mapping[str, Any] | None = None,
    ) -> None:
        """`shared` has the externals that are loaded already, by symbol."""
        load_runtime()
        self.device, device.held = device, held
        with device.selected():
            new = [weight for weight in program.weights if weight not in held]
            packed = (weight.pack(weights[weight.source]) for weight in new)
            held.update(zip(new, device.hold(new, packed), strict=True))
            self.weights = [held[weight] for weight in program.weights]
            self.externals = {
                each.symbol: (shared or {}).get(each.symbol)
                or externals.load(each, weights, device)
                for each in program.externals
            }

    @abstractmethod
    def context(self) -> Context: ...


@dataclass(frozen=True)
class ContextView:
    """What an external's `bind` is told of a context on the CPU."""

    sizes: Any
    """The symbols' values on the call under way. An external adds those that it finds out."""


class Loaded(BaseLoaded):
    def __init__(
        self,
        program: Program,
        weights: Mapping[str, np.ndarray],
        device: Device,
        held: Held,
        symbols: Sequence[str] = (),
        shared: Mapping[str, Any] | None = None,
    ) -> None:
        """`symbols` are those that its route sets."""
        native().start(host.cores())
        super().__init__(program, weights, device, held, shared)
        own = self.externals.values()
        self.concurrent = device.is_host
        self.fork_safe = device.is_host and all(getattr(e, "fork_safe", False) for e in own)
        self.survives_fork = device.is_host and all(getattr(e, "survives_fork", False) for e in own)
        unbound = {
            s for s, each in self.externals.items() if isinstance(each, externals.OneAtATime)
        }
        self.many_streams = not device.is_host and not any(
            externals.plug_in(each.runtime) for each in program.externals if each.symbol in unbound
        )
        self._shared = {s: each for s, each in self.externals.items() if s not in unbound}
        self._sources, self._stream_taken = (weights, held, symbols), False
        on_openmp = any(getattr(each, "on_openmp", False) for each in own)
        threads = openmp.most(device.threads) if on_openmp else device.threads
        team = openmp.entry_points() if on_openmp else None
        table = Table(program, device, threads, symbols)
        self.code = Code(program, device, table, self.weights, team)
        with device.selected():
            library: Any = self._load_library() if program.library else None
        self._library = library
        called = {i.symbol for i in program.instructions} - {*BUILT_IN, *self.externals}
        kernels = {symbol: library[symbol] for symbol in called}
        self._kernels = {s: NativeFunction(*entry_of(k), k) for s, k in kernels.items()}

    def context(self) -> Context:
        if self._stream_taken:
            return self._on_another_stream().context()
        device, frame = self.device, Frame(self.code)
        with device.selected():
            view = ContextView(frame.sizes) if device.is_host else device
            bound = {s: self._function(each.bind(view)) for s, each in self.externals.items()}
            frame.link(self._kernels | bound)
            if device.is_host:
                return CpuContext(frame, self._whole())
            from collage.runtime.cuda.context import CudaContext, FrameLayout

            self._stream_taken = True
            return CudaContext(self.code.program, device, FrameLayout(frame))

    def _on_another_stream(self) -> "Loaded":
        """Kernels' scratch memory and libraries' handles belong to a stream. Weights do not."""
        (weights, held, symbols), first = self._sources, self.device
        device = type(first)(first.threads, first.index, first.shared, first.cuda_graphs)
        return Loaded(self.code.program, weights, device, held, symbols, self._shared)

    def _load_library(self) -> Any:
        with as_file(self.code.program.library) as path:
            library = self.device.load_library(path)
            if self.device.is_host:
                handle = _dl.dlopen(os.fsencode(path), os.RTLD_NOW | os.RTLD_NOLOAD)
                native().serve_kernels(lambda name: _dl.dlsym(handle, name.encode()))
                _dl.dlclose(handle)
        return library

    def _function(self, bound: Callable[..., Any]) -> NativeFunction | Callable[..., Any]:
        if not isinstance(bound, CallList):
            return bound
        head, tables = bound.laid_out()
        entry = native().entry(bound.entry)
        return NativeFunction(entry, head.ctypes.data, (bound, head, tables))

    def _whole(self) -> Any:
        """The engine's own call, if the program is nothing else."""
        program = self.code.program
        if len(program.instructions) != 1 or not self.externals:
            return None
        edges = [*range(len(program.inputs)), *program.results]
        if sorted(program.instructions[0].operands) != sorted(edges):
            return None
        whole = getattr(next(iter(self.externals.values())), "whole", None)
        return whole and whole([spec.name for spec in program.outputs])


_dl = ctypes.CDLL(None)
_dl.dlopen.restype = _dl.dlsym.restype = ctypes.c_void_p
_dl.dlsym.argtypes, _dl.dlclose.argtypes = (ctypes.c_void_p, ctypes.c_char_p), (ctypes.c_void_p,)


def instantiate(
    program: Program,
    weights: Mapping[str, np.ndarray],
    target: str,
    threads: int,
    held: Held | None = None,
) -> Context:
    """A program with one context, for measuring. Its caller gives the sizes of each run."""
    device = device_class(target)(threads)
    shared = held if held is not None and device.is_host else {}
    return Loaded(program, weights, device, shared).context()
