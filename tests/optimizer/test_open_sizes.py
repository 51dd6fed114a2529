"""Dimensions that the user gives no size."""

import time
from pathlib import Path

import numpy as np
import pytest
from models import assert_same, expected, normal, parse, placed
from test_ranges import check, encoder, ints, sentence, weights

import collage
from collage.graph import sizes
from collage.graph.sizes import Dim, Symbol

ANY = 2**31 - 1
OWN = {"backends": "tvm-tiled"}


def listed(text, constants, **options):
    report = collage.optimize(parse(text, **constants), dry_run=True, **OWN, **options)
    return {name: tuple(ends) for name, ends in report.get("ranges", {}).items()}, report


@pytest.mark.slow
@pytest.mark.parametrize("recorded", [[], [(1, 100), (1, 7)]])
def test_a_module_serves_every_size_up_to_its_table_of_positions(recorded):
    calls = [sentence(*size) for size in ((1, 1), (1, 100), (300, 9))]
    module = check(encoder(), {}, calls, inputs=[sentence(*size) for size in recorded], **OWN)
    assert module.ranges == {"batch": (1, ANY), "length": (1, 100)}
    assert any("guesses" in note for note in module.report["notes"]) != bool(recorded)
    tuned = [tuple(point["sizes"].values()) for point in module.report["points"]]
    assert tuned[: len(recorded)] == recorded
    with pytest.raises(collage.InputError, match=r"length=101, but the module is for 1\.\.100"):
        module.run(sentence(1, 101))


def test_a_slice_that_may_reach_past_the_end_needs_no_engine():
    text = """g (float[n,8] x) => (float[a,8] y, float[b,8] z) {
        head = Slice(x, zero, five)  y = MatMul(head, w)
        tail = Slice(x, back, end)  z = Neg(tail) }"""
    model = parse(text, **weights(w=(8, 8)), **ints(zero=[0], five=[5], back=[-3], end=[2**62]))
    module = check(model, {}, [{"x": normal(n, 8)} for n in (1, 3, 4, 5, 6, 999)], **OWN)
    assert module.ranges == {"n": (1, ANY)}
    assert set(placed(module).values()) <= {"tvm", "tvm-tiled"}


def test_sizes_that_the_model_decides_are_worked_out():
    text = """g (float[n,channels,height,width] x, float[other,8] z) => (float[n,8] y) {
        c = Conv<strides=[4,4]>(x, w)  r = Reshape(c, flat)  p = Add(r, places)
        m = ReduceMean<keepdims=0>(p, last)  y = Add(m, z) }"""
    constants = weights(w=(8, 3, 4, 4), places=(8, 36)) | ints(flat=[0, 8, -1], last=[2])
    ranges, report = listed(text, constants)
    assert (ranges, report["engine_only"]) == ({"n": (1, ANY)}, [])
    notes = " ".join(report["notes"])
    for finding in (
        "other is taken to be n,",
        "channels is taken to be 3",
        "width is taken to be 24",
    ):
        assert finding in notes


def test_an_explicit_range_stays_beside_an_open_one():
    text = "g (float[n,m] x) => (float[n,m] y) { y = Relu(x) }"
    assert listed(text, {}, dims={"n": "2..4"})[0] == {"n": (2, 4), "m": (1, ANY)}
    assert listed(text, {}, dims={"n": 2}, inputs={"x": normal(2, 5)})[0] == {"m": (1, ANY)}
    assert listed(text.replace("[n,m] x", "[2,?] x"), {})[0] == {"x_1": (1, ANY)}


def test_only_the_sizes_that_would_need_an_engine_are_left_out():
    text = """g (float[n,m] x) => (float[n,1] y) {
        rest = Slice(x, one, end, one)  y = ReduceMax(rest, one) }"""
    ranges, report = listed(text, ints(one=[1], end=[2**62]))
    assert (ranges, report["engine_only"]) == ({"n": (1, ANY), "m": (2, ANY)}, [])
    assert "m=2..any, since at every size only an engine" in report["notes"][0]


