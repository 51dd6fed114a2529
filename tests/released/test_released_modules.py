"""Modules that earlier releases saved still open, and do all that they did."""

import functools
import json
import multiprocessing
import platform
import subprocess
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import decoders
import numpy as np
import onnx
import pytest
from models import assert_same, expected, ort, python
from released_calls import CALLS, FILES, LIBRARIES, OUTSIDE, floats

import collage
from collage.runtime import host
from collage.tools.cli import main

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="they hold x86-64 code")
each = pytest.mark.parametrize("name", CALLS)


@functools.cache
def stored(name):
    """The module's path, or a skip if this machine lacks one of its libraries."""
    if needed := LIBRARIES.get(Path(name).name):
        try:
            collage.optimize(FILES / "mkl.onnx", backends=needed, dry_run=True)
        except collage.UnavailableError as error:
            pytest.skip(str(error))
    return FILES / f"{name}.collage"


def source(name):
    return FILES / f"{Path(name).name}.onnx"


def stored_report(name):
    with zipfile.ZipFile(stored(name)) as file:
        return json.loads(file.read("report.json"))


@functools.cache
def answers(name):
    return [(inputs, expected(source(name), inputs)) for inputs in CALLS[name]]


def flat(outputs):
    """With each tensor of a sequence as an output of its own."""
    lists = {name: v if isinstance(v, list) else [v] for name, v in outputs.items()}
    return {f"{name}/{n}": item for name, items in lists.items() for n, item in enumerate(items)}


def check(module, name):
    """All the calls come first, so that one that changes an earlier result shows."""
    results = [module.run(inputs) for inputs in CALLS[name]]
    for outputs, (_, wanted) in zip(results, answers(name), strict=True):
        assert_same(flat(outputs), flat(wanted))
    assert module.stats["fallback_calls"] == 0


@pytest.fixture
def command(capsys):
    def run(*arguments):
        assert main(["--debug", *map(str, arguments)]) == 0
        return capsys.readouterr().out

    return run


@each
def test_it_gives_the_right_answers_and_again_once_saved(name, tmp_path):
    module = collage.load(stored(name), threads=1)
    check(module, name)
    assert module.stats["calls"] == len(CALLS[name])
    module.save(tmp_path / "again.collage")
    again = collage.load(tmp_path / "again.collage", threads=2)
    check(again, name)
    assert (again.inputs, again.outputs) == (module.inputs, module.outputs)
    assert again.report == module.report == stored_report(name)


@pytest.mark.parametrize("name", OUTSIDE)
def test_a_call_outside_its_sizes_runs_the_original_graph(name):
    module, (inputs,) = collage.load(stored(name), threads=1), OUTSIDE[name]
    with pytest.warns(UserWarning, match="original graph"):
        assert_same(module.run(inputs), expected(source(name), inputs))
    assert module.stats == {"calls": 1, "fallback_calls": 1, "guarded_calls": 0}


@pytest.mark.parametrize("name", ["stream", "merged"])
def test_a_decoder_streams(name):
    module, model = collage.load(stored(f"format2/{name}")), onnx.load(source(name))
    for last in (False, True):
        stream, talk = module.stream(last), decoders.Conversation(model)
        for count in (7, 1, 20, 1):
            step = talk.step(count)
            logits = talk.follow(expected(model, talk.call(step)))["logits"]
            assert_same(stream.run(step), {"logits": logits[:, -1:] if last else logits})
        assert_same(stream.state, talk.past)


def test_it_keeps_to_its_budget():
    module, inputs = collage.load(stored("format2/budget")), {"x": floats(64, 128)}
    got, want = module.run(inputs)["y"], expected(source("budget"), inputs)["y"]
    assert 1e-4 < np.linalg.norm(got - want) / np.linalg.norm(want) < 0.05


def test_a_lesser_cpu_gets_its_own_level(monkeypatch):
    flags = host.flags() - {"avx2"}
    monkeypatch.setattr(host, "flags", lambda: flags)
    check(collage.load(stored("format2/levels")), "format2/levels")


def test_it_is_installed_under_a_session_of_its_model():
    with collage.install(stored("format2/fixed")):
        session, ((inputs, wanted),) = ort.InferenceSession(source("fixed")), answers("fixed")
    assert_same({"y": session.run(None, inputs)[0]}, wanted)
    assert session.module.stats["calls"] == 1


@pytest.mark.slow
def test_it_becomes_a_c_library(command, tmp_path):
    command("bundle", stored("format2/merged"), "--c", "-o", tmp_path)
    subprocess.run(["make", "example"], cwd=tmp_path, check=True)


def test_it_describes_itself_and_refuses_bad_inputs():
    module = collage.load(stored("ranges"), threads=1)
    assert (module.threads, module.target) == (1, "cpu")
    assert module.ranges == {"batch": (1, 3), "length": (1, 20)}
    specs = [(spec.name, spec.shape, spec.dtype) for spec in (*module.inputs, module.outputs[1])]
    assert specs == [("ids", ("batch", "length"), "int64"), ("shape", (2,), "int64")]
    assert "tvm-tiled" in repr(module) and "tvm-tiled" in module._repr_html_()
    for inputs in ({}, {"ids": np.array([[10]])}, {"ids": floats(1, 2)}):
        with pytest.raises(collage.InputError, match="ids"):
            module.run(inputs)
    check(module, "ranges")


def test_a_c_kernels_status_is_an_error():
    with pytest.raises(collage.InputError, match="status 1"):
        collage.load(stored("c-kernel")).run({"x": floats(5, 8) + 1e7})


def test_no_output_shares_memory_with_an_input_or_a_weight():
    module, inputs = collage.load(stored("borrowed")), {"x": floats(2, 4)}
    for output in module.run(inputs).values():
        output[...] = 0
    np.testing.assert_array_equal(inputs["x"], floats(2, 4))
    check(module, "borrowed")


