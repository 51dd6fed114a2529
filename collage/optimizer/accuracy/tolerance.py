"""How far right answers can differ in a model that rounds its own values.

A value on the edge between two quantization steps goes either way with the last bit of a sum, and
what follows can amplify that step. So the allowance is measured, by tipping every such value.
Few elements move that far, so their root mean square is held to a limit too, which is what a wrong
scale exceeds.
"""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np
import onnx
from onnx import helper

from collage.errors import ModelError, UnavailableError
from collage.graph.model import Model, attributes, reads
from collage.optimizer.accuracy import near_zero
from collage.optimizer.accuracy.reference import OnnxRuntimeReference, Reference
from collage.runtime.compare import Tolerance, distance, growth, root_mean_square, typical_distance
from collage.runtime.externals.region import size_name
from collage.runtime.jobs import Check
from collage.runtime.sizes import Sizes
from collage.runtime.spec import Arrays
from collage.settings.options import TOLERANCES

_NUDGE = 1e-5  # of a tensor's largest magnitude: more than float32 kernels differ by
_MARGIN = 2.0  # times the spread
_TYPICAL_MARGIN = 1.5  # times its root mean square, which varies less by chance
_MANY, _NOISY = 1000, 0.02  # elements, and of their root mean square
_JITTER = 1e-6  # of each weight: about what a long sum in another order is off by
_MOST_WIDENING = 100.0
_LEAST_SCALE = 1e-33  # libraries differ in whether they keep what is below 1e-38
_NARROW = {"float16": TOLERANCES["fp16"], "bfloat16": TOLERANCES["bf16"]}


def allowance(
    model: Model,
    nodes: Sequence[onnx.NodeProto],
    call: Check,
    sizes: Sizes,
    threads: int,
    unrounded: bool = False,
) -> Tolerance:
    """The tolerance for these nodes on this call. For most it is the call's own, as it is.

    `unrounded` says that the call's answers are those of `at_full_accuracy`.
    """
    inputs, expected, tolerance = call
    touched = (name for node in nodes for name in (*reads(node), *node.output) if name)
    dtypes = {model.spec(name).dtype for name in touched if name not in model.constants}
    rtol = max([tolerance.rtol, *(_NARROW.get(dtype, 0.0) for dtype in dtypes)])
    rounded = [name for node in nodes if _rounds(node) for name in node.output]
    slack = {
        name: 1.0
        for name in rounded
        if name in expected and "int" in model.spec(name).dtype and model.spec(name).shape != ()
    }
    read = {name for node in nodes for name in reads(node)}
    part = dataclasses.replace(model, nodes=list(nodes), inputs=list(inputs), general=None)
    inputs = inputs | {size_name(name): np.array([size]) for name, size in sizes.items()}
    shares, steady = dict[str, float](), set[str]()
    can_tip = all(_is_nudged(node, model) for node in nodes if _rounds(node))
    if not read.isdisjoint(rounded) or any(map(_rounds_inside, nodes)) or (slack and can_tip):
        others = [(part, True)]
        if any(_is_nudged(node, model) for node in nodes):
            others += [(_nudged(part, sign), False) for sign in (1, -1)]
        if unrounded:  # one run of the kernels that round would be too small a sample
            others += [(_shaken(part, seed), False) for seed in range(2)]
        elif exact := at_full_accuracy(part):
            others.append((exact, False))
        answers = [each for (each,) in _answers(others, [inputs], list(expected), threads)]
        for name, spread in _spread(answers, expected).items():
            if name not in slack or not read.isdisjoint(rounded):
                slack[name] = max(slack.get(name, 0.0), _MARGIN * spread)
            if can_tip and slack[name] and not model.spec(name).opaque:
                own, want = [each[name] for each in answers], expected[name]
                shares[name] = _share(own, want, slack[name])
                steady |= {name} if _is_steady(own, want, shares[name] * slack[name]) else set()
    floors = _floors(part, inputs, expected, threads)
    return dataclasses.replace(
        tolerance, rtol=rtol, slack=slack, floors=floors, shares=shares, steady=frozenset(steady)
    )


