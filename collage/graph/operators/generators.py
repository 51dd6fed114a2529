"""Operators that make their values from sizes and settings, or draw them."""

import math

import numpy as np
from onnx import numpy_helper

from collage.graph import dependence
from collage.graph.intervals import ANYTHING, Interval, hull
from collage.graph.operators import Operator, Shape, Trait
from collage.graph.operators.functions import by_definition
from collage.graph.operators.reductions import axis_sizes
from collage.graph.relax import Expr, Import, cast, const, counting, filled, of_sizes, op
from collage.graph.site import Rewrite, Site
from collage.graph.sizes import greatest


def measured(site: Site) -> np.ndarray:
    """What a `Shape` or a `Size` gives, as numbers and `Dim`s."""
    shape = site.model.spec(site.input(0)).shape
    sizes = (shape or ())[site.setting("start", 0) : site.setting("end")]
    site.require(shape is not None and not any(isinstance(size, str) for size in sizes))
    return np.array(sizes if site.node.op_type == "Shape" else math.prod(sizes), object)


def _up_to_a_size(site: Site, x: list[Interval]) -> Interval:
    highs = [axis.high for axis in axis_sizes(site)]
    return Interval(0, math.prod(highs) if site.node.op_type == "Size" else max(highs, default=0))


def _counted(site: Site) -> Shape:
    (start,), (limit,), (step,) = map(site.numbers, range(3))
    site.require(isinstance(step, int) and step, "its step varies")
    gap = limit - start if step > 0 else start - limit
    return [(greatest(gap, 0) + abs(step) - 1) // abs(step)]


def _range(site: Import) -> Expr:
    site.require("int" in site.result_dtype, "it counts in floats")
    counted = counting(site.numbers(0)[0], site.result_shape[0], site.numbers(2)[0])
    return cast(counted, "int64", site.result_dtype)


def _filler(site: Site) -> float:
    return numpy_helper.to_array(site.setting("value")).item() if site.settings else 0


def _filler_bounds(site: Site, x: list[Interval]) -> Interval:
    return ANYTHING if math.isnan(value := _filler(site)) else Interval(value, value)


def _eye(site: Import) -> Expr:
    rows, columns = (op.arange(0, size, 1, "int64") for size in site.shape())
    diagonal = op.add(op.reshape(rows, (site.shape()[0], 1)), const(site.setting("k", 0), "int64"))
    return cast(op.equal(diagonal, columns), "bool", site.result_dtype)


def _for_any_size(r: Rewrite) -> list[str] | None:
    return by_definition(r) if r.model.mentions(r.node.input) else None


def _dropout(site: Import) -> Expr:
    """One that is in training draws random numbers, and never comes here."""
    if site.opset < 12 and site.wants(1):
        raise NotImplementedError("before opset 12, its mask is not defined outside training")
    return [site.operands[0], filled(site.shape(), 1, "bool")]


OPERATORS = [
    Operator(
        "Shape Size",
        Trait.MEASURES,
        bounds=_up_to_a_size,
        relax=lambda site: of_sizes(measured(site), "int64"),
        any_size=True,
    ),
    Operator(
        "Range",
        settings=(0, 1, 2),
        shape=_counted,
        bounds=lambda site, x: hull(x[:2]),
        relax=_range,
        any_size=True,
    ),
    Operator(
        "ConstantOfShape",
        Trait.MAY_BE_INFINITE | Trait.SPREADS,
        along=lambda site: dependence.broadcasting(site, 0),
        settings=(0,),
        extents=0,
        shape=lambda site: site.numbers(0),
        bounds=_filler_bounds,
        relax=lambda site: filled(site.result_shape, _filler(site), site.result_dtype),
        any_size=True,
    ),
    Operator("EyeLike", Trait.KEEPS_HALF, relax=_eye, any_size=True),
    Operator("AffineGrid", settings=(1,), extents=1, spelling=_for_any_size),
    Operator("Dropout", Trait.KEEPS_HALF, settings=(2,), relax=_dropout, any_size=True),
    Operator("Bernoulli RandomNormalLike RandomUniformLike", Trait.RANDOM | Trait.KEEPS_HALF),
    Operator("Multinomial RandomNormal RandomUniform", Trait.RANDOM),
]
