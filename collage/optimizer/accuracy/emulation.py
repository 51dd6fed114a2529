"""What a narrow kernel must give: exact arithmetic on its own rounded operands."""

import dataclasses
from typing import Any

import numpy as np
import onnx
from onnx import helper

from collage.backends.api import Emulation, Narrow
from collage.graph.graph import Graph, Node
from collage.graph.group import Group
from collage.graph.model import Model
from collage.optimizer.accuracy.reference import of_nodes, size_feed
from collage.runtime.compare import Tolerance, distance
from collage.runtime.externals import onnxruntime as engine
from collage.runtime.jobs import Check
from collage.runtime.sizes import Sizes
from collage.runtime.spec import Arrays

_TIES = 0.5
"""Of the rounding's whole effect. A value on the edge between two steps may go either way."""
_WITHOUT_EMULATION = {"fp16": 1e-2, "bf16": 8e-2, "int16": 1e-2, "int8": 0.25, "int4": 0.5}
"""Relative errors beyond which a library's kernel is taken to be wrong, and not just coarse."""


def narrow_check(group: Group, narrow: Narrow, exact: Check, sizes: Sizes, threads: int) -> Check:
    """A call that has the reference's answers, with those that this narrow kernel must give."""
    inputs, expected, tolerance = exact
    if not narrow.emulations:
        rtol = max(tolerance.rtol, _WITHOUT_EMULATION[narrow.precision])
        return inputs, expected, dataclasses.replace(tolerance, rtol=rtol)
    answers = emulated(group, narrow, inputs, sizes, threads)
    return inputs, answers, _allowing_ties(tolerance, answers, expected)


def emulated(group: Group, narrow: Narrow, inputs: Arrays, sizes: Sizes, threads: int) -> Arrays:
    """The group's outputs. The reference runs each node, by way of its emulation if it has one."""
    graph, known = group.graph, inputs | size_feed(sizes)
    for node in group.nodes:
        if emulation := narrow.emulations.get(node.index):
            known[node.outputs[0]] = emulated_node(graph, node, emulation, known, threads)
        else:
            known |= of_nodes(graph, [node], threads)[0].values(known, node.outputs)
    return {name: known[name] for name in group.outputs}


def emulated_node(
    graph: Graph, node: Node, emulation: Emulation, values: Arrays, threads: int
) -> np.ndarray:
    """One node's output. `values` has its inputs."""
    names = [name for name in node.source.input if name]

    def exact(*operands: np.ndarray) -> Any:
        source = onnx.NodeProto.FromString(node.source.SerializeToString())
        del source.input[:]
        source.input.extend(name and f"{name}/{at}" for at, name in enumerate(node.source.input))
        arrays = [*(np.ascontiguousarray(each) for each in operands), *own[len(operands) :]]
        feed = {
            name: array.astype(like.dtype, copy=False)
            for name, array, like in zip(filter(None, source.input), arrays, own, strict=True)
        }
        return _alone(graph.model, source, feed, threads)

    own = [values[name] if name in values else graph.constants[name] for name in names]
    return np.asarray(emulation(exact, *own), np.float32)


def _alone(model: Model, node: onnx.NodeProto, feed: Arrays, threads: int) -> Any:
    """A node's first output. Weights are inputs too, so that they are neither copied nor packed."""
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(a.dtype), a.shape)
        for name, a in feed.items()
    ]
    graph = helper.make_graph([node], "node", inputs, [onnx.ValueInfoProto(name=node.output[0])])
    opsets = [helper.make_opsetid(domain, version) for domain, version in model.opsets.items()]
    proto = helper.make_model(graph, opset_imports=opsets, ir_version=model.ir_version)
    session = engine.open_session(proto.SerializeToString(), threads, optimize=False)
    return session.run(None, feed)[0]


def _allowing_ties(tolerance: Tolerance, answers: Arrays, exact: Arrays) -> Tolerance:
    slack = dict(tolerance.slack)
    for name, want in exact.items():
        if np.isfinite(effect := distance(answers[name], want)[0]):
            slack[name] = max(slack.get(name, 0.0), _TIES * effect)
    return dataclasses.replace(tolerance, slack=slack)
