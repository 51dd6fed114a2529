"""A model that always finds something, for the kernels that a call would leave with no work.

A detector may see no box in any picture that it is optimized on. What comes after its suppression
is then measured and checked on the values that this model has there.
"""

from collage.graph.model import Model
from collage.graph.operators import record
from collage.graph.site import Rewrite


def provoked(model: Model) -> Model | None:
    """None if it finds no size that could be 0."""
    if not any(record(node).provoked and model.finds(node) for node in model.nodes):
        return None
    model = model.copy()
    model.general = None
    for node in list(model.nodes):
        if (inputs := record(node).provoked) and model.finds(node):
            r = Rewrite(node, model)
            r.replace(*r.several(node.op_type, inputs(r), len(node.output), **r.settings))
    return model
