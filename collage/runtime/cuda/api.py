"""NVIDIA's shared libraries: finding them, calling them, and saying which one is missing."""

import contextlib
import ctypes
import functools
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from ctypes import c_char_p, c_int, c_size_t, c_uint, c_ulonglong, c_void_p
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from collage.errors import DeviceError, UnavailableError
from collage.runtime.ffi import library_folder, load_runtime

INSTALL = "Run: pip install 'collage[cuda]'"
CUDART = "libcudart.so.13"
_USUAL_TOOLKITS = Path("/usr/local")
_DRIVER_FIX = (
    "Install version 580 or later (on Ubuntu: apt-get install nvidia-driver-580; in Docker, "
    "start the container with --gpus all)."
)
_OLDEST_DRIVER = 13000
_OUT_OF_MEMORY, _NOT_INITIALIZED, _NO_DEVICE = 2, 3, 100
_L2_BYTES, _MAJOR, _MINOR = 38, 75, 76

_CUDART: dict[str, Sequence[Any]] = {
    "cudaDeviceGetAttribute": (c_void_p, c_int, c_int),
    "cudaDeviceSynchronize": (),
    "cudaEventCreate": (c_void_p,),
    "cudaEventCreateWithFlags": (c_void_p, c_uint),
    "cudaEventDestroy": (c_void_p,),
    "cudaEventElapsedTime": (c_void_p, c_void_p, c_void_p),
    "cudaEventRecord": (c_void_p, c_void_p),
    "cudaEventSynchronize": (c_void_p,),
    "cudaFree": (c_void_p,),
    "cudaFreeHost": (c_void_p,),
    "cudaGetDevice": (c_void_p,),
    "cudaGetDeviceCount": (c_void_p,),
    "cudaGraphDestroy": (c_void_p,),
    "cudaGraphExecDestroy": (c_void_p,),
    "cudaGraphInstantiate": (c_void_p, c_void_p, c_ulonglong),
    "cudaGraphLaunch": (c_void_p, c_void_p),
    "cudaMalloc": (c_void_p, c_size_t),
    "cudaMallocHost": (c_void_p, c_size_t),
    "cudaMemcpy2DAsync": (c_void_p, c_size_t, c_void_p, *[c_size_t] * 3, c_int, c_void_p),
    "cudaMemcpy3DAsync": (c_void_p, c_void_p),
    "cudaMemcpyAsync": (c_void_p, c_void_p, c_size_t, c_int, c_void_p),
    "cudaMemsetAsync": (c_void_p, c_int, c_size_t, c_void_p),
    "cudaSetDevice": (c_int,),
    "cudaStreamBeginCapture": (c_void_p, c_int),
    "cudaStreamCreateWithFlags": (c_void_p, c_uint),
    "cudaStreamDestroy": (c_void_p,),
    "cudaStreamEndCapture": (c_void_p, c_void_p),
    "cudaStreamGetDevice": (c_void_p, c_void_p),
    "cudaStreamIsCapturing": (c_void_p, c_void_p),
    "cudaStreamQuery": (c_void_p,),
    "cudaStreamSynchronize": (c_void_p,),
    "cudaStreamWaitEvent": (c_void_p, c_void_p, c_uint),
}


class Library:
    """C functions that return a status. Each is an attribute, which raises unless that is 0."""

    def __init__(
        self,
        dll: ctypes.CDLL,
        signatures: Mapping[str, Sequence[Any]],
        explain: Callable[[str, int], Exception],
    ) -> None:
        def check(status: Any, function: Any, _: Any) -> Any:
            if status:
                raise explain(function.__name__, status)

        self.dll = dll
        for name, types in signatures.items():
            function = dll[name]
            function.argtypes, function.errcheck = types, check
            setattr(self, name, function)

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"{name} has no declared signature")

    def create(self, name: str, *arguments: Any) -> int:
        """Call a function whose first parameter receives a handle or an address."""
        handle = c_void_p()
        getattr(self, name)(ctypes.byref(handle), *arguments)
        return handle.value or 0


def text(dll: ctypes.CDLL, function: str, status: int) -> str:
    """A library's own words for a status."""
    describe = dll[function]
    describe.restype = c_char_p
    return str((describe(status) or b"unknown error").decode())


def wheel_files(pattern: str) -> list[Path]:
    """Files of NVIDIA's wheels, which no loader or shell looks in."""
    return [path for base in sys.path for path in sorted(Path(base, "nvidia").glob(pattern))]


def toolkits() -> tuple[list[Path], list[Path]]:
    """Where a CUDA toolkit may be: the folders that the user names, and the usual ones."""
    named = filter(None, map(os.environ.get, ("CUDA_HOME", "CUDA_PATH")))
    versioned = sorted(_USUAL_TOOLKITS.glob("cuda-13*"), reverse=True)
    return [*map(Path, named)], [_USUAL_TOOLKITS / "cuda", *versioned]


