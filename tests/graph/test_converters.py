"""Operators that TVM's own import gets wrong, on the values that show it."""

import numpy as np
import onnxruntime as ort
import pytest
from models import assert_same, expected, failures, normal, optimized, parse

import collage

INF, NAN = np.inf, np.nan
TYPES = {"float32": "float", "float64": "double"}


def model_of(lines, opset, inputs, **weights):
    """Each line is a node whose results are outputs of the model."""
    given = ", ".join(
        f"{TYPES.get(a.dtype.name, a.dtype.name)}{list(a.shape) or ''} {name}"
        for name, a in inputs.items()
    )
    results = ", ".join(line.split("=")[0] for line in lines)
    arrays = {name: np.asarray(value) for name, value in weights.items()}
    return parse(f"g ({given}) => ({results}) {{ {' '.join(lines)} }}", opset, **arrays)


def on_tvm(lines, opset, inputs, **weights):
    model = model_of(lines, opset, inputs, **weights)
    module = optimized(model, inputs, inputs=[inputs] * 2, backends="tvm", threads=1)
    assert failures(module) == []
    return module


def floats(*values):
    return np.array(values, np.float32)


def test_infinities_and_nans():
    lines = [
        "a = IsInf<detect_negative=0>(x)",
        "b = Max(x, z)",
        "c = Min(z, x)",
        "d = ThresholdedRelu(x)",
        "e = ReduceMax(rows, last)",
        "f = ReduceLogSumExp(rows, last)",
    ]
    inputs = {"x": floats(-INF, INF, NAN, 2, -INF), "z": floats(-INF, INF, 1, NAN, 3)}
    on_tvm(lines, 20, inputs | {"rows": floats([-INF, -INF], [-INF, 1])}, last=[-1])


def test_indices_that_are_negative_or_fewer_than_the_data():
    lines = [
        "a = GatherND(x, points)",
        "b = GatherElements<axis=1>(x, few)",
        'c = ScatterElements<axis=1, reduction="add">(x, few, b)',
        "d = ScatterND(x, points, rows)",
        "e = OneHot<axis=1>(points, depth, pair)",
    ]
    inputs = {"x": normal(3, 4, 5), "rows": normal(2, 5), "points": np.array([[-1, 2], [0, -4]])}
    inputs["few"] = np.array([[[-1, 0], [3, 2]], [[1, -2], [0, -2]]], np.int32)
    module = on_tvm(lines, 18, inputs, depth=3, pair=floats(-1, 5))
    with pytest.raises(collage.InputError, match="outside its table"):
        module.run(inputs | {"points": np.array([[3, 0], [0, 0]])})


def test_scans_and_sorts():
    lines = [
        "a = CumSum<exclusive=1, reverse=1>(x, axis)",
        "b, c = TopK<axis=1>(x, k)",
        "d, e = TopK<largest=0>(x, k)",
    ]
    on_tvm(lines, 18, {"x": normal(2, 9, 3).round()}, axis=1, k=[3])


def test_empty_tensors():
    lines = [
        "a = Concat<axis=1>(none, x)",
        "b = ReduceMin(none, axes)",
        "c = MatMul(none, w)",
        "d = Transpose(none)",
        "e = Flatten<axis=0>(none)",
    ]
    on_tvm(lines, 18, {"none": normal(3, 0), "x": normal(3, 2)}, axes=[1], w=normal(0, 4))


def test_padding_slicing_and_resizing():
    lines = [
        "a = Pad(x, crop, value)",
        'b = Pad<mode="wrap">(x, wide)',
        "c = Slice(x, high, low, axes, back)",
        'd = Resize<mode="linear", antialias=1, axes=[1]>(x, , scales)',
    ]
    bounds = {"high": [2**63 - 1], "low": [-(2**63) + 1], "axes": [1], "back": [-2]}
    pads = {"crop": [1, -2, -1, 3], "wide": [0, 8, 1, 2], "scales": floats(0.6)}
    if tuple(map(int, ort.__version__.split(".")[:2])) < (1, 32):
        pads["wide"][1] = 6  # the reference was wrong where it wrapped around more than once
    on_tvm(lines, 19, {"x": normal(3, 7), "value": floats(2.5).reshape(())}, **bounds, **pads)


def test_normalizations_far_from_zero():
    lines = [
        "a, mean, inverse = LayerNormalization<axis=1>(x, last)",
        "b = GroupNormalization<num_groups=2>(x, each, each)",
    ]
    on_tvm(lines, 21, {"x": normal(2, 4, 5) + 10}, last=normal(5), each=normal(4))


