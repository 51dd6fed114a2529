"""Taking each part of a plan through the pipeline, and making one module of the results."""

import contextlib
import errno
import itertools
import os
import tempfile
import time
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import onnx

from collage.errors import ModelError, disk_full
from collage.graph.model import Model
from collage.optimizer import pipeline
from collage.optimizer.frontend.load import model_file
from collage.optimizer.frontend.plan import Part, Plan
from collage.optimizer.frontend.samples.stored import with_unread
from collage.optimizer.measure.stored_costs import would_recur
from collage.optimizer.placement.search.evolution import INTERRUPTED
from collage.optimizer.report import verdict
from collage.optimizer.report.read import read_groups
from collage.optimizer.report.write import write
from collage.optimizer.results import Results
from collage.optimizer.rivals.engines import against_engines
from collage.runtime.format.archive import Branch, Contents
from collage.runtime.program import Program
from collage.settings.options import Options
from collage.workers import interrupts
from collage.workers.process import JobRunner
from collage.workers.progress import Progress
from collage.workers.scratch import keeping_worker, scratch

Report = dict[str, Any]

_NO_SPACE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def dry_run(plan: Plan, options: Options) -> Report:
    first, *others = reports = [pipeline.dry_run(part.job, part.options) for part in plan.parts]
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
                contents, first = _built(plan, options, progress, signals, contenders)
                contents = replace(contents, fixed=fixed)
                report = _raced(contents, plan, first, options, worker, progress)
                if contenders or not (contenders := _underrated(report)):
                    break
                progress.say(f"Placing again, against {' and '.join(sorted(contenders))} alone")
        except OSError as error:
            if error.errno in _NO_SPACE:
                raise disk_full(tempfile.gettempdir()) from error
            raise
        stack.close()
        report |= {"optimize_seconds": time.perf_counter() - started}
        report["notes"] = list(dict.fromkeys([*plan.remarks, *report["notes"]]))
        report |= {"fixed": fixed} if fixed else {}
        contents = replace(contents, report=write(report, options.report))
        if _is_final(contents.report):
            results.keep(contents)
        return contents


def _underrated(report: Report) -> frozenset[str]:
    """The engines that beat the module, though their costs had kept them out of its own race."""
    return frozenset(
        found["over"]
        for race in report.get("points", [report])
        if (found := race.get("speedup")) and verdict.outcome(found) == "loss"
        if found["over"] in report["environment"]["versions"].keys() - race["baselines"].keys()
        if race["baselines"]  # there are none with pins, or in a replay
    )


def _is_final(report: Report) -> bool:
    """Whether another run has no reason to do better: nothing cut it short, and it did not lose."""
    parts = [report, *report.get("branches", ())]
    failed = (row for part in parts for row in part["rejected"] if "variant" in row)
    return (
        all(part["search"].get("stopped") != INTERRUPTED for part in parts)
        and all(would_recur(row["reason"]) for row in failed)
        and not (report["speedup"] and verdict.outcome(report["speedup"]) == "loss")
    )


def _raced(
    contents: Contents,
    plan: Plan,
    first: Part,
    options: Options,
    worker: JobRunner | None,
    progress: Progress,
) -> Report:
    """The report with its verdict, at each size that the first part was measured at."""
    report = dict(contents.report)
    if why := _no_race(plan, options, report):
        return report | {"speedup": None, "not_raced": why}
    assert worker is not None
    progress.say("Racing the engines")
    points = report.get("points", [{"ms": report["latency_ms"]["p50"]}])
    calls = [with_unread(contents, call) | plan.fixed for call in first.job.points[: len(points)]]
    times = [point["ms"] or report["latency_ms"]["p50"] for point in points]
    with scratch() as folder:
        model = model_file(plan.source, folder)
        results = against_engines(contents, model, calls, times, worker)
    found = [
        {"speedup": None, "not_raced": each} if isinstance(each, str) else {"speedup": each}
        for each in results
    ]
    if "points" in report:
        report["points"] = [point | own for point, own in zip(points, found, strict=True)]
    return report | found[0]


def _no_race(plan: Plan, options: Options, report: Report) -> str | None:
    if not options.race:
        return "--no-race was given"
    if options.cluster:
        return "it was measured on a cluster"
    if not isinstance(plan.source, str | os.PathLike | onnx.ModelProto):
        return "the model is not an ONNX file"
    return "it was interrupted" if report["search"].get("stopped") == INTERRUPTED else None


