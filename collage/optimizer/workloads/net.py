"""Writes ONNX graphs the way PyTorch's exporter does, with weights that keep values near 1."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

_IR_VERSION = 8


@dataclass(frozen=True)
class Value:
    name: str
    channels: int = 0


class Net:
    def __init__(self, name: str, batch: int) -> None:
        self.batch, self.opset = batch, 14
        self.scope = ""
        """The start of the next nodes' names."""
        self._graph = onnx.GraphProto(name=name)
        self._rng = np.random.default_rng(0)
        self._counts: Counter[str] = Counter()

    def input(
        self, name: str, *shape: int, element: int = onnx.TensorProto.FLOAT, each: int = 1
    ) -> Value:
        """Its first axis has `each` entries for each member of the batch."""
        whole = (self.batch * each, *shape)
        self._graph.input.append(helper.make_tensor_value_info(name, element, whole))
        return Value(name, shape[0] if shape else 0)

    def output(self, name: str, value: Value, *shape: int, each: int = 1) -> None:
        for node in self._graph.node:
            for names in (node.input, node.output):
                names[:] = [name if item == value.name else item for item in names]
        kind, whole = onnx.TensorProto.FLOAT, (self.batch * each, *shape)
        self._graph.output.append(helper.make_tensor_value_info(name, kind, whole))

    def model(self) -> onnx.ModelProto:
        opsets = [helper.make_opsetid("", self.opset)]
        return helper.make_model(self._graph, opset_imports=opsets, ir_version=_IR_VERSION)

    def op(
        self, kind: str, *inputs: Value, channels: int | None = None, **attributes: Any
    ) -> Value:
        name = self._fresh(kind)
        names = [value.name for value in inputs]
        self._graph.node.append(
            helper.make_node(kind, names, [f"{name}_output_0"], name, **attributes)
        )
        if channels is None:
            channels = max((value.channels for value in inputs), default=0)
        return Value(f"{name}_output_0", channels)

    def constant(self, value: Any) -> Value:
        array = np.asarray(value)
        array = array.astype(np.float32) if array.dtype.kind == "f" else array
        return self.op("Constant", value=numpy_helper.from_array(array))

    def weight(self, *shape: int, spread: float, mean: float = 0.0) -> Value:
        array = self._rng.standard_normal(shape, np.float32) * np.float32(spread) + np.float32(mean)
        name = self._fresh("weight")
        self._graph.initializer.append(numpy_helper.from_array(array, name))
        return Value(name)

    def conv(
        self,
        x: Value,
        channels: int,
        kernel: Sequence[int],
        stride: int | Sequence[int] = 1,
        groups: int = 1,
        gain: float = 2.0,
        bias: bool = True,
        pads: Sequence[int] | None = None,
    ) -> Value:
        """With its batch normalization folded in as the bias. `gain` scales the variance."""
        shape = (channels, x.channels // groups, *kernel)
        operands = [self.weight(*shape, spread=math.sqrt(gain / math.prod(shape[1:])))]
        operands += [self.weight(channels, spread=0.05)] if bias else []
        return self.op(
            "Conv",
            x,
            *operands,
            channels=channels,
            dilations=[1] * len(kernel),
            group=groups,
            kernel_shape=kernel,
            pads=[size // 2 for size in kernel] * 2 if pads is None else pads,
            strides=[stride] * len(kernel) if isinstance(stride, int) else stride,
        )

    def batch_norm(self, x: Value) -> Value:
        terms = [self.weight(x.channels, spread=0.05, mean=mean) for mean in (1, 0, 0, 1)]
        return self.op("BatchNormalization", x, *terms, epsilon=1e-5)

    def relu(self, x: Value) -> Value:
        return self.op("Relu", x)

    def dense(self, x: Value, channels: int) -> Value:
        weight = self.weight(channels, x.channels, spread=math.sqrt(1 / x.channels))
        bias = self.weight(channels, spread=0.05)
        return self.op("Gemm", x, weight, bias, channels=channels, alpha=1.0, beta=1.0, transB=1)

    def classify(self, x: Value, classes: int) -> None:
        self.scope = "/head"
        pooled = self.op("Flatten", self.op("GlobalAveragePool", x), axis=1)
        self.output("logits", self.dense(pooled, classes), classes)

    def _fresh(self, kind: str) -> str:
        name = f"{self.scope}/{kind}"
        self._counts[name] += 1
        return name if self._counts[name] == 1 else f"{name}_{self._counts[name] - 1}"
