"""`tvm-tiled` on values and sizes that no sample has: NaN, infinities, long axes, any image."""

import numpy as np
import pytest
from kernel_support import assert_right, label, results
from models import normal, parse

ODD = np.float32([np.nan, np.inf, -np.inf, 0, -1.5, 2.5, 1e30, -1e30, 50, -50, 1e6, -1e6])


def names(model):
    return {node.name for node in model.graph.node}


def test_elementwise_work_keeps_nan_and_infinity_in_either_operand():
    text = """g (float[144] a, float[144] b) => (y0, y1, y2, y3, y4, y5, y6, y7, y8) {
        y0 = Max(a, b)  y1 = Min(a, b)  y2 = Max(a, low)  y3 = Min(high, a)
        y4 = Clip(a, low, high)  y5 = Relu(a)  y6 = LeakyRelu(a)  y7 = HardSigmoid(a)
        y8 = Tanh(a) }"""
    model = parse(text, low=np.array(-1, "f"), high=np.array(2, "f"))
    found = list(results(model, [{"a": np.repeat(ODD, 12), "b": np.tile(ODD, 12)}]))
    assert assert_right(found) == names(model)
    for candidate, got, want in found:
        np.testing.assert_allclose(got, want, rtol=1e-6, err_msg=label(candidate))


@pytest.mark.parametrize("level", [None, "x86-64-v2"])
def test_functions_that_level_off_reach_one_and_never_pass_it(level):
    """Or GELU would give a multiple of a large negative input, and `sqrt(1 - y * y)` NaN."""
    x = np.r_[np.linspace(3, 12, 200_000), 1e3, 1e30, np.inf].astype(np.float32)
    x = np.r_[x, -x, np.float32("nan")]
    model = parse(f"g (float[{x.size}] x) => (t, e) {{ t = Tanh(x)  e = Erf(x) }}")
    found = list(results(model, [{"x": x}], cpu=level))
    assert len(found) == 2
    for _, got, _ in found:
        assert np.abs(got[:-1]).max() == 1 and np.isnan(got[-1])
        np.testing.assert_array_equal(got[np.abs(x) > 10], np.sign(x[np.abs(x) > 10]))


def test_a_maximum_is_nan_if_any_element_is():
    text = """g (float[1,16,6,6] x) => (pool, below) {
        pool = MaxPool<kernel_shape=[2,2], strides=[2,2]>(x)  peak = ReduceMax(x, last)
        below = Min(floor, peak) }"""
    x = normal(1, 16, 6, 6)
    x[0, 1], x[0, 2] = np.nan, -np.inf
    for at in range(6):
        x[0, 3 + at, at, at] = np.nan
    model = parse(text, last=np.array([-1]), floor=np.full(6, 99, "f"))
    got = {
        candidate.group.outputs[0]: value
        for candidate, value, _ in results(model, [{"x": x}], lambda c: c.group.inputs == ("x",))
    }
    np.testing.assert_array_equal(got["pool"], x.reshape(1, 16, 3, 2, 3, 2).max((3, 5)))
    np.testing.assert_array_equal(got["below"], x.max(-1, keepdims=True).repeat(6, -1))


def test_rows_that_are_all_masked():
    text = """g (float[2,5,8] q, float[2,8,11] k, float[2,11,8] v, float[2,5,11] mask) => (y, z) {
        s = MatMul(q, k)  m = Add(s, mask)  w = Softmax(m)  y = MatMul(w, v)  z = Softmax(mask) }"""
    mask = np.zeros((2, 5, 11), np.float32)
    mask[0, 0], mask[0, 1], mask[0, 2, 3:] = np.finfo("f").min, -np.inf, -np.inf
    mask[1, 0, 4], mask[1, 1, 10] = np.nan, np.inf
    call = {"q": normal(2, 5, 8), "k": normal(2, 8, 11), "v": normal(2, 11, 8), "mask": mask}
    found = list(results(parse(text), [call]))
    assert assert_right(found) == names(parse(text))
    assert any(candidate.match.pattern == "attention_core" for candidate, _, _ in found)


