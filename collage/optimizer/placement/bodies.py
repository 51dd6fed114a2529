"""Placing the bodies of branches and loops, which makes the variants of their nodes."""

from dataclasses import dataclass
from pathlib import Path

from collage.backends.api import Variant
from collage.backends.registry import UNTUNED
from collage.cache import Cache
from collage.errors import ModelError
from collage.graph.control import Body
from collage.optimizer.accuracy.reference import OnnxRuntimeReference
from collage.optimizer.candidates.catalog import Catalog
from collage.optimizer.lower.build import Builder
from collage.optimizer.lower.steps import Lowering, PlacedBody
from collage.optimizer.measure.handover import Handovers
from collage.optimizer.measure.hard_checks import HardChecker
from collage.optimizer.measure.isolation import TrialRunner
from collage.optimizer.measure.measurer import Measurer
from collage.optimizer.measure.stored_costs import StoredCosts
from collage.optimizer.measure.trials import TrialMaker
from collage.optimizer.measure.yardstick import Yardstick
from collage.optimizer.placement import plain, shortlist
from collage.optimizer.placement.placer import Placer
from collage.runtime.compare import Tolerance
from collage.workers.progress import Progress


@dataclass(frozen=True)
class BodyPlacer:
    cache: Cache
    folder: Path
    runner: TrialRunner
    tolerance: Tolerance
    cold: bool
    progress: Progress

    def offer(self, catalog: Catalog) -> None:
        """Each such node gets a variant for each point's placement of its bodies.

        The whole node is then measured and checked like any other candidate.
        """
        for match, inner in catalog.bodies.items():
            if not match.group.members <= catalog.allowed(UNTUNED):
                continue
            bodies = catalog.graph.model.control[match.group.nodes[0].name].bodies
            try:
                found = [self._placed(*pair) for pair in zip(inner, bodies, strict=True)]
            except ModelError as error:
                catalog.offers[UNTUNED].settle(match, str(error))
                continue
            choices: dict[tuple[PlacedBody, ...], None] = {}
            for point in sorted({point for each in found for point in each}):
                here = (each.get(point) or each[min(each)] for each in found)
                choices |= dict.fromkeys(zip(*here, strict=True))
            catalog.offers[UNTUNED].settle(match, [_variant(*pair) for pair in enumerate(choices)])

    def _placed(self, catalog: Catalog, body: Body) -> dict[int, list[PlacedBody]]:
        """By point: the cheapest placement, and one that has no guard."""
        if not body.samples:
            raise ModelError("a subgraph runs on none of the calls, and so cannot be checked")
        self.offer(catalog)
        catalog.add_usual()
        found: dict[int, list[PlacedBody]] = {}
        for point, placer in self._placers(catalog, body).items():
            if shortlist.applies(catalog):
                shortlist.Shortlist(placer, point).run()
            best = placer.place(catalog.lineup.chosen)
            both = best, (best.guarded and plain.place(placer, [best])) or best
            lowering = placer.measurer.builder.lowering
            found[point] = [PlacedBody(tuple(placer.pieces(each)), lowering) for each in both]
        return found

    def _placers(self, catalog: Catalog, body: Body) -> dict[int, Placer]:
        lineup, target, runner, tolerance = (
            catalog.lineup,
            catalog.target,
            self.runner,
            self.tolerance,
        )
        builder = Builder(Lowering(catalog.graph, lineup, target), self.cache, self.folder)
        maker = TrialMaker(builder, OnnxRuntimeReference(body.model, target.threads), tolerance)
        shared = dict[str, str](), self.progress, Yardstick(self.cache, target.device)
        measurers = []
        for point, sample in body.samples.items():
            stored = StoredCosts(self.cache, builder.lowering, self.cold, point, sample, tolerance)
            measurers.append(Measurer(point, sample, builder, maker, runner, stored, *shared))
        hard = HardChecker(measurers[0].sample, tolerance, maker, runner, measurers[0].stored)
        handovers = Handovers(lineup, target, self.cache, runner, self.folder)
        return {each.point: Placer(catalog, each, hard, handovers) for each in measurers}


def _variant(number: int, bodies: tuple[PlacedBody, ...]) -> Variant:
    inside = [candidate for body in bodies for candidate in body.candidates]
    needs = frozenset(flag for candidate in inside for flag in candidate.variant.needs)
    guards = any(candidate.guarded for candidate in inside)
    return Variant(f"placement {number + 1}", settings=bodies, needs=needs, guards=guards)
