"""Inputs that have a default value, which a call may leave out.

Most stay inputs of the kernels. Those that would cost the model its speed are built in as
constants, and a call that gives one is run by an engine on the original graph.
"""

from collections.abc import Collection

from collage.graph.model import Model, reads
from collage.graph.operators import Trait, has
from collage.optimizer.frontend.shapes import settings

_WORTH_PACKING = 64 << 10  # bytes


def kept_as_inputs(model: Model, asked: Collection[str]) -> set[str]:
    """`asked` are the inputs that the user gave data or a shape for."""
    if not model.overridable:
        return set()
    size = sum(model.constants[name].nbytes for name in model.overridable)
    # Some exporters list every weight among the inputs, which says nothing of what callers pass.
    if 2 * len(model.overridable) > len(model.constants) and size > _WORTH_PACKING:
        return {name for name in model.overridable if name in asked}
    fixed = set(model.constants)
    for node in model.nodes:
        if has(node, Trait.MEASURES) or fixed.issuperset(reads(node)):
            fixed.update(node.output)
    deciding = settings.sources(model.nodes, fixed.__contains__, control=True)
    return {name for name in model.overridable if name in asked or name not in deciding}


def with_inputs(model: Model, names: Collection[str]) -> Model:
    """A copy, in which these of the overridable constants are optional inputs."""
    model = model.copy()
    model.defaults = {n: model.constants.pop(n) for n in model.overridable if n in names}
    model.inputs = [*model.inputs, *model.defaults]
    model.types |= {name: model.overridable[name] for name in model.defaults}
    return model
