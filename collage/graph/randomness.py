"""Random operators, and making them draw the same numbers in a module as in the reference."""

import zlib
from collections.abc import Sequence

import onnx

from collage.graph.model import Model, nested, renamed
from collage.graph.operators import Trait, has


def is_random(node: onnx.NodeProto, model: Model) -> bool:
    return any(_draws(each, model) for each in nested(node))


def seeded(nodes: Sequence[onnx.NodeProto], model: Model) -> list[onnx.NodeProto]:
    """The nodes, each random one with a seed of its own. The first call is then reproducible."""
    copies = [renamed(node, {}) if is_random(node, model) else node for node in nodes]
    for node in (each for copy in copies for each in nested(copy) if _draws(each, model)):
        if all(attribute.name != "seed" for attribute in node.attribute):
            seed = zlib.crc32(node.output[0].encode()) >> 9  # exact as a float32
            value = seed if node.op_type == "Dropout" else float(seed)
            node.attribute.append(onnx.helper.make_attribute("seed", value))
    return copies


def _draws(node: onnx.NodeProto, model: Model) -> bool:
    if node.op_type == "Dropout" and any(node.input[2:]):
        return bool(model.constants.get(node.input[2], True))
    return has(node, Trait.RANDOM)
