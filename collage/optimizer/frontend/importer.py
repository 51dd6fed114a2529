"""Importing a cleaned model into Relax, one node at a time.

A node that cannot be imported stays opaque, and the rest of the model is unaffected.
"""

import contextlib
import hashlib
import io
import warnings
from collections.abc import Callable, Sequence

import numpy as np
import onnx
import tvm
import tvm_ffi
from tvm import relax
from tvm.relax.frontend.onnx import onnx_frontend

from collage.errors import first_line
from collage.graph import sizes
from collage.graph.graph import (
    Expr,
    Graph,
    Node,
    Var,
    dtype_of,
    in_tir,
    op_name,
    permutation,
    shape_of,
)
from collage.graph.group import operands
from collage.graph.indices import Indices
from collage.graph.model import RELAX_DOMAIN, Model, calls_out, reads, subgraphs
from collage.graph.operators import Trait, record
from collage.graph.operators.elementwise import stretched
from collage.graph.randomness import is_random
from collage.graph.relax import Import, filled, of_sizes
from collage.graph.work import work_of
from collage.optimizer.frontend.from_relax import wrapped
from collage.runtime.packing import Weight

_RESHAPES = {"relax.reshape", "relax.expand_dims", "relax.squeeze", "relax.flatten"}
_TAKE_SCALARS = {"add", "subtract", "multiply", "divide", "power", "maximum", "minimum"}


class _Opaque(Exception):
    pass


def import_model(model: Model, indices: Indices) -> Graph:
    importer = _Importer(model)
    graph = importer.graph
    graph.tables = {name: limit.size for name, limit in indices.limits.items()}
    used = {*model.outputs, *(name for node in model.nodes for name in model.needs(node))}
    for name in model.inputs:
        importer.declare(name)
    for index, source in enumerate(model.nodes):
        outputs = tuple(name for name in source.output if name in used)
        graph.specs.update((name, model.spec(name)) for name in outputs)
        opaque, work = None, work_of(source, model)
        if all(symbol.given for symbol in sizes.symbols_in([work])):
            graph.work += work
        bindings: list[tuple[Var, Expr]] = []
        assumed: list[sizes.Size] = []
        try:
            bindings, assumed = importer.convert(source, outputs)
        except _Opaque as reason:
            opaque = str(reason)
        except Exception as error:
            doubt = "it needs to know " * isinstance(error, sizes.Undecided)
            opaque = f"TVM cannot import it: {doubt}{first_line(error, 160)}"
        for name in outputs if opaque else ():
            importer.declare(name)
        if control := model.control.get(source.name):
            bodies = (
                import_model(each.model, Indices(each.model, False)) for each in control.bodies
            )
            graph.bodies[index] = tuple(bodies)
        graph.nodes.append(
            Node(
                index=index,
                source=source,
                inputs=tuple(model.needs(source)),
                outputs=outputs,
                signature=_signature(source, outputs, model),
                work=float(max(sizes.samples(work))),
                bindings=tuple(bindings),
                opaque=opaque,
                guard=indices.guards.get(source.name),
                random=is_random(source, model),
                symbols=model.mentions([*reads(source), *model.needs(source), *outputs]),
                finds=model.finds(source),
                assumes=tuple(dict.fromkeys(assumed)),
            )
        )
    graph.specs.update((name, model.spec(name)) for name in model.outputs)
    graph.helpers = importer.builder.get()
    return graph


