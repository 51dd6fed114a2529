import json

import numpy as np
import onnx
import pytest
from models import assert_same, expected, normal, parse, python

from collage.tools.cli import main

TEXT = """g (int64[batch,3] ids) => (float[batch,3,4] file) {
    e = Gather(table, ids)  file = MatMul(e, w) }"""
IDS = np.array([[0, 9, 4]])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cli")
    onnx.save(parse(TEXT, table=normal(10, 8), w=normal(8, 4)), folder / "tiny.onnx")
    np.savez(folder / "x.npz", ids=IDS)
    flags = ["--dim", "batch=1", "--backends", "TVM-tiled, onnxruntime", "--report", "r.json"]
    (folder / "torch.py").write_text("open('imported-torch', 'w').close(); raise ImportError")
    done = python("-m", "collage", "optimize", "tiny.onnx", *flags, cwd=folder)
    (folder / "torch.py").unlink()
    assert done.returncode == 0, done.stderr
    (folder / "stdout").write_text(done.stdout)
    (folder / "stderr").write_text(done.stderr)
    return folder


@pytest.fixture
def run(folder, monkeypatch, capsys):
    monkeypatch.chdir(folder)
    return lambda line: (main(line.split()), *capsys.readouterr())


def test_optimizing_does_not_wait_for_pytorch_to_be_imported(folder):
    assert not (folder / "imported-torch").exists()


def test_optimize_prints_a_summary_and_its_progress_apart(folder):
    summary = (folder / "stdout").read_text()
    for part in (
        "Latency",
        "onnxruntime alone",
        "tvm-tiled alone",
        "% of the time",
        "Largest error",
    ):
        assert part in summary
    assert "tiny.collage" in summary.splitlines()[-1]
    assert "Target cpu" in (folder / "stderr").read_text()
    assert "Measuring" not in summary


def test_run_writes_the_outputs_by_name(run, folder):
    assert run("run tiny.collage --inputs x.npz -o y.npz --threads 1")[0] == 0
    assert_same(dict(np.load("y.npz")), expected(folder / "tiny.onnx", {"ids": IDS}))


def test_inspect_shows_the_groups_and_the_same_report(run, folder):
    report = json.loads((folder / "r.json").read_text())
    assert json.loads(run("inspect tiny.collage --json")[1]) == report
    text = run("inspect tiny.collage")[1]
    assert "ids: int64[1,3]" in text
    assert all(group["pattern"] in text for group in report["groups"])


def test_benchmark_compares_with_the_engines(run):
    assert "Latency" in run("benchmark tiny.collage --rounds 1")[1]
    result = json.loads(run("benchmark tiny.collage --against tiny.onnx --json --rounds 2")[1])
    assert result["peers"].keys() | result["left_out"].keys() == {"onnxruntime", "openvino"}
    assert result["peers"]["onnxruntime"]["relative_error"] < 1e-4
    assert result["speedup"] == min(result["peers"].values(), key=lambda p: p["ms"])["speedup"]


def test_backends_and_workloads_are_listed(run):
    usable = {row["name"] for row in json.loads(run("backends --json")[1]) if row["usable"]}
    assert {"tvm", "tvm-tiled", "onnxruntime"} <= usable
    assert "tvm-tiled" in run("backends")[1]
    assert "workload:resnet50" in run("workloads")[1]
    assert run("workloads dcgan -o d.onnx")[0] == 0
    onnx.checker.check_model("d.onnx", full_check=True)


def test_a_dry_run_writes_nothing(run, folder):
    code, out, _ = run("optimize tiny.onnx --dim batch=2 --dry-run -o dry.collage")
    assert (code, "unmeasured" in out, (folder / "dry.collage").exists()) == (0, True, False)


def test_a_dry_run_lists_its_candidates_only_on_request(run, tmp_path):
    line = f"optimize tiny.onnx --dim batch=2 --backends tvm-tiled --report {tmp_path}/r.json"
    brief, listed, alone = (
        [" ".join(row.split()) for row in run(f"{line} {flags}")[1].splitlines()]
        for flags in ("--dry-run", "--dry-run --list", "--list")
    )
    candidates = json.loads((tmp_path / "r.json").read_text())["candidates"]
    count = sum(each["backend"] == "tvm-tiled" for each in candidates)
    assert f"tvm-tiled {count} 1 of 2" in brief and "--list shows them" in " ".join(brief)
    assert not any("matmul" in row for row in brief)
    assert any(row.startswith("tvm-tiled matmul") for row in listed) and listed == alone


