"""What a whole module must answer on each sample, and how nearly."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from collage.graph.model import Model
from collage.graph.sizes import measure
from collage.optimizer.accuracy.near_zero import magnitude
from collage.optimizer.accuracy.reference import OnnxRuntimeReference, Reference
from collage.optimizer.accuracy.tolerance import (
    allowance,
    at_full_accuracy,
    widened,
    widened_at_kinks,
)
from collage.runtime.compare import Tolerance, distance, root_mean_square
from collage.runtime.jobs import Check, Outcome
from collage.runtime.spec import Arrays

_FAINT = 1e-2  # of the scale that an output is judged by
_ANY = 1e30
_MOST, _MOST_TYPICAL = 0.15, 0.2
"""Of an output's largest magnitude, and of its root mean square. To allow more proves little."""


class Checks:
    """Every race and the final check go by one of these, so all hold a module to the same error."""

    def __init__(
        self,
        model: Model,
        reference: Reference,
        samples: Sequence[Arrays],
        tolerance: Tolerance,
        threads: int,
        lenient: bool,
    ) -> None:
        """If `lenient`, a model that is seen to amplify rounding is allowed its measured spread."""
        exact = at_full_accuracy(model) if isinstance(reference, OnnxRuntimeReference) else None
        self._model, self._samples, self._unrounded = model, samples, exact is not None
        self.reference = reference if exact is None else OnnxRuntimeReference(exact, threads)
        """Where a model only lets products round their inputs, the right answer does not."""
        if exact:
            self.reference.description += ", and no product's input rounded"
        self._tolerance, self._threads, self._may_widen = tolerance, threads, lenient

    @cached_property
    def calls(self) -> list[Check]:
        """Each sample, with the reference's outputs for it and their tolerance."""
        return self._checks(self._samples)

    def of(self, inputs: Arrays) -> Check:
        """A call that is not among the samples becomes one."""
        if all(inputs is not call for call, _, _ in self.calls):
            self.calls += self._checks([inputs])
        return next(check for check in self.calls if check[0] is inputs)

    def _checks(self, samples: Sequence[Arrays]) -> list[Check]:
        model, tolerances = self._model, []
        answers = list(self.reference.each(samples, model.outputs))
        for inputs, expected in zip(samples, answers, strict=True):
            call = inputs, expected, self._tolerance
            how = self.sizes(inputs), self._threads, self._unrounded
            tolerances.append(allowance(model, model.nodes, call, *how))
        return _with_loose(list(zip(samples, answers, tolerances, strict=True)))

    def sizes(self, inputs: Arrays) -> dict[str, int]:
        return measure((symbol for symbol in self._model.symbols if symbol.given), inputs)

    def widen(self, outcomes: Iterable[Outcome]) -> bool:
        """Allow more, once, when a module of groups that are each right is not. Says if it did."""
        if not (self._may_widen and any(outcome.wrong for outcome in outcomes)):
            return False
        if self._model.origin is None:
            self.calls = widened(self._model, self.calls, self._threads)
        else:
            self.calls = _with_loose(widened_at_kinks(self.reference, self.calls))
        self._may_widen = False
        return True

    def notes(self, real: bool) -> list[str]:
        """Where the check says little. `real` is whether the user has given any calls."""
        notes = []
        if faint := self._uninformative():
            fix = "calls on which it is not" if real else "a real call"
            notes.append(
                f"The output {faint[0]!r} is near zero on all the data that was checked, so that "
                f"says little about it. Give {fix} with --inputs X.npz."
            )
        if names := _unchecked(self.calls):
            worst = max(max(_allowed(call, names[0])) for call in self.calls)
            others = f" and {len(names) - 1} more" if names[1:] else ""
            fix = "Real calls may do better: give some with --inputs."
            fix = "Compare the module with the model by your own measure." if real else fix
            notes.append(
                f"It was not possible to check the output {names[0]!r}{others} closely: on this "
                f"data, right answers may have a relative error of {worst:.2g}. Each group was "
                f"checked by itself. {fix}"
            )
        if loose := [call for call in self.calls if call[2].loose]:
            typical = max(_allowed(call, name)[1] for call in loose for name in call[2].loose)
            notes.append(
                f"On {len(loose)} of the {len(self.calls)} calls that were checked, rounding alone "
                "moves a few values too far to judge them. There, the outputs that have them were "
                f"held only to a relative L2 error of {typical:.2g}."
            )
        return notes

    def _uninformative(self) -> list[str]:
        """The outputs that are so near zero on every sample that a zero would nearly pass."""
        return [
            name
            for name in self._model.outputs
            if all(
                name in tolerance.floors
                and magnitude(expected[name]) <= _FAINT * tolerance.floors[name]
                for _, expected, tolerance in self.calls
            )
        ]

    def allowed(self) -> dict[str, object]:
        """For the report: what the whole model was allowed, and what its groups were."""
        base, calls = self._tolerance, self.calls
        largest = [_allowed(c, name)[0] for c in calls for name in c[2].slack.keys() - c[2].loose]
        rtol = max([*largest, *(tolerance.rtol for _, _, tolerance in calls)])
        found: dict[str, object] = {"rtol": rtol, "atol": base.atol}
        if rtol > base.rtol:
            found["groups_rtol"] = base.rtol
        if typical := [_allowed(call, name)[1] for call in calls for name in call[2].shares]:
            found["rms_rtol"] = max(typical)
        if names := _unchecked(calls):
            found["unchecked"] = names
        return found


