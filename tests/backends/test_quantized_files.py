"""Files that are already quantized, in each of ONNX's ways of saying so."""

import kernel_support
import numpy as np
import onnx
import pytest
from models import Text, assert_same, expected, failures, normal, parse, placed

import collage
from collage.backends.onnxruntime import OnnxRuntime
from collage.graph.group import Group
from collage.runtime import host

quantization = pytest.importorskip("onnxruntime.quantization")
pytestmark = pytest.mark.skipif("avx2" not in host.processor().flags, reason="needs AVX2")


def network():
    """A stem, a pool, a residual block with a depthwise layer, and a classifier."""
    t = Text(opset=17)

    def conv(x, channels, filters, size, group=1, **attributes):
        weights = t.weight(filters, channels // group, size, size), t.weight(filters)
        return t.op("Conv", x, *weights, pads=[size // 2] * 4, group=group, **attributes)

    x = t.op("Relu", conv(t.input(1, 3, 30, 26), 3, 24, 3, strides=[2, 2]))
    x = t.op("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    y = conv(conv(t.op("Relu", conv(x, 24, 20, 3)), 20, 20, 3, group=20), 20, 24, 1)
    x = t.op("Flatten", t.op("GlobalAveragePool", t.op("Relu", t.op("Add", x, y))))
    t.output(t.op("Gemm", x, t.weight(10, 24), t.weight(10), transB=1))
    return t


def quantized(t, folder, form, activations="QUInt8", weights="QInt8", **settings):
    kinds = getattr(quantization.QuantType, activations), getattr(quantization.QuantType, weights)
    if form == "dynamic":
        quantization.quantize_dynamic(
            t.model(), folder / "q.onnx", weight_type=kinds[1], **settings
        )
        return onnx.load(folder / "q.onnx")
    calls = iter([t.inputs])

    class Reader(quantization.CalibrationDataReader):
        def get_next(self):
            return next(calls, None)

    settings |= {"activation_type": kinds[0], "weight_type": kinds[1]}
    form = getattr(quantization.QuantFormat, form)
    quantization.quantize_static(t.model(), folder / "q.onnx", Reader(), form, **settings)
    return onnx.load(folder / "q.onnx")


def first_of_each_kind():
    seen = {}
    return lambda c: seen.setdefault((c.group, "winograd" in c.variant.name), c) is c


def assert_same_steps(found, tipped=0.0):
    """Bytes are equal, but for a share that may be one step off. Gives each operator's variants."""
    ran = {}
    for candidate, got, want in found:
        assert (got.shape, got.dtype) == (want.shape, want.dtype), kernel_support.label(candidate)
        difference = np.abs(got.astype(float) - want)
        if got.dtype.kind == "f":
            assert difference.max() <= 1e-5 * np.abs(want).max(), kernel_support.label(candidate)
        else:
            assert difference.max() <= 1, kernel_support.label(candidate)
            assert difference.mean() <= tipped, kernel_support.label(candidate)
        for node in candidate.group.nodes:
            ran.setdefault(node.op, set()).add(candidate.variant.name)
    return ran


def results(model, calls, **options):
    return kernel_support.results(model, calls, first_of_each_kind(), **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "level"),
    [
        ({"per_channel": True}, None),
        ({"activations": "QInt8", "reduce_range": True}, "x86-64-v3"),
    ],
)
def test_the_qdq_form(tmp_path, settings, level):
    t = network()
    model = quantized(t, tmp_path, "QDQ", **settings)
    ran = assert_same_steps(results(model, [t.inputs], cpu=level), tipped=0.005)
    assert ran.keys() >= {"Add", "Conv", "Gemm", "GlobalAveragePool", "MaxPool", "QuantizeLinear"}


@pytest.mark.slow
def test_the_operator_form_is_exact(tmp_path):
    t = network()
    model = quantized(t, tmp_path, "QOperator", weights="QUInt8", per_channel=True)
    ran = assert_same_steps(results(model, [t.inputs]))
    assert ran.keys() >= {"QLinearConv", "QLinearAdd", "QLinearGlobalAveragePool", "QGemm"}
    assert "MaxPool" in ran


@pytest.mark.slow
def test_the_dynamic_form(tmp_path):
    t = network()
    ran = assert_same_steps(
        results(quantized(t, tmp_path, "dynamic", weights="QUInt8"), [t.inputs])
    )
    assert ran.keys() >= {"ConvInteger", "MatMulInteger", "DynamicQuantizeLinear"}


def product(left, right, most, point, own_point=9):
    """Its weights reach `most` either side of `point`. Gives the true answer too."""
    rng, ends = np.random.default_rng(0), np.iinfo(left)
    x = rng.choice([ends.min, ends.max, ends.max, 7], (13, 70)).astype(left)
    w = (point + rng.choice([-most, most, most, 1], (70, 37))).astype(right)
    text = f"g ({left}[13,70] x) => (int32[13,37] y) {{ y = MatMulInteger(x, w, p, q) }}"
    model = parse(text, w=w, p=np.array(own_point, left), q=np.array(point, right))
    return model, x, (x.astype(np.int32) - own_point) @ (w.astype(np.int32) - point)


@pytest.mark.parametrize(
    ("left", "right", "most", "point", "name"),
    [
        ("uint8", "int8", 127, 0, "int16"),
        ("uint8", "int8", 64, 0, "int8 in pairs"),
        ("int8", "int8", 32, 0, "int8 in fours"),
        ("uint8", "uint8", 50, 120, "int8 in pairs, off centre"),
        ("uint8", "uint8", 100, 101, "int16, off centre"),
    ],
)
def test_sums_are_exact_in_the_fastest_format_that_cannot_saturate(left, right, most, point, name):
    model, x, want = product(left, right, most, point)
    ((candidate, got, _),) = results(model, [{"x": x}], cpu="x86-64-v3")
    assert candidate.variant.name.endswith(name)
    np.testing.assert_array_equal(got, want)


@pytest.mark.parametrize(("left", "lowest"), [("uint8", 0), ("int8", -128)])
def test_sums_are_exact_with_the_top_bits_apart(left, lowest):
    model, x, _ = product(left, "int8", 127, 0, lowest)
    few = np.full_like(x, lowest + 127)
    few[3, 69] = few[12, 0] = lowest + 255
    w = onnx.numpy_helper.to_array(model.graph.initializer[0]).astype(np.int32)
    found = results(model, [{"x": x}, {"x": few}], cpu="x86-64-v3")
    for (candidate, got, _), given in zip(found, (x, few), strict=True):
        assert candidate.variant.name.endswith("top bits apart")
        np.testing.assert_array_equal(got, (given.astype(np.int32) - lowest) @ w)


@pytest.mark.parametrize(
    ("level", "extension", "name"),
    [("x86-64-v3", "avx_vnni", "int8 vnni"), ("x86-64-v2", "asimddp", "int8 sdot")],
)
def test_sums_are_exact_by_emulated_dot_instructions(monkeypatch, level, extension, name):
    kernel_support.emulate_extensions(monkeypatch)
    model, x, want = product("uint8", "uint8", 100, 101)
    ((candidate, got, _),) = results(model, [{"x": x}], cpu=level, extensions=[extension])
    assert name in candidate.variant.name
    np.testing.assert_array_equal(got, want)


def test_a_module_does_not_saturate_where_the_engines_would():
    model, x, want = product("uint8", "int8", 127, 0)
    module = collage.optimize(model, inputs={"x": x}, backends="tvm-tiled", search="op")
    assert failures(module) == []
    np.testing.assert_array_equal(module.run({"x": x})["y"], want)


@pytest.mark.slow
def test_over_a_range_of_sizes():
    text = """g (float[n,8,5,m] x) => (y, z) {
        q = QuantizeLinear(x, s, p)  c = QLinearConv<pads=[1,1,1,1]>(q, s, p, w, s, o, t, p)
        y = DequantizeLinear(c, t, p)
        last = Transpose<perm=[0,2,3,1]>(x)  d, ds, dp = DynamicQuantizeLinear(last)
        i = MatMulInteger(d, v, dp)  f = Cast<to=1>(i)  z = Mul(f, ds) }"""
    rng = np.random.default_rng(0)
    w, v = (rng.integers(-64, 64, shape, np.int8) for shape in [(9, 8, 3, 3), (8, 5)])
    numbers = {"s": np.float32(0.03), "t": np.float32(0.11), "p": np.uint8(120), "o": np.int8(0)}
    model, dims = parse(text, w=w, v=v, **numbers), {"n": (1, 3), "m": (1, 20)}
    pin = {"[qcdi]": "tvm-tiled"}
    module = collage.optimize(model, dims=dims, backends="tvm-tiled", pin=pin)
    assert failures(module) == []
    assert {placed(module)[node] for node in "qcdi"} == {"tvm-tiled"}
    for call in ({"x": normal(1, 8, 5, 1)}, {"x": normal(3, 8, 5, 17)}):
        got, want = module.run(call), expected(model, call)
        np.testing.assert_array_equal(got["y"], want["y"])
        np.testing.assert_allclose(got["z"], want["z"], rtol=1e-6)


def test_an_operator_on_16_bit_integers_has_its_weights_dequantized_once():
    text = """g (float[1,8,6,6] x) => (y) {
        q = QuantizeLinear(x, s, zero)  d = DequantizeLinear(q, s, zero)
        k = DequantizeLinear(w, s)  b = DequantizeLinear(bias, s)  y = Conv(d, k, b) }"""
    weights = {"w": (40 * normal(8, 8, 3, 3)).astype(np.int8), "bias": np.arange(8, dtype=np.int32)}
    model = parse(text, 21, s=np.float32(2**-10), zero=np.int16(3), **weights)
    call = {"x": normal(1, 8, 6, 6)}
    module = collage.optimize(model, backends="tvm-tiled", pin={"y": "tvm-tiled"})
    assert placed(module).keys() == {"q", "d", "y"}
    assert_same(module.run(call), expected(model, call))


class Misscaled(collage.Backend):
    """Takes a quantizer and its dequantizer together, and rounds with a scale that may be wrong."""

    name = "misscaled"

    def __init__(self, *factors):
        self.factors = factors

    def matches(self, graph):
        return [collage.Match(Group(graph, (0, 1)), "pair")]

    def variants(self, match, target):
        return [collage.Variant(str(factor), settings=factor) for factor in self.factors]

    def lower(self, match, variant, target):
        source = f"""#include <math.h>
            int kernel(const float *x, float *y) {{
                for (int i = 0; i < 200000; i++)
                    y[i] = rintf(x[i] / (0.05f * {variant.settings}f)) * 0.05f;
                return 0;
            }}"""
        return collage.CKernel(match.group.inputs, source, flags=["-lm"])


def test_a_scale_that_is_slightly_wrong_is_caught():
    """No value moves by more than one step, which is what a value on an edge may do."""
    text = """g (float[200000] x) => (float[200000] y) {
        q = QuantizeLinear(x, s, z)  y = DequantizeLinear(q, s, z) }"""
    model = parse(text, s=np.float32(0.05), z=np.int8(0))
    backends, inputs = [Misscaled(1.0, 1.003), "onnxruntime"], {"x": normal(200000)}
    module = collage.optimize(model, inputs=inputs, backends=backends, search="op")
    reasons = {row["variant"]: row["reason"] for row in failures(module)}
    assert "root mean square" in reasons["1.003"]
    assert "root mean square" not in reasons.get("1.0", "")
    assert module.report["tolerance"]["rms_rtol"] < 0.005


class Louder(OnnxRuntime):
    """An engine that takes the whole model, and gets the last scale wrong."""

    name = "louder"

    def lower(self, match, variant, target):
        model = match.group.graph.model
        right = model.constants["gain"]
        model.constants["gain"] = right * np.float32(1.2)
        try:
            return super().lower(match, variant, target)
        finally:
            model.constants["gain"] = right


@pytest.mark.slow
def test_a_wrong_scale_does_not_hide_in_the_noise_of_a_whole_model():
    """One large value makes the steps coarse, so that any two right answers are far apart."""
    lines, weights = [], {"gain": np.float32(1), "gains": np.ones(128, np.float32)}
    weights["gains"][0] = 60
    for n in range(6):
        weights[f"w{n}"] = normal(128, 128, seed=n) / 9
        weights[f"w{n}"][0] /= 60
        lines.append(
            f"""g{n} = Mul(h{n}, gains)  q{n}, k{n}, z{n} = DynamicQuantizeLinear(g{n})
            d{n} = DequantizeLinear(q{n}, k{n}, z{n})  m{n} = MatMul(d{n}, w{n})
            h{n + 1} = Sin(m{n})"""
        )
    text = f"g (float[256,128] h0) => (float[256,128] y) {{ {' '.join(lines)}  y = Mul(h6, gain) }}"
    backends = [Louder(), "onnxruntime"]
    module = collage.optimize(parse(text, **weights), backends=backends, search="op")
    assert module.report["tolerance"]["rms_rtol"] > 0.2
    (whole,) = (row for row in failures(module) if row["pattern"] == "model")
    assert whole["backend"] == "louder"
    assert "too large or all too small" in whole["reason"]


def in_blocks(bits, depth, size, points, level=0):
    rng, count = np.random.default_rng(0), -(-depth // size)
    weights = {
        "b": rng.integers(0, 256, (37, count, size * bits // 8), np.uint8),
        "s": normal(37 * count) / 2**bits,
        "p": rng.integers(0, 256, 37 * -(-count * bits // 8), np.uint8),
        "c": normal(37),
    }
    settings = f"K={depth}, N=37, bits={bits}, block_size={size}, accuracy_level={level}"
    text = f"""g (float[1,n,{depth}] x) => (float[1,n,37] y) {{
        m = com.microsoft.MatMulNBits<{settings}>(x, b, s{", p" * points})  y = Add(m, c) }}"""
    model = parse(text, **weights)
    model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    return model


@pytest.mark.parametrize(
    ("bits", "depth", "size", "points"), [(4, 96, 32, True), (4, 43, 16, False), (8, 128, 64, True)]
)
def test_weights_in_blocks(bits, depth, size, points):
    model, calls = (
        in_blocks(bits, depth, size, points),
        [{"x": normal(1, n, depth)} for n in (1, 6)],
    )
    ran = kernel_support.assert_right(results(model, calls, dims={"n": (1, 6)}))
    assert ran == {"m", "y"}


def test_either_accuracy_passes_where_the_file_lets_an_engine_round():
    model, call = in_blocks(4, 128, 32, False, level=4), {"x": normal(1, 2, 128)}
    options = {"backends": "tvm-tiled,onnxruntime", "pin": {"m": "tvm-tiled"}, "search": "op"}
    assert failures(collage.optimize(model, inputs=call, **options)) == []


@pytest.mark.skipif("avx2" not in host.flags(), reason="needs AVX2")
@pytest.mark.parametrize(
    ("bits", "size", "points", "level"),
    [(4, 32, False, None), (4, 16, True, "x86-64-v3"), (4, 128, True, None), (8, 64, False, None)],
)
def test_a_left_operand_in_bytes_is_rounded_block_by_block(bits, size, points, level):
    calls = [{"x": normal(1, n, 256)} for n in (1, 8)]
    model, exact = (in_blocks(bits, 256, size, points, accuracy) for accuracy in (4, 0))
    found = kernel_support.results(
        model, calls, lambda c: len(c.group.nodes) == 2, dims="n=1..8", cpu=level
    )
    names = set()
    for candidate, got, _ in found:
        blocks = next(c["x"] for c in calls if c["x"].shape[1] == got.shape[1]).reshape(-1, size)
        if " by " in candidate.variant.name:
            factor = np.float32(127) / np.abs(blocks).max(1, keepdims=True)
            blocks = np.rint(blocks * factor) / factor
        assert_same({"y": got}, expected(exact, {"x": blocks.reshape(1, -1, 256)}))
        names.add(candidate.variant.name)
    assert len(names) == 2 + (bits == 4 or bool({"avx512_vnni", "avx_vnni"} & host.flags()))


@pytest.mark.parametrize("kind", ["MatMul", "Gemm", "Conv"])
def test_a_product_with_no_bias_is_scaled(kind):
    shape, weight = ([1, 32, 5], (8, 32, 1)) if kind == "Conv" else ([6, 32], (32, 8))
    text = f"""g (float{shape} x) => (y) {{
        a = QuantizeLinear(x, s, z)  b = DequantizeLinear(a, s, z)
        w = DequantizeLinear(bytes, ws)  c = {kind}(b, w)  y = QuantizeLinear(c, s, z) }}"""
    steps = np.random.default_rng(0).integers(-60, 60, weight, "i1")
    model = parse(text, s=np.float32(0.03), ws=np.float32(4e-3), z=np.uint8(127), bytes=steps)
    found = kernel_support.results(model, [{"x": normal(*shape)}], lambda c: len(c.group.nodes) > 3)
    gaps = [np.abs(got - want.astype(int)).max() for c, got, want in found]
    assert gaps and max(gaps) <= 1
