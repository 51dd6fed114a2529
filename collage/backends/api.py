"""What a backend is: what it can run, in which variants, and how each is built."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Protocol

import numpy as np

from collage.backends.dsl import Shape
from collage.cache import Cache, Cost
from collage.cache import fingerprint as fingerprint
from collage.graph.graph import Expr, Graph, Node, dtype_of, shape_of
from collage.graph.group import Group
from collage.graph.layout import PLAIN
from collage.graph.sizes import Size
from collage.runtime.packing import Weight
from collage.settings.options import Options
from collage.targets.base import Target
from collage.workers.process import JobRunner
from collage.workers.progress import Progress

_LARGEST = float(np.finfo(np.float32).max)


class Refusal(Exception):
    """Raised by a backend, with the reason, for a match that it cannot run."""


class OnlyNarrow(Refusal):
    """For a match that has no variant in float32. An error budget asks for its narrow ones."""


@dataclass(frozen=True)
class Match:
    group: Group
    pattern: str
    rule: str = ""
    """The fusion rule that generated the pattern, if one did."""
    parts: Mapping[str, Expr] = field(default_factory=dict, compare=False)
    """The Relax variable or constant behind each named part of the pattern."""

    members: tuple["Match", ...] = ()
    """The matches that it joins, if it is a merge."""
    family: "Family | None" = field(default=None, compare=False, repr=False)
    """The one that found it. The core sets this."""

    def __getitem__(self, name: str) -> Expr:
        """A named part: its call if the group makes it, or else the value that comes in."""
        return self.group.bindings.get(self.parts[name], self.parts[name])

    def __contains__(self, name: str) -> bool:
        return name in self.parts

    def argument(self, name: str) -> "Argument":
        """A named part that comes from outside the group, as a kernel lists it."""
        found = self.group.argument(self.parts[name])
        if found is None and (number := self.group.literal(self.parts[name])) is not None:
            raise Refusal(f"its {name!r} is the number {number}, not a tensor")
        if found is None:
            raise Refusal(f"its {name!r} is computed inside the group")
        return found

    def number(self, name: str) -> float | None:
        """A named part's value, if it is a single number that is written in the model."""
        found = self.group.literal(self.parts[name])
        return found.item() if found is not None and found.size == 1 else None

    def shape(self, name: str) -> tuple[Any, ...]:
        return shape_of(self.parts[name])

    def dtype(self, name: str) -> str:
        return dtype_of(self.parts[name])


@dataclass(frozen=True)
class Pattern:
    name: str
    shape: Shape
    check: Callable[[Match], str | None] | None = None
    """Gives the reason to refuse a match, or None."""


@dataclass(frozen=True)
class FusionRule:
    """Generates patterns from each node that `starts`, growing to each post-dominator in turn."""

    name: str
    starts: Callable[[Group], bool]
    """Whether a group can start with this one node."""
    fuses: Callable[[Group], bool]
    """Whether a group, whose first node starts, can be one kernel."""
    targets: tuple[str, ...] = ()
    """Those that it is for, if not all of its backend's."""


Emulation = Callable[..., np.ndarray]
"""`emulation(exact, *operands)` gives one ONNX node's output as a narrow kernel computes it.

The operands are the node's own, weights included. `exact(*operands)` runs the node in float32 on
others, such as those that rounding leaves. Any that are left off the end stay as they are.
"""


@dataclass(frozen=True)
class Narrow:
    """How a variant rounds. A backend's variants of one match that are equal in it err alike."""

    precision: str
    """The narrowest format that it uses: "fp16", "bf16", "int16", "int8" or "int4"."""
    method: str = ""
    """What tells it from other uses of that format, such as "weights only"."""
    emulations: Mapping[int, Emulation] = field(default_factory=dict, compare=False)
    """By the index of each node that rounds. The kernel must agree with them closely.

    With none, it need only be as near to the reference as the format can be expected to be.
    """
    restores: Mapping[str, Sequence[Weight]] = field(default_factory=dict, compare=False)
    """For each of the model's weights that it reads only as rounded, factors that give that back.

    Their broadcast product has the weight's elements in its order. A uint16 factor is bfloat16.
    The module then need not store the original for the engine that takes calls outside its ranges.
    """
    by_rows: bool = field(default=False, compare=False)
    """Whether it rounds each row of a product by itself, so that calls can be stacked in it."""


