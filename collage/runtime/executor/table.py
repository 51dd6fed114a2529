"""A program as the flat list of numbers that the native executor reads. See executor.cc."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from collage.runtime.device import Device
from collage.runtime.ffi import tvm_ffi
from collage.runtime.program import Operand, Program
from collage.runtime.sizes import Bounds, Formula
from collage.runtime.spec import Size

_KINDS = ("block", "weight", "cell", "size")
_INT64 = np.iinfo(np.int64)


@dataclass(frozen=True)
class Admission:
    """The calls that a program takes. With none of this, its caller sets the symbols."""

    ranges: Mapping[str, Bounds] = field(default_factory=dict)
    table_sizes: Mapping[str, int] = field(default_factory=dict)
    """For each input that indexes a table."""
    defaults: Mapping[str, np.ndarray] = field(default_factory=dict)
    work: Size = 0
    works: range = range(_INT64.min, _INT64.max)
    """The values of `work` that are this program's, and not another's of the same module."""


class Table:
    def __init__(self, program: Program, admission: Admission, device: Device) -> None:
        shapes = [
            admission.work,
            *(size for o in program.operands for size in (*o.shape, o.offset)),
        ]
        named = (*program.symbols, *admission.ranges, *_symbols_in(shapes))
        self.symbols = {name: number for number, name in enumerate(dict.fromkeys(named))}
        self._places: dict[Size, int] = {}
        self._formulas: list[list[int]] = []
        inputs = {spec.name: number for number, spec in enumerate(program.inputs)}
        body = [self._place(admission.work), admission.works.start, admission.works.stop]
        body += _each(
            [self.symbols[name], inputs[given.input], given.axis, given.low, given.high, given.step]
            for name, given in admission.ranges.items()
        )
        body += _each(map(self._operand, program.operands))
        body += _memory(program)
        body += _each(_counted(instruction.operands) for instruction in program.instructions)
        body += _each([at, admission.table_sizes.get(name, -1)] for name, at in inputs.items())
        body += _each(zip(program.results, program.owned, strict=True))
        body += _counted([at for at, i in enumerate(program.instructions) if i.result == "guard"])
        head = [device.threads, device.shared, device.dlpack_type, device.index, device.alignment]
        head += [len(self.symbols), *_each(map(_counted, self._formulas))]
        self.numbers = np.array([*head, *body], np.int64)

    def _operand(self, operand: Operand) -> list[int]:
        dtype = tvm_ffi.dtype(operand.dtype or "int64")
        shape = _counted([self._place(size) for size in operand.shape])
        where = _KINDS.index(operand.kind), operand.index, self._place(operand.offset)
        return [*where, dtype.type_code, dtype.bits, *shape]

    def _place(self, size: Size) -> int:
        """Where the executor keeps a size: the symbols come first, and then the formulas."""
        if isinstance(size, Formula) and size.symbol:
            return self.symbols[size.symbol]
        if size not in self._places:
            numbers = []
            for count, factors in size.terms if isinstance(size, Formula) else [(size, ())]:
                pairs = (
                    (self.symbols[f], 1) if isinstance(f, str) else (self._place(f[0]), f[1])
                    for f in factors
                )
                numbers += [count, *_counted([number for pair in pairs for number in pair])]
            self._places[size] = len(self.symbols) + len(self._formulas)
            self._formulas.append(numbers)
        return self._places[size]


def _memory(program: Program) -> list[int]:
    """The blocks, and then the segments."""
    views: dict[int, list[int]] = {}
    for number, operand in enumerate(program.operands):
        if operand.kind == "block":
            views.setdefault(operand.index, []).append(number)
    blocks, segments, start = {}, [], 0
    for number, segment in enumerate(program.segments):
        for block in segment.blocks:
            lists = *_counted(views[block.number]), *_counted(block.above)
            blocks[block.number] = [number, block.any_address, *lists]
        operands, start = range(start, segment.operands), segment.operands
        own = [block.number for block in segment.blocks]
        segments.append([segment.instructions, *_counted(operands), *_counted(own)])
    return [*_each(blocks[number] for number in range(len(blocks))), *_each(segments)]


def _symbols_in(sizes: Iterable[Size]) -> Iterable[str]:
    for size in dict.fromkeys(sizes):
        for _, factors in size.terms if isinstance(size, Formula) else ():
            for factor in factors:
                yield from [factor] if isinstance(factor, str) else _symbols_in(factor[:1])


def _counted(numbers: Sequence[int]) -> list[int]:
    return [len(numbers), *numbers]


def _each(items: Iterable[Sequence[Any]]) -> list[int]:
    listed = list(items)
    return [len(listed), *(number for item in listed for number in item)]
