"""What lies between the libraries on a GPU: normalizations, softmax, GELU and embeddings.

Any mix of elementwise work and reductions along rows is one expression, and so one kernel, however
the model's exporter spelled it.
"""

from collections.abc import Callable, Iterator, Sequence

from collage.backends.api import Argument, FusionRule, Match, Refusal, TirKernel, Variant
from collage.backends.shared import expressions, precision
from collage.backends.shared.expressions import ALONG_ROWS, ELEMENTWISE, Term
from collage.backends.untuned.row_kernel import RowKernel
from collage.graph.graph import Expr, op_name, shape_of
from collage.graph.group import Group
from collage.graph.layout import CHANNELS_LAST, PLAIN

_EMBEDDING = "embedding"
_WORTHWHILE = ALONG_ROWS | {"relax.erf", "relax.nn.gelu", "relax.take"}
"""TVM's own schedules do as well on a group that has none of these."""


def _is_row_work(group: Group) -> bool:
    graph = group.graph
    values = (*group.inputs, *group.outputs)
    if any(graph.layout(name, CHANNELS_LAST) != PLAIN for name in values):
        return False
    return all(op in ELEMENTWISE or op in ALONG_ROWS for node in group.nodes for op in node.ops)


RULE = FusionRule("rows", _is_row_work, _is_row_work, ("cuda",))


def takes(match: Match) -> bool:
    return match.rule == RULE.name or (match.pattern == _EMBEDDING and bool(match.members))


def with_lookups(matches: Sequence[Match]) -> Iterator[tuple[str, Sequence[Match]]]:
    """Each of the rule's matches with the lookups in tables that only it reads."""
    for match in (match for match in matches if match.rule == RULE.name):
        group, graph = match.group, match.group.graph
        before = (
            Group(graph, (graph.producers[name],))
            for name in group.inputs
            if name in graph.producers and name not in graph.results
            if group.members.issuperset(graph.consumers[name])
        )
        if lookups := [Match(each, "gather") for each in before if _is_lookup(each)]:
            yield _EMBEDDING, [*lookups, match]


def variants(group: Group, narrow: str | None) -> Iterator[Variant]:
    if _WORTHWHILE.isdisjoint(op for node in group.nodes for op in node.ops):
        return
    if len(group.outputs) > 1:
        raise Refusal("it has several outputs")
    shape = group.graph.specs[group.outputs[0]].dims
    if not shape or 0 in shape:
        raise Refusal("its result is a single number, or is empty")
    expression = _expression(group)
    layouts = dict.fromkeys((*group.inputs, *group.outputs), PLAIN)
    yield Variant("by rows", layouts, expression)
    if narrow and (forms := precision.edge_forms(group, layouts, narrow)) != layouts:
        yield Variant("by rows", forms, expression)


def kernel(group: Group, variant: Variant) -> TirKernel:
    writer = RowKernel(group, variant.layouts, *variant.settings)
    return TirKernel(writer.arguments, writer.build)


def _is_lookup(group: Group) -> bool:
    """Whether it takes whole rows of a matrix of weights."""
    calls = list(group.bindings.values())
    if list(map(op_name, calls)) != ["relax.take"] or len(group.inputs) != 1:
        return False
    table = group.graph.weights.get(calls[0].args[0])
    is_matrix = table is not None and table.dtype == "float32" and len(table.shape) == 2
    return is_matrix and int(calls[0].attrs.axis) % 2 == 0


def _expression(group: Group) -> tuple[Term, dict[Term, Argument]]:
    """The result, and the indices of each load that is a lookup."""
    lookups: dict[Term, Argument] = {}

    def lookup(value: Expr, read: Callable[[Expr], Term]) -> Term | None:
        if (call := group.bindings.get(value)) is None or op_name(call) != "relax.take":
            return None
        table, indices = map(group.argument, call.args)
        assert indices is not None
        lookups[term := Term("load", argument=table, shape=shape_of(value))] = indices
        return term

    if (dtype := group.graph.specs[group.outputs[0]].dtype) != "float32":
        raise Refusal(f"it works on float32, not {dtype}")
    result = group.graph.variables[group.outputs[0]]
    return expressions.read(group, result, {}, rows=True, first=lookup), lookups
