"""Finding a backend's DPL patterns in the graph."""

from collections import defaultdict
from collections.abc import Iterator

from tvm import relax
from tvm.relax import dpl

from collage.backends.api import Match, Pattern
from collage.graph.graph import Graph, Var, op_name
from collage.graph.group import Group
from collage.runtime.ffi import tvm_ffi


class Matcher:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        bindings = [(node.index, *binding) for node in graph.nodes for binding in node.bindings]
        self._definitions = tvm_ffi.convert({variable: value for _, variable, value in bindings})
        self._variables = {value: variable for _, variable, value in bindings}
        self._owners = {variable: index for index, variable, _ in bindings}
        self._by_operator: dict[str, list[Var]] = defaultdict(list)
        for _, variable, value in bindings:
            self._by_operator[op_name(value)].append(variable)

    def find(self, pattern: Pattern) -> Iterator[tuple[Match, str | None]]:
        """Each match, with the reason to refuse it if there is one."""
        for operator in sorted(pattern.shape.roots):
            for root in self._by_operator[operator]:
                if match := self._match(pattern, root):
                    reason = match.group.hidden(frozenset([root])) or match.group.cycle()
                    yield match, reason or (pattern.check(match) if pattern.check else None)

    def _match(self, pattern: Pattern, root: Var) -> Match | None:
        found = pattern.shape.dpl.extract_matched_expr(root, self._definitions)
        if not found:
            return None
        values = {part: self._variables.get(value, value) for part, value in found.items()}
        calls = {value for part, value in values.items() if isinstance(part, dpl.CallPattern)}
        # DPL also tries products and quotients regrouped, with calls that the graph does not have.
        if not all(isinstance(value, relax.Var) for value in calls):
            return None
        group = Group(self._graph, tuple(sorted({self._owners[variable] for variable in calls})))
        if len(calls) != len(group.bindings):  # a node is placed whole or not at all
            return None
        parts = {name: values[part] for name, part in pattern.shape.names if part in values}
        return Match(group, pattern.name, parts=parts)
