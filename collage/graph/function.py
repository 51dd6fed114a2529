"""A group as a Relax function."""

from collections.abc import Mapping, Sequence

from tvm import relax

from collage.graph import layout
from collage.graph.graph import Expr, Var, in_tir
from collage.graph.group import Group
from collage.graph.sizes import Symbol


def extract(group: Group, layouts: Mapping[str, str]) -> relax.Function:
    """A group as a function of any symbols, its inputs and then its weights, in these layouts."""
    graph, builder = group.graph, relax.BlockBuilder()
    builder._begin_binding_block()
    parameters = size_parameters(group.symbols)
    for name in group.inputs:
        variable, spec = graph.variables[name], graph.specs[name]
        if (form := layouts.get(name, layout.PLAIN)) == layout.PLAIN:
            parameters.append(variable)
            continue
        order = layout.axes(form, len(spec.dims))
        parameters.append(
            relax.Var("x", relax.TensorType(in_tir(layout.physical(spec.dims, form)), spec.dtype))
        )
        logical = relax.op.permute_dims(parameters[-1], [order.index(a) for a in range(len(order))])
        builder.emit_normalized(relax.VarBinding(variable, builder.normalize(logical)))
    for node in group.nodes:
        for variable, value in node.bindings:
            builder.emit_normalized(relax.VarBinding(variable, value))
        for name in node.outputs if node.opaque else ():
            variable = graph.variables[name]
            operands = [graph.variables[n] for n in node.inputs if n in graph.variables]
            callee = f"{node.source.domain or 'onnx'}.{node.op}"
            call = relax.call_pure_packed(callee, *operands, ty_args=variable.ty)
            builder.emit_normalized(relax.VarBinding(variable, builder.normalize(call)))
    results = []
    for name in group.outputs:
        result = graph.variables[name]
        if (form := layouts.get(name, layout.PLAIN)) != layout.PLAIN:
            order = layout.axes(form, len(graph.specs[name].dims))
            result = builder.emit(relax.op.permute_dims(result, list(order)))
        results.append(result)
    return finish_function(builder, [*parameters, *group.weights], results)


def size_parameters(symbols: Sequence[Symbol]) -> list[Var]:
    """The parameter that defines the symbols, if there are any."""
    return [relax.Var("sizes", relax.ShapeType([s.variable for s in symbols]))] if symbols else []


def finish_function(
    builder: relax.BlockBuilder, parameters: list[Var], results: list[Expr]
) -> relax.Function:
    result = results[0] if len(results) == 1 else builder.emit(relax.Tuple(results))
    body = builder.normalize(relax.SeqExpr([builder._end_block()], result))
    return relax.utils.copy_with_new_vars(relax.Function(parameters, body))
