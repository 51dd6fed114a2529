"""Branches and loops as jumps, around the steps of their bodies."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from collage.graph import sizes
from collage.graph.control import Branches, Turns
from collage.graph.graph import Graph, Node
from collage.graph.sizes import Size, Symbol
from collage.optimizer.lower.assembler import Assembler, Label
from collage.runtime.program import COPY, READ, Buffer, Found

_FIRST_ROWS = 8  # of a stack whose height is not known. It doubles when it is full.
_ANY_COUNT = 2**63 - 1


@dataclass(frozen=True)
class ControlWriter:
    code: Assembler
    graph: Graph
    node: Node
    value: Callable[[str], int]
    """The operand of one of the outer model's values."""
    body: Callable[[int, dict[str, int]], list[int]]
    """Writes the body of that number, given the operands that it carries. Gives its outputs."""

    def write(self) -> list[int]:
        """Gives the node's outputs."""
        control = self.graph.model.control[self.node.name]
        return self._branches(control) if isinstance(control, Branches) else self._loop(control)

    def _buffers(self, names: Sequence[str]) -> list[Buffer]:
        return [Buffer(spec.dims, spec.dtype) for spec in map(self.graph.model.spec, names)]

    def _found(self, names: Sequence[str]) -> list[Found]:
        found = sizes.ordered(symbol for symbol in self.node.finds if symbol.anchor in names)
        return [Found(symbol.name, _ANY_COUNT) for symbol in found]

    def _branches(self, control: Branches) -> list[int]:
        code, outputs, condition = self.code, self.node.source.output, self.value(control.condition)
        results, other, end = (
            code.variables(self._buffers(outputs), self._found(outputs)),
            Label(),
            Label(),
        )
        code.jump(other, unless=condition)
        code.assign(results, self.body(0, {}))
        code.jump(end)
        code.place(other)
        code.assign(results, self.body(1, {}))
        code.place(end)
        return list(results.operands)

    def _loop(self, loop: Turns) -> list[int]:
        code, outputs, turn = self.code, self.node.source.output, loop.turn.dim
        names, stacked = outputs[: len(loop.starts)], self._buffers(outputs[len(loop.starts) :])
        starts, most = list(map(self.value, loop.starts)), self._most(loop)
        stacks = _Counted(code, stacked, loop) if loop.counted else _Growing(code, stacked, loop)
        carried, top, end = (
            code.variables(self._buffers(names), self._found(names)),
            Label(),
            Label(),
        )
        code.assign(carried, starts)
        code.set(counter := Found(loop.turn.name, _ANY_COUNT), 0)
        if loop.condition:
            code.jump(end, unless=self.value(loop.condition))
        code.place(top)
        if most is not None:
            code.jump(end, unless=code.size(most - turn))
        again, *results = self.body(0, dict(zip(names, carried.operands, strict=True)))
        stacks.add(results[len(names) :])
        goes_on = Symbol(f"{loop.turn}_again", "", 0, points=(1,))
        if not loop.counted:  # before the assignment, which may overwrite it
            code.call(READ, [again], Found(goes_on.name, 1))
        code.assign(carried, results[: len(names)])
        code.set(counter, turn + 1)
        if not loop.counted:
            code.jump(end, unless=code.size(goes_on.dim))
        code.jump(top)
        code.place(end)
        for found in self._found(outputs[len(names) :]):
            code.set(found, turn)
        return [*carried.operands, *stacks.results()]

    def _most(self, loop: Turns) -> Size | None:
        if not isinstance(loop.most, str):
            return loop.most
        if not loop.most:
            return None
        limit = Symbol(f"{loop.turn}_most", "", 0)
        self.code.call(READ, [self.value(loop.most)], Found(limit.name, _ANY_COUNT))
        return limit.dim


def _row(code: Assembler, stack: int, buffer: Buffer, at: Size) -> int:
    return code.view(stack, buffer.shape[1:], at * math.prod(buffer.shape[1:]))


class _Counted:
    """The stacked outputs of a loop whose turns are known beforehand."""

    def __init__(self, code: Assembler, buffers: Sequence[Buffer], loop: Turns) -> None:
        self._code, self._buffers, self._loop = code, buffers, loop
        self._stacks = list(map(code.block, buffers))

    def add(self, rows: Sequence[int]) -> None:
        code, turn = self._code, self._loop.turn.dim
        each = zip(rows, self._stacks, self._buffers, self._loop.backwards, strict=True)
        for row, stack, buffer, backwards in each:
            at = buffer.shape[0] - 1 - turn if backwards else turn
            code.call(COPY, [row, _row(code, stack, buffer, at)])

    def results(self) -> list[int]:
        return self._stacks


class _Growing:
    """Those of any other, which have rows to spare."""

    def __init__(self, code: Assembler, buffers: Sequence[Buffer], loop: Turns) -> None:
        self._code, self._buffers, self._turn = code, buffers, loop.turn.dim
        self._capacity = Symbol(f"{loop.turn}_capacity", "", 0, points=(_FIRST_ROWS,)).dim
        found = [Found(str(self._capacity), _ANY_COUNT)] * bool(buffers)
        self._stacks = code.variables(self._with_rows(self._capacity), found)
        code.assign(self._stacks, list(map(code.block, self._with_rows(_FIRST_ROWS))))

    def _with_rows(self, count: Size) -> list[Buffer]:
        return [Buffer((count, *buffer.shape[1:]), buffer.dtype) for buffer in self._buffers]

    def add(self, rows: Sequence[int]) -> None:
        code, stacks, has_room = self._code, self._stacks.operands, Label()
        if not rows:
            return
        code.jump(has_room, unless=code.size(self._turn + 1 - self._capacity))
        larger = list(map(code.block, self._with_rows(2 * self._capacity)))
        for old, new, buffer in zip(stacks, larger, self._with_rows(self._capacity), strict=True):
            code.call(COPY, [old, code.view(new, buffer.shape)])
        code.assign(self._stacks, larger)
        code.place(has_room)
        for row, stack, buffer in zip(rows, stacks, self._buffers, strict=True):
            code.call(COPY, [row, _row(code, stack, buffer, self._turn)])

    def results(self) -> list[int]:
        pairs = zip(self._stacks.operands, self._buffers, strict=True)
        return [self._code.view(stack, buffer.shape) for stack, buffer in pairs]
