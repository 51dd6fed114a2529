"""Running, saving and loading."""

import json
import os
import zipfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from models import assert_same, expected, normal, optimized, parse, python, small_network

import collage

PINS = {"conv": "tvm-tiled", "sine": "onnxruntime", "y": "tvm"}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("module") / "m.collage"
    optimized(*small_network(), backends="tvm,tvm-tiled,onnxruntime", pin=PINS).save(path)
    return path


@pytest.fixture(scope="module")
def lookup():
    text = """g (int64[3] ids, int64[3] near) => (float[3,4] a, float[3,4] b) {
        a = Gather(table, ids)  moved = Add(near, one)  b = Gather(table, moved) }"""
    model = parse(text, table=normal(5, 4), one=np.array(1))
    return optimized(
        model, {"ids": np.array([0, -5, 4]), "near": np.array([3, -2, 0])}, backends="tvm"
    )


def test_results_belong_to_the_caller(saved):
    (model, inputs), module = small_network(), collage.load(saved)
    first = module.run(inputs)
    for _ in range(3):
        module.run({"x": -inputs["x"]})
    assert module.stats == {"calls": 4, "fallback_calls": 0, "guarded_calls": 0}
    del module
    assert_same(first, expected(model, inputs))
    assert first["y"].flags.writeable


def test_outputs_that_are_inputs_weights_or_views_are_copies():
    text = """g (float[2,3] x)
        => (float[2,3] x, float[6] flat, float[2,3] w, float[2,3] r, float[6] s) {
        flat = Reshape(x, six)  r = Relu(x)  s = Reshape(r, six) }"""
    model, inputs = parse(text, w=normal(2, 3, seed=1), six=np.array([6])), {"x": normal(2, 3)}
    module = optimized(model, inputs, backends="tvm")
    kept, spoiled = module.run(inputs), module.run({"x": -inputs["x"]})
    assert not np.shares_memory(kept["r"], kept["s"])
    for array in spoiled.values():
        array[...] = 7
    assert_same(kept, expected(model, inputs))
    assert_same(module.run(inputs), expected(model, inputs))


def test_awkward_arrays_are_read_and_never_changed(saved):
    (model, inputs), module = small_network(), collage.load(saved)
    x = inputs["x"]
    unaligned = np.empty(x.size + 1, np.float32)[1:].reshape(x.shape)
    unaligned[...] = x
    frozen = np.frombuffer(x.tobytes(), np.float32).reshape(x.shape)

    class Foreign:
        __dlpack__, __dlpack_device__ = x.__dlpack__, x.__dlpack_device__

    for array in (np.asfortranarray(x), unaligned, frozen, x.astype(">f4"), Foreign()):
        assert_same(module.run({"x": array}), expected(model, inputs))
    np.testing.assert_array_equal(x, frozen)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"idz": [1, 2, 3], "near": [0, 0, 0]}, r"'idz' is not an input \(did you mean 'ids'"),
        ({"ids": [1, 2, 3]}, "'near' is missing"),
        ([[1, 2, 3]], "must be a dict"),
        ({"ids": [1, 2], "near": [0, 0, 0]}, r"shape \[2\], but the model takes \[3\]"),
        ({"ids": [1.0, 2, 3], "near": [0, 0, 0]}, r"float64.*astype\('int64'\)"),
        ({"ids": [1, 5, 3], "near": [0, 0, 0]}, "'ids' holds 5.*table of 5 entries"),
        ({"ids": [1, -6, 3], "near": [0, 0, 0]}, "'ids' holds -6"),
        ({"ids": [1, 2, 3], "near": [0, 4, 0]}, "index at node 'b' is outside its table"),
    ],
)
def test_bad_inputs_are_explained_and_leave_the_module_usable(lookup, inputs, message):
    with pytest.raises(collage.InputError, match=message):
        lookup.run(inputs)
    outputs = lookup.run({"ids": [1, 2, 3], "near": [0, 1, 2]})
    np.testing.assert_array_equal(outputs["a"], outputs["b"])


def test_threads_can_share_a_module(saved):
    (model, _), module = small_network(), collage.load(saved)
    calls = [{"x": normal(1, 8, 9, 9, seed=seed)} for seed in range(8)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(module.run, calls * 25))
    for result, want in zip(results, [expected(model, call) for call in calls] * 25, strict=True):
        assert_same(result, want)


