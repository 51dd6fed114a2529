"""Errors in the cache. Equal layers share a time, but an error is of one model and its data."""

import math
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from collage.backends.api import fingerprint
from collage.cache import Cache, Cost, digest
from collage.graph.group import Group
from collage.optimizer.candidates.roundings import Rounding
from collage.optimizer.lower.steps import Lowering
from collage.runtime.source import hash_of
from collage.runtime.spec import Arrays

_OPTIMIZER = Path(__file__).parent.parent
_METHOD = [_OPTIMIZER / "accuracy", *(Path(__file__).parent.glob("*_errors.py"))]


class StoredErrors:
    def __init__(self, cache: Cache, lowering: Lowering, calls: Sequence[Arrays]) -> None:
        self._cache, self._lowering, self._calls = cache, lowering, calls

    def get(self, *subject: object) -> float | None:
        found = self._cache.cost(digest(self._scope, subject), "")
        return found.ms if found else None

    def put(self, error: float, *subject: object) -> None:
        if math.isfinite(error):
            self._cache.store_cost(digest(self._scope, subject), Cost(error))

    def key(self, rounding: Rounding) -> str:
        """It tells one backend's roundings from another's, and from its own earlier ones."""
        backend = rounding.backend, self._lowering.versions[rounding.backend]
        return digest(rounding.site, backend, rounding.narrow.precision, rounding.narrow.method)

    @cached_property
    def _scope(self) -> str:
        graph, target = self._lowering.graph, self._lowering.target
        data = [*graph.constants.values(), *(c[name] for c in self._calls for name in sorted(c))]
        wiring = Group(graph, tuple(range(len(graph.nodes)))).key, [n.inputs for n in graph.nodes]
        method = fingerprint(*sorted(_METHOD))
        return digest("errors", method, wiring, hash_of(data), target.device, target.code)
