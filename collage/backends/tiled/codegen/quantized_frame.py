"""A frame for the groups of a quantized model, whose values are bytes with a scale."""

import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from collage.backends.api import Argument, Refusal
from collage.backends.shared import expressions
from collage.backends.shared.expressions import ANCHOR, Term, term
from collage.backends.shared.numbers import Expr
from collage.backends.tiled.codegen.frame import Frame
from collage.backends.tiled.codegen.functions import ROUNDER
from collage.graph import layout
from collage.graph.graph import Graph, Var, dtype_of, op_name, shape_of
from collage.graph.group import Group
from collage.runtime.packing import Weight

BYTES = ("uint8", "int8")
QUANTIZE, DEQUANTIZE = "relax.quantize", "relax.dequantize"


def worked_out(graph: Graph, name: str, array: np.ndarray) -> Weight:
    """A small weight that follows from several of the model's own."""
    source = f"collage/quantized/{name}"
    graph.calibrated.setdefault(source, lambda: array)
    return Weight(source, array.shape, array.dtype.name)


def constant(group: Group, value: Var) -> np.ndarray | None:
    """The elements of a weight, or of one that the group dequantizes."""
    if isinstance(weight := group.argument(value), Weight):
        return weight.pack(group.graph.weight(weight.source))
    call: Expr = group.bindings.get(value)
    if op_name(call) != DEQUANTIZE:
        return None
    steps, scale, point = (constant(group, operand) for operand in call.args)
    if steps is None or scale is None or point is None:
        return None
    along = [-1 if axis == int(call.attrs.axis) % steps.ndim else 1 for axis in range(steps.ndim)]
    moved = steps.astype(np.int64) - point.reshape(along if point.size > 1 else ())
    return np.asarray(moved.astype(np.float32) * scale.reshape(along if scale.size > 1 else ()))


class QuantizedFrame(Frame):
    """Its terms load bytes as the whole numbers that they are, and round to them for a store."""

    def __init__(
        self,
        group: Group,
        form: str = layout.PLAIN,
        plain: Sequence[str] = (),
        integers: Sequence[Argument] = (),
    ) -> None:
        specs = [group.graph.specs[name] for name in (*group.inputs, *group.outputs)]
        bytewise = [spec.name for spec in specs if spec.dtype in BYTES]
        super().__init__(group, form, plain, [*integers, *bytewise])
        self.given: dict[Var, Callable[[Callable[[Expr], Term]], Term]] = {}
        """Values that a product's kernel has its own way to make."""
        self._shifted: dict[Term, Term] = {}

    def read(self, value: Var, known: Mapping[Var, Term], rows: bool = False) -> Term:
        known = {each: own for each, own in known.items() if each not in self.given}
        return expressions.read(self.group, value, known, rows, self._stepped)

    def written(self, known: Mapping[Var, Term], rows: bool = False) -> Term:
        root = self.read(self.result, known, rows)
        if dtype_of(self.result) not in BYTES:
            return root
        return term("bits", self._shifted.get(root) or term("add", root, ROUNDER))

    def _stepped(self, value: Expr, visit: Callable[[Expr], Term]) -> Term | None:
        group = self.group
        call: Expr = group.bindings.get(value)
        if value in self.given:
            return self.given[value](visit)
        if op_name(call) == DEQUANTIZE and (array := constant(group, value)) is not None:
            weight = worked_out(group.graph, group.graph.names[value], array)
            return Term("load", argument=weight, shape=shape_of(value))
        if op_name(call) == DEQUANTIZE:
            scale, point = map(self._number, call.args[1:])
            return term("multiply", self._less(visit(call.args[0]), point), scale)
        if op_name(call) == QUANTIZE:
            return self._rounded(visit(call.args[0]), dtype_of(value), *call.args[1:])
        if dtype_of(value) in BYTES and (argument := group.argument(value)) is not None:
            return Term("load", argument=argument, shape=shape_of(value))
        if dtype_of(value) != "float32" and dtype_of(value) != "bool":
            raise Refusal(f"it does no arithmetic on {dtype_of(value)}")
        return None

    def _less(self, steps: Term, point: float) -> Term:
        if steps in self._shifted:  # it was rounded here, so one subtraction does for both
            return term("subtract", self._shifted[steps], ROUNDER + point)
        return term("subtract", steps, point) if point else steps

    def _rounded(self, x: Term, dtype: str, scale: Expr, point: Expr) -> Term:
        if dtype not in BYTES:
            raise Refusal(f"it rounds to bytes, not to {dtype}")
        size, zero, ends = self._number(scale), self._number(point), np.iinfo(dtype)
        if size != 1:  # a sum has been rounded many times already, so one more does no harm
            summed = bool(self.given) and ANCHOR in x.walk()
            x = term("multiply", x, 1 / size) if summed else term("divide", x, size)
        x = term("minimum", ends.max - zero, term("maximum", ends.min - zero, x))
        shifted = term("add", x, ROUNDER)
        shifted = term("add", shifted, zero) if zero else shifted
        steps = term("subtract", shifted, ROUNDER)
        self._shifted[steps] = shifted
        return steps

    def _number(self, value: Expr) -> float:
        found = self.group.literal(value)
        if found is None or math.prod(found.shape) != 1:
            raise Refusal("a computed value has several scales, or one that is not constant")
        if found.dtype.kind == "f" and not 1e-30 < abs(found.item()) < 1e30:
            raise Refusal("a scale is zero, or out of all range")
        return float(found.item())
