"""Operators on quantized values. Products are summed in integers, so their results are exact."""

import math
from collections.abc import Callable
from typing import Any

from collage.graph import dependence
from collage.graph.operators import Operator, Trait
from collage.graph.operators.products import depth, product_work
from collage.graph.operators.windows import convolution, convolved, fixed_weights
from collage.graph.relax import Expr, Import, const, op
from collage.graph.site import Site


def _dynamic(site: Import) -> Expr:
    """TVM's divides by zero when every element is zero."""
    x, zero, top = site.operands[0], site.scalar(0), site.scalar(255)

    def saturated(value: Expr) -> Expr:
        return op.minimum(top, op.maximum(zero, value))

    low, high = op.minimum(zero, op.min(x)), op.maximum(zero, op.max(x))
    scale = op.where(op.equal(low, high), site.scalar(1), op.divide(op.subtract(high, low), top))
    point = op.round(saturated(op.negative(op.divide(low, scale))))
    steps = saturated(op.add(op.round(op.divide(x, scale)), point))
    return [op.astype(steps, "uint8"), scale, op.astype(point, "uint8")]


def _parameter(site: Import, index: int, trailing: int | None = None) -> Expr:
    """A scale or a zero point. If `trailing` axes follow its own, it may have several values."""
    value, shape = site.operands[index], site.shape(index)
    value = op.astype(value, "float32") if site.dtype(index) == "float16" else value
    if math.prod(shape) == 1:
        return op.reshape(value, ()) if shape else value
    if trailing is None or len(shape) > 1:
        raise NotImplementedError("its scales or zero points vary along an unusual axis")
    return op.reshape(value, (*shape, *[1] * trailing))


def _point(site: Import, index: int, dtype: str) -> Expr:
    return _parameter(site, index) if site.input(index) else const(0, dtype)


def _steps(site: Import, value: int, point: int, trailing: int | None = None) -> Expr:
    """One input less another, its zero point, as int32."""
    site.require(site.dtype(value) in ("int8", "uint8"), "its operands are not bytes")
    wide = op.astype(site.operands[value], "int32")
    if not site.input(point):
        return wide
    return op.subtract(wide, op.astype(_parameter(site, point, trailing), "int32"))


def _dequantized(site: Import, first: int) -> Expr:
    """An input that its scale and its zero point follow."""
    point = _point(site, first + 2, site.dtype(first))
    return op.dequantize(site.operands[first], _parameter(site, first + 1), point, axis=0)


def _quantized(site: Import, value: Expr, scale: Expr, point: int) -> Expr:
    dtype = site.result_dtype
    return op.quantize(value, scale, _point(site, point, dtype), axis=0, out_dtype=dtype)


def _rescaled(site: Import, sums: Expr, trailing: int, output: int) -> Expr:
    """As ONNX Runtime does it: by one factor, which includes the output's scale if there is one."""
    left = op.multiply(const(site.setting("alpha", 1.0)), _parameter(site, 1))
    factor = op.multiply(left, _parameter(site, 4, trailing))
    if site.operand(output) is None:
        return op.multiply(op.astype(sums, "float32"), factor)
    factor = op.divide(factor, _parameter(site, output))
    steps = op.multiply(op.astype(sums, "float32"), factor)
    return _quantized(site, steps, const(1.0), output + 1)


def _convolution(site: Import, weight: int, x_point: int, weight_point: int) -> Expr:
    right = _steps(site, weight, weight_point, len(site.shape(weight)) - 1)
    return convolved(site, _steps(site, 0, x_point), right)


def _linear_convolution(site: Import) -> Expr:
    sums = _convolution(site, 3, 2, 5)
    if site.operand(8) is not None:
        sums = op.add(sums, site.per_channel(site.operands[8]))
    return _rescaled(site, sums, len(site.shape()) - 2, 6)


def _linear_matmul(site: Import) -> Expr:
    return _rescaled(site, op.matmul(_steps(site, 0, 2), _steps(site, 3, 5, 0)), 0, 6)


def _linear_gemm(site: Import) -> Expr:
    turned = [site.setting(flag, 0) for flag in ("transA", "transB")]
    operands = _steps(site, 0, 2), _steps(site, 3, 5, turned[1])
    pairs = zip(operands, turned, strict=True)
    sums = op.matmul(*(op.permute_dims(x, [1, 0]) if turn else x for x, turn in pairs))
    return _rescaled(
        site, sums if site.operand(6) is None else op.add(sums, site.operands[6]), 0, 7
    )


def _in_floats(function: Callable[..., Expr], operands: int, site: Import) -> Expr:
    result = function(*(_dequantized(site, 3 * at) for at in range(operands)))
    return _quantized(site, result, _parameter(site, 3 * operands), 3 * operands + 1)


def _linear_average(site: Import) -> Expr:
    site.require(not site.setting("channels_last", 0), "its channels come last")
    axes = list(range(2, len(site.shape())))
    return _in_floats(lambda x: op.mean(x, axes, keepdims=True), 1, site)


def _beside_scales(site: Site) -> dependence.Along:
    site.require(not site.setting("block_size"))
    several = math.prod(site.shape(1)) != 1
    return dependence.except_for(lambda site: [site.setting("axis", 1)] * several)(site)


def _by_rows(site: Site) -> dependence.Along:
    """Unless its second operand is a batch, or a scale or a zero point is by rows."""
    own = range(1, 3) if site.node.op_type != "MatMulInteger" else [2]
    site.require(all(math.prod(site.shape(at)) == 1 for at in own if site.input(at)))
    site.require(len(site.shape(1 if site.node.op_type == "MatMulInteger" else 3)) == 2)
    site.require(site.node.op_type != "QGemm" or not site.input(6) or len(site.shape(6)) < 2)
    return dependence.by_rows(site)


def _product(names: str, traits: Trait, weights: int, **facets: Any) -> Operator:
    facets["any_size"] = lambda site: isinstance(depth(site), int) and fixed_weights(site)
    return Operator(names, traits, weights=weights, work=product_work, along=_by_rows, **facets)


def _linear(name: str, relax: Callable[[Import], Expr]) -> Operator:
    return Operator(f"com.microsoft.QLinear{name}", Trait.QUANTIZES, relax=relax, any_size=True)


OPERATORS = [
    Operator("QuantizeLinear", Trait.QUANTIZES | Trait.PAIRED, along=_beside_scales, any_size=True),
    Operator(
        "DequantizeLinear",
        Trait.PAIRED | Trait.STAYS_FINITE | Trait.KEEPS_HALF,
        along=_beside_scales,
        any_size=True,
    ),
    Operator(
        "DynamicQuantizeLinear", Trait.QUANTIZES | Trait.STAYS_FINITE, relax=_dynamic, any_size=True
    ),
    convolution("ConvInteger", Trait.NONE, 1, relax=lambda site: _convolution(site, 1, 2, 3)),
    convolution("QLinearConv", Trait.QUANTIZES, 3, relax=_linear_convolution),
    _product("MatMulInteger", Trait.NONE, 1),
    _product("QLinearMatMul", Trait.QUANTIZES, 3, relax=_linear_matmul),
    _product("com.microsoft.QGemm", Trait.QUANTIZES, 3, relax=_linear_gemm),
    _linear("Add", lambda site: _in_floats(op.add, 2, site)),
    _linear("Mul", lambda site: _in_floats(op.multiply, 2, site)),
    _linear("Sigmoid", lambda site: _in_floats(op.sigmoid, 1, site)),
    _linear("GlobalAveragePool", _linear_average),
]
