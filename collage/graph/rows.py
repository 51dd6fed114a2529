"""Following an axis back through the graph, to learn what each of its rows depends on."""

import contextlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import onnx

from collage.graph.model import Model
from collage.graph.operators import Trait, has, record
from collage.graph.site import UNKNOWN, Site
from collage.graph.sizes import Size, Symbol, quotient


@dataclass(frozen=True)
class Spot:
    """Where some axis is in a value. It may have been merged with others."""

    axis: int
    inner: Size = 1
    """How many places of `axis` there are from one of its rows to the next."""

    def stride(self, shape: Sequence[Size]) -> Size:
        return self.inner * math.prod(shape[self.axis + 1 :])


def find(stride: Size, size: Size, shape: Sequence[Size]) -> Spot | None:
    """Where rows that are so many elements apart are in this shape, unless it splits them."""
    for axis, own in enumerate(shape):
        inner = quotient(stride, math.prod(shape[axis + 1 :]))
        if inner is not None and quotient(own, inner * size) is not None:
            return Spot(axis, inner)
    return None


def data(node: onnx.NodeProto) -> dict[int, str]:
    """By position, the inputs that are no settings."""
    settings = record(node).settings
    return {at: name for at, name in enumerate(node.input) if name and at not in settings}


def behind(
    model: Model, node: onnx.NodeProto, spot: Spot, size: Size
) -> Mapping[int, Spot | None] | None:
    """For each input in `data`, where the rows are that those of the node's results read.

    None is for an input that every row reads alike. It is all None if one row may read another.
    """
    site, along = Site(node, model), record(node).along
    with contextlib.suppress(*UNKNOWN):
        if has(node, Trait.RESHAPES):
            found = find(spot.stride(site.result_shape), size, site.shape())
            return {0: found} if found else None
        if along is None or (axes := along(site).get(spot.axis)) is None:
            return None
        spots: dict[int, Spot | None] = {}
        for at in data(node):
            axis = axes[at] if at < len(axes) else None
            own = 1 if axis is None else site.shape(at)[axis]
            if own not in (1, site.result_shape[spot.axis]):
                return None
            spots[at] = None if axis is None or own == 1 else Spot(axis, spot.inner)
        return spots
    return None


def traced(
    model: Model,
    nodes: Sequence[onnx.NodeProto],
    results: Mapping[str, Spot | None],
    symbol: Symbol,
) -> dict[str, set[Spot | None]] | None:
    """`behind`, through all these nodes: where the results' rows are in each value read."""
    wanted: dict[str, set[Spot | None]] = {name: {spot} for name, spot in results.items()}
    for node in reversed(nodes):
        if not (spots := {spot for name in node.output for spot in wanted.get(name, ())}):
            continue
        if len(spots) > 1 or has(node, Trait.RANDOM):
            return None
        if (spot := spots.pop()) is None:
            read = dict.fromkeys(model.needs(node) + list(filter(None, node.input)))
        elif (found := behind(model, node, spot, symbol.dim)) is None:
            return None
        else:
            read = {}
            for at, own in found.items():
                wanted.setdefault(node.input[at], set()).add(own)
            if not has(node, Trait.RESHAPES | Trait.SPREADS):
                read = {n: None for at, n in enumerate(node.input) if n and at not in found}
        for name in read:
            wanted.setdefault(name, set()).add(None)
    return wanted


def batched_inputs(model: Model) -> tuple[str, ...]:
    """Those to cut along their first axes, if a call can be cut into any number of rows."""
    free = (s for s in model.symbols if s.given and s.low <= 1 == s.step and not model.state)
    if (batch := next((symbol for symbol in free if independent(model, symbol)), None)) is None:
        return ()
    names = tuple(name for name in model.inputs if batch in model.mentions([name]))
    plain = not any(model.spec(name).opaque for name in (*names, *model.outputs))
    return names if plain and model.defaults.keys().isdisjoint(names) else ()


def independent(model: Model, symbol: Symbol) -> bool:
    """Whether a call can be cut along that size, or calls be stacked, with the same answers.

    It must be the first axis of every output, and of each input that has it.
    """
    size = symbol.dim
    if any((model.spec(name).shape or [0])[0] != size for name in model.outputs):
        return False
    if (
        wanted := traced(model, model.nodes, dict.fromkeys(model.outputs, Spot(0)), symbol)
    ) is None:
        return False
    return all(
        symbol not in model.mentions([name])
        if spot is None
        else model.producer(name) is not None or _leads(model, name, spot, symbol)
        for name, spots in wanted.items()
        for spot in spots
    )


def _leads(model: Model, name: str, spot: Spot, symbol: Symbol) -> bool:
    first, *others = model.spec(name).dims
    alone = all(symbol not in getattr(size, "symbols", ()) for size in others)
    return name in model.inputs and spot == Spot(0) and first == symbol.dim and alone
