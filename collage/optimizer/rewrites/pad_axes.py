"""`Pad` may have int32 axes, but ONNX's inference refuses a constant of that type."""

from collage.graph.site import Rewrite
from collage.optimizer.rewrites.rule import Rule, Stage


class PadAxes(Rule):
    stage, pattern = Stage.OPEN, "Pad"

    def rewrite(self, r: Rewrite) -> None:
        r.require(r.constant_at(3) is not None and r.dtype(3) == "int32", "it has no such axes")
        r.replace(r.op("Pad", *r.node.input[:3], r.sizes(r.numbers(3)), **r.settings))
