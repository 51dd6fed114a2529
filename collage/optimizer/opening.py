"""Opening the device and the cache for the pipeline, or listing what it would measure."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from collage.backends import registry
from collage.cache import Cache, default_folder
from collage.optimizer.accuracy.calibration import Calibrator
from collage.optimizer.accuracy.reference import OnnxRuntimeReference
from collage.optimizer.built import Built
from collage.optimizer.candidates.catalog import Catalog
from collage.optimizer.frontend.importer import import_model
from collage.optimizer.frontend.job import Job
from collage.optimizer.pipeline import Run
from collage.optimizer.placement import forecast
from collage.optimizer.report import data
from collage.settings.options import Options
from collage.targets import target_class
from collage.targets.base import Target
from collage.workers import interrupts
from collage.workers.process import JobRunner
from collage.workers.progress import Progress
from collage.workers.scratch import local_worker, scratch


def check_target(options: Options) -> None:
    """Refuse a level that this machine cannot measure."""
    if not options.cluster:
        target_class(registry.choose(options).target)(options)


def dry_run(job: Job, options: Options) -> dict[str, Any]:
    lineup = registry.choose(options)
    graph = import_model(job.model, job.indices)
    catalog = Catalog(graph, lineup, target_class(lineup.target)(options), options.pin)
    cache = Cache.existing(options.cache_dir or default_folder())
    with contextlib.closing(cache) if cache else contextlib.nullcontext():
        for backend in lineup.backends.values():
            backend.preview(catalog, cache, options)
        catalog.add_usual()
    if options.max_error is not None:
        reference = OnnxRuntimeReference(job.model, catalog.target.threads)
        catalog.add_narrow(Calibrator(graph, reference, job.real, options.formats))
    return data.listing(catalog) | {"estimated_seconds": forecast.seconds(catalog, options)}


Start = Callable[[Job, Run | None, Built | None], Run]
"""Begins on a model. A rewritten one is given the run of the original, whose answers it owes, and
the module for any calls that it refuses."""


@contextlib.contextmanager
def opened(
    options: Options,
    progress: Progress,
    signals: interrupts.Interrupts,
    contenders: frozenset[str],
    later_parts: int,
) -> Iterator[Start]:
    """The device and the cache, for some graphs. `contenders` race whatever their costs are."""
    lineup = registry.choose(options)
    with contextlib.ExitStack() as stack:
        target, worker = _device(lineup.target, options, progress, stack)
        target.probe()
        if options.max_error is not None:
            from threadpoolctl import threadpool_limits

            # Fitting makes many small products, for which NumPy's threads only wait on each other.
            stack.enter_context(threadpool_limits(1, "blas"))
        progress.say(f"Target {target.name}, with {', '.join(lineup.chosen)}")
        cache = Cache(options.cache_dir or default_folder())
        stack.callback(cache.close)

        def start(job: Job, original: Run | None, otherwise: Built | None) -> Run:
            own = registry.choose(options) if original else lineup  # a backend may keep state
            catalog = Catalog(import_model(job.model, job.indices), own, target, options.pin)
            parts = catalog, cache, worker, stack.enter_context(scratch())
            return Run(
                job,
                options,
                progress,
                *parts,
                signals,
                contenders,
                original,
                otherwise,
                later_parts,
            )

        yield start


def _device(
    name: str, options: Options, progress: Progress, stack: contextlib.ExitStack
) -> tuple[Target, JobRunner]:
    """What to build for, and where to measure."""
    if not options.cluster:
        return target_class(name)(options), stack.enter_context(local_worker())
    from collage.workers.cluster import Cluster

    cluster = stack.enter_context(Cluster(options.cluster, name))
    target = target_class(name).like(options, cluster.kind)
    progress.say(f"Measuring on the workers at {options.cluster} that have: {target.device}")
    return target, cluster
