"""What is the same on every turn of a loop, moved out of it. So are the weights of any subgraph."""

import numpy as np
import onnx
from onnx import numpy_helper

from collage.graph.model import reads, renamed, subgraphs
from collage.graph.operators import Trait, has, record
from collage.graph.randomness import is_random
from collage.graph.site import Rewrite
from collage.graph.sizes import surely
from collage.optimizer.rewrites.rule import Rule, Stage

_SMALL = 64  # elements of a constant that a branch keeps, where engines look for its settings


class LoopInvariants(Rule):
    stage, pattern = Stage.SPELL, Trait.CONTROL

    def rewrite(self, r: Rewrite) -> None:
        node, is_loop, count = renamed(r.node, {}), r.node.op_type != "If", 0
        for graph in subgraphs(node):
            results, names = {value.name for value in graph.output}, dict[str, str]()
            for tensor in list(graph.initializer):
                if tensor.name not in results and (is_loop or np.prod(tensor.dims) > _SMALL):
                    names[tensor.name] = r.model.fresh(f"{node.name}/{tensor.name}")
                    r.model.constants[names[tensor.name]] = numpy_helper.to_array(tensor)
                    graph.initializer.remove(tensor)
            varying = {value.name for value in (*graph.input, *graph.initializer)}
            kept = []
            for inner in graph.node:
                stays = not is_loop or not varying.isdisjoint(reads(inner))
                if stays or not results.isdisjoint(inner.output) or not _may_move(r, inner):
                    varying.update(inner.output)
                    kept.append(renamed(inner, names))
                    continue
                names |= {n: r.model.fresh(f"{node.name}/{n}") for n in inner.output if n}
                r.nodes.append(renamed(inner, names))
                r.nodes[-1].name = r.model.fresh(f"{node.name}/{inner.name or inner.op_type}")
            described = [value for value in graph.value_info if value.name not in names]
            for field, items in ((graph.node, kept), (graph.value_info, described)):
                del field[:]
                field.extend(items)
            count += len(names)
        r.require(count, "all of it varies")
        r.nodes.append(node)
        r.model.replace(r.node, *r.nodes)


def _may_move(r: Rewrite, node: onnx.NodeProto) -> bool:
    """A lookup could fail where the loop has no turn, and would not have made it."""
    if is_random(node, r.model) or has(node, Trait.CONTROL):
        return False
    if record(node).table is None or r.node.op_type == "Scan":
        return record(node).table is None
    turns, starts = r.model.known(r.input(0)), r.constant_at(1) if r.input(1) else np.ones(1)
    counts = not r.input(0) or (turns is not None and surely(1, turns.item()))
    return counts and starts is not None and bool(starts.all())
