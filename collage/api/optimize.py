"""`collage.optimize`. Bad input is refused here, before the compiler's slow import."""

import inspect
import os
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

from collage.api.module import Module
from collage.backends.registry import check_gpu, check_names, choose
from collage.errors import SpeedupError
from collage.optimizer.frontend.plan import planned
from collage.optimizer.report import verdict
from collage.optimizer.report.terminal import printable
from collage.optimizer.report.write import write
from collage.optimizer.results import Results
from collage.runtime import host, recording
from collage.runtime.files import check_writable, destination
from collage.runtime.format.archive import Contents
from collage.settings.options import DECLARED, Options
from collage.workers.progress import Progress

REPORT_NAME = "report.json"


def optimize(
    model: Any,
    *,
    config: str | os.PathLike[str] | None = None,
    progress: bool | None = None,
    **settings: Any,
) -> Any:
    """Find the fastest placement of a model, and build it into one checked `Module`.

    `model` is a path, "workload:NAME", an `onnx.ModelProto`, or a Relax `IRModule`, of which
    `function` picks one. The other keywords are the flags of `collage optimize`, and `None` means
    the default. With `dry_run`, the result is a dict that lists the candidates. `progress` shows
    bars on stderr; by default, on a terminal. `config` is a YAML file of the same settings, for
    the keywords that are not given. `metric` may be a function of (outputs, reference) that gives
    the error of one call. `race=False` is `--no-race`.
    """
    started = time.perf_counter()
    if config is not None:
        from collage.api.config.file import with_config

        settings = with_config(config, model, settings)
    options = Options.parse(**settings)
    options.check_together()
    options, notes = _for_the_bridge(options)
    check_names(options)
    check_gpu(options)
    if options.report:
        check_writable(file := destination(settings["report"], REPORT_NAME))
        options = replace(options, report=file)
    if options.threads and not options.cluster:  # a cluster's workers have CPUs of their own
        options = replace(options, threads=host.thread_count(options.threads))
    plan = planned(model, options, lambda: choose(options).target)

    shown = Progress(progress)
    for note in (*notes, *plan.notes):
        shown.say(printable(note))

    results = None if options.dry_run else Results(plan, options)
    if results and (contents := results.recall()):
        report_now = contents.report | {"optimize_seconds": time.perf_counter() - started}
        contents = replace(contents, report=write(report_now, options.report))
        return _finished(contents, options)

    driver = _driver()
    if results is None:
        return driver.dry_run(plan, options)
    with shown:
        return _finished(driver.optimize(plan, options, shown, results, started), options)


def _for_the_bridge(options: Options) -> tuple[Options, list[str]]:
    """Outside Python only Collage's own kernels run, so no other backend is the default there."""
    folders = (each for each in options.inputs if isinstance(each, Path))
    chosen = options.backends or options.pin or options.target == "cuda"
    if chosen or not any(map(recording.is_bridged, folders)):
        return options, []
    note = "The calls came from outside Python, so the module gets only Collage's own kernels."
    return replace(options, backends=("tvm-tiled",)), [note]


def _finished(contents: Contents, options: Options) -> Module:
    least, found = options.require_speedup, contents.report.get("speedup")
    if least is not None and not (found and found["median"] >= least):
        text = f"The module does not meet --require-speedup {least:g}."
        raise SpeedupError(f"{text} {verdict.line(contents.report)}", contents.report)
    contents = replace(contents, metadata=contents.metadata | {"all_cores": not options.threads})
    # What a cluster has measured may be for a device that is not here.
    return Module(contents, contents.threads, start=options.cluster is None)


def _with_each_option(signature: inspect.Signature) -> inspect.Signature:
    *own, _ = signature.parameters.values()
    each = (own[-1].replace(name=name, annotation=signature.empty) for name in DECLARED)
    return signature.replace(parameters=[*own, *each])


vars(optimize)["__signature__"] = _with_each_option(inspect.signature(optimize))


def _driver() -> Any:
    from collage.runtime.ffi import hidden

    with hidden("torch"):  # Relax would import it, which is slow
        from collage.optimizer import driver
    return driver
