"""A node whose inputs are all constants, as the constants that the reference computes for it."""

import numpy as np
import onnx
from onnx import numpy_helper

from collage.graph import limits
from collage.graph.model import Model, attributes, reads, subgraphs
from collage.graph.operators import Trait, has
from collage.graph.randomness import is_random
from collage.graph.site import Rewrite
from collage.optimizer.rewrites.inference import evaluate
from collage.optimizer.rewrites.rule import Rule, Stage
from collage.runtime.spec import NATIVE_DTYPES


class Constants(Rule):
    stage = Stage.FOLD

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        # Each weight may be transposed or cast twice before the limit begins.
        self._bytes = -2 * sum(array.nbytes for array in model.constants.values())

    def matches(self, node: onnx.NodeProto) -> bool:
        known = all(name in self.model.constants for name in reads(node))
        return known and not node.domain and not has(node, Trait.MEASURES)

    def rewrite(self, r: Rewrite) -> None:
        node, model, outputs = r.node, r.model, [name for name in r.node.output if name]
        r.require(node.op_type == "If" or not any(subgraphs(node)), "a loop may never end")
        is_kept = node.op_type == "DequantizeLinear" and not self._meets_16_bits(node)
        r.require(not is_kept, "engines find a quantized operator by it")
        r.require(not is_random(node, model), "it draws random numbers")
        values = [value_of(node)] if node.op_type == "Constant" else self._computed(node, outputs)
        made = dict(zip(outputs, values, strict=True))
        stored = (made[name].dtype.name in NATIVE_DTYPES for name in made if name in model.outputs)
        r.require(all(stored), "a module cannot store such an output")
        model.constants |= made
        model.replace(node)

    def _meets_16_bits(self, node: onnx.NodeProto) -> bool:
        """Whether what reads it has an operand of 16-bit integers. Such work is done in floats."""
        model = self.model
        makers = (model.producer(n) for user in model.users(node.output[0]) for n in user.input)
        terms = (n for m in makers if m and m.op_type == "DequantizeLinear" for n in m.input)
        stored = (model.constants[name] for name in terms if name in model.constants)
        return any(array.dtype in (np.int16, np.uint16) for array in stored)

    def _computed(self, node: onnx.NodeProto, outputs: list[str]) -> list[np.ndarray]:
        model = self.model
        what = f"With node {node.name!r} ({node.op_type}), the constants that the model computes"
        size = sum(model.spec(name).nbytes for name in outputs)
        limits.check_size(what, self._bytes + size, limits.MAX_FOLDED_BYTES)
        values = evaluate(node, model, {name: model.constants[name] for name in reads(node)})
        if not all(isinstance(value, np.ndarray) for value in values):
            raise NotImplementedError("it gives something other than tensors")
        self._bytes += sum(value.nbytes for value in values)
        return values


def value_of(node: onnx.NodeProto) -> np.ndarray:
    """Of a `Constant`."""
    ((name, value),) = attributes(node).items()
    if name == "value":
        return np.asarray(numpy_helper.to_array(value))
    if name == "sparse_value":
        return limits.densify(value)
    if "string" in name:
        return np.char.decode(value, "utf-8").astype(object)
    return np.array(value, np.float32 if "float" in name else np.int64)
