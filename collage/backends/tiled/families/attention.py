"""Attention in one kernel: a block of scores is made, normalized and used while it is in cache."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from tvm import tirx

from collage.backends.api import Family, Match, Narrow, Pattern, Refusal, Variant
from collage.backends.dsl import Shape, anything, op, scalar
from collage.backends.shared import expressions
from collage.backends.shared.expressions import ANCHOR, Term
from collage.backends.shared.numbers import Expr, cast, lanes_of, splat
from collage.backends.shared.rules import finite
from collage.backends.tiled.codegen import dots, strided
from collage.backends.tiled.codegen.frame import Epilogue, Frame, KernelWriter
from collage.backends.tiled.codegen.functions import weight
from collage.backends.tiled.codegen.matrix import Matrix
from collage.backends.tiled.codegen.reductions import along_row
from collage.backends.tiled.codegen.strided import Strided
from collage.backends.tiled.codegen.tile import Accumulators, Tile, best_tiles
from collage.backends.tiled.codegen.writer import (
    Pointer,
    ceil_div,
    div,
    index,
    mod,
    round_up,
    unravel,
)
from collage.backends.tiled.families.attention_head import Head, RoundedHead
from collage.backends.tiled.formats.base import Format
from collage.backends.tiled.formats.table import FLOAT32
from collage.backends.tiled.offering import in_each_format
from collage.graph.graph import op_name, shape_of
from collage.graph.sizes import bounds, samples, surely
from collage.targets.cpu.target import CpuTarget

_BLOCK = 24  # queries
_MANY_KEYS, _MANY_QUERIES = 256, 4 * _BLOCK  # from which packing the values pays
_MOST_ROUNDED = 8192  # keys, whose sum in 32 bits leaves each operand 10


def _transposed(x: Shape) -> Shape:
    return op("permute_dims")(x)


def _heads() -> Shape:
    """A projection split into heads, transposed once or twice."""
    split = _transposed(op("reshape")(anything(), anything()))
    return _transposed(split) | split


def _scaled(x: Shape) -> Shape:
    return op("multiply", "divide")(x, scalar()) | x


def _cast(x: Shape) -> Shape:
    """Models that may run in float16 cast around their softmax, even from float32 to float32."""
    return op("astype")(once := op("astype")(x)) | once | x


def _attend(query: Shape, key: Shape, value: Shape) -> Shape:
    scores = _scaled(op("matmul")(_scaled(query), _scaled(key)).named("scores"))
    where = op("where")
    scores = where(anything(), scores, anything()) | where(anything(), anything(), scores) | scores
    weights = op("nn.softmax")(_cast(op("add")(scores, anything()) | scores)).named("weights")
    # A query that sees no key gives zeros. PyTorch finds those by their NaNs, and ONNX by the mask.
    guarded = where(op("isnan")(weights) | anything("blind"), anything("filler"), weights)
    return op("matmul")(guarded | _cast(weights), value).named("context")


def _merged(x: Shape) -> Shape:
    return op("reshape")(_transposed(x), anything())


def _repeated() -> Shape:
    """Each head several times, as exporters write grouped attention."""
    spread = op("broadcast_to")(op("reshape")(anything(), anything()), anything())
    return op("reshape")(spread, anything())


def _maybe(shape: Shape) -> Shape:
    return shape | anything()


_HEADS = (_maybe(_heads()) for _ in range(3))
_PATTERNS = (
    Pattern("attention", _merged(_attend(*_HEADS))),
    Pattern("attention_core", _attend(anything(), _maybe(_transposed(anything())), anything())),
    Pattern("grouped_attention", _attend(anything(), _transposed(_repeated()), _repeated())),
)


def variants(match: Match, cpu: CpuTarget, microkernel: Format) -> Iterator[Variant]:
    """In 16-bit integers, no operand is a weight, so nothing is fitted."""
    if microkernel is not FLOAT32 and microkernel.precision != "int16":
        return
    frame, group = Frame(match.group), match.group
    scores, weights, context = match["scores"], match["weights"], match["context"]
    shape = shape_of(weights)
    if min(len(shape_of(operand)) for operand in (*scores.args, context.args[1])) < 2:
        raise Refusal("an operand is a vector, not a matrix")
    if int(weights.attrs.axis) % len(shape) != len(shape) - 1:
        raise Refusal("its softmax is not over the keys")
    if shape_of(scores) != shape or shape_of(context)[:-1] != shape[:-1]:
        raise Refusal("its mask or its values add axes to the scores")
    blind = None
    if "blind" in match:
        rows_hidden = match.parts["blind"]
        if shape_of(rows_hidden)[-1:] != (1,) or (name := group.argument(rows_hidden)) is None:
            raise Refusal("it replaces some of a query's weights, and not all")
        blind = Term("load", argument=name, shape=shape_of(rows_hidden))
    if guarded := "filler" in match:
        filler = group.literal(match.parts["filler"])
        if filler is None or filler.size > 1 or filler.any():
            raise Refusal("it replaces NaN with something other than zero")
    raw: Term = ANCHOR
    views = []
    for operand in scores.args:
        call = group.bindings.get(operand, operand)
        if op_name(call) in ("relax.multiply", "relax.divide"):
            operand, factor = sorted(call.args, key=lambda arg: group.literal(arg) is not None)
            raw = expressions.term(
                op_name(call).removeprefix("relax."), raw, expressions.read(group, factor, {})
            )
        views.append(strided.source(frame, operand))
    value, result = (
        strided.source(frame, context.args[1]),
        strided.destination(frame, match.parts["context"]),
    )
    if value.shape[-1] > 1 and (value.strides[-1], result.strides[-1]) != (1, 1):
        raise Refusal("a head's values or results are not side by side in memory")
    logits = Epilogue(
        frame, expressions.read(group, weights.args[0], {match.parts["scores"]: raw}), shape
    )
    queries, keys = shape[-2:]
    if not surely(1, keys):
        raise Refusal("there may be no keys")
    block = min(_BLOCK, max(samples(queries)))
    rows = block if isinstance(queries, int) else queries
    if microkernel is not FLOAT32 and views[0].shape[-1] % 2:
        raise Refusal("its heads have an odd size")
    if microkernel is not FLOAT32 and bounds(keys)[1] > _MOST_ROUNDED:
        raise Refusal(f"it may have over {_MOST_ROUNDED} keys")
    second = best_tiles(rows, int(value.shape[-1]), cpu, 1, microkernel)[0]
    others = {views[0].argument, *logits.arguments}
    roomy = tuple(
        dict.fromkeys(
            str(v.argument) for v in (views[1], value) if v.takes_room and v.argument not in others
        )
    )
    roomy = roomy if views[1].argument != value.argument else ()
    count = 1 if group.symbols or microkernel is not FLOAT32 else 2
    firsts = [t for n in samples(keys) for t in best_tiles(rows, n, cpu, count, microkernel)]
    for first in dict.fromkeys(firsts):
        parts = views[0], views[1], value, result, logits, first, second
        kernel = _Attention(*parts, block, guarded, blind)
        arguments = [*(view.argument for view in (*views, value)), *logits.arguments]
        arguments += [blind.argument] if blind and blind.argument else []
        name, rounds = f"{first}, {second}", microkernel is not FLOAT32
        yield frame.variant(
            name,
            arguments,
            kernel.write,
            microkernel if rounds else None,
            roomy=roomy,
            narrow=Narrow("int16") if rounds else None,
            assumes=finite(group, arguments[:3]) if rounds else None,
        )


@dataclass(frozen=True)
class _Attention:
    query: Strided
    key: Strided
    value: Strided
    result: Strided
    logits: Epilogue
    first: Tile
    second: Tile
    block: int
    guarded: bool
    """Whether some rows of weights count as zeros: those that `blind` names, or else NaNs."""
    blind: Term | None

    def write(self, k: KernelWriter) -> None:
        *batch, queries, keys = self.logits.shape
        heads, width = math.prod(batch), self.first.columns
        blocks = ceil_div(queries, self.block)
        splits = k.level_parts(heads, blocks)  # each part of a head packs its keys again
        with k.parallel(heads * splits) as task:
            number, part = map(k.let, unravel(task, (heads, splits)))
            head, result = self._head(k, number), self.result.matrix(k, number, batch)
            key, depth = head.key, head.key.columns
            packed = k.scratch(round_up(keys, width) * depth)
            scores = k.scratch(self.block * (self._stride + 1))

            def pack(column: Expr, count: int) -> None:
                steps = key.across, key.down
                into, matrix = packed + column * depth, key.start + column * key.down
                strided.pack_panel(k, into, width, matrix, steps, (depth, count), self.first.lanes)

            if isinstance(keys, int):
                k.tiles(keys, width, pack)
            else:
                with k.when(self._packs(head)):
                    self._pack_varying(k, key, packed)
            if isinstance(head, RoundedHead):
                packed = k.pin(packed, "int16")
            values = self._packed_values(k, head)
            with k.part_of(blocks, part, splits) as block:
                start = k.let(block * self.block)

                def body(rows: int) -> None:
                    self._score(k, head, start, packed, scores, number * queries + start, rows)
                    self._normalize(k, head, scores, number * queries + start, rows)
                    into = result + start * self.result.strides[-2]
                    self._mix(k, head, values, scores, into, rows)

                k.clipped(block, queries, self.block, body)

    def _head(self, k: KernelWriter, number: Expr) -> Head:
        *batch, queries, keys = self.logits.shape
        query, key, value = (v.matrix(k, number, batch) for v in (self.query, self.key, self.value))
        depth = self.query.shape[-1]
        head = Head(
            Matrix(query, queries, depth, *self.query.strides[-2:]),
            Matrix(key, keys, depth, *self.key.strides[:-3:-1]),
            Matrix(value, keys, self.value.shape[-1], self.value.strides[-2]),
        )
        if self.first.microkernel.run == 1:
            return head
        return RoundedHead.of(k, head, self.block * self._stride, self._stride, self.first.lanes)

    @property
    def _varies(self) -> bool:
        """Then the scores, which only this kernel sees, are made up to whole tiles."""
        return not isinstance(self.logits.columns, int)

    def _packs(self, head: Head) -> Expr:
        """Whether the keys are packed. For one query, that would cost more than it saves."""
        fewest, most = bounds(queries := head.query.rows)
        in_place = (head.key.across, head.query.across) == (1, 1) and type(head) is Head
        if not (self._varies and in_place) or fewest > 1:
            return True
        return most > 1 and index(queries) > 1

    @property
    def _stride(self) -> Expr:
        unit = self.first.columns if self._varies else self.first.lanes
        return round_up(self.logits.columns, unit) + self.first.lanes

    def _packed_values(self, k: KernelWriter, head: Head) -> Pointer | None:
        """As panels. Among the other heads', they would crowd into a few of the cache's sets."""
        value, width = head.value, self.second.columns
        many = max(samples(value.rows)) >= _MANY_KEYS and surely(_MANY_QUERIES, head.query.rows)
        if not many or type(head) is not Head:
            return None
        packed = k.scratch(round_up(value.columns, width) * value.rows)
        with k.loop(value.rows) as row:

            def copy(column: Expr, count: int) -> None:
                source = value.start + (row * value.down + column)
                k.store(packed + (column * value.rows + row * width), source.load(count))

            k.tiles(value.columns, width, copy)
        return packed

    def _pack_varying(self, k: KernelWriter, key: Matrix, packed: Pointer) -> None:
        keys, depth, steps = key.rows, key.columns, (key.across, key.down)
        width, lanes = self.first.columns, self.first.lanes

        def place(column: Expr) -> Pointer:
            return k.pin(packed + (div(column, width) * width * depth + mod(column, width)))

        with k.when(index(keys % width) > 0):
            k.fill(place(keys // width * width), width * depth)
        with k.loop(keys // lanes) as vector:
            into, matrix = place(vector * lanes), key.start + vector * lanes * steps[1]
            strided.pack_panel(k, into, width, matrix, steps, (depth, lanes), lanes)
        with k.loop(keys % lanes) as rest:
            column = k.let(keys // lanes * lanes + rest)
            into, source = place(column), k.pin(key.start + column * steps[1])
            with k.loop(depth) as row:
                k.store(into + row * width, (source + row * steps[0]).load())

    def _score(
        self,
        k: KernelWriter,
        head: Head,
        start: Expr,
        packed: Pointer,
        scores: Pointer,
        first_row: Expr,
        rows: int,
    ) -> None:
        tile, depth = self.first, head.query.columns
        down, across = head.query.down, head.query.across
        query = head.query.start + start * down

        def one(column: Expr, columns: int, row: Expr, count: int) -> None:
            sums, left = Accumulators(k, tile, count, columns), k.pin(query + row * down)
            sums.multiply(
                [left + r * down for r in range(count)],
                packed + column * depth,
                depth,
                tile.columns,
                across,
            )

            def finish(r: int, c: int, vector: Expr) -> None:
                vector = head.score(start + row + r, column + c, vector)
                value = vector if self._varies else logit(row + r, column + c, vector)
                k.store(scores + ((row + r) * self._stride + column + c), value)

            sums.drain(finish)

        def logit(row: Expr, column: Expr, vector: Expr) -> Expr:
            known, lanes = {ANCHOR: k.let(vector)}, lanes_of(vector)
            return self.logits.evaluate(k, self.logits.root, first_row + row, column, lanes, known)

        keys = self.logits.columns
        with k.when(packs := self._packs(head)):
            k.tiles(
                round_up(keys, tile.columns) if self._varies else keys,
                tile.columns,
                lambda c, n: k.tiles(rows, tile.rows, functools.partial(one, c, n)),
            )
        if packs is not True:
            with k.when(packs is False or tirx.Not(packs)):
                key, keep = head.key, lambda _, at, vector: k.store(scores + at, vector)
                dots.scores(k, [query], key.start, key.down, (keys, depth), tile.lanes, keep)
        if self._varies:  # a mask ends where the keys do
            with k.loop(rows) as row:
                line = k.pin(scores + row * self._stride)
                k.tiles(
                    keys,
                    tile.lanes,
                    lambda c, n: k.store(line + c, logit(row, c, (line + c).load(n))),
                )
                k.store(line + keys, splat(-math.inf, tile.lanes))

    def _normalize(
        self, k: KernelWriter, head: Head, scores: Pointer, first_row: Expr, rows: int
    ) -> None:
        """Leaves powers as the head's weights, and one over each row's sum behind the scores."""
        keys, lanes, totals = (
            self.logits.columns,
            self.first.lanes,
            scores + self.block * self._stride,
        )
        keys = round_up(keys, lanes) if self._varies else keys
        # Two loops, so that one row's maximum is found while the last one's is still on its way.
        with k.loop(rows) as row:
            line = k.pin(scores + row * self._stride)
            # A NaN that this passes over reaches the sum.
            peak = along_row(k, "max of numbers", keys, lanes, lambda at, n: (line + at).load(n))
            k.store(totals + row, peak)
        with k.loop(rows) as row:
            line, peak = k.pin(scores + row * self._stride), k.let((totals + row).load())

            def power(at: Expr, count: int) -> Expr:
                value = k.let(weight(k, (line + at).load(count), splat(peak, count)))
                k.store(line + at, value)
                return value

            total = along_row(k, "sum", keys, lanes, power)
            k.store(totals + row, 1.0 / total)
            hidden = tirx.Not(total > 0.0)
            if self.blind:
                hidden = self.logits.evaluate(k, self.blind, first_row + row, 0, 1, {}) > 0.0
            with k.when(self.guarded and hidden):
                k.fill(line, keys)
                k.fill(totals + row, 1)
        head.weigh(k, scores, totals, rows, keys, self._stride, lanes)

    def _mix(
        self,
        k: KernelWriter,
        head: Head,
        packed: Pointer | None,
        scores: Pointer,
        result: Pointer,
        rows: int,
    ) -> None:
        tile, totals, value = self.second, scores + self.block * self._stride, head.value
        keys = round_up(value.rows, run := tile.microkernel.run)

        def one(column: Expr, columns: int, row: Expr, count: int) -> None:
            sums = Accumulators(k, tile, count, columns, padded=run > 1)
            left = k.pin(head.weights(scores) + row * self._stride)
            pointers = [left + r * self._stride for r in range(count)]
            if packed:
                sums.multiply(pointers, packed + column * keys, keys, tile.columns)
            else:
                sums.multiply(pointers, value.start + column * run, keys, value.down)

            def finish(r: int, c: int, vector: Expr) -> None:
                into = result + ((row + r) * self.result.strides[-2] + column + c)
                k.store(
                    into, cast("float32", vector) * (totals + (row + r)).load(lanes_of(vector), 0)
                )

            sums.drain(finish)

        k.tiles(
            self.value.shape[-1],
            tile.columns,
            lambda c, n: k.tiles(rows, tile.rows, functools.partial(one, c, n)),
        )


FAMILY = Family(in_each_format(variants), _PATTERNS)
