"""The command line: with no GPU, and from end to end over the stand-ins."""

import json
import os

import numpy as np
import pytest

pytest.importorskip("onnxruntime")

from gpu_support import python

from collage.errors import UnavailableError
from collage.runtime.cuda import api as cuda_api
from scripts.gpu.cases import Sketch, mixed


@pytest.fixture
def no_gpu(tmp_path):
    try:
        cuda_api.gpu()
    except UnavailableError:
        return os.environ | {"XDG_CACHE_HOME": str(tmp_path / "cache")}
    pytest.skip("this machine has a GPU")


@pytest.fixture
def collage(tmp_path):
    def run(line, env, status=0):
        done = python("-m", "collage", *line.split(), env=env, cwd=tmp_path)
        assert done.returncode == status, done.stdout + done.stderr
        return done

    return run


def save(folder, draw):
    draw(sketch := Sketch())
    (folder / "m.onnx").write_bytes(sketch.model().SerializeToString())


def awkward(s):
    x = s.op("Relu", s.op("Conv", s.x(1, 4, 6, 7), s.w(8, 4, 3, 3), name="conv"), name="relu")
    x = s.op("Cast", s.op("Softsign", x, name="softsign"), to=11, name="widen")
    s.op("Neg", x, name="double")


def test_with_no_gpu_it_exits_and_writes_nothing(collage, no_gpu, tmp_path):
    done = collage("optimize workload:resnet50 --backends cudnn,tensorrt", no_gpu, 2)
    assert "NVIDIA driver" in done.stderr and "Traceback" not in done.stderr
    assert not done.stdout and not list(tmp_path.iterdir())


def test_a_dry_run_needs_no_gpu(collage, no_gpu, tmp_path):
    save(tmp_path, awkward)
    done = collage("optimize m.onnx --backends cudnn,tensorrt --dry-run --list", no_gpu)
    lines = [" ".join(line.split()) for line in done.stdout.splitlines()]
    assert "cudnn conv_relu 2 conv, relu" in lines
    assert "tensorrt region (unconfirmed) 1 conv, relu, softsign" in lines
    assert "Left to untuned TVM widen, double" in lines
    assert [path.name for path in tmp_path.iterdir()] == ["m.onnx"]


@pytest.mark.slow
def test_with_no_gpu_the_default_is_the_cpu_which_is_fp32_only(collage, no_gpu, tmp_path):
    save(tmp_path, awkward)
    done = collage("optimize m.onnx --dry-run --report r.json", no_gpu)
    assert json.loads((tmp_path / "r.json").read_text())["target"] == "cpu" and not done.stderr
    assert "--target cuda" in collage("optimize m.onnx --precision fp16", no_gpu, 2).stderr


@pytest.mark.parametrize(
    ("setting", "message"),
    [("STANDIN_NO_DEVICE", "sees no GPU device"), ("STANDIN_OLD_DRIVER", "for CUDA 12.4")],
)
def test_it_names_what_is_missing(collage, standins, setting, message):
    done = collage("optimize workload:bert --backends cublas", standins | {setting: "1"}, 2)
    assert message in done.stderr


@pytest.mark.slow
def test_backends_tells_a_missing_library_from_a_missing_gpu(collage, standins):
    env = standins | {"STANDIN_TENSORRT_VERSION": "8.6"}
    rows = {row["name"]: row for row in json.loads(collage("backends --json", env).stdout)}
    assert rows["cudnn"]["usable"] and rows["cublas"]["usable"] and not rows["tvm"]["unusable_on"]
    assert rows["tensorrt"]["reason"].endswith("too old. Run: pip install 'collage[tensorrt]'")


