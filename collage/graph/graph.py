"""The placement graph: one node for each node of the model, with its Relax bindings."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

import networkx as nx
import numpy as np
import onnx

from collage.graph import layout, narrowing, observers, state
from collage.graph.bounds import Intervals
from collage.graph.intervals import Interval
from collage.graph.model import Model
from collage.graph.operators import Trait, has
from collage.graph.relax import Expr, Var, expression
from collage.graph.sizes import Size, Symbol, from_expression
from collage.runtime.packing import Weight
from collage.runtime.spec import TensorSpec

if TYPE_CHECKING:
    from tvm import IRModule

_WINDOWED = ("relax.nn.conv", "relax.nn.max_pool", "relax.nn.avg_pool")
_REARRANGING = {"relax.reshape", "relax.permute_dims", "relax.matmul"}


@dataclass(frozen=True)
class Guard:
    """A computed index, to be checked against `bounds` (one, or one per last coordinate)."""

    values: tuple[str, ...]
    """The index, and earlier values with the same elements. Checking any one will do."""
    bounds: tuple[Any, ...]


@dataclass(frozen=True, eq=False)
class Node:
    index: int
    source: onnx.NodeProto
    inputs: tuple[str, ...]
    """What it reads, constants included."""
    outputs: tuple[str, ...]
    """What it makes that is used."""
    signature: str
    """Equal for nodes that do the same work, whatever their names and weights."""
    work: float
    """A rough count of its arithmetic, for dividing a model evenly. Never used as a cost."""
    bindings: tuple[tuple[Var, Expr], ...] = ()
    opaque: str | None = None
    """Why it has no Relax form, so that only an engine can take it."""
    guard: Guard | None = None
    random: bool = False
    symbols: frozenset[Symbol] = frozenset()
    """The sizes that its work depends on."""
    finds: frozenset[Symbol] = frozenset()
    """Those of them that are first known when it has run."""
    assumes: tuple[Size, ...] = ()
    """Its bindings are right only if none of these is negative, which the executor checks."""

    @property
    def name(self) -> str:
        return str(self.source.name)

    @property
    def op(self) -> str:
        return str(self.source.op_type)

    @cached_property
    def ops(self) -> tuple[str, ...]:
        """The Relax operator of each binding."""
        return tuple(op_name(value) for _, value in self.bindings)


@dataclass(eq=False)
class Graph:
    """Nodes are in a topological order."""

    model: Model
    nodes: list[Node] = field(default_factory=list)
    specs: dict[str, TensorSpec] = field(default_factory=dict)
    variables: dict[str, Var] = field(default_factory=dict)
    """The Relax variable of each input and computed value."""
    work: Size = 0
    """That of all nodes, in terms of the symbols that the inputs give."""
    weights: dict[Var, Weight] = field(default_factory=dict)
    derived: dict[str, np.ndarray] = field(default_factory=dict)
    """Constants that the import worked out, beside the model's own."""
    calibrated: dict[str, Callable[[], np.ndarray]] = field(default_factory=dict)
    """Weights that backends have added under an error budget. Each is made when first asked for."""
    literals: set[str] = field(default_factory=set)
    """Those of `derived` whose values are structure, so that kernels may depend on them."""
    helpers: "IRModule" = None
    """The TIR functions that some bindings call."""
    tables: dict[str, int] = field(default_factory=dict)
    """For each input whose indices are checked before a call, the size of its table."""
    beyond_float16: set[str] = field(default_factory=set)
    """The activations that the reference has shown to be out of that type's range."""
    bodies: "dict[int, tuple[Graph, ...]]" = field(default_factory=dict)
    """By the index of each node in `model.control`, those of its bodies."""
    _in_range: dict[str, bool] = field(default_factory=dict, init=False)

    @cached_property
    def caches(self) -> dict[str, state.Cache]:
        """The state that grows, by the names of its input and of its output."""
        return {name: c for c in state.growing(self.model) for name in (c.past, c.present)}

    @cached_property
    def intervals(self) -> Intervals:
        return Intervals(self.model, self.tables)

    @cached_property
    def observed(self) -> frozenset[str]:
        """The values whose NaNs and infinities must be exactly the reference's."""
        return observers.observed(self.model, self.intervals)

    @cached_property
    def escapes(self) -> dict[str, Interval]:
        """The values that may not be finite even if all that their nodes read is."""
        return Intervals(self.model, self.tables, finite=True).escapes

    @cached_property
    def activations(self) -> frozenset[str]:
        return narrowing.activations(self.model)

    @cached_property
    def masks(self) -> frozenset[str]:
        return narrowing.masks(self.model)

    def can_hold(self, name: str, dtype: str) -> bool:
        """Whether a float32 value or weight is safe in this 16-bit type."""
        if name in self.masks or dtype != "float16":
            return name not in self.masks
        if name in self.constants and name not in self._in_range:
            self._in_range[name] = narrowing.weight_in_range(self.constants[name])
        return self._in_range.get(name, name not in self.beyond_float16)

    @cached_property
    def constants(self) -> dict[str, np.ndarray]:
        general = self.model.general.constants if self.model.general else {}
        return general | self.model.constants | self.derived

    def argument(self, name: str) -> str | Weight:
        """One of a node's inputs, as a kernel lists it."""
        array = self.constants.get(name)
        return name if array is None else Weight(name, array.shape, array.dtype.name)

    def weight(self, source: str) -> np.ndarray:
        """The array that a `Weight` is packed from."""
        if source in self.constants:
            return self.constants[source]
        if source in self.calibrated:
            return self.calibrated[source]()
        scope, _, name = source.partition("/")
        return next(body for body in self._nested() if body.model.scope == scope).weight(name)

    def source_in(self, body: "Graph", source: str) -> str:
        """This graph's name for a weight of its own, or of a body at any depth."""
        shared = source in self.constants and self.constants[source] is body.constants.get(source)
        return source if body is self or shared else f"{body.model.scope}/{source}"

    def _nested(self) -> "Iterator[Graph]":
        for body in (body for bodies in self.bodies.values() for body in bodies):
            yield from (body, *body._nested())

    @cached_property
    def producers(self) -> dict[str, int]:
        return {name: node.index for node in self.nodes for name in node.outputs}

    @cached_property
    def consumers(self) -> dict[str, list[int]]:
        readers = defaultdict(list)
        for node in self.nodes:
            for name in dict.fromkeys(node.inputs):
                readers[name].append(node.index)
        return readers

    @cached_property
    def results(self) -> frozenset[str]:
        return frozenset(self.model.outputs)

    @cached_property
    def names(self) -> dict[Var, str]:
        return {variable: name for name, variable in self.variables.items()}

    @cached_property
    def predecessors(self) -> list[list[int]]:
        made = self.producers
        return [sorted({made[name] for name in n.inputs if name in made}) for n in self.nodes]

    @cached_property
    def successors(self) -> list[list[int]]:
        read = self.consumers
        return [sorted({i for name in n.outputs for i in read[name]}) for n in self.nodes]

    @cached_property
    def post_dominators(self) -> dict[int, int]:
        """The nearest node that every path from a node to the outputs goes through, if any."""
        end = len(self.nodes)
        backwards = nx.DiGraph()
        backwards.add_node(end)
        for node in self.nodes:
            backwards.add_edges_from((after, node.index) for after in self.successors[node.index])
            if not self.results.isdisjoint(node.outputs) or not self.successors[node.index]:
                backwards.add_edge(end, node.index)
        tree = nx.immediate_dominators(backwards, end)
        return {node: parent for node, parent in tree.items() if end not in (node, parent)}

    @cached_property
    def images(self) -> frozenset[str]:
        """The values whose second axis is channels: those tied to a window or to sampling."""
        ties, seeds = nx.Graph(), set()
        for node in self.nodes:
            if has(node.source, Trait.SAMPLES):
                ties.add_node(image := node.source.input[0])
                seeds.add(image)
                continue
            values = [v for v in (*node.inputs, *node.outputs) if v in self.variables]
            values = [value for value in values if len(self.specs[value].shape or ()) > 2]
            windowed = any(op.startswith(_WINDOWED) for op in node.ops)  # it may reshape a bias
            if not values or node.opaque or not (windowed or _REARRANGING.isdisjoint(node.ops)):
                continue
            rank = len(self.specs[values[-1]].dims)
            nx.add_path(ties, [value for value in values if len(self.specs[value].dims) == rank])
            if windowed:
                seeds.add(values[-1])
        return frozenset(v for part in nx.connected_components(ties) if part & seeds for v in part)

    def layout(self, name: str, wanted: str) -> str:
        """`wanted`, or plain where that is the same order of elements or the value is no image."""
        return (
            wanted if name in self.images and layout.differ(self.specs[name].dims) else layout.PLAIN
        )


def op_name(value: Expr) -> str:
    operator = getattr(value, "op", None)
    return str(getattr(operator, "name", type(value).__name__))


def shape_of(value: Expr) -> tuple[Any, ...]:
    """Numbers, and `Dim`s where sizes vary."""
    return tuple(map(from_expression, value.ty.shape))


def in_tir(shape: Iterable[Size]) -> list[Expr]:
    return list(map(expression, shape))


def dtype_of(value: Expr) -> str:
    return str(value.ty.dtype.dtype)


def permutation(call: Expr) -> tuple[int, ...]:
    """The axes of a `permute_dims` call."""
    rank = len(shape_of(call.args[0]))
    axes = call.attrs.axes
    return tuple(reversed(range(rank))) if axes is None else tuple(int(a) % rank for a in axes)
