"""Reading a YAML settings file. Each fault is given with its line."""

import codecs
import difflib
import os
import re
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from ruamel.yaml import YAML, MappingNode, ScalarNode, SequenceNode, YAMLError

from collage.api.config.schema import ModelEntry, Settings
from collage.errors import OptionError, first_line
from collage.settings.options import ALL, DECLARED, Options, flag_of
from collage.settings.values import WrongValueError

AXES = [name for name, each in DECLARED.items() if each.axis]

_MAPPINGS = [name for name, value in vars(Options()).items() if isinstance(value, dict)]
_LARGEST = 1 << 20  # bytes
_NO_BREAK = re.compile(r"^[ \xa0]+|(?<=[:,-])\xa0+")  # as in text copied from a web page
_SYNTAX = "Indent with spaces, and quote any text that starts with * or holds ': '."


@dataclass(frozen=True)
class ConfigFile:
    path: Path
    settings: Settings
    root: Any
    """The YAML node tree, which knows the lines."""

    def error(self, location: Sequence[str | int], text: str) -> OptionError:
        return OptionError(f"{self.path}:{_line(self.root, location)}: {text}")

    def options(self, entry: ModelEntry | None = None) -> dict[str, Any]:
        """The keywords of `optimize` that are no axis, with a model's own settings on top."""
        found = {name: getattr(self.settings, name) for name in DECLARED if name not in AXES}
        for name, shared in found.items():
            own = getattr(entry, name, None)
            found[name] = (shared or {}) | (own or {}) if name in _MAPPINGS else own or shared
        return found

    def axis(self, key: str, entry: ModelEntry | None = None) -> list[Any]:
        """Each value of an axis, as `optimize` takes it."""
        values = getattr(entry, key, None) or getattr(self.settings, key) or [None]
        return [None if value == [ALL] else value for value in values]


def read(source: str | os.PathLike[str]) -> ConfigFile:
    if not isinstance(source, str | os.PathLike):
        raise OptionError(f"--config must be the path of a YAML file, not {source!r}.")
    path = Path(source).expanduser()
    root, data = _parse(path, _text(path))
    if not isinstance(data, dict):
        raise OptionError(
            f"{path}:{_line(root, ())}: expected one setting a line, such as 'threads: 2'."
        )
    known = Settings.model_fields
    data = {key: value for key, value in data.items() if value is not None or key not in known}
    try:
        settings = Settings.model_validate(data, context={"folder": path.parent})
    except ValidationError as error:
        faults = sorted({(_line(root, e["loc"]), _explain(e)) for e in error.errors()})
        raise OptionError("\n".join(f"{path}:{line}: {text}" for line, text in faults)) from None
    return ConfigFile(path, settings, root)


def with_config(source: Any, model: Any, given: Mapping[str, Any]) -> dict[str, Any]:
    """The keywords of one optimization: those given, and the file's where they are `None`."""
    file = read(source)
    entry = _entry_for(model, file.settings.models or ())
    merged = file.options(entry)
    for key in AXES:
        merged[key], *others = file.axis(key, entry)
        if others and given.get(key) is None:
            raise file.error(
                [key],
                f"{key} has {len(others) + 1} values, and one optimization takes one. "
                f"Choose with {flag_of(key)}, or try them all with: "
                f"collage experiment {file.path}",
            )
    for key, value in given.items():
        if key in _MAPPINGS and value is not None:
            own = getattr(Options.parse(**{key: value}), key)
            merged[key] = {k: v for k, v in merged[key].items() if k not in own} | own
        elif value is not None:
            merged[key] = value
    return merged


def _entry_for(model: Any, entries: Iterable[ModelEntry]) -> ModelEntry | None:
    if not isinstance(model, str | os.PathLike):
        return None
    names = (str(model).lower(), str(Path(model).expanduser().resolve()))
    return next((entry for entry in entries if entry.model in names), None)


