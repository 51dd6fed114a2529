"""The stand-in runtime's counters, streams and memory, from Python."""

import ctypes
import traceback

import numpy as np

runtime = ctypes.CDLL("libcudart.so.13")
_Work = ctypes.CFUNCTYPE(None)
_kept = []
# NumPy knows bfloat16 from ml_dtypes.
TYPES = {"FLOAT": "float32", "HALF": "float16", "BFLOAT16": "bfloat16", "INT32": "int32"}


def count(name):
    return runtime.standin_count(name.encode())


def put(name, value):
    runtime.standin_set(name.encode(), ctypes.c_long(value))


def add(name, value):
    runtime.standin_add(name.encode(), ctypes.c_long(value))


def capturing(stream):
    return bool(runtime.standin_capturing(ctypes.c_void_p(stream)))


def spoil(stream):
    runtime.standin_spoil(ctypes.c_void_p(stream))


def enqueue(stream, work):
    def guarded():
        try:
            work()
        except Exception:
            traceback.print_exc()
            runtime.standin_fault()

    _kept.append(_Work(guarded))
    runtime.standin_enqueue(ctypes.c_void_p(stream), _kept[-1])


def view(address, dtype, shape, strides=None):
    """An array over device memory. Strides count elements."""
    if 0 in shape:
        return np.empty(shape, dtype)
    size = np.dtype(dtype).itemsize
    steps = strides or [int(np.prod(shape[i + 1 :])) for i in range(len(shape))]
    extent = size * (1 + sum((n - 1) * step for n, step in zip(shape, steps, strict=True)))
    assert runtime.standin_on_device(ctypes.c_void_p(address), ctypes.c_ulong(extent))
    memory = (ctypes.c_char * extent).from_address(address)
    return np.ndarray(shape, dtype, memory, strides=[step * size for step in steps])


def tf32(array):
    bits = np.array(array, np.float32).view(np.uint32)
    return ((bits + 0x1000) & 0xFFFFE000).view(np.float32)
