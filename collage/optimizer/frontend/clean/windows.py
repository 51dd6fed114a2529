"""Convolutions and pools whose padding follows from sizes that vary, with constant padding.

`ceil_mode` is more padding at the end. `auto_pad` is constant where the sizes' step allows, and
otherwise a `Pad` of its own.
"""

import math
from typing import Any

import onnx

from collage.graph.model import Model
from collage.graph.sizes import Dim, bounds
from collage.optimizer.frontend.clean.rewrite import Rewrite

_WINDOWS = ("AveragePool", "Conv", "MaxPool")


def plainly_padded(
    node: onnx.NodeProto, model: Model, names: set[str]
) -> list[onnx.NodeProto] | None:
    """The nodes that replace `node`, or None."""
    if node.domain or node.op_type not in _WINDOWS or len(node.output) > 1:
        return None
    specs, to = [model.spec(name) for name in node.input[:2]], Rewrite(node, model, names)
    if any(s.opaque for s in specs) or not any(isinstance(n, Dim) for n in specs[0].dims[2:]):
        return None
    kernel = to.settings.get("kernel_shape") or specs[-1].dims[2:]
    ones, mode = [1] * len(kernel), to.settings.get("auto_pad", b"NOTSET")
    strides, dilations = (to.settings.get(name, ones) for name in ("strides", "dilations"))
    reaches = [(size - 1) * gap for size, gap in zip(kernel, dilations, strict=True)]
    if mode.startswith(b"SAME") and not to.settings.get("ceil_mode") and dilations == ones:
        axes = zip(specs[0].dims[2:], reaches, strides, strict=True)
        return _same(to, [reach - (size - 1) % stride for size, reach, stride in axes], reaches)
    if to.settings.get("ceil_mode") and mode == b"NOTSET" and dilations == ones:
        return _rounded_up(to, reaches, strides)
    return None


def _rounded_up(to: Rewrite, reaches: list[int], strides: list[int]) -> list[onnx.NodeProto]:
    rank = len(reaches)
    pads = to.settings.get("pads", [0] * 2 * rank)
    before, after = pads[:rank], pads[rank:]
    # A window that would start in the padding at the end is dropped.
    ends = [min(p + s - 1, reach) for p, s, reach in zip(after, strides, reaches, strict=True)]
    if not to.settings.pop("count_include_pad", 0) or not any(pads):
        return _window(to, to.node.input[0], before + ends)
    extra = [end - own for end, own in zip(ends, after, strict=True)]
    return _window(to, _padded(to, before, after), [0] * rank + extra)


def _same(to: Rewrite, totals: list[Any], reaches: list[int]) -> list[onnx.NodeProto] | None:
    if any(bounds(total)[0] < (0 if bounds(total)[1] > 0 else -1) for total in totals):
        return None  # runtimes disagree on a stride that is longer than the kernel
    totals = [total if bounds(total)[1] > 0 else 0 for total in totals]
    lower = to.settings["auto_pad"] == b"SAME_LOWER"
    before = [(total + lower) // 2 for total in totals]
    after = [total - first for total, first in zip(totals, before, strict=True)]
    if all(low == high for low, high in map(bounds, before)):
        first = [int(bounds(size)[0]) for size in before]
        # With all of the kernel's reach as padding there are as many windows, and the same ones.
        last = [
            size if isinstance(size, int) else reach - start
            for size, reach, start in zip(after, reaches, first, strict=True)
        ]
        return _window(to, to.node.input[0], first + last)
    skips_padding = to.node.op_type == "AveragePool" and not to.settings.get("count_include_pad")
    if to.opset < 11 or skips_padding or "float" not in to.model.spec(to.node.input[0]).dtype:
        return None
    return _window(to, _padded(to, before, after), [0] * 2 * len(totals))


def _padded(to: Rewrite, before: list[Any], after: list[Any]) -> str:
    x, pads = to.node.input[0], [0, 0, *before, 0, 0, *after]
    if to.opset < 11:
        return to.op("Pad", x, pads=pads)
    filler = -math.inf if to.node.op_type == "MaxPool" else 0
    return to.op("Pad", x, to.sizes(pads), to.constant(filler, to.model.spec(x).dtype))


def _window(to: Rewrite, x: str, pads: list[int]) -> list[onnx.NodeProto]:
    settings = {k: v for k, v in to.settings.items() if k not in ("auto_pad", "ceil_mode")}
    settings["pads"] = pads
    return to.giving(to.op(to.node.op_type, x, *to.node.input[1:], **settings))
