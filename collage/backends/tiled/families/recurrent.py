"""`LSTM` and `GRU`. One product serves the inputs of all steps, and then the steps run in turn.

In a step, a tile holds every gate of one vector of units, so the gates' arithmetic is done on the
sums while they are in registers.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from tvm import tirx

from collage.backends.api import Argument, Family, Match, Refusal, Variant
from collage.backends.shared.numbers import Expr, splat
from collage.backends.tiled.codegen.frame import Frame, KernelWriter
from collage.backends.tiled.codegen.functions import FUNCTIONS
from collage.backends.tiled.codegen.product import Product, TileWork, products
from collage.backends.tiled.codegen.tile import Accumulators, Tile, panels
from collage.backends.tiled.codegen.writer import Pointer, index, mod, round_up
from collage.backends.tiled.offering import in_float32
from collage.graph.graph import Graph
from collage.graph.group import Group
from collage.graph.model import attributes
from collage.graph.operators import operator
from collage.graph.operators.recurrent import unusual
from collage.graph.site import Site
from collage.graph.sizes import bounds, surely
from collage.runtime.packing import Weight
from collage.targets.cpu.target import CpuTarget

_TOO_LONG = "A length in a recurrent layer's sequence_lens is negative, or beyond its input."


def matches(graph: Graph) -> Iterator[Match]:
    for node in graph.nodes:
        if operator(node.source) in ("GRU", "LSTM"):
            yield Match(Group(graph, (node.index,)), "recurrent")


def variants(match: Match, cpu: CpuTarget) -> Iterator[Variant]:
    group = match.group
    graph, node = group.graph, group.nodes[0]
    settings = attributes(node.source)
    if any(graph.specs[name].opaque for name in (*group.inputs, *group.outputs)):
        raise Refusal("its shapes are not known")
    if why := unusual(Site(node.source, graph.model)):
        raise Refusal(why)
    x, w, r, b, lengths, *initial = [*node.source.input, *[""] * 7][:7]
    frame, (steps, batch, depth) = Frame(group, integers=[lengths]), graph.model.spec(x).dims
    (ways, _, size), gates = graph.constants[r].shape, 4 if node.op == "LSTM" else 3
    shapes = [graph.model.spec(name).dims for name in initial if name]
    if not isinstance(depth, int):
        raise Refusal("the width of its input varies")
    if lengths and graph.model.spec(lengths).dims != (batch,):
        raise Refusal("its lengths may not fit its batch")
    if (known := graph.model.sized.get(lengths)) is not None:
        if set(known.flat) != {steps}:
            raise Refusal("its lengths are other sizes than its input's")
        lengths = ""
    if set(shapes) - {(ways, batch, size)}:
        raise Refusal("its first state may not fit its batch")
    width, lanes = round_up(size, cpu.lanes), cpu.lanes

    def by_gate(name: str, count: int, *rest: int) -> Weight:
        weight = graph.argument(name)
        assert isinstance(weight, Weight)
        return weight.reshape(ways, count, size, *rest).pad(2, width)

    inward = by_gate(w, gates, depth).reshape(1, ways * gates * width, depth).transpose(0, 2, 1)
    product = products(1, steps * batch, depth, ways * gates * width, cpu, 4 * depth, 1)[0]
    apart = node.op == "GRU" and not settings.get("linear_before_reset")
    recurrent = [
        by_gate(r, gates, size)
        .take(1, own)
        .reshape(ways, len(own), width // lanes, lanes, size)
        .transpose(0, 2, 4, 1, 3)
        for own in ([range(2), range(2, 3)] if apart else [range(gates)])
    ]
    weights = panels(inward, product.tile), recurrent, by_gate(b, 2 * gates) if b else None
    backwards = [settings.get("direction") == b"reverse", True][:ways]
    states = [name and graph.argument(name) for name in initial[: gates - 2]]
    ends = lengths and graph.argument(lengths)
    results = [name if name in group.outputs else "" for name in [*node.source.output, "", ""][:3]]
    arguments = [
        graph.argument(x),
        weights[0],
        *recurrent,
        *filter(None, [weights[2], *states, ends]),
    ]
    height = int(min(cpu.registers // 8, bounds(batch)[1]))
    shape = _Shape(steps, batch, size, width, gates, backwards, Tile(height, gates, lanes))
    for shared in (False, True)[: min(cpu.threads, 2)]:
        kernel = _Kernel(shape, product, arguments[0], *weights, states, ends, results, shared)
        yield frame.variant(
            "on all threads" if shared else "on one thread", arguments, kernel.write
        )


@dataclass(frozen=True)
class _Shape:
    steps: Expr
    batch: Expr
    size: int
    width: int
    """The units, in whole vectors."""
    gates: int
    backwards: Sequence[bool]
    tile: Tile


@dataclass(frozen=True)
class _Kernel:
    shape: _Shape
    product: Product
    source: Argument
    inward: Weight
    recurrent: Sequence[Weight]
    """For each pass of a step: directions, vectors of units, depth, gates and lanes."""
    bias: Weight | None
    states: Sequence[Argument]
    lengths: Argument
    """Empty if each sequence takes every step."""
    results: Sequence[str]
    shared: bool

    def write(self, k: KernelWriter) -> None:
        shape, ways = self.shape, len(self.shape.backwards)
        if self.lengths:
            with k.loop(shape.batch) as row:
                length = self._length(k, row)
                k.check(tirx.all(length >= 0, length <= index(shape.steps)), _TOO_LONG)
        plane, projected = shape.batch * shape.width, self._project(k)
        # Two for the hidden state, then the cell's or the update gate, then the reset state.
        planes = k.scratch(4 * plane)
        for way, backwards in enumerate(shape.backwards):
            k.fill(planes, 4 * plane)
            for at, state in enumerate(self.states):
                if state:
                    self._copy(
                        k, k[state] + way * shape.batch * shape.size, planes + 2 * at * plane, True
                    )
            with k.loop(shape.steps) as step:
                time = k.let(shape.steps - 1 - step if backwards else step)
                before, after = (k.pin(planes + mod(step + n, 2) * plane) for n in range(2))
                given = k.pin(
                    projected + (time * shape.batch * ways + way) * shape.gates * shape.width
                )
                self._step(
                    k, way, time, given, before, after, planes + 2 * plane, planes + 3 * plane
                )
                if self.results[0]:
                    place = (time * ways + way) * shape.batch * shape.size
                    self._copy(k, after, k[self.results[0]] + place, False, time)
            for name, at in zip(self.results[1:], (mod(shape.steps, 2), 2), strict=True):
                if name:
                    self._copy(
                        k, planes + at * plane, k[name] + way * shape.batch * shape.size, False, 0
                    )

    def _length(self, k: KernelWriter, row: Expr) -> Expr:
        return (k[self.lengths] + row).raw() if self.lengths else index(self.shape.steps)

    def _within(self, k: KernelWriter, row: Expr, time: Expr, value: Expr, otherwise: Expr) -> Expr:
        """The value, unless that row's sequence has ended by then."""
        if not self.lengths and surely(1, self.shape.steps):
            return value
        return tirx.Select(index(time) < self._length(k, row), value, otherwise)

    def _copy(
        self, k: KernelWriter, source: Pointer, into: Pointer, inwards: bool, time: Expr = -1
    ) -> None:
        shape = self.shape
        steps = (shape.size, shape.width) if inwards else (shape.width, shape.size)
        with k.loop(shape.batch) as row:
            line, place = k.pin(source + row * steps[0]), k.pin(into + row * steps[1])

            def vector(at: Expr, count: int) -> None:
                value = (line + at).load(count)
                k.store(place + at, self._within(k, row, time, value, splat(0, count)))

            k.vectors(shape.size, shape.tile.lanes, vector)

    def _project(self, k: KernelWriter) -> Pointer:
        product = self.product
        projected = k.scratch(product.rows * product.columns)

        def accumulate(work: TileWork) -> None:
            first = k.pin(k[self.source] + work.row * product.depth)
            product.multiply(work, [first + row * product.depth for row in range(work.sums.rows)])

        def finish(_: Expr, row: Expr, column: Expr, vector: Expr) -> None:
            k.store(projected + (row * product.columns + column), vector)

        product.write(k, k[self.inward], accumulate, finish, k.parallel if self.shared else k.loop)
        return projected

    def _pass(
        self,
        k: KernelWriter,
        number: int,
        way: int,
        left: Pointer,
        finish: Callable[[Expr, Expr, list[Expr]], None],
    ) -> None:
        """`finish(row, column, sums)` gets a vector for each of the pass's gates."""
        shape, weight = self.shape, self.recurrent[number]
        _, vectors, depth, gates, lanes = weight.shape
        with (k.parallel if self.shared else k.loop)(vectors) as vector:
            panel = k[weight] + (way * vectors + vector) * depth * gates * lanes

            def tile(first: Expr, count: int) -> None:
                sums, found = Accumulators(k, shape.tile, count, gates * lanes), list[Expr]()
                sums.multiply(
                    [left + (first + r) * shape.width for r in range(count)],
                    panel,
                    depth,
                    gates * lanes,
                )
                sums.drain(lambda r, c, value: found.append(value))
                for row in range(count):
                    finish(first + row, vector * lanes, found[row * gates : (row + 1) * gates])

            k.tiles(shape.batch, shape.tile.rows, tile)

    def _step(
        self,
        k: KernelWriter,
        way: int,
        time: Expr,
        given: Pointer,
        before: Pointer,
        after: Pointer,
        kept: Pointer,
        reset: Pointer,
    ) -> None:
        shape, lanes = self.shape, self.shape.tile.lanes
        sigmoid, tanh = (functools.partial(_applied, k, name) for name in ("sigmoid", "tanh"))

        def bias(number: int, column: Expr) -> Expr:
            at = (2 * way * shape.gates + number) * shape.width + column
            return (k[self.bias] + at).load(lanes) if self.bias else splat(0, lanes)

        def outer(gate: int, row: Expr, column: Expr) -> Expr:
            at = row * self.product.columns + gate * shape.width + column
            return (given + at).load(lanes) + bias(gate, column)

        def gate(number: int, row: Expr, column: Expr, sums: Expr) -> Expr:
            return outer(number, row, column) + (sums + bias(shape.gates + number, column))

        def lstm(row: Expr, column: Expr, sums: list[Expr]) -> None:
            at = row * shape.width + column
            inward, outward, forget, new = (gate(n, row, column, s) for n, s in enumerate(sums))
            cell = k.let(sigmoid(forget) * (kept + at).load(lanes) + sigmoid(inward) * tanh(new))
            k.store(kept + at, self._within(k, row, time, cell, (kept + at).load(lanes)))
            advance(row, at, sigmoid(outward) * tanh(cell))

        def advance(row: Expr, at: Expr, hidden: Expr) -> None:
            k.store(after + at, self._within(k, row, time, hidden, (before + at).load(lanes)))

        def blend(row: Expr, at: Expr, update: Expr, new: Expr) -> None:
            advance(row, at, update * ((before + at).load(lanes) - new) + new)

        def gru(row: Expr, column: Expr, sums: list[Expr]) -> None:
            at = row * shape.width + column
            update, resetting = (sigmoid(gate(n, row, column, sums[n])) for n in range(2))
            if len(sums) == 3:
                blend(
                    row,
                    at,
                    update,
                    tanh(resetting * (sums[2] + bias(5, column)) + outer(2, row, column)),
                )
            else:
                k.store(kept + at, update)
                k.store(reset + at, resetting * (before + at).load(lanes))

        def after_reset(row: Expr, column: Expr, sums: list[Expr]) -> None:
            at = row * shape.width + column
            blend(row, at, k.let((kept + at).load(lanes)), tanh(gate(2, row, column, sums[0])))

        self._pass(k, 0, way, before, lstm if shape.gates == 4 else gru)
        if len(self.recurrent) > 1:
            self._pass(k, 1, way, reset, after_reset)


def _applied(k: KernelWriter, name: str, x: Expr) -> Expr:
    return k.let(FUNCTIONS[name](k, k.let(x)))


FAMILY = Family(in_float32(variants), matches=matches)
