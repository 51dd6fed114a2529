"""The cleaned model's structure as plain data, so that a report can be drawn without the model."""

from typing import Any

import onnx

from collage.graph.graph import Graph

_SHORT = 16  # longer attributes are tables of data, not settings
_KINDS = onnx.AttributeProto


def describe(graph: Graph) -> dict[str, Any]:
    model = graph.model
    names = [*model.inputs, *(v for n in graph.nodes for v in n.inputs + n.outputs), *model.outputs]
    return {
        "inputs": model.inputs,
        "outputs": model.outputs,
        "nodes": [
            {
                "name": node.name,
                "op": node.op,
                "inputs": node.inputs,
                "outputs": node.outputs,
                "attributes": {
                    item.name: text for item in node.source.attribute if (text := _setting(item))
                },
            }
            for node in graph.nodes
        ],
        "values": {name: _value(graph, name) for name in dict.fromkeys(names)},
        "found": {
            symbol.name: graph.nodes[graph.producers[symbol.anchor]].name
            for symbol in model.symbols
            if not symbol.given and symbol.anchor in graph.producers
        },
    }


def _value(graph: Graph, name: str) -> dict[str, Any]:
    spec = graph.specs.get(name) or graph.model.spec(name)
    shape = spec.shape and [size if isinstance(size, int) else str(size) for size in spec.shape]
    return {"shape": shape, "dtype": spec.dtype, "constant": name in graph.constants}


def _setting(item: onnx.AttributeProto) -> str:
    """An attribute as text, or nothing for a tensor, a subgraph or a long list."""
    if item.type == _KINDS.STRING:
        return item.s[: _SHORT**2].decode(errors="replace")
    if item.type in (_KINDS.INT, _KINDS.FLOAT):
        return str(item.i) if item.type == _KINDS.INT else f"{item.f:g}"
    numbers: list[float] = [*item.ints, *item.floats]
    if len(numbers) > _SHORT:
        return ""
    return ",".join(f"{n:g}" if isinstance(n, float) else str(n) for n in numbers)
