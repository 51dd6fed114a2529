"""Convolutions and pools."""

from typing import Any

from collage.graph.graph import Expr, shape_of
from collage.optimizer.frontend.converters.site import Converter, Site, op


def _window(site: Site, kernel: tuple[int, ...], transposed: bool = False) -> dict[str, Any]:
    """Strides, dilation, and padding with `auto_pad` worked out."""
    rank = len(kernel)
    strides, dilation = site.setting("strides", [1] * rank), site.setting("dilations", [1] * rank)
    pads, mode = site.setting("pads", [0] * 2 * rank), site.setting("auto_pad", b"NOTSET")
    extra = site.setting("output_padding", [0] * rank)
    if mode.startswith(b"SAME") or site.setting("output_shape"):
        large, small = site.shape[2:], site.result_shape[2:]
        if transposed:
            large, small = small, large
        totals = [
            (small[i] - 1) * strides[i] + (kernel[i] - 1) * dilation[i] + 1 + extra[i] - large[i]
            for i in range(rank)
        ]
        extra = [given - min(total, 0) for given, total in zip(extra, totals, strict=True)]
        totals = [max(total, 0) for total in totals]
        before = [total // 2 if mode == b"SAME_UPPER" else total - total // 2 for total in totals]
        pads = before + [total - first for total, first in zip(totals, before, strict=True)]
    window = {"strides": strides, "dilation": dilation, "padding": pads}
    return window | {"output_padding": extra} if transposed else window


def convolved(site: Site, x: Expr, weight: Expr, kernel: tuple[int, ...]) -> Expr:
    transposed = site.node.op_type == "ConvTranspose"
    settings = _window(site, kernel, transposed) | {"groups": site.setting("group", 1)}
    name = f"conv{len(kernel)}d{'_transpose' if transposed else ''}"
    return getattr(op.nn, name)(x, weight, **settings)


def _conv(site: Site) -> Expr:
    result = convolved(site, site.inputs[0], site.inputs[1], shape_of(site.inputs[1])[2:])
    return result if site.input(2) is None else op.add(result, site.per_channel(site.inputs[2]))


def _pool(site: Site) -> Expr:
    if site.wants(1):
        raise NotImplementedError("its pools do not give the indices")
    kernel = site.setting("kernel_shape")
    settings = _window(site, kernel) | {"ceil_mode": bool(site.setting("ceil_mode", 0))}
    if site.node.op_type == "MaxPool":
        return getattr(op.nn, f"max_pool{len(kernel)}d")(site.inputs[0], kernel, **settings)
    settings["count_include_pad"] = bool(site.setting("count_include_pad", 0))
    return getattr(op.nn, f"avg_pool{len(kernel)}d")(site.inputs[0], kernel, **settings)


def _global_average(site: Site) -> Expr:
    return op.mean(site.inputs[0], list(range(2, len(site.result_shape))), keepdims=True)


CONVERTERS: dict[str, Converter] = {
    "AveragePool": _pool,
    "Conv": _conv,
    "ConvTranspose": _conv,
    "GlobalAveragePool": _global_average,
    "MaxPool": _pool,
}
