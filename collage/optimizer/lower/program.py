"""From steps to a program's instructions, for fixed sizes and for ranges, on any device."""

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from collage.backends.api import ExternalKernel, TirKernel, View
from collage.graph import form, sizes
from collage.graph.graph import Graph
from collage.graph.sizes import Symbol
from collage.optimizer.lower import memory
from collage.optimizer.lower.steps import Port, Step
from collage.runtime import state
from collage.runtime.ffi import tvm_ffi
from collage.runtime.packing import Weight
from collage.runtime.program import (
    LANDING,
    Buffer,
    External,
    Instruction,
    Operand,
    Program,
    Segment,
)
from collage.runtime.spec import TensorSpec

_FOR_EVER = sys.maxsize


@dataclass
class _OpenSegment:
    lives: list[memory.Life] = field(default_factory=list)
    instructions: int = 0
    operands: int = 0


class ProgramWriter:
    def __init__(self, graph: Graph, inputs: Sequence[Port]) -> None:
        self._graph, self._inputs = graph, inputs
        self._operands: list[Operand] = []
        self._instructions: list[Instruction] = []
        self._segments, self._lives = [_OpenSegment()], list[memory.Life]()
        self._sizes_found = False
        self._weights: dict[Weight, int] = {}
        self._symbols: dict[str, None] = {}
        self._externals: list[External] = []
        self._replays: dict[str, bytes] = {}
        self._cells = 0
        self._compact: set[str] = set()
        """The values that some step reads or writes with no spare rows."""
        self._values = {port: self._value(port) for port in inputs}
        for life in self._lives:  # so that a call can be made again with no new copy
            life.last, life.any_address = _FOR_EVER, True

    def add(self, step: Step) -> None:
        kernel = step.kernel
        if step.shared and step.outputs[0] in self._values:
            return
        self._compact |= {name for name, _ in (*step.inputs, *step.outputs)} - set(step.roomy)
        if isinstance(kernel, View):
            (source,), (result,) = step.inputs, step.outputs
            operand = self._operands[self._values[source]]
            if operand.kind != "cell":
                operand = replace(operand, shape=self._spec(result).dims)
            if step.offset != 0:
                operand = replace(operand, offset=sizes.stored(step.offset))
            self._values[result] = self._operand(operand)
            return
        self._begin_instruction()
        self._symbols |= dict.fromkeys(symbol.name for symbol in (*step.symbols, *step.finds))
        operands, symbol, forms = list[int](), step.symbol, dict(step.inputs)
        if isinstance(kernel, ExternalKernel):
            symbol = f"collage.external.{len(self._externals)}"
            self._externals.append(External(symbol, kernel.runtime, kernel.blob, kernel.weights))
            self._replays |= {symbol: kernel.replay} if kernel.replay else {}
        else:
            operands += [self._operand(Operand("size", 0, (s.dim.stored(),))) for s in step.symbols]
            operands += [self._room(self._graph.caches[name].past) for name in step.roomy]
        for item in kernel.arguments:
            if isinstance(item, Weight):
                operands.append(self._weight(item))
            else:
                operands.append(self._values[item, forms[item]])
        for port in step.inputs:
            self._read(
                port, len(self._instructions), isinstance(kernel, TirKernel) and kernel.aligned
            )
        late = [port for port in step.outputs if self._is_late(port, step)]
        for port in step.outputs:
            scratch = step.scratch.get(port)
            self._values[port] = (
                self._block(scratch)
                if scratch
                else self._cell()
                if port in late
                else self._value(port)
            )
        operands += [self._values[port] for port in step.outputs]
        if step.by_position:
            operands = self._last_row_if_asked(step, operands)
        self._instructions.append(
            Instruction(symbol, tuple(operands), "guard" if step.guards else None)
        )
        self._sizes_found = bool(step.finds)
        for port in (port for port in late if self._graph.consumers[port[0]]):
            self._begin_instruction()
            cell, self._values[port] = self._values[port], self._value(port)
            self._instructions.append(Instruction(LANDING, (cell, self._values[port])))

    def finish(self, outputs: Sequence[Port], library: bytes, executor: bytes) -> Program:
        for port in outputs:
            if port not in self._values:
                array = self._graph.constants[port[0]]
                self._values[port] = self._weight(Weight(port[0], array.shape, array.dtype.name))
            self._read(port, _FOR_EVER, aligned=False)
        self._close_segment()
        return Program(
            library=library,
            inputs=tuple(map(self._spec, self._inputs)),
            outputs=tuple(map(self._spec, outputs)),
            weights=tuple(self._weights),
            externals=tuple(self._externals),
            cells=self._cells,
            executor=executor,
            symbols=tuple(sorted(self._symbols)),
            operands=tuple(self._operands),
            instructions=tuple(self._instructions),
            segments=tuple(
                Segment(each.instructions, each.operands, memory.plan(each.lives))
                for each in self._segments
            ),
            results=tuple(self._values[port] for port in outputs),
            replays=self._replays,
            in_place=self._in_place([name for name, _ in outputs]),
        )

    def _in_place(self, outputs: Sequence[str]) -> dict[str, int]:
        return {
            cache.past: int(sizes.bounds(cache.rows + cache.added)[1])
            for cache in self._graph.caches.values()
            if cache.present in outputs and self._compact.isdisjoint((cache.past, cache.present))
            if len(self._segments) == 1 and cache.present in self._graph.producers
        }

    def _room(self, name: str) -> int:
        self._symbols[symbol := state.room(name)] = None
        return self._operand(Operand("size", 0, (Symbol(symbol, name, -2).dim.stored(),)))

    def _last_row_if_asked(self, step: Step, operands: list[int]) -> list[int]:
        """The step's operands, with one row in place of all on a call that sets `state.LAST`."""
        self._symbols[state.LAST] = None
        (symbol,), (source,), (result,) = step.symbols, step.inputs, step.outputs
        skipped = Symbol(state.LAST, "", 0, points=(0,)).dim * (symbol.dim - 1)
        rows, whole = sizes.stored(symbol.dim - skipped), self._values[source]
        before, after = (self._operands[self._values[port]] for port in (source, result))
        self._operands[operands[0]] = Operand("size", 0, (rows,))
        self._operands[self._values[result]] = replace(after, shape=(1, rows, after.shape[-1]))
        offset = sizes.stored(skipped * before.shape[-1])
        last = self._operand(replace(before, shape=(1, rows, before.shape[-1]), offset=offset))
        return [last if operand == whole else operand for operand in operands]

    def _begin_instruction(self) -> None:
        """The first after an engine has found out a size begins a segment."""
        if self._sizes_found:
            self._sizes_found = False
            self._close_segment()
            self._segments.append(_OpenSegment())

    def _close_segment(self) -> None:
        segment = self._segments[-1]
        segment.instructions, segment.operands = len(self._instructions), len(self._operands)

    def _is_late(self, port: Port, step: Step) -> bool:
        """Whether its size is one that the step itself finds out, so that it has no memory yet."""
        spec = self._graph.specs[port[0]]
        return not spec.opaque and not step.finds.isdisjoint(sizes.symbols_in(spec.shape))

    def _read(self, port: Port, until: int, aligned: bool) -> None:
        if (operand := self._operands[self._values[port]]).kind == "block":
            life = self._lives[operand.index]
            life.last, life.any_address = max(life.last, until), life.any_address and not aligned

    def _spec(self, port: Port) -> TensorSpec:
        spec = form.stored(self._graph.specs[port[0]], port[1])
        return replace(spec, shape=tuple(map(sizes.stored, spec.dims))) if spec.symbolic else spec

    def _value(self, port: Port) -> int:
        spec = form.stored(self._graph.specs[port[0]], port[1])
        return self._cell() if spec.opaque else self._block(Buffer(spec.dims, spec.dtype))

    def _block(self, buffer: Buffer) -> int:
        elements = math.prod(max(sizes.at(size, 0), 0) for size in buffer.shape)
        size, now = elements * tvm_ffi.dtype(buffer.dtype).itemsize, len(self._instructions)
        life = memory.Life(len(self._lives), size, now, now)
        self._lives.append(life)
        self._segments[-1].lives.append(life)
        shape = tuple(map(sizes.stored, buffer.shape))
        return self._operand(Operand("block", life.number, shape, buffer.dtype))

    def _cell(self) -> int:
        self._cells += 1
        return self._operand(Operand("cell", self._cells - 1))

    def _weight(self, weight: Weight) -> int:
        if weight not in self._weights:
            operand = Operand("weight", len(self._weights), weight.shape, weight.dtype)
            self._weights[weight] = self._operand(operand)
        return self._weights[weight]

    def _operand(self, operand: Operand) -> int:
        self._operands.append(operand)
        return len(self._operands) - 1
