"""`collage experiment`, on models small enough that a cell is mostly the compiler's import."""

import contextlib
import csv
import json
import os
import re
import signal
import subprocess
import sys
import time

import numpy as np
import onnx
import psutil
import pytest
from models import normal, parse, python

from collage.api.config import file as config_file
from collage.tools.cli import main
from collage.tools.experiments import results
from collage.tools.experiments.matrix import expand

NAME = "=1+1|<b>$^$"
CONFIG = f"""\
models:
  - {{model: tiny.onnx, name: "{NAME}"}}
  - missing.onnx
backends: onnxruntime
search: op
threads: 1
batch_sizes: 3
cache: [warm, cold]
repeats: 3
peers: true
reuse_builds: true
cache_dir: cache
"""
ONE = "models: tiny.onnx\nbackends: onnxruntime\nsearch: op\nthreads: 1\ncache_dir: cache\n"


def rows_of(folder):
    return json.loads((folder / "results.json").read_text())["rows"]


def experiment(folder, name, text, *flags):
    (folder / f"{name}.yaml").write_text(text)
    return main(["experiment", str(folder / f"{name}.yaml"), "-o", str(folder / name), *flags])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("experiment")
    text = "g (float[n,8] x) => (float[n,4] y) { y = MatMul(x, w) }"
    onnx.save(parse(text, w=normal(8, 4)), folder / "tiny.onnx")
    (folder / "study.yaml").write_text(CONFIG)
    script = "import sys, collage.tools.cli as c; print(c.main(), {'dask', 'tvm'} & {*sys.modules})"
    done = python("-c", script, "experiment", "study.yaml", cwd=folder)
    assert done.stdout.endswith("Cells: 2 ok, 2 failed. Written to logs/study\n0 set()\n"), done
    return folder


@pytest.mark.slow
def test_cells_and_peers_are_timed_and_a_failure_is_recorded(folder):
    rows = {(row["model"], row["label"]): row for row in rows_of(folder / "logs/study")}
    cold, warm, peer = (rows[NAME, k] for k in ("cold cache", "warm cache", "onnxruntime directly"))
    assert (cold["cached"], warm["measured"]) == (0, 0)
    assert cold["measured"] == warm["cached"] > 0
    assert (cold["batch"], cold["groups"], warm["reused"]) == (3, {"onnxruntime": 1}, False)
    for row in (cold, warm, peer):
        assert len(row["times_ms"]) == 3
        assert row["difference"] < 1e-4
        assert row["device"]
    assert "missing.onnx: No such file" in rows["missing", "cold cache"]["reason"]


@pytest.mark.slow
def test_the_logs_are_whole_and_keep_names_as_text(folder):
    logs = folder / "logs/study"
    with open(logs / "results.csv", newline="") as file:
        first = next(csv.DictReader(file))
    assert first["model"] == f"'{NAME}"
    assert float(first["ms"]) == pytest.approx(rows_of(logs)[0]["ms"], rel=1e-5)
    assert r"| =1+1\|\<b\>\$^\$, batch 3 | cold cache |" in (logs / "results.md").read_text()
    (machine,) = json.loads((logs / "environment.json").read_text())["machines"]
    assert machine["libraries"]["onnx"] == onnx.__version__
    assert str(folder) not in (logs / "resolved.yaml").read_text()
    again, original = (
        expand(config_file.read(p)) for p in (logs / "resolved.yaml", folder / "study.yaml")
    )
    assert again == original


@pytest.mark.slow
def test_without_matplotlib_the_plots_can_be_drawn_later(folder, monkeypatch, capsys):
    pytest.importorskip("matplotlib")
    text = f"{ONE}batch_sizes: 3\nreuse_builds: true\nrepeats: 2"
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "matplotlib", None)
        assert experiment(folder, "later", text) == 0
    assert "collage[plot]" in capsys.readouterr().err
    (row,) = rows_of(folder / "later")
    assert row["reused"]  # the first experiment built the same module
    assert not list((folder / "later").glob("*.png"))
    assert experiment(folder, "later", text) == 0
    assert rows_of(folder / "later") == [row]
    assert (folder / "later/latency.png").read_bytes().startswith(b"\x89PNG")
    assert (folder / "logs/study/optimize-time.png").exists()


