"""Progress on stderr: bars on a terminal, and plain lines in a log."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_SECONDS_BETWEEN_LINES = 15


class Progress:
    def __init__(self, shown: bool | None) -> None:
        self._terminal = sys.stderr is not None and sys.stderr.isatty()
        self._shown = self._terminal if shown is None else shown

    def say(self, text: str) -> None:
        if self._shown:
            print(text, file=sys.stderr, flush=True)

    @contextmanager
    def task(self, label: str, total: int) -> Iterator[Callable[[int], None]]:
        """Gives the function to call with each amount done."""
        if not (self._shown and self._terminal):
            self.say(f"{label}: {total} to do")
            yield self._logger(label, total)
            return
        from rich import console, progress

        columns = (
            progress.TextColumn(label),
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TimeRemainingColumn(elapsed_when_finished=True),
        )
        # Drawn only between measurements, since a drawing thread would disturb them.
        screen = console.Console(stderr=True)
        with progress.Progress(*columns, console=screen, auto_refresh=False) as bar:
            task = bar.add_task(label, total=total)
            yield lambda amount: bar.update(task, advance=amount, refresh=True)

    def _logger(self, label: str, total: int) -> Callable[[int], None]:
        start = last = time.monotonic()
        done = 0

        def advance(amount: int) -> None:
            nonlocal done, last
            done += amount
            if (now := time.monotonic()) - last > _SECONDS_BETWEEN_LINES and 0 < done < total:
                self.say(
                    f"{label}: {done}/{total}, {(now - start) / done * (total - done):.0f} s left"
                )
                last = now

        return advance
