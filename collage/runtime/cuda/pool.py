"""Lending a program's contexts on a GPU, each of which has a stream of its own."""

import contextlib
import threading
import time
import warnings
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence, Set
from typing import Any

from collage.errors import CollageError, DeviceError, GuardFailed, first_line
from collage.runtime.context import Context
from collage.runtime.cuda import recording
from collage.runtime.cuda.caller import Caller, DeviceArray
from collage.runtime.cuda.context import CudaContext
from collage.runtime.ffi import tvm_ffi
from collage.runtime.native.arrays import Resident
from collage.runtime.sizes import Sizes
from collage.runtime.spec import Arrays

MOST_STREAMS = 8


class CudaPool:
    """A caller gets the context that it had before, or else an idle one, or else a new one.

    A context that is free may not be idle, since a caller with a stream does not wait for its call.
    """

    def __init__(self, make: Callable[[], Context], shared: bool) -> None:
        """Unless the program can be `shared` among streams, callers take turns."""
        self._make, self._made, self._most = make, 1, MOST_STREAMS if shared else 1
        with recording.invited():
            self.first = make()
        assert isinstance(self.first, CudaContext)
        self.used_at = 0.0
        self._index = self.first.device.index
        self._unused: dict[CudaContext, Hashable] = {self.first: None}
        """The free contexts, the longest free first, each with the key of its last caller."""
        self._changed, self._making = threading.Condition(), threading.Lock()
        self._warming = threading.Lock()
        weakref.finalize(self, _finish, self._unused).atexit = False

    def run(
        self,
        ranges: Sequence[str],
        inspected: Set[str],
        inputs: Arrays,
        sizes: Sequence[int],
        caller: Any,
    ) -> Arrays | None:
        """A runner, once it has the names of the ranges, and of the inputs that are inspected."""
        caller, self.used_at = caller or Caller(self._index), time.monotonic()
        while (context := self._borrow(caller.key) or self._grow()) is None:
            pass
        try:
            own = {name: Resident.behind(value) for name, value in inputs.items()}
            outputs = context.serve(own, dict(zip(ranges, sizes, strict=True)), caller)
        except GuardFailed:
            return None
        finally:
            with self._changed:
                self._unused[context] = caller.key
                self._changed.notify_all()
        for output, name in caller.kept.items():
            if isinstance(outputs[output], tvm_ffi.Tensor):
                kept = DeviceArray(outputs[output], self._index)
                outputs[output] = kept.stand_in(name in inspected)
        return outputs

    def warm_up(self, calls: Sequence[tuple[Arrays, Sizes]], callers: int) -> None:
        """Give this many contexts a graph of each call."""
        taken: list[CudaContext] = []
        try:
            with self._warming, recording.invited():
                while len(taken) < min(callers, self._most):
                    if (context := self._borrow(None) or self._grow()) is None:
                        continue
                    taken.append(context)
                    for call in calls:  # first, since memory that grows takes the graphs with it
                        _rehearse(context, *call)
                    for call in calls:
                        _rehearse(context, *call)
                        context.record_last()
        finally:
            with self._changed:
                self._unused.update(dict.fromkeys(taken))
                self._changed.notify_all()

    def _borrow(self, key: Hashable) -> CudaContext | None:
        """None if this caller is to make one."""
        with self._changed:
            self._changed.wait_for(lambda: self._unused or self._made < self._most)
            own = (context for context, last in self._unused.items() if last == key)
            idle = (context for context in self._unused if context.device.memory.is_idle())
            if (context := next(own, None) or next(idle, None)) is None:
                if self._made < self._most:
                    self._made += 1
                    return None
                context = next(iter(self._unused))
            del self._unused[context]
            return context

    def _grow(self) -> CudaContext | None:
        """None if it cannot, as on a full GPU. The contexts that there are then serve everyone."""
        try:
            with self._making:
                context = self._make()
        except BaseException as error:
            with self._changed:
                self._made -= 1
                self._most = self._made if isinstance(error, CollageError) else self._most
                self._changed.notify_all()
            if not isinstance(error, CollageError):
                raise
            warnings.warn(
                f"The module cannot set up another CUDA stream ({first_line(error, 160)}), so its "
                "callers share those that it has.",
                stacklevel=2,
            )
            return None
        assert isinstance(context, CudaContext)
        return context


def _rehearse(context: CudaContext, inputs: Arrays, sizes: Sizes) -> None:
    with contextlib.suppress(GuardFailed):  # it has made the same launches
        context.serve(inputs, sizes)


def _finish(contexts: Mapping[CudaContext, Hashable]) -> None:
    """Plans and engines must outlast the calls that nobody has waited for."""
    for context in contexts:
        with contextlib.suppress(DeviceError):
            context.device.memory.settle()