@dataclass(frozen=True)
class Channels:
    """What each channel of one value held over the calibration calls, in float32."""

    low: np.ndarray
    high: np.ndarray
    mean: np.ndarray
    mean_square: np.ndarray
    rows: np.ndarray
    """A random sample, rows by channels: up to 2,048 rows, and a million elements."""
    lows: np.ndarray
    highs: np.ndarray
    """As `low` and `high`, with a row for each call."""


@dataclass(frozen=True)
class Bounds:
    """What a guard checks of a float32 value on each call. By default, that all of it is finite."""

    low: float = -_LARGEST
    high: float = _LARGEST
    least_deviation: float = 0.0
    """Of all its elements from their mean."""


class Calibration(Protocol):
    """The formats that an error budget allows, and the user's data to fit them to."""

    formats: frozenset[str]

    def channels(self, name: str, axis: int) -> Channels:
        """Of a value in its plain form. The left operands of products by weights are at hand.

        Any other costs a run of the reference over all the calls.
        """

    def usual(self, name: str) -> Bounds:
        """What a value keeps within on calls like the user's, to guard a fixed scale with."""

    def weight(
        self, name: str, shape: Sequence[int], dtype: str, make: Callable[[], np.ndarray]
    ) -> Weight:
        """A new weight, such as a quantized one, which a module stores if a kernel reads it.

        `make` is called once, and only if it is needed. Equal names are one weight.
        """


@dataclass(frozen=True)
class Variant:
    """One way to run a match. Within a match, name and layouts tell it from the others."""

    name: str = ""
    layouts: Mapping[str, str] = field(default_factory=dict)
    """The form of each of the group's inputs and outputs that is not plain: a layout or `Form`."""
    settings: Any = None
    needs: frozenset[str] = frozenset()
    """The CPU flags, as Linux names them, that its code needs beyond the target's level."""
    narrow: Narrow | None = None
    """How it rounds, if it is one of `narrow_variants`."""
    roomy: tuple[str, ...] = ()
    """Those of `graph.caches` that it takes with spare rows, so that a stream need not copy them.

    Its `TirKernel` takes a number for each, after the symbols: the rows in its memory, or 0 if it
    has no more than its own. With rows to spare, a cache's input and output are the same memory.
    """
    one_thread: bool = False
    """Whether its `TirKernel`'s parallel loops are made plain ones. The search sets this."""
    assumes: Mapping[str, Bounds] = field(default_factory=dict)
    """Inputs that it is right for only within bounds. A call outside them takes the plain path."""
    guards: bool = False
    """Whether its `TirKernel` checks values itself, and returns 1 to ask for the plain path."""

    def layout(self, value: str) -> str:
        return self.layouts.get(value, PLAIN)


Argument = str | Weight
"""One of the group's inputs, by name, or a weight with its packing."""


@dataclass(frozen=True)
class TirKernel:
    """A scheduled TIR function of the arguments and then the outputs, each in its layout's shape.

    `build` is called in a forked process, and only if the cache lacks the kernel. It must not
    depend on any weight's values.
    """

    arguments: Sequence[Argument]
    build: Callable[[], Any]
    aligned: bool = True
    """Whether it needs its arguments on 64-byte boundaries, as TVM's schedules assume."""
    count: Callable[[], Any] | None = None
    """If its group finds a size: builds a function that is called first, and returns that size.

    It takes the other symbols and the arguments. The kernel then takes that symbol as well.
    """
    notes: Size = 0
    """How many int64 `count` leaves for the kernel. If any, both take them after the arguments."""


