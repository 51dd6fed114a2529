"""Choosing which of a session's calls to offer to its model's recording."""

import functools
import random
import re
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from collage.adapters.session import values
from collage.errors import CollageError
from collage.runtime import recording
from collage.runtime.spec import Arrays

T = TypeVar("T")

_CHANCE = random.SystemRandom()  # forked workers must not all draw alike
_MOST_OUTLINES = 10_000
_LARGE, _STEP = 1 << 20, 1 / 16
"""A call of this many bytes is a new extreme only by this much, or a decoder would save each."""


class Recorder:
    """Most calls cost it a random number, and a look at their shapes."""

    def __init__(
        self, folder: Path, model: Path | bytes, types: Mapping[str, str], most_bytes: int
    ) -> None:
        """`types` are those of the inputs, as ONNX Runtime names and orders them."""
        self._folder, self._model, self._most_bytes = folder, model, most_bytes
        self._types = {n: re.sub(r"^optional\((.*)\)$", r"\1", kind) for n, kind in types.items()}
        self._dtypes = {name: values.dtype_of(kind) for name, kind in self._types.items()}
        self._numbers = {name: number for number, name in enumerate(types)}
        self._limit, self._started, self._failed = recording.TICKETS, False, False
        self._ends: dict[str, tuple[int, int]] = {}
        self._outlines: set[tuple[object, ...]] = set()
        self._said: set[str] = set()

    def __call__(self, feed: Mapping[str, Any]) -> None:
        if save := self._guarded(self._consider, feed, False):
            self._guarded(save)

    def ahead(self, feed: Mapping[str, Any]) -> Callable[[], object]:
        """For a call that may write over its inputs. Gives what to do once it has worked."""
        save = self._guarded(self._consider, feed, True)
        return lambda: save and self._guarded(save)

    def _guarded(self, step: Callable[..., T], *arguments: object) -> T | None:
        try:
            return None if self._failed else step(*arguments)
        except (CollageError, LookupError, OSError, TypeError, ValueError) as error:
            self._failed = True
            self._say("Calls", str(getattr(error, "strerror", None) or error))
            return None

    def _array(self, name: str, value: Any) -> Any:
        """What is on a GPU stays there until it is to be saved."""
        if type(value) is np.ndarray and self._dtypes[name]:
            return value
        if not self._dtypes[name] and self._types[name] != "tensor(string)":
            raise TypeError(f"the input {name!r} is a {self._types[name]}")
        value = values.unwrapped(value() if isinstance(value, functools.partial) else value)
        return value if values.is_on_gpu(value) else np.asarray(value, self._dtypes[name] or object)

    def _consider(self, feed: Mapping[str, Any], copy: bool) -> Callable[[], None] | None:
        """What saves the call, if it is wanted."""
        call = {n: self._array(n, value) for n, value in feed.items() if value is not None}
        ticket = _CHANCE.getrandbits(64)
        outline = tuple([(name, array.shape, _switch(array)) for name, array in call.items()])
        if ticket >= self._limit and outline in self._outlines:
            return None
        sizes = {"bytes": sum(map(recording.stored_bytes, call.values()))}
        if 2 * sizes["bytes"] > self._most_bytes:
            why = f"they take over half of record_megabytes={self._most_bytes / 1e6:g}. Allow more"
            self._say("Some calls", why)
            return None
        for name, array in call.items():
            sizes |= {f"{self._numbers[name]}.{at}": size for at, size in enumerate(array.shape)}
            if (value := _switch(array)) is not None:
                sizes[f"{self._numbers[name]}.v"] = value
        if not self._is_extreme(sizes) and ticket >= self._limit:
            if len(self._outlines) < _MOST_OUTLINES:
                self._outlines.add(outline)
            return None
        own = {name: np.array(array) for name, array in call.items()} if copy else call
        return functools.partial(self._save, own, recording.Entry(ticket, sizes))

    def _save(self, call: Arrays, entry: recording.Entry) -> None:
        if not self._started or not self._folder.is_dir():
            recording.start(self._folder, self._model)
            self._started = True
        index = recording.add(
            self._folder,
            entry,
            lambda: {name: np.asarray(array) for name, array in call.items()},
            self._most_bytes,
        )
        self._limit = index.limit
        for key, size in (pair for each in (entry, *index.entries) for pair in each.sizes.items()):
            low, high = self._ends.get(key, (size, size))
            self._ends[key] = min(low, size), max(high, size)

    def _is_extreme(self, sizes: Mapping[str, int]) -> bool:
        step = _STEP if sizes["bytes"] > _LARGE else 0
        for key, size in sizes.items():
            low, high = self._ends.get(key, (np.inf, np.inf))
            if not low - step * abs(size) <= size <= high + step * abs(size):
                return True
        return False

    def _say(self, which: str, why: str) -> None:
        if which not in self._said:
            self._said.add(which)
            name = recording.GIVEN_AS_BYTES if isinstance(self._model, bytes) else self._model
            text = f"{which} to {name} are not being recorded in {self._folder}: {why.rstrip('.')}."
            warnings.warn(text, stacklevel=2)


def _switch(array: Any) -> int | None:
    """The value of a lone whole number, which may choose a branch that is seldom taken."""
    lone = type(array) is np.ndarray and array.size == 1 and array.ndim < 2
    return int(array.item()) if lone and array.dtype.kind in "biu" else None
