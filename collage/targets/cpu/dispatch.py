"""Relax operators that TVM's legalization leaves or gets wrong, as TIR calls for a CPU."""

import math
from typing import Any

from tvm import relax, te, tirx, topi
from tvm.script.ir_builder import IRBuilder
from tvm.script.ir_builder import tirx as T

from collage.graph import sizes
from collage.graph.graph import dtype_of, op_name, shape_of
from collage.targets import legalize

_SHORT_PRODUCT = 8192  # terms; a longer one is added up in doubles


@relax.expr_functor.mutator
class _Dispatcher(relax.PyExprMutator):
    def visit_call_(self, call: Any) -> Any:
        call = self.builder_.normalize(self.visit_expr_post_order(call))
        name, emit, attrs = op_name(call), self.builder_.call_te, call.attrs
        if name == "relax.cumsum":
            return emit(topi.cumsum, call.args[0], int(attrs.axis), None, bool(attrs.exclusive))
        if name == "relax.topk":  # TVM's calls a library that the runtime does not load
            return emit(_top, call.args[0], int(attrs.k), int(attrs.axis), bool(attrs.largest))
        if name == "relax.matmul" and dtype_of(call) == "float32" and _is_long(call):
            wide = self.builder_.emit(relax.op.matmul(*call.args, out_dtype="float64"))
            return relax.op.astype(wide, "float32")
        return call


def apply(module: Any) -> Any:
    module = legalize.widened(module)
    return legalize.apply(legalize.rewritten(module, _Dispatcher(module)), in_doubles=True)


def _is_long(product: Any) -> bool:
    return bool(sizes.bounds(shape_of(product.args[0])[-1])[1] > _SHORT_PRODUCT)


def _top(data: Any, count: int, axis: int, largest: bool) -> Any:
    """The `count` best along an axis and their places, by insertion. The first of equals wins."""
    shape = [int(size) for size in data.shape]
    axis %= len(shape)
    size, step = shape[axis], math.prod(shape[axis + 1 :])

    def beats(a: Any, b: Any) -> Any:
        return a > b if largest else a < b

    def write(inputs: list[Any], outputs: list[Any]) -> Any:
        with IRBuilder() as builder:
            source, values, places = map(T.buffer_proxy, (*inputs, *outputs))
            with T.parallel(0, math.prod(shape) // size) as row, T.serial(0, size) as place:

                def slot(rank: Any) -> Any:
                    return (row // step * count + rank) * step + row % step

                value = source[(row // step * size + place) * step + row % step]
                last = tirx.min(place, count - 1)
                with T.If(tirx.any(place < count, beats(value, values[slot(last)]))), T.Then():
                    with T.serial(0, last + 1) as back:
                        here, above = slot(last - back), slot(tirx.max(last - back - 1, 0))
                        with T.If(tirx.all(back < last, beats(value, values[above]))):
                            with T.Then():
                                values[here], places[here] = values[above], places[above]
                            with T.Else(), T.If(tirx.any(back < 1, beats(value, values[here]))):
                                with T.Then():
                                    values[here], places[here] = value, tirx.Cast("int64", place)
        return builder.get()

    result = [*shape[:axis], count, *shape[axis + 1 :]]
    return te.extern([result] * 2, [data], write, dtype=[data.dtype, "int64"], name="top")
