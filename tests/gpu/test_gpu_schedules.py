"""TVM's kernels on a GPU: their launches, how their threads share the work, and their values."""

import re
from pathlib import Path

import numpy as np
import pytest

pytest.importorskip("onnxruntime")

from gpu_support import counts, largest_first, worst_error

from collage.errors import CollageError
from collage.optimizer.accuracy.reference import OnnxRuntimeReference
from collage.runtime.module import RuntimeModule
from collage.targets.cuda import blocks
from scripts.gpu.cases import Sketch
from scripts.gpu.launches import count
from scripts.gpu.modules import workshop

pytestmark = pytest.mark.standins
SIZES = 4096, 16384
LONGEST_WALK = 1024  # accesses, by a thread that does a large share of its launch's work
REFERENCE = Path(__file__).parents[2] / "docs" / "gpu-reference.md"


@pytest.mark.slow
@pytest.mark.parametrize("letters", ["A-L", "M-Z"])
def test_no_conformance_operator_launches_more_or_walks_a_tensor_as_it_grows(letters):
    """Each in the case that has the fewest results, which is the hardest to share among threads."""
    import grown_cases

    seen = {}
    for operator, ways in grown_cases.by_operator().items():
        if re.match(f"[{letters}]", operator):
            results = ((way.results(SIZES[0]), way) for way in ways)
            ranked = sorted(((not w.axes, n), i, w) for i, (n, w) in enumerate(results) if n)
            taken = ((w, small) for *_, w in ranked if (small := w.launches_and_walk(SIZES[0])))
            if found := next(taken, None):
                seen[operator] = found[1], found[0].launches_and_walk(SIZES[1])
    assert len(seen) >= 55
    (listed,) = re.findall(r"more launches as they grow: (.*)", REFERENCE.read_text())
    exceptions = set(re.findall(rf"`([{letters}]\w+)`", listed))
    growing = {name: both for name, both in seen.items() if both[1][0] > both[0][0]}
    walked = {name: large for name, (_, large) in seen.items() if large[1] > LONGEST_WALK}
    assert growing.keys() == exceptions and not walked, (growing, walked)


def computed_indices(s, *shape):
    """They repeat, and some are negative."""
    scaled = s.op("Cast", s.op("Mul", s.op("Tanh", s.x(*shape)), s.constant(4.9)), to=7)
    return s.op("Neg", scaled)


def scatter(kind, data, indices, updates, **settings):
    return lambda s: s.op(
        kind, s.x(*data), computed_indices(s, *indices), s.x(*updates), **settings
    )


LONG = {
    "quantize": lambda s: s.op("DynamicQuantizeLinear", s.x(40000), outputs=3),
    "mean": lambda s: s.op("ReduceMean", s.x("n", 200), keepdims=0),
    "sum of maybe nothing": lambda s: s.op("ReduceSum", s.x("past", 2), s.constant([0])),
    "argmax": lambda s: s.op("ArgMax", s.x(2, 40000), axis=1),
    "scatter": scatter("ScatterND", (500, 7), (3000, 1), (3000, 7)),
    "scatter add": scatter("ScatterElements", (9, 7), (3000, 7), (3000, 7), reduction="add"),
    "scatter max": scatter("ScatterElements", (5000,), (3000,), (3000,), reduction="max"),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", LONG)
def test_long_work_is_shared_among_threads_in_a_few_launches(name):
    import standin

    LONG[name](s := Sketch())
    model, ranges = s.model(), {"n": "1..400", "past": "0..20000"}
    dims = {name: size for name, size in ranges.items() if f'"{name}"' in str(model.graph.input)}
    with workshop(model, ["tvm"], dims=dims) as shop:
        built = shop.whole(name, largest_first(shop, ["tvm"]))
    module = RuntimeModule(built.contents, cuda_graphs="never")
    standin.put("longest walk", 0)
    before = counts("kernels")
    module.run(max((call for call, _ in built.samples), key=lambda call: call["x0"].size))
    assert counts("kernels") - before <= 10 and standin.count("longest walk") < 32
    worst_error(built, module)


def test_a_walk_by_one_thread_is_refused(tmp_path):
    from tvm import te, topi

    whole = te.placeholder((5000,))
    function = te.create_prim_func([whole, topi.sum(whole)])
    (s := Sketch()).op("Neg", s.x(1))
    with workshop(s.model(), ["tvm"]) as shop, pytest.raises(CollageError, match="5,000 steps"):
        shop.target.compile(blocks.apply(function, shares_sums=False), "walk", tmp_path)


@pytest.mark.slow
def test_nan_and_infinity_come_out_where_they_should():
    s = Sketch()
    x = s.x(5, 70)
    s.op("Relu", x), s.op("Clip", x, s.constant(-1.0), s.constant(1.0)), s.op("Softmax", x)
    s.op("Softmax", s.op("Relu", s.op("Neg", x)))
    s.op("ArgMax", x, axis=1), s.op("ArgMin", s.op("Cast", x, to=11), axis=1)
    largest, least = (s.op(kind, x, s.constant([1])) for kind in ("ReduceMax", "ReduceMin"))
    values = np.random.default_rng(0).standard_normal((5, 70), np.float32)
    values[0, 0], values[1, 40], values[2], values[3] = np.nan, np.nan, -np.inf, np.inf
    values[4, :2], values[4, 2:] = (-0.0, 0.0), -1
    with workshop(s.model(), ["tvm"]) as shop:
        built = shop.whole("", largest_first(shop, ["tvm"]))
        wanted = OnnxRuntimeReference(shop.job.model, 1).values({x: values}, shop.job.model.outputs)
        assert count(built.contents.program).total < 20
    # ONNX Runtime's own extremes keep a NaN only in some places.
    wanted |= {largest: values.max(1, keepdims=True), least: values.min(1, keepdims=True)}
    for name, array in RuntimeModule(built.contents).run({x: values}).items():
        np.testing.assert_allclose(array, wanted[name], 1e-5, err_msg=name)