class _Importer:
    def __init__(self, model: Model) -> None:
        self.model, self.graph = model, Graph(model)
        self.frontend = onnx_frontend.ONNXGraphImporter({}, "float32")
        self.builder = self.frontend.bb
        self.converters = onnx_frontend._get_convert_map()
        self.weight_variables: dict[Weight, Var] = {}

    def declare(self, name: str) -> None:
        spec = self.graph.specs[name] = self.model.spec(name)
        kind = relax.AnyType() if spec.opaque else relax.TensorType(in_tir(spec.dims), spec.dtype)
        self.graph.variables[name] = relax.Var(f"v{len(self.graph.variables)}", kind)

    def convert(
        self, node: onnx.NodeProto, outputs: tuple[str, ...]
    ) -> tuple[list[tuple[Var, Expr]], list[sizes.Size]]:
        """Its bindings, and the sizes that those assume are not negative."""
        if calls_out(node):
            raise _Opaque("it calls out of the function")
        if node.name in self.model.control:
            raise _Opaque("it runs its subgraphs by jumps")
        known = record(node).relax or (not node.domain and node.op_type in self.converters)
        if (node.domain or not known) and (why := self.model.left_whole.get(node.name)):
            raise _Opaque(f"only an engine has this form of {node.op_type}: {why}")
        unknown = not known or any(subgraphs(node))
        if unknown and node.domain != RELAX_DOMAIN:
            raise _Opaque(f"TVM has no {node.op_type} operator")
        if is_random(node, self.model):
            raise _Opaque("it draws random numbers")
        if self.model.finds(node):
            raise _Opaque("the size of its output is known only once it has run")
        for spec in map(self.model.spec, (*reads(node), *outputs)):
            if spec.opaque:
                raise _Opaque(f"{spec.name!r} is {spec.describe()}, not numbers of a fixed shape")
        if self.model.symbols and any(map(self._is_respelled, node.input)):
            with contextlib.suppress(Exception):
                return self._bindings(node, outputs, self._operand)
            return self._bindings(node, outputs, self._with_our_sizes)
        return self._bindings(node, outputs, self._operand)

    def _bindings(
        self, node: onnx.NodeProto, outputs: tuple[str, ...], operand: Callable[[str], Expr]
    ) -> tuple[list[tuple[Var, Expr]], list[sizes.Size]]:
        raw, results, assumed = self._translate(node, operand)
        by_name = dict(zip(node.output, results, strict=False))
        bindings, variables = self._tidy(raw, [by_name[name] for name in outputs])
        for name, variable in zip(outputs, variables, strict=True):
            spec = self.model.spec(name)
            if (shape_of(variable), dtype_of(variable)) != (spec.shape, spec.dtype):
                raise _Opaque(f"TVM imports {name!r} with another type than {spec.describe()}")
        self.graph.variables.update(zip(outputs, variables, strict=True))
        return bindings, assumed

    def _is_respelled(self, name: str) -> bool:
        """Whether TVM has other formulas for a value's sizes, which it may not see are equal."""
        if (variable := self.graph.variables.get(name)) is None:
            return False
        own = relax.ShapeExpr(in_tir(self.model.spec(name).dims))
        return not tvm_ffi.structural_equal(variable.ty.shape, own)

    def _with_our_sizes(self, name: str) -> Expr:
        if not self._is_respelled(name):
            return self._operand(name)
        return self.builder.emit(relax.op.reshape(self._operand(name), self.model.spec(name).dims))

    def _translate(
        self, node: onnx.NodeProto, operand: Callable[[str], Expr]
    ) -> tuple[list[relax.Binding], list[Expr], list[sizes.Size]]:
        builder = self.builder
        builder._begin_binding_block()
        try:
            inputs = onnx_frontend.onnx_input(operand(n) if n else None for n in node.input)
            with warnings.catch_warnings(), contextlib.redirect_stdout(io.StringIO()):
                warnings.simplefilter("ignore")
                site = Import(node, self.model, list(inputs), self._derive, builder)
                if node.domain == RELAX_DOMAIN:
                    result = wrapped.unpack(node, site.operands, builder)
                else:
                    result = _by_record(site)
                if result is None:
                    settings = self.frontend._parse_attr(node.attribute)
                    settings["tvm_custom"] = {"name": "node", "num_outputs": len(node.output)}
                    opset = self.model.opsets[""]
                    inputs = onnx_frontend.onnx_input(site.operands)
                    result = self.frontend._convert_operator(node.op_type, inputs, settings, opset)
            if not isinstance(result, relax.Tuple | list | tuple):
                result = builder.emit(result)
                many = isinstance(result.ty, relax.TupleType)
                result = [result[i] for i in range(len(result.ty.fields))] if many else [result]
            results = [builder.emit(item) for item in result]
        finally:
            block = builder._end_block()
        return list(block.bindings), results, site.assumed

    def _operand(self, name: str) -> Expr:
        if name in self.model.sized:
            value = of_sizes(self.model.sized[name], self.model.spec(name).dtype)
            return self.builder.emit(value)
        if name not in self.model.constants:
            return self.graph.variables[name]
        array = self.model.constants[name]
        if self.model.is_literal(name):
            return relax.const(np.array(array), array.dtype.name)
        return self._variable(Weight(name, array.shape, array.dtype.name))

    def _variable(self, weight: Weight) -> Var:
        if weight not in self.weight_variables:
            kind = relax.TensorType(weight.shape, weight.dtype)
            variable = relax.Var(f"w{len(self.weight_variables)}", kind)
            self.weight_variables[weight], self.graph.weights[variable] = variable, weight
        return self.weight_variables[weight]

    def _derive(self, array: np.ndarray, literal: bool = False) -> Var:
        name = f"collage/derived/{len(self.graph.derived)}"
        while name in self.model.constants:
            name += "_"
        self.graph.derived[name] = array
        if literal:
            self.graph.literals.add(name)
        return self._variable(Weight(name, array.shape, array.dtype.name))

    def _tidy(
        self, raw: list[relax.Binding], results: list[Expr]
    ) -> tuple[list[tuple[Var, Expr]], list[Var]]:
        """One form for patterns: no aliases, one kind of reshape, weights as parameters."""
        replaced: dict[Var, Expr] = {}
        bindings: dict[Var, Expr] = {}

        def rewrite(value: Expr, keep_scalar: bool = False) -> Expr:
            value = replaced.get(value, value) if isinstance(value, relax.Var) else value
            if isinstance(value, tvm.ir.GenericConst) and isinstance(value.ty, relax.TensorType):
                array = value.value.numpy()
                return (
                    value if keep_scalar and not array.ndim else self._derive(array, literal=True)
                )
            if isinstance(value, relax.Tuple):
                return relax.Tuple([rewrite(item) for item in value.fields])
            if isinstance(value, relax.TupleGetItem):
                return relax.TupleGetItem(rewrite(value.tuple_value), value.index)
            return value

        def bind(value: Expr) -> Var:
            value = self.builder.normalize(value)
            variable = relax.Var("t", value.ty)
            bindings[variable] = value
            return variable

        for binding in raw:
            value, name = binding.value, op_name(binding.value)
            if isinstance(binding, relax.MatchCast):
                raise _Opaque("TVM imports it with a shape that is known only at run time")
            if not isinstance(value, relax.Call):
                value = rewrite(value, keep_scalar=True)
                replaced[binding.var] = (
                    bind(value) if isinstance(value, relax.TupleGetItem) else value
                )
                continue
            scalars = name.removeprefix("relax.") in _TAKE_SCALARS
            arguments = [rewrite(argument, scalars) for argument in value.args]
            weight = self.graph.weights.get(arguments[0]) if arguments else None
            if name == "relax.arange" and all(isinstance(a, tvm.tirx.IntImm) for a in arguments):
                # TVM would make it a constant inside the kernel, which it cannot then fuse.
                steps = np.arange(*map(int, arguments), dtype=dtype_of(binding.var))
                replaced[binding.var] = self._derive(steps, literal=True)
            elif name in _RESHAPES and weight:
                replaced[binding.var] = self._variable(weight.reshape(*shape_of(binding.var)))
            elif name in _RESHAPES:
                replaced[binding.var] = bind(relax.op.reshape(arguments[0], shape_of(binding.var)))
            elif name == "relax.permute_dims" and weight:
                replaced[binding.var] = self._variable(weight.transpose(*permutation(value)))
            else:
                call = relax.Call(value.op, arguments, value.attrs, value.ty_args)
                replaced[binding.var] = bind(call)
        variables: list[Var] = []
        for result in map(rewrite, results):
            own = result in bindings and not any(result.same_as(other) for other in variables)
            variables.append(result if own else bind(relax.op.reshape(result, shape_of(result))))
        needed, kept = set(variables), []
        for variable, value in reversed(bindings.items()):
            if variable in needed:
                kept.append((variable, value))
                needed.update(operands(value))
        return kept[::-1], variables


