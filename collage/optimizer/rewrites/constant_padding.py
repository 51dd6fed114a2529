"""Convolutions and pools whose padding follows from sizes that vary, with constant padding.

`ceil_mode` is more padding at the end. `auto_pad` is constant where the sizes' step allows, and
otherwise a `Pad` of its own.
"""

import math
from collections.abc import Sequence

from collage.graph.operators.windows import Window
from collage.graph.site import Rewrite
from collage.graph.sizes import Dim, Size, bounds
from collage.optimizer.rewrites.rule import Rule, Stage


class ConstantPadding(Rule):
    stage, pattern = Stage.SPELL, "AveragePool Conv MaxPool"

    def rewrite(self, r: Rewrite) -> None:
        r.require(any(isinstance(size, Dim) for size in r.shape()[2:]), "its sizes are fixed")
        own, rounds_up = Window(r), r.settings.pop("ceil_mode", 0)
        r.require(len(r.node.output) == 1 and set(own.dilations) == {1})
        r.require(own.mode == b"NOTSET" if rounds_up else own.same, "its padding is constant")
        x, r.settings["pads"] = _rounded_up(r, own) if rounds_up else _same(r, own)
        r.settings.pop("auto_pad", None)
        r.replace(r.op(r.node.op_type, x, *r.node.input[1:], **r.settings))


def _rounded_up(r: Rewrite, own: Window) -> tuple[str, list[int]]:
    before, after = own.pads[: own.rank], own.pads[own.rank :]
    # A window that would start in the padding at the end is dropped.
    axes = zip(after, own.strides, own.reaches, strict=True)
    ends = [min(pad + stride - 1, reach) for pad, stride, reach in axes]
    if not r.settings.pop("count_include_pad", 0) or not any(own.pads):
        return r.input(0), before + ends
    extra = [end - pad for end, pad in zip(ends, after, strict=True)]
    return _padded(r, before, after), [0] * own.rank + extra


def _same(r: Rewrite, own: Window) -> tuple[str, list[int]]:
    axes = zip(r.shape()[2:], own.reaches, own.strides, strict=True)
    totals = [reach - (size - 1) % stride for size, reach, stride in axes]
    agreed = all(least >= (0 if most > 0 else -1) for least, most in map(bounds, totals))
    r.require(agreed, "runtimes disagree on a stride that is longer than the kernel")
    totals = [total if bounds(total)[1] > 0 else 0 for total in totals]
    before = [(total + (own.mode == b"SAME_LOWER")) // 2 for total in totals]
    after = [total - first for total, first in zip(totals, before, strict=True)]
    if all(low == high for low, high in map(bounds, before)):
        first = [int(bounds(size)[0]) for size in before]
        # With all of the kernel's reach as padding there are as many windows, and the same ones.
        ends = zip(after, own.reaches, first, strict=True)
        return r.input(0), first + [
            n if isinstance(n, int) else reach - at for n, reach, at in ends
        ]
    skips_padding = r.node.op_type == "AveragePool" and not r.setting("count_include_pad")
    r.require(r.opset >= 11 and not skips_padding and "float" in r.dtype())
    return _padded(r, before, after), [0] * 2 * own.rank


def _padded(r: Rewrite, before: Sequence[Size], after: Sequence[Size]) -> str:
    x, pads = r.input(0), [0, 0, *before, 0, 0, *after]
    if r.opset < 11:
        return r.op("Pad", x, pads=pads)
    filler = -math.inf if r.node.op_type == "MaxPool" else 0
    return r.op("Pad", x, r.sizes(pads), r.constant(filler, r.dtype()))
