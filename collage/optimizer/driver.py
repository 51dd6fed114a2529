"""Taking each part of a plan through the pipeline, and making one module of the results."""

import contextlib
import errno
import itertools
import os
import tempfile
import time
from dataclasses import replace
from typing import Any

import onnx

from collage.errors import ModelError, disk_full
from collage.graph.model import Model
from collage.optimizer import opening, pieces
from collage.optimizer.alternatives import Choice, fastest, replayed
from collage.optimizer.built import Built, Needs, all_needs, joined
from collage.optimizer.frontend.load import model_file
from collage.optimizer.frontend.plan import Part, Plan
from collage.optimizer.frontend.samples.stored import with_unread
from collage.optimizer.frontend.traffic import Stratum
from collage.optimizer.placement import forecast
from collage.optimizer.report import verdict
from collage.optimizer.report.read import read_placement, when_guarded
from collage.optimizer.report.write import write
from collage.optimizer.results import Results
from collage.optimizer.rivals.engines import against_engines
from collage.runtime.format.archive import Contents
from collage.settings.options import Options
from collage.workers import interrupts
from collage.workers.process import JobRunner
from collage.workers.progress import Progress
from collage.workers.scratch import keeping_worker, scratch

Report = dict[str, Any]
Race = dict[str, Any] | str
"""The module against the engines, as `verdict.speedup` gives it, or why there was no race."""

_NO_SPACE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def dry_run(plan: Plan, options: Options) -> Report:
    first, *others = reports = [opening.dry_run(part.job, part.options) for part in plan.parts]
    for key in ("candidates", "rejected", "fallback", "engine_only") if others else ():
        first[key] = [item for report in reports for item in report[key]]
    first["estimated_seconds"] = sum(report["estimated_seconds"] for report in reports)
    first["supports"] = _supports(reports)
    first["engine_only_share"] = max(report["engine_only_share"] for report in reports)
    return write(first | {"notes": plan.notes}, options.report)


def optimize(
    plan: Plan, options: Options, progress: Progress, results: Results, started: float
) -> Contents:
    """SIGTERM is left to end the process, unless the program has said that it may interrupt."""
    with interrupts.handled(terminate=False) as signals, contextlib.ExitStack() as stack:
        try:
            worker = None if options.cluster else stack.enter_context(keeping_worker())
            fixed = {name: value.tolist() for name, value in plan.fixed.items()}
            contenders: frozenset[str] = frozenset()
            while True:
                chosen, faults = _chosen(plan, options, progress, signals, contenders)
                contents, first = replace(_joined(plan, chosen, faults), fixed=fixed), chosen[0][1]
                contents = _in_pieces(
                    contents, plan, options, None if first.interrupted else worker
                )
                races = _raced(contents, plan, first, options, worker, progress)
                if contenders or not (contenders := _underrated(first.best, races)):
                    break
                progress.say(f"Placing again, against {' and '.join(sorted(contenders))} alone")
        except OSError as error:
            if error.errno in _NO_SPACE:
                raise disk_full(tempfile.gettempdir()) from error
            raise
        stack.close()
        report = _with_verdict(contents.report, races, plan.traffic)
        report |= {"optimize_seconds": time.perf_counter() - started}
        report["notes"] = list(dict.fromkeys([*plan.remarks, *report["notes"]]))
        report |= {"fixed": fixed} if fixed else {}
        contents = replace(contents, report=write(report, options.report))
        if all(choice.final for _, choice in chosen) and not _winner(report["speedup"] or ""):
            results.keep(contents)  # another run has no reason to do better
        return contents


def _in_pieces(
    contents: Contents, plan: Plan, options: Options, worker: JobRunner | None
) -> Contents:
    cut, row = pieces.chosen(contents, [part.job for part in plan.parts], options, worker)
    rewrites = [*contents.report["rewrites"], row.as_json]
    return replace(contents, pieces=cut, report=contents.report | {"rewrites": rewrites})


def _winner(race: Race) -> str | None:
    """The engine that has beaten the module, if one has."""
    return None if isinstance(race, str) or verdict.outcome(race) != "loss" else str(race["over"])


def _underrated(built: Built, races: list[Race]) -> frozenset[str]:
    """The engines that beat the module, though their costs had kept them out of its own race."""
    winners = set(map(_winner, races))
    return frozenset(name for unraced in built.unraced for name in unraced if name in winners)


def _raced(
    contents: Contents,
    plan: Plan,
    first: Choice,
    options: Options,
    worker: JobRunner | None,
    progress: Progress,
) -> list[Race]:
    """On each stratum of the user's calls, or else at each of the first part's points."""
    if why := _no_race(plan, options, first):
        return [why]
    assert worker is not None
    progress.stage(forecast.VERDICT_SECONDS, 0)
    progress.doing("Racing the engines")
    points = first.best.job.points[: len(first.best.ms)]
    made_up = [[with_unread(contents, call) | plan.fixed] for call in points]
    with scratch() as folder:
        parts = [stratum.calls for stratum in plan.traffic] or made_up
        return against_engines(contents, model_file(plan.source, folder), parts, worker)


