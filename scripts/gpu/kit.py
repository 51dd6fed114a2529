"""Packs the whole optimizer and its check for a GPU machine that has no network.

The kit is in three parts, so that each fits in one transfer, and so that a change to Collage
changes only the smallest. Equal contents give equal bytes.
"""

import hashlib
import importlib.metadata
import io
import json
import lzma
import subprocess
import sys
import tarfile
import tomllib
import zipfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from collage.cache import digest
from collage.errors import CollageError, OptionError, UnavailableError
from collage.runtime.files import replacing

from . import unpack as gpu_unpack
from .unpack import COMPILER, COMPILER_LIBRARY, MANIFEST, PACKAGES, SOURCES

LARGEST_KIT, LARGEST_FILE = 100 << 20, 59 << 20
ON_THE_MACHINE = frozenset(
    {"cloudpickle", "ml-dtypes", "networkx", "numpy", "onnx", "rich", "typing-extensions"}
)
"""The dependencies that the GPU machine has. The kit carries all the others."""

_ROOT = Path(__file__).parents[2]
_FRONTEND = "nvidia-cudnn-frontend"  # what it depends on serves only kernels that it lets us skip
_UNUSED = ("tvm/3rdparty/", "tvm/src/", "tvm/web/", "cudnn/_cake/")
_FOR_MACHINE_CODE = [
    {"id": lzma.FILTER_X86},
    {"id": lzma.FILTER_LZMA2, "preset": 6, "dict_size": 64 << 20},
]


def write(folder: Path, arch: str, python: str, cases: str = "*") -> None:
    """Make a kit, or bring one up to date, and say which of its files to send."""
    if folder.exists() and not (folder / SOURCES).exists():
        if not folder.is_dir() or any(folder.iterdir()):
            raise OptionError(f"{folder} is in use, and is not a kit. Name a new or empty folder.")
    wheels = _wheels(carried(), python)
    files = {COMPILER: _compiler(wheels), PACKAGES: _packages(wheels)}
    parts = {name: hashlib.sha256(data).hexdigest() for name, data in files.items()}
    flags = [f"--arch={arch}", f"--cases={cases}"]
    manifest = json.dumps({"python": python, "flags": flags, "parts": parts}).encode()
    files = {SOURCES: _tar([(MANIFEST, manifest), *_sources()]), **files}
    files["check.py"] = Path(gpu_unpack.__file__).read_bytes()
    sizes = {name: len(data) for name, data in files.items()}
    if sum(sizes.values()) > LARGEST_KIT or max(sizes.values()) > LARGEST_FILE:
        listed = ", ".join(f"{name} {size / 2**20:.1f}" for name, size in sizes.items())
        raise CollageError(
            f"A kit may have {LARGEST_KIT >> 20} MiB, and a file of it {LARGEST_FILE >> 20}. This "
            f"one would have: {listed}. Add the folders that Collage never imports to _UNUSED."
        )
    folder.mkdir(parents=True, exist_ok=True)
    for name, data in files.items():
        path = folder / name
        if changed := not path.exists() or path.read_bytes() != data:
            with replacing(path) as file:
                file.write(data)
        print(f"{name:18}{len(data) / 2**20:5.1f} MiB  {'send' if changed else 'unchanged'}")
    print(f"On the GPU machine, run: python{python} {folder / 'check.py'}")


def carried() -> dict[str, str]:
    """Collage's dependencies and theirs, at the versions that are installed here."""
    project = tomllib.loads((_ROOT / "pyproject.toml").read_text())["project"]
    due, versions = [_FRONTEND, *project["dependencies"]], dict[str, str]()
    while due:
        requirement = Requirement(due.pop())
        name, marker = canonicalize_name(requirement.name), requirement.marker
        if name in {*versions, *ON_THE_MACHINE} or (marker and not marker.evaluate({"extra": ""})):
            continue
        try:
            installed = importlib.metadata.distribution(name)
        except importlib.metadata.PackageNotFoundError:
            raise UnavailableError(
                f"{name} is not installed, so its version is not known. Run: pip install '.[cuda]'"
            ) from None
        versions[name] = installed.version
        due += [] if name == _FRONTEND else installed.requires or []
    return versions


def _wheels(versions: dict[str, str], python: str) -> list[Path]:
    pins = sorted(f"{name}=={version}" for name, version in versions.items())
    folder = gpu_unpack.cache() / f"wheels-{digest(pins, python)}"
    with gpu_unpack.filling(folder) as new:
        if new:
            print(f"Downloading {len(pins)} wheels for Python {python}", flush=True)
            pip = [sys.executable, "-m", "pip", "download", "--no-deps", "--only-binary=:all:"]
            command = [*pip, "--python-version", python, "--dest", str(new), *pins]
            if (done := subprocess.run(command, capture_output=True, text=True)).returncode:
                cause = "".join(done.stderr.strip().splitlines()[-1:])
                raise UnavailableError(
                    f"pip cannot get the wheels for Python {python} ({cause}). "
                    "Check --python, and that pip reaches its index."
                )
    return sorted(folder.glob("*.whl"))


def _compiler(wheels: list[Path]) -> bytes:
    ((_, library),) = _members(wheels, lambda name: name == COMPILER_LIBRARY)

    def compress() -> bytes:
        print("Compressing TVM's compiler. It takes about 5 minutes, the first time", flush=True)
        return lzma.compress(library, filters=_FOR_MACHINE_CODE)

    return _cached(f"{hashlib.sha256(library).hexdigest()}.xz", compress)


def _packages(wheels: list[Path]) -> bytes:
    key = digest([hashlib.sha256(wheel.read_bytes()).hexdigest() for wheel in wheels], _UNUSED)
    wanted = _members(wheels, lambda name: not name.startswith((COMPILER_LIBRARY, *_UNUSED)))
    return _cached(f"{key}.tar.xz", lambda: _tar(wanted))


def _members(wheels: list[Path], wanted: Callable[[str], bool]) -> Iterator[tuple[str, bytes]]:
    for wheel in wheels:
        with zipfile.ZipFile(wheel) as archive:
            names = (name for name in archive.namelist() if not name.endswith("/"))
            yield from ((name, archive.read(name)) for name in names if wanted(name))


def _sources() -> Iterator[tuple[str, bytes]]:
    for path in sorted((_ROOT / "collage").rglob("*")):
        # The native library is for this machine's glibc, and that one builds its own.
        if path.is_file() and "__pycache__" not in path.parts and path.suffix != ".so":
            yield str(path.relative_to(_ROOT)), path.read_bytes()
    for path in sorted((_ROOT / "scripts" / "gpu").glob("*.py")):
        yield str(path.relative_to(_ROOT)), path.read_bytes()


def _tar(files: Iterable[tuple[str, bytes]]) -> bytes:
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:xz", preset=3) as archive:
        for name, data in files:
            entry = tarfile.TarInfo(name)
            entry.size = len(data)
            archive.addfile(entry, io.BytesIO(data))
    return buffer.getvalue()


def _cached(name: str, make: Callable[[], bytes]) -> bytes:
    if not (path := gpu_unpack.cache() / name).exists():
        data = make()
        with replacing(path) as file:
            file.write(data)
    return path.read_bytes()
