"""An expression over rows as one GPU kernel, with vector loads and reductions across warps.

Whatever type its values have in memory, it computes in float32.
"""

import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from tvm import tirx

from collage.backends.api import Argument
from collage.backends.shared import numbers, precision
from collage.backends.shared.expressions import REDUCTIONS, Term
from collage.graph import sizes
from collage.graph.form import Form, stored
from collage.graph.graph import in_tir
from collage.graph.group import Group
from collage.runtime.packing import Weight

Expr = Any

_WARP, _BLOCK = 32, 256  # threads
_VECTOR_BYTES = 16
_VECTORS_A_THREAD = 4
"""A row gets more warps while each thread would have more than this."""
_MOST_KEPT = 64
"""The elements that a thread keeps in registers between passes. Any more are worked out again."""


def _float(value: float) -> Expr:
    return tirx.FloatImm("float32", value)


def _is_true(value: Expr) -> Expr:
    return tirx.NE(value, _float(0))


_FUNCTIONS: dict[str, Callable[..., Expr]] = {
    "add": tirx.Add,
    "subtract": tirx.Sub,
    "multiply": tirx.Mul,
    "divide": tirx.Div,
    "maximum": tirx.max,
    "minimum": tirx.min,
    "negative": operator.neg,
    "abs": tirx.abs,
    "sqrt": tirx.sqrt,
    "exp": tirx.exp,
    "erf": tirx.erf,
    "tanh": tirx.tanh,
    "sigmoid": tirx.sigmoid,
    "sin": tirx.sin,
    "cos": tirx.cos,
    "where": lambda mask, yes, no: tirx.Select(_is_true(mask), yes, no),
    "isnan": lambda x: tirx.Cast("float32", tirx.isnan(x)),
    "leaky": lambda x, slope: tirx.Select(x < _float(0), x * slope, x),
}
_COMBINE = {"sum": (0.0, tirx.Add), "max": (-math.inf, tirx.max)}


