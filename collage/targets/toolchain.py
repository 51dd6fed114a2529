"""The system's C++ compiler."""

import functools
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from collage.errors import UnavailableError, first_line
from collage.runtime.ffi import tvm_ffi
from collage.runtime.native import build
from collage.runtime.native.build import compiler

__all__ = ["c_library", "compile_source", "compiler", "link", "machine"]


def machine() -> str:
    """What the compiler builds for, as `platform.machine` names it."""
    return subprocess.check_output([*compiler(), "-dumpmachine"], text=True).partition("-")[0]


@functools.cache
def compile_source(path: Path, *flags: str) -> bytes:
    """One of Collage's own C++ files as an object file."""
    includes = [f"-I{folder}" for folder in tvm_ffi.libinfo.include_paths()]
    return build.compiled(*includes, str(path), "-c", *flags)


@functools.lru_cache(256)
def c_library(source: str, *flags: str) -> bytes:
    """A plug-in's C source as a shared library. An error in it is the plug-in's, not the user's."""
    with tempfile.TemporaryDirectory(prefix="collage-") as folder:
        Path(folder, "kernel.c").write_text(source)
        usual = ["-c", "-fPIC", "-O3", "-fopenmp", "-Werror=return-type"]
        command = [*compiler(), *usual, "-x", "c", "kernel.c", "-x", "none", *flags, "-o", "out.o"]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        if done.returncode:
            lines = done.stderr.splitlines()
            raise ValueError(next((line for line in lines if "error" in line), done.stderr))
        try:
            return build.linked([Path(folder, "out.o").read_bytes()], "-fPIC", "-fopenmp", *flags)
        except UnavailableError as error:
            raise ValueError(first_line(error)) from None


def link(objects: Sequence[bytes], parent: Path, *flags: str) -> bytes:
    return build.linked(objects, *flags, parent=parent)
