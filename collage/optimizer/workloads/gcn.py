"""The two-layer graph convolutional network of Kipf and Welling, at the size of Cora."""

import math

import numpy as np
import onnx

from collage.optimizer.workloads.net import Net

_NODES, _FEATURES, _HIDDEN, _CLASSES = 2708, 1433, 16, 7
_EDGES = 10556 + _NODES  # each citation in both directions, and a loop at each node


def gcn(net: Net) -> None:
    """The graph is an input: each edge's two ends, and its weight. A batch is one larger graph."""
    net.opset = 16  # the first whose scatter can add
    nodes, edges, integers = net.batch * _NODES, net.batch * _EDGES, onnx.TensorProto.INT64
    x = net.input("features", _FEATURES, each=_NODES)
    sources, targets = (net.input(n, each=_EDGES, element=integers) for n in ("sources", "targets"))
    scales, targets = (
        net.op("Unsqueeze", value, net.constant([1]))
        for value in (net.input("weights", each=_EDGES), targets)
    )
    for layer, (before, width) in enumerate([(_FEATURES, _HIDDEN), (_HIDDEN, _CLASSES)], 1):
        net.scope = f"/conv{layer}"
        x = net.op("MatMul", x, net.weight(before, width, spread=math.sqrt(1 / before)))
        messages = net.op("Mul", scales, net.op("Gather", x, sources, axis=0))
        places = net.op("Expand", targets, net.constant([edges, width]))
        zeros = net.op("Expand", net.constant(np.zeros(1)), net.constant([nodes, width]))
        x = net.op("ScatterElements", zeros, places, messages, axis=0, reduction="add")
        x = net.op("Add", x, net.weight(width, spread=0.05))
        x = net.relu(x) if layer == 1 else x
    net.output("logits", x, _CLASSES, each=_NODES)
