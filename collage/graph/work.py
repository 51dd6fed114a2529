"""Rough counts of what a model computes and holds."""

import contextlib
import math
from collections import Counter
from collections.abc import Iterable, Mapping

import numpy as np
import onnx

from collage.graph.model import Model
from collage.graph.operators import Trait, has, record
from collage.graph.site import UNKNOWN, Site
from collage.graph.sizes import Dim, Size, symbols_in


def work_of(node: onnx.NodeProto, model: Model) -> Size:
    """Its arithmetic."""

    def size(name: str) -> Size:
        return math.prod(d for d in model.spec(name).shape or () if not isinstance(d, str))

    results = sum(size(name) for name in node.output if name)
    with contextlib.suppress(*UNKNOWN):
        if work := record(node).work:
            return work(Site(node, model), results)
    return results


def total_work(model: Model) -> Size:
    return _known_at_once(work_of(node, model) for node in model.nodes)


def volume(model: Model) -> Size:
    """How many elements all of a call's values have."""
    specs = (model.spec(name) for node in model.nodes for name in node.output if name)
    return _known_at_once(math.prod(spec.dims) for spec in specs if not spec.opaque)


def peak_bytes(model: Model, sizes: Mapping[str, int]) -> int:
    """The most that a call's values take at once, if each node is computed by itself."""

    def nbytes(name: str) -> int:
        if name in model.constants or (spec := model.spec(name)).opaque:
            return 0
        count = math.prod(spec.dims)
        if isinstance(count, Dim):
            count = count.fold(lambda s: sizes.get(s.name, max(s.points, default=0)))
        return int(count) * np.dtype(spec.dtype).itemsize

    live = {name: nbytes(name) for name in (*model.inputs, *model.outputs)}
    peak = total = sum(live.values())
    for node in reversed(model.nodes):
        for name in set(filter(None, node.input)).difference(live):
            total += live.setdefault(name, nbytes(name))
        peak = max(peak, total)
        total -= sum(live.pop(name, 0) for name in node.output if name not in model.outputs)
    return peak


def product_weights(model: Model) -> int:
    """How many elements the constants of its products have."""
    products = (n for n in model.nodes if has(n, Trait.PRODUCT) or record(n).weights is not None)
    names = {name for node in products for name in node.input if name in model.constants}
    return sum(model.constants[name].size for name in names)


def _known_at_once(terms: Iterable[Size]) -> Size:
    """Their sum, without those that have a size which is found at run time."""
    counts = Counter(terms).items()
    return sum(n * size for size, n in counts if all(s.given for s in symbols_in([size])))
