"""Which ONNX file a module was made from."""

import hashlib
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

_A_HASH = re.compile(r"[0-9a-f]{16,}")


def digest(source: bytes | Path) -> str:
    if isinstance(source, bytes):
        return hashlib.sha256(source).hexdigest()
    with open(source, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def hash_of(values: Iterable[Any], start: str = "") -> str:
    """A hash of some arrays, or of other values that a model takes."""
    found = hashlib.sha256(start.encode())
    for value in values:
        _update(found, value)
    return found.hexdigest()


def _update(found: "hashlib._Hash", value: object) -> None:
    if isinstance(value, np.ndarray):
        found.update(f"{value.dtype}{value.shape}".encode())
        if value.dtype.hasobject:
            found.update(repr(value.tolist()).encode())
        else:
            found.update(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data)
    elif isinstance(value, list | tuple | dict):  # `repr` would leave out most of an array in it
        found.update(f"{type(value).__name__} of {len(value)}".encode())
        for item in value.items() if isinstance(value, dict) else value:
            _update(found, item)
    else:
        found.update(repr(value).encode())


def describe(model: bytes, folder: Path | None, locations: Iterable[str]) -> dict[str, Any]:
    """For a module's metadata. `locations` are the files beside the model that hold its weights."""
    data = {name: digest(folder / name) for name in sorted(set(locations)) if folder}
    return {"sha256": digest(model), "bytes": len(model), "data": data}


def changed_data(source: dict[str, Any], folder: Path) -> str | None:
    """The first of a model's weight files that is not as it was."""
    for name, known in source["data"].items():
        if not (folder / name).is_file() or digest(folder / name) != known:
            return str(name)
    return None


def calls_folder(folder: Path, sha256: str) -> Path:
    """Where one model's calls are recorded."""
    return folder / sha256[:16]


def short_names(models: Sequence[Path], between: str) -> list[str]:
    """Their file names. Where those are alike, the nearest folder that differs goes in front."""
    names: list[str] = []
    for at, model in enumerate(models):
        twins = [other for n, other in enumerate(models) if other.stem == model.stem and n != at]
        shared = {part for twin in twins for part in twin.parts}
        own = [p for p in model.parent.parts if p not in shared and not _A_HASH.fullmatch(p)]
        # Hugging Face's cache has models--OWNER--NAME/snapshots/HASH.
        own = [p.rpartition("--")[2] for p in own if p.startswith("models--")] or own
        front = own[-1] + between if twins and own else ""
        name, count = front + model.stem, 1
        while name + model.suffix in names:
            name = f"{front}{model.stem}-{(count := count + 1)}"
        names.append(name + model.suffix)
    return names
