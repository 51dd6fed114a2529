"""Library plans, each made for one size and kept for as long as that size keeps coming."""

import json
from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import asdict, dataclass
from typing import Any

from collage.errors import CollageError, DeviceError, RangeError
from collage.runtime.cuda.device import CudaDevice
from collage.runtime.cuda.memory import Owner
from collage.runtime.sizes import Formula, Sizes

MOST_PLANS = 256
"""For each distinct call. A plan that a CUDA graph uses lasts as long as that graph."""
NO_PLAN = "has no plan for it"
"""In the message when a library does not support a call, and in no other."""

Description = dict[str, Any]
Planner = Callable[[Description, Owner], tuple[Callable[..., None], int]]
"""Gives a call that takes a workspace's address first, and the size of that workspace.

The call must not hold the device, which holds it.
"""


class Recent(OrderedDict[Hashable, Any]):
    """Drops the least recently used."""

    def __init__(self, most: int) -> None:
        super().__init__()
        self.most = most

    def use(self, key: Hashable) -> Any:
        if key in self:
            self.move_to_end(key)
        return self.get(key)

    def put(self, key: Hashable, value: Any) -> Any:
        self[key] = value
        self.move_to_end(key)
        if len(self) > self.most:
            self.popitem(last=False)
        return value


@dataclass(frozen=True)
class Capacity:
    """A length that is rounded up to a power of two, so that many lengths share a plan."""

    length: Formula
    least: int
    keeps_one: bool

    def value(self, sizes: Sizes) -> int:
        if (length := self.length.value(sizes)) == 1 and self.keeps_one:
            return 1
        return max(1 << (length - 1).bit_length(), self.least)


def read(blob: bytes) -> Description:
    """A description, with a `Formula` wherever a size varies."""

    def revive(data: dict[str, Any]) -> Any:
        return Formula.from_json(data) if data.keys() == {"text", "terms"} else data

    description: Description = json.loads(blob, object_hook=revive)
    return description


def filled(item: Any, value: Callable[[Formula | Capacity], Any]) -> Any:
    if isinstance(item, dict):
        return {key: filled(inner, value) for key, inner in item.items()}
    if isinstance(item, list):
        return [filled(inner, value) for inner in item]
    return value(item) if isinstance(item, Formula | Capacity) else item


def planned(device: CudaDevice, description: Description, plan: Planner) -> Callable[..., None]:
    """A library call at any size, whose last argument is its result. Equal calls share plans."""
    formulas: dict[Formula | Capacity, None] = {}
    filled(description, formulas.setdefault)
    plans = device.plans.setdefault(json.dumps(description, default=asdict), Recent(MOST_PLANS))
    token = object()

    def find() -> Any:
        values = {formula: formula.value(device.sizes) for formula in formulas}
        if (found := plans.use(key := tuple(values.values()))) is None:
            owner = Owner()
            found = plans.put(key, (*plan(filled(description, values.get), owner), owner))
        return found

    def call(*arguments: Any) -> None:
        if not arguments[-1].numel():
            return
        try:
            launch, scratch, _ = device.kept[token] = find()
        except DeviceError:
            raise
        except CollageError as error:  # an engine may still run the call
            sizes = ", ".join(f"{name}={size}" for name, size in device.sizes.items())
            raise RangeError(f"At {sizes}, {str(error).rstrip('.')}.") from None
        launch(device.workspace(scratch), *arguments)

    if not formulas:
        device.reserve(find()[1])
    return call
