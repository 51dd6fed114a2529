"""Kills, full disks, and caches that are shared or damaged: no work is lost."""

import gc
import os
import shutil
import sqlite3
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import onnx
import psutil
import pytest
from models import assert_same, expected, normal, optimized, parse, python, small_network
from waiting import until

import collage
from collage.runtime.externals.onnxruntime import open_session
from collage.workers import forked

OPTIMIZE = ["-m", "collage", "optimize", "m.onnx", "--backends", "tvm", "--search", "op"]
OPTIMIZE += ["--threads", "1", "--cache-dir", "cache"]


@pytest.fixture
def folder(tmp_path):
    onnx.save(small_network()[0], tmp_path / "m.onnx")
    (tmp_path / "m.collage").write_bytes(b"old")
    (tmp_path / "tmp").mkdir()
    return tmp_path


def start(folder, *arguments):
    settings = {"TMPDIR": str(folder / "tmp"), "PYTHONPATH": os.pathsep.join(sys.path)}
    return psutil.Popen(
        [sys.executable, *arguments], cwd=folder, env=os.environ | settings, stderr=subprocess.PIPE
    )


def gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.slow
def test_killed_while_a_worker_is_stuck_it_leaves_nothing_and_the_next_run_goes_on(folder):
    script = """
import ctypes, pathlib, collage
from collage.optimizer.measure.measurer import Measurer
record = Measurer._record
def record_then_stick(self, *arguments, **keywords):
    record(self, *arguments, **keywords)
    if self.measured == 2:  # in C, holding the interpreter's lock
        stick = "open('stuck', 'w'); import ctypes; ctypes.PyDLL(None).pause()"
        self.runner.call(exec, stick, timeout=600)
Measurer._record = record_then_stick
collage.optimize("m.onnx", backends="tvm", threads=1, cache_dir="cache").save("m.collage")
"""
    process = start(folder, "-c", script)
    until(lambda: (folder / "stuck").exists() or process.poll() is not None, 300)
    family = process.children(recursive=True)
    assert family and list((folder / "tmp").iterdir())
    process.kill()
    process.wait()
    until(lambda: all(map(gone, family)), 300)
    assert not list((folder / "tmp").iterdir())
    assert (folder / "m.collage").read_bytes() == b"old"
    options = {"backends": "tvm", "threads": 1, "cache_dir": folder / "cache"}
    assert optimized(*small_network(), **options).report["cached"] == 2


def test_killed_while_saving_it_leaves_the_old_file_and_no_part(folder):
    optimized(*small_network(), backends="tvm").save(folder / "new.collage")
    script = """
import os, collage
module = collage.load("new.collage")
os.fsync = lambda descriptor: os.kill(os.getpid(), 9)
module.save("m.collage")
"""
    before = set(folder.iterdir())
    assert python("-c", script, cwd=folder).returncode == -9
    assert (folder / "m.collage").read_bytes() == b"old"
    assert set(folder.iterdir()) == before


@pytest.mark.parametrize(
    ("full", "fix"), [("out", "another place"), ("cache", "--cache-dir"), ("tmp", "TMPDIR")]
)
@pytest.mark.slow
def test_on_a_full_disk_it_says_so_and_the_old_output_stays(folder, full, fix):
    """The disk is a small one, mounted where only this command sees it."""
    private = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
    for name in ("out", "cache"):
        (folder / name).mkdir()
    mount = f"mount -t tmpfs -o size={'4m' if full == 'tmp' else '32k'} tmpfs {full}"
    if not shutil.which("unshare") or subprocess.run([*private, mount], cwd=folder).returncode:
        pytest.skip("this user cannot mount a file system")
    text = "g (float[1,1200] x) => (float[1,1200] y) { y = MatMul(x, w) }"
    onnx.save(parse(text, w=normal(1200, 1200)), folder / "m.onnx")
    line = (
        f'{mount}; echo old >out/m; TMPDIR=$PWD/tmp "$@" -o out/m; echo $? $(ls -A out; cat out/m)'
    )
    if full == "cache":
        line = line.replace("echo old", "head -c 12k /dev/zero >cache/other; echo old")
    command = [*private, line, "sh", sys.executable, *OPTIMIZE]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.stdout == "2 m old\n", done.stderr
    assert fix in done.stderr


