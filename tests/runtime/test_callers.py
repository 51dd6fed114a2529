"""One native call for each run, many callers at once, and what a caller is told."""

import gc
import itertools
import os
import shutil
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from models import assert_same, expected, normal, parse

import collage
from collage.backends import registry
from collage.optimizer.lower import memory
from collage.runtime import externals
from collage.runtime.native.arrays import empty_aligned


def network():
    text = """g (float[rows,24] x, float[rows,16] bias) => (float[rows,16] y, float[rows,16] s) {
        h = MatMul(x, w)  r = Relu(h)  m = MatMul(r, v)  s = Sin(m)  y = Add(s, bias) }"""
    return parse(text, w=normal(24, 40) / 5, v=normal(40, 16) / 6)


def call(rows, seed=0):
    return {"x": normal(rows, 24, seed=seed), "bias": normal(rows, 16, seed=seed)}


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    folder, options = (
        tmp_path_factory.mktemp("callers"),
        {"dims": {"rows": "0..600"}, "search": "op"},
    )
    pins = {
        "kernels": {"*": "tvm", "h": "tvm-tiled", "r": "tvm-tiled"},
        "mixed": {"*": "tvm", "s": "onnxruntime"},
        "engine": {"*": "onnxruntime"},
    }
    for name, pin in pins.items():
        backends = sorted(set(pin.values()))
        collage.optimize(network(), backends=backends, pin=pin, **options).save(folder / name)
    return {name: folder / name for name in pins}


def python_functions_called(action):
    names = []
    sys.setprofile(lambda frame, event, _: event == "call" and names.append(frame.f_code.co_name))
    try:
        action()
    finally:
        sys.setprofile(None)
    return names[1:]


def test_sizes_and_steps_are_worked_out_with_no_python(paths):
    module = collage.load(paths["kernels"])
    module.warm_up(map(call, (0, 3, 17)))  # each placement's first call fetches a context
    for rows in (3, 17, 0, 3):
        inputs = call(rows)
        called = python_functions_called(lambda inputs=inputs: module.run(inputs))
        assert called == ["run"]
        assert_same(module.run(inputs), expected(network(), inputs))


def test_a_module_that_is_one_engine_hands_each_call_straight_to_it(paths):
    module, inputs = collage.load(paths["engine"]), call(5)
    assert len(module.report["groups"]) == 1
    assert_same(module.run(inputs), expected(network(), inputs))
    assert python_functions_called(lambda: module.run(inputs)) == ["run", "<lambda>", "<lambda>"]
    with pytest.warns(UserWarning, match="rows=601"):
        module.run(call(601))
    assert module.stats == {"calls": 3, "fallback_calls": 1, "guarded_calls": 0}


@pytest.mark.parametrize("name", ["kernels", "engine"])
def test_outputs_go_to_the_callers_arrays_and_bad_ones_are_refused(paths, name):
    module, inputs, y = collage.load(paths[name]), call(5), np.zeros((5, 16), "f")
    outputs = module.run(inputs, into={"y": y})
    assert outputs["y"] is y
    assert_same(outputs, expected(network(), inputs))
    for keywords, message in [
        ({"into": {"z": y}}, "'z', which is not an output"),
        ({"into": {"y": y[:4]}}, r"its memory is for float32\[4, 16\]"),
        ({"into": {"y": y.tolist()}}, "Pass a NumPy array"),
        ({"cuda_stream": 0}, "runs on the CPU"),
    ]:
        with pytest.raises(collage.InputError, match=message):
            module.run(inputs, **keywords)


@pytest.mark.parametrize("name", ["kernels", "mixed", "engine"])
def test_an_output_may_share_memory_with_an_input_but_not_with_another_output(paths, name):
    module, inputs = collage.load(paths[name]), call(64)
    want, memory = expected(network(), inputs), empty_aligned((2, 64, 16), np.dtype("f"))
    foreign = SimpleNamespace(__dlpack__=memory[0].__dlpack__)
    for bias, s in itertools.product(
        (memory[0], foreign), (memory[0], memory.reshape(-1, 16)[4:68])
    ):
        memory[0] = inputs["bias"]
        assert_same(module.run(inputs | {"bias": bias}, into={"s": s}), want)
    for s in (memory[0], memory[0, ::-1], memory.reshape(-1, 16)[63:127]):
        with pytest.raises(collage.InputError, match="share memory"):
            module.run(inputs, into={"y": memory[0], "s": s})
    columns = memory.reshape(64, 32)
    assert_same(module.run(inputs, into={"y": columns[:, :16], "s": columns[:, 16:]}), want)


