"""Elementwise operators, reductions and products, as ONNX."""

import math
from collections.abc import Callable

from collage.optimizer.frontend.from_relax.writer import Exporter, RelaxCall, Value

_OF_FLOATS = ["acos", "acosh", "asin", "asinh", "atan", "atanh", "ceil", "cos", "cosh", "erf"]
_OF_FLOATS += ["exp", "floor", "log", "round", "sigmoid", "sin", "sinh", "sqrt", "tan", "tanh"]
_FLOATS = {name: name.capitalize() for name in _OF_FLOATS}
_FLOATS |= {"isinf": "IsInf", "isnan": "IsNaN", "nn.relu": "Relu", "nn.gelu": "Gelu"}
_FLOATS |= {"power": "Pow"}
_NUMBERS = {"add": "Add", "subtract": "Sub", "multiply": "Mul", "divide": "Div", "abs": "Abs"}
_NUMBERS |= {"maximum": "Max", "minimum": "Min", "negative": "Neg", "sign": "Sign"}
_NUMBERS |= {"greater": "Greater", "greater_equal": "GreaterOrEqual", "equal": "Equal"}
_NUMBERS |= {"less": "Less", "less_equal": "LessOrEqual"}
_LOGIC = {f"logical_{name}": name.capitalize() for name in ("and", "not", "or", "xor")}
_REDUCTIONS = ("max", "mean", "min", "prod", "sum")


def _of(kinds: str, write: Callable[[RelaxCall], Value]) -> Exporter:
    """For tensors whose type starts with one of these letters: float, int, uint or bool."""

    def export(call: RelaxCall) -> Value:
        call.require(isinstance(call.args[0], str) and call.dtype()[0] in kinds)
        return write(call)

    return export


def _same(kind: str, **attributes: object) -> Exporter:
    def export(call: RelaxCall) -> Value:
        call.require(all(isinstance(argument, str) for argument in call.args))
        return call.op(kind, *call.args, **attributes)

    return export


def _axes(call: RelaxCall) -> list[int]:
    rank, axis = len(call.shape()), call.attrs.axis
    axes = list(range(rank)) if axis is None else [int(a) % rank for a in axis]
    call.require(axes)
    return axes


def _reduction(name: str) -> Exporter:
    return lambda s: s.reduce(name.capitalize(), s.args[0], _axes(s), s.attrs.keepdims)


def _variance(call: RelaxCall) -> Value:
    centred = call.op("Sub", call.args[0], call.reduce("Mean", call.args[0], _axes(call)))
    return call.reduce("Mean", call.op("Mul", centred, centred), _axes(call), call.attrs.keepdims)


def _collapse(call: RelaxCall) -> Value:
    shape, wanted = call.shape(), call.result_shape
    padded = (1,) * (len(shape) - len(wanted)) + wanted
    axes = [axis for axis, size in enumerate(shape) if size != padded[axis]]
    return call.reshape(call.reduce("Sum", call.args[0], axes) if axes else call.args[0], wanted)


def _along(call: RelaxCall) -> tuple[str, int]:
    """The value and its axis, flattened if the call names none."""
    if call.attrs.axis is None:
        return call.reshape(call.args[0], [math.prod(call.shape())]), 0
    return call.args[0], int(call.attrs.axis)


def _position(kind: str) -> Exporter:
    def export(call: RelaxCall) -> Value:
        value, axis = _along(call)
        found = call.reshape(call.op(kind, value, axis=axis), call.result_shape)
        return call.cast(found, "int64", call.result_dtype)

    return export


def _running_sum(call: RelaxCall) -> Value:
    value, axis = _along(call)
    value = call.cast(value, call.dtype(), call.result_dtype)
    return call.op("CumSum", value, call.integers(axis), exclusive=int(call.attrs.exclusive))


def _ranked(call: RelaxCall, count: int, largest: bool) -> list[str]:
    axis = int(call.attrs.axis)
    inputs = call.args[0], call.integers([count if count > 0 else call.shape()[axis]])
    return call.writer.node("TopK", inputs, 2, axis=axis, largest=int(largest))


