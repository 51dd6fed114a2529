"""What a padding mask does to the values that are made from it, however the model spells that."""

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from collage.graph.bounds import Intervals
from collage.graph.demand import Rows, Selection
from collage.graph.intervals import Interval, hull, total
from collage.graph.model import Model, reads
from collage.graph.operators import Trait, has, operator
from collage.graph.rows import Spot
from collage.graph.site import Site

HIDDEN = -5000.0
"""A score that is this far below the others has no weight at all."""

Fact = tuple[Rows, bool]
"""Some tokens, as they lie in a value, and whether they are the real ones or the padding."""


def tokens(selection: Selection, batch: Spot | None = Spot(0), sequence: Spot = Spot(1)) -> Rows:  # noqa: B008
    return Rows(selection, (None if selection.sizes[0] == 1 else batch, sequence))


class Masked:
    """Bounds on a model's values at its real tokens or at its padding, given which masks say so."""

    def __init__(self, model: Model, intervals: Intervals, masks: Mapping[str, int]) -> None:
        """Each mask is by batch and position. It has the number given for a token, and 0 or 1."""
        self._model, self._intervals, self._masks = model, intervals, masks
        self._known: dict[tuple[str, tuple[Fact, ...]], Interval] = {}
        self._moved = set(masks)
        for node in model.nodes:
            if not self._moved.isdisjoint(node.input) and not has(node, Trait.PRODUCT):
                self._moved.update(node.output)

    def bounds(self, name: str, *facts: Fact) -> Interval:
        facts = tuple(fact for fact in facts if fact[0].whole)
        if (name, facts) not in self._known:
            self._known[name, facts] = self._bounds(name, facts)
        return self._known[name, facts]

    def number(self, name: str, *facts: Fact) -> float | None:
        """All that a value holds there, if that is one number."""
        found = self.bounds(name, *facts)
        return found.low if found.low == found.high and not found.nan else None

    def _bounds(self, name: str, facts: tuple[Fact, ...]) -> Interval:
        if name in self._masks:
            states = [real for rows, real in facts if rows == tokens(rows.selection)]
            value = self._masks[name] if states[:1] == [True] else 1 - self._masks[name]
            return Interval(value, value) if states else Interval(0, 1)
        node = self._model.producer(name)
        if node is None or (name not in self._moved and self._model.spec(name).dtype != "bool"):
            return self._intervals[name]
        each = [(rows.behind(self._model, node) or {}, real) for rows, real in facts]
        arriving = [
            self.bounds(own, *((found[at], real) for found, real in each if at in found))
            for at, own in enumerate(node.input)
            if own
        ]
        return self._intervals.given(node, list(node.output).index(name), arriving)


@dataclass(frozen=True)
class Bias:
    """Something that is added to attention's scores, or that picks which of them count."""

    name: str
    keys: Rows
    queries: Rows
    merged: bool
    """Whether the scores have one axis for the batch and the heads there."""
    shown: int | None = None
    """If it picks: where it is this, the score stays. Otherwise the score is `otherwise`."""
    otherwise: float = 0.0

    def bounds(self, masked: Masked, *facts: Fact) -> Interval:
        found = masked.bounds(self.name, *facts)
        if self.shown is None:
            return found
        added = (0.0 if n == self.shown else self.otherwise for n in (found.low, found.high))
        return hull(Interval(each, each) for each in added)


