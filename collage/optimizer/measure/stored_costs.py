"""Which costs the cache keeps from one run to the next, and under what key."""

import re
from functools import cached_property

from collage.cache import Cache, Cost, digest
from collage.optimizer.lower.steps import Lowering, Piece
from collage.runtime.compare import Tolerance
from collage.runtime.source import hash_of
from collage.runtime.spec import Arrays

_OWN_FAULT = re.compile(r"wrong values|failed to build")
_FROM_THE_SYSTEM = re.compile(
    r"crashed|hung:|alloc|memory|Errno|No such file|not found|cannot (find|open|execute)|denied"
    r"|not permitted|No space|quota|Read-only file|Too many open|unavailable|Killed|ld returned",
    re.IGNORECASE,
)


def would_recur(fault: str) -> bool:
    """Whether a fault is surely the candidate's own, so that no cure of the machine could end it.

    A failure to load or to run never is. Trying again costs little, since kernels are kept.
    """
    if fault.startswith("failed to build") and _FROM_THE_SYSTEM.search(fault):
        return False
    return bool(_OWN_FAULT.match(fault))


class StoredCosts:
    """The cache's entries for one model, on one device, at one of its sizes."""

    def __init__(
        self,
        cache: Cache,
        lowering: Lowering,
        cold: bool,
        point: int,
        sample: Arrays,
        tolerance: Tolerance,
    ) -> None:
        self._cache, self._lowering, self._point = cache, lowering, point
        self._conditions = digest(lowering.target.device, lowering.target.threads, cold)
        self._data = [*lowering.graph.constants.values(), *sample.values()]
        self._tolerance = tolerance

    def get(self, piece: Piece, *aspect: object) -> Cost | None:
        """`aspect` tells apart the things that are known of one piece."""
        cost = self._cache.cost(self._key(piece, aspect), self._scope)
        # Earlier versions kept some of the machine's faults.
        return None if cost and cost.fault and not would_recur(cost.fault) else cost

    def put(self, piece: Piece, cost: Cost, *aspect: object) -> None:
        if not cost.fault:
            self._cache.store_cost(self._key(piece, aspect), cost)
        elif would_recur(cost.fault):
            self._cache.store_cost(self._key(piece, aspect), cost, self._scope)

    def _key(self, piece: Piece, aspect: tuple[object, ...]) -> str:
        """The symbol has the sizes at every point in it already."""
        point = [self._point] if self._point and self._lowering.symbols(piece) else []
        return digest(self._lowering.symbol(piece), self._conditions, *point, *aspect)

    @cached_property
    def _scope(self) -> str:
        """A time holds for any weights, but a rejection only for the data that showed it."""
        return hash_of(self._data, repr(self._tolerance))
