"""Symbolic constants as ONNX nodes again, for an engine or the reference to compute."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from collage.graph.sizes import Dim, Factor, Least, Quotient, Size, Symbol
from collage.runtime.externals.region import size_name


class SizeNodes:
    """`nodes` grows with whatever each request needs. Every size in it is an int64[1]."""

    def __init__(self, sources: Mapping[Symbol, tuple[str, int]]) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.fed: list[str] = []
        """The symbols that no value at hand has as a size, and that are inputs instead."""
        self._sources = sources
        self._made: dict[object, str] = {}

    def symbol(self, symbol: Symbol) -> str:
        if symbol not in self._made:
            name = self._made[symbol] = size_name(symbol.name)
            if symbol in self._sources:
                value, axis = self._sources[symbol]
                operands = [self._add("Shape", value), self._numbers([axis])]
                self.nodes.append(helper.make_node("Gather", operands, [name]))
            else:
                self.fed.append(symbol.name)
        return self._made[symbol]

    def constant(self, name: str, array: np.ndarray, element: int) -> None:
        if name not in self._made:
            flat = self._add("Concat", *map(self._size, array.flat), axis=0)
            shaped = self._add("Reshape", flat, self._numbers(array.shape))
            self.nodes.append(helper.make_node("Cast", [shaped], [name], to=element))
            self._made[name] = name

    def _size(self, size: Size) -> str:
        if not isinstance(size, Dim):
            return self._numbers([size])
        if size not in self._made:
            terms = []
            for factors, count in size.terms.items():
                parts = [] if factors and count == 1 else [self._numbers([count])]
                parts += map(self._factor, factors)
                terms.append(functools.reduce(functools.partial(self._add, "Mul"), parts))
            self._made[size] = functools.reduce(functools.partial(self._add, "Add"), terms)
        return self._made[size]

    def _factor(self, factor: Factor) -> str:
        if isinstance(factor, Least):  # old opsets have no Min of integers
            one, other = self._size(factor.one), self._size(factor.other)
            gap = self._add("Abs", self._add("Sub", one, other))
            return self._add(
                "Div", self._add("Sub", self._add("Add", one, other), gap), self._size(2)
            )
        if isinstance(factor, Quotient):
            return self._add("Div", self._size(factor.top), self._size(factor.bottom))
        size = self.symbol(factor)
        return size if factor.step == 1 else self._add("Div", size, self._size(factor.step))

    def _numbers(self, values: object) -> str:
        return self._add("Constant", value=numpy_helper.from_array(np.array(values, np.int64)))

    def _add(self, kind: str, *inputs: str, **settings: Any) -> str:
        name = f"collage/arithmetic/{len(self.nodes)}"
        self.nodes.append(helper.make_node(kind, inputs, [name], **settings))
        return name