def _top(call: RelaxCall) -> Value:
    values, places = _ranked(call, int(call.attrs.k), call.attrs.largest)
    places = call.cast(places, "int64", str(call.attrs.dtype))
    return {"values": values, "indices": places, "both": (values, places)}[call.attrs.ret_type]


def _order(call: RelaxCall) -> Value:
    return call.cast(_ranked(call, 0, call.attrs.descending)[1], "int64", call.result_dtype)


def _clip(call: RelaxCall) -> Value:
    call.require(all(hasattr(bound, "value") for bound in call.args[1:]))
    return call.op("Clip", call.args[0], *(call.scalar(bound.value) for bound in call.args[1:]))


def _matmul(call: RelaxCall) -> Value:
    call.require(call.dtype(0) == call.dtype(1) == call.result_dtype)
    return call.op("MatMul", *call.args)


def _prelu(call: RelaxCall) -> Value:
    after = len(call.shape()) - 1 - int(call.attrs.axis) % len(call.shape())
    return call.op("PRelu", call.args[0], call.reshape(call.args[1], [-1] + [1] * after))


def _softplus(call: RelaxCall) -> Value:
    call.require(call.attrs.beta == 1 and call.attrs.threshold >= 20)
    return call.op("Softplus", call.args[0])


_COMPOSED: dict[str, Exporter] = {
    "clip": _clip,
    "collapse_sum_like": _collapse,
    "collapse_sum_to": _collapse,
    "ewise_fma": lambda s: s.op("Add", s.op("Mul", *s.args[:2]), s.args[2]),
    "floor_divide": lambda s: s.op("Floor", s.op("Div", *s.args)),
    "matmul": _matmul,
    "nn.gelu_tanh": _same("Gelu", approximate="tanh"),
    "nn.leakyrelu": lambda s: s.op("LeakyRelu", s.args[0], alpha=float(s.attrs.alpha)),
    "nn.log_softmax": lambda s: s.op("LogSoftmax", s.args[0], axis=int(s.attrs.axis)),
    "nn.prelu": _prelu,
    "nn.selu": _same("Selu"),
    "nn.silu": lambda s: s.op("Mul", s.args[0], s.op("Sigmoid", s.args[0])),
    "nn.softmax": lambda s: s.op("Softmax", s.args[0], axis=int(s.attrs.axis)),
    "nn.softplus": _softplus,
    "rsqrt": lambda s: s.op("Div", s.scalar(1), s.op("Sqrt", s.args[0])),
    "std": lambda s: s.op("Sqrt", _variance(s)),
    "variance": _variance,
}
_OF_NUMBERS: dict[str, Exporter] = {
    "argmax": _position("ArgMax"),
    "argmin": _position("ArgMin"),
    "argsort": _order,
    "cumsum": _running_sum,
    "not_equal": lambda s: s.op("Not", s.op("Equal", *s.args)),
    "sort": lambda s: _ranked(s, 0, s.attrs.descending)[0],
    "square": lambda s: s.op("Mul", s.args[0], s.args[0]),
    "topk": _top,
}

EXPORTERS: dict[str, Exporter] = {
    **{name: _of("f", _same(kind)) for name, kind in _FLOATS.items()},
    **{name: _of("fi", _same(kind)) for name, kind in _NUMBERS.items()},
    **{name: _of("b", _same(kind)) for name, kind in _LOGIC.items()},
    **{name: _of("f" if name == "mean" else "fi", _reduction(name)) for name in _REDUCTIONS},
    **{name: _of("f", write) for name, write in _COMPOSED.items()},
    **{name: _of("fi", write) for name, write in _OF_NUMBERS.items()},
    "astype": lambda s: s.cast(s.args[0], s.dtype(), s.result_dtype),
    "floor_mod": _of("iu", _same("Mod")),
    "where": _same("Where"),
}