@pytest.fixture(scope="module")
def bad_files(folder):
    whole = (folder / "tiny.onnx").read_bytes()
    files = {"empty.onnx": b"", "cut.onnx": whole[: len(whole) // 2], "page.onnx": b"<html>404"}
    files["pointer.onnx"] = b"version https://git-lfs.github.com/spec/v1\n"
    files["cut.npz"] = (folder / "x.npz").read_bytes()[:100]
    for name, data in files.items():
        (folder / name).write_bytes(data)
    arrays = {"shape": IDS.T, "dtype": IDS.astype(np.int32), "token": IDS + 1}
    for name, array in arrays.items():
        np.savez(folder / f"{name}.npz", ids=array)
    np.savez(folder / "name.npz", IDS)


@pytest.mark.parametrize(
    ("line", "cause", "fix"),
    [
        ("optimize absent.onnx", "No such file", "Give an ONNX file"),
        ("optimize .", "Is a directory", "Give an ONNX file"),
        ("optimize empty.onnx", "is empty", "export the model again"),
        ("optimize cut.onnx", "is cut off", "export the model again"),
        ("optimize page.onnx", "not an ONNX model", "Give an ONNX file"),
        ("optimize pointer.onnx", "Git LFS pointer", "git lfs pull"),
        ("optimize tiny.collage", "zip archive", "Give an ONNX file"),
        ("optimize workload:resnet5", "Unknown workload", "resnet50"),
        ("optimize tiny.onnx --backends tiled", "Unknown backend 'tiled'", "tvm-tiled"),
        ("optimize tiny.onnx --threads 0", "--threads", "1 or more"),
        ("optimize tiny.onnx --dim batch=1 --cpu 8086", "--cpu 8086", "Choose from"),
        ("optimize tiny.onnx --inputs token.npz", "holds 10", "0..9"),
        ("optimize tiny.onnx --dim batch=1 --report no/r.json", "no folder", "Create it"),
        ("run tiny.collage --inputs name.npz", "'arr_0' is not an input", "'ids' (int64[1,3])"),
        ("run tiny.collage --inputs shape.npz", "shape [3,1]", "[batch,3]"),
        ("run tiny.collage --inputs dtype.npz", "is int32", "astype('int64')"),
        ("run tiny.collage --inputs token.npz", "holds 10", "tokenizer"),
        ("run tiny.collage --inputs cut.npz", "not a whole .npz", "numpy.savez"),
        ("run tiny.collage --inputs absent.npz", "No such file", "Check the path"),
        ("run tiny.onnx --inputs x.npz", "not a Collage module", "collage optimize"),
    ],
)
def test_bad_input_exits_2_and_leaves_the_old_output(run, folder, bad_files, line, cause, fix):
    (folder / "old").write_text("precious")
    code, out, err = run(f"{line} -o old")
    assert (code, out, (folder / "old").read_text()) == (2, "", "precious")
    assert cause in err
    assert fix in err
    assert "Traceback" not in err


def test_the_model_is_never_overwritten(run):
    code, _, err = run("optimize tiny.onnx --dim batch=1 -o ./tiny.onnx")
    assert (code, "would overwrite" in err) == (2, True)


@pytest.mark.parametrize(
    ("backend", "variable", "fix"),
    [("onnxruntime", "PYTHONPATH", "pip install onnxruntime"), ("tvm", "CXX", "install g++")],
)
def test_an_unavailable_backend_says_how_to_get_it(folder, tmp_path, backend, variable, fix):
    (tmp_path / "onnxruntime.py").write_text("raise ImportError")
    flags = ["--dim", "batch=1", "--backends", backend, "-o", tmp_path / "m.collage"]
    done = python(
        "-m", "collage", "optimize", "tiny.onnx", *flags, cwd=folder, env={variable: str(tmp_path)}
    )
    assert (done.returncode, fix in done.stderr) == (2, True), done.stderr
    assert not (tmp_path / "m.collage").exists()
