"""The final check, of the module as a saved file."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from collage.optimizer.accuracy.budget import Budget, over_calls, relative_l2
from collage.optimizer.accuracy.checks import Checks, unlimited
from collage.optimizer.accuracy.reference import Reference
from collage.optimizer.measure.isolation import TrialRunner, timeout
from collage.runtime.compare import Tolerance
from collage.runtime.format import archive
from collage.runtime.jobs import Check, Outcome, Trial
from collage.runtime.program import Program
from collage.runtime.spec import Arrays
from collage.runtime.timing import turn_seconds
from collage.workers.process import WorkerError

_SURELY_WRONG, _UNUSUAL = 0.5, 4.0  # a relative error, and times that of the worst real call
_TURNS = 8


@dataclass(frozen=True)
class HeldOut:
    """The calls that took no part in any choice, and the budget to judge them by."""

    budget: Budget
    calls: Sequence[Arrays]
    real: Sequence[Arrays]
    """The user's other calls."""
    reference: Reference
    outputs: Sequence[str]

    @cached_property
    def checks(self) -> list[Check]:
        answers = self.reference.each(self.calls, self.outputs)
        return [
            (call, want, Tolerance(0.0)) for call, want in zip(self.calls, answers, strict=True)
        ]

    def error(self, outcome: Outcome) -> float:
        pairs = zip(outcome.answers[-len(self.calls) :], self.checks, strict=True)
        return over_calls([self.budget.of_call(got, want) for got, (_, want, _) in pairs]).mean


def verify(
    contents: archive.Contents,
    path: Path,
    trial: Trial,
    predicted_ms: float,
    checks: Checks,
    runner: TrialRunner,
    held_out: HeldOut | None = None,
    narrow: bool = False,
) -> Outcome:
    """Save, reload in the worker, compare on every sample, and time. `trial` sets the patience.

    The outcome has the answers for any calls that are held out.
    """
    archive.write(contents, path)
    replays = [each.replays for each in contents.every_program if isinstance(each, Program)]
    seconds, last = _TURNS * turn_seconds(predicted_ms), held_out.checks if held_out else []

    def attempt(calls: list[Check], kept: int) -> Outcome:
        for _ in range(2):  # once may be the machine's fault
            arguments, patience = (
                (path, calls, replays, seconds, kept),
                timeout([trial], len(calls)),
            )
            outcome = runner.call(runner.bench.verify, *arguments, timeout=patience)
            if not isinstance(outcome, WorkerError):
                return outcome
        return Outcome(str(outcome))

    if narrow and held_out:
        real = set(map(id, held_out.real))
        made_up = [check for check in checks.calls if id(check[0]) not in real]
        calls = [checks.calls[0], *made_up, *last]
        outcome = attempt(list(map(unlimited, calls)), len(calls) - 1)
        outcome.fault = outcome.fault or _far_off(outcome.answers, made_up, last)
        return outcome
    unjudged: list[Check] = [(inputs, {}, tolerance) for inputs, _, tolerance in last]
    outcome = attempt([*checks.calls, *unjudged], len(last))
    return attempt([*checks.calls, *unjudged], len(last)) if checks.widen([outcome]) else outcome


def _far_off(answers: list[Arrays], made_up: list[Check], real: list[Check]) -> str | None:
    """No budget holds for made-up data, but that alone has the extreme sizes, where bugs hide."""
    errors = [
        max((relative_l2(got[name], want) for name, want in unlimited(check)[1].items()), default=0)
        for got, check in zip(answers, [*made_up, *real], strict=True)
    ]
    worst, usual = max(errors[: len(made_up)], default=0), max(errors[len(made_up) :])
    if worst > max(_SURELY_WRONG, _UNUSUAL * usual):
        return f"wrong values at some size in its ranges: relative error {worst:.2g}"
    return None
