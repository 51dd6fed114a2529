"""A module as a C library, which needs neither Python nor TVM."""

import re
import tempfile
import warnings
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import IO

import numpy as np

from collage.errors import OptionError
from collage.optimizer.frontend.samples.stored import typical_call
from collage.runtime.format import archive
from collage.runtime.inputs import read_npz
from collage.runtime.module import RuntimeModule
from collage.runtime.native import build
from collage.runtime.native.arrays import type_number
from collage.runtime.program import Program
from collage.runtime.spec import Arrays
from collage.targets import toolchain
from collage.tools.bundle import staging
from collage.tools.c_library import tables

FOLDER = Path(__file__).parent
_MARK = "# Written by collage bundle."
_SAME = 1e-4


def write(module: Path, folder: Path, inputs: Path | None = None) -> str:
    """Gives the name that its files and its functions start with."""
    contents, name = archive.read(module), _identifier(module.stem)
    if cause := why_not(contents):
        raise OptionError(f"{module} cannot be a C library: {cause}")
    _check_folder(folder)
    call = read_npz(inputs) if inputs else typical_call(contents, 0)
    assert call is not None

    def own(file: str) -> str:
        return (FOLDER / file).read_text().replace("MODEL", name)

    with staging(folder) as new:
        with open(new / "example.call", "wb") as file:
            _write_call(file, contents, call)
        texts = {"model.h": own("model.h"), "library.cc": own("library.cc")}
        with open(new / f"{name}.weights", "wb") as file:
            texts["tables.cc"] = tables.source(contents, file)
        functions = sorted(set(re.findall(rf"\b({name}_\w+)\(", texts["model.h"])))
        soname = f"-Wl,-soname,lib{name}.so"
        code = library_of(build.CORE, texts, contents.objects.values(), functions, soname)
        (new / f"lib{name}.so").write_bytes(code)
        (new / f"{name}.h").write_text(texts["model.h"])
        for file_name in ("example.c", "Makefile"):
            (new / file_name).write_text(own(file_name))
    return name


def _identifier(stem: str) -> str:
    name = re.sub(r"[^A-Za-z0-9]+", "_", stem).strip("_")
    # With a prefix, it is also no system library's name, and does not hide the native module's own.
    return (
        name
        if name[:1].isalpha() and len(name) > 2 and name != "collage"
        else f"model_{name}".rstrip("_")
    )


def why_not(contents: archive.Contents) -> str | None:
    """Why a module cannot run without Python, and what to do."""
    programs = contents.every_program
    if contents.target != "cpu" or not all(isinstance(each, Program) for each in programs):
        what = "is for a GPU" if contents.target != "cpu" else "is of format 1"
        return f"it {what}. Optimize the model again with --target cpu --backends tvm-tiled."
    needed = sorted({external.runtime for each in programs for external in each.externals})
    if (
        needed
        or any(each.cells for each in programs)
        or any(s.opaque and s.shape is None for s in contents.inputs)
    ):
        return (
            "it has steps that need Python "
            f"({', '.join(needed) or 'for values that are no tensors'}). Optimize the model with "
            "--backends tvm-tiled. If that is refused, some node needs an engine."
        )
    machine, built = contents.needs["machine"], toolchain.machine()
    if machine != built:
        return (
            f"it is for {machine}, and the C++ compiler is for {built}. Name another, "
            f"as in CXX={machine}-linux-gnu-g++."
        )
    return None


def _check_folder(folder: Path) -> None:
    if folder.exists() and not folder.is_dir():
        raise OptionError(f"Cannot bundle into {folder}: it is a file. Name a folder.")
    makefile = folder / "Makefile"
    is_ours = makefile.is_file() and makefile.read_bytes().startswith(_MARK.encode())
    for name in () if is_ours else ("Makefile", "example.c"):
        if (folder / name).exists():
            raise OptionError(
                f"Cannot bundle into {folder}: it has a {name} that is not from a bundle. "
                "Name a new folder."
            )


def library_of(
    sources: Sequence[Path],
    texts: Mapping[str, str],
    objects: Iterable[bytes],
    exports: Sequence[str],
    *flags: str,
) -> bytes:
    """`texts` are more files, by name. Only `exports` can be seen from outside."""
    with tempfile.TemporaryDirectory(prefix="collage-") as scratch:
        folder = Path(scratch)
        for file_name, text in texts.items():
            (folder / file_name).write_text(text)
        (folder / "exports").write_text(f"{{ global: {'; '.join(exports)}; local: *; }};")
        folders = (f"-iquote{each}" for each in (FOLDER, build.FOLDER))
        own = build.object_of([*sorted(folder.glob("*.cc")), *sources], *folders)
        # Its threads outlive a dlclose, so it is never unloaded.
        linking = f"-Wl,--version-script={folder / 'exports'},-z,defs,-z,nodelete"
        return build.linked([own, *objects], "-pthread", linking, *flags)


def _write_call(file: IO[bytes], contents: archive.Contents, call: Arrays) -> None:
    """As example.c reads it. The answers are the module's own, or an engine's if it cannot run."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        module = RuntimeModule(contents, fallback=True)
        answers = module.run(call)
    if module.stats["fallback_calls"] and module.runs_here:
        raise OptionError(
            "The call in --inputs is outside the module's ranges. Give one within them."
        )
    report, is_own = contents.report, module.runs_here and len(contents.levels) == 1
    rounding = max(report["tolerance"]["rtol"], 2 * report.get("budget", {}).get("max_error", 0))
    file.write(np.float64(_SAME if is_own else rounding).tobytes())
    arrays = [
        np.asarray(call[spec.name], spec.dtype) if spec.name in call else None
        for spec in contents.inputs
    ]
    for array in (*arrays, *(answers[spec.name] for spec in contents.program.outputs)):
        head = (
            [0, 0, 0]
            if array is None
            else [type_number(array.dtype.name), array.ndim, array.nbytes, *array.shape]
        )
        file.write(np.array(head, np.int64).tobytes() + (b"" if array is None else array.tobytes()))