def test_a_forked_child_can_run_it(saved):
    script = f"""
import os, signal, sys, numpy as np, collage
module, inputs = collage.load({str(saved)!r}), {{"x": np.ones((1, 8, 9, 9), "f")}}
before = module.run(inputs)["y"]
if os.fork() == 0:
    signal.alarm(60)
    os._exit(int(not np.array_equal(module.run(inputs)["y"], before)))
sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
"""
    done = python("-c", script)
    assert done.returncode == 0, done.stderr


def test_loading_needs_no_compiler_and_only_the_backends_in_use(lookup, tmp_path):
    lookup.save(tmp_path / "m.collage")
    script = """
import sys, collage
collage.load("m.collage").run({"ids": [1, 2, 3], "near": [0, 1, 2]})
print(sorted({"tvm", "onnx", "onnxruntime", "openvino", "networkx", "torch"} & set(sys.modules)))
"""
    done = python("-c", script, cwd=tmp_path, env={"PATH": ""})
    assert done.stdout == "[]\n", done.stderr


def test_a_loaded_module_saves_over_its_own_file(saved, tmp_path):
    path = tmp_path / "m.collage"
    path.write_bytes(saved.read_bytes())
    collage.load(path).save(path)
    assert path.read_bytes() == saved.read_bytes()
    assert list(tmp_path.iterdir()) == [path]


def rewritten(saved, path, name, change):
    with zipfile.ZipFile(saved) as old, zipfile.ZipFile(path, "w") as new:
        for member in old.namelist():
            new.writestr(member, change(old.read(member)) if member == name else old.read(member))
    return path


@pytest.mark.parametrize(
    ("member", "change", "message"),
    [
        ("weights/0", lambda data: data[:-1] + b"?", "weights/0 does not match its checksum"),
        ("programs/0/library", lambda data: data[:100], "library does not match its checksum"),
        ("manifest.json", {"format": 4}, "format 4.*Upgrade Collage"),
        ("manifest.json", {"needs": {"machine": "vax", "flags": []}}, "built for vax"),
        (
            "manifest.json",
            {"needs": {"machine": os.uname().machine, "flags": ["q"]}},
            r"lacks \(q\)",
        ),
        ("manifest.json", {"programs": []}, "manifest is incomplete"),
    ],
)
def test_a_damaged_or_foreign_module_is_refused(saved, tmp_path, member, change, message):
    edit = change if callable(change) else lambda data: json.dumps(json.loads(data) | change)
    with pytest.raises(collage.ModuleFileError, match=message):
        collage.load(rewritten(saved, tmp_path / "m.collage", member, edit))


@pytest.mark.parametrize(("size", "message"), [(0, "not a Collage module"), (5000, "cut off")])
def test_a_cut_off_module_is_refused(saved, tmp_path, size, message):
    (tmp_path / "m.collage").write_bytes(saved.read_bytes()[:size])
    with pytest.raises(collage.ModuleFileError, match=message):
        collage.load(tmp_path / "m.collage")


@pytest.mark.parametrize("backend", ["tvm-tiled", "tvm", "onnxruntime"])
def test_a_large_input_is_right_at_any_address(tmp_path, backend):
    text = "g (float[512,640] x) => (y, z, x) { y = MatMul(x, w)  z = Relu(x) }"
    model, x = parse(text, w=normal(640, 24)), normal(512, 640)
    collage.optimize(model, backends=backend, search="op", target="cpu").save(tmp_path / "m")
    module = collage.load(tmp_path / "m")
    blocks = module.contents.program.segments[0].blocks
    assert [b.any_address for b in blocks if b.number == 0] == [backend != "tvm"]
    forms = [
        np.asfortranarray(x),
        x.astype(">f4"),
        np.frombuffer(x.tobytes(), "f4").reshape(x.shape),
    ]
    for offset in (1, 4, 16, 36):
        forms.append(np.ndarray(x.shape, x.dtype, bytearray(x.nbytes + offset), offset))
        forms[-1][...] = x
    for form in forms:
        got = module.run({"x": form})
        assert_same(got, expected(model, {"x": x}))
        assert not np.shares_memory(got["x"], form)
        module.run({"x": 0 * x})
