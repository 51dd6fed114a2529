"""`TopK`. A heap holds the best so far, and one comparison rules most vectors out."""

import functools
import math
from collections.abc import Iterator

from tvm import tirx

from collage.backends.api import Family, Match, Refusal, Variant
from collage.backends.shared.numbers import Expr, splat
from collage.backends.shared.rules import nodes_of
from collage.backends.tiled.codegen.frame import KernelWriter
from collage.backends.tiled.codegen.functions import maximum
from collage.backends.tiled.codegen.heap import ORDERED, Heap, Order, wide
from collage.backends.tiled.codegen.node_frame import NodeFrame
from collage.backends.tiled.codegen.reductions import folded
from collage.backends.tiled.codegen.writer import Pointer, ceil_div, div, index, least, mod
from collage.backends.tiled.offering import in_float32
from collage.graph.operators.reductions import top_count
from collage.graph.sizes import samples
from collage.targets.cpu.target import CpuTarget

_TASK = 2048  # elements; less is not worth a thread


def variants(match: Match, cpu: CpuTarget) -> Iterator[Variant]:
    frame = NodeFrame(match.group, ORDERED)
    if match.group.nodes[0].finds:
        raise Refusal("its count is known only once it has run")
    if not frame.site.setting("sorted", 1):
        raise Refusal("the order of its results is ONNX Runtime's own")
    yield frame.variant("", frame.arguments, functools.partial(_write, frame, cpu.lanes))


def _write(frame: NodeFrame, lanes: int, k: KernelWriter) -> None:
    site, shape = frame.site, frame.site.shape()
    axis, count = site.setting("axis", -1) % len(shape), top_count(site)
    size, step, largest = shape[axis], math.prod(shape[axis + 1 :]), site.setting("largest", 1)
    rows, block = math.prod(shape[:axis]) * step, ceil_div(_TASK, samples(size)[0])
    k.check(index(count) <= index(size), f"Node {site.node.name!r} asks for more than there are.")
    values, places = (frame.output_at(k, at) for at in range(2))
    with k.parallel(ceil_div(rows, block)) as task:
        words = k.scratch(count, "int64")
        with k.loop(least(block, index(rows) - task * block)) as at:
            outer, inner = (k.let(part(task * block + at, step)) for part in (div, mod))
            row = k.pin(k[frame.argument(0)] + (outer * size * step + inner))
            heap = _best(k, row, size, step, count, largest, words, lanes)
            with k.loop(count) as rank:
                item, into = Order.item(heap[rank]), k.let((outer * count + rank) * step + inner)
                if values:
                    k.store(values + into, (row + item * step).raw())
                if places:
                    k.store(places + into, wide(item))


def _best(
    k: KernelWriter,
    row: Pointer,
    size: Expr,
    step: Expr,
    count: Expr,
    largest: bool,
    words: Pointer,
    lanes: int,
) -> Heap:
    """The words of a row's best items, in order."""
    order = Order.of(k, lambda item: (row + item * step).raw(), row.dtype, largest)
    heap = Heap(k, words, order.reversed())
    with k.loop(count) as item:
        k.store(words + item, order.word(item))
    heap.arrange(count)
    with k.loop(ceil_div(size - count, lanes)) as run:
        first = k.let(index(count) + run * lanes)
        length = k.let(tirx.min(index(size) - first, lanes))
        hopeful: Expr = True
        if row.dtype == "float32" and step == 1 and samples(size)[0] > 4 * lanes:
            any_better = k.register(index(1))
            with k.when(length == lanes):
                worst, seen = (
                    splat((row + Order.item(heap[0])).raw(), lanes),
                    (row + first).raw(lanes),
                )
                beaten = seen <= worst if largest else seen >= worst
                flags = k.let(tirx.Select(beaten, splat(0, lanes), splat(1, lanes)))
                any_better.set(tirx.Cast("int32", folded(k, maximum, flags)))
            hopeful = any_better.get() > 0
        with k.when(hopeful), k.loop(length) as at:
            word = k.let(order.word(first + at))
            with k.when(order.ahead(word, heap[0])):
                heap.sink(word, 0, count)
    heap.drain(count)
    return heap


FAMILY = Family(in_float32(variants), matches=nodes_of("TopK", "topk"))
