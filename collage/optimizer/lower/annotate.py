"""The placement as a Relax module: one function for each group, with its backend and pattern."""

from collections.abc import Sequence
from typing import Any

import tvm
from tvm import relax

from collage.graph.function import extract, finish_function, size_parameters
from collage.graph.graph import Expr, Graph, Var
from collage.optimizer.candidates.offers import Candidate


def annotate(graph: Graph, placement: Sequence[Candidate]) -> Any:
    """Shapes are the model's own here. The layouts that a group runs in are an attribute."""
    builder = relax.BlockBuilder(graph.helpers)
    callees = []
    for number, candidate in enumerate(placement):
        attributes = {
            "collage.id": number,
            "collage.backend": candidate.backend.name,
            "collage.pattern": candidate.match.pattern,
            "collage.variant": candidate.variant.name,
            "collage.nodes": [node.name for node in candidate.group.nodes],
            "collage.layouts": list(map(str, candidate.layouts)),
        }
        function = extract(candidate.group, {}).with_attrs(attributes)
        callees.append(builder.add_func(function, f"group_{number}"))
    values: dict[str, Expr] = {name: graph.variables[name] for name in graph.model.inputs}
    parameters: dict[Var, None] = dict.fromkeys(
        [*values.values(), *size_parameters(graph.model.symbols)]
    )
    builder._begin_binding_block()
    for callee, candidate in zip(callees, placement, strict=True):
        group = candidate.group
        parameters.update(dict.fromkeys(group.weights))
        sizes = [relax.ShapeExpr([s.variable for s in group.symbols])] if group.symbols else []
        arguments = [*sizes, *map(values.get, group.inputs), *group.weights]
        result = builder.emit(relax.Call(callee, arguments))
        for index, name in enumerate(group.outputs):
            values[name] = builder.emit(result[index]) if len(group.outputs) > 1 else result
    for name in graph.model.outputs:
        if name not in values:
            spec = graph.specs[name]
            values[name] = relax.Var("constant", relax.TensorType(spec.dims, spec.dtype))
            parameters[values[name]] = None
    main = finish_function(
        builder, list(parameters), [values[name] for name in graph.model.outputs]
    )
    attributes = {"global_symbol": "main", "num_input": len(graph.model.inputs)}
    builder.add_func(main.with_attrs(attributes), "main")
    return builder.get()


def serialize(module: Any) -> bytes:
    return str(tvm.ir.save_json(module)).encode()
