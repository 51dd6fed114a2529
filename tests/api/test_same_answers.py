"""Calls that the optimizer never saw, with every node that a backend takes pinned to it."""

import numpy as np
import pytest
from models import assert_same, expected, failures, normal, parse

import collage

INF, NAN, LOWEST = np.inf, np.nan, np.finfo(np.float32).min


def pinned(backend, model, **options):
    """The module, and the reason for each node that the backend would not take."""
    options |= {"backends": [backend, "tvm"][: 1 + (backend != "tvm")], "target": "cpu"}
    try:
        listing = collage.optimize(model, dry_run=True, **options)
    except collage.UnavailableError as error:
        pytest.skip(str(error))
    pins = {node: backend for node, able in listing["supports"].items() if backend in able}
    module = collage.optimize(model, pin=pins, search="op", threads=1, **options)
    assert failures(module) == []
    rows = (row for row in listing["rejected"] if row["backend"] == backend)
    return module, {row["nodes"][-1]: row["reason"] for row in rows}


def test_openvino_takes_only_the_integers_that_it_gets_right():
    text = """g (int64[2] ids, int32[2] codes, uint8[2] pixels) => (y, half, brighter, next) {
        bucket = Mod(ids, ten)  y = Gather(table, bucket)  next = Add(bucket, ten)
        half = Div(codes, two)  brighter = Add(pixels, pixels) }"""
    model = parse(text, ten=np.array(10), two=np.int32(2), table=np.arange(10, dtype="f"))
    module, refused = pinned("openvino", model)
    assert refused.keys() == {"bucket", "half", "brighter"}
    assert "32 bits" in refused["bucket"] and "in floats" in refused["half"]
    ids, codes = np.array([10**11 + 7, -(10**15) - 1]), np.int32([200_000_006, -33_554_435])
    got = module.run({"ids": ids, "codes": codes, "pixels": np.uint8([200, 3])})
    assert {name: value.tolist() for name, value in got.items()} == {
        "y": [7, 9],
        "half": [100_000_003, -16_777_217],
        "brighter": [144, 6],
        "next": [17, 19],
    }


def test_a_computed_index_outside_its_table_is_refused_beside_openvino():
    text = "g (uint8[2] x) => (y) { i = Cast<to=6>(x)  j = Add(i, two)  y = Gather(table, j) }"
    module, refused = pinned(
        "openvino", parse(text, two=np.int32(2), table=normal(256)), inputs={"x": np.uint8([0, 5])}
    )
    assert refused == {"y": "it checks no index, and 'j' may be 2..257 for a table of 256"}
    assert module.run({"x": np.uint8([0, 253])})["y"].tolist() == normal(256)[[2, 255]].tolist()
    with pytest.raises(collage.InputError, match="outside its table"):
        module.run({"x": np.uint8([0, 254])})


def test_openvino_keeps_a_transformer_but_for_the_cast_of_its_mask():
    pytest.importorskip("openvino")
    text = """g (int64[1,n] ids, int64[1,n] mask) => (y) {
        pad = Equal(ids, one)  real = Not(pad)  ones = Cast<to=7>(real)  count = CumSum(ones, one)
        at = Add(count, one)  w = Gather(table, ids)  p = Gather(table, at)  x = Add(w, p)
        keys = Transpose<perm=[0,2,1]>(x)  scores = MatMul(x, keys)  seen = Cast<to=1>(mask)
        masked = Add(scores, seen)  a = Softmax(masked)  blind = IsNaN(a)  b = Where(blind, zero, a)
        y = MatMul(b, x) }"""
    model = parse(text, one=np.array(1), zero=np.float32(0), table=normal(40, 8))

    def refused(most):
        options = {"backends": "openvino", "dims": {"n": f"1..{most}"}, "target": "cpu"}
        supports = collage.optimize(model, dry_run=True, **options)["supports"]
        return {node for node, able in supports.items() if "openvino" not in able}

    assert refused(38) == {"seen"}
    assert refused(39) == {"seen", "p"}


