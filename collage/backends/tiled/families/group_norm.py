"""Group and instance normalization of a channels-last image, and the elementwise work after it.

Before opset 18, exporters write the first as the second between two reshapes. The sums are in
float64, where a variance from squares loses no digit that float32 has.
"""

import itertools
import math
from collections.abc import Iterator

from tvm import tirx

from collage.backends.api import Family, FusionRule, Match, Refusal, Variant
from collage.backends.shared.expressions import ELEMENTWISE
from collage.backends.shared.numbers import Expr, cast, vector_of
from collage.backends.tiled.codegen.frame import Frame, KernelWriter
from collage.backends.tiled.codegen.writer import Pointer, ceil_div, div, index, least, unravel
from collage.backends.tiled.offering import in_float32
from collage.graph import layout
from collage.graph.graph import Node
from collage.graph.group import Group
from collage.graph.site import Site
from collage.targets.cpu.target import CpuTarget

_TASK, _FEWEST_PIXELS = 16384, 32  # elements, and pixels, whose sums are added up apart
_SPELLINGS = [["GroupNormalization"], ["InstanceNormalization"]]
_SPELLINGS += [["Reshape", "InstanceNormalization", "Reshape"]]


def _spelling(group: Group) -> list[Node]:
    """The nodes of the normalization that starts where the group does, or none."""
    graph, chain = group.graph, [group.nodes[0]]
    while len(chain) < 3 and len(after := graph.successors[chain[-1].index]) == 1:
        chain += [graph.nodes[index] for index in after]
    for names in _SPELLINGS:
        nodes = chain[: len(names)]
        if [node.op for node in nodes] == names and not any(node.opaque for node in nodes):
            if all(a.outputs[0] == b.source.input[0] for a, b in itertools.pairwise(nodes)):
                return nodes
    return []


def _fuses(group: Group) -> bool:
    own = {node.index for node in _spelling(group)}
    return all(node.index in own or ELEMENTWISE.issuperset(node.ops) for node in group.nodes)


def variants(match: Match, cpu: CpuTarget) -> Iterator[Variant]:
    graph, nodes = match.group.graph, _spelling(match.group)
    if nodes[-1].index not in match.group.indices:
        raise Refusal("it takes a reshape only as a part of a whole group normalization")
    frame = Frame(match.group, layout.CHANNELS_LAST)
    site = Site(nodes[len(nodes) // 2].source, graph.model)
    source, result = nodes[0].source.input[0], nodes[-1].outputs[0]
    if any(frame.layouts.get(name) != frame.form for name in (source, frame.output)):
        raise Refusal("its input or its result is not a channels-last image")
    batch, channels, *sizes = shape = site.shape(source)
    groups, pixels = site.setting("num_groups", site.shape()[1]), math.prod(sizes)
    fixed = isinstance(channels, int) and isinstance(groups, int)
    if not fixed or channels % groups or (site.shape()[0], site.shape(result)) != (batch, shape):
        raise Refusal("what it normalizes is no fixed group of one image's channels")
    terms = [(graph.argument(site.input(at)), channels // site.shape(at)[0]) for at in (1, 2)]
    epilogue, width = frame.epilogue(graph.variables[result]), channels // groups
    block = max(_TASK // channels, _FEWEST_PIXELS)
    blocks = ceil_div(pixels, block)

    def each_pixel(k: KernelWriter, task: Expr) -> tuple[Expr, Expr, Expr]:
        """A task's image, its first row, and how many it has."""
        image, part = map(k.let, unravel(task, (batch, blocks)))
        count = k.let(least(block, index(pixels) - part * block))
        return image, k.let(image * pixels + part * block), count

    def add_up(k: KernelWriter, task: Expr, sums: Pointer) -> None:
        _, first, count = each_pixel(k, task)
        k.tiles(2 * channels, cpu.lanes, lambda at, n: k.store(sums + at, _wide(0, n)))
        with k.loop(count) as row:
            pixel = k.pin(k[source] + (first + row) * channels)

            def vector(at: Expr, n: int) -> None:
                x = k.let(cast("float64", (pixel + at).load(n)))
                k.store(sums + at, (sums + at).raw(n) + x)
                k.store(sums + (channels + at), x * x + (sums + (channels + at)).raw(n))

            k.tiles(channels, cpu.lanes, vector)

    def conclude(k: KernelWriter, sums: Pointer, first: Expr, into: Pointer) -> None:
        """The mean, the factor and the shift of each channel in the group that starts here."""
        totals = [k.register(_wide(0)) for _ in range(2)]
        with k.loop(blocks) as part, k.loop(width) as at:
            for n, total in enumerate(totals):
                total.set(total.get() + (sums + ((2 * part + n) * channels + first + at)).raw())
        count = cast("float64", index(pixels * width))
        mean = k.let(totals[0].get() / count)
        variance = cast("float32", tirx.abs(totals[1].get() / count - mean * mean))
        factor = k.let(1.0 / tirx.sqrt(variance + site.setting("epsilon", 1e-5)))
        with k.loop(width) as at:
            scale, shift = ((k[name] + div(first + at, run)).load() for name, run in terms)
            for n, value in enumerate((cast("float32", mean), factor * scale, shift)):
                k.store(into + (n * channels + first + at), value)

    def write(k: KernelWriter) -> None:
        sums = k.scratch(batch * blocks * 2 * channels, "float64")
        found = k.scratch(batch * 3 * channels)
        with k.parallel(batch * blocks) as task:
            add_up(k, task, k.pin(sums + task * 2 * channels))
        with k.parallel(batch * groups) as task:
            image, group = map(k.let, unravel(task, (batch, groups)))
            own = k.pin(sums + image * blocks * 2 * channels)
            conclude(k, own, group * width, k.pin(found + image * 3 * channels))
        with k.parallel(batch * blocks) as task:
            image, first, count = each_pixel(k, task)
            known = k.pin(found + image * 3 * channels)
            with k.loop(count) as row:
                pixel = k.pin(k[source] + (first + row) * channels)

                def vector(at: Expr, n: int) -> None:
                    mean, factor, shift = ((known + (i * channels + at)).load(n) for i in range(3))
                    value = ((pixel + at).load(n) - mean) * factor + shift
                    epilogue.store(k, first + row, at, value)

                k.tiles(channels, 2 * cpu.lanes, vector)

    yield frame.variant("", [source, *(name for name, _ in terms), *epilogue.arguments], write)


def _wide(value: float, lanes: int = 1) -> Expr:
    return vector_of(value, "float64", lanes)


FAMILY = Family(
    in_float32(variants), rules=[FusionRule("group_norm", lambda g: bool(_spelling(g)), _fuses)]
)
