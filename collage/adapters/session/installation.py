"""What one call of `collage.install` has set up, and what it has served since."""

import warnings
import weakref
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from collage.api.module import Module
from collage.errors import ModuleFileError, UsageError
from collage.runtime import forks, source
from collage.runtime.externals import onnxruntime as engine
from collage.runtime.format import archive

ACTIVE: list["Installation"] = []


class Counts:
    """The calls to one model, over all its sessions. Those that are gone keep no module alive."""

    def __init__(self, model: Path) -> None:
        self.model, self._lock = model, forks.Lock()
        self._modules: set[Module] = set()
        self._others = Counter(calls=0, fallback_calls=0, guarded_calls=0)

    def follow(self, session: object, module: Module) -> None:
        with self._lock:
            self._modules.add(module)
        weakref.finalize(session, self._close, module).atexit = False

    def count_fallback(self, feed: object = None) -> None:
        with self._lock:
            self._others.update(calls=1, fallback_calls=1)

    def total(self) -> dict[str, int]:
        with self._lock:
            total, modules = self._others.copy(), list(self._modules)
        for module in modules:
            total.update(module.stats)
        return dict(total)

    def _close(self, module: Module) -> None:
        with self._lock:
            self._modules.remove(module)
            self._others.update(module.stats)


@dataclass(eq=False)
class Installation:
    """It lasts until `undo`, or the end of its `with` block. Existing sessions do not change."""

    record: Path | None
    record_bytes: int
    strict: bool
    start_engine: bool = False
    modules: dict[Path, dict[str, Any]] = field(default_factory=dict, repr=False)
    """Each file's metadata."""
    counts: dict[str, Counts] = field(default_factory=dict, repr=False)
    """By the hash of each model that a module is meant for, once a session has opened it."""
    _warned: set[str] = field(default_factory=set, repr=False)

    @property
    def stats(self) -> dict[str, dict[str, int]]:
        """`module.stats` by each model's file name. What ONNX Runtime serves is a fallback call."""
        counts = list(self.counts.values())
        names = source.short_names([each.model for each in counts], "/")
        return {name: each.total() for name, each in zip(names, counts, strict=True)}

    def undo(self) -> None:
        if self in ACTIVE:
            ACTIVE.remove(self)
            kind = engine.library().InferenceSession
            if not ACTIVE:
                kind.__init__ = getattr(kind.__init__, "__wrapped__", kind.__init__)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *failure: object) -> None:
        self.undo()

    def add(self, file: Path) -> None:
        try:
            metadata = archive.read_metadata(file)
        except ModuleFileError as error:
            self.give_way(file, str(error))
            return
        if "source" in metadata:
            self.modules[file] = metadata
        else:
            self.give_way(file, "it does not say which file it was made from. Optimize that again.")

    def give_way(self, path: Path, cause: str, kind: type[UsageError] = ModuleFileError) -> None:
        """Say once that ONNX Runtime takes a module's place or, if strict, refuse that."""
        if self.strict:
            raise kind(f"{path} cannot be used: {cause} Without strict, ONNX Runtime would serve.")
        text = f"{path} is not used: {cause} ONNX Runtime runs the model."
        if text not in self._warned:
            self._warned.add(text)
            warnings.warn(text, stacklevel=2)
