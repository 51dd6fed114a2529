"""A scale that means something, for an output that is all near zero.

A detector's probabilities on noise are all about 1e-7, which is one step of the float32 that the
reference's own sigmoid subtracts from. An error relative to those says nothing. So the scale is
taken from how far the output moves when each operator is off by its own rounding.
"""

import dataclasses

import numpy as np
import onnx
from onnx import helper

from collage.graph.model import Model
from collage.graph.operators import Trait, has
from collage.runtime.compare import distance
from collage.runtime.spec import Arrays

_NEAR_ZERO = 1e-2  # above this, 1e-4 of an output is more than any operator's own rounding
_ROUNDING = 4e-7  # a few steps of float32, near 1
_SATURATING = {"Gelu", "HardSigmoid", "HardSwish", "Sigmoid"}
"""Their small results are differences of numbers near 1, so their error does not shrink."""
_ROUNDED = _SATURATING | {"Add", "Cos", "Div", "Erf", "Exp", "Log", "Mul", "Pow", "Sin"}
_ROUNDED |= {"AveragePool", "GlobalAveragePool", "ReduceMean", "ReduceSum", "Softmax", "Sqrt"}
_ROUNDED |= {"Sub", "Tanh"}


def faint(outputs: Arrays) -> list[str]:
    """Those that are float32 or float16, and near zero throughout."""
    floats = (n for n, v in outputs.items() if getattr(v, "dtype", None) in ("float32", "float16"))
    return [n for n in floats if outputs[n].size > 0 and magnitude(outputs[n]) < _NEAR_ZERO]


def magnitude(value: np.ndarray) -> float:
    return distance(value, value)[1]


def misrounded(model: Model, sign: int) -> Model | None:
    """The model with each rounded result a little off, each by another amount. None if none is."""
    rng, nodes, constants = np.random.default_rng(0), [], {}
    for number, node in enumerate(model.nodes):
        rounds = node.op_type in _ROUNDED or has(node, Trait.PRODUCT | Trait.NORMALIZES)
        if not rounds or model.spec(result := node.output[0]).dtype != "float32":
            nodes.append(node)
            continue
        exact, amount = (f"collage/rounding/{number}/{part}" for part in ("exact", "amount"))
        nodes.append(onnx.NodeProto.FromString(node.SerializeToString()))
        nodes[-1].output[0] = exact
        if node.op_type in _SATURATING:
            kind, constants[amount] = "Add", np.array(sign * _ROUNDING, np.float32)
        else:
            factor = 1 + sign * _ROUNDING * rng.choice([-1, 1]) * rng.uniform(0.5, 2)
            kind, constants[amount] = "Mul", np.array(factor, np.float32)
        nodes.append(helper.make_node(kind, [exact, amount], [result]))
    if not constants:
        return None
    return dataclasses.replace(model, nodes=nodes, constants=model.constants | constants)