def test_one_engine_gives_the_outputs_in_the_models_order():
    pytest.importorskip("onnxruntime")
    model = parse("g (float[3] x) => (float[3] b, float[3] a) { a = Neg(x)  b = Abs(a) }")
    module = collage.optimize(model, backends="onnxruntime", pin={"*": "onnxruntime"}, search="op")
    outputs = module.run({"x": np.float32([1, -2, 3])})
    assert [(n, v.tolist()) for n, v in outputs.items()] == [("b", [1, 2, 3]), ("a", [-1, 2, -3])]


@pytest.mark.parametrize("name", ["kernels", "mixed", "engine"])
def test_many_callers_get_their_own_answers_at_their_own_sizes(paths, name):
    module = collage.load(paths[name])
    calls = [call(rows, seed) for seed, rows in enumerate((1, 600, 7, 0, 333, 64, 599))]
    calls.append({name: np.asfortranarray(array) for name, array in calls[2].items()})
    answers = [expected(network(), inputs) for inputs in calls]
    with ThreadPoolExecutor(4 * os.cpu_count() + 1) as pool:  # more than there are contexts
        results = list(pool.map(module.run, calls * 40))
    for result, answer in zip(results, itertools.cycle(answers)):
        assert_same(result, answer)
    assert module.stats == {"calls": 320, "fallback_calls": 0, "guarded_calls": 0}


@pytest.mark.parametrize("backend", ["onednn", "mkl", "openvino"])
def test_callers_share_a_librarys_weights_and_not_its_scratch_memory(backend):
    try:
        registry.BUILT_IN[backend].load().probe()
    except collage.UnavailableError as error:
        pytest.skip(str(error))
    text = """g (float[1,32,20,20] x) => (y) {
        c = Conv<pads=[1,1,1,1]>(x, k)  f = Reshape(c, rows)  m = MatMul(f, w)  y = Sin(m) }"""
    weights = {"k": normal(32, 32, 3, 3) / 17, "w": normal(200, 96) / 14}
    model = parse(text, rows=np.array([64, 200]), **weights)
    pin = {"*": "tvm", "m": backend} | ({} if backend == "mkl" else {"c": backend})
    module = collage.optimize(model, backends=backend, pin=pin, search="op", target="cpu")
    calls = [{"x": normal(1, 32, 20, 20, seed=seed)} for seed in range(5)]
    answers = [expected(model, inputs) for inputs in calls]
    with ThreadPoolExecutor(2 * os.cpu_count()) as pool:
        for result, answer in zip(pool.map(module.run, calls * 30), itertools.cycle(answers)):
            assert_same(result, answer)
    assert_same(on_the_vm(module, calls[0]), answers[0])


def with_a_hook(path, monkeypatch, hook):
    """The module, with `hook` called in the middle of each of its runs."""
    load = externals.load

    def hooked(*arguments):
        engine = load(*arguments)

        def bind(context):
            function = engine.bind(context)
            return lambda *arrays: (hook(), function(*arrays))

        return SimpleNamespace(bind=bind, fork_safe=True)

    monkeypatch.setattr(externals, "load", hooked)
    return collage.load(path)


def test_callers_are_inside_the_model_at_once(paths, monkeypatch):
    barrier = threading.Barrier(3, timeout=120)
    module, calls = with_a_hook(paths["mixed"], monkeypatch, barrier.wait), [*map(call, (2, 9, 40))]
    with ThreadPoolExecutor(3) as pool:
        for result, inputs in zip(pool.map(module.run, calls), calls, strict=True):
            assert_same(result, expected(network(), inputs))


def test_an_exception_comes_out_of_the_native_call_and_costs_no_context(paths, monkeypatch):
    errors = [KeyboardInterrupt, ValueError("a bad value")] * (2 * os.cpu_count() + 2)

    def hook():
        if errors:
            raise errors.pop()

    module = with_a_hook(paths["mixed"], monkeypatch, hook)
    while errors:
        with pytest.raises(collage.InputError, match="a bad value"):
            module.run(call(4))
        with pytest.raises(KeyboardInterrupt):
            module.run(call(4))
    assert_same(module.run(call(4)), expected(network(), call(4)))
    assert module.stats["calls"] == 1


