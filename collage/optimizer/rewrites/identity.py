"""A node that hands its input on, whose readers can take that themselves."""

from collage.graph.randomness import is_random
from collage.graph.site import Rewrite
from collage.optimizer.rewrites.rule import Rule, Stage


class Identity(Rule):
    stage, pattern = Stage.OPEN, "Dropout Identity"

    def rewrite(self, r: Rewrite) -> None:
        (result, *others), model = r.node.output, r.model
        r.require(not is_random(r.node, model), "it is in training")
        r.require(not any(model.users(n) or n in model.outputs for n in others), "its mask is read")
        r.require(not model.is_fixed(result), "its result must keep its name")
        model.redirect(result, r.input(0))
        model.replace(r.node)
