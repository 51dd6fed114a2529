"""The GPU check fails on each kind of fault, names it, and goes on with the rest."""

import json
import os
from contextlib import nullcontext

import pytest

pytest.importorskip("onnxruntime")

from gpu_support import python

from collage.errors import DeviceError
from collage.runtime.externals import cudnn_graph
from scripts.gpu import stages
from scripts.gpu import verify as gpu_verify
from scripts.gpu.results import Results

CHECK = ("-m", "scripts.gpu.check")
ACTIVATIONS = "cudnn-activations-tf32"


@pytest.fixture
def check(standins, tmp_path):
    """Gives the rows that the run wrote, by status."""

    def run(line, status, **env):
        results = tmp_path / "gpu-results" / "results.jsonl"
        results.unlink(missing_ok=True)
        done = python(*CHECK, *line.split(), env=standins | env, cwd=tmp_path)
        assert done.returncode == status, done.stdout + done.stderr
        rows = {name: [] for name in ("ok", "declined", "skipped", "FAILED", "UNFINISHED")}
        for row in map(json.loads, results.read_text().splitlines()):
            rows[row["status"]].append(text := f"{row['subject']}: {row['details']}")
            assert text in done.stdout
        return rows

    return run


def planted(**faults):
    return {"STANDIN_CUDNN_FAULTS": json.dumps(faults)}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("wrong", "wrong values"),
        ("crash", "crashed: Aborted"),
        ("sticky", "illegal memory access"),
        ("error", "cuDNN failed while planning: CUDNN_STATUS_INTERNAL_ERROR"),
    ],
)
def test_a_fault_fails_its_pattern_and_no_other(check, fault, cause):
    """Even in a case that the library is allowed to decline, as it does one pattern here."""
    faults = planted(SIGMOID_FWD=fault, GELU_FWD="unsupported")
    rows = check(f"patterns --cases {ACTIVATIONS}", 1, **faults)
    assert len(rows["FAILED"]) == 2  # its two layouts
    for row in rows["FAILED"]:
        assert row.startswith(f"{ACTIVATIONS}: conv_add_sigmoid") and cause in row
    assert {row.split()[1] for row in rows["declined"]} == {"conv_add_gelu"}
    others = {"conv_add", *(f"conv_add_{x}" for x in ("tanh", "leaky_relu", "clip", "swish"))}
    assert {row.split()[1] for row in rows["ok"]} == others


@pytest.mark.slow
@pytest.mark.parametrize(("missing", "other"), [("cudnn", "cublas"), ("cublas", "cudnn")])
def test_a_missing_library_fails_its_patterns(check, standins, tmp_path, missing, other):
    (tmp_path / "sitecustomize.py").write_text(
        "import ctypes\n"
        "load = ctypes.CDLL.__init__\n"
        "ctypes.CDLL.__init__ = lambda dll, name, *rest, **settings: "
        f"load(dll, name and name.replace('lib{missing}', 'absent'), *rest, **settings)\n"
    )
    path = os.pathsep.join([str(tmp_path), standins["PYTHONPATH"]])
    rows = check("patterns --cases cu*-[lp]*-fp32", 1, PYTHONPATH=path)
    assert {row.split("-")[0] for row in rows["FAILED"]} == {missing}
    assert {row.split("-")[0] for row in rows["ok"]} == {other}
    assert {"pool", "matmul_add"} & {row.split()[1] for row in rows["FAILED"]}
    assert all("pip install" in row for row in rows["FAILED"])


@pytest.mark.slow
def test_a_required_pattern_may_not_be_declined_and_only_it_is_repeated(check):
    line = "patterns --cases cudnn-[tl]*-fp32 --resume"
    rows = check(line, 1, **planted(CONV_DGRAD="unsupported"))
    assert rows["FAILED"] and all("declined every variant" in row for row in rows["FAILED"])
    rows = check(line, 0)
    assert [row for row in rows["ok"] if "transposed" not in row] == [
        "cudnn-layers-fp32: passed in an earlier run"
    ]


def test_a_stage_that_runs_out_of_time_does_not_pass(check):
    rows = check("patterns ranges --minutes 0.0001", 1)
    assert [row.split(":")[0] for row in rows["UNFINISHED"]] == ["patterns", "ranges"]


def test_the_table_has_the_first_ten_minutes_and_spare_time_passes_on(tmp_path, monkeypatch):
    given = []
    monkeypatch.setattr(Results, "stage", lambda _, *limit: given.append(limit) or nullcontext())
    for name in stages.STAGES:
        monkeypatch.setattr(stages.Check, name, lambda _: None)
    monkeypatch.setattr(stages.cuda_api, "gpu", lambda: "a card")
    settings = stages.Settings([], [], [], None, "fp16", 1, None)
    stages.Check(settings, Results(tmp_path, False, "")).run(list(stages.STAGES), None)
    ends = {name: round(seconds / 60) for name, seconds in given}
    assert list(ends)[:3] == ["libraries", "optimize", "benchmark"]
    assert (ends["benchmark"], max(ends.values())) == (10, 22)


