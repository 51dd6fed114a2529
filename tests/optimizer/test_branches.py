"""The nodes inside an `If` are placed, for each value of the inputs that choose it."""

import numpy as np
import pytest
from models import assert_same, expected, normal, parse

import collage
from collage.tools.cli import main

OPTIONS = {"backends": "tvm-tiled", "search": "op"}


def detector(rate_is_read=False):
    """It branches on a sample rate, and both branches have a weight called `w`."""
    high, low = (
        f"{name} () => (out) <float[2,2] w = {{{values}}}> {{ p = MatMul(x, w)  out = {kind}(p) }}"
        for name, values, kind in (("high", "1, 2, 3, 4", "Tanh"), ("low", "5, 6, 7, 9", "Sigmoid"))
    )
    end = "r = Cast<to=1>(sr)  y = Mul(z, r)" if rate_is_read else "y = MatMul(z, v)"
    text = f"""g (float[n,2] x, int64 sr) => (float[n,2] y) {{
        usual = Constant<value = int64 {{16000}}>()  is = Equal(sr, usual)
        z = If(is)<then_branch={high}, else_branch={low}>  {end} }}"""
    return parse(text, v=normal(2, 2))


def call(rate, rows=3):
    return {"x": normal(rows, 2) / 9, "sr": np.array(rate)}


def test_each_branch_is_placed_and_the_call_chooses(tmp_path, capsys):
    model, path = detector(), tmp_path / "m.collage"
    collage.optimize(model, dims={"n": (1, 4)}, **OPTIONS).save(path)
    module = collage.load(path)
    assert [spec.name for spec in module.inputs] == ["x", "sr"]
    for rate in (16000, 8000, 7):
        assert_same(module.run(call(rate)), expected(model, call(rate)))
    assert_same(module.run(call(16000) | {"sr": 16000}), expected(model, call(16000)))
    assert module.stats == {"calls": 4, "fallback_calls": 0, "guarded_calls": 0}
    with pytest.warns(UserWarning, match="n=9"):
        assert_same(module.run(call(8000, 9)), expected(model, call(8000, 9)))
    with pytest.raises(collage.InputError, match="'sr' is missing"):
        module.run({"x": normal(3, 2)})
    assert (
        main(["inspect", str(path)])
        == main(["benchmark", str(path), "--rounds=1", "--profile"])
        == 0
    )
    assert "sr other than 16000" in capsys.readouterr().out
    again = collage.optimize(model, dims={"n": (1, 4)}, placement=module.report, **OPTIONS)
    assert_same(again.run(call(8000)), expected(model, call(8000)))


def test_a_rate_that_is_also_computed_with_is_placed_for_the_values_seen():
    model = detector(rate_is_read=True)
    module = collage.optimize(model, inputs=call(8000), **OPTIONS)
    for rate in (8000, 16000):
        assert_same(module.run(call(rate)), expected(model, call(rate)))
    with pytest.warns(UserWarning, match="not placed. The module is for: sr=8000; sr=16000"):
        assert_same(module.run(call(44100)), expected(model, call(44100)))


def test_a_fixed_input_folds_the_branch_away(tmp_path):
    model = detector()
    collage.optimize(model, dims="n=3", fix="sr=8000", **OPTIONS).save(tmp_path / "m.collage")
    module, want = collage.load(tmp_path / "m.collage"), expected(model, call(8000))
    assert [spec.name for spec in module.inputs] == ["x"] and "branches" not in module.report
    assert_same(module.run(call(8000)), want)
    assert_same(module.run({"x": call(8000)["x"]}), want)
    with pytest.raises(
        collage.InputError, match="is 16000, but the module was optimized with it fixed"
    ):
        module.run(call(16000))


@pytest.mark.parametrize(
    ("flag", "words"),
    [
        ("rate=1", "no input. Use: x, sr"),
        ("sr=fast", "no value of int64"),
        ("sr=1.5", "no value"),
        ("sr=[1,2]", "no value"),
    ],
)
def test_a_wrong_fix_is_refused(flag, words):
    with pytest.raises(collage.OptionError, match=words):
        collage.optimize(detector(), dims="n=3", fix=flag)
