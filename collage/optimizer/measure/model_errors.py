"""The error of whole placements on the user's calls, which is what decides."""

import math
from collections.abc import Callable, Sequence

from collage.optimizer.accuracy.budget import Budget, Error, over_calls
from collage.optimizer.accuracy.checks import Checks
from collage.optimizer.candidates.offers import Candidate
from collage.optimizer.candidates.roundings import Rounding, roundings
from collage.optimizer.lower.build import Builder, BuildError
from collage.optimizer.measure.isolation import TrialRunner, timeout
from collage.optimizer.measure.stored_errors import StoredErrors
from collage.optimizer.measure.trials import TrialMaker
from collage.runtime.compare import Tolerance
from collage.runtime.jobs import Check
from collage.runtime.source import hash_of
from collage.runtime.spec import Arrays
from collage.workers.process import WorkerError

_FAILED = Error(math.inf, math.inf)


class ModelErrors:
    """Placements that round alike are measured once, whatever their tiles and layouts."""

    def __init__(
        self,
        budget: Budget,
        calls: Sequence[Arrays],
        checks: Checks,
        builder: Builder,
        maker: TrialMaker,
        runner: TrialRunner,
        stored: StoredErrors,
    ) -> None:
        """`calls` are among the samples of `checks`, which has the reference's answers."""
        self._budget, self._calls, self._checks = budget, calls, checks
        self._builder, self._maker, self._runner, self._stored = builder, maker, runner, stored
        self._known: dict[frozenset[Rounding], Error] = {frozenset(): Error(0.0, 0.0)}
        self._on_others: dict[tuple[frozenset[Rounding], str], Error] = {}

    def known(self, candidates: Sequence[Candidate]) -> Error | None:
        return self._known.get(roundings(candidates))

    def error(self, candidates: Sequence[Candidate]) -> Error:
        if (own := roundings(candidates)) not in self._known:
            real = set(map(id, self._calls))
            checks = [check for check in self._checks.calls if id(check[0]) in real]
            self._known[own] = self._recalled(own, [], lambda: self._measure(checks, candidates))
        return self._known[own]

    def on_others(self, calls: Sequence[Arrays], candidates: Sequence[Candidate]) -> Error:
        """Those of them that fail a guard do not count, since they would take the plain path."""

        def measure() -> Error:
            wanted = self._checks.reference.each(calls, list(self._checks.calls[0][1]))
            checks = [(*pair, Tolerance(0.0)) for pair in zip(calls, wanted, strict=True)]
            return self._measure(checks, candidates, refusable=True)

        data = hash_of([call[name] for call in calls for name in sorted(call)])
        if (key := (roundings(candidates), data)) not in self._on_others:
            self._on_others[key] = self._recalled(key[0], [data], measure)
        return self._on_others[key]

    def _recalled(
        self, own: frozenset[Rounding], more: list[str], measure: Callable[[], Error]
    ) -> Error:
        """The cache cannot tell one metric from another, so it keeps only the usual error."""
        if self._budget.metric:
            return measure()
        key = sorted(map(self._stored.key, own)), *more
        mean, cautious = (self._stored.get(part, *key) for part in ("mean", "cautious"))
        if mean is not None and cautious is not None:
            return Error(mean, cautious)
        error = measure()
        self._stored.put(error.mean, "mean", *key)
        self._stored.put(error.cautious, "cautious", *key)
        return error

    def _measure(
        self, checks: Sequence[Check], candidates: Sequence[Candidate], refusable: bool = False
    ) -> Error:
        calls = [(inputs, self._checks.sizes(inputs)) for inputs, _, _ in checks]
        try:
            trial = self._maker.of_model(self._builder.model(candidates), checks[0], calls[0][1])
        except BuildError:
            return _FAILED
        job = self._runner.bench.answers, trial.program, trial.weights, calls, refusable
        answers = self._runner.call(*job, timeout=timeout([trial], len(calls)))
        if isinstance(answers, WorkerError):
            return _FAILED
        pairs = zip(answers, checks, strict=True)
        errors = [self._budget.of_call(got, want) for got, (_, want, _) in pairs if got]
        return over_calls(errors or [[0.0]])
