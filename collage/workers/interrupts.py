"""Ctrl-C and SIGTERM: the first ends the search, and none can then lose what it has found."""

import contextlib
import math
import signal
import threading
import time
from collections.abc import Iterator, Sequence
from contextvars import ContextVar

_SAME_REQUEST_SECONDS = 1.0  # `timeout` signals a command, and then its whole group


class Terminated(KeyboardInterrupt):
    """The process was sent SIGTERM."""


class Interrupts:
    """The handler of some signals. It raises `KeyboardInterrupt`, unless it is told not to."""

    def __init__(self, signals: Sequence[signal.Signals]) -> None:
        self._signals, self._last = signals, -math.inf

    def allow(self) -> None:
        for number in self._signals:
            signal.signal(number, self._raise)

    def ignore(self) -> None:
        """Child processes inherit this, so a signal to the whole group spares the linker too."""
        for number in self._signals:
            signal.signal(number, signal.SIG_IGN)

    def _raise(self, number: int, frame: object) -> None:
        if time.monotonic() - self._last > _SAME_REQUEST_SECONDS:
            self._last = time.monotonic()
            raise Terminated if number == signal.SIGTERM else KeyboardInterrupt


_OUTER: ContextVar[Interrupts | None] = ContextVar("interrupts", default=None)


@contextlib.contextmanager
def handled(terminate: bool = True) -> Iterator[Interrupts]:
    """Take over the signals that raise `KeyboardInterrupt` and, with `terminate`, SIGTERM.

    A handler of the program's own stays, and so do all of them on any thread but the main one.
    Inside another use of this, the outer one goes on.
    """
    if threading.current_thread() is not threading.main_thread():
        yield Interrupts(())
        return
    if outer := _OUTER.get():
        yield outer
        return
    replaceable = (signal.default_int_handler, *([signal.SIG_DFL] if terminate else ()))
    before = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    before = {number: handler for number, handler in before.items() if handler in replaceable}
    interrupts = Interrupts(list(before))
    token = _OUTER.set(interrupts)
    try:
        interrupts.allow()
        yield interrupts
    finally:
        _OUTER.reset(token)
        for number, handler in before.items():
            signal.signal(number, handler)