def _is_steady(others: Sequence[np.ndarray], want: np.ndarray, allowed: float) -> bool:
    """Whether tipping adds much noise to many floats, and yet hardly changes their size."""
    if want.dtype != np.float32 or want.size < _MANY or allowed < _NOISY * root_mean_square(want):
        return False
    return all(growth(other, want) < allowed / 40 for other in others)


def _share(others: Sequence[np.ndarray], want: np.ndarray, slack: float) -> float:
    """However few were tipped here, there is room for one element to use all the slack."""
    typical = max(typical_distance(other, want) for other in others if other.shape == want.shape)
    return float(_TYPICAL_MARGIN * typical / slack + 1 / np.sqrt(max(want.size, 1)))


def _floors(model: Model, inputs: Arrays, expected: Arrays, threads: int) -> dict[str, float]:
    """For each output near zero, the scale at which its own rounding is just within tolerance."""
    if not (faint := {name: expected[name] for name in near_zero.faint(expected)}):
        return {}
    others = [(other, False) for sign in (1, -1) if (other := near_zero.misrounded(model, sign))]
    (spreads,) = _spreads(others, [(inputs, faint)], threads)
    rtols = {n: _NARROW.get(value.dtype.name, TOLERANCES["fp32"]) for n, value in faint.items()}
    floors = {name: _MARGIN * spreads.get(name, 0.0) / rtol for name, rtol in rtols.items()}
    floors = {name: min(max(floor, _LEAST_SCALE), 1.0) for name, floor in floors.items()}
    return {n: floor for n, floor in floors.items() if floor > near_zero.magnitude(expected[n])}


def widened(model: Model, checks: Sequence[Check], threads: int) -> list[Check]:
    """For a whole model that amplifies float32's own rounding, as a vocoder does."""
    model = model.general or model
    others = [(model, True), (_shaken(model, 0), False)]
    spreads = _spreads(others, [check[:2] for check in checks], threads)
    found = []
    for (inputs, expected, tolerance), spread in zip(checks, spreads, strict=True):
        slack = dict(tolerance.slack)
        for name, change in spread.items():
            most = _MOST_WIDENING * tolerance.rtol * distance(expected[name], expected[name])[1]
            slack[name] = max(slack.get(name, 0.0), min(_MARGIN * change, most))
        found.append((inputs, expected, dataclasses.replace(tolerance, slack=slack)))
    return found


def widened_at_kinks(reference: Reference, checks: Sequence[Check]) -> list[Check]:
    """For a Relax function, which may be a gradient: that jumps where a `relu` is near zero.

    The inputs move a little each way, so that any unit which rounding could tip is tipped once.
    """
    rng, found = np.random.default_rng(0), []
    for inputs, expected, tolerance in checks:
        floats = (name for name, array in inputs.items() if array.dtype == np.float32)
        moves = {n: inputs[n] * _JITTER * rng.standard_normal(inputs[n].shape) for n in floats}
        calls = [
            inputs
            | {n: np.asarray(inputs[n] + way * move, np.float32) for n, move in moves.items()}
            for way in (1, -1)
        ]
        slack = dict(tolerance.slack)
        for other in reference.each(calls, list(expected)):
            for name, want in expected.items():
                if np.isfinite(change := distance(other[name], want)[0]):
                    slack[name] = max(slack.get(name, 0.0), _MARGIN * change)
        found.append((inputs, expected, dataclasses.replace(tolerance, slack=slack)))
    return found


def rounds_values(model: Model) -> bool:
    """Whether it quantizes what it computes, or lets a kernel do that."""
    return any(_rounds(node) or _rounds_inside(node) for node in model.nodes)


