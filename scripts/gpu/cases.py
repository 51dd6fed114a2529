"""Small models that between them hold every GPU pattern. No two sizes are alike, so that a
swapped stride or transpose shows."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper


class Sketch:
    """Builds a model. Each node is named after its output, and what nothing reads is an output."""

    def __init__(self, dtype: str = "float32") -> None:
        self._rng, self._dtype = np.random.default_rng(0), np.dtype(dtype)
        self._nodes: list[onnx.NodeProto] = []
        self._inputs: list[onnx.ValueInfoProto] = []
        self._weights: list[onnx.TensorProto] = []

    def x(self, *shape: int | str, dtype: str | None = None) -> str:
        element = helper.np_dtype_to_tensor_dtype(np.dtype(dtype or self._dtype))
        self._inputs.append(helper.make_tensor_value_info(f"x{len(self._inputs)}", element, shape))
        return str(self._inputs[-1].name)

    def finite(self, *shape: int | str) -> str:
        """A value that no call can make NaN, as cuBLASLt's ReLU requires."""
        element = helper.np_dtype_to_tensor_dtype(self._dtype)
        whole = self.op("Cast", self.x(*shape, dtype="int8"), to=element)
        return self.op("Sin", whole)

    def w(self, *shape: int) -> str:
        return self.constant(self._rng.standard_normal(shape) * 0.3)

    def constant(self, value: Any) -> str:
        array = np.asarray(value)
        array = array.astype(self._dtype) if array.dtype.kind == "f" else array
        self._weights.append(numpy_helper.from_array(array, f"w{len(self._weights)}"))
        return str(self._weights[-1].name)

    def op(
        self, kind: str, *operands: str, name: str = "", outputs: int = 1, **attributes: Any
    ) -> str:
        name = name or f"{kind.lower()}{len(self._nodes)}"
        results = [name, *(f"{name}.{index}" for index in range(1, outputs))]
        self._nodes.append(helper.make_node(kind, operands, results, name, **attributes))
        return name

    def model(self) -> onnx.ModelProto:
        read = {name for node in self._nodes for name in node.input}
        outputs = [
            onnx.ValueInfoProto(name=x) for n in self._nodes for x in n.output if x not in read
        ]
        graph = helper.make_graph(self._nodes, "case", self._inputs, outputs, self._weights)
        model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 20)])
        return onnx.shape_inference.infer_shapes(model, strict_mode=True)


def convolutions(s: Sketch) -> None:
    x = s.x(2, 8, 7, 9)
    s.op("Conv", x, s.w(12, 8, 3, 2), strides=[2, 1], dilations=[1, 2], pads=[1, 2, 1, 2])
    s.op("Relu", s.op("Conv", x, s.w(16, 8, 3, 1), pads=[1, 0, 1, 0]))
    summed = s.op("Add", x, s.op("Conv", x, s.w(8, 8, 3, 3), s.w(8), pads=[1] * 4))
    s.op("Relu", summed)
    s.op("Relu", s.op("Conv", x, s.w(12, 4, 1, 3), s.w(12), group=2))
    s.op("Conv", x, s.w(8, 1, 3, 3), s.w(8), group=8, pads=[1] * 4)
    s.op("Conv", s.x(1, 4, 5, 6, 7), s.w(8, 4, 3, 2, 1), s.w(8), strides=[1, 2, 3])


def odd_convolutions(s: Sketch) -> None:
    x = s.x(2, 8, 5, 6)
    s.op("Conv", x, s.w(4, 8, 3, 3), pads=[0, 1, 2, 0])
    s.op("Conv", s.x(2, 4, 11), s.w(6, 4, 3), s.w(6), strides=[2])
    s.op("Conv", x, s.x(4, 8, 2, 3))
    s.op("Conv", s.x(3, 8, 1, 1), s.w(4, 8, 1, 1))


