"""Which values can arrive where: bounds that hold for every element, on every valid call.

They start from constants, sizes, and the tables that inputs index. Arithmetic on finite floats
is taken not to overflow, and whatever has no rule here may be anything that its type holds.
"""

import functools
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx

from collage.graph import sizes
from collage.graph.model import Model, attributes, reads
from collage.graph.operators import PRODUCTS, copied, operator
from collage.runtime.spec import NATIVE_DTYPES

_LARGEST_SIZE = 2**31 - 1


@dataclass(frozen=True)
class Interval:
    low: Any
    high: Any
    nan: bool = False
    wraps: bool = False
    """Whether the node that makes these integers may have a result that their type cannot hold."""

    @property
    def finite(self) -> bool:
        return not self.nan and self.magnitude < math.inf

    @property
    def magnitude(self) -> Any:
        return max(-self.low, self.high)

    def within(self, other: "Interval") -> bool:
        return bool(other.low <= self.low and self.high <= other.high)

    def __str__(self) -> str:
        return f"{self.low}..{self.high}"


ANYTHING = Interval(-math.inf, math.inf, nan=True)
_SLOP = Interval(1 - 1e-6, 1 + 1e-6)  # what a float may be off by when it is cut to an integer


@functools.cache
def numbers_of(dtype: str) -> Interval:
    """The finite values of a type."""
    if dtype not in NATIVE_DTYPES:
        return ANYTHING
    if dtype == "bool":
        return Interval(0, 1)
    if "float" in dtype:
        return Interval(float(np.finfo(dtype).min), float(np.finfo(dtype).max))
    return Interval(int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))


def hull(parts: Iterable[Interval]) -> Interval:
    lows, highs, nans = zip(*((part.low, part.high, part.nan) for part in parts), strict=True)
    return Interval(min(lows), max(highs), any(nans))


