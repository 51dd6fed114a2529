"""Modules as the files that the bridge reads: see bundled.h."""

import hashlib
import platform
import shutil
import zlib
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
from onnx import helper

from collage.adapters.session.given import HARMLESS_ENTRIES
from collage.errors import OptionError
from collage.runtime.format import archive
from collage.runtime.native.table import counted, each, text
from collage.runtime.spec import NATIVE_DTYPES
from collage.targets import toolchain
from collage.tools import bridge, c_library
from collage.tools.bridge import one_node
from collage.tools.bundle import staging
from collage.tools.c_library import tables

_DOMAIN = "collage.module."
_EXPORTS = "collage_description", "collage_tables"


def write(modules: Sequence[Path], folder: Path) -> None:
    """Other files in the folder stay, and other modules there keep working."""
    read = {}
    for module in modules:
        if module.stem in read:
            raise OptionError(f"Two modules are named {module.stem}. Rename one.")
        read[module.stem] = archive.read(module)
        if cause := why_not(read[module.stem]):
            raise OptionError(f"{module} cannot serve without Python: {cause}")
        model = folder / f"{module.stem}.onnx"
        if model.is_file() and _DOMAIN.encode() not in model.read_bytes():
            raise OptionError(f"Bundling into {folder} would overwrite {model}. Name a new folder.")
    if folder.exists() and not folder.is_dir():
        raise OptionError(f"Cannot bundle into {folder}: it is a file. Name a folder.")
    with staging(folder) as new:
        for name, contents in read.items():
            (new / f"{name}.onnx").write_bytes(write_module(contents, new, name))
        if toolchain.machine() == platform.machine():
            shutil.copyfile(bridge.library(), new / bridge.LIBRARY)
        else:
            (new / bridge.LIBRARY).write_bytes(bridge.compiled())


def why_not(contents: archive.Contents) -> str | None:
    if cause := c_library.why_not(contents):
        return cause
    if "model" not in contents.metadata:
        return "it does not say which model it was made from. Optimize that again."
    for port in one_node.node_inputs(contents):
        if not port["type"].startswith("tensor(") or _dtype(port).name not in NATIVE_DTYPES:
            return f"its input {port['name']!r} is a {port['type']}."
    return None


def write_module(contents: archive.Contents, folder: Path, name: str, label: str = "") -> bytes:
    """Gives the model of one node. `label` is the module's name in messages.

    If it cannot serve, the bridge still learns which model it is for, and says why not then.
    """
    cause, source = why_not(contents), contents.metadata.get("source", {})
    domain = _DOMAIN + hashlib.sha256(ascii((name, source)).encode()).hexdigest()[:16]
    model = b"" if cause else one_node.model(contents, domain)
    ports = [] if cause else one_node.node_inputs(contents)
    optional = {port["name"] for port in contents.metadata.get("optional_inputs", ())}
    numbers = [
        *text(label),
        *text(cause or ""),
        *text(source.get("sha256", "")),
        source.get("bytes", -1),
        *each([*text(file), *text(sha256)] for file, sha256 in source.get("data", {}).items()),
        *_words(port["name"] for port in contents.metadata["inputs"]),
        *_words(port["name"] for port in contents.metadata["outputs"]),
        *_words(sorted(optional - {port["name"] for port in ports})),
        *_words(HARMLESS_ENTRIES),
        *_blob(model),
        *text(domain),
        *each(_input(contents, port) for port in ports),
    ]
    with open(folder / f"{name}.weights", "wb") as file:
        lines = ["#include <cstdint>" if cause else tables.source(contents, file)]
    address = "nullptr" if cause else "&collage::kTables"
    lines.append(f'extern "C" const void* const collage_tables = {address};')
    listed = ", ".join(map(str, tables.literals(numbers)))
    lines.append(f'extern "C" const int64_t collage_description[] = {{{listed}}};')
    objects = () if cause else contents.objects.values()
    code = c_library.library_of([], {"tables.cc": "\n".join(lines)}, objects, _EXPORTS)
    code += bridge.version().encode()
    (folder / f"{name}.kernels").write_bytes(code + zlib.crc32(code).to_bytes(4, "little"))
    return model


def _input(contents: archive.Contents, port: one_node.Port) -> list[int]:
    name, names = port["name"], [spec.name for spec in contents.inputs]
    fixed = np.asarray(contents.fixed.get(name, ()), _dtype(port)).tobytes()
    place = names.index(name) if name in names else -1
    is_fixed = int(name in contents.fixed)
    return [*text(name), one_node.element_type(port), place, is_fixed, *_blob(fixed)]


def _dtype(port: one_node.Port) -> np.dtype:
    return helper.tensor_dtype_to_np_dtype(one_node.element_type(port))


def _words(words: Iterable[str]) -> list[int]:
    return each(map(text, words))


def _blob(data: bytes) -> list[int]:
    return [len(data), *counted(np.frombuffer(data + bytes(-len(data) % 8), np.int64).tolist())]
