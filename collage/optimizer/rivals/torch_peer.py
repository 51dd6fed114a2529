"""PyTorch as a rival: an ONNX model as the calls that its author would have written, compiled."""

import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch

from collage.errors import CollageError, UnavailableError
from collage.graph.model import Model, attributes
from collage.optimizer.frontend.job import prepare
from collage.optimizer.rivals.torch_operators import OPERATORS, Operator
from collage.runtime.engine_fallback.engines import Runner
from collage.runtime.spec import Arrays
from collage.settings.options import Options

DEVICE = "cuda"
_TYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}
Statement = tuple[Callable[..., Any], list[str], list[str]]
"""A function, and the names of its arguments and of its results."""


def require_cuda() -> None:
    if not torch.cuda.is_available():
        raise UnavailableError("this PyTorch cannot use the GPU (install its CUDA build)")


def compiled(path: Path, sample: Arrays, tf32: bool, narrow: str | None, autocast: bool) -> Runner:
    """With `narrow`, the weights and values have that type or, with `autocast`, only products."""
    shapes = {name: array.shape for name, array in sample.items() if array.ndim}
    model = prepare(path, Options.parse(input_shapes=shapes, inputs=[sample])).model
    single = _TYPES[narrow] if narrow and not autocast else torch.float32
    network = Network(model, single).to(DEVICE).eval()
    if tf32:  # its advice for tensor cores
        network.to_channels_last()
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = tf32
    torch.backends.cudnn.benchmark = True
    function = torch.compile(network, mode="max-autotune", fullgraph=True, dynamic=False)
    dtypes = [getattr(torch, model.spec(name).dtype) for name in model.outputs]
    narrowing = functools.partial(torch.autocast, DEVICE, _TYPES.get(narrow or ""), autocast)

    def run(inputs: Arrays) -> Arrays:
        torch.compiler.cudagraph_mark_step_begin()
        with torch.inference_mode(), narrowing():
            results = function(*(torch.from_numpy(inputs[n]).to(DEVICE) for n in model.inputs))
            arrays = [y.to(t).cpu().numpy() for y, t in zip(results, dtypes, strict=True)]
        return dict(zip(model.outputs, arrays, strict=True))

    return run


class Network(torch.nn.Module):
    """A cleaned model of fixed sizes, in which `single` takes the place of float32."""

    def __init__(self, model: Model, single: Any) -> None:
        super().__init__()
        self.inputs, self.outputs, self.single = model.inputs, model.outputs, single
        self.statements = list(_statements(model, single))
        read = {name for _, names, _ in self.statements for name in names} | set(model.outputs)
        self.constants = [name for name in model.constants if name in read]
        for number, name in enumerate(self.constants):
            tensor = torch.from_numpy(np.array(model.constants[name]))
            if tensor.dtype == torch.float32 != single:  # a mask's lowest number must stay finite
                most = torch.finfo(single).max
                tensor = tensor.clamp(-most, most).to(single)
            self.register_buffer(f"constant{number}", tensor)

    def to_channels_last(self) -> None:
        forms = {4: torch.channels_last, 5: torch.channels_last_3d}
        for name, tensor in list(self.named_buffers()):
            if tensor.ndim in forms:
                setattr(self, name, tensor.to(memory_format=forms[tensor.ndim]))

    def forward(self, *inputs: Any) -> tuple[Any, ...]:
        values = {"": None}
        for number, name in enumerate(self.constants):
            values[name] = getattr(self, f"constant{number}")
        for name, x in zip(self.inputs, inputs, strict=True):
            values[name] = x.to(self.single) if x.dtype == torch.float32 else x
        for function, arguments, results in self.statements:
            made = function(*[values[name] for name in arguments])
            for name, y in zip(results, made if len(results) > 1 else [made], strict=True):
                values[name] = y
        return tuple(values[name] for name in self.outputs)


def _statements(model: Model, single: Any) -> Iterator[Statement]:
    makers = {node.output[0]: node for node in model.nodes}
    for node in model.nodes:
        if node.domain or node.op_type not in OPERATORS:
            raise CollageError(f"the benchmark has no PyTorch form of {node.op_type}")
        # The nodes that attention replaces are left for the compiler to drop.
        yield _attention(node, makers, model) or (
            OPERATORS[node.op_type](Operator(node, model, single)),
            list(node.input),
            [name for name in node.output if name],
        )


def _attention(
    node: onnx.NodeProto, makers: dict[str, onnx.NodeProto], model: Model
) -> Statement | None:
    """softmax(q k * scale + mask) v, which PyTorch has as one fused operator."""

    def maker(name: str, *kinds: str) -> onnx.NodeProto | None:
        return makers[name] if name in makers and makers[name].op_type in kinds else None

    if node.op_type != "MatMul" or not (softmax := maker(node.input[0], "Softmax")):
        return None
    scores, mask, scale = softmax.input[0], "", 1.0
    shape = model.spec(scores).dims
    if attributes(softmax).get("axis", -1 if model.opsets[""] >= 13 else 1) not in (-1, 3):
        return None
    if add := maker(scores, "Add"):
        scores, mask = add.input
    if (scaling := maker(scores, "Mul", "Div")) and scaling.input[1] in model.constants:
        if (factor := model.constants[scaling.input[1]]).size == 1:
            scores, scale = (
                scaling.input[0],
                factor.item() ** (-1 if scaling.op_type == "Div" else 1),
            )
    if not (product := maker(scores, "MatMul")):
        return None
    operands = [*product.input, node.input[1]]
    if any(len(dims := model.spec(name).dims) != 4 or dims[:2] != shape[:2] for name in operands):
        return None

    def attend(query: Any, key: Any, value: Any, bias: Any) -> Any:
        attention = torch.nn.functional.scaled_dot_product_attention
        return attention(query, key.mT, value, bias, scale=scale)

    return attend, [*operands, mask], list(node.output)
