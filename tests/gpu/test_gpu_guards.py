"""A library that loses a NaN is still placed on a GPU, behind a guard."""

import dataclasses
import os
from unittest import mock

import numpy as np
import pytest

pytest.importorskip("onnxruntime")

from encoders import awkward, encoder
from gpu_support import Foreign, counts
from models import assert_same, expected, normal, parse

import collage
from collage.backends.api import Bounds
from collage.backends.cudnn import Cudnn
from collage.errors import GuardFailed
from collage.graph import form
from collage.runtime.cuda.memory import Memory
from collage.runtime.loading import instantiate
from scripts.gpu.modules import workshop

pytestmark = [pytest.mark.standins, pytest.mark.slow]

LAYERS = "c = Conv(x, w)  r = Relu(c)  d = Conv(r, w)  y = Relu(d)"


class Fusing(Cudnn):
    def cost(self, match, variant, measured_ms):
        return 1e-6


def optimized(model, cache, **options):
    with mock.patch.dict(os.environ, STANDIN_LOSES_NAN="1"):
        return collage.optimize(model, search="op", race=False, cache_dir=cache, **options)


def checks(module):
    return sum(each.runtime == "cuda_flag" for each in module.contents.program.externals)


def spoiled(x, value=np.nan):
    x = x.copy()
    x.flat[-1] = value
    return x


@pytest.mark.parametrize("backend", ["tensorrt", "cudnn"])
def test_finite_calls_use_the_library_and_a_nan_takes_the_plain_path(backend, tmp_path):
    model = parse(f"g (float[2,8,9,9] x) => (y) {{ {LAYERS} }}", w=normal(8, 8, 1, 1))
    named = Fusing() if backend == "cudnn" else backend
    optimized(model, tmp_path, backends=[named]).save(tmp_path / "m.collage")
    module, x = collage.load(tmp_path / "m.collage"), normal(2, 8, 9, 9)
    assert {group["backend"] for group in module.report["groups"]} == {backend}
    assert checks(module) == 1
    assert not any(each.runtime == "tensorrt" for each in module.contents.plain.externals)
    with mock.patch.dict(os.environ, STANDIN_LOSES_NAN="1"):
        for turn, value in enumerate([np.nan, np.inf, -np.inf]):
            before = counts("graph launches", "synchronizations")
            assert_same(module.run({"x": x}), expected(model, {"x": x}))
            assert list(counts("graph launches", "synchronizations") - before) == [1, 1]
            assert module.stats["guarded_calls"] == turn
            assert_same(module.run(call := {"x": spoiled(x, value)}), expected(model, call))
        assert module.stats == {"calls": 6, "fallback_calls": 0, "guarded_calls": 3}
        module.warm_up([call := {"x": spoiled(x)}])
        # With its own stream, and where the fast answer would overwrite what is needed again.
        own, both = Memory(), Foreign(call["x"])
        for into in (None, {"y": both}):
            y = module.run({"x": both}, into=into, cuda_stream=own.stream)["y"]
            assert_same({"y": own.download(both.tensor if into else y)}, expected(model, call))
        want = expected(model, call)
        assert_same(module.run(call, into={"y": call["x"]}), want)


def test_a_nan_that_the_model_makes_is_kept_at_any_size_and_in_a_stream(tmp_path):
    text = """g (float[1,n,4] x, float[1,past,4] past_k) => (y, present_k) {
        present_k = Concat<axis=1>(past_k, x)  a = Abs(present_k)  s = Sqrt(x)  r = Relu(s)
        t = ReduceSum(a)  y = Add(r, t) }"""
    model, x, past = parse(text), np.abs(normal(1, 3, 4)), np.ones((1, 0, 4), "f")
    settings = {"dims": "n=1..600 past=0..8", "inputs": {"x": x, "past_k": normal(1, 2, 4)}}
    module = optimized(model, tmp_path, backends="tensorrt", **settings)
    assert checks(module) == 1
    for size in (1, 600, 600, 257):
        for value in (1, -1):
            call = {"x": spoiled(np.ones((1, size, 4), "f"), value), "past_k": past}
            assert_same(module.run(call), expected(model, call))
    assert module.stats == {"calls": 8, "fallback_calls": 0, "guarded_calls": 4}
    stream = module.stream()
    for step in (x, -x, x):
        want = expected(model, {"x": step, "past_k": past})
        assert_same(stream.run({"x": step}), {"y": want["y"]})
        past = want["present_k"]


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_a_check_is_one_launch_and_reads_any_form(precision):
    model = parse("g (float[n,8,30,30] x) => (y) { y = Conv(x, w) }", w=normal(8, 8, 1, 1))
    with workshop(model, ["cudnn"], precision=precision, dims="n=1..3") as shop:
        plain = shop.of_variants("cudnn", "*float16*")[0]
        variant = dataclasses.replace(plain.variant, assumes={"x": Bounds(high=50)})
        contents = shop.alone(dataclasses.replace(plain, variant=variant)).contents
    context, held = instantiate(contents.program, contents.weights, "cuda", 1), variant.layout("x")

    def run(x):
        context.run({"x": form.as_stored(form.arranged(x, held), held)}, {"n": len(x)})

    before = counts("kernels")
    run(x := normal(3, 8, 30, 30))
    assert counts("kernels") - before == 1
    for value in (np.nan, -np.inf, 64):
        with pytest.raises(GuardFailed):
            run(spoiled(x, value))
        run(x[:1])


def test_packing_is_declined_and_only_what_is_read_is_computed(tmp_path):
    model, options = encoder(sizes="3,9"), {"rewrites": "last-layer=on", "read": "y[:, 0]"}
    module = optimized(model, tmp_path, backends="tensorrt", **options)
    rows = {row["name"]: row for row in module.report["rewrites"]}
    assert rows["last-layer"]["used"]
    assert all("a GPU" in rows[name]["reason"] for name in ("packing", "pieces"))
    for call in awkward().values():
        want = expected(model, call)
        want["y"][:, 1:] = 0
        assert_same(module.run(call), want)
