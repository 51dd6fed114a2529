"""Where a NaN or an infinity can change a model's answers."""

from collage.graph.bounds import Intervals
from collage.graph.model import Model, reads


def observed(model: Model, intervals: Intervals) -> frozenset[str]:
    """The values that may not be finite. Each leads to an output, which must then show it."""
    names = {*model.outputs, *(name for node in model.nodes for name in reads(node))}
    return frozenset(name for name in names if not intervals[name].finite)
