"""Which of a model's values may be held in 16 bits between groups."""

import numpy as np

from collage.graph.model import Model, reads
from collage.graph.operators import Trait, has

_LARGEST = float(np.finfo(np.float16).max)
_LEAST = float(np.finfo(np.float16).smallest_normal)
_HEADROOM = 4.0
"""For calls whose values are larger than those of any that was seen."""


def activations(model: Model) -> frozenset[str]:
    """The float32 values that a product reads or leads to. Any other may be an id, or a mask."""
    read, after = set[str](), set[str]()
    for node in model.nodes:
        if is_product := has(node, Trait.PRODUCT):
            read.update(reads(node))
        if is_product or not after.isdisjoint(reads(node)):
            after.update(filter(None, node.output))
    values = (read | after) - model.constants.keys()
    return frozenset(name for name in values if model.spec(name).dtype == "float32")


def masks(model: Model) -> frozenset[str]:
    """The values that a hugely negative constant can reach, even if no sample shows it."""
    found: set[str] = set()

    def is_masking(name: str) -> bool:
        if (array := model.constants.get(name)) is None or array.dtype != np.float32:
            return name in found
        return -float(array.min(initial=0)) > _LARGEST / _HEADROOM

    for node in model.nodes:
        if not has(node, Trait.PRODUCT | Trait.ENDS_MASK) and any(map(is_masking, reads(node))):
            found.update(name for name in node.output if name and _is_float(model, name))
    return frozenset(found)


def magnitude(array: np.ndarray) -> float:
    """That of its largest finite element."""
    largest = float(max(array.max(initial=0), -array.min(initial=0)))
    return largest if np.isfinite(largest) else magnitude(array[np.isfinite(array)])


def in_range(largest: float) -> bool:
    """Whether float16 has the range for a value of this magnitude, and all its digits there."""
    return not largest or _LEAST <= largest <= _LARGEST / _HEADROOM


def weight_in_range(array: np.ndarray) -> bool:
    """A vector is taken for a bias, whose digits do not matter if it is tiny."""
    largest = magnitude(array)
    return in_range(largest) or (largest < _LEAST and array.size == max(array.shape, default=1))


def _is_float(model: Model, name: str) -> bool:
    return "float" in model.spec(name).dtype
