"""oneDNN and MKL in a module whose sizes vary."""

import itertools
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from models import assert_same, expected, failures, normal, parse, placed, python
from onnx.reference import ReferenceEvaluator

import collage

LIBRARIES = ["onednn", "mkl"]


def weights(**shapes):
    return {
        name: normal(*shape, seed=seed) * 0.2 for seed, (name, shape) in enumerate(shapes.items())
    }


def optimized(backend, model, dims, nodes, **options):
    """With those nodes on the library, at every size."""
    pin = dict.fromkeys(nodes, backend)
    try:
        module = collage.optimize(
            model, backends=[backend], dims=dims, pin=pin, target="cpu", search="op", **options
        )
    except collage.UnavailableError as error:
        pytest.skip(str(error))
    assert failures(module) == []
    assert {placed(module)[node] for node in nodes} == {backend}
    return module


def call(model, **sizes):
    shapes = {x.name: x.type.tensor_type.shape.dim for x in model.graph.input}
    return {
        name: normal(*(sizes.get(size.dim_param, size.dim_value) for size in shape), seed=seed)
        for seed, (name, shape) in enumerate(shapes.items())
    }


def sizes_in(module, count):
    """The corners of its ranges, and then random sizes."""
    rng, ranges = np.random.default_rng(0), module.ranges
    inside = zip(*(rng.integers(a, b + 1, count).tolist() for a, b in ranges.values()), strict=True)
    rows = (*itertools.product(*ranges.values()), *inside)
    return [dict(zip(ranges, row, strict=True)) for row in rows]


def check(module, model, sizes, reference=expected):
    for each in sizes:
        inputs = call(model, **each)
        assert_same(module.run(inputs), reference(model, inputs))
    assert module.stats["fallback_calls"] == 0


def attention():
    text = """g (float[b,n,24] x, float[b,m,24] keys, float[b,1,m] mask) => (y) {
        p = MatMul(x, wq)  q = Add(p, bias)  t = Transpose<perm=[0,2,1]>(keys)
        s = MatMul(q, t)  masked = Add(s, mask)  a = Softmax(masked)  c = MatMul(a, keys)
        f = MatMul(c, wf)  r = Add(f, x)  l = LayerNormalization(r, scale, shift)
        u = MatMul(l, wu)  v = Add(u, wide)  gate = Sigmoid(v)  y = Mul(v, gate) }"""
    rows = dict.fromkeys(("bias", "scale", "shift"), (24,))
    return parse(text, **weights(wq=(24, 24), wf=(24, 24), wu=(24, 83), wide=(83,), **rows))


