"""`GroupQueryAttention`, with its rotary embedding and its cache, as `graph.attention` has it.

The queries that share a head of keys are rows of one product. For one token, the keys are read
where they lie, and threads take parts of them. So it is for each of a few, which thus get the very
sums that they would in steps of one. For a prompt the keys are packed, and each block of queries
stops at its last key.
"""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from tvm import tirx

from collage.backends.api import Argument, Family, Match, Refusal, Variant
from collage.backends.shared.numbers import Expr, lanes_of, splat
from collage.backends.shared.rules import finite
from collage.backends.tiled.codegen import dots, strided
from collage.backends.tiled.codegen.frame import Frame, KernelWriter
from collage.backends.tiled.codegen.functions import FUNCTIONS, maximum, weight
from collage.backends.tiled.codegen.reductions import folded
from collage.backends.tiled.codegen.tile import Accumulators, Tile
from collage.backends.tiled.codegen.writer import (
    Pointer,
    ceil_div,
    div,
    index,
    least,
    mod,
    round_up,
    unravel,
)
from collage.backends.tiled.families.appending import copy_rows
from collage.backends.tiled.offering import in_float32
from collage.graph import attention
from collage.graph.attention import Grouped
from collage.graph.graph import Graph
from collage.graph.group import Group
from collage.graph.operators import operator
from collage.graph.sizes import bounds, samples
from collage.targets.cpu.target import CpuTarget

_BLOCK = 24  # rows of scores at a time
_KEYS_A_PART = 48  # fewer are not worth another thread
_KEYS_A_FURTHER_PART, _ENOUGH_TASKS = 256, 64
_FEW_TOKENS = 16
_NO_PEAK = -3e38


def matches(graph: Graph) -> Iterator[Match]:
    for node in graph.nodes:
        if operator(node.source) == attention.OPERATOR and not node.opaque:
            yield Match(Group(graph, (node.index,)), "grouped_query_attention")