def open_library(soname: str, what: str) -> ctypes.CDLL:
    """The copy that is loaded already, or else from LD_LIBRARY_PATH, a wheel, a toolkit, or the
    system."""
    folders = filter(None, os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep))
    files = [*(Path(folder, soname) for folder in folders), *wheel_files(f"*/lib/{soname}")]
    files += [kit / lib / soname for kits in toolkits() for kit in kits for lib in ("lib64", "lib")]
    with contextlib.suppress(OSError):
        return ctypes.CDLL(soname, os.RTLD_NOLOAD)
    present, errors = [str(file) for file in files if file.exists()], []
    for name in (*present, soname):
        try:
            return ctypes.CDLL(name)
        except OSError as error:
            errors.append(error)
    if present:
        raise UnavailableError(f"{what} does not load ({errors[0]}). {INSTALL}")
    raise UnavailableError(
        f"{what} ({soname}) is not installed, or is in a toolkit that CUDA_HOME does not name. "
        f"{INSTALL}"
    )


@functools.cache
def cudart() -> Library:
    dll = open_library(CUDART, "The CUDA 13 runtime")

    def explain(function: str, status: int) -> Exception:
        dll.cudaGetLastError()  # or the next library to ask would take this error for its own
        if status == _OUT_OF_MEMORY:
            return out_of_memory()
        cause = f"{function} failed: {text(dll, 'cudaGetErrorString', status)}."
        if status == _NOT_INITIALIZED:
            return DeviceError(f"{cause} CUDA does not survive a fork: start processes by 'spawn'.")
        return DeviceError(f"{cause} Check the GPU with nvidia-smi, and start the process again.")

    return Library(dll, _CUDART, explain)


def out_of_memory() -> DeviceError:
    return DeviceError(
        "The GPU is out of memory. Free some (nvidia-smi lists its users), or use smaller sizes."
    )


@dataclass(frozen=True)
class Gpu:
    name: str
    capability: tuple[int, int]
    l2_bytes: int

    @property
    def arch(self) -> str:
        return "sm_{}{}".format(*self.capability)


@functools.cache
def gpu(index: int = 0) -> Gpu:
    """A visible device. Raises `UnavailableError` with all that is missing for it."""
    driver, api = require(_driver, cudart)
    count, name, values = c_int(), ctypes.create_string_buffer(256), []
    api.cudaGetDeviceCount(ctypes.byref(count))
    if not 0 <= index < count.value:
        raise UnavailableError(
            f"There is no GPU {index}: this process sees {count.value}, numbered from 0. "
            "Check nvidia-smi and CUDA_VISIBLE_DEVICES."
        )
    driver.cuDeviceGetName(name, len(name), index)
    for attribute in (_MAJOR, _MINOR, _L2_BYTES):
        value = c_int()
        api.cudaDeviceGetAttribute(ctypes.byref(value), attribute, index)
        values.append(value.value)
    return Gpu(name.value.decode(), (values[0], values[1]), values[2])


@contextlib.contextmanager
def selected(index: int) -> Iterator[None]:
    """Make a GPU this thread's current one, and afterwards put the caller's context back.

    A thread with none counts as on GPU 0, and `cudaSetDevice(0)` would make a context there.
    """
    driver, before = _driver(), c_void_p()
    driver.cuCtxGetCurrent(ctypes.byref(before))
    cudart().cudaSetDevice(index)
    try:
        yield
    finally:
        driver.cuCtxSetCurrent(before)


def current() -> int:
    """The index of this thread's GPU."""
    cudart().cudaGetDevice(ctypes.byref(index := c_int()))
    return index.value


def require(*probes: Callable[[], Any]) -> list[Any]:
    """Each probe's result, or one error that names everything that is missing."""
    found, missing = [], []
    for probe in probes:
        try:
            found.append(probe())
        except UnavailableError as error:
            missing.append(str(error))
    if missing:
        raise UnavailableError(" ".join(dict.fromkeys(missing)))
    return found


@functools.cache
def load_tvm_runtime() -> ctypes.CDLL:
    """TVM's CUDA runtime, which on its own finds no wheel and then stays silent about it."""
    gpu()
    load_runtime()
    return ctypes.CDLL(str(library_folder() / "libtvm_runtime_cuda.so"))


@functools.cache
def _driver() -> ctypes.CDLL:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        raise UnavailableError(
            f"No NVIDIA driver (libcuda.so.1) was found, so no GPU can be used. {_DRIVER_FIX}"
        ) from None
    version, count = c_int(), c_int()
    status = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
    if status == _NO_DEVICE or not (status or count.value):
        raise UnavailableError(
            "The NVIDIA driver sees no GPU device. Check nvidia-smi and CUDA_VISIBLE_DEVICES."
        )
    if status:
        raise UnavailableError(
            f"The NVIDIA driver does not start (CUDA error {status}). Check nvidia-smi. In a "
            "forked process, start it by 'spawn' instead."
        )
    driver.cuDriverGetVersion(ctypes.byref(version))
    if version.value < _OLDEST_DRIVER:
        serves = f"{version.value // 1000}.{version.value % 1000 // 10}"
        raise UnavailableError(f"The NVIDIA driver is for CUDA {serves}, not 13. {_DRIVER_FIX}")
    return driver
