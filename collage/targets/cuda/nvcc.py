"""NVIDIA's compiler. TVM's own use of it has fast math on, and does not look in wheels."""

import functools
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

from collage.errors import CollageError, UnavailableError
from collage.runtime.cuda.api import INSTALL, toolkits, wheel_files

_TIMEOUT_SECONDS = 600
_KERNEL = 'extern "C" __global__'


def path() -> str:
    if named := os.environ.get("CUDACXX"):
        if found := shutil.which(named):
            return found
        raise UnavailableError(f"CUDACXX={named} is not a program. Point it at nvcc, or unset it.")
    named_ones, usual = ([kit / "bin" / "nvcc" for kit in kits] for kits in toolkits())
    for candidate in (*wheel_files("cu13/bin/nvcc"), *named_ones, "nvcc", *usual):
        if found := shutil.which(str(candidate)):
            return found
    raise UnavailableError(f"The CUDA compiler (nvcc) is not installed. {INSTALL}")


def version() -> str:
    return _version(path())


def cubin(source: str, arch: str) -> bytes:
    with tempfile.TemporaryDirectory(prefix="collage-") as folder:
        Path(folder, "kernels.cu").write_text(source.replace(_KERNEL, _prelude() + _KERNEL, 1))
        flags = ["--cubin", f"-arch={arch}", "-O3", "-std=c++17", "-w"]
        done = subprocess.run(
            [path(), *flags, "kernels.cu", "-o", "kernels.cubin"],
            cwd=folder,
            capture_output=True,
            text=True,
            timeout=_TIMEOUT_SECONDS,
        )
        if done.returncode:
            lines = (done.stderr + done.stdout).strip().splitlines()
            raise CollageError(f"nvcc: {next((x for x in lines if 'error' in x), lines[:1])}")
        return Path(folder, "kernels.cubin").read_bytes()


@functools.cache
def check(arch: str) -> None:
    """So that a broken installation is one error, and not a rejection of every kernel."""
    try:
        cubin('#include <cuda_fp16.h>\nextern "C" __global__ void probe(half* x) {}\n', arch)
    except CollageError as error:
        raise UnavailableError(f"{path()} cannot compile for {arch} ({error}). {INSTALL}") from None


@functools.cache
def _prelude() -> str:
    return Path(__file__).with_name("prelude.h").read_text()


@functools.cache
def _version(program: str) -> str:
    done = subprocess.run([program, "--version"], capture_output=True, text=True)
    if not (found := re.search(r"\bV(\d+\.[\d.]+)", done.stdout)):
        raise UnavailableError(f"{program} does not answer as nvcc does. {INSTALL}")
    return found[1]
