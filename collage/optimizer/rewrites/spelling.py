"""An operator that stands for several, as those, in which backends find their own patterns."""

import onnx

from collage.graph.model import OWN_DOMAIN
from collage.graph.operators import record
from collage.graph.site import UNKNOWN, Rewrite
from collage.optimizer.rewrites.rule import Rule, Stage


class Spelling(Rule):
    stage = Stage.SPELL

    def matches(self, node: onnx.NodeProto) -> bool:
        return record(node).spelling is not None and node.domain != OWN_DOMAIN

    def rewrite(self, r: Rewrite) -> None:
        spelling = record(r.node).spelling
        try:
            if spelling and (results := spelling(r)):
                return r.replace(*results)
        except UNKNOWN as error:
            told = isinstance(error, NotImplementedError)
            reason = str(error) if told else "its operands do not fit each other at every size"
            r.model.left_whole[r.node.name] = reason
        raise NotImplementedError("it stays whole")
