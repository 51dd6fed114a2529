"""A folder with a module and just what it needs to run."""

import contextlib
import importlib.metadata
import json
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import collage
from collage.backends.registry import BUILT_IN
from collage.errors import OptionError
from collage.optimizer.report.terminal import backends_in
from collage.runtime import externals
from collage.runtime.ffi import BUNDLED, library_folder
from collage.runtime.format import archive
from collage.runtime.native import build

FORMAT = 1
_PACKAGE = Path(collage.__file__).parent
_RUNTIME_HALF = ["__init__.py", "errors.py", "py.typed", "runtime/**/*.py"]
_RUNTIME_HALF += ["runtime/native/*.cc", "runtime/native/*.h"]  # whose hash names the library
_RUNTIME_HALF += ["api/__init__.py", "api/module.py", "api/executable.py"]
_RUNTIME_HALF += ["adapters/__init__.py", "adapters/session/*.py"]
_MARK, _REQUIREMENTS = Path("collage", "bundle.json"), "requirements.txt"
_TVM_LIBRARIES = {"cpu": [], "cuda": ["libtvm_runtime_cuda.so"]}
_TARGET_PACKAGES = {"cpu": [], "cuda": ["nvidia-cuda-runtime"]}


def write(module: Path, folder: Path) -> list[str]:
    """Gives the requirements. Other files in the folder stay, and other modules keep working."""
    contents = archive.read(module)
    _check_folder(folder)
    name = module.with_suffix(".collage").name
    others = (archive.read(path) for path in folder.glob("*.collage") if path.name != name)
    modules = [contents, *others]
    requirements = sorted({line for each in modules for line in _requirements(each)})
    native = build.library().name
    with staging(folder) as new:
        archive.write(contents, new / name)  # which checks every weight on the way
        for source in (path for pattern in _RUNTIME_HALF for path in _PACKAGE.glob(pattern)):
            _copy(source, new / "collage" / source.relative_to(_PACKAGE))
        _copy(build.library(), new / "collage" / (build.BUILT / native).relative_to(_PACKAGE))
        tvm = new / "collage" / BUNDLED.relative_to(_PACKAGE)
        for library in {"libtvm_runtime.so"}.union(*(_TVM_LIBRARIES[m.target] for m in modules)):
            _copy(library_folder() / library, tvm / library)
        for licence in importlib.metadata.files("apache-tvm") or ():
            if licence.parts[1:2] == ("licenses",):
                _copy(Path(licence.locate()), tvm.joinpath(*licence.parts[2:]))
        (new / _MARK).write_text(json.dumps({"format": FORMAT, "version": collage.__version__}))
        note = "# oneDNN, MKL and modules of format 1 also need OpenMP (libgomp1 on Debian)."
        (new / _REQUIREMENTS).write_text("\n".join([note, *requirements, ""]))
    return requirements


def _check_folder(folder: Path) -> None:
    if folder.exists() and not folder.is_dir():
        raise OptionError(f"Cannot bundle into {folder}: it is a file. Name a folder.")
    for name in () if (folder / _MARK).exists() else ("collage", _REQUIREMENTS):
        if (folder / name).exists():
            raise OptionError(
                f"Cannot bundle into {folder}: it has a {name} that is not from a bundle. "
                "Name a new folder."
            )


@contextlib.contextmanager
def staging(folder: Path) -> Iterator[Path]:
    """What is written there moves into `folder`, once all of it is written."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".collage-", dir=folder) as name:
            new, old = Path(name, "new"), Path(name, "old")
            new.mkdir()
            yield new
            if (new / "collage").exists() and (folder / "collage").exists():
                (folder / "collage").rename(old)
            for path in sorted(new.iterdir(), key=lambda path: not path.is_dir()):
                path.replace(folder / path.name)
    except OSError as error:
        raise OptionError(
            f"Cannot write to {folder}: {error.strerror}. Free some space or choose another place."
        ) from error


def _copy(source: Path, destination: Path) -> None:
    destination.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(source, destination)


def _requirements(contents: archive.Contents) -> Iterator[str]:
    """Pinned to what is installed here, which is what the module was checked with."""
    backends = backends_in(contents.report)
    packages = ["apache-tvm-ffi", *_TARGET_PACKAGES[contents.target]]
    packages += [name for used in backends & BUILT_IN.keys() for name in BUILT_IN[used].packages]
    calls = [external for program in contents.every_program for external in program.externals]
    entries = filter(None, map(externals.plug_in, {call.runtime for call in calls}))
    packages += [entry.dist.name for entry in entries if entry.dist]
    plug_ins = (json.loads(e.blob)["package"] for e in calls if e.runtime == "python_function")
    packages += [name for name in plug_ins if name not in (None, "numpy")]
    yield "numpy>=2.1"
    for package in packages:
        try:
            yield f"{package}=={importlib.metadata.version(package)}"
        except importlib.metadata.PackageNotFoundError:  # it came from the system, or is not here
            yield package
