"""Placing a stored VM program's values in a GPU's memory."""

import functools
import math
from collections.abc import Sequence
from typing import Any

from collage.runtime import Cell
from collage.runtime.context import Action
from collage.runtime.cuda.context import Launch
from collage.runtime.cuda.memory import Growing, aligned
from collage.runtime.device import Device
from collage.runtime.ffi import tvm_ffi
from collage.runtime.legacy.context import needs_of, shapes_of
from collage.runtime.legacy.machine import Machine
from collage.runtime.legacy.program import Slot, VmProgram
from collage.runtime.sizes import Sizes


class VmLayout:
    def __init__(
        self, program: VmProgram, machine: Machine, weights: Sequence[Any], device: Device
    ) -> None:
        self._program, self._machine, self._weights, self._device = (
            program,
            machine,
            weights,
            device,
        )
        self._main, self._cells = machine.vm["main"], [Cell() for _ in range(program.cells)]
        self._last: list[Launch] = []

    def at(self, sizes: Sizes, block: Growing) -> tuple[Sequence[Any], Launch]:
        inputs, launch = self._staged(sizes, block) if self._program.stages else self._fixed(block)
        self._last = [launch]
        return inputs, launch

    def calls(self) -> list[Action]:
        return self._machine.calls(self._last[0])

    def _fixed(self, block: Growing) -> tuple[Sequence[Any], Launch]:
        program, view = self._program, self._device.view
        ends = (
            b.offset + math.prod(b.shape) * tvm_ffi.dtype(b.dtype).itemsize for b in program.buffers
        )
        start = aligned(max(ends, default=0))
        base = block.fit(start + sum(aligned(spec.nbytes + 1) for spec in program.inputs) + 1)
        inputs = []
        for spec in program.inputs:
            inputs.append(Cell() if spec.opaque else view(base + start, spec.dims, spec.dtype))
            start += aligned(spec.nbytes + 1)
        buffers = (view(base + b.offset, b.shape, b.dtype) for b in program.buffers)
        return inputs, functools.partial(
            self._main, *inputs, *self._weights, *self._cells, *buffers
        )

    def _staged(self, sizes: Sizes, block: Growing) -> tuple[Sequence[Any], Launch]:
        program, main = self._program, self._main
        lists = program.given, program.stages[0].arguments, program.results
        tensors = [slot for slots in lists for slot in slots if slot.kind == "tensor"]
        shapes = shapes_of(tensors, sizes)
        needs, places = needs_of(tensors, shapes), {}
        address = block.fit(sum(map(aligned, needs.values())))
        for index, need in needs.items():
            places[index], address = address, address + aligned(need)

        def value(slot: Slot) -> Any:
            if slot.kind == "tensor":
                return self._device.view(places[slot.index], shapes[slot.shape], slot.dtype)
            if slot.kind == "size":
                return sizes[str(slot.shape[0])]
            return (self._weights if slot.kind == "weight" else self._cells)[slot.index]

        inputs, arguments, outputs = (list(map(value, slots)) for slots in lists)

        def launch() -> Sequence[Any]:
            main(*arguments)
            return outputs

        return inputs, launch
