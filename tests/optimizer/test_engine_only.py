"""What only an engine can run stays inside one, and the rest is placed around it."""

import numpy as np
import onnx
import pytest
from flaky import Flaky
from models import assert_same, expected, failures, normal, optimized, parse, placed

import collage

AROUND = {"backends": "tvm-tiled,onnxruntime", "pin": {"m": "tvm-tiled", "y": "tvm-tiled"}}
W = {"w": normal(8, 8) * 0.3}


def between(middle, **constants):
    """`middle` makes `h` from `m`."""
    text = f"g (float[4,8] x) => (float[4,8] y) {{ m = MatMul(x, w)  {middle}  y = MatMul(h, w) }}"
    model = parse(text, **W, **{name: np.array(value) for name, value in constants.items()})
    model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    model.opset_import.append(onnx.helper.make_opsetid("ai.onnx.ml", 3))
    return model


LOOP = """h = Loop(three, yes, m) <body = b (int64 i, bool c, float[4,8] v)
    => (bool d, float[4,8] u) { d = Identity(c)  p = MatMul(v, w)  u = Add(p, m) }>"""
SCAN = """last, h = Scan(start, m) <num_scan_inputs = 1, body = b (float[8] s, float[8] r)
    => (float[8] t, float[8] o) { t = Add(s, r)  o = Neg(t) }>"""
FIXED = "h = Reshape(loose, shape)"
KINDS = {
    "loop": between(LOOP.replace("h =", "loose =") + FIXED, three=3, yes=True, shape=[4, 8]),
    "scan": between(SCAN, start=np.zeros(8, np.float32)),
    "sequence": between(
        "s = SplitToSequence(m)  loose = ConcatFromSequence<axis=0>(s)" + FIXED, shape=[4, 8]
    ),
    "strings": between("i = Sign(m)  s = Cast<to=8>(i)  h = Cast<to=1>(s)"),
    "another domain": between(
        "h = com.microsoft.NGramRepeatBlock<ngram_size=2>(ids, m)", ids=[[1, 2]] * 4
    ),
    "machine learning": between(
        "s = ai.onnx.ml.SVMRegressor<coefficients=[1.,2.,3.,4.,5.,6.,7.,8.], rho=[0.5],"
        " kernel_params=[0.,0.,0.]>(m)  h = Add(m, s)"
    ),
    "data-dependent shape": between(
        "r = Relu(m)  i = NonZero(r)  f = Cast<to=1>(i)  s = ReduceMean<keepdims=0>(f)"
        " h = Mul(m, s)"
    ),
}


@pytest.mark.parametrize("kind", KINDS)
def test_the_rest_is_placed_around_it(kind):
    module = optimized(KINDS[kind], {"x": normal(4, 8)}, **AROUND)
    assert "onnxruntime" in placed(module).values()
    assert failures(module) == []


def test_the_error_names_the_node_its_operator_and_a_backend_that_could():
    with pytest.raises(collage.ModelError, match=r"node 'h' \(NGramRepeatBlock\).*onnxruntime"):
        collage.optimize(KINDS["another domain"], backends="tvm-tiled")


DRAWN_IN_A_BRANCH = """loose = If(yes) <
    then_branch = t () => (float[4,8] a) { n = RandomNormalLike(m)  a = Add(m, n) },
    else_branch = e () => (float[4,8] b) { b = Neg(m) }>"""
RANDOM = {
    "two draws": between(
        "a = RandomNormalLike(m)  b = RandomNormalLike(m)  d = Sub(a, b)  h = Mul(m, d)"
    ),
    "no input": between("n = RandomUniform<shape=[4,8]>()  h = Add(m, n)"),
    "dropout": between("h = Dropout(m, half, yes)", half=np.float32(0.5), yes=True),
    "in a branch": between(DRAWN_IN_A_BRANCH + FIXED, yes=True, shape=[4, 8]),
}


