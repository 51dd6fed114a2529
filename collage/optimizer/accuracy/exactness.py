"""What may be fed to a group, and which of its answers then have one right value."""

from dataclasses import dataclass, field

import onnx

from collage.graph.graph import Graph
from collage.graph.group import Group
from collage.graph.intervals import Interval
from collage.graph.model import Model, reads, subgraphs
from collage.graph.operators import Trait, copied, has, operator, record
from collage.graph.site import Site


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
    """By the reference's own error: it takes a variance from squares."""


def answers(group: Group, narrow: bool) -> Answers:
    """If `narrow`, a kernel may round its inputs too."""
    graph, found, stepped = group.graph, Answers(), set[str]()
    model = graph.model
    found.rounded.update(name for name in group.inputs if narrow and is_float(model, name))
    for node in (node.source for node in group.nodes):
        inputs, outputs = set(reads(node)), list(filter(None, node.output))
        floats = [name for name in outputs if is_float(model, name)]
        inexact = bool(inputs & found.rounded)
        decides = len(floats) < len(outputs) and not has(node, Trait.FINDS_NAN | Trait.MEASURES)
        tips = decides or has(node, Trait.STEP)
        if (tips and inexact) or inputs & (found.unsettled | stepped) or _is_foreign(node):
            found.unsettled.update(outputs)
        if has(node, Trait.QUANTIZES):
            stepped.update(outputs)  # the allowance lets these be one step off, but no more
        if inexact or not (has(node, Trait.EXACT | Trait.PICKS) or copied(node)):
            found.rounded.update(floats)
        if inputs & found.after_offset or has(node, Trait.BY_SQUARES):
            found.after_offset.update(outputs)
        special = any(not graph.intervals[name].finite for name in inputs)
        unseen = not copied(node) and not graph.observed.issuperset(floats)
        undefined = decides and model.spec(outputs[0]).dtype != "bool" and not has(node, Trait.STEP)
        erratic = undefined or has(node, Trait.ERRATIC | Trait.PICKS)
        if inputs & found.after_nan or (special and (unseen or erratic)):
            found.after_nan.update(outputs)
        sorts = has(node, Trait.PICKS) and "Pool" not in node.op_type and not inexact and not unseen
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
    mixes = any(has(node.source, Trait.PRODUCT) for node in group.nodes)
    for node in (node.source for node in reversed(group.nodes)):
        own = _limits(node, graph, mixes)
        asked = [limits[name] for name in node.output if name in limits]
        for name in reads(node):
            if own.get(name, ...) is None or not kept.isdisjoint(node.output):
                kept.add(name)
            passed = asked if name in copied(node) or operator(node) == "Cast" else []
            for limit in filter(None, [own.get(name), *passed]):
                if not (held := graph.intervals[name]).within(limit) or held.nan > limit.nan:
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
        if (at := record(node).logits) is not None:
            found.update(node.input[at : at + 1])
        elif node.op_type == "Add" and node.output[0] in found:
            outside = [name for name in node.input[::-1] if name in group.inputs]
            found.update(sorted(outside, key=lambda name: model.spec(name).nbytes)[:1])
    return found


def is_float(model: Model, name: str) -> bool:
    return "float" in model.spec(name).dtype


def _is_foreign(node: onnx.NodeProto) -> bool:
    return bool(node.domain) or any(subgraphs(node))


def _common(a: Interval, b: Interval) -> Interval:
    return Interval(max(a.low, b.low), min(a.high, b.high), a.nan and b.nan)


def _limits(node: onnx.NodeProto, graph: Graph, mixes: bool) -> dict[str, Interval | None]:
    """Outside these the node's answer is not defined. None is for an input to leave alone."""
    if _is_foreign(node):
        return dict.fromkeys(reads(node))
    site, own = Site(node, graph.model), record(node)
    later = () if has(node, Trait.ALL_DATA) else range(1, len(node.input))
    limits: dict[int, Interval | None] = dict.fromkeys([*later, *own.settings])
    limits |= own.domain(site, graph.intervals.arriving(node)) if own.domain else {}
    if mixes and operator(node) == "Cast" and site.dtype() in ("int32", "int64"):
        if "float" in site.result_dtype:  # as a mask, a large one would round the scores away
            limits[0] = Interval(0, 1)
    return {site.input(at): limit for at, limit in limits.items()}
