"""Limits well above real models. Past one, a model is refused before work or memory is spent."""

import math
from collections.abc import Iterable, Sequence

import numpy as np
import onnx

from collage.errors import ModelError
from collage.graph.model import subgraphs
from collage.graph.sizes import expected_top
from collage.runtime.spec import TensorSpec

MAX_NODES = 500_000
"""With functions expanded, and those in branches and loop bodies counted."""
MAX_NESTING = 24
"""Of branches, loop bodies and functions, one inside another."""
MAX_TENSOR_BYTES = 16 << 30
MAX_FOLDED_BYTES = 4 << 30
"""For the constants that cleaning computes, beyond the size of the model's own weights."""

TOO_DEEP = (
    f"The model nests branches, loops or functions more than {MAX_NESTING} deep, which is the "
    "limit. Export it with less nesting; a function must not call itself."
)


def check_structure(proto: onnx.ModelProto) -> None:
    functions = {(f.domain, f.name, f.overload): f for f in proto.functions}
    counts: dict[tuple[object, int], int] = {}

    def count(nodes: Iterable[onnx.NodeProto], depth: int) -> int:
        if depth > MAX_NESTING:
            raise ModelError(TOO_DEEP)
        total = 0
        for node in nodes:
            if (key := (node.domain, node.op_type, node.overload)) in functions:
                if (key, depth) not in counts:
                    counts[key, depth] = count(functions[key].node, depth + 1)
                total += counts[key, depth]
            else:
                total += 1
            if node.attribute:
                total += sum(count(graph.node, depth + 1) for graph in subgraphs(node))
            if total > MAX_NODES:
                raise ModelError(
                    f"The model has more than {MAX_NODES:,} nodes, which is the limit. "
                    "Split it, or export repeated parts as a loop."
                )
        return total

    count(proto.graph.node, 0)


def check_size(what: str, size: int, limit: int = MAX_TENSOR_BYTES) -> None:
    if size > limit:
        raise ModelError(
            f"{what} would take {size / 2**30:,.1f} GiB, and the limit is {limit / 2**30:.0f} GiB. "
            "Check the sizes given, and the model's shapes."
        )


def check_tensors(specs: Iterable[TensorSpec]) -> None:
    """At the top of any ranges that were asked for."""
    for spec in (spec for spec in specs if not spec.opaque):
        size = expected_top(math.prod(spec.dims)) * np.dtype(spec.dtype).itemsize
        check_size(f"The tensor {spec.name!r} ({spec.describe()})", size)


def check_stored(name: str, dims: Sequence[int], itemsize: int, limit: int) -> None:
    check_size(f"The constant {name!r}", math.prod(dims) * itemsize, limit)


def densify(sparse: onnx.SparseTensorProto) -> np.ndarray:
    """A few bytes of a file may stand for any number of zeros."""
    values, indices = map(onnx.numpy_helper.to_array, (sparse.values, sparse.indices))
    check_stored(sparse.values.name, sparse.dims, values.itemsize, MAX_FOLDED_BYTES)
    dense = np.zeros(tuple(sparse.dims), values.dtype)
    places = indices if indices.ndim == 1 else np.ravel_multi_index(indices.T, dense.shape)
    dense.flat[places] = values
    return dense
