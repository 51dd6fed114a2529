"""The flow: import, candidates, measure, place, refine, annotate, lower, check."""

import dataclasses
import functools
import math
import warnings
from pathlib import Path
from typing import Any

from collage.backends import registry
from collage.cache import Cache
from collage.errors import CheckError, OptionError, UnavailableError
from collage.graph import integers, sizes
from collage.graph.model import RELAX_DOMAIN
from collage.optimizer.accuracy import metrics
from collage.optimizer.accuracy.budget import Budget
from collage.optimizer.accuracy.calibration import Calibrator
from collage.optimizer.accuracy.checks import Checks
from collage.optimizer.accuracy.magnitudes import beyond_float16
from collage.optimizer.accuracy.reference import OnnxRuntimeReference, Reference
from collage.optimizer.built import Built, by_node, in_turn
from collage.optimizer.candidates.catalog import Catalog
from collage.optimizer.frontend import buffers, samples
from collage.optimizer.frontend.job import Job
from collage.optimizer.lower.annotate import annotate, serialize
from collage.optimizer.lower.build import Builder
from collage.optimizer.lower.guards import finite_by_inputs
from collage.optimizer.lower.steps import Lowering
from collage.optimizer.measure.for_backends import BackendMeasurer
from collage.optimizer.measure.handover import Handovers
from collage.optimizer.measure.hard_checks import HardChecker
from collage.optimizer.measure.isolation import TrialRunner
from collage.optimizer.measure.layer_errors import LayerErrors
from collage.optimizer.measure.measurer import Measurer
from collage.optimizer.measure.model_errors import ModelErrors
from collage.optimizer.measure.stored_costs import StoredCosts, would_recur
from collage.optimizer.measure.stored_errors import StoredErrors
from collage.optimizer.measure.trials import TrialMaker
from collage.optimizer.measure.untuned_reference import RelaxReference, UntunedReference
from collage.optimizer.measure.yardstick import Yardstick
from collage.optimizer.placement import forecast, plain, ranges, replay, shortlist
from collage.optimizer.placement.blame import blame
from collage.optimizer.placement.bodies import BodyPlacer
from collage.optimizer.placement.fainter import Fainter
from collage.optimizer.placement.levels import Search
from collage.optimizer.placement.placer import Placement, Placer
from collage.optimizer.placement.precision import PrecisionPlacer
from collage.optimizer.placement.race import Racer
from collage.optimizer.placement.search.evolution import INTERRUPTED
from collage.optimizer.placement.verify import HeldOut, verify
from collage.optimizer.report import data
from collage.optimizer.report.budget import with_budget
from collage.runtime import state
from collage.runtime.compare import Tolerance
from collage.runtime.format import archive
from collage.runtime.jobs import Bench, Outcome
from collage.runtime.packing import Weight
from collage.settings.options import TOLERANCES, Options
from collage.targets.base import Target
from collage.workers import interrupts
from collage.workers.process import JobRunner
from collage.workers.progress import Progress

_ATTEMPTS = 8
_UNFITTED = 3  # one in this many of the calls that choices are made on
_TIGHTER = 0.9
_MOST_GUARDED = 0.02  # of the calls that are checked


def _check_budgeted(job: Job) -> None:
    if RELAX_DOMAIN in job.model.opsets:
        raise OptionError(
            "--max-error measures errors on the model's ONNX form, and part of this Relax function "
            "has none. Drop the flag."
        )
    OnnxRuntimeReference(job.model, 1)  # raises, with the fix, if that is not installed


@dataclasses.dataclass(frozen=True)
class _Budgeted:
    """The further parts of an optimization that has an error budget."""

    calibration: Calibrator
    precision: PrecisionPlacer
    held_out: HeldOut
    fainter: Fainter


