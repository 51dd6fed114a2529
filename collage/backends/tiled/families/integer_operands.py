"""What a quantized product multiplies, in whichever of ONNX's three ways the file says it."""

from dataclasses import dataclass

import numpy as np

from collage.backends.api import Refusal
from collage.backends.tiled.codegen.quantized_frame import BYTES, constant
from collage.graph.graph import Node
from collage.graph.group import Group
from collage.graph.model import attributes
from collage.runtime.packing import Weight

_FLOAT = ("Conv", "Gemm", "MatMul")
_INTEGER = ("ConvInteger", "MatMulInteger")
_LINEAR = {"QLinearConv": (6, 8), "QLinearMatMul": (6, 8), "QGemm": (7, 6)}
"""Which inputs are the output's scale, and the bias."""
OPERATORS = (*_FLOAT, *_INTEGER, *_LINEAR)


@dataclass(frozen=True)
class Operands:
    """The result is `(sums + steps_added) * scale + added`, each with a value for each filter."""

    source: str
    point: int | str
    """The source's zero point, or the name of the value that holds it."""
    weight: Weight
    """Filters first, and then channels."""
    weight_points: np.ndarray
    scale: np.ndarray | None = None
    steps_added: np.ndarray | None = None
    added: np.ndarray | None = None


def operands_of(group: Group, node: Node) -> Operands:
    graph, settings = group.graph, attributes(node.source)
    names = [*node.source.input, *[""] * 9]
    if settings.get("transA", 0):
        raise Refusal("its first operand is transposed")
    filters_first = "Conv" in node.op or bool(settings.get("transB", 0))
    if node.op in _FLOAT:
        left, right = _dequantized(group, names[0]), _dequantized(group, names[1], filters_first)
    elif node.op in _INTEGER:
        left, right = [names[0], "", names[2]], [names[1], "", names[3]]
    else:
        left, right = names[:3], names[3:6]
    source, array = left[0], graph.constants.get(right[0])
    if (
        array is None
        or array.dtype.name not in BYTES
        or ("Conv" not in node.op and array.ndim != 2)
    ):
        raise Refusal("its second operand is not a constant of bytes, to be packed ahead")
    spec = graph.specs.get(source)
    if source not in group.inputs or not spec or spec.dtype not in BYTES or len(spec.dims) < 2:
        raise Refusal("its first operand is not a computed matrix of bytes")
    weight = Weight(right[0], array.shape, array.dtype.name)
    weight = weight if filters_first else weight.transpose(1, 0)

    def each(name: str, counts: tuple[int, ...] = (1, weight.shape[0])) -> np.ndarray:
        found = graph.constants.get(name) if name else np.zeros(1, np.int32)
        if found is None and name in graph.variables:
            found = constant(group, graph.variables[name])
        if found is None or found.size not in counts or found.size not in (1, *found.shape[-1:]):
            raise Refusal(f"{name!r} is not a constant with one value, or one for each filter")
        return np.broadcast_to(found.ravel(), weight.shape[:1])

    computed = left[2] in group.inputs and graph.specs[left[2]].dims in ((), (1,))
    point = left[2] if computed else int(each(left[2], (1,))[0])
    found = source, point, weight, each(right[2]).astype(np.int32)
    if node.op in _INTEGER:
        return Operands(*found)
    scale = np.float32(settings.get("alpha", 1)) * each(left[1], (1,)) * each(right[1])
    if node.op in _FLOAT:
        added = each(names[2]) * np.float32(settings.get("beta", 1)) if names[2] else None
        return Operands(*found, scale, added=added)
    output, bias = (names[at] for at in _LINEAR[node.op])
    scale = scale / each(output, (1,)) if output else scale
    return Operands(*found, scale, each(bias) if bias else None)


def _dequantized(group: Group, name: str, filters_first: bool | None = None) -> list[str]:
    """The integers behind a value, their scale and their zero point."""
    node = next((node for node in group.nodes if name in node.outputs), None)
    if node is None or node.op != "DequantizeLinear":
        raise Refusal("only one of its operands is quantized")
    steps, scale, *point = node.source.input
    constants, axis = group.graph.constants, attributes(node.source).get("axis", 1)
    if scale in constants and constants[scale].size > 1:
        rank = len(group.graph.specs[name].dims)
        if filters_first is None or axis % rank != (0 if filters_first else rank - 1):
            raise Refusal("its scales vary along an axis that is summed")
    return [steps, scale, *(point or [""])]
