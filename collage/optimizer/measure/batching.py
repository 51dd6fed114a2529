"""Dividing what is to be measured into parts that fit in memory."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TypeVar

from collage.graph.graph import Graph
from collage.graph.sizes import at
from collage.optimizer.lower.steps import Piece
from collage.runtime import host
from collage.runtime.jobs import Trial

K = TypeVar("K")

VALUES_AT_ONCE = 1 << 30
"""Bytes of the reference's values, or of working memory for programs that are timed in turns."""
WEIGHTS_AT_ONCE = min(4 << 30, host.memory_bytes() // 6)
"""Bytes of weights that programs timed in turns may hold together. Beyond it they run apart."""


def fit_together(trials: Sequence[Trial]) -> bool:
    weights, values = (sum(t.weight_bytes for t in trials), sum(t.value_bytes for t in trials))
    return weights <= WEIGHTS_AT_ONCE and values <= VALUES_AT_ONCE


def heats(trials: Mapping[K, Trial]) -> Iterator[dict[K, Trial]]:
    """The trials in as few sets as fit in memory together."""
    heat: dict[K, Trial] = {}
    for key, trial in trials.items():
        if heat and not fit_together([*heat.values(), trial]):
            yield heat
            heat = {}
        heat[key] = trial
    if heat:
        yield heat


def chunks(rivals: Iterable[list[Piece]], graph: Graph, point: int) -> Iterator[list[list[Piece]]]:
    """Sets of rivals, in runs whose reference values fit in memory together."""
    chunk: list[list[Piece]] = []
    held: dict[str, int] = {}
    for pieces in rivals:
        specs = [graph.specs[name] for name, _ in (*pieces[0].inputs, *pieces[0].outputs)]
        own = {s.name: 4 * at(math.prod(s.dims), point) for s in specs if not s.opaque}
        if chunk and own.keys() - held and sum((held | own).values()) > VALUES_AT_ONCE:
            yield chunk
            chunk, held = [], {}
        chunk.append(pieces)
        held |= own
    if chunk:
        yield chunk
