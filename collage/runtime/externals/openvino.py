"""Runs a region on OpenVINO."""

import ctypes
import functools
import os
from collections.abc import Callable
from typing import Any

import numpy as np

from collage.errors import UnavailableError
from collage.runtime import forks
from collage.runtime.device import Device
from collage.runtime.externals import Weights
from collage.runtime.externals.region import Region, size_inputs
from collage.runtime.ffi import hidden

_TYPES = {"fp32": "f32", "bf16": "bf16"}


def library() -> Any:
    try:
        with hidden("openvino_telemetry"):  # or importing it makes a network call
            import openvino
    except ImportError:
        raise UnavailableError("OpenVINO is not installed. Run: pip install openvino") from None
    return openvino


def new_core() -> Any:
    """Each one gives this thread a stack for signals. Unless they are freed in the reverse order,
    the thread is left with a freed one, and Ctrl-C crashes. So the thread gets its own back."""
    core, libc, stack = library().Core(), ctypes.CDLL(None), (ctypes.c_size_t * 3)()
    libc.sigaltstack(None, stack)
    core.get_versions("CPU")
    libc.sigaltstack(stack, None)
    return core


def compile_model(model: bytes | str, threads: int, alone: bool, precision: str = "fp32") -> Any:
    core = new_core()
    forks.mind_pools()
    if forks.is_child():
        _keep_its_pool(os.getpid())
    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_PRECISION_HINT": _TYPES[precision],  # by default, bf16 where the CPU has it
        "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,  # or it rounds the activations beside such weights
        "INFERENCE_NUM_THREADS": threads,
    }
    if not alone:  # pinning the caller's thread would bind the kernels that it runs next
        settings["ENABLE_CPU_PINNING"] = False
    return core.compile_model(core.read_model(model), "CPU", settings)


@functools.cache
def _keep_its_pool(process: int) -> None:
    """When its last model goes, OpenVINO ends its threads, and aborts on those of a parent."""
    from openvino import opset13

    given = opset13.parameter([1], np.float32)
    compiled = new_core().compile_model(library().Model(opset13.relu(given), [given]), "CPU")
    request = compiled.create_infer_request()
    request.infer([np.zeros(1, np.float32)])
    forks.abandon(compiled, request)


def load(blob: bytes, weights: Weights, device: Device) -> "_Compiled":
    return _Compiled(Region.from_blob(blob), weights, device.threads)


class _Compiled:
    """One compiled model, and a request for each context."""

    def __init__(self, region: Region, weights: Weights, threads: int) -> None:
        with region.whole(weights) as model:
            self._compiled = compile_model(model, threads, region.alone, region.precision)
        self._region = region

    def bind(self, context: Any) -> Callable[..., None]:
        region, compiled, tensor_type = self._region, self._compiled, library().Tensor
        request, sizes = compiled.create_infer_request(), context.sizes
        # It keeps the outputs in order, and drops inputs that it finds no use for.
        by_name = {name: port for port in compiled.inputs for name in port.names}
        kept_all = len(compiled.inputs) == len(region.inputs) and not region.fed
        ports = list(compiled.inputs) if kept_all else [by_name.get(s.name) for s in region.inputs]
        ports += compiled.outputs
        bound: list[np.ndarray | None] = [None] * len(ports)

        def call(*arrays: np.ndarray) -> None:
            for index, array in enumerate(arrays):
                if array is not bound[index] and ports[index] is not None:
                    request.set_tensor(ports[index], tensor_type(array, shared_memory=True))
                    bound[index] = array
            if region.fed:
                for name, size in size_inputs(region, sizes).items():
                    if name in by_name:
                        request.set_tensor(by_name[name], tensor_type(size))
            request.infer(share_outputs=True)

        return call
