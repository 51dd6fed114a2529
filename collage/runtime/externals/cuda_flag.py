"""Brings the flags that a GPU kernel has set to the host, where they fail a guard or a call."""

from collections.abc import Callable

from collage.runtime.cuda.device import CudaDevice
from collage.runtime.externals import Weights


def load(blob: bytes, weights: Weights, device: CudaDevice) -> Callable[..., None]:
    return device.watch(blob.decode())
