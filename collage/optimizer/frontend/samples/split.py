"""The real calls that an error budget needs, and which of them are held out."""

import hashlib
import math

import numpy as np

from collage.errors import OptionError
from collage.runtime.spec import Arrays

LEAST_CALLS, _LEAST_DISTINCT = 16, 12  # real traffic has some repeats
_MOST_CALLS = 128  # more would only take longer
_HELD_OUT = 1 / 4
_HOW = (
    "Save real calls, one a file, with numpy.savez('calls/00.npz', **feed), and give the folder "
    "with --inputs calls (in Python, inputs=[feed, ...])."
)


def distinct(given: list[Arrays]) -> list[Arrays]:
    """The calls without their repeats. There must be enough."""
    calls = list({_contents(call): call for call in given}.values())
    if not given:
        raise OptionError(
            f"--max-error needs {LEAST_CALLS} or more real calls in --inputs, since the error on "
            f"made-up data says nothing about yours. {_HOW}"
        )
    if len(given) < LEAST_CALLS or len(calls) < _LEAST_DISTINCT:
        repeats = f", of which only {len(calls)} differ" if len(calls) < len(given) else ""
        raise OptionError(
            f"--max-error needs {LEAST_CALLS} or more different real calls, and --inputs has "
            f"{len(given)}{repeats}. {_HOW}"
        )
    return calls


def split(calls: list[Arrays]) -> tuple[list[Arrays], list[Arrays]]:
    """Those to choose by, and those held out. It is the same in every run, for the cache's sake."""
    order = np.random.default_rng(0).permutation(len(calls))[:_MOST_CALLS]
    count = math.ceil(len(order) * _HELD_OUT)
    return [calls[index] for index in order[count:]], [calls[index] for index in order[:count]]


def _contents(call: Arrays) -> bytes:
    found = hashlib.sha256()
    for name in sorted(call):
        value = call[name]
        if isinstance(value, np.ndarray) and value.dtype.kind != "O":
            found.update(repr((name, value.shape)).encode() + value.tobytes())
        else:
            found.update(repr((name, np.asarray(value, object).tolist())).encode())
    return found.digest()
