"""What the executor needs to know of an `If`, a `Loop` or a `Scan`, beside its subgraphs' nodes."""

from dataclasses import dataclass, field
from typing import Generic, TypeVar

from collage.graph.sizes import Size, Symbol
from collage.runtime.spec import Arrays

M = TypeVar("M")
"""A `Model`, which holds these."""


@dataclass(frozen=True, eq=False)
class Body(Generic[M]):
    """A subgraph as a model of its own, which shares the outer one's symbols and their anchors."""

    model: M
    captured: tuple[str, ...]
    """Those of its inputs that are the outer model's values of the same names."""
    samples: dict[int, Arrays] = field(default_factory=dict)
    """Its inputs at each of the outer model's points, where it can run there."""


@dataclass(frozen=True, eq=False)
class Branches(Generic[M]):
    """Each body's outputs are the node's. The first runs if the condition holds."""

    bodies: tuple[Body[M], Body[M]]
    condition: str


@dataclass(frozen=True, eq=False)
class Turns(Generic[M]):
    """Its body gives whether to go on, then the carried values, then a row of each stacked one.

    In the body, the node's first outputs are the carried values as a turn begins.
    """

    bodies: tuple[Body[M]]
    turn: Symbol
    """From 0. It is among those that the body is given."""
    most: Size | str
    """How many turns there may be, or the value that says so. Empty if there is no limit."""
    condition: str
    """The value that says whether there is a first turn. Empty if there is."""
    starts: tuple[str, ...]
    """The first value of each that is carried."""
    backwards: tuple[bool, ...]
    """For each stacked output, whether its rows go from the last turn to the first."""
    counted: bool
    """Whether it always takes `most` turns."""