@pytest.mark.parametrize("width", [1000, "W"])
def test_long_sums_are_exact_to_a_few_roundings(width):
    """On a pale picture: a million values near 200, and as many that are all the same."""
    text = f"""g (float[1,2,1000,{width}] x, float[2,N] rows, float[2,200000] long)
        => (pool, centred, product) {{
        image = MaxPool<kernel_shape=[1,1]>(x)  pool = GlobalAveragePool(image)
        mean = ReduceMean(rows, last)  centred = Sub(rows, mean)  product = MatMul(long, ones) }}"""
    model = parse(text, last=np.array([-1]), ones=np.ones((200_000, 3), "f"))
    x = 200 + normal(1, 2, 1000, 1000)
    x[0, 1] = 200.1
    rows = x.reshape(2, -1)
    dims = {"N": 10**6} if width == 1000 else {"N": "1..1000000", "W": "2..1000"}
    exact = rows.astype(float)
    mean = exact.mean(1, keepdims=True)
    want = {
        "pool": mean.reshape(1, 2, 1, 1),
        "centred": exact - mean,
        "product": exact[:, :200_000].sum(1, keepdims=True).repeat(3, 1),
    }
    call, seen = {"x": x, "rows": rows, "long": rows[:, :200_000].copy()}, set()
    for candidate, got, _ in results(
        model, [call], lambda c: "mean" not in c.group.inputs, dims=dims
    ):
        if (name := candidate.group.outputs[0]) in want:
            np.testing.assert_allclose(got, want[name], rtol=1e-5 * (name == "product"), atol=1e-4)
            seen.add(name)
    assert seen == want.keys()


def test_layer_normalization_of_a_long_pale_row():
    text = "g (float[2,100000] x) => (y) { y = LayerNormalization(x, gain, shift) }"
    model = parse(text, gain=np.ones(100_000, "f"), shift=np.zeros(100_000, "f"))
    x = 200 + normal(2, 100_000)
    exact = x - x.mean(1, keepdims=True, dtype=float)
    ((_, got, _),) = results(model, [{"x": x}])
    np.testing.assert_allclose(got, exact / np.sqrt(exact.var(1, keepdims=True) + 1e-5), atol=5e-5)


WINDOWS = {
    "pools": """a = MaxPool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]>(x)
        b = AveragePool<kernel_shape=[3,3], pads=[1,2,0,1]>(x)
        c = AveragePool<kernel_shape=[2,3], strides=[1,2], pads=[0,1,1,1], count_include_pad=1>(x)
        d = GlobalAveragePool(x)""",
    "depthwise": """a = Conv<group=12, pads=[1,1,1,1]>(x, deep)
        b = Conv<group=12, pads=[0,0,1,1], strides=[2,2]>(x, deep)
        c = Conv<group=12, pads=[2,2,2,2], dilations=[2,2]>(x, deep)
        d = Conv<group=6, pads=[1,0,1,2]>(x, pairs)""",
    "convolutions": """a = Conv<pads=[1,1,1,1], strides=[2,2]>(x, full)
        b = Conv<pads=[0,2,1,0]>(a, wide)  c = Conv<strides=[2,2]>(b, point)  d = Relu(c)""",
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", WINDOWS)
def test_windows_take_images_whose_height_and_width_vary(kind):
    shapes = {"deep": (12, 1, 3, 3), "pairs": (12, 2, 3, 3), "full": (16, 12, 3, 3)}
    shapes |= {"wide": (16, 16, 2, 3), "point": (8, 16, 1, 1)}
    model = parse(
        f"g (float[2,12,H,W] x) => (a, b, c, d) {{ {WINDOWS[kind]} }}",
        **{name: normal(*shape) for name, shape in shapes.items()},
    )
    calls = [{"x": normal(2, 12, 2 + width % 5, width)} for width in (*range(2, 20), 31, 32, 40)]
    assert assert_right(results(model, calls, dims={"H": "2..40", "W": "2..40"})) == names(model)


def test_a_gap_that_the_model_looks_for_spreads_no_further_than_the_window():
    text = """g (float[1,16,24,24] x) => (y) { a = Conv<pads=[1,1,1,1]>(x, w)  r = Relu(a)
        gap = IsNaN(r)  y = Where(gap, flag, r) }"""
    model, x = parse(text, w=normal(16, 16, 3, 3), flag=np.array(-1, "f")), normal(1, 16, 24, 24)
    x[0, 0, 9, 9], x[0, 3, 20, 2] = np.nan, np.inf
    assert assert_right(results(model, [{"x": x}])) == names(model)
