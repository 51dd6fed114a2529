"""Convolutions and pools."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from collage.graph import dependence
from collage.graph.intervals import Interval
from collage.graph.operators import Operator, Requirement, Shape, Trait, fused, has, record
from collage.graph.operators.activations import activated
from collage.graph.operators.reductions import among_terms, axis_sizes, never_empty
from collage.graph.relax import Expr, Import, op
from collage.graph.site import Rewrite, Site
from collage.graph.sizes import Dim, Size, surely


class Window:
    """The attributes of a convolution or a pool, with their defaults."""

    def __init__(self, site: Site) -> None:
        at = record(site.node).weights
        self.filters = site.shape(at) if at else ()
        self.kernel = site.setting("kernel_shape") or self.filters[2:]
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
            sizes[i] = None if own.same else (size - 1) * stride + span + own.extra[i]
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
    site.require(not site.wants(1), "its pools do not give the indices")
    own, kind = Window(site), "max" if has(site.node, Trait.PICKS) else "avg"
    settings = _in_relax(site, own) | {"ceil_mode": bool(site.setting("ceil_mode", 0))}
    if kind == "avg":
        settings["count_include_pad"] = bool(site.setting("count_include_pad", 0))
    return getattr(op.nn, f"{kind}_pool{own.rank}d")(site.operands[0], own.kernel, **settings)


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
    _window("MaxPool", Trait.PICKS, bounds=_peak_bounds, relax=_pool, any_size=True),
    Operator("LpPool", Trait.WINDOW),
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
