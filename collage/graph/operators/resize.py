"""`Resize` as one axis after another, from tables of sources and weights that are worked out here.

TVM's resizes only the trailing axes, and ignores the scales, `axes` and antialiasing. A table is
NumPy's where its length is fixed, and else a kernel's, by the same formulas and the same rounding.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from collage.graph.float_sizes import scaled
from collage.graph.operators import Operator, Shape, Trait
from collage.graph.operators.windows import fixed_weights
from collage.graph.relax import Expr, Import, counting, op
from collage.graph.site import Site
from collage.graph.sizes import Size, quotient, surely

_IN_RELAX = {"absolute": "abs", "bitwise_and": "logical_and"}
"""NumPy's functions that have another name there."""
_ROUNDINGS: dict[bytes, Callable[[Any], Any]] = {
    b"round_prefer_floor": lambda places: np.ceil(places - 0.5),
    b"round_prefer_ceil": lambda places: np.floor(places + 0.5),
    b"floor": np.floor,
    b"ceil": np.ceil,
}
_BY_SCALE_ALONE = (b"asymmetric", b"half_pixel", b"pytorch_half_pixel", b"tf_half_pixel_for_nn")
_TRIED_SIZE = 64


class _Computed(np.lib.mixins.NDArrayOperatorsMixin):
    """A vector that the kernel computes on each call."""

    def __init__(self, site: Import, value: Expr) -> None:
        self.site, self.value = site, value

    def __array_ufunc__(self, function: np.ufunc, method: str, *operands: Any) -> "_Computed":
        return self.apply(
            getattr(op, _IN_RELAX.get(function.__name__, function.__name__)), *operands
        )

    def apply(self, operator: Callable[..., Expr], *operands: Any) -> "_Computed":
        return _Computed(self.site, operator(*map(self._operand, operands)))

    def _operand(self, item: Any) -> Expr:
        # A number is a weight, since TVM turns division by a constant into multiplication.
        if isinstance(item, _Computed):
            return item.value
        return self.site.weight(np.array(item, np.float32).reshape(-1))


def _numbers(site: Import, count: Size) -> Any:
    """From 0 up to `count`."""
    if isinstance(count, int):
        return np.arange(count, dtype=np.float32)
    return _Computed(site, op.astype(counting(0, count), "float32"))


def _number(site: Import, size: Size) -> Any:
    if isinstance(size, int):
        return np.float32(size)
    return _Computed(site, op.astype(counting(size), "float32"))


def _where(condition: Any, yes: Any, no: Any) -> Any:
    if isinstance(condition, _Computed):
        return condition.apply(op.where, condition, yes, no)
    return np.where(condition, yes, no) if np.ndim(condition) else yes if condition else no


def _tensor(site: Import, vector: Any, dtype: str, axis: int | None = None) -> Expr:
    """With `axis`, in a shape that broadcasts against the result along it."""
    if not isinstance(vector, _Computed):
        table = vector.astype(dtype)
        return site.weight(table) if axis is None else site.along(axis, table)
    value = vector.value if dtype in ("float32", "bool") else op.astype(vector.value, dtype)
    ones = [] if axis is None else [1] * (len(site.result_shape) - axis - 1)
    return op.reshape(value, [site.result_shape[-1 - len(ones)], *ones]) if ones else value


