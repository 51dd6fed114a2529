"""What the GPU check needs of the machine. Each probe gives a version or a path, or raises."""

import functools
import importlib
import platform
from collections.abc import Callable
from pathlib import Path

import collage
from collage.backends import registry
from collage.runtime.cuda import api as cuda_api
from collage.runtime.externals import cublas, cudnn_graph, onnxruntime, tensorrt

OPTIONAL = ("tensorrt", "torch")


def probes(arch: str, on_gpu: bool) -> dict[str, Callable[[], str]]:
    found: dict[str, Callable[[], str]] = {
        "python": platform.python_version,
        **{name: functools.partial(_version, name) for name in ("numpy", "onnx", "tvm")},
        "collage": _optimizer,
        "onnxruntime": lambda: onnxruntime.library().__version__,
        "c++": _compiler,
        "nvcc": functools.partial(_nvcc, arch),
        "cudart": lambda: cuda_api.cudart().dll._name,
        "cublas": cublas.version,
        "cudnn": lambda: cudnn_graph.library().backend_version_string(),
        "cudnn frontend": lambda: cudnn_graph.library().__version__,
        "tensorrt": lambda: tensorrt.library().__version__,
        "torch": _torch,
    }
    if on_gpu:
        found["tvm's cuda runtime"] = lambda: cuda_api.load_tvm_runtime()._name
    return found


def _version(package: str) -> str:
    return str(importlib.import_module(package).__version__)


def _optimizer() -> str:
    for name in ("tools.cli", "optimizer.driver", "api.config.file", "optimizer.rivals.gpu_peers"):
        importlib.import_module(f"collage.{name}")
    for entry in registry.BUILT_IN.values():
        entry.load()
    return f"{collage.__version__}, {Path(collage.__file__).parent}"


def _compiler() -> str:
    from collage.targets import toolchain

    return " ".join(toolchain.compiler())


def _nvcc(arch: str) -> str:
    from collage.targets.cuda import nvcc

    nvcc.check(arch)
    return f"{nvcc.version()}, {nvcc.path()}"


def _torch() -> str:
    importlib.import_module("collage.optimizer.rivals.torch_peer")
    return _version("torch")
