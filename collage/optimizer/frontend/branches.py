"""Inputs that choose among a model's branches, such as `use_cache_branch` or a sample rate.

The model is placed once for each value that matters, with its `If` nodes folded away.
"""

import itertools
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from collage.errors import OptionError
from collage.graph.model import Model, nested, reads, renamed
from collage.graph.operators import Trait, copied, has, operator
from collage.optimizer.rewrites.clean import clean
from collage.optimizer.rewrites.constants import value_of
from collage.runtime.format.archive import Choice
from collage.runtime.spec import Arrays
from collage.settings.options import Options

_MOST_CASES = 4


@dataclass(frozen=True)
class Case:
    when: dict[str, Choice]
    values: Arrays
    """A value of each input in `when` that leads here."""

    def takes(self, call: Arrays) -> bool:
        return all(
            own.takes(np.asarray(call[n]).item()) for n, own in self.when.items() if n in call
        )

    def __str__(self) -> str:
        return ", ".join(choice.describe(name) for name, choice in self.when.items())


def fixed(model: Model, asked: Mapping[str, object]) -> tuple[Model, Arrays]:
    """The model with `--fix` applied, and the arrays that it gives."""
    values = {name: _array(model, name, value) for name, value in asked.items()}
    if not values:
        return model, {}
    model = model.copy()
    model.inputs = [name for name in model.inputs if name not in values]
    model.overridable = {n: kind for n, kind in model.overridable.items() if n not in values}
    model.constants |= values
    return model, values


def _array(model: Model, name: str, value: object) -> np.ndarray:
    if name not in (known := [*model.inputs, *model.overridable]):
        raise OptionError(f"--fix names {name!r}, which is no input. Use: {', '.join(known)}.")
    spec = model.spec(name)
    try:
        given = np.asarray(json.loads(value.lower()) if isinstance(value, str) else value)
        with np.errstate(invalid="ignore"):
            array = given.astype(spec.dtype)
        sizes = itertools.zip_longest((spec.shape or ())[::-1], array.shape[::-1], fillvalue=1)
        shape = [size if isinstance(size, int) else own for size, own in sizes][::-1]
        if given.dtype.kind in "biuf" and (array.dtype.kind == "f" or np.array_equal(array, given)):
            return np.array(
                np.broadcast_to(array, shape).reshape(shape if spec.shape != () else ())
            )
    except (TypeError, ValueError):
        pass
    raise OptionError(
        f"--fix {name}={value} is no value of {spec.describe()}. Give a number, true or false, "
        "or a list such as [1,2]."
    )


def cases(model: Model, given: Sequence[Arrays]) -> list[Case]:
    """Empty if no input chooses a branch. The case of the first real call is first."""
    if not any(operator(node) == "If" for node in model.nodes):
        return []
    compared: dict[str, set[int]] = {}
    deciding: set[str] = set()
    for node in (node for node in model.nodes if operator(node) == "If"):
        found, passed = dict[str, set[int]](), {node.name}
        if _trace(model, node.input[0], None, found, passed):
            deciding |= passed
            for name, values in found.items():
                compared.setdefault(name, set()).update(values)
    choices: dict[str, list[tuple[Choice, int]]] = {}
    for name, values in compared.items():
        spec = model.spec(name)
        if spec.dtype == "bool":
            choices[name] = [(Choice((value,)), value) for value in (True, False)]
            continue
        seen = {np.asarray(c[name]).item() for c in given if np.size(c.get(name, ())) == 1} - values
        choices[name] = [(Choice((value,)), value) for value in sorted(values)]
        if _only_decides(model, name, deciding):
            choices[name].append((Choice(tuple(sorted(values)), True), max(values) + 1))
        else:
            choices[name] += [(Choice((value,)), value) for value in sorted(seen)]
    combinations = list(itertools.product(*choices.values())) if choices else []
    every = [
        Case(
            {name: choice for name, (choice, _) in zip(choices, picks, strict=True)},
            {name: _array(model, name, v) for name, (_, v) in zip(choices, picks, strict=True)},
        )
        for picks in combinations[: _MOST_CASES * (len(combinations) <= _MOST_CASES)]
    ]
    return sorted(every, key=lambda case: bool(given) and not case.takes(given[0]))


def _trace(
    model: Model, name: str, other: int | None, found: dict[str, set[int]], passed: set[str]
) -> bool:
    """Whether a condition only tests inputs of one element for being true, or equal to a number."""
    if name in model.inputs:
        spec = model.spec(name)
        found.setdefault(name, set()).add(other or 0)
        is_one = spec.shape is not None and all(size == 1 for size in spec.shape)
        return is_one and (spec.dtype == "bool" or "int" in spec.dtype)
    if (node := model.producer(name)) is None:
        return False
    kind, operands = operator(node), list(node.input)
    passed.add(node.name)
    if kind == "Equal" and other is None:
        numbers = [_number(model, operand) for operand in operands]
        if numbers.count(None) != 1:
            return False
        operands, other = [operands[numbers.index(None)]], numbers[1 - numbers.index(None)]
    elif kind == "Cast" or (has(node, Trait.MOVES) and copied(node) == operands[:1]):
        operands = operands[:1]
    elif kind not in ("And", "Not", "Or", "Xor"):
        return False
    return all(_trace(model, operand, other, found, passed) for operand in operands)


def _number(model: Model, name: str) -> int | None:
    node = model.producer(name)
    value = value_of(node) if node and operator(node) == "Constant" else model.constants.get(name)
    whole = value is not None and value.size == 1 and value.dtype.kind in "biu"
    return int(value.item()) if whole and value is not None else None


def _only_decides(model: Model, name: str, deciding: set[str]) -> bool:
    """Whether nothing but conditions depend on it, so that all other values are alike."""
    reached = {name}
    for node in model.nodes:
        if not reached.isdisjoint(reads(node)):
            inside = (each for inner in list(nested(node))[1:] for each in inner.input)
            if node.name not in deciding or not reached.isdisjoint(inside):
                return False
            reached.update(node.output if node.op_type not in ("If", "Equal") else ())
    return reached.isdisjoint(model.outputs)


def specialized(
    model: Model, case: Case, options: Options, given: Sequence[Arrays]
) -> tuple[Model, Options]:
    """The model in one case, with only the inputs that it then reads, and the options for those."""
    whole, model = model, model.copy()
    constants = {name: f"collage/case/{name}" for name in case.values}
    model.constants |= {constants[name]: value for name, value in case.values.items()}
    model.nodes = [renamed(node, constants) for node in model.nodes]
    clean(model)
    read = {*model.outputs, *(name for node in model.nodes for name in reads(node))}
    model.inputs = [name for name in model.inputs if name in read]
    dropped = set(whole.inputs) - read
    names, lost = ({s for n in side for s in whole.spec(n).shape or ()} for side in (read, dropped))
    lost -= names
    dims = {
        name: "+".join("0" if t.strip() in lost else t for t in size.split("+"))
        if isinstance(size, str)
        else size
        for name, size in options.dims.items()
        if name not in lost
    }
    calls = [call for call in given if case.takes(call)] or given
    return model, replace(
        options,
        dims=dims,
        input_shapes={n: shape for n, shape in options.input_shapes.items() if n not in dropped},
        inputs=tuple({n: v for n, v in call.items() if n not in dropped} for call in calls),
    )
