"""Which of a model's outputs return as inputs on the next call."""

import re
from collections.abc import Collection, Iterable

USES_CACHE = "use_cache_branch"
"""The input by which a merged decoder is told that there is a past."""
LAST = "collage/last"
"""The symbol that is 1 on a call that wants only the last position of its outputs."""
BUFFERS = "buffers"
"""The key of a module's metadata, if a call may give all its caches at their full length."""


def room(name: str) -> str:
    """The symbol for how many rows a cache's memory has. It is 0 on a call that has no spare."""
    return f"collage/room/{name}"


def by_their_names(outputs: Iterable[str], inputs: Collection[str]) -> dict[str, str]:
    """Each output's input, where exporters' names say so: `present.0.key`, or `present_k`."""
    found: dict[str, str] = {}
    for output in outputs:
        if parts := re.fullmatch(r"present(?:_key_values)?(.*)", output):
            names = (start + parts[1] for start in ("past", "past_key_values"))
            found.update((output, name) for name in names if name in inputs)
    return found
