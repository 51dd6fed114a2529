"""Write TIR whose loops and vectors are already explicit.

Schedule primitives cannot give a remainder its own register tile, so the kernels state their loop
nests directly, and only the last lowering passes run on them.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any

import tvm
from tvm import tirx

from collage.backends.shared.numbers import (
    BFLOAT16,
    Expr,
    cast,
    lanes_of,
    size_of,
    splat,
    to_bfloat16,
    type_of,
    widened,
)
from collage.graph.graph import in_tir
from collage.graph.sizes import Dim, Symbol, surely
from collage.targets.cpu import team

Loop = Callable[[Expr], AbstractContextManager[Expr]]
"""Writes a loop of that extent, as `Writer.loop` does."""


def index(value: Expr) -> Expr:
    if isinstance(value, Dim):
        return value.expression("int32")
    return tirx.IntImm("int32", value) if isinstance(value, int) else value


def is_one(value: Expr) -> bool:
    return isinstance(value, int) and value == 1


def least(a: Expr, b: Expr) -> Expr:
    if isinstance(a, int | Dim) and isinstance(b, int | Dim) and (surely(a, b) or surely(b, a)):
        return a if surely(a, b) else b
    return tirx.min(index(a), index(b))


def shuffle(vectors: Sequence[Expr], order: Sequence[int]) -> Expr:
    return tirx.Shuffle(list(vectors), [index(i) for i in order])


def interleave(vectors: Sequence[Expr]) -> Expr:
    """The first lane of each vector, then the second of each, and so on."""
    lanes, count = lanes_of(vectors[0]), len(vectors)
    if count == 1:
        return vectors[0]
    return shuffle(vectors, [at % count * lanes + at // count for at in range(lanes * count)])


def narrow(vector: Expr, lanes: int) -> Expr:
    """The first `lanes` lanes."""
    return vector if lanes_of(vector) == lanes else shuffle([vector], range(lanes))


def div(a: Expr, b: Expr) -> Expr:
    """Division of an index that is never negative."""
    if is_one(b):
        return a
    return a // b if _are_known(a, b) else tirx.truncdiv(index(a), index(b))


def mod(a: Expr, b: Expr) -> Expr:
    if is_one(b):
        return 0
    return a % b if _are_known(a, b) else tirx.truncmod(index(a), index(b))


def _are_known(a: Expr, b: Expr) -> bool:
    return isinstance(a, int | Dim) and isinstance(b, int)


def unravel(flat: Expr, extents: Sequence[Expr]) -> list[Expr]:
    """The coordinates of a row-major position."""
    coordinates = []
    for extent in reversed(extents[1:]):
        coordinates.append(mod(flat, extent))
        flat = div(flat, extent)
    return [0 if is_one(extents[0]) else flat, *reversed(coordinates)] if extents else []


def neighbours(
    k: "Writer", first: Expr, count: int, extents: Sequence[Expr]
) -> Iterator[list[Expr]]:
    """`unravel` of `count` positions in a row. It counts, where it would divide by a symbol."""
    if all(isinstance(extent, int) for extent in extents[1:]):
        yield from (unravel(first + step, extents) for step in range(count))
        return

    def keep(value: Expr) -> Expr:  # TVM would substitute a bound variable into all that follow
        return k.register(index(value)).get()

    position = [keep(at) for at in unravel(first, extents)]
    yield position
    for _ in range(count - 1):
        carry, position = index(1), list(position)
        for axis in reversed(range(1, len(extents))):
            moved = keep(position[axis] + carry)
            wraps = tirx.EQ(moved, index(extents[axis]))
            position[axis] = keep(tirx.Select(wraps, index(0), moved))
            carry = tirx.Cast("int32", wraps)
        position[0] = 0 if is_one(extents[0]) else keep(position[0] + carry)
        yield position


def ravel(coordinates: Sequence[Expr], extents: Sequence[Expr]) -> Expr:
    flat: Expr = 0
    for coordinate, extent in zip(coordinates, extents, strict=True):
        flat = flat * extent + coordinate
    return flat


def ceil_div(a: Expr, b: Expr) -> Expr:
    return div(a + (b - 1), b)


def round_up(a: Expr, b: int) -> Expr:
    return ceil_div(a, b) * b


@dataclass(frozen=True)
class Pointer:
    """A position in a flat buffer. Whatever its type, it loads and stores float32."""

    buffer: Any
    offset: Expr = 0

    def __add__(self, step: Expr) -> "Pointer":
        return Pointer(self.buffer, self.offset + step)

    @property
    def dtype(self) -> str:
        return str(self.buffer.dtype)

    def span(self, lanes: int, stride: int = 1) -> list[Expr]:
        start = index(self.offset)
        return [start if lanes == 1 else tirx.Ramp(start, index(stride), lanes)]

    def load(self, lanes: int = 1, stride: int = 1) -> Expr:
        return splat(self.load(), lanes) if stride == 0 else widened(self.raw(lanes, stride))

    def raw(self, lanes: int = 1, stride: int = 1) -> Expr:
        """In the buffer's own type."""
        return tirx.BufferLoad(self.buffer, self.span(lanes, stride))

    def address(self) -> Expr:
        return tirx.address_of(tirx.BufferLoad(self.buffer, self.span(1)))