def transposed_convolutions(s: Sketch) -> None:
    x, pads = s.x(2, 8, 5, 6), [1, 0, 1, 0]
    s.op("ConvTranspose", x, s.w(8, 4, 3, 2), strides=[2, 3], pads=pads, output_padding=[1, 2])
    grouped = s.op("ConvTranspose", x, s.w(8, 6, 2, 3), s.w(12), group=2, strides=[2, 1])
    s.op("Relu", s.op("Add", grouped, s.x(2, 12, 10, 8)))
    s.op("ConvTranspose", s.x(1, 4, 2, 3, 5), s.w(4, 8, 3, 1, 2), s.w(8), strides=[1, 2, 2])


def activations(s: Sketch) -> None:
    def conv() -> str:
        return s.op("Conv", x, s.w(16, 8, 1, 2), s.w(16))

    x = s.x(1, 8, 5, 6)
    for kind in ("Sigmoid", "Tanh", "Gelu"):
        s.op(kind, conv())
    s.op("LeakyRelu", conv(), alpha=0.2)
    s.op("Clip", conv(), s.constant(-0.5), s.constant(1.5))
    s.op("Mul", gate := conv(), s.op("Sigmoid", gate))


def layers(s: Sketch) -> None:
    x = s.x(2, 6, 9, 11)
    window: dict[str, Any] = {"kernel_shape": [3, 2], "strides": [2, 1], "pads": [1, 0, 1, 0]}
    s.op("MaxPool", x, **window)
    s.op("AveragePool", x, **window)
    s.op("AveragePool", x, count_include_pad=1, **window)
    s.op("MaxPool", s.x(1, 3, 4, 5, 6), kernel_shape=[2, 1, 3], strides=[1, 2, 3])
    s.op("AveragePool", s.x(2, 3, 8), kernel_shape=[3], strides=[2])
    s.op("GlobalAveragePool", x)
    s.op("Softmax", x, axis=1)
    s.op("Softmax", x, axis=2)
    s.op("LogSoftmax", s.x(3, 7))
    variance = s.constant(np.linspace(0.5, 2, 6))
    s.op("BatchNormalization", x, s.w(6), s.w(6), s.w(6), variance)


def products(s: Sketch) -> None:
    x = s.finite(2, 5, 8)
    biased = s.op("Add", s.w(12), s.op("MatMul", x, s.w(8, 12)))
    s.op("Relu", s.op("Add", biased, s.finite(2, 5, 12)))
    s.op("Gelu", s.op("Add", s.op("MatMul", x, s.w(8, 16)), s.w(16)), approximate="tanh")
    s.op("Gemm", s.x(8, 3), s.w(7, 8), s.w(3, 7), transA=1, transB=1, alpha=0.5, beta=2.0)
    s.op("Relu", s.op("Gemm", s.finite(1, 8), s.w(6, 8), s.w(6), transB=1))
    s.op("MatMul", x, s.w(8, 1))


def batched_products(s: Sketch) -> None:
    keys = s.op("Transpose", s.x(2, 3, 7, 4), perm=[0, 1, 3, 2])
    s.op("Div", s.op("MatMul", s.x(2, 3, 5, 4), keys), s.constant(2.5))
    s.op("MatMul", s.op("Transpose", s.x(1, 5, 3, 4), perm=[0, 2, 1, 3]), s.x(1, 3, 4, 6))
    s.op("Add", s.op("MatMul", s.w(5, 4), s.x(3, 4, 6)), s.w(5, 6))