@pytest.mark.parametrize("kind", RANDOM)
def test_a_random_model_is_checked_strictly_and_stays_random(kind, tmp_path):
    module = collage.optimize(RANDOM[kind], search="op", **AROUND)
    assert failures(module) == []
    assert module.report["max_error"]["y"] < module.report["tolerance"]["rtol"] == 1e-4
    module.save(tmp_path / "m.collage")
    module, inputs = collage.load(tmp_path / "m.collage"), {"x": normal(4, 8)}
    assert not np.array_equal(module.run(inputs)["y"], module.run(inputs)["y"])


def test_a_random_operator_with_its_own_seed_draws_what_onnx_runtime_draws():
    model, inputs = between("n = RandomNormalLike<seed=3.0>(m)  h = Add(m, n)"), {"x": normal(4, 8)}
    assert_same(collage.optimize(model, search="op", **AROUND).run(inputs), expected(model, inputs))


@pytest.mark.parametrize(
    "before",
    [
        "n = RandomNormalLike(x)  h = Add(x, n)",
        "q = QuantizeLinear(x, s, z)  h = DequantizeLinear(q, s, z)",
    ],
)
def test_a_wrong_kernel_does_not_hide_behind_randomness_or_quantization(before):
    text = f"g (float[64] x) => (float[64] y) {{ {before}  y = Relu(h) }}"
    model = parse(text, s=np.array(0.5, np.float32), z=np.array(0, np.int8))
    module = collage.optimize(model, backends=[Flaky("wrong"), "onnxruntime"], search="op")
    assert [row["backend"] for row in failures(module)] == ["flaky"]


def quantized_layers(layers=3, width=96):
    lines, weights, rng = [], {"s": np.array(0.002, np.float32)}, np.random.default_rng(0)
    for n in range(layers):
        weights[f"w{n}"] = rng.integers(-63, 64, (width, width)).astype(np.int8)
        lines.append(
            f"""q{n}, k{n}, z{n} = DynamicQuantizeLinear(h{n})
            i{n} = MatMulInteger(q{n}, w{n}, z{n})
            f{n} = Cast<to=1>(i{n})  c{n} = Mul(k{n}, s)  p{n} = Mul(f{n}, c{n})
            h{n + 1} = Tanh(p{n})"""
        )
    ports = f"(float[512,{width}] h0) => (float[512,{width}] h{layers})"
    return parse(f"g {ports} {{ {' '.join(lines)} }}", **weights)


def test_the_verdict_on_a_quantized_model_does_not_depend_on_the_seed(tmp_path):
    options = {"backends": "tvm-tiled,onnxruntime", "pin": {"h?": "tvm-tiled"}, "search": "op"}
    reports = [collage.optimize(quantized_layers(), seed=s, **options).report for s in range(4)]
    errors = [report["max_error"]["h3"] for report in reports]
    assert max(errors) > 1e-4, "no step flipped, so this shows nothing"
    for report, error in zip(reports, errors, strict=True):
        assert not [row for row in report["rejected"] if "variant" in row]
        assert error <= report["tolerance"]["rtol"] < 0.1
        assert report["tolerance"]["groups_rtol"] == 1e-4


def test_a_model_that_amplifies_rounding_is_allowed_its_measured_spread_unless_told(
    own_kernels_are_right,
):
    text = """g (float[8,2048] x) => (float[8,64] y, float[8,64] m) {
        m = MatMul(x, w)  fast = Mul(m, gain)  y = Sin(fast) }"""
    model = parse(text, w=normal(2048, 64), gain=np.float32(8))
    options = {"backends": "tvm-tiled", "search": "op", "pin": {"m": "tvm-tiled"}}
    report = collage.optimize(model, **options).report
    assert 1e-4 < report["max_error"]["y"] <= report["tolerance"]["rtol"] <= 1e-2
    assert report["tolerance"]["groups_rtol"] == 1e-4
    with pytest.raises(collage.CollageError, match="relative error"):
        collage.optimize(model, rtol=1e-4, **options)
    assert all("least accurate group of a module" in why for _, _, why in own_kernels_are_right)
    own_kernels_are_right.clear()
