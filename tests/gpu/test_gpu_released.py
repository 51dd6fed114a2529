"""GPU modules that earlier releases saved, over the stand-ins."""

import json
import platform
from pathlib import Path

import numpy as np
import pytest

import collage

ort = pytest.importorskip("onnxruntime")
pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="they hold x86-64 code")
FILES = Path(__file__).parents[1] / "released" / "files"
BATCHES = {"cuda-fixed": [2], "cuda-ranges": [1, 8, 3], "format2/cuda-ranges": [1, 8, 3]}
each = pytest.mark.parametrize(("name", "batches"), BATCHES.items())


def check(module, batches):
    """With new values every time, so that a stale answer shows."""
    session, rng = ort.InferenceSession(FILES / "cuda.onnx"), np.random.default_rng(0)
    for batch in batches:
        inputs = {"x0": rng.standard_normal((batch, 4, 9, 10), np.float32)}
        (result,) = module.run(inputs).values()
        np.testing.assert_allclose(result, session.run(None, inputs)[0], atol=1e-5)


@each
@pytest.mark.standins
def test_it_gives_the_right_answers_and_again_once_saved(name, batches, tmp_path):
    module = collage.load(FILES / f"{name}.collage")
    module.save(tmp_path / "again.collage")
    for loaded in (module, collage.load(tmp_path / "again.collage")):
        check(loaded, batches * 3)  # launched, recorded and replayed
        assert (loaded.target, loaded.stats["fallback_calls"]) == ("cuda", 0)


@each
@pytest.mark.standins
def test_benchmark_profiles_each_group(name, batches):
    from gpu_support import python

    path = FILES / f"{name}.collage"
    done = python("-m", "collage", "benchmark", path, "--profile", "--rounds", 1, "--json")
    assert done.returncode == 0, done.stderr
    steps = json.loads(done.stdout)["profile"]["steps"]
    backends = {step["backend"] for step in steps if step["kind"] == "group"}
    assert backends == {"cudnn", "cublas", "tensorrt", "tvm"}


@each
@pytest.mark.skipif(Path("/dev/nvidiactl").exists(), reason="this machine has a GPU")
def test_an_engine_serves_it_where_it_cannot_run(name, batches):
    with pytest.warns(UserWarning, match="cannot run here"):
        check(collage.load(FILES / f"{name}.collage", fallback=True), batches)
