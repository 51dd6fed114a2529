"""Relax operators that TVM's legalization leaves, or gets wrong or slow, as TIR calls for a GPU.

Threads can share only the reductions that TVM knows, so each here is made of those.
"""

from collections.abc import Sequence
from typing import Any

from tvm import relax, te, tirx, topi

from collage.graph.graph import dtype_of, op_name, shape_of
from collage.targets import legalize
from collage.targets.cuda import scatter

_ON_TENSOR_CORES = {"relax.matmul"}
_INFINITY = {"int32": 0x7F8 << 20, "int64": 0x7FF << 52}
"""Its bits. Their inverse is the key of the worst number, which a reduction of nothing gives."""


@relax.expr_functor.mutator
class _Dispatcher(relax.PyExprMutator):
    def visit_call_(self, call: Any) -> Any:
        call = self.builder_.normalize(self.visit_expr_post_order(call))
        name, emit, attrs = op_name(call).removeprefix("relax."), self.builder_.call_te, call.attrs
        if name in ("cumsum", "cumprod"):  # TVM's own choice wraps its kernel in calls to the VM
            axis = None if attrs.axis is None else int(attrs.axis)
            return emit(getattr(topi.gpu, name), call.args[0], axis, attrs.dtype, attrs.exclusive)
        if name == "shape_to_tensor":  # which the VM would make on the host
            source = self.lookup_binding(call.args[0])
            if op_name(source) == "relax.shape_of":
                sizes = shape_of(source.args[0])
                return emit(lambda: _constants(sizes), primfunc_name_hint="sizes")
        if name == "scatter_nd" and attrs.reduction in scatter.REDUCTIONS:
            return emit(scatter.points, *call.args, str(attrs.reduction))
        if name == "scatter_elements" and attrs.reduction in scatter.REDUCTIONS:
            return emit(scatter.elements, *call.args, int(attrs.axis), str(attrs.reduction))
        if name in ("argmax", "argmin") or (name in ("max", "min") and "float" in dtype_of(call)):
            if axes := legalize.listed_axes(shape_of(call.args[0]), legalize.axes_of(attrs.axis)):
                reduce = _place if name.startswith("arg") else _extreme
                return emit(reduce, call.args[0], axes, bool(attrs.keepdims), name.endswith("max"))
        return call


def apply(module: Any, target: Any) -> Any:
    with target:
        module = legalize.widened(module, _ON_TENSOR_CORES)
        module = legalize.apply(legalize.rewritten(module, _Dispatcher(module)))
        return relax.backend.DispatchSortScan()(module)


def _extreme(data: Any, axes: list[int], keeps: bool, largest: bool) -> Any:
    """NaN if any element is. TVM's would start from a finite float, so this compares integers."""

    def key(x: Any) -> Any:
        return tirx.Select(tirx.isnan(x), tirx.max_value(_key_type(x)), _key(x, largest))

    def element(*at: Any) -> Any:
        found = tirx.max(best(*at), tirx.const(~_INFINITY[str(best.dtype)], best.dtype))
        bits = _in_order(found if largest else ~found)
        return tirx.reinterpret(_key_type(bits).replace("int", "float"), bits).astype(data.dtype)

    best = legalize.reduced(data, axes, keeps, lambda x, k: te.max(key(x), axis=k), "extreme")
    return te.compute(best.shape, element, "value")


def _place(data: Any, axes: list[int], keeps: bool, largest: bool) -> Any:
    """Of the first best element. A NaN is that only if it comes first, as in ONNX Runtime."""

    def place(at: Sequence[Any]) -> Any:
        return scatter.flat([at[axis] for axis in axes], [data.shape[axis] for axis in axes])

    def key(*at: Any) -> Any:
        if "float" not in str((x := data(*at)).ty):
            return _key(x, largest)
        top, unsigned_zero = tirx.max_value(_key_type(x)), tirx.Select(x == 0, tirx.abs(x), x)
        of_nan = tirx.Select(place(at) == 0, top, ~top)
        return tirx.Select(tirx.isnan(x), of_nan, _key(unsigned_zero, largest))

    def most(tensor: Any, keeps: bool) -> Any:
        return legalize.reduced(tensor, axes, keeps, lambda x, k: te.max(x, axis=k), "best")

    def if_best(*at: Any) -> Any:
        peak = peaks(*(0 if axis in axes else i for axis, i in enumerate(at)))
        return tirx.Select(keys(*at) == peak, ~place(at), tirx.min_value("int64"))

    def with_place(*at: Any) -> Any:
        return keys(*at).astype("int64") << 32 | ~place(at) & low_half

    keys, low_half = te.compute(data.shape, key, "keys"), tirx.const(2**32 - 1, "int64")
    peaks = most(keys, True)  # unless a key leaves room for its place in the same word
    first = most(te.compute(data.shape, with_place if keys.dtype == "int32" else if_best), keeps)
    return te.compute(first.shape, lambda *at: ~first(*at) & low_half, "place")


def _key(x: Any, largest: bool) -> Any:
    """An integer that is the greater as `x` is the better."""
    whole = _key_type(x)
    if "float" in str(x.ty):
        key = _in_order(tirx.reinterpret(whole, x.astype(whole.replace("int", "float"))))
    else:
        key = (
            x.astype(whole) ^ tirx.min_value(whole) if str(x.ty) == f"u{whole}" else x.astype(whole)
        )
    return key if largest else ~key


def _key_type(x: Any) -> str:
    return "int64" if str(x.ty).endswith("64") else "int32"


def _in_order(bits: Any) -> Any:
    """Turns a float's bits into an integer in the same order, and back again."""
    return tirx.Select(bits < 0, bits ^ tirx.max_value(_key_type(bits)), bits)


def _constants(values: tuple[int, ...]) -> Any:
    def element(index: Any) -> Any:
        result = tirx.const(0, "int64")
        for place, value in enumerate(values):
            result = tirx.Select(index == place, tirx.const(value, "int64"), result)
        return result

    return te.compute((len(values),), element, "sizes")
