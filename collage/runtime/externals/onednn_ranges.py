"""Runs one oneDNN primitive at any size. The blob is as in `onednn`, with formulas for sizes.

oneDNN's own run-time dimensions are only for products, and lose their fast kernel. So each size has
its own primitives, made on its first call. They hold no memory: a call wraps its tensors and its
thread's scratch memory in oneDNN's objects, and so all contexts share them.
"""

import ctypes
import json
from dataclasses import dataclass
from typing import Any

import numpy as np

from collage.errors import RangeError
from collage.runtime import forks
from collage.runtime.cpu import openmp
from collage.runtime.cpu.c_calls import ByTeam, Slot, SlotAddress, Tensor
from collage.runtime.cpu.size_table import CallsBySize, Row, SizeTable
from collage.runtime.device import Device
from collage.runtime.externals import Weights
from collage.runtime.externals.onednn import ROLES, Handle, Layer, Objects, version
from collage.runtime.sizes import Formula, Sizes

MOST_SIZES, MOST_IMAGE_SIZES = 512, 64
"""For each layer. The code for a window over an image is much larger than that for a product."""
_QUERY_ARGUMENT = 255
_SRC, _DST, _WEIGHTS, _SCRATCH, _SRC_SCALE = (
    ROLES[role] for role in ("src", "dst", "weights", "scratch", "src_scale")
)
# The slots: memory, the primitives for a team and for a caller alone, and then the bindings.
_MAIN_SCRATCH, _NARROW, _CONVERSION_SCRATCH, _WITH_TEAM, _ALONE, _CONVERSION, _PACKED = range(7)
_FIRST_BINDING = 7


def load(blob: bytes, weights: Weights, device: Device) -> "_AnySize":
    return _AnySize(blob, weights, device)


@dataclass(frozen=True)
class _Stage:
    """One execution of a primitive, at any size."""

    primitive: Slot | ByTeam
    addresses: dict[int, Tensor | Slot]
    """By role."""


class _AnySize:
    on_openmp = survives_fork = True

    def __init__(self, blob: bytes, weights: Weights, device: Device) -> None:
        typical = json.loads(blob)["typical"]
        layer = Layer(_at(blob, typical))
        planner = _Planner(blob, layer, weights, device)
        self._engine, self._stages = layer.engine, planner.stages
        self._typical = planner.row(typical)  # so that a forked worker shares the packed weights
        most = MOST_IMAGE_SIZES if "window" in layer.spec else MOST_SIZES
        slots = _FIRST_BINDING + 3 * sum(len(stage.addresses) for stage in self._stages)
        scratches = 1 + (_CONVERSION_SCRATCH if layer.narrow_src else _MAIN_SCRATCH)
        self._table = SizeTable(list(typical), planner.row, most, slots, scratches)

    def bind(self, context: Any) -> CallsBySize:
        """A stage's slots are a role and room for a memory object, for each role, then layouts."""
        calls, first = CallsBySize(self._table, context), _FIRST_BINDING
        calls.keep(self)
        own = Objects(calls, self._engine)
        dnnl, engine, stream = own.dnnl, own.engine.value or 0, own.stream.value or 0
        for stage in self._stages:
            count = len(stage.addresses)
            for at, address in enumerate(stage.addresses.values()):
                memory, layout = SlotAddress(first + 2 * at + 1), Slot(first + 2 * count + at)
                calls.add(dnnl.dnnl_memory_create, memory, layout, engine, address, checked=True)
            operands = stage.primitive, stream, count, SlotAddress(first)
            calls.add(dnnl.dnnl_primitive_execute, *operands, checked=True)
            for at in range(count):
                calls.add(dnnl.dnnl_memory_destroy, Slot(first + 2 * at + 1))
            first += 3 * count
        return calls


def leaks_code() -> bool:
    """Whether oneDNN may be one that never frees the code of its fastest convolutions.

    A layer then has those only for its first sizes, until it begins to drop some.
    """
    return tuple(map(int, version().split("."))) < (3, 6)


def _stages(layer: Layer) -> list[_Stage]:
    addresses: dict[int, Tensor | Slot] = {
        role: Slot(_PACKED) if tensor["at"] is None else Tensor(tensor["at"])
        for role, tensor in layer.tensors.items()
    }
    stages = [_Stage(ByTeam(Slot(_WITH_TEAM), Slot(_ALONE)), addresses)]
    if layer.narrow_src:
        sides = {role: addresses.pop(role) for role in (_SRC, _SRC_SCALE) if role in addresses}
        sides |= {_DST: Slot(_NARROW), _SCRATCH: Slot(_CONVERSION_SCRATCH)}
        stages.insert(0, _Stage(Slot(_CONVERSION), sides))
        addresses[_SRC] = Slot(_NARROW)
    addresses[_SCRATCH] = Slot(_MAIN_SCRATCH)
    return stages


