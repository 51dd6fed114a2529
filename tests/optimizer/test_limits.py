"""Models past the limits are refused at once."""

import numpy as np
import onnx
import pytest
from models import normal, optimized, parse
from onnx import helper

import collage
from collage.optimizer.measure import batching
from collage.runtime import host


def nested(depth):
    node = helper.make_node("Neg", ["x"], ["v0"])
    for level in range(depth):
        inner = [helper.make_tensor_value_info(f"v{level}", onnx.TensorProto.FLOAT, [2])]
        other = [helper.make_node("Abs", ["x"], [f"v{level}"])]
        branches = {
            "then_branch": helper.make_graph([], "then", [], inner),
            "else_branch": helper.make_graph(other, "else", [], inner),
        }
        node, inside = helper.make_node("If", ["p"], [f"v{level + 1}"], **branches), node
        node.attribute[1].g.node.append(inside)
    model = parse(f"g (float[2] x, bool p) => (float[2] v{depth}) {{ unused = Neg(x) }}")
    model.graph.node.append(node)
    return model


def doubling(depth, last="o = Neg(i)"):
    """Each function calls the next one twice."""
    header = '<domain: "local", opset_import: ["": 18, "local": 1]>'
    bodies = [f"m = local.F{n + 1}(i)  o = local.F{n + 1}(m)" for n in range(depth)] + [last]
    functions = "".join(f"{header} F{n} (i) => (o) {{ {body} }}" for n, body in enumerate(bodies))
    return parse("g (float[2] x) => (float[2] y) { y = local.F0(x) }" + functions)


def sparse():
    model = parse("g (float[1] x) => (float[N] y) { y = Add(x, w) }")
    parts = (np.ones(1, np.float32), "w"), (np.zeros(1, np.int64), "at")
    tensors = (onnx.numpy_helper.from_array(*part) for part in parts)
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(*tensors, [1 << 40]))
    return model


VAST = np.array([1 << 20, 1 << 20])
FILLED = "g (float[1] x) => (float[A,B] y) { c = ConstantOfShape(shape)  y = Add(x, c) }"
SPREAD = "g (float[1] x) => (float[A,B] y) { y = Expand(x, shape) }"
INPUT = "g (float[1099511627776] x) => (float[N] y) { y = Neg(x) }"


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: nested(26), "more than 24 deep"),
        (lambda: doubling(0, "o = local.F0(i)"), "must not call itself"),
        (lambda: doubling(22), "more than 500,000 nodes"),
        (lambda: parse(FILLED, shape=VAST), r"'c' \(ConstantOfShape\).*limit is 4 GiB"),
        (lambda: parse(SPREAD, shape=VAST), "'y'.*4,096.0 GiB, and the limit is 16 GiB"),
        (lambda: parse(INPUT), "'x'.*limit is 16 GiB"),
        (sparse, "'w'.*limit is 4 GiB"),
    ],
)
def test_a_model_past_a_limit_is_refused(make, message):
    with pytest.raises(collage.ModelError, match=message):
        collage.optimize(make())


def test_a_job_that_cannot_fit_is_refused_at_the_start(monkeypatch):
    monkeypatch.setattr(host, "memory_bytes", lambda: 10**8)
    model = parse("g (float[n,2500] x) => (float[n,2500] y) { a = Sin(x)  y = Add(a, x) }")
    with pytest.raises(collage.OptionError, match=r"at n=\d+ would take over 0\.\d GB.*smaller"):
        collage.optimize(model, inputs={"x": np.zeros((5000, 2500), np.float32)})


def test_deep_nesting_within_the_limit_runs():
    optimized(nested(20), {"x": normal(2), "p": np.array(True)}, backends="onnxruntime")


def test_modules_too_large_to_hold_together_are_timed_apart(monkeypatch):
    monkeypatch.setattr(batching, "WEIGHTS_AT_ONCE", 1000)
    model = parse("g (float[4,32] x) => (float[4,32] y) { y = MatMul(x, w) }", w=normal(32, 32))
    module = optimized(model, {"x": normal(4, 32)}, backends="tvm-tiled,onnxruntime")
    assert module.report["baselines"].keys() == {"tvm-tiled", "onnxruntime"}
