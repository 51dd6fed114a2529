"""Which values can arrive where: bounds that hold for every element, on every valid call.

They start from constants, sizes, and the tables that inputs index. Arithmetic on finite floats
is taken not to overflow, and what an operator's record does not bound may be anything.
"""

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import onnx

from collage.graph.intervals import ANYTHING, Interval, clipped, hull, numbers_of, of_size
from collage.graph.model import Model, captures
from collage.graph.operators import Trait, copied, has, record
from collage.graph.site import Site
from collage.runtime.spec import NATIVE_DTYPES


class Intervals:
    """`tables` has the size of the table that an input indexes, where each call is checked."""

    def __init__(self, model: Model, tables: Mapping[str, int], finite: bool = False) -> None:
        """With `finite`, every node is taken to read finite values, but for constants."""
        self._model = model
        self.escapes: dict[str, Interval] = {}
        """With `finite`, the results that may not be so themselves, and their bounds."""
        self._known = {
            name: clipped(Interval(-size, size - 1), numbers_of(model.spec(name).dtype))
            for name, size in tables.items()
        }
        for name in model.inputs if finite else ():
            self._take_as_finite(name)
        for node in model.nodes:
            for position, name in enumerate(node.output):
                if name:
                    self._known[name] = found = self.given(node, position, self.arriving(node))
                    if finite and self._take_as_finite(name):
                        self.escapes[name] = found

    def _take_as_finite(self, name: str) -> bool:
        """Says whether it was not."""
        found, whole = self[name], numbers_of(self._model.spec(name).dtype)
        if changes := whole.finite and not found.finite:
            self._known[name] = replace(clipped(found, whole), nan=False)
        return changes

    def __getitem__(self, name: str) -> Interval:
        if name not in self._known:
            self._known[name] = self._given(name)
        return self._known[name]

    def is_constant(self, name: str) -> bool:
        return name in self._model.constants

    def arriving(self, node: onnx.NodeProto) -> list[Interval]:
        return [self[name] for name in node.input if name]

    def _given(self, name: str) -> Interval:
        array, dtype = self._model.known(name), self._model.spec(name).dtype
        if array is None or dtype not in NATIVE_DTYPES:
            return ANYTHING if "float" in dtype else numbers_of(dtype)
        if not array.size:
            return Interval(0, 0)
        if array.dtype.kind == "O":
            return hull(map(of_size, array.flat))
        low, high = (pick.reduce(array, None).item() for pick in (np.minimum, np.maximum))
        return ANYTHING if math.isnan(low) else Interval(low + 0, high + 0)

    def given(self, node: onnx.NodeProto, position: int, arriving: list[Interval]) -> Interval:
        """Of one of a node's outputs, from those of the inputs that it has."""
        dtype = self._model.spec(node.output[position]).dtype
        whole = numbers_of(dtype)
        if dtype not in NATIVE_DTYPES:
            return whole
        found = self._exact(node, position, arriving)
        if dtype == "bool":
            return found if found and found.within(whole) and not found.nan else whole
        if "float" not in dtype:
            if found is None or found.nan or not found.within(whole):
                return replace(whole, wraps=has(node, Trait.MAY_WRAP) or found is not None)
            return Interval(int(found.low), int(found.high))
        finite = all(each.finite for each in (*arriving, *map(self.__getitem__, captures(node))))
        if found is None:
            return whole if finite and has(node, Trait.STAYS_FINITE | Trait.PRODUCT) else ANYTHING
        if finite and not has(node, Trait.MAY_BE_INFINITE):
            found = clipped(found, whole)
        with np.errstate(over="ignore"):
            low, high = np.array([found.low, found.high], float).astype(dtype).tolist()
        return Interval(low, high, found.nan)

    def _exact(
        self, node: onnx.NodeProto, position: int, arriving: list[Interval]
    ) -> Interval | None:
        """Of the result before it is fitted to its type."""
        own = dict(zip(filter(None, node.input), arriving, strict=True))
        if (rule := record(node).bounds) is None:
            return hull(own[name] for name in copied(node)) if copied(node) else None
        found = rule(Site(node, self._model), arriving)
        return found[position] if isinstance(found, list) else None if position else found
