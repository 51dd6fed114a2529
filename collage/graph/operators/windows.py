"""Convolutions and pools."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from collage.graph import dependence
from collage.graph.intervals import Interval
from collage.graph.operators import Operator, Requirement, Shape, Trait, fused, has, record
from collage.graph.operators.activations import activated
from collage.graph.operators.reductions import among_terms, axis_sizes, never_empty
from collage.graph.relax import Expr, Import, op, te, tirx
from collage.graph.site import Rewrite, Site
from collage.graph.sizes import Dim, Size, surely

_MOST_UNROLLED = 64  # taps


class Window:
    """The attributes of a convolution or a pool, with their defaults."""

    def __init__(self, site: Site, kernel: Sequence[int] = ()) -> None:
        at = record(site.node).weights
        self.filters = site.shape(at) if at else ()
        self.kernel = kernel or site.setting("kernel_shape") or self.filters[2:]
        self.rank = rank = len(self.kernel)
        self.strides, self.dilations = (
            site.setting(n, [1] * rank) for n in ("strides", "dilations")
        )
        self.reaches = [(n - 1) * gap for n, gap in zip(self.kernel, self.dilations, strict=True)]
        self.pads = site.setting("pads", [0] * 2 * rank)
        self.extra = site.setting("output_padding", [0] * rank)
        self.mode = site.setting("auto_pad", b"NOTSET")
        self.same, self.transposed = self.mode.startswith(b"SAME"), has(site.node, Trait.TRANSPOSED)


def _shape(site: Site) -> Shape:
    (batch, channels, *sizes), own = site.shape(), Window(site)
    site.require(not (site.setting("output_shape") or site.setting("ceil_mode")))
    if own.filters:
        channels = own.filters[1] * site.setting("group", 1) if own.transposed else own.filters[0]
    for i, (size, stride) in enumerate(zip(sizes, own.strides, strict=True)):
        span = own.reaches[i] + 1 - own.pads[i] - own.pads[own.rank + i]
        if own.transposed:
            sizes[i] = size * stride if own.same else (size - 1) * stride + span + own.extra[i]
        else:
            sizes[i] = (size - (1 if own.same else span)) // stride + 1
    return [batch, channels, *sizes]


def _some_window(site: Site) -> Iterator[Requirement]:
    sizes, own = (site.model.spec(site.node.output[0]).shape or ())[2:], Window(site)
    yield from ((np.less, 0, n) for n in sizes if isinstance(n, Dim) and not surely(1, n))
    if own.filters:
        channels = own.filters[0] if own.transposed else own.filters[1] * site.setting("group", 1)
        yield np.equal, site.shape()[1], channels


def _in_relax(site: Site, own: Window) -> dict[str, Any]:
    """Strides, dilation, and padding with `auto_pad` worked out."""
    pads, extra = own.pads, own.extra
    if own.same or site.setting("output_shape"):
        large, small = (site.shape()[2:], site.result_shape[2:])[:: -1 if own.transposed else 1]
        totals = [
            (small[i] - 1) * own.strides[i] + own.reaches[i] + 1 + extra[i] - large[i]
            for i in range(own.rank)
        ]
        extra = [given - min(total, 0) for given, total in zip(extra, totals, strict=True)]
        totals = [max(total, 0) for total in totals]
        before = [(total + (own.mode != b"SAME_UPPER")) // 2 for total in totals]
        pads = before + [total - first for total, first in zip(totals, before, strict=True)]
    window = {"strides": own.strides, "dilation": own.dilations, "padding": pads}
    return window | {"output_padding": extra} if own.transposed else window


def convolved(site: Import, x: Expr, weight: Expr) -> Expr:
    own = Window(site)
    function = getattr(op.nn, f"conv{own.rank}d{'_transpose' * own.transposed}")
    return function(x, weight, groups=site.setting("group", 1), **_in_relax(site, own))


def _conv(site: Import) -> Expr:
    result = convolved(site, *site.operands[:2])
    return op.add(result, site.per_channel(site.operands[2])) if site.input(2) else result


def _work(site: Site, results: Size) -> Size:
    own = Window(site)
    return 2 * (math.prod(site.shape()) if own.transposed else results) * math.prod(own.filters[1:])


def fixed_weights(site: Site) -> bool:
    return not any(site.model.spec(name).symbolic for name in site.node.input[1:] if name)


def fixed_channels(site: Site) -> bool:
    return fixed_weights(site) and not any(isinstance(size, Dim) for size in site.shape()[1:2])


def convolution(name: str, traits: Trait, weights: int, **facets: Any) -> Operator:
    facets |= {"weights": weights, "work": _work, "any_size": fixed_channels}
    return _window(name, traits | Trait.CONVOLUTION, **facets)


def _fused_conv(r: Rewrite) -> list[str]:
    own = {name: value for name, value in r.settings.items() if not name.startswith("activation")}
    result = r.sum(r.op("Conv", *filter(None, r.node.input[:3]), **own), r.input(3))
    return activated(r, result, r.setting("activation_params", []))


def _pool(site: Import) -> Expr:
    own, kind = Window(site), "max" if has(site.node, Trait.PICKS) else "avg"
    settings: dict[str, Any] = _in_relax(site, own) | {
        "ceil_mode": bool(site.setting("ceil_mode", 0))
    }
    if kind == "avg":
        settings["count_include_pad"] = bool(site.setting("count_include_pad", 0))
    result = getattr(op.nn, f"{kind}_pool{own.rank}d")(site.operands[0], own.kernel, **settings)
    return (
        [result, _peak_places(site, own, settings["padding"], result)] if site.wants(1) else result
    )


def _peak_places(site: Import, own: Window, pads: Sequence[int], peaks: Expr) -> Expr:
    """Where in the whole input each window first has its peak."""
    site.require(math.prod(own.kernel) <= _MOST_UNROLLED, "its window is large")
    order = range(own.rank)[:: -1 if site.setting("storage_order") else 1]

    def element(at: Sequence[Expr], x: Expr, peak: Expr) -> Expr:
        found, (batch, channel, *window), sizes = None, at, x.shape[2:]
        for tap in reversed(list(np.ndindex(*own.kernel))):
            axes = zip(window, own.strides, tap, own.dilations, pads, strict=False)
            pixel = [n * step + k * gap - pad for n, step, k, gap, pad in axes]
            near = [
                tirx.max(tirx.min(n, size - 1), 0) for n, size in zip(pixel, sizes, strict=True)
            ]
            place = batch * x.shape[1] + channel
            for axis in order:
                place = place * sizes[axis] + near[axis]
            tests = (a == b for a, b in zip(pixel, near, strict=True))
            hit = tirx.all(x(batch, channel, *near) == peak(*at), *tests)
            found = place if found is None else tirx.Select(hit, place, found)
        return tirx.Cast("int64", found)

    return site.compute(element, site.operands[0], peaks)


def _pool_types(site: Site) -> list[tuple[str, Shape]]:
    site.require(site.wants(1) and site.model.mentions(site.node.input))
    return [(dtype, _shape(site)) for dtype in (site.dtype(), "int64")]


def _folded(site: Import) -> Expr:
    """A `Col2Im`: each pixel adds up what the windows that cover it have for it."""
    sizes, own = site.numbers(1), Window(site, site.numbers(2))
    axes = list(zip(own.kernel, own.strides, own.dilations, own.pads, own.reaches, strict=False))
    spans = zip(sizes, axes, own.pads[own.rank :], strict=True)
    counts = [(n + a + b - reach - 1) // step + 1 for n, (_, step, _, a, reach), b in spans]
    columns = site.fitted(0, [*site.shape()[:2], math.prod(counts)])

    def element(at: Sequence[Expr], x: Expr, *windows: Expr) -> Expr:
        (batch, row, *pixel), column, tests, backs = at, 0, [], []
        for place, count, (taps, step, gap, pad, reach) in zip(pixel, windows, axes, strict=True):
            backs.append(te.reduce_axis((0, tirx.const(reach // step + 1, "int64")), "back"))
            window = (place + pad) // step - backs[-1]
            shift = place + pad - window * step
            tests += [window >= 0, window < count, shift % gap == 0, shift <= reach]
            row, column = row * taps + shift // gap, column * count + window
        zero = tirx.const(0, x.dtype)
        return te.sum(tirx.if_then_else(tirx.all(*tests), x(batch, row, column), zero), backs)

    return site.compute(element, columns, sizes=counts)


def _folded_shape(site: Site) -> Shape:
    return [site.shape()[0], site.shape()[1] // math.prod(site.numbers(2)), *site.numbers(1)]


def _peak_bounds(site: Site, x: list[Interval]) -> list[Interval | None]:
    return [among_terms(site, x), Interval(0, math.prod(axis.high for axis in axis_sizes(site)))]


def _global_average(site: Import) -> Expr:
    return op.mean(site.operands[0], list(range(2, len(site.result_shape))), keepdims=True)


def _by_batch(site: Site) -> dependence.Along:
    site.require(not site.wants(1), "its indices count through the batch")
    return dependence.by_batch(site)


def _window(name: str, traits: Trait, **facets: Any) -> Operator:
    return Operator(
        name, traits | Trait.WINDOW, shape=_shape, requires=_some_window, along=_by_batch, **facets
    )


_PRODUCT = Trait.PRODUCT | Trait.ALL_DATA

OPERATORS = [
    convolution("Conv", _PRODUCT, 1, relax=_conv),
    convolution("ConvTranspose", _PRODUCT | Trait.TRANSPOSED, 1, relax=_conv),
    fused("com.microsoft.FusedConv", _fused_conv),
    _window("AveragePool", Trait.STAYS_FINITE, relax=_pool, any_size=True),
    _window(
        "MaxPool", Trait.PICKS, types=_pool_types, bounds=_peak_bounds, relax=_pool, any_size=True
    ),
    Operator("LpPool", Trait.WINDOW),
    Operator(
        "Col2Im", settings=(1, 2), extents=1, shape=_folded_shape, relax=_folded, any_size=True
    ),
    Operator(
        "GlobalAveragePool",
        Trait.SUM | Trait.STAYS_FINITE,
        along=_by_batch,
        relax=_global_average,
        any_size=never_empty,
    ),
    Operator(
        "GlobalMaxPool", Trait.PICKS, along=_by_batch, bounds=among_terms, any_size=never_empty
    ),
]
