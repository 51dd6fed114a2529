"""Costs for candidates and layout conversions: from the cache, or else measured."""

import math
import shutil
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

from collage.cache import Cost
from collage.errors import OptionError, disk_full
from collage.graph.sizes import at
from collage.optimizer.candidates.offers import Candidate
from collage.optimizer.lower.build import Builder, BuildError
from collage.optimizer.lower.steps import Conversion, Piece
from collage.optimizer.measure.batching import chunks
from collage.optimizer.measure.isolation import TrialRunner
from collage.optimizer.measure.stored_costs import StoredCosts
from collage.optimizer.measure.trials import TrialMaker
from collage.optimizer.measure.yardstick import Yardstick
from collage.runtime.jobs import Outcome, Trial
from collage.runtime.spec import Arrays
from collage.workers.progress import Progress

_LINKED_TOGETHER = 8  # sets of rivals
_NEARLY_FULL = 1 << 20  # free bytes
_VALUES_KEPT, _SMALL_GROUP = 96 << 20, 32  # bytes, and nodes


@dataclass(eq=False)
class Measurer:
    """At one point: one of the sizes where a model with ranges is measured, or the only size."""

    point: int
    sample: Arrays
    builder: Builder
    maker: TrialMaker
    runner: TrialRunner
    stored: StoredCosts
    rejections: dict[str, str]
    """Reasons, by symbol. Every point has the same dict, so what fails at one is out at all."""
    progress: Progress
    yardstick: Yardstick
    measured: int = field(default=0, init=False)
    cached: int = field(default=0, init=False)
    _values: Arrays = field(default_factory=dict, init=False)
    _costs: dict[str, Cost] = field(default_factory=dict, init=False)

    def symbol(self, piece: Piece) -> str:
        """Equal for pieces that are the same code."""
        return self.builder.lowering.symbol(piece)

    def known(self, piece: Piece) -> bool:
        return self.symbol(piece) in self._costs

    def cost(self, piece: Piece) -> Cost:
        """The cost of a piece that has been through `measure`."""
        if reason := self.rejections.get(symbol := self.symbol(piece)):
            return Cost(fault=reason)
        cost = self._costs[symbol]
        if isinstance(piece, Conversion) or cost.ms is None:
            return cost
        ms = piece.backend.cost(piece.match, piece.variant, cost.ms)
        if ms is cost.ms:
            return cost
        if not isinstance(ms, Real) or not 0 <= ms < math.inf:
            raise OptionError(
                f"The backend {piece.backend.name} gave the cost {ms!r}. Make its `cost` return "
                "milliseconds, 0 or more. To turn a match down, raise Refusal in `variants`."
            )
        return Cost(float(ms))

    def measured_ms(self, piece: Piece) -> float:
        """Before its backend has had a say. 0 if it has failed."""
        return self._costs[self.symbol(piece)].ms or 0.0

    def recall(self, pieces: Iterable[Piece]) -> None:
        """Take what the cache has for these, and measure nothing."""
        self._unknown(pieces)

    def revise(self, times: Mapping[str, float], factors: Mapping[str, float], rest: float) -> None:
        """For this run, by symbol: new times, factors for some others, and one for the rest."""
        for symbol, cost in self._costs.items():
            if cost.ms is not None:
                self._costs[symbol] = Cost(times.get(symbol, cost.ms * factors.get(symbol, rest)))

    def reject(self, piece: Piece, reason: str) -> None:
        """Rule out a piece, and those equal to it, for this run."""
        self._note(piece, Cost(fault=reason))

    def measure(self, pieces: Iterable[Piece], beside: Iterable[Candidate] = ()) -> None:
        """Equal pieces are measured once, and rivals for the same nodes side by side.

        Those `beside` have costs, from when the machine may have been busier or quieter. Each is
        timed again with the new rivals for its nodes or for more, whose costs are put on its scale.
        """
        rivals = self._unknown(pieces)
        if not (due := [piece for each in rivals for piece in each]):
            return
        known = {candidate.group.key: candidate for candidate in beside}
        retimed: set[Piece] = set()
        for each in rivals:
            if isinstance(first := each[0], Candidate):
                parts = sorted(
                    first.match.members, key=lambda m: -sum(n.work for n in m.group.nodes)
                )
                keys = (match.group.key for match in (first.match, *parts))
                if found := next(filter(None, map(known.get, keys)), None):
                    each.append(found)
                    retimed.add(found)
        with self.progress.task("Compiling", len(due)) as advance:
            self.builder.compile(due, advance)
        with self.progress.task("Measuring", len(due) + len(retimed)) as advance:
            for chunk in chunks(rivals, self.builder.lowering.graph, self.point):
                trials = self._trials(chunk, advance)
                for outcomes in self.runner.measure(trials, self.maker.program):
                    paces = (outcome.yardstick_ms for outcome in outcomes.values())
                    scale = self.yardstick.scale(next(filter(None, paces), None))
                    for piece in retimed.intersection(outcomes):
                        before, now = self._costs[self.symbol(piece)], outcomes[piece]
                        if before.ms and not now.fault:
                            scale = before.ms / now.undisturbed_ms
                    for piece, outcome in outcomes.items():
                        if piece not in retimed:
                            self._record(piece, outcome, scale)
                    advance(len(outcomes))

    def _unknown(self, pieces: Iterable[Piece]) -> list[list[Piece]]:
        """Those that the cache has no cost for either, in sets of rivals."""
        rivals: dict[object, dict[str, Piece]] = defaultdict(dict)
        for piece in pieces:
            symbol = self.symbol(piece)
            subject = symbol if isinstance(piece, Conversion) else piece.group.key
            if symbol in self._costs or symbol in rivals.get(subject, ()):
                continue
            if symbol in self.rejections:
                self.reject(piece, self.rejections[symbol])
            elif cost := self.stored.get(piece):
                self._note(piece, cost)
                self.cached += 1
            else:
                rivals[subject][symbol] = piece
        return [list(each.values()) for each in rivals.values()]

    def _trials(
        self, chunk: list[list[Piece]], advance: Callable[[int], None]
    ) -> Iterator[dict[Piece, Trial]]:
        values = self._fetched([piece for rivals in chunk for piece in rivals])
        for number, rivals in enumerate(chunk):
            start = number - number % _LINKED_TOGETHER
            linked = [piece for each in chunk[start : start + _LINKED_TOGETHER] for piece in each]
            trials: dict[Piece, Trial] = {}
            memo: dict[Any, Any] = {}
            for piece in rivals:
                try:
                    trials[piece] = self.maker.of_piece(piece, values, memo, linked)
                except BuildError as error:
                    self._record(piece, Outcome(str(error)))
                    advance(1)
            yield trials

    def _fetched(self, pieces: list[Piece]) -> Arrays:
        """The reference is slow to load, so each run keeps what smaller groups may need."""
        if self.maker.serves(self._values, pieces):
            return self._values
        specs, room = self.builder.lowering.graph.specs, _VALUES_KEPT
        groups = (piece.group for piece in pieces if isinstance(piece, Candidate))
        nodes = (
            node for group in groups if len(group.nodes) <= _SMALL_GROUP for node in group.nodes
        )
        inner = {n: specs[n] for node in nodes for n in node.outputs if not specs[n].opaque}
        sizes = {name: 4 * at(math.prod(spec.dims), self.point) for name, spec in inner.items()}
        more = [
            name
            for name in sorted(sizes, key=sizes.__getitem__)
            if (room := room - sizes[name]) > 0
        ]
        values = self.maker.busy_values(self.sample, pieces, more)
        fits = sum(getattr(value, "nbytes", 0) for value in values.values()) <= 2 * _VALUES_KEPT
        self._values = values if fits else {name: values[name] for name in more}
        return values

    def _record(self, piece: Piece, outcome: Outcome, scale: float = 1.0) -> None:
        if outcome.fault and shutil.disk_usage(self.builder.folder).free < _NEARLY_FULL:
            raise disk_full(self.builder.folder.parent)
        cost = Cost(fault=outcome.fault) if outcome.fault else Cost(scale * outcome.undisturbed_ms)
        self._note(piece, cost)
        self.measured += 1
        self.stored.put(piece, cost)

    def _note(self, piece: Piece, cost: Cost) -> None:
        self._costs[symbol := self.symbol(piece)] = cost
        if cost.fault:
            self.rejections[symbol] = cost.fault
