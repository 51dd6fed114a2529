"""One caller's context in the native module: its sizes, its tensors, and what each step calls."""

import ctypes
import functools
import itertools
import weakref
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from collage.errors import RangeError
from collage.runtime import Cell
from collage.runtime.context import Action
from collage.runtime.device import Device
from collage.runtime.native.library import native
from collage.runtime.native.table import Table
from collage.runtime.program import BUILT_IN, LANDING, Jump, Program
from collage.runtime.sizes import Sizes
from collage.runtime.spec import Arrays


@dataclass(frozen=True)
class Code:
    """What all the frames of a program share, and none writes."""

    program: Program
    device: Device
    table: Table
    weights: Sequence[Any]
    openmp: Any = None
    """OpenMP's entry points, if the kernels are to share its threads with a library."""


@dataclass(frozen=True)
class NativeFunction:
    """A step that needs no Python."""

    entry: int
    handle: int
    owner: object
    """Whatever keeps those two valid."""


class Symbols(MutableMapping[str, int]):
    """The symbols' values on this call, where the context has them."""

    def __init__(self, places: Mapping[str, int], address: int) -> None:
        self._places, self._values = places, (ctypes.c_int64 * len(places)).from_address(address)

    def __getitem__(self, name: str) -> int:
        return int(self._values[self._places[name]])

    def __setitem__(self, name: str, value: int) -> None:
        if name in self._places:  # otherwise nothing in the program depends on it
            self._values[self._places[name]] = value

    def address(self, name: str) -> int:
        return ctypes.addressof(self._values) + 8 * self._places[name]

    def __delitem__(self, name: str) -> None:
        raise TypeError("a program keeps its symbols")

    def __iter__(self) -> Iterator[str]:
        return iter(self._places)

    def __len__(self) -> int:
        return len(self._places)


class Frame:
    def __init__(self, code: Code) -> None:
        self.code, program = code, code.program
        weights = (ctypes.c_void_p * len(code.weights))(*(w.data_ptr() for w in code.weights))
        self.context: int = native().context(code.table.numbers.ctypes.data, weights, code.openmp)
        weakref.finalize(self, native().drop_context, self.context).atexit = False
        self.sizes = Symbols(code.table.symbols, native().symbols(self.context))
        self.cells = tuple(Cell() for _ in range(program.cells))
        self._view = functools.partial(_view, code.device, program, self.cells)
        self._functions: list[NativeFunction | Callable[..., Any]] = []
        names = (tuple(spec.name for spec in specs) for specs in (program.inputs, program.outputs))
        self.serve: Callable[[Arrays], Arrays] = functools.partial(
            native().serve, self.context, *names
        )
        """A whole call, on contiguous arrays. An output that is in a cell is None."""
        self.run: Callable[[int, int], float] = functools.partial(native().run, self.context)
        """Run a span of instructions on the memory as it is laid out. Gives the seconds taken."""

    def link(self, functions: Mapping[str, NativeFunction | Callable[..., Any]]) -> None:
        """Say what each symbol calls."""
        for number, instruction in enumerate(self.code.program.instructions):
            if instruction.symbol in BUILT_IN - {LANDING}:
                continue
            function = land if instruction.symbol == LANDING else functions[instruction.symbol]
            self._functions.append(function)
            if isinstance(function, NativeFunction):
                native().set_function(self.context, number, function.entry, function.handle)
            else:
                native().set_callback(self.context, number, function, self._view)

    def lay_out(self, sizes: Sizes, base: int) -> int:
        """Place the values in a device's memory, from `base`. Gives the bytes that they take."""
        self.sizes.update(sizes)
        return int(native().lay_out(self.context, base))

    def address(self, operand: int) -> int:
        return native().address(self.context, operand) or 0

    def calls(self) -> list[Action]:
        """One for each kernel and external, and for all that a jump passes over.

        What is built in goes with the call before it.
        """
        listed, starts, until = self.code.program.instructions, [], 0
        for at, instruction in enumerate(listed):
            jump = instruction.result if isinstance(instruction.result, Jump) else None
            if at >= until and (jump or instruction.symbol not in BUILT_IN):
                starts.append(at)
                until = jump.target if jump else 0
        spans = itertools.pairwise([0, *starts[1:], len(listed)] if starts else [])
        return [functools.partial(self.run, *span) for span in spans]

    def disturb(self, spans: Sequence[tuple[int, int]], evict: bool) -> None:
        """Drop these addresses and lengths from the CPU's caches, or else read them."""
        pairs = np.array(spans, np.int64)
        native().disturb(self.context, pairs.ctypes.data, len(spans), evict)


def _view(
    device: Device,
    program: Program,
    cells: Sequence[Cell],
    at: int,
    address: int,
    shape: tuple[int, ...],
) -> object:
    """An operand as a callback gets it."""
    operand = program.operands[at]
    return (
        cells[operand.index]
        if operand.kind == "cell"
        else device.view(address, shape, operand.dtype)
    )


def land(cell: Cell, array: np.ndarray) -> None:
    """Copy what an engine has left in a cell to the memory that was planned for it since."""
    if np.shape(cell.value) != array.shape:
        raise RangeError(f"A value has the unforeseen shape {list(np.shape(cell.value))}.")
    array[...] = cell.value