def _built(
    plan: Plan,
    options: Options,
    progress: Progress,
    signals: interrupts.Interrupts,
    contenders: frozenset[str],
) -> tuple[Contents, Part]:
    """The module, and the first part that it has."""
    built: list[tuple[Part, Contents]] = []
    if len(options.levels) > 1:  # so that a wrong one is refused before the others are built
        for part in plan.parts:
            pipeline.check_target(part.options)
    faults: dict[str, ModelError] = {}
    for part in plan.parts:
        settings, case = part.options, part.label
        groups = None if options.placement is None else read_groups(options.placement, case)
        if any(each.report["search"].get("stopped") == INTERRUPTED for _, each in built):
            settings = replace(settings, search="op")
        if case:
            progress.say(f"For {case}")
        try:
            contents = pipeline.build(part.job, settings, groups, progress, signals, contenders)
            built.append((part, contents))
        except ModelError as fault:
            faults[case] = fault
    if not built or (faults and options.pin):
        raise next(iter(faults.values()))
    notes = [f"An engine runs the calls with {case}. {fault}" for case, fault in faults.items()]
    first, own = built[0]
    return _joined(plan, built, notes) if plan.parts[0].label else own, first


def _joined(plan: Plan, built: list[tuple[Part, Contents]], notes: list[str]) -> Contents:
    """The parts share their weights."""
    base = _with_branches(built[0][1], plan.whole) if plan.whole else built[0][1]
    weights, branches = dict(base.weights), []
    reports: list[Report] = []
    for part, own in built:
        read = dict.fromkeys(name for program in own.every_program for name in program.sources)
        renamed = {name: _added(weights, name, own.weights[name]) for name in read}
        main, *others = (_renamed(program, renamed) for program in own.programs)
        later = tuple(zip((work for work, _ in own.others), others, strict=True))
        needs = _needs(each.needs for other, each in built if other.options.cpu == part.options.cpu)
        when = part.case.when if part.case else {}
        plain = own.plain and _renamed(own.plain, renamed)
        branches.append(Branch(when, main, later, own.ranges, own.work, own.limits, needs, plain))
        reports.append(own.report | {"when": part.label})
    report: Report = reports[0] | {
        "branches": reports[1:],
        "supports": _supports(reports),
        "notes": [*(note for report in reports for note in report["notes"]), *notes],
        **{key: sum(report[key] for report in reports) for key in ("measured", "cached")},
    }
    sized = {spec.name: spec for each in branches[::-1] for spec in each.program.inputs}
    # Two levels that need the same of a CPU are one, of which the first is the better.
    levels = {part.options.cpu: each.needs for (part, _), each in zip(built, branches, strict=True)}
    firsts = {next(cpu for cpu in levels if levels[cpu] == needs) for needs in levels.values()}
    kept = [part.options.cpu in firsts for part, _ in built]
    report["branches"] = list(itertools.compress(reports, kept))[1:]
    return replace(
        base,
        **vars(branches[0]),
        branches=tuple(itertools.compress(branches, kept))[1:],
        declared=tuple(sized.get(spec.name, spec) for spec in base.declared),
        weights=weights,
        objects={symbol: code for _, own in built for symbol, code in own.objects.items()},
        report=report,
    )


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


def _added(weights: dict[str, np.ndarray], name: str, array: np.ndarray) -> str:
    """Its name among the weights, where one that is made for another part may have its own."""
    while (other := weights.setdefault(name, array)) is not array:
        if (other.dtype, other.shape) == (array.dtype, array.shape) and np.array_equal(
            other, array
        ):
            break
        name += "_"
    return name


def _renamed(program: Any, names: Mapping[str, str]) -> Program:
    assert isinstance(program, Program)
    externals = (replace(e, weights=tuple(names[n] for n in e.weights)) for e in program.externals)
    weights = tuple(replace(weight, source=names[weight.source]) for weight in program.weights)
    return replace(program, weights=weights, externals=tuple(externals))


def _needs(each: Iterable[dict[str, Any]]) -> dict[str, Any]:
    first, *others = each
    flags = {flag for needs in (first, *others) for flag in needs.get("flags", ())}
    return first | {"flags": sorted(flags)} if flags else first


def _supports(reports: list[Report]) -> dict[str, list[str]]:
    """A node that is in several parts is supported by a backend that takes it in all of them."""
    found: dict[str, list[str]] = {}
    for node, able in (pair for report in reports for pair in report["supports"].items()):
        found[node] = [name for name in found.get(node, able) if name in able]
    return found
