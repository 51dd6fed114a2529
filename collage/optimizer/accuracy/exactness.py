"""What may be fed to a group, and which of its answers then have one right value."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

import onnx

from collage.graph.graph import Graph
from collage.graph.group import Group
from collage.graph.intervals import Interval, numbers_of
from collage.graph.model import Model, attributes, reads, subgraphs
from collage.graph.operators import COMPARISONS, GATHERS, PRODUCTS, SCATTERS, copied, operator

_PICKS = {"ArgMax", "ArgMin", "GlobalMaxPool", "Hardmax", "MaxPool", "ReduceMax", "ReduceMin"}
_PICKS |= {"TopK"}
_STEPS = {"Ceil", "Floor", "Hardmax", "Mod", "Round", "Shrink", "Sign", "ThresholdedRelu"}
_EXACT = {"Abs", "Ceil", "Clip", "Floor", "Max", "Min", "Neg", "Relu", "Round", "Sign", *_PICKS}
_ERRATIC = {"LRN", "Resize", "Upsample", *_PICKS}  # where a NaN goes is an accident of the loops
_BY_SQUARES = {"GroupNormalization", "MeanVarianceNormalization"}
_TESTS = {"IsInf", "IsNaN", "Shape", "Size"}
_ALL_DATA = {"Add", "And", "BitShift", "BitwiseAnd", "BitwiseOr", "BitwiseXor", "Concat", "Max"}
_ALL_DATA |= {"Mean", "Min", "Mul", "Or", "PRelu", "Sub", "Sum", "Where", "Xor"}
_ALL_DATA |= {*COMPARISONS, *PRODUCTS}
_NO_DATA = {"ConstantOfShape", "MaxUnpool", "Range"}
_SUMS = {"ReduceL1", "ReduceMean", "ReduceSum"}
_GROWING = {"Pow", "ReduceL2", "ReduceLogSum", "ReduceLogSumExp", "ReduceProd", "ReduceSumSquare"}
_WIDE = {"int32", "int64"}
_SHORT_SUM = 4096  # terms
_EXACT_SUM = 2**52  # ONNX Runtime adds integers up as doubles


@dataclass
class Answers:
    """Of the values in a group, those whose elements may rightly differ between two kernels."""

    rounded: set[str] = field(default_factory=set)
    """By float rounding."""
    unsettled: set[str] = field(default_factory=set)
    """By any amount, since rounding can tip a step or a comparison before them."""
    after_infinity: set[str] = field(default_factory=set)
    after_nan: set[str] = field(default_factory=set)
    """By any amount, if such a value comes in: the reference has no rule, or nobody can tell."""
    after_offset: set[str] = field(default_factory=set)
    """By the reference's own error: it takes a variance from squares, or has a running sum."""


def answers(group: Group, narrow: bool) -> Answers:
    """If `narrow`, a kernel may round its inputs too."""
    graph, found, stepped = group.graph, Answers(), set[str]()
    model = graph.model
    found.rounded.update(name for name in group.inputs if narrow and is_float(model, name))
    for node in (node.source for node in group.nodes):
        kind, inputs, outputs = operator(node), set(reads(node)), list(filter(None, node.output))
        floats = [name for name in outputs if is_float(model, name)]
        inexact = bool(inputs & found.rounded)
        tips = kind in _STEPS or (len(floats) < len(outputs) and kind not in _TESTS)
        if (tips and inexact) or inputs & (found.unsettled | stepped) or _is_foreign(node):
            found.unsettled.update(outputs)
        if kind.startswith(("Quantize", "DynamicQuantize", "QLinear")):
            stepped.update(outputs)  # the allowance lets these be one step off, but no more
        if inexact or not (kind in _EXACT or copied(node)):
            found.rounded.update(floats)
        if inputs & found.after_offset or kind in _BY_SQUARES or _drifts(node, model):
            found.after_offset.update(outputs)
        special = any(not graph.intervals[name].finite for name in inputs)
        unseen = not copied(node) and not graph.observed.issuperset(floats)
        undefined = tips and kind not in {*_STEPS, *COMPARISONS} and not _makes_truths(node, model)
        if inputs & found.after_nan or (special and (unseen or undefined or kind in _ERRATIC)):
            found.after_nan.update(outputs)
        sorts = kind in _PICKS and "Pool" not in kind and not inexact and not unseen
        if inputs & found.after_infinity or (
            outputs[0] in found.after_nan and special and not sorts
        ):
            found.after_infinity.update(outputs)
    return found


