"""Dividing what is to be measured into parts that fit in memory."""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import TypeVar

from collage.graph.graph import Graph
from collage.graph.sizes import at
from collage.optimizer.lower.steps import Piece
from collage.runtime import host
from collage.runtime.jobs import Trial

K = TypeVar("K")

_VALUES_AT_ONCE = 1 << 30  # bytes
WEIGHTS_AT_ONCE = min(4 << 30, host.memory_bytes() // 6)
"""Bytes of weights that programs timed in turns may hold together. Beyond it they run apart."""


def fit_together(trials: Iterable[Trial]) -> bool:
    return sum(trial.weight_bytes for trial in trials) <= WEIGHTS_AT_ONCE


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
    size = 0
    for pieces in rivals:
        specs = [graph.specs[name] for name, _ in (*pieces[0].inputs, *pieces[0].outputs)]
        size += 4 * sum(at(math.prod(spec.dims), point) for spec in specs if not spec.opaque)
        chunk.append(pieces)
        if size > _VALUES_AT_ONCE:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk
