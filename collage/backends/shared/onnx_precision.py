"""Reduced precision for an engine that takes its types from the ONNX model."""

from collections.abc import Mapping, Sequence, Set

import onnx
from onnx import TensorProto, helper

from collage.graph.model import reads

_TYPES = {"fp16": TensorProto.FLOAT16, "bf16": TensorProto.BFLOAT16}
_LOWEST_MASK = {"fp16": -32768.0, "bf16": -1e30}
PRODUCTS = frozenset({"Conv", "ConvTranspose", "Gemm", "MatMul"})
EXACT = frozenset({"Relu", "MaxPool"})
"""They round nothing, so they may stay narrow between two products."""
_SAFE = """
    Add AveragePool BatchNormalization Clip Concat Div Erf Expand Flatten Gather Gelu
    GlobalAveragePool GlobalMaxPool HardSigmoid HardSwish Identity LayerNormalization LeakyRelu Max
    Min Mul Neg Pad PRelu Reshape Sigmoid Slice Softmax Split Squeeze Sub Tanh Transpose Unsqueeze
    Where
"""
MIXED_PRECISION = EXACT | set(_SAFE.split())
"""What a mixed-precision converter narrows too. Powers, roots and long sums stay in fp32."""


def narrow_products(
    model: onnx.ModelProto, precision: str, floats: Set[str], between: Set[str] = EXACT
) -> None:
    """Cast around each product of `floats`, the fp32 values. Inputs and outputs keep their type.

    An operator of `between` is narrow too if it reads a narrow result.
    """
    if precision not in _TYPES:
        return
    chosen: set[str] = set()
    for node in model.graph.node:
        if is_narrowed(node, floats, chosen, between):
            chosen.update(_results(node))
    narrow_nodes(model, precision, floats, chosen, {})


def is_narrowed(
    node: onnx.NodeProto, floats: Set[str], narrow: Set[str], between: Set[str]
) -> bool:
    """Whether `narrow_products` takes this node, given the results that it has taken before."""
    inputs = [name for name in node.input if name]
    product = node.op_type in PRODUCTS and floats >= set(inputs)
    follows = node.op_type in between and not narrow.isdisjoint(inputs)
    indices = node.op_type == "MaxPool" and len(node.output) > 1
    return (product or follows) and not (node.domain or indices)


def narrow_nodes(
    model: onnx.ModelProto,
    precision: str,
    floats: Set[str],
    chosen: Set[str],
    edges: Mapping[str, Sequence[int]],
    wide_sums: bool = False,
    masks: Set[str] = frozenset(),
) -> dict[str, str]:
    """Have the nodes that make the `chosen` values work on 16 bits, with casts around them.

    The inputs and outputs in `edges` become narrow, with their axes in the order that it gives.
    Gives their new names. `wide_sums` casts the operands of each matrix product back to fp32,
    which is how TensorRT is told to sum 16-bit operands in fp32. The `masks` are raised to a
    number that stays finite in 16 bits, even with a score added.
    """
    graph, twins, renamed = model.graph, _Twins(model.graph, precision, masks), {}
    for value in graph.input:
        if (name := value.name) in edges:
            renamed[name] = given = twins.fresh(name)
            back = sorted(range(len(edges[name])), key=edges[name].__getitem__)
            twins.made_narrow(name, twins.transposed(given, back))
    for source in graph.node:
        node = onnx.NodeProto.FromString(source.SerializeToString())
        if chosen.isdisjoint(node.output):
            for name in reads(node):
                twins.widen(name)
            twins.nodes.append(node)
            continue
        summed = wide_sums and node.op_type in ("Gemm", "MatMul")
        for place, name in enumerate(node.input):
            if name in floats and not (node.op_type == "Resize" and place):
                own = twins.narrow(name)
                node.input[place] = twins.cast(own, TensorProto.FLOAT) if summed else own
            else:
                twins.widen(name)
        results = _results(node)
        node.output[: len(results)] = [twins.fresh(name) for name in results]
        twins.nodes.append(node)
        for name, own in zip(results, node.output, strict=False):
            twins.made_narrow(name, twins.cast(own, _TYPES[precision]) if summed else own)
    for value in graph.output:
        if (name := value.name) in edges:
            renamed[name] = twins.transposed(twins.narrow(name), edges[name])
        else:
            twins.widen(name)
    for value in (*graph.input, *graph.output):
        if (name := value.name) in edges:
            tensor, value.name = value.type.tensor_type, renamed[name]
            dims = [tensor.shape.dim[axis] for axis in edges[name]]
            tensor.shape.CopyFrom(onnx.TensorShapeProto(dim=dims))
            tensor.elem_type = _TYPES[precision]
    del graph.node[:]
    graph.node.extend(twins.nodes)
    return renamed


class _Twins:
    """A graph's new nodes. A value's own name is always its fp32 form, and its twin is narrow."""

    def __init__(self, graph: onnx.GraphProto, precision: str, masks: Set[str]) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self._precision, self._masks = precision, masks
        self._taken = {name for node in graph.node for name in (*reads(node), *node.output)}
        self._taken.update(value.name for value in graph.input)
        self._twins: dict[str, str] = {}
        self._only_narrow: set[str] = set()

    def fresh(self, name: str) -> str:
        name = f"{name}/{self._precision}"
        while name in self._taken:
            name += "_"
        self._taken.add(name)
        return name

    def made_narrow(self, name: str, twin: str) -> None:
        self._twins[name] = twin
        self._only_narrow.add(name)

    def narrow(self, name: str) -> str:
        if name not in self._twins:
            source = self._raised(name) if name in self._masks else name
            self._twins[name] = self.cast(source, _TYPES[self._precision])
        return self._twins[name]

    def widen(self, name: str) -> None:
        if name in self._only_narrow:
            self._only_narrow.remove(name)
            self.nodes.append(
                helper.make_node("Cast", [self._twins[name]], [name], to=TensorProto.FLOAT)
            )

    def cast(self, name: str, element: int) -> str:
        self.nodes.append(helper.make_node("Cast", [name], [made := self.fresh(name)], to=element))
        return made

    def _raised(self, name: str) -> str:
        floor, made = self.fresh(name), self.fresh(name)
        value = helper.make_tensor("", TensorProto.FLOAT, [], [_LOWEST_MASK[self._precision]])
        self.nodes.append(helper.make_node("Constant", [], [floor], value=value))
        self.nodes.append(helper.make_node("Max", [name, floor], [made]))
        return made

    def transposed(self, name: str, axes: Sequence[int]) -> str:
        if list(axes) == sorted(axes):
            return name
        made = self.fresh(name)
        self.nodes.append(helper.make_node("Transpose", [name], [made], perm=axes))
        return made


def _results(node: onnx.NodeProto) -> list[str]:
    return list(node.output[: None if node.op_type == "Split" else 1])
