"""Calling a C library with no Python in between, and with no compiler at hand.

Python sets a library's objects up once through ctypes, and writes down the calls that each run
makes. libraries.cc makes them.
"""

import contextlib
import ctypes
import importlib.metadata
import os
import sys
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from collage.runtime.cpu import openmp
from collage.runtime.cpu.device import CpuDevice
from collage.runtime.cpu.memory import allocate
from collage.runtime.device import Device

MOST_ARGUMENTS = 18
_VALUE, _SLOT, _SLOT_ADDRESS, _FIRST_EXTENT = -1, -2, -3, -4  # as `Source` in libraries.cc
_CALL = np.dtype(
    [
        ("function", "i8"),
        ("checked", "i8"),
        ("floats", "f4", 2),
        ("tensors", "i8", MOST_ARGUMENTS),
        ("values", "i8", MOST_ARGUMENTS),
    ]
)


@dataclass(frozen=True)
class Tensor:
    """The address of one of the group's arguments or outputs, by position."""

    index: int


@dataclass(frozen=True)
class Extent:
    """The product of some of a tensor's sizes on this call. The last axis is -1."""

    index: int
    axes: Sequence[int]
    positive: bool = False
    """Whether a size of 0 counts as 1."""


@dataclass(frozen=True)
class Slot:
    """One of the numbers that a `SizeTable` has for this call's sizes."""

    index: int


@dataclass(frozen=True)
class SlotAddress:
    """The address of the call's own copy of a `Slot`, which the later slots follow."""

    index: int


@dataclass(frozen=True)
class ByTeam:
    """An argument that has another value while the caller has only one core."""

    with_team: int | Slot
    alone: int | Slot


Whole = int | Tensor | Extent | Slot | SlotAddress


class Resources:
    """Memory and a library's objects, which are released when this is dropped."""

    def __init__(self) -> None:
        self._stack = contextlib.ExitStack()
        weakref.finalize(self, self._stack.close).atexit = False

    def keep(self, value: Any) -> Any:
        self._stack.callback(lambda kept: None, value)
        return value

    def on_unload(self, function: Callable[..., Any], *arguments: Any) -> None:
        self._stack.callback(function, *arguments)

    def memory(self, size: int, weights_of: Device | None = None) -> int:
        array = self.keep(allocate(max(size, 1)))
        if isinstance(weights_of, CpuDevice):
            weights_of.adopted.append(array)
        return int(array.ctypes.data)


class CallList(Resources):
    """One group's calls. One that writes nothing but its outputs serves every context."""

    survives_fork = True
    entry = "c_calls"
    """The native function that makes them."""

    def __init__(self, on_openmp: bool = True, one_at_a_time: bool = False) -> None:
        super().__init__()
        self.on_openmp, self._one_at_a_time = on_openmp, one_at_a_time
        self._lists: tuple[list[Any], list[Any]] = [], []

    def add(self, function: Any, *arguments: Whole | float | ByTeam, checked: bool = False) -> None:
        """If `checked`, a result other than 0 is an error."""
        floats = [item for item in arguments if isinstance(item, float)]
        whole = [item for item in arguments if not isinstance(item, float)]
        whole += [0] * (MOST_ARGUMENTS - len(whole))
        pairs = [(x.with_team, x.alone) if isinstance(x, ByTeam) else (x, x) for x in whole]
        address = ctypes.cast(function, ctypes.c_void_p).value
        for calls, items in zip(self._lists, zip(*pairs, strict=True), strict=True):
            tensors, values = zip(*map(_encoded, items), strict=True)
            calls.append((address, checked, [*floats, 0.0, 0.0][:2], tensors, values))

    def bind(self, context: Any) -> "CallList":
        return self

    def laid_out(self) -> tuple[np.ndarray, list[np.ndarray]]:
        """As `CCalls` in libraries.cc, and the two lists that this points to."""
        tables = [np.zeros(len(calls) + 1, _CALL) for calls in self._lists]
        for table, calls in zip(tables, self._lists, strict=True):
            table[:-1] = calls
        return np.array([*(t.ctypes.data for t in tables), self._one_at_a_time], np.int64), tables


def _encoded(item: Whole) -> tuple[int, int]:
    if isinstance(item, Tensor):
        return item.index, 0
    if isinstance(item, Extent):
        return _FIRST_EXTENT - item.index, sum(1 << -axis for axis in item.axes) | item.positive
    if isinstance(item, Slot | SlotAddress):
        return _SLOT if isinstance(item, Slot) else _SLOT_ADDRESS, item.index
    return _VALUE, item


def open_library(name: str, package: str, versions: Sequence[int]) -> ctypes.CDLL | None:
    """A library from its wheel, this Python's or conda's prefix, or the system, in that order."""
    files = [f"lib{name}.so.{version}" for version in versions]
    places: list[str] = []
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        places += [
            str(f.locate()) for f in importlib.metadata.files(package) or () if f.name in files
        ]
    for prefix in filter(None, (sys.prefix, os.environ.get("CONDA_PREFIX"))):
        places += [str(Path(prefix, "lib", file)) for file in files]
    with openmp.short_spin():
        for place in (*places, *files):
            with contextlib.suppress(OSError):
                library = ctypes.CDLL(place)
                openmp.library()
                return library
    return None
