"""Tests marked `standins` run in a second process, where stand-ins take NVIDIA's place."""

import importlib.util
import multiprocessing
import os
import shlex
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest

from collage.runtime.cuda.api import wheel_files

SOURCES = Path(__file__).with_name("standins")
ROOT = Path(__file__).parents[2]

_LIBRARIES = {
    "cudart": "libcudart.so.13",
    "cuda": "libcuda.so.1",
    "cublasLt": "libcublasLt.so.13",
    "cudnn": "libcudnn.so.9",
}
_TIMEOUT_SECONDS = 920


def pytest_configure(config):
    config.addinivalue_line("markers", "standins: runs over stand-ins for NVIDIA's libraries")
    config.addinivalue_line("markers", "planted_kernel_fault: a fault that a card would show")


@pytest.fixture(scope="module", autouse=True)
def one_worker():
    """None is kept here, since these tests change the worker's environment."""


@pytest.fixture(scope="session")
def standins(tmp_path_factory):
    """The environment of a process that has a stand-in GPU."""
    names = ("cuda_runtime_api.h", "crt/host_defines.h", "cublasLt.h", "cudnn.h")
    headers = [wheel_files(f"*/include/{name}") for name in names]
    if not all(headers) or not all(map(importlib.util.find_spec, ("cudnn", "onnxruntime"))):
        pytest.skip("the cuda extra is not installed")
    folder = tmp_path_factory.mktemp("standins")
    includes = [f"-I{found[0].parent}" for found in headers]
    for name, soname in _LIBRARIES.items():
        links = ["-Wl,--default-symver"] if name == "cudart" else ["libcudart.so.13"]
        flags = ["-std=c++17", "-O1", "-w", "-shared", "-fPIC", f"-Wl,-soname,{soname}"]
        command = ["c++", *flags, *includes, SOURCES / f"{name}.cc", *links, "-o", soname]
        subprocess.run(command, cwd=folder, check=True)
    nvcc = [sys.executable, "-S", str(SOURCES / "nvcc.py"), str(folder / "libcuda.so.1")]
    (folder / "nvcc").write_text(f'#!/bin/sh\nexec {shlex.join(nvcc)} "$@"\n')
    (folder / "nvcc").chmod(0o755)
    return os.environ | {
        "LD_LIBRARY_PATH": str(folder),
        "CUDACXX": str(folder / "nvcc"),
        "PYTHONPATH": f"{SOURCES / 'python'}{os.pathsep}{ROOT}",  # this tree, and no installed one
        "XDG_CACHE_HOME": str(folder / "cache"),
        "ORT_DISABLE_TELEMETRY": "1",
    }


@pytest.fixture(scope="session")
def _standin_process(standins):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        with pytest.MonkeyPatch.context() as patch:
            for name, value in standins.items():
                patch.setenv(name, value)
            patch.syspath_prepend(SOURCES / "python")
            pool.submit(int).result()
        yield pool


@pytest.fixture(autouse=True)
def _where_it_runs(request):
    if request.node.get_closest_marker("standins"):
        request.node.pool = request.getfixturevalue("_standin_process")


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if not hasattr(pyfuncitem, "pool"):
        return None
    from gpu_support import call

    arguments = {name: pyfuncitem.funcargs[name] for name in pyfuncitem._fixtureinfo.argnames}
    job = pyfuncitem.pool.submit(call, pyfuncitem.function, arguments)
    if failure := job.result(_TIMEOUT_SECONDS):
        pytest.fail(failure, pytrace=False)
    return True
