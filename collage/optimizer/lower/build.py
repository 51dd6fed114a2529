"""Compiling each kernel once, and linking any sequence of them into a program."""

import functools
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from collage.backends.api import TirKernel
from collage.cache import Cache
from collage.errors import CollageError, UsageError, first_line, is_shortage
from collage.graph import layout
from collage.optimizer.candidates.offers import Candidate
from collage.optimizer.lower.last_rows import tail
from collage.optimizer.lower.program import ProgramWriter
from collage.optimizer.lower.steps import Lowering, Piece, Port, Step, every, with_conversions
from collage.runtime import host
from collage.runtime.program import Program
from collage.workers import forked
from collage.workers.process import WorkerError

COMPILE_SECONDS = 600.0
"""For one kernel."""


class BuildError(CollageError):
    """A backend could not lower or compile a candidate."""

    @property
    def lasting(self) -> bool:
        """Whether it would happen again, unlike a crash, a hang or a lack of memory."""
        return not (
            is_shortage(self) or re.match(r"failed to build: (crashed|hung|Memory)", str(self))
        )


class Builder:
    def __init__(self, lowering: Lowering, cache: Cache, folder: Path) -> None:
        self.lowering, self._cache, self.folder = lowering, cache, folder
        self._steps: dict[Piece, list[Step]] = {}
        self._objects: dict[str, bytes] = {}
        self._faults: dict[Piece | str, str] = {}
        self._libraries: dict[tuple[str, ...], bytes] = {}
        """The last one linked, and the one with no kernels."""

    def compile(
        self, pieces: Iterable[Piece], advance: Callable[[int], None] | None = None
    ) -> None:
        """Compile ahead, on every core. A failure is raised when its piece is linked."""
        listed = [self._lower(piece) for piece in pieces]
        distinct = {step.symbol: step for steps in listed for step in every(steps)}
        due = [step for step in distinct.values() if self._is_due(step)]
        jobs = [functools.partial(self._compile, step) for step in due]
        shown = max(len(listed) - len(due), 0)
        if advance:
            advance(shown)
        for index, result in forked.run(jobs, min(host.cores(), 8), COMPILE_SECONDS):
            if isinstance(result, WorkerError):
                self._faults[due[index].symbol] = f"failed to build: {result}"
            else:
                self._objects[due[index].symbol] = result
                self._cache.store_artifact(due[index].symbol, result)
            if advance and (shown := shown + 1) <= len(listed):
                advance(1)

    def model(
        self,
        candidates: Sequence[Candidate],
        outputs: Sequence[str] | None = None,
        saved: bool = False,
    ) -> Program:
        """The whole model, from candidates that are in execution order.

        Only one that is `saved` has the `entry` checks, which made-up calls may fail.
        """
        model = self.lowering.graph.model
        given = [(name, layout.PLAIN) for name in model.inputs]
        wanted = [(name, layout.PLAIN) for name in outputs or model.outputs]
        entry = self.lowering.entry(candidates) if saved else []
        return self.link(with_conversions(candidates, given, wanted), given, wanted, first=entry)

    def link(
        self,
        pieces: Sequence[Piece],
        inputs: Sequence[Port],
        outputs: Sequence[Port],
        rivals: Sequence[Piece] = (),
        first: Sequence[Step] = (),
    ) -> Program:
        """Its library has the kernels of `rivals` too, so that one link serves them all."""
        self.compile([*pieces, *rivals])
        self._objects |= {s.symbol: self._compile(s) for s in first if self._is_due(s)}
        steps = [*first, *(step for piece in pieces for step in self._steps[piece])]
        for key in (*pieces, *(step.symbol for step in every(steps))):
            if key in self._faults:
                raise BuildError(self._faults[key])
        graph = self.lowering.graph
        writer = ProgramWriter(graph, inputs, tail(graph, steps, outputs), self.lowering.batching)
        for step in steps:
            writer.add(step)
        symbols = (
            s.symbol for s in every([*(s for each in rivals for s in self._steps[each]), *steps])
        )
        library = self._library(tuple(s for s in dict.fromkeys(symbols) if s in self._objects))
        return writer.finish(outputs, library)

    def objects(self, programs: Iterable[Program]) -> dict[str, bytes]:
        """Their kernels before linking, if they are such as a C library can be made of."""
        listed = list(programs)
        if self.lowering.target.asynchronous or any(program.externals for program in listed):
            return {}
        symbols = (each.symbol for program in listed for each in program.instructions)
        return {symbol: self._objects[symbol] for symbol in symbols if symbol in self._objects}

    def _library(self, symbols: tuple[str, ...]) -> bytes:
        if symbols not in self._libraries:
            self._libraries = {key: kept for key, kept in self._libraries.items() if not key}
            objects = [self._objects[symbol] for symbol in symbols]
            self._libraries[symbols] = self.lowering.target.link(objects, self.folder)
        return self._libraries[symbols]

    def _lower(self, piece: Piece) -> list[Step]:
        if piece not in self._steps:
            try:
                self._steps[piece] = self.lowering.steps(piece)
            except Exception as error:
                self._steps[piece], self._faults[piece] = [], _explain(error)
        return self._steps[piece]

    def _is_due(self, step: Step) -> bool:
        symbol = step.symbol
        if (
            not isinstance(step.kernel, TirKernel)
            or symbol in self._objects
            or symbol in self._faults
        ):
            return False
        if (stored := self._cache.artifact(symbol)) is not None:
            self._objects[symbol] = stored
        return stored is None

    def _compile(self, step: Step) -> bytes:
        assert isinstance(step.kernel, TirKernel)
        return self.lowering.target.compile(step.kernel.build(), step.symbol, self.folder)


def _explain(error: BaseException) -> str:
    """The reason to reject a candidate. A fault of the machine is not one, and goes on up."""
    if isinstance(error, UsageError | OSError):
        raise error
    return f"failed to build: {type(error).__name__}: {first_line(error)}"
