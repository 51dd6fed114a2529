"""Bringing a call's inputs to the GPU and its outputs back, with at most one wait."""

import contextlib
import ctypes
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from collage.errors import DeviceError
from collage.runtime.cuda.caller import Caller, DeviceArray
from collage.runtime.cuda.memory import (
    DEFAULT_STREAM,
    ON_DEVICE,
    TO_DEVICE,
    TO_HOST,
    Memory,
    Owner,
    aligned,
    span,
)
from collage.runtime.cuda.output_pool import OutputPool
from collage.runtime.outputs import check_fit
from collage.runtime.spec import Arrays


class _Pinned(Owner):
    """Host memory that the GPU copies from and to by itself, while the host goes on."""

    def __init__(self, memory: Memory) -> None:
        super().__init__()
        self._api, self._bytes = memory.api, np.empty(0, np.uint8)

    def arrays(self, tensors: Sequence[Any]) -> list[np.ndarray]:
        """One like each tensor. No copy may be under way with those that it gave before."""
        sizes = [aligned(span(tensor)[1]) for tensor in tensors]
        if (need := sum(sizes)) > self._bytes.size:
            size, self._bytes = max(need, 2 * self._bytes.size), np.empty(0, np.uint8)
            self.release()
            address = self.own(self._api.create("cudaMallocHost", size), self._api.cudaFreeHost)
            self._bytes = np.asarray((ctypes.c_uint8 * size).from_address(address))
        arrays, offset = [], 0
        for tensor, size in zip(tensors, sizes, strict=True):
            arrays.append(np.ndarray(tensor.shape, str(tensor.dtype), self._bytes, offset))
            offset += size
        return arrays


class Transfers:
    """The copies at both ends of the calls on one stream. Its GPU must be selected."""

    def __init__(self, memory: Memory) -> None:
        self._memory, self._pool = memory, OutputPool(memory.index)
        self._uploads, self._downloads = _Pinned(memory), _Pinned(memory)

    @contextlib.contextmanager
    def call(self, caller: Caller, inputs: Mapping[str, Any]) -> Iterator[bool]:
        """Put a call in order after the caller's own work. Says if outputs stay on the GPU."""
        arrays = (*inputs.values(), *caller.into.values())
        streams = {x.stream for x in arrays if isinstance(x, DeviceArray) and x.stream}
        streams |= {caller.stream} if caller.stream else set()
        for stream in streams:
            self._memory.order(stream, self._memory.stream)
        try:
            yield bool(streams)
        except BaseException:
            with contextlib.suppress(DeviceError):  # the caller's arrays may still be in use
                self._memory.wait()
            raise

    def fill(self, pairs: Sequence[tuple[Any, Any]]) -> None:
        """Copy to each tensor its value, which has its shape and is on the host or the GPU."""
        memory, on_host = self._memory, []
        for tensor, value in pairs:
            if isinstance(value, DeviceArray):
                memory.copy(tensor.data_ptr(), *span(value.tensor), ON_DEVICE)
            else:
                on_host.append((tensor, value))
        if on_host:
            memory.settle()
        staged = self._uploads.arrays([tensor for tensor, _ in on_host])
        for (tensor, value), pinned in zip(on_host, staged, strict=True):
            pinned[...] = value
            memory.copy(tensor.data_ptr(), pinned.ctypes.data, pinned.nbytes, TO_DEVICE)

    def read(self, results: Arrays, caller: Caller, on_device: bool, wait: bool = False) -> Arrays:
        """Copies of these tensors, since the next call uses their memory.

        It waits for the GPU unless the caller's stream can do that: the host needs nothing.
        """
        last = {n: self._last(results[n], axis) for n, axis in caller.last.items()}
        memory, outputs = self._memory, self._places(results := results | last, caller, on_device)
        for name, place in outputs.items():
            if not isinstance(place, np.ndarray):
                memory.copy(place.data_ptr(), *span(results[name]), ON_DEVICE)
        on_host = [name for name, place in outputs.items() if isinstance(place, np.ndarray)]
        staged = self._downloads.arrays([results[name] for name in on_host])
        for name, pinned in zip(on_host, staged, strict=True):
            memory.copy(pinned.ctypes.data, *span(results[name]), TO_HOST)
        if caller.stream and not (on_host or wait):
            memory.hand_over(caller.stream)
        else:
            memory.wait()
        for name, pinned in zip(on_host, staged, strict=True):
            outputs[name][...] = pinned
        return outputs

    def deliver(self, results: Arrays, caller: Caller, on_device: bool) -> Arrays:
        """As `read`, for results that were computed on the host."""
        arrays = {name: x for name, x in results.items() if isinstance(x, np.ndarray)}
        moved = {name: x for name, x in arrays.items() if on_device or name in caller.into}
        outputs = self._places(moved, caller, on_device)
        for name, place in outputs.items():
            if isinstance(place, np.ndarray):
                place[...] = moved[name]
            else:
                self._memory.upload(moved[name], place.data_ptr())
        self._memory.wait()
        return results | outputs

    def _last(self, tensor: Any, axis: int) -> Any:
        """Its last position along an axis."""
        shape, dtype, (address, size) = tuple(tensor.shape), str(tensor.dtype), span(tensor)
        if not size:
            return tensor
        rows = math.prod(shape[:axis])
        pitch, shape = size // rows, (*shape[:axis], 1, *shape[axis + 1 :])
        width = pitch // tensor.shape[axis]
        if rows == 1:
            return self._memory.tensor(address + pitch - width, shape, dtype)
        cut = self._pool.take(shape, dtype, None)[0]
        source = address + pitch - width, pitch
        self._memory.api.cudaMemcpy2DAsync(
            cut.data_ptr(), width, *source, width, rows, ON_DEVICE, self._memory.stream
        )
        return cut

    def _places(self, results: Arrays, caller: Caller, on_device: bool) -> Arrays:
        """Where each result goes: a NumPy array, or a tensor on the GPU."""
        places, reused = {}, False
        for name, result in results.items():
            shape, dtype = tuple(result.shape), str(result.dtype)
            if (given := caller.into.get(name)) is not None:
                check_fit(name, shape, dtype, given)
                places[name] = given.tensor if isinstance(given, DeviceArray) else given
            elif on_device or name in caller.kept:
                places[name], used = self._pool.take(shape, dtype, caller.key)
                reused |= used and on_device
            else:
                places[name] = np.empty(shape, dtype)
        if reused and not caller.stream:  # a framework drops a tensor before its kernels read it
            self._memory.order(DEFAULT_STREAM, self._memory.stream)
        return places
