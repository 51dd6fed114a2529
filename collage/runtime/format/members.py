"""Reading the members of a module's file, each against its checksum."""

import gzip
import hashlib
import json
import os
import struct
import weakref
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from collage.errors import ModuleFileError

T = TypeVar("T")

FORMAT = 3
MANIFEST = "manifest.json"
_LOCAL_HEADER = struct.Struct("<26xHH")  # a zip member's header, down to two lengths


class File:
    """An open module file. Reads are by position, so threads and forks can share it."""

    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            # It lives as long as the module. A buffer would have a lock, which a fork can strand.
            file = open(path, "rb", buffering=0)  # noqa: SIM115
        except OSError as error:
            raise ModuleFileError(
                f"Cannot read {path}: {error.strerror}. "
                "Give the path of a file that `collage optimize` wrote."
            ) from None
        weakref.finalize(self, file.close)
        self._descriptor = file.fileno()
        self._opened = self._stamp()
        is_zip = file.read(2) == b"PK"
        try:
            with zipfile.ZipFile(file) as archive:
                self._members = {info.filename: info for info in archive.infolist()}
                self.manifest: dict[str, Any] = json.loads(archive.read(MANIFEST))
            version = int(self.manifest["format"])
        except Exception as error:  # zipfile has many ways to fail on damaged bytes
            if is_zip and not isinstance(error, KeyError):
                raise self.damaged("it is cut off, or its index is unreadable") from error
            raise ModuleFileError(
                f"{path} is not a Collage module. Make one with: collage optimize MODEL.onnx"
            ) from error
        if version > FORMAT:
            raise ModuleFileError(
                f"{path} has format {version}, and this Collage reads up to {FORMAT}. "
                "Upgrade Collage, or optimize the model again with this version."
            )

    def member(self, name: str) -> bytes:
        try:
            info = self._members[name]
            header = os.pread(self._descriptor, _LOCAL_HEADER.size, info.header_offset)
            position = info.header_offset + len(header) + sum(_LOCAL_HEADER.unpack(header))
            end, parts = min(position + info.file_size, os.fstat(self._descriptor).st_size), []
            while position < end and (part := os.pread(self._descriptor, end - position, position)):
                parts.append(part)
                position += len(part)
        except (KeyError, OSError, OverflowError, struct.error) as error:
            raise self.damaged(f"{name} is missing or unreadable") from error
        data = b"".join(parts)
        if hashlib.sha256(data).hexdigest() != self.manifest["checksums"][name]:
            raise self.damaged(f"{name} does not match its checksum")
        return data

    def damaged(self, cause: str) -> ModuleFileError:
        if self._stamp() != self._opened:
            return ModuleFileError(
                f"{self._path} has changed since the module was loaded, and this needs what it "
                "held. Load it again. To replace a file that is in use, copy the new one beside it "
                "and rename that over it."
            )
        return ModuleFileError(
            f"{self._path} is damaged: {cause}. Copy it again, or optimize the model again."
        )

    def _stamp(self) -> tuple[int, int]:
        status = os.fstat(self._descriptor)
        return status.st_size, status.st_mtime_ns


class _Members(Mapping[str, T]):
    """They stay in the file until they are asked for."""

    def __init__(self, file: File, key: str) -> None:
        self._file, self._entries = file, file.manifest.get(key, {})

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)


class StoredWeights(_Members[np.ndarray]):
    def __getitem__(self, name: str) -> np.ndarray:
        entry = self._entries[name]
        data = self._file.member(entry["member"])
        order: Any = "F" if entry.get("transposed") else "C"
        return np.frombuffer(data, entry["dtype"]).reshape(entry["shape"], order=order)


class StoredObjects(_Members[bytes]):
    def __getitem__(self, symbol: str) -> bytes:
        return gzip.decompress(self._file.member(self._entries[symbol]))
