"""Dropping what nothing reads, and what is there twice."""

import hashlib

import numpy as np
import onnx

from collage.graph.model import Model, has_effects, reads
from collage.graph.randomness import is_random
from collage.optimizer.frontend.clean.names import fixed_names, rename_inputs
from collage.runtime.spec import NATIVE_DTYPES

_QUANTIZING = ("QuantizeLinear", "DequantizeLinear")


def drop_dead(model: Model) -> None:
    needed, kept = set(model.outputs), []
    for node in reversed(model.nodes):
        if has_effects(node) or not needed.isdisjoint(node.output):
            kept.append(node)
            needed.update(reads(node), model.needs(node))
    model.nodes = kept[::-1]
    model.constants = {name: array for name, array in model.constants.items() if name in needed}
    made = {name for node in kept for name in node.output}
    model.symbols[:] = [s for s in model.symbols if s.given or s.anchor in made]


def merge_equal_constants(model: Model) -> None:
    fixed, aliases = fixed_names(model), {}
    first: dict[object, str] = {}
    for name, array in model.constants.items():
        if array.dtype.name in NATIVE_DTYPES:
            contents = hashlib.sha256(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
            twin = first.setdefault((array.dtype, array.shape, contents.digest()), name)
            if twin != name and name not in fixed:
                aliases[name] = twin
    for node in model.nodes:
        rename_inputs(node, aliases)
    for name in aliases:
        del model.constants[name]


def merge_equal_nodes(model: Model) -> None:
    """Such as the activation that two branches each apply to the same value."""
    fixed, kept = fixed_names(model), []
    aliases: dict[str, str] = {}
    first: dict[object, onnx.NodeProto] = {}
    for node in model.nodes:
        rename_inputs(node, aliases)
        settings = sorted(attribute.SerializeToString() for attribute in node.attribute)
        key = (node.op_type, tuple(node.input), tuple(map(bool, node.output)), *settings)
        # Engines find a quantized operator by the pair of nodes around it, so each keeps its own.
        unique = node.domain or node.op_type in _QUANTIZING or is_random(node, model)
        twin = node if unique or model.finds(node) else first.setdefault(key, node)
        if twin is node or not fixed.isdisjoint(node.output):
            kept.append(node)
        else:
            aliases.update(zip(node.output, twin.output, strict=True))
    model.nodes = kept
