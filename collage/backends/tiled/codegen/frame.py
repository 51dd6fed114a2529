"""A kernel's arguments, and the elementwise work that is fused around its own."""

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tvm import tirx

from collage.backends.api import Argument, Bounds, Narrow, Refusal, Variant
from collage.backends.shared import expressions
from collage.backends.shared.expressions import ANCHOR, Term
from collage.backends.shared.numbers import Expr, cast, lanes_of, splat
from collage.backends.tiled.codegen.functions import FUNCTIONS
from collage.backends.tiled.codegen.microkernel import Microkernel
from collage.backends.tiled.codegen.writer import Pointer, Writer, index, unravel
from collage.graph import layout
from collage.graph.form import stored
from collage.graph.graph import Var, dtype_of, op_name, shape_of
from collage.graph.group import Group
from collage.graph.sizes import Size, Symbol, bounds, expected_top, surely
from collage.runtime.packing import Weight
from collage.runtime.sizes import MOST_FOUND_ELEMENTS

NOTES = "collage/notes"
"""As an argument, those of a `TirKernel` that counts."""


@dataclass(frozen=True)
class Sink:
    """Takes a kernel's results in place of its output, or as well."""

    take: Callable[[Expr, Expr, Expr], None]
    """Of a row, a column and a vector."""
    stores: bool = False


class KernelWriter(Writer):
    """A writer that knows where each argument and output is."""

    def __init__(
        self,
        types: Mapping[Argument, tuple[Sequence[int], str]],
        symbols: Sequence[Symbol],
        roomy: Sequence[str] = (),
    ) -> None:
        super().__init__(symbols)
        self.rooms: dict[Argument, Expr] = {name: self.number() for name in roomy}
        """As `Variant.roomy` describes them."""
        self._pointers = {key: self.argument(*kind) for key, kind in types.items()}
        self.sinks: Mapping[str, Sink] = {}
        self.doubt = self.register(index(0))
        """Any thread sets it to 1, to have the call take the plain path."""

    def plugged(
        self, places: Mapping[Any, Pointer] | None = None, sinks: Mapping[str, Sink] | None = None
    ) -> "KernelWriter":
        """For a part of the same kernel, whose sources or results are elsewhere."""
        part = copy.copy(self)
        part._pointers = {**self._pointers, **(places or {})}
        part.sinks = {**self.sinks, **(sinks or {})}
        return part

    def __getitem__(self, key: Argument) -> Pointer:
        return self._pointers[key]

    def __contains__(self, key: Argument) -> bool:
        return key in self._pointers

    def room(self, key: Argument, rows: Expr) -> Expr:
        """How many rows there are in the memory of each matrix of a value that has these."""
        return tirx.max(self.rooms[key], index(rows)) if key in self.rooms else rows

    def stores(self, name: str) -> bool:
        return name not in self.sinks or self.sinks[name].stores

    def require(self, condition: Expr) -> None:
        """A guard, for a variant that `guards`."""
        with self.when(tirx.Not(condition)):
            self.doubt.set(index(1))


@dataclass(frozen=True)
class Recipe:
    """A variant's settings: what its kernel reads, and how to write its statements."""

    frame: "Frame"
    arguments: Sequence[Argument]
    write: Callable[[KernelWriter], None]
    forms: Mapping[str, str]
    """Of the group's inputs and outputs. Loads and stores convert those that are narrow."""
    microkernel: Microkernel | None = None
    """That of its product, if it has one in several formats."""
    sums_in_output: bool = False
    """Whether the output holds partial sums, which must not be rounded."""
    roomy: tuple[str, ...] = ()
    guards: bool = False
    count: Callable[[KernelWriter], Expr] | None = None
    """If the group finds a size: writes the kernel that runs first, and gives that size."""
    notes: Size = 0

    @property
    def needs(self) -> frozenset[str]:
        return self.microkernel.needs if self.microkernel else frozenset()

    def _writer(self, outputs: Sequence[str], symbols: Sequence[Symbol]) -> KernelWriter:
        types: dict[Argument, tuple[Sequence[Any], str]] = {}
        for key in (*self.arguments, *[NOTES] * bool(self.notes), *outputs):
            if key == NOTES:
                types[key] = (self.notes,), "int64"
            elif isinstance(key, str):
                spec = stored(self.frame.group.graph.specs[key], self.forms[key])
                types[key] = spec.dims, spec.dtype
            else:
                types[key] = key.shape, key.dtype
        return KernelWriter(types, symbols, self.roomy)

    def build_count(self) -> Any:
        assert self.count
        group = self.frame.group
        kernel = self._writer((), [s for s in group.symbols if s not in group.nodes[0].finds])
        kernel.give(self.count(kernel))
        return kernel.finish()

    def build(self) -> Any:
        group = self.frame.group
        kernel, count = self._writer(group.outputs, group.symbols), math.prod(self.frame.shape)
        # A real branch ends the scope of the scratch memory, which a return would leak.
        with kernel.when((surely(1, count) and not self.guards) or index(count) > 0):
            self.write(kernel)
        if self.guards:
            kernel.give(kernel.doubt.get())
        function = kernel.finish(self.microkernel.llvm if self.microkernel else "")
        return function.with_attr("collage.needs", sorted(self.needs)) if self.needs else function


