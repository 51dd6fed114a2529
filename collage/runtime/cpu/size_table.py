"""Calling a C library that has to be set up for each size, with Python only on a size's first call.

A group has one list of calls for all sizes. What differs, such as the handle of a kernel, is in
*slots*: a row of numbers for each size. libraries.cc finds the row, and asks Python
to write one if there is none.
"""

import ctypes
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from collage.runtime.cpu.c_calls import CallList
from collage.runtime.sizes import Sizes

MOST_SLOTS = 256  # as in libraries.cc


@dataclass(frozen=True)
class Row:
    slots: Sequence[int]
    owner: object
    """Whatever keeps the handles among them valid."""


class SizeTable:
    """The rows for the `most` sizes that were used last, in any context."""

    def __init__(
        self,
        symbols: Sequence[str],
        make: Callable[[Sizes], Row | None],
        most: int,
        slots: int,
        scratches: int,
    ) -> None:
        """`make` gives None if there is nothing to compute at those sizes.

        The first `scratches` slots are counts of bytes. Calls see the address of that much memory.
        """
        if slots > MOST_SLOTS:
            raise ValueError(f"its calls need {slots} slots, and there are {MOST_SLOTS}")
        self.symbols, self.make, self.scratches = symbols, make, scratches
        widths = len(symbols), 2, 1 + slots
        self._keys, _, self._rows = self._parts = [np.zeros((most, n), np.int64) for n in widths]
        self._owners: dict[int, object] = {}
        addresses = (part.ctypes.data for part in self._parts)
        self.head = np.array([most, len(symbols), slots, scratches, *addresses, 0, 0], np.int64)
        """As `SizeTable` in libraries.cc."""

    def __call__(self, at: int) -> None:
        """Write a row for the sizes that a call has put in its key. No other call uses it."""
        self._owners.pop(at, None)
        row = self.make(dict(zip(self.symbols, self._keys[at].tolist(), strict=True)))
        self._rows[at] = (1, *row.slots) if row else 0
        self._owners[at] = row and row.owner


class CallsBySize(CallList):
    """One context's calls, whose arguments may be a table's slots."""

    entry = "c_calls_by_size"

    def __init__(self, table: SizeTable, context: Any) -> None:
        super().__init__()
        self._table, self._sizes = table, context.sizes

    def laid_out(self) -> tuple[np.ndarray, list[np.ndarray]]:
        """As `CCallsBySize` in libraries.cc, and what that points to."""
        head, tables = super().laid_out()
        symbols = np.array([self._sizes.address(name) for name in self._table.symbols], np.int64)
        fill = ctypes.c_void_p.from_buffer(ctypes.py_object(self._table)).value
        own = self._table.head.ctypes.data, symbols.ctypes.data, fill
        return np.array([*head, *own], np.int64), [*tables, symbols]