class Writer:
    """Collects the statements of one kernel."""

    def __init__(self, symbols: Sequence[Symbol] = ()) -> None:
        self._params: list[Any] = [symbol.variable for symbol in symbols]
        self._scopes: list[list[Any]] = [[]]

    def number(self) -> Expr:
        """Declare the kernel's next whole number. They come before its tensors."""
        self._params.append(variable := tirx.Var("number", "int64"))
        return tirx.Cast("int32", variable)

    def argument(self, shape: Sequence[int], dtype: str) -> Pointer:
        """Declare the kernel's next tensor."""
        tensor = tirx.decl_buffer(in_tir(shape), dtype, "tensor", data_alignment=4, layout=None)
        self._params.append(tensor)
        return self._view(tirx.buffer_data(tensor), "int8" if dtype == "bool" else dtype)

    def finish(self, llvm: str = "") -> tirx.PrimFunc:
        """`llvm` is source to link in."""
        body = _sequence(self._scopes[0])
        if llvm:
            body = tirx.AttrStmt(0, "pragma_import_llvm", tvm.ir.StringImm(llvm), body)
        attrs = tvm.ir.make_node("ir.DictAttrs", **{"collage.explicit": True})
        return tirx.PrimFunc(self._params, body, attrs=attrs)

    def give(self, number: Expr) -> None:
        """End the kernel with a result."""
        self._emit(tirx.Return(tirx.Cast("int64", index(number))))

    def let(self, value: Expr) -> Expr:
        """Evaluate `value` here, once."""
        if isinstance(value, int | float):
            return value
        value = index(value)
        if type_of(value).startswith("float") or lanes_of(value) > 1:
            # TVM's simplifier substitutes bound variables, which takes exponential time here.
            return self.register(value).get()
        variable = tirx.Var("v", value.ty)
        self._emit(tirx.Bind(variable, value))
        return variable

    def pin(self, pointer: Pointer, dtype: str | None = None) -> Pointer:
        """The same position, with its address worked out here. It may be seen as another type."""
        return self._view(pointer.address(), dtype or pointer.dtype)

    def choose(self, condition: Expr, yes: Pointer, no: Pointer) -> Pointer:
        if isinstance(condition, bool):
            return self.pin(yes if condition else no)
        addresses = [tirx.reinterpret("uint64", pointer.address()) for pointer in (yes, no)]
        chosen = tirx.reinterpret(yes.address().ty, tirx.Select(condition, *addresses))
        return self._view(chosen, yes.dtype)

    def store(self, pointer: Pointer, value: Expr, stride: int = 1) -> None:
        if pointer.dtype == BFLOAT16:
            value = to_bfloat16(self.let(value))
        elif type_of(value) == "int32" or pointer.dtype == "float16":  # a byte takes the low bits
            value = cast(pointer.dtype, value)
        self._emit(tirx.BufferStore(pointer.buffer, value, pointer.span(lanes_of(value), stride)))

    def prefetch(self, pointer: Pointer, level: int = 2) -> None:
        """Start loading a line into the cache of that level. The address need not be valid."""
        arguments = (pointer.address(), index(0), index(4 - level), index(1))
        self._emit(tirx.Evaluate(tirx.call_llvm_intrin("void", "llvm.prefetch", *arguments)))

    def scratch(self, size: Expr, dtype: str = "float32") -> Pointer:
        """Memory that lasts to the end of the enclosing block. Inside `parallel` it is per task."""
        # TVM would put a smaller one on the stack, where it is not aligned to a cache line.
        few = 1024 // size_of(dtype)
        size = max(size, few) if isinstance(size, int) else size + few
        if not isinstance(size, int):  # in 64 bits, so that the executor sees if it is too much
            size = size.expression() if isinstance(size, Dim) else tirx.Cast("int64", size)
        buffer = tirx.decl_buffer((size,), dtype, "scratch", layout=None)
        self._emit(tirx.AllocBuffer(buffer))
        return Pointer(buffer)

    def zeros(self, size: int) -> Pointer:
        """A row that stands in for padding."""
        row = self.scratch(size)
        self.fill(row, size)
        return row

    def fill(self, pointer: Pointer, size: Expr) -> None:
        """Write zeros."""
        self.tiles(size, 16, lambda at, count: self.store(pointer + at, splat(0, count)))

    def vectors(self, total: int, lanes: int, body: Callable[[Expr, int], None]) -> None:
        """Like `tiles` for a body that may run twice: the last vector overlaps the one before."""
        lanes = min(lanes, total)
        with self.loop(ceil_div(total, lanes)) as vector:
            start = vector * lanes
            body(self.let(tirx.min(start, total - lanes)) if total % lanes else start, lanes)

    def register(self, initial: Expr) -> "Register":
        buffer = tirx.decl_buffer((1,), str(initial.ty.dtype), "acc", layout=None)
        self._emit(tirx.AllocBuffer(buffer))
        register = Register(self, buffer)
        register.set(initial)
        return register

    def loop(self, extent: Expr) -> AbstractContextManager[Expr]:
        return self._loop(extent, tirx.ForKind.SERIAL)

    def parallel(self, extent: Expr) -> AbstractContextManager[Expr]:
        """A loop whose iterations the threads share, each taking one contiguous part."""
        return self._loop(extent, tirx.ForKind.PARALLEL)

    def threads(self) -> Expr:
        """How many threads a parallel loop gets on this call. No result may depend on it."""
        return self.register(team.threads()).get()

    def level_parts(self, items: Expr, most: Expr) -> Expr:
        """The fewest parts to cut each item into, up to `most`, for the threads to stay level."""
        if is_one(most):
            return 1
        threads, parts = self.threads(), self.register(index(1))
        tasks = index(items) * parts.get()
        idle = round_up(tasks, threads) - tasks
        with self.repeat(tirx.all(parts.get() < index(most), 8 * idle > tasks)):
            parts.set(parts.get() + 1)
        return self.let(parts.get())

    @contextmanager
    def part_of(self, extent: Expr, part: Expr, parts: Expr) -> Iterator[Expr]:
        """A loop over one of `parts` runs, which differ in length by one at most."""
        first = self.let(div(extent * part, parts))
        with self.loop(self.let(div(extent * (part + 1), parts) - first)) as at:
            yield self.let(first + at)

    @contextmanager
    def when(self, condition: Expr) -> Iterator[None]:
        self._scopes.append([])
        yield
        body = _sequence(self._scopes.pop())
        if condition is not False:
            self._emit(body if condition is True else tirx.IfThenElse(condition, body, None))

    @contextmanager
    def repeat(self, condition: Expr) -> Iterator[None]:
        """For as long as a condition on registers holds."""
        self._scopes.append([])
        yield
        body = _sequence(self._scopes.pop())
        self._emit(tirx.While(condition, body))

    def check(self, condition: Expr, message: str) -> None:
        """Unless it holds, end the call with this error. Not in a task, nor after `scratch`."""
        kind, text = tvm.ir.StringImm("IndexError"), tvm.ir.StringImm(message)
        self._emit(tirx.AssertStmt(condition, kind, [text]))

    def split(self, tile: Expr, total: Expr, size: int, body: Callable[[int], None]) -> None:
        """Write `body(count)` for tile number `tile`: full, and for each remainder there may be."""
        full, rest = div(total, size), mod(total, size)
        if rest == 0 or (full == 0 and isinstance(rest, int)):
            body(rest or size)
            return
        step = size if isinstance(rest, int) else math.gcd(size, *total.terms.values())
        counts = [rest] if isinstance(rest, int) else list(range(step, size, step))
        branches = []
        for count in (size, *counts):
            self._scopes.append([])
            body(count)
            branches.append(_sequence(self._scopes.pop()))
        remainder = branches.pop()
        for count, branch in reversed(list(zip(counts, branches[1:], strict=False))):
            remainder = tirx.IfThenElse(tirx.EQ(index(rest), index(count)), branch, remainder)
        self._emit(tirx.IfThenElse(index(tile) < index(full), branches[0], remainder))

    def clipped(self, tile: Expr, total: Expr, size: int, body: Callable[[Expr], None]) -> None:
        """Like `split`, for a body that takes a count that varies. So `size` may be large."""
        if isinstance(total, int):
            self.split(tile, total, size, body)
        else:
            body(self.let(least(size, index(total) - tile * size)))

    def tiles(self, total: Expr, size: int, body: Callable[[Expr, int], None]) -> None:
        """Write `body(start, count)` over `total` items: a loop of full tiles, then the rest.

        A rest that varies is taken in powers of two.
        """
        full, rest = div(total, size), mod(total, size)
        if not isinstance(full, int) or full:
            with self.loop(full) as tile:
                body(tile * size, size)
        if isinstance(rest, int):
            if rest:
                body(full * size, rest)
            return
        rest, end = self.let(rest), self.let(total)
        for bit in reversed(range((size - 1).bit_length())):
            left = mod(rest, 2 << bit)
            with self.when(left >= 1 << bit):
                body(self.let(end - left), 1 << bit)

    @contextmanager
    def _loop(self, extent: Expr, kind: Any) -> Iterator[Expr]:
        if is_one(extent):
            yield 0
            return
        variable = tirx.Var("i", "int32")
        self._scopes.append([])
        yield variable
        body = _sequence(self._scopes.pop())
        self._emit(tirx.For(variable, index(0), index(extent), kind, body))

    def _view(self, address: Expr, dtype: str) -> Pointer:
        buffer = tirx.decl_buffer((2**31 - 1,), dtype, "view", data_alignment=4, layout=None)
        self._emit(tirx.DeclBuffer(buffer, data=address))
        return Pointer(buffer)

    def _emit(self, statement: Any) -> None:
        self._scopes[-1].append(statement)


@dataclass(frozen=True)
class Register:
    """A variable that the code generator keeps in a machine register."""

    writer: Writer
    buffer: Any

    def get(self) -> Expr:
        return tirx.BufferLoad(self.buffer, [index(0)])

    def set(self, value: Expr) -> None:
        self.writer._emit(tirx.BufferStore(self.buffer, value, [index(0)]))

    def add_product(self, a: Expr, b: Expr) -> None:
        self.set(a * b + self.get())


def _sequence(statements: list[Any]) -> Any:
    if not statements:
        return tirx.Evaluate(index(0))
    return statements[0] if len(statements) == 1 else tirx.SeqStmt(statements)
