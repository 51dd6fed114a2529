"""A module's answers and its threads do not depend on what else its process has done.

And the pool divides loops well among teams of any size.
"""

import functools
import platform
import subprocess
from pathlib import Path

import numpy as np
import pytest
from models import parse, python
from places import SUPPORT

import collage
from collage.backends import registry
from collage.runtime import host
from collage.runtime.native import build

pytestmark = pytest.mark.skipif(host.cores() < 2, reason="needs two cores")
x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="it sets an x86-64 register")


@pytest.fixture(scope="module")
def check(tmp_path_factory):
    @functools.cache
    def saved(backend):
        try:
            registry.BUILT_IN[backend].load().probe()
        except collage.UnavailableError as error:
            pytest.skip(str(error))
        text = "g (float[1024,256] x) => (float[1024,256] y) { y = MatMul(x, w) }"
        model, path = parse(text, w=np.ones((256, 256), "f")), tmp_path_factory.mktemp("pool") / "m"
        options = {"backends": backend, "pin": {"y": backend}, "threads": 2, "search": "op"}
        collage.optimize(model, **options).save(path)
        return path

    def run(backend, *names, **env):
        done = python(SUPPORT / "in_a_process.py", saved(backend), *names, env=env)
        assert done.returncode == 0, done.stderr

    return run


@pytest.mark.parametrize("backend", ["onednn", pytest.param("mkl", marks=pytest.mark.slow)])
@pytest.mark.slow
def test_openmp_may_give_fewer_threads_than_a_library_asks_for(check, backend):
    check(backend, "right", OMP_THREAD_LIMIT="1")
    check(backend, "right", OMP_DYNAMIC="true", OMP_NUM_THREADS="1")
    check(backend, "right", OMP_MAX_ACTIVE_LEVELS="0")
    check(backend, "nested")


@x86
@pytest.mark.parametrize("backend", ["tvm-tiled", "onednn"])
def test_every_thread_treats_denormals_as_the_caller_does(check, backend):
    check(backend, "denormals")


def test_a_pinned_thread_does_not_confine_the_pool(check):
    check("tvm-tiled", "pinned")


@pytest.fixture(scope="module")
def native_checks(tmp_path_factory):
    program = tmp_path_factory.mktemp("checks") / "pool_checks"
    source = Path(__file__).with_name("pool_checks.cc")
    flags = "-std=c++17", "-O1", "-pthread", "-fsanitize=thread", f"-I{build.FOLDER}"
    build.run([*flags, str(source), "-o", str(program)])
    return program


@pytest.mark.parametrize(
    "name",
    [
        "shares_are_level",
        "every_iteration_runs_once",
        "a_short_loop_wakes_only_whom_it_needs",
        "workers_wake_each_other",
        "finished_shares_are_not_visited",
        "one_thread_finishes_every_share",
        "a_kernel_is_told_its_threads",
    ],
)
def test_large_teams_under_thread_sanitizer(native_checks, name):
    fixed = "setarch", platform.machine(), "-R"  # older sanitizers cannot take every layout
    done = subprocess.run([*fixed, native_checks, name], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
