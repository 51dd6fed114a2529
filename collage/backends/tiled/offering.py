"""From a family's kernels to its variants, in every format that is worth measuring."""

from collections.abc import Callable, Iterable, Sequence

from collage.backends.api import Argument, Calibration, Match, Refusal, Variant
from collage.backends.shared.precision import NARROW_TYPES
from collage.backends.tiled.codegen import narrow_edges
from collage.backends.tiled.formats import table
from collage.backends.tiled.formats.base import Format
from collage.graph.graph import Node
from collage.targets.base import Target
from collage.targets.cpu.target import CpuTarget

Variants = Callable[[Match, Target, Calibration | None], list[Variant]]


def in_each_format(kernels: Callable[[Match, CpuTarget, Format], Iterable[Variant]]) -> Variants:
    """`kernels` gives nothing for a format that it has no use for."""

    def variants(match: Match, target: Target, calibration: Calibration | None) -> list[Variant]:
        assert isinstance(target, CpuTarget)
        found, refusals = list[Variant](), []
        for each in table.worth_measuring(target, calibration):
            try:
                found += list(kernels(match, target, each))
            except Refusal as refusal:
                refusals.append(refusal)
        if refusals and not found:
            raise refusals[0]
        if not calibration and (dtype := NARROW_TYPES.get(target.precision)):
            found += narrow_edges.narrowed(match.group, tuple(found), dtype)
        return found

    return variants


def in_float32(kernels: Callable[[Match, CpuTarget], Iterable[Variant]]) -> Variants:
    return in_each_format(lambda m, cpu, each: kernels(m, cpu) if each is table.FLOAT32 else ())


def check_roundable(nodes: Sequence[Node], source: Argument) -> None:
    """An emulation takes a node's own first operand."""
    if any(node.source.input[0] != source for node in nodes):
        raise Refusal("it is not a product of a computed value by a weight")
