"""Choosing a module's function, and giving it fixed sizes and no calls of other functions."""

from collections.abc import Mapping, Sequence

import numpy as np
import onnx
import tvm
from onnx import helper
from tvm import relax

from collage.errors import ModelError, OptionError, first_line
from collage.graph.graph import dtype_of
from collage.graph.model import Model
from collage.optimizer.frontend.from_relax.writer import leaves
from collage.optimizer.frontend.shapes.inputs import fix_sizes
from collage.runtime.spec import NATIVE_DTYPES, Arrays
from collage.settings.options import Options

OUTPUTS = "collage.outputs"
"""The attribute that keeps the outputs' names, which TVM's passes would change."""


def standalone(module: tvm.IRModule, options: Options, given: Sequence[Arrays]) -> tvm.IRModule:
    """A module of the function as `main`, and the TIR that it calls. Dead pure code is gone."""
    functions = {v.name_hint: f for v, f in module.functions_items()}
    relaxed = {name: f for name, f in functions.items() if isinstance(f, relax.Function)}
    name = options.function or (next(iter(relaxed)) if len(relaxed) == 1 else "main")
    if name not in relaxed:
        fix = f"Pass function= one of: {', '.join(relaxed)}." if relaxed else "Add one."
        raise ModelError(f"The IRModule has no Relax function {name!r}. {fix}")
    others = {other: f for other, f in relaxed.items() if other != name}
    function = _with_weights(relaxed[name])
    sizes = _sizes(function, options, given)
    bindings = (binding for block in function.body.blocks for binding in block.bindings)
    names = _names(function.body.body, "output", {b.var: b.value for b in bindings})
    try:
        function = function.inline_functions(others) if others else function
        function = function.bind_symbolic_vars(sizes) if sizes else function
        kernels = {v: f for v, f in module.functions_items() if v.name_hint not in relaxed}
        alone = tvm.IRModule(kernels)
        alone["main"] = function.with_attrs({"global_symbol": "main", OUTPUTS: names})
        if others or sizes:
            alone = relax.transform.CanonicalizeBindings()(alone)
        alone["main"] = relax.analysis.remove_all_unused(alone["main"])
    except (RuntimeError, TypeError, ValueError) as error:
        raise ModelError(
            f"The Relax function {name!r} cannot be flattened: {first_line(error)}. "
            "It must be well formed at these sizes, and must not call itself."
        ) from error
    return alone


def _names(value: relax.Expr, default: str, bound: Mapping[relax.Var, relax.Expr]) -> list[str]:
    """For each tensor in a result, the name of the variable that holds it."""
    name = value.name if isinstance(value, relax.Var) else default
    if not isinstance(value.ty, relax.TupleType):
        return [name]
    while isinstance(bound.get(value), relax.Var | relax.Tuple):
        value = bound[value]
    if not isinstance(value, relax.Tuple):
        return [f"{name}_{index}" for index in range(len(leaves(value.ty)))]
    return [n for i, field in enumerate(value.fields) for n in _names(field, f"{name}_{i}", bound)]


def _with_weights(function: relax.Function) -> relax.Function:
    """An importer can leave the weights as last parameters, with their values as an attribute."""
    weights = function.attrs.get("params") if function.attrs else None
    if not weights:
        return function
    pairs = zip(function.params[-len(weights) :], weights, strict=True)
    return function.without_attr("params").bind_params(dict(pairs))


def _sizes(
    function: relax.Function, options: Options, given: Sequence[Arrays]
) -> dict[relax.Var, int]:
    """A number for each symbol, by the same rules as for an ONNX model."""
    sizes = [
        *options.dims.items(),
        *((n, s) for n, own in options.input_shapes.items() for s in own),
    ]
    if ranged := [name for name, size in sizes if isinstance(size, range)]:
        raise OptionError(
            f"A Relax function is optimized at fixed sizes, and {ranged[0]!r} is given a range. "
            "Give a number, or export the model to ONNX."
        )
    types = {}
    for parameter in function.params:
        if parameter.name in types:
            raise ModelError(f"Two parameters are named {parameter.name!r}. Rename one.")
        types[parameter.name] = _declared(parameter)
    outline = Model([], list(types), [], {}, types, {}, 0)
    fix_sizes(outline, options, given)
    return {
        size: number
        for parameter in function.params
        for size, number in zip(parameter.ty.shape, outline.spec(parameter.name).dims, strict=True)
        if isinstance(size, tvm.ir.Var)
    }


def _declared(parameter: relax.Var) -> onnx.TypeProto:
    kind = parameter.ty
    typed = isinstance(kind, relax.TensorType) and isinstance(kind.shape, relax.ShapeExpr)
    if not typed or kind.dtype is None or dtype_of(parameter) not in NATIVE_DTYPES:
        raise ModelError(
            f"The parameter {parameter.name!r} is {kind}. Make each one a tensor with a shape and "
            'one of NumPy\'s types, as in R.Tensor(("n", 8), "float32").'
        )
    shape = [
        int(size) if isinstance(size, tvm.tirx.IntImm) else getattr(size, "name", str(size))
        for size in kind.shape
    ]
    element = helper.np_dtype_to_tensor_dtype(np.dtype(dtype_of(parameter)))
    return helper.make_tensor_type_proto(element, shape)
