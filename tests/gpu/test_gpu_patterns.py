"""Every candidate of every backend, over the stand-ins, against ONNX Runtime."""

import dataclasses
import json

import onnx
import pytest

pytest.importorskip("onnxruntime")

from gpu_support import worst_error

from collage.errors import DeviceError
from collage.runtime.externals.tensorrt import StoredEngine
from collage.settings.options import TOLERANCES
from scripts.gpu.cases import CASES, Sketch
from scripts.gpu.modules import of_case, workshop

BY_NAME = {case.name: case for case in CASES}


@pytest.mark.standins
@pytest.mark.parametrize(
    "name",
    [pytest.param(c.name, marks=[pytest.mark.slow] * c.backend.startswith("tvm")) for c in CASES],
)
def test_gives_the_references_values(name):
    import standin

    case, overruns = BY_NAME[name], standin.count("overruns")
    worst = max(map(worst_error, of_case(case)))
    assert standin.count("overruns") == overruns
    # The stand-ins round as they are told to, so the error shows what they were told.
    if case.precision == "fp32":
        assert worst < 1e-5
    elif case.dtype == "float32":  # in a 16-bit model the reference rounds too
        assert worst > (1e-3 if case.precision == "bf16" else 1e-5)
    assert worst <= TOLERANCES[case.precision]


def swap(values, first=-1, second=-2):
    values[first], values[second] = values[second], values[first]


def flip(matrix):
    matrix["transposed"] ^= 1
    matrix.update(rows=matrix["columns"], columns=matrix["rows"], leading=matrix["columns"])


def in_json(spoil):
    def edit(blob):
        spoil(description := json.loads(blob))
        return json.dumps(description).encode()

    return edit


def in_region(spoil):
    def edit(blob):
        plan = StoredEngine.from_blob(blob)
        region = dataclasses.replace(plan.region, **spoil(plan.region))
        return dataclasses.replace(plan, region=region).to_blob()

    return edit


def untransposed(region):
    model = onnx.ModelProto.FromString(region.model)
    (node,) = (node for node in model.graph.node if node.op_type == "Transpose")
    node.op_type = "Identity"
    return {"model": model.SerializeToString()}


CONV, PRODUCT, REGION = "cudnn-convolutions-fp32", "cublas-products-fp32", "tensorrt-region-fp32"
FAULTS = {
    "image": (CONV, in_json(lambda d: swap(d["tensors"]["x"]["stride"]))),
    "filter": (CONV, in_json(lambda d: swap(d["tensors"]["w"]["stride"], 0, 1))),
    "result": (CONV, in_json(lambda d: swap(d["tensors"]["y"]["stride"]))),
    "window": (CONV, in_json(lambda d: swap(d["window"]["stride"]))),
    "pool": ("cudnn-layers-fp32", in_json(lambda d: swap(d["x"]["stride"]))),
    "heads": ("cudnn-attention-fp16", in_json(lambda d: swap(d["tensors"]["k"]["stride"], 1, 2))),
    "a": (PRODUCT, in_json(lambda d: flip(d["a"]))),
    "b": (PRODUCT, in_json(lambda d: flip(d["b"]))),
    "inputs": (REGION, in_region(lambda region: {"inputs": region.inputs[::-1]})),
    "transpose": (REGION, in_region(untransposed)),
}


@pytest.mark.standins
@pytest.mark.parametrize("fault", FAULTS)
def test_a_swapped_stride_or_transpose_shows(fault):
    import standin

    case, spoil = BY_NAME[FAULTS[fault][0]], FAULTS[fault][1]
    with workshop(case.model(), [case.backend], precision=case.precision) as shop:
        built = shop.alone(shop.candidates(case.backend)[0])
    worst_error(built)
    *guards, external = built.contents.program.externals
    external = dataclasses.replace(external, blob=spoil(external.blob))
    program = dataclasses.replace(built.contents.program, externals=(*guards, external))
    contents = dataclasses.replace(built.contents, program=program)
    try:  # it gives wrong values or, if it reads past a tensor, takes the device down
        with pytest.raises((AssertionError, DeviceError), match=r"wrong values|illegal memory"):
            worst_error(dataclasses.replace(built, contents=contents))
    finally:
        standin.runtime.standin_recover()


def reasons(backend, draw, **settings):
    draw(sketch := Sketch())
    with workshop(sketch.model(), [backend], **settings) as shop:
        shop.candidates(backend)
        return " | ".join(shop.catalog.offers[backend].refusals.values())


@pytest.mark.parametrize(
    ("backend", "draw", "reason"),
    [
        ("cublas", lambda s: s.op("Gelu", s.op("MatMul", s.x(3, 4), s.w(4, 5))), "erf form"),
        ("cublas", lambda s: s.op("Relu", s.op("MatMul", s.x(3, 4), s.w(4, 5))), "NaN into 0"),
        ("cublas", lambda s: s.op("MatMul", s.x(4), s.w(4, 5)), "a vector"),
        ("cublas", lambda s: s.op("MatMul", s.x(2, 1, 3, 4), s.x(2, 5, 4, 6)), "evenly spaced"),
        ("cublas", lambda s: s.op("Gemm", s.x(3, 4), s.w(4, 5), s.w(3, 1)), "neither a bias"),
        ("cublas", lambda s: s.op("MatMul", *(s.x(4, 4, dtype="int32") for _ in "ab")), "int32"),
        ("cudnn", BY_NAME["cudnn-attention-fp16"].sketch, "needs --precision fp16 or bf16"),
        (
            "cudnn",
            lambda s: s.op(
                "MaxPool", s.x(1, 2, 6, 6), kernel_shape=[3, 3], strides=[2, 2], ceil_mode=1
            ),
            "rounds the size down",
        ),
        (
            "cudnn",
            lambda s: s.op("MaxPool", s.x(1, 2, 6, 6), kernel_shape=[2, 2], dilations=[2, 2]),
            "no dilation",
        ),
        (
            "cudnn",
            lambda s: s.op("Add", s.op("Conv", s.x(1, 2, 4, 5), s.w(3, 2, 1, 1)), s.w(5)),
            "not one bias and one residual",
        ),
        ("tensorrt", lambda s: s.op("Neg", s.x(3, dtype="float64")), "float64"),
    ],
)
def test_a_refusal_gives_its_reason(backend, draw, reason):
    assert reason in reasons(backend, draw)