@pytest.mark.slow
def test_a_crash_costs_one_cell_and_a_stopped_run_resumes(folder, capsys):
    text = f"{ONE}dims: {{n: 3}}\nbuilds: 2\nrepeats: 0"
    (folder / "stopped.yaml").write_text(text)
    command = [sys.executable, "-m", "collage", "experiment", "stopped.yaml", "-o", "stopped"]
    with subprocess.Popen(command, cwd=folder, stderr=subprocess.PIPE, text=True) as process:
        assert "[1/1] tiny" in process.stderr.readline()
        assert experiment(folder, "stopped", text) == 2
        assert "An experiment is running" in capsys.readouterr().err
        assert process.stderr.readline().endswith(" s\n")
        process.send_signal(signal.SIGINT)
        assert "resumes" in process.stderr.read()
    assert process.returncode == 130
    (kept,) = (folder / "stopped").glob(".state/*/*.json")
    seconds = json.loads(kept.read_text())["optimize_seconds"]

    with subprocess.Popen(command, cwd=folder, stderr=subprocess.PIPE, text=True) as process:
        assert "[1/1] tiny" in process.stderr.readline()
        assert process.stderr.readline().endswith(" s\n")
        parent = psutil.Process(process.pid)
        while not (children := [c for c in parent.children() if "serve" in str(c.cmdline())]):
            assert process.poll() is None
            time.sleep(0.01)
        os.kill(children[0].pid, signal.SIGKILL)
        said = process.stderr.read()  # it may have been killed before it was ready
        assert re.search(r"failed: (Its process|The process .* cannot start: it) crashed", said)
    assert process.returncode == 0
    first, second = rows_of(folder / "stopped")
    assert (first["optimize_seconds"], first["seed"]) == (seconds, 0)
    assert (second["status"], second["seed"]) == ("failed", 1)
    assert "crashed" in second["reason"]


@pytest.mark.slow
def test_cells_run_on_a_cluster(folder, tmp_path, monkeypatch):
    from dask_cluster import Dask  # which skips where Dask is absent

    text = f"{ONE}batch_sizes: [3, 5]\nreuse_builds: true\nrepeats: 1"
    with contextlib.ExitStack() as stack:
        dask = Dask(tmp_path, stack)
        dask.add_workers(1)
        monkeypatch.delattr("collage.tools.experiments.contest.run")  # so that it cannot run here
        assert experiment(folder, "spread", text, "--cluster", dask.address) == 0
    rows = rows_of(folder / "spread")
    assert [(row["batch"], row["reused"]) for row in rows] == [(3, True), (5, False)]
    assert all(row["device"] and row["ms"] > 0 for row in rows)


@pytest.mark.slow
def test_a_backend_that_cannot_run_here_is_unavailable(folder, monkeypatch, capsys):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert experiment(folder, "gpu", "models: tiny.onnx\nbackends: cuDNN\ndims: {n: 1}") == 2
    assert "No cell worked" in capsys.readouterr().err
    (row,) = rows_of(folder / "gpu")
    assert row["status"] == "unavailable"
    assert "Cannot run cudnn here" in row["reason"]


@pytest.mark.slow
def test_a_fixed_batch_is_not_passed_off_as_another(folder):
    onnx.save(parse("g (float[1,4] x) => (float[1,4] y) { y = Relu(x) }"), folder / "fixed.onnx")
    assert experiment(folder, "fixed", "models: fixed.onnx\nbatch_sizes: 4") == 2
    assert "Export the model with a dynamic batch" in rows_of(folder / "fixed")[0]["reason"]


def test_files_that_are_not_its_own_are_left_alone(tmp_path, capsys):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/results.csv").write_text("precious")
    assert experiment(tmp_path, "mine", ONE) == 2
    assert "Choose another folder" in capsys.readouterr().err
    assert [path.read_text() for path in (tmp_path / "mine").iterdir()] == ["precious"]


