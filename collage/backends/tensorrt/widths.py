"""Which nodes and values of a model TensorRT keeps in 16 bits.

It is decided for the whole model, since a region alone cannot see where its inputs come from.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import IntEnum

from collage.backends.shared.onnx_precision import MIXED_PRECISION, PRODUCTS, is_narrowed
from collage.graph import narrowing
from collage.graph.graph import Graph, Node

_SUMMING = """
    AveragePool BatchNormalization GlobalAveragePool GroupNormalization InstanceNormalization
    LayerNormalization LpNormalization LRN RMSNormalization Softmax
"""
_NORMALIZING = frozenset(_SUMMING.split())
"""They are computed in fp32, and their results can be narrowed."""
_MORE = "Abs DepthToSpace Elu Mish Resize Selu SpaceToDepth Sum Tile"
_ELEMENTWISE = MIXED_PRECISION.union(_MORE.split()) - _NORMALIZING
_UNBUILT = {("ConvTranspose", "bfloat16")}
"""The parser accepts these, and then the builder fails."""


class _Kind(IntEnum):
    """What a float32 value is. A node's result is mostly of the highest kind that it reads."""

    GIVEN = 0
    """No product has touched it, so it may be a size or a position, which must stay exact."""
    ACTIVATION = 1
    STATISTIC = 2
    """A sum, a power or the like, as inside a normalization that is spelled out."""


@dataclass(frozen=True)
class Widths:
    nodes: frozenset[int]
    """Those that read and write 16-bit values."""
    products: frozenset[int]
    """Those of them that are convolutions and matrix products."""
    values: frozenset[str]
    """Those that can pass between groups in 16 bits."""
    converted: frozenset[int]
    """The nodes that a mixed-precision converter narrows, less those that could overflow."""
    masks: frozenset[str]
    """What those add to the scores of a softmax."""


def decide(graph: Graph, dtype: str) -> Widths:
    kinds: dict[str, _Kind] = {}
    narrow = []
    for node in graph.nodes:
        operands = floats(graph, node.inputs[:1] if node.op == "Resize" else node.inputs)
        results = floats(graph, node.outputs)
        kind, could = _result(graph, node, operands, kinds)
        kinds |= dict.fromkeys(results, kind)
        could = could and (node.op, dtype) not in _UNBUILT
        if could and results and all(_fits(graph, n, dtype, kinds) for n in (*operands, *results)):
            narrow.append(node)
    activations = (name for name, kind in kinds.items() if kind == _Kind.ACTIVATION)
    return Widths(
        frozenset(node.index for node in narrow),
        frozenset(node.index for node in narrow if node.op in PRODUCTS),
        frozenset(name for name in activations if graph.can_hold(name, dtype)),
        *_as_converted(graph, dtype, kinds),
    )


def _as_converted(
    graph: Graph, dtype: str, kinds: Mapping[str, _Kind]
) -> tuple[frozenset[int], frozenset[str]]:
    nodes, narrow, masks, masked = set[int](), set[str](), set[str](), set[str]()
    for node in graph.nodes:
        operands, results = floats(graph, node.inputs), floats(graph, node.outputs)
        if not (results and is_narrowed(node.source, set(operands), narrow, MIXED_PRECISION)):
            continue
        if (node.op, dtype) in _UNBUILT or (node.op in PRODUCTS and _is_outer_product(graph, node)):
            continue
        readers = {graph.nodes[index].op for index in graph.successors[node.index]}
        if (
            node.op in ("Add", "Where")
            and readers == {"Softmax"}
            and results[0] not in graph.results
        ):
            masks.update(name for name in operands if name not in narrow)
            masked.update(results)
        elif not all(n in masked or _fits(graph, n, dtype, kinds) for n in (*operands, *results)):
            continue
        nodes.add(node.index)
        narrow.update(results)
    return frozenset(nodes), frozenset(masks)


def floats(graph: Graph, names: tuple[str, ...]) -> list[str]:
    return [name for name in names if name and graph.model.spec(name).dtype == "float32"]


def _result(
    graph: Graph, node: Node, operands: list[str], kinds: Mapping[str, _Kind]
) -> tuple[_Kind, bool]:
    """The kind of a node's results, and whether it can be narrow if they are in range."""
    op = "" if node.source.domain else node.op
    worst = max((kinds.get(name, _Kind.GIVEN) for name in operands), default=_Kind.GIVEN)
    computed = [name for name in operands if name not in graph.constants]
    if op in PRODUCTS and operands and not _is_outer_product(graph, node):
        return _Kind.ACTIVATION, True
    if op == "Gather" and operands and not computed and len(graph.constants[operands[0]].shape) > 1:
        return _Kind.ACTIVATION, True  # an embedding
    if worst == _Kind.GIVEN:
        return worst, False
    if op in _NORMALIZING:
        return _Kind.ACTIVATION, False
    squares = op == "Mul" and len(computed) == 2 and computed[0] == computed[1]
    if op not in _ELEMENTWISE or squares:
        return _Kind.STATISTIC, False
    if worst == _Kind.STATISTIC and op in ("Div", "Mul") and len(computed) == 2:
        return _Kind.ACTIVATION, False  # it has been scaled by its statistic
    return worst, worst == _Kind.ACTIVATION and (op != "MaxPool" or len(node.source.output) == 1)


def _is_outer_product(graph: Graph, node: Node) -> bool:
    """It sums nothing, so tensor cores cannot help. Rotary angles are made so, from positions."""
    depth = (graph.model.spec(node.inputs[0]).shape or (0,))[-1]
    return node.op == "MatMul" and isinstance(depth, int) and depth == 1


def _fits(graph: Graph, name: str, dtype: str, kinds: Mapping[str, _Kind]) -> bool:
    if (array := graph.constants.get(name)) is None:
        if not (kinds.get(name) or name in graph.activations):
            return False  # nothing is known of its size: it may be a mask that the caller gives
    elif array.size == 1 and dtype == "float16":  # such as an epsilon, whose digits all count
        return narrowing.in_range(narrowing.magnitude(array))
    return graph.can_hold(name, dtype)
