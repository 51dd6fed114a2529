"""The types of one node's outputs, and their values where those are fixed."""

import copy
import functools
import math
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from collage.errors import ModelError, UnavailableError, first_line
from collage.graph.model import RELAX_DOMAIN, Model, attributes, reads, subgraphs
from collage.graph.randomness import is_random
from collage.graph.sizes import Symbol
from collage.optimizer.frontend import limits
from collage.optimizer.frontend.load import densify
from collage.optimizer.frontend.shapes import arithmetic, inference
from collage.runtime.externals import onnxruntime as engine
from collage.runtime.spec import NATIVE_DTYPES, Arrays

_READ_BY_INFERENCE = 1024  # elements: shapes, axes and the like

# onnx.reference is quick to start, but is not right for every operator and opset.
_PLAIN = {"Add", "Cast", "Concat", "ConstantOfShape", "Equal", "Expand", "Gather", "Identity"}
_PLAIN |= {"Mul", "Neg", "Not", "Range", "Reshape", "Slice", "Sqrt", "Squeeze", "Sub", "Tile"}
_PLAIN |= {"Transpose", "Unsqueeze", "Where", "Div", "Less", "Greater", "Flatten", "Trilu"}


def infer_types(node: onnx.NodeProto, model: Model) -> None:
    """Record the types of the node's outputs. A size that depends on data stays unknown."""
    if node.domain == RELAX_DOMAIN:
        return  # Relax has typed it
    if shapes := inference.of_fused(node, model):
        for name, sizes in zip(node.output, shapes, strict=True):
            model.set_shape(name, onnx.TensorProto.FLOAT, sizes)
        return
    if node.op_type == "GroupNormalization" and node.input[0] in model.types:
        model.types[node.output[0]] = copy.deepcopy(model.types[node.input[0]])
        return  # older versions of ONNX infer nothing for it
    names, outputs = list(dict.fromkeys(reads(node))), [name for name in node.output if name]
    small = [
        n for n in names if n in model.constants and model.constants[n].size <= _READ_BY_INFERENCE
    ]
    alone = model.proto([node], [name for name in names if name not in small], outputs, small)
    if not onnx.defs.has(node.op_type, node.domain):
        model.types.update(_types_by_engine(alone, model))
        return
    if node.op_type in ("AveragePool", "LpPool", "MaxPool"):
        # Runtimes drop a last window that starts in the padding. Inference does so from opset 22.
        for opset in (item for item in alone.opset_import if not item.domain):
            opset.version = max(opset.version, 22)
    try:
        inferred = onnx.shape_inference.infer_shapes(alone, strict_mode=False)
    except (
        onnx.shape_inference.InferenceError,
        onnx.checker.ValidationError,
        RuntimeError,
    ) as error:
        raise ModelError(
            f"Node {node.name!r} ({node.op_type}) is not valid: {first_line(error)}. "
            "Check the sizes given, or export the model again."
        ) from error
    for value in (*inferred.graph.value_info, *inferred.graph.output):
        if value.type.WhichOneof("value"):
            kind = model.types[value.name] = onnx.TypeProto()
            kind.CopyFrom(value.type)
            for dim in kind.tensor_type.shape.dim:
                fixed = dim.HasField("dim_value") and dim.dim_value >= 0
                if not fixed and dim.dim_param not in model.dims:
                    dim.ClearField("value")
    if outputs and model.mentions(names) and (shape := inference.infer(node, model)) is not None:
        if element := model.types.get(outputs[0], onnx.TypeProto()).tensor_type.elem_type:
            found = model.spec(outputs[0]).shape or ["?"] * len(shape)
            unknown = (None if isinstance(size, str) else size for size in found)
            pairs = zip(shape, unknown, strict=False)
            model.set_shape(outputs[0], element, (b if a is None else a for a, b in pairs))


