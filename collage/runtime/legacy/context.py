"""Running a stored VM program on the CPU."""

import copy
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from collage.errors import RangeError
from collage.runtime import Cell
from collage.runtime.context import Action, Context, Stopwatch
from collage.runtime.cpu.memory import ALIGNMENT, allocate
from collage.runtime.cpu.stopwatch import HostStopwatch
from collage.runtime.ffi import tvm_ffi
from collage.runtime.legacy.machine import Machine
from collage.runtime.legacy.program import Slot, Stage, VmProgram
from collage.runtime.native.arrays import array_at, empty_aligned
from collage.runtime.native.frame import land
from collage.runtime.sizes import Sizes, evaluate
from collage.runtime.spec import Arrays

_MOST_ELEMENTS = 1 << 28
"""What the kernels of these formats assume of a tensor that has no stated range."""
_NOTHING = allocate(ALIGNMENT)
"""For an empty tensor, whose address and strides kernels check like any other's."""


class VmContext(Context):
    program: VmProgram

    def __init__(
        self, program: VmProgram, machine: Machine, weights: Sequence[Any], sizes: dict[str, int]
    ) -> None:
        """The externals read `sizes`, and add to them."""
        self.program, self._machine, self._weights, self._sizes = program, machine, weights, sizes
        self._cells = [Cell() for _ in range(program.cells)]
        self._memory: dict[int, np.ndarray] = {}
        self._last: list[Action] = []
        names = ["main", *(f"stage{number}" for number in range(1, len(program.stages)))]
        self._functions = [machine.vm[name] for name in names]

    def serve(self, inputs: Mapping[str, Any], sizes: Sizes) -> Arrays:
        self._sizes.clear()
        self._sizes.update(sizes)
        return self._staged(inputs) if self.program.stages else self._fixed(inputs)

    def calls(self) -> list[Action]:
        return self._machine.calls(lambda: [call() for call in self._last])

    def stopwatch(self, steps: list[list[Action]]) -> Stopwatch:
        return HostStopwatch(steps, tvm_ffi.get_global_func("vm.builtin.null_value"))

    def _fixed(self, inputs: Mapping[str, Any]) -> Arrays:
        program, arguments = self.program, list[Any]()
        for spec in program.inputs:
            if spec.opaque:
                arguments.append(Cell())
                arguments[-1].value = inputs[spec.name]
            else:
                array = _readable(inputs[spec.name], spec.dtype, spec.name in program.in_place)
                arguments.append(_tensor(array, spec.dims, spec.dtype))
        self._last = [
            functools.partial(self._functions[0], *arguments, *self._weights, *self._cells)
        ]
        pairs = zip(program.outputs, self._last[0](), strict=True)
        return {
            spec.name: self._own(spec.name, made.value) if spec.opaque else _copied(made)
            for spec, made in pairs
        }

    def _staged(self, inputs: Mapping[str, Any]) -> Arrays:
        program, memory, self._last = self.program, self._memory, []
        for slot, spec in zip(program.given, program.inputs, strict=True):
            if slot.kind == "cell":
                self._cells[slot.index].value = inputs[spec.name]
            else:
                memory[slot.index] = _readable(inputs[spec.name], slot.dtype, False)
        for function, stage in zip(self._functions, program.stages, strict=True):
            self._run_stage(function, stage)
        outputs = {}
        for slot, spec in zip(program.results, program.outputs, strict=True):
            if slot.kind == "cell":
                outputs[spec.name] = self._own(spec.name, self._cells[slot.index].value)
            elif slot.kind == "weight":
                outputs[spec.name] = _copied(self._weights[slot.index])
            else:
                shape = evaluate(slot.shape, self._sizes)
                array: np.ndarray = np.ndarray(shape, slot.dtype, memory[slot.index])
                outputs[spec.name] = self._own(spec.name, array)
        return outputs

    def _run_stage(self, function: Any, stage: Stage) -> None:
        memory, sizes = self._memory, self._sizes
        tensors = [slot for slot in stage.arguments if slot.kind == "tensor"]
        shapes = shapes_of(tensors, sizes)
        if self._last and max(map(math.prod, shapes.values()), default=0) > _MOST_ELEMENTS:
            raise RangeError(f"A size found at run time exceeds {_MOST_ELEMENTS:,} elements.")
        for index, need in needs_of(tensors, shapes).items():
            if index in stage.fresh:
                memory[index] = empty_aligned((need,), np.dtype(np.uint8))
            elif index in stage.shared and (index not in memory or memory[index].nbytes < need):
                memory[index] = allocate(need + need // 4)

        def argument(slot: Slot) -> Any:
            if slot.kind == "tensor":
                return _tensor(memory[slot.index], shapes[slot.shape], slot.dtype)
            if slot.kind == "size":
                return sizes[str(slot.shape[0])]
            return (self._weights if slot.kind == "weight" else self._cells)[slot.index]

        self._last.append(functools.partial(function, *map(argument, stage.arguments)))
        self._last[-1]()
        for cell, slot in stage.landings:
            memory[slot.index] = empty_aligned(evaluate(slot.shape, sizes), np.dtype(slot.dtype))
            land(self._cells[cell], memory[slot.index])

    def _own(self, name: str, value: Any) -> Any:
        return copy.deepcopy(value) if name in self.program.borrowed else value


def shapes_of(tensors: Sequence[Slot], sizes: Sizes) -> dict[Any, tuple[int, ...]]:
    shapes = {shape: evaluate(shape, sizes) for shape in {slot.shape for slot in tensors}}
    if any(size < 0 for shape in shapes.values() for size in shape):
        raise RangeError("The inputs are too small for one of the model's windows.")
    return shapes


def needs_of(tensors: Sequence[Slot], shapes: Mapping[Any, tuple[int, ...]]) -> dict[int, int]:
    """The bytes that each numbered memory must have."""
    needs: dict[int, int] = {}
    for slot in tensors:
        need = math.prod(shapes[slot.shape]) * tvm_ffi.dtype(slot.dtype).itemsize
        needs[slot.index] = max(needs.get(slot.index, 1), need)
    return needs


def _readable(value: np.ndarray, dtype: str, any_address: bool) -> np.ndarray:
    """The array itself, if a kernel can read it where it lies, and otherwise a copy."""
    flags = value.flags
    if flags.c_contiguous and flags.aligned and flags.writeable and value.dtype == dtype:
        if any_address or not value.ctypes.data % ALIGNMENT:
            return value
    array = empty_aligned(value.shape, np.dtype(dtype))
    array[...] = value
    return array


def _tensor(block: np.ndarray, shape: tuple[int, ...], dtype: str) -> Any:
    if 0 not in shape:
        return tvm_ffi.from_dlpack(np.ndarray(shape, dtype, block))
    size = np.dtype(dtype).itemsize
    strides = [math.prod(shape[axis + 1 :]) * size for axis in range(len(shape))]
    return tvm_ffi.from_dlpack(np.ndarray(shape, dtype, _NOTHING, 0, strides))


def _copied(tensor: Any) -> np.ndarray:
    return array_at(tensor.data_ptr(), tuple(tensor.shape), str(tensor.dtype)).copy()