def attention(s: Sketch) -> None:
    def heads(tokens: int, *order: int) -> str:
        split = s.op("Reshape", s.x(2, tokens, 48), s.constant([2, tokens, 3, 16]))
        return s.op("Transpose", split, perm=order)

    query, key, value = heads(5, 0, 2, 1, 3), heads(8, 0, 2, 3, 1), heads(8, 0, 2, 1, 3)
    scores = s.op("Add", s.op("Div", s.op("MatMul", query, key), s.constant(4.0)), s.x(2, 1, 1, 8))
    context = s.op("MatMul", s.op("Softmax", scores), value)
    s.op("Reshape", s.op("Transpose", context, perm=[0, 2, 1, 3]), s.constant([2, 5, 48]))
    scaled = s.op("Mul", s.x(1, 2, 16, 8), s.constant(0.3))
    scores = s.op("MatMul", scaled, s.op("Transpose", s.x(1, 2, 16, 8), perm=[0, 1, 3, 2]))
    causal = s.constant(np.triu(np.full((16, 16), np.finfo(np.float32).min), 1))
    s.op("MatMul", s.op("Softmax", s.op("Add", scores, causal)), s.w(1, 2, 16, 8))


def projections(s: Sketch, tokens: int | str = 5) -> None:
    """Products of one input, of which one has no bias. Each result is read by another kernel."""
    x = s.x(2, tokens, 8)
    for biased in (True, False, True):
        y = s.op("MatMul", x, s.w(8, 12))
        s.op("Neg", s.op("Add", y, s.w(12)) if biased else y)
    x = s.x(3, 16)
    for _ in range(2):
        s.op("Gemm", x, s.w(6, 16), s.w(6), transB=1)


def _dense(s: Sketch, x: str, width: int, result: int) -> str:
    weight = s.constant(np.random.default_rng(width).standard_normal((width, result)) / width**0.5)
    return s.op("MatMul", x, weight)


def spelled_norm(s: Sketch, x: str, width: int) -> str:
    """Layer normalization as exporters wrote it before opset 17."""
    last = s.constant([-1])
    centred = s.op("Sub", x, s.op("ReduceMean", x, last))
    variance = s.op("ReduceMean", s.op("Pow", centred, s.constant(2.0)), last)
    scaled = s.op("Div", centred, s.op("Sqrt", s.op("Add", variance, s.constant(1e-5))))
    return s.op("Add", s.op("Mul", scaled, s.w(width)), s.w(width))


def spelled_gelu(s: Sketch, x: str) -> str:
    gate = s.op("Add", s.op("Erf", s.op("Div", x, s.constant(2**0.5))), s.constant(1.0))
    return s.op("Mul", s.op("Mul", x, gate), s.constant(0.5))


def rows(s: Sketch) -> None:
    """Between products, so that they may be narrow. Widths take 1 to 8 lanes and 1 to 8 warps."""

    def between(width: int, layer: Callable[[str], str]) -> None:
        _dense(s, layer(_dense(s, s.x(2, 3, 4), 4, width)), width, 4)

    def read_twice(x: str) -> str:  # or the product's own kernel would take what follows
        s.op("Neg", x)
        return x

    def summed(x: str, width: int) -> str:
        return s.op("Add", s.op("Add", x, s.w(width)), _dense(s, s.x(3, 4), 4, width))

    between(40, lambda x: spelled_norm(s, summed(x, 40), 40))
    between(1100, lambda x: s.op("LayerNormalization", summed(x, 1100), s.w(1100), s.w(1100)))
    between(24, lambda x: spelled_gelu(s, s.op("Add", read_twice(x), s.w(24))))
    hidden = s.constant(np.arange(3 * 17001).reshape(3, 17001) % 5 == 0)
    between(17001, lambda x: s.op("Softmax", s.op("Where", hidden, s.x(2, 1, 1), x)))


def embeddings(s: Sketch) -> None:
    """One index is computed and may be negative, and one is shared by the batch."""
    words = s.op("Gather", s.w(11, 24), s.op("Neg", s.op("Sign", s.x(2, 5, dtype="int64"))))
    summed = s.op("Add", words, s.op("Gather", s.w(3, 24), s.x(5, dtype="int32")))
    summed = s.op("Add", s.op("Add", summed, s.w(1, 5, 24)), _dense(s, s.x(2, 1, 4), 4, 24))
    _dense(s, spelled_norm(s, summed, 24), 24, 4)