@dataclass(frozen=True)
class CKernel:
    """C source with an `int function(...)` of pointers to the arguments and then the outputs.

    It returns 0 for success. The compiled code goes into the module.
    """

    arguments: Sequence[Argument]
    source: str
    function: str = "kernel"
    flags: Sequence[str] = ()
    """For the compiler and the linker, such as `-lm`."""


@dataclass(frozen=True)
class PythonKernel:
    """A top-level function of NumPy arrays: the arguments, and then the outputs for it to fill.

    The module holds its name. The arrays are lent for the call only.
    """

    arguments: Sequence[Argument]
    function: Callable[..., object]
    settings: Mapping[str, Any] = field(default_factory=dict)
    """Keywords for the function, of the kinds that JSON has."""


@dataclass(frozen=True)
class ExternalKernel:
    """A call into a library, which its run-time side sets up from `blob` when a module loads."""

    arguments: Sequence[Argument]
    runtime: str
    """The name of that side: one of Collage's own, or an entry point in `collage.runtimes`."""
    blob: bytes
    weights: tuple[str, ...] = ()
    """Constants, by name, that it is handed once on loading, and not on each call."""
    replay: bytes = b""
    """The blob for measuring and checking, if that differs: its random numbers are the
    reference's, and it has no side effects."""


@dataclass(frozen=True)
class View:
    """No code: the group's one output is its one input's memory, under another shape."""


Kernel = TirKernel | CKernel | PythonKernel | ExternalKernel | View


class CatalogView(Protocol):
    """The model and the run's backends, as `Backend.prepare` sees them. Nodes are indices."""

    graph: Graph
    target: Target
    pins: dict[int, str]
    """The backend that each pinned node must run on."""

    def backend(self, name: str) -> "Backend":
        """One that is taking part. "tvm" always is."""

    def version(self, name: str) -> str:
        """What that backend's `probe` gave."""

    def competes(self, name: str) -> bool:
        """Whether it is offered every node, and not only those that the others leave."""

    def allowed(self, name: str) -> frozenset[int]:
        """The nodes that a backend may be placed on."""

    def largest(self, name: str, nodes: Set[int]) -> list[Match]:
        """A backend's largest matches within these nodes. They may overlap."""

    def grown(self, rule: FusionRule) -> list[Match]:
        """Every match that a rule generates."""


class MeasurerView(Protocol):
    """The means to measure, as `Backend.prepare` sees them. They last until the run ends."""

    cache: Cache
    worker: JobRunner
    progress: Progress

    def best_ms(self, backend: str, matches: Sequence[Match]) -> list[float | None]:
        """For each of a backend's matches, the cost of its best variant, or None if none works."""

    def compare(self, backend: "Backend", match: Match, variants: Sequence[Variant]) -> list[Cost]:
        """Build these variants, check them and time them in turns. Nothing of it is cached."""


@dataclass(frozen=True, eq=False)
class Family:
    """Kernels of one kind: where they apply, and their variants in any number format."""

    variants: Callable[[Match, Target, Calibration | None], Iterable[Variant]]
    """Those that spend none of an error budget or, given a calibration, those that round."""
    patterns: Sequence[Pattern] = ()
    rules: Sequence[FusionRule] = ()
    matches: Callable[[Graph], Iterable[Match]] = lambda graph: ()
    merges: Callable[[Sequence[Match]], Iterable[tuple[str, Sequence[Match]]]] = lambda matches: ()
    """It is given the matches of all its backend's families."""


