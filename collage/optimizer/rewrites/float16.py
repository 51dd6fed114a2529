"""Computing a float16 model in float32, as ONNX Runtime does on a CPU.

Values are rounded only where the model casts them or gives them out. The fast kernels, which are
all for float32, can then take the rest. The model must be cleaned again.
"""

from collections.abc import Iterable

import numpy as np
import onnx
from onnx import TensorProto, helper

from collage.graph.model import Model, renamed, subgraphs
from collage.graph.operators import Trait, has, record
from collage.graph.site import Rewrite
from collage.optimizer.rewrites.rule import Rule

_PLAIN = ("float16", "float32", "int32", "int64", "bool")


class Float16(Rule):
    """It has no stage, since only a model that is for a CPU gets it."""

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self._wide: dict[str, str] = {}

    def matches(self, node: onnx.NodeProto) -> bool:
        if node.op_type == "Cast":
            return len(self._halves([*node.input, *node.output])) == 2
        if not self._halves(node.input) or has(node, Trait.KEEPS_HALF):
            return False
        specs = (self.model.spec(name) for name in (*node.input, *node.output) if name)
        if node.domain:  # only if Collage has its meaning. Its weights may be of any type.
            known = record(node).spelling or record(node).relax
            return bool(known) and all(spec.dtype != "unknown" for spec in specs)
        return not any(subgraphs(node)) and all(spec.dtype in _PLAIN for spec in specs)

    def rewrite(self, r: Rewrite) -> None:
        if r.node.op_type == "Cast":  # exporters write these freely, and they ask for no rounding
            return r.replace(r.input(0))
        model, wide, before = r.model, self._wide, []
        for name in dict.fromkeys(self._halves(r.node.input)):
            if name not in wide:
                wide[name] = model.fresh(f"{name}/float32")
                if name in model.constants:
                    model.constants[wide[name]] = model.constants[name].astype(np.float32)
                else:
                    before.append(self._cast(name, wide[name], TensorProto.FLOAT))
        results = {name: model.fresh(f"{name}/float32") for name in self._halves(r.node.output)}
        wide |= results
        after = [self._cast(own, name, TensorProto.FLOAT16) for name, own in results.items()]
        return model.replace(r.node, *before, renamed(r.node, wide), *after)

    def _halves(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if name and self.model.spec(name).dtype == "float16"]

    def _cast(self, source: str, result: str, to: int) -> onnx.NodeProto:
        return helper.make_node(
            "Cast", [source], [result], self.model.fresh(f"{result}/Cast"), to=to
        )