def narrow_layers(s: Sketch) -> None:
    """After a convolution, so that they may be narrow."""
    x = s.op("Conv", s.x(2, 4, 5, 6), s.w(8, 4, 1, 1))
    s.op("MaxPool", x, kernel_shape=[3, 2], strides=[2, 1])
    s.op("Softmax", s.op("Flatten", s.op("GlobalAveragePool", x)))
    s.op("CumSum", x, s.constant(3))
    s.op("BatchNormalization", x, s.w(8), s.w(8), s.w(8), s.constant(np.linspace(0.5, 2, 8)))


def fused_layers(s: Sketch) -> None:
    """The first is between other products, so that it takes and gives narrow values."""
    x = s.op("MatMul", s.x(40, 8), s.w(8, 64))
    x = s.op("Relu", s.op("Add", s.op("MatMul", x, s.w(64, 48)), s.w(48)))
    s.op("MatMul", x, s.w(48, 4))
    s.op("Relu", s.op("Conv", s.x(1, 16, 6, 6), s.w(32, 16, 3, 3), s.w(32), pads=[1] * 4))


def kernels(s: Sketch) -> None:
    x = s.x(2, 4, 7, 9)
    s.op("Relu", s.op("Conv", x, s.w(6, 4, 3, 2), s.w(6), pads=[1] * 4))
    s.op("Add", s.op("MatMul", s.x(2, 17, 20), s.w(20, 33)), s.w(33))
    s.op("MatMul", s.x(1, 64), s.w(64, 24))
    s.op("Softmax", s.x(3, 70))
    s.op("LayerNormalization", s.x(5, 40), s.w(40), s.w(40))
    s.op("Gather", s.w(10, 6), s.op("Abs", s.op("Sign", s.x(2, 3, dtype="int64"))))
    s.op("Concat", x, s.op("Exp", x), axis=1)


def rare_kernels(s: Sketch) -> None:
    """Operators that dlight has no rule for, or whose TIR is written by hand."""
    x, table, c = s.x(1, 4, 5, 6), s.x(5, 7), s.constant
    s.op("CumSum", table, c(1))
    s.op("CumSum", table, c(0))
    s.op("TopK", table, c([3]), outputs=2)
    s.op("ArgMax", table, axis=1)
    s.op("ReduceSum", table, keepdims=0)
    s.op("ScatterND", table, c([[3], [1]]), s.x(2, 7))
    s.op("ScatterElements", table, c([[3, 0], [1, 2]]), s.x(2, 2))
    s.op("GatherND", table, c([[3, 6], [1, 2]]))
    s.op("GatherElements", table, c([[3, 0], [1, 2]]))
    s.op("Resize", x, "", c([1.0, 1.0, 2.0, 1.5]), mode="linear")
    s.op("ConvTranspose", x, s.w(4, 3, 2, 3), strides=[2, 1])
    s.op("AveragePool", x, kernel_shape=[2, 3], strides=[2, 2], ceil_mode=1)
    s.op("InstanceNormalization", x, s.w(4), s.w(4))
    s.op("Pad", table, c([1, 2, 0, 1]), mode="reflect")
    s.op("Split", table, c([3, 4]), axis=1, outputs=2)
    s.op("Einsum", table, s.x(7, 3), equation="ij,jk->ki")
    s.op("Where", s.op("Less", table, c(0.0)), table, s.op("Erf", table))
    s.op("Trilu", table)
    s.op("Mul", s.x(), s.x())
    s.op("Concat", s.x(0, 7), table, axis=0)
    s.op("Relu", s.x(0, 7))
    s.op("MatMul", s.x(3, 0), s.x(0, 4))


