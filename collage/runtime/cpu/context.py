"""Running a program on the CPU, where a call is one call of the native module."""

import copy
import functools
import time
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from collage.runtime import host
from collage.runtime.context import Action, Context, Stopwatch
from collage.runtime.cpu.device import CpuDevice
from collage.runtime.cpu.stopwatch import HostStopwatch
from collage.runtime.native.frame import Frame
from collage.runtime.program import Program
from collage.runtime.sizes import Sizes
from collage.runtime.spec import Arrays


class CpuContext(Context):
    program: Program

    def __init__(self, frame: Frame, whole: Callable[[Arrays], Arrays] | None) -> None:
        self.program, self._frame, self.whole = frame.code.program, frame, whole
        self._last: tuple[Arrays, Arrays] = {}, {}
        program, count = self.program, len(self.program.inputs)
        self._cells_in = {
            spec.name: frame.cells[operand.index]
            for spec, operand in zip(program.inputs, program.operands[:count], strict=True)
            if operand.kind == "cell"
        }
        self._cells_out = {
            spec.name: (frame.cells[program.operands[at].index], own)
            for spec, at, own in zip(program.outputs, program.results, program.owned, strict=True)
            if program.operands[at].kind == "cell"
        }
        self._tensors = [spec for spec in program.inputs if not spec.opaque]
        self.address = 0 if whole or self._cells_in or self._cells_out else frame.context

    def serve(self, inputs: Mapping[str, Any], sizes: Sizes) -> Arrays:
        return self._serve(inputs, sizes)[1]

    def run(self, inputs: Mapping[str, Any], sizes: Sizes | None = None) -> Arrays:
        # The context has read and written both where they lie, and would again.
        self._last = self._serve(inputs, sizes or {})
        for name, cell in self._cells_in.items():
            cell.value = inputs[name]
        return self._last[1]

    def time(self, cold: bool) -> float:
        frame, code = self._frame, self._frame.code
        assert isinstance(code.device, CpuDevice)
        spans = [(w.data_ptr(), w.numel() * w.dtype.itemsize) for w in code.weights]
        spans += [(array.ctypes.data, array.nbytes) for array in code.device.adopted]
        hidden = not code.device.adopted and any(e.weights for e in self.program.externals)
        if cold and hidden:  # an engine does not say where its weights are
            frame.disturb([_ballast(min(2 * host.cache_bytes(3), 256 << 20))[1]], evict=False)
        elif cold and spans:
            frame.disturb(spans, evict=True)
        else:  # in a model, the kernels before have at least used each core's own cache
            size = code.device.threads * host.cache_bytes(2) // 2
            frame.disturb([_ballast(size)[1]], evict=False)
        if not self.whole:
            return frame.run(0, len(self.program.instructions))
        start = time.perf_counter()
        self.whole(self._last[0])
        return time.perf_counter() - start

    def calls(self) -> list[Action]:
        return [functools.partial(self.whole, self._last[0])] if self.whole else self._frame.calls()

    def stopwatch(self, steps: list[list[Action]]) -> Stopwatch:
        return HostStopwatch(steps, functools.partial(self._frame.run, 0, 0))

    def _serve(self, inputs: Mapping[str, Any], sizes: Sizes) -> tuple[Arrays, Arrays]:
        """The inputs as the native context takes them, and the outputs."""
        plain = {spec.name: inputs[spec.name] for spec in self.program.inputs}
        for spec in self._tensors:
            plain[spec.name] = np.asarray(plain[spec.name], spec.dtype, order="C")
        for name, size in sizes.items():
            self._frame.sizes[name] = size
        if self.whole:
            return plain, self.whole(plain)
        return plain, self._frame.serve(plain) if self.address else self._through_cells(plain)

    def _through_cells(self, inputs: Arrays) -> Arrays:
        """Values that are no tensors stay Python's objects, which the context only hands on."""
        try:
            for name, cell in self._cells_in.items():
                cell.value = inputs[name]
            outputs = self._frame.serve(inputs)
            for name, (cell, own) in self._cells_out.items():
                outputs[name] = cell.value if own else copy.deepcopy(cell.value)
            return outputs
        finally:
            for cell in self._frame.cells:
                cell.value = None


@functools.cache
def _ballast(size: int) -> tuple[np.ndarray, tuple[int, int]]:
    """Enough memory that reading it pushes everything else out of the caches, and its span."""
    array = np.ones(size, np.uint8)
    return array, (array.ctypes.data, size)