class Frame:
    """A group whose result is computed with its axes in the order of `form`."""

    def __init__(
        self,
        group: Group,
        form: str = layout.PLAIN,
        plain: Sequence[str] = (),
        integers: Sequence[Argument] = (),
    ) -> None:
        self.group, self.form = group, form
        values = (*group.inputs, *group.outputs)
        for spec in map(group.graph.specs.__getitem__, values):
            is_mask = spec.dtype == "bool" and spec.name not in group.outputs
            if spec.dtype != "float32" and not is_mask and spec.name not in integers:
                raise Refusal(f"it works on float32, not {spec.dtype}")
            if not bounds(count := math.prod(spec.dims))[1]:
                raise Refusal("it takes no tensor that is empty")
            if expected_top(count) > MOST_FOUND_ELEMENTS:  # and the executor refuses such a call
                raise Refusal("it takes no tensor that can have 2^31 elements")
        self.output = group.outputs[-1]
        self.result = group.graph.variables[self.output]
        self.shape = shape_of(self.result)
        self.layouts = {
            n: layout.PLAIN if n in plain else group.graph.layout(n, form) for n in values
        }

    def find(self, *operators: str) -> tuple[Var, Any]:
        """The first binding of one of these operators."""
        return next(pair for pair in self.group.bindings.items() if op_name(pair[1]) in operators)

    def operand(self, value: Var) -> Argument:
        if (argument := self.group.argument(value)) is None:
            raise Refusal("its operand is computed inside the group")
        if dtype_of(value) != "float32":
            raise Refusal(f"it works on float32, not {dtype_of(value)}")
        return argument

    def weight(self, value: Var) -> Weight:
        if not isinstance(argument := self.operand(value), Weight):
            raise Refusal("its weights are not constant, so they cannot be packed ahead")
        return argument

    def strides(self, argument: Argument, shape: Sequence[int]) -> tuple[int, ...]:
        form = self.layouts[argument] if isinstance(argument, str) else layout.PLAIN
        return layout.strides(shape, form)

    def read(self, value: Var, known: Mapping[Var, Term], rows: bool = False) -> Term:
        return expressions.read(self.group, value, known, rows)

    def written(self, known: Mapping[Var, Term], rows: bool = False) -> Term:
        """What is stored in the output."""
        return self.read(self.result, known, rows)

    def epilogue(self, anchor: Var) -> "Epilogue":
        """All that the group does to `anchor` on the way to its result."""
        if len(self.group.outputs) > 1:
            raise Refusal("it has several outputs")
        if shape_of(anchor) != self.shape:
            raise Refusal("what follows it has another shape")
        return Epilogue(self, self.written({anchor: ANCHOR}), self.shape)

    def variant(
        self,
        name: str,
        arguments: Sequence[Argument],
        write: Callable[[KernelWriter], None],
        microkernel: Microkernel | None = None,
        sums_in_output: bool = False,
        roomy: tuple[str, ...] = (),
        narrow: Narrow | None = None,
        guards: bool = False,
        assumes: Mapping[str, Bounds] | None = None,
    ) -> Variant:
        distinct, forms = list(dict.fromkeys(arguments)), self.layouts
        recipe = Recipe(self, distinct, write, forms, microkernel, sums_in_output, roomy, guards)
        variant = Variant(name, forms, recipe, recipe.needs, narrow, roomy)
        return replace(variant, guards=guards, assumes=assumes or {})