def long_kernels(s: Sketch) -> None:
    """Sums that many threads share, and scatters whose indices repeat."""
    x, c = s.x(3, 12000), s.constant
    s.op("ReduceL2", x, keepdims=0)
    s.op("ReduceMin", x, c([1]))
    s.op("ArgMax", x, axis=1)
    s.op("DynamicQuantizeLinear", s.x(1024), outputs=3)
    places = c(np.random.default_rng(0).integers(5, size=(300, 7)))
    for reduction in ("none", "add", "max"):
        s.op("ScatterElements", s.x(5, 7), places, s.x(300, 7), reduction=reduction)
    whole = (s.x(rows, 7, dtype="int64") for rows in (5, 300))
    s.op("ScatterElements", next(whole), places, next(whole), reduction="add")


def region(s: Sketch) -> None:
    """Its inputs have one shape, and so have its outputs, so that only their order tells them."""
    first, second = s.x(6, 6), s.x(6, 6)
    s.op("Sub", first, s.op("Transpose", second))
    s.op("MatMul", s.op("Relu", s.op("MatMul", first, s.w(6, 6))), second)


def mixed(s: Sketch, batch: int | str = 2) -> None:
    x = s.op("Conv", s.x(batch, 4, 9, 10), s.w(8, 4, 3, 3), s.w(8), pads=[1] * 4, name="cudnn/conv")
    x = s.op("Relu", x, name="cudnn/relu")
    y = s.op("Conv", x, s.w(8, 8, 1, 3), pads=[0, 1, 0, 1], name="tensorrt/conv")
    y = s.op("Tanh", y, name="tensorrt/tanh")
    x = s.op("Mul", x, y, name="tvm/mul")
    x = s.op("MaxPool", x, kernel_shape=[3, 2], strides=[3, 2], name="cudnn/pool")
    x = s.op("Flatten", x, name="tvm/flatten")
    x = s.op("Gemm", x, s.w(12, 120), s.w(12), transB=1, name="cublas/dense")
    s.op("Tanh", s.op("Div", x, s.constant(9.0), name="tvm/div"), name="tvm/tanh")


def activations_of_nan(s: Sketch) -> None:
    """What a library may compute by a maximum that drops a NaN."""
    x = s.x(2, 8, 6, 6)
    s.op("Relu", s.op("Conv", x, s.w(8, 8, 1, 1), s.w(8)), name="Relu")
    ends = s.constant(0.0), s.constant(6.0)
    s.op("Clip", s.op("Conv", x, s.w(8, 8, 1, 1), s.w(8)), *ends, name="Clip")
    s.op("MaxPool", x, kernel_shape=[2, 2], name="MaxPool")


def ranged_images(s: Sketch) -> None:
    x = s.x("n", 8, "m", 5)
    s.op("Relu", s.op("Conv", x, s.w(12, 8, 3, 2), s.w(12), strides=[2, 1], pads=[1, 0, 1, 0]))
    s.op("ConvTranspose", x, s.w(8, 4, 3, 2), s.w(4), strides=[2, 1])
    window: dict[str, Any] = {"kernel_shape": [3, 2], "strides": [2, 1], "pads": [1, 0, 1, 0]}
    s.op("AveragePool", x, count_include_pad=1, **window)
    s.op("GlobalAveragePool", x)
    s.op("Softmax", x, axis=2)
    s.op("BatchNormalization", x, s.w(8), s.w(8), s.w(8), s.constant(np.linspace(0.5, 2, 8)))


def ranged_attention(s: Sketch) -> None:
    """An encoder's with its mask, and a decoder's over a cache."""
    query, key, value = (s.x("n", 2, "m", 8) for _ in range(3))
    scores = s.op("MatMul", query, s.op("Transpose", key, perm=[0, 1, 3, 2]))
    s.op("MatMul", s.op("Softmax", s.op("Add", scores, s.x("n", 1, 1, "m"))), value)
    split = s.op("Reshape", s.x("n", "m", 24), s.constant([0, 0, 3, 8]))
    query = s.op("Transpose", split, perm=[0, 2, 1, 3])
    key = s.op("Transpose", s.x("n", 3, "total", 8), perm=[0, 1, 3, 2])
    weights = s.op("Softmax", s.op("MatMul", query, key))
    context = s.op("MatMul", weights, s.x("n", 3, "total", 8))
    s.op("Reshape", s.op("Transpose", context, perm=[0, 2, 1, 3]), s.constant([0, 0, 24]))
    s.op("Neg", s.x("past"))


