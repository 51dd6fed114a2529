"""A fault of the machine ends the run with its real cause, and is never remembered."""

import errno
import os
import shutil
import sqlite3
import subprocess
import sys

import onnx
import pytest
from models import failures, normal, optimized, parse, placed

import collage
from collage import Backend, CKernel, Pattern, PythonKernel, anything, op

MODEL, DATA = parse("g (float[8] x) => (float[8] y) { y = Neg(x) }"), {"x": normal(8)}


def negate(x, y, marker, failure):
    """It fails for as long as the marker exists."""
    if os.access(marker, os.F_OK):
        raise {
            "unavailable": collage.UnavailableError("The licence server is down. Start it."),
            "files": OSError(errno.EMFILE, "Too many open files"),
            "unknown": RuntimeError("the driver is busy"),
        }[failure]
    y[...] = -x


class Negating(Backend):
    name = "negating"
    patterns = (Pattern("negate", op("negative")(anything("x"))),)

    def __init__(self, kernel, *details):
        self.kernel, self.details = kernel, details

    def lower(self, match, variant, target):
        return self.kernel([match.argument("x")], *self.details)


def failing(tmp_path, failure):
    (marker := tmp_path / "broken").touch()
    backend = Negating(PythonKernel, negate, {"marker": str(marker), "failure": failure})
    return marker, {"backends": [backend], "cache_dir": tmp_path, "threads": 1}


@pytest.mark.parametrize(
    ("failure", "cause"), [("unavailable", "licence server"), ("files", "Too many open files")]
)
@pytest.mark.slow
def test_it_ends_the_run_and_is_gone_after_the_cure(tmp_path, failure, cause):
    marker, options = failing(tmp_path, failure)
    with pytest.raises(collage.UnavailableError, match=cause):
        collage.optimize(MODEL, **options)
    marker.unlink()
    assert placed(optimized(MODEL, DATA, **options)) == {"y": "negating"}


def test_a_failure_to_run_of_unknown_cause_costs_the_candidate_in_that_run_only(tmp_path):
    marker, options = failing(tmp_path, "unknown")
    assert "driver is busy" in failures(optimized(MODEL, DATA, **options))[0]["reason"]
    marker.unlink()
    assert placed(optimized(MODEL, DATA, **options)) == {"y": "negating"}


def test_a_header_that_was_missing_is_looked_for_again(tmp_path):
    source = "#include <late.h>\nint kernel(float* x, float* y) { NEGATE; return 0; }"
    options = {"backends": [Negating(CKernel, source, "kernel", [f"-I{tmp_path}"])], "threads": 1}
    assert placed(optimized(MODEL, DATA, cache_dir=tmp_path, **options)) == {"y": "tvm"}
    (tmp_path / "late.h").write_text("#define NEGATE for (int i = 0; i < 8; ++i) y[i] = -x[i]")
    assert placed(optimized(MODEL, DATA, cache_dir=tmp_path, **options)) == {"y": "negating"}


def test_one_that_an_earlier_version_cached_is_not_believed(tmp_path):
    options = {"backends": "tvm", "cache_dir": tmp_path, "threads": 1}
    optimized(MODEL, DATA, **options)
    fault = "failed to run: /tmp/collage-1/kernels.so: failed to map segment from shared object"
    with sqlite3.connect(next(tmp_path.glob("*.sqlite"))) as connection:
        connection.execute("UPDATE costs SET ms = NULL, fault = ?", [fault])
    assert optimized(MODEL, DATA, **options).report["measured"] == 1


@pytest.mark.slow
def test_a_temporary_folder_that_allows_no_programs_is_named(tmp_path):
    """It is mounted where only this command sees it."""
    private, mount = ["unshare", "-rm", "sh", "-c"], "mount -t tmpfs -o noexec tmpfs tmp"
    (tmp_path / "tmp").mkdir()
    if not shutil.which("unshare") or subprocess.run([*private, mount], cwd=tmp_path).returncode:
        pytest.skip("this user cannot mount a file system")
    onnx.save(MODEL, tmp_path / "m.onnx")
    flags = ["--backends", "tvm,onnxruntime", "--search", "op", "--cache-dir", "cache"]
    command = [sys.executable, "-m", "collage", "optimize", "m.onnx", *flags]
    line = f'{mount}; TMPDIR=$PWD/tmp "$@"'
    done = subprocess.run([*private, line, "sh", *command], cwd=tmp_path, capture_output=True)
    assert done.returncode == 2, done.stderr
    assert bytes(tmp_path / "tmp") in done.stderr and b"noexec" in done.stderr
    module = optimized(MODEL, DATA, backends="tvm,onnxruntime", cache_dir=tmp_path / "cache")
    assert not failures(module)
