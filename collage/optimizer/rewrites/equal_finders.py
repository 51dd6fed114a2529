"""Equal nodes that find a size, as one, before each is given a symbol of its own.

So are those on the way to them, which work on integers and booleans.
"""

import onnx

from collage.optimizer.rewrites.equal_nodes import EqualNodes
from collage.optimizer.rewrites.rule import Stage


class EqualFinders(EqualNodes):
    stage = Stage.FOLD

    def matches(self, node: onnx.NodeProto) -> bool:
        model, whole = self.model, ("bool", "int64")
        computed = any(model.known(name) is None for name in filter(None, node.input))
        return computed and model.spec(node.output[0]).dtype in whole and super().matches(node)

    def operand(self, name: str) -> object:
        """PyTorch expands a mask to its own shape before it scatters by it."""
        model, maker = self.model, self.model.producer(name)
        if name in model.constants and model.is_literal(name):
            return model.spec(name).describe(), str(model.constants[name].tolist())
        if maker and maker.op_type == "Expand" and not (spec := model.spec(name)).opaque:
            if spec.shape == model.spec(maker.input[0]).shape:
                return maker.input[0]
        return name