def variants(match: Match, cpu: CpuTarget) -> Iterator[Variant]:
    group = match.group
    graph, source = group.graph, group.nodes[0].source
    if source.output[0] not in group.outputs:
        raise Refusal("only its cache is used")
    own, names = Grouped.of(source, graph.model), [*source.input, "", ""][:9]
    names = [
        name if at < 6 or (at > 6 and own.rotary_dims) else "" for at, name in enumerate(names)
    ]
    frame = Frame(group, integers=(*source.input, *source.output))  # and any float16
    operands = [name and graph.argument(name) for name in names]
    pairs = zip(names[3:5], source.output[1:], strict=True)
    kept = [(a, b) for a, b in pairs if a in graph.caches and graph.caches[a].present == b]
    roomy = tuple(name for pair in kept for name in pair)
    vectors = min(cpu.registers // 8, ceil_div(own.depth, cpu.lanes))
    tile = Tile(6, cpu.registers // 8, cpu.lanes)
    mixing = Tile(min((cpu.registers - 1) // vectors - 1, 8), vectors, cpu.lanes)
    kernel = _Kernel(own, operands, tuple(source.output), tile, mixing, cpu.threads)
    # It passes over later keys, where the reference multiplies their values by zero.
    arguments, new = list(filter(None, operands)), finite(group, names[:3])
    yield frame.variant(str(tile), arguments, kernel.write, roomy=roomy, assumes=new)


@dataclass(frozen=True)
class _Caches:
    """The present keys and values, and the turned and scaled queries in the order of their rows."""

    keys: Pointer
    values: Pointer
    rooms: tuple[Expr, Expr]
    queries: Pointer

    def of(self, k: KernelWriter, head: Expr, depth: int) -> list[Pointer]:
        pairs = zip((self.keys, self.values), self.rooms, strict=True)
        return [k.pin(start + head * room * depth) for start, room in pairs]


@dataclass(frozen=True)
class _Kernel:
    own: Grouped
    operands: list[Argument]
    outputs: tuple[str, ...]
    tile: Tile
    mixing: Tile
    threads: int

    @property
    def _each(self) -> int:
        """The heads of queries for each head of keys."""
        return self.own.heads // self.own.kv_heads

    def write(self, k: KernelWriter) -> None:
        own, (fewest, most) = self.own, bounds(self.own.length)
        for name in [name for name in self.outputs[1:] if name not in k]:  # nothing else reads it
            k = k.plugged({name: k.scratch(own.batch * own.kv_heads * own.total * own.depth)})
        rooms = k.let(k.room(self.outputs[1], own.total)), k.let(k.room(self.outputs[2], own.total))
        spare = _BLOCK * self._each * own.depth  # the last block reads on into it
        queries = k.scratch(own.batch * own.length * own.heads * own.depth + spare)
        caches = _Caches(k[self.outputs[1]], k[self.outputs[2]], rooms, queries)
        self._carry_over(k, caches)
        self._append(k, caches)
        if fewest <= _FEW_TOKENS:
            with k.when(most <= _FEW_TOKENS or index(own.length) <= _FEW_TOKENS):
                self._few_tokens(k, caches)
        if most > _FEW_TOKENS:
            with k.when(fewest > _FEW_TOKENS or index(own.length) > _FEW_TOKENS):
                self._prompt(k, caches)

    def _extent(self, k: KernelWriter, item: Expr) -> tuple[Expr, Expr]:
        """Where one of the batch has its new keys, and how many keys it has in all."""
        length = (k[self.operands[5]] + item).raw() + 1
        length = k.let(tirx.max(least(length, index(self.own.total)), 1))
        return k.let(tirx.max(length - index(self.own.length), 0)), length

    def _carry_over(self, k: KernelWriter, caches: _Caches) -> None:
        own, lanes = self.own, self.tile.lanes
        for side, (past, present) in enumerate(
            zip(self.operands[3:5], self.outputs[1:], strict=True)
        ):
            apart = tirx.EQ(k.rooms[present], index(0)) if present in k.rooms else True
            if past:
                with k.when(apart), k.parallel(own.batch * own.kv_heads) as head:
                    source, (start, _) = (
                        k[past] + head * own.past * own.depth,
                        self._extent(k, div(head, own.kv_heads)),
                    )
                    copy_rows(
                        k, source, caches.of(k, head, own.depth)[side], start, own.depth, lanes
                    )
            with k.loop(own.batch * own.kv_heads) as head:
                start, _ = self._extent(k, div(head, own.kv_heads))
                end = caches.of(k, head, own.depth)[side] + (start + own.length) * own.depth
                with k.loop(index(own.past) - start) as row:
                    k.fill(end + row * own.depth, own.depth)

    def _append(self, k: KernelWriter, caches: _Caches) -> None:
        own, depth = self.own, self.own.depth
        widths = [count * depth for count in (own.heads, own.kv_heads, own.kv_heads)]
        with k.parallel(own.batch * own.length) as token:
            item, place = map(k.let, unravel(token, (own.batch, own.length)))
            position = k.let(self._extent(k, item)[0] + place)
            query, key, value = (
                k.pin(k[self.operands[0]] + (token * sum(widths) + sum(widths[:at])))
                if own.packed
                else k.pin(k[self.operands[at]] + token * widths[at])
                for at in range(3)
            )
            with k.loop(own.kv_heads) as shared:
                head = k.let(item * own.kv_heads + shared)
                keys, values = (each + position * depth for each in caches.of(k, head, depth))
                self._turn(k, key + shared * depth, keys, position, 1.0)
                copy_rows(k, value + shared * depth, values, 1, depth, self.tile.lanes)
                with k.loop(self._each) as at:
                    row = caches.queries + ((head * own.length + place) * self._each + at) * depth
                    self._turn(
                        k, query + (shared * self._each + at) * depth, row, position, own.scale
                    )

    def _turn(
        self, k: KernelWriter, x: Pointer, into: Pointer, position: Expr, scale: float
    ) -> None:
        own, half = self.own, self.own.rotary_dims // 2
        x, into = k.pin(x), k.pin(into)

        def pairs(at: Expr, count: int) -> None:
            cosine, sine = (
                k.let((k[table] + (position * half + at)).load(count) * scale)
                for table in self.operands[7:]
            )
            first, gap, step = (2 * at, 1, 2) if own.interleaved else (at, half, 1)
            a, b = (k.let((x + (first + n)).load(count, step)) for n in (0, gap))
            k.store(into + first, a * cosine - b * sine, step)
            k.store(into + (first + gap), b * cosine + a * sine, step)

        def plain(at: Expr, count: int) -> None:
            k.store(into + (own.rotary_dims + at), (x + (own.rotary_dims + at)).load(count) * scale)

        k.tiles(half, self.tile.lanes, pairs)
        k.tiles(own.depth - own.rotary_dims, self.tile.lanes, plain)

    def _first_seen(self, position: Expr) -> Expr:
        return tirx.max(position + (1 - self.own.window), 0) if self.own.window else index(0)

    def _powers(
        self, k: KernelWriter, line: Pointer, seen: tuple[Expr, Expr], count: Expr
    ) -> list[Expr]:
        """Turn `count` scores into powers, zero outside those `seen`. Gives their peak and sum."""
        lanes, line, cap = self.tile.lanes, k.pin(line), self.own.cap
        peak, total = k.register(splat(_NO_PEAK, lanes)), k.register(splat(0, lanes))
        low, high = (k.let(splat(index(end), lanes)) for end in seen)
        with k.loop(ceil_div(count, lanes)) as vector:
            place, at = line + vector * lanes, k.let(tirx.Ramp(vector * lanes, index(1), lanes))
            value = k.let(place.load(lanes))
            value = FUNCTIONS["tanh"](k, k.let(value * (1 / cap))) * cap if cap > 0 else value
            hidden = splat(-math.inf, lanes)
            value = k.let(tirx.Select(at < high, tirx.Select(at >= low, value, hidden), hidden))
            k.store(place, value)
            peak.set(maximum(value, peak.get()))
        top = k.let(folded(k, maximum, peak.get()))
        with k.loop(ceil_div(count, lanes)) as vector:
            place = line + vector * lanes
            power = k.let(weight(k, place.load(lanes), splat(top, lanes)))
            k.store(place, power)
            total.set(total.get() + power)
        return [top, k.let(folded(k, lambda a, b: a + b, total.get()))]

    def _mix(
        self,
        k: KernelWriter,
        weights: Pointer,
        stride: Expr,
        rows: int,
        values: Pointer,
        count: Expr,
        finish: Callable[[Expr, Expr, Expr], None],
    ) -> None:
        """`finish(row, column, vector)` gets the weighted sums of `count` rows of values."""
        tile, depth = self.mixing, self.own.depth

        def one(column: Expr, columns: int, row: Expr, height: int) -> None:
            sums = Accumulators(k, tile, height, columns, padded=False)
            left = [k.pin(weights + (row + r) * stride) for r in range(height)]
            sums.multiply(left, values + column, count, depth, most=bounds(self.own.total)[1])
            sums.drain(lambda r, c, vector: finish(row + r, column + c, vector))

        k.tiles(
            depth, tile.columns, lambda c, n: k.tiles(rows, tile.rows, functools.partial(one, c, n))
        )

    def _few_tokens(self, k: KernelWriter, caches: _Caches) -> None:
        own, each, lanes = self.own, self._each, self.tile.lanes
        heads, size = own.batch * own.kv_heads, round_up(own.depth + 2, lanes)
        # The parts set the order of the sums, so they cannot follow the threads of the call. They
        # are level on the threads that measure, and a long cache has more, for a larger team.
        fewest, tokens = min(samples(heads)), k.let(least(index(own.length), _FEW_TOKENS))
        level = self.threads // math.gcd(fewest, self.threads)
        most = ceil_div(_ENOUGH_TASKS, fewest * level)

        def parts_of(token: Expr) -> Expr:
            total = k.let(tirx.max(index(own.total) - tokens + token + 1, 1))
            further = tirx.max(least(div(total, level * _KEYS_A_FURTHER_PART), most), 1)
            return k.let(least(level * further, ceil_div(total, _KEYS_A_PART)))

        slots = parts_of(tokens - 1)
        partial = k.scratch(index(heads) * slots * tokens * each * size)
        with k.parallel(index(heads) * slots * tokens) as task:
            head, part, token = map(k.let, unravel(task, (index(heads), slots, tokens)))
            (start, length), parts = self._extent(k, div(head, own.kv_heads)), parts_of(token)
            first, end = k.let(self._first_seen(start + token)), least(start + token + 1, length)
            share = k.let(ceil_div(tirx.max(end - first, 0), parts))
            first = k.let(first + part * share)
            count, stride = (
                k.let(tirx.max(least(share, end - first), 0)),
                round_up(own.total, lanes),
            )
            scores, into = k.scratch(each * stride), k.pin(partial + task * each * size)
            keys, values = (cache + first * own.depth for cache in caches.of(k, head, own.depth))
            query = caches.queries + (head * tokens + token) * each * own.depth
            queries = [k.pin(query + at * own.depth) for at in range(each)]

            def keep(row: int, at: Expr, vector: Expr) -> None:
                k.store(scores + (row * stride + at), vector)

            def finish(row: Expr, column: Expr, vector: Expr) -> None:
                k.store(into + (row * size + column), vector)

            dots.scores(k, queries, keys, own.depth, (count, own.depth), lanes, keep)
            with k.loop(each) as row:
                ends = self._powers(k, scores + row * stride, (0, count), count)
                for at, value in enumerate(ends):
                    finish(row, own.depth + at, value)
            self._mix(k, scores, stride, each, values, count, finish)
        with k.loop(index(own.batch)) as item, k.loop(tokens) as token:
            parts, count = parts_of(token), own.kv_heads * each
            results = k.pin(k[self.outputs[0]] + (item * tokens + token) * count * own.depth)
            with k.loop(count) as row:
                shared, at = map(k.let, unravel(row, (own.kv_heads, each)))
                task = (item * own.kv_heads + shared) * slots * tokens + token
                first = k.pin(partial + (task * each + at) * size)
                self._join(k, first, tokens * each * size, parts, results + row * own.depth)

    def _join(
        self, k: KernelWriter, first: Pointer, step: Expr, parts: Expr, into: Pointer
    ) -> None:
        """One head's result from its parts, each of which ends with its peak and its sum."""
        depth = self.own.depth
        peak, total = k.register(splat(_NO_PEAK, 1)), k.register(splat(0, 1))
        with k.loop(parts) as part:
            peak.set(maximum(k.let((first + (part * step + depth)).load()), peak.get()))
        with k.loop(parts) as part:
            ends = first + (part * step + depth)
            k.store(ends, k.let(weight(k, ends.load(), peak.get())))
            total.add_product(ends.load(), (ends + 1).load())
        factor = k.let(tirx.Select(tirx.EQ(total.get(), 0.0), total.get(), 1.0 / total.get()))

        def vector(at: Expr, count: int) -> None:
            sums = k.register(splat(0, count))
            with k.loop(parts) as part:
                own = first + part * step
                sums.add_product((own + depth).load(count, 0), (own + at).load(count))
            k.store(into + at, sums.get() * splat(factor, count))

        k.tiles(depth, self.tile.lanes, vector)

    def _pack(self, k: KernelWriter, caches: _Caches, panels: Expr) -> Pointer:
        """Each head's keys in panels. Past the last key, a panel holds whatever was there."""
        own, width, lanes = self.own, self.tile.columns, self.tile.lanes
        packed = k.scratch(own.batch * own.kv_heads * panels * width * own.depth)
        with k.parallel(own.batch * own.kv_heads * panels) as task:
            head, panel = map(k.let, unravel(task, (own.batch * own.kv_heads, panels)))
            into = k.pin(packed + task * width * own.depth)
            keys = k.pin(caches.of(k, head, own.depth)[0] + panel * width * own.depth)
            count = k.let(least(width, index(own.total) - panel * width))
            with k.when(count < width):
                k.fill(into, width * own.depth)
            with k.loop(div(count, lanes)) as vector:
                matrix, shape = keys + vector * lanes * own.depth, (own.depth, lanes)
                strided.pack_panel(
                    k, into + vector * lanes, width, matrix, (1, own.depth), shape, lanes
                )
            with k.loop(mod(count, lanes)) as rest, k.loop(own.depth) as at:
                key = count - 1 - rest
                k.store(into + (at * width + key), (keys + (key * own.depth + at)).load())
        return packed

    def _prompt(self, k: KernelWriter, caches: _Caches) -> None:
        own, each, tile, depth = self.own, self._each, self.tile, self.own.depth
        panels, tokens = ceil_div(own.total, tile.columns), max(_BLOCK // each, 1)
        packed, rows = self._pack(k, caches, panels), tokens * each
        blocks, stride = ceil_div(own.length, tokens), panels * tile.columns + tile.lanes
        with k.parallel(own.batch * own.kv_heads * blocks) as task:
            item, shared, block = map(k.let, unravel(task, (own.batch, own.kv_heads, blocks)))
            head, first = k.let(item * own.kv_heads + shared), k.let(block * tokens)
            start, length = self._extent(k, item)
            lowest = k.let(div(self._first_seen(start + first), tile.columns))
            offset = k.let(lowest * tile.columns)
            count = k.let(tirx.max(least(start + first + tokens, length) - offset, 0))
            scores = k.scratch(rows * (stride + 1))
            factors = scores + rows * stride
            queries = k.pin(caches.queries + (head * own.length + first) * each * depth)
            with k.loop(ceil_div(count, tile.columns)) as panel:
                keys = packed + (head * panels + lowest + panel) * tile.columns * depth

                def score(row: Expr, height: int) -> None:
                    sums, into = (
                        Accumulators(k, tile, height, tile.columns),
                        scores + panel * tile.columns,
                    )
                    sums.multiply(
                        [queries + (row + r) * depth for r in range(height)],
                        keys,
                        depth,
                        tile.columns,
                    )
                    sums.drain(lambda r, c, v: k.store(into + ((row + r) * stride + c), v))

                k.tiles(rows, tile.rows, score)
            with k.loop(rows) as row:
                position = k.let(start + first + div(row, each))
                seen = self._first_seen(position) - offset, least(position + 1, length) - offset
                _, total = self._powers(k, scores + row * stride, seen, count)
                k.store(factors + row, tirx.Select(tirx.EQ(total, 0.0), total, 1.0 / total))

            def finish(row: Expr, column: Expr, vector: Expr) -> None:
                token = first + div(index(row), each)
                place = ((item * own.length + token) * own.kv_heads + shared) * each + mod(
                    index(row), each
                )
                with k.when(token < index(own.length)):
                    value = vector * (factors + row).load(lanes_of(vector), 0)
                    k.store(k[self.outputs[0]] + (place * depth + column), value)

            self._mix(
                k,
                scores,
                stride,
                rows,
                caches.of(k, head, depth)[1] + offset * depth,
                count,
                finish,
            )


FAMILY = Family(in_float32(variants), matches=matches)
