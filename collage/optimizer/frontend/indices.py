"""Which values index which tables. TVM's kernels check no bounds, so Collage does."""

import math
from typing import Any

import onnx

from collage.graph import sizes
from collage.graph.graph import Guard
from collage.graph.model import Model, attributes
from collage.runtime.format.archive import IndexLimit

_BY_AXIS = {"Gather", "GatherElements", "Scatter", "ScatterElements"}
_BY_COORDINATES = {"GatherND", "ScatterND"}
_KEEP_ALL = {
    "Expand",
    "Flatten",
    "Identity",
    "Reshape",
    "Squeeze",
    "Tile",
    "Transpose",
    "Unsqueeze",
}
_KEEP_SOME = {"Cast", "Concat", "Gather", "Slice", "Split", "Where"}


class Indices:
    def __init__(self, model: Model) -> None:
        self._model = model
        self._producers = {name: node for node in model.nodes for name in node.output}
        self.limits: dict[str, IndexLimit] = {}
        """Inputs that are indices throughout, checked before a call."""
        self.hints: dict[str, int] = {}
        """For inputs that are indices at least in part, a bound for generated data."""
        self.guards: dict[str, Guard] = {}
        """By node name, indices that are computed, and so are checked during a call."""
        for node in model.nodes:
            if not node.domain and (bounds := index_bounds(node, model)):
                if model.known(node.input[1]) is None:
                    self._record(node, bounds)

    def _record(self, node: onnx.NodeProto, bounds: tuple[Any, ...]) -> None:
        size = int(min(sizes.bounds(bound)[0] for bound in bounds))
        name, whole = self._trace(node.input[1])
        if name in self._model.inputs:
            self.hints[name] = min(size, self.hints.get(name, size))
            if whole and set(bounds) == {size}:
                if name not in self.limits or size < self.limits[name].size:
                    self.limits[name] = IndexLimit(size, node.name)
                return
        values = [node.input[1]]
        while len(bounds) == 1 and (maker := self._producers.get(values[-1])):
            if maker.op_type != "Expand" or not self._model.spec(values[-1]).nbytes:
                break
            values.append(maker.input[0])
        self.guards[node.name] = Guard(tuple(values), bounds)

    def _trace(self, name: str) -> tuple[str, bool]:
        """The value that `name` is a rearrangement of, and whether it has all of its elements."""
        whole = self._model.spec(name).nbytes > 0
        while (node := self._producers.get(name)) and node.op_type in _KEEP_ALL | _KEEP_SOME:
            name = node.input[-1 if node.op_type == "Where" else 0]
            widens = node.op_type == "Cast" and self._model.spec(name).dtype in ("int32", "int64")
            widens = widens and self._model.spec(node.output[0]).dtype == "int64"
            whole = whole and (widens or node.op_type in _KEEP_ALL)
        return name, whole


def index_bounds(node: onnx.NodeProto, model: Model) -> tuple[Any, ...]:
    """The sizes of the axes that the node's second input indexes. Empty if none, or unknown."""
    if node.op_type == "MaxUnpool" and not (result := model.spec(node.output[0])).opaque:
        return (math.prod(result.dims),)
    if node.op_type not in _BY_AXIS | _BY_COORDINATES:
        return ()
    table, index = model.spec(node.input[0]).shape, model.spec(node.input[1]).shape
    settings = attributes(node)
    if not table:
        return ()
    if node.op_type in _BY_AXIS:
        found = table[settings.get("axis", 0) % len(table) :][:1]
    elif index and isinstance(index[-1], int):
        found = table[settings.get("batch_dims", 0) :][: index[-1]]
    else:
        return ()
    return () if any(isinstance(size, str) for size in found) else tuple(found)
