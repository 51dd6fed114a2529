"""Putting costs from different minutes on one scale, by a fixed piece of work timed beside them."""

import statistics
from collections import deque

from collage.cache import Cache, Cost, digest

_RECENT = 7  # timings, whose median follows the machine's drift and not its hiccups


class Yardstick:
    """The scale is the machine's pace when this cache first measured on it."""

    def __init__(self, cache: Cache, device: str) -> None:
        self._cache, self._key = cache, digest("yardstick", device)
        stored = cache.cost(self._key, "")
        self._usual_ms = stored.ms if stored else None
        self._recent: deque[float] = deque(maxlen=_RECENT)

    def scale(self, ms: float | None) -> float:
        """What to multiply a time by, if the yardstick took `ms` beside it."""
        if not ms:
            return 1.0
        self._recent.append(ms)
        now = statistics.median(self._recent)
        if self._usual_ms is None and len(self._recent) == _RECENT:
            self._usual_ms = now
            self._cache.store_cost(self._key, Cost(now))
        return (self._usual_ms or now) / now
