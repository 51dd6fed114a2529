"""An input with a default value is optional, as in ONNX Runtime."""

import numpy as np
import pytest
from models import assert_same, expected, normal, parse

import collage
from collage.optimizer.frontend.job import prepare
from collage.settings.options import Options

OPTIONS = {"backends": "tvm", "search": "op", "threads": 1}


def listing_its_weights(ir_version=8):
    text = """g (float[2,256] x, float[256,128] w, float[128] b) => (float[2,128] y) {
        m = MatMul(x, w)  y = Add(m, b) }"""
    model = parse(text, 8, w=normal(256, 128), b=normal(128))
    model.ir_version = ir_version
    return model


def prepared(model, **options):
    return prepare(model, Options.parse(**options))


def test_a_call_may_give_it_or_leave_it_out(tmp_path):
    text = """g (float[n,4] x, float gain, float[n,4] shift, int64[2] to) => (float[?,?] y) {
        m = Mul(x, gain)  s = Add(m, shift)  y = Reshape(s, to) }"""
    model = parse(text, gain=np.float32(1), shift=np.zeros((1, 4), "f"), to=np.array([-1, 2]))
    collage.optimize(model, dims="n=1..3", **OPTIONS).save(tmp_path / "m.collage")
    module, x = collage.load(tmp_path / "m.collage"), {"x": normal(3, 4)}
    assert [spec.name for spec in module.inputs] == ["x"]
    for call in (x, x | {"gain": np.array(3, "f")}, x | {"shift": normal(1, 4)}, x):
        assert_same(module.run(call), expected(model, call))
    assert module.stats["fallback_calls"] == 0
    with pytest.warns(UserWarning, match="original graph"):
        for call in (x | {"shift": normal(3, 4)}, x | {"to": np.array([4, 3])}):
            assert_same(module.run(call), expected(model, call))


def test_weights_that_an_exporter_listed_are_built_in_and_can_still_be_given(tmp_path):
    model, call = listing_its_weights(), {"x": normal(2, 256)}
    collage.optimize(model, **OPTIONS).save(path := tmp_path / "m.collage")
    module = collage.load(path)
    assert [spec.name for spec in module.contents.program.inputs] == ["x"]
    assert path.stat().st_size < 2 * normal(256, 128).nbytes
    assert_same(module.run(call), expected(model, call))
    with pytest.warns(UserWarning, match="'b' has its default value built in"):
        given = call | {"b": normal(128, seed=1)}
        assert_same(module.run(given), expected(model, given))


def test_one_that_the_sample_data_gives_stays_an_input():
    job = prepared(listing_its_weights(), inputs={"x": normal(2, 256), "b": normal(128)})
    assert (job.model.inputs, list(job.model.constants)) == (["x", "b"], ["w"])


def test_before_ir_version_4_a_listed_weight_is_only_a_weight():
    job = prepared(listing_its_weights(ir_version=3))
    assert (job.original.inputs, job.original.defaults, job.notes) == (["x"], {}, ())


def test_it_is_measured_at_its_default_and_checked_at_another_value():
    model = parse("g (float[4] x, float t) => (float[4] y) { y = Div(x, t) }", t=np.float32(1))
    first, second = prepared(model).samples
    assert first["t"] == 1 != second["t"]
