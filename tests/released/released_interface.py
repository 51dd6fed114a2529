"""Reads the public interface of whichever Collage is imported."""

import contextlib
import inspect
import io
import json
import re
import subprocess
import sys
import tomllib
from pathlib import Path
from unittest import mock

import collage

ROOT = Path(collage.__file__).parents[1]


def parameters(function):
    """Each parameter's name, kind, and default as text. None if there is no signature to read."""
    try:
        found = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return None
    return [[p.name, p.kind.name, None if p.default is p.empty else repr(p.default)] for p in found]


def flags(main, *arguments):
    """The flags in a command's help."""
    with mock.patch.object(sys, "argv", ["command", *arguments, "--help"]):
        with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.suppress(SystemExit):
            main()
    return sorted(set(re.findall(r"(?m)(?:^  |, )(--?[a-z][-a-z]*)", text.getvalue())))


def yaml_keys():
    """Those of a file, and those of an entry in its `models`."""
    command = [sys.executable, "-m", "collage.schema"]
    schema = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    nested = (f"models.{key}" for each in schema["$defs"].values() for key in each["properties"])
    return sorted({*schema["properties"], *nested})


def packaging():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    groups = project["entry-points"]
    points = [f"{g}: {name} = {to}" for g, names in groups.items() for name, to in names.items()]
    return sorted([*points, *(f"extra: {name}" for name in project["optional-dependencies"])])