def test_a_large_input_may_be_unaligned_strided_or_read_only():
    module, ((inputs, wanted),) = collage.load(stored("in-place")), answers("in-place")
    x = inputs["x"]
    shifted = np.append(np.float32(0), x)[1:].reshape(x.shape)
    for given in (shifted, np.asfortranarray(x), np.broadcast_to(x, x.shape)):
        assert_same(module.run({"x": given}), wanted)


def test_it_calls_the_packed_function_of_a_relax_module():
    import tvm
    import tvm_ffi

    tvm.register_global_func("released.negate", lambda x, out: out.copyfrom(-x.numpy()))
    try:
        (result,) = collage.load(stored("packed-call")).run({"x": floats(4)}).values()
    finally:
        tvm_ffi.remove_global_func("released.negate")
    np.testing.assert_allclose(result, np.exp(-floats(4)), rtol=1e-5)


def test_it_serves_as_an_inference_session():
    session, ((inputs, wanted),) = collage.InferenceSession(stored("fixed")), answers("fixed")
    assert_same({"y": session.run(None, inputs)[0]}, wanted)
    assert [(port.name, port.shape) for port in session.get_inputs()] == [("x", ["n", 8, 6, 6])]
    assert session.get_modelmeta().custom_metadata_map == {"author": "a user"}
    assert session.module.stats["calls"] == 1


@each
def test_it_has_its_ir_and_its_executable(name):
    from tvm import relax

    module = collage.load(stored(name), threads=1)
    script = module.ir.script()
    assert all(f'"collage.backend": "{g["backend"]}"' in script for g in module.report["groups"])
    assert isinstance(module.executable, relax.VMExecutable)
    assert "@main" in module.executable.as_text()


@pytest.mark.parametrize("name", [name for name in CALLS if "/" not in name or "engines" in name])
def test_threads_share_it_and_it_works_after_a_fork(name):
    module, _ = collage.load(stored(name), threads=2), answers(name)
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(check, [module] * 6, [name] * 6))
    child = multiprocessing.get_context("fork").Process(target=check, args=(module, name))
    child.start()
    child.join(120)
    child.kill()
    assert child.exitcode == 0
    check(module, name)


@each
def test_inspect_shows_it(name, command, tmp_path):
    report = stored_report(name)
    assert json.loads(command("inspect", stored(name), "--json")) == report
    command("inspect", stored(name), "--html", tmp_path / "page.html")
    for text in (command("inspect", stored(name)), (tmp_path / "page.html").read_text()):
        assert all(group["backend"] in text for group in report["groups"])


@pytest.mark.parametrize("name", ["fixed", "ranges", "onednn", "onnxruntime", "format2/found-size"])
def test_benchmark_profiles_each_group(name, command, tmp_path):
    flags = ["--threads", 1, "--rounds", 1, "--trace", tmp_path / "trace.json", "--json"]
    result = json.loads(command("benchmark", stored(name), "--profile", *flags))
    steps = [step for step in result["profile"]["steps"] if step["kind"] == "group"]
    assert [step["nodes"] for step in steps] == [g["nodes"] for g in stored_report(name)["groups"]]
    assert result["latency_ms"]["p50"] > 0 and result["profile"]["ms"] > 0
    assert json.loads((tmp_path / "trace.json").read_text())["traceEvents"]


@pytest.mark.parametrize(("rows", "backend"), [(99, "tvm"), (100, "onnxruntime")])
@pytest.mark.parametrize("name", ["placements", "format2/placements"])
def test_each_of_several_placements_serves_its_own_sizes(name, rows, backend, command, tmp_path):
    np.savez(tmp_path / "x.npz", x=floats(rows, 16))
    flags = ["--threads", 1, "--rounds", 1, "--inputs", tmp_path / "x.npz", "--json"]
    result = json.loads(command("benchmark", stored(name), "--profile", *flags))
    assert [step["backend"] for step in result["profile"]["steps"]] == [backend]


def test_run_writes_its_outputs(command, tmp_path):
    inputs, wanted = answers("ranges")[1]
    np.savez(tmp_path / "x.npz", **inputs)
    command("run", stored("ranges"), "--inputs", tmp_path / "x.npz", "-o", tmp_path / "y.npz")
    assert_same(dict(np.load(tmp_path / "y.npz")), wanted)


SERVE = """
import sys, collage, numpy
assert collage.__file__.startswith(sys.argv[1])
for name in sys.argv[2:]:
    outputs = collage.load(name + ".collage").run(dict(numpy.load(name + ".in.npz")))
    numpy.savez(name + ".out.npz", **outputs)
assert "tvm" not in sys.modules
"""


def test_a_bundle_runs_it(command, tmp_path):
    names = ["fixed", "ranges", "found-size", "c-kernel"]
    for name in names:
        command("bundle", stored(name), "-o", tmp_path)
        np.savez(tmp_path / f"{name}.in.npz", **CALLS[name][0])
    done = python("-c", SERVE, tmp_path, *names, cwd=tmp_path, env={"CXX": "none"})
    assert done.returncode == 0, done.stderr
    for name in names:
        assert_same(dict(np.load(tmp_path / f"{name}.out.npz")), answers(name)[0][1])
    assert "onnxruntime" in (tmp_path / "requirements.txt").read_text()


def test_a_module_from_the_cache_of_torch_compile_opens():
    (path,) = (FILES / "cache" / "torch-v1").iterdir()
    (result,) = collage.load(path).run({"input0": floats(3)}).values()
    np.testing.assert_allclose(result, floats(3) * 2 + 1, rtol=1e-6)
