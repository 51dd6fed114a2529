"""`GridSample` and `RoiAlign`. A point's places and weights are found once for all channels."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator

from tvm import tirx

from collage.backends.api import Family, Match, Refusal, Variant
from collage.backends.shared.numbers import Expr, cast, splat
from collage.backends.shared.rules import nodes_of
from collage.backends.tiled.codegen.frame import KernelWriter
from collage.backends.tiled.codegen.functions import maximum, maximum_or_nan
from collage.backends.tiled.codegen.node_frame import NodeFrame
from collage.backends.tiled.codegen.writer import ceil_div, index, least, unravel
from collage.backends.tiled.offering import in_float32
from collage.graph import layout
from collage.graph.graph import Graph
from collage.graph.operators.sampling import taps
from collage.targets.cpu.target import CpuTarget

_TASK = 64  # points
_LARGEST_REGION = 2.0**20  # pixels on a side

Write = Callable[[NodeFrame, int, KernelWriter], None]


def _in_each_layout(write: Write) -> Callable[[Match, CpuTarget], Iterator[Variant]]:
    """Channels-last is the faster, but few points do not pay for a conversion."""

    def variants(match: Match, cpu: CpuTarget) -> Iterator[Variant]:
        frame = NodeFrame(match.group, ["float32"])
        site, forms = frame.site, (layout.CHANNELS_LAST, layout.PLAIN)
        if site.dtype(1) != "float32" or not isinstance(site.shape()[1], int):
            raise Refusal("it takes float32, and a fixed number of channels")
        if match.group.nodes[0].finds:
            raise Refusal("its shapes are not known")
        for pair in itertools.product(forms, forms):
            own = frame.in_forms(*zip((site.input(0), frame.output), pair, strict=True))
            yield own.variant("", own.arguments, functools.partial(write, own, cpu.lanes))

    return variants


def _grid_sample(frame: NodeFrame, lanes: int, k: KernelWriter) -> None:
    site, (batch, channels, *sizes) = frame.site, frame.site.shape()
    per_image, per_channel, *steps = frame.strides(frame.argument(0), site.shape())
    result, points = frame.strides(frame.output, frame.shape), math.prod(frame.shape[2:])
    with k.parallel(batch * (tasks := ceil_div(points, _TASK))) as task:
        item, part = map(k.let, unravel(task, (batch, tasks)))
        image = k.pin(k[frame.argument(0)] + item * per_image)
        with k.loop(least(_TASK, index(points) - part * _TASK)) as at:
            point = k.let(part * _TASK + at)
            given = k[frame.argument(1)] + (item * points + point) * len(sizes)
            place = [k.let((given + axis).raw()) for axis in reversed(range(len(sizes)))]
            found = list(taps(site, place, list(map(index, sizes)), k.let))
            pixels = [
                k.pin(image + sum(map(operator.mul, t.place, map(index, steps)))) for t in found
            ]
            into = k.pin(k[frame.output] + (item * result[0] + point * _step(frame)))

            def vector(first: Expr, count: int) -> None:
                total = zero = splat(0, count)
                for tap, pixel in zip(found, pixels, strict=True):
                    value = (pixel + first * per_channel).raw(count, per_channel)
                    total = k.let(
                        tirx.Select(tap.counts, value, zero) * splat(tap.weight, count) + total
                    )
                k.store(into + first * result[1], total, result[1])

            k.vectors(channels, lanes if per_channel == 1 else 1, vector)


def _step(frame: NodeFrame) -> Expr:
    """From one of the result's pixels to the next."""
    return 1 if frame.layouts[frame.output] == layout.PLAIN else frame.shape[1]


