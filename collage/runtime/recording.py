"""A recording of one model's calls: which calls its folder keeps, and how they are stored.

docs/formats.md describes it for writers in other languages.
"""

import contextlib
import fcntl
import io
import os
import re
import zipfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Self

import numpy as np

from collage.errors import InputError
from collage.runtime.files import replacing
from collage.runtime.inputs import read_npz
from collage.runtime.spec import Arrays

FORMAT = 2
MEGABYTES = 200
TICKETS = 1 << 64
"""Each call draws a ticket below this. Those with the lowest are a uniform sample of them all."""
NOTE, COPY, GIVEN_AS_BYTES = "model.txt", "model.onnx", "a model given as bytes"

_SAMPLE = 48
_INDEX, _LOCK, _TEXT, _BRIDGED = "index.txt", "lock", ".utf8", "bridged"
_CALL = re.compile(r"[0-9a-f]{16}\.npz")


@dataclass(frozen=True)
class Entry:
    ticket: int
    sizes: Mapping[str, int]
    """Its `bytes`, and what else calls can be extreme in."""

    @property
    def bytes(self) -> int:
        return self.sizes["bytes"]

    @property
    def name(self) -> str:
        return f"{self.ticket:016x}.npz"


@dataclass(frozen=True)
class Index:
    limit: int = TICKETS - 1
    """The sample is every call that ever drew a ticket below this."""
    entries: list[Entry] = field(default_factory=list)

    @classmethod
    def read(cls, folder: Path) -> Self:
        """An empty one, if the folder has none: version 1 had no index."""
        try:
            head, *lines = (folder / _INDEX).read_text().splitlines()
            if (version := int(head.split()[1])) <= FORMAT:
                return cls(int(head.split()[3], 16), list(map(_entry, lines)))
        except FileNotFoundError:
            return cls()
        except (LookupError, ValueError):
            raise InputError(f"{folder / _INDEX} is damaged. Record in a new folder.") from None
        raise InputError(f"{folder} is a recording of version {version}. Upgrade Collage.")

    def text(self) -> str:
        lines = [f"recording {FORMAT} limit {self.limit:016x}"]
        for entry in self.entries:
            sizes = (f"{key}={size}" for key, size in entry.sizes.items())
            lines.append(" ".join([f"{entry.ticket:016x}", *sizes]))
        return "\n".join([*lines, ""])

    def adding(self, new: Entry, most_bytes: int) -> "Index":
        """The extremes take up to half of the bytes, the largest call first. Then the sample."""
        entries = sorted([*self.entries, new], key=lambda entry: entry.ticket)
        kept: dict[int, Entry] = {}

        def keep(entry: Entry, room: float) -> bool:
            if sum(each.bytes for each in (kept | {entry.ticket: entry}).values()) <= room:
                kept[entry.ticket] = entry
            return entry.ticket in kept

        for key in dict.fromkeys(key for entry in entries for key in ("bytes", *entry.sizes)):
            having = [entry for entry in entries if key in entry.sizes]
            for pick in (max, min):
                keep(pick(having, key=lambda entry: entry.sizes[key]), most_bytes / 2)
        for count, entry in enumerate(each for each in entries if each.ticket < self.limit):
            if count == _SAMPLE or not keep(entry, most_bytes):
                return Index(entry.ticket, list(kept.values()))
        return Index(self.limit, list(kept.values()))


def add(folder: Path, entry: Entry, call: Callable[[], Arrays], most_bytes: int) -> Index:
    """Offer a call to a folder, which processes may share. It is read only if it is kept."""
    with _locked(folder):
        before = Index.read(folder)
        if (index := before.adding(entry, most_bytes)) == before:
            return index
        if entry in index.entries:
            with _private(folder / entry.name) as file:
                _write_call(file, call())
        with _private(folder / _INDEX) as file:
            file.write(index.text().encode())
        names = {each.name for each in index.entries}
        for path in folder.iterdir():  # what has been pushed out, or left by a killed process
            if path.suffix == ".partial" or (_CALL.fullmatch(path.name) and path.name not in names):
                path.unlink(missing_ok=True)
        return index


