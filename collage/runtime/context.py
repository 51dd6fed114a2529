"""What one caller needs to run a program, beside the weights and code that all callers share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from collage.runtime.program import BaseProgram
from collage.runtime.sizes import Sizes
from collage.runtime.spec import Arrays

Action = Callable[[], Any]

Stopwatch = Callable[[], tuple[Sequence[float], float]]
"""Runs some steps once. Gives each one's milliseconds, and how much of each is the timing's own."""


class Context(ABC):
    """One call's working memory, and each external's own state. It takes one caller at a time."""

    program: BaseProgram
    captured = False
    """Whether the last call replayed one recorded graph."""
    address = 0
    """Of a native context that can serve a call with no more than its callbacks from Python."""
    whole: Callable[[Arrays], Arrays] | None = None
    """An engine's own call, if the program is nothing else."""

    @abstractmethod
    def serve(self, inputs: Mapping[str, Any], sizes: Sizes) -> Arrays:
        """Run inputs that are known to fit, and keep nothing of them."""

    def run(self, inputs: Mapping[str, Any], sizes: Sizes | None = None) -> Arrays:
        """Like `serve`, but the call can then be made again, by the methods below."""
        return self.serve(inputs, sizes or {})

    def time(self, cold: bool) -> float:
        """Seconds to make the last run again, with the weights out of cache if `cold`."""
        raise NotImplementedError("only a program that is being placed is timed")

    @abstractmethod
    def calls(self) -> list[Action]:
        """The last run's kernels and externals, in order, each ready to be called again."""

    @abstractmethod
    def stopwatch(self, steps: list[list[Action]]) -> Stopwatch:
        """For steps that are each some of the `calls`."""
