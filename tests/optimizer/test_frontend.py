"""Sizes, cleaning, sample data and external weights."""

import numpy as np
import onnx
import pytest
from models import assert_same, expected, normal, optimized, parse, placed

import collage


def dynamic():
    return parse("""g (float[batch,past] "x:0", float[batch,total] z, float[?,2] u)
        => (float[A,B] a, float[C,D] b, float[E,2] c) {
        a = Relu("x:0")  b = Relu(z)  c = Relu(u) }""")


def nodes_left(model, **options):
    return set(collage.optimize(model, backends="tvm", dry_run=True, **options)["supports"])


@pytest.mark.parametrize(
    "options",
    [
        {"dims": {"batch": 2, "past": 3, "total": "past+1"}, "input_shapes": {"u": [5, 2]}},
        {"dims": ["total=4"], "input_shapes": ["x:0:2x3", "u:[5, 2]"]},
    ],
)
def test_sizes_come_from_either_option(options):
    module = collage.optimize(dynamic(), backends="tvm", **options)
    assert [(spec.name, spec.shape) for spec in module.inputs] == [
        ("x:0", (2, 3)),
        ("z", (2, 4)),
        ("u", (5, 2)),
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dims": {"bach": 1}}, "no such symbolic dimension. Use one of: batch, past, total"),
        ({"dims": {"batch": 1}, "input_shapes": "z:2x4"}, "'batch' is 1 by --dim but 2 by"),
        ({"input_shapes": "u:5x3"}, r"the model takes \[\?,2\]"),
        ({"input_shapes": "u:5xtwo"}, "whole numbers"),
        ({"dims": {"batch": -1}}, "whole number"),
        ({"dims": {"total": "past+seq"}}, "neither a size nor a sum"),
    ],
)
def test_wrong_sizes_are_explained(options, message):
    with pytest.raises(collage.OptionError, match=message):
        collage.optimize(dynamic(), **options)


def test_shape_arithmetic_folds_and_dead_nodes_go():
    model = parse("""g (float[n,6] x) => (float[A,B] y) {
        s = Shape(x)  zero = Constant<value_ints=[0]>()  n = Gather(s, zero)  m = Add(n, n)
        rest = Constant<value_ints=[-1]>()  to = Concat<axis=0>(m, rest)  same = Identity(x)
        dead = Exp(x)  y = Reshape(same, to) }""")
    module = optimized(model, {"x": normal(2, 6)}, backends="tvm", dims={"n": 2})
    assert placed(module) == {"y": "tvm"}
    assert module.outputs[0].shape == (4, 3)


def test_equal_nodes_are_merged():
    model = parse("g (float[4] x) => (float[4] y) { a = Exp(x)  b = Exp(x)  y = Mul(a, b) }")
    assert set(placed(optimized(model, {"x": normal(4)}, backends="tvm"))) == {"a", "y"}


def test_a_random_operator_is_never_folded_or_merged():
    model = parse("""g (float[4] x) => (float[4] y) {
        r = RandomNormal<shape=[4]>()  s = RandomNormal<shape=[4]>()  y = Sum(x, r, s) }""")
    assert nodes_left(model) == {"r", "s", "y"}


def test_equal_weights_are_stored_once(tmp_path):
    weight = normal(256, 256) / 16
    text = "g (float[1,256] x) => (float[1,256] y) { a = MatMul(x, v)  y = MatMul(a, w) }"
    pins = {"a": "onnxruntime", "y": "tvm-tiled"}
    module = optimized(parse(text, v=weight, w=weight.copy()), {"x": normal(1, 256)}, pin=pins)
    module.save(tmp_path / "m.collage")
    assert weight.nbytes < (tmp_path / "m.collage").stat().st_size < 1.5 * weight.nbytes


