"""The bridge: modules and recording under any program that uses ONNX Runtime, with no Python.

This file builds its library, which installing Collage does. So it imports nothing from outside.
"""

import tempfile
from pathlib import Path

from collage.runtime.native import build

LIBRARY = "libcollage_onnxruntime.so"
FOLDER = Path(__file__).parent

_SHARED = FOLDER.with_name("c_library")
_SOURCES = [*FOLDER.glob("*.h"), FOLDER / "entry.cc", Path(__file__), *_SHARED.glob("*.h")]
_EXPORTS = "{ global: Ort*; RegisterCustomOps; dlsym; local: *; };"


def version() -> str:
    """A module's kernels work only with the library that they were bundled with."""
    return build.digest(_SOURCES)


def library() -> Path:
    return build.built(FOLDER / "built", _SOURCES, compiled)


def compiled() -> bytes:
    flags = f"-iquote{_SHARED}", f"-iquote{build.FOLDER}", f'-DCOLLAGE_BUILD="{version()}"'
    code = build.object_of([FOLDER / "entry.cc", *build.CORE], *flags)
    with tempfile.NamedTemporaryFile("w", prefix="collage-") as exports:
        print(_EXPORTS, file=exports, flush=True)
        # Its threads outlive a dlclose, so it is never unloaded.
        linking = f"-Wl,--version-script={exports.name},-z,defs,-z,nodelete"
        return build.linked([code], "-pthread", "-ldl", linking)
