"""No order of load, run and fork hangs or crashes. `forking.py` gives each child a time limit."""

import importlib.util
import shutil

import numpy as np
import pytest
from models import assert_same, expected, normal, parse, python
from places import SUPPORT

import collage
from collage.backends import registry

PROGRAM = SUPPORT / "forking.py"
BACKENDS = ["tvm-tiled", "onednn", "mkl", "onnxruntime", "openvino"]
SLOW = [pytest.param(name, marks=pytest.mark.slow) for name in BACKENDS[2:]]


def product():
    """Large enough that every library uses its threads."""
    text = "g (float[96,256] x) => (float[96,256] y) { m = MatMul(x, w)  y = Sin(m) }"
    return parse(text, w=normal(256, 256) / 16), {"x": normal(96, 256)}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, (model, inputs) = tmp_path_factory.mktemp("forks"), product()
    np.save(folder / "x.npy", inputs["x"])
    np.save(folder / "y.npy", expected(model, inputs)["y"])
    return folder


def module_on(backend, folder):
    if not (path := folder / f"{backend}.collage").exists():
        try:
            registry.BUILT_IN[backend].load().probe()
        except collage.UnavailableError as error:
            pytest.skip(str(error))
        pin = {"m": backend, "y": "tvm"}
        collage.optimize(product()[0], backends=backend, pin=pin, search="op", target="cpu").save(
            path
        )
    return path


def forks(backend, folder, stages):
    done = python(PROGRAM, module_on(backend, folder), *stages.split(), cwd=folder)
    assert (done.returncode, done.stdout) == (0, "done\n"), done.stderr


@pytest.mark.parametrize("backend", [*BACKENDS[:2], *SLOW])
def test_a_fork_at_any_stage_of_a_modules_life(folder, backend):
    forks(backend, folder, "openmp load run running loading drop")


def test_a_fork_while_another_thread_first_imports_the_runtime(folder):
    forks("tvm-tiled", folder, "importing")


@pytest.mark.slow
@pytest.mark.parametrize("backend", BACKENDS[:2])
def test_a_child_may_first_import_collage_after_its_parent_ran_pytorch(folder, backend):
    if not importlib.util.find_spec("torch"):
        pytest.skip("PyTorch is not installed")
    forks(backend, folder, "pytorch")


def test_a_child_uses_its_parents_weights_and_needs_no_file(folder, tmp_path):
    shutil.copy(module_on("tvm-tiled", folder), tmp_path / "m.collage")
    script = f"""
import os, sys, numpy as np, collage
module, x = collage.load("m.collage"), np.load({str(folder / "x.npy")!r})
place = module.loaded()[0].weights[0].data_ptr()
open("m.collage", "wb").close()
if os.fork() == 0:
    np.save("y.npy", module.run({{"x": x}})["y"])
    os._exit(module.loaded()[0].weights[0].data_ptr() != place)
sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
"""
    done = python("-c", script, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert_same({"y": np.load(tmp_path / "y.npy")}, {"y": np.load(folder / "y.npy")})
