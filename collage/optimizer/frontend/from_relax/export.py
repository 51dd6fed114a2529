"""Walking a Relax function's bindings, and writing each as nodes."""

import itertools

import tvm
from tvm import relax

from collage.errors import ModelError
from collage.graph import limits
from collage.graph.graph import Expr, Var, op_name
from collage.graph.model import Model, renamed
from collage.optimizer.frontend.from_relax import arithmetic, calls, layers, movement, wrapped
from collage.optimizer.frontend.from_relax.function import OUTPUTS
from collage.optimizer.frontend.from_relax.writer import (
    RelaxCall,
    Value,
    Writer,
    is_fixed,
    leaves,
    tensors,
)
from collage.optimizer.frontend.load import describe

_EXPORTERS = arithmetic.EXPORTERS | layers.EXPORTERS | movement.EXPORTERS


def export(module: tvm.IRModule) -> Model:
    """The `main` of a module from `function.standalone`. Names are those of its variables."""
    function, walker = module["main"], _Walker(module)
    writer, model = walker.writer, walker.writer.model
    for parameter in function.params:
        writer.scope = walker.values[parameter] = writer.fresh(parameter.name)
        writer.declare(parameter.name, parameter.ty)
        model.inputs.append(parameter.name)
    result = walker.sequence(function.body, None)
    if len(tensors(result)) != len(leaves(function.body.ty)) or not tensors(result):
        raise ModelError(f"The function returns {function.ret_ty}. Make it return tensors.")
    names = map(str, function.attrs[OUTPUTS])
    _name_outputs(writer, list(zip(names, tensors(result), strict=True)))
    model.metadata, model.origin = describe(model), module
    return model


class _Walker:
    def __init__(self, module: tvm.IRModule) -> None:
        self.writer, self._module = Writer(), module
        self.values: dict[Var, Value] = {}
        self._calls, self._node_names = calls.Calls(self.writer), Writer()
        self._depth = 0

    def sequence(self, body: Expr, condition: str | None) -> Value:
        """With a `condition`, calls out of the function are made only where it holds."""
        nodes = self.writer.model.nodes
        for binding in (binding for block in body.blocks for binding in block.bindings):
            variable, start = binding.var, len(nodes)
            self.writer.scope = variable.name
            value = self.values[variable] = self._evaluate(binding.value, condition)
            if all(map(is_fixed, leaves(variable.ty))):
                for name, kind in zip(tensors(value), leaves(variable.ty), strict=False):
                    self.writer.declare(name, kind)
            added = [node for node in nodes[start:] if not node.name]
            for node in added:
                suffix = f"/{node.op_type}" * (len(added) > 1)
                node.name = self._node_names.fresh(variable.name + suffix)
        return self._evaluate(body.body, condition)

    def _evaluate(self, value: Expr, condition: str | None) -> Value:
        if isinstance(value, relax.Var):
            if self.values.get(value) is None and leaves(value.ty):
                raise ModelError(
                    f"{self.writer.scope!r} uses {value.name!r}, which is {value.ty}. Give the "
                    "call that makes it the type of a tensor with a fixed shape, in ty_args."
                )
            return () if self.values[value] is None else self.values[value]
        if isinstance(value, tvm.ir.GenericConst) and isinstance(value.ty, relax.TensorType):
            if value not in self.values:
                self.values[value] = self.writer.constant(value.value.numpy())
            return self.values[value]
        if isinstance(value, relax.Tuple):
            return tuple(self._evaluate(field, condition) for field in value.fields)
        if isinstance(value, relax.TupleGetItem):
            return self._evaluate(value.tuple_value, condition)[value.index]
        if isinstance(value, relax.If):
            return self._branch(value, condition)
        return self._call(value, condition) if isinstance(value, relax.Call) else value

    def _call(self, call: Expr, condition: str | None) -> Value:
        writer, args = self.writer, [self._evaluate(value, condition) for value in call.args]
        if calls.kind_of(call):
            result, names = self._calls.write(call, args, condition)
            if names:
                self.values = {key: _renamed(value, names) for key, value in self.values.items()}
            return result
        if not isinstance(call.op, tvm.ir.Op):
            return self._local(call, args, condition)
        name, start = op_name(call).removeprefix("relax."), len(writer.model.nodes)
        if not call.op.get_attr("FPurity"):
            raise ModelError(
                f"{writer.scope!r} calls R.{name}, which has side effects that Collage cannot "
                "keep. It keeps those of R.print, R.assert_op and R.call_packed."
            )
        if name in _EXPORTERS and (name == "shape_of" or all(map(is_fixed, leaves(call.ty)))):
            try:
                return _EXPORTERS[name](RelaxCall(writer, call, args))
            except NotImplementedError:
                del writer.model.nodes[start:]
        return wrapped.pack(writer, call, args, self._module)

    def _local(self, call: Expr, args: list[Value], condition: str | None) -> Value:
        function, scope = self.values.get(call.op), self.writer.scope
        if not isinstance(function, relax.Function) or self._depth >= limits.MAX_NESTING:
            raise ModelError(
                f"{scope!r} calls {call.op}, which cannot be inlined. A function must not call "
                "itself, and TIR must be called through R.call_tir."
            )
        self.values.update(zip(function.params, args, strict=True))
        self._depth += 1
        result = self.sequence(function.body, condition)
        self._depth, self.writer.scope = self._depth - 1, scope
        return result

    def _branch(self, branch: Expr, outer: str | None) -> Value:
        """Both sides are computed, and the condition picks the result."""
        call, scope = RelaxCall(self.writer, branch, ()), self.writer.scope
        test = self._evaluate(branch.cond, outer)
        if not isinstance(test, str):
            test = self.writer.constant(bool(test.value))
        test = call.reshape(call.cast(test, self.writer.model.spec(test).dtype, "bool"), ())
        sides = []
        for body, holds in (
            (branch.true_branch, test),
            (branch.false_branch, call.op("Not", test)),
        ):
            sides.append(self.sequence(body, call.op("And", outer, holds) if outer else holds))
        self.writer.scope = scope

        def choose(yes: Value, no: Value, kind: relax.Type) -> Value:
            if isinstance(kind, relax.TupleType):
                return tuple(itertools.starmap(choose, zip(yes, no, kind.fields, strict=False)))
            if yes is None or no is None:
                return None
            self.writer.declare(chosen := call.op("Where", test, yes, no), kind)
            return chosen

        return choose(sides[0], sides[1], branch.ty) if leaves(branch.ty) else ()


def _renamed(value: Value, names: dict[str, str]) -> Value:
    if isinstance(value, tuple):
        return tuple(_renamed(item, names) for item in value)
    return names.get(value, value) if isinstance(value, str) else value


def _name_outputs(writer: Writer, results: list[tuple[str, str]]) -> None:
    model, names = writer.model, dict[str, str]()
    made = {name for node in model.nodes for name in node.output}
    for wanted, value in results:
        name = value if wanted == value and value not in model.outputs else writer.fresh(wanted)
        model.outputs.append(name)
        if value in made and value not in names:
            names[value] = name
        elif name != value:
            writer.node("Identity", [value], 0)
            model.nodes[-1].output.append(name)
            model.nodes[-1].name = f"{name}/result"
        if value in model.types:
            model.types[name] = model.types[value]
    model.nodes = [renamed(node, names) for node in model.nodes]
