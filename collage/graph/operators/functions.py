"""Operators that ONNX itself defines in terms of others, which is how ONNX Runtime runs them."""

from typing import Any

import onnx
from onnx import helper

from collage.graph.model import nested, renamed, subgraphs
from collage.graph.operators import Operator
from collage.graph.site import Rewrite


def by_definition(r: Rewrite) -> list[str]:
    """The nodes of its function in the model's opset."""
    schema = onnx.defs.get_schema(r.node.op_type, r.opset)
    function = _function(r, schema)
    defaults = {name: each.default_value for name, each in schema.attributes.items()}
    given = defaults | {each.name: each for each in r.node.attribute}
    for node in (inner for outer in function.node for inner in nested(outer)):
        for attribute in [each for each in node.attribute if each.ref_attr_name]:
            if (value := given[attribute.ref_attr_name]).type:
                node.attribute.append(value)
                node.attribute[-1].name = attribute.name
            node.attribute.remove(attribute)
    names = {name: r.model.fresh(f"{r.node.name}/{name}") for name in _made(function)}
    names |= {name: r.input(at) for at, name in enumerate(function.input)}
    for node in function.node:
        r.nodes.append(renamed(node, names))
        r.nodes[-1].name = r.model.fresh(f"{r.node.name}/{node.op_type}")
    return [names.get(name, "") for name in function.output]


def _function(r: Rewrite, schema: Any) -> onnx.FunctionProto:
    """ONNX's type stubs lack these methods of an `OpSchema`."""
    fixed, varying = (
        [version for version in versions if version <= r.opset]
        for versions in (
            schema.function_opset_versions,
            schema.context_dependent_function_opset_versions,
        )
    )
    r.require(fixed or varying, "ONNX does not define it in this opset")
    if not varying:
        return onnx.FunctionProto.FromString(schema.get_function_with_opset_version(max(fixed)))
    types = [_type(r, name).SerializeToString() for name in r.node.input]
    text = schema.get_context_dependent_function_with_opset_version(
        max(varying), r.node.SerializeToString(), types
    )
    r.require(text, "ONNX does not define this form of it")
    return onnx.FunctionProto.FromString(text)


def _type(r: Rewrite, name: str) -> onnx.TypeProto:
    if (array := r.constant_at(name)) is None:
        return r.model.types.get(name, onnx.TypeProto())
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)


def _made(function: onnx.FunctionProto) -> list[str]:
    nodes = [inner for outer in function.node for inner in nested(outer)]
    names = [value.name for node in nodes for graph in subgraphs(node) for value in graph.input]
    return list(dict.fromkeys(filter(None, [*names, *(n for node in nodes for n in node.output)])))


OPERATORS = [
    Operator("CausalConvWithState GeGLU LinearAttention SwiGLU", spelling=by_definition),
    Operator("GroupedMatMul LogCumSumExp", spelling=by_definition),
    Operator("CenterCropPad", settings=(1,), spelling=by_definition),
    Operator(
        "NegativeLogLikelihoodLoss SoftmaxCrossEntropyLoss",
        unchecked_index=1,
        spelling=by_definition,
    ),
]