def feeds(group: Group) -> dict[str, Interval]:
    """The inputs that may be given other values, and which. The others set something up."""
    graph, model = group.graph, group.graph.model
    limits: dict[str, Interval] = {}
    kept: set[str] = set()
    mixes = any(node.op in PRODUCTS for node in group.nodes)
    for node in (node.source for node in reversed(group.nodes)):
        own = dict(_limits(node, graph, mixes))
        asked = [limits[name] for name in node.output if name in limits]
        for name in reads(node):
            if own.get(name, ...) is None or not kept.isdisjoint(node.output):
                kept.add(name)
            passed = asked if name in copied(node) or operator(node) == "Cast" else []
            for limit in filter(None, [own.get(name), *passed]):
                if not graph.intervals[name].within(limit):
                    limits[name] = _common(limits.get(name, limit), limit)
        if asked and not copied(node) and operator(node) != "Cast":
            kept.update(reads(node))
    found = {
        name: _common(graph.intervals[name], limits[name])
        if name in limits
        else graph.intervals[name]
        for name in group.inputs
        if name not in kept and not model.spec(name).opaque
    }
    return {name: interval for name, interval in found.items() if interval.low < interval.high}


def masks(group: Group) -> set[str]:
    """The values that go into a softmax as they are, or as the smaller term of a sum."""
    model, found = group.graph.model, set()
    for node in (node.source for node in reversed(group.nodes)):
        if node.op_type in ("Softmax", "Attention"):
            found.update(node.input[:1] if node.op_type == "Softmax" else node.input[3:4])
        elif node.op_type == "Add" and node.output[0] in found:
            outside = [name for name in node.input[::-1] if name in group.inputs]
            found.update(sorted(outside, key=lambda name: model.spec(name).nbytes)[:1])
    return found


def is_float(model: Model, name: str) -> bool:
    return "float" in model.spec(name).dtype


def _drifts(node: onnx.NodeProto, model: Model) -> bool:
    if node.op_type not in _SUMS or not is_float(model, node.input[0]):
        return False
    terms, sums = (model.spec(name).nbytes for name in (node.input[0], node.output[0]))
    return terms > _SHORT_SUM * sums


def _is_foreign(node: onnx.NodeProto) -> bool:
    return bool(node.domain) or any(subgraphs(node))


def _makes_truths(node: onnx.NodeProto, model: Model) -> bool:
    return model.spec(node.output[0]).dtype == "bool"


def _common(a: Interval, b: Interval) -> Interval:
    return Interval(max(a.low, b.low), min(a.high, b.high), a.nan and b.nan)


def _limits(
    node: onnx.NodeProto, graph: Graph, mixes: bool
) -> Iterator[tuple[str, Interval | None]]:
    """Outside these the node's answer is not defined. None is for an input to leave alone."""
    model, kind, inputs = graph.model, operator(node), list(node.input)
    if _is_foreign(node) or kind in _NO_DATA or not inputs:
        yield from ((name, None) for name in reads(node))
        return
    source, result = model.spec(inputs[0]), model.spec(node.output[0])
    floats = is_float(model, inputs[0])
    if kind in GATHERS:
        axis = attributes(node).get("axis", 0) if kind != "GatherND" else None
        axes = [] if source.shape is None else source.dims if axis is None else [source.dims[axis]]
        size = min((size if isinstance(size, int) else 1 for size in axes), default=1)
        yield inputs[1], Interval(-size, size - 1)
    elif kind in SCATTERS:  # which of two updates to one place wins is not defined
        yield inputs[1], None
    elif kind == "Cast" and floats and "int" in result.dtype:
        whole = numbers_of(result.dtype)
        yield (
            inputs[0],
            Interval(whole.low * 0.999, whole.high * 0.999) if whole.high > 255 else whole,
        )
    elif kind == "Cast" and mixes and source.dtype in _WIDE and "float" in result.dtype:
        yield inputs[0], Interval(0, 1)  # as a mask, a large one would round the scores away
    elif kind in _SUMS and not floats and source.shape is not None:
        count = math.prod(size if isinstance(size, int) else 4096 for size in source.dims)
        most = min(numbers_of(source.dtype).high, _EXACT_SUM) // max(count, 1)
        yield from [(inputs[0], Interval(-most, most)), *((name, None) for name in inputs[1:])]
    elif kind in ("Div", "Mod") and not floats:  # the lowest over -1 ends the reference's process
        whole = numbers_of(source.dtype)
        traps = Interval(-1, -1).within(graph.intervals[inputs[1]])
        yield from [(inputs[0], Interval(whole.low + traps, whole.high)), (inputs[1], None)]
    elif kind in _GROWING and not floats:
        yield from ((name, None) for name in inputs)
    elif kind not in _ALL_DATA and not (floats and kind in ("Div", "Mod", "Pow")):
        yield from ((name, None) for name in inputs[1:])
