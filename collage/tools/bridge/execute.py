"""`collage exec`: a program, with its ONNX Runtime sessions recorded or served.

Its environment has all the settings, so they reach its children too. The bridge is preloaded, and
Python, whose ONNX Runtime is out of the bridge's reach, is made to call `collage.install`.
"""

import json
import os
import shutil
import sys
import tempfile
import warnings
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from collage.errors import CollageError, ModuleFileError, OptionError, UnavailableError
from collage.runtime import source
from collage.runtime.files import check_writable, modules_in, replacing
from collage.tools import bridge
from collage.tools.bridge import child, prepared

_NOT_FOUND, _NOT_EXECUTABLE = 127, 126  # as in a shell
_NO_SESSION = (
    "no ONNX Runtime session was seen. The program may have made none. Or it links ONNX Runtime "
    "statically, as Rust's ort does without its load-dynamic feature; runs it as WebAssembly; is "
    "setuid; starts its work in a container or with a cleared environment; or is Python with -I, "
    "-E or -S."
)
_NO_MODULE = (
    "no session was on a model that these modules were made from, so none was used. Python is "
    "served only by .collage files, and not by a bundle for ONNX Runtime."
)


def command(
    modules: Sequence[Path],
    program: Sequence[str],
    record: Path | None,
    record_megabytes: float,
    strict: bool,
    stats: Path | None,
) -> int:
    if not program:
        raise OptionError("Name a program after --, as in: collage exec modules -- node app.js")
    if not modules and not record:
        raise OptionError("Name modules to use, or a folder to record in: --record calls")
    if not 0 < record_megabytes < 1e9:
        raise OptionError(f"--record-megabytes must be over 0, not {record_megabytes:g}.")
    if stats:
        check_writable(stats)
    with tempfile.TemporaryDirectory(prefix="collage-", ignore_cleanup_errors=True) as name:
        seen, counts = Path(name), Path(name, "counts")
        settings = {
            "COLLAGE_RECORD": record.absolute() if record else "",
            "COLLAGE_RECORD_BYTES": int(record_megabytes * 1e6) or 1,
            "COLLAGE_STRICT": int(strict),
            "COLLAGE_STATS": counts if stats else os.environ.get("COLLAGE_STATS", ""),
            "COLLAGE_SEEN": seen,
        }
        environment = os.environ | {key: str(value) for key, value in settings.items()}
        environment |= _serving([path.absolute() for path in modules], strict, seen)
        try:
            code = child.run(program, environment)
        except OSError as error:
            print(f"collage: error: cannot run {program[0]}: {error.strerror}.", file=sys.stderr)
            return _NOT_FOUND if isinstance(error, FileNotFoundError) else _NOT_EXECUTABLE
        if not (seen / "session").exists():
            warnings.warn(_NO_SESSION, stacklevel=1)
        elif modules and not (seen / "module").exists():
            warnings.warn(_NO_MODULE, stacklevel=1)
        if stats:
            with replacing(stats) as file:
                file.write(json.dumps(_totals(counts), indent=1).encode() + b"\n")
    return child.end_as(code)


def _serving(named: list[Path], strict: bool, scratch: Path) -> dict[str, str]:
    """The part of the environment that puts Collage under the program."""

    def give_way(path: Path, cause: str, outcome: str = "ONNX Runtime runs the model.") -> None:
        if strict:
            raise ModuleFileError(f"{path} cannot be used: {cause}")
        warnings.warn(f"{path} is not used: {cause} {outcome}", stacklevel=1)
        (scratch / "module").mkdir(exist_ok=True)

    modules: list[Path] = []
    if len(named) == 1 and (named[0] / bridge.LIBRARY).exists() and not modules_in(named[0]):
        library, bundles = named[0] / bridge.LIBRARY, named
    else:
        library, bundles = bridge.library(), []
        for path in named:
            if not (files := modules_in(path)):
                give_way(path, "it holds no .collage file.")
            for file in files:
                try:
                    bundles.append(prepared.bundle_of(file))
                except UnavailableError as error:  # Python needs neither a compiler nor a cache
                    give_way(file, str(error), "It serves only Python.")
                except CollageError as error:
                    give_way(file, str(error))
                    continue
                modules.append(file)
    if {" ", ":"} & set(str(library)):  # the loader would split the path there
        library = Path(shutil.copyfile(library, scratch / bridge.LIBRARY))
    return {
        "LD_PRELOAD": _joined(os.environ.get("LD_PRELOAD"), library),  # a sanitizer must be first
        "PYTHONPATH": _joined(bridge.FOLDER / "startup", os.environ.get("PYTHONPATH")),
        "COLLAGE_BUNDLES": "\n".join(map(str, bundles)),
        "COLLAGE_MODULES": "\n".join(map(str, modules)),
        "COLLAGE_PATH": "\n".join([str(bridge.FOLDER.parents[2]), *filter(None, sys.path)]),
    }


def _joined(*paths: Path | str | None) -> str:
    return os.pathsep.join(str(path) for path in paths if path)


def _totals(folder: Path) -> dict[str, dict[str, int]]:
    """As `installed.stats`, over all the processes."""
    totals: dict[str, tuple[Path, Counter[str]]] = {}
    for file in sorted(folder.glob("*.json")):
        if text := os.fsdecode(file.read_bytes()):  # its process may have been killed at once
            line = json.loads(text)
            model, sha256 = Path(line.pop("model")), line.pop("sha256")
            totals.setdefault(sha256, (model, Counter()))[1].update(line)
    names = source.short_names([model for model, _ in totals.values()], "/")
    return {name: dict(own) for name, (_, own) in zip(names, totals.values(), strict=True)}
