"""From steps to a program's instructions, for fixed sizes and for ranges, on any device."""

import math
from collections.abc import Sequence
from dataclasses import replace

from collage.backends.api import ExternalKernel, TirKernel, View
from collage.graph import form, sizes
from collage.graph.graph import Graph
from collage.graph.layout import PLAIN
from collage.graph.sizes import Size, Symbol
from collage.optimizer.lower.assembler import Assembler, Label
from collage.optimizer.lower.control import ControlWriter
from collage.optimizer.lower.last_rows import Tail
from collage.optimizer.lower.stacks import Stacker, widths
from collage.optimizer.lower.steps import Jumps, Port, Step
from collage.runtime import state
from collage.runtime.packing import Weight
from collage.runtime.program import (
    ENDS,
    LANDING,
    READ,
    Buffer,
    External,
    Found,
    Jump,
    Program,
    Result,
)
from collage.runtime.spec import TensorSpec


class ProgramWriter:
    def __init__(
        self, graph: Graph, inputs: Sequence[Port], tail: Tail | None = None, batching: bool = False
    ) -> None:
        self._outermost, self._inputs, self._tail, self._batching = graph, inputs, tail, batching
        self._graph = graph
        """That of the body that is being written, if one is."""
        self._cut: dict[Port, int] = {}
        self.code = Assembler()
        self._symbols: dict[str, None] = {}
        self._externals: list[External] = []
        self._replays: dict[str, bytes] = {}
        self._compact: set[str] = set()
        """The values that some step reads or writes with no spare rows."""
        self._stacker = Stacker()
        self._checked: set[sizes.Size] = set()
        self.values = {port: self._value(port) for port in inputs}
        """The operand of each."""
        for operand in self.values.values():  # so that a call can be made again with no new copy
            self.code.keep(operand)

    def add(self, step: Step) -> None:
        kernel, code = step.kernel, self.code
        if step.shared and step.outputs[0] in self.values:
            return
        self._compact |= {name for name, _ in (*step.inputs, *step.outputs)} - set(step.roomy)
        for margin in [margin for margin in step.assumes if margin not in self._checked]:
            code.call(READ, [code.size(margin)], "margin")
            self._checked.add(margin)
        if isinstance(kernel, View):
            (source,), (result,) = step.inputs, step.outputs
            shape = [self._size(step, size) for size in self._type(result).shape or ()]
            self.values[result] = code.view(self._operand(step, source), shape, step.offset)
            return
        self._symbols |= dict.fromkeys(symbol.name for symbol in (*step.symbols, *step.finds))
        if isinstance(kernel, Jumps):
            self._jumps(step, kernel)
            return
        operands, symbol, forms = list[int](), step.symbol, dict(step.inputs)
        if isinstance(kernel, ExternalKernel):
            symbol = f"collage.external.{len(self._externals)}"
            weights = tuple(self._outermost.source_in(self._graph, n) for n in kernel.weights)
            self._externals.append(External(symbol, kernel.runtime, kernel.blob, weights))
            self._replays |= {symbol: kernel.replay} if kernel.replay else {}
        else:
            operands += [code.size(self._size(step, each.dim)) for each in step.symbols]
            operands += [self._room(self._graph.caches[name].past) for name in step.roomy]
        for item in kernel.arguments:
            if isinstance(item, Weight):
                operands.append(self._weight(item))
            else:
                operands.append(self._operand(step, (item, forms[item])))
        late = [port for port in step.outputs if self._is_late(port, step)]
        for port in step.outputs:
            if scratch := step.scratch.get(port):
                self.values[port] = code.block(scratch)
            else:
                self.values[port] = code.cell() if port in late else self._value(port)
        operands += [self.values[port] for port in step.outputs]
        code.call(symbol, operands, _result(step), isinstance(kernel, TirKernel) and kernel.aligned)
        self._note_rows(step)
        if step.finds:
            code.end_segment()
        for found in sizes.ordered(step.finds) if step.most is None else ():
            if found.high < 2**31:  # which an engine does not know
                code.call(READ, [code.size(int(found.high) - found.dim)], "margin")
        for port in (port for port in late if self._graph.consumers[port[0]]):
            cell, self.values[port] = self.values[port], self._value(port)
            code.call(LANDING, (cell, self.values[port]))

    def finish(self, outputs: Sequence[Port], library: bytes) -> Program:
        code = self.code
        for port in outputs:
            self.values[port] = self._held(*port)
            code.keep(self.values[port])
        segments = code.finish()
        jumps = any(isinstance(each.result, Jump) for each in code.instructions)
        return Program(
            library=library,
            inputs=tuple(map(self._spec, self._inputs)),
            outputs=tuple(map(self._spec, outputs)),
            weights=tuple(code.weights),
            externals=tuple(self._externals),
            cells=code.cells,
            symbols=tuple(sorted(self._symbols)),
            operands=tuple(code.operands),
            instructions=tuple(code.instructions),
            segments=segments,
            results=tuple(self.values[port] for port in outputs),
            replays=self._replays,
            in_place=self._in_place([name for name, _ in outputs]) if len(segments) == 1 else {},
            appends=tuple(dict.fromkeys(c.past for c in self._graph.caches.values() if c.appends)),
            stacking=self._stacker.finish()
            if self._batching and not (jumps or code.cells)
            else None,
        )

    def _note_rows(self, step: Step) -> None:
        """For the instruction that has just been written."""
        for symbol in step.finds if step.most is not None else ():
            self._stacker.found(symbol, step.symbols)
        # An input would have to be copied into the stack, and may be as large as a cache.
        if not step.multiplies and not set(step.inputs).isdisjoint(self._inputs):
            return
        if step.rows or step.elementwise:
            count = self._size(step, math.prod(symbol.dim for symbol in step.symbols))
            self._stacker.add(len(self.code.instructions) - 1, step.symbols, count)
        if step.multiplies:
            shape = self._type(step.outputs[0]).dims
            self._stacker.add_product(step.symbols, shape, step.multiplies)

    def _jumps(self, step: Step, kernel: Jumps) -> None:
        """Inside one jump that is never taken, by which a profile knows the node's instructions."""
        graph, node, end = self._graph, kernel.node, Label()
        self.code.jump(end, unless=self.code.size(1))
        for each in kernel.first:
            self.add(each)

        def body(number: int, given: dict[str, int]) -> list[int]:
            outer = self._graph, self.values, self._checked
            captured = graph.model.control[node.name].bodies[number].captured
            given = given | {name: self._held(name) for name in captured}
            self._graph, self._checked = graph.bodies[node.index][number], set(self._checked)
            self.values = {(name, PLAIN): operand for name, operand in given.items()}
            for each in kernel.bodies[number]:
                self.add(each)
            results = list(map(self._held, self._graph.model.outputs))
            self._graph, self.values, self._checked = outer
            return results

        results = ControlWriter(self.code, graph, node, self._held, body).write()
        self.values |= {(n, PLAIN): at for n, at in zip(node.source.output, results, strict=True)}
        self.code.place(end)

    def _held(self, name: str, form: str = PLAIN) -> int:
        if (name, form) in self.values:
            return self.values[name, form]
        array = self._graph.constants[name]
        return self._weight(Weight(name, array.shape, array.dtype.name))

    def _weight(self, weight: Weight) -> int:
        source = self._outermost.source_in(self._graph, weight.source)
        return self.code.weight(replace(weight, source=source))

    def _in_place(self, outputs: Sequence[str]) -> dict[str, int]:
        return {
            cache.past: int(sizes.bounds(cache.rows + cache.added)[1])
            for cache in self._graph.caches.values()
            if cache.present in outputs and self._compact.isdisjoint((cache.past, cache.present))
            if cache.present in self._graph.producers
        }

    def _room(self, name: str) -> int:
        self._symbols[symbol := state.room(name)] = None
        return self.code.size(Symbol(symbol, name, -2).dim)

    def _size(self, step: Step, size: Size) -> Size:
        return self._tail.size(size) if self._tail and self._tail.has(step) else size

    def _operand(self, step: Step, port: Port) -> int:
        """A value as that step reads it. Where the tail begins, the wanted rows are copied out."""
        if not (self._tail and self._tail.has(step)) or port in self._tail.values:
            return self.values[port]
        if port not in self._cut:
            spec, self._symbols[state.LAST] = self._type(port), None
            (width,) = widths([spec.dims], step.symbols) or [0]
            cut, run = self._tail.size, self._tail.positions.dim * width
            self._cut[port] = self.code.block(Buffer(tuple(map(cut, spec.dims)), spec.dtype))
            runs = map(self.code.size, (run, cut(run)))
            self.code.call(ENDS, [self.values[port], self._cut[port], *runs])
        return self._cut[port]

    def _is_late(self, port: Port, step: Step) -> bool:
        """Whether its size is one that an engine's step finds out, so that it has no memory yet."""
        if port in step.scratch or (spec := self._graph.specs[port[0]]).opaque:
            return False
        return not step.finds.isdisjoint(sizes.symbols_in(spec.shape))

    def _type(self, port: Port) -> TensorSpec:
        return form.stored(self._graph.specs[port[0]], port[1])

    def _spec(self, port: Port) -> TensorSpec:
        spec = self._type(port)
        return replace(spec, shape=tuple(map(sizes.stored, spec.dims))) if spec.symbolic else spec

    def _value(self, port: Port) -> int:
        spec = self._type(port)
        if self._tail and port in self._tail.values:
            return self.code.block(Buffer(tuple(map(self._tail.size, spec.dims)), spec.dtype))
        return self.code.cell() if spec.opaque else self.code.block(Buffer(spec.dims, spec.dtype))


def _result(step: Step) -> Result:
    if step.most is None:
        return "guard" if step.guards else None
    (symbol,) = step.finds
    return Found(symbol.name, sizes.stored(step.most))
