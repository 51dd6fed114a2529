"""`LSTM`, `GRU` and `RNN`. The usual forms have a kernel, and any other is spelled as a `Scan`."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import onnx
from onnx import helper

from collage.graph.operators import Operator, Trait
from collage.graph.site import Rewrite, Site
from collage.graph.sizes import Size

_USUAL = {"LSTM": ["sigmoid", "tanh", "tanh"], "GRU": ["sigmoid", "tanh"], "RNN": ["tanh"]}
_GATES = {"LSTM": 4, "GRU": 3, "RNN": 1}
_READ = {"activations", "direction", "hidden_size", "linear_before_reset"}
_ACTIVATIONS = {"Relu": 0, "Sigmoid": 0, "Tanh": 0, "Softplus": 0, "Softsign": 0}
_ACTIVATIONS |= {"Elu": 1, "LeakyRelu": 1, "ThresholdedRelu": 1, "HardSigmoid": 2}
"""With how many of `alpha` and `beta` each takes."""

Activation = Callable[[Rewrite, str], str]


def unusual(site: Site) -> str | None:
    """Why the kernel does not take it."""
    kind, usual = site.node.op_type, _USUAL[site.node.op_type]
    others = sorted(name for name in site.settings.keys() - _READ if site.setting(name))
    if parts := [*["peepholes"] * bool(site.input(7)), *others]:
        return f"it takes no {kind} with {' or '.join(parts)}"
    if kind == "RNN" or site.dtype() != "float32":
        return "it takes only an LSTM or a GRU of float32"
    if _named(site) not in (usual, usual * 2):
        return f"it takes only the default activations of {kind}"
    if any(site.constant_at(at) is None for at in (1, 2, 3) if site.input(at)):
        return "its weights are not constant, so they cannot be packed ahead"
    return None


def _named(site: Site) -> list[str]:
    names = [name.decode().lower() for name in site.setting("activations", ())]
    return names or _USUAL[site.node.op_type] * 2


def _activations(r: Rewrite) -> Iterator[Activation]:
    kinds = {name.lower(): name for name in _ACTIVATIONS}
    numbers = {key: iter(r.setting(f"activation_{key}", ())) for key in ("alpha", "beta")}

    def applying(kind: str, settings: dict[str, Any]) -> Activation:
        r.require(None not in settings.values(), f"runtimes disagree on the defaults of its {kind}")
        return lambda step, x: step.op(kind, x, **settings)

    for name in _named(r):
        r.require(name in kinds, f"its activation is {name}")
        own = list(numbers)[: _ACTIVATIONS[kinds[name]]]
        yield applying(kinds[name], {key: next(numbers[key], None) for key in own})


def _as_scan(r: Rewrite) -> list[str] | None:
    """One product serves the inputs of all steps, and each direction is a `Scan` of its own."""
    if not unusual(r):
        return None
    r.require(r.opset >= 11 and r.dtype() == "float32", "it is old, or not of float32")
    (ways, _, size), count = r.shape(2), len(_USUAL[r.node.op_type])
    functions = list(_activations(r))

    def swapped(value: str, *order: int) -> str:
        turns = value and r.setting("layout")
        return r.op("Transpose", value, perm=list(order or (1, 0, 2))) if turns else value

    (steps, batch), x = r.shape()[:2][:: -1 if r.setting("layout") else 1], swapped(r.input(0))
    starts = [swapped(r.input(at)) for at in (5, 6)[: 1 + (r.node.op_type == "LSTM")]]
    zeros = r.op("ConstantOfShape", r.sizes([ways, batch, size]))
    sides = []
    for way in range(ways):
        own = _Direction(r, way, functions[way * count : (way + 1) * count])
        sides.append(own.scan(x, steps, [own.part(start or zeros) for start in starts]))
    *states, outputs = (
        r.op("Concat", *(r.along("Unsqueeze", each, axis) for each in parts), axis=axis)
        for parts, axis in zip(zip(*sides, strict=True), [*[0] * len(starts), 1], strict=True)
    )
    return [swapped(outputs, 2, 0, 1, 3), *map(swapped, states)]


class _Direction:
    def __init__(self, r: Rewrite, way: int, functions: list[Activation]) -> None:
        self._r, self._way, self._functions, self._size = r, way, functions, r.shape(2)[2]
        self._step = Rewrite(r.node, r.model)

    def part(self, value: str) -> str:
        return self._r.op("Gather", value, self._r.sizes(self._way))

    def scan(self, x: str, steps: Size, starts: list[str]) -> list[str]:
        """Gives the last states, and the hidden state of each step."""
        r, step, kind = self._r, self._step, self._r.node.op_type
        rows = [r.op("MatMul", x, r.op("Transpose", self.part(r.input(1))))]
        if r.input(3):
            rows[0] = r.op("Add", rows[0], self._bias(0, _GATES[kind]))
        if r.input(4):
            lengths = r.take(r.counting(steps + 1), r.cast(r.input(4), "int64"), "int64")
            times = r.reshape(r.counting(steps), [steps, 1, 1])
            rows.append(r.op("Less", times, r.reshape(lengths, [-1, 1])))
        formal = [r.model.fresh(f"{r.node.name}/given") for _ in (*starts, *rows)]
        old, (given, *within) = formal[: len(starts)], formal[len(starts) :]
        cell: Callable[..., list[str]] = getattr(self, f"_{kind.lower()}")
        new = cell(given, *old)
        shown = (
            step.op("Where", *within, new[0], r.constant(0))
            if within
            else step.op("Identity", new[0])
        )
        new = (
            [step.op("Where", *within, *pair) for pair in zip(new, old, strict=True)]
            if within
            else new
        )
        inputs, results = (
            [onnx.ValueInfoProto(name=name) for name in side] for side in (formal, [*new, shown])
        )
        backwards = int(bool(self._way) or r.setting("direction") == b"reverse")
        *states, outputs = r.several(
            "Scan",
            [*starts, *rows],
            len(starts) + 1,
            body=helper.make_graph(step.nodes, "step", inputs, results),
            num_scan_inputs=len(rows),
            scan_input_directions=[backwards] * len(rows),
            scan_output_directions=[backwards],
        )
        if within:  # a sequence of no steps ends in zeros
            begun = r.op("Gather", rows[1], r.sizes(0))
            states = [r.op("Where", begun, state, r.constant(0)) for state in states]
        return [*states, outputs]

    def _gates(self, r: Rewrite, value: str, first: int, count: int = 1) -> str:
        return r.slice(value, -1, first * self._size, (first + count) * self._size)

    def _bias(self, first: int, count: int) -> str:
        r = self._r
        return r.input(3) and self._gates(r, self.part(r.input(3)), first, count)

    def _fed_back(self, hidden: str, first: int, count: int) -> str:
        """The recurrent part of some gates."""
        r = self._r
        weights = self._gates(r, r.op("Transpose", self.part(r.input(2))), first, count)
        bias = self._bias(_GATES[r.node.op_type] + first, count)
        return self._step.sum(self._step.op("MatMul", hidden, weights), bias)

    def _activated(self, number: int, *terms: str) -> str:
        r, total = self._r, self._step.sum(*terms)
        if limit := r.setting("clip"):
            total = self._step.op("Clip", total, r.constant(-limit), r.constant(limit))
        return self._functions[number](self._step, total)

    def _rnn(self, given: str, hidden: str) -> list[str]:
        return [self._activated(0, given, self._fed_back(hidden, 0, 1))]

    def _gru(self, given: str, hidden: str) -> list[str]:
        step = self._step
        both = self._activated(0, self._gates(step, given, 0, 2), self._fed_back(hidden, 0, 2))
        update, reset = (self._gates(step, both, at) for at in range(2))
        if self._r.setting("linear_before_reset"):
            fed = step.op("Mul", reset, self._fed_back(hidden, 2, 1))
        else:
            fed = self._fed_back(step.op("Mul", reset, hidden), 2, 1)
        new = self._activated(1, self._gates(step, given, 2), fed)
        return [step.sum(step.op("Mul", update, step.op("Sub", hidden, new)), new)]

    def _lstm(self, given: str, hidden: str, cell: str) -> list[str]:
        r, step = self._r, self._step
        sums = step.sum(given, self._fed_back(hidden, 0, 4))

        def gate(number: int, seen: str) -> str:
            holes = r.input(7) and self._gates(r, self.part(r.input(7)), number)
            return self._activated(
                0, self._gates(step, sums, number), holes and step.op("Mul", holes, seen)
            )

        inward = gate(0, cell)
        forget = (
            step.op("Sub", r.constant(1), inward) if r.setting("input_forget") else gate(2, cell)
        )
        added = step.op("Mul", inward, self._activated(1, self._gates(step, sums, 3)))
        cell = step.sum(step.op("Mul", forget, cell), added)
        return [step.op("Mul", gate(1, cell), self._functions[2](step, cell)), cell]


def _work(site: Site, results: Size) -> Size:
    return 2 * math.prod(site.shape()[:2]) * sum(math.prod(site.shape(at)) for at in (1, 2))


OPERATORS = [
    Operator("GRU LSTM RNN", Trait.RECURRENT | Trait.ERRATIC, work=_work, spelling=_as_scan)
]
