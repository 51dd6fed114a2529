"""Calls out of the function: prints, assertions and packed functions.

Each becomes a node. Those with side effects pass a token from one to the next, so that no
placement can reorder them.
"""

import json
from collections.abc import Sequence
from typing import Any

import tvm
from tvm import relax

from collage.errors import ModelError
from collage.graph.graph import Expr, op_name
from collage.graph.model import EFFECT, PURE_CALL
from collage.optimizer.frontend.from_relax.writer import (
    Value,
    Writer,
    is_fixed,
    leaves,
    nested,
    tensors,
)

_KINDS = {
    "relax.print": "print",
    "relax.assert_op": "assert",
    "relax.call_pure_packed": "pure",
    "relax.call_dps_packed": "destination",
}


def kind_of(call: Expr) -> str | None:
    return "impure" if isinstance(call.op, relax.ExternFunc) else _KINDS.get(op_name(call))


def result_types(call: Expr) -> list[relax.Type]:
    """Empty if it gives anything but tensors of fixed shapes, since then nothing may use that."""
    return leaves(call.ty) if all(map(is_fixed, leaves(call.ty))) else []


class Calls:
    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self._token: str | None = None

    def write(
        self, call: Expr, args: Sequence[Value], condition: str | None
    ) -> tuple[Value, dict[str, str]]:
        """Its result, and the new names of the tensors that it may have written to."""
        writer, kind = self._writer, kind_of(call)
        function = call.op
        if kind in ("pure", "destination"):
            function, *args = args
            args = args[0] if kind == "destination" else args
        name = getattr(function, "global_symbol", kind)
        if kind in ("pure", "destination") and not isinstance(function, relax.ExternFunc):
            raise ModelError(f"{writer.scope!r} calls {function}. Name a packed function instead.")
        effect, constants = kind not in ("pure", "destination"), writer.model.constants
        read = list(dict.fromkeys(tensors(tuple(args))))
        written = [tensor for tensor in read if kind == "impure" and tensor not in constants]
        inputs = [*read, *filter(None, (condition, self._token if effect else None))]
        spec = {
            "kind": kind,
            "function": str(name),
            "arguments": [self._encode(value, read) for value in args],
            "condition": len(read) if condition else None,
            "results": len(result_types(call)),
            "written": [read.index(tensor) for tensor in written],
        }
        kinds = [writer.model.spec(tensor) for tensor in written]
        types = [*result_types(call), *(relax.TensorType(s.dims, s.dtype) for s in kinds)]
        types += [relax.TensorType((1,), "float32")] * effect
        made = iter(
            writer.own(EFFECT if effect else PURE_CALL, inputs, types, call=json.dumps(spec))
        )
        result = nested(call.ty, made) if spec["results"] else None
        renamed = {tensor: next(made) for tensor in written}
        self._token = next(made, self._token)
        return result, renamed

    def _encode(self, value: Value, read: list[str]) -> Any:
        if isinstance(value, str):
            return {"tensor": read.index(value)}
        if isinstance(value, tuple):
            return {"tuple": [self._encode(item, read) for item in value]}
        if isinstance(value, relax.ShapeExpr):
            return {"shape": [int(size) for size in value]}
        if isinstance(value, tvm.ir.GenericConst):
            return {"dtype": str(value.value)}
        if isinstance(literal := getattr(value, "value", None), int | float | str):
            return {"literal": literal}
        raise ModelError(
            f"The call at {self._writer.scope!r} is passed {value}. "
            "Pass only tensors, numbers, strings, shapes and tuples of them."
        )
