"""Facts about the processor that this process runs on."""

import contextlib
import ctypes
import functools
import platform
import re
import sys
import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path

from collage.errors import OptionError

_PROCESS = Path("/proc/self")
_GLIBC = re.compile(rb"\0GLIBC_2\.(\d+)")


@dataclass(frozen=True)
class Processor:
    """All that the compiler needs to know of a CPU, which may be another machine's."""

    name: str
    machine: str
    flags: frozenset[str]
    cores: int
    l2_bytes: int
    l3_bytes: int


def processor() -> Processor:
    caches = cache_bytes(2), cache_bytes(3)
    return Processor(model_name(), platform.machine(), flags(), cores(), *caches)


def cores() -> int:
    """How many threads can really run at once: physical cores, within affinity and quota."""
    return _limits()[0]


def thread_count(threads: object) -> int:
    """A count that a user asked for, held to the CPUs that this process may use."""
    if isinstance(threads, bool) or not isinstance(threads, Integral) or int(threads) < 1:
        raise OptionError(f"threads must be a whole number of 1 or more, not {threads!r}.")
    most = _limits()[1]
    if int(threads) > most:
        warnings.warn(
            f"threads={threads} is more than the {most} that this process can run at once, and "
            f"the rest would only slow it down. Using threads={most}.",
            stacklevel=3,
        )
    return min(int(threads), most)


def _limits() -> tuple[int, int, int]:
    """As `Limits` in machine.h."""
    from collage.runtime.native.library import native

    cores, threads, memory = native().limits(bytes(_PROCESS))
    return cores, threads, memory


@functools.cache
def _cpuinfo() -> dict[str, str]:
    fields = (line.partition(":") for line in _read("/proc/cpuinfo").split("\n\n")[0].splitlines())
    return {key.strip(): value.strip() for key, _, value in fields}


def model_name() -> str:
    info = _cpuinfo()
    name = info.get("model name", platform.machine())
    keys = ("cpu family", "model", "CPU implementer", "CPU part")
    return f"{name} ({', '.join(f'{key} {info[key]}' for key in keys if key in info)})"


def memory_bytes() -> int:
    """How much memory this process may use."""
    return _limits()[2]


def release_memory() -> None:
    """Give the system back what has been freed, which the C library would otherwise keep."""
    with contextlib.suppress(AttributeError):  # only glibc has it, or needs it
        ctypes.CDLL(None).malloc_trim(0)


def glibc_lacks(libraries: Iterable[bytes]) -> str | None:
    """Why this system cannot load these. An earlier Collage linked against its own machine's."""
    asked = max((int(n) for code in libraries for n in _GLIBC.findall(code)), default=0)
    name, version = platform.libc_ver()
    if name == "glibc" and asked > int(version.split(".")[1]):
        return f"its kernels need glibc 2.{asked}, and this system has {version}"
    return None


def flags() -> frozenset[str]:
    """The instruction set extensions, as Linux names them."""
    info = _cpuinfo()
    # Under an emulator Linux describes the real CPU, whereas NumPy has asked the emulated one.
    asked = getattr(sys.modules.get("numpy._core._multiarray_umath"), "__cpu_features__", {})
    listed = info.get("flags", info.get("Features", "")).split()
    return frozenset(flag for flag in listed if asked.get(flag.upper(), True))


@functools.cache
def cache_bytes(level: int) -> int:
    """The size of one data cache of that level, or a common size where Linux does not say."""
    for index in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*"):
        size = _read(index / "size")
        if _read(index / "level") == str(level) and _read(index / "type") != "Instruction" and size:
            return int(size[:-1]) << {"K": 10, "M": 20}[size[-1]]
    return {1: 32 << 10, 2: 512 << 10, 3: 16 << 20}[level]


def _read(path: str | Path) -> str:
    try:
        return Path(path).read_text().strip()
    except OSError:
        return ""
