"""Relax operators that TVM's own legalization gets wrong on some values, for any device.

Its reductions start from the lowest finite number, its `relu` and `maximum` drop a NaN, its
layer normalization takes a difference of squares, and it adds any number of floats one by one.
It turns `not a > b` into `a <= b`, which differs for a NaN.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence, Set
from typing import Any

import tvm
from tvm import relax, te, tirx, topi

from collage.graph.graph import dtype_of, op_name, shape_of
from collage.graph.sizes import Undecided

_SHORT_SUM = 256  # terms, which in float32 are off by less than 1e-6 of their total


def apply(module: Any, in_doubles: bool = False) -> Any:
    """`in_doubles` is for a schedule that adds a long axis up in order, not as a tree."""
    return rewritten(module, _Replacer(module, in_doubles))


def widened(module: Any, kept: Set[str] = frozenset()) -> Any:
    """Computes on float16 in float32, as ONNX Runtime does, and rounds only what is stored.

    The operators in `kept` stay as they are.
    """
    return rewritten(module, _Widener(module, kept))


def rewritten(module: Any, mutator: Any) -> Any:
    for name, function in module.functions_items():
        if isinstance(function, relax.Function):
            result = relax.analysis.remove_all_unused(mutator.visit_expr(function))
            mutator.builder_.update_func(name, result)
    return mutator.builder_.get()


@relax.expr_functor.mutator
class _Widener(relax.PyExprMutator):
    def __init__(self, module: Any, kept: Set[str]) -> None:
        super().__init__(module)
        self._kept = {"relax.astype", "relax.call_tir", *kept}
        self._wide: dict[Any, Any] = {}

    def visit_call_(self, call: Any) -> Any:
        call = self.builder_.normalize(self.visit_expr_post_order(call))
        simple = op_name(call) not in self._kept and isinstance(call.ty, relax.TensorType)
        if not simple or not any(map(_is_half, call.args)):
            return call
        arguments = [self._widen(x) if _is_half(x) else x for x in call.args]
        result = self.builder_.emit(relax.Call(call.op, arguments, call.attrs, call.ty_args))
        if dtype_of(result) == dtype_of(call):
            return result
        rounded = self.builder_.emit(relax.op.astype(result, dtype_of(call)))
        self._wide[rounded] = result
        return rounded

    def _widen(self, value: Any) -> Any:
        if isinstance(value, tvm.ir.GenericConst):
            return relax.const(value.value.numpy(), "float32")
        source = self.lookup_binding(value) if isinstance(value, relax.Var) else None
        if source in self._wide:
            return self._wide[source]
        return self.builder_.emit(relax.op.astype(value, "float32"))


def _is_half(value: Any) -> bool:
    return isinstance(value.ty, relax.TensorType) and dtype_of(value) == "float16"


@relax.expr_functor.mutator
class _Replacer(relax.PyExprMutator):
    def __init__(self, module: Any, in_doubles: bool) -> None:
        super().__init__(module)
        self._in_doubles = in_doubles

    def visit_call_(self, call: Any) -> Any:
        call = self.builder_.normalize(self.visit_expr_post_order(call))
        if [isinstance(x, tvm.ir.GenericConst) and not shape_of(x) for x in call.args] == [
            True
        ] * 2:
            # TVM would pass the first as a tensor, which a fused kernel cannot hold.
            first = self.builder_.emit(relax.op.full((), call.args[0]))
            call = self.builder_.normalize(relax.Call(call.op, [first, call.args[1]], call.attrs))
        replaced = _replacement(call, self.builder_.call_te, self._in_doubles)
        return call if replaced is None else replaced


def _replacement(call: Any, emit: Callable[..., Any], in_doubles: bool) -> Any:
    name, attrs = op_name(call).removeprefix("relax."), call.attrs
    if name in ("argmax", "argmin"):
        return emit(
            _place, call.args[0], axes_of(attrs.axis), bool(attrs.keepdims), name == "argmax"
        )
    if name == "logical_not" and dtype_of(call) == "bool":
        return emit(topi.logical_xor, call.args[0], tirx.const(True, "bool"))
    if name == "reshape" and (runs := _runs(call)):
        return emit(
            functools.partial(_reshaped, runs),
            call.args[0],
            call.args[1],
            primfunc_name_hint="reshape",
        )
    if name not in _OF_FLOATS or "float" not in dtype_of(call):
        return None
    if name in _ELEMENTWISE:
        return emit(_ELEMENTWISE[name], *map(_scalar, call.args), primfunc_name_hint="pick")
    if name in ("max", "min"):
        return emit(
            _extreme, call.args[0], axes_of(attrs.axis), bool(attrs.keepdims), name == "max"
        )
    sums = _Sums(in_doubles)
    if name in ("nn.layer_norm", "nn.rms_norm"):
        settings = {"axes": axes_of(attrs.axes), "epsilon": float(attrs.epsilon)}
        return emit(sums.normalized, *call.args, **settings)
    if not in_doubles:
        return None
    if name.endswith("softmax"):
        return emit(sums.softmax, call.args[0], int(attrs.axis), name == "nn.log_softmax")
    return emit(getattr(sums, name), call.args[0], axes_of(attrs.axis), bool(attrs.keepdims))


def _runs(call: Any) -> list[tuple[int, int]]:
    """How many axes before and after a reshape make up each run that has the same size in both.

    Empty if no size varies. Otherwise TVM would divide by a symbol for every element.
    """
    try:
        old, new = list(shape_of(call.args[0])), list(shape_of(call))
    except Undecided:
        return []
    if all(isinstance(size, int) for size in old) or 0 in old:
        return []
    runs = []
    while old or new:
        ends = itertools.product(range(len(old) + 1), range(len(new) + 1))
        equal = ((a, b) for a, b in ends if a + b and math.prod(old[:a]) == math.prod(new[:b]))
        runs.append(run := min(equal, key=sum, default=(len(old), len(new))))
        old, new = old[run[0] :], new[run[1] :]
    return runs


def _reshaped(runs: list[tuple[int, int]], data: Any, shape: Any) -> Any:
    def element(*place: Any) -> Any:
        found: list[Any] = []
        given, sizes = iter(zip(place, shape, strict=True)), iter(data.shape)
        for before, after in runs:
            flat, own = tirx.const(0, "int64"), []
            for number, (at, size) in enumerate(itertools.islice(given, after)):
                flat = flat * size + at if number else at
            for size in list(itertools.islice(sizes, before))[:0:-1]:
                own.append(flat % size)
                flat //= size
            found += [flat, *own[::-1]] if before else []
        return data(*found)

    return te.compute(shape, element, "reshape")


def _scalar(value: Any) -> Any:
    """A constant goes into the kernel's code."""
    if not isinstance(value, tvm.ir.GenericConst):
        return value
    return tirx.const(value.value.numpy().item(), dtype_of(value))


