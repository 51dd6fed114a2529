"""Folding padding and batch normalization into the convolutions beside them."""

from collections import Counter
from typing import Any

import numpy as np
import onnx

from collage.graph.model import Model, attributes, reads


def fold_into_convolutions(model: Model) -> None:
    """Absorb zero padding before a convolution, and batch normalization after one."""
    producers = {name: node for node in model.nodes for name in node.output}
    uses = Counter([*model.outputs, *(name for node in model.nodes for name in reads(node))])
    kept = []
    for node in model.nodes:
        before = producers.get(node.input[0]) if node.input and not node.domain else None
        if before is not None and not before.domain:
            if (before.op_type, node.op_type) == ("Pad", "Conv"):
                _absorb_padding(before, node, model)
            elif (
                before.op_type in ("Conv", "ConvTranspose")
                and node.op_type == "BatchNormalization"
                and uses[node.input[0]] == 1
                and not model.finds(before)
                and _absorb_normalization(before, node, model)
            ):
                producers[node.output[0]] = before
                continue
        kept.append(node)
    model.nodes = kept


def _absorb_padding(pad: onnx.NodeProto, conv: onnx.NodeProto, model: Model) -> None:
    settings, own = attributes(pad), attributes(conv)
    operands: list[Any] = [model.constants.get(name) if name else 0 for name in pad.input[1:]]
    if len(operands) > 2 or any(operand is None for operand in operands):
        return
    pads = np.reshape(operands[0] if operands else settings.get("pads", ()), (2, -1))
    value = operands[1] if len(operands) > 1 else settings.get("value", 0)
    if settings.get("mode", b"constant") != b"constant" or np.any(value) or not pads.size:
        return
    if pads[:, :2].any() or (pads < 0).any() or own.get("auto_pad", b"NOTSET").startswith(b"SAME"):
        return
    total = pads[:, 2:].reshape(-1) + own.get("pads", 0)
    others = [item for item in conv.attribute if item.name not in ("pads", "auto_pad")]
    conv.ClearField("attribute")
    conv.attribute.extend([*others, onnx.helper.make_attribute("pads", total.tolist())])
    conv.input[0] = pad.input[0]


def normalization_terms(node: onnx.NodeProto, model: Model) -> tuple[np.ndarray, np.ndarray] | None:
    """A batch normalization as a scale and a shift per channel, in float64, if it is one."""
    settings = attributes(node)
    if settings.get("training_mode") or any(node.output[1:]) or not settings.get("spatial", 1):
        return None
    if not all(name in model.constants for name in node.input[1:]):
        return None
    gamma, beta, mean, variance = (model.constants[n].astype(np.float64) for n in node.input[1:])
    scale = gamma / np.sqrt(variance + settings.get("epsilon", 1e-5))
    return scale, beta - mean * scale


def _absorb_normalization(conv: onnx.NodeProto, norm: onnx.NodeProto, model: Model) -> bool:
    terms, names = normalization_terms(norm, model), [name for name in conv.input[1:] if name]
    if terms is None or not all(name in model.constants for name in names):
        return False
    (scale, shift), (weight, *bias) = terms, (model.constants[name] for name in names)
    if weight.dtype != np.float32:
        return False
    groups = attributes(conv).get("group", 1)
    grouped = weight.reshape(groups, weight.shape[0] // groups, weight.shape[1], -1)
    factors = scale.reshape((groups, -1, 1, 1) if conv.op_type == "Conv" else (groups, 1, -1, 1))
    folded = {
        "weight": (grouped * factors).reshape(weight.shape),
        "bias": sum(bias) * scale + shift,
    }
    del conv.input[1:]
    for role, array in folded.items():
        name = f"{conv.name}/{role}"
        while name in model.constants or name in model.types:
            name += "_"
        model.constants[name] = array.astype(np.float32)
        conv.input.append(name)
    conv.output[0] = norm.output[0]
    return True
