"""An ONNX model as a graph that can be edited, with its weights out of protocol buffers."""

import bisect
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from collage.graph import sizes
from collage.graph.control import Branches, Turns
from collage.graph.size_nodes import SizeNodes
from collage.graph.sizes import Dim, Symbol
from collage.runtime.externals.region import Region, size_name
from collage.runtime.spec import NATIVE_DTYPES, Size, TensorSpec

if TYPE_CHECKING:
    from tvm import IRModule

_LITERAL_SIZE = 64

OWN_DOMAIN = "collage"
"""Of the operators that rewrites bring in, which no engine knows."""
RELAX_DOMAIN = "collage.relax"
"""Of nodes from a Relax function that have no ONNX form."""
EFFECT, PURE_CALL = "Effect", "PureCall"
"""Those of them that call out of the function."""


class _Links:
    """Each value's producer and users, and each node's place. Nodes go by their identity."""

    def __init__(self, nodes: list[onnx.NodeProto]) -> None:
        self.nodes = nodes
        self.producers: dict[str, onnx.NodeProto] = {}
        self.users: dict[str, dict[int, onnx.NodeProto]] = defaultdict(dict)
        self.places: dict[int, tuple[int, ...]] = {}
        self.names: set[str] = set()
        """Of all the nodes and values that there have been, in subgraphs too."""
        for index, node in enumerate(nodes):
            self.add(node, (index,))

    def add(self, node: onnx.NodeProto, place: tuple[int, ...]) -> None:
        self.places[id(node)] = place
        self.producers.update((name, node) for name in node.output if name)
        for name in reads(node):
            self.users[name][id(node)] = node
        self.names.update(
            n for each in nested(node) for n in (each.name, *each.input, *each.output)
        )

    def remove(self, node: onnx.NodeProto) -> tuple[int, ...]:
        for name in filter(None, node.output):
            del self.producers[name]
        for name in reads(node):
            self.users[name].pop(id(node), None)
        return self.places.pop(id(node))


