"""Attention within each of a packed batch's sequences, whose lengths differ.

A vector runs along the queries. So the keys and the values are read where they lie, there are just
as many steps as a sequence has tokens, and the softmax needs no sums across a vector.
"""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from tvm import tirx

from collage.backends.api import Family, Match, Refusal, Variant
from collage.backends.shared.numbers import Expr, cast, lanes_of, splat
from collage.backends.tiled.codegen import strided
from collage.backends.tiled.codegen.frame import Frame, KernelWriter
from collage.backends.tiled.codegen.functions import maximum, power_of_two
from collage.backends.tiled.codegen.reductions import folded
from collage.backends.tiled.codegen.strided import Strided
from collage.backends.tiled.codegen.tile import Accumulators, Tile
from collage.backends.tiled.codegen.writer import Pointer, ceil_div, index, least, unravel
from collage.backends.tiled.offering import in_float32
from collage.graph.graph import Graph, Node
from collage.graph.group import Group
from collage.graph.model import attributes
from collage.graph.operators import operator
from collage.graph.sizes import bounds
from collage.targets.cpu.target import CpuTarget

_OPERATOR = "collage.PackedAttention"
_LOG2_E = 1 / math.log(2)  # the scores are kept as powers of two


def _matches(graph: Graph) -> Iterator[Match]:
    """With the reshapes and transposes that only it uses, and alone."""

    def is_private(name: str, node: Node) -> bool:
        alone = len(graph.consumers[name]) == 1 and name not in graph.results
        return alone and node.ops in (("relax.reshape",), ("relax.permute_dims",))

    for node in (node for node in graph.nodes if operator(node.source) == _OPERATOR):
        before, after, last = [], [], node
        for name in node.source.input[:3]:
            while name in graph.producers and is_private(
                name, maker := graph.nodes[graph.producers[name]]
            ):
                before.append(maker.index)
                name = maker.inputs[0]
        while (readers := graph.consumers[name := last.outputs[0]]) and is_private(
            name, graph.nodes[readers[0]]
        ):
            after.append((last := graph.nodes[readers[0]]).index)
        for own in dict.fromkeys([(*before, *after), ()]):
            yield Match(Group(graph, tuple(sorted({*own, node.index}))), "packed_attention")


