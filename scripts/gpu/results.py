"""What the GPU check finds. Each line is printed and written at once, so a cut loses nothing."""

import contextlib
import json
import signal
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

OK, FAILED, UNFINISHED = "ok", "FAILED", "UNFINISHED"
DECLINED = "declined"
"""The library says that it does not support the call."""
SKIPPED = "skipped"
"""It needs TensorRT or PyTorch where that is not installed, or with --no-gpu a card."""
_RING_SECONDS = 5.0


class _OutOfTime(KeyboardInterrupt):
    """Workers and commands are stopped as they are by Ctrl-C."""


class Results:
    def __init__(self, folder: Path, resume: bool, key: str) -> None:
        """With `resume`, what has passed under the same `key` is left out."""
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self._key, self._stage = folder, key, ""
        self._table = ""
        self._counts: Counter[str] = Counter()
        self._faults: list[str] = []
        self._passed = folder / "passed.txt"
        self._passed.touch()
        self._earlier = set(self._passed.read_text().splitlines()) if resume else set()

    def add(self, status: str, subject: str, details: str) -> None:
        print(line := f"{status:8} {subject}: {details}", flush=True)
        row = {"stage": self._stage, "status": status, "subject": subject, "details": details}
        with open(self.folder / "results.jsonl", "a") as file:
            print(json.dumps({"time": time.strftime("%FT%T")} | row), file=file)
        self._counts[status] += 1
        if status in (FAILED, UNFINISHED):
            self._faults.append(line)

    @contextlib.contextmanager
    def stage(self, name: str, seconds: float) -> Iterator[None]:
        def ring(*_: Any) -> None:
            raise _OutOfTime

        print(f"\n== {name}", flush=True)
        self._stage = name
        signal.signal(signal.SIGALRM, ring)
        try:
            try:
                # It repeats, since Python drops what is raised in a finalizer or a fork's hook.
                signal.setitimer(signal.ITIMER_REAL, seconds, _RING_SECONDS)
                yield
            finally:
                signal.setitimer(signal.ITIMER_REAL, 0)
        except _OutOfTime:
            self.add(UNFINISHED, name, f"stopped after {seconds:.0f} s. Go on with --resume")

    def is_due(self, subject: str) -> bool:
        if passed := self._mark(subject) in self._earlier:
            self.add(OK, subject, "passed in an earlier run")
        return not passed

    @contextlib.contextmanager
    def unit(self, subject: str) -> Iterator[None]:
        """A case or a model, which is what `resume` leaves out or repeats."""
        faults, mark = len(self._faults), self._mark(subject)
        marks = [line for line in self._passed.read_text().splitlines() if line != mark]
        self._passed.write_text("".join(f"{line}\n" for line in marks))
        yield
        if len(self._faults) == faults:
            with open(self._passed, "a") as file:
                print(mark, file=file)

    def add_row(self, key: str, row: dict[str, str]) -> None:
        """A row of the benchmark's table, in place of any earlier one with its key."""
        stored = self.folder / "table.json"
        rows = (json.loads(stored.read_text()) if stored.exists() else {}) | {key: row}
        stored.write_text(json.dumps(rows, indent=1))
        lines = [row, ["---"] * len(row), *(each.values() for each in rows.values())]
        self._table = "".join(f"| {' | '.join(cells)} |\n" for cells in lines)
        (self.folder / "table.md").write_text(self._table)

    def finish(self) -> bool:
        """Repeat the faults, which may have scrolled away, and say whether all is well."""
        if self._table:
            print(f"\nMilliseconds, with host arrays in and out\n{self._table}", end="")
        counts = ", ".join(f"{count} {status}" for status, count in sorted(self._counts.items()))
        print("", *self._faults, f"{counts or 'Nothing was checked'}. See {self.folder}", sep="\n")
        return not self._faults and self._counts[OK] > 0

    def _mark(self, subject: str) -> str:
        return json.dumps([self._key, self._stage, subject])
