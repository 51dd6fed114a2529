"""Which elements of an operator's result depend on which of its inputs': the usual patterns.

A record's `along` gives the axes of its results that nothing crosses. For each, it has the axis of
every input that moves with it: results at one index read that input only at the same index, or at 0
if it is broadcast. None stands for an input that is read alike at every index.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence

from collage.graph.site import Site

Along = Mapping[int, Sequence[int | None]]


def broadcasting(site: Site, count: int | None = None) -> Along:
    """Every axis, with the first `count` inputs lined up at their last axes."""
    rank = len(site.result_shape)
    lacking = [rank - len(site.shape(name)) if name else rank for name in site.node.input[:count]]
    return {axis: [axis - n if axis >= n else None for n in lacking] for axis in range(rank)}


def except_for(
    crossed: Callable[[Site], Iterable[int]], every_input: bool = False
) -> Callable[[Site], Along]:
    """For an operator that keeps its first input's axes, and works across those that are given."""

    def along(site: Site) -> Along:
        rank, count = len(site.shape()), len(site.node.input) if every_input else 1
        others = sorted(set(range(rank)) - {axis % rank for axis in crossed(site)})
        kept = others if len(site.result_shape) == rank else range(len(others))
        return {at: [axis] * count for at, axis in zip(kept, others, strict=True)}

    return along


def one_axis(default: int, every_input: bool = False) -> Callable[[Site], Along]:
    """For one that works across its attribute `axis`."""
    return except_for(lambda site: [site.setting("axis", default)], every_input)


def from_axis(default: int) -> Callable[[Site], Along]:
    """For one that works across its attribute `axis`, and all the later ones."""
    return except_for(
        lambda site: range(site.setting("axis", default) % (n := len(site.shape())), n)
    )


def by_batch(site: Site) -> Along:
    return {0: [0]}


def by_rows(site: Site) -> Along:
    """For a product by a matrix that is the same for every row."""
    site.require(not site.setting("transA") and len(site.shape()) == len(site.result_shape))
    return {axis: [axis] for axis in range(len(site.shape()) - 1)}