def test_float16_is_summed_in_float32():
    ones = np.ones((1, 4096), np.float16)
    module = on_tvm(["y = MatMul(x, w)"], 18, {"x": ones}, w=ones.T)
    assert module.run({"x": ones})["y"].item() == 4096


def test_whole_numbers_divided_by_zero_do_not_end_the_process():
    inputs = {"a": np.array([7, -7, 9], np.int32), "b": np.array([2, 2, -1], np.int32)}
    module = on_tvm(["q = Div(a, b)", "r = Mod(a, b)"], 18, inputs)
    a, b = np.array([5, -(2**31), -7], np.int32), np.array([0, -1, 2], np.int32)
    outputs = module.run({"a": a, "b": b})
    assert (outputs["q"].tolist(), outputs["r"].tolist()) == ([0, -(2**31), -3], [0, 0, 1])


@pytest.mark.parametrize("opset", [19, 22])
def test_a_pool_drops_a_window_that_would_start_in_the_padding(opset):
    window = "kernel_shape=[2], strides=[3], pads=[0,1], ceil_mode=1"
    lines = [f"a = MaxPool<{window}>(x)", f"b = AveragePool<{window}, count_include_pad=1>(x)"]
    assert on_tvm(lines, opset, {"x": normal(1, 2, 6)}).outputs[0].shape == (1, 2, 2)


def test_a_branch_that_the_sizes_rule_out_is_dropped():
    model = parse(
        """g (float[n,3] x) => (float[] y) {
        sizes = Shape<end=1>(x)  single = Equal(sizes, one)
        y = If(single) <
            then_branch = t () => (float[] r) { r = Squeeze(x, zero) },
            else_branch = e () => (float[] r) { a = Neg(x)  r = Exp(a) }> }""",
        one=np.array([1]),
        zero=np.array([0]),
    )
    module = optimized(model, {"x": normal(2, 3)}, dims={"n": 2}, backends="tvm", threads=1)
    assert module.outputs[0].shape == (2, 3)


def test_a_convolution_whose_bias_is_computed_has_the_right_layout():
    lines = ["a = Conv(x, w, bias)", "b = ConvTranspose(x, w, bias)"]
    inputs = {"x": normal(1, 4, 5, 3), "bias": normal(4)}
    model = model_of(lines, 18, inputs, w=normal(4, 4, 2, 2))
    assert failures(optimized(model, inputs, backends="tvm-tiled", threads=1)) == []


def test_an_infinite_weight_does_not_reach_the_gaps_of_a_transposed_convolution():
    inputs = {"x": normal(1, 4, 3, 4), "w": normal(4, 3, 3, 2)}
    line = "y = ConvTranspose<group=2, strides=[2,3], dilations=[1,2], pads=[1,0,0,1]>(x, w)"
    module = on_tvm([line], 18, inputs)
    inputs["w"][0, 1, 1, 1] = INF
    y = module.run(inputs)["y"]
    assert np.isinf(y).any() and not np.isnan(y).any()
    assert_same({"y": y}, expected(model_of([line], 18, inputs), inputs))


def test_attention_over_shared_heads_and_a_padded_cache():
    inputs = {"q": normal(2, 4, 3, 8), "k": normal(2, 2, 8, 8), "v": normal(2, 2, 8, 4)}
    inputs["n"] = np.array([2, 7])
    module = on_tvm(["y = Attention<is_causal=1>(q, k, v, , , , n)"], 24, inputs)
    before, inputs["k"][0, :, 2:] = module.run(inputs), np.nan
    np.testing.assert_array_equal(module.run(inputs)["y"], before["y"])


def test_a_float16_model_is_not_rounded_between_its_nodes():
    text = "g (float16[2,3] x) => (y) { a = Exp(x)  b = Add(a, one)  y = Log(b) }"
    x = np.linspace(-9.3, -8, 6, dtype=np.float16).reshape(2, 3)
    module = collage.optimize(
        parse(text, one=np.float16(1)), backends="tvm", search="op", target="cpu"
    )
    got = module.run({"x": x})["y"]
    assert got.dtype == np.float16
    np.testing.assert_allclose(got, np.log1p(np.exp(x.astype(float))), 2e-3)


def test_a_deformed_window_with_no_offsets_reads_just_its_pixels():
    inputs = {"x": normal(1, 1, 3, 5), "offsets": np.zeros((1, 2, 5, 7), np.float32)}
    line = "y = DeformConv<pads=[1,1,1,1]>(x, w, offsets)"
    module = on_tvm([line], 19, inputs, w=np.ones((1, 1, 1, 1), np.float32))
    want = np.pad(inputs["x"], [(0, 0), (0, 0), (1, 1), (1, 1)])
    np.testing.assert_array_equal(module.run(inputs)["y"], want)
