"""Running trials in a worker, where a crash or a hang is laid to the one trial that caused it."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

from collage.errors import UnavailableError
from collage.optimizer.measure.batching import heats
from collage.runtime.jobs import Bench, Outcome, Trial
from collage.runtime.program import Program
from collage.workers.process import JobRunner, Request, WorkerError

K = TypeVar("K")

TIMEOUT_SECONDS = 60.0
"""For one small candidate. More is allowed in step with its work and its weights."""

_SLOWEST_RATE = 2e8  # operations a second, below which a kernel counts as hung
_SLOWEST_LOAD = 1e7  # bytes of weights a second


class TrialRunner:
    """A fault of the machine is no trial's outcome: it is raised, as `UnavailableError`."""

    def __init__(self, worker: JobRunner, bench: Bench, cold: bool) -> None:
        """If `cold`, a piece is timed with its weights out of the CPU's caches."""
        self._worker, self.bench, self._cold = worker, bench, cold

    def measure(
        self, rivals: Iterable[Mapping[K, Trial]], relink: Callable[[K], Program] | None = None
    ) -> Iterator[dict[K, Outcome]]:
        """Check each set of rivals, and time those that are right in turns.

        Where rivals share a library, one's kernel may keep it from loading. Then `relink` gives
        each a library of its own.
        """
        return self._run(rivals, self.bench.measure, (self._cold,), relink=relink)

    def check(self, trials: Mapping[K, Trial]) -> dict[K, Outcome]:
        """Check each alone, and time none."""
        alone = ({key: trial} for key, trial in trials.items())
        return {k: o for part in self._run(alone, self.bench.check) for k, o in part.items()}

    def race(
        self, trials: Mapping[K, Trial], rounds: int, seconds: float
    ) -> Iterator[dict[K, Outcome]]:
        """Check whole models and race them. Each result is of those that ran side by side."""
        return self._run([trials], self.bench.race, (rounds, seconds), rounds)

    def call(self, job: Callable[..., Any], *arguments: Any, timeout: float) -> Any:
        """Any other job's result, or its `WorkerError`."""
        ((_, result),) = self._worker.each([Request(job, arguments, timeout)])
        return _unless_fatal(result)

    def _run(
        self,
        sets: Iterable[Mapping[K, Trial]],
        job: Callable[..., list[Outcome]],
        arguments: tuple[Any, ...] = (),
        repeats: int = 1,
        relink: Callable[[K], Program] | None = None,
    ) -> Iterator[dict[K, Outcome]]:
        requests = (
            Request(job, (list(heat.values()), *arguments), timeout(heat.values(), repeats), heat)
            for trials in sets
            for heat in heats(trials)
        )
        suspects: dict[K, Trial] = {}
        for request, result in self._worker.each(requests):
            heat: dict[K, Trial] = request.label
            if isinstance(_unless_fatal(result), WorkerError):
                result = [Outcome(str(result))] * len(heat)
            if len(heat) == 1 or any(outcome.ran for outcome in result):
                yield dict(zip(heat, result, strict=True))
            else:
                suspects |= heat
        alone = (
            {key: dataclasses.replace(trial, program=relink(key)) if relink else trial}
            for key, trial in suspects.items()
        )
        if suspects:
            yield from self._run(alone, job, arguments, repeats)


def timeout(trials: Iterable[Trial], repeats: int = 1) -> float:
    seconds = (repeats * t.work / _SLOWEST_RATE + t.weight_bytes / _SLOWEST_LOAD for t in trials)
    return TIMEOUT_SECONDS + sum(seconds)


def _unless_fatal(result: Any) -> Any:
    if isinstance(result, UnavailableError):
        raise UnavailableError(str(result))
    if isinstance(result, Exception) and not isinstance(result, WorkerError):
        raise result
    return result
