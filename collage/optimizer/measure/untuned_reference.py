"""The reference for a Relax function, and where ONNX Runtime is not installed."""

import functools
from collections.abc import Iterator, Sequence

from collage.errors import ModelError
from collage.graph.sizes import measure
from collage.optimizer.accuracy.reference import Reference
from collage.optimizer.candidates.offers import Offers
from collage.optimizer.frontend.from_relax import original
from collage.optimizer.lower.build import Builder, BuildError
from collage.optimizer.measure.isolation import TrialRunner
from collage.runtime.spec import Arrays
from collage.workers import forked
from collage.workers.process import WorkerError

_TIMEOUT_SECONDS = 3600.0


class UntunedReference(Reference):
    """Each node as its own untuned TVM kernel. It cannot show a fault in TVM's own import."""

    description = "the untuned TVM build, since ONNX Runtime is not installed"
    _fix = "ONNX Runtime may be able to. Run: pip install onnxruntime"

    def __init__(self, untuned: Offers, builder: Builder, runner: TrialRunner) -> None:
        self._builder, self._runner, self._graph = builder, runner, untuned.graph
        self._candidates = []
        for node in self._graph.nodes:
            if not (matches := untuned.exactly((node.index,))):
                refusals = (r for m, r in untuned.refusals.items() if m.group.nodes == [node])
                why = next(refusals, node.opaque or "TVM has no kernel for it")
                raise ModelError(
                    f"No backend can run node {node.name!r} ({node.op}): {why}. {self._fix}"
                )
            self._candidates.append(untuned.candidates(matches[0])[0])

    def each(self, calls: Sequence[Arrays], names: Sequence[str]) -> Iterator[Arrays]:
        try:
            program = self._builder.model(self._candidates, names)
            weights = {name: self._graph.constants[name] for name in program.sources}
            job = self._runner.bench.evaluate
            for inputs in calls:
                arguments = (program, weights, inputs, measure(self._graph.model.symbols, inputs))
                answer = self._runner.call(job, *arguments, timeout=_TIMEOUT_SECONDS)
                if isinstance(answer, WorkerError):
                    raise answer
                yield answer
        except (BuildError, WorkerError) as error:
            raise ModelError(
                f"Untuned TVM cannot run the model: it {error}. {self._fix}"
            ) from error


class RelaxReference(UntunedReference):
    """The outputs come from TVM's own build of the user's function, so a fault in export shows."""

    description = "the untuned TVM build of the Relax function"
    _fix = "Check the function and its inputs, or write that part with other operators."

    def each(self, calls: Sequence[Arrays], names: Sequence[str]) -> Iterator[Arrays]:
        model = self._graph.model
        if list(names) == model.outputs:
            job = functools.partial(original.answers, model, calls)
            ((_, answers),) = forked.run([job], 1, _TIMEOUT_SECONDS)
            if not isinstance(answers, WorkerError):
                return iter(answers)
            self.description = f"untuned TVM, node by node. Its own build failed with {answers}"
        return super().each(calls, names)
