"""A session's values that are on a GPU. It is imported only when there is one."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from collage.runtime.cuda.api import cudart, selected
from collage.runtime.cuda.caller import Caller, thread_memory
from collage.runtime.cuda.memory import tensor_of


@dataclass(frozen=True)
class GpuArray:
    """As in ONNX Runtime, its writer has waited for it, or used the session's stream."""

    tensor: Any

    @classmethod
    def at(cls, unreadable: np.ndarray, index: int) -> "GpuArray":
        """Over the memory of an array whose address is really on that GPU."""
        return cls(tensor_of(unreadable, index))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.tensor.shape)

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(str(self.tensor.dtype))

    def __dlpack__(self, **ignored: object) -> object:
        return self.tensor.__dlpack__()

    def __dlpack_device__(self) -> tuple[int, int]:
        kind, index = self.tensor.__dlpack_device__()
        return kind, index

    def __array__(self, dtype: object = None, copy: object = None) -> np.ndarray:
        return np.asarray(Caller(self.__dlpack_device__()[1]).accept("", self))


def own_stream(index: int) -> int:
    return int(thread_memory(index).stream)


def wait(index: int, stream: int | None = None) -> None:
    """For a stream, or for all that the GPU has been given."""
    with selected(index):
        if stream is None:
            cudart().cudaDeviceSynchronize()
        else:
            cudart().cudaStreamSynchronize(stream)