@dataclass(frozen=True)
class Epilogue:
    """A term over a tensor seen as rows and columns, the columns being its innermost axis."""

    frame: Frame
    root: Term
    shape: tuple[int, ...]
    width: Any = 0
    """The length of a row, if not that of the innermost axis."""

    @property
    def columns(self) -> Any:
        return self.width or (layout.physical(self.shape, self.frame.form) or (1,))[-1]

    @property
    def arguments(self) -> list[Argument]:
        return [term.argument for term in self.root.walk() if term.argument is not None]

    @property
    def is_long(self) -> bool:
        """Whether it has a polynomial, each step of which waits for the last."""
        return any(term.op in ("erf", "exp", "sigmoid", "tanh") for term in self.root.walk())

    def store(self, k: KernelWriter, row: Expr, column: Expr, anchor: Expr) -> None:
        """Finish a vector of the anchor's values, and write it to the group's output."""
        value = self.evaluate(k, self.root, row, column, lanes_of(anchor), {ANCHOR: k.let(anchor)})
        self.put(k, row, column, value)

    def put(self, k: KernelWriter, row: Expr, column: Expr, value: Expr) -> None:
        if sink := k.sinks.get(self.frame.output):
            sink.take(row, column, value)
        if k.stores(self.frame.output):
            k.store(k[self.frame.output] + (row * self.columns + column), value)

    def prefetch(self, k: KernelWriter, row: Expr, column: Expr) -> None:
        """Start loading the lines of the output, and of operands as large, that `store` touches."""
        whole = [(math.prod(self.shape) // self.columns, self.columns), (self.columns, 1)]
        large = [t.argument for t in self.root.walk() if t.argument and self.steps(t) == whole]
        for key in (*large, self.frame.output) if k.stores(self.frame.output) else large:
            k.prefetch(k[key] + (row * self.columns + column))

    def evaluate(
        self,
        k: KernelWriter,
        root: Term,
        row: Expr,
        column: Expr,
        lanes: int,
        known: dict[Term, Expr],
    ) -> Expr:
        """`lanes` values of `root` from a column on. Its operands' values are added to `known`."""
        for term in list(root.walk(stop=known.__contains__)):
            if term in known:
                continue
            if term.op == "constant":
                known[term] = splat(term.value, lanes)
            elif term.op == "size":
                known[term] = splat(cast("float32", index(math.prod(term.shape))), lanes)
            elif term.argument is not None:
                *outer, (_, step) = self.steps(term)
                position = unravel(row, [extent for extent, _ in outer])
                offset = sum(
                    at * stride for at, (_, stride) in zip(position, outer, strict=True) if stride
                )
                pointer = k[term.argument] + (offset + (column * step if step else 0))
                known[term] = k.let(pointer.load(lanes, step))
            else:
                known[term] = k.let(FUNCTIONS[term.op](k, *map(known.__getitem__, term.operands)))
        return known[root]

    def steps(self, load: Term) -> list[tuple[int, int]]:
        """A load's extent and stride along the rows, merged where they can be, then the columns."""
        assert load.argument is not None
        own = self.frame.strides(load.argument, load.shape)
        strides = [0] * (len(self.shape) - len(own))
        strides += [
            stride if size != 1 else 0 for size, stride in zip(load.shape, own, strict=True)
        ]
        axes = [(self.shape[a], strides[a]) for a in layout.axes(self.frame.form, len(self.shape))]
        if self.width:
            return [(self.width, int(any(strides)))]
        merged: list[tuple[int, int]] = []
        for extent, stride in (axis for axis in axes[:-1] if axis[0] != 1):
            if merged and merged[-1][1] == extent * stride:
                extent *= merged.pop()[0]
            merged.append((extent, stride))
        return [*merged, axes[-1] if axes else (1, 0)]
