"""The CPU as a device."""

import platform
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from collage.runtime import host
from collage.runtime.cpu.memory import ALIGNMENT, allocate
from collage.runtime.device import Device
from collage.runtime.ffi import tvm_ffi
from collage.runtime.native.arrays import array_at
from collage.runtime.packing import Weight


class CpuDevice(Device):
    dlpack_type, alignment, is_host = 1, ALIGNMENT, True

    def __init__(
        self, threads: int, index: int = 0, shared: bool = False, cuda_graphs: str = "never"
    ) -> None:
        super().__init__(threads, index, shared, cuda_graphs)
        self.adopted: list[np.ndarray] = []
        """The memory in which externals keep their packed weights, for the timer to evict."""

    @staticmethod
    def lacks(needs: dict[str, Any], index: int = 0) -> str | None:
        if needs["machine"] != platform.machine():
            return f"it was built for {needs['machine']}, and this is {platform.machine()}"
        if missing := sorted(set(needs["flags"]) - host.flags()):
            return f"its kernels need instructions that this CPU lacks ({', '.join(missing)})"
        return None

    def load_library(self, path: Path) -> Any:
        return tvm_ffi.load_module(str(path), keep_module_alive=False)

    def hold(self, weights: Sequence[Weight], arrays: Iterable[np.ndarray]) -> list[Any]:
        sizes = [-(-weight.nbytes // ALIGNMENT) * ALIGNMENT for weight in weights]
        arena, offset, tensors = allocate(sum(sizes)), 0, []
        for weight, size, array in zip(weights, sizes, arrays, strict=True):
            slot = arena[offset : offset + weight.nbytes].view(weight.dtype).reshape(weight.shape)
            slot[...] = array
            tensors.append(tvm_ffi.from_dlpack(slot))
            offset += size
        return tensors

    def view(self, address: int, shape: tuple[int, ...], dtype: str) -> np.ndarray:
        return array_at(address, shape, dtype)
