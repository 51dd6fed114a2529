"""One record for each operator, which holds all that Collage knows of it.

Each file here has a family of records, as `OPERATORS`, and is found by being here. An operator with
no record gets the defaults, which assume nothing. A new facet is a field with such a default.
"""

import enum
import functools
import importlib
import pkgutil
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from collage.graph.dependence import Along
from collage.graph.intervals import Interval
from collage.graph.model import attributes
from collage.graph.relax import Expr, Import
from collage.graph.site import Rewrite, Site
from collage.graph.sizes import Size

Shape = Sequence[Size | None]
"""With None for a size that is not known."""
Requirement = tuple[Callable[[np.ndarray, np.ndarray], np.ndarray], Size, Size]
"""A test, and the two sizes that must pass it."""
Limits = Mapping[int, Interval | None]


class Trait(enum.Flag):
    NONE = 0
    ELEMENTWISE = enum.auto()  # each result is from the same place in the broadcast inputs
    PRODUCT = enum.auto()  # it sums products of floats
    CONVOLUTION = enum.auto()  # of floats or of integers
    TRANSPOSED = enum.auto()  # a convolution that spreads each input over a window
    WINDOW = enum.auto()  # a convolution or a pool
    SAMPLES = enum.auto()  # it reads an image at places that it is given
    RECURRENT = enum.auto()  # products, step after step
    NORMALIZES = enum.auto()
    REDUCES = enum.auto()
    SUM = enum.auto()  # a running sum, which the reference takes in float64 if it is long
    FOURIER = enum.auto()  # a transform, which the reference takes in float64
    MEASURES = enum.auto()  # it reads only its input's shape
    CONTROL = enum.auto()  # it runs subgraphs, as its settings decide
    RANDOM = enum.auto()
    GUARDED = (
        enum.auto()
    )  # it may refuse a call, by `GuardFailed`, which an earlier graph then gets

    MOVES = enum.auto()  # its settings alone say where each element goes
    KEEPS_ALL = enum.auto()  # every element of its first input is in its result
    RESHAPES = enum.auto()  # and in the same order
    SPREADS = enum.auto()  # its last input is its result's shape, over which it repeats
    SELECTS = enum.auto()  # it copies, but an engine may do so by arithmetic

    STAYS_FINITE = enum.auto()  # if its inputs are finite, even where it has no `bounds`
    MAY_BE_INFINITE = enum.auto()  # even if its inputs are finite, as its `bounds` say
    MAY_WRAP = enum.auto()  # on integers, where it has no `bounds`
    SATURATES = enum.auto()  # its later inputs are limits, and one that is huge may be cut down
    ENDS_MASK = enum.auto()  # a hugely negative input gives an ordinary result
    FINDS_NAN = enum.auto()  # it tells a NaN or an infinity from a number

    EXACT = enum.auto()  # it does not round
    STEP = enum.auto()  # its result jumps, so a rounding before it can change much
    PICKS = enum.auto()  # the best of several values, which is exact, and erratic
    ERRATIC = enum.auto()  # where a NaN goes is an accident of the loops
    BY_SQUARES = enum.auto()  # the reference takes a variance from squares, and loses digits
    ALL_DATA = enum.auto()  # its later inputs may hold any values, like its first
    QUANTIZES = enum.auto()  # its results are rounded to steps
    PAIRED = enum.auto()  # engines find a quantized operator by such nodes around it
    KEEPS_HALF = enum.auto()  # its result depends on its input's being float16


