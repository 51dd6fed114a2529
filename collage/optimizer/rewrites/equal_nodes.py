"""A node that repeats another, such as an activation that two branches each apply to one value."""

import onnx

from collage.graph.model import Model
from collage.graph.operators import Trait, has
from collage.graph.randomness import is_random
from collage.graph.site import Rewrite
from collage.optimizer.rewrites.rule import Rule, Stage


class EqualNodes(Rule):
    stage = Stage.MERGE

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self._first: dict[object, onnx.NodeProto] = {}

    def matches(self, node: onnx.NodeProto) -> bool:
        return not node.domain and not has(node, Trait.PAIRED)

    def operand(self, name: str) -> object:
        """Equal for inputs that are known to have the same elements."""
        return name

    def rewrite(self, r: Rewrite) -> None:
        node, model = r.node, r.model
        r.require(not is_random(node, model) and not model.finds(node))
        settings = sorted(attribute.SerializeToString() for attribute in node.attribute)
        operands = tuple(map(self.operand, node.input))
        key = (node.op_type, operands, tuple(map(bool, node.output)), *settings)
        r.require((twin := self._first.setdefault(key, node)) is not node, "it is the first")
        r.require(not any(map(model.is_fixed, node.output)), "its result must keep its name")
        for name, other in zip(node.output, twin.output, strict=True):
            model.redirect(name, other)
        model.replace(node)
