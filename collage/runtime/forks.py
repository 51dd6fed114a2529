"""Keeping a fork from hanging on what libraries and engines do with threads and locks.

A child has only the thread that forked. A lock that another held stays locked there, and a thread
pool waits for threads that are gone. Collage's own pool starts afresh in a child by itself.
"""

import contextlib
import ctypes
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Protocol, TypeVar

T = TypeVar("T")
_FORKED_WITHOUT_EXEC = 0x40  # among a process's flags in /proc
_PATIENCE_SECONDS = 60.0
"""How long a fork waits. A call that takes longer may itself be waiting for the fork."""
_SPIN_SECONDS = 1.0


class Survivor(Protocol):
    def after_fork(self) -> None: ...


class _Gate:
    def __init__(self) -> None:
        self.survivors: weakref.WeakSet[Survivor] = weakref.WeakSet()
        self._minds_pools = False
        self._start(forked=is_child())
        os.register_at_fork(
            before=self._close, after_in_parent=self._open, after_in_child=self._restart
        )

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        """Call something that a fork must not interrupt, and that may use a library's threads."""
        # OpenMP keeps its pool with the thread that made it, which may be the one that forked.
        if self._deputy and threading.get_native_id() == self._process:
            return self._deputy.submit(self.undisturbed, function, *arguments).result()
        return self.undisturbed(function, *arguments)

    def undisturbed(self, function: Callable[..., T], *arguments: Any) -> T:
        """Call it on this thread. Another that would fork waits until it has returned."""
        thread = threading.get_ident()
        if thread in self._inside:
            return function(*arguments)
        try:
            with self._turnstile:
                self._inside.add(thread)
            return function(*arguments)
        finally:
            self._inside.discard(thread)

    def mind_pools(self) -> None:
        """Have forks wait for a library's idle threads to sleep, as until then they take locks."""
        self._minds_pools = True

    def _start(self, forked: bool) -> None:
        self._turnstile, self._inside, self._process = threading.RLock(), set[int](), os.getpid()
        self._deputy = ThreadPoolExecutor(1, "collage") if forked else None

    def _close(self) -> None:
        self._turnstile.acquire()
        deadline, me = time.monotonic() + _PATIENCE_SECONDS, {threading.get_ident()}
        while self._inside - me and time.monotonic() < deadline:
            time.sleep(0.001)
        deadline = time.monotonic() + _SPIN_SECONDS
        while self._minds_pools and _is_a_pool_awake() and time.monotonic() < deadline:
            time.sleep(0.001)

    def _open(self) -> None:
        self._turnstile.release()

    def _restart(self) -> None:
        self._start(forked=True)
        for survivor in list(self.survivors):
            survivor.after_fork()


class Lock:
    """A lock that its holder can take again, and that is free in a forked child."""

    def __init__(self) -> None:
        self.after_fork()
        tell_of_forks(self)

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *failure: object) -> None:
        with contextlib.suppress(RuntimeError):  # it was taken before this thread forked
            self._lock.release()

    @contextlib.contextmanager
    def released(self) -> Iterator[None]:
        self.__exit__()
        try:
            yield
        finally:
            self.__enter__()

    def after_fork(self) -> None:
        self._lock = threading.RLock()


def abandon(*objects: object) -> None:
    """Never free these, not even at exit: an engine would try to join its lost threads."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(objects))


def is_child() -> bool:
    """Whether this process is a copy of another, which it may have been before it imported this."""
    try:
        fields = Path("/proc/self/stat").read_text().rpartition(")")[2].split()
    except OSError:
        return True
    return bool(int(fields[6]) & _FORKED_WITHOUT_EXEC)


def _is_a_pool_awake() -> bool:
    """Whether any thread is running that is neither Python's nor Collage's."""
    pythons = {str(thread.native_id) for thread in threading.enumerate()}
    for task in Path("/proc/self/task").iterdir():
        with contextlib.suppress(OSError):  # it has ended
            name, _, rest = (task / "stat").read_text().rpartition(") ")
            if rest[0] in "RD" and task.name not in pythons and not name.endswith("(collage"):
                return True
    return False


_GATE = _Gate()
call, undisturbed, mind_pools = _GATE.call, _GATE.undisturbed, _GATE.mind_pools
tell_of_forks = _GATE.survivors.add
"""Have an object's `after_fork` called in every child, for as long as the object lives."""
