"""Jobs in forked copies of this process, where a crash or a hang costs only that job.

They need the compiler's state, which cannot be sent to a worker. They must not use a device.
"""

import contextlib
import ctypes
import faulthandler
import gc
import os
import pickle
import signal
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection, Pipe, wait
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from collage.errors import UsageError, first_line
from collage.workers.process import WorkerError, cause_of_death

T = TypeVar("T")
_SET_PARENT_DEATH_SIGNAL = 1
STUCK_SECONDS = 10.0
"""A fork can inherit a lock that another thread held. One that sleeps this long is tried again."""


def run(
    jobs: Sequence[Callable[[], T]], processes: int, timeout: float
) -> Iterator[tuple[int, T | WorkerError]]:
    """Each job's index and result, as they finish. A fault of the machine is raised instead."""
    due = deque(range(len(jobs)))
    children: dict[Connection, _Child] = {}
    retried: set[int] = set()
    try:
        while due or children:
            while due and len(children) < processes:
                child = _Child(jobs)
                children[child.connection] = child
                child.begin(due.popleft(), timeout)
            soonest = min(child.deadline for child in children.values())
            ready = wait(list(children), min(max(soonest - time.monotonic(), 0), STUCK_SECONDS))
            for connection, child in list(children.items()):
                if connection not in ready and child.index not in retried and child.is_stuck():
                    retried.add(child.index)
                    due.appendleft(child.index)
                    children.pop(connection).stop()
                    continue
                if connection not in ready and time.monotonic() < child.deadline:
                    continue
                index, result = child.index, child.finish(connection in ready, timeout)
                if due and child.pid:
                    child.begin(due.popleft(), timeout)
                else:
                    children.pop(connection).stop()
                if isinstance(result, UsageError | OSError):
                    raise result
                yield index, result
                del result
    finally:
        for child in children.values():
            child.stop()


class _Child:
    def __init__(self, jobs: Sequence[Callable[[], Any]]) -> None:
        self.connection, far = Pipe()
        parent, collecting = os.getpid(), gc.isenabled()
        gc.disable()  # freeing the parent's dead engines there would wait on threads that it lacks
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", DeprecationWarning)  # it needs none of our threads
                self.pid = os.fork()
            if not self.pid:
                gc.freeze()
                gc.enable()
                _serve(jobs, far, parent)
        finally:
            if collecting:
                gc.enable()
        far.close()

    def begin(self, index: int, timeout: float) -> None:
        self.index, self.deadline = index, time.monotonic() + timeout
        self._seen: tuple[object, float] = None, time.monotonic()
        try:
            self.connection.send(index)
        except ConnectionError:
            return  # `finish` says how it died

    def is_stuck(self) -> bool:
        """Whether it has slept since it was last looked at, and waits for no process of its own."""
        (before, then), ticks = self._seen, None
        if time.monotonic() - then < STUCK_SECONDS:
            return False
        with contextlib.suppress(OSError):
            folder = Path(f"/proc/{self.pid}")
            state, *fields = (folder / "stat").read_text().rpartition(")")[2].split()
            if state == "S" and not (folder / f"task/{self.pid}/children").read_text():
                ticks = fields[10:12]
        self._seen = ticks, time.monotonic()
        return ticks is not None and ticks == before

    def finish(self, answered: bool, timeout: float) -> Any:
        if not answered:
            self.stop()
            return WorkerError(f"hung: no answer in {timeout:.0f} s")
        try:
            with open(self.connection.fileno(), "rb", closefd=False) as file:
                return pickle.load(file)
        except (EOFError, OSError, pickle.UnpicklingError):
            return WorkerError(cause_of_death(self.stop()))

    def stop(self) -> int:
        """Its exit code."""
        pid, self.pid = self.pid, 0
        self.connection.close()
        if not pid:
            return 0
        try:
            os.kill(pid, signal.SIGKILL)
            return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        except (ChildProcessError, ProcessLookupError):  # the program reaps its children itself
            return 1


def _serve(jobs: Sequence[Callable[[], Any]], connection: Connection, parent: int) -> NoReturn:
    try:
        ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
        for number in (signal.SIGINT, signal.SIGTERM):  # the parent decides what they mean
            signal.signal(number, signal.SIG_IGN)
        faulthandler.disable()
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
        while os.getppid() == parent:
            job = jobs[connection.recv()]
            try:
                result = job()
            except (UsageError, OSError) as error:
                result = error
            except Exception as error:
                result = WorkerError(f"{type(error).__name__}: {first_line(error)}")
            with open(connection.fileno(), "wb", closefd=False) as file:
                pickle.dump(result, file, 5)  # which copies no array
            del result
    finally:
        os._exit(1)
