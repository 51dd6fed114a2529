"""Runs a matrix product on MKL."""

import ctypes
import functools
import json
from dataclasses import replace
from typing import Any

import numpy as np

from collage.errors import UnavailableError
from collage.runtime.cpu import openmp
from collage.runtime.cpu.c_calls import ByTeam, CallList, Extent, Tensor, open_library
from collage.runtime.device import Device
from collage.runtime.externals import Weights

_ROW_MAJOR, _AS_IS, _TRANSPOSED, _PACKED, _RIGHT = 101, 111, 112, 151, 162
_GNU_THREADS, _INT32 = 3, 0


@functools.cache
def library() -> ctypes.CDLL:
    mkl = open_library("mkl_rt", "mkl", (3, 2))
    if mkl is None:
        raise UnavailableError("MKL is not installed. On x86-64, run: pip install mkl")
    mkl.MKL_Set_Interface_Layer(_INT32)
    if mkl.MKL_Set_Threading_Layer(_GNU_THREADS) != _GNU_THREADS:
        raise UnavailableError(
            "MKL is already running on another thread pool. Set MKL_THREADING_LAYER=GNU."
        )
    # A thread that is ending locks MKL's own allocator, and a child forked then spins for ever.
    mkl.MKL_Disable_Fast_MM()
    mkl.cblas_sgemm_pack_get_size.restype = ctypes.c_size_t
    return mkl


def version() -> str:
    text = ctypes.create_string_buffer(256)
    library().MKL_Get_Version_String(text, len(text))
    return text.value.decode().partition("Version ")[2].partition("-")[0]


def load(blob: bytes, weights: Weights, device: Device) -> CallList:
    spec = json.loads(blob)
    m, n = spec["m"], spec["n"]
    sizes = {"typical_m": m, "rows": spec["batch"] * m, "strides": [*spec["strides"], m * n]}
    return product(spec | sizes, weights, device)


def product(spec: dict[str, Any], weights: Weights, device: Device) -> CallList:
    """The arguments are the left operand, the right one unless it is packed, and any bias.

    Each size is a number or an `Extent`.
    """
    mkl, calls, threads = library(), CallList(), openmp.most(device.threads)
    m, n, k, batch = (spec[key] for key in ("m", "n", "k", "batch"))
    left, right = (_TRANSPOSED if flag else _AS_IS for flag in spec["transposed"])
    steps = (m if left == _TRANSPOSED else k), (k if right == _TRANSPOSED else n), n
    left_step, right_step, step = map(_positive, steps)
    a, result = Tensor(0), Tensor(spec["arguments"])
    calls.add(mkl.MKL_Set_Num_Threads_Local, ByTeam(threads, 1))
    if spec["packed"]:
        source = np.ascontiguousarray(next(weights))
        callers = mkl.MKL_Set_Num_Threads_Local(threads)
        shape = spec["typical_m"], n, k  # what it packs serves any number of rows
        with openmp.team(threads):
            packed = calls.memory(mkl.cblas_sgemm_pack_get_size(_RIGHT, *shape), weights_of=device)
            addresses = ctypes.c_void_p(source.ctypes.data), right_step, ctypes.c_void_p(packed)
            mkl.cblas_sgemm_pack(_ROW_MAJOR, _RIGHT, right, *shape, ctypes.c_float(1), *addresses)
        mkl.MKL_Set_Num_Threads_Local(callers)
        operands = (a, left_step, packed, right_step, 0.0, result, step)
        calls.add(mkl.cblas_sgemm_compute, _ROW_MAJOR, left, _PACKED, m, n, k, *operands)
    else:
        first, second, third = map(_positive, spec["strides"])
        factors = (1.0, a, left_step, first, Tensor(1), right_step, second)
        call = (_ROW_MAJOR, left, right, m, n, k, *factors, 0.0, result, step, third, batch)
        calls.add(mkl.cblas_sgemm_batch_strided, *call)
    rows, bias = spec["rows"], Tensor(spec["arguments"] - 1)
    if spec["bias"] and isinstance(rows, Extent):  # with no bound on the length of a column
        calls.add(mkl.cblas_saxpy_batch_strided, n, 1.0, bias, 1, 0, result, 1, step, rows)
    elif spec["bias"]:  # a column of ones times the bias
        ones = calls.keep(np.ones(rows, np.float32)).ctypes.data
        calls.add(mkl.cblas_sger, _ROW_MAJOR, rows, n, 1.0, ones, 1, bias, 1, result, step)
    calls.add(mkl.MKL_Set_Num_Threads_Local, 0)
    return calls


def _positive(step: int | Extent) -> int | Extent:
    """MKL checks a matrix's steps even if it is empty."""
    return replace(step, positive=True) if isinstance(step, Extent) else step