def _text(path: Path) -> str:
    try:
        with open(path, "rb") as file:
            data = file.read(_LARGEST + 1)
    except OSError as error:
        raise OptionError(f"Cannot read {path}: {error.strerror}. Name a YAML file.") from None
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    if len(data) > _LARGEST or (b"\0" in data and not wide):
        raise OptionError(f"{path} is not a settings file. Name a YAML file.")
    for encoding in ["utf-16"] if wide else ["utf-8-sig", "cp1252"]:
        try:
            lines = re.split(r"\r\n?|\n", data.decode(encoding))
            return "\n".join(_NO_BREAK.sub(_spaces, line.rstrip()) for line in lines)
        except UnicodeDecodeError:
            continue
    raise OptionError(f"{path} is not text in a known encoding. Save it as UTF-8.")


def _spaces(match: re.Match[str]) -> str:
    return " " * len(match[0])


def _parse(path: Path, text: str) -> tuple[Any, Any]:
    try:
        with warnings.catch_warnings(action="ignore"):
            root = YAML(typ="safe", pure=True).compose(text)
            _refuse_repeats(path, root, set())
            return root, {} if root is None else YAML(typ="safe", pure=True).load(text)
    except (YAMLError, ValueError, TypeError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        where = f"{path}:{mark.line + 1}" if mark else str(path)
        parts = (getattr(error, name, None) for name in ("context", "problem"))
        why = ", ".join(filter(None, parts)) or first_line(error)
        raise OptionError(f"{where}: this is not valid YAML: {why}. {_SYNTAX}") from None


def _refuse_repeats(path: Path, node: Any, visited: set[int]) -> None:
    if id(node) in visited or not isinstance(node, MappingNode | SequenceNode):
        return
    visited.add(id(node))
    lines: dict[str, int] = {}
    for child in node.value:
        if isinstance(node, MappingNode):
            key, child = child
            line = key.start_mark.line + 1
            if isinstance(key, ScalarNode) and key.value in lines:
                raise OptionError(
                    f"{path}:{line}: the key {key.value!r} is repeated from line "
                    f"{lines[key.value]}. Keep one of the two."
                )
            lines[str(key.value)] = line
        _refuse_repeats(path, child, visited)


def _line(node: Any, location: Sequence[str | int]) -> int:
    """The line of a value, or of the nearest one around it that was written out."""
    line = node.start_mark.line if node else 0
    for step in location:
        if isinstance(node, MappingNode):
            for key, value in node.value:
                if key.value == str(step):
                    line, node = key.start_mark.line, value
                    break
        elif isinstance(node, SequenceNode) and isinstance(step, int) and step < len(node.value):
            # One set of backends is read as a list of sets, which adds a step.
            if step or isinstance(node.value[0], MappingNode | SequenceNode):
                node = node.value[step]
                line = node.start_mark.line
    return int(line) + 1


def _explain(fault: Any) -> str:
    location, kind, value = fault["loc"], fault["type"], fault["input"]
    keys = [step for step in location if isinstance(step, str)]
    if kind in ("extra_forbidden", "invalid_key"):
        key, inner = location[-1], len(location) > 1
        if inner and key in Settings.model_fields and key != "models":
            return f"{key!r} is for every model. Move it to the top level."
        known = (ModelEntry if inner else Settings).model_fields
        nearest = difflib.get_close_matches(str(key).lower(), known, 1, 0)[0]
        return f"unknown key {key!r}. Did you mean {nearest!r}?"
    if kind == "missing":
        return f"{keys[0]}: the key {keys[-1]!r} is missing."
    if kind == "value_error":
        error = fault["ctx"]["error"]
        return f"{keys[0]}: " + (f"it {error}" if type(error) is WrongValueError else f"{error}.")
    if kind == "too_short":
        return f"{keys[0]}: the list is empty. Give a value, or drop the key."
    shown = {dict: "a mapping", list: "a list", type(None): "nothing"}.get(type(value))
    wanted = "it should be a path" if kind == "path_type" else fault["msg"].split(", unable")[0]
    return f"{keys[0]}: {re.sub('^Input', 'it', wanted)}, not {shown or repr(value)}."
