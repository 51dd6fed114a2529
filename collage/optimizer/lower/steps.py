"""The calls that a program makes."""

import functools
import itertools
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import tvm_ffi
from tvm import te, tirx, topi

from collage.backends.api import (
    Bounds,
    CKernel,
    ExternalKernel,
    Kernel,
    PythonKernel,
    TirKernel,
    View,
    fingerprint,
)
from collage.backends.registry import UNTUNED, Lineup
from collage.backends.shared import precision
from collage.backends.shared.stacking import StackedKernel
from collage.backends.tiled.codegen.writer import Writer
from collage.cache import digest
from collage.graph import layout, sizes
from collage.graph.form import Form, stored
from collage.graph.graph import Graph, Node, in_tir
from collage.graph.sizes import Symbol
from collage.optimizer.candidates.offers import Candidate
from collage.optimizer.lower import callbacks, guards, stacks
from collage.runtime.packing import Weight
from collage.runtime.program import Buffer
from collage.runtime.spec import Size
from collage.targets.base import Target

Port = tuple[str, str]
"""A value's name, and a form."""

CAST = "_cast"
"""How the symbol of a kernel ends if it is there to change a value's type."""

_LOWER, _OPTIMIZER, _PACKAGE = Path(__file__).parents[:3]
_SHAPES_EVERY_KERNEL = [_PACKAGE / "targets", _LOWER, _PACKAGE / "graph"]
_SHAPES_EVERY_KERNEL += [_OPTIMIZER / "frontend" / "importer.py"]


@dataclass(frozen=True)
class Conversion:
    """A copy of a value from the form `source` into the form `layout`: a transpose, or a cast.

    One between equal forms is never placed. It is the price of not keeping a cache in place.
    """

    value: str
    source: str
    layout: str

    @property
    def inputs(self) -> tuple[Port, ...]:
        return ((self.value, self.source),)

    @property
    def outputs(self) -> tuple[Port, ...]:
        return ((self.value, self.layout),)


Piece = Candidate | Conversion


@dataclass(frozen=True)
class PlacedBody:
    """A subgraph's placement. A node's variant has one for each as its settings."""

    pieces: tuple[Piece, ...]
    lowering: "Lowering"

    @property
    def candidates(self) -> list[Candidate]:
        return [piece for piece in self.pieces if isinstance(piece, Candidate)]


@dataclass(frozen=True)
class Jumps:
    """In place of a kernel: a node that runs the steps of its bodies."""

    node: Node
    first: Sequence["Step"]
    """These make tensors of the inputs that are only sizes."""
    bodies: Sequence[Sequence["Step"]]


@dataclass(frozen=True)
class Step:
    symbol: str
    kernel: Kernel | Jumps
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    scratch: Mapping[Port, Buffer] = field(default_factory=dict)
    """Outputs that are no value of the model, but only pass between the steps of one piece."""
    symbols: tuple[Symbol, ...] = ()
    """The sizes that a TIR kernel takes, before its tensors."""
    finds: frozenset[Symbol] = frozenset()
    most: Size | None = None
    """If a kernel finds a size, and returns it: the greatest that it can be, by the other sizes."""
    roomy: tuple[str, ...] = ()
    """As its variant has it."""
    shared: bool = False
    """Whether it is left out if an earlier piece has made its output."""
    offset: Any = 0
    """For a view, the element of its input that it starts at."""
    guards: bool = False
    """Whether it returns a number, which is not 0 if the call must take the plain path."""
    elementwise: bool = False
    """Whether it treats all the elements of one value alike, as a cast or a check does."""
    rows: tuple[Symbol, ...] = ()
    """Its sizes, outermost first, if it treats each row along them by itself."""
    multiplies: Mapping[str, int] = field(default_factory=dict)
    """If so, the bytes of each weight that it multiplies them by."""
    assumes: tuple[sizes.Size, ...] = ()
    """Sizes that are checked before it, and must not be negative."""


def every(steps: Iterable[Step]) -> Iterator[Step]:
    """With those inside them."""
    for step in steps:
        yield step
        if isinstance(step.kernel, Jumps):
            yield from every(itertools.chain(step.kernel.first, *step.kernel.bodies))


