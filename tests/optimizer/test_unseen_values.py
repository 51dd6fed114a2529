"""A candidate is checked on values that its sample does not have, and by a scale that matters."""

import numpy as np
import pytest
from flaky import Flaky, relu
from models import assert_same, expected, failures, normal, optimized, parse, placed

import collage
from collage import Backend, FusionRule, PythonKernel, Variant
from collage.optimizer.accuracy import hard_values
from collage.optimizer.report.terminal import summary


def naive_softmax(x, y):
    y[...] = np.exp(x) / np.exp(x).sum(-1, keepdims=True)


def reordered_softmax(x, y):
    powers = np.exp(x - x.max(-1, keepdims=True))
    y[...] = powers * (1 / powers[..., ::-1].cumsum(-1)[..., -1:])


def last_argmax(x, y):
    y[...] = x.shape[1] - 1 - x[:, ::-1].argmax(1)


def relu_that_loses_nan(x, y):
    np.fmax(x, 0, out=y)


def negative_in_32_bits(x, y):
    y[...] = -x.astype(np.int32)


def nothing(x, y):
    y[...] = 0


def exact_sigmoid(x, y):
    y[...] = np.exp(-np.logaddexp(0, -x.astype(float)))


def sigmoid_with_a_floor(x, y):
    y[...] = np.maximum(np.exp(-np.logaddexp(0, -x)), 1e-5)


class One(Backend):
    """One operator, by one function."""

    name = "one"

    def __init__(self, operator, function):
        def alone(group):
            return [node.op for node in group.nodes] == [operator]

        self.rules, self.function = [FusionRule("alone", alone, alone)], function

    def variants(self, match, target):
        return [Variant(self.function.__name__)]

    def lower(self, match, variant, target):
        return PythonKernel(match.group.inputs, self.function)


X = {"x": normal(4, 16)}
WITH_A_GAP = {"x": np.where(X["x"] > 1, np.float32("nan"), X["x"])}
FLOATS, INTEGERS = "g (float[4,16] x) => (y)", "g (int64[8] x) => (y)"


@pytest.mark.parametrize(
    ("text", "backend", "later"),
    [
        (f"{FLOATS} {{ y = Softmax(x) }}", One("Softmax", naive_softmax), X["x"] + 500),
        (
            f"{FLOATS} {{ y = ArgMax<axis=1, keepdims=0>(x) }}",
            One("ArgMax", last_argmax),
            X["x"] * 0,
        ),
        (f"{INTEGERS} {{ y = Neg(x) }}", One("Neg", negative_in_32_bits), np.full(8, 10**11)),
    ],
    ids=["large", "ties", "int64"],
)
def test_a_kernel_that_is_right_only_on_friendly_values_is_not_placed(text, backend, later):
    module = optimized(parse(text), {"x": later}, backends=[backend], threads=1)
    assert "one" not in placed(module).values()
    (reason,) = (row["reason"] for row in failures(module) if row["backend"] == "one")
    assert "when it is given" in reason


@pytest.mark.parametrize(
    ("text", "backend", "data"),
    [
        (f"{FLOATS} {{ y = Softmax(x) }}", One("Softmax", reordered_softmax), X["x"]),
        (f"{FLOATS} {{ t = Tanh(x)  y = Softmax(t) }}", One("Softmax", naive_softmax), X["x"]),
        (
            "g (int8[8] x) => (y) { wide = Cast<to=7>(x)  y = Neg(wide) }",
            One("Neg", negative_in_32_bits),
            np.full(8, -128, np.int8),
        ),
    ],
    ids=["another order", "bounded floats", "bounded integers"],
)
def test_a_kernel_that_is_right_on_all_that_can_arrive_is_placed(text, backend, data):
    module = optimized(parse(text), {"x": data}, backends=[backend], threads=1)
    assert placed(module)["y"] == "one" and not failures(module)


def test_a_kernel_that_only_loses_nan_is_placed_behind_a_guard():
    model = parse(f"{FLOATS} {{ y = Relu(x) }}")
    module = optimized(model, X, backends=[One("Relu", relu_that_loses_nan)], threads=1)
    assert placed(module)["y"] == "one" and module.stats["guarded_calls"] == 0
    assert np.isnan(module.run(WITH_A_GAP)["y"]).sum() == np.isnan(WITH_A_GAP["x"]).sum()
    assert module.stats["guarded_calls"] == 1


