"""A model of one node, which is a module. It has the original's inputs, outputs and metadata."""

from collections.abc import Mapping
from typing import Any

import onnx
from onnx import helper, numpy_helper

from collage.runtime.format.archive import Contents

Port = Mapping[str, Any]
"""An input or an output, as a module's metadata describes it."""

_NO_VERSION = 2**63 - 1


def node_inputs(contents: Contents) -> list[Port]:
    """An input with a default is left out if the module has that built in."""
    taken = {spec.name for spec in contents.inputs}
    optional = contents.metadata.get("optional_inputs", ())
    return [*contents.metadata["inputs"], *(port for port in optional if port["name"] in taken)]


def element_type(port: Port) -> int:
    name = port["type"].removeprefix("tensor(").removesuffix(")")
    return onnx.TensorProto.DataType.Value(name.upper())


def model(contents: Contents, domain: str) -> bytes:
    own, inputs = contents.metadata["model"], node_inputs(contents)
    names = [port["name"] for port in inputs]
    ranked = {spec.name for spec in (*contents.inputs, *contents.program.outputs) if spec.shape}

    def described(port: Port) -> onnx.ValueInfoProto:
        shape = port["shape"] or (None if port["name"] in ranked else [])
        return helper.make_tensor_value_info(port["name"], element_type(port), shape)

    # An output that is also an input needs no node.
    made = [spec.name + " again" * (spec.name in names) for spec in contents.program.outputs]
    defaults = ((name, contents.defaults[name]) for name in names if name in contents.defaults)
    graph = helper.make_graph(
        [helper.make_node("Module", names, made, "collage", domain=domain)],
        own["graph_name"],
        list(map(described, inputs)),
        list(map(described, contents.metadata["outputs"])),
        [numpy_helper.from_array(contents.weights[weight], name) for name, weight in defaults],
        own["graph_description"],
    )
    proto = helper.make_model(
        graph,
        ir_version=8,  # which the oldest ONNX Runtime reads
        opset_imports=[helper.make_opsetid("", 17), helper.make_opsetid(domain, 1)],
        producer_name=own["producer_name"],
        domain=own["domain"],
        doc_string=own["description"],
    )
    if own["version"] != _NO_VERSION:
        proto.model_version = own["version"]
    helper.set_model_props(proto, own["custom_metadata_map"])
    return proto.SerializeToString()
