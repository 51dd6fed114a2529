"""A kit's check.py. It unpacks the kit into the cache, once, and runs what is in it.

python check.py [STAGE ...] [--no-gpu]    the check; --help lists its stages and flags
python check.py collage ARGUMENTS         Collage's command line
python check.py python ARGUMENTS          Python, able to import collage
"""

from __future__ import annotations  # so that a Python that is too old gets as far as the message

import contextlib
import hashlib
import json
import lzma
import os
import shutil
import sys
import tarfile
import tempfile
from collections.abc import Iterator
from pathlib import Path

SOURCES, PACKAGES, COMPILER = "collage.tar.xz", "packages.tar.xz", "compiler.xz"
MANIFEST, COMPILER_LIBRARY = "kit.json", "tvm/lib/libtvm_compiler.so"


def cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "collage", "kit")


@contextlib.contextmanager
def filling(folder: Path) -> Iterator[Path | None]:
    """A place that becomes `folder` once it is whole, or None if that exists already."""
    if folder.exists():
        yield None
        return
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        (new := Path(scratch, "new")).mkdir()
        yield new
        try:
            new.rename(folder)
        except OSError:
            if not folder.exists():  # or else another run was quicker
                raise


def _checksum(path: Path) -> str:
    if not path.exists():
        sys.exit(f"error: The kit lacks {path.name}. Copy it into {path.parent}.")
    return hashlib.sha256(path.read_bytes()).hexdigest()


def _extract(path: Path, folder: Path) -> None:
    try:
        with tarfile.open(path) as archive:
            archive.extraction_filter = getattr(tarfile, "data_filter", None)
            archive.extractall(folder)
    except (tarfile.TarError, lzma.LZMAError, EOFError):
        sys.exit(f"error: {path} is damaged. Send it again.")


def _packages(kit: Path, checksums: dict[str, str]) -> Path:
    folder = cache() / "-".join(["packages", *(value[:16] for value in checksums.values())])
    with filling(folder) as new:
        if new:
            for name, checksum in checksums.items():
                if _checksum(kit / name) != checksum:
                    sys.exit(f"error: {kit / name} is damaged, or is another kit's. Send it again.")
            _extract(kit / PACKAGES, new)
            (new / COMPILER_LIBRARY).parent.mkdir(parents=True, exist_ok=True)
            with lzma.open(kit / COMPILER) as packed, open(new / COMPILER_LIBRARY, "wb") as library:
                shutil.copyfileobj(packed, library)
    return folder


def main(kit: Path, arguments: list[str]) -> None:
    sources = cache() / f"sources-{_checksum(kit / SOURCES)[:32]}"
    with filling(sources) as new:
        if new:
            _extract(kit / SOURCES, new)
    manifest = json.loads((sources / MANIFEST).read_text())
    if (here := "{}.{}".format(*sys.version_info)) != manifest["python"]:
        sys.exit(
            f"error: This kit is for Python {manifest['python']}, and this is {here}. "
            f"Run it with that one, or make it again with --python {here}."
        )
    given = filter(None, [os.environ.get("PYTHONPATH")])
    path = [str(sources), *given, str(_packages(kit, manifest["parts"]))]
    if arguments[:1] == ["python"]:
        command = arguments[1:]
    elif arguments[:1] == ["collage"]:
        command = ["-m", *arguments]
    else:
        command = ["-m", "scripts.gpu.check", *manifest["flags"], *arguments]
    # A clone in the current folder must not take the place of the kit's Collage.
    settings = {"PYTHONPATH": os.pathsep.join(path), "PYTHONSAFEPATH": "1"}
    os.execve(sys.executable, [sys.executable, *command], os.environ | settings)


if __name__ == "__main__":
    main(Path(__file__).parent, sys.argv[1:])
