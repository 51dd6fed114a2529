"""Calls outside a module's sizes, the drop-in session, other CPUs, and bundles."""

import importlib.metadata
import json
import os
import platform
import shutil
import subprocess
import sys
import warnings
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest
from models import assert_same, expected, normal, ort, parse, python

import collage
from collage.tools.cli import main


def model():
    text = """g (int64[batch,length] ids, float[batch,length,1] gain)
        => (float[batch,length,8] y, float[batch,length,8] e) {
        e = Gather(table, ids)  m = MatMul(e, w)  y = Mul(m, gain) }"""
    proto = parse(text, table=normal(20, 8), w=normal(8, 8))
    proto.producer_name, proto.doc_string, proto.model_version = "a test", "</about>", 3
    onnx.helper.set_model_props(proto, {"vocabulary": "20 words"})
    return proto


def call(batch, length):
    ids = np.random.default_rng(length).integers(20, size=(batch, length))
    return {"ids": ids, "gain": normal(batch, length, 1)}


def build(folder, name, **options):
    collage.optimize(model(), backends="tvm-tiled", search="op", **options).save(folder / name)
    return folder / name


@pytest.fixture(scope="module")
def ranged(tmp_path_factory):
    level = "x86-64-v2" if platform.machine() == "x86_64" else None
    dims = {"batch": 2, "length": "1..9"}
    return build(tmp_path_factory.mktemp("ranged"), "m.collage", dims=dims, cpu=level)


@pytest.fixture(scope="module")
def fixed(tmp_path_factory):
    return build(tmp_path_factory.mktemp("fixed"), "one.collage", dims={"batch": 2, "length": 5})


@pytest.fixture(params=["ranged", "fixed"])
def either(request):
    return request.getfixturevalue(request.param)


def test_outside_its_sizes_an_engine_runs_the_original_with_one_warning(either):
    module, calls = collage.load(either), [call(2, 5), call(2, 30), call(3, 5), call(2, 5)]
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        for inputs in calls:
            assert_same(module.run(inputs), expected(model(), inputs))
    assert ["ONNX Runtime runs such calls" in str(warning.message) for warning in seen] == [True]
    assert module.stats == {"calls": 4, "fallback_calls": 2, "guarded_calls": 0}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"gain": normal(2, 30, 2)}, r"the model takes \[batch,length,1\]"),
        ({"gain": normal(2, 30)}, r"has shape \[2,30\]"),
        ({"gain": np.ones((2, 30, 1))}, "float64"),
        ({"ids": np.full((2, 30), 20)}, "table of 20 entries"),
    ],
)
def test_what_the_model_itself_cannot_take_is_still_an_error(either, change, message):
    module = collage.load(either)
    with pytest.raises(collage.InputError, match=message):
        module.run(call(2, 30) | change)
    assert module.stats == {"calls": 0, "fallback_calls": 0, "guarded_calls": 0}


def test_without_onnx_runtime_openvino_stands_by_and_without_both_the_range_is_given(
    ranged, monkeypatch
):
    pytest.importorskip("openvino")
    want = expected(model(), call(2, 30))
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.warns(UserWarning, match="OpenVINO"):
        assert_same(collage.load(ranged).run(call(2, 30)), want)
    monkeypatch.setitem(sys.modules, "openvino", None)
    with pytest.raises(
        collage.RangeError, match=r"length=30, but the module is for 1\.\.9.*pip install"
    ):
        collage.load(ranged).run(call(2, 30))


def test_the_session_answers_as_onnx_runtimes_does(either):
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    ours = collage.InferenceSession(str(either), options, providers=["CPUExecutionProvider"])
    theirs = ort.InferenceSession(model().SerializeToString(), options, ["CPUExecutionProvider"])
    assert ours.module.threads == 1
    assert ours.get_providers() == theirs.get_providers()
    for side in ("get_inputs", "get_outputs"):
        mine, its = (
            [(v.name, v.type, v.shape) for v in getattr(s, side)()] for s in (ours, theirs)
        )
        assert mine == its
    for key, value in vars(ours.get_modelmeta()).items():
        assert value == getattr(theirs.get_modelmeta(), key)
    feed = {name: value.tolist() for name, value in call(2, 5).items()}
    for names in (None, [], ["e"], ["e", "y"]):
        got, want = (dict(enumerate(session.run(names, feed))) for session in (ours, theirs))
        assert_same(got, want)
    with pytest.raises(collage.InputError, match="'z' is not an output"):
        ours.run(["z"], feed)


