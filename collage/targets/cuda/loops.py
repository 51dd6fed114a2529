"""Reading the loops of a TIR function that is meant for a GPU."""

import math
from typing import Any

from tvm import tirx

from collage.graph import sizes
from collage.runtime.ffi import tvm_ffi


def find(statement: Any, kind: type) -> list[Any]:
    """Every node of this type, the innermost first."""
    found: list[Any] = []
    tvm_ffi.structural_walk(statement, [(kind, found.append)], order="post")
    return found


def axis(loop: Any) -> str:
    """The threads that a loop is bound to, such as "blockIdx.x", or else ""."""
    return "" if loop.thread_binding is None else str(loop.thread_binding.thread_tag)


def has_threads(statement: Any) -> bool:
    attributes = (node.attr_key for node in find(statement, tirx.AttrStmt))
    return "thread_extent" in attributes or any(map(axis, find(statement, tirx.For)))


def bounds(extent: Any) -> tuple[float, float]:
    """The least and the most that it can be within the ranges."""
    try:
        return sizes.bounds(sizes.from_expression(extent))
    except sizes.Undecided:
        return 0, math.inf


def count(block: Any, kind: Any = None) -> tuple[float, float]:
    """The bounds on a block's iterations, over its axes of one kind or over them all."""
    ends = [bounds(v.dom.extent) for v in block.iter_vars if kind in (None, v.iter_type)]
    return math.prod(low for low, _ in ends), math.prod(max(high, 1) for _, high in ends)