def _at(blob: bytes, sizes: Sizes) -> dict[str, Any]:
    """The description, with numbers in place of its formulas."""

    def filled(item: Any) -> Any:
        if not isinstance(item, dict):
            return list(map(filled, item)) if isinstance(item, list) else item
        if item.keys() == {"text", "terms"}:
            return Formula.from_json(item).value(sizes)
        return {key: filled(inner) for key, inner in item.items()}

    spec: dict[str, Any] = filled(json.loads(blob))
    if "window" in spec and spec["kind"] != "deconvolution":
        spec["window"]["after"] = [max(size, 0) for size in spec["window"]["after"]]
    return spec


class _Packings:
    """A layer's weights, in each layout that some size has wanted. There are only a few."""

    def __init__(self, objects: Layer, array: np.ndarray, device: Device) -> None:
        self._objects, self._device, self._lock = objects, device, forks.Lock()
        self._original: np.ndarray | None = np.ascontiguousarray(array)
        self._source = self._original.ctypes.data, objects.layout(objects.tensors[_WEIGHTS])
        self._copies: list[tuple[int, Handle]] = []

    def address(self, wanted: Handle) -> int:
        objects = self._objects
        with self._lock:
            for address, layout in self._copies:
                if objects.dnnl.dnnl_memory_desc_equal(layout, wanted):
                    return address
            layout = objects.create("memory_desc", "memory_desc_clone", wanted)
            with openmp.team(self._device.threads):
                address = objects.reorder(*self._source, layout, self._device)
            self._copies.append((address, layout))
            # Packed bytes may have sums beside them, and then cannot be read back.
            if objects.tensors[_WEIGHTS].get("type") != "s8":
                self._source, self._original = self._copies[0], None
            return address


class _Planner:
    """Makes a layer's primitives and slots for one size after another."""

    def __init__(self, blob: bytes, typical: Layer, weights: Weights, device: Device) -> None:
        self._blob, self._typical, self._device = blob, typical, device
        self.stages, self._made = _stages(typical), 0
        packed = any(tensor["at"] is None for tensor in typical.tensors.values())
        self._packings = _Packings(typical, next(weights), device) if packed else None
        scales = typical.tensors.keys() & {_SRC_SCALE, ROLES["weight_scales"]}
        self._scales = {role: typical.layout(typical.tensors[role]) for role in scales}

    def row(self, sizes: Sizes) -> Row | None:
        spec = _at(self._blob, sizes)
        if 0 in spec["tensors"]["dst"]["sizes"]:
            return None
        try:
            if 0 in spec["tensors"]["src"]["sizes"]:
                raise RuntimeError("oneDNN writes no result for an empty input")
            self._made += 1
            full = self._made > MOST_IMAGE_SIZES and leaks_code()
            layer = Layer(spec, self._typical.engine, b"brgconv" if full else None)
            layer.primitives.keep(self._typical)
            return Row(self._slots(layer), layer.primitives)
        except RuntimeError as error:  # an engine may still run the call
            where = ", ".join(f"{name}={size}" for name, size in sizes.items())
            raise RangeError(f"At {where}, {error}.") from None

    def _slots(self, layer: Layer) -> list[int]:
        size, slots = layer.dnnl.dnnl_memory_desc_get_size, [0] * _FIRST_BINDING
        primitives = [primitive for _, primitive in layer.plans(self._device)]
        slots[_WITH_TEAM], slots[_ALONE] = primitives[0].value or 0, primitives[-1].value or 0
        both = (self._layouts(each, self.stages[-1]) for each in primitives)
        main = max(both, key=lambda layouts: size(layouts[_SCRATCH]))
        slots[_MAIN_SCRATCH], stages = size(main[_SCRATCH]), [main]
        if self._packings:
            slots[_PACKED] = self._packings.address(main[_WEIGHTS])
        if layer.narrow_src:
            with openmp.team(self._device.threads):
                _, conversion = layer.converting()
            stages.insert(0, sides := self._layouts(conversion, self.stages[0]))
            slots[_CONVERSION] = conversion.value or 0
            slots[_NARROW], slots[_CONVERSION_SCRATCH] = size(sides[_DST]), size(sides[_SCRATCH])
        for layouts in stages:
            slots += [number for role in layouts for number in (role, 0)]
            slots += [layout.value or 0 for layout in layouts.values()]
        return slots

    def _layouts(self, primitive: Handle, stage: _Stage) -> dict[int, Handle]:
        """By role. They are the primitive's own, and last as long as it does."""
        objects, description = self._typical, Handle()
        objects.call("primitive_get_primitive_desc", primitive, ctypes.byref(description))
        return {
            role: self._scales.get(role) or objects.query(description, _QUERY_ARGUMENT, role)
            for role in stage.addresses
        }