def _by_record(site: Import) -> Expr | Sequence[Expr] | None:
    """The node's outputs, or None to leave it to TVM's converter."""
    own, specs = record(site.node), [site.model.spec(name) for name in site.node.output]
    if all(not spec.opaque and 0 in spec.dims for spec in specs):
        # So that no backend meets an empty tensor in a product or a window.
        return [filled(spec.dims, 0, spec.dtype) for spec in specs]
    if site.varies:
        site.require(own.any_size, f"TVM's {site.node.op_type} is used only with fixed sizes")
        fits = not callable(own.any_size) or own.any_size(site)
        site.require(fits, "it is not valid, or not the same, for every size of its inputs")
        if Trait.ELEMENTWISE in own.traits:
            site.operands = [
                stretched(site, at) if n else None for at, n in enumerate(site.node.input)
            ]
    return own.relax(site) if own.relax else None


def _signature(node: onnx.NodeProto, outputs: tuple[str, ...], model: Model) -> str:
    parts: list[object] = [node.domain, node.op_type, model.opsets.get(node.domain)]
    parts += sorted(attribute.SerializeToString() for attribute in node.attribute)
    parts += [[bool(name) for name in node.input], [name in outputs for name in node.output]]
    for name in (*reads(node), *outputs):
        parts.append((model.spec(name).describe(), name in model.constants))
        if name in model.constants and model.is_literal(name):
            array = model.constants[name]
            parts.append(array.tolist() if array.dtype.kind == "O" else array.tobytes())
        elif name in model.sized:
            parts.append(model.sized[name].tolist())
    symbols = sizes.ordered(model.mentions([*reads(node), *model.needs(node), *outputs]))
    parts += [(s.name, s.low, s.high, s.ceilings, s.points, s.anchor in outputs) for s in symbols]
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]
