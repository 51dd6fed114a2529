"""`collage exec`."""

import json
import os
import shutil
import signal
import subprocess
import sys
import venv
from pathlib import Path

import numpy as np
import onnxruntime as ort
import psutil
import pytest
from bridged import OPTIONS, model
from models import python
from waiting import until

import collage
from collage.runtime import recording
from collage.tools.cli import main

pytestmark = pytest.mark.slow

PROGRAM = """
import os, sys
assert "collage" not in sys.modules
import numpy as np, onnxruntime as ort
ort.set_default_logger_severity(3)
session = ort.InferenceSession("rows.onnx")
call = {"x": np.ones((2, 64), "float32"), "ids": np.arange(2), "mode": np.array([1])}
session.run(None, call)
if not os.fork():
    session.run(None, call)
    os._exit(0)
os.wait()
print(hasattr(session, "module"), getattr(sys, "customized", None))
"""


def execute(*words, cwd=None, **environment):
    return python("-m", "collage", "exec", *words, cwd=cwd, env=environment)


def stats(file):
    return {name: tuple(own.values()) for name, own in json.loads(file.read_text()).items()}


def test_three_commands_record_optimize_and_serve_a_program(client, tmp_path):
    program = client.program, client.folder / "rows.onnx", "open", "run=1", "run=8", "run=3"
    before = execute("--record", "calls", "--", *program, cwd=tmp_path)
    assert (before.returncode, before.stderr) == (0, "")
    done = python("-m", "collage", "optimize", "--inputs", "calls", "-o", "modules", cwd=tmp_path)
    assert done.returncode == 0 and "only Collage's own kernels" in done.stderr, done.stderr
    after = execute("modules", "--strict", "--stats", "s.json", "--", *program, cwd=tmp_path)
    assert (after.returncode, after.stderr) == (0, "")
    np.testing.assert_allclose(*(np.float64(run.stdout.split()) for run in (after, before)), 1e-5)
    assert stats(tmp_path / "s.json") == {"rows.onnx": (3, 0, 0)}


def test_python_and_children_of_any_kind_are_served_and_recorded(client, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.customized = 'too'")
    script = f'{client.program} rows.onnx open run=1 >/dev/null && {sys.executable} -c "$0"'
    flags = "--record", tmp_path / "calls", "--stats", tmp_path / "s.json", "--strict"
    words = *flags, "modules", "--", "sh", "-c", script, PROGRAM
    done = execute(*words, cwd=client.folder, PYTHONPATH=str(tmp_path))
    assert (done.returncode, done.stdout, done.stderr) == (0, "True too\n", "")
    assert stats(tmp_path / "s.json") == {"rows.onnx": (3, 0, 0)}
    (folder,) = recording.models(tmp_path / "calls")
    assert len(recording.files(folder)[0]) == 3


def test_a_python_that_has_no_collage_borrows_it(made, tmp_path):
    venv.create(tmp_path, symlinks=True)
    (site,) = tmp_path.glob("lib/*/site-packages")
    for package in (np, ort):
        (site / package.__name__).symlink_to(Path(package.__file__).parent)
    done = execute("modules", "--", tmp_path / "bin/python", "-c", PROGRAM, cwd=made)
    assert (done.returncode, done.stdout, done.stderr) == (0, "True None\n", "")


def test_modules_that_cannot_serve_give_one_warning_or_an_error(client, tmp_path):
    folder, program = client.folder, (client.program, "rows.onnx", "open", "run=2", "bytes")
    engine = collage.optimize(folder / "rows.onnx", **OPTIONS | {"backends": "onnxruntime"})
    engine.save(tmp_path / "engine.collage")
    (tmp_path / "cut.collage").write_bytes((folder / "modules/rows.collage").read_bytes()[:999])
    (shutil.copytree(folder / "bundle", tmp_path / "a bundle") / "rows.weights").write_text("")
    cases = {"engine.collage": "need Python", "cut.collage": "damaged", "a bundle": "damaged"}
    for name, words in cases.items():
        done = execute(tmp_path / name, "--", *program, cwd=folder)
        assert (done.returncode, done.stderr.count("\n"), words in done.stderr) == (0, 1, True)
        assert float(done.stdout) == float(client.alone("open run=2").lines[0])
        done = execute("--strict", tmp_path / name, "--", *program, cwd=folder)
        assert done.returncode and words in done.stdout + done.stderr
    other = model()
    other.graph.output.pop()
    (tmp_path / "rows.onnx").write_bytes(other.SerializeToString())
    done = execute(folder / "modules", "--", *program[:3], cwd=tmp_path)
    assert "none was used" in done.stderr


def test_the_exit_code_and_the_words_are_the_programs_own(tmp_path, capfd):
    start = ["exec", "--record", str(tmp_path), "--"]
    assert main([*start, "sh", "-c", 'echo "$@"; exit 7', "sh", "--a_b", "--", "--debug"]) == 7
    out, err = capfd.readouterr()
    assert out == "--a_b -- --debug\n" and "statically" in err
    assert main([*start, "no-such-program"]) == 127
    assert (
        main(start) == main(["exec", "--", "true"]) == main(["exec", "nowhere", "--", "true"]) == 2
    )


@pytest.mark.parametrize(
    ("sent", "code"), [(signal.SIGINT, 9), (signal.SIGTERM, -15), (signal.SIGKILL, -9)]
)
def test_signals_reach_the_program_and_its_end_is_the_commands(tmp_path, sent, code):
    script = "trap 'exit 9' INT; echo $$; while true; do sleep 0.05; done"
    words = "exec", "--record", tmp_path, "--stats", tmp_path / "s.json", "--", "sh", "-c", script
    with subprocess.Popen(
        [sys.executable, "-m", "collage", *words],
        stdout=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        env=os.environ | {"TMPDIR": str(tmp_path)},
    ) as command:
        child = psutil.Process(int(command.stdout.readline()))
        command.send_signal(sent)
        assert command.wait(30) == code
    until(lambda: not child.is_running() or child.status() == psutil.STATUS_ZOMBIE, 30)
    assert (tmp_path / "s.json").exists() == (sent != signal.SIGKILL)
