"""Proofs for an engine that computes on integers in 32 bits or in floats, and checks no index."""

import onnx

from collage.graph import sizes
from collage.graph.bounds import Intervals
from collage.graph.graph import Graph, Node
from collage.graph.intervals import Interval, numbers_of
from collage.graph.model import Model, attributes, nested, subgraphs
from collage.graph.operators import Trait, copied, has, operator, record

_IN_32_BITS = numbers_of("int32")
_IN_FLOATS = Interval(-(2**23), 2**23)  # so that a sum of two, as in a remainder, is exact too
_INTEGERS = {v for name, v in onnx.TensorProto.DataType.items() if "INT" in name}
_INPUT_BOUNDS = (2**63, 2**31, 2**23, 2**16, 2**8, 2)


def outside_table(node: Node, intervals: Intervals) -> str | None:
    """Why the node's index has to be checked on each call, or None if it is always inside."""
    position = record(node.source).unchecked_index
    if position and intervals[name := node.source.input[position]].magnitude:
        return None if intervals.is_constant(name) else f"it checks no index, and {name!r} is one"
    if node.guard is None:
        return None
    name, size = node.guard.values[0], int(min(sizes.bounds(n)[0] for n in node.guard.bounds))
    if intervals[name].within(Interval(-size, size - 1)):
        return None
    return f"it checks no index, and {name!r} may be {intervals[name]} for a table of {size}"


def too_wide(node: Node, model: Model, intervals: Intervals) -> str | None:
    """Why such an engine's integers may be wrong at this node, or None if they cannot be."""
    source, kind = node.source, operator(node.source)
    if has(source, Trait.MEASURES):
        return None
    read = [name for name in source.input if name]
    if has(source, Trait.SATURATES):
        read = read[:1] + [name for name in read[1:] if name not in model.constants]
    moves = kind == "Cast" or (copied(source) and not has(source, Trait.SELECTS))
    names = [n for n in dict.fromkeys([*read, *node.outputs]) if "int" in model.spec(n).dtype]
    for name in names:
        interval, dtype = intervals[name], model.spec(name).dtype
        if not interval.within(_IN_32_BITS):
            return f"it holds {dtype} in 32 bits, and {name!r} may be {interval}"
        if not moves and not interval.within(_IN_FLOATS):
            return f"it computes on {dtype} in floats, and {name!r} may be {interval}"
        if (
            kind == "Cast"
            and model.spec(node.outputs[0]).dtype == "bool"
            and interval.magnitude > 255
        ):
            return f"it tests only the low bits of {name!r}, which may be {interval}"
        from_floats = kind == "Cast" and len(names) == 1  # which is not defined outside the type
        if interval.wraps and name in node.outputs and not from_floats:
            return f"it does not wrap {dtype} around, and {name!r} may overflow"
    if any(subgraphs(source)) and _computes_integers(node, model):
        return "it holds integers in 32 bits, and those inside this node have no known bounds"
    return None


def safe_inputs(graph: Graph) -> int:
    """Such an engine gets the whole model right if each integer input is within -this..this-1.

    That holds at any sizes, so an index that is worked out from sizes makes it 0.
    """
    model = graph.model
    free = [name for name in model.inputs if "int" in model.spec(name).dtype]
    if any(node.guard and node.symbols for node in graph.nodes):
        return 0
    for bound in _INPUT_BOUNDS:
        intervals = Intervals(model, dict.fromkeys(free, bound) | graph.tables)
        if not any(
            too_wide(n, model, intervals) or outside_table(n, intervals) for n in graph.nodes
        ):
            return bound
    return 0


def _computes_integers(node: Node, model: Model) -> bool:
    """Whether a branch or a loop has any that do not come from shapes and constants."""
    for inner in nested(node.source):
        if inner.op_type == "Cast" and attributes(inner)["to"] in _INTEGERS:
            return True
    counts = any(inner.op_type == "Loop" for inner in nested(node.source))
    indexes = any(record(inner).table for inner in nested(node.source))
    given = (name for name in node.inputs if name not in model.constants)
    return (counts and indexes) or any("int" in model.spec(name).dtype for name in given)
