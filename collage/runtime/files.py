"""Writing a file so that it is either whole or as it was."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from collage.errors import OptionError

_DESCRIPTORS = Path("/proc/self/fd")


def destination(given: str | os.PathLike[str], name: str) -> Path:
    """The file that a user means. A folder gets `name` in it, and is made if it ends in a slash."""
    path = Path(given).expanduser()
    if os.fspath(given).endswith(("/", "/.")):
        try:
            path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise OptionError(
                f"Cannot make the folder {path}: {error.strerror}. Choose another place."
            ) from None
    return path / name if path.is_dir() else path


def check_writable(path: Path) -> None:
    """Fail now, not after minutes of work, if `path` cannot be written."""
    folder = path.resolve().parent
    if path.is_dir():
        raise OptionError(f"Cannot write {path}: it is a folder. Name a file.")
    if not folder.is_dir():
        raise OptionError(f"Cannot write {path}: there is no folder {folder}. Create it first.")
    if not os.access(path if _is_stream(path) else folder, os.W_OK):
        raise OptionError(f"Cannot write {path}: permission denied. Choose another place.")


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once the block has ended without an error."""
    check_writable(path)
    if _is_stream(path):
        with open(path, "wb") as stream:
            yield stream
        return
    path = path.resolve()
    partial = path.with_name(f".collage-{uuid.uuid4().hex[:12]}.partial")
    try:
        unnamed = _unnamed(path.parent)
        with unnamed or open(partial, "xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
            if unnamed:  # giving a descriptor makes Python ask to follow the link
                os.link(f"{_DESCRIPTORS}/{file.fileno()}", partial, src_dir_fd=file.fileno())
        partial.replace(path)
    except OSError as error:
        raise OptionError(
            f"Cannot write {path}: {error.strerror}. Free some space or choose another place."
        ) from error
    finally:
        partial.unlink(missing_ok=True)


def _unnamed(folder: Path) -> BinaryIO | None:
    """A file that vanishes if this process is killed, where the file system has those."""
    try:
        return (
            open(os.open(folder, os.O_TMPFILE | os.O_WRONLY, 0o666), "wb")
            if _DESCRIPTORS.is_dir()
            else None
        )
    except OSError:
        return None


def _is_stream(path: Path) -> bool:
    """Whether it is a device or a pipe, such as /dev/null, which must not be renamed over."""
    return path.exists() and not path.is_file()


def modules_in(path: Path) -> list[Path]:
    """What a user has named: a module's file, or a folder of them."""
    if not path.exists():
        raise OptionError(f"{path} does not exist. Name a module, or a folder of them.")
    if path.suffix == ".onnx":
        raise OptionError(
            f"{path} is a model. Make a module of it first: collage optimize {path.name}"
        )
    return sorted(path.glob("*.collage")) if path.is_dir() else [path]