def ranged_products(s: Sketch) -> None:
    x = s.finite("n", "m", 8)
    s.op("Relu", s.op("Add", s.op("MatMul", x, s.w(8, 12)), s.w(12)))
    s.op("MatMul", x, s.op("Transpose", s.x("n", "m", 8), perm=[0, 2, 1]))
    s.op("MatMul", s.op("Transpose", s.x("n", "m", 3), perm=[0, 2, 1]), x)
    s.op("MatMul", s.x("past", 8), s.w(8, 4))


def ranged_kernels(s: Sketch) -> None:
    """With a grid, a sum and a copy that are empty at the bottom of the ranges."""
    s.op("Add", s.op("MatMul", s.x("n", "m", 20), s.w(20, 33)), s.w(33))
    s.op("Softmax", s.x("n", "m"))
    s.op("Concat", s.op("Exp", s.x("past", 256)), s.x("m", 256), axis=0)
    s.op("MatMul", s.x("n", "past"), s.x("past", 4))


def ranged_projections(s: Sketch) -> None:
    projections(s, "m")


def ranged_rows(s: Sketch) -> None:
    """The number of rows varies and may be 0, and so does their width."""
    spelled_gelu(s, spelled_norm(s, _dense(s, s.x("past", 4), 4, 16), 16))
    scores = s.op("MatMul", s.x("n", 3, 4), s.x("n", 4, "m"))
    s.op("Softmax", s.op("Add", scores, s.x("n", 1, "m")))


def ranged_edges(s: Sketch) -> None:
    """TVM's own kernels, which convert their values as they load and store."""
    x = s.op("Tanh", s.op("Conv", s.x("n", 4, 3, "m"), s.w(8, 4, 1, 1)))
    s.op("Sin", s.op("Transpose", x, perm=[0, 3, 1, 2]))


def ranged_region(s: Sketch) -> None:
    """It needs `m`, which is the length of none of its inputs."""
    start = s.op("Shape", s.x("m"))
    s.op("Add", s.op("Slice", s.x("total", 3), s.constant([0]), start), s.w(3))
    s.op("MatMul", s.x("n", "past", 6), s.w(6, 5))


RANGES = {"n": "1..3", "m": "1..9", "past": "0..5", "total": "past+m"}


@dataclass(frozen=True)
class Case:
    sketch: Callable[[Sketch], None]
    backend: str
    patterns: str
    """Those that must match."""
    precision: str = "fp32"
    dtype: str = "float32"
    required: bool = True
    """If not, the library may have no plan for it, and only wrong values fail the check."""
    dims: dict[str, str] = field(default_factory=dict)
    variants: str = "*"
    """A glob for those to build. It is matched to a variant's name, and then its forms."""

    @property
    def name(self) -> str:
        typed = "" if self.dtype == "float32" else f"-{self.dtype}"
        return f"{self.backend}-{self.sketch.__name__}-{self.precision}{typed}"

    @property
    def tensorrt(self) -> bool:
        return self.backend == "tensorrt"

    def model(self) -> onnx.ModelProto:
        self.sketch(sketch := Sketch(self.dtype))
        return sketch.model()


@dataclass(frozen=True)
class Mixture:
    """The `mixed` model as one module, each node on the backend that it is named for."""

    tensorrt: bool
    """If not, TVM takes its nodes."""
    batches: str = ""
    required: bool = True

    @property
    def name(self) -> str:
        return ("ranged" if self.batches else "mixed") + " with tensorrt" * self.tensorrt


