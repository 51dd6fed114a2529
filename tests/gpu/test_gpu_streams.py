"""A stream's state stays on the GPU."""

import functools

import numpy as np
import pytest

pytest.importorskip("onnxruntime")

from gpu_support import Foreign, counts
from models import assert_same, expected, normal, parse

import collage
from collage.runtime.cuda.memory import Memory

pytestmark = [pytest.mark.standins, pytest.mark.slow]
TEXT = """g (float[1,2,seq,64] x, float[1,2,past,64] past_k) => (y, z, present_k) {
    present_k = Concat<axis=2>(past_k, x)  t = Transpose<perm=[0,1,3,2]>(present_k)
    s = MatMul(x, t)  p = Softmax(s)  y = MatMul(p, present_k)  z = ReduceSum(y, heads) }"""
MODEL = parse(TEXT, heads=np.array([1]))


@functools.cache
def module():
    options = {"target": "cuda", "backends": "tvm", "search": "op", "race": False}
    return collage.optimize(MODEL, dims="seq=1..8 past=0..63", **options)


def steps(*lengths):
    """Each step, its last position's answers, and the state after it."""
    past = {"past_k": np.zeros((1, 2, 0, 64), "f")}
    for seed, count in enumerate(lengths):
        want = expected(MODEL, (step := {"x": normal(1, 2, count, 64, seed=seed) / 4}) | past)
        past = {"past_k": want.pop("present_k")}
        yield step, {name: value[:, :, -1:] for name, value in want.items()}, past


def test_fifty_tokens_copy_no_cache_to_the_host():
    stream, talk = module().stream(last=True), list(steps(5, *[1] * 50))
    before = counts("bytes copied")
    for step, want, _ in talk:
        assert_same(stream.run(step), want)
    edges = (array for step, want, _ in talk for array in (*step.values(), *want.values()))
    assert counts("bytes copied") - before == sum(array.nbytes for array in edges)
    assert_same(stream.state, talk[-1][2])


def test_gpu_tensors_work_and_state_passes_to_another_stream():
    stream, state = module().stream(last=True), {}
    for step, want, past in steps(5, 1, 3, 2):
        outputs = stream.run({name: Foreign(value) for name, value in (step | state).items()})
        assert_same({name: Memory().download(value) for name, value in outputs.items()}, want)
        with pytest.raises(collage.RangeError, match="seq=9"):
            stream.run({"x": Foreign(normal(1, 2, 9, 64))})
        assert_same(state := stream.state, past)
        stream = module().stream(last=True)


def test_one_tensor_cannot_take_two_outputs():
    (step, _, past), memory = next(steps(1)), Foreign(normal(1, 2, 1, 64))
    with pytest.raises(collage.InputError, match="share memory"):
        module().run(step | past, into={"y": memory, "z": memory})
