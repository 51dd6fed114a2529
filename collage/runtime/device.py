"""What the runtime asks of a device."""

import contextlib
import importlib
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from collage.errors import ModuleFileError, UnavailableError, disk_full, first_line
from collage.runtime import forks
from collage.runtime.packing import Weight
from collage.runtime.spec import Arrays

_DEVICES = {
    "cpu": "collage.runtime.cpu.device:CpuDevice",
    "cuda": "collage.runtime.cuda.device:CudaDevice",
}
CUDA_GRAPHS = ("auto", "load", "always", "never")
"""When a module may record them."""
_NOT_EXECUTABLE = ("failed to map segment", "Operation not permitted", "Permission denied")


class Device(ABC):
    """Memory and native code for one loaded program."""

    dlpack_type: ClassVar[int]
    alignment: ClassVar[int]
    is_host: ClassVar[bool] = False
    """Whether its memory is the process's own. Then callers run at once, and a fork inherits it."""

    def __init__(
        self, threads: int, index: int = 0, shared: bool = False, cuda_graphs: str = "always"
    ) -> None:
        self.threads, self.index, self.cuda_graphs = threads, index, cuda_graphs
        self.held: dict[Any, Any] = {}
        """What the module has in this device's memory already, for any program or stream."""
        self.shared = shared
        """Whether other callers may want the cores. A candidate is measured with none."""
        self.turn = forks.Lock()
        """Held during each external function that takes one caller at a time."""

    @staticmethod
    @abstractmethod
    def lacks(needs: dict[str, Any], index: int = 0) -> str | None:
        """Why code that has these needs cannot run here, or None. Runs none of that code."""

    @abstractmethod
    def load_library(self, path: Path) -> Any:
        """Load a program's kernels, as a TVM module."""

    @abstractmethod
    def hold(self, weights: Sequence[Weight], arrays: Iterable[np.ndarray]) -> list[Any]:
        """Tensors with the contents of `arrays`, which are produced one at a time."""

    @abstractmethod
    def view(self, address: int, shape: tuple[int, ...], dtype: str) -> Any:
        """Memory that it does not own, as an external function gets it."""

    def selected(self) -> AbstractContextManager[None]:
        """Inside, it is the thread's current device."""
        return contextlib.nullcontext()

    def through_host(
        self, run: Callable[[Any], Arrays], inputs: Mapping[str, Any], caller: Any = None
    ) -> Arrays:
        """Run something that takes and gives host arrays, on inputs that may be on the device.

        `caller` has the stream and the outputs' arrays that a call on a GPU was given.
        """
        return run(inputs)


def device_class(target: str) -> type[Device]:
    if target not in _DEVICES:
        raise ModuleFileError(
            f"This version of Collage cannot run modules for {target!r}. Upgrade it."
        )
    module, name = _DEVICES[target].split(":")
    found: type[Device] = getattr(importlib.import_module(module), name)
    return found


@contextlib.contextmanager
def as_file(code: bytes) -> Iterator[Path]:
    """A native library as a file to load. An error names a temporary folder at fault."""
    with tempfile.TemporaryDirectory(prefix="collage-") as folder:
        path = Path(folder, "library.so")
        try:
            path.write_bytes(code)
        except OSError as error:
            raise disk_full(path.parents[1]) from error
        try:
            yield path
        except (OSError, RuntimeError) as error:
            if not any(words in str(error) for words in _NOT_EXECUTABLE):
                raise
            cause = first_line(error).rpartition(".so: ")[2]
            raise UnavailableError(
                f"Native code cannot be loaded from the temporary folder {path.parents[1]} "
                f"({cause}). It may be mounted noexec. Name another folder in TMPDIR."
            ) from None