def _over(names: str) -> dict[str, str]:
    return {name: RANGES[name] for name in names.split()}


_CONVOLUTIONS = "conv conv_relu conv_add conv_add_relu conv_add_add conv_add_add_relu"
_ACTIVATIONS = " ".join(
    f"conv_add_{x}" for x in ["sigmoid", "tanh", "gelu", "leaky_relu", "clip", "swish"]
)
_PRODUCTS = "matmul matmul_add matmul_add_relu matmul_add_gelu matmul_add_add_relu"
_ROWS = "add_add_reducemean_7more_add add_add_layernormalization add_div_erf_2more_mul"
_ROWS += " where_softmax"
_RANGED_LAYERS = "conv_add conv_add_relu pool global_pool softmax batch_norm"
CASES = (
    Case(convolutions, "cudnn", _CONVOLUTIONS),
    Case(convolutions, "cudnn", _CONVOLUTIONS, "fp16", variants="channels_last float16*"),
    Case(convolutions, "cudnn", _CONVOLUTIONS, "bf16", required=False),
    Case(odd_convolutions, "cudnn", "conv conv_add", required=False),
    Case(transposed_convolutions, "cudnn", "conv conv_add conv_add_add_relu"),
    Case(activations, "cudnn", _ACTIVATIONS, "tf32", required=False),
    Case(layers, "cudnn", "pool global_pool softmax batch_norm"),
    Case(narrow_layers, "cudnn", "pool global_pool softmax batch_norm", "fp16"),
    Case(narrow_layers, "cudnn", "pool global_pool softmax batch_norm", "bf16", required=False),
    Case(attention, "cudnn", "attention attention_core", "fp16"),
    Case(attention, "cudnn", "attention attention_core", "bf16"),
    Case(products, "cublas", f"{_PRODUCTS} transposed_matmul_add"),
    Case(products, "cublas", _PRODUCTS, "fp16", "float16"),
    Case(products, "cublas", _PRODUCTS, "fp16", variants="fp16*"),
    Case(products, "cublas", _PRODUCTS, "bf16", variants="bf16*"),
    *(Case(projections, "cublas", "parallel_products", each) for each in ("fp32", "fp16")),
    *(
        Case(batched_products, "cublas", "transposed_matmul_scale matmul_add", precision)
        for precision in ("fp32", "tf32", "fp16", "bf16")
    ),
    *(
        Case(mixed, "tensorrt", "model", precision)
        for precision in ("fp32", "tf32", "fp16", "bf16")
    ),
    Case(region, "tensorrt", "model"),
    Case(region, "tensorrt", "model", "fp16"),
    Case(fused_layers, "tvm-tuned", "", "fp16"),
    Case(kernels, "tvm", ""),
    Case(rare_kernels, "tvm", ""),
    Case(long_kernels, "tvm", ""),
    Case(batched_products, "tvm", "", "fp16"),
    Case(rows, "tvm", _ROWS, "fp16", variants="by rows*"),
    Case(embeddings, "tvm", "embedding", "bf16", variants="by rows*"),
    Case(narrow_layers, "tvm", "", "bf16", variants="*bfloat16*"),
    Case(ranged_images, "cudnn", _RANGED_LAYERS, dims=_over("n m")),
    Case(ranged_attention, "cudnn", "attention attention_core", "bf16", dims=RANGES),
    Case(ranged_products, "cublas", "matmul_add_relu transposed_matmul", dims=_over("n m past")),
    Case(ranged_projections, "cublas", "parallel_products", "fp16", dims=_over("m")),
    Case(ranged_rows, "tvm", "add_softmax", "fp16", dims=_over("n m past"), variants="by rows*"),
    Case(ranged_edges, "tvm", "conv_tanh", "fp16", dims=_over("n m"), variants="*float16*"),
    Case(ranged_region, "tensorrt", "model", dims=RANGES),
    Case(ranged_kernels, "tvm", "", dims=_over("n m past")),
)
