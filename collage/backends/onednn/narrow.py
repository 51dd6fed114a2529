"""A convolution or a product in bfloat16 or int8. oneDNN converts the input, and sums into fp32."""

import functools
import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from collage.backends.api import Calibration, ExternalKernel, Narrow, Variant
from collage.graph.graph import Node
from collage.graph.group import Group
from collage.graph.model import attributes
from collage.runtime.packing import Weight, product, to_bfloat16

_INSTRUCTIONS = {"bf16": ("avx512_bf16",), "int8": ("avx512_vnni", "avx_vnni")}
"""Without these it emulates bfloat16 slowly, and its sums of bytes saturate."""
_TINY = 1e-30


def variants(
    group: Group, wide: Variant, extensions: frozenset[str], calibration: Calibration
) -> Iterator[Variant]:
    if (layer := _Layer.of(group, wide, calibration)) is None:
        return
    for precision, make in (("bf16", layer.bfloat16), ("int8", layer.int8)):
        found = [name for name in _INSTRUCTIONS[precision] if name in extensions]
        if found and precision in calibration.formats:
            yield replace(make(), needs=frozenset(found[:1]))


@dataclass(frozen=True)
class _Layer:
    group: Group
    wide: Variant
    calibration: Calibration
    node: Node
    columns: int
    """The axis of the stored weight that has the output's channels."""

    @classmethod
    def of(cls, group: Group, wide: Variant, calibration: Calibration) -> "_Layer | None":
        """None unless the first node multiplies an input by a weight, each as the model has it."""
        kernel, node = wide.settings, group.nodes[0]
        if node.op not in ("Conv", "MatMul", "Gemm") or node.source.input[1:2] != [*kernel.weights]:
            return None
        settings, weight = attributes(node.source), group.graph.constants[kernel.weights[0]]
        if settings.get("transA") or (node.op != "Conv" and weight.ndim != 2):
            return None
        if kernel.arguments[0] != node.source.input[0] or node.source.input[0] not in group.inputs:
            return None
        first = node.op == "Conv" or settings.get("transB")
        return cls(group, wide, calibration, node, 0 if first else 1)

    @property
    def weight(self) -> np.ndarray:
        return self.group.graph.constants[self.node.source.input[1]]

    def bfloat16(self) -> Variant:
        stored = self._stored("bf16", self.weight.shape, "uint16", lambda: to_bfloat16(self.weight))

        def emulation(exact: Any, x: np.ndarray, *_: np.ndarray) -> Any:
            return exact(product([to_bfloat16(x)]), product([self._array(stored)]))

        return self._variant("bf16", "bf16", emulation, [stored])

    def int8(self) -> Variant:
        """One scale for the input, and one for each channel of the output."""
        weight, count = self.weight, self.weight.shape[self.columns]
        others = tuple(axis for axis in range(weight.ndim) if axis != self.columns)
        unsigned = self.group.graph.intervals[self.node.source.input[0]].low >= 0
        low, high = (0, 255) if unsigned else (-128, 127)

        @functools.cache
        def steps() -> np.ndarray:
            return np.asarray(np.maximum(np.abs(weight).max(others, keepdims=True), _TINY) / 127)

        usual = self.calibration.usual(source := self.node.source.input[0])

        def step() -> np.float32:
            return np.float32(max(usual.high / high, _TINY))

        shape = [count if axis == self.columns else 1 for axis in range(weight.ndim)]
        factors = [
            self._stored(
                "int8", weight.shape, "int8", lambda: np.rint(weight / steps()).astype("i1")
            ),
            self._stored("steps", shape, "float32", steps),
        ]
        scales = {
            "src_scale": self._stored("in", [1], "float32", lambda: np.array([1 / step()], "f4")),
            "weight_scales": self._stored(
                "out", [count], "float32", lambda: steps().ravel() * step()
            ),
        }

        def emulation(exact: Any, x: np.ndarray, *_: np.ndarray) -> Any:
            whole = np.clip(np.rint(x * self._array(scales["src_scale"])), low, high)
            return exact(whole * step(), product(map(self._array, factors)))

        found = self._variant("int8", "u8" if unsigned else "s8", emulation, factors, **scales)
        return replace(found, assumes={**found.assumes, source: usual})

    def _stored(self, name: str, shape: Any, dtype: str, make: Any) -> Weight:
        return self.calibration.weight(f"onednn/{self.node.index}/{name}", shape, dtype, make)

    def _array(self, weight: Weight) -> np.ndarray:
        return self.group.graph.weight(weight.source)

    def _variant(
        self, precision: str, source: str, emulation: Any, factors: list[Weight], **scales: Weight
    ) -> Variant:
        """The wide call with other types, and its scales as further arguments."""
        kernel: ExternalKernel = self.wide.settings
        spec, arguments = json.loads(kernel.blob), list(kernel.arguments)
        tensors = spec["tensors"]
        for role, scale in scales.items():
            tensors[role] = {"sizes": scale.shape, "strides": [1], "at": len(arguments)}
            arguments.append(scale)
        tensors["dst"]["at"] = len(arguments)
        tensors["weights"]["type"] = "s8" if scales else "bf16"
        spec["src_type"] = source
        own = replace(
            kernel,
            arguments=arguments,
            blob=json.dumps(spec).encode(),
            weights=(factors[0].source,),
        )
        narrow = Narrow(precision, "", {self.node.index: emulation}, {kernel.weights[0]: factors})
        name = precision + ", unsigned" * (source == "u8")
        return replace(self.wide, name=name, settings=own, narrow=narrow)
