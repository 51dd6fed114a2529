"""A built placement: names and bytes, which are all that crosses from compiler to runtime.

There is one form for every device. A size is a number or a formula of symbols, so a program for
fixed sizes is simply one with no symbols.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

from collage.runtime.packing import Weight
from collage.runtime.sizes import Formula
from collage.runtime.spec import Size, TensorSpec

LANDING = "collage.landing"
"""The symbol of an instruction that copies a cell's value to a tensor, once its size is known."""
COPY = "collage.copy"
"""Of one that copies its first operand to its second, which has as many bytes."""
READ = "collage.read"
"""Of one whose result is a size, a tensor's one integer, or a tensor's size along a given axis."""
ENDS = "collage.ends"
"""Of one that copies the end of each run of elements. Two sizes say how long those two are."""
BUILT_IN = frozenset([LANDING, COPY, READ, ENDS])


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
class Found:
    """The result is a symbol's value from here on. Segments that are laid out later can use it."""

    symbol: str
    most: Size
    """In terms of the other symbols. A result above it, or below 0, stops the call."""


@dataclass(frozen=True)
class Jump:
    """Unless the result is above 0, the program goes on at this instruction."""

    target: int


Result = Literal["guard", "margin"] | Found | Jump | None
"""What the integer that an instruction returns means.

A guard gives 0, or the program stops. A margin is not negative, or the call is out of range.
"""


@dataclass(frozen=True)
class Instruction:
    """A call of a kernel in the library, of an external, or of something `BUILT_IN`."""

    symbol: str
    operands: tuple[int, ...]
    result: Result = None
    starts: int | None = None
    """The segment that is laid out before it runs. The first is laid out as a call begins."""

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Instruction":
        match result := data.get("result"):
            case {"target": target}:
                result = Jump(target)
            case {"symbol": symbol, "most": most}:
                result = Found(symbol, Formula.from_json(most))
        return cls(data["symbol"], tuple(data["operands"]), result, data.get("starts"))


@dataclass(frozen=True)
class Block:
    """Memory for one value, as large as the first operand that is in it."""

    number: int
    above: tuple[int, ...]
    """It begins where the last of these ends. So it is above all lower ones in use beside it."""
    any_address: bool = False
    """Whether its kernels take it unaligned, so that a large input need never be copied."""


@dataclass(frozen=True)
class Segment:
    """Operands whose sizes become known together. Laying it out again loses its blocks' values."""

    operands: int
    """How many the program has up to its end."""
    blocks: tuple[Block, ...]
    """Lowest first."""


@dataclass(frozen=True)
class Rows:
    """An instruction that can take the rows of several calls, end to end, as if they were one's."""

    instruction: int
    count: Size
    """How many a call has."""
    symbol: str
    """What is set to their total, which may be up to `most`."""
    most: int
    fixed: Mapping[str, int]
    """What its other symbols are then set to."""


@dataclass(frozen=True)
class Stacking:
    """How calls that wait together share a pass over the weights."""

    rows: Size
    """The most that a call gives any product, by the sizes of its inputs."""
    instructions: tuple[Rows, ...]

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Stacking":
        each = (Rows(**r | {"count": Formula.from_json(r["count"])}) for r in data["instructions"])
        return cls(Formula.from_json(data["rows"]), tuple(each))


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
    appends: tuple[str, ...] = ()
    """The inputs whose outputs are they, with rows added."""
    stacking: Stacking | None = None

    def hands_on(self, name: str, output: int) -> bool:
        """Whether an output is that input, or is empty, which a stream takes to mean the same."""
        at = [spec.name for spec in self.inputs].index(name)
        made = self.operands[self.results[output]]
        return made == self.operands[at] or (self.outputs[output].shape or ())[:1] == (0,)

    @property
    def owned(self) -> list[bool]:
        """Whether each output has memory that no input, weight or earlier output has."""
        homes = [(operand.kind, operand.index) for operand in self.operands]
        taken, owned = set(homes[: len(self.inputs)]), []
        for home in (homes[result] for result in self.results):
            owned.append(home not in taken and home[0] != "weight")
            taken.add(home)
        return owned

    @classmethod
    def from_json(cls, data: dict[str, Any], **known: Any) -> "Program":
        def operand(item: dict[str, Any]) -> Operand:
            shape, offset = map(Formula.from_json, item["shape"]), item.get("offset", 0)
            return replace(Operand(**item), shape=tuple(shape), offset=Formula.from_json(offset))

        def segment(item: dict[str, Any]) -> Segment:
            blocks = (Block(**block | {"above": tuple(block["above"])}) for block in item["blocks"])
            return replace(Segment(**item), blocks=tuple(blocks))

        return cls(
            symbols=tuple(data["symbols"]),
            operands=tuple(map(operand, data["operands"])),
            instructions=tuple(map(Instruction.from_json, data["instructions"])),
            segments=tuple(map(segment, data["segments"])),
            results=tuple(data["results"]),
            in_place=data.get("in_place", {}),
            appends=tuple(data.get("appends", ())),
            stacking=Stacking.from_json(data["stacking"]) if data.get("stacking") else None,
            **known,
        )
