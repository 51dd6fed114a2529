"""A program as the flat list of numbers that context.cc reads."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from collage.runtime.device import Device
from collage.runtime.ffi import tvm_ffi
from collage.runtime.native.arrays import type_number
from collage.runtime.program import (
    COPY,
    ENDS,
    READ,
    Found,
    Instruction,
    Jump,
    Operand,
    Program,
    Rows,
)
from collage.runtime.sizes import Formula, symbols_in
from collage.runtime.spec import Size

_KINDS = ("block", "weight", "cell", "size")
_ACTIONS = {COPY: 1, READ: 2, ENDS: 3}
_MEANINGS = {None: 0, "guard": 1, "margin": 2}
_SIZE, _JUMP = 3, 4


class Places:
    """Where the native module keeps each size: the symbols come first, and then the formulas."""

    def __init__(self, symbols: Iterable[str]) -> None:
        self.symbols = {name: number for number, name in enumerate(dict.fromkeys(symbols))}
        self._places: dict[Size, int] = {}
        self._formulas: list[list[int]] = []

    def __call__(self, size: Size) -> int:
        if isinstance(size, Formula) and size.symbol:
            return self.symbols[size.symbol]
        if size not in self._places:
            numbers = []
            for count, factors in size.terms if isinstance(size, Formula) else [(size, ())]:
                numbers += [count, *counted([n for each in factors for n in self._factor(each)])]
            self._places[size] = len(self.symbols) + len(self._formulas)
            self._formulas.append(numbers)
        return self._places[size]

    def _factor(self, factor: str | tuple[Formula, int | Formula]) -> tuple[int, int]:
        if isinstance(factor, str):
            return self.symbols[factor], 1
        one, other = factor
        return self(one), other if isinstance(other, int) else ~self(other)

    @property
    def numbers(self) -> list[int]:
        """As `Formulas` in table.h, once every size has been placed."""
        return [len(self.symbols), *each(map(counted, self._formulas))]


class Table:
    def __init__(self, program: Program, device: Device, threads: int, given: Sequence[str]):
        """`given` are the first symbols, which the program's route sets."""
        sizes = [size for o in program.operands for size in (*o.shape, o.offset)]
        found = [i.result for i in program.instructions if isinstance(i.result, Found)]
        named = symbols_in([*sizes, *(result.most for result in found)])
        self._place = Places([*given, *program.symbols, *named, *(f.symbol for f in found)])
        self.symbols = self._place.symbols
        views: dict[int, list[int]] = {}
        for number, operand in enumerate(program.operands):
            if operand.kind == "block":
                views.setdefault(operand.index, []).append(number)
        body = each(map(self._operand, program.operands))
        body += _memory(program, views)
        body += each(map(self._instruction, program.instructions))
        body += each(zip(program.results, _placeable(program, views), strict=True))
        body += each(map(self._rows, program.stacking.instructions if program.stacking else ()))
        head = [threads, device.shared, device.dlpack_type, device.index, device.alignment]
        self.numbers = np.array([*head, len(program.inputs), *self._place.numbers, *body], np.int64)

    def _operand(self, operand: Operand) -> list[int]:
        dtype = tvm_ffi.dtype(operand.dtype or "int64")
        where = _KINDS.index(operand.kind), operand.index, type_number(operand.dtype)
        shape = counted([self._place(size) for size in operand.shape])
        varies = any(isinstance(size, Formula) for size in operand.shape)
        return [*where, self._place(operand.offset), *shape, dtype.type_code, dtype.bits, varies]

    def _rows(self, rows: Rows) -> list[int]:
        fixed = [n for name, value in rows.fixed.items() for n in (self.symbols[name], value)]
        own = rows.most, self._place(rows.count), self.symbols[rows.symbol]
        return [rows.instruction, *own, *counted(fixed)]

    def _instruction(self, instruction: Instruction) -> list[int]:
        match instruction.result:
            case Found(symbol, most):
                result = _SIZE, self.symbols[symbol], self._place(most)
            case Jump(target):
                result = _JUMP, target, 0
            case meaning:
                result = _MEANINGS[meaning], 0, 0
        starts = -1 if instruction.starts is None else instruction.starts
        action = _ACTIONS.get(instruction.symbol, 0)
        return [*counted(instruction.operands), starts, action, *result]


def _memory(program: Program, views: dict[int, list[int]]) -> list[int]:
    """The blocks, and then the segments."""
    blocks, segments, start = {}, [], 0
    for number, segment in enumerate(program.segments):
        for block in segment.blocks:
            lists = *counted(views[block.number]), *counted(block.above)
            blocks[block.number] = [number, block.any_address, *lists]
        operands, start = range(start, segment.operands), segment.operands
        segments.append([*counted(operands), *counted([block.number for block in segment.blocks])])
    return [*each(blocks[number] for number in range(len(blocks))), *each(segments)]


def _placeable(program: Program, views: dict[int, list[int]]) -> Iterator[bool]:
    """Whether the caller can say, as a call begins, where each output is to be written."""
    operands = program.operands
    known = set(symbols_in(size for own in operands[: len(program.inputs)] for size in own.shape))
    for at, owned in zip(program.results, program.owned, strict=True):
        operand = operands[at]
        if not (owned and operand.kind == "block" and operand.offset == 0):
            yield False
        else:
            shapes = (*operand.shape, *operands[views[operand.index][0]].shape)
            yield at < program.segments[0].operands or known.issuperset(symbols_in(shapes))


def counted(numbers: Sequence[int]) -> list[int]:
    return [len(numbers), *numbers]


def each(items: Iterable[Sequence[int]]) -> list[int]:
    listed = list(items)
    return [len(listed), *(number for item in listed for number in item)]


def text(words: str) -> list[int]:
    data = words.encode(errors="replace")
    return counted(np.frombuffer(data + bytes(8 - len(data) % 8), np.int64).tolist())
