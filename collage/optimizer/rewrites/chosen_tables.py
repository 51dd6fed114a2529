"""Lookups in a table that an `If` chooses, as lookups in both tables and a choice of their rows.

Long-context decoders choose their rotary tables so, by the text's length. The `If` would copy a
whole table for each token, and keep a stream's cache from staying in place.
"""

import numpy as np
import onnx
from onnx import numpy_helper

from collage.graph import attention
from collage.graph.model import Model
from collage.graph.operators import operator
from collage.graph.site import Rewrite, Site
from collage.optimizer.rewrites.constants import value_of
from collage.optimizer.rewrites.rule import Rule, Stage

_FEW = 4096  # elements, which are chosen as they are

_Choice = tuple[str, list[str]]
"""A condition, and the constants for when it holds and when it does not."""


class ChosenTables(Rule):
    stage, pattern = Stage.SPELL, f"If Gather {attention.OPERATOR}"

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self._choices: dict[str, _Choice | None] = {}

    def rewrite(self, r: Rewrite) -> None:
        if r.node.op_type == "If":
            choices = [self._choice(r, name) for name in r.node.output]
            for _, sides in choices:
                one, other = (r.model.constants[side] for side in sides)
                r.require(one.shape == other.shape and one.size <= _FEW, "its constants are tables")
                r.require(one.dtype.name in ("float32", "int32", "int64"), "Where lacks their type")
            return r.replace(*(r.op("Where", r.reshape(c, []), *sides) for c, sides in choices))
        if r.node.op_type == "Gather":
            r.require(not r.setting("axis"), "it takes no rows")
            return r.replace(_rows(r, self._choice(r, r.input(0)), r.input(1), r.dtype(1)))
        choices, total = [self._choice(r, r.input(at)) for at in (7, 8)], r.numbers(6)[0]
        tables = [_rows(r, choice, r.counting(total), "int64") for choice in choices]
        inputs = [*r.node.input[:7], *tables, *r.node.input[9:]]
        return r.replace(*r.several(attention.OPERATOR, inputs, len(r.node.output), **r.settings))

    def _choice(self, r: Rewrite, name: str) -> _Choice:
        if name not in self._choices:
            self._choices[name], source, maker = None, name, r.model.producer(name)
            if maker and operator(maker) == "Cast" and r.dtype(name) == "float32":
                maker = r.model.producer(source := maker.input[0])
            if maker and operator(maker) == "If":
                arms, at = Site(maker, r.model), list(maker.output).index(source)
                graphs = (arms.setting(f"{side}_branch") for side in ("then", "else"))
                arrays = [_handed_over(graph, graph.output[at].name, r.model) for graph in graphs]
                dtype = arrays[0].dtype.name if source == name else "float32"
                self._choices[name] = maker.input[0], [r.constant(a, dtype) for a in arrays]
        if (choice := self._choices[name]) is None:
            raise NotImplementedError("no If chooses its table")
        return choice


def _handed_over(graph: onnx.GraphProto, name: str, model: Model) -> np.ndarray:
    maker = next((node for node in graph.node if name in node.output), None)
    if maker and maker.op_type == "Identity":
        return _handed_over(graph, maker.input[0], model)
    if maker and maker.op_type == "Constant":
        return value_of(maker)
    own = [numpy_helper.to_array(tensor) for tensor in graph.initializer if tensor.name == name]
    if not own and (maker or name not in model.constants):
        raise NotImplementedError("a branch computes it")
    return own[0] if own else model.constants[name]


def _rows(r: Rewrite, choice: _Choice, index: str, dtype: str) -> str:
    """An index must be inside the table that is chosen, and so inside the longer one."""
    condition, zero = r.reshape(choice[0], []), r.constant(0, dtype)
    shapes = [r.shape(table) for table in choice[1]]
    r.require(shapes[0][1:] == shapes[1][1:], "its tables differ in width")
    rows = []
    for table, shape, sides in zip(choice[1], shapes, ((index, zero), (zero, index)), strict=True):
        own = index if shape == max(shapes) else r.op("Where", condition, *sides)
        rows.append(r.op("Gather", table, own))
    return r.op("Where", condition, *rows)
