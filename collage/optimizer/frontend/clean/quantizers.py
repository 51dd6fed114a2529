"""Moving `QuantizeLinear` and `DequantizeLinear` next to the operator that they belong to."""

import onnx

from collage.graph.model import Model
from collage.graph.operators import operator
from collage.optimizer.frontend.clean import branches
from collage.optimizer.frontend.clean.names import fixed_names, fresh, rename_inputs


def gather_quantizers(model: Model) -> None:
    """Each reader gets its own `DequantizeLinear`, just before it, so that the two can fuse.

    Quantizers put those of all the weights first, which would make the graph very wide.
    """
    fixed = fixed_names(model)
    movable = {
        node.output[0]: node
        for node in model.nodes
        if operator(node) == "DequantizeLinear" and node.output[0] not in fixed
    }
    if not movable:
        return
    taken = {*model.inputs, *model.constants, *branches.names_in(model.nodes)}
    taken.update(node.name for node in model.nodes)
    placed, ordered = set[str](), list[onnx.NodeProto]()

    def place(node: onnx.NodeProto) -> None:
        for name in [name for name in dict.fromkeys(node.input) if name in movable]:
            own = onnx.NodeProto.FromString(movable[name].SerializeToString())
            if name in placed:
                own.name, own.output[0] = fresh(own.name, taken), fresh(name, taken)
                model.types[own.output[0]] = model.types.get(name, onnx.TypeProto())
                rename_inputs(node, {name: own.output[0]})
            placed.add(name)
            place(own)
        ordered.append(node)

    early = _after_their_makers(model, movable)
    for node in model.nodes:
        if not (node.output and node.output[0] in movable) and node is not early.get(_source(node)):
            place(node)
            for name in node.output:
                if name in early:
                    place(early[name])
    model.nodes = ordered


def _source(node: onnx.NodeProto) -> str:
    return str(node.input[0]) if node.input else ""


def _after_their_makers(
    model: Model, movable: dict[str, onnx.NodeProto]
) -> dict[str, onnx.NodeProto]:
    """By the value that it rounds, a `QuantizeLinear` that can follow that value's node at once."""
    nodes = (node for node in model.nodes if operator(node) != "QuantizeLinear")
    made = {name for node in nodes for name in node.output if name not in movable}
    return {
        _source(node): node
        for node in model.nodes
        if operator(node) == "QuantizeLinear" and _source(node) in made
        if all(name in model.constants for name in node.input[1:] if name)
    }