def _variants(match: Match, cpu: CpuTarget) -> Iterator[Variant]:
    group, variables = match.group, match.group.graph.variables
    source = next(node.source for node in group.nodes if operator(node.source) == _OPERATOR)
    names = [*source.input, "", ""]
    frame = Frame(group, integers=[names[3], names[5]])
    query, key, value = (strided.source(frame, variables[name]) for name in names[:3])
    result = strided.destination(frame, variables[source.output[0]])
    if value.shape[-1] > 1 and (value.strides[-1], result.strides[-1]) != (1, 1):
        raise Refusal("a head's values or results are not side by side in memory")
    bias = None
    if names[4]:
        shape = group.graph.model.spec(names[4]).dims
        bias = Strided(group.graph.argument(names[4]), shape, frame.strides(names[4], shape))
    wide = min(cpu.registers // 8, ceil_div(value.shape[-1], cpu.lanes))
    mixing = Tile(min((cpu.registers - 1) // wide - 1, 8), wide, cpu.lanes)
    settings, vectors = attributes(source), cpu.registers // 8
    if not settings["packed"]:
        vectors = min(vectors, ceil_div(int(min(bounds(query.shape[-2])[1], 1 << 20)), cpu.lanes))
    kernel = _Kernel(
        query,
        key,
        value,
        result,
        bias,
        names[3],
        names[5],
        Tile(4, vectors, cpu.lanes),
        mixing,
        group.graph.specs[names[3]].dims[0] - 1,
        **settings,
    )
    arguments = [view.argument for view in (query, key, value, bias) if view]
    yield frame.variant(
        str(kernel.tile), [*arguments, *filter(None, names[3:6:2])], kernel.write, guards=True
    )


@dataclass(frozen=True)
class _Kernel:
    query: Strided
    key: Strided
    value: Strided
    result: Strided
    bias: Strided | None
    offsets: str
    positions: str
    tile: Tile
    """Of keys by queries."""
    mixing: Tile
    batch: Expr
    longest: float
    """The most tokens that a sequence can have."""
    scale: float
    floor: float
    packed: int

    def write(self, k: KernelWriter) -> None:
        batch, heads = self.batch, self.key.shape[1]
        # A head is shared out only if there are too few to keep the threads level.
        threads = k.threads()
        parts = k.let(least(ceil_div(4 * threads, tirx.max(index(batch * heads), 1)), threads))
        with k.parallel(batch * heads * parts) as task:
            item, head, part = map(k.let, unravel(task, (batch, heads, parts)))
            start, end = (
                k.let(cast("int32", (k[self.offsets] + (item + n)).raw())) for n in (0, 1)
            )
            keys, width = k.let(end - start), self.tile.columns
            queries, first = (keys, start) if self.packed else (index(self.query.shape[-2]), 0)

            def at(view: Strided, item: Expr, axis: int, row: Expr) -> Pointer:
                steps = view.strides
                return k.pin(
                    k[view.argument] + (item * steps[0] + head * steps[1] + row * steps[axis])
                )

            own = 0 if self.packed else item
            query, result = (at(view, own, 2, first) for view in (self.query, self.result))
            key, value = at(self.key, 0, 3, start), at(self.value, 0, 2, start)
            memory = k.scratch((self.query.shape[-1] + 1 + keys + self.tile.rows) * width)
            panel, factors = k.pin(memory), k.pin(memory + self.query.shape[-1] * width)
            scores = k.pin(factors + width)
            with k.loop(ceil_div(ceil_div(queries, width) - part, parts)) as step:
                row = k.let((step * parts + part) * width)
                count = k.let(tirx.min(queries - row, width))
                self._pack(k, query + row * self.query.strides[2], count, panel)
                vectors = k.let(ceil_div(count, self.tile.lanes))
                for each in range(1, self.tile.vectors + 1):
                    with k.when(tirx.EQ(vectors, index(each))):
                        peaks = self._score(k, key, keys, panel, scores, each)
                        if self.bias:
                            self._add_bias(k, item, head, start, keys, first + row, count, scores)
                            peaks = self._peaks(k, scores, keys, each)
                        self._normalize(k, scores, keys, peaks, factors)
                self._mix(
                    k, scores, factors, value, keys, result + row * self.result.strides[2], count
                )

    def _pack(self, k: KernelWriter, query: Pointer, count: Expr, panel: Pointer) -> None:
        """Transposed and scaled. The last query fills up the last vector."""
        (down, across), depth, lanes = self.query.strides[2:], self.query.shape[-1], self.tile.lanes
        blocks, factor = depth // lanes if across == 1 else 0, self.scale * _LOG2_E
        with k.loop(ceil_div(count, lanes)) as vector:
            into = k.pin(panel + vector * lanes)

            def row(lane: Expr) -> Pointer:
                return query + tirx.min(vector * lanes + lane, count - 1) * down

            with k.when(blocks > 0), k.loop(blocks) as block:
                square = [
                    k.let((row(at) + block * lanes).load(lanes) * factor)
                    for at in range(lanes * (blocks > 0))
                ]
                for at, column in enumerate(strided.transpose(k, square) if blocks else ()):
                    k.store(into + (block * lanes + at) * self.tile.columns, column)
            with (
                k.when(depth > blocks * lanes),
                k.loop(depth - blocks * lanes) as rest,
                k.loop(lanes) as lane,
            ):
                at = blocks * lanes + rest
                k.store(
                    into + (at * self.tile.columns + lane),
                    (row(lane) + at * across).load() * factor,
                )

    def _score(
        self,
        k: KernelWriter,
        key: Pointer,
        keys: Expr,
        panel: Pointer,
        scores: Pointer,
        vectors: int,
    ) -> list[Expr]:
        """Gives each query's greatest. The last key fills up the last tile."""
        tile, (step, down) = self.tile, self.key.strides[2:]
        height = min(tile.rows * tile.vectors // vectors, 8)
        peaks = [k.register(splat(-math.inf, tile.lanes)) for _ in range(vectors)]
        with k.loop(ceil_div(keys, height)) as block:
            rows = [k.let(tirx.min(block * height + at, keys - 1)) for at in range(height)]
            sums = Accumulators(k, tile, height, vectors * tile.lanes)
            sums.multiply(
                [k.pin(key + row * down) for row in rows],
                panel,
                self.key.shape[2],
                tile.columns,
                step,
            )

            def finish(row: int, column: int, vector: Expr) -> None:
                k.store(scores + (rows[row] * tile.columns + column), vector)
                peak = peaks[column // tile.lanes]
                peak.set(maximum(vector, peak.get()))

            sums.drain(finish)
        return [peak.get() for peak in peaks]

    def _add_bias(
        self,
        k: KernelWriter,
        item: Expr,
        head: Expr,
        start: Expr,
        keys: Expr,
        first: Expr,
        count: Expr,
        scores: Pointer,
    ) -> None:
        assert self.bias
        steps = [
            step if size != 1 else 0
            for size, step in zip(self.bias.shape, self.bias.strides, strict=True)
        ]
        matrix = k.pin(k[self.bias.argument] + (item * steps[0] + head * steps[1]))

        def position(token: Expr) -> Expr:
            return cast("int32", (k[self.positions] + token).raw())

        def of_query(at: Expr) -> Expr:
            return position(first + at) if self.packed else index(first + at)

        lowest = k.let(of_query(0))
        in_a_row = k.let(cast("int32", tirx.EQ(of_query(count - 1) - lowest, count - 1)))
        with k.loop(keys) as key:
            line, row = (
                k.pin(scores + key * self.tile.columns),
                k.pin(matrix + position(start + key) * steps[2]),
            )

            def add(at: Expr, bias: Expr) -> None:
                k.store(line + at, bias * _LOG2_E + (line + at).load(lanes_of(bias)))

            with k.when(in_a_row > 0):
                k.tiles(
                    count,
                    self.tile.lanes,
                    lambda at, n: add(at, (row + (lowest + at) * steps[3]).load(n, steps[3])),
                )
            with k.when(in_a_row < 1), k.loop(count) as at:
                add(at, (row + of_query(at) * steps[3]).load())

    def _peaks(self, k: KernelWriter, scores: Pointer, keys: Expr, vectors: int) -> list[Expr]:
        lanes = self.tile.lanes
        peaks = [k.register(splat(-math.inf, lanes)) for _ in range(vectors)]
        with k.loop(keys) as key:
            for at, peak in enumerate(peaks):
                peak.set(
                    maximum(
                        k.let((scores + (key * self.tile.columns + at * lanes)).load(lanes)),
                        peak.get(),
                    )
                )
        return [peak.get() for peak in peaks]

    def _normalize(
        self, k: KernelWriter, scores: Pointer, keys: Expr, peaks: list[Expr], factors: Pointer
    ) -> None:
        """Leaves powers in the scores' place, and one over each query's sum as its factor."""
        lanes = self.tile.lanes
        totals = [k.register(splat(0, lanes)) for _ in peaks]
        with k.loop(keys) as key:
            for at, (peak, total) in enumerate(zip(peaks, totals, strict=True)):
                place = scores + (key * self.tile.columns + at * lanes)
                k.store(place, power := k.let(power_of_two(k, k.let(place.load(lanes) - peak))))
                total.set(total.get() + power)
        (no, yes), doubts = (splat(each, lanes) for each in (0, 1)), []
        for at, (peak, total) in enumerate(zip(peaks, totals, strict=True)):
            k.store(factors + at * lanes, yes / total.get())
            seen = tirx.Select(peak > splat(self.floor * _LOG2_E, lanes), no, yes)
            doubts.append(tirx.Select(total.get() > no, seen, yes))
        k.require(folded(k, maximum, k.let(sum(doubts[1:], doubts[0]))) < 1.0)

    def _mix(
        self,
        k: KernelWriter,
        scores: Pointer,
        factors: Pointer,
        value: Pointer,
        keys: Expr,
        result: Pointer,
        count: Expr,
    ) -> None:
        tile, most = self.mixing, self.longest

        def one(column: Expr, columns: int, row: Expr, height: int) -> None:
            sums, left = Accumulators(k, tile, height, columns, padded=False), k.pin(scores + row)
            rows = [left + at for at in range(height)]
            sums.multiply(
                rows, value + column, keys, self.value.strides[2], self.tile.columns, most=most
            )

            def finish(r: int, c: int, vector: Expr) -> None:
                factor = (factors + (row + r)).load(lanes_of(vector), 0)
                k.store(result + ((row + r) * self.result.strides[2] + column + c), vector * factor)

            sums.drain(finish)

        k.tiles(
            self.value.shape[-1],
            tile.columns,
            lambda c, n: k.tiles(count, tile.rows, functools.partial(one, c, n)),
        )


FAMILY = Family(in_float32(_variants), matches=_matches)