def test_equal_nodes_are_judged_by_what_can_arrive_at_each():
    model = parse("g (float[4,16] x) => (a, b) { t = Tanh(x)  a = Softmax(t)  b = Softmax(x) }")
    module = optimized(model, X, backends=[One("Softmax", naive_softmax)], threads=1)
    assert (placed(module)["a"], placed(module)["b"]) == ("one", "tvm")


def test_verdicts_are_cached(tmp_path, monkeypatch):
    options = {"backends": [Flaky("wrong on large values")], "cache_dir": tmp_path, "threads": 1}
    first = optimized(*relu(), **options)
    monkeypatch.setattr(hard_values, "hard_checks", lambda *given: {})
    assert failures(optimized(*relu(), **options)) == failures(first) != []


def test_where_nothing_else_may_run_a_node_the_user_is_told():
    with pytest.warns(UserWarning, match="Only flaky may run 'y'.*wrong values"):
        module = optimized(*relu(), backends=[Flaky("wrong on large values")], pin={"y": "flaky"})
    assert "let another backend take that node" in summary(module.report)


def detector():
    text = "g (float[4,16] x) => (y) { m = MatMul(x, w)  a = Add(m, b)  y = Sigmoid(a) }"
    return parse(text, w=normal(16, 8) / 8, b=np.full(8, -17, np.float32))


@pytest.mark.parametrize("backend", ["tvm-tiled", One("Sigmoid", exact_sigmoid)], ids=["", "exact"])
def test_a_model_that_is_near_zero_on_made_up_data_is_not_refused(backend):
    module = collage.optimize(detector(), backends=[backend], search="op", threads=1)
    assert not failures(module) and module.report["max_error"]["y"] < 1e-4
    assert "--inputs" in module.report["notes"][0]
    real = {"x": X["x"] * 40}
    assert_same(module.run(real), expected(detector(), real))


def test_nor_is_one_whose_output_is_near_zero_by_cancelling():
    text = f"{FLOATS} {{ s = Sin(x)  c = Cos(x)  a = Mul(s, s)  b = Mul(c, c)  t = Add(a, b)"
    model = parse(text + "  y = Sub(t, one) }", one=np.float32(1))
    module = collage.optimize(model, backends="tvm", search="op", threads=1)
    assert not failures(module) and np.abs(module.run(X)["y"]).max() < 1e-6


def test_near_zero_is_no_excuse_for_more_than_rounding():
    backends = [One("Sigmoid", sigmoid_with_a_floor)]
    module = collage.optimize(detector(), backends=backends, search="op", threads=1)
    assert placed(module)["y"] == "tvm"


def test_an_output_that_is_small_but_exact_keeps_its_own_scale():
    model = parse(f"{FLOATS} {{ s = Mul(x, tiny)  y = Relu(s) }}", tiny=np.float32(1e-9))
    module = optimized(model, X, backends=[One("Relu", nothing)], threads=1)
    assert placed(module)["y"] == "tvm" and not module.report["notes"]


def test_a_float_that_fits_no_integer_is_cast_as_the_reference_casts_it():
    model = parse("g (float[1,20] x) => (y) { z = Log(x)  y = Cast<to=7>(z) }")
    call = {"x": np.float32([[0, 5, np.inf, -1] * 5])}
    module = collage.optimize(model, inputs=call, backends="tvm", search="op")
    assert module.run(call)["y"].tolist() == [[-(2**63), 1, -(2**63), -(2**63)] * 5]


def test_a_negated_comparison_with_nan_is_true():
    model = parse(f"{FLOATS} {{ a = Greater(x, half)  y = Not(a) }}", half=np.float32(0.5))
    module = optimized(model, WITH_A_GAP, backends="tvm")
    assert module.run(WITH_A_GAP)["y"][np.isnan(WITH_A_GAP["x"])].all() and not failures(module)


@pytest.mark.parametrize(("backend", "rows"), [("tvm", 3), ("tvm-tiled", 3), ("tvm-tiled", "n")])
def test_a_query_that_the_lowest_float_hides_every_key_from(backend, rows):
    text = f"""g (float[1,4,{rows},8] q, float[1,{2 if rows == "n" else 4},5,8] k,
        float[{rows},5] m) => (y) {{ y = Attention(q, k, k, m) }}"""
    model, mask = parse(text, opset=23), normal(3, 5)
    mask[0] = np.finfo(np.float32).min
    call = {"q": normal(1, 4, 3, 8), "k": normal(1, 2 if rows == "n" else 4, 5, 8), "m": mask}
    module = optimized(model, call, backends=backend, dims={"n": "1..4"} if rows == "n" else {})
    assert_same(module.run(call), expected(model, call))  # zeros, or an average in older versions
    assert not failures(module)
