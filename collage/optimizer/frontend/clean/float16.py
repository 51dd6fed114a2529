"""Computing a float16 model in float32, as ONNX Runtime does on a CPU.

Values are rounded only where the model casts them or gives them out. The fast kernels, which are
all for float32, can then take the rest.
"""

from collections.abc import Iterable

import numpy as np
import onnx
from onnx import TensorProto, helper

from collage.graph.model import Model, subgraphs
from collage.optimizer.frontend.clean.branches import names_in
from collage.optimizer.frontend.clean.names import fresh

# Their results do not follow their inputs' type, or depend on exactly how those were rounded.
_AS_THEY_ARE = ("Bernoulli", "BitCast", "Cast", "Dequantize", "Dropout", "EyeLike", "Random")


def has_halves(model: Model) -> bool:
    return any(_widens(node, model) for node in model.nodes)


def widen(model: Model) -> None:
    """Of a cleaned model, which must be cleaned again."""
    taken, nodes = {*model.inputs, *model.constants, *names_in(model.nodes)}, []
    taken |= {node.name for node in model.nodes}
    wide: dict[str, str] = {}

    def cast(source: str, result: str, to: int) -> onnx.NodeProto:
        return helper.make_node("Cast", [source], [result], fresh(f"{result}/Cast", taken), to=to)

    for node in model.nodes:
        if node.op_type == "Cast" and len(_halves([*node.input, *node.output], model)) == 2:
            node.op_type = "Identity"  # exporters write these freely, and they ask for no rounding
            node.ClearField("attribute")
        if not _widens(node, model):
            nodes.append(node)
            continue
        for name in _halves(node.input, model):
            if name not in wide:
                wide[name] = fresh(f"{name}/float32", taken)
                if name in model.constants:
                    model.constants[wide[name]] = model.constants[name].astype(np.float32)
                else:
                    nodes.append(cast(name, wide[name], TensorProto.FLOAT))
        results = {name: fresh(f"{name}/float32", taken) for name in _halves(node.output, model)}
        wide |= results
        for names in (node.input, node.output):
            names[:] = [wide.get(name, name) for name in names]
        nodes += [node, *(cast(own, name, TensorProto.FLOAT16) for name, own in results.items())]
    model.nodes = nodes


def _halves(names: Iterable[str], model: Model) -> list[str]:
    return [name for name in names if name and model.spec(name).dtype == "float16"]


def _widens(node: onnx.NodeProto, model: Model) -> bool:
    if not _halves(node.input, model) or node.domain or node.op_type.startswith(_AS_THEY_ARE):
        return False
    specs = (model.spec(name) for name in (*node.input, *node.output) if name)
    plain = ("float16", "float32", "int32", "int64", "bool")
    return not any(subgraphs(node)) and all(spec.dtype in plain for spec in specs)
