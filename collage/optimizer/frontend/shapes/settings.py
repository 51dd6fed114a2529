"""The inputs that say what a model's operators do, or how large their results are."""

from collections.abc import Callable, Sequence

import onnx

from collage.graph.model import reads
from collage.graph.operators import Trait, has, record


def sources(
    nodes: Sequence[onnx.NodeProto], through: Callable[[str], bool] = bool, control: bool = False
) -> set[str]:
    """The values that settings are computed from, by way of values that pass `through`.

    With `control`, what decides a branch or a loop is a setting too.
    """
    found: set[str] = set()
    for node in reversed(nodes):
        places = record(node).settings if control or not has(node, Trait.CONTROL) else ()
        names = [name for at, name in enumerate(node.input) if at in places]
        if not found.isdisjoint(node.output) and not has(node, Trait.MEASURES):
            names += node.input[:1] if node.op_type == "CastLike" else reads(node)
        found.update(filter(through, names))
    return found
