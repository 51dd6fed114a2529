"""Operators on quantized values. Products are summed in integers, so their results are exact."""

import functools
import math
from collections.abc import Callable

from tvm import relax

from collage.graph.graph import Expr, dtype_of, shape_of
from collage.optimizer.frontend.converters.site import Converter, Site, op
from collage.optimizer.frontend.converters.windows import convolved


def _dynamic(site: Site) -> Expr:
    """TVM's divides by zero when every element is zero."""
    x, zero, top = site.inputs[0], site.scalar(0), site.scalar(255)

    def saturated(value: Expr) -> Expr:
        return op.minimum(top, op.maximum(zero, value))

    low, high = op.minimum(zero, op.min(x)), op.maximum(zero, op.max(x))
    scale = op.where(op.equal(low, high), site.scalar(1), op.divide(op.subtract(high, low), top))
    point = op.round(saturated(op.negative(op.divide(low, scale))))
    steps = saturated(op.add(op.round(op.divide(x, scale)), point))
    return [op.astype(steps, "uint8"), scale, op.astype(point, "uint8")]


def _parameter(value: Expr, trailing: int | None = None) -> Expr:
    """A scale or a zero point. If `trailing` axes follow its own, it may have several values."""
    if math.prod(shape_of(value)) == 1:
        return op.reshape(value, ()) if shape_of(value) else value
    if trailing is None or len(shape_of(value)) > 1:
        raise NotImplementedError("its scales or zero points vary along an unusual axis")
    return op.reshape(value, (*shape_of(value), *[1] * trailing))


def _steps(site: Site, value: int, point: int, trailing: int | None = None) -> Expr:
    """One input less another, its zero point, as int32."""
    if dtype_of(site.inputs[value]) not in ("int8", "uint8"):
        raise NotImplementedError("its operands are not bytes")
    wide = op.astype(site.inputs[value], "int32")
    if site.input(point) is None:
        return wide
    return op.subtract(wide, op.astype(_parameter(site.inputs[point], trailing), "int32"))


def _dequantized(site: Site, first: int) -> Expr:
    """An input that its scale and its zero point follow."""
    point = site.input(first + 2)
    point = relax.const(0, dtype_of(site.inputs[first])) if point is None else _parameter(point)
    return op.dequantize(site.inputs[first], _parameter(site.inputs[first + 1]), point, axis=0)


def _quantized(site: Site, value: Expr, scale: Expr, point: Expr) -> Expr:
    point = relax.const(0, site.result_dtype) if point is None else _parameter(point)
    return op.quantize(value, scale, point, axis=0, out_dtype=site.result_dtype)


def _rescaled(site: Site, sums: Expr, trailing: int, output: int) -> Expr:
    """As ONNX Runtime does it: by one factor, which includes the output's scale if there is one."""
    left = op.multiply(relax.const(site.setting("alpha", 1.0)), _parameter(site.inputs[1]))
    factor = op.multiply(left, _parameter(site.inputs[4], trailing))
    if site.input(output) is None:
        return op.multiply(op.astype(sums, "float32"), factor)
    factor = op.divide(factor, _parameter(site.inputs[output]))
    steps = op.multiply(op.astype(sums, "float32"), factor)
    return _quantized(site, steps, relax.const(1.0), site.input(output + 1))


def _convolution(site: Site, weight: int, x_point: int, weight_point: int) -> Expr:
    kernel = shape_of(site.inputs[weight])[2:]
    right = _steps(site, weight, weight_point, len(kernel) + 1)
    return convolved(site, _steps(site, 0, x_point), right, kernel)


def _linear_convolution(site: Site) -> Expr:
    sums = _convolution(site, 3, 2, 5)
    if site.input(8) is not None:
        sums = op.add(sums, site.per_channel(site.inputs[8]))
    return _rescaled(site, sums, len(site.shape) - 2, 6)


def _linear_matmul(site: Site) -> Expr:
    return _rescaled(site, op.matmul(_steps(site, 0, 2), _steps(site, 3, 5, 0)), 0, 6)


def _linear_gemm(site: Site) -> Expr:
    turned = [site.setting(flag, 0) for flag in ("transA", "transB")]
    operands = _steps(site, 0, 2), _steps(site, 3, 5, turned[1])
    pairs = zip(operands, turned, strict=True)
    sums = op.matmul(*(op.permute_dims(x, [1, 0]) if turn else x for x, turn in pairs))
    return _rescaled(site, sums if site.input(6) is None else op.add(sums, site.inputs[6]), 0, 7)


def _in_floats(function: Callable[..., Expr], operands: int, site: Site) -> Expr:
    result = function(*(_dequantized(site, 3 * at) for at in range(operands)))
    scale = _parameter(site.inputs[3 * operands])
    return _quantized(site, result, scale, site.input(3 * operands + 1))


def _linear_average(site: Site) -> Expr:
    if site.setting("channels_last", 0):
        raise NotImplementedError("its channels come last")
    axes = list(range(2, len(site.shape)))
    return _in_floats(lambda x: op.mean(x, axes, keepdims=True), 1, site)


CONVERTERS: dict[str, Converter] = {
    "ConvInteger": lambda site: _convolution(site, 1, 2, 3),
    "DynamicQuantizeLinear": _dynamic,
    "QLinearConv": _linear_convolution,
    "QLinearMatMul": _linear_matmul,
    "com.microsoft.QGemm": _linear_gemm,
    "com.microsoft.QLinearAdd": functools.partial(_in_floats, op.add, 2),
    "com.microsoft.QLinearGlobalAveragePool": _linear_average,
    "com.microsoft.QLinearMul": functools.partial(_in_floats, op.multiply, 2),
    "com.microsoft.QLinearSigmoid": functools.partial(_in_floats, op.sigmoid, 1),
}
