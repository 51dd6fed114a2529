"""Reading an ONNX file, and refusing early one that is not whole."""

import heapq
import math
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, Union

import numpy as np
import onnx
import onnx.inliner
from google.protobuf.message import DecodeError
from onnx import helper, numpy_helper
from onnx.external_data_helper import uses_external_data

from collage.errors import ModelError, first_line
from collage.graph import limits
from collage.graph.model import Model, nested, reads, renamed, spec_of, subgraphs
from collage.optimizer import workloads
from collage.runtime import source as origin
from collage.runtime.spec import NATIVE_DTYPES

if TYPE_CHECKING:
    from tvm import IRModule

Source = Union[str, os.PathLike[str], onnx.ModelProto, Model, "IRModule"]
"""A model as a caller gives it."""

_EXPORT = "Give an ONNX file, such as one from torch.onnx.export, or try workload:resnet50."
_WORTH_MAPPING, _WORTH_SERIALIZING = 16 << 20, 1 << 30  # bytes
_SIGNATURES = {
    b"version https://git-lfs": "is a Git LFS pointer, not the model. Fetch it with: git lfs pull",
    b"PK\x03\x04": f"is a zip archive, such as a PyTorch checkpoint or a module. {_EXPORT}",
}


def read_proto(source: Source) -> tuple[onnx.ModelProto, Path | None]:
    """The model less any external weights, and the folder that those are relative to."""
    return _read(source)[:2]


def model_file(source: Source, folder: Path) -> Path:
    """The model's own file, or else one that is written in `folder`."""
    if isinstance(source, str | os.PathLike) and not str(source).startswith(workloads.PREFIX):
        return Path(source).expanduser().resolve()
    onnx.save(read_proto(source)[0], path := folder / "model.onnx")
    return path


def _read(source: Source) -> tuple[onnx.ModelProto, Path | None, bytes]:
    """With the file's own bytes, if there is one."""
    if isinstance(source, onnx.ModelProto):
        return source, None, b""
    if isinstance(source, str) and source.startswith(workloads.PREFIX):
        return workloads.build(source.removeprefix(workloads.PREFIX)), None, b""
    if not isinstance(source, str | os.PathLike):
        raise ModelError(
            "A model must be a path, an onnx.ModelProto or a Relax IRModule, "
            f"not {type(source).__name__}."
        )
    path = Path(source).expanduser()
    try:
        data = path.read_bytes()
    except OSError as error:
        raise ModelError(f"Cannot read {path}: {error.strerror}. {_EXPORT}") from None
    if not data:
        raise ModelError(f"{path} is empty. Download or export the model again.")
    for signature, message in _SIGNATURES.items():
        if data.startswith(signature):
            raise ModelError(f"{path} {message}")
    try:
        proto = onnx.ModelProto.FromString(data)
    except DecodeError as error:
        if "depth" in str(error).lower():
            raise ModelError(limits.TOO_DEEP) from None
        proto = onnx.ModelProto()
    if proto.HasField("graph") and proto.opset_import:
        return proto, path.parent, data
    if data[0] == 0x08:  # the tag of ir_version, with which every ONNX file starts
        raise ModelError(f"{path} is cut off or damaged. Download or export the model again.")
    raise ModelError(f"{path} is not an ONNX model. {_EXPORT}")


def load(source: Source) -> Model:
    """The model with its functions inlined and its nodes named and in order."""
    proto, folder, data = _read(source)
    try:
        model = _unpack(proto, folder)  # which has seen that its weight files are its own
        if data or sum(array.nbytes for array in model.constants.values()) < _WORTH_SERIALIZING:
            whole = data or proto.SerializeToString()
            model.metadata["source"] = origin.describe(whole, folder, _locations(proto.graph))
        model.metadata |= {"file": Path(str(source)).name} if data else {}
        return model
    except (KeyError, RuntimeError, TypeError, ValueError, onnx.checker.ValidationError) as error:
        raise ModelError(
            f"The model is not valid ONNX: {first_line(error)}. Export it again."
        ) from error


def _tensors(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.TensorProto]:
    """Those in the nodes' attributes and subgraphs whose data is in another file."""
    for node in (each for outer in nodes for each in nested(outer)):
        own = [tensor for graph in subgraphs(node) for tensor in graph.initializer]
        yield from filter(uses_external_data, [*(each.t for each in node.attribute), *own])


