"""Branches and loops in the executor."""

import numpy as np
import pytest
from alone import F, noise, without_engine
from models import parse

import collage
from collage.tools.benchmark import benchmark


def ints(**values):
    return {name: np.array(value) for name, value in values.items()}


def inside(module):
    """The operators' patterns in each body of each group that has some."""
    groups = (group for group in module.report["groups"] if "bodies" in group)
    return [[each["pattern"] for each in body] for group in groups for body in group["bodies"]]


def test_a_counted_loop_has_its_invariants_moved_out(tmp_path):
    text = """g (float[n,8] x, float[8,8] u) => (h, count, rows) {
        size = Shape(x)  turns = Gather(size, zero)
        h, count, rows = Loop(turns, "", start, turns) <body = step (
            int64 i, bool go, float[1,8] old, int64 left) => (bool on, new, fewer, row)
            <float[1] gain = {0.5}> {
            mixed = MatMul(u, w)  from = Unsqueeze(i, axes)  to = Add(from, one)
            own = Slice(x, from, to)  turned = MatMul(old, mixed)  sum = Add(own, turned)
            row = Mul(sum, gain)  new = Tanh(row)  fewer = Sub(left, i)  on = Identity(go) }> }"""
    weights = ints(zero=0, axes=[0], one=[1]) | {"w": noise(8, 8) / 8, "start": noise(1, 8)}
    calls = [{"x": noise(n, 8), "u": noise(8, 8)} for n in (5, 1, 20)]
    module = without_engine(parse(text, **weights), calls, dims={"n": "1..20"})
    assert "h/MatMul" in module.report["supports"]
    assert sum("matmul" in pattern for pattern in inside(module)[0]) == 1
    module.save(tmp_path / "m")
    steps = benchmark(tmp_path / "m", None, None, None, 1, profile=True)["profile"]["steps"]
    assert max(steps, key=lambda step: step["ms"])["pattern"] == "loop"


@pytest.mark.slow
def test_a_loop_that_ends_by_its_data_grows_what_it_carries():
    text = """g (float[3] x, int64 most) => (a, b, seen, rows) {
        top = ReduceMax<keepdims=0>(x)  first = Less(top, limit)  twice = Add(x, x)
        a, b, seen, rows = Loop(most, first, x, twice, x) <body = step (
            int64 i, bool go, float[3] p, float[3] q, float[?] old)
            => (on, q, sum, more, float[3] row) {
            sum = Add(p, q)  more = Concat<axis=0>(old, sum)  row = Neg(p)
            peak = ReduceMax<keepdims=0>(sum)  on = Less(peak, limit) }> }"""
    cases = [(1, 99), (1e-6, 99), (1, 2), (500, 9), (1, 0)]
    calls = [{"x": F([1, 2, -1]) * F(scale), **ints(most=most)} for scale, most in cases]
    without_engine(parse(text, limit=np.array(100, F)), calls)


@pytest.mark.slow
def test_branches_by_data_with_a_scan_inside_and_a_checked_index():
    text = """g (float[2,n,4] x, int64 at) => (y, z) {
        total = ReduceSum<keepdims=0>(x)  up = Greater(total, nought)
        y, z = If(up) <
            then_branch = long () => (float[2,?,4] sums, float[2,4] last) {
                last, sums = Scan(start, x) <num_scan_inputs=1, scan_input_axes=[1],
                    scan_input_directions=[1], scan_output_axes=[1], scan_output_directions=[1],
                    body = step (float[2,4] s, float[2,4] r) => (float[2,4] t, float[2,4] u) {
                        t = Add(s, r)  u = MatMul(t, w) }> },
            else_branch = short () => (both, one) <float[3,4] own = {1,2,3,4,5,6,7,8,9,0,1,2}> {
                both = Concat<axis=1>(x, x)  row = Gather(own, at)  one = Mul(start, row) }> }"""
    model = parse(text, nought=np.array(0, F), start=noise(2, 4), w=noise(4, 4))
    calls = [{"x": noise(2, n, 4) + F(sign), **ints(at=-1)} for n in (3, 1, 9) for sign in (3, -3)]
    module = without_engine(model, calls, "tvm-tiled,tvm", dims={"n": "1..9"})
    assert module.run(calls[0] | ints(at=3))["y"].shape == (2, 3, 4)  # its branch is not taken
    with pytest.raises(collage.InputError, match="outside its table"):
        module.run(calls[1] | ints(at=3))


def test_a_branch_whose_rank_depends_on_data_says_why_it_needs_an_engine():
    text = """g (float[1,3] x) => (y) {
        total = ReduceSum<keepdims=0>(x)  up = Cast<to=9>(total)
        y = If(up) <then_branch = a () => (p) { p = Squeeze(x) },
                    else_branch = b () => (q) { q = Neg(x) }> }"""
    listing = collage.optimize(parse(text), backends="tvm,onnxruntime", dry_run=True)
    assert listing["engine_only"] == ["y"]
    assert "its branches give float32[3] and float32[1,3]" in str(listing["rejected"])
