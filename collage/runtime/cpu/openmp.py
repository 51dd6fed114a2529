"""OpenMP's runtime, which oneDNN, MKL and some plug-ins run on. Other modules do not load it."""

import contextlib
import ctypes
import functools
import os
from collections.abc import Iterator
from typing import Any

from collage.errors import UnavailableError

# Long enough to bridge the gap between two kernels. OpenMP's default is long enough to starve
# an engine's threads, or another process.
_SPIN_COUNT = "20000"
_ENTRY_POINTS = (
    "GOMP_parallel",
    "omp_get_thread_num",
    "omp_get_max_threads",
    "omp_set_num_threads",
    "omp_get_dynamic",
    "omp_set_dynamic",
    "omp_in_parallel",
)


@contextlib.contextmanager
def short_spin() -> Iterator[None]:
    """Load anything that brings OpenMP with it inside this: it reads its settings only once."""
    ours = not {"GOMP_SPINCOUNT", "OMP_WAIT_POLICY"} & os.environ.keys()
    if ours:
        os.environ["GOMP_SPINCOUNT"] = _SPIN_COUNT
    try:
        yield
    finally:
        if ours:
            os.environ.pop("GOMP_SPINCOUNT", None)


@functools.cache
def library() -> ctypes.CDLL:
    try:
        with short_spin():
            return ctypes.CDLL("libgomp.so.1", ctypes.RTLD_GLOBAL)  # MKL looks for it there
    except OSError:
        raise UnavailableError(
            "OpenMP's runtime, libgomp.so.1, is not installed. On Debian or Ubuntu, run: "
            "apt-get install libgomp1"
        ) from None


def entry_points() -> Any:
    """As `OpenMp` in pool.h."""
    addresses = [ctypes.cast(library()[name], ctypes.c_void_p) for name in _ENTRY_POINTS]
    return (ctypes.c_void_p * len(addresses))(*addresses)


def most(threads: int) -> int:
    """How many of these threads OpenMP's settings let a team have."""
    own = library()
    return min(threads, own.omp_get_thread_limit()) if own.omp_get_max_active_levels() else 1


@contextlib.contextmanager
def team(threads: int) -> Iterator[None]:
    """Libraries divide their work by the number of threads that they see while they plan."""
    own = library()
    callers, dynamic = own.omp_get_max_threads(), own.omp_get_dynamic()
    own.omp_set_num_threads(most(threads))
    own.omp_set_dynamic(0)
    try:
        yield
    finally:
        own.omp_set_num_threads(callers)
        own.omp_set_dynamic(dynamic)