class Backend(ABC):
    """A subclass needs a `name`, some `patterns` or `rules`, and `lower`."""

    name: ClassVar[str]
    targets: ClassVar[tuple[str, ...]] = ("cpu",)
    patterns: Sequence[Pattern] = ()
    rules: Sequence[FusionRule] = ()
    symbolic: ClassVar[bool] = False
    """Whether it takes groups whose sizes vary. A TIR kernel then takes `group.symbols` first."""
    unmatched: ClassVar[str] = "has no pattern for"
    """What the report's page says of it, before the operator of a node that it does not match."""

    def probe(self) -> str:
        """The library's version. Raises `UnavailableError`, with the fix, if it cannot be used."""
        return "unversioned"

    def prepare(self, catalog: CatalogView, measurer: MeasurerView, options: Options) -> None:  # noqa: B027
        """Work to do once, before any match is offered, such as tuning. A dry run skips it."""

    def preview(self, catalog: CatalogView, cache: Cache | None, options: Options) -> None:  # noqa: B027
        """A dry run calls this in place of `prepare`. It must measure nothing."""

    def families(self) -> Sequence[Family]:
        """All that the core asks of it, but for `lower`. By default, its other members make one."""

        def variants(match: Match, target: Target, data: Calibration | None) -> Iterable[Variant]:
            if data:
                return self.narrow_variants(match, target, data)
            if match.members and (match.pattern, match.members) in rounding:
                raise OnlyNarrow("it runs only under an error budget")
            return self.variants(match, target)

        def merges(matches: Sequence[Match]) -> Iterable[tuple[str, Sequence[Match]]]:
            wide, narrow = (
                [(name, tuple(members)) for name, members in find(matches)]
                for find in (self.merges, self.narrow_merges)
            )
            rounding.update(set(narrow) - set(wide))
            return wide + narrow

        rounding: set[tuple[str, Sequence[Match]]] = set()
        return [Family(variants, self.patterns, self.rules, self.matches, merges)]

    def matches(self, graph: Graph) -> Iterable[Match]:
        """Any that it finds by itself, beside those of its patterns and rules."""
        return ()

    def merges(self, matches: Sequence[Match]) -> Iterable[tuple[str, Sequence[Match]]]:
        """Named sets of its own matches that it can also run as one call, such as parallel ones."""
        return ()

    def narrow_merges(self, matches: Sequence[Match]) -> Iterable[tuple[str, Sequence[Match]]]:
        """As `merges`, for sets that have only `narrow_variants`."""
        return ()

    def caveat(self) -> str | None:
        """Why its offers are unconfirmed, if they are. A dry run shows it."""
        return None

    def variants(self, match: Match, target: Target) -> Iterable[Variant]:
        """The ways to run a match, each of which is measured. May raise `Refusal`."""
        return [Variant()]

    def narrow_variants(
        self, match: Match, target: Target, calibration: Calibration
    ) -> Iterable[Variant]:
        """More ways to run a match, which round. It is asked only under an error budget.

        Each has a `narrow`, and a name of its own. May raise `Refusal`.
        """
        return ()

    @abstractmethod
    def lower(self, match: Match, variant: Variant, target: Target) -> Kernel: ...

    def cost(self, match: Match, variant: Variant, measured_ms: float) -> float:
        """The milliseconds to place a candidate by, once it has been checked and timed."""
        return measured_ms

    def sources(self) -> Sequence[Path]:
        """The files whose code shapes its kernels. A change to one outdates its cached costs.

        With none, as in a notebook, nothing of it is reused from another run.
        """
        try:
            path = Path(inspect.getfile(type(self)))
        except (OSError, TypeError):
            return ()
        return [path] if path.is_file() else ()


class Engine(Backend):
    """A backend that takes whole regions, as the model's own ONNX nodes. The core forms them."""

    replays: ClassVar[bool] = False
    """Whether it can draw the reference's random numbers, without which it cannot be checked."""
    finds_sizes: ClassVar[bool] = False
    """Whether it can run a node whose output has a size that is not known beforehand."""
    forkable: ClassVar[bool] = True
    """Whether `refuses` may run in a forked process, where a crash costs one node."""

    def apart(self, graph: Graph) -> Set[int]:
        """The nodes that it takes only as regions of their own."""
        return frozenset()

    @abstractmethod
    def refuses(self, node: Node, group: Group) -> str | None:
        """Why it cannot run `node`, which `group` holds alone, or None."""