def test_a_run_keeps_nothing_of_the_callers(paths):
    module = collage.load(paths["mixed"])
    for inputs in (call(600), {k: np.asfortranarray(v) for k, v in call(3).items()}):
        before = [sys.getrefcount(array) for array in inputs.values()]
        outputs = module.run(inputs)
        assert [sys.getrefcount(array) for array in inputs.values()] == before
        assert [sys.getrefcount(outputs[name]) for name in outputs] == [2, 2]


@pytest.mark.parametrize("name", ["kernels", "mixed", "engine"])
def test_a_dropped_module_goes_at_once(paths, name):
    """An engine that waited for the collector could be freed in a forked child, and hang it."""
    module = collage.load(paths[name])
    module.stream().run(call(3))
    parts = [
        weakref.ref(part) for own in module.loaded() for part in (own, *own.externals.values())
    ]
    gc.disable()
    del module
    alive = [part() for part in parts]
    gc.enable()
    assert parts and not any(alive)


def on_the_vm(module, inputs):
    import tvm
    from tvm import relax

    results = relax.VirtualMachine(module.executable, tvm.cpu())["run"](
        *map(tvm.runtime.tensor, inputs.values())
    )
    return {spec.name: x.numpy() for spec, x in zip(module.outputs, results, strict=True)}


def test_relaxs_vm_runs_each_modules_executable(paths):
    modules = [collage.load(path) for path in paths.values()]
    assert all(module.executable for module in modules)
    for module, rows in itertools.product(modules, (2, 31)):
        assert_same(on_the_vm(module, call(rows)), expected(network(), call(rows)))


def test_lists_and_numbers_take_the_inputs_type(paths):
    module, inputs = collage.load(paths["kernels"]), call(2)
    lists = {"x": inputs["x"].tolist(), "bias": [[1] * 16] * 2}
    assert_same(module.run(lists), expected(network(), inputs | {"bias": np.ones((2, 16), "f")}))
    for bias, message in [([[1], [1, 2]], "no array of float32"), ([["a"]], "holds str")]:
        with pytest.raises(collage.InputError, match=message):
            module.run(inputs | {"bias": bias})


def test_sizes_that_disagree_are_named_unless_the_model_takes_them(paths):
    module = collage.load(paths["kernels"])
    with pytest.raises(collage.InputError, match="'x' has rows=3, but input 'bias' has rows=5"):
        module.run(call(3) | {"bias": normal(5, 16)})
    broadcast = call(3) | {"bias": normal(1, 16)}
    with pytest.warns(UserWarning, match="Make them agree"):
        assert_same(module.run(broadcast), expected(network(), broadcast))


def test_mistaken_calls_name_the_fix(paths):
    with pytest.raises(collage.InputError, match=r"collage\.InferenceSession"):
        collage.load(paths["kernels"]).run(None, call(2))
    with pytest.raises(collage.OptionError, match="this module is for the cpu"):
        collage.load(paths["kernels"], device=1)
    with pytest.raises(collage.OptionError, match="GPU's index"):
        collage.load(paths["kernels"], device="cuda")
    assert collage.load(paths["kernels"], threads=np.int64(1)).threads == 1


def test_a_module_whose_file_is_copied_over_runs_on_or_says_so(paths, tmp_path):
    module = collage.load(shutil.copy(paths["kernels"], tmp_path / "m"))
    shutil.copy(paths["engine"], tmp_path / "m")
    assert_same(module.run(call(3)), expected(network(), call(3)))
    for action in (lambda: module.run(call(601)), lambda: module.save(tmp_path / "copy")):
        with pytest.raises(collage.ModuleFileError, match=r"has changed since.*Load it again"):
            action()


@pytest.mark.parametrize("seed", range(20))
def test_values_that_are_in_use_together_never_overlap_at_any_size(seed):
    rng = np.random.default_rng(seed)
    spans = np.sort(rng.integers(30, size=(40, 2))).tolist()
    lives = [memory.Life(n, int(rng.integers(5)) * 64, *span) for n, span in enumerate(spans)]
    sizes, ends = rng.integers(1, 1000, len(lives)), {}
    for block in memory.plan(lives):
        ends[block.number] = max(map(ends.get, block.above), default=0) + sizes[block.number]
    for a, b in itertools.combinations(lives, 2):
        if a.first <= b.last and b.first <= a.last:
            low, high = sorted((a.number, b.number), key=ends.get)
            assert ends[low] <= ends[high] - sizes[high]
