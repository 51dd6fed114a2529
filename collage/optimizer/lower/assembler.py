"""Writing a program's operands and instructions, with its jumps, and planning its memory.

Memory is laid out a segment at a time. One begins wherever sizes may have changed: after a size has
been found, after a jump, and at a label. A value lasts until its segment is laid out again, so what
has to outlive a turn of a loop, or may come from either arm of a branch, is kept in `Variables`.
"""

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from collage.graph import sizes
from collage.optimizer.lower import memory
from collage.runtime.ffi import tvm_ffi
from collage.runtime.packing import Weight
from collage.runtime.program import (
    COPY,
    READ,
    Buffer,
    Found,
    Instruction,
    Jump,
    Operand,
    Result,
    Segment,
)
from collage.runtime.spec import Size

_FOR_EVER = sys.maxsize


@dataclass
class _Segment:
    lives: list[memory.Life] = field(default_factory=list)
    operands: int = 0


@dataclass
class Label:
    """A place among the instructions, which jumps may name before it is `Assembler.place`d."""

    target: int | None = None
    jumps: list[int] = field(default_factory=list)


@dataclass(frozen=True)
class Variables:
    """Values that are assigned together, in a segment of their own."""

    operands: tuple[int, ...]
    segment: int
    found: tuple[Found, ...]
    """The symbols in their shapes that each assignment sets."""


class Assembler:
    """Operands are known by their numbers. Sizes are the compiler's own."""

    def __init__(self) -> None:
        self.operands: list[Operand] = []
        self.instructions: list[Instruction] = []
        self.weights: dict[Weight, int] = {}
        self.cells = 0
        self._segments, self._lives = [_Segment()], list[memory.Life]()
        self._ended = False
        """Whether the next operand or instruction begins a segment."""
        self._due: int | None = None
        """The segment that the next instruction lays out."""

    def block(self, buffer: Buffer) -> int:
        elements = math.prod(max(sizes.at(size, 0), 0) for size in buffer.shape)
        shape, typical = _stored(buffer.shape), elements * tvm_ffi.dtype(buffer.dtype).itemsize
        return self._block(shape, buffer.dtype, typical)

    def view(self, of: int, shape: Sequence[Size], offset: Size = 0) -> int:
        """`offset` is in elements, from the start of the block."""
        operand = self.operands[of]
        if operand.kind != "cell":
            operand = replace(operand, shape=_stored(shape))
        return self._add(replace(operand, offset=sizes.stored(offset)) if offset != 0 else operand)

    def size(self, size: Size) -> int:
        """It has its present value whenever an instruction runs."""
        return self._add(Operand("size", 0, _stored([size])))

    def cell(self) -> int:
        self.cells += 1
        return self._add(Operand("cell", self.cells - 1))

    def weight(self, weight: Weight) -> int:
        if weight not in self.weights:
            operand = Operand("weight", len(self.weights), weight.shape, weight.dtype)
            self.weights[weight] = self._add(operand)
        return self.weights[weight]

    def keep(self, operand: int) -> None:
        """Keep its memory to the end."""
        if life := self._life(operand):
            life.last = _FOR_EVER

    def call(
        self, symbol: str, operands: Sequence[int], result: Result = None, aligned: bool = False
    ) -> None:
        """`aligned` if the function needs its tensors so. For a jump, see `jump`."""
        self._emit(symbol, operands, result, aligned)
        if isinstance(result, Found):
            self.end_segment()

    def end_segment(self) -> None:
        """What comes next may have sizes that are known only now."""
        if self._due is not None:
            self._emit(READ, [self.size(0)])
        self._ended = True

    def set(self, found: Found, size: Size) -> None:
        """Give a symbol a value, such as a loop's counter the next."""
        self.call(READ, [self.size(size)], found)

    def jump(self, label: Label, unless: int | None = None) -> None:
        """Go on at a label, `unless` that operand, a size or one integer or boolean, is above 0."""
        self._emit(READ, [self.size(0) if unless is None else unless])
        label.jumps.append(len(self.instructions) - 1)
        self._resolve(label)
        self.end_segment()

    def place(self, label: Label) -> None:
        self.end_segment()
        label.target = len(self.instructions)
        self._resolve(label)

    def variables(self, buffers: Sequence[Buffer], found: Sequence[Found] = ()) -> Variables:
        """Each of `found` must be a whole axis of one of them."""
        self.end_segment()
        operands = tuple(map(self.block, buffers))
        for operand in operands:
            self.keep(operand)
        self._due, self._ended = None, True
        return Variables(operands, len(self._segments) - 1, tuple(found))

    def assign(self, variables: Variables, sources: Sequence[int]) -> None:
        """All at once, so the sources may be the variables themselves, in any order."""
        own = [self._life(operand) for operand in variables.operands]
        pairs = [
            (self._copied(source) if self._life(source) in own else source, target)
            for source, target in zip(sources, variables.operands, strict=True)
            if source != target or variables.found
        ]
        for found in variables.found:
            source, axis = next(
                (source, axis)
                for source, target in pairs
                for axis, size in enumerate(self.operands[target].shape)
                if str(size) == found.symbol
            )
            self._emit(READ, [source, self.size(axis)], found)
        self._emit(READ, [self.size(0)])  # the sources' own segment may be due
        self._due = variables.segment if variables.operands else None
        for pair in pairs:
            self._emit(COPY, pair)
        self.end_segment()

    def finish(self) -> tuple[Segment, ...]:
        self.end_segment()
        return tuple(Segment(each.operands, memory.plan(each.lives)) for each in self._segments)

    def _copied(self, source: int) -> int:
        operand = self.operands[source]
        copy = self._block(operand.shape, operand.dtype, self._lives[operand.index].typical_bytes)
        self._emit(COPY, [source, copy])
        return copy

    def _resolve(self, label: Label) -> None:
        for at in label.jumps if label.target is not None else ():
            self.instructions[at] = replace(self.instructions[at], result=Jump(label.target or 0))

    def _emit(
        self, symbol: str, operands: Sequence[int], result: Result = None, aligned: bool = False
    ) -> None:
        self._open()
        for life in filter(None, map(self._life, operands)):
            life.last = max(life.last, len(self.instructions))
            life.any_address &= not aligned
        self.instructions.append(Instruction(symbol, tuple(operands), result, self._due))
        self._due = None

    def _block(self, shape: tuple[Size, ...], dtype: str, typical_bytes: int) -> int:
        now = len(self.instructions)
        life = memory.Life(len(self._lives), typical_bytes, now, now)
        self._lives.append(life)
        self._open().lives.append(life)
        return self._add(Operand("block", life.number, shape, dtype))

    def _add(self, operand: Operand) -> int:
        self.operands.append(operand)
        self._open().operands = len(self.operands)
        return len(self.operands) - 1

    def _open(self) -> _Segment:
        if self._ended:
            self._ended, self._due = False, len(self._segments)
            self._segments.append(_Segment(operands=self._segments[-1].operands))
        return self._segments[-1]

    def _life(self, operand: int) -> memory.Life | None:
        own = self.operands[operand]
        return self._lives[own.index] if own.kind == "block" else None


def _stored(shape: Sequence[Size]) -> tuple[Size, ...]:
    return tuple(map(sizes.stored, shape))
