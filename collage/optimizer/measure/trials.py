"""Making trials: a built program, the values that really flow into it, and what must come out."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from collage.graph.form import Form, arranged, as_stored, restored
from collage.graph.group import Group
from collage.graph.sizes import measure
from collage.graph.work import peak_bytes
from collage.optimizer.accuracy.emulation import narrow_check
from collage.optimizer.accuracy.provoked import provoked
from collage.optimizer.accuracy.reference import OnnxRuntimeReference, Reference
from collage.optimizer.accuracy.tolerance import allowance
from collage.optimizer.candidates.offers import Candidate
from collage.optimizer.lower.build import Builder
from collage.optimizer.lower.steps import Conversion, Piece
from collage.runtime.compare import Tolerance
from collage.runtime.jobs import Check, Trial
from collage.runtime.program import Program
from collage.runtime.sizes import Sizes
from collage.runtime.spec import Arrays

_PROVOKED = "collage/provoked/"


class TrialMaker:
    def __init__(self, builder: Builder, reference: Reference, tolerance: Tolerance) -> None:
        self._builder, self._reference, self._tolerance = builder, reference, tolerance
        self._lowering = lowering = builder.lowering
        self._graph, self._threads = lowering.graph, lowering.target.threads
        self._peaks: dict[tuple[int, ...], int] = {}

    def names(self, pieces: Iterable[Piece]) -> list[str]:
        """The values at the pieces' edges, and those that give their sizes."""
        names: dict[str, None] = {}
        for piece in pieces:
            names |= dict.fromkeys(name for name, _ in (*piece.inputs, *piece.outputs))
            names |= dict.fromkeys(symbol.anchor for symbol in self._lowering.symbols(piece))
        return list(names)

    def values(self, sample: Arrays, pieces: Iterable[Piece], more: Sequence[str] = ()) -> Arrays:
        """What the reference has for those `names` on this sample, and for `more`."""
        return self._reference.values(sample, list(dict.fromkeys([*self.names(pieces), *more])))

    def busy_values(
        self, sample: Arrays, pieces: Sequence[Piece], more: Sequence[str] = ()
    ) -> Arrays:
        """With others as well, for the pieces that have no work since a node has found nothing."""
        values = self.values(sample, pieces, more)
        idle = self.names(piece for piece in pieces if self._is_idle(piece, values))
        if idle and (model := provoked(self._graph.model)):
            (found,) = OnnxRuntimeReference(model, self._threads).attempts([sample], idle)
            values |= {
                _PROVOKED + n: found[n] if isinstance(found, dict) else values[n] for n in idle
            }
        return values

    def serves(self, values: Arrays, pieces: Sequence[Piece]) -> bool:
        """Whether `busy_values` would give these pieces nothing more."""
        if not all(name in values for name in self.names(pieces)):
            return False
        idle = self.names(piece for piece in pieces if self._is_idle(piece, values))
        return all(_PROVOKED + name in values for name in idle)

    def _is_idle(self, piece: Piece | Group, values: Arrays) -> bool:
        group = piece.group if isinstance(piece, Candidate) else piece
        symbols = group.symbols if isinstance(group, Group) else self._lowering.symbols(group)
        finds = isinstance(group, Group) and any(node.finds for node in group.nodes)
        return not finds and 0 in measure((s for s in symbols if not s.given), values).values()

    def _seen(self, piece: Piece | Group, values: Arrays) -> Arrays:
        """The values that it is tried on."""
        others = {
            n.removeprefix(_PROVOKED): v for n, v in values.items() if n.startswith(_PROVOKED)
        }
        return others if others and self._is_idle(piece, values) else values

    def real_call(self, group: Group, values: Arrays) -> tuple[Check, Sizes]:
        """A group's part of the reference's values, in plain forms, and its sizes there."""
        values = self._seen(group, values)
        inputs, expected = ({n: values[n] for n in side} for side in (group.inputs, group.outputs))
        nodes, sizes = [node.source for node in group.nodes], measure(group.symbols, values)
        call = inputs, expected, self._tolerance
        allowed = allowance(self._graph.model, nodes, call, sizes, self._threads)
        return (inputs, expected, allowed), sizes

    def may_reach(self, candidate: Candidate, inputs: Arrays) -> bool:
        """Whether a module's first checks would let these values through to it."""
        return all(np.isfinite(inputs[name]).all() for name in self._lowering.vouched(candidate))

    def of_model(self, program: Program, check: Check, sizes: Sizes) -> Trial:
        work = sum(node.work for node in self._graph.nodes)
        if (key := tuple(sizes.values())) not in self._peaks:
            self._peaks[key] = peak_bytes(self._graph.model, sizes)
        return Trial(program, self._weights(program), *check, sizes, work, self._peaks[key])

    def of_piece(
        self, piece: Piece, values: Arrays, memo: dict[Any, Any], rivals: Sequence[Piece] = ()
    ) -> Trial:
        """A piece alone, built as it would be in the module. `memo` goes with `values`."""
        if (seen := self._seen(piece, values)) is not values:
            values, memo = seen, memo.setdefault(_PROVOKED, {})
        trial = self.without_data(piece, values, rivals)
        for name, form in (*piece.inputs, *piece.outputs):
            if (name, form) not in memo:
                memo[name, form] = arranged(values[name], form)
        inputs = {name: as_stored(memo[name, form], form) for name, form in piece.inputs}
        expected = {name: memo[name, form] for name, form in piece.outputs}
        if isinstance(piece, Conversion):
            if Form(piece.source).dtype:  # it cannot give back the digits that its input has lost
                given = restored(inputs[piece.value], piece.source)
                expected = {piece.value: arranged(given, piece.layout)}
            return replace(trial, inputs=inputs, expected=expected)
        if piece.group not in memo:
            (_, _, memo[piece.group]), _ = self.real_call(piece.group, values)
        tolerance = memo[piece.group]
        if narrow := piece.variant.narrow:
            if (key := (piece.group, piece.backend.name, narrow, *narrow.emulations)) not in memo:
                memo[key] = narrow_check(
                    piece.group, narrow, *self.real_call(piece.group, values), self._threads
                )
            _, expected, tolerance = in_forms(piece, memo[key])
        return replace(trial, inputs=inputs, expected=expected, tolerance=tolerance)

    def without_data(self, piece: Piece, values: Arrays, rivals: Sequence[Piece] = ()) -> Trial:
        """A piece alone, at the sizes that `values` have."""
        sizes = measure(self._lowering.symbols(piece), self._seen(piece, values))
        program = self.program(piece, rivals)
        work = 0.0 if isinstance(piece, Conversion) else sum(n.work for n in piece.group.nodes)
        return Trial(program, self._weights(program), {}, {}, self._tolerance, sizes, work)

    def program(self, piece: Piece, rivals: Sequence[Piece] = ()) -> Program:
        """Its library has the kernels of `rivals` too, so that one link serves them all."""
        return self._builder.link([piece], piece.inputs, piece.outputs, rivals)

    def _weights(self, program: Program) -> Arrays:
        return {name: self._graph.weight(name) for name in program.sources}


def in_forms(piece: Piece, call: Check) -> Check:
    """A call in plain forms, as the piece takes it. It may expect only some of the outputs."""
    inputs, expected, tolerance = call
    return (
        {name: as_stored(arranged(inputs[name], form), form) for name, form in piece.inputs},
        {name: arranged(expected[name], form) for name, form in piece.outputs if name in expected},
        tolerance,
    )
