"""`collage.optimize`. Bad input is refused here, before the compiler's slow import."""

import contextlib
import os
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

from numpy.typing import ArrayLike

from collage.api.module import Module
from collage.backends.registry import check_gpu, check_names, choose
from collage.cache import Cache, default_folder
from collage.optimizer.frontend.plan import planned
from collage.optimizer.report.terminal import printable
from collage.optimizer.report.write import write
from collage.optimizer.results import Results
from collage.runtime import host
from collage.runtime.files import check_writable, destination
from collage.settings.options import Options
from collage.workers.progress import Progress

REPORT_NAME = "report.json"

PathLike = str | os.PathLike[str]
Data = PathLike | Mapping[str, Any]
Size = int | str | range | tuple[int, int]


def optimize(
    model: Any,
    *,
    backends: str | Iterable[Any] | None = None,
    target: str | None = None,
    input_shapes: Mapping[str, Sequence[Size | None] | str] | Iterable[str] | None = None,
    dims: Mapping[str, Size] | Iterable[str] | None = None,
    inputs: Data | ArrayLike | Iterable[Data] | None = None,
    seed: int | None = None,
    cpu: str | Iterable[str] | None = None,
    threads: int | None = None,
    search: str | None = None,
    time_budget: float | None = None,
    tune_trials: int | None = None,
    precision: str | None = None,
    max_error: float | None = None,
    metric: Callable[[dict[str, Any], dict[str, Any]], float] | None = None,
    atol: float | None = None,
    rtol: float | None = None,
    pin: Mapping[str, str] | Iterable[str] | None = None,
    placement: Data | None = None,
    report: PathLike | None = None,
    cache_dir: PathLike | None = None,
    cluster: str | None = None,
    config: PathLike | None = None,
    dry_run: bool | None = None,
    progress: bool | None = None,
    function: str | None = None,
    fix: Mapping[str, ArrayLike] | Iterable[str] | None = None,
    state: Mapping[str, str] | Iterable[str] | None = None,
    race: bool | None = None,
) -> Any:
    """Find the fastest placement of a model, and build it into one checked `Module`.

    `model` is a path, "workload:NAME", an `onnx.ModelProto`, or a Relax `IRModule`, of which
    `function` picks one. The other keywords are the flags of `collage optimize`, and `None` means
    the default. With `dry_run`, the result is a dict that lists the candidates. `progress` shows
    bars on stderr; by default, on a terminal. `config` is a YAML file of the same settings, for
    the keywords that are not given. `metric(outputs, reference)` is the error of one call, for
    `max_error` to limit in place of the relative L2 distance. `race=False` is `--no-race`.
    """
    settings = {key: value for key, value in locals().items() if key not in ("model", "progress")}
    started = time.perf_counter()
    if settings.pop("config") is not None:
        from collage.api.config.file import with_config

        settings = with_config(config, model, settings)
    options = Options.parse(**settings)
    options.check_budget()
    check_names(options)
    check_gpu(options)
    if options.report:
        check_writable(file := destination(settings["report"], REPORT_NAME))
        options = replace(options, report=file)
    if options.threads and not options.cluster:  # a cluster's workers have CPUs of their own
        options = replace(options, threads=host.thread_count(options.threads))
    plan = planned(model, options, lambda: choose(options).target)

    shown = Progress(progress)
    for note in plan.notes:
        shown.say(printable(note))

    results = None if options.dry_run else Results(plan, options)
    if results and (contents := results.recall()):
        report_now = contents.report | {"optimize_seconds": time.perf_counter() - started}
        return Module(replace(contents, report=write(report_now, options.report)), contents.threads)

    driver = _driver(options)
    if results is None:
        return driver.dry_run(plan, options)
    contents = driver.optimize(plan, options, shown, results, started)
    # What a cluster has measured may be for a device that is not here.
    return Module(contents, contents.threads, start=options.cluster is None)


def _driver(options: Options) -> Any:
    """The compiler takes a second to import, in which another core can build the executor."""
    from collage.runtime.ffi import hidden
    from collage.targets import executor

    def build_executor() -> None:
        with contextlib.closing(Cache(options.cache_dir or default_folder())) as cache:
            executor.cached(cache)

    with ThreadPoolExecutor(1) as pool, hidden("torch"):  # Relax would import it, which is slow
        if not options.dry_run and "collage.optimizer.driver" not in sys.modules:
            pool.submit(build_executor)  # what it raises is raised again where it is needed
        from collage.optimizer import driver
    return driver
