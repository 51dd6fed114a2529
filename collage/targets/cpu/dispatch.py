"""Relax operators that TVM's legalization leaves or gets wrong, as TIR calls for a CPU."""

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from tvm import relax, te, tirx, topi
from tvm.script.ir_builder import IRBuilder
from tvm.script.ir_builder import tirx as T

from collage.graph import sizes
from collage.graph.graph import dtype_of, op_name, shape_of
from collage.targets import legalize

_SHORT_PRODUCT = 8192  # terms; a longer one is added up in doubles
_USUAL_LAYOUTS = ("NC", "IO", "NC")
_COMBINE: dict[str, Callable[[Any, Any], Any]] = {
    "update": lambda old, new: new,
    "add": lambda old, new: tirx.any(old, new) if str(old.ty) == "bool" else old + new,
    "mul": lambda old, new: tirx.all(old, new) if str(old.ty) == "bool" else old * new,
    "max": lambda old, new: tirx.Select(tirx.any(new > old, tirx.isnan(new)), new, old),
    "min": lambda old, new: tirx.Select(tirx.any(new < old, tirx.isnan(new)), new, old),
}


@relax.expr_functor.mutator
class _Dispatcher(relax.PyExprMutator):
    def visit_call_(self, call: Any) -> Any:
        call = self.builder_.normalize(self.visit_expr_post_order(call))
        name, emit, attrs = op_name(call), self.builder_.call_te, call.attrs
        if name in ("relax.cumsum", "relax.cumprod"):
            scan = getattr(topi, name.removeprefix("relax."))
            return emit(scan, call.args[0], int(attrs.axis), None, bool(attrs.exclusive))
        if name == "relax.scatter_nd":
            return emit(_scatter, *call.args, None, str(attrs.reduction))
        if name == "relax.scatter_elements":
            return emit(_scatter, *call.args, int(attrs.axis), str(attrs.reduction))
        if name == "relax.topk":  # TVM's calls a library that the runtime does not load
            return emit(_top, call.args[0], int(attrs.k), int(attrs.axis), bool(attrs.largest))
        if name == "relax.matmul" and dtype_of(call) == "float32" and _is_long(call):
            wide = self.builder_.emit(relax.op.matmul(*call.args, out_dtype="float64"))
            return relax.op.astype(wide, "float32")
        if name.endswith("d_transpose") and _has_usual_layouts(call):
            compute = functools.partial(_transposed, call)
            return emit(compute, *call.args, call.ty.shape, primfunc_name_hint="conv")
        return call


def apply(module: Any) -> Any:
    module = legalize.widened(module)
    return legalize.apply(legalize.rewritten(module, _Dispatcher(module)), in_doubles=True)


def _is_long(product: Any) -> bool:
    return bool(sizes.bounds(shape_of(product.args[0])[-1])[1] > _SHORT_PRODUCT)


def _has_usual_layouts(convolution: Any) -> bool:
    attrs = convolution.attrs
    return (attrs.data_layout[:2], attrs.kernel_layout[:2], attrs.out_layout[:2]) == _USUAL_LAYOUTS


def _transposed(call: Any, data: Any, weight: Any, result: Any) -> Any:
    """A convolution with gaps between the pixels. TVM's multiplies the gaps as zeros, and so gives
    NaN for an infinite weight."""
    attrs, (channels, filters, *window) = call.attrs, map(int, weight.shape)
    shape, depth, dtype = list(result), channels // int(attrs.groups), dtype_of(call)
    strides, dilations = ([int(n) for n in each] for each in (attrs.strides, attrs.dilation))
    reaches = [(taps - 1) * dilation for taps, dilation in zip(window, dilations, strict=True)]
    sizes = [out + reach for out, reach in zip(shape[2:], reaches, strict=True)]

    def source(place: Sequence[Any]) -> tuple[list[Any], Any]:
        """The pixel that is at a place, and whether there is one."""
        pixels, tests = [], []
        for axis, (at, stride) in enumerate(zip(place, strides, strict=True)):
            at += attrs.padding[axis] - reaches[axis]
            pixels.append(at // stride)
            tests += [at >= 0, at % stride < 1, at // stride < data.shape[2 + axis]]
        return pixels, tirx.all(*tests)

    def spaced(*place: Any) -> Any:
        pixels, is_pixel = source(place[2:])
        return tirx.if_then_else(is_pixel, data(*place[:2], *pixels), tirx.const(0, data.dtype))

    spread = te.compute([*data.shape[:2], *sizes], spaced, "spread")
    real = te.compute(sizes, lambda *place: source(place)[1].astype("int32"), "real")

    def element(*place: Any) -> Any:
        ranges = [te.reduce_axis((0, n), f"k{at}") for at, n in enumerate((depth, *window))]
        own = zip(place[2:], reaches, ranges[1:], dilations, strict=True)
        spot = [at + reach - tap * dilation for at, reach, tap, dilation in own]
        channel = place[1] // filters * depth + ranges[0]
        factor = weight(channel, place[1] % filters, *ranges[1:]).astype(dtype)
        factor = tirx.Select(real(*spot) > 0, factor, tirx.const(0, dtype))
        return te.sum(spread(place[0], channel, *spot).astype(dtype) * factor, axis=ranges)

    return te.compute(shape, element, "transposed")


def _scatter(data: Any, indices: Any, updates: Any, axis: int | None, reduction: str) -> Any:
    """Of elements along an axis, or with none, of whole slices. The updates are made in order."""

    def write(inputs: list[Any], outputs: list[Any]) -> Any:
        (given, places, values), (result,) = inputs, outputs

        def named(along: int, *at: Any) -> Any:
            index, size = places[at].astype("int64"), result.shape[along]
            return tirx.max(tirx.min(tirx.Select(index < 0, index + size, index), size - 1), 0)

        with IRBuilder() as builder, T.seq_scope():
            with contextlib.ExitStack() as loops:
                at = [loops.enter_context(T.serial(0, size)) for size in given.shape]
                T.buffer_store(result, given[tuple(at)], at)
            with contextlib.ExitStack() as loops:
                outer = len(places.shape) - (axis is None)
                at = [loops.enter_context(T.serial(0, size)) for size in values.shape[:outer]]
                if axis is None:
                    point = [named(n, *at, n) for n in range(int(places.shape[-1]))]
                else:
                    point = list(at)
                    point[axis] = named(axis, *at)
                inner = [loops.enter_context(T.serial(0, size)) for size in values.shape[outer:]]
                value, point = values[(*at, *inner)], [*point, *inner]
                T.buffer_store(result, _COMBINE[reduction](result[tuple(point)], value), point)
        return builder.get()

    return te.extern(
        [data.shape], [data, indices, updates], write, dtype=[data.dtype], name="scatter"
    )


def _top(data: Any, count: int, axis: int, largest: bool) -> Any:
    """The `count` best along an axis and their places, by insertion.

    The first of equals wins, and a NaN is above any number.
    """
    shape = [int(size) for size in data.shape]
    axis %= len(shape)
    size, step = shape[axis], math.prod(shape[axis + 1 :])

    def beats(a: Any, b: Any) -> Any:
        a, b = (a, b) if largest else (b, a)
        return tirx.any(a > b, tirx.all(tirx.isnan(a), tirx.Not(tirx.isnan(b))))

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
