"""The types of one node's outputs, and their values on arrays that are known."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx
from onnx import helper

from collage.errors import ModelError, UnavailableError, first_line
from collage.graph.model import RELAX_DOMAIN, Model, reads
from collage.graph.operators import Trait, has, record
from collage.graph.site import UNKNOWN, Site
from collage.graph.sizes import Dim, Size, bounds
from collage.runtime.externals import onnxruntime as engine
from collage.runtime.spec import NATIVE_DTYPES, Arrays

_READ_BY_INFERENCE = 1024  # elements: shapes, axes and the like

# onnx.reference is quick to start, but is not right for every operator and opset.
_PLAIN = {"Add", "Cast", "Concat", "ConstantOfShape", "Equal", "Expand", "Gather", "Identity"}
_PLAIN |= {"Mul", "Neg", "Not", "Range", "Reshape", "Slice", "Sqrt", "Squeeze", "Sub", "Tile"}
_PLAIN |= {"Transpose", "Unsqueeze", "Where", "Div", "Less", "Greater", "Flatten", "Trilu"}


def infer_types(node: onnx.NodeProto, model: Model) -> None:
    """Record the types of the node's outputs. A size that depends on data stays unknown."""
    if node.domain == RELAX_DOMAIN or node.op_type == "Constant":
        return  # Relax has typed the first, and the second is folded
    own = record(node)
    with contextlib.suppress(*UNKNOWN):
        if own.types:
            for name, (dtype, shape) in zip(
                node.output, own.types(Site(node, model)), strict=False
            ):
                model.set_shape(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)
            return
    model.types.update(_by_onnx(node, model))
    with contextlib.suppress(*UNKNOWN):
        if own.shape and model.mentions(node.input):
            shape, name = own.shape(Site(node, model)), node.output[0]
            found = model.spec(name).shape or ["?"] * len(shape)
            unknown = (None if isinstance(size, str) else size for size in found)
            merged = [b if a is None else a for a, b in zip(shape, unknown, strict=False)]
            if element := model.types[name].tensor_type.elem_type:
                model.set_shape(name, element, merged)


def _by_onnx(node: onnx.NodeProto, model: Model) -> Iterator[tuple[str, onnx.TypeProto]]:
    names, outputs = list(dict.fromkeys(reads(node))), [name for name in node.output if name]
    constants = (name for name in names if name in model.constants)
    small = [name for name in constants if model.constants[name].size <= _READ_BY_INFERENCE]
    alone = model.proto([node], [name for name in names if name not in small], outputs, small)
    if not onnx.defs.has(node.op_type, node.domain):
        yield from _by_engine(alone, model)
        return
    if has(node, Trait.WINDOW) and not has(node, Trait.CONVOLUTION):
        # Runtimes drop a last window that starts in the padding. Inference does so from opset 22.
        for opset in (item for item in alone.opset_import if not item.domain):
            opset.version = max(opset.version, 22)
    invalid = onnx.shape_inference.InferenceError, onnx.checker.ValidationError, RuntimeError
    try:
        inferred = onnx.shape_inference.infer_shapes(alone, strict_mode=False)
    except invalid as error:
        raise ModelError(
            f"Node {node.name!r} ({node.op_type}) is not valid: {first_line(error)}. "
            "Check the sizes given, or export the model again."
        ) from error
    for value in (*inferred.graph.value_info, *inferred.graph.output):
        if value.type.WhichOneof("value"):
            kind = onnx.TypeProto.FromString(value.type.SerializeToString())
            for dim in kind.tensor_type.shape.dim:
                fixed = dim.HasField("dim_value") and dim.dim_value >= 0
                if not fixed and dim.dim_param not in model.dims:
                    dim.ClearField("value")
            yield value.name, kind


def _by_engine(alone: onnx.ModelProto, model: Model) -> Iterator[tuple[str, onnx.TypeProto]]:
    """For an operator outside the standard, which ONNX Runtime may know."""
    try:
        session = engine.open_session(alone.SerializeToString(), 1, optimize=False)
    except Exception:
        return
    for output in session.get_outputs():
        if found := re.fullmatch(r"tensor\((\w+)\)", output.type):
            element = onnx.TensorProto.DataType.Value(found[1].upper())
            shape = [n if isinstance(n, int) or n in model.dims else None for n in output.shape]
            yield output.name, helper.make_tensor_type_proto(element, shape or None)


def name_unknown_sizes(node: onnx.NodeProto, model: Model) -> None:
    """Each size of the node's outputs that is still unknown becomes a symbol."""
    most, only = None, None
    with contextlib.suppress(*UNKNOWN):
        most = (limit := record(node).most) and limit(Site(node, model))
    for spec in map(model.spec, filter(None, node.output)):
        if spec.opaque and spec.shape is not None and spec.dtype in NATIVE_DTYPES:
            shape = list(spec.shape)
            for at in (at for at, size in enumerate(shape) if isinstance(size, str)):
                if most is not None and only is None:
                    only = _at_most(model, spec.name, at, most)
                shape[at] = model.found_size(spec.name, at) if only is None else only
            model.set_shape(spec.name, model.types[spec.name].tensor_type.elem_type, shape)


def _at_most(model: Model, anchor: str, axis: int, most: Size) -> Size:
    if most == 0:
        return 0
    size = model.found_size(anchor, axis, high=bounds(most)[1])
    if isinstance(most, Dim) and isinstance(gap := size - most, Dim):
        model.symbols[-1].ceilings = ((gap, 0),)
    return size


def evaluate(node: onnx.NodeProto, model: Model, feed: Arrays) -> list[Any]:
    """By the reference. If it fails, the node stays, and a whole run says what is wrong."""
    alone = model.proto([node], list(feed), [name for name in node.output if name], [])
    try:
        with contextlib.suppress(*[UnavailableError] * (node.op_type in _PLAIN)):
            return engine.run(engine.open_session(alone.SerializeToString(), 1, False), feed)
        from onnx.reference import ReferenceEvaluator

        return [np.asarray(value) for value in ReferenceEvaluator(alone).run(None, feed)]
    except Exception as error:
        raise NotImplementedError("the reference cannot run it") from error
