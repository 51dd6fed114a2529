"""A Dask worker's side of the cluster: what its device is, and running one job at a time on it."""

import contextlib
import dataclasses
import fcntl
import functools
import hashlib
import importlib.metadata
import os
import pickle
import socket
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from collage.errors import UnavailableError, first_line
from collage.runtime import host
from collage.runtime.cuda import api as cuda_api
from collage.workers.process import Request, Worker, WorkerError
from collage.workers.scratch import local_worker, scratch

_SOURCES = (".py", ".cc", ".h")
_LIBRARIES = ("apache-tvm", "mkl", "nvidia-cu", "onednn", "onnxruntime", "openvino", "tensorrt")
_FOR_LIFE = contextlib.ExitStack()


@dataclass(frozen=True)
class Kind:
    """Equal for workers whose costs can be mixed."""

    target: str
    processor: host.Processor
    gpu: cuda_api.Gpu | None
    software: tuple[tuple[str, str], ...]

    def differs(self) -> str | None:
        """Why what is built here cannot be measured there, or None."""
        if self.processor.machine != host.processor().machine:
            return f"it is {self.processor.machine}, and kernels are linked on this machine"
        theirs = dict(self.software)
        for name, version in _software():
            if theirs.get(name) != version:
                return f"its {name} is {theirs.get(name, 'missing')}, not {version}"
        return None


Description = dict[Kind, str]
"""For each kind of device that a worker has, which one it is."""


def describe() -> Description:
    processor, name = host.processor(), socket.gethostname()
    found = {Kind("cpu", processor, None, _software()): f"{name} {_parts('cpu')}"}
    with contextlib.suppress(UnavailableError):
        found[Kind("cuda", processor, cuda_api.gpu(), _software())] = f"{name} {_parts('cuda')}"
    return found


@contextlib.contextmanager
def holding(target: str) -> Iterator[None]:
    """Have this process's device to oneself, among the user's workers and runs on this machine."""
    folder = Path(tempfile.gettempdir(), f"collage-devices-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    with contextlib.ExitStack() as stack:
        for part in _parts(target):
            fcntl.flock(stack.enter_context(open(folder / part, "a")), fcntl.LOCK_EX)
        yield


def perform(payload: bytes, target: str) -> bytes:
    """The Dask task. Both ways it is bytes, so that Dask does not look inside."""
    with holding(target):
        try:
            return pickle.dumps(pickle.loads(payload)())
        except Exception as error:
            try:
                return pickle.dumps(error)
            except Exception:
                return pickle.dumps(WorkerError(f"failed to run: {first_line(error)}"))


def portable(request: Request) -> tuple[Request, dict[int, bytes]]:
    """A request, and the contents of those arguments that are files on this machine."""
    paths = {index: item for index, item in enumerate(request.arguments) if isinstance(item, Path)}
    return dataclasses.replace(request, label=None), {i: p.read_bytes() for i, p in paths.items()}


def serve(request: Request, files: dict[int, bytes]) -> Any:
    arguments = list(request.arguments)
    with scratch() if files else contextlib.nullcontext(Path()) as folder:
        for index, data in files.items():
            arguments[index] = folder / str(index)
            arguments[index].write_bytes(data)
        return _worker().call(request.job, *arguments, timeout=request.timeout)


@functools.cache
def _worker() -> Worker:
    return _FOR_LIFE.enter_context(local_worker())


def _parts(target: str) -> list[str]:
    """What two measurements must not share: any core, or the GPU."""
    if target == "cpu":
        return [f"core-{core}" for core in sorted(os.sched_getaffinity(0))]
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    return [f"gpu-{hashlib.sha256(visible.strip().encode()).hexdigest()[:8]}"]


@functools.cache
def _software() -> tuple[tuple[str, str], ...]:
    """The libraries' versions, and a hash of Collage's own runtime half."""
    code = hashlib.sha256()
    for path in sorted(p for p in Path(host.__file__).parent.rglob("*") if p.suffix in _SOURCES):
        code.update(path.read_bytes())
    versions = {"collage": code.hexdigest()[:12]}
    for package in importlib.metadata.distributions():
        if (name := (package.name or "").lower().replace("_", "-")).startswith(_LIBRARIES):
            versions.setdefault(name, package.version)
    return tuple(sorted(versions.items()))