class Run:
    """The parts of one optimization. Each is made here, once, and handed what it needs."""

    def __init__(
        self,
        job: Job,
        options: Options,
        progress: Progress,
        catalog: Catalog,
        cache: Cache,
        worker: JobRunner,
        folder: Path,
        signals: interrupts.Interrupts,
        contenders: frozenset[str],
        original: "Run | None",
        otherwise: Built | None,
        later_parts: int,
    ) -> None:
        self._later_parts = later_parts
        self._signals, self._contenders = signals, contenders
        self._original, self._otherwise = original, otherwise
        self.job, self._options, self._progress = job, options, progress
        self._catalog, self._folder = catalog, folder
        graph, target = catalog.graph, catalog.target
        rtol = TOLERANCES[options.throughout] if options.rtol is None else options.rtol
        tolerance, lenient = Tolerance(rtol, options.atol), options.rtol is None
        cold = sum(array.nbytes for array in graph.constants.values()) > target.cache_bytes
        self._lowering = lowering = Lowering(graph, catalog.lineup, target)
        lowering.batching = options.batching
        if target.asynchronous:  # where each check is a launch
            lowering.finite_by = finite_by_inputs(graph, job.samples)
        self._builder = builder = Builder(lowering, cache, folder)
        self.runner = runner = TrialRunner(worker, Bench(target.name, target.threads), cold)
        reference = _reference(catalog, builder, runner)
        if target.name == "cuda" and "fp16" in (options.throughout, *options.formats):
            graph.beyond_float16 = beyond_float16(graph, reference, job.samples)
        self._maker = maker = TrialMaker(builder, reference, tolerance)
        self.checks: Checks = (
            original.checks
            if original
            else Checks(graph.model, reference, job.samples, tolerance, target.threads, lenient)
        )
        self._racer = Racer(builder, maker, runner, self.checks, job.points)
        rejections: dict[str, str] = {}
        stored = [
            StoredCosts(cache, lowering, cold, point, sample, tolerance)
            for point, sample in enumerate(job.points)
        ]
        shared = rejections, progress, Yardstick(cache, target.device)
        self._measurers = [
            Measurer(point, sample, builder, maker, runner, stored[point], *shared)
            for point, sample in enumerate(job.points)
        ]
        self._hard = HardChecker(job.points[0], tolerance, maker, runner, stored[0])
        handovers = Handovers(catalog.lineup, target, cache, runner, folder)
        self._placers = [Placer(catalog, each, self._hard, handovers) for each in self._measurers]
        parts = catalog, self._measurers[0], builder, runner, reference, tolerance
        self._for_backends = BackendMeasurer(cache, worker, progress, *parts)
        self._bodies = BodyPlacer(cache, folder, runner, tolerance, cold, progress)
        self._budgeted: _Budgeted | None = None
        if options.max_error is not None:
            _check_budgeted(job)
            budget, real = Budget(options.max_error, metrics.function(options.metric)), job.real
            budget.check_metric(self.checks.calls[0][1])
            errors = StoredErrors(cache, lowering, real)
            # Some calls are left out of fitting, so that errors show how well that carries over.
            fitting = real[: len(real) - len(real) // _UNFITTED]
            layers = LayerErrors(graph, real[::-1], reference, maker, runner, errors, progress)
            whole = ModelErrors(budget, real, self.checks, builder, maker, runner, errors)
            others = [*real[len(fitting) :], *job.held_out]
            calibrator = Calibrator(graph, reference, fitting, options.formats, others)
            floats = (name for name in graph.model.inputs if graph.specs[name].dtype == "float32")
            if not target.asynchronous:  # a GPU's narrow formats are floats, which need no scale
                lowering.usual = {
                    name: calibrator.usual(name) for name in floats if name not in graph.caches
                }
            answers = self.checks.reference, graph.model.outputs
            held_out = HeldOut(budget, job.held_out, real, *answers)
            self._budgeted = _Budgeted(
                calibrator,
                PrecisionPlacer(budget, layers, whole, progress),
                held_out,
                Fainter(lowering.usual, held_out, whole),
            )
        self._found: tuple[list[Search], list[ranges.Span]] = [], []
        """What the latest module was made from."""

    def find(self, groups: list[dict[str, Any]] | None = None, sparing: bool = False) -> Built:
        """The best module that passes its final check. `groups` are those of one to replay."""
        searches = self._searches(groups)
        for search in searches:
            search.contenders, search.sparing = self._contenders, sparing and self._may_spare()
        return self._settled(searches)

    def with_fainter(self, built: Built, groups: list[dict[str, Any]] | None = None) -> Built:
        """What `find` gave, with a more accurate placement for the faint inputs that it refuses."""
        (searches, spans), own = self._found, self._budgeted
        placements = [span.placement for span in spans]
        if not own or built.otherwise or not any(each.narrow for each in placements):
            return built
        if not 1 < (excess := own.fainter.excess(placements)) < math.inf:
            return built
        self._progress.say("Placing again, for fainter inputs")
        reached = max(own.precision.whole.error(each.candidates).cautious for each in placements)
        own.precision.tighten(reached * _TIGHTER / excess)
        before = self._lowering.usual
        careful = self._settled(self._searches(groups) if groups else searches)
        after = self._lowering.usual
        if any(after[name].least_deviation < before[name].least_deviation for name in before):
            contents = in_turn(dataclasses.replace(built.contents, plain=None), careful.contents)
            built = dataclasses.replace(built, contents=contents, otherwise=careful)
        return dataclasses.replace(
            built, interrupted=careful.interrupted, measured=careful.measured, cached=careful.cached
        )

    def _settled(self, searches: list[Search]) -> Built:
        interrupted, replayed = False, searches[0].replayed is not None
        for _ in range(_ATTEMPTS):
            if interrupted:
                for search in searches:
                    search.place()
            elif interrupted := self._search(searches, self._signals):
                searches = [search for search in searches if search.winner]
            winners = [search.winner for search in searches if search.winner]
            spans = ranges.divide(self._catalog.graph, self._racer, winners)
            winner = self._placers[0].priced(ranges.serving(spans, 0))
            self._progress.doing("Checking the saved module")
            contents, outcome = self._checked(spans, winner)
            narrow = any(span.placement.narrow for span in spans)
            if outcome.fault:
                continue
            if not narrow or self._within_budget(spans, outcome, replayed):
                self._found = searches, spans
                report = self._report(searches, spans, winner, outcome, interrupted)
                contents = dataclasses.replace(contents, report=report)
                return self._built(contents, searches, spans, outcome, interrupted)
        raise CheckError(
            f"No placement gave the reference's answers; the last had {outcome.fault}. "
            "If the model amplifies rounding, allow more with --rtol or --atol."
        )

    def _may_spare(self) -> bool:
        catalog = self._catalog
        return self._options.search == "op" and not self._budgeted and shortlist.by_timing(catalog)

    def _checked(
        self, spans: list[ranges.Span], winner: Placement
    ) -> tuple[archive.Contents, Outcome]:
        """The module, and its final check. If that fails, the groups at fault are rejected."""
        placements, lowering = [span.placement for span in spans], self._lowering
        entered = any(lowering.entry(each.candidates) for each in placements)
        safe = None
        if not self._otherwise and (entered or any(each.guarded for each in placements)):
            safe = plain.place(self._placers[0], placements)
        contents = self._build(spans, winner, safe, saved=False)
        for point in range(len(self._placers)) if safe else ():
            if safe and (outcome := self._racer.race([safe], point)[safe]).fault:
                self._reject([safe], outcome.fault)
                return contents, outcome
        trial, path = self._racer.trial(winner), self._folder / "module"
        held_out = self._budgeted.held_out if self._budgeted else None
        narrow = any(each.narrow for each in placements)
        parts = path, trial, winner.predicted_ms, self.checks, self.runner, held_out, narrow
        outcome = verify(contents, *parts)
        too_many = not self._otherwise and outcome.guarded > _MOST_GUARDED * len(self.job.samples)
        if too_many and not outcome.fault:
            outcome.fault = (
                f"a guard that fails on {outcome.guarded} of the calls that were checked"
            )
        if outcome.fault:
            self._reject(placements, outcome.fault)
        elif entered:  # which would have kept made-up calls from the kernels
            if narrow and (own := self._budgeted):
                lowering.usual = own.fainter.allowed(placements)
            outcome = verify(contents := self._build(spans, winner, safe, saved=True), *parts)
        return contents, outcome

    def _searches(self, groups: list[dict[str, Any]] | None) -> list[Search]:
        """One for each size that is measured, once the backends have made their offers."""
        catalog, options = self._catalog, self._options
        self._bodies.offer(catalog)
        for backend in catalog.lineup.backends.values():
            backend.prepare(catalog, self._for_backends, options)
        calibration = self._budgeted.calibration if self._budgeted else None
        precision = self._budgeted.precision if self._budgeted else None
        replayed = None if groups is None else replay.candidates(catalog, groups, calibration)
        if replayed is None:
            catalog.add_usual()
            if calibration:
                catalog.add_narrow(calibration)
        if self._progress.shown:
            own = forecast.seconds(catalog, options)
            self._progress.stage(own, own * self._later_parts + forecast.VERDICT_SECONDS)
        share = dataclasses.replace(options, time_budget=options.time_budget / len(self._placers))
        return [
            Search(point, catalog, placer, self._racer, share, self._progress, replayed, precision)
            for point, placer in enumerate(self._placers)
        ]

    def _search(self, searches: list[Search], signals: interrupts.Interrupts) -> bool:
        """Says whether it was interrupted. What it has found cannot be interrupted in turn."""
        for search in searches:
            search.winner = None
        try:
            signals.allow()
            for search in searches:
                search.run()
            signals.ignore()
        except KeyboardInterrupt:
            if searches[0].winner or self._original or self._found[0]:
                signals.ignore()
            if not searches[0].winner:
                raise
            self._progress.say("Interrupted: finishing with the best placement so far")
            return True
        return False

    def _within_budget(self, spans: list[ranges.Span], outcome: Outcome, replayed: bool) -> bool:
        """If the held-out calls say that it is not, the next search aims that much lower."""
        assert self._budgeted is not None
        precision, held_out = self._budgeted.precision, self._budgeted.held_out
        if (error := held_out.error(outcome)) <= (most := held_out.budget.max_error):
            return True
        outcome.fault = f"the error {error:.3g} on the held-out calls, over --max-error {most:g}"
        if replayed:
            raise OptionError(f"--placement has {outcome.fault}. Allow more, or drop --placement.")
        self._progress.say(f"It has {outcome.fault}: placing again")
        reached = max(precision.whole.error(span.placement.candidates).cautious for span in spans)
        precision.tighten(reached * _TIGHTER * most / error)
        return False

    def _reject(self, placements: list[Placement], fault: str) -> None:
        pieces = [piece for each in placements for piece in self._placers[0].pieces(each)]
        reasons = blame(pieces, self.job.samples, fault, self._maker, self.runner)
        for piece, reason in reasons.items():
            self._measurers[0].reject(piece, reason)

    def _build(
        self, spans: list[ranges.Span], main: Placement, safe: Placement | None, saved: bool
    ) -> archive.Contents:
        job, graph, target = self.job, self._catalog.graph, self._catalog.target
        link = functools.partial(self._builder.model, saved=True) if saved else self._racer.link
        programs = [(span.least_work, link(span.placement.candidates)) for span in spans]
        plain_program = link(safe.candidates) if safe else None
        every = [*(program for _, program in programs), *filter(None, [plain_program])]
        model = job.original
        region, weights = model.region(model.nodes, model.inputs, model.outputs)
        sources = [name for program in every for name in program.sources]
        restored = _restored(spans, set(weights).difference(sources, model.defaults))
        sources += [factor.source for factors in restored.values() for factor in factors]
        metadata = model.metadata | {"narrow_integers_within": integers.safe_inputs(graph)}
        metadata |= {state.BUFFERS: {} if target.asynchronous else buffers.lengths(job.model)}
        metadata |= {"relax_only": True} if RELAX_DOMAIN in model.opsets else {}
        own = archive.Contents(
            target=target.name,
            threads=target.threads,
            needs=_needs(target, spans),
            program=programs[0][1],
            weights={name: graph.weight(name) for name in sources}
            | {name: model.constants[name] for name in weights if name not in restored}
            | model.defaults,
            defaults={name: name for name in model.defaults},
            limits=job.indices.limits,
            report={},
            ir=serialize(annotate(graph, main.candidates)),
            graph=region.to_blob(),
            graph_weights=weights,
            metadata=metadata,
            ranges=samples.ranges(job.model),
            work=sizes.stored(graph.work),
            others=tuple(programs[1:]),
            restored=restored,
            state=job.model.state,
            objects=self._builder.objects(every),
            plain=plain_program,
        )
        return in_turn(own, self._otherwise.contents) if self._otherwise else own

    def _built(
        self,
        contents: archive.Contents,
        searches: list[Search],
        spans: list[ranges.Span],
        outcome: Outcome,
        interrupted: bool,
    ) -> Built:
        costs = filter(None, map(self._placers[0].cost, self._catalog.candidates))
        times = {point: ms for span in spans for point, ms in span.times.items()}
        backends = frozenset(self._catalog.lineup.versions)
        return Built(
            self.job,
            contents,
            self._otherwise,
            interrupted,
            repeatable=all(would_recur(cost.fault) for cost in costs if cost.fault),
            measured=sum(measurer.measured for measurer in self._measurers),
            cached=sum(measurer.cached for measurer in self._measurers),
            ms=[times[search.point] or outcome.ms for search in searches],
            node_ms=[by_node(search) for search in searches],
            # There are no baselines with pins, or in a replay.
            unraced=[
                backends.difference(s.baselines if s.baselines or s.far_behind else backends)
                for s in searches
            ],
        )

    def _report(
        self,
        searches: list[Search],
        spans: list[ranges.Span],
        winner: Placement,
        outcome: Outcome,
        interrupted: bool,
    ) -> dict[str, Any]:
        catalog, first = self._catalog, searches[0]
        report = data.build(first, self._lowering, winner, outcome) | {
            "tolerance": self.checks.allowed(),
            "reference": self.checks.reference.description,
            "environment": data.environment(catalog, self._options.throughout),
            "notes": self._notes(spans),
            "search": first.course | ({"stopped": INTERRUPTED} if interrupted else {}),
        }
        if pairs := self.job.model.state:
            programs = [self._racer.trial(span.placement).program for span in spans]
            kept = [name for name in pairs.values() if all(name in p.in_place for p in programs)]
            report["state"] = {"pairs": pairs, "in_place": kept}
        if first.sizes:
            report |= data.over_ranges(catalog.graph, self._lowering, searches, spans)
        if self._budgeted:
            held_out, precision = self._budgeted.held_out, self._budgeted.precision
            report = with_budget(report, held_out, outcome, precision, first.placer, winner)
        return report

    def _notes(self, spans: list[ranges.Span]) -> list[str]:
        """What the user should know of the model, and of how far the module has been checked."""
        notes = [*self.job.notes, *self.checks.notes(bool(self._options.inputs))]
        for span in spans:
            for candidate in span.placement.candidates:
                if fault := self._hard.excused(candidate):
                    notes.append(
                        f"Only {candidate.backend.name} may run {candidate.group.nodes[0].name!r} "
                        f"here, and it gives {fault}. If such values can arrive, let another "
                        "backend take that node."
                    )
                    warnings.warn(notes[-1], stacklevel=2)
        return list(dict.fromkeys(notes))


def _restored(spans: list[ranges.Span], unread: set[str]) -> dict[str, tuple[Weight, ...]]:
    """Of the weights that no program reads, those that their rounded forms can stand in for."""
    candidates = (candidate for span in spans for candidate in span.placement.candidates)
    return {
        name: tuple(factors)
        for candidate in candidates
        if candidate.variant.narrow
        for name, factors in candidate.variant.narrow.restores.items()
        if name in unread
    }


def _needs(target: Target, spans: list[ranges.Span]) -> dict[str, Any]:
    """The target's, and the instructions beyond those that any placed kernel uses."""
    candidates = (candidate for span in spans for candidate in span.placement.candidates)
    if more := {flag for candidate in candidates for flag in candidate.variant.needs}:
        return target.needs | {"flags": sorted(more.union(target.needs["flags"]))}
    return target.needs


def _reference(catalog: Catalog, builder: Builder, runner: TrialRunner) -> Reference:
    model, untuned = catalog.graph.model, catalog.offers[registry.UNTUNED]
    if model.origin is not None:
        return RelaxReference(untuned, builder, runner)
    try:
        return OnnxRuntimeReference(model, catalog.target.threads)
    except UnavailableError:
        return UntunedReference(untuned, builder, runner)
