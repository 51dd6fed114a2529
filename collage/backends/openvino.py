"""OpenVINO, as an engine, in strict fp32 or, under an error budget, in bfloat16."""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from collage.backends.api import Calibration, Match, Narrow, Variant
from collage.backends.shared import lost_nan
from collage.backends.shared.engine import OnnxEngine
from collage.backends.shared.rules import finite
from collage.errors import first_line
from collage.graph import integers, sizes
from collage.graph.graph import Graph, Node
from collage.graph.group import Group
from collage.graph.intervals import Interval
from collage.graph.model import Model
from collage.graph.operators import Trait, copied, has, operator
from collage.runtime.externals import openvino as runtime
from collage.runtime.spec import TensorSpec
from collage.targets.base import Target
from collage.targets.cpu.target import CpuTarget

_WEIGHTS_TO_ASK_WITH = 1 << 16  # bytes; larger ones are declared as inputs instead
_SHORT_SUM = 4096  # terms
_BFLOAT16 = frozenset({"avx512_bf16"})

_KEEP_NAN = frozenset(
    """Abs Acos Acosh Add Asin Asinh Atan Atanh AveragePool BatchNormalization Ceil Conv
    ConvTranspose Cos Cosh CumSum Div Einsum Elu Equal Erf Floor Gelu Gemm GlobalAveragePool Greater
    GreaterOrEqual HardSwish InstanceNormalization IsInf IsNaN LayerNormalization LeakyRelu Less
    LessOrEqual Log MatMul Mean Mul Neg PRelu RMSNormalization Reciprocal ReduceL1 ReduceL2
    ReduceMean ReduceSum ReduceSumSquare Round Selu Shape Sigmoid Sin Sinh Softplus Softsign Sqrt
    Sub Sum Tan Tanh""".split()  # noqa: SIM905
)


class OpenVino(OnnxEngine):
    name = runtime_name = "openvino"
    targets = ("cpu",)
    symbolic = True

    def __init__(self) -> None:
        self._reasons: dict[str, str | None] = {}

    def probe(self) -> str:
        return str(runtime.library().__version__)

    def sources(self) -> Sequence[Path]:
        return [Path(__file__), Path(runtime.__file__)]

    def refuses(self, node: Node, group: Group) -> str | None:
        if node.signature not in self._reasons:
            self._reasons[node.signature] = _reason(node, group)
        model, intervals = group.graph.model, group.graph.intervals
        return (
            self._reasons[node.signature]
            or integers.too_wide(node, model, intervals)
            or integers.outside_table(node, intervals)
            or _misfused(node, model)
        )

    def apart(self, graph: Graph) -> set[int]:
        return lost_nan.exposed(graph, _loses_nan)

    def variants(self, match: Match, target: Target) -> Iterator[Variant]:
        """A guard checks the inputs that lead to a node which would lose a NaN."""
        yield Variant(assumes=finite(match.group, lost_nan.doubtful(match.group, _loses_nan)))

    def narrow_variants(
        self, match: Match, target: Target, calibration: Calibration
    ) -> Iterator[Variant]:
        assert isinstance(target, CpuTarget)
        multiplies = any(
            has(node.source, Trait.PRODUCT | Trait.RECURRENT) for node in match.group.nodes
        )
        if multiplies and target.extensions >= _BFLOAT16:
            wide = next(self.variants(match, target))
            yield replace(wide, name="bf16", needs=_BFLOAT16, narrow=Narrow("bf16"))


@functools.cache
def _core() -> Any:
    return runtime.new_core()


def _reason(node: Node, group: Group) -> str | None:
    model = group.graph.model
    for spec in map(model.spec, (*group.inputs, *group.outputs)):
        if spec.opaque or 0 in spec.dims:
            return f"it takes only numbers of a fixed shape, and {spec.name!r} is {spec.describe()}"
        if spec.dtype == "float64":
            return "it computes float64 in 32 bits"
    if node.op == "InstanceNormalization" and _is_long(model.spec(node.inputs[0])):
        return "it loses digits of the mean and the variance of so many pixels"
    if node.op == "QuantizeLinear" and model.spec(node.outputs[0]).dtype.endswith("int16"):
        return "it does not saturate what it rounds to 16 bits"
    if node.op == "Mod" and "float" in model.spec(node.inputs[0]).dtype:
        return "it takes a remainder from a rounded quotient"
    constants = [name for name in dict.fromkeys(node.inputs) if name in model.constants]
    large = [name for name in constants if model.constants[name].nbytes > _WEIGHTS_TO_ASK_WITH]
    small = [name for name in constants if name not in large]
    alone = model.proto([node.source], [*group.inputs, *large], group.outputs, small)
    try:
        _core().read_model(alone.SerializeToString())
    except Exception as error:
        lines = [line for line in str(error).splitlines() if line.startswith("--")]
        return f"its importer refuses it: {lines[0].strip('- ') if lines else first_line(error)}"
    return None


def _misfused(node: Node, model: Model) -> str | None:
    if node.op not in ("IsInf", "IsNaN"):
        return None
    maker, users = model.producer(node.inputs[0]), model.users(node.outputs[0])
    if maker and has(maker, Trait.ELEMENTWISE) and "Where" in map(operator, users):
        return "it chooses wrongly once it has fused this test with the arithmetic before it"
    return None


def _is_long(image: TensorSpec) -> bool:
    return image.opaque or sizes.bounds(math.prod(image.dims[2:]))[1] > _SHORT_SUM


def _loses_nan(node: Node, arriving: Interval) -> bool:
    if copied(node.source) or operator(node.source) in _KEEP_NAN:
        return False
    only_masked = node.op == "Softmax" and not arriving.nan and arriving.high < math.inf
    return not (arriving.finite or only_masked)