def test_reductions_start_from_no_element():
    text = """g (float[3,4] x, uint8[2,4] u) => (most, least, peak, first, hot) {
        most = ArgMax<axis=1, keepdims=0>(x)  peak = ReduceMax<keepdims=0>(x, one)
        minus = Neg(x)  least = ArgMin<axis=1, keepdims=0>(minus)
        first = ArgMax<axis=1, keepdims=0>(u)  hot = Hardmax(x) }"""
    module, _ = pinned("tvm", parse(text, one=np.array([1])))
    x = np.float32([[-INF] * 4, [LOWEST] * 4, [-INF, -INF, LOWEST, -INF]])
    got = module.run({"x": x, "u": np.zeros((2, 4), np.uint8)})
    assert (
        got["most"].tolist() == got["least"].tolist() == got["hot"].argmax(1).tolist() == [0, 0, 2]
    )
    assert (got["peak"].tolist(), got["first"].tolist()) == ([-INF, LOWEST, LOWEST], [0, 0])
    assert got["hot"].sum(1).tolist() == [1, 1, 1]


@pytest.mark.parametrize("backend", ["tvm", "openvino"])
def test_a_pale_picture_is_normalized_without_losing_digits(backend):
    text = "g (float[1,2,256,256] x) => (y) { y = InstanceNormalization(x, ones, zeros) }"
    module, refused = pinned(backend, parse(text, ones=np.ones(2, "f"), zeros=np.zeros(2, "f")))
    x = np.full((1, 2, 256, 256), 254.7, np.float32)
    x[0, 0, 100:104, 40:200], x[0, 1] = 0, 200 + normal(256, 256)
    centred = x - x.mean((2, 3), float, keepdims=True)
    exact = centred / np.sqrt((centred**2).mean((2, 3), keepdims=True) + 1e-5)
    assert bool(refused) == (backend == "openvino")
    np.testing.assert_allclose(module.run({"x": x})["y"], exact, rtol=1e-4, atol=5e-5)


@pytest.mark.parametrize("backend", ["tvm", "onednn", "openvino"])
def test_missing_values_are_found_after_layers_that_could_lose_them(backend):
    text = """g (float[1,8,5,5] x) => (y, endless) {
        a = Conv(x, w)  r = Relu(a)  b = Conv(r, w)  c = Clip(b, low, high)
        bad = IsNaN(c)  y = Where(bad, flag, c)  endless = IsInf(r) }"""
    numbers = {"low": np.float32(0), "high": np.float32(6), "flag": np.float32(-1)}
    model = parse(text, w=np.abs(normal(8, 8, 1, 1)), **numbers)
    module, refused = pinned(backend, model)
    x = normal(1, 8, 5, 5)
    x[0, 3, 1, 2], x[0, 0, 4, 4] = NAN, INF
    got = module.run({"x": x})
    assert np.argwhere(got["y"][0] == -1)[:, 1:].tolist() == [[1, 2]] * 8
    assert np.argwhere(got["endless"][0])[:, 1:].tolist() == [[4, 4]] * 8
    assert_same(got, expected(model, {"x": x}))
    assert "a" not in refused and module.stats["guarded_calls"] == (backend != "tvm")


def test_tvm_keeps_nan():
    text = """g (float[19] x) => (r, c, s, m) {
        r = Relu(x)  c = Clip(x, low, high)  s = Sign(x)  m = ReduceMax(x) }"""
    module, _ = pinned("tvm", parse(text, low=np.float32(0), high=np.float32(6)))
    x = normal(19)
    x[[2, 17]] = NAN
    missing = {name: np.isnan(y).nonzero()[0].tolist() for name, y in module.run({"x": x}).items()}
    assert missing == {"r": [2, 17], "c": [2, 17], "s": [2, 17], "m": [0]}
