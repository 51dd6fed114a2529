"""How large a model's values get, which decides whether float16 can hold them."""

import math
from collections.abc import Iterator, Sequence

from collage.graph import narrowing
from collage.graph.graph import Graph
from collage.graph.sizes import at
from collage.optimizer.accuracy.reference import Reference
from collage.runtime.spec import Arrays

_ELEMENTS_AT_ONCE = 1 << 26


def beyond_float16(graph: Graph, reference: Reference, calls: Sequence[Arrays]) -> set[str]:
    """The activations that are too large for it on any of these calls, or too small on all."""
    largest: dict[str, float] = {}
    for names in _batches(graph):
        for values in reference.each(calls, names):
            for name in names:
                largest[name] = max(largest.get(name, 0.0), narrowing.magnitude(values[name]))
    return {name for name, size in largest.items() if not narrowing.in_range(size)}


def _batches(graph: Graph) -> Iterator[list[str]]:
    """Runs of activations that fit in memory together."""
    batch, elements = list[str](), 0
    for name, spec in graph.specs.items():
        if name in graph.activations and name in graph.variables and not spec.opaque:
            batch.append(name)
            if (elements := elements + at(math.prod(spec.dims), 0)) > _ELEMENTS_AT_ONCE:
                yield batch
                batch, elements = [], 0
    if batch:
        yield batch
