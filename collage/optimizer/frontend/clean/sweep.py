"""One sweep over the nodes that types every value and folds those that are known."""

import functools

import numpy as np
import onnx

from collage.graph.model import Model, captures, reads
from collage.graph.randomness import is_random
from collage.graph.sizes import Dim
from collage.optimizer.frontend import limits
from collage.optimizer.frontend.clean import branches, fused, machine_learning, windows
from collage.optimizer.frontend.clean.folding import evaluate, fold, infer_types, name_unknown_sizes
from collage.optimizer.frontend.clean.names import fixed_names, rename_inputs
from collage.optimizer.frontend.shapes.floats import FloatSizes
from collage.runtime.spec import NATIVE_DTYPES


def fold_constants(model: Model, symbolic: bool) -> None:
    fixed, kept = fixed_names(model), []
    used = {*model.outputs, *(name for node in model.nodes for name in reads(node))}
    aliases: dict[str, str] = {}
    first: dict[object, str] = {}
    limits.check_tensors(map(model.spec, model.inputs))
    # Room for each weight to be transposed or cast twice, on top of the limit.
    room = limits.MAX_FOLDED_BYTES + 2 * sum(array.nbytes for array in model.constants.values())
    names, due = {*model.inputs, *branches.names_in(model.nodes)}, model.nodes[::-1]
    # Only a model with sizes is rewritten, so the reference runs the operators that the file has.
    rewrites = (machine_learning.opened, fused.opened, windows.plainly_padded) if symbolic else ()
    floats = FloatSizes(model)
    while due:
        rename_inputs(node := due.pop(), aliases)
        replacements = (rewrite(node, model, names) for rewrite in (branches.taken, *rewrites))
        if (inner := next(filter(None, replacements), None)) is not None:
            fixed.update(name for each in inner for name in captures(each))
            used.update(name for each in inner for name in reads(each))
            due += inner[::-1]
            continue
        passes_through = node.op_type in ("Identity", "Dropout") and not node.domain
        if passes_through and used.isdisjoint(node.output[1:]) and not is_random(node, model):
            if node.output[0] not in fixed:
                aliases[node.output[0]] = node.input[0]
                continue
        _name_the_type(node, model)
        _widen_axes(node, model)
        if node.op_type != "Constant":
            infer_types(node, model)
            machine_learning.declare_types(node, model)
        values = fold(node, model, room)
        if values is None:
            values = floats.fold(node, functools.partial(evaluate, node, model))
        if values is not None and any(map(_is_symbolic, values)):
            as_tensor = not fixed.isdisjoint(node.output)  # for the caller, or for a branch
            kept += [node] if as_tensor else []
            for name, value in zip(filter(None, node.output), values, strict=True):
                aliases |= _keep_symbolic(name, value, model, first, as_tensor)
        elif values is None or _only_for_engines(node, values, model):
            if symbolic:
                name_unknown_sizes(node, model)
            limits.check_tensors(model.spec(name) for name in node.output if name)
            kept.append(node)
        else:
            room -= 0 if node.op_type == "Constant" else sum(value.nbytes for value in values)
            model.constants.update(zip(filter(None, node.output), values, strict=True))
    model.nodes = kept


def _is_symbolic(value: np.ndarray) -> bool:
    return value.dtype == object and any(isinstance(item, Dim) for item in value.flat)


def _keep_symbolic(
    name: str, value: np.ndarray, model: Model, first: dict[object, str], as_tensor: bool
) -> dict[str, str]:
    """Record a value that sizes alone decide. Gives its alias, if readers must use another name."""
    own = f"collage/known/{name}" if as_tensor else name
    model.types[own] = model.types[name]
    if _is_symbolic(value):
        own = first.setdefault((model.spec(name).describe(), *value.flat), own)
    (model.sized if _is_symbolic(value) else model.constants)[own] = value
    return {} if own == name else {name: own}


def _only_for_engines(node: onnx.NodeProto, values: list[np.ndarray], model: Model) -> bool:
    """Whether an output of the model would be a constant that a module cannot store."""
    pairs = zip(filter(None, node.output), values, strict=True)
    return any(v.dtype.name not in NATIVE_DTYPES and name in model.outputs for name, v in pairs)


def _widen_axes(node: onnx.NodeProto, model: Model) -> None:
    """`Pad` may have int32 axes, but ONNX's inference refuses a constant of that type."""
    axes = model.constants.get(node.input[3]) if node.op_type == "Pad" and node.input[3:] else None
    if axes is not None and axes.dtype == np.int32 and not node.domain:
        while node.input[3] in model.constants or node.input[3] in model.types:
            node.input[3] += "/int64"
        model.constants[node.input[3]] = axes.astype(np.int64)


def _name_the_type(node: onnx.NodeProto, model: Model) -> None:
    """`CastLike` as a `Cast`, so that one of a constant folds."""
    if node.op_type == "CastLike" and not node.domain and len(node.input) == 2:
        if element := model.types.get(node.input[1], onnx.TypeProto()).tensor_type.elem_type:
            node.op_type = "Cast"
            node.attribute.append(onnx.helper.make_attribute("to", element))
            del node.input[1]