class Intervals:
    """`tables` has the size of the table that an input indexes, where each call is checked."""

    def __init__(self, model: Model, tables: Mapping[str, int], finite: bool = False) -> None:
        """With `finite`, every node is taken to read finite values, but for constants."""
        self._model = model
        self.escapes: dict[str, Interval] = {}
        """With `finite`, the results that may not be so themselves, and their bounds."""
        self._known = {
            name: _clipped(Interval(-size, size - 1), numbers_of(model.spec(name).dtype))
            for name, size in tables.items()
        }
        self._makers = {name: node for node in model.nodes for name in node.output}
        for name in model.inputs if finite else ():
            self._take_as_finite(name)
        for node in model.nodes:
            for position, name in enumerate(node.output):
                if name:
                    self._known[name] = found = self._result(node, position)
                    if finite and self._take_as_finite(name):
                        self.escapes[name] = found

    def _take_as_finite(self, name: str) -> bool:
        """Says whether it was not."""
        found, whole = self[name], numbers_of(self._model.spec(name).dtype)
        if changes := whole.finite and not found.finite:
            self._known[name] = replace(_clipped(found, whole), nan=False)
        return changes

    def __getitem__(self, name: str) -> Interval:
        if name not in self._known:
            self._known[name] = self._given(name)
        return self._known[name]

    def is_constant(self, name: str) -> bool:
        return name in self._model.constants

    def _given(self, name: str) -> Interval:
        array, dtype = self._model.known(name), self._model.spec(name).dtype
        if array is None or dtype not in NATIVE_DTYPES:
            return ANYTHING if "float" in dtype else numbers_of(dtype)
        if not array.size:
            return Interval(0, 0)
        if array.dtype.kind == "O":
            return hull(map(_of_size, array.flat))
        low, high = (pick.reduce(array, None).item() for pick in (np.minimum, np.maximum))
        return ANYTHING if math.isnan(low) else Interval(low + 0, high + 0)

    def _result(self, node: onnx.NodeProto, position: int) -> Interval:
        dtype = self._model.spec(node.output[position]).dtype
        whole = numbers_of(dtype)
        if dtype == "bool" or dtype not in NATIVE_DTYPES:
            return whole
        found = self._exact(node, position, "float" in dtype)
        if "float" not in dtype:
            if found is None or found.nan or not found.within(whole):
                return replace(whole, wraps=operator(node) in _MAY_WRAP or found is not None)
            return Interval(int(found.low), int(found.high))
        finite = all(self[name].finite for name in reads(node))
        if found is None:
            return whole if finite and operator(node) in _STAY_FINITE else ANYTHING
        if finite and operator(node) not in _MAY_BE_INFINITE:
            found = _clipped(found, whole)
        with np.errstate(over="ignore"):
            low, high = np.array([found.low, found.high], float).astype(dtype).tolist()
        return Interval(low, high, found.nan)

    def _exact(self, node: onnx.NodeProto, position: int, floats: bool) -> Interval | None:
        """Of the result before it is fitted to its type."""
        kind, settings = operator(node), attributes(node)
        x = [self[name] for name in node.input if name]
        if kind == "Where" and (test := self._makers.get(node.input[0])):
            if operator(test) == "IsNaN" and test.input[0] == node.input[2]:
                x[2] = replace(x[2], nan=False)
            return hull(x[1:])
        if sources := copied(node):
            fill = [settings.get("value", 0)] if kind in ("Pad", "Trilu") else []
            return hull([*(self[name] for name in sources), *(Interval(v, v) for v in fill)])
        if kind in _PLACES or (position == 1 and kind in ("MaxPool", "TopK")):
            return self._place(node)
        if kind == "Cast":
            inexact = not floats and "float" in self._model.spec(node.input[0]).dtype
            return _rising(np.trunc)(_product(x[0], _SLOP)) if inexact else x[0]
        if kind == "Clip":
            return self._clip(node)
        if kind == "ConstantOfShape":
            value = onnx.numpy_helper.to_array(settings["value"]).item() if settings else 0
            return ANYTHING if math.isnan(value) else Interval(value, value)
        if kind == "Range":
            return hull(x[:2])
        if kind == "Mul" and node.input[0] == node.input[1]:
            return _power(x[0], Interval(2, 2))
        if kind == "Div":
            return _ratio(*x) if floats else _quotient(*x)
        if kind == "Mod":
            return None if floats else _remainder(x[0], x[1], bool(settings.get("fmod")))
        if kind in ("CumSum", "ReduceSum", "MatMul") and not floats:
            term = _product(*x) if kind == "MatMul" else x[0]
            return _product(term, Interval(0, self._terms(node)))
        if kind in _AMONG_TERMS and not position and self._terms(node, least=True):
            return replace(x[0], nan=x[0].nan or (kind == "ReduceMean" and not x[0].finite))
        if kind in _RANGES:
            return Interval(*_RANGES[kind], not x[0].finite if kind == "Softmax" else x[0].nan)
        return _RULES[kind](*x) if kind in _RULES else None

    def _clip(self, node: onnx.NodeProto) -> Interval:
        result = self[node.input[0]]
        for position, name, pick in ((1, "min", max), (2, "max", min)):
            if any(node.input[position : position + 1]):
                result = _extreme(pick, result, self[node.input[position]])
            elif (bound := attributes(node).get(name)) is not None:
                result = _extreme(pick, result, Interval(bound, bound))
        return result

    def _axes(self, name: str) -> list[Interval] | None:
        shape = self._model.spec(name).shape
        return None if shape is None else [_of_size(size) for size in shape]

    def _place(self, node: onnx.NodeProto) -> Interval:
        axes = self._axes(node.input[0])
        if axes is None:
            return Interval(0, numbers_of("int64").high)
        highs, kind = [axis.high for axis in axes], operator(node)
        if kind in ("ArgMax", "ArgMin", "TopK"):
            axis = attributes(node).get("axis", -1 if kind == "TopK" else 0)
            return Interval(0, max(highs[axis] - 1, 0))
        whole = kind in ("MaxPool", "Size")
        return Interval(0, math.prod(highs) if whole else max(highs, default=0))

    def _terms(self, node: onnx.NodeProto, least: bool = False) -> int:
        """The most, or the least, elements of the first input that go into one of the result."""
        axes, kind = self._axes(node.input[0]), operator(node)
        if axes is None:
            return 0 if least else numbers_of("int64").high
        chosen = [-1] if kind == "MatMul" else attributes(node).get("axes")
        if kind != "MatMul" and kind != "TopK" and any(node.input[1:]):
            chosen = self._model.constants.get(node.input[1])
        if chosen is not None and np.size(chosen):
            axes = [axes[axis] for axis in np.ravel(chosen)]
        return int(math.prod(axis.low if least else axis.high for axis in axes))


def _of_size(size: Any) -> Interval:
    if isinstance(size, str):
        return Interval(0, _LARGEST_SIZE)
    if not isinstance(size, sizes.Dim):
        return Interval(size, size)
    ends = sizes.bounds(size)
    low, high = (math.copysign(_LARGEST_SIZE, end) if math.isinf(end) else end for end in ends)
    return Interval(int(low), int(high))


def _clipped(x: Interval, to: Interval) -> Interval:
    return Interval(min(max(x.low, to.low), to.high), max(min(x.high, to.high), to.low), x.nan)


def _spanning(ends: list[Any], *operands: Interval) -> Interval:
    if any(end != end for end in ends):
        return ANYTHING
    return Interval(min(ends), max(ends), any(operand.nan for operand in operands))


def _corners(function: Callable[[Any, Any], Any], a: Interval, b: Interval) -> Interval:
    return _spanning([function(x, y) for x in (a.low, a.high) for y in (b.low, b.high)], a, b)


def _sum(*terms: Interval) -> Interval:
    return functools.reduce(functools.partial(_corners, lambda x, y: x + y), terms)


def _negative(x: Interval) -> Interval:
    return Interval(-x.high, -x.low, x.nan)


def _product(a: Interval, b: Interval) -> Interval:
    if any(x.magnitude == math.inf and y.low <= 0 <= y.high for x, y in ((a, b), (b, a))):
        return ANYTHING
    return _corners(lambda x, y: x * y, a, b)


