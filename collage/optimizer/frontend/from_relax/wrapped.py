"""Calls that have no ONNX form. Each is kept whole in a node, and comes out again on import."""

from collections.abc import Sequence

import onnx
import tvm
from tvm import relax

from collage.graph.graph import Expr, op_name
from collage.graph.model import attributes
from collage.optimizer.frontend.from_relax.writer import Value, Writer, leaves, nested
from collage.runtime.ffi import tvm_ffi


def pack(writer: Writer, call: Expr, args: Sequence[Value], module: tvm.IRModule) -> Value:
    operands: dict[str, relax.Var] = {}

    def detached(value: Value, kind: relax.Type) -> Expr:
        if isinstance(value, tuple):
            return relax.Tuple([detached(*pair) for pair in zip(value, kind.fields, strict=True)])
        if isinstance(value, str):
            return operands.setdefault(value, relax.Var("operand", kind))
        return value

    arguments = [detached(value, own.ty) for value, own in zip(args, call.args, strict=True)]
    name, operator, attrs, kernels = op_name(call).removeprefix("relax."), call.op, call.attrs, []
    if name in ("call_tir", "call_tir_with_grad"):
        kernels.append(module[arguments[0]].without_attr("global_symbol"))
        name, operator, attrs = "call_tir", tvm.ir.Op.get("relax.call_tir"), None
    alone = relax.Call(operator, arguments, attrs, call.ty_args)
    text = tvm.ir.save_json(tvm_ffi.convert([list(operands.values()), alone, *kernels]))
    return nested(call.ty, iter(writer.own(name, operands, leaves(call.ty), relax=text)))


def unpack(node: onnx.NodeProto, inputs: Sequence[Expr], builder: relax.BlockBuilder) -> Expr:
    operands, call, *kernels = tvm.ir.load_json(attributes(node)["relax"].decode())
    given = dict(zip(operands, inputs, strict=True))

    def attached(value: Expr) -> Expr:
        if isinstance(value, relax.Tuple):
            return relax.Tuple([attached(field) for field in value.fields])
        return given.get(value, value)

    arguments = [attached(value) for value in call.args]
    if kernels:
        arguments[0] = builder.add_func(kernels[0], "kernel")
    return relax.Call(call.op, arguments, call.attrs, call.ty_args)
