"""A program as format 1 stores it."""

from dataclasses import dataclass, replace
from typing import Any

from collage.runtime.program import BaseProgram
from collage.runtime.sizes import Formula
from collage.runtime.spec import Size


@dataclass(frozen=True)
class PlacedBuffer:
    """A value's place in the one block of memory that a program has on a GPU."""

    shape: tuple[int, ...]
    dtype: str
    offset: int


@dataclass(frozen=True)
class Slot:
    """An argument of a stage: a "weight", a "cell", a "size", or a "tensor" in numbered memory."""

    kind: str
    index: int
    shape: tuple[Size, ...]
    """For a size, just its symbol."""
    dtype: str


@dataclass(frozen=True)
class Stage:
    """One function of a program whose sizes vary. All its sizes are known when it starts."""

    arguments: tuple[Slot, ...]
    shared: tuple[int, ...]
    """The memory that it writes and that lasts from call to call, growing as needed."""
    fresh: tuple[int, ...]
    """The memory that it writes and that goes to the caller."""
    landings: tuple[tuple[int, Slot], ...]
    """The cells that it leaves for later stages, and the tensors that those take them as."""


@dataclass(frozen=True)
class VmProgram(BaseProgram):
    """Its `main` takes the inputs, the weights, the cells and the buffers, and returns the outputs.

    Where sizes vary, `stages` says how to call it instead.
    """

    bytecode: bytes
    borrowed: tuple[str, ...]
    """Outputs that share memory with an input, a weight or another output."""
    in_place: tuple[str, ...]
    """Inputs that are too large to copy on each call, and whose readers take any address."""
    buffers: tuple[PlacedBuffer, ...]
    stages: tuple[Stage, ...]
    given: tuple[Slot, ...]
    results: tuple[Slot, ...]
    """With `given`, where the stages have the outputs and the inputs."""

    @classmethod
    def from_json(cls, data: dict[str, Any], **known: Any) -> "VmProgram":
        buffers = data.get("buffers", ())
        return cls(
            borrowed=tuple(data["borrowed"]),
            in_place=tuple(data.get("in_place", ())),
            buffers=tuple(
                PlacedBuffer(tuple(b["shape"]), b["dtype"], b["offset"]) for b in buffers
            ),
            stages=tuple(map(_stage, data.get("stages", ()))),
            given=tuple(map(_slot, data.get("given", ()))),
            results=tuple(map(_slot, data.get("results", ()))),
            **known,
        )


def _slot(data: dict[str, Any]) -> Slot:
    return replace(Slot(**data), shape=tuple(map(Formula.from_json, data["shape"])))


def _stage(data: dict[str, Any]) -> Stage:
    landings = tuple((cell, _slot(slot)) for cell, slot in data["landings"])
    arguments = tuple(map(_slot, data["arguments"]))
    return Stage(arguments, tuple(data["shared"]), tuple(data["fresh"]), landings)