def name_unknown_sizes(node: onnx.NodeProto, model: Model) -> None:
    """Each size of the node's outputs that is still unknown becomes a symbol of its own."""
    for spec in map(model.spec, filter(None, node.output)):
        if spec.opaque and spec.shape is not None and spec.dtype in NATIVE_DTYPES:
            shape = list(spec.shape)
            for axis in (axis for axis, size in enumerate(shape) if isinstance(size, str)):
                name = f"size{len(model.symbols)}"
                while any(symbol.name == name for symbol in model.symbols if symbol.given):
                    name += "_"
                model.symbols.append(Symbol(name, spec.name, axis))
                shape[axis] = model.symbols[-1].dim
            model.set_shape(spec.name, model.types[spec.name].tensor_type.elem_type, shape)


def _types_by_engine(alone: onnx.ModelProto, model: Model) -> Iterator[tuple[str, onnx.TypeProto]]:
    """For an operator outside the standard, which ONNX Runtime may know."""
    try:
        session = engine.open_session(alone.SerializeToString(), 1, optimize=False)
    except Exception:
        return
    for output in session.get_outputs():
        if found := re.fullmatch(r"tensor\((\w+)\)", output.type):
            element = onnx.TensorProto.DataType.Value(found[1].upper())
            shape = [
                n if isinstance(n, int) or n in model.dims else None for n in output.shape
            ] or None
            yield output.name, helper.make_tensor_type_proto(element, shape)


def fold(node: onnx.NodeProto, model: Model, room: int) -> list[np.ndarray] | None:
    """The node's outputs if they are the same on every call, or else None. They must fit `room`."""
    if node.domain or (node.op_type != "If" and any(subgraphs(node))):  # a loop may never end
        return None
    if node.op_type == "Constant":
        return [_constant(node)]
    if node.op_type in ("Shape", "Size"):
        return _measure(node, model)
    names, outputs = list(dict.fromkeys(reads(node))), [name for name in node.output if name]
    # Engines find a quantized operator by the DequantizeLinear before it.
    if node.op_type == "DequantizeLinear" or is_random(node, model):
        return None
    if not all(name in model.constants or name in model.sized for name in names):
        return None
    if any(name in model.sized for name in names):
        return arithmetic.fold(node, model, functools.partial(evaluate, node, model))
    if (size := sum(model.spec(name).nbytes for name in outputs)) > room:
        what = f"With node {node.name!r} ({node.op_type}), the constants that the model computes"
        limits.check_size(what, limits.MAX_FOLDED_BYTES + size - room, limits.MAX_FOLDED_BYTES)
    try:
        values = evaluate(node, model, {name: model.constants[name] for name in names})
    except Exception:  # it stays a node, and the reference says what is wrong with it
        return None
    return values if all(isinstance(value, np.ndarray) for value in values) else None


def evaluate(node: onnx.NodeProto, model: Model, feed: Arrays) -> list[Any]:
    alone = model.proto([node], list(feed), [name for name in node.output if name], [])
    try:
        session = engine.open_session(alone.SerializeToString(), 1, optimize=False)
    except UnavailableError:
        if node.op_type not in _PLAIN:
            raise
        from onnx.reference import ReferenceEvaluator

        return [np.asarray(value) for value in ReferenceEvaluator(alone).run(None, feed)]
    return engine.run(session, feed)


def _constant(node: onnx.NodeProto) -> np.ndarray:
    ((name, value),) = attributes(node).items()
    if name == "value":
        return np.asarray(numpy_helper.to_array(value))
    if name == "sparse_value":
        return densify(value)
    if "string" in name:
        return np.char.decode(value, "utf-8").astype(object)
    return np.array(value, np.float32 if "float" in name else np.int64)


def _measure(node: onnx.NodeProto, model: Model) -> list[np.ndarray] | None:
    shape, settings = model.spec(node.input[0]).shape, attributes(node)
    if shape is None:
        return None
    shape = shape[settings.get("start", 0) : settings.get("end")]
    if any(isinstance(size, str) for size in shape):
        return None
    sizes = np.array(shape if node.op_type == "Shape" else math.prod(shape), object)
    return [arithmetic.plainest(sizes, "int64")]