@dataclass
class Model:
    nodes: list[onnx.NodeProto]
    """In a topological order. Edit them only by `replace`, `redirect`, or giving another list."""
    inputs: list[str]
    outputs: list[str]
    constants: dict[str, np.ndarray]
    types: dict[str, onnx.TypeProto]
    opsets: dict[str, int]
    ir_version: int
    settings: set[str] = field(default_factory=set)
    """The constants that set an operator up, such as the scales of `Resize`."""
    metadata: dict[str, Any] = field(default_factory=dict)
    symbols: list[Symbol] = field(default_factory=list)
    dims: dict[str, Dim] = field(default_factory=dict)
    """The symbolic sizes, by the names that stand for them in `types`."""
    sized: dict[str, np.ndarray] = field(default_factory=dict)
    """Values that are constant but for symbols, such as a `Shape`: arrays of numbers and `Dim`s."""
    general: "Model | None" = None
    """The model as it was before it had sizes, if that made any difference."""
    origin: "IRModule | None" = None
    """The Relax module that it was written from, if one."""
    overridable: dict[str, onnx.TypeProto] = field(default_factory=dict)
    """The constants that the file lists as inputs too, with the types that it gives them there."""
    defaults: dict[str, np.ndarray] = field(default_factory=dict)
    """The inputs that a call may leave out, and the values that they then have."""

    state: dict[str, str] = field(default_factory=dict)
    """The outputs that return as inputs on a stream's next call, each with that input."""
    left_whole: dict[str, str] = field(default_factory=dict)
    """By name, the nodes that could not be spelled as ordinary operators, each with the reason."""
    control: "dict[str, Branches[Model] | Turns[Model]]" = field(default_factory=dict)
    """By name, the nodes with subgraphs that the executor can run."""
    scope: str = ""
    """If it is such a subgraph, what its own symbols' names begin with."""
    broadcasts: dict[sizes.Size, frozenset[sizes.Size]] = field(default_factory=dict)
    """Sizes that come of broadcasting others, each with those."""
    _links: _Links | None = field(default=None, init=False, repr=False, compare=False)

    def copy(self) -> "Model":
        """One to edit. It shares the arrays and the symbols."""
        return replace(
            self,
            nodes=[renamed(node, {}) for node in self.nodes],
            constants=dict(self.constants),
            types=dict(self.types),
            symbols=list(self.symbols),
            dims=dict(self.dims),
            sized=dict(self.sized),
            left_whole=dict(self.left_whole),
            control=dict(self.control),
        )

    @property
    def _linked(self) -> _Links:
        if self._links is None or self._links.nodes is not self.nodes:
            self._links = _Links(self.nodes)
        return self._links

    def __contains__(self, node: onnx.NodeProto) -> bool:
        return id(node) in self._linked.places

    def producer(self, name: str) -> onnx.NodeProto | None:
        return self._linked.producers.get(name)

    def users(self, name: str) -> list[onnx.NodeProto]:
        """The nodes that read a value, in their subgraphs too."""
        return list(self._linked.users[name].values())

    def is_fixed(self, name: str) -> bool:
        """Whether a value must keep its name, as an output or one that a subgraph reads."""
        held = (node.name in self.control or name in captures(node) for node in self.users(name))
        return name in self.outputs or any(held)

    def fresh(self, name: str) -> str:
        """That name or one like it, which no node or value has, and which is then taken."""
        taken = self._linked.names
        earlier = self.general.constants if self.general else {}  # a module stores those too
        while name in taken or name in self.constants or name in self.types or name in earlier:
            name += "_"
        taken.add(name)
        return name

    def replace(self, node: onnx.NodeProto, *others: onnx.NodeProto) -> None:
        """Put these nodes where that one is. It may be among them."""
        links = self._linked
        at = bisect.bisect_left(
            self.nodes, links.places[id(node)], key=lambda n: links.places[id(n)]
        )
        place = links.remove(node)
        self.nodes[at : at + 1] = others
        for index, other in enumerate(others):
            links.add(other, (*place, index))

    def redirect(self, name: str, other: str, *users: onnx.NodeProto) -> None:
        """Have these nodes, or else all, take `other` as an input in place of `name`."""
        for node in users or self.users(name):
            place = self._linked.remove(node)
            node.input[:] = [other if each == name else each for each in node.input]
            self._linked.add(node, place)

    def found_size(self, anchor: str, axis: int, low: int = 0, high: float = math.inf) -> Dim:
        """A symbol for the size of a node's output, which is known only once the node has run."""
        name = f"{self.scope}size{len(self.symbols)}"
        while any(symbol.name == name for symbol in self.symbols):
            name += "_"
        self.symbols.append(Symbol(name, anchor, axis, low=low, high=high))
        return self.symbols[-1].dim

    def known(self, name: str) -> np.ndarray | None:
        return self.constants.get(name, self.sized.get(name))

    def set_shape(self, name: str, element: int, shape: Iterable[Any]) -> None:
        shape = list(shape)
        words = [f"collage:{size}" if isinstance(size, Dim) else size for size in shape]
        self.dims |= {
            word: size for word, size in zip(words, shape, strict=True) if isinstance(size, Dim)
        }
        self.types[name] = helper.make_tensor_type_proto(element, words)

    def mentions(self, names: Iterable[str]) -> frozenset[Symbol]:
        """The symbols in these values' shapes or, for symbolic constants, in their elements."""
        if not self.symbols:
            return frozenset()
        found = (self.sized[n].flat if n in self.sized else self.spec(n).shape for n in names if n)
        return frozenset().union(*map(sizes.symbols_in, found))

    def has_found(self, names: Iterable[str]) -> bool:
        """Whether any of the symbols that these mention is one that a node finds."""
        return not all(symbol.given for symbol in self.mentions(names))

    def finds(self, node: onnx.NodeProto) -> frozenset[Symbol]:
        """The sizes that are first known when this node has run."""
        return frozenset(s for s in self.mentions(node.output) if s.anchor in node.output)

    def needs(self, node: onnx.NodeProto) -> list[str]:
        """What it reads, with a symbolic constant replaced by whatever must be found out first."""
        if not self.symbols:
            return reads(node)
        data = [name for name in reads(node) if name not in self.sized]
        bodies = self.control[node.name].bodies if node.name in self.control else ()
        data += [name for body in bodies for name in body.captured if name not in data]
        others = (
            self.mentions([*reads(node), *node.output]) - self.mentions(data) - self.finds(node)
        )
        return [*data, *(symbol.anchor for symbol in sizes.ordered(others) if not symbol.given)]

    def spec(self, name: str) -> TensorSpec:
        if name in self.constants:
            array = self.constants[name]
            return TensorSpec(name, array.shape, _dtype_name(array.dtype))
        return spec_of(name, self.types.get(name, onnx.TypeProto()), self.dims)

    def stored_spec(self, name: str) -> TensorSpec:
        """As the runtime half has it."""
        spec = self.spec(name)
        return replace(spec, shape=tuple(map(sizes.stored, spec.dims))) if spec.symbolic else spec

    def is_literal(self, name: str) -> bool:
        """Whether a constant is part of the model's structure, as opposed to a weight."""
        array = self.constants[name]
        if array.dtype.name not in NATIVE_DTYPES or name in self.settings:
            return True
        return array.size <= (1 if array.dtype.kind == "f" else _LITERAL_SIZE)

    def region(
        self, nodes: Sequence[onnx.NodeProto], inputs: Sequence[str], outputs: Sequence[str]
    ) -> tuple[Region, tuple[str, ...]]:
        """Some nodes as a model of their own, and the names of the weights left out of it."""
        names = dict.fromkeys([*(name for node in nodes for name in reads(node)), *outputs])
        constants = [name for name in names if name in self.constants]
        weights = tuple(name for name in constants if not self.is_literal(name))
        literals = [name for name in constants if self.is_literal(name)]
        made = {name for node in nodes for name in node.output}
        alone, found = len(nodes) == len(self.nodes), []
        if not alone:
            found = [s for s in sizes.ordered(self.mentions(outputs)) if s.anchor in made]
        proto = self.proto(nodes, inputs, outputs, literals, found)
        fed = proto.graph.input[len(inputs) :]
        region = Region(
            model=proto.SerializeToString(),
            headers=tuple(_header(name, self.constants[name]) for name in weights),
            weight_bytes=sum(self.constants[name].nbytes for name in weights),
            inputs=tuple(map(self.stored_spec, inputs)),
            outputs=tuple(map(self.stored_spec, outputs)),
            alone=alone,
            fed=tuple(value.name.removeprefix(size_name("")) for value in fed),
            found=tuple(symbol.name for symbol in found),
        )
        return region, weights

    def proto(
        self,
        nodes: Sequence[onnx.NodeProto],
        inputs: Sequence[str],
        outputs: Sequence[str],
        constants: Sequence[str],
        found: Sequence[Symbol] = (),
    ) -> onnx.ModelProto:
        """Symbols that it needs and cannot see in a shape are further inputs."""
        fed: list[str] = []
        if self.symbols:
            nodes, fed = self._with_size_nodes(nodes, inputs, found)

        def declared(symbols: Iterable[object]) -> list[onnx.ValueInfoProto]:
            names = (size_name(str(symbol)) for symbol in symbols)
            return [helper.make_tensor_value_info(n, onnx.TensorProto.INT64, [1]) for n in names]

        graph = helper.make_graph(
            nodes,
            "collage",
            [self._declare(name) for name in inputs] + declared(fed),
            [self._declare(name) for name in outputs] + declared(found),
            [numpy_helper.from_array(self.constants[name], name) for name in constants],
        )
        opsets = [helper.make_opsetid(domain, version) for domain, version in self.opsets.items()]
        return helper.make_model(graph, opset_imports=opsets, ir_version=self.ir_version)

    def _with_size_nodes(
        self, nodes: Sequence[onnx.NodeProto], inputs: Sequence[str], found: Sequence[Symbol]
    ) -> tuple[list[onnx.NodeProto], list[str]]:
        sources = {s: (s.anchor, s.axis) for node in nodes for s in self.finds(node)}
        for name in inputs:
            for axis, size in enumerate(self.spec(name).shape or ()):
                sources |= {s: (name, axis) for s in sizes.symbols_in([size]) if s.dim == size}
        writer = SizeNodes(sources)
        for node in nodes:
            for name in reads(node):
                if name in self.sized and name not in inputs:
                    writer.constant(name, self.sized[name], self.types[name].tensor_type.elem_type)
            writer.nodes.append(node)
        for symbol in found:
            writer.symbol(symbol)
        return writer.nodes, writer.fed

    def _declare(self, name: str) -> onnx.ValueInfoProto:
        if name in self.constants:
            array = self.constants[name]
            element = helper.np_dtype_to_tensor_dtype(array.dtype)
            return helper.make_tensor_value_info(name, element, array.shape)
        return onnx.ValueInfoProto(name=name, type=self.types.get(name))


