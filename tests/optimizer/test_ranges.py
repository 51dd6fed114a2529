"""One module for a range of sizes."""

import itertools

import numpy as np
import pytest
from models import assert_same, expected, failures, normal, parse, placed

import collage

OPTIONS = {"target": "cpu", "search": "op"}


def weights(**shapes):
    return {
        name: normal(*shape, seed=seed) * 0.2 for seed, (name, shape) in enumerate(shapes.items())
    }


def ints(**values):
    return {name: np.array(value) for name, value in values.items()}


def check(model, dims, calls, **options):
    module = collage.optimize(model, dims=dims, **OPTIONS | options)
    assert failures(module) == []
    for inputs in calls:
        assert_same(module.run(inputs), expected(model, inputs))
    assert module.stats["fallback_calls"] == 0
    return module


def patterns(module):
    return {(group["backend"], group["pattern"]) for group in module.report["groups"]}


def encoder():
    """An embedding, attention and a feed-forward layer, with sizes computed as exporters do."""
    text = """g (int64[batch,length] ids, float[batch,length] mask) => (float[batch,length,32] y) {
        shape = Shape(ids)  n = Gather(shape, one)  end = Unsqueeze(n, front)
        words = Gather(table, ids)  places = Slice(positions, front, end)  x = Add(words, places)
        heads = Concat<axis=0>(shape, split)
        q = MatMul(x, wq)  k = MatMul(x, wk)  v = MatMul(x, wv)
        q2 = Reshape(q, heads)  k2 = Reshape(k, heads)  v2 = Reshape(v, heads)
        q3 = Transpose<perm=[0,2,1,3]>(q2)  k3 = Transpose<perm=[0,2,3,1]>(k2)
        v3 = Transpose<perm=[0,2,1,3]>(v2)
        bias = Unsqueeze(mask, middle)  s = MatMul(q3, k3)  m = Add(s, bias)  p = Softmax(m)
        c = MatMul(p, v3)  c2 = Transpose<perm=[0,2,1,3]>(c)
        joined = Concat<axis=0>(shape, rest)  c3 = Reshape(c2, joined)
        r = Add(c3, x)  l = LayerNormalization(r, scale)  f = MatMul(l, wf)  y = Erf(f) }"""
    squares = dict.fromkeys(("wq", "wk", "wv", "wf"), (32, 32))
    constants = ints(one=1, front=[0], split=[2, 16], middle=[1, 2], rest=[-1])
    return parse(
        text, **weights(table=(50, 32), positions=(100, 32), scale=(32,), **squares), **constants
    )


def sentence(batch, length):
    rng = np.random.default_rng([batch, length])
    padding = np.arange(length) >= rng.integers(1, length + 1, (batch, 1))
    return {"ids": rng.integers(50, size=(batch, length)), "mask": padding * np.float32(-1e4)}


RANGES = {"batch": "1..4", "length": "1..70"}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("ranges") / "m.collage"
    check(encoder(), RANGES, [], backends="tvm-tiled").save(path)
    return path


def test_every_size_in_the_ranges_gives_the_same_answers(saved):
    module, model = collage.load(saved), encoder()
    calls = [sentence(*size) for size in itertools.product((1, 3, 4), range(1, 71))]
    results = list(map(module.run, calls))
    for inputs, outputs in zip(calls, results, strict=True):
        assert_same(outputs, expected(model, inputs))
    assert module.stats == {"calls": 210, "fallback_calls": 0, "guarded_calls": 0}
    assert ("tvm-tiled", "attention") in patterns(module)
    assert module.ranges == {"batch": (1, 4), "length": (1, 70)}
    assert module.outputs[0].shape == ("batch", "length", 32)
    assert len({str(point["sizes"]) for point in module.report["points"]}) == 3
    assert "collage.backend" in module.ir.script()


@pytest.mark.parametrize("backend", ["tvm", "onnxruntime", "openvino"])
def test_other_backends_take_parts_of_it(backend):
    pytest.importorskip(backend)
    pin = {"*": "tvm-tiled", "[wpb]??*": "tvm"} | dict.fromkeys(
        ["k2", "k3", "s", "m", "p", "c3"], backend
    )
    pin |= dict.fromkeys(["q2", "q3", "v2", "v3", "c2"], "tvm")
    calls = [sentence(*size) for size in [(1, 1), (4, 70), (2, 17), (1, 17), (3, 2)]]
    module = check(encoder(), RANGES, calls, backends=["tvm-tiled", backend], pin=pin)
    assert placed(module)["s"] == backend


def test_a_decoder_has_a_dimension_that_is_a_sum_and_a_past_that_may_be_empty():
    text = """g (float[1,seq,16] x, float[1,past,16] keys, float[1,1,total] mask)
        => (float[1,seq,16] y, float[1,total,16] all, int64[3] shape) {
        k = MatMul(x, w)  all = Concat<axis=1>(keys, k)  shape = Shape(all)
        size = Shape<start=1, end=2>(keys)  first = Squeeze(size)  last = Gather(shape, one)
        at = Range(first, last, one)  e = Gather(table, at)  q = Add(x, e)
        t = Transpose<perm=[0,2,1]>(all)  s = MatMul(q, t)  m = Add(s, mask)  p = Softmax(m)
        y = MatMul(p, all) }"""
    model = parse(text, **weights(w=(16, 16), table=(40, 16)), **ints(one=1))
    calls = [
        {"x": normal(1, seq, 16), "keys": normal(1, past, 16), "mask": normal(1, 1, past + seq)}
        for seq, past in [(5, 0), (1, 0), (8, 30), *((1, past) for past in range(5, 20))]
    ]
    dims = {"seq": "1..8", "past": "0..30", "total": "past+seq"}
    module = check(model, dims, calls, backends="tvm-tiled")
    assert module.inputs[2].shape == (1, 1, "past+seq")
    with pytest.warns(UserWarning, match=r"the other inputs make \[1,1,5\]"):
        module.run(calls[0] | {"mask": normal(1, 1, 1)})