@pytest.fixture(scope="module", params=LIBRARIES)
def saved(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("libraries") / f"{request.param}.collage"
    nodes = [node.name for node in attention().graph.node if node.name != "t"]
    nodes = nodes if request.param == "onednn" else list("pqscfuv")
    dims = {"b": "1..4", "n": "1..90", "m": "1..70"}
    optimized(request.param, attention(), dims, nodes).save(path)
    return path


def test_attention_is_right_at_any_size(saved):
    module = collage.load(saved)
    check(module, attention(), sizes_in(module, 40))


def python_calls(module, inputs):
    events = []
    sys.setprofile(lambda frame, event, argument: events.append((event, frame.f_code.co_filename)))
    module.run(inputs)
    sys.setprofile(None)
    return [file for event, file in events if event == "call" and "externals" in file]


def test_only_onednns_first_call_at_a_size_passes_through_python(saved):
    module = collage.load(saved)
    calls = [call(attention(), b=2, n=n, m=9) for n in range(1, 20)]
    first = {bool(python_calls(module, inputs)) for inputs in calls}
    assert first == {saved.stem == "onednn"}
    assert [python_calls(module, inputs) for inputs in calls] == [[]] * len(calls)


@pytest.mark.parametrize("most", [512, 1])
def test_callers_at_different_sizes_get_their_own_answers(saved, most, monkeypatch):
    """With room for one size, each caller waits for another's primitives, and replaces them."""
    monkeypatch.setattr("collage.runtime.externals.onednn_ranges.MOST_SIZES", most)
    module, model = collage.load(saved), attention()
    calls = [call(model, **sizes) for sizes in sizes_in(module, 3)]
    answers = [expected(model, inputs) for inputs in calls]
    with ThreadPoolExecutor(6) as pool:
        for result, answer in zip(pool.map(module.run, calls * 6), itertools.cycle(answers)):
            assert_same(result, answer)
    assert module.stats["fallback_calls"] == 0


@pytest.mark.slow
def test_memory_does_not_grow_while_many_sizes_take_turns():
    text = "g (float[1,16,h,w] x) => (y) { a = Conv<pads=[1,1,1,1]>(x, k)  y = Conv(a, v) }"
    model = parse(text, **weights(k=(16, 16, 3, 3), v=(16, 16, 1, 1)))
    module, resident = optimized("onednn", model, "h=1..32 w=1..32", "ay"), []
    for _ in range(2):  # oneDNN's own cache fills in the first
        for h, w in itertools.product(range(1, 33), repeat=2):
            module.run({"x": np.ones((1, 16, h, w), "f")})
        resident.append(psutil.Process().memory_info().rss)
    assert resident[1] - resident[0] < 10e6
    check(module, model, sizes_in(module, 3))


def test_a_forked_child_runs_old_sizes_and_new_ones(saved, tmp_path):
    calls = [call(attention(), b=3, n=n, m=n) for n in range(50, 56)]
    for at, inputs in enumerate(calls):
        np.savez(tmp_path / f"{at}.npz", **inputs, **expected(attention(), inputs))
    script = f"""
import itertools, os, signal, threading, numpy as np, collage
module = collage.load({str(saved)!r})
def check(at):
    inputs = dict(np.load(f"{{at}}.npz"))
    answer = inputs.pop("y")
    np.testing.assert_allclose(module.run(inputs)["y"], answer, atol=1e-4 * abs(answer).max())
def meet_new_sizes():
    for n in itertools.takewhile(lambda _: busy, itertools.cycle(range(1, 50))):
        module.run({{name: x[:, :n] if name == "x" else x for name, x in given.items()}})
check(0)
busy, given = True, {{name: np.load("0.npz")[name] for name in ("x", "keys", "mask")}}
(thread := threading.Thread(target=meet_new_sizes)).start()
for at in range(1, 6):
    if not (pid := os.fork()):
        signal.alarm(100)
        check(0), check(at)
        os._exit(module.stats["fallback_calls"])
    print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), end="", flush=True)
busy = False
thread.join()
"""
    done = python("-c", script, cwd=tmp_path)
    assert (done.returncode, done.stdout) == (0, "00000"), done.stderr


def test_relaxs_vm_makes_the_same_calls(saved):
    import tvm

    module, model = collage.load(saved), attention()
    machine = tvm.relax.VirtualMachine(module.executable, tvm.cpu())
    for inputs in (call(model, b=1, n=1, m=5), call(model, b=3, n=17, m=2)):
        (result,) = machine["run"](*map(tvm.runtime.tensor, inputs.values()))
        assert_same({"y": result.numpy()}, expected(model, inputs))


@pytest.mark.parametrize("backend", LIBRARIES)
def test_products_with_transposes_and_with_no_rows(backend):
    text = """g (float[n,19] a, float[19,n] b, float[k,19] c, float[k] d, float[n,19,k] e)
        => (p, q, r, s) {
        p = Gemm<transB=1>(a, w, bias)  q = Gemm<transA=1>(b, v, bias)
        r = Gemm<transB=1>(a, c, d)  s = MatMul(w, e) }"""
    model = parse(text, **weights(w=(13, 19), v=(19, 13), bias=(13,)))
    module = optimized(backend, model, {"n": "0..40", "k": "0..33"}, "pqrs")

    def by_numpy(model, inputs):  # older ONNX Runtimes refuse a batch of no matrices
        return dict(zip("pqrs", ReferenceEvaluator(model).run(None, inputs), strict=True))

    check(module, model, [*sizes_in(module, 20), {"n": 1, "k": 1}], by_numpy)


def test_mkl_sums_no_terms_and_onednn_says_that_it_cannot():
    model = parse("g (float[3,k] a, float[k,5] b) => (y) { y = MatMul(a, b) }")
    module = optimized("mkl", model, {"k": "0..9"}, "y")
    check(module, model, [{"k": k} for k in (9, 0, 1)])
    with pytest.raises(collage.CollageError, match="sums of no terms, and k can be 0"):
        optimized("onednn", model, {"k": "0..9"}, "y")


def image():
    text = """g (float[n,3,h,w] x) => (y) {
        a = Conv<pads=[1,1,1,1], strides=[2,2]>(x, first, bias)  r = Relu(a)
        b = Conv<pads=[1,1,1,1]>(r, second)  s = Add(b, r)
        d = Conv<pads=[1,1,1,1], group=64>(s, third)
        p = MaxPool<kernel_shape=[3,3], pads=[1,1,1,1], strides=[2,2]>(d)
        t = ConvTranspose<strides=[2,2]>(p, fourth)
        y = AveragePool<kernel_shape=[2,2], strides=[3,3]>(t) }"""
    filters = {"first": (64, 3, 3, 3), "second": (64, 64, 3, 3), "third": (64, 1, 3, 3)}
    return parse(text, **weights(fourth=(64, 5, 2, 2), bias=(64,), **filters))


def test_onednn_takes_images_of_any_size():
    model = image()
    nodes = [node.name for node in model.graph.node]
    module = optimized("onednn", model, {"n": "1..3", "h": "1..40", "w": "1..45"}, nodes)
    check(module, model, sizes_in(module, 20))
