"""A built placement: names and bytes, which are all that crosses from compiler to runtime.

There is one form for every device. A size is a number or a formula of symbols, so a program for
fixed sizes is simply one with no symbols.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, Self

from collage.runtime.packing import Weight
from collage.runtime.sizes import Formula
from collage.runtime.spec import Size, TensorSpec

LANDING = "collage.landing"
"""The symbol of an instruction that copies a cell's value to a tensor, once its size is known."""


@dataclass(frozen=True)
class External:
    """A call that a backend's run-time side serves."""

    symbol: str
    runtime: str
    blob: bytes
    weights: tuple[str, ...] = ()
    """Stored weights that the backend takes in for itself when it loads."""


@dataclass(frozen=True)
class Buffer:
    """The shape and the type of a piece of memory."""

    shape: tuple[Size, ...]
    dtype: str


@dataclass(frozen=True)
class Operand:
    """What an instruction is given. Operands in the same block are views of one another."""

    kind: Literal["block", "weight", "cell", "size"]
    index: int
    """Which block, weight or cell."""
    shape: tuple[Size, ...] = ()
    """For a size, just that."""
    dtype: str = ""
    offset: Size = 0
    """In elements, from the start of its block."""


@dataclass(frozen=True)
class Instruction:
    """A call of a kernel in the library, of an external, or of `LANDING`."""

    symbol: str
    operands: tuple[int, ...]
    result: Literal["guard"] | None = None
    """What the integer that it returns means. A guard gives 0, or else the program stops there."""


@dataclass(frozen=True)
class Block:
    """Memory for one value, as large as the first operand that is in it."""

    number: int
    above: tuple[int, ...]
    """It begins where the last of these ends. They are the lower ones that are in use beside it."""
    any_address: bool = False
    """Whether its readers take it unaligned, so that a large input need never be copied."""


@dataclass(frozen=True)
class Segment:
    """Instructions whose sizes are all known when the first starts. Its memory is planned then."""

    instructions: int
    operands: int
    """With `instructions`, how many the program has up to its end."""
    blocks: tuple[Block, ...]
    """Lowest first."""


@dataclass(frozen=True)
class BaseProgram:
    """What a program has in every version of the format."""

    library: bytes
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    weights: tuple[Weight, ...]
    externals: tuple[External, ...]
    cells: int

    @property
    def sources(self) -> list[str]:
        """The stored weights that it needs."""
        names = [weight.source for weight in self.weights]
        names += [name for external in self.externals for name in external.weights]
        return list(dict.fromkeys(names))

    def replaying(self, replays: Mapping[str, bytes]) -> Self:
        externals = (replace(e, blob=replays.get(e.symbol, e.blob)) for e in self.externals)
        return replace(self, externals=tuple(externals))


@dataclass(frozen=True)
class Program(BaseProgram):
    """A list of instructions, and all that they call. The first operands are the inputs."""

    executor: bytes
    """The native library that runs it."""
    symbols: tuple[str, ...]
    operands: tuple[Operand, ...]
    instructions: tuple[Instruction, ...]
    segments: tuple[Segment, ...]
    results: tuple[int, ...]
    """The operand of each output."""
    replays: Mapping[str, bytes] = field(default_factory=dict)
    """By symbol, the blobs that stand in while it is measured and checked. Never saved."""
    in_place: Mapping[str, int] = field(default_factory=dict)
    """The inputs that may be the start of the output that continues them, if the program is told
    the `state.room`. Each has the most rows that it can come to."""

    @property
    def owned(self) -> list[bool]:
        """Whether each output has memory that no input, weight or earlier output has."""
        homes = [(operand.kind, operand.index) for operand in self.operands]
        taken, owned = set(homes[: len(self.inputs)]), []
        for home in (homes[result] for result in self.results):
            owned.append(home not in taken and home[0] != "weight")
            taken.add(home)
        return owned

    @cached_property
    def passed_on(self) -> set[tuple[str, str]]:
        """Each output that is only an input again, with that input."""
        given = {self.operands[at]: spec.name for at, spec in enumerate(self.inputs)}
        pairs = zip(self.outputs, (self.operands[at] for at in self.results), strict=True)
        return {
            (spec.name, given[own]) for spec, own in pairs if own in given and own.kind == "block"
        }

    @classmethod
    def from_json(cls, data: dict[str, Any], **known: Any) -> "Program":
        def operand(item: dict[str, Any]) -> Operand:
            shape, offset = map(Formula.from_json, item["shape"]), item.get("offset", 0)
            return replace(Operand(**item), shape=tuple(shape), offset=Formula.from_json(offset))

        def segment(item: dict[str, Any]) -> Segment:
            blocks = (Block(**block | {"above": tuple(block["above"])}) for block in item["blocks"])
            return replace(Segment(**item), blocks=tuple(blocks))

        listed = data["instructions"]
        return cls(
            symbols=tuple(data["symbols"]),
            operands=tuple(map(operand, data["operands"])),
            instructions=tuple(
                Instruction(**i | {"operands": tuple(i["operands"])}) for i in listed
            ),
            segments=tuple(map(segment, data["segments"])),
            results=tuple(data["results"]),
            in_place=data.get("in_place", {}),
            **known,
        )


class Cell:
    """Holds a value that is no tensor, or whose size is not yet known, as it leaves an engine."""

    value: Any = None
