"""What a whole module must answer on each sample, and how nearly."""

from collections.abc import Iterable, Sequence
from functools import cached_property

import numpy as np

from collage.graph.model import Model
from collage.graph.sizes import measure
from collage.optimizer.accuracy.near_zero import magnitude
from collage.optimizer.accuracy.reference import Reference
from collage.optimizer.accuracy.tolerance import allowance, widened, widened_at_kinks
from collage.runtime.compare import Tolerance, distance, root_mean_square
from collage.runtime.jobs import Check, Outcome
from collage.runtime.spec import Arrays

_FAINT = 1e-2  # of the scale that an output is judged by
_ANY = 1e30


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
        self._model, self._reference, self._samples = model, reference, samples
        self._tolerance, self._threads, self._may_widen = tolerance, threads, lenient

    @cached_property
    def calls(self) -> list[Check]:
        """Each sample, with the reference's outputs for it and their tolerance."""
        model, calls = self._model, []
        answers = list(self._reference.each(self._samples, model.outputs))
        for inputs, expected in zip(self._samples, answers, strict=True):
            call = inputs, expected, self._tolerance
            calls.append(allowance(model, model.nodes, call, self.sizes(inputs), self._threads))
        return list(zip(self._samples, answers, calls, strict=True))

    def sizes(self, inputs: Arrays) -> dict[str, int]:
        return measure((symbol for symbol in self._model.symbols if symbol.given), inputs)

    def widen(self, outcomes: Iterable[Outcome]) -> bool:
        """Allow more, once, when a module of groups that are each right is not. Says if it did."""
        if not (self._may_widen and any(outcome.wrong for outcome in outcomes)):
            return False
        if self._model.origin is None:
            self.calls = widened(self._model, self.calls, self._threads)
        else:
            self.calls = widened_at_kinks(self._reference, self.calls)
        self._may_widen = False
        return True

    def uninformative(self) -> list[str]:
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

    def allowed(self) -> dict[str, float]:
        """For the report: what the whole model was allowed, and what its groups were."""
        base = self._tolerance
        allowed = [tolerance.rtol for _, _, tolerance in self.calls]
        for _, expected, tolerance in self.calls:
            for name, slack in tolerance.slack.items():
                allowed.append(slack / (distance(expected[name], expected[name], False)[1] or 1))
        groups = {"groups_rtol": base.rtol} if max(allowed) > base.rtol else {}
        typical = [
            share * tolerance.slack[name] / (root_mean_square(want[name]) or 1)
            for _, want, tolerance in self.calls
            for name, share in tolerance.shares.items()
        ]
        groups |= {"rms_rtol": max(typical)} if typical else {}
        return {"rtol": max(allowed), "atol": base.atol} | groups


def unlimited(check: Check) -> Check:
    """For a module that a budget judges: floats need only the reference's shapes and NaNs."""
    inputs, expected, _ = check
    floats = {
        name: value
        for name, value in expected.items()
        if isinstance(value, np.ndarray) and value.dtype.kind == "f"
    }
    return inputs, floats, Tolerance(0.0, _ANY)