def _with_verdict(report: Report, races: list[Race], traffic: list[Stratum]) -> Report:
    pairs = zip(races, traffic, strict=False)
    parts: list[Report]
    parts = [r | {"when": s.when, "calls": s.count} for r, s in pairs if not isinstance(r, str)]
    if parts and set.intersection(*(set(part["engines"]) for part in parts)):
        return report | {"speedup": verdict.combined(parts)}
    if parts:
        races = ["no one engine runs all the calls"]
    found = [
        {"speedup": None, "not_raced": r} if isinstance(r, str) else {"speedup": r} for r in races
    ]
    if "points" in report:
        both = itertools.zip_longest(report["points"], found, fillvalue=found[0])
        report = report | {"points": [point | own for point, own in both]}
    return report | found[0]


def _no_race(plan: Plan, options: Options, first: Choice) -> str | None:
    if not options.race:
        return "--no-race was given"
    if options.cluster:
        return "it was measured on a cluster"
    if not isinstance(plan.source, str | os.PathLike | onnx.ModelProto):
        return "the model is not an ONNX file"
    return "it was interrupted" if first.interrupted else None


def _chosen(
    plan: Plan,
    options: Options,
    progress: Progress,
    signals: interrupts.Interrupts,
    contenders: frozenset[str],
) -> tuple[list[tuple[Part, Choice]], dict[str, ModelError]]:
    """The best graph of each part, and by their labels why any others have none."""
    chosen, faults = list[tuple[Part, Choice]](), dict[str, ModelError]()
    if len(options.levels) > 1:  # so that a wrong one is refused before the others are built
        for part in plan.parts:
            opening.check_target(part.options)
    for at, part in enumerate(plan.parts):
        own = part.options
        replay = None if own.placement is None else read_placement(own.placement, part.label)
        if any(choice.interrupted for _, choice in chosen):
            own = replace(own, search="op", rewrites="off")
        if part.label:
            progress.say(f"For {part.label}")
        try:
            with opening.opened(
                own, progress, signals, contenders, len(plan.parts) - at - 1
            ) as start:
                if replay:
                    chosen.append((part, replayed(part.job, start, own, replay)))
                else:
                    chosen.append((part, fastest(part.job, start, own, progress)))
        except ModelError as fault:
            faults[part.label] = fault
    if not chosen or (faults and options.pin):
        raise next(iter(faults.values()))
    return chosen, faults


def _joined(
    plan: Plan, chosen: list[tuple[Part, Choice]], faults: dict[str, ModelError]
) -> Contents:
    placed = [each for _, choice in chosen for each in choice.placed]
    counts = {"measured": sum(b.measured for b in placed), "cached": sum(b.cached for b in placed)}
    part, first = chosen[0]
    if not part.label and not first.best.otherwise:
        return replace(first.best.contents, report=first.report | counts)
    levels: dict[str | None, Needs] = {}
    parts, reports = [], []
    for part, choice in chosen:
        cpu, best = part.options.cpu, choice.best
        needs = all_needs(each.best.contents.needs for p, each in chosen if p.options.cpu == cpu)
        # Two levels that need the same of a CPU are one, of which the first is the better.
        if cpu in levels or needs not in levels.values():
            levels[cpu] = needs
            parts.append((best.contents, part.case.when if part.case else {}, needs))
            reports.append(choice.report | {"when": part.label or "calls that pass its guards"})
            if best.otherwise:
                reports.append(best.otherwise.contents.report | {"when": when_guarded(part.label)})
    notes = [note for report in reports for note in report["notes"]]
    notes += [f"An engine runs the calls with {case}. {fault}" for case, fault in faults.items()]
    more = {"branches": reports[1:], "supports": _supports(reports), "notes": notes}
    base = _with_branches(first.best.contents, plan.whole) if plan.whole else first.best.contents
    return replace(joined(base, parts), report=reports[0] | counts | more)


def _with_branches(contents: Contents, model: Model) -> Contents:
    """With the model that an engine runs, and only the weights of that."""
    region, names = model.region(model.nodes, model.inputs, model.outputs)
    return replace(
        contents,
        declared=region.inputs,
        weights={name: model.constants[name] for name in names},
        graph=region.to_blob(),
        graph_weights=names,
        restored={},
        metadata=contents.metadata | {"narrow_integers_within": 0},
    )


def _supports(reports: list[Report]) -> dict[str, list[str]]:
    """A node that is in several parts is supported by a backend that takes it in all of them."""
    found: dict[str, list[str]] = {}
    for node, able in (pair for report in reports for pair in report["supports"].items()):
        found[node] = [name for name in found.get(node, able) if name in able]
    return found