def test_the_matrix_is_the_product_of_its_axes(tmp_path):
    (tmp_path / "c.yaml").write_text(
        "models: [workload:bert, a.onnx]\nbackends: [tvm, [tvm, mkl]]\nsearch: [op, two-level]\n"
        "batch_sizes: [1, 4]\nthreads: [1, 2]\nprecision: [fp32, fp16]\nseed: 5"
    )
    contests = expand(config_file.read(tmp_path / "c.yaml"))
    assert [(c.name, c.batch) for c in contests] == [("bert", 1), ("bert", 4), ("a", 1), ("a", 4)]
    assert len({c.build_key(cell) for c in contests for cell in c.cells}) == 64
    last = contests[0].cells[-1]
    assert last.label == "+ mkl, two-level, 2 threads, fp16"
    wanted = {"backends": ["tvm", "mkl"], "search": "two-level", "threads": 2, "seed": 5}
    assert wanted.items() <= last.options.items()


def test_results_do_not_outlive_a_change_to_the_model_or_the_settings(tmp_path):
    def key(model, text=""):
        (tmp_path / "a.onnx").write_bytes(model)
        (tmp_path / "c.yaml").write_text(f"models: a.onnx\n{text}")
        return expand(config_file.read(tmp_path / "c.yaml"))[0].key

    assert key(b"1") == key(b"1", "title: Another")
    assert len({key(b"1"), key(b"2"), key(b"1", "seed: 1"), key(b"1", "repeats: 2")}) == 4


def test_speed_ups_pair_the_rounds_and_the_plot_shows_their_quartiles():
    common = {"status": "ok", "target": "cpu", "threads": 1, "precision": "fp32"}
    times = {"cell": [1.0, 4.0, 2.0], "slow": [9.0, 9.0, 9.0], "fast": [2.0, 6.0, 8.0]}
    rows = [
        common | {"label": label, "kind": "cell" if label == "cell" else "peer", "times_ms": ms}
        for label, ms in times.items()
    ]
    row = results.with_figures(rows)[0]
    assert (row["against"], row["ms"]) == ("fast", 2.0)
    assert (row["speedup_q1"], row["speedup"], row["speedup_q3"]) == (1.75, 2.0, 3.0)

    plots = pytest.importorskip("collage.tools.experiments.plots")
    (axes,) = plots.chart({("m", "cell"): row["speedups"]}, "", "", 1.0).axes
    assert [bar.get_height() for bar in axes.patches] == [2.0]
    assert axes.collections[0].get_segments()[0][:, 1].tolist() == [1.75, 3.0]


@pytest.mark.parametrize(
    "name", ["=1+1", "+ mkl", "-2", "@SUM(A1)", " =1", "\t=1", "a;=1", "a\n=1"]
)
def test_no_text_in_the_csv_is_a_formula(name):
    text = results.as_csv([{"model": name, "reason": name}])
    for separator in ",;":
        cells = [c for line in csv.reader(text.splitlines(), delimiter=separator) for c in line]
        assert not [cell for cell in cells if cell.strip().startswith(tuple("=+-@"))]
    assert name[-1] in text.splitlines()[1]


@pytest.mark.slow
def test_the_error_budget_is_an_axis(tmp_path):
    text = "g (float[3,8] x) => (float[3,4] y) { y = MatMul(x, w) }"
    onnx.save(parse(text, w=normal(8, 4)), tmp_path / "tiny.onnx")
    (tmp_path / "calls").mkdir()
    for seed in range(16):
        np.savez(tmp_path / "calls" / f"{seed}.npz", x=normal(3, 8, seed=seed))
    more = "inputs: calls\nmax_error: [null, 0.05]\nrepeats: 1\npeers: true\n"
    assert experiment(tmp_path, "study", ONE + more) == 0
    wide, budgeted, *peers = rows_of(tmp_path / "study")
    assert (wide["label"], wide["budget"], "error" in wide) == ("no budget", None, False)
    assert (budgeted["label"], budgeted["formats"]) == ("error within 0.05", "1 fp32")
    assert budgeted["error"] < 1e-5 and budgeted["against"] in [peer["label"] for peer in peers]
    assert "| Error | Formats |" in (tmp_path / "study" / "results.md").read_text()
