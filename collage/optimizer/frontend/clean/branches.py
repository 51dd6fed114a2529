"""An `If` whose condition is known, as the nodes of the branch that it takes.

The other branch is often invalid for the sizes given, and a runtime would refuse to load it.
"""

from collections.abc import Iterator, Mapping

import numpy as np
import onnx
from onnx import helper, numpy_helper

from collage.graph.model import Model, attributes, subgraphs
from collage.optimizer.frontend.clean.names import fresh


def taken(node: onnx.NodeProto, model: Model, names: set[str]) -> list[onnx.NodeProto] | None:
    """The nodes that replace `node`, or None. `names` are those in use, and gains the new ones."""
    if node.op_type != "If" or node.domain or not node.input:
        return None
    condition = model.constants.get(node.input[0])
    if condition is None or condition.size != 1:
        return None
    branch = attributes(node).get("then_branch" if condition.item() else "else_branch")
    if branch is None or branch.sparse_initializer or len(branch.output) != len(node.output):
        return None

    nodes = [onnx.NodeProto.FromString(inner.SerializeToString()) for inner in branch.node]
    local = [*(t.name for t in branch.initializer), *(x for n in nodes for x in n.output if x)]
    renamed = {name: fresh(f"{node.name}/{name}", names) for name in local}
    results = {g.name: name for g, name in zip(branch.output, node.output, strict=True) if name}
    renamed |= {x: results[x] for inner in nodes for x in inner.output if x in results}
    for tensor in branch.initializer:
        model.constants[renamed[tensor.name]] = np.asarray(numpy_helper.to_array(tensor))
    for inner in nodes:
        rename(inner, renamed)
    for given, name in zip(branch.output, node.output, strict=True):
        if (source := renamed.get(given.name, given.name)) != name:
            nodes.append(helper.make_node("Identity", [source], [name]))
    for index, inner in enumerate(nodes):
        inner.name = fresh(f"{node.name}/{inner.name or f'{inner.op_type}_{index}'}", names)
    return nodes


def names_in(nodes: list[onnx.NodeProto]) -> Iterator[str]:
    """Of the nodes and their values, at any depth."""
    for node in nodes:
        yield from (node.name, *node.input, *node.output)
        for graph in subgraphs(node):
            yield from names_in(list(graph.node))


def rename(node: onnx.NodeProto, renamed: Mapping[str, str]) -> None:
    for names in (node.input, node.output):
        names[:] = [renamed.get(name, name) for name in names]
    for graph in subgraphs(node):
        for value in (*graph.input, *graph.initializer, *graph.value_info, *graph.output):
            value.name = renamed.get(value.name, value.name)
        for inner in graph.node:
            rename(inner, renamed)
