"""Every error that Collage raises on purpose. Each message gives the cause and the fix."""

import errno
import os
import re
import tempfile
from typing import Any

_NO_MEMORY = re.compile(
    r"bad_alloc|(fail\w*|can ?not|unable) to alloc|out of memory", re.IGNORECASE
)
_NO_FILES = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EMFILE, errno.ENFILE)
_NOT_EXECUTABLE = re.compile(r"(/[^:]*)/[^/:]*: failed to map segment from shared object")


class CollageError(Exception):
    """The base of Collage's errors."""


class UsageError(CollageError):
    """Something that the caller can put right. The command line exits with 2."""


class ModelError(UsageError):
    """The model cannot be read, or cannot be optimized as it is given."""


class OptionError(UsageError):
    """An option has a wrong value, or a needed one is missing."""


class InputError(UsageError, ValueError):
    """The arrays given to a module do not fit it."""


class RangeError(InputError):
    """The arrays have sizes that the module was not built for."""


class ModuleFileError(UsageError):
    """A saved module is missing, damaged, or cannot run on this machine."""


class UnavailableError(UsageError):
    """A backend, device or tool cannot be used on this machine."""


class DeviceError(CollageError):
    """The device is out of memory or has failed. That says little about the work it was given."""


class GuardFailed(CollageError):
    """A program that ran alone assumed something of the values, and it does not hold for these."""


class CheckError(CollageError):
    """No placement gave the reference's answers, so no module was made."""


class SpeedupError(CollageError):
    """The module is not as fast as `require_speedup` asks. The command line exits with 3."""

    def __init__(self, message: str, report: dict[str, Any] | None = None) -> None:
        super().__init__(message)
        self.report = report


def disk_full(folder: object) -> OptionError:
    return OptionError(
        f"There is no space left for temporary files in {folder}. Free some, or name another "
        "folder in TMPDIR. The costs measured so far are in the cache."
    )


def is_shortage(error: BaseException) -> bool:
    """Whether the machine ran out of something, which says little about the work it was given."""
    return isinstance(error, DeviceError | MemoryError | OSError) or bool(
        _NO_MEMORY.search(str(error))
    )


def machine_fault(error: BaseException) -> UnavailableError | None:
    """The error to end a run with, if this one would befall any candidate on this machine."""
    if isinstance(error, UnavailableError):
        return UnavailableError(str(error))
    if refused := _NOT_EXECUTABLE.search(str(error)):
        return UnavailableError(
            f"A built library cannot be loaded from {refused[1]}, probably because that folder "
            "is mounted noexec. Name one that allows programs in TMPDIR."
        )
    # By its words, since an error that has passed through a library has lost its number.
    if cause := next((text for text in map(os.strerror, _NO_FILES) if text in str(error)), None):
        return UnavailableError(
            f"Cannot make files in {tempfile.gettempdir()}: {cause}. "
            "Raise that limit, or name another folder in TMPDIR."
        )
    return None


def first_line(error: BaseException, limit: int = 300) -> str:
    """A library's error, cut to what fits in one of our messages."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    return (lines[0] if lines else type(error).__name__)[:limit]
