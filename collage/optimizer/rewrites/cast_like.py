"""`CastLike` as a `Cast`, so that one of a constant folds."""

import onnx

from collage.graph.site import Rewrite
from collage.optimizer.rewrites.rule import Rule, Stage


class CastLike(Rule):
    stage, pattern = Stage.OPEN, "CastLike"

    def rewrite(self, r: Rewrite) -> None:
        element = r.model.types.get(r.input(1), onnx.TypeProto()).tensor_type.elem_type
        r.require(element, "the type is not known")
        r.replace(r.op("Cast", r.input(0), to=element, **r.settings))