class RowKernel:
    """With reductions, a block of threads takes a row. With none, a thread takes one vector."""

    def __init__(
        self, group: Group, forms: Mapping[str, str], root: Term, lookups: Mapping[Term, Argument]
    ) -> None:
        self._group, self._forms, self._root, self._lookups = group, forms, root, lookups
        loaded = [term.argument for term in root.walk() if term.argument is not None]
        self.arguments: list[Argument] = list(dict.fromkeys([*loaded, *lookups.values()]))
        (self._output,) = group.outputs
        self._shape = group.graph.specs[self._output].dims
        self._width = width = self._shape[-1]
        narrow = any(Form(form).dtype for form in forms.values())
        factors = [width] if isinstance(width, int) else width.terms.values()
        self._lanes = math.gcd(_VECTOR_BYTES // (2 if narrow else 4), *map(int, factors))
        self._scopes: list[list[Any]] = []
        self._memory: dict[Argument, Any] = {}

    def build(self) -> Any:
        self._scopes, tensors = [[]], []
        for item in (*self.arguments, self._output):
            shape, dtype = self._stored(item)
            tensors.append(tensor := tirx.decl_buffer(in_tir(shape), dtype, "tensor", layout=None))
            size, dtype = _index(math.prod(shape)), "int8" if dtype == "bool" else dtype
            self._memory[item] = flat = tirx.decl_buffer((size,), dtype, "flat", layout=None)
            self._emit(tirx.DeclBuffer(flat, data=tirx.buffer_data(tensor)))
        with self._when(_index(math.prod(self._shape)) > 0):  # TVM launches an empty grid as 1
            if any(term.op in REDUCTIONS for term in self._root.walk()):
                self._by_rows()
            else:
                self._by_vectors()
        symbols = [symbol.variable for symbol in self._group.symbols]
        return tirx.PrimFunc([*symbols, *tensors], self._body())

    def _by_vectors(self) -> None:
        width, total = _index(self._width), _index(math.prod(self._shape))
        with (
            self._loop(tirx.ceildiv(total, _BLOCK * self._lanes), "blockIdx.x") as block,
            self._loop(_BLOCK, "threadIdx.x") as thread,
            self._when((start := (block * _BLOCK + thread) * self._lanes) < total),
        ):
            row, column = start // width, start % width
            self._store(start, self._evaluate(self._root, row, column, {}))

    def _by_rows(self) -> None:
        lanes, width, threads = self._lanes, _index(self._width), self._threads()
        steps = tirx.ceildiv(width, threads * lanes)
        room = int(steps) * lanes if isinstance(self._width, int) else math.inf
        with (
            self._loop(math.prod(self._shape[:-1]), "blockIdx.x") as row,
            self._loop(threads, "threadIdx.x") as thread,
        ):
            scalars: dict[Term, list[Expr]] = {}
            kept: dict[Term, Any] = {}

            @contextmanager
            def each_vector() -> Iterator[tuple[Expr, Expr, dict[Term, list[Expr]]]]:
                with (
                    self._loop(steps, unrolled=room <= _MOST_KEPT) as step,
                    self._when((column := (step * threads + thread) * lanes) < width),
                ):
                    own = {t: _elements(place, step * lanes, lanes) for t, place in kept.items()}
                    yield step, column, scalars | own

            for term in self._root.walk():
                if term.op in REDUCTIONS:
                    (operand,), (start, combine) = term.operands, _COMBINE[term.op]
                    total, place = self._register(_float(start)), None
                    if self._is_needed_again(operand) and operand not in kept:
                        if room * (len(kept) + 1) <= _MOST_KEPT:
                            place = self._allocate(int(room), "float32")
                    with each_vector() as (step, column, known):
                        for lane, value in enumerate(self._evaluate(operand, row, column, known)):
                            self._set(total, combine(total, value))
                            if place is not None:
                                self._emit(tirx.BufferStore(place, value, [step * lanes + lane]))
                    kept |= {} if place is None else {operand: place}
                    self._across_threads(total, combine, thread, threads)
                    scalars[term] = [total] * lanes
                elif scalars and term.operands and term.uniform:
                    scalars[term] = self._evaluate(term, row, _index(0), dict(scalars))
            with each_vector() as (_, column, known):
                self._store(row * width + column, self._evaluate(self._root, row, column, known))

    def _threads(self) -> int:
        """For one row, at its most typical width."""
        typical = sizes.at(self._width, 0)
        warps = -(-typical // (self._lanes * _WARP * _VECTORS_A_THREAD))
        return int(min(max(warps, 1) * _WARP, _BLOCK))

    def _is_needed_again(self, operand: Term) -> bool:
        later = (term for term in self._root.walk() if term.op not in REDUCTIONS)
        return any(operand in term.operands for term in later)

    def _across_threads(self, total: Expr, combine: Any, thread: Expr, threads: int) -> None:
        """Leave the row's result in every thread's `total`."""
        everyone = tirx.const(0xFFFFFFFF, "uint32")
        for distance in (16, 8, 4, 2, 1):
            other = tirx.call_extern("float32", "__shfl_xor_sync", everyone, total, distance)
            self._set(total, combine(total, self._register(other)))
        if (warps := threads // _WARP) > 1:
            partial = self._allocate(warps, "float32", "shared")
            with self._when(tirx.EQ(thread % _WARP, _index(0))):
                self._emit(tirx.BufferStore(partial, total, [thread // _WARP]))
            self._emit(tirx.Evaluate(tirx.call_intrin("int32", "tirx.tvm_storage_sync", "shared")))
            first, *others = _elements(partial, _index(0), warps)
            self._set(total, first)
            for other in others:
                self._set(total, combine(total, other))

    def _evaluate(
        self, term: Term, row: Expr, column: Expr, known: dict[Term, list[Expr]]
    ) -> list[Expr]:
        """Each lane of one vector. What is the same along the row is worked out once."""
        for inner in term.walk(stop=known.__contains__):
            if inner in known:
                continue
            count = 1 if inner.uniform else self._lanes
            if inner.op == "constant":
                values = [_float(inner.value)]
            elif inner.op == "size":
                values = [tirx.Cast("float32", _index(math.prod(inner.shape)))]
            elif inner.op == "load":
                values = self._load(inner, row, column, count)
            else:
                lanes = zip(*(known[operand][:count] for operand in inner.operands), strict=True)
                values = [self._register(_FUNCTIONS[inner.op](*lane)) for lane in lanes]
            known[inner] = values * (self._lanes // count)
        return known[term]

    def _load(self, term: Term, row: Expr, column: Expr, count: int) -> list[Expr]:
        assert term.argument is not None
        memory, place = self._memory[term.argument], self._row_of(term.shape[:-1], row)
        if term in self._lookups:
            found = tirx.Cast("int64", tirx.BufferLoad(self._memory[self._lookups[term]], [place]))
            entries = self._stored(term.argument)[0][0]
            place = self._register(tirx.Select(found < 0, found + entries, found))
        start = place if term.uniform else place * _index(self._width) + column
        own = self._allocate(count, str(memory.dtype))
        self._copy(own, _index(0), memory, start, count)
        return [self._register(numbers.widened(x)) for x in _elements(own, _index(0), count)]

    def _row_of(self, outer: Sequence[Any], row: Expr) -> Expr:
        """The row that an operand with these outer axes gives to this row of the result."""
        own = self._shape[:-1]
        outer = (*[1] * (len(own) - len(outer)), *outer)
        if outer == own:
            return row
        place = _index(0)
        for axis, size in enumerate(outer):
            if size != 1:
                at = row // _index(math.prod(own[axis + 1 :])) % _index(size)
                place = place * _index(size) + at
        return place

    def _store(self, start: Expr, values: Sequence[Expr]) -> None:
        memory, dtype = self._memory[self._output], Form(self._forms[self._output]).dtype
        own = self._allocate(len(values), str(memory.dtype))
        for lane, value in enumerate(values):
            self._emit(tirx.BufferStore(own, precision.rounded(value, dtype), [_index(lane)]))
        self._copy(memory, start, own, _index(0), len(values))

    def _copy(self, target: Any, to: Expr, source: Any, start: Expr, count: int) -> None:
        """In vectors as wide as a thread can move. Masks, which are bytes, go one by one."""
        size = numbers.size_of(str(source.dtype))
        lanes = min(count, _VECTOR_BYTES // size) if size > 1 else 1

        def span(at: Expr) -> list[Expr]:
            return [tirx.Ramp(at, _index(1), lanes) if lanes > 1 else at]

        for at in range(0, count, lanes):
            value = tirx.BufferLoad(source, span(start + at))
            self._emit(tirx.BufferStore(target, value, span(to + at)))

    def _stored(self, item: Argument) -> tuple[tuple[Any, ...], str]:
        if isinstance(item, Weight):
            return item.shape, item.dtype
        spec = stored(self._group.graph.specs[item], self._forms[item])
        return spec.dims, spec.dtype

    def _allocate(self, size: int, dtype: str, scope: str = "local") -> Any:
        buffer = tirx.decl_buffer((_index(size),), dtype, scope, scope=scope, layout=None)
        self._emit(tirx.AllocBuffer(buffer))
        return buffer

    def _register(self, value: Expr) -> Expr:
        """TVM would substitute a bound variable into all that use it, so this is a buffer."""
        register = tirx.BufferLoad(self._allocate(1, numbers.type_of(value)), [_index(0)])
        self._set(register, value)
        return register

    def _set(self, register: Expr, value: Expr) -> None:
        self._emit(tirx.BufferStore(register.source, value, [_index(0)]))

    @contextmanager
    def _loop(self, extent: Any, axis: str = "", unrolled: bool = False) -> Iterator[Expr]:
        variable, kinds = tirx.Var("i", "int64"), tirx.ForKind
        self._scopes.append([])
        yield variable
        thread = tirx.IterVar(None, variable, tirx.IterVar.ThreadIndex, axis) if axis else None
        kind = kinds.THREAD_BINDING if axis else kinds.UNROLLED if unrolled else kinds.SERIAL
        self._emit(tirx.For(variable, _index(0), _index(extent), kind, self._body(), thread))

    @contextmanager
    def _when(self, condition: Expr) -> Iterator[None]:
        self._scopes.append([])
        yield
        self._emit(tirx.IfThenElse(condition, self._body(), None))

    def _emit(self, statement: Any) -> None:
        self._scopes[-1].append(statement)

    def _body(self) -> Any:
        statements = self._scopes.pop()
        return statements[0] if len(statements) == 1 else tirx.SeqStmt(statements)


def _index(value: Any) -> Expr:
    return tirx.IntImm("int64", value) if isinstance(value, int) else in_tir([value])[0]


def _elements(buffer: Any, start: Expr, count: int) -> list[Expr]:
    return [tirx.BufferLoad(buffer, [start + at]) for at in range(count)]
