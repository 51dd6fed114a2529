"""The names of values, which passes replace and add to."""

import onnx

from collage.graph.model import Model, captures


def fixed_names(model: Model) -> set[str]:
    """Values that must keep their names: outputs, and those that a branch reads."""
    return {*model.outputs, *(name for node in model.nodes for name in captures(node))}


def rename_inputs(node: onnx.NodeProto, aliases: dict[str, str]) -> None:
    node.input[:] = [aliases.get(name, name) for name in node.input]


def fresh(name: str, taken: set[str]) -> str:
    """That name or one like it, which is then taken too."""
    while name in taken:
        name += "_"
    taken.add(name)
    return name