def test_where_its_kernels_cannot_run_an_engine_can_be_asked_to(fixed, tmp_path):
    with zipfile.ZipFile(fixed) as source, zipfile.ZipFile(tmp_path / "m", "w") as copy:
        for name in source.namelist():
            data = source.read(name)
            if name == "manifest.json":
                manifest = json.loads(data)
                manifest["needs"]["flags"].append("avx4096")
                data = json.dumps(manifest)
            copy.writestr(name, data)
    with pytest.raises(collage.ModuleFileError, match=r"avx4096.*fallback=True"):
        collage.load(tmp_path / "m")
    with pytest.warns(UserWarning, match="avx4096"):
        module = collage.load(tmp_path / "m", fallback=True)
    assert_same(module.run(call(2, 5)), expected(model(), call(2, 5)))
    assert module.stats == {"calls": 1, "fallback_calls": 1, "guarded_calls": 0}
    assert collage.load(fixed, fallback=True).run(call(2, 5)) and module.target == "cpu"


SERVE = """
import numpy, collage
(y, e) = collage.InferenceSession("bundle/m.collage").run(None, dict(numpy.load("x.npz")))
numpy.savez("y.npz", y=y, e=e)
try:
    collage.load("bundle/one.collage")
except collage.ModuleFileError as error:
    print(error)
"""


@pytest.fixture
def deployed(ranged, fixed, tmp_path):
    """A command for a Python that has a bundle and its requirements, and nothing else."""
    for module in (fixed, ranged):
        assert main(["bundle", str(module), "-o", str(tmp_path / "bundle")]) == 0
    lines = (tmp_path / "bundle" / "requirements.txt").read_text().splitlines()[1:]
    assert lines == ["apache-tvm-ffi==0.1.14.post1", "numpy>=2.1"]
    (site := tmp_path / "site").mkdir()
    for package in map(
        importlib.metadata.distribution, ("apache-tvm-ffi", "numpy", "typing_extensions")
    ):
        for top in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
            (site / top).symlink_to(package.locate_file(top))
    np.savez(tmp_path / "x.npz", **call(2, 7))

    def run(*emulator):
        settings = {"PYTHONPATH": os.pathsep.join(["bundle", "site"])}
        command = [*emulator, Path(sys.executable).resolve(), "-S", "-c", SERVE]
        done = subprocess.run(command, cwd=tmp_path, env=settings, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        assert_same(dict(np.load(tmp_path / "y.npz")), expected(model(), call(2, 7)))
        return done.stdout

    return run


def test_a_bundle_runs_with_only_its_requirements(deployed, tmp_path):
    assert deployed() == ""
    assert "Apache License" in (tmp_path / "bundle/collage/runtime/lib/LICENSE").read_text()


def test_a_module_for_a_lower_level_runs_on_a_cpu_with_no_avx(deployed, fixed):
    emulator = shutil.which("qemu-x86_64")
    if not emulator or "avx" not in collage.load(fixed).contents.needs["flags"]:
        pytest.skip("it needs qemu-user, on a CPU with AVX")
    assert "need instructions that this CPU lacks (avx" in deployed(emulator, "-cpu", "Nehalem")


def test_a_bundle_overwrites_nothing_that_is_not_its_own(fixed, tmp_path):
    (tmp_path / "requirements.txt").write_text("flask")
    done = python("-m", "collage", "bundle", fixed, "-o", tmp_path)
    assert (done.returncode, "Name a new folder" in done.stderr) == (2, True)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["flask"]
