"""The check's jobs for how a module is called: its copies, a caller's stream and tensors, threads.

Each gives a status and details, as those of `gpu_verify` do.
"""

import contextlib
import ctypes
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from unittest import mock

import collage
from collage.runtime.compare import Tolerance, compare
from collage.runtime.cuda.api import cudart
from collage.runtime.cuda.context import CudaContext
from collage.runtime.cuda.memory import ON_DEVICE, TO_DEVICE, Memory, span
from collage.runtime.spec import Arrays

from .results import FAILED, OK, SKIPPED
from .verify import Saved, Wrong, without_pytorch

_ROUNDS, _THREADS = 8, 4
_MEETING_SECONDS = 60.0  # for each thread to set up its stream
_DELAY_BYTES = 1 << 24  # clearing these keeps a stream busy, so that a missing wait shows
_WATCHED = ("cudaMalloc", "cudaMallocHost", "cudaMemcpyAsync", "cudaStreamSynchronize")


def check(name: str, saved: Saved) -> tuple[str, str]:
    try:
        return CHECKS[name](collage.load(saved.path), saved)
    except Wrong as wrong:
        return FAILED, str(wrong)


def _host_arrays(module: collage.Module, saved: Saved) -> tuple[str, str]:
    module.run(saved.samples[0][0])
    with _watching() as calls:
        results = [module.run(inputs) for inputs, _ in saved.samples]
    _compare(results, saved)
    _expect(calls, cudaStreamSynchronize=len(results), cudaMalloc=0, cudaMallocHost=0)
    for target, source, _, direction, _ in (c.args for c in calls["cudaMemcpyAsync"].mock_calls):
        address = ctypes.c_void_p(source if direction == TO_DEVICE else target)
        if cudart().dll.cudaHostGetFlags(ctypes.byref(ctypes.c_uint()), address):
            cudart().dll.cudaGetLastError()
            raise Wrong("a copy uses host memory that is not pinned")
    return OK, "every copy is from or to pinned memory, and a call waits once"


def _pooled_outputs(module: collage.Module, saved: Saved) -> tuple[str, str]:
    own = Memory()
    feeds = [_uploaded(own, inputs) for inputs, _ in saved.samples]
    own.wait()
    kept = module.run(feeds[0])
    module.run(feeds[-1])
    with _watching() as calls:
        for _ in range(_ROUNDS):
            module.run(feeds[-1])
    _expect(calls, cudaStreamSynchronize=_ROUNDS, cudaMalloc=0)
    _compare([_downloaded(own, each) for each in (kept, *map(module.run, feeds[1:]))], saved)
    return OK, "outputs' memory is used again, but not while it is held"


def _callers_stream(module: collage.Module, saved: Saved) -> tuple[str, str]:
    """Only the order of the stream keeps each call's inputs from being read too early."""
    own = Memory()
    delay = own.allocate(_DELAY_BYTES)
    sources = [_uploaded(own, inputs) for inputs, _ in saved.samples]
    feed = _uploaded(own, {name: x * 0 for name, x in saved.samples[0][0].items()})
    results = [_uploaded(own, {n: y * 0 for n, y in want.items()}) for _, want in saved.samples]
    with _watching() as calls:
        for source, into in zip(sources, results, strict=True):
            own.api.cudaMemsetAsync(delay, 0, _DELAY_BYTES, own.stream)
            for name, tensor in source.items():
                own.copy(feed[name].data_ptr(), *span(tensor), ON_DEVICE)
            module.run(feed, into=into, cuda_stream=own.stream)
    _expect(calls, cudaStreamSynchronize=0, cudaMalloc=0)
    _compare([_downloaded(own, into) for into in results], saved)
    return OK, "calls keep to its order, with no wait and no allocation"


def _threads(module: collage.Module, saved: Saved) -> tuple[str, str]:
    """No thread's first call ends before all have begun theirs, so each needs its own stream."""
    serve, meeting, streams = CudaContext.serve, threading.Barrier(_THREADS), dict[int, int]()

    def meet(context: CudaContext, *call: Any) -> Arrays:
        if threading.get_ident() not in streams:
            streams[threading.get_ident()] = context.device.stream
            with contextlib.suppress(threading.BrokenBarrierError):
                meeting.wait(_MEETING_SECONDS)
        return serve(context, *call)

    def work(_: int) -> None:
        for _ in range(_ROUNDS):
            _compare([module.run(inputs) for inputs, _ in saved.samples], saved)

    with mock.patch.object(CudaContext, "serve", meet), ThreadPoolExecutor(_THREADS) as pool:
        list(pool.map(work, range(_THREADS)))
    if (count := len(set(streams.values()))) != _THREADS:
        raise Wrong(f"{_THREADS} callers at once ran on {count} streams")
    return OK, f"{_THREADS} callers ran at once, on a stream each"


def _pytorch(module: collage.Module, saved: Saved) -> tuple[str, str]:
    if why := without_pytorch():
        return SKIPPED, why
    import torch

    for stream in (torch.cuda.default_stream(), torch.cuda.Stream()):
        pooled, given = [], []
        with torch.cuda.stream(stream):
            for inputs, expected in saved.samples:
                feed = {name: torch.tensor(x, device="cuda") for name, x in inputs.items()}
                outputs = module.run(feed, cuda_stream=stream)
                pooled.append({name: torch.from_dlpack(y).clone() for name, y in outputs.items()})
                into = {name: torch.tensor(y * 0, device="cuda") for name, y in expected.items()}
                given.append(module.run(feed, into=into, cuda_stream=stream))
            for results in (pooled, given):
                _compare([{n: y.cpu().numpy() for n, y in r.items()} for r in results], saved)
    return OK, "its tensors and streams give the right answers"


CHECKS: dict[str, Callable[[collage.Module, Saved], tuple[str, str]]] = {
    "host arrays": _host_arrays,
    "pooled outputs": _pooled_outputs,
    "a caller's stream and outputs": _callers_stream,
    "threads": _threads,
    "PyTorch": _pytorch,
}


@contextlib.contextmanager
def _watching() -> Iterator[dict[str, Any]]:
    """Collage's calls of some of CUDA's functions, which are made all the same."""
    api = cudart()
    calls = {name: mock.Mock(wraps=getattr(api, name)) for name in _WATCHED}
    with mock.patch.multiple(api, **calls):
        yield calls


def _expect(calls: dict[str, Any], **counts: int) -> None:
    for name, count in counts.items():
        if calls[name].call_count != count:
            raise Wrong(f"{calls[name].call_count} calls of {name}, where {count} are due")


def _compare(results: list[Arrays], saved: Saved) -> None:
    for outputs, (_, expected) in zip(results, saved.samples, strict=True):
        if fault := compare(outputs, expected, Tolerance(saved.rtol)).fault:
            raise Wrong(fault)


def _uploaded(memory: Memory, arrays: Arrays) -> Arrays:
    return {n: memory.tensor(memory.upload(x), x.shape, x.dtype.name) for n, x in arrays.items()}


def _downloaded(memory: Memory, tensors: Arrays) -> Arrays:
    return {name: memory.download(tensor) for name, tensor in tensors.items()}
