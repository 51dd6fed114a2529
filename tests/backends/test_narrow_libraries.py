"""oneDNN's and OpenVINO's narrow candidates. Both emulate the instructions that AVX-512 lacks."""

import kernel_support as kernels
import numpy as np
import pytest
from models import Text

from collage.backends import registry
from collage.errors import UnavailableError
from collage.runtime import host
from collage.runtime.packing import product

ALL = {"avx512_bf16", "avx512_vnni"}
FORMATS = ("bf16", "int8")


def needs(backend):
    if not host.processor().flags.issuperset(kernels.AVX512):
        pytest.skip("this CPU has no AVX-512")
    try:
        registry.load(backend).probe()
    except UnavailableError as error:
        pytest.skip(str(error))


def layers():
    text = Text()

    def weight(*shape, depth=1):
        """Every second input has no weight, so that no pair of products saturates without VNNI."""
        name = text.weight(*shape)
        np.moveaxis(text.weights[name], depth, 0)[1::2] = 0
        return name

    image = text.op("Conv", text.input(1, 8, 9, 9), weight(16, 8, 3, 3), text.weight(16))
    grouped = text.op("Conv", text.op("Relu", image), weight(8, 4, 3, 3), group=4, pads=[1] * 4)
    rows = text.op("MatMul", text.input(2, 5, 24), weight(24, 20, depth=0))
    turned = text.op("Gemm", text.input(3, 24), weight(10, 24), text.weight(10), transB=1)
    text.output(grouped, text.op("Tanh", text.op("Add", rows, text.weight(20))), turned)
    return text.model(), [text.inputs]


def distance(got, want):
    return np.linalg.norm(got - want) / np.linalg.norm(want)


@pytest.mark.parametrize("precision", FORMATS)
def test_onednn_computes_what_its_rounded_operands_give(precision):
    needs("onednn")
    model, calls = layers()
    exact_sums = precision == "bf16" or "avx512_vnni" in host.processor().flags
    found = list(
        kernels.narrow_results(model, calls, [precision], backend="onednn", extensions=ALL)
    )
    assert len({candidate.group.indices[0] for candidate, *_ in found}) == 4
    for candidate, got, rounded, exact in found:
        assert 1e-4 < distance(rounded, exact) < 0.03, kernels.label(candidate)
        # With no VNNI it halves a convolution's weights if the input is signed.
        close = exact_sums or candidate.group.nodes[0].name != "v0"
        assert distance(got, rounded) < (1e-5 if close else 0.03), kernels.label(candidate)
        graph = candidate.group.graph
        for name, factors in candidate.variant.narrow.restores.items():
            weight = product(graph.weight(factor.source) for factor in factors)
            assert distance(weight, graph.constants[name]) < 0.01


def test_openvino_in_bfloat16_is_near_and_not_equal():
    needs("openvino")
    found = list(kernels.narrow_results(*layers(), FORMATS, backend="openvino", extensions=ALL))
    whole = [distance(got, exact) for c, got, _, exact in found if c.match.pattern == "model"]
    assert len(whole) == 3 and 1e-4 < max(whole) < 0.03
    assert all(candidate.variant.needs == {"avx512_bf16"} for candidate, *_ in found)


@pytest.mark.parametrize("backend", ["onednn", "openvino"])
def test_neither_offers_a_format_that_the_cpu_has_no_instructions_for(backend):
    needs(backend)
    assert not kernels.narrow_offered(*layers(), FORMATS, backend=backend, extensions=())[1]