def _ratio(a: Interval, b: Interval) -> Interval:
    if b.low <= 0 <= b.high:
        return ANYTHING
    found = _corners(lambda x, y: x / y, a, b)
    return _clipped(found, numbers_of("float32")) if a.finite else found


def _quotient(a: Interval, b: Interval) -> Interval:
    if b.low <= 0 <= b.high:
        return Interval(0 if min(a.low, b.low) >= 0 else -a.magnitude, a.magnitude)
    return _corners(lambda x, y: abs(x) // abs(y) * (1 if (x < 0) == (y < 0) else -1), a, b)


def _remainder(a: Interval, b: Interval, truncated: bool) -> Interval:
    sign, most = a if truncated else b, max(b.magnitude - 1, 0)
    return Interval(-most if sign.low < 0 else 0, most if sign.high > 0 else 0)


def _absolute(x: Interval) -> Interval:
    return Interval(max(x.low, -x.high, 0), x.magnitude, x.nan)


def _power(base: Interval, exponent: Interval) -> Interval:
    if exponent.low != exponent.high or exponent.low not in (1, 2, 3, 4):
        return ANYTHING
    factor = base if exponent.low % 2 else _absolute(base)
    ends = [math.prod([end] * int(exponent.low)) for end in (factor.low, factor.high)]
    found = _spanning(ends, base)
    return _clipped(found, numbers_of("float32")) if base.finite else found


def _extreme(pick: Callable[..., Any], *operands: Interval) -> Interval:
    return _spanning([pick(x.low for x in operands), pick(x.high for x in operands)], *operands)


def _rising(function: Callable[[Any], Any], start: float = -math.inf) -> Callable[..., Interval]:
    def rule(x: Interval) -> Interval:
        with np.errstate(all="ignore"):
            ends = [float(function(float(end))) for end in (x.low, x.high)]
        return _spanning(ends, x) if x.low >= start else ANYTHING

    return rule


def _bits(*operands: Interval) -> Interval:
    width = max(int(max(-x.low - 1, x.high)).bit_length() for x in operands)
    return Interval(0 if min(x.low for x in operands) >= 0 else -(2**width), 2**width - 1)


def _masked(*operands: Interval) -> Interval:
    masks = [x.high for x in operands if x.low >= 0]
    return Interval(0, min(masks)) if masks else _bits(*operands)


_RULES: dict[str, Callable[..., Interval]] = {
    "Abs": _absolute,
    "Add": _sum,
    "BitwiseAnd": _masked,
    "BitwiseOr": _bits,
    "BitwiseXor": _bits,
    "Ceil": _rising(np.ceil),
    "Exp": _rising(np.exp),
    "Floor": _rising(np.floor),
    "Log": _rising(np.log, 0),
    "Max": functools.partial(_extreme, max),
    "Min": functools.partial(_extreme, min),
    "Mul": _product,
    "Neg": _negative,
    "Pow": _power,
    "Reciprocal": lambda x: _ratio(Interval(1, 1), x),
    "Relu": lambda x: _extreme(max, x, Interval(0, 0)),
    "Round": _rising(np.round),
    "Sqrt": _rising(np.sqrt, 0),
    "Sub": lambda a, b: _sum(a, _negative(b)),
    "Sum": _sum,
}
_RANGES = dict.fromkeys(["HardSigmoid", "Sigmoid", "Softmax"], (0, 1))
_RANGES |= dict.fromkeys(["Erf", "Sign", "Tanh"], (-1, 1))
_PLACES = {"ArgMax", "ArgMin", "NonZero", "Shape", "Size"}
_AMONG_TERMS = {"GlobalMaxPool", "MaxPool", "ReduceMax", "ReduceMean", "ReduceMin", "TopK"}
_MAY_WRAP = {"BitShift", "BitwiseNot", "Einsum", "Gemm", "PRelu", "ReduceL1", "ReduceL2", "Shrink"}
_MAY_WRAP |= {"ReduceLogSum", "ReduceLogSumExp", "ReduceProd", "ReduceSumSquare", "Scatter"}
_MAY_WRAP |= {"ScatterElements", "ScatterND"}
_MAY_BE_INFINITE = {"Cast", "ConstantOfShape", "Div", "Exp", "Log", "Pad", "Pow", "Reciprocal"}
_STAY_FINITE = {"AveragePool", "BatchNormalization", "Cos", "CumSum", "DequantizeLinear", "Elu"}
_STAY_FINITE |= {"Gelu", "GlobalAveragePool", "GroupNormalization", "HardSwish", "LeakyRelu", "Sin"}
_STAY_FINITE |= {"InstanceNormalization", "LayerNormalization", "LogSoftmax", "Mean", "Mish"}
_STAY_FINITE |= {"PRelu", "RMSNormalization", "ReduceL1", "ReduceL2", "ReduceSum", "Resize", "Selu"}
_STAY_FINITE |= {"ReduceSumSquare", "Softplus", "Softsign", *PRODUCTS}
