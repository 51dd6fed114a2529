"""Long sums in a form that the reference gets right.

ONNX Runtime keeps a running sum in float32. Over a plain picture, such as a white page, each step
rounds the same way, and it ends further from the true sum than any kernel may be from it. So does
its Fourier transform, at a length that is no power of two.
"""

import math
from collections.abc import Sequence

import onnx
from onnx import TensorProto, helper

from collage.graph import sizes
from collage.graph.model import Model, renamed
from collage.graph.operators import Trait, has

_LONG = 4096  # terms
_AXES_ARE_AN_INPUT = 18  # the opset


def in_float64(nodes: Sequence[onnx.NodeProto], model: Model) -> list[onnx.NodeProto]:
    """`model` has the sizes."""
    found = []
    for node in nodes:
        if has(node, Trait.FOURIER) and node.name not in model.left_whole:
            found += _transform(node, model)
            continue
        if not has(node, Trait.SUM) or not _is_long(node, model):
            found.append(node)
            continue
        wide, total, axes = (f"collage/float64/{node.output[0]}/{part}" for part in range(3))
        found.append(helper.make_node("Cast", node.input[:1], [wide], to=TensorProto.DOUBLE))
        own = helper.make_node("ReduceMean", [wide], [total])
        if node.op_type != "GlobalAveragePool":
            own.op_type = node.op_type
            own.input.extend(node.input[1:])
            own.attribute.extend(node.attribute)
        else:
            spatial = list(range(2, len(model.spec(node.input[0]).dims)))
            if model.opsets[""] < _AXES_ARE_AN_INPUT:
                own.attribute.append(helper.make_attribute("axes", spatial))
            else:
                found.append(helper.make_node("Constant", [], [axes], value_ints=spatial))
                own.input.append(axes)
        found += [own, helper.make_node("Cast", [total], node.output, to=TensorProto.FLOAT)]
    return found


def _transform(node: onnx.NodeProto, model: Model) -> list[onnx.NodeProto]:
    if model.spec(node.output[0]).dtype != "float32":
        return [node]
    floats = [name for name in node.input[: 3 if node.op_type == "STFT" else 1 : 2] if name]
    wide = {name: f"collage/float64/{node.output[0]}/{name}" for name in (*floats, *node.output)}
    before = (helper.make_node("Cast", [n], [wide[n]], to=TensorProto.DOUBLE) for n in floats)
    after = helper.make_node("Cast", [wide[node.output[0]]], node.output, to=TensorProto.FLOAT)
    return [*before, renamed(node, wide), after]


def _is_long(node: onnx.NodeProto, model: Model) -> bool:
    """At the top of its ranges."""
    specs = [model.spec(name) for name in (node.input[0], node.output[0])]
    if any(spec.opaque or spec.dtype != "float32" for spec in specs):
        return False
    terms, sums = (math.prod(sizes.bounds(size)[1] for size in spec.dims) for spec in specs)
    return terms > _LONG * sums
