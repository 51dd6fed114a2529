"""oneDNN, MKL and OpenVINO, each against the reference on awkward operators."""

import sys

import numpy as np
import operators
import pytest
from models import Text, assert_same, expected, failures, normal, optimized, parse, placed

import collage


def on(backend, model, inputs, **options):
    try:
        return optimized(model, inputs, backends=backend, **options)
    except collage.UnavailableError as error:
        pytest.skip(str(error))


@pytest.mark.parametrize(
    ("backend", "family", "taken"),
    [
        ("onednn", operators.convolutions, {"Conv", "Add", "Relu"}),
        ("onednn", operators.narrow_groups, {"Conv", "Clip"}),
        ("onednn", operators.transposed_convolutions, {"ConvTranspose", "Relu"}),
        ("onednn", operators.products, {"MatMul", "Gemm"}),
        ("onednn", operators.pools, {"MaxPool", "AveragePool"}),
        ("onednn", operators.rows, {"Softmax", "LayerNormalization"}),
        ("mkl", operators.attention, {"MatMul"}),
        ("openvino", operators.attention, {"MatMul", "Softmax", "Transpose"}),
    ],
)
@pytest.mark.slow
def test_a_library_takes_its_operators_and_is_right(backend, family, taken):
    t = family()
    module = on(backend, t.model(), t.inputs)
    assert failures(module) == []
    heavy = taken - {"Add", "Relu", "Clip"}
    ops = {n.name: n.op_type for n in t.model().graph.node}
    assert {placed(module)[name] for name, op in ops.items() if op in heavy} == {backend}
    offered = [c for g in module.report["groups"] for c in (g, *g["alternatives"])]
    assert {ops[n] for c in offered if c["backend"] == backend for n in c["nodes"]} >= taken


def test_mkl_packs_weights_and_takes_transposes_and_a_bias():
    t = Text()
    t.output(t.op("Gemm", t.input(19, 7), t.weight(13, 19), t.weight(13), transA=1, transB=1))
    t.output(t.op("MatMul", t.input(3, 11, 67), t.weight(67, 83)))
    t.output(t.op("Gemm", t.input(9, 37), t.input(41, 37), t.input(41), transB=1))
    t.output(t.op("MatMul", t.weight(6, 10), t.input(2, 10, 7)))
    module = on("mkl", t.model(), t.inputs)
    assert [g["variant"] for g in module.report["groups"]] == ["packed"] * 2 + ["batched"] * 2


def test_onednn_fuses_spelled_activations_and_normalization():
    t = Text()
    x = t.input(5, 24)
    t.output(operators.spelled_gelu(t, t.op("MatMul", x, t.weight(24, 9))))
    y = t.op("Sub", t.constant(1.0), t.op("MatMul", x, t.weight(24, 9)))
    t.output(t.op("Mul", y, t.op("Sigmoid", y)))
    t.output(operators.spelled_layer_norm(t, x, 24))
    module = on("onednn", t.model(), t.inputs, pin={"*": "onednn"})
    assert [len(group["nodes"]) for group in module.report["groups"]] == [6, 4, 9]


@pytest.mark.parametrize("backend", ["onednn", "mkl"])
def test_a_library_is_called_with_no_python_in_between(backend, tmp_path):
    def frames(layers):
        t = Text()
        x = t.input(8, 16)
        for _ in range(layers):
            x = t.op("MatMul", x, t.weight(16, 16))
        t.output(x)
        on(backend, t.model(), t.inputs).save(tmp_path / "m.collage")
        module, events = collage.load(tmp_path / "m.collage", threads=1), []
        sys.setprofile(lambda frame, event, argument: events.append(event))
        outputs = module.run(t.inputs)
        sys.setprofile(None)
        assert_same(outputs, expected(t.model(), t.inputs))
        return events.count("call")

    assert frames(1) == frames(5)


def test_openvino_runs_a_region_and_leaves_wide_integers_alone():
    model = parse("""g (float[4,8] x, int64[3] n) => (float[4,8] y, int64[3] m) {
        a = Exp(x)  b = Softmax(a)  y = Neg(b)  m = Mul(n, n) }""")
    inputs = {"x": normal(4, 8), "n": np.array([2**20 + 1, -(2**25), 7])}
    module = on("openvino,tvm", model, inputs, pin={"[ay]": "tvm", "b": "openvino"})
    assert (placed(module)["b"], placed(module)["m"]) == ("openvino", "tvm")
    first = module.run(inputs)
    other = inputs | {"x": -inputs["x"]}
    assert_same(module.run(other), expected(model, other))
    assert_same(first, expected(model, inputs))