@dataclass(frozen=True)
class Operator:
    """A function here raises `NotImplementedError`, with the reason, for a form that it lacks."""

    names: str
    """Of the operators that share this record, with spaces between, as `operator` gives them."""
    traits: Trait = Trait.NONE
    settings: tuple[int, ...] = ()
    """The inputs that say what it does, or how large its result is."""
    extents: int | None = None
    """The one of those whose elements are sizes, so that one which is data can be a found size."""
    copies: slice | None = None
    """The inputs whose elements make up its outputs, beside any padding."""
    weights: int | None = None
    """The input that a matrix product or a convolution multiplies its first by."""
    logits: int | None = None
    """The input that goes into a softmax, where it may be a mask."""
    table: Callable[[Site], Sequence[Size | str]] | None = None
    """The sizes of the axes that its second input indexes, against which that is checked."""
    unchecked_index: int | None = None
    """An input that is an index, and that Collage does not check."""

    types: Callable[[Site], Sequence[tuple[str, Shape]]] | None = None
    """Each output's element type and shape, in place of ONNX's inference."""
    shape: Callable[[Site], Shape] | None = None
    """Its first output's shape, where that is arithmetic on symbols, which ONNX cannot do."""
    most: Callable[[Site], Size] | None = None
    """If it finds one size, which each of its unknown axes has: the most that this can be."""
    provoked: Callable[[Rewrite], Sequence[str]] | None = None
    """Other inputs, on which it finds something."""
    requires: Callable[[Site], Iterable[Requirement]] | None = None
    """What must hold of its inputs' sizes."""
    on_sizes: Callable[..., Any] | None = None
    """One element of its result, from integers that may be `Dim`s."""
    on_floats: Callable[..., Any] | None = None
    """The same in NumPy, rounded as the reference does, for sizes that are worked out in floats."""
    work: Callable[[Site, Size], Size] | None = None
    """Roughly its arithmetic, given the count of its results, which is the default."""

    along: Callable[[Site], Along] | None = None
    """Which elements of its results depend on which of its inputs'. See `graph.dependence`."""

    bounds: Callable[[Site, list[Interval]], Interval | list[Interval | None] | None] | None = None
    """Of its first output or of each, from those of the inputs that it has."""
    domain: Callable[[Site, list[Interval]], Limits] | None = None
    """By input, where its answer is defined. None is for one that hard values must leave alone."""

    spelling: Callable[[Rewrite], Sequence[str] | None] | None = None
    """Its outputs from ordinary operators, which replace it once there are sizes. None keeps it.

    A node of Collage's own domain stays whole, and only the reference runs this.
    """
    compute: Callable[..., Sequence[np.ndarray]] | None = None
    """For such a node with no spelling: the reference's outputs, from its site and its inputs."""
    relax: Callable[[Import], Expr | Sequence[Expr] | None] | None = None
    """Its outputs in Relax, where TVM's import is missing or wrong. None leaves it to that."""
    any_size: bool | Callable[[Site], bool] = False
    """Whether its import is right at every size of a range, given what it `Site.assume`s."""


_UNKNOWN = Operator("")


@functools.cache
def _records() -> dict[str, Operator]:
    found: dict[str, Operator] = {}
    for module in pkgutil.iter_modules(__path__, f"{__name__}."):
        for each in importlib.import_module(module.name).OPERATORS:
            for name in each.names.split():
                if found.setdefault(name, each) is not each:
                    raise TypeError(f"{module.name} has a second record for {name}")
    return found


def operator(node: onnx.NodeProto) -> str:
    """Its name, which outside the standard domain starts with the domain."""
    return f"{node.domain}.{node.op_type}" if node.domain else str(node.op_type)


def record(node: onnx.NodeProto) -> Operator:
    return _records().get(operator(node), _UNKNOWN)


def has(node: onnx.NodeProto, traits: Trait) -> bool:
    """Whether its operator has any of these."""
    return bool(record(node).traits & traits)


def copied(node: onnx.NodeProto) -> list[str]:
    """The inputs whose elements make up its outputs, beside any padding. Empty if it computes."""
    which = record(node).copies
    if which is None or attributes(node).get("reduction", b"none") != b"none":
        return []
    return [name for name in node.input[which] if name]


def fused(
    names: str, spelling: Callable[[Rewrite], Sequence[str] | None], **facets: Any
) -> Operator:
    """The record of an operator that stands for several, whose spelling is for float32."""

    def checked(r: Rewrite) -> Sequence[str] | None:
        for name in filter(None, r.node.input):
            r.shape(name)
            dtype = r.dtype(name)
            half = dtype == "float16" and has(r.node, Trait.KEEPS_HALF)
            r.require("float" not in dtype or dtype == "float32" or half, f"it works on {dtype}")
        r.require(r.opset >= 11, "the model's opset is before 11")
        return spelling(r)

    return Operator(names, spelling=checked, **facets)