def axes_of(given: Any) -> list[int] | None:
    if given is None:
        return None
    return [int(axis) for axis in given] if isinstance(given, Sequence) else [int(given)]


def listed_axes(shape: Sequence[Any], axes: list[int] | None) -> list[int]:
    rank = len(shape)
    return list(range(rank)) if axes is None else sorted(axis % rank for axis in axes)


def reduced(
    data: Any, axes: list[int], keeps: bool, reduce: Callable[[Any, list[Any]], Any], name: str
) -> Any:
    """`reduce` is given an element, and the axes that it ranges over."""
    ranges = {axis: te.reduce_axis((0, data.shape[axis]), f"k{axis}") for axis in axes}
    kept = [axis for axis in range(len(data.shape)) if keeps or axis not in ranges]

    def element(*place: Any) -> Any:
        index = dict(zip(kept, place, strict=True)) | ranges
        return reduce(data(*(index[axis] for axis in sorted(index))), list(ranges.values()))

    return te.compute([1 if axis in ranges else data.shape[axis] for axis in kept], element, name)


def _extreme(data: Any, axes: list[int] | None, keeps: bool, largest: bool) -> Any:
    """NaN if any element is."""
    if not (listed := listed_axes(data.shape, axes)):
        return topi.identity(data)
    reducer = te.comm_reducer(
        lambda a, b: tirx.Select(tirx.any(b > a if largest else b < a, tirx.isnan(b)), b, a),
        lambda dtype: tirx.const(-math.inf if largest else math.inf, dtype),
    )
    return reduced(data, listed, keeps, lambda x, ranges: reducer(x, axis=ranges), "extreme")


