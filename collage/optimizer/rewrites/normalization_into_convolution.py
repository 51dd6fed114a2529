"""A batch normalization after a convolution, in that one's weights and bias."""

import onnx

from collage.graph.operators import Trait, has, operator
from collage.graph.operators.normalization import scale_and_shift
from collage.graph.site import Rewrite, Site
from collage.optimizer.rewrites.rule import Rule, Stage


class NormalizationIntoConvolution(Rule):
    stage = Stage.FUSE

    def matches(self, node: onnx.NodeProto) -> bool:
        users = self.model.users(node.output[0]) if has(node, Trait.CONVOLUTION) else []
        return list(map(operator, users)) == ["BatchNormalization"]

    def rewrite(self, r: Rewrite) -> None:
        (norm,), constants = r.model.users(r.node.output[0]), r.model.constants
        r.require(r.node.output[0] not in r.model.outputs and not r.model.finds(r.node))
        terms, names = scale_and_shift(Site(norm, r.model)), list(filter(None, r.node.input[1:]))
        if terms is None or not constants.keys() >= set(names) or r.dtype() != "float32":
            raise NotImplementedError("its weights are not constants of float32")
        (scale, shift), (weight, *bias) = terms, (constants[name] for name in names)
        groups = r.setting("group", 1)
        grouped = weight.reshape(groups, weight.shape[0] // groups, weight.shape[1], -1)
        along = (groups, 1, -1, 1) if has(r.node, Trait.TRANSPOSED) else (groups, -1, 1, 1)
        folded = (
            r.constant((grouped * scale.reshape(along)).reshape(weight.shape), label="weight"),
            r.constant(sum(bias) * scale + shift, label="bias"),
        )
        r.replace(r.op(r.node.op_type, r.input(0), *folded, **r.settings), through=norm)
