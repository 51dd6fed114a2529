"""Which instructions can take the rows of several calls at once. stack.cc runs them so.

Those are the ones that treat each row by itself and read nothing else of a call, as a product by a
weight does. The others, such as attention, run for each call apart.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from collage.graph import rows, sizes
from collage.graph.group import Group
from collage.graph.operators import record
from collage.graph.sizes import Size, Symbol
from collage.runtime.program import Rows, Stacking

_WORTH_SHARING = 1 << 20
"""Bytes of weights. Fewer stay in a core's own cache, where reading them again costs nothing."""
_MANY = 1 << 20  # rows, for a size that an engine finds


def widths(shapes: Sequence[Sequence[Size]], symbols: Sequence[Symbol]) -> list[int] | None:
    """The elements in a row of each, if each has one row for every index of these sizes."""
    count = math.prod(symbol.dim for symbol in symbols)
    found = [sizes.quotient(math.prod(shape), count) for shape in shapes]
    whole = [width for width in found if isinstance(width, int) and width]
    joinable = all(s.low <= 1 <= s.high and s.step == 1 for s in symbols)
    return whole if symbols and joinable and len(whole) == len(found) else None


def row_sizes(group: Group) -> tuple[Symbol, ...]:
    """Its sizes, outermost first, if each row of its results comes from that row of its inputs."""
    model, names = group.graph.model, (*group.inputs, *group.outputs)
    specs = [group.graph.specs[name] for name in names]
    if any(spec.opaque for spec in specs) or any(node.finds for node in group.nodes):
        return ()
    shapes = {spec.name: spec.dims for spec in specs}
    if (own := widths(list(shapes.values()), group.symbols)) is None:
        return ()

    def follows(symbol: Symbol, inner: Sequence[Symbol]) -> bool:
        step = math.prod(each.dim for each in inner)
        pairs = zip(shapes.items(), own, strict=True)
        spots = {n: rows.find(step * width, symbol.dim, shape) for (n, shape), width in pairs}
        nodes = [node.source for node in group.nodes]
        wanted = rows.traced(model, nodes, {name: spots[name] for name in group.outputs}, symbol)
        return (
            all(spots.values())
            and wanted is not None
            and all(wanted.get(name) == {spots[name]} for name in group.inputs)
            and not any(symbol in model.mentions([n]) for n, each in wanted.items() if None in each)
        )

    for order in itertools.permutations(group.symbols):
        if all(follows(symbol, order[at + 1 :]) for at, symbol in enumerate(order)):
            return order
    return ()


def multiplied(group: Group) -> dict[str, int]:
    """The bytes of each constant in its products, whose records say how much work they do."""
    constants = group.graph.constants
    products = (node for node in group.nodes if record(node.source).work)
    names = (name for node in products for name in node.inputs)
    return {name: constants[name].nbytes for name in names if name in constants}


@dataclass
class Stacker:
    """Collects them as a program is written."""

    instructions: list[Rows] = field(default_factory=list)
    weights: dict[str, int] = field(default_factory=dict)
    origins: dict[Symbol, Size] = field(default_factory=dict)
    """For a size that is found, the rows among which it is: a batch's tokens, padding and all."""
    counts: list[Size] = field(default_factory=list)
    """The rows of each product, in the sizes that a call begins with."""

    def found(self, symbol: Symbol, among: Sequence[Symbol]) -> None:
        self.origins[symbol] = self._known(among)

    def add(self, instruction: int, symbols: Sequence[Symbol], count: Size) -> None:
        """`count` is its rows. They may be fewer in a stream that wants only the last position."""
        widest = max(symbols, key=lambda symbol: symbol.high)
        fixed = {symbol.name: 1 for symbol in symbols if symbol is not widest}
        fixed |= {symbol.name: 0 for symbol in sizes.symbols_in([count]).difference(symbols)}
        most = int(min(widest.high, 2**31))
        self.instructions.append(Rows(instruction, sizes.stored(count), widest.name, most, fixed))

    def add_product(
        self, symbols: Sequence[Symbol], shape: Sequence[Size], weights: Mapping[str, int]
    ) -> None:
        count = math.prod(symbol.dim for symbol in symbols)
        more = sizes.quotient(math.prod(shape[:-1]), count) or 1
        self.counts.append(self._known(symbols) * more)
        self.weights.update(weights)

    def finish(self) -> Stacking | None:
        if sum(self.weights.values()) < _WORTH_SHARING:
            return None
        most = max(self.counts, key=lambda count: sizes.bounds(count)[1])
        return Stacking(sizes.stored(most), tuple(self.instructions))

    def _known(self, symbols: Sequence[Symbol]) -> Size:
        return math.prod(s.dim if s.given else self.origins.get(s, _MANY) for s in symbols)
