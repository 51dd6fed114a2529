"""A file of verdicts, one JSON object a line, from which a long run of checks can go on."""

import argparse
import json
import math
import sys
import time
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

from collage.workers.scratch import keeping_worker

FORMAT = 1
Row = dict[str, Any]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("log", type=Path, help="the file of verdicts, which is added to")
    parser.add_argument("--seconds", type=float, default=math.inf, help="start none after this")
    parser.add_argument("--cache-dir", type=Path)


class Log:
    """A later row of a name replaces an earlier one."""

    def __init__(self, path: Path, subject: str, seconds: float) -> None:
        self._path, self._end = path, time.monotonic() + seconds
        self._header = {"format": FORMAT, "subject": subject}
        self.rows: dict[str, Row] = {}
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with open(path, "a+") as file:
                file.seek(0)
                rows = [json.loads(line) for line in file]
            if not rows:
                self._write(self._header)
            elif rows[0] != self._header:
                raise ValueError
            self.rows = {row["name"]: row for row in rows[1:]}
        except OSError as error:
            self._refuse(f"Cannot use {path}: {error.strerror}.")
        except (LookupError, TypeError, ValueError):
            self._refuse(f"{path} is not a whole log of {subject}.")

    def is_due(self, name: str, again: Collection[str]) -> bool:
        return name not in self.rows or self.rows[name]["verdict"] in again

    def add(self, name: str, **row: Any) -> None:
        self.rows[name] = {"name": name} | row
        self._write(self.rows[name])

    def run(self, name: str, judge: Callable[[Any], Row], subject: Any) -> bool:
        """Record one verdict, unless the time is up. A crash leaves it recorded as a failure."""
        if (begun := time.monotonic()) > self._end:
            return False
        self.add(name, verdict="failed", reason="the run ended during it")
        row = judge(subject)
        self.add(name, seconds=round(time.monotonic() - begun, 2), **row)
        return True

    def run_all(
        self, subjects: Mapping[str, Any], check: Callable[[Any], Row], again: bool
    ) -> dict[str, Row]:
        """The rows of those that have passed, now or before. `check` raises for one that fails."""

        def judge(subject: Any) -> Row:
            try:
                return {"verdict": "passed"} | check(subject)
            except Exception as error:
                return self.failure(error)

        with keeping_worker():
            for name, subject in subjects.items():
                if self.is_due(name, ["failed"] * again) and not self.run(name, judge, subject):
                    break
        rows = {name: self.rows[name] for name in subjects if name in self.rows}
        self.show(rows, ["failed"])
        passed = {name: row for name, row in rows.items() if row["verdict"] == "passed"}
        print(f"{len(passed)} of {len(subjects)} pass, and {len(rows) - len(passed)} fail.")
        return passed

    @staticmethod
    def failure(error: Exception) -> Row:
        text = " ".join(str(error).split())[:600]
        return {"verdict": "failed", "reason": f"{type(error).__name__}: {text}"}

    @staticmethod
    def show(rows: Mapping[str, Row], verdicts: Collection[str]) -> None:
        for name, row in rows.items():
            if row["verdict"] in verdicts:
                print(f"{row['verdict']} {name}: {row['reason']}")

    def _write(self, row: Row) -> None:
        with open(self._path, "a") as file:
            file.write(json.dumps(row) + "\n")

    @staticmethod
    def _refuse(cause: str) -> None:
        print(f"{cause} Name another file.", file=sys.stderr)
        sys.exit(2)
