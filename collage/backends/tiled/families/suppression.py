"""`NonMaxSuppression`. Boxes come off a heap, so only those that are looked at are sorted."""

import functools
import math
from collections.abc import Iterator, Sequence

from tvm import tirx

from collage.backends.api import Family, Match, Variant
from collage.backends.shared.numbers import Expr, cast
from collage.backends.shared.rules import nodes_of
from collage.backends.tiled.codegen.frame import NOTES, KernelWriter
from collage.backends.tiled.codegen.functions import maximum, minimum
from collage.backends.tiled.codegen.heap import Heap, Order, wide
from collage.backends.tiled.codegen.node_frame import NodeFrame
from collage.backends.tiled.codegen.writer import Pointer, div, index, unravel
from collage.backends.tiled.offering import in_float32
from collage.targets.cpu.target import CpuTarget


def variants(match: Match, cpu: CpuTarget) -> Iterator[Variant]:
    frame = NodeFrame(match.group, ["float32"])
    shape = frame.site.shape(1)

    def write(k: KernelWriter) -> None:
        with k.loop(frame.shape[0]) as at:
            for axis, place in enumerate(unravel(k.let(Order.item((k[NOTES] + at).raw())), shape)):
                k.store(k[frame.output] + (3 * at + axis), wide(place))

    # After the places of the scores that are kept come the heap, and the corners of the kept boxes.
    yield frame.finding(functools.partial(_count, frame), math.prod(shape) + 3 * shape[2], write)


def _count(frame: NodeFrame, k: KernelWriter) -> Expr:
    site, (batch, classes, size) = frame.site, frame.site.shape(1)
    most, overlap = frame.number(k, 2, "int64"), frame.number(k, 3, "float32")
    lowest, where = frame.number(k, 4, "float32"), f"node {site.node.name!r}"
    pairs = zip(site.shape(), (batch, size, 4), strict=True)
    k.check(tirx.all(*(index(a) == index(b) for a, b in pairs)), f"A box at {where} has no score.")
    k.check(tirx.all(overlap >= 0, overlap <= 1), f"The IoU threshold at {where} is not in 0..1.")
    words, total = k.pin(k[NOTES] + batch * classes * size), k.register(index(0))
    kept = [k.pin(words + size, "float32") + at * size for at in range(4)]
    with k.loop(batch * classes) as row:
        scores = k.pin(k[frame.argument(1)] + row * size)
        boxes = k.pin(k[frame.argument(0)] + div(row, classes) * size * 4)
        order = Order.of(k, lambda item: (scores + item).raw(), "float32", largest=True)
        heap, left, count = Heap(k, words, order), k.register(index(0)), k.register(index(0))
        with k.loop(size) as item, k.when(not site.input(4) or (scores + item).raw() > lowest):
            k.store(words + left.get(), order.word(item))
            left.set(left.get() + 1)
        heap.arrange(left.get())
        with k.repeat(tirx.all(left.get() > 0, wide(count.get()) < most)):
            item = k.let(Order.item(heap.take(left.get())))
            left.set(left.get() - 1)
            box = _corners(k, boxes + 4 * item, site.setting("center_point_box", 0))
            hidden = k.register(index(0))
            with k.loop(k.let(count.get())) as at:
                other = [k.let((corner + at).raw()) for corner in kept]
                hidden.set(hidden.get() | cast("int32", _overlaps(k, box, other, overlap)))
            with k.when(hidden.get() == 0):
                for corner, value in zip(kept, box, strict=True):
                    k.store(corner + count.get(), value)
                k.store(k[NOTES] + (total.get() + count.get()), wide(row * size + item))
                count.set(count.get() + 1)
        total.set(total.get() + count.get())
    return total.get()


def _corners(k: KernelWriter, box: Pointer, centred: bool) -> list[Expr]:
    """The least place along each axis, and then the greatest."""
    a, b, c, d = (k.let((box + at).raw()) for at in range(4))
    if centred:
        return [k.let(x) for x in (a - c * 0.5, b - d * 0.5, a + c * 0.5, b + d * 0.5)]
    return [k.let(pick(*pair)) for pick in (minimum, maximum) for pair in ((a, c), (b, d))]


def _overlaps(k: KernelWriter, one: Sequence[Expr], other: Sequence[Expr], most: Expr) -> Expr:
    sides = [k.let(minimum(one[n + 2], other[n + 2]) - maximum(one[n], other[n])) for n in (0, 1)]
    areas = [k.let((box[2] - box[0]) * (box[3] - box[1])) for box in (one, other)]
    common = k.let(sides[0] * sides[1])
    union = k.let(areas[0] + areas[1] - common)
    return tirx.all(*(x > 0 for x in (*sides, *areas, union)), common / union > most)


FAMILY = Family(in_float32(variants), matches=nodes_of("NonMaxSuppression", "suppression"))
