"""Where a mask hides a batch's padding, the layers run on the real tokens alone.

Attention never reads the keys and values of the padding. If nothing else reads its rows either,
they are taken out after the embeddings, and never computed. A guard checks the mask on each call.
"""

import contextlib
import functools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from onnx import helper

from collage.backends import registry
from collage.graph import masks, sizes
from collage.graph.bounds import Intervals
from collage.graph.demand import Demand, Rows, Selection, Writer
from collage.graph.indices import Indices
from collage.graph.masks import HIDDEN, Attention, Bias, Masked, tokens
from collage.graph.model import OWN_DOMAIN, Model
from collage.graph.operators import Trait, has, operator
from collage.graph.operators.movement import one_row
from collage.graph.rows import Spot
from collage.graph.site import UNKNOWN, Rewrite, Site
from collage.graph.sizes import Size
from collage.optimizer.rewrites.rule import RacedRule
from collage.runtime.spec import Arrays

_LOWEST_FLOOR = -1e37
_MOST_TOKENS = 1 << 17  # with more, the runtime limits each tensor's size instead


class Packing(RacedRule):
    worth = 0.97  # later calls may have more padding than these

    def apply(self) -> None:
        model = self.model
        intervals = Intervals(model, {}, finite=True)
        if not (found := next(_masks(model, intervals), None)):
            return
        if registry.choose(self.options).target != "cpu":
            raise NotImplementedError("a kernel counts the tokens, and a GPU needs its sizes ahead")
        (demand := _RealTokens(model, intervals, *found)).plan()
        if not any(has(node, Trait.PRODUCT) or node.domain for node in demand.narrowed):
            raise NotImplementedError("its rows affect each other, as under one quantizer's scale")
        if doubt := _doubtful(model, intervals).intersection(demand.skipped()):
            raise NotImplementedError(
                f"the model could make a NaN of the padding in {min(doubt)!r}"
            )
        demand.write()
        self.applied = True
        self._sources = [name for name in masks.candidates(model, found[0]) if name in model.inputs]

    def mended(self, call: Arrays) -> Iterator[Arrays]:
        """Padded on the right, on the left, and not at all."""
        rising = {name: np.sort(call[name]) for name in self._sources}
        yield call | {name: value[:, ::-1].copy() for name, value in rising.items()}
        yield call | rising
        for number in (1, 0):
            yield call | {name: np.full_like(value, number) for name, value in rising.items()}


def _masks(model: Model, intervals: Intervals) -> Iterator[tuple[str, int]]:
    """Each value that hides some attention's keys, with what it holds for a token."""
    for node in (node for node in model.nodes if operator(node) == "MatMul"):
        if model.producer(node.input[0]) is None or node.input[1] in model.constants:
            continue
        for name in masks.candidates(model, node.input[0]):
            with contextlib.suppress(*UNKNOWN):
                site = Site(node, model)
                attention = Attention.ending_at(site, Selection(site.shape(name), (1, 1)))
                for real in (1, 0):
                    if attention.hidden_at(Masked(model, intervals, {name: real})) <= HIDDEN:
                        yield name, real


def _doubtful(model: Model, intervals: Intervals) -> set[str]:
    """The floats that a NaN may reach from finite inputs. Attention spreads one from padding."""
    found = {name for name, own in intervals.escapes.items() if own.nan or own.high == math.inf}
    for node in model.nodes:
        if not found.isdisjoint(node.input):
            found.update(name for name in node.output if "float" in model.spec(name).dtype)
    return found


