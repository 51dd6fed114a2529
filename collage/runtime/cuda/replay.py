"""Replaying a whole call as one CUDA graph, and timing it with CUDA events."""

import contextlib
import ctypes
import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from collage.errors import DeviceError, first_line
from collage.runtime.cuda import api as cuda_api
from collage.runtime.cuda.memory import ON_DEVICE, Memory, Owner
from collage.runtime.ffi import tvm_ffi

_RELAXED = 2  # other threads, and our own finalizers, may call CUDA during a capture
_REPEATS, _SHORT_SECONDS = 10, 1e-3
_FINEST_SECONDS = 1e-8  # less than the events can tell from nothing
_CALLS_TO_RETRY = 16


class Replay(Owner):
    """A call whose memory stays where it is. Calling it enqueues the work and gives its tensors.

    Making it runs the call once. Its device must be selected for that, and for every method.
    """

    def __init__(self, call: Callable[[], Any], memory: Memory) -> None:
        super().__init__()
        self.released = False
        """Whether its graphs are gone, so that it must not be called again."""
        self._call, self._memory, self._api = call, memory, memory.api
        self._enqueue: Callable[[], Any] | None = None
        self._patience = self._calls_left = _CALLS_TO_RETRY
        self._timer: _Timer | None = None
        # Kernels load and libraries set themselves up on first use, which cannot be captured.
        self.results = self._launch()
        memory.wait()
        memory.graphs.add(self)
        self._try_capture()

    @property
    def captured(self) -> bool:
        """Whether it replays a graph, as opposed to launching each kernel."""
        return self._enqueue is not None

    def __call__(self) -> Any:
        if self._enqueue:
            self._enqueue()
            return self.results
        self._launch()
        self._calls_left -= 1
        if self._calls_left <= 0 and self._memory.may_record:  # what spoiled it may be over
            self._patience = self._calls_left = 2 * self._patience
            self._try_capture()
        return self.results

    def release(self) -> None:
        self.released, self._timer = True, None
        super().release()

    def seconds(self, cold: bool, inputs: Sequence[tuple[int, int]]) -> float:
        """What the call adds to a graph. `inputs` are the addresses and lengths that it reads."""
        self._timer = self._timer or _Timer(self._call, self._memory, inputs, self.captured)
        return self._timer.seconds(cold)

    def _launch(self) -> Any:
        return launch_on(self._memory, self._call)

    def _try_capture(self) -> None:
        try:
            self._enqueue = _capture(self._launch, self._memory, self)
        except Exception as error:
            self._launch()  # if this fails too, capturing was not the trouble
            self._memory.wait()
            if not self._memory.capture_failed:
                self._memory.capture_failed = True
                warnings.warn(
                    f"CUDA graph capture failed ({first_line(error, 160)}), so each kernel is "
                    "launched by itself until a later try succeeds. The answers are the same, "
                    "but calls take longer.",
                    stacklevel=2,
                )


class _Timer(Owner):
    """Every group is timed by one rule, as it would run in a model.

    Before each run, L2 is overwritten if the model's weights do not fit in it, and then the inputs
    are written, as the group before would have. The same graph without the runs is timed too, and
    taken off, so that neither this preparation nor the graph's launch is part of the cost.
    """

    def __init__(
        self,
        call: Callable[[], Any],
        memory: Memory,
        inputs: Sequence[tuple[int, int]],
        as_graph: bool,
    ) -> None:
        super().__init__()
        self._call, self._memory, self._as_graph, api = call, memory, as_graph, memory.api
        self._graphs: dict[tuple[int, bool, bool], Callable[[], Any]] = {}
        self._events = [self.own(api.create("cudaEventCreate"), api.cudaEventDestroy) for _ in "ab"]
        self._copies = []
        for address, size in inputs:
            saved = self.own(api.create("cudaMalloc", max(size, 1)), api.cudaFree)
            memory.copy(saved, address, size, ON_DEVICE)
            self._copies.append((address, saved, size))
        self._byte = self.own(api.create("cudaMalloc", 1), api.cudaFree)
        self._count = _REPEATS if self._elapsed(1, False, True) < _SHORT_SECONDS else 1

    def seconds(self, cold: bool) -> float:
        both, rest = (self._elapsed(self._count, cold, work) for work in (True, False))
        return max((both - rest) / self._count, _FINEST_SECONDS)

    def _elapsed(self, count: int, cold: bool, work: bool) -> float:
        memory, api, key = self._memory, self._memory.api, (count, cold, work)
        # One byte when warm, so that no graph is empty.
        ballast, size = _ballast(memory.index)[1:] if cold else (self._byte, 1)

        def sequence() -> None:
            for _ in range(count):
                api.cudaMemsetAsync(ballast, 0, size, memory.stream)
                for address, saved, length in self._copies:
                    memory.copy(address, saved, length, ON_DEVICE)
                if work:
                    launch_on(memory, self._call)

        if self._as_graph and key not in self._graphs:
            self._graphs[key] = _capture(sequence, memory, self)
            self._graphs[key]()  # a graph's first launch uploads it
        (start, end), ms = self._events, ctypes.c_float()
        api.cudaEventRecord(start, memory.stream)
        self._graphs.get(key, sequence)()
        api.cudaEventRecord(end, memory.stream)
        api.cudaEventSynchronize(end)
        api.cudaEventElapsedTime(ctypes.byref(ms), start, end)
        return ms.value / 1e3


def launch_on(memory: Memory, call: Callable[[], Any]) -> Any:
    """Enqueue a call's kernels one by one."""
    with tvm_ffi.use_raw_stream(tvm_ffi.device("cuda", memory.index), memory.stream):
        return call()


def _capture(launch: Callable[[], Any], memory: Memory, owner: Owner) -> Callable[[], Any]:
    api, stream, graph = memory.api, memory.stream, ctypes.c_void_p()
    api.cudaStreamBeginCapture(stream, _RELAXED)
    try:
        try:
            launch()
        except BaseException:
            with contextlib.suppress(DeviceError):  # it would say only that the capture is spoiled
                api.cudaStreamEndCapture(stream, ctypes.byref(graph))
            raise
        api.cudaStreamEndCapture(stream, ctypes.byref(graph))
        executable = api.create("cudaGraphInstantiate", graph, 0)
    finally:
        if graph:
            with contextlib.suppress(DeviceError):
                api.cudaGraphDestroy(graph)
    owner.own(executable, api.cudaGraphExecDestroy)
    return functools.partial(api.cudaGraphLaunch, executable, stream)


@functools.cache
def _ballast(index: int) -> tuple[Memory, int, int]:
    """Enough memory that writing it pushes everything else out of L2: its address and length."""
    memory, size = Memory(index), 2 * cuda_api.gpu(index).l2_bytes
    return memory, memory.allocate(size), size