def spec_of(name: str, kind: onnx.TypeProto, dims: Mapping[str, Dim]) -> TensorSpec:
    if not kind.HasField("tensor_type") or not kind.tensor_type.elem_type:
        return TensorSpec(name, None, (kind.WhichOneof("value") or "unknown").removesuffix("_type"))
    tensor = kind.tensor_type
    dtype = _dtype_name(helper.tensor_dtype_to_np_dtype(tensor.elem_type))
    if not tensor.HasField("shape"):
        return TensorSpec(name, None, dtype)
    shape: list[Size] = [
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or "?"
        for dim in tensor.shape.dim
    ]
    return TensorSpec(name, tuple(dims.get(size, size) for size in shape), dtype)


def has_effects(node: onnx.NodeProto) -> bool:
    return (node.domain, node.op_type) == (RELAX_DOMAIN, EFFECT)


def calls_out(node: onnx.NodeProto) -> bool:
    return node.domain == RELAX_DOMAIN and node.op_type in (EFFECT, PURE_CALL)


def subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield attribute.g
        yield from attribute.graphs


def nested(node: onnx.NodeProto) -> Iterator[onnx.NodeProto]:
    """The node, and all those in its branches or its body."""
    yield node
    for graph in subgraphs(node):
        for inner in graph.node:
            yield from nested(inner)


