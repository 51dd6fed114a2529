"""The steps that make only the last position, on a call of a stream that wants no more.

Going back from the outputs, a step is one if it treats each row by itself, and only such steps read
what it makes. In a decoder that is everything after the last attention.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from collage.backends.api import TirKernel, View
from collage.graph import sizes
from collage.graph.graph import Graph
from collage.graph.sizes import Size, Symbol
from collage.optimizer.lower.steps import Port, Step
from collage.runtime import state

_LAST = Symbol(state.LAST, "", 0, points=(0,))


@dataclass(frozen=True)
class Tail:
    positions: Symbol
    values: frozenset[Port]
    """Those that have only the rows that are wanted."""

    def has(self, step: Step) -> bool:
        return not self.values.isdisjoint(step.outputs or step.inputs)

    def size(self, size: Size) -> Size:
        """What a size becomes there."""
        whole, each = self.positions.dim, sizes.quotient(size, self.positions.dim)
        return size if each is None else each * (whole - _LAST.dim * (whole - 1))


def tail(graph: Graph, steps: Sequence[Step], outputs: Sequence[Port]) -> Tail | None:
    results = [name for name in graph.model.outputs if name not in graph.model.state]
    if not (results and set(results) <= dict(outputs).keys()):
        return None
    if (positions := _positions(graph, results)) is None:
        return None
    cut = [name for name in results if positions.dim in (graph.specs[name].shape or ())]
    whole, values = {port for port in outputs if port[0] not in cut}, set[Port]()
    for step in reversed(steps):
        if (
            step.rows[-1:] == (positions,)
            and isinstance(step.kernel, TirKernel | View)  # a library reads the call's own sizes
            and whole.isdisjoint(step.outputs)
        ):
            values.update(step.outputs)
        elif not step.elementwise or not whole.isdisjoint(step.outputs):
            whole.update(step.inputs)
    for step in steps:
        if step.elementwise and not values.isdisjoint(step.inputs):
            values.update(step.outputs)
    found = Tail(positions, frozenset(values))
    return found if any(step.multiplies and found.has(step) for step in steps) else None


def _positions(graph: Graph, results: Sequence[str]) -> Symbol | None:
    """The size by which a cache grows or starts, or with none, the one that no state has."""
    model = graph.model
    sized = model.mentions(results)
    started = [model.spec(n).shape or () for n in model.state if model.state[n] not in model.inputs]
    growths = [cache.added for cache in graph.caches.values()]
    growths += [shape[-2] for shape in started if len(shape) > 1]
    own = {s for s in sized if s.dim in growths} if growths else sized - model.mentions(model.state)
    return next((s for s in own if model.state and len(own) == 1 and s.given and s.low == 1), None)
