"""The modules that `collage exec` is given, each bundled once and then kept in the cache."""

import hashlib
import os
import shutil
import tempfile
from pathlib import Path

import collage
from collage.cache import default_folder
from collage.errors import ModuleFileError, UnavailableError
from collage.tools import bridge

_NOTE = "module.txt"


def bundle_of(module: Path) -> Path:
    """The folder of its files for the bridge."""
    home = default_folder() / "bundles"
    if (folder := home / _key(module)).is_dir():
        return folder
    from collage.runtime.format import archive
    from collage.tools.bridge import bundling

    contents = archive.read(module)
    if "source" not in contents.metadata:
        raise ModuleFileError("it does not say which file it was made from. Optimize that again.")
    try:
        home.mkdir(parents=True, exist_ok=True)
        _forget_stale(home)
        with tempfile.TemporaryDirectory(prefix=".", dir=home) as scratch:
            (new := Path(scratch, "new")).mkdir()
            bundling.write_module(contents, new, module.stem, str(module))
            (new / _NOTE).write_bytes(os.fsencode(module))
            new.rename(folder)
    except OSError as error:
        if not folder.is_dir():  # or else another process has just made it
            raise UnavailableError(
                f"{home} cannot be written: {error.strerror}. Set XDG_CACHE_HOME."
            ) from None
    return folder


def _key(module: Path) -> str:
    status = module.stat()
    stamp = status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    key = module, stamp, collage.__version__, bridge.version()
    return hashlib.sha256(ascii(key).encode()).hexdigest()[:16]


def _forget_stale(home: Path) -> None:
    """Those of modules that have changed or gone."""
    for note in home.glob(f"*/{_NOTE}"):
        module = Path(os.fsdecode(note.read_bytes()))
        if not (module.exists() and _key(module) == note.parent.name):
            shutil.rmtree(note.parent, ignore_errors=True)
