"""Building the native library, which installing Collage does. It imports nothing from outside."""

import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from collage.errors import UnavailableError

FOLDER = Path(__file__).parent
BUILT = FOLDER / "built"
CORE = [
    FOLDER / f"{name}.cc"
    for name in ["call", "context", "machine", "memory", "module", "pool", "route"]
]
CORE += [FOLDER / "stream.cc"]
"""What needs no Python."""
FLAGS = (
    "-pthread",
    "-fno-exceptions",
    "-fno-rtti",
    "-fno-semantic-interposition",
    "-fno-plt",
    "-Wl,-Bsymbolic",
)


def compiler() -> list[str]:
    named = shlex.split(os.environ.get("CXX", ""))
    for command in [named] if named else [["c++"], ["g++"], ["clang++"]]:
        if shutil.which(command[0]):
            return command
    raise UnavailableError(
        f"No C++ compiler was found{f' as CXX={named[0]}' if named else ''}. Install one "
        "(on Debian or Ubuntu: apt-get install g++), or name it in the CXX variable."
    )


def run(arguments: Sequence[str], folder: str | None = None) -> None:
    done = subprocess.run([*compiler(), *arguments], cwd=folder, capture_output=True, text=True)
    if done.returncode:
        raise UnavailableError(
            f"The C++ compiler failed: {done.stderr.strip()[:600]}\n"
            "Collage needs one with C++17, such as g++, and free temporary space."
        )


def compiled(*arguments: str) -> bytes:
    with tempfile.TemporaryDirectory(prefix="collage-") as folder:
        output = Path(folder, "out")
        run(["-O2", "-std=c++17", "-fPIC", *arguments, "-o", str(output)])
        return output.read_bytes()


def library_of(sources: Sequence[Path], *flags: str) -> bytes:
    """Some C++ files as a shared library. As one unit, they compile sooner."""
    included = (word for path in sources[1:] for word in ("-include", str(path)))
    return compiled(str(sources[0]), *included, "-shared", "-s", "-Wl,--as-needed", *flags)


def _file_name() -> str:
    """It has a hash of the sources, so that a library is never used with any others."""
    sources = sorted([*FOLDER.glob("*.cc"), *FOLDER.glob("*.h"), Path(__file__)])
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()
    return f"{platform.machine()}-{digest[:16]}.so"


def library() -> Path:
    """It is for any CPU of this architecture, and needs neither OpenMP nor TVM.

    In a checkout whose sources have changed, it is built now.
    """
    if (path := BUILT / _file_name()).exists():
        return path
    if not os.access(BUILT if BUILT.exists() else FOLDER, os.W_OK):
        from collage.cache import default_folder

        path = default_folder() / "native" / path.name
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            (new := Path(folder, path.name)).write_bytes(
                library_of(sorted(FOLDER.glob("*.cc")), *FLAGS)
            )
            for stale in set(BUILT.glob("*.so")) - {path} if path.parent == BUILT else ():
                stale.unlink(missing_ok=True)
            new.replace(path)
    return path
