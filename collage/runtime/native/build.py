"""Building the native library, which installing Collage does. It imports nothing from outside."""

import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from collage.errors import UnavailableError
from collage.runtime.native import glibc

FOLDER = Path(__file__).parent
BUILT = FOLDER / "built"
CORE = [
    FOLDER / f"{name}.cc"
    for name in ["call", "context", "machine", "memory", "module", "pieces", "pool", "route"]
]
CORE += [
    FOLDER / f"{name}.cc"
    for name in ["batching", "buffers", "history", "prefix", "stack", "stream"]
]
"""What needs no Python."""
_FLAGS = "-pthread", "-fno-exceptions", "-fno-rtti", "-fno-semantic-interposition", "-fno-plt"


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


def linked(objects: Sequence[bytes], *flags: str, parent: Path | None = None) -> bytes:
    """Some object files as a shared library, which loads on glibc 2.28 too."""
    with tempfile.TemporaryDirectory(prefix="collage-", dir=parent) as folder:
        names = [f"{index}.o" for index in range(len(objects))]
        for name, data in zip(names, objects, strict=True):
            Path(folder, name).write_bytes(data)
        command, output = ["-shared", "-s", "-Wl,--as-needed", *names], Path(folder, "out.so")
        run([*command, *flags, "-o", output.name], folder)
        # A compiler that comes without binutils, as Zig does, is told the version itself.
        if stubs := glibc.stubs(output, _system_library) if shutil.which("readelf") else {}:
            for name, stub in stubs.items():
                Path(folder, "stub.s").write_text(glibc.assembly(stub))
                Path(folder, "versions").write_text(glibc.version_script(stub))
                naming = f"-Wl,-soname,{name},--version-script,versions"
                run(["-shared", "-nostdlib", "stub.s", naming, "-o", name], folder)
            run([*command, *stubs, *flags, "-o", output.name], folder)
        return output.read_bytes()


def _system_library(name: str) -> Path:
    command = [*compiler(), f"-print-file-name={name}"]
    return Path(subprocess.check_output(command, text=True).strip())


def object_of(sources: Sequence[Path], *flags: str) -> bytes:
    """Some of Collage's own C++ files. As one unit, they compile sooner."""
    included = [word for path in (FOLDER / "standalone.h", *sources) for word in ("-include", path)]
    return compiled("-c", *map(str, included), *_FLAGS, *flags, "-x", "c++", os.devnull)


def library() -> Path:
    """It is for any CPU of this architecture, and needs neither OpenMP nor TVM."""
    sources = sorted(FOLDER.glob("*.cc"))
    return built(BUILT, [], lambda: linked([object_of(sources)], "-pthread", "-Wl,-Bsymbolic"))


def digest(sources: Iterable[Path]) -> str:
    """Of these files and the native module's, so that a library is never used with any others."""
    own = [*FOLDER.glob("*.cc"), *FOLDER.glob("*.h"), Path(__file__), Path(glibc.__file__)]
    texts = (path.read_bytes() for path in (*sorted(own), *sorted(sources)))
    return hashlib.sha256(b"".join(texts)).hexdigest()[:16]


def built(home: Path, sources: Iterable[Path], make: Callable[[], bytes]) -> Path:
    """The library in the folder `home`. If its sources have changed since, it is made now."""
    if (path := home / f"{platform.machine()}-{digest(sources)}.so").exists():
        return path
    if not os.access(home if home.exists() else home.parent, os.W_OK):
        from collage.cache import default_folder

        path = default_folder() / "native" / path.name
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            (new := Path(folder, path.name)).write_bytes(make())
            for stale in set(home.glob("*.so")) - {path} if path.parent == home else ():
                stale.unlink(missing_ok=True)
            new.replace(path)
    return path
