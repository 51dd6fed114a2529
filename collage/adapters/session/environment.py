"""`collage.install`, with the settings that `collage exec` puts in a program's environment."""

import contextlib
import functools
import json
import mmap
import os
import tempfile
from collections import Counter
from pathlib import Path

from collage.adapters.session import hooks, installing
from collage.adapters.session.installation import Installation
from collage.errors import UsageError
from collage.runtime import forks
from collage.runtime.externals import onnxruntime as engine

_COUNTS = b', "calls":%16d, "fallback_calls":%16d, "guarded_calls":%16d}\n'


@functools.cache
def install() -> None:
    modules = list(filter(None, os.environ.get("COLLAGE_MODULES", "").split("\n")))
    record, stats = os.environ.get("COLLAGE_RECORD"), os.environ.get("COLLAGE_STATS")
    installed = installing.start(
        map(Path, modules),
        Path(record) if record else None,
        int(os.environ["COLLAGE_RECORD_BYTES"]),
        os.environ["COLLAGE_STRICT"] == "1",
    )
    files = _CountFiles(installed, Path(stats)) if stats else None
    kind = engine.library().InferenceSession
    construct = kind.__init__

    @functools.wraps(construct)
    def __init__(session: object, *arguments: object, **keywords: object) -> None:
        _note_seen("session")
        try:
            construct(session, *arguments, **keywords)
        except UsageError:  # a module's refusal, which has said enough
            _note_seen("module")
            raise
        if installed.counts:
            _note_seen("module")
        if files and not keywords.get(engine.OWN):
            files.update()
            hooks.observe(session, files.update)

    kind.__init__ = __init__


def _note_seen(what: str) -> None:
    with contextlib.suppress(OSError):  # it is there already, or `collage exec` has ended
        Path(os.environ.get("COLLAGE_SEEN") or os.devnull, what).mkdir()


class _CountFiles:
    """As `Counts` in the bridge: a mapped file for each model, right however the process ends."""

    def __init__(self, installed: Installation, folder: Path) -> None:
        self._installed, self._folder, self._lock = installed, folder, forks.Lock()
        self._start()
        os.register_at_fork(after_in_child=self._start)

    def update(self, feed: object = None) -> None:
        with self._lock, contextlib.suppress(OSError):  # counting must not fail the program
            for sha256, counts in list(self._installed.counts.items()):
                total, before = counts.total(), self._inherited.get(sha256, Counter())
                keys = "calls", "fallback_calls", "guarded_calls"
                numbers = _COUNTS % tuple(total[key] - before[key] for key in keys)
                if sha256 not in self._lines:
                    head = json.dumps({"model": str(counts.model), "sha256": sha256})[:-1]
                    self._lines[sha256] = self._mapped(head.encode() + numbers)
                self._lines[sha256][-len(numbers) :] = numbers

    def _start(self) -> None:
        self._lines: dict[str, mmap.mmap] = {}
        self._inherited = {key: Counter(own.total()) for key, own in self._installed.counts.items()}

    def _mapped(self, line: bytes) -> mmap.mmap:
        self._folder.mkdir(parents=True, exist_ok=True)
        descriptor, _ = tempfile.mkstemp(".json", f"{os.getpid()}-", self._folder)
        with open(descriptor, "wb", buffering=0) as file:
            file.write(line)
            return mmap.mmap(descriptor, len(line))
