"""Operators whose result has a size that depends on data: `NonZero`, `Unique`, and a given size.

Each has two kernels. The first counts and leaves notes, and the second writes the result once the
executor has planned its memory.
"""

import functools
import math
from collections.abc import Iterator

from onnx import numpy_helper
from tvm import tirx

from collage.backends.api import Family, Match, Refusal, Variant
from collage.backends.shared.numbers import Expr, cast
from collage.backends.shared.rules import nodes_of
from collage.backends.tiled.codegen.frame import NOTES, KernelWriter
from collage.backends.tiled.codegen.heap import ORDERED, Heap, Order, key, wide
from collage.backends.tiled.codegen.node_frame import NodeFrame
from collage.backends.tiled.codegen.writer import ceil_div, index, ravel, unravel
from collage.backends.tiled.offering import in_float32
from collage.graph.graph import Graph
from collage.targets.cpu.target import CpuTarget

_RUN = 64  # elements that are passed over together if all are zero


def _given_sizes(graph: Graph) -> list[Match]:
    every = nodes_of("ConstantOfShape", "size")(graph)
    return [match for match in every if match.group.nodes[0].finds]


def _given_size(match: Match, cpu: CpuTarget) -> Iterator[Variant]:
    frame = NodeFrame(match.group, ["int64"])
    site = frame.site
    if site.shape() != (1,) or site.result_dtype not in ("bool", *ORDERED):
        raise Refusal("it takes one size, and the usual types")
    value = numpy_helper.to_array(site.setting("value")).item() if site.settings else 0

    def write(k: KernelWriter) -> None:
        with k.loop(frame.shape[0]) as at:
            k.store(k[frame.output] + at, tirx.const(value + 0, k[frame.output].dtype))

    yield frame.finding(lambda k: frame.number(k, 0, "int64"), 0, write)


def _nonzero(match: Match, cpu: CpuTarget) -> Iterator[Variant]:
    frame = NodeFrame(match.group, ["bool", *ORDERED])
    if not (shape := frame.site.shape()):
        raise Refusal("runtimes disagree on a scalar")
    size = math.prod(shape)

    def count(k: KernelWriter) -> Expr:
        values, total = k[frame.argument(0)], k.register(index(0))

        def is_set(place: Expr) -> Expr:
            return cast("int32", tirx.Not((values + place).raw() == tirx.const(0, values.dtype)))

        with k.loop(ceil_div(size, _RUN)) as run:
            length, some = k.let(tirx.min(index(size) - run * _RUN, _RUN)), k.register(index(0))
            with k.loop(length) as at:
                some.set(some.get() | is_set(run * _RUN + at))
            with k.when(some.get() > 0), k.loop(length) as at:
                k.store(k[NOTES] + total.get(), wide(run * _RUN + at))
                total.set(total.get() + is_set(run * _RUN + at))
        return total.get()

    def write(k: KernelWriter) -> None:
        with k.loop(found := frame.shape[1]) as at:
            for axis, place in enumerate(unravel(k.let(Order.item((k[NOTES] + at).raw())), shape)):
                k.store(k[frame.output] + (axis * found + at), wide(place))

    yield frame.finding(count, size, write)


def _unique(match: Match, cpu: CpuTarget) -> Iterator[Variant]:
    frame = NodeFrame(match.group, ORDERED)
    shape, axis = frame.site.shape(), frame.site.setting("axis")
    if axis is None:
        shape, axis = (math.prod(shape),), 0
    axis %= len(shape)
    parts = math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])
    count, write = (
        functools.partial(each, frame, parts) for each in (_count_unique, _write_unique)
    )
    yield frame.finding(count, 3 * shape[axis], write)


def _count_unique(frame: NodeFrame, parts: tuple[Expr, Expr, Expr], k: KernelWriter) -> Expr:
    """It notes the first of each item's equals, and the place of each such first in the result."""
    (outer, size, inner), values = parts, k[frame.argument(0)]
    firsts, ranks, words = (k.pin(k[NOTES] + at * size) for at in range(3))

    def compared(a: Expr, b: Expr) -> Expr:
        """Below zero if the first word's slice is the less, and zero if they are equal."""
        sign = k.register(index(0))
        with k.loop(outer) as i, k.loop(inner) as j, k.when(sign.get() == 0):
            places = (ravel([i, Order.item(word), j], parts) for word in (a, b))
            x, y = (k.let(key(k, (values + place).raw())) for place in places)
            sign.set(cast("int32", x > y) - cast("int32", x < y))
        return sign.get()

    order = Order(wide, lambda a, b: compared(a, b) < cast("int32", a < b))
    if outer == 1 == inner:
        order = Order.of(k, lambda item: (values + item).raw(), values.dtype, largest=False)
    heap, total = Heap(k, words, order.reversed()), k.register(index(0))
    with k.loop(size) as item:
        k.store(words + item, order.word(item))
    heap.arrange(size)
    heap.drain(size)
    first = k.register(wide(-1))
    with k.loop(size) as at:
        item = k.let(Order.item(heap[at]))
        with k.when(
            tirx.any(first.get() < 0, compared(heap[tirx.max(index(at) - 1, 0)], item) != 0)
        ):
            first.set(wide(item))
        k.store(firsts + item, first.get())
    with k.loop(size) as at:
        item = k.let(Order.item(heap[at]) if frame.site.setting("sorted", 1) else at)
        with k.when((firsts + item).raw() == wide(item)):
            k.store(ranks + item, wide(total.get()))
            total.set(total.get() + 1)
    return total.get()


def _write_unique(frame: NodeFrame, parts: tuple[Expr, Expr, Expr], k: KernelWriter) -> None:
    (outer, size, inner), (found,) = parts, frame.group.nodes[0].finds
    firsts, ranks = (k.pin(k[NOTES] + at * size) for at in range(2))
    values, places, inverse, counts = (frame.output_at(k, at) for at in range(4))
    with k.loop(size) as item:
        first = k.let(Order.item((firsts + item).raw()))
        rank = k.let(Order.item((ranks + first).raw()))
        with k.when(first == index(item)):
            if values:
                with k.loop(outer) as i, k.loop(inner) as j:
                    value = (k[frame.argument(0)] + ravel([i, item, j], parts)).raw()
                    k.store(values + ravel([i, rank, j], (outer, found.dim, inner)), value)
            for table, number in ((places, item), (counts, 0)):
                if table:
                    k.store(table + rank, wide(number))
        if inverse:
            k.store(inverse + item, wide(rank))
        if counts:
            k.store(counts + rank, (counts + rank).raw() + 1)


GIVEN_SIZE = Family(in_float32(_given_size), matches=_given_sizes)
NONZERO = Family(in_float32(_nonzero), matches=nodes_of("NonZero", "nonzero"))
UNIQUE = Family(in_float32(_unique), matches=nodes_of("Unique", "unique"))