IMAGE = """g (float[n,3,h,w] x) => (float[n,16,A,B] y) {
    a = Conv<pads=[1,1,1,1], strides=[2,2]>(x, first)  r = Relu(a)
    b = Conv<pads=[1,1,1,1]>(r, second)  s = Add(b, r)
    d = Conv<pads=[1,1,1,1], group=16>(s, third)  p = MaxPool<kernel_shape=[2,2]>(d)
    y = ConvTranspose<strides=[2,2]>(p, fourth) }"""


@pytest.mark.parametrize(
    ("dims", "shapes"),
    [
        ({"n": "1..5", "h": 20, "w": 22}, [(n, 20, 22) for n in range(1, 6)]),
        ({"n": 1, "h": "8..40", "w": (8, 40)}, [(1, h, 48 - h) for h in range(8, 41, 3)]),
    ],
)
def test_convolutions_over_a_range_of_batches_or_of_image_sizes(dims, shapes):
    filters = {"first": (16, 3, 3, 3), "second": (16, 16, 3, 3), "third": (16, 1, 3, 3)}
    model = parse(IMAGE, **weights(**filters, fourth=(16, 16, 3, 3)))
    calls = [{"x": normal(n, 3, h, w)} for n, h, w in shapes]
    module = check(model, dims, calls, backends="tvm-tiled")
    assert {placed(module)[node] for node in "aby"} == {"tvm-tiled"}


def test_a_size_that_is_found_at_run_time_becomes_a_symbol():
    text = """g (float[12] gate, float[1,8,12] x) => (float[1,4,N] y, float[1,8,M] kept) {
        open = Greater(gate, zero)  kept = Compress<axis=2>(x, open)
        wide = Concat<axis=2>(kept, edge)
        c = Conv<pads=[1,1]>(wide, w)  r = LeakyRelu(c)  u = ConvTranspose<strides=[2]>(r, v)
        length = Shape<start=2>(u)  scale = Cast<to=1>(length)  y = Div(u, scale) }"""
    constants = {"zero": np.float32(0), "edge": normal(1, 8, 1)}
    model = parse(text, **weights(w=(16, 8, 3), v=(16, 4, 4)), **constants)
    gates = [np.where(np.arange(12) < count, 1, -1).astype("f") for count in range(13)]
    calls = [{"gate": gate, "x": normal(1, 8, 12)} for gate in gates]
    pin = {"c": "tvm-tiled", "u": "tvm-tiled", "wide": "tvm", "scale": "tvm", "y": "onnxruntime"}
    module = check(model, {}, calls, backends="tvm-tiled,onnxruntime", pin=pin)
    assert module.report["supports"]["kept"] == ["onnxruntime", "tvm"]


def test_a_broadcast_that_depends_on_the_sizes_is_left_to_an_engine():
    model = parse("g (float[a] x, float[b] z) => (float[N] y) { s = Add(x, z)  y = Relu(s) }")
    calls = [{"x": normal(a), "z": normal(b, seed=1)} for a, b in [(1, 5), (5, 1), (4, 4)]]
    module = check(model, {"a": "1..9", "b": "1..9"}, calls, backends="tvm,onnxruntime")
    assert module.report["supports"] == {"s": ["onnxruntime"], "y": ["tvm", "onnxruntime"]}


@pytest.mark.parametrize(
    ("dims", "message"),
    [
        ({"batch": "8..1"}, "least size first"),
        ({"batch": "1-8"}, r"batch=1\.\.512"),
        ({"batch": "1.."}, "a range"),
        ({"batch": "1..1000000", "length": "1..1000000"}, "the limit is 16 GiB"),
        ({"batch": "1..2", "length": "5..9"}, r"length=3, but the module is for 5\.\.9"),
    ],
)
def test_a_wrong_range_is_explained(dims, message):
    with pytest.raises(collage.UsageError, match=message):
        collage.optimize(encoder(), dims=dims, inputs=sentence(1, 3))


@pytest.mark.parametrize("size", [4, "2..6"])
def test_a_branch_that_the_sizes_decide_is_placed_like_any_node(size):
    text = """g (float[n,8] x) => (float[n,8] y) {
        rows = Shape<end=1>(x)  single = Equal(rows, one)
        y = If(single) <
            then_branch = t () => (float[n,8] a) { a = Neg(x) },
            else_branch = e () => (float[n,8] b) { m = MatMul(x, w)  b = Sin(m) }> }"""
    model = parse(text, **weights(w=(8, 8)), **ints(one=[1]))
    module = check(model, {"n": size}, [{"x": normal(4, 8)}], backends="tvm-tiled")
    with pytest.warns(UserWarning, match="original graph"):
        assert_same(module.run({"x": normal(1, 8)}), expected(model, {"x": normal(1, 8)}))
