"""Which values index which tables. TVM's kernels check no bounds, so Collage does."""

import contextlib

import onnx

from collage.graph import sizes
from collage.graph.graph import Guard
from collage.graph.model import Model
from collage.graph.operators import Trait, has, operator, record
from collage.graph.site import UNKNOWN, Site
from collage.runtime.format.archive import IndexLimit


class Indices:
    def __init__(self, model: Model, called: bool = True) -> None:
        """A subgraph is not `called`, so nothing checks its inputs beforehand."""
        self._model, self._called = model, called
        self.limits: dict[str, IndexLimit] = {}
        """Inputs that are indices throughout, checked before a call."""
        self.hints: dict[str, int] = {}
        """For inputs that are indices at least in part, a bound for generated data."""
        self.guards: dict[str, Guard] = {}
        """By node name, indices that are computed, and so are checked during a call."""
        for node in model.nodes:
            if (table := record(node).table) and model.known(node.input[1]) is None:
                with contextlib.suppress(*UNKNOWN):
                    axes = table(Site(node, model))
                    bounds = tuple(size for size in axes if not isinstance(size, str))
                    if len(bounds) == len(axes) > 0:
                        self._record(node, bounds)

    def _record(self, node: onnx.NodeProto, bounds: tuple[sizes.Size, ...]) -> None:
        size = int(min(sizes.bounds(bound)[0] for bound in bounds))
        name, whole = self._trace(node.input[1])
        if self._called and name in self._model.inputs:
            self.hints[name] = min(size, self.hints.get(name, size))
            if whole and set(bounds) == {size}:
                if name not in self.limits or size < self.limits[name].size:
                    self.limits[name] = IndexLimit(size, node.name)
                return
        values = [node.input[1]]
        while len(bounds) == 1 and (maker := self._model.producer(values[-1])):
            if maker.op_type != "Expand" or not self._model.spec(values[-1]).nbytes:
                break
            values.append(maker.input[0])
        self.guards[node.name] = Guard(tuple(values), bounds)

    def _trace(self, name: str) -> tuple[str, bool]:
        """The value that `name` is a rearrangement of, and whether it has all of its elements."""
        whole = self._model.spec(name).nbytes > 0
        while node := self._model.producer(name):
            if not has(node, Trait.MOVES) and operator(node) not in ("Cast", "Where"):
                break
            name = node.input[-1 if node.op_type == "Where" else 0]
            dtypes = [self._model.spec(each).dtype for each in (name, node.output[0])]
            widens = node.op_type == "Cast" and dtypes in (["int32", "int64"], ["int64"] * 2)
            whole = whole and (widens or has(node, Trait.KEEPS_ALL))
        return name, whole