@pytest.mark.slow
def test_two_runs_share_one_cache(folder):
    runs = [start(folder, *OPTIMIZE, "-o", f"{name}.collage") for name in "ab"]
    assert [(run.communicate()[1], run.returncode)[1] for run in runs] == [0, 0]
    model, inputs = small_network()
    for name in "ab":
        assert_same(collage.load(folder / f"{name}.collage").run(inputs), expected(model, inputs))
    options = {"backends": "tvm", "threads": 1, "cache_dir": folder / "cache"}
    assert optimized(model, inputs, **options).report["measured"] == 0


def overwritten(path):
    path.write_bytes(np.random.default_rng(0).bytes(path.stat().st_size))


def cut_off(path):
    os.truncate(path, path.stat().st_size // 2 + 100)


def of_another_program(path):
    path.unlink()
    with sqlite3.connect(path) as connection:
        connection.execute("CREATE TABLE costs (price TEXT)")


@pytest.mark.parametrize("damage", [overwritten, cut_off, of_another_program])
def test_a_damaged_cache_is_set_aside(tmp_path, damage):
    model = parse("g (float[64] x) => (float[64] y) { y = Relu(x) }")
    options = {"backends": "tvm", "search": "op", "cache_dir": tmp_path}
    collage.optimize(model, **options)
    (path,) = Path(tmp_path).iterdir()
    damage(path)
    with pytest.warns(UserWarning, match="cost cache is damaged"):
        assert collage.optimize(model, **options).report["measured"] == 1
    assert len(list(tmp_path.iterdir())) == 2


def test_models_that_differ_only_in_weights_share_costs_and_never_weights(tmp_path):
    options = {"backends": "tvm-tiled,onnxruntime", "cache_dir": tmp_path}
    for pin in ({"*": "onnxruntime"}, {"conv": "tvm-tiled", "y": "tvm-tiled"}):
        first, second = (optimized(*small_network(seed), pin=pin, **options) for seed in (0, 1))
        assert first.report["measured"] > 0 == second.report["measured"]


@pytest.mark.slow
def test_nothing_leaks_over_100000_calls(tmp_path):
    text = """g (float[2,8] x) => (float[2,8] y, int64[2,N] i) {
        m = MatMul(x, w)  s = Sin(m)  y = Relu(s)  i = NonZero(y) }"""
    pin = {"m": "tvm-tiled", "s": "onnxruntime", "y": "tvm"}
    options = {"backends": "tvm,tvm-tiled,onnxruntime", "threads": 1, "pin": pin}
    optimized(parse(text, w=normal(8, 8)), {"x": normal(2, 8)}, **options).save(tmp_path / "m")
    script = """
import collage, numpy, psutil
module, process, seen = collage.load("m"), psutil.Process(), []
for calls in (5_000, 100_000):
    for _ in range(calls):
        module.run({"x": numpy.ones((2, 8), "f")})
    seen.append((process.memory_info().rss, process.num_fds(), process.num_threads()))
print(*numpy.subtract(*seen[::-1]))
"""
    done = python("-c", script, cwd=tmp_path)
    grown, files, threads = map(int, done.stdout.split())
    assert grown < 800_000 and files == threads == 0  # under one pointer a call


def test_a_forked_job_leaves_the_parents_garbage_alone():
    """Freeing an engine there would wait for threads that only the parent has."""
    model, data = small_network()
    gc.collect()
    cycle = [open_session(model.SerializeToString(), 4, optimize=True)]
    cycle[0].run(None, data)
    cycle.append(cycle)
    del cycle
    ((_, result),) = forked.run([gc.collect], 1, 20)
    assert isinstance(result, int)


def test_a_fork_that_inherits_a_held_lock_is_tried_again(monkeypatch):
    monkeypatch.setattr(forked, "STUCK_SECONDS", 0.5)
    (lock := threading.Lock()).acquire()
    threading.Timer(0.3, lock.release).start()
    assert list(forked.run([lock.acquire], 1, 60)) == [(0, True)]