def start(folder: Path, model: Path | bytes) -> None:
    """Make the folder, and say which model it is for. One with no file is copied there."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    folder.mkdir(0o700, exist_ok=True)
    with _locked(folder):
        if isinstance(model, bytes) and not (folder / COPY).exists():
            with _private(folder / COPY) as file:
                file.write(model)
        if isinstance(model, Path) or not (folder / NOTE).exists():
            note = model if isinstance(model, Path) else GIVEN_AS_BYTES
            with _private(folder / NOTE) as file:
                file.write(os.fsencode(note) + b"\n")


def models(recording: Path) -> dict[Path, Path]:
    """The folder of each model in a recording, with that model's file."""
    found = {}
    for note in sorted(recording.glob(f"*/{NOTE}")):
        named, copy = Path(os.fsdecode(note.read_bytes().rstrip(b"\n"))), note.with_name(COPY)
        found[note.parent] = copy if copy.is_file() and not named.is_file() else named
    return found


def is_bridged(folder: Path) -> bool:
    """Whether it has calls from outside Python, to one model or to any of several."""
    return any(any(folder.glob(pattern)) for pattern in (_BRIDGED, f"*/{_BRIDGED}"))


def files(folder: Path) -> tuple[list[Path], list[Path]]:
    """The calls that stand for the traffic, in the proportions in which they came, and the others.

    The others are kept for their extreme sizes. In a folder that is no recording, there are none.
    """
    limit, paths = Index.read(folder).limit, sorted(folder.glob("*.npz"))
    if not (folder / NOTE).exists():
        return paths, []
    extreme = [
        path
        for path in paths
        if path.name.startswith(("least-", "most-"))  # in version 1, as links to one file
        or (_CALL.fullmatch(path.name) and int(path.stem, 16) >= limit)
    ]
    sample = [path for path in paths if path not in extreme]
    others = {path.stat().st_ino: path for path in (*extreme, *sample)}
    return sample, [path for path in others.values() if path in extreme]


def read_call(path: Path) -> Arrays:
    """Any `.npz` file of arrays. A recording's strings are made whole again."""
    call = read_npz(path)
    for member in [name for name, value in call.items() if isinstance(value, bytes)]:
        if (lengths := call.get(name := member.removesuffix(_TEXT))) is not None and name != member:
            text = io.BytesIO(call.pop(member))
            strings = [text.read(size).decode(errors="replace") for size in lengths.flat]
            call[name] = np.array(strings, object).reshape(lengths.shape)
    return call


def stored_bytes(array: np.ndarray) -> int:
    """At most, with the headers around it in a file."""
    if array.dtype.kind in "OSU":
        return 1024 + 8 * array.size + sum(map(len, _encoded(array)))
    return 1024 + array.dtype.itemsize * int(np.prod(array.shape))


@contextlib.contextmanager
def _private(path: Path) -> Iterator[IO[bytes]]:
    """A file that only its owner can read, and that appears whole or not at all."""
    with replacing(path) as file:
        os.fchmod(file.fileno(), 0o600)
        yield file


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    descriptor = os.open(folder / _LOCK, os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        fcntl.flock(descriptor, fcntl.LOCK_UN)  # closing is not enough if a child was forked
        os.close(descriptor)


def _entry(line: str) -> Entry:
    ticket, *pairs = line.split()
    sizes = {key: int(size) for key, size in (pair.split("=") for pair in pairs)}
    return Entry(int(ticket, 16), {"bytes": sizes["bytes"]} | sizes)


def _encoded(strings: np.ndarray) -> list[bytes]:
    return [each if isinstance(each, bytes) else str(each).encode() for each in strings.flat]


def _write_call(file: IO[bytes], call: Arrays) -> None:
    """NumPy would pad each string to the longest, at four bytes a character."""
    arrays, texts = dict(call), {}
    for name, array in call.items():
        if array.dtype.kind in "OSU":
            texts[name + _TEXT] = b"".join(strings := _encoded(array))
            arrays[name] = np.array(list(map(len, strings)), np.int64).reshape(array.shape)
    with zipfile.ZipFile(file, "w") as saved:
        for name, array in arrays.items():
            with saved.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array)
        for name, text in texts.items():
            saved.writestr(name, text)
