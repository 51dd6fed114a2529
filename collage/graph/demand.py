"""Demand: which elements of each value are read, worked out backwards from the outputs.

Where only some rows of a value are read, and its operator's record says that no row reads another,
its node is made to compute just those, from just those rows of its inputs. Any other value is
computed whole, and the rows are taken out of it. So what comes of it is right by construction.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import onnx

from collage.graph.model import Model, reads, renamed
from collage.graph.operators import Trait, has
from collage.graph.rows import Spot, behind, data
from collage.graph.site import Rewrite, Site
from collage.graph.sizes import Size


@dataclass(frozen=True)
class Selection:
    """Some of the rows along one or more axes."""

    sizes: tuple[Size, ...]
    counts: tuple[Size, ...]
    """What each size becomes, in a value that has only those rows."""
    index: int | None = None
    """Which row, if it is one."""


@dataclass(frozen=True)
class Rows:
    """A selection, as it lies in one value."""

    selection: Selection
    spots: tuple[Spot | None, ...]
    """None for an axis that the value lacks."""

    @property
    def whole(self) -> bool:
        """Whether the value has all the axes, but for those of one row."""
        return all(
            spot or size == 1 for spot, size in zip(self.spots, self.selection.sizes, strict=True)
        )

    def shape(self, full: Sequence[Size]) -> list[Size]:
        shape, selection = list(full), self.selection
        for spot, size, count in zip(self.spots, selection.sizes, selection.counts, strict=True):
            if spot:
                shape[spot.axis] = shape[spot.axis] // size * count
        return shape

    def behind(self, model: Model, node: onnx.NodeProto) -> "dict[int, Rows] | None":
        """The rows of each input that these rows of the node's results read."""
        pairs = zip(self.spots, self.selection.sizes, strict=True)
        each = [behind(model, node, spot, size) if spot else {} for spot, size in pairs]
        if any(found is None for found in each):
            return None
        return {
            at: replace(self, spots=tuple((found or {}).get(at) for found in each))
            for at in data(node)
        }


Writer = Callable[[Rewrite], Sequence[str]]
"""Writes what takes a node's place, and gives the values that stand for its outputs."""


class Demand:
    """One pass over a model. A subclass says what first asks for rows, and how to take them."""

    def __init__(self, model: Model) -> None:
        self.model, self.nodes = model, list(model.nodes)
        self.narrowed: list[onnx.NodeProto] = []
        """The nodes that are to compute only some rows."""
        self._wanted: dict[str, set[Rows | None]] = defaultdict(set)
        self._plans: dict[int, tuple[Rows | None, Writer]] = {}
        self._made: dict[tuple[str, Rows], str] = {}

    def plan(self) -> None:
        for name in self.model.outputs:
            self.want(name)
        for node in reversed(self.nodes):
            if not (asked := {rows for name in node.output for rows in self._wanted[name]}):
                continue
            rows, site = asked.pop() if len(asked) == 1 else None, Site(node, self.model)
            if rows and (writer := self.in_part(site, rows)):
                self._plans[id(node)] = rows, writer
                self.narrowed.append(node)
            elif writer := self.in_full(site):
                self._plans[id(node)] = None, writer
            else:
                for name in reads(node):
                    self.want(name)

    def write(self) -> None:
        """Edit the model. What is then no longer read is left for cleaning."""
        for node in (node for node in self.nodes if id(node) in self._plans):
            (rows, writer), r = self._plans[id(node)], Rewrite(node, self.model)
            results = writer(r)
            if rows:
                self._made |= {
                    (name, rows): new for name, new in zip(node.output, results, strict=False)
                }
                self.model.replace(node, *r.nodes)
            elif results:
                r.replace(*results)

    def want(self, name: str, rows: Rows | None = None) -> None:
        """Note that these rows of a value are read, or all of it."""
        self._wanted[name].add(rows if rows and rows.whole and rows.spots[-1] else None)

    def skipped(self) -> set[str]:
        """The values of which something reads only some rows."""
        return {name for name, asked in self._wanted.items() if any(asked)}

    def has_only(self, name: str, rows: Rows) -> bool:
        """While writing: whether nothing but these rows of a value has been computed."""
        return (name, rows) in self._made and not self.model.producer(name)

    def get(self, r: Rewrite, name: str, rows: Rows) -> str:
        """While writing: a value with those rows alone."""
        if not any(rows.spots):
            return name
        if (name, rows) not in self._made:
            self._made[name, rows] = self.take(r, name, rows)
        return self._made[name, rows]

    def in_part(self, site: Site, rows: Rows) -> Writer | None:
        """If the node can compute just these rows, `want` what that reads, and say how."""
        inputs = rows.behind(self.model, site.node)
        if inputs is None or not all(
            own.spots[-1] or not any(own.spots) for own in inputs.values()
        ):
            return None
        for at, name in enumerate(site.node.input):
            self.want(name, inputs.get(at))
        return lambda r: self._same_node(r, rows, inputs)

    def in_full(self, site: Site) -> Writer | None:
        """If its whole results can be made from only some rows, `want` those, and say how."""
        raise NotImplementedError

    def take(self, r: Rewrite, name: str, rows: Rows) -> str:
        """Those rows, out of a whole value."""
        raise NotImplementedError

    def _same_node(self, r: Rewrite, rows: Rows, inputs: Mapping[int, Rows]) -> list[str]:
        node, model = renamed(r.node, {}), self.model
        for at, own in inputs.items():
            node.input[at] = self.get(r, node.input[at], own)
        if has(node, Trait.RESHAPES):
            del node.input[1:], node.attribute[:]
            node.op_type = "Reshape"
            node.input.append(r.sizes(rows.shape(r.result_shape)))
        elif has(node, Trait.SPREADS):
            node.input[-1] = r.sizes(rows.shape(r.result_shape))
        node.output[:] = [name and model.fresh(f"{name}/rows") for name in node.output]
        r.nodes.append(node)
        return list(node.output)