@dataclass
class Attention:
    """`softmax(scale * query @ key + biases) @ value`, over tokens that a mask may hide."""

    query: str
    key: str
    value: str
    batch: Spot | None
    """In all three, and in the result. Its heads may share that axis."""
    scale: float
    biases: list[Bias]

    @classmethod
    def ending_at(cls, site: Site, selection: Selection) -> "Attention":
        """Raises `NotImplementedError` unless the node is the last product of one."""
        model, (batch, length), rank = site.model, selection.sizes, len(site.result_shape)
        site.require(rank in (3, 4) and len(site.shape(1)) == rank and site.shape(1)[-2] == length)
        site.require(site.dtype() == "float32" and site.shape(0)[:-2] == site.shape(1)[:-2])
        inner = site.result_shape[0] // batch
        site.require(inner * batch == site.result_shape[0] and (rank == 3 or inner == 1))
        first = Spot(0, inner)
        weights = _made_by(model, _unguarded(model, site.input(0)))
        site.require(operator(weights.node) == "Softmax", "it is no attention")
        site.require(weights.setting("axis", 1 if site.opset < 13 else -1) % rank == rank - 1)
        keys, queries = (tokens(selection, first, Spot(axis)) for axis in (rank - 1, rank - 2))
        name, scale, biases = weights.input(0), 1.0, []
        while operator((step := _made_by(model, name)).node) != "MatMul":
            at = _carrier(step)
            by_key, by_query = (each.behind(model, step.node) or {} for each in (keys, queries))
            kind, other = operator(step.node), 1 - at
            site.require(at in by_key and math.prod(step.shape(at)) == math.prod(step.result_shape))
            if kind in ("Mul", "Div"):
                scale *= _factor(step, at)
            elif kind in ("Add", "Where"):
                site.require(scale == 1, "its mask is scaled")
                own = other if kind == "Add" else 0
                rows = by_key[own], by_query.get(own, Rows(selection, (None, None)))
                picks = (int(at == 1), _number(step, 3 - at)) if kind == "Where" else ()
                site.require(
                    not picks or picks[1] <= HIDDEN, "it replaces scores by a small number"
                )
                biases.append(Bias(step.input(own), *rows, len(step.result_shape) == 3, *picks))
            else:
                floor = kind == "Max" and _number(step, other) <= HIDDEN
                site.require(floor or has(step.node, Trait.RESHAPES) or _is_idle_cast(step))
            name, keys, queries = (
                step.input(at),
                by_key[at],
                by_query.get(at, Rows(selection, (None, None))),
            )
        shapes = step.result_shape, step.shape(0)[:-2], step.shape(1)[:-2]
        site.require(
            shapes == (site.shape(0), *[site.shape(0)[:-2]] * 2), "its heads are broadcast"
        )
        operands = []
        for name in step.node.input:
            while (maker := model.producer(name)) and (
                side := _scaled(Site(maker, model))
            ) is not None:
                name, scale = maker.input[side], scale * _factor(Site(maker, model), side)
            operands.append(name)
        spot = tokens(selection, first).spots[0]
        return cls(operands[0], operands[1], site.input(1), spot, scale, biases)

    def hidden_at(self, masked: Masked) -> float:
        """The most that is added to the score of a key that is padding."""
        return total(Interval(0, 0), *(b.bounds(masked, (b.keys, False)) for b in self.biases)).high


def candidates(model: Model, name: str) -> Iterator[str]:
    """The matrices of truths or of integers that a value is made from, the inputs first."""
    found, due = {name: None}, [name]
    while due:
        if (node := model.producer(due.pop())) and not has(node, Trait.PRODUCT):
            due += (new := [each for each in reads(node) if each not in found])
            found |= dict.fromkeys(new)
    matrices = [each for each in found if len(model.spec(each).shape or ()) == 2]
    yield from (each for each in matrices if each in model.inputs)
    yield from (n for n in matrices[::-1] if model.producer(n) and model.spec(n).dtype == "bool")


def _made_by(model: Model, name: str) -> Site:
    if (node := model.producer(name)) is None:
        raise NotImplementedError("it is no attention")
    return Site(node, model)


def _is_idle_cast(site: Site) -> bool:
    return operator(site.node) == "Cast" and site.dtype() == site.result_dtype


def _unguarded(model: Model, name: str) -> str:
    """Before casts, and the zeros for a query that sees no key, which fails our own guard."""
    site = _made_by(model, name)
    if _is_idle_cast(site):
        return _unguarded(model, site.input(0))
    if operator(site.node) != "Where":
        return name
    test = _made_by(model, site.input(0))
    blind = operator(test.node) == "IsNaN" and test.input(0) == site.input(2)
    if operator(test.node) == "Equal" and _number(test, 1) == -math.inf:
        peak, scores = _made_by(model, test.input(0)), _made_by(model, site.input(2)).input(0)
        mask = peak.input(0) in _made_by(model, scores).node.input
        blind = (
            mask
            and operator(peak.node) == "ReduceMax"
            and peak.result_shape == (*peak.shape()[:-1], 1)
        )
    return _unguarded(model, site.input(2)) if blind else name


def _carrier(site: Site) -> int:
    """Which input has the scores."""

    @functools.cache
    def from_product(name: str, steps: int) -> bool:
        if not (steps and (node := site.model.producer(name))):
            return False
        return operator(node) == "MatMul" or any(from_product(n, steps - 1) for n in node.input)

    inputs: Sequence[str] = site.node.input
    fitting = [at for at, name in enumerate(inputs) if from_product(name, 8)]
    site.require(fitting and len(inputs) <= 2 + (operator(site.node) == "Where"))
    return max(fitting, key=lambda at: site.shape(at) == site.result_shape)


def _number(site: Site, at: int) -> float:
    if (value := site.constant_at(at)) is None or value.size != 1:
        raise NotImplementedError("its scores are changed by more than a number")
    return float(value.item())


def _factor(site: Site, at: int) -> float:
    number, divides = _number(site, 1 - at), operator(site.node) == "Div"
    site.require(1e-6 < number < 1e6 and not (divides and at))
    return 1 / number if divides else number


def _scaled(site: Site) -> int | None:
    """The input that it multiplies or divides by a number, if it does."""
    for at in {"Mul": (0, 1), "Div": (0,)}.get(operator(site.node), ()):
        value = site.constant_at(1 - at)
        if value is not None and value.size == 1 and site.shape(at) == site.result_shape:
            return at
    return None