def renamed(node: onnx.NodeProto, names: Mapping[str, str]) -> onnx.NodeProto:
    """A copy, with other names for these values, in its subgraphs too."""
    node = onnx.NodeProto.FromString(node.SerializeToString())
    for each in nested(node) if names else ():
        for own in (each.input, each.output):
            own[:] = [names.get(name, name) for name in own]
        for graph in subgraphs(each):
            for value in (*graph.input, *graph.initializer, *graph.value_info, *graph.output):
                value.name = names.get(value.name, value.name)
    return node


def captures(node: onnx.NodeProto) -> list[str]:
    """The outer values that a node's branches or body read."""
    names: list[str] = []
    for graph in subgraphs(node):
        local = {value.name for value in (*graph.input, *graph.initializer)}
        local.update(name for inner in graph.node for name in inner.output)
        used = [name for inner in graph.node for name in reads(inner)]
        names += [name for name in (*used, *(o.name for o in graph.output)) if name not in local]
    return names


def reads(node: onnx.NodeProto) -> list[str]:
    return [name for name in (*node.input, *captures(node)) if name]


def attributes(node: onnx.NodeProto) -> dict[str, Any]:
    return {item.name: helper.get_attribute_value(item) for item in node.attribute}


def _dtype_name(dtype: np.dtype) -> str:
    return "string" if dtype.kind in "OU" else dtype.name


def _header(name: str, array: np.ndarray) -> bytes:
    element = helper.np_dtype_to_tensor_dtype(array.dtype)
    return bytes(
        onnx.TensorProto(name=name, data_type=element, dims=array.shape).SerializeToString()
    )