@pytest.mark.slow
def test_optimize_run_and_benchmark(collage, standins, tmp_path):
    save(tmp_path, mixed)
    log = tmp_path / "builds"
    env = standins | {"STANDIN_TENSORRT_LOG": str(log)}
    pins = " ".join(f"{name}/*={name}" for name in ("cudnn", "cublas", "tensorrt", "tvm"))
    line = f"optimize m.onnx --search op --pin {pins} --report r.json --cache-dir cache"
    assert "cuda, Stand-in GPU, fp32" in collage(line, env).stdout
    report = json.loads((tmp_path / "r.json").read_text())
    assert {g["backend"] for g in report["groups"]} == {"cudnn", "cublas", "tensorrt", "tvm"}
    assert not [row for row in report["rejected"] if "variant" in row]
    tried = {c["variant"] for g in report["groups"] for c in (g, *g["alternatives"])}
    assert {"algorithm 0", "algorithm 1", "channels_last float32 plain"} <= tried
    assert not [name for name in tried if "tensor_core" in name or "converting" in name]
    assert report["speedup"]["over"] == "tensorrt"

    builds = log.read_text()
    collage(f"{line} --no-race", env)  # the race builds the rival's engine, as its users would
    assert json.loads((tmp_path / "r.json").read_text())["measured"] == 0
    np.savez(tmp_path / "x.npz", x0=np.random.default_rng(0).random((2, 4, 9, 10), np.float32))
    code = "import sys, collage.tools.cli as c; c.main(sys.argv[1:]); print('tvm' in sys.modules)"
    run = ["-c", code, "run", "m.collage", "--inputs", "x.npz", "-o"]
    assert python(*run, "y.npz", env=env, cwd=tmp_path).stdout.endswith("False\n")
    assert log.read_text() == builds  # the engine came from the cache, and then from the file

    newer = python(*run, "z.npz", env=env | {"STANDIN_TENSORRT_VERSION": "11.9"}, cwd=tmp_path)
    assert "building it again" in newer.stderr and log.read_text() != builds
    np.testing.assert_equal(*(dict(np.load(tmp_path / name)) for name in ("y.npz", "z.npz")))

    result = json.loads(
        collage("benchmark m.collage --against m.onnx --rounds 1 --json", env).stdout
    )
    assert result["peers"]["tensorrt"]["relative_error"] < 1e-5
    assert result["peers"]["tensorrt"]["settings"] == "fp32, auxiliary streams, CUDA graph"
    assert "torch" in result["left_out"]
    assert "no CUDA provider" in result["left_out"]["onnxruntime"]


@pytest.mark.slow
def test_tensorrt_is_asked_what_it_supports_and_keeps_its_timings(collage, standins, tmp_path):
    save(tmp_path, lambda s: s.op("Exp", s.op("Softsign", s.op("Tanh", s.x(3, 5)), name="odd")))
    log = tmp_path / "builds"
    line = "optimize m.onnx --backends tensorrt --search op --report r.json --cache-dir cache"
    collage(line, standins | {"STANDIN_TENSORRT_LOG": str(log)})
    report = json.loads((tmp_path / "r.json").read_text())
    assert [g["backend"] for g in report["groups"]] == ["tensorrt", "tvm", "tensorrt"]
    assert "No importer registered for op: Softsign" in report["rejected"][0]["reason"]
    assert log.read_text().splitlines() == ["0 Tanh", "1 Exp"]


@pytest.mark.slow
def test_running_out_of_memory_rejects_the_candidate_for_this_run(collage, standins, tmp_path):
    save(tmp_path, lambda s: s.op("MatMul", s.x(3, 4), s.w(4, 5)))
    line = "optimize m.onnx --backends cublas --search op --report r.json --cache-dir cache"
    collage(line, standins | {"STANDIN_LARGEST_ALLOCATION": "4000"})
    report = json.loads((tmp_path / "r.json").read_text())
    (rejected,) = report["rejected"]
    assert rejected["variant"] == "algorithm 0" and "out of memory" in rejected["reason"]
    assert report["groups"][0]["variant"] == "algorithm 1"
    collage(line, standins)
    assert not json.loads((tmp_path / "r.json").read_text())["rejected"]


@pytest.mark.slow
def test_tuned_kernels_are_measured_on_the_gpu(collage, standins, tmp_path):
    save(tmp_path, lambda s: s.op("Relu", s.op("MatMul", s.x(16, 32), s.w(32, 16))))
    collage("optimize m.onnx --backends tvm-tuned --tune-trials 4 --report r.json", standins)
    report = json.loads((tmp_path / "r.json").read_text())
    (group,) = report["groups"]
    assert report["environment"]["target"] == "cuda"
    measured = (group, *group["alternatives"])  # which of them wins is down to the clock
    assert {c["variant"] for c in measured if c["backend"] == "tvm-tuned"} - {"untuned", ""}
