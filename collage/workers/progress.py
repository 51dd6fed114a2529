"""Progress on stderr: one bar on a terminal, and a plain line now and then in a log."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator

_SECONDS_BETWEEN_LINES = 15
_LATE = 0.15  # of the time that a stage has taken: what is left of one that is past its forecast


class Progress:
    """The time left goes by forecasts, scaled by how long the earlier stages really took."""

    def __init__(self, shown: bool | None) -> None:
        self._terminal = sys.stderr is not None and sys.stderr.isatty()
        self.shown = self._terminal if shown is None else shown
        self._start = self._stage_start = self._last_line = time.monotonic()
        self._stage = self._later = self._forecast = self._spent = self._share = 0.0
        self._label, self._exits = "", contextlib.ExitStack()
        self._draw: Callable[[str, float, str], None] | None = None

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, *_: object) -> None:
        self._exits.close()

    def say(self, text: str) -> None:
        """A line that stays."""
        if self.shown:
            print(text, file=sys.stderr, flush=True)

    def stage(self, seconds: float, later: float) -> None:
        """One begins that is forecast to take so long, with so much more after it."""
        now = time.monotonic()
        if self._stage:
            self._forecast += self._stage
            self._spent += now - self._stage_start
        self._stage_start, self._stage, self._later = now, seconds, later

    def doing(self, label: str = "") -> None:
        """Called only between measurements, since a drawing thread would disturb them."""
        self._label, now = label or self._label, time.monotonic()
        if not (self.shown and self._stage):
            return
        pace, taken = (
            self._spent / self._forecast if self._forecast else 1.0,
            now - self._stage_start,
        )
        left = max(self._stage * pace - taken, _LATE * taken) + self._later * pace
        self._share = max(self._share, (now - self._start) / (now - self._start + left))
        words = f"about {left:.0f} s left" if left < 120 else f"about {left / 60:.0f} min left"
        if self._terminal:
            self._draw = self._draw or self._bar()
            self._draw(self._label, self._share, words)
        elif now - self._last_line > _SECONDS_BETWEEN_LINES:
            self._last_line = now
            self.say(f"{self._label}: {words}")

    @contextlib.contextmanager
    def task(self, label: str, total: int) -> Iterator[Callable[[int], None]]:
        """Gives the function to call with each amount done."""
        done = 0

        def advance(amount: int) -> None:
            nonlocal done
            done += amount
            self.doing(f"{label} {done} of {total}")

        advance(0)
        yield advance

    def _bar(self) -> Callable[[str, float, str], None]:
        from rich import console, progress

        label, left = (progress.TextColumn(f"{{task.fields[{n}]}}", markup=False) for n in "ab")
        columns, screen = (progress.BarColumn(), left, label), console.Console(stderr=True)
        bar = progress.Progress(
            *columns, console=screen, auto_refresh=False, transient=True, redirect_stdout=False
        )
        task = self._exits.enter_context(bar).add_task("", total=1.0, a="", b="")
        return lambda a, share, b: bar.update(task, completed=share, refresh=True, a=a, b=b)
