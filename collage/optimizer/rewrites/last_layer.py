"""Where one position is read, as by a classifier, the layers before compute only that one.

That reaches back to the last attention's queries. Its keys and values are still needed whole.
"""

import contextlib
import math

from collage.graph.demand import Demand, Rows, Selection, Writer
from collage.graph.operators import Trait, has
from collage.graph.operators.movement import one_row
from collage.graph.rows import Spot
from collage.graph.site import UNKNOWN, Rewrite, Site
from collage.optimizer.rewrites.rule import RacedRule


class LastLayer(RacedRule):
    def apply(self) -> None:
        (demand := _OneRow(self.model)).plan()
        if any(has(node, Trait.PRODUCT) or node.domain for node in demand.narrowed):
            demand.write()
            self.applied = True


class _OneRow(Demand):
    def in_full(self, site: Site) -> Writer | None:
        with contextlib.suppress(*UNKNOWN):
            axis, index = one_row(site)
            rows = Rows(Selection((site.shape()[axis],), (1,), index), (Spot(axis),))
            self.want(source := site.input(0), rows)

            def write(r: Rewrite) -> list[str]:
                if not self.has_only(source, rows):
                    return []
                return [r.reshape(self.get(r, source, rows), r.result_shape)]

            return write
        return None

    def take(self, r: Rewrite, name: str, rows: Rows) -> str:
        (spot,), (size,), index = rows.spots, rows.selection.sizes, rows.selection.index
        assert spot and index is not None
        shape, first = r.shape(name), index + size * (index < 0)
        if shape[spot.axis] == size:
            return r.slice(name, spot.axis, first, first + 1)
        stride = spot.stride(shape)
        apart = r.reshape(name, [math.prod(shape) // (size * stride), size, stride])
        return r.reshape(r.slice(apart, 1, first, first + 1), rows.shape(shape))