def _rounds(node: onnx.NodeProto) -> bool:
    kind = node.op_type
    return kind == "Round" or kind.startswith(("Quantize", "DynamicQuantize", "QLinear", "QGemm"))


def _rounds_inside(node: onnx.NodeProto) -> bool:
    """Whether it quantizes its input and goes on to compute with that."""
    dynamic = node.op_type.startswith("DynamicQuantize") and node.op_type != "DynamicQuantizeLinear"
    return dynamic or _may_round_inside(node)


def _may_round_inside(node: onnx.NodeProto) -> bool:
    """Whether it lets an engine quantize its input, which the reference then does."""
    return node.op_type == "MatMulNBits" and attributes(node).get("accuracy_level", 0) > 1


def at_full_accuracy(model: Model) -> Model | None:
    """The model with no leave to round its products' inputs. None if it gives none anyway."""
    if not any(map(_may_round_inside, model.nodes)):
        return None
    general = model.general and (at_full_accuracy(model.general) or model.general)
    model = dataclasses.replace(model, nodes=model.copy().nodes, general=general)
    for node in filter(_may_round_inside, model.nodes):
        next(each for each in node.attribute if each.name == "accuracy_level").i = 1
    return model


def _shaken(model: Model, seed: int) -> Model:
    """With each weight off by about as much as a long sum in another order."""
    rng = np.random.default_rng(seed)
    scales = {node.input[2] for node in model.nodes if _may_round_inside(node)}
    jittered = {
        name: array * (1 + _JITTER * rng.standard_normal(array.shape, np.float32))
        for name, array in model.constants.items()
        if array.dtype == np.float32 and not model.is_literal(name)
        if array.ndim > 1 or name in scales
    }
    return dataclasses.replace(model, constants=model.constants | jittered)


def _spreads(
    others: Sequence[tuple[Model, bool]], calls: Sequence[tuple[Arrays, Arrays]], threads: int
) -> list[dict[str, float]]:
    """For each call, each output's largest change in these models, each optimized or not."""
    found = list(_answers(others, [inputs for inputs, _ in calls], list(calls[0][1]), threads))
    return [_spread([each[at] for each in found], want) for at, (_, want) in enumerate(calls)]


def _answers(
    others: Sequence[tuple[Model, bool]], calls: Sequence[Arrays], names: list[str], threads: int
) -> Iterator[list[Arrays]]:
    """On every call, from each of the models that the reference can run."""
    for model, optimize in others:
        with contextlib.suppress(ModelError, UnavailableError):
            yield list(OnnxRuntimeReference(model, threads, optimize).each(calls, names))


def _spread(answers: Sequence[Arrays], expected: Arrays) -> dict[str, float]:
    spread: dict[str, float] = {}
    for other in answers:
        for name, want in expected.items():
            if np.isfinite(difference := distance(other[name], want, exact=False)[0]):
                spread[name] = max(spread.get(name, 0.0), difference)
    return spread


def _is_nudged(node: onnx.NodeProto, model: Model) -> bool:
    return _rounds(node) and model.spec(node.input[0]).dtype == "float32"


def _nudged(model: Model, sign: int) -> Model:
    """The model with all that it rounds first moved a little in one direction."""
    step, nodes = "collage/nudge", []
    for number, node in enumerate(model.nodes):
        if _is_nudged(node, model):
            value = node.input[0]
            size, largest, shift, moved = (f"{step}/{number}/{part}" for part in range(4))
            nodes += [
                helper.make_node("Abs", [value], [size]),
                helper.make_node("ReduceMax", [size], [largest], keepdims=0),
                helper.make_node("Mul", [largest, step], [shift]),
                helper.make_node("Add", [value, shift], [moved]),
            ]
            node = onnx.NodeProto.FromString(node.SerializeToString())
            node.input[0] = moved
        nodes.append(node)
    constants = model.constants | {step: np.array(sign * _NUDGE, np.float32)}
    return dataclasses.replace(model, nodes=nodes, constants=constants)
