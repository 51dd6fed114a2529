"""An engine's optimization profile, from the model's ranges.

TensorRT builds for three whole calls, each of which must be valid: here, every range at its
bottom, at its most typical size, and at its top.
"""

import math
from collections.abc import Sequence
from typing import Any

import onnx
from onnx import helper

from collage.graph import sizes
from collage.graph.group import Group
from collage.runtime.externals.region import size_name
from collage.runtime.externals.tensorrt import Profile, carrier_name
from collage.runtime.spec import TensorSpec


def of(group: Group, fed: Sequence[str]) -> Profile:
    specs = map(group.graph.model.spec, group.inputs)
    shapes = {spec.name: spec.dims for spec in specs if spec.symbolic}
    shapes |= {carrier_name(s.name): (s.dim,) for s in group.symbols if s.name in fed}
    return {name: list(zip(*map(_span, shape), strict=True)) for name, shape in shapes.items()}


def refusal(spec: TensorSpec) -> str | None:
    """Why no profile holds a value at every size, or None."""
    for size in spec.dims:
        if any(symbol.high == math.inf for symbol in sizes.symbols_in([size])):
            return f"its profile needs a range for {size}, which is found at run time"
        least, _, most = _span(size)
        if (least, most) != sizes.bounds(size):
            return f"its profile needs sizes that grow with the ranges, and {size} may not"
        if least < 0:
            return f"{size} is negative at the bottom of the ranges, for which it must build too"
    return None


def carry_sizes(model: onnx.ModelProto) -> None:
    """Take each size that the model is fed as a value from the length of an input instead."""
    graph, prefix = model.graph, size_name("")
    for value in graph.input:
        if value.name.startswith(prefix):
            symbol = value.name.removeprefix(prefix)
            name, length = carrier_name(symbol), f"collage:{symbol}"
            graph.node.insert(0, helper.make_node("Shape", [name], [value.name]))
            value.CopyFrom(helper.make_tensor_value_info(name, onnx.TensorProto.INT32, [length]))


def _span(size: Any) -> tuple[int, int, int]:
    if not isinstance(size, sizes.Dim):
        return size, size, size
    least = size.fold(lambda symbol: symbol.low)
    most = size.fold(lambda symbol: int(symbol.high))
    return least, size.typical, most
