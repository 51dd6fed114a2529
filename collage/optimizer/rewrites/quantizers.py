"""Moving `QuantizeLinear` and `DequantizeLinear` next to the operator that they belong to.

Each reader gets its own `DequantizeLinear`, just before it, so that the two can fuse. Quantizers
put those of all the weights first, which would make the graph very wide.
"""

import onnx

from collage.graph.model import renamed
from collage.graph.operators import Trait, has, operator
from collage.graph.site import Rewrite
from collage.optimizer.rewrites.rule import Rule, Stage


class Quantizers(Rule):
    stage, pattern = Stage.MERGE, "QuantizeLinear"

    def apply(self) -> None:
        model, placed = self.model, set[str]()
        dequantizers = (node for node in model.nodes if operator(node) == "DequantizeLinear")
        movable = {n.output[0]: n for n in dequantizers if not model.is_fixed(n.output[0])}

        def feed(node: onnx.NodeProto) -> None:
            for name in [name for name in dict.fromkeys(node.input) if name in movable]:
                own = renamed(movable[name], {})
                if name in placed:
                    own.name, own.output[0] = model.fresh(own.name), model.fresh(name)
                    model.types[own.output[0]] = model.types.get(name, onnx.TypeProto())
                    model.redirect(name, own.output[0], node)
                placed.add(name)
                model.replace(node, own, node)
                feed(own)

        if movable:
            super().apply()
        for node in movable.values():
            model.replace(node)
        for node in list(model.nodes):
            feed(node)

    def rewrite(self, r: Rewrite) -> None:
        maker, terms = r.model.producer(r.input(0)), set(filter(None, r.node.input[1:]))
        if maker is None or has(maker, Trait.PAIRED) or not terms <= r.model.constants.keys():
            raise NotImplementedError("it cannot follow the node whose result it rounds")
        r.model.replace(r.node)
        r.model.replace(maker, maker, r.node)