def _locations(graph: onnx.GraphProto) -> Iterator[str]:
    for tensor in (*filter(uses_external_data, graph.initializer), *_tensors(graph.node)):
        yield from (entry.value for entry in tensor.external_data if entry.key == "location")


def _initializers(graph: onnx.GraphProto) -> Iterator[str]:
    """The names under which a session of ONNX Runtime's can be given other weights."""
    yield from (tensor.name for tensor in graph.initializer)
    yield from (sparse.values.name for sparse in graph.sparse_initializer)
    for node in graph.node:
        yield from node.output if node.op_type == "Constant" else ()
        yield from (name for inner in subgraphs(node) for name in _initializers(inner))


def _unpack(proto: onnx.ModelProto, folder: Path | None) -> Model:
    limits.check_structure(proto)
    if proto.functions:
        proto = onnx.inliner.inline_local_functions(proto, convert_version=True)
    graph = proto.graph
    if not graph.output:
        raise ModelError("The model has no outputs. Export it again.")
    constants = {tensor.name: _array(tensor, folder) for tensor in graph.initializer}
    constants |= {sparse.values.name: limits.densify(sparse) for sparse in graph.sparse_initializer}
    nodes = [renamed(node, {}) for node in graph.node]
    for node in nodes:
        node.domain = _domain(node.domain)
    for tensor in _tensors(nodes):
        tensor.CopyFrom(numpy_helper.from_array(_array(tensor, folder), tensor.name))
    _name(nodes)
    inputs = [value for value in graph.input if value.name not in constants]
    # Before IR version 4 every weight had to be an input too, so there it is no default.
    listed = (value for value in graph.input if value.name in constants and proto.ir_version >= 4)
    optional = [value for value in listed if constants[value.name].dtype.name in NATIVE_DTYPES]
    outputs = list(dict.fromkeys(value.name for value in graph.output))
    return Model(
        nodes=_in_order(nodes, {*constants, *(value.name for value in inputs)}, outputs),
        inputs=[value.name for value in inputs],
        outputs=outputs,
        constants=constants,
        types={value.name: _input_type(value) for value in inputs},
        opsets={_domain(opset.domain): opset.version for opset in proto.opset_import},
        ir_version=max(proto.ir_version, 4),
        metadata=_metadata(proto, inputs, optional),
        overridable={value.name: _input_type(value) for value in optional},
    )


def _input_type(value: onnx.ValueInfoProto) -> onnx.TypeProto:
    """Exporters have several ways to say that a size is not known, and inference knows one."""
    kind = onnx.TypeProto.FromString(value.type.SerializeToString())
    for dim in kind.tensor_type.shape.dim:
        if dim.dim_value < 0 or dim.dim_param in ("?", "-1"):
            dim.ClearField("value")
    return kind


def describe(model: Model) -> dict[str, Any]:
    """The `metadata` of a model that comes from no file."""
    proto = model.proto([], model.inputs, model.outputs, [])
    return _metadata(proto, list(proto.graph.input), [])


def _metadata(
    proto: onnx.ModelProto, inputs: list[onnx.ValueInfoProto], optional: list[onnx.ValueInfoProto]
) -> dict[str, Any]:
    """Under ONNX Runtime's names, for `InferenceSession`."""

    def described(value: onnx.ValueInfoProto) -> dict[str, Any]:
        shape = [None if size == "?" else size for size in spec_of("", value.type, {}).shape or ()]
        return {"name": value.name, "type": _type_name(value.type), "shape": shape}

    return {
        "inputs": list(map(described, inputs)),
        "optional_inputs": list(map(described, optional)),
        "outputs": list(map(described, proto.graph.output)),
        "initializers": list(_initializers(proto.graph)),
        "model": {
            "producer_name": proto.producer_name,
            "graph_name": proto.graph.name,
            "domain": proto.domain,
            "description": proto.doc_string,
            "graph_description": proto.graph.doc_string,
            "version": proto.model_version if proto.HasField("model_version") else 2**63 - 1,
            "custom_metadata_map": {entry.key: entry.value for entry in proto.metadata_props},
        },
    }