class _RealTokens(Demand):
    def __init__(self, model: Model, intervals: Intervals, mask: str, real: int) -> None:
        super().__init__(model)
        self._masks = {mask: real}
        self._batch, self._length = shape = model.spec(mask).dims
        self._lists = [
            model.fresh(f"{mask}/{n}") for n in ("offsets", "places", "positions", "slots")
        ]
        self._offsets, self._places, self._positions, self._slots = self._lists
        least, most = sizes.bounds(self._batch)[0], sizes.bounds(math.prod(shape))[1]
        count = model.found_size(
            self._places, 0, max(int(least), 1), most if most <= _MOST_TOKENS else math.inf
        )
        self._selection = Selection(shape, (1, count))
        # Such as the input whose sums give the lengths that a fused operator takes.
        sources = (name for name in masks.candidates(model, mask) if name in model.inputs)
        self._masks |= {
            n: 1
            for n in sources
            if n != mask and model.spec(n).dims == shape and n not in Indices(model).hints
        }
        self._masked = Masked(model, intervals, self._masks)
        self._read: set[int] = set()
        for name in self._masks:
            self.want(name)

    def write(self) -> None:
        model, count = self.model, self._selection.counts[1]
        shapes = [self._batch + 1], [count], [count], self._selection.sizes
        for name, shape in zip(self._lists, shapes, strict=True):
            model.set_shape(name, helper.np_dtype_to_tensor_dtype(np.dtype("int64")), shape)
        super().write()
        settings: dict[str, Any] = {
            "real": list(self._masks.values()),
            "read": sorted(self._read) or None,
        }
        floats = (
            n for n in model.inputs if model.spec(n).dtype == "float32" and n not in self._masks
        )
        inputs, name = [*self._masks, *floats], model.fresh("collage/Tokens")
        node = helper.make_node("Tokens", inputs, self._lists, name, None, OWN_DOMAIN, **settings)
        makers = [at + 1 for at, each in enumerate(model.nodes) if self._masks.keys() & each.output]
        at = max(makers, default=0)
        model.nodes = [*model.nodes[:at], node, *model.nodes[at:]]

    def in_part(self, site: Site, rows: Rows) -> Writer | None:
        if writer := self._attention(site, rows):
            return writer
        result, real = site.node.output[0], (rows, True)
        if len(site.node.output) == 1 and (number := self._masked.number(result, real)) is not None:
            shape = rows.shape(site.result_shape)
            return lambda r: [r.op("Expand", r.constant(number, r.result_dtype), r.sizes(shape))]
        inputs = rows.behind(self.model, site.node) or {}
        if (at := self._passed_on(site, inputs)) is not None:
            self.want(site.input(at), inputs[at])
            return lambda r: [self.get(r, site.input(at), inputs[at])]
        return super().in_part(site, rows)

    def in_full(self, site: Site) -> Writer | None:
        for find in (self._attention, self._one_position, self._sum, self._masked_result):
            with contextlib.suppress(*UNKNOWN):
                if writer := find(site):
                    return writer
        return None

    def take(self, r: Rewrite, name: str, rows: Rows) -> str:
        (batch, sequence), shape = rows.spots, r.shape(name)
        assert sequence
        step, count, index = sequence.stride(shape), self._length, self._positions
        if batch:
            count, index, own = count * self._batch, self._places, batch.stride(shape)
            if own != step * self._length:
                name = self._side_by_side(r, name, own, step)
        apart = r.reshape(name, [math.prod(shape) // (count * step), count, step])
        return r.reshape(r.op("Gather", apart, index, axis=1), rows.shape(shape))

    def _side_by_side(self, r: Rewrite, name: str, of_batch: Size, of_sequence: Size) -> str:
        """With the batch's axis moved to just before the sequence's. Those are their strides."""
        total, (batch, length) = math.prod(r.shape(name)), self._selection.sizes
        if (between := sizes.quotient(of_batch, of_sequence * length)) is not None:
            shape = [total // (batch * of_batch), batch, between, length * of_sequence]
            return r.op("Transpose", r.reshape(name, shape), perm=[0, 2, 1, 3])
        shape = [
            total // (length * of_sequence),
            length * of_sequence // (batch * of_batch),
            batch,
            of_batch,
        ]
        return r.op("Transpose", r.reshape(name, shape), perm=[0, 2, 1, 3])

    def _own(
        self, r: Rewrite, kind: str, inputs: list[str], shape: list[Size], **settings: Any
    ) -> str:
        made = r.several(f"collage.{kind}", inputs, 1, **settings)[0]
        self.model.set_shape(made, helper.np_dtype_to_tensor_dtype(np.dtype("float32")), shape)
        return made

    def _leading(self, site: Site, value: int | str) -> Rows:
        site.require(
            site.shape(value)[:2] == self._selection.sizes and site.dtype(value) == "float32"
        )
        return tokens(self._selection)

    def _passed_on(self, site: Site, inputs: dict[int, Rows]) -> int | None:
        """The input that the node leaves as it is at real tokens, as a mask does."""
        kind = operator(site.node)
        if kind not in ("Mul", "Where") or not inputs:
            return None
        numbers = [self._masked.number(site.input(at), (inputs[at], True)) for at in (0, 1)]
        if kind == "Where":
            at = None if numbers[0] is None else 2 - int(numbers[0])
        else:
            at = 1 - numbers.index(1) if 1 in numbers else None
        return at if at is not None and site.shape(at) == site.result_shape else None

    def _one_position(self, site: Site) -> Writer:
        (axis, index), rows, source = one_row(site), self._leading(site, 0), site.input(0)
        site.require(axis == 1)
        self.want(source, rows)

        def write(r: Rewrite) -> list[str]:
            if not self.has_only(source, rows):
                return []
            self._read.add(index)
            own = r.op("Gather", self._slots, r.constant(index, "int64"), axis=1)
            return [
                r.reshape(r.op("Gather", self.get(r, source, rows), own, axis=1), r.result_shape)
            ]

        return write

    def _sum(self, site: Site) -> Writer:
        """Over the sequence, of what is zero at the padding."""
        site.require(operator(site.node) == "ReduceSum")
        rows, source, (batch, _, *rest) = self._leading(site, 0), site.input(0), site.shape()
        site.require([axis % (2 + len(rest)) for axis in site.numbers(1, "axes", ())] == [1])
        site.require(self._is_zero_at_padding(source, rows))
        self.want(source, rows)

        def write(r: Rewrite) -> list[str]:
            sums = self._own(
                r, "SequenceSum", [self.get(r, source, rows), self._offsets], [batch, *rest]
            )
            return [r.reshape(sums, r.result_shape)]

        return write

    def _is_zero_at_padding(self, name: str, rows: Rows) -> bool:
        return self._masked.number(name, (rows, False)) == 0

    def _masked_result(self, site: Site) -> Writer | None:
        """A layer's result, which the model or `--read` replaces by one number at the padding."""
        site.require(operator(site.node) in ("Mul", "Where"))
        rows, result = self._leading(site, site.node.output[0]), site.node.output[0]
        filler = self._masked.number(result, (rows, False))
        site.require(filler is not None and self._masked.number(result, (rows, True)) is None)
        if (packed := self.in_part(site, rows)) is None:
            return None

        def write(r: Rewrite) -> list[str]:
            inputs = [packed(r)[0], self._slots]
            for node in (node for node in r.nodes if node.name == r.node.name):
                node.name = node.output[0]
            return [self._own(r, "Spread", inputs, list(r.result_shape), filler=float(filler or 0))]

        return write

    def _attention(self, site: Site, rows: Rows | None = None) -> Writer | None:
        """With `rows`, the queries are packed too."""
        if operator(site.node) != "MatMul":
            return None
        try:
            own = Attention.ending_at(site, self._selection)
        except UNKNOWN:
            return None
        rank, hidden = len(site.result_shape), own.hidden_at(self._masked)
        down, across = (Rows(self._selection, (own.batch, Spot(rank - n))) for n in (2, 1))
        if hidden > HIDDEN or rows not in (None, down):
            return None
        kept = [each for each in own.biases if self._counts(each, bool(rows))]
        operands = (own.query, rows), (own.key, across), (own.value, down)
        for name, wanted in (*operands, *((each.name, None) for each in kept)):
            self.want(name, wanted)
        heads = math.prod(site.result_shape[:-2]) // self._batch

        def write(r: Rewrite) -> list[str]:
            def by_head(shape: list[Size], packed: bool) -> list[Size]:
                return [1 if packed else self._batch, heads, *shape[-2:]]

            inputs = []
            for name, wanted in operands:
                shape = wanted.shape(r.shape(name)) if wanted else list(r.shape(name))
                name = self.get(r, name, wanted) if wanted else name
                inputs.append(name if rank == 4 else r.reshape(name, by_head(shape, bool(wanted))))
            inputs.append(self._offsets)
            if kept:
                terms = [self._term(r, each) for each in kept]
                turned = r.op("Transpose", functools.reduce(r.sum, terms), perm=[0, 1, 3, 2])
                inputs += [turned, self._positions]
            shape = rows.shape(r.result_shape) if rows else list(r.result_shape)
            floor = max(hidden / 2, _LOWEST_FLOOR)
            settings = {"scale": own.scale, "floor": floor, "packed": int(bool(rows))}
            settings["longest"] = float(sizes.bounds(self._length)[1])
            made = self._own(r, "PackedAttention", inputs, by_head(shape, bool(rows)), **settings)
            return [made if rank == 4 else r.reshape(made, shape)]

        return write

    def _counts(self, bias: Bias, packed: bool) -> bool:
        """Whether it adds anything among real tokens."""
        found = bias.bounds(self._masked, (bias.keys, True), *[(bias.queries, True)] * packed)
        return found.nan or found.magnitude != 0

    def _term(self, r: Rewrite, bias: Bias) -> str:
        """By batch, head, query and key."""
        name = bias.name
        while (node := self.model.producer(name)) and operator(node) == "Expand":
            if len(r.shape(node.input[0])) != len(r.shape(name)):
                break
            name = node.input[0]
        *outer, down, across = [1, 1, *r.shape(name)]
        if bias.shown is not None:
            sides = [r.constant(0), r.constant(-np.inf)]
            name = r.op("Where", name, *(sides if bias.shown else sides[::-1]))
        batch, heads = outer[-2:]
        if bias.merged and heads != 1:
            batch, heads = self._batch, heads // self._batch
        return r.reshape(name, [batch, heads, down, across])