def _roi_align(frame: NodeFrame, lanes: int, k: KernelWriter) -> None:
    site, (_, channels, *_), (count, _, *bins) = frame.site, frame.site.shape(), frame.shape
    per_image, per_channel, *steps = frame.strides(frame.argument(0), site.shape())
    result, is_mean = frame.strides(frame.output, frame.shape), site.setting("mode") != b"max"
    _check_regions(frame, k)
    with k.parallel(count * bins[0]) as task:
        region, line = map(k.let, unravel(task, (count, bins[0])))
        owner = cast("int32", (k[frame.argument(2)] + region).raw())
        image = k.pin(k[frame.argument(0)] + owner * per_image)
        down, across = (_Bins(frame, k, region, axis) for axis in range(2))
        samples = k.let(down.samples * across.samples)
        with k.loop(bins[1]) as column:
            into = k.pin(
                k[frame.output] + (region * result[0] + (line * bins[1] + column) * _step(frame))
            )

            def vector(first: Expr, width: int) -> None:
                total, zero = k.register(splat(0 if is_mean else -math.inf, width)), splat(0, width)
                with k.loop(down.samples) as i:
                    rows, level = down.taps(line, i)
                    with k.loop(across.samples) as j:
                        (columns, beside), terms = across.taps(column, j), []
                        for (y, a), (x, b) in itertools.product(rows, columns):
                            pixel = image + (y * steps[0] + x * steps[1] + first * per_channel)
                            terms.append(k.let(pixel.raw(width, per_channel) * splat(a * b, width)))
                        combine = (
                            operator.add if is_mean else lambda a, b: k.let(maximum_or_nan(a, b))
                        )
                        value = functools.reduce(combine, terms)
                        value = k.let(tirx.Select(tirx.all(level, beside), value, zero))
                        total.set(combine(total.get(), value))
                value = (
                    total.get() / splat(cast("float32", samples), width) if is_mean else total.get()
                )
                k.store(into + first * result[1], tirx.Select(samples > 0, value, zero), result[1])

            k.vectors(channels, 4 * lanes if per_channel == 1 else lanes, vector)


def _check_regions(frame: NodeFrame, k: KernelWriter) -> None:
    site, (batch, _, *sizes), count = frame.site, frame.site.shape(), frame.shape[0]
    where, scale = f"node {site.node.name!r}", abs(site.setting("spatial_scale", 1.0))
    fits = [index(site.shape(at)[0]) == index(count) for at in (1, 2)]
    fits += [index(site.shape(1)[1]) == 4, index(math.prod(sizes)) > 0]
    k.check(tirx.all(*fits), f"The shapes at {where} do not fit each other.")
    largest = math.inf if site.setting("sampling_ratio") else _LARGEST_REGION
    with k.loop(count) as region:
        owner = (k[frame.argument(2)] + region).raw()
        inside = tirx.all(owner >= 0, owner < cast("int64", index(batch)))
        k.check(inside, f"A region at {where} names an image that is not in the batch.")
        corners = ((k[frame.argument(1)] + (4 * region + at)).raw() for at in range(4))
        near = (tirx.abs(corner) * scale < splat(largest, 1) for corner in corners)
        k.check(tirx.all(*near), f"A region at {where} is not finite, or is far too large.")


class _Bins:
    """Those of one region, along one axis."""

    def __init__(self, frame: NodeFrame, k: KernelWriter, region: Expr, axis: int) -> None:
        site, self._k = frame.site, k
        usual = b"half_pixel" if site.opset >= 16 else b"output_half_pixel"
        centred = site.setting("coordinate_transformation_mode", usual) == b"half_pixel"
        corners = k[frame.argument(1)] + (4 * region + 1 - axis)
        self._start, end = (
            k.let((corners + at).raw() * site.setting("spatial_scale", 1.0) - 0.5 * centred)
            for at in (0, 2)
        )
        length = k.let(end - self._start)
        length = length if centred else maximum(length, splat(1, 1))
        self._width, self._size = (
            k.let(length / float(frame.shape[2 + axis])),
            index(site.shape()[2 + axis]),
        )
        adaptive = tirx.max(cast("int32", tirx.ceil(self._width)), 0)
        self.samples = k.let(index(site.setting("sampling_ratio") or adaptive))

    def taps(self, at: Expr, sample: Expr) -> tuple[list[tuple[Expr, Expr]], Expr]:
        """A sample's two pixels with their weights, and whether it is near enough to count."""
        k, size = self._k, self._size
        at, sample, count, last = (
            cast("float32", index(n)) for n in (at, sample, self.samples, size - 1)
        )
        x = k.let(self._start + at * self._width + (sample + 0.5) * self._width / count)
        near = k.let(tirx.all(x >= -1, x <= last + 1))
        x = k.let(tirx.min(maximum(x, splat(0, 1)), last))
        low = k.let(tirx.min(cast("int32", x), size - 1))
        part = k.let(x - cast("float32", low))
        return [(low, 1 - part), (k.let(tirx.min(low + 1, size - 1)), part)], near


def _grids(graph: Graph) -> Iterator[Match]:
    for kind in ("GridSample", "com.microsoft.GridSample"):
        yield from (m for m in nodes_of(kind, "gridsample")(graph) if not m.group.nodes[0].opaque)


GRID = Family(in_float32(_in_each_layout(_grid_sample)), matches=_grids)
REGIONS = Family(in_float32(_in_each_layout(_roi_align)), matches=nodes_of("RoiAlign", "roialign"))