def _type_name(kind: onnx.TypeProto) -> str:
    def element(number: int) -> str:
        return str(onnx.TensorProto.DataType.Name(number)).lower()

    match kind.WhichOneof("value"):
        case "sequence_type":
            return f"seq({_type_name(kind.sequence_type.elem_type)})"
        case "optional_type":
            return f"optional({_type_name(kind.optional_type.elem_type)})"
        case "map_type":
            return f"map({element(kind.map_type.key_type)},{_type_name(kind.map_type.value_type)})"
    return f"tensor({element(kind.tensor_type.elem_type)})"


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _array(tensor: onnx.TensorProto, folder: Path | None) -> np.ndarray:
    if not uses_external_data(tensor):
        return np.asarray(numpy_helper.to_array(tensor))
    dtype = helper.tensor_dtype_to_np_dtype(tensor.data_type)
    limits.check_stored(tensor.name, tensor.dims, dtype.itemsize, limits.MAX_TENSOR_BYTES)
    if dtype.name in NATIVE_DTYPES:
        data = _external_bytes(tensor, folder, math.prod(tensor.dims) * dtype.itemsize)
        return data.view(dtype).reshape(tuple(tensor.dims))
    data = _external_bytes(tensor, folder, None)
    whole = onnx.TensorProto(data_type=tensor.data_type, dims=tensor.dims, raw_data=data.tobytes())
    return np.asarray(numpy_helper.to_array(whole))


def _external_bytes(tensor: onnx.TensorProto, folder: Path | None, size: int | None) -> np.ndarray:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location, offset = entries["location"], int(entries.get("offset", 0))
    if folder is None:
        raise ModelError(
            f"The weight {tensor.name!r} is in the file {location!r}. "
            "Pass the model's path instead, so that the file can be found."
        )
    path = folder / location
    if "\0" in location or not _belongs(path, folder):
        raise ModelError(
            f"The weight {tensor.name!r} points to {location!r}, outside the model's folder. "
            "Save the model again with its weights beside it."
        )
    if not path.is_file():
        raise ModelError(f"The model's weights file {path} is missing. Put it beside the model.")
    available = path.stat().st_size - offset
    size = int(entries.get("length", available)) if size is None else size
    if offset < 0 or not 0 <= size <= available:
        raise ModelError(f"The weights file {path} is cut off. Download or export it again.")
    if size < _WORTH_MAPPING:  # each mapping keeps a file open, and a process may have few
        return np.fromfile(path, np.uint8, size, offset=offset)
    return np.asarray(np.memmap(path, np.uint8, "r", offset, size))


def _belongs(path: Path, folder: Path) -> bool:
    """Whether it lies in the model's folder or, as in a model hub's cache, both link to one."""
    if path.resolve().is_relative_to(folder.resolve()):
        return True
    stores = {model.resolve().parent for model in folder.glob("*.onnx") if model.is_symlink()}
    return path.parent == folder and path.resolve().parent in stores


def _name(nodes: list[onnx.NodeProto]) -> None:
    """Give a name of its own to each node that has none or shares one."""
    taken, seen = {node.name for node in nodes}, set()
    for index, node in enumerate(nodes):
        if not node.name or node.name in seen:
            name = f"{node.name or node.op_type}_{index}"
            while name in taken:
                name += "_"
            node.name = name
            taken.add(name)
        seen.add(node.name)


def _in_order(
    nodes: list[onnx.NodeProto], given: set[str], outputs: list[str]
) -> list[onnx.NodeProto]:
    """A topological order, as near to the file's as can be."""
    made = set(given)
    for node in nodes:
        for name in filter(None, node.output):
            if name in made:
                raise ValueError(f"{name!r} is defined twice")
            made.add(name)
    readers, waiting = defaultdict(list), []
    for index, node in enumerate(nodes):
        needed = set(reads(node)) - given
        if unknown := needed - made:
            raise ValueError(f"node {node.name!r} reads {min(unknown)!r}, which nothing makes")
        waiting.append(len(needed))
        for name in needed:
            readers[name].append(index)
    if unknown := set(outputs) - made:
        raise ValueError(f"nothing makes the output {min(unknown)!r}")
    ready, order = [index for index, count in enumerate(waiting) if not count], []
    while ready:
        order.append(nodes[heapq.heappop(ready)])
        for index in (i for name in order[-1].output for i in readers[name]):
            waiting[index] -= 1
            if not waiting[index]:
                heapq.heappush(ready, index)
    if len(order) < len(nodes):
        raise ValueError("its nodes form a cycle")
    return order