def bodies_of(piece: Piece) -> Sequence[PlacedBody]:
    own = piece.variant.settings if isinstance(piece, Candidate) else None
    return [body for body in own if isinstance(body, PlacedBody)] if type(own) is tuple else ()


def with_conversions(
    candidates: Sequence[Candidate], given: Iterable[Port], wanted: Iterable[Port]
) -> list[Piece]:
    """The candidates in order, each value converted once before its first use in another form."""
    made = dict(given)
    ready = set(made.items())
    pieces: list[Piece] = []

    def provide(ports: Iterable[Port]) -> None:
        for name, form in ports:
            if name in made and (name, form) not in ready:
                pieces.append(Conversion(name, made[name], form))
                ready.add((name, form))

    for candidate in candidates:
        provide(candidate.inputs)
        pieces.append(candidate)
        made.update(candidate.outputs)
        ready.update(candidate.outputs)
    provide(wanted)
    return pieces


class Lowering:
    """Turns pieces into steps, each named by a hash of all that shapes its code."""

    def __init__(self, graph: Graph, lineup: Lineup, target: Target) -> None:
        self.graph, self.target = graph, target
        self._base = digest(
            target.name, target.code, lineup.versions[UNTUNED], fingerprint(*_SHAPES_EVERY_KERNEL)
        )
        self.versions = {
            name: (lineup.versions[name], fingerprint(*files) if files else uuid.uuid4().hex)
            for name, backend in lineup.backends.items()
            for files in [backend.sources()]
        }
        self.usual: Mapping[str, Bounds] = {}
        """Under an error budget, what the model's inputs of floats have been like."""
        self.finite_by: Mapping[str, frozenset[str]] = {}
        """The values that are finite if these inputs of the model are, which are checked once."""
        self.batching = True
        self._symbols: dict[Piece, str] = {}

    def symbol(self, piece: Piece) -> str:
        if piece not in self._symbols:
            ending = ""
            if isinstance(piece, Conversion):
                spec = self.graph.specs[piece.value]
                ending = CAST * (Form(piece.source).dtype != Form(piece.layout).dtype)
                points = _ranges(self.symbols(piece))
                identity: Any = (spec.describe(), piece.source, piece.layout, points)
            else:
                identity = (piece.identity, self.versions[piece.backend.name])
                identity += tuple(list(map(b.lowering.symbol, b.pieces)) for b in bodies_of(piece))
            self._symbols[piece] = f"k{digest(self._base, identity)}{ending}"
        return self._symbols[piece]

    def symbols(self, piece: Piece) -> tuple[Symbol, ...]:
        if isinstance(piece, Conversion):
            return sizes.ordered(sizes.symbols_in(self.graph.specs[piece.value].shape))
        return piece.group.symbols

    def steps(self, piece: Piece) -> list[Step]:
        if isinstance(piece, Conversion):
            kernel: Kernel = TirKernel([piece.value], lambda: self._conversion(piece))
            symbols = self.symbols(piece)
            step = Step(self.symbol(piece), kernel, piece.inputs, piece.outputs, {}, symbols)
            return [replace(step, elementwise=self._elementwise(step))]
        if bodies := bodies_of(piece):
            return [self._jumps(piece, bodies)]
        kernel = piece.backend.lower(piece.match, piece.variant, self.target)
        _check_kernel(kernel, piece)
        if piece.variant.one_thread and isinstance(kernel, TirKernel):
            kernel = replace(kernel, build=functools.partial(_serial, kernel.build))
        unchecked = isinstance(kernel, TirKernel | CKernel | PythonKernel)
        if isinstance(kernel, CKernel | PythonKernel):
            kernel = callbacks.external(kernel, piece.backend.name, piece.group, self.target)
        finds = frozenset(symbol for node in piece.group.nodes for symbol in node.finds)
        ports = piece.inputs, piece.outputs
        step = Step(self.symbol(piece), kernel, *ports, {}, piece.group.symbols, finds)
        step = replace(step, assumes=piece.assumes)
        if isinstance(kernel, TirKernel) and not self.target.asynchronous:
            step = replace(step, roomy=piece.variant.roomy)
        checks = [
            check
            for name, bounds in piece.variant.assumes.items()
            if name not in self.vouched(piece)
            for check in self._checks((name, piece.variant.layout(name)), bounds)
        ]
        step = self._with_rows(replace(step, guards=piece.variant.guards), piece)
        if isinstance(kernel, TirKernel) and kernel.count:
            counting, step = _counting(step, kernel)
            checks.append(counting)
        if isinstance(kernel, precision.MaskedKernel):
            return [*checks, *self._masked(step, kernel)]
        if isinstance(kernel, StackedKernel):
            return [*checks, *self._stacked(step, kernel)]
        if not unchecked:  # libraries and engines check their own indices
            return [*checks, step]
        if self.target.asynchronous:
            return [*checks, *self._with_safe_indices(step, piece)]
        return [*checks, *self._guards(piece), step]

    def vouched(self, candidate: Candidate) -> list[str]:
        """The values that it assumes to be finite, and that the `entry` checks answer for."""
        assumes = candidate.variant.assumes
        return [name for name in assumes if assumes[name] == Bounds() and name in self.finite_by]

    def entry(self, pieces: Iterable[Piece]) -> list[Step]:
        """What a saved module checks first. An error budget holds only for its usual inputs."""
        candidates = [piece for piece in pieces if isinstance(piece, Candidate)]
        vouching = {n for c in candidates for name in self.vouched(c) for n in self.finite_by[name]}
        due = dict.fromkeys(sorted(vouching), Bounds())
        due |= self.usual if any(candidate.precision for candidate in candidates) else {}
        return [step for n, b in due.items() for step in self._checks((n, layout.PLAIN), b)]

    def calls(self, pieces: Sequence[Piece], saved: bool = False) -> list[int]:
        """How many instructions each has in a program of them all."""
        counts, made = [], set[tuple[Port, ...]]()
        for piece in pieces:
            steps = [step for step in self.steps(piece) if not isinstance(step.kernel, View)]
            counts.append(sum(not (step.shared and step.outputs in made) for step in steps))
            made.update(step.outputs for step in steps)
        return [counts[0] + len(self.entry(pieces)), *counts[1:]] if saved and counts else counts

    def shares_out(self, candidate: Candidate) -> bool:
        """Whether it is a kernel whose loops the CPU's threads may share."""
        if self.target.asynchronous or self.target.threads == 1:
            return False
        return isinstance(self.steps(candidate)[-1].kernel, TirKernel)

    def _with_rows(self, step: Step, piece: Candidate) -> Step:
        narrow = piece.variant.narrow
        if step.roomy or (narrow and not narrow.by_rows) or not self._is_plain(step):
            return step
        rows = stacks.row_sizes(piece.group)
        return replace(step, rows=rows, multiplies=stacks.multiplied(piece.group)) if rows else step

    def _elementwise(self, step: Step) -> bool:
        shape = self._buffer(step.inputs[0]).shape
        return self._is_plain(step) and bool(stacks.widths([shape], step.symbols))

    def _is_plain(self, step: Step) -> bool:
        layouts = {Form(form).layout for _, form in (*step.inputs, *step.outputs)}
        return layouts == {layout.PLAIN} and not self.target.asynchronous

    def _jumps(self, candidate: Candidate, bodies: Sequence[PlacedBody]) -> Step:
        (node,), model = candidate.group.nodes, self.graph.model
        starts = getattr(model.control[node.name], "starts", ())
        first = [self._of_sizes(name) for name in dict.fromkeys(starts) if name in model.sized]
        steps = [[s for piece in b.pieces for s in b.lowering.steps(piece)] for b in bodies]
        ports, symbols = (candidate.inputs, candidate.outputs), candidate.group.symbols
        return Step(self.symbol(candidate), Jumps(node, first, steps), *ports, {}, symbols)

    def _of_sizes(self, name: str) -> Step:
        array, dtype = self.graph.model.sized[name], self.graph.model.spec(name).dtype
        symbols, port = sizes.ordered(sizes.symbols_in(array.flat)), (name, layout.PLAIN)

        def build() -> Any:
            result = (k := Writer(symbols)).argument(array.shape, dtype)
            for at, size in enumerate(in_tir(array.flat)):
                k.store(result + at, tirx.Cast(dtype, size))
            return k.finish()

        symbol = f"k{digest(self._base, str(array.tolist()), dtype)}"
        scratch = {port: Buffer(array.shape, dtype)}
        return Step(symbol, TirKernel([], build), (), (port,), scratch, symbols)

    def _with_safe_indices(self, step: Step, candidate: Candidate) -> list[Step]:
        """A guard cannot stop the kernel, so that reads a safe copy, and a flag tells the host."""
        steps, forms = [], dict(step.inputs)
        for node in candidate.group.nodes:
            if not (guard := node.guard) or 0 in self.graph.specs[guard.values[0]].dims:
                continue
            name = candidate.group.checked(guard)
            check = self._guard(node.name, name, guard.bounds, candidate)
            safe, flag = ((name, f"{role} for {node.index}") for role in ("safe", "flag"))
            scratch = {safe: self._buffer(check.inputs[0]), flag: Buffer((1,), "int32")}
            inputs, forms[name] = ((name, forms[name]),), safe[1]
            steps.append(replace(check, inputs=inputs, outputs=(safe, flag), scratch=scratch))
            tell = ExternalKernel([name], "cuda_flag", _outside(node.name, guard.bounds).encode())
            steps.append(Step(check.symbol + "_flag", tell, (flag,), ()))
        return [*steps, replace(step, inputs=tuple(forms.items()))]

    def _masked(self, step: Step, kernel: precision.MaskedKernel) -> list[Step]:
        def narrow(port: Port) -> Step:
            shape, broadcast = self._buffer(port).shape, kernel.masks[port[0]]
            recipe = shape, kernel.dtype, broadcast
            cast = TirKernel([port[0]], lambda: self.target.schedule(precision.mask(*recipe)))
            symbols = sizes.ordered(sizes.symbols_in([*shape, *broadcast]))
            symbol = f"k{digest(self._base, str(recipe), _ranges(symbols))}{CAST}"
            copy = port[0], f"{kernel.dtype} mask {broadcast}"
            scratch = {copy: Buffer(broadcast, kernel.dtype)}
            return Step(symbol, cast, (port,), (copy,), scratch, symbols, shared=True)

        casts = {port: narrow(port) for port in step.inputs if port[0] in kernel.masks}
        inputs = tuple(casts[port].outputs[0] if port in casts else port for port in step.inputs)
        return [*casts.values(), replace(step, inputs=inputs)]

    def _stacked(self, step: Step, kernel: StackedKernel) -> list[Step]:
        stack, forms = (kernel.rows[0], "stacked"), dict(step.outputs)
        buffer = Buffer((len(kernel.rows), kernel.pitch), self._buffer(step.outputs[0]).dtype)
        views = [
            Step("", View(), (stack,), ((name, forms[name]),), offset=row * kernel.pitch)
            for row, name in enumerate(kernel.rows)
        ]
        return [replace(step, outputs=(stack,), scratch={stack: buffer}), *views]

    def _buffer(self, port: Port) -> Buffer:
        spec = stored(self.graph.specs[port[0]], port[1])
        return Buffer(spec.dims, spec.dtype)

    def _checks(self, port: Port, bounds: Bounds) -> list[Step]:
        buffer = self._buffer(port)
        symbols = sizes.ordered(sizes.symbols_in(buffer.shape))
        recipe = buffer.shape, buffer.dtype, bounds, symbols
        symbol = f"k{digest(self._base, str(buffer), str(bounds), _ranges(symbols))}"
        if self.target.asynchronous:  # the call goes on, and the host reads the flags at its end
            kernel = TirKernel([port[0]], lambda: self.target.schedule(guards.flagged(*recipe)))
            flags = port[0], "flags"
            scratch = {flags: Buffer((guards.flag_count(buffer.shape),), "int32")}
            tell = Step(f"{symbol}_flag", ExternalKernel([port[0]], "cuda_flag", b""), (flags,), ())
            return [Step(symbol, kernel, (port,), (flags,), scratch, symbols), tell]
        kernel = TirKernel([port[0]], functools.partial(guards.within, *recipe), aligned=False)
        step = Step(symbol, kernel, (port,), (), symbols=symbols, guards=True)
        return [replace(step, elementwise=not bounds.least_deviation and self._elementwise(step))]

    def _guards(self, candidate: Candidate) -> Iterable[Step]:
        for node in candidate.group.nodes:
            if guard := node.guard:
                yield self._guard(
                    node.name, candidate.group.checked(guard), guard.bounds, candidate
                )

    def _guard(self, node: str, value: str, bounds: tuple[int, ...], candidate: Candidate) -> Step:
        spec, form = self.graph.specs[value], candidate.variant.layout(value)
        shape = stored(spec, form).dims
        message = _outside(node, bounds)
        kernel = TirKernel([value], lambda: self.target.guard(shape, spec.dtype, bounds, message))
        symbol = f"k{digest(self._base, str(shape), spec.dtype, message)}"
        symbols = sizes.ordered(sizes.symbols_in([*shape, *bounds]))
        return Step(symbol, kernel, ((value, form),), (), symbols=symbols)

    def _conversion(self, conversion: Conversion) -> Any:
        spec = self.graph.specs[conversion.value]
        old, new = Form(conversion.source), Form(conversion.layout)
        source = result = te.placeholder(in_tir(stored(spec, old).dims), stored(spec, old).dtype)
        if old.layout != new.layout:
            before, after = (layout.axes(form.layout, len(spec.dims)) for form in (old, new))
            result = topi.transpose(source, [before.index(axis) for axis in after])
        if old.dtype != new.dtype:
            result = precision.converted(result, old.dtype, new.dtype)
        result = topi.identity(source) if old == new else result
        variables = [symbol.variable for symbol in self.symbols(conversion)]
        return self.target.schedule(te.create_prim_func([*variables, source, result]))