@dataclass(frozen=True)
class _Axis:
    """In float32, as ONNX Runtime works, since a rounding decides which pixel is the nearest."""

    site: Import
    index: int
    size: Size
    count: Size
    scale: Any
    start: np.float32
    end: np.float32

    @property
    def varies(self) -> bool:
        return not isinstance(self.size, int) or not isinstance(self.count, int)

    @property
    def stays(self) -> bool:
        return bool(self.count == self.size and self.scale == 1)

    def places(self, mode: bytes) -> Any:
        """Where each of the result's elements lies in the input."""
        x, size = _numbers(self.site, self.count), _number(self.site, self.size)
        count, last = _number(self.site, self.count), size - 1
        centred, steps = (x + 0.5) / self.scale, np.maximum(count - 1, 1)
        match mode:
            case b"align_corners":
                return x * last / steps
            case b"asymmetric":
                return x / self.scale
            case b"half_pixel":
                return centred - 0.5
            case b"half_pixel_symmetric":
                return size / 2 * (1 - count / (self.scale * size)) + centred - 0.5
            case b"pytorch_half_pixel":
                return _where(count > 1, centred - 0.5, x)
            case b"tf_half_pixel_for_nn":
                return centred
            case b"tf_crop_and_resize":
                spread = self.start * last + x * (self.end - self.start) * last / steps
                return _where(count > 1, spread, x + 0.5 * (self.start + self.end) * last)
        raise NotImplementedError(f"it has no coordinate mode {mode.decode()!r}")

    def nearest(self, mode: bytes) -> Any:
        rounding = self.site.setting("nearest_mode", b"round_prefer_floor")
        if self.site.opset < 11:
            rounding = b"ceil" if self.scale < 1 else b"floor"
        return _ROUNDINGS[rounding](self.places(mode))

    def repeats(self, mode: bytes) -> int:
        """How often the nearest elements are each one in turn, or 0 if they are not."""
        if mode not in _BY_SCALE_ALONE or not isinstance(self.scale, np.float32):
            return 0
        if (times := int(self.scale)) != self.scale or self.count != self.size * times:
            return 0
        fixed = replace(self, size=_TRIED_SIZE, count=_TRIED_SIZE * times)
        return times * np.array_equal(fixed.nearest(mode), np.arange(_TRIED_SIZE * times) // times)


def _resize(site: Import) -> Expr:
    early, nearest = site.opset < 11, site.setting("mode", b"nearest") == b"nearest"
    if not nearest and "float" not in site.dtype():
        raise NotImplementedError("how interpolated whole numbers are rounded is not defined")
    default = b"asymmetric" if early else b"half_pixel"
    mode, result = site.setting("coordinate_transformation_mode", default), site.operands[0]
    crops, axes = mode == b"tf_crop_and_resize", _axes(site)
    if not crops:
        axes = [axis for axis in axes if not axis.stays]
    if any(axis.varies for axis in axes):
        _check_for_every_size(site, axes, mode)
        if not site.numbers(3):
            _resized(site)  # for what its formulas assume
    for axis in axes:
        places = axis.places(mode)
        if not axis.varies and np.array_equal(places, np.arange(int(axis.size))):
            continue
        if nearest and (times := axis.repeats(mode)):
            result = op.repeat(result, times, axis.index)
        elif nearest:
            result = _take(result, axis, axis.nearest(mode))
        elif site.setting("antialias") and not isinstance(axis.scale, np.float32):
            result = _smoothed(site, axis, places, result)
        else:
            terms = [
                op.multiply(
                    _take(result, axis, sources), _tensor(site, weights, site.dtype(), axis.index)
                )
                for sources, weights in _taps(site, axis, places)
            ]
            result = functools.reduce(op.add, terms)
        if crops:
            inside = (places >= 0) & (places <= _number(site, axis.size) - 1)
            inside = _tensor(site, inside, "bool", axis.index)
            result = op.where(inside, result, site.scalar(site.setting("extrapolation_value", 0)))
    return result


def _axes(site: Import) -> list[_Axis]:
    before, after, early = site.shape(), site.result_shape, site.opset < 11
    indices = [axis % len(before) for axis in site.setting("axes", range(len(before)))]
    scales: list[Any] = list(map(np.float32, site.numbers(1 if early else 2, "scales") or ()))
    if (policy := site.setting("keep_aspect_ratio_policy", b"stretch")) == b"stretch":
        scales = scales or [_ratio(site, after[i], before[i]) for i in indices]
    elif not scales:
        sizes = zip(indices, site.numbers(3, "sizes") or [], strict=True)
        scales = [np.float32(size) / int(before[i]) for i, size in sizes]
        scales = [min(scales) if policy == b"not_larger" else max(scales)] * len(scales)
    crops = site.setting("coordinate_transformation_mode") == b"tf_crop_and_resize"
    region = (crops and site.numbers(1, "roi")) or [0] * len(indices) + [1] * len(indices)
    return [
        _Axis(site, i, before[i], after[i], scale, np.float32(start), np.float32(end))
        for i, scale, start, end in zip(
            indices, scales, region, region[len(indices) :], strict=False
        )
    ]


def _ratio(site: Import, count: Size, size: Size) -> Any:
    if isinstance(times := quotient(count, size), int):
        return np.float32(times)
    if isinstance(times := quotient(size, count), int):
        return np.float32(1) / np.float32(times)
    return _number(site, count) / _number(site, size)


def _check_for_every_size(site: Import, axes: list[_Axis], mode: bytes) -> None:
    """ONNX Runtime copies whatever keeps its size, which these formulas do only at a scale of 1."""
    fixed = [axis for axis in axes if isinstance(axis.scale, np.float32)]
    if mode == b"tf_half_pixel_for_nn" and len(fixed) < len(axes):
        raise NotImplementedError("which elements it reads depends on the sizes in no one way")
    if any(axis.scale % 1 and axis.scale > 1 for axis in fixed) or mode == b"tf_crop_and_resize":
        if not any(surely(a.size + 1, a.count) or surely(a.count + 1, a.size) for a in axes):
            site.assume(
                1, sum((axis.count - axis.size) * (axis.count - axis.size) for axis in axes)
            )
    for axis in axes:
        if axis.count != axis.size * axis.repeats(mode) and not surely(1, axis.size):
            site.assume(axis.count, axis.count * axis.size)


def _weights(site: Import, axis: _Axis, sources: Any, x: Any) -> Any:
    """Of sources that are `x` away."""
    weights = np.maximum(1 - x, 0)
    if site.setting("mode") == b"cubic":
        a = site.setting("cubic_coeff_a", -0.75)
        near, far = ((a + 2) * x - (a + 3)) * x * x + 1, (((x - 5) * x + 8) * x - 4) * a
        weights = _where(x <= 1, near, _where(x < 2, far, 0))
    if site.setting("exclude_outside"):
        weights = _where((sources >= 0) & (sources < _number(site, axis.size)), weights, 0)
    return weights


def _radius(site: Import) -> int:
    return 2 if site.setting("mode") == b"cubic" else 1


def _taps(site: Import, axis: _Axis, places: Any) -> list[tuple[Any, Any]]:
    """The sources and the weights of each tap, for each of the result's elements."""
    narrowing = min(float(axis.scale), 1.0) if site.setting("antialias") else 1.0
    reach, taps = math.ceil(_radius(site) / narrowing), []
    for shift in range(1 - reach, 1 + reach):
        sources = np.floor(places) + shift
        taps.append((sources, _weights(site, axis, sources, np.abs(sources - places) * narrowing)))
    if narrowing == 1 and not site.setting("exclude_outside"):  # they add up to 1 already
        return taps
    total = functools.reduce(np.add, (weights for _, weights in taps))
    return [(sources, weights / _where(total != 0, total, 1)) for sources, weights in taps]


def _smoothed(site: Import, axis: _Axis, places: _Computed, value: Expr) -> Expr:
    """Antialiased at a scale that varies, and with it the count of taps."""
    site.require(isinstance(axis.count, int), "its count of taps has no formula")
    reach = _radius(site) * (axis.size // axis.count + 1)
    places = places.apply(lambda vector: op.reshape(vector, (axis.count, 1)), places)
    sources = np.floor(places) + (_numbers(site, 2 * reach) - _number(site, reach - 1))
    weights = _weights(site, axis, sources, np.abs(sources - places) * np.minimum(axis.scale, 1))
    weights = weights / weights.apply(lambda table: op.sum(table, 1, keepdims=True), weights)
    ones = [1] * (len(site.result_shape) - axis.index - 1)
    factors = op.astype(op.reshape(weights.value, [axis.count, 2 * reach, *ones]), site.dtype())
    return op.sum(op.multiply(_take(value, axis, sources), factors), axis.index + 1)


def _take(value: Expr, axis: _Axis, sources: Any) -> Expr:
    return op.take(value, _tensor(axis.site, sources, "int32"), axis.index, mode="clip")


def _resized(site: Site) -> Shape:
    if site.setting("keep_aspect_ratio_policy", b"stretch") != b"stretch":
        raise NotImplementedError("an unusual resize")
    shape = list(site.shape())
    axes = site.setting("axes", range(len(shape)))
    if not (sizes := site.numbers(3)):
        scales = site.numbers(max(min(len(site.node.input) - 1, 2), 1), "scales")
        sizes = [
            scaled(shape[i], scale, site.assume) for i, scale in zip(axes, scales, strict=True)
        ]
    for axis, size in zip(axes, sizes, strict=True):
        shape[axis] = size
    return shape


OPERATORS = [
    Operator(
        "Resize Upsample",
        Trait.ERRATIC | Trait.STAYS_FINITE,
        settings=(1, 2, 3),
        extents=3,
        shape=_resized,
        relax=_resize,
        any_size=fixed_weights,
    )
]
