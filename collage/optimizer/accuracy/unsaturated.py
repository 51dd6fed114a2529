"""Integer products in a form that the reference sums exactly on every CPU.

With no VNNI, ONNX Runtime multiplies unsigned bytes by signed ones with an instruction that
saturates. Where both are unsigned it does not.
"""

from collections.abc import Sequence

import onnx
from onnx import TensorProto, helper

from collage.graph.model import Model
from collage.graph.operators import operator

_WEIGHTS_AND_ZERO_POINT = {
    "MatMulInteger": (1, 3),
    "QLinearConv": (3, 5),
    "QLinearMatMul": (3, 5),
    "com.microsoft.DynamicQuantizeMatMul": (1, 3),
    "com.microsoft.MatMulIntegerToFloat": (1, 5),
    "com.microsoft.QGemm": (3, 5),
}


def unsaturated(nodes: Sequence[onnx.NodeProto], model: Model) -> list[onnx.NodeProto]:
    """The same sums, from signed weights and zero points that have both been moved up by 128."""
    found = []
    for node in nodes:
        places = _WEIGHTS_AND_ZERO_POINT.get(operator(node))
        types = [model.spec(node.input[at]).dtype for at in (0, places[0])] if places else []
        if places and types[0] != "int8" and types[1] == "int8":
            node = onnx.NodeProto.FromString(node.SerializeToString())
            node.input.extend([""] * (places[1] + 1 - len(node.input)))
            for at in places:
                found += _moved(node.input[at], f"collage/unsigned/{at}/{node.output[0]}")
                node.input[at] = found[-1].output[0]
        found.append(node)
    return found


def _moved(value: str, name: str) -> list[onnx.NodeProto]:
    half, wide, total = (f"{name}/{part}" for part in ("half", "wide", "total"))
    middle = helper.make_tensor(half, TensorProto.INT32, [], [128])
    nodes = [helper.make_node("Constant", [], [half], value=middle)]
    if value:
        nodes.append(helper.make_node("Cast", [value], [wide], to=TensorProto.INT32))
        nodes.append(helper.make_node("Add", [wide, half], [total]))
    return [*nodes, helper.make_node("Cast", nodes[-1].output, [name], to=TensorProto.UINT8)]
