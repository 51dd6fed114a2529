"""The file of weights. One that would be much larger packed is stored as it is, with recipes."""

import hashlib
import math
import zlib
from collections.abc import Iterable, Mapping
from typing import IO, NamedTuple

import numpy as np

from collage.runtime.cpu.memory import ALIGNMENT
from collage.runtime.native.table import counted, each
from collage.runtime.packing import Weight

_TRANSPOSE, _PAD, _TAKE, _MIX = range(4)
_WORTH_PACKING_LATE = 0.9
"""Packing takes time on each load, so the file must shrink to this share at least."""

Recipe = tuple[int, ...]
"""The steps, as packing.h reads them."""


class Stored(NamedTuple):
    offset: int
    bytes: int
    checksum: int


class Packed(NamedTuple):
    stored: int
    bytes: int
    recipe: Recipe


class WeightFile:
    def __init__(
        self, sources: Mapping[str, np.ndarray], weights: Iterable[Weight], file: IO[bytes]
    ) -> None:
        self.stored: list[Stored] = []
        self.packed: dict[Weight, Packed] = {}
        self._file, self._numbers = file, dict[bytes, int]()
        named: dict[str, list[Weight]] = {}
        for weight in dict.fromkeys(weights):
            named.setdefault(weight.source, []).append(weight)
        alike: dict[bytes, dict[Weight, Recipe | None]] = {}  # tied embeddings have two names
        for name, own in named.items():
            array = sources[name]
            recipes = {weight: _recipe(array, weight) for weight in own}
            alike.setdefault(hashlib.sha256(_as_it_lies(array)).digest(), {}).update(recipes)
        for recipes in alike.values():
            self._add(sources, recipes)

    def _add(self, sources: Mapping[str, np.ndarray], recipes: dict[Weight, Recipe | None]) -> None:
        """Weights that are all made from the same bytes."""
        arrays = {name: sources[name] for name in {weight.source for weight in recipes}}
        packed = sum({r: weight.nbytes for weight, r in recipes.items() if r is not None}.values())
        first, source = next(iter(arrays.values())), None
        if first.nbytes < _WORTH_PACKING_LATE * packed:
            source = self._store(_as_it_lies(first))
        for weight, recipe in recipes.items():
            if source is None or recipe is None:
                array = np.ascontiguousarray(weight.pack(arrays[weight.source]), weight.dtype)
                self.packed[weight] = Packed(self._store(_as_it_lies(array)), weight.nbytes, ())
            else:
                self.packed[weight] = Packed(source, weight.nbytes, recipe)

    def _store(self, data: memoryview) -> int:
        number = self._numbers.setdefault(hashlib.sha256(data).digest(), len(self.stored))
        if number == len(self.stored):
            start, padding = self._file.tell(), bytes(-len(data) % ALIGNMENT)
            self._file.writelines([data, padding])
            checksum = zlib.crc32(padding, zlib.crc32(data))
            self.stored.append(Stored(start, self._file.tell() - start, checksum))
        return number


def _is_transposed(array: np.ndarray) -> bool:
    return array.flags.f_contiguous and not array.flags.c_contiguous


def _as_it_lies(array: np.ndarray) -> memoryview:
    return (array.T if _is_transposed(array) else array).reshape(-1).view(np.uint8).data


def _recipe(array: np.ndarray, weight: Weight) -> Recipe | None:
    """From `_as_it_lies`. None if it has a step that only Python can take."""
    shape, steps, item = list(array.shape), weight.steps, array.itemsize
    if _is_transposed(array):
        shape, steps = shape[::-1], (("transpose", range(array.ndim)[::-1]), *steps)
    made = []
    for step in steps:
        match step:
            case ("reshape", new):
                shape = list(new)
                continue
            case ("transpose", axes):
                kind, numbers = _TRANSPOSE, [item, *counted(shape), *counted(list(axes))]
                shape = [shape[axis] for axis in axes]
            case ("pad", axis, size):
                inner = item * math.prod(shape[axis + 1 :])
                kind, numbers = _PAD, [math.prod(shape[:axis]), shape[axis] * inner]
                shape[axis] = size
            case ("take", axis, indices):
                inner, length = item * math.prod(shape[axis + 1 :]), shape[axis]
                places = counted([index % length for index in indices])
                kind, numbers = _TAKE, [math.prod(shape[:axis]), length, inner, *places]
                shape[axis] = len(indices)
            case ("mix", matrix) if array.dtype == np.float32:
                bits = np.array(matrix, np.float32).view(np.int32).ravel().tolist()
                kind, numbers = _MIX, [shape[0], math.prod(shape[1:]), *counted(bits)]
                shape[0] = len(matrix)
            case _:
                return None
        made.append([kind, item * math.prod(shape), *numbers])
    if array.dtype != weight.dtype or not weight.nbytes:
        return None
    return tuple(each(made)) if made else ()
