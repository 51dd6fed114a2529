"""How far the model's outputs move when some of its values are disturbed."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import TypeVar

from collage.errors import ModelError
from collage.graph.graph import Graph, Node
from collage.graph.sizes import measure
from collage.optimizer.accuracy.budget import relative_l2
from collage.optimizer.accuracy.reference import of_nodes, size_feed
from collage.runtime.spec import Arrays

K = TypeVar("K")


def output_errors(
    graph: Graph, call: Arrays, disturbances: Mapping[K, Arrays], threads: int
) -> dict[K, float]:
    """For each set of values that replace the model's own, the worst output's relative error.

    The model is cut after each value that is replaced. Each part is loaded once, and run only for
    the disturbances that have reached it, so one costs the work that lies after it and no more.
    """
    exact, changed = dict(call), {key: dict[str, object]() for key in disturbances}
    broken: set[K] = set()
    anchors = {symbol.anchor for symbol in graph.model.symbols}
    for nodes in _parts(graph, [name for values in disturbances.values() for name in values]):
        made, last = [name for node in nodes for name in node.outputs], nodes[-1].index

        def lives(name: str, last: int = last) -> bool:
            needed = name in graph.results or name in anchors
            return needed or max(graph.consumers[name], default=-1) > last

        reference, reads = of_nodes(graph, nodes, threads)
        wanted = list(filter(lives, made))
        reached = [key for key, own in changed.items() if not own.keys().isdisjoint(reads)]
        feeds = [_fed(graph, exact | own) for own in ({}, *(changed[key] for key in reached))]
        base, *results = reference.attempts(feeds, wanted)
        if isinstance(base, Exception):
            raise ModelError(f"The reference cannot run the model in parts: {base}") from base
        for key, result in zip(reached, results, strict=True):
            if isinstance(result, Exception):  # a size or an index has changed with the data
                broken.add(key)
                del changed[key]
            else:
                changed[key] |= {name: result[name] for name in wanted}
        exact = {name: value for name, value in (exact | base).items() if lives(name)}
        for key, own in changed.items():
            own |= {name: value for name, value in disturbances[key].items() if name in wanted}
            changed[key] = {name: value for name, value in own.items() if lives(name)}
    return dict.fromkeys(broken, 1.0) | {
        key: max((relative_l2(own[n], exact[n]) for n in graph.results & own.keys()), default=0.0)
        for key, own in changed.items()
    }


def _parts(graph: Graph, names: Sequence[str]) -> Iterator[list[Node]]:
    cuts = sorted({0, len(graph.nodes), *(graph.producers[name] + 1 for name in names)})
    return (graph.nodes[start:end] for start, end in itertools.pairwise(cuts))


def _fed(graph: Graph, values: Arrays) -> Arrays:
    known = (symbol for symbol in graph.model.symbols if symbol.anchor in values)
    return values | size_feed(measure(known, values))