def test_padding_and_normalization_fold_into_a_convolution():
    text = """g (float[1,4,6,6] x) => (float[1,6,A,B] y) { p = Pad(x, pads)
        c = Conv<group=2, pads=[1,0,0,0]>(p, w)  y = BatchNormalization(c, g, b, m, v) }"""
    terms = {name: np.abs(normal(6, seed=seed)) + 0.5 for seed, name in enumerate("gbmv")}
    model = parse(text, pads=np.array([0, 0, 1, 2, 0, 0, 0, 1]), w=normal(6, 2, 3, 3), **terms)
    assert set(placed(optimized(model, {"x": normal(1, 4, 6, 6)}, backends="tvm"))) == {"c"}


def test_nodes_out_of_order_and_without_names_are_put_right():
    model = parse("g (float[4] x) => (float[4] y) { y = Neg(b)  b = Exp(a)  a = Exp(x) }")
    for node, name in zip(model.graph.node, ("", "twin", "twin"), strict=True):
        node.name = name
    assert nodes_left(model) == {"Neg_0", "twin", "twin_2"}


def test_softmax_before_opset_13_spans_the_trailing_axes():
    model = parse("g (float[2,3,4] x) => (float[2,3,4] y) { y = Softmax<axis=1>(x) }", opset=11)
    assert placed(optimized(model, {"x": normal(2, 3, 4)}, backends="tvm")) == {"y": "tvm"}


def test_an_input_that_decides_a_shape_needs_real_data():
    model = parse("g (float[4,6] x, int64[2] s) => (float[A,B] y) { y = Reshape(x, s) }")
    with pytest.raises(collage.OptionError, match=r"'s' decides the shape.*--inputs"):
        collage.optimize(model)


def test_data_that_decides_a_shape_is_not_shuffled_for_the_check():
    model = parse("g (float[1,2,3,4] x, int64[4] s) => (float[A,B,C,D] y) { y = Expand(x, s) }")
    inputs = {"x": normal(1, 2, 3, 4), "s": np.array([5, 2, 3, 4])}
    optimized(model, inputs, inputs=inputs, backends="onnxruntime")


def test_a_model_that_folds_away_whole_still_runs():
    model = parse("g (float[2,3] x) => (int64[2] y) { y = Shape(x) }")
    assert optimized(model, {"x": normal(2, 3)}, search="two-level").report["groups"] == []


@pytest.fixture
def external(tmp_path):
    model = parse("g (float[2,64] x) => (float[2,64] y) { y = MatMul(x, w) }", w=normal(64, 64))
    path = tmp_path / "model" / "m.onnx"
    path.parent.mkdir()
    onnx.save(model, path, save_as_external_data=True, location="weights.bin")
    return path


def test_weights_load_from_a_second_file(external):
    module, inputs = collage.optimize(external, backends="tvm"), {"x": normal(2, 64)}
    assert_same(module.run(inputs), expected(external, inputs))


def test_a_model_and_its_weights_may_both_be_links_into_one_store(external, tmp_path):
    (tmp_path / "snapshot").mkdir()
    for file in external.parent.iterdir():
        (tmp_path / "snapshot" / file.name).symlink_to(file)
    assert nodes_left(tmp_path / "snapshot" / "m.onnx") == {"y"}


def test_a_weights_file_that_is_cut_off_missing_or_outside_is_refused(external):
    weights = external.with_name("weights.bin")
    data = weights.read_bytes()
    weights.write_bytes(data[:-4])
    with pytest.raises(collage.ModelError, match="is cut off"):
        collage.optimize(external)
    weights.unlink()
    with pytest.raises(collage.ModelError, match="is missing"):
        collage.optimize(external)
    (external.parent.parent / "weights.bin").write_bytes(data)
    model = onnx.load(external, load_external_data=False)
    model.graph.initializer[0].external_data[0].value = "../weights.bin"
    external.write_bytes(model.SerializeToString())
    with pytest.raises(collage.ModelError, match="outside the model's folder"):
        collage.optimize(external)