def _counting(step: Step, kernel: TirKernel) -> tuple[Step, Step]:
    """The step that finds the size of another's outputs, and that other."""
    assert kernel.count
    (found,), known = step.finds, tuple(each for each in step.symbols if each not in step.finds)
    notes = {(f"{found}/notes", ""): Buffer((kernel.notes,), "int64")} if kernel.notes else {}
    edges, most = (step.inputs, tuple(notes), notes), int(min(found.high, 2**31 - 1))
    counter = replace(kernel, build=kernel.count)
    first = Step(f"{step.symbol}_count", counter, *edges, known, step.finds, most)
    kernel = replace(kernel, arguments=[*kernel.arguments, *(name for name, _ in notes)])
    return first, replace(step, kernel=kernel, inputs=(*step.inputs, *notes), finds=frozenset())


def _serial(build: Callable[[], Any]) -> Any:
    def plain(loop: Any) -> Any:
        if loop.kind != tirx.ForKind.PARALLEL:
            return loop
        return tirx.For(loop.loop_var, loop.min, loop.extent, tirx.ForKind.SERIAL, loop.body)

    return tvm_ffi.structural_map(build(), (tirx.For, plain))


def _check_kernel(kernel: object, candidate: Candidate) -> None:
    if not isinstance(kernel, Kernel):
        raise TypeError(f"lower gave {kernel!r}, not a TirKernel, a CKernel or a PythonKernel")
    for item in getattr(kernel, "arguments", ()):
        if not isinstance(item, Weight) and item not in candidate.group.inputs:
            raise TypeError(f"its argument {item!r} is no input of the group. Use match.argument")
    for name, form in (*candidate.inputs, *candidate.outputs):
        dtype = candidate.group.graph.specs[name].dtype
        if Form(form).dtype and dtype != "float32":
            raise TypeError(f"only float32 has the form {form!r}, and {name!r} is {dtype}")


def _ranges(symbols: Iterable[Symbol]) -> list[Any]:
    """All that a schedule may depend on."""
    return [(symbol.low, symbol.high, str(symbol.ceilings), symbol.points) for symbol in symbols]


def _outside(node: str, bounds: tuple[int, ...]) -> str:
    return f"An index at node {node!r} is outside its table of {list(bounds)} entries."
