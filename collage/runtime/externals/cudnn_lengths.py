"""One plan of cuDNN's attention for many lengths, since planning compiles a kernel.

A plan fixes every stride, and strides follow the lengths. So the plan is made for *capacities*,
which are powers of two, and is told the real lengths. Each operand whose length varies is copied
into zeroed memory of that capacity, and the result is copied back out.
"""

import ctypes
import math
from collections import defaultdict
from collections.abc import Callable
from ctypes import c_int, c_size_t, c_void_p
from typing import Any

import numpy as np

from collage.runtime.cuda import plans as cuda_plans
from collage.runtime.cuda.memory import ON_DEVICE, Memory, Owner, aligned
from collage.runtime.cuda.plans import Capacity, Description
from collage.runtime.sizes import Formula

LENGTHS = ("seq_len_q", "seq_len_kv")
"""The roles of the tensors that hold each sequence's real lengths."""
Addresses = dict[str, int]
"""By role."""

_TOKENS, _ELEMENT = 2, 2  # the axis, and the bytes of a 16-bit type
_LEAST = 64


def lengths(description: Description) -> list[Any]:
    """Of the queries, and of the keys."""
    return [description["tensors"][role]["dim"][_TOKENS] for role in "qk"]


def with_capacities(description: Description) -> Description:
    """As it is planned. A padded tensor has the `order` of its axes in memory, and no strides."""
    if description["kind"] != "attention":
        return description
    queries, keys = real = lengths(description)
    if not any(isinstance(length, Formula) for length in real):
        return description
    # cuDNN has kernels of their own for one query, and may have none for one key.
    queries = Capacity(queries, _LEAST, True) if isinstance(queries, Formula) else queries
    keys = Capacity(keys, _LEAST, False) if isinstance(keys, Formula) else keys
    last = {"q": [queries], "y": [queries], "k": [keys], "v": [keys], "mask": [queries, keys]}
    large, tensors = defaultdict[str, int](lambda: 1 << 12), {}
    for role, spec in description["tensors"].items():
        tensors[role] = spec
        if any(isinstance(size, Capacity) for size in last[role]):
            strides = cuda_plans.filled(spec["stride"], lambda size: size.value(large))
            dim = [*spec["dim"][:_TOKENS], *last[role], *spec["dim"][_TOKENS + len(last[role]) :]]
            tensors[role] = {"dim": dim, "order": sorted(range(4), key=lambda a: -strides[a])}
    each = {"dim": [tensors["q"]["dim"][0], 1, 1, 1], "stride": [1] * 4}
    return description | {"tensors": tensors | dict.fromkeys(LENGTHS, each)}


def strides(spec: dict[str, Any]) -> list[int]:
    if "order" not in spec:
        return list(spec["stride"])
    order = spec["order"]
    return [math.prod(spec["dim"][a] for a in order[order.index(axis) + 1 :]) for axis in range(4)]


class Padding:
    """The copies around one plan. They use the first `size` bytes of the workspace."""

    def __init__(self, description: Description, memory: Memory, owner: Owner) -> None:
        self._memory, self._starts, self.size = memory, {}, 0
        self._specs = {r: spec for r, spec in description["tensors"].items() if "order" in spec}
        for role, spec in self._specs.items():
            self._starts[role] = self.size
            self.size += aligned(math.prod(spec["dim"]) * _ELEMENT)
        # Row n says "n" for every sequence, so that a call has no lengths to upload.
        batch = description["tensors"]["q"]["dim"][0]
        column = np.arange(max(lengths(description)) + 1, dtype=np.int32)[:, None]
        table = np.repeat(column, -(-batch // 4) * 4, 1)  # each row on a 16-byte boundary
        place = owner.own(memory.api.create("cudaMalloc", table.nbytes), memory.api.cudaFree)
        self._table, self._pitch = memory.upload(table, place), table.strides[0]

    def run(
        self, attend: Callable[[Addresses], None], given: Addresses, real: list[int], workspace: int
    ) -> None:
        """`real` has the lengths of this call's queries and keys."""
        copies = {role: self._copy(role, *real) for role in self._specs}
        padded = {role: workspace + self._starts[role] for role, c in copies.items() if c.pads}
        if padded:  # a masked key's weight is zero, and zero times stale bytes may be NaN
            self._memory.api.cudaMemsetAsync(workspace, 0, self.size, self._memory.stream)
        for role in padded.keys() - {"y"}:
            copies[role].enqueue(given[role], padded[role], self._memory, inwards=True)
        rows = (self._table + length * self._pitch for length in real)
        attend(given | padded | dict(zip(LENGTHS, rows, strict=True)))
        if "y" in padded:
            copies["y"].enqueue(given["y"], padded["y"], self._memory, inwards=False)

    def _copy(self, role: str, queries: int, keys: int) -> "_Copy":
        dim, order = self._specs[role]["dim"], self._specs[role]["order"]
        depth = math.prod(dim[axis] for axis in order[: order.index(_TOKENS)])
        pitch = strides(self._specs[role])[_TOKENS] * _ELEMENT
        width = keys * _ELEMENT if role == "mask" else pitch
        return _Copy((width, keys if role in "kv" else queries, depth), pitch, dim[_TOKENS])


class _Pitched(ctypes.Structure):
    """One side of cudaMemcpy3DParms: an array, a position and a cudaPitchedPtr."""

    _fields_ = (
        ("unused", c_size_t * 4),
        ("address", c_void_p),
        ("pitch", c_size_t),
        ("width", c_size_t),
        ("rows", c_size_t),
    )


class _Parameters(ctypes.Structure):
    """cudaMemcpy3DParms."""

    _fields_ = (
        ("source", _Pitched),
        ("target", _Pitched),
        ("extent", c_size_t * 3),
        ("kind", c_int),
    )


class _Copy:
    """Between a dense block of bytes by rows by slices, and one with longer rows and slices."""

    def __init__(self, extent: tuple[int, int, int], pitch: int, rows: int) -> None:
        self._extent, self._pitch, self._rows = extent, pitch, rows
        self.pads = extent[:2] != (pitch, rows)

    def enqueue(self, dense: int, padded: int, memory: Memory, inwards: bool) -> None:
        width, rows, _ = self._extent
        sides = [
            _Pitched(address=dense, pitch=width, width=width, rows=rows),
            _Pitched(address=padded, pitch=self._pitch, width=width, rows=self._rows),
        ]
        parameters = _Parameters(*sides[:: 1 if inwards else -1], self._extent, ON_DEVICE)
        memory.api.cudaMemcpy3DAsync(ctypes.byref(parameters), memory.stream)