def _allowed(call: Check, name: str) -> tuple[float, float]:
    """What an output's slack comes to: of its largest magnitude, and of its root mean square."""
    _, expected, tolerance = call
    if not (slack := tolerance.slack.get(name, 0.0)):
        return 0.0, 0.0
    want, floor = expected[name], tolerance.floors.get(name, 0.0)
    largest = float(slack / (max(distance(want, want, False)[1], floor) or 1))
    if name not in tolerance.shares:
        return largest, 0.0
    return largest, float(
        tolerance.shares[name] * slack / (max(root_mean_square(want), floor) or 1)
    )


def _is_wide(call: Check, name: str, most_typical: float = math.inf) -> bool:
    """One step of an integer is the least that can be allowed, however few steps it has."""
    (largest, typical), (_, expected, tolerance) = _allowed(call, name), call
    if tolerance.slack.get(name, 0.0) <= 1 and _is_whole(expected[name]):
        return False
    return largest > max(_MOST, tolerance.rtol) or typical > max(most_typical, tolerance.rtol)


def _is_whole(value: object) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind in "iu"


def _unchecked(calls: Sequence[Check]) -> list[str]:
    """The outputs that neither the most typical call, the first, nor most calls check closely."""
    names = dict.fromkeys(name for _, _, tolerance in calls for name in tolerance.slack)
    wide = {name: [_is_wide(call, name, _MOST_TYPICAL) for call in calls] for name in names}
    return [name for name, own in wide.items() if own[0] and 2 * sum(own) >= len(own)]


def _with_loose(calls: list[Check]) -> list[Check]:
    """Marks where an output's largest difference says nothing.

    One that other calls check closely is left to its root mean square. One that none does, and in
    which a zero would pass, is chaotic: a few runs of the reference tell nothing of its extremes.
    """
    unchecked, marked = _unchecked(calls), []
    wild = [name for name in unchecked if any(min(_allowed(call, name)) >= 1 for call in calls)]
    for call in calls:
        inputs, expected, tolerance = call
        loose = frozenset(n for n in tolerance.shares if n not in unchecked and _is_wide(call, n))
        chaotic = frozenset(name for name in wild if _is_wide(call, name))
        marked.append((inputs, expected, replace(tolerance, loose=loose, chaotic=chaotic)))
    return marked


def unlimited(check: Check) -> Check:
    """For a module that a budget judges: floats need only the reference's shapes and NaNs."""
    inputs, expected, _ = check
    floats = {
        name: value
        for name, value in expected.items()
        if isinstance(value, np.ndarray) and value.dtype.kind == "f"
    }
    return inputs, floats, Tolerance(0.0, _ANY)
