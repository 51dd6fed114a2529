"""An `If` whose condition is known, as the nodes of the branch that it takes.

The other branch is often invalid for the sizes given, and a runtime would refuse to load it.
"""

import numpy as np
from onnx import helper, numpy_helper

from collage.graph.model import renamed
from collage.graph.site import Rewrite
from collage.optimizer.rewrites.rule import Rule, Stage


class TakenBranch(Rule):
    stage, pattern = Stage.OPEN, "If"

    def rewrite(self, r: Rewrite) -> None:
        node, model, condition = r.node, r.model, r.constant_at(0)
        if condition is None or condition.size != 1:
            raise NotImplementedError("its condition is not known")
        branch = r.setting("then_branch" if condition.item() else "else_branch")
        r.require(
            branch and not branch.sparse_initializer and len(branch.output) == len(node.output)
        )

        made = [name for inner in branch.node for name in inner.output if name]
        local = [*(tensor.name for tensor in branch.initializer), *made]
        names = {name: model.fresh(f"{node.name}/{name}") for name in local}
        results = [
            (g.name, name) for g, name in zip(branch.output, node.output, strict=True) if name
        ]
        names |= {own: name for own, name in results if own in made}
        for tensor in branch.initializer:
            model.constants[names[tensor.name]] = np.asarray(numpy_helper.to_array(tensor))
        r.nodes = [renamed(inner, names) for inner in branch.node]
        for own, name in results:
            if (source := names.get(own, own)) != name:
                r.nodes.append(helper.make_node("Identity", [source], [name]))
        for index, inner in enumerate(r.nodes):
            inner.name = model.fresh(f"{node.name}/{inner.name or f'{inner.op_type}_{index}'}")
        model.replace(node, *r.nodes)