@pytest.mark.slow
def test_a_crash_that_the_optimizer_survives_still_fails(check, tmp_path):
    from scripts.gpu.cases import Sketch

    (s := Sketch()).op("Tanh", s.op("Conv", s.x(1, 4, 3, 5), s.w(8, 4, 1, 1)))
    (tmp_path / "m.onnx").write_bytes(s.model().SerializeToString())
    cache = {"XDG_CACHE_HOME": str(tmp_path / "cache")}
    rows = check(
        "optimize --models m.onnx --backends cudnn", 1, **planted(TANH_FWD="crash"), **cache
    )
    (failure,), (module,) = rows["FAILED"], rows["ok"]
    assert failure.startswith("m.onnx: cudnn conv_tanh") and "planning crashed" in failure
    assert module.startswith("m.onnx: 1 cudnn, 1 tvm")


@pytest.mark.slow
def test_with_no_fault_it_passes_and_prints_the_table(check, tmp_path):
    rows = check("--cases cublas-batched*fp32 --models --rounds 1", 0)
    subjects = {row.split(": ")[0] for row in rows["ok"]}
    assert subjects >= {"cudnn", "nvcc", "mixed with tensorrt", "ranged", "mixed.onnx"}
    assert subjects >= {"tensorrt with bf16 edges", "ranged tensorrt with fp16 edges"}
    assert subjects >= {"host arrays", "pooled outputs", "a caller's stream and outputs", "threads"}
    (row,) = (tmp_path / "gpu-results" / "table.md").read_text().splitlines()[2:]
    model, device, precision, own, tensorrt, *_, groups = row.strip("| ").split(" | ")
    assert (model, device, precision) == ("mixed.onnx", "Stand-in GPU", "fp16")
    assert "1 cublas" in groups
    assert float(own) > 0 and float(tensorrt) > 0


@pytest.mark.slow
def test_it_says_where_a_library_loses_a_nan(check, tmp_path):
    rows = check("mixed", 0, STANDIN_LOSES_NAN="1", XDG_CACHE_HOME=str(tmp_path / "cache"))
    cudnn, tensorrt = (row for row in rows["ok"] if row.startswith("nan-"))
    assert "kept" in cudnn and "1 tensorrt" in tensorrt
    assert tensorrt.endswith("behind a guard; lost without it: Relu, Clip, MaxPool")


def test_with_no_gpu_it_says_what_can_be_done(standins, tmp_path):
    done = python(*CHECK, env=standins | {"STANDIN_NO_DEVICE": "1"}, cwd=tmp_path)
    assert done.returncode == 2 and "--no-gpu" in done.stderr


@pytest.mark.parametrize(
    ("reason", "ran", "is_fault"),
    [
        ("failed to run: an illegal memory access was encountered", True, True),
        ("a reason that nobody foresaw", True, True),
        ("planning crashed: Segmentation fault", False, True),
        ("planning hung: no answer in 300 s", False, True),
        ("its backend failed on it: KeyError: 'x'", False, True),
        ("failed to run: At n=5, cuDNN has no plan for it: No valid engine configs", True, False),
        ("cuDNN has no plan for it: No valid engine configs", False, False),
        ("its pooling has no dilation", False, False),
    ],
)
def test_only_a_refusal_is_excused(reason, ran, is_fault):
    row = {"backend": "cudnn", "pattern": "conv", "nodes": ["first"], "reason": reason}
    report = {"rejected": [row | ({"variant": "plain"} if ran else {})]}
    assert gpu_verify.faults(report) == [("cudnn conv first", reason)] * is_fault


@pytest.mark.standins
def test_only_not_supported_is_a_refusal_of_cudnns():
    unsupported = cudnn_graph.library().cudnnGraphNotSupportedError
    for error in (unsupported("no engine"), RuntimeError("CUDNN_STATUS_NOT_SUPPORTED_LAYOUT")):
        assert "has no plan" in cudnn_graph._refusal(error)
    failures = (RuntimeError("no driver"), unsupported("CUDNN_STATUS_EXECUTION_FAILED_CUDART"))
    for error in (*failures, ValueError("CUDNN_STATUS_BAD_PARAM")):
        with pytest.raises(DeviceError, match="failed while planning"):
            cudnn_graph._refusal(error)