def _place(data: Any, axes: list[int] | None, keeps: bool, largest: bool) -> Any:
    """Of the first best element. It starts from no element at all, so any first one is taken."""

    def better(a: Any, b: Any) -> Any:
        beats = b[1] > a[1] if largest else b[1] < a[1]
        wins = tirx.any(beats, tirx.all(b[1] == a[1], b[0] < a[0]))
        taken = tirx.any(a[0] < 0, tirx.all(b[0] >= 0, wins))
        return tirx.Select(taken, b[0], a[0]), tirx.Select(taken, b[1], a[1])

    reducer = te.comm_reducer(better, lambda at, of: (tirx.const(-1, at), tirx.const(0, of)))

    def reduce(element: Any, ranges: list[Any]) -> Any:
        flat = tirx.const(0, "int64")
        for axis in ranges:
            flat = flat * axis.dom.extent + axis.var
        return reducer((flat, element), axis=ranges)

    return topi.identity(reduced(data, listed_axes(data.shape, axes), keeps, reduce, "best")[0])


class _Sums:
    def __init__(self, in_doubles: bool) -> None:
        self._in_doubles = in_doubles

    def sum(self, data: Any, axes: list[int] | None, keeps: bool, mean: bool = False) -> Any:
        if not (listed := listed_axes(data.shape, axes)):
            return topi.identity(data)
        count: Any = math.prod(data.shape[axis] for axis in listed)
        short = isinstance(count, tirx.IntImm) and int(count) <= _SHORT_SUM
        wide = "float64" if self._in_doubles and not short else data.dtype
        total = reduced(data, listed, keeps, lambda x, k: te.sum(x.astype(wide), axis=k), "sum")
        total = topi.divide(total, count.astype(wide)) if mean else total
        return total if wide == data.dtype else topi.cast(total, data.dtype)

    def mean(self, data: Any, axes: list[int] | None, keeps: bool) -> Any:
        return self.sum(data, axes, keeps, mean=True)

    def variance(self, data: Any, axes: list[int] | None, keeps: bool) -> Any:
        centred = data - self.mean(data, axes, True)
        return self.mean(centred * centred, axes, keeps)

    def softmax(self, data: Any, axis: int, logarithm: bool) -> Any:
        shifted = data - _extreme(data, [axis], True, True)
        powers = topi.exp(shifted)
        total = self.sum(powers, [axis], True)
        return shifted - topi.log(total) if logarithm else powers / total

    def normalized(
        self, data: Any, scale: Any, *shift: Any, axes: list[int], epsilon: float
    ) -> Any:
        """With a shift it is a layer normalization, and without one by the root mean square."""
        x = topi.cast(data, "float32") if data.dtype == "float16" else data
        x = x - self.mean(x, axes, True) if shift else x
        inverse = topi.rsqrt(self.mean(x * x, axes, True) + tirx.const(epsilon, x.dtype))
        unit = x * inverse if x.dtype == data.dtype else topi.cast(x * inverse, data.dtype)
        return unit * scale + shift[0] if shift else unit * scale


def _picking(largest: bool) -> Callable[[Any, Any], Any]:
    """The second operand, unless the first is beyond it. On x86 that is one instruction."""

    def pick(a: Any, b: Any) -> Any:
        operands = [x for x in (a, b) if isinstance(x, te.Tensor)]
        shape = (topi.add(a, b) if len(operands) > 1 else operands[0]).shape

        def element(*place: Any) -> Any:
            x, y = (_broadcast(operand, place) for operand in (a, b))
            return tirx.Select(x > y if largest else x < y, x, y)

        return te.compute(shape, element, "pick")

    return pick


def _broadcast(operand: Any, place: Sequence[Any]) -> Any:
    if not isinstance(operand, te.Tensor):
        return operand
    pairs = zip(operand.shape, place[len(place) - len(operand.shape) :], strict=True)
    return operand(*(0 if isinstance(n, tirx.IntImm) and int(n) == 1 else i for n, i in pairs))


_ELEMENTWISE = {
    "nn.relu": lambda x: _picking(True)(tirx.const(0, x.dtype), x),
    "maximum": _picking(True),
    "minimum": _picking(False),
}
_OF_FLOATS = {*_ELEMENTWISE, "max", "min", "sum", "mean", "variance", "nn.softmax"}
_OF_FLOATS |= {"nn.log_softmax", "nn.layer_norm", "nn.rms_norm"}