def test_a_sum_of_sizes_may_have_a_limit():
    text = """g (float[a,8] x, float[b,8] z) => (float[c,8] y) {
        both = Concat<axis=0>(x, z)  count = Shape<end=1>(both)
        own = Slice(places, zero, count)  y = Add(both, own) }"""
    model = parse(text, **weights(places=(40, 8)), **ints(zero=[0]))
    calls = [{"x": normal(a, 8), "z": normal(b, 8)} for a, b in ((39, 1), (1, 39), (20, 21))]
    module = check(model, {}, calls[:2], **OWN)
    assert module.ranges == {"a": (1, 39), "b": (1, 39)}
    with pytest.raises(collage.InputError, match=r"a\+b=41, but the model is for at most 40"):
        module.run(calls[2])


@pytest.mark.slow
def test_memory_follows_the_calls():
    text = """g (float[n,1] x, float[m] z) => (float[1,1] y) {
        outer = Mul(x, z)  sums = CumSum(outer, last)  y = ReduceMax(sums) }"""
    model, small = parse(text, **ints(last=1)), {"x": normal(3, 1), "z": normal(4)}
    module = check(model, {}, [small], backends="tvm")

    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * 4096

    before = resident()
    module.run({"x": normal(8000, 1), "z": normal(5000)})
    assert resident() > before + 100e6
    module.run(small)
    time.sleep(2.1)
    assert_same(module.run(small), expected(model, small))
    assert resident() < before + 30e6
    with pytest.raises(collage.RangeError, match="would have over 2130706432 elements"):
        module.instance({"x": normal(70000, 1), "z": normal(70000)})


def test_bounds_hold_every_value_of_a_size():
    rng = np.random.default_rng(0)
    a, b = Symbol("a", "", 0, True, 0, 40), Symbol("b", "", 0, True, 3, 63, step=4)
    a.ceilings = b.ceilings = ((a.dim + b.dim, 70),)
    every = np.array([(x, y) for x in a.sizes for y in b.sizes if x + y <= 70]).T
    values = dict(zip((a, b), every, strict=True))
    steps = [
        (sizes.least, np.minimum),
        (sizes.greatest, np.maximum),
        *[(lambda x, y: x + y,) * 2, (lambda x, y: x - y,) * 2, (lambda x, y: x * y,) * 2],
        (lambda x, _: x // 3,) * 2,
    ]
    for _ in range(150):
        made = [(a.dim, every[0]), (b.dim, every[1]), (number := int(rng.integers(50)), number)]
        for _ in range(3):
            (x, own), (y, other) = made[-1 - rng.integers(2)], made[rng.integers(len(made))]
            ours, theirs = steps[rng.integers(len(steps))]
            made.append((size := ours(x, y), want := theirs(own, other)))
            assert np.all(sizes.over(size, values) == want)
            low, high = sizes.bounds(size)
            assert low <= np.min(want) <= np.max(want) <= high, size
            if isinstance(size, Dim):
                assert size.stored().value({"a": every[0, -1], "b": every[1, -1]}) == want[-1]


def test_a_buffer_that_is_cut_to_the_length_and_expanded_limits_it():
    """BERT makes its token types so when it is given none, and then finds its positions."""
    text = """g (float[1,length] x) => (float[1,length] y) {
        size = Shape(x)  n = Shape<start=1>(x)  cut = Slice(buffer, zero, n, one)
        types = Expand(cut, size)  s = Add(x, types)  places = Slice(buffer, zero, n, one)
        t = Add(s, places)  u = Mul(t, x)  y = Add(u, s) }"""
    ranges, report = listed(text, weights(buffer=(1, 40)) | ints(zero=[0], one=[1]))
    assert ranges == {"length": (1, 40)} and not report["engine_only"]
