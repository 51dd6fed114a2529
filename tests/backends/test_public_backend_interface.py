"""The built-in backends use nothing that a plug-in could not: only what the manual lists."""

import ast
import importlib
import importlib.util
import re
from pathlib import Path

from places import ROOT

import collage

PACKAGE = Path(collage.__file__).parent
REFERENCE = ROOT / "docs" / "backend-imports.md"
INTERFACE = {"api", "dsl", "registry"}


def documented():
    """Each row of the reference's tables has some names, under the heading of their module."""
    names, module = set(), None
    for line in REFERENCE.read_text().splitlines():
        if line.startswith("#"):
            module = next(iter(re.findall(r"`(collage[\w.]*)`", line)), None)
        elif module and line.startswith("| `"):
            names |= {(module, name) for name in re.findall(r"`(\w+)", line.split("|")[1])}
    return names


def is_module(name):
    path = PACKAGE.parent.joinpath(*name.split("."))
    return path.is_dir() or path.with_suffix(".py").is_file()


def is_a_backends_own(module):
    """Its other files, the helpers that backends share, and its run-time side."""
    parts = module.split(".")
    if parts[:3] == ["collage", "runtime", "externals"]:
        return parts[3:] not in ([], ["region"])
    return parts[:2] == ["collage", "backends"] and not INTERFACE.intersection(parts[2:3])


def used_by(path):
    tree, modules = ast.parse(path.read_text()), {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((a.name, "*") for a in node.names if a.name.split(".")[0] == "collage")
        elif isinstance(node, ast.ImportFrom) and node.module.split(".")[0] == "collage":
            for alias in node.names:
                if is_module(whole := f"{node.module}.{alias.name}"):
                    modules[alias.asname or alias.name] = whole
                else:
                    yield node.module, alias.name
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) in modules:
            yield modules[node.value.id], node.attr


def test_built_in_backends_import_only_what_is_documented():
    public, backends = documented(), PACKAGE / "backends"
    files = [p for p in backends.rglob("*.py") if p.parent != backends or p.stem not in INTERFACE]
    used = {pair for path in files for pair in used_by(path) if not is_a_backends_own(pair[0])}
    assert ("collage.backends.api", "Backend") in used
    missing = sorted(".".join(pair) for pair in used - public)
    assert not missing, f"Describe these in {REFERENCE.name}, or do without them: {missing}"


def test_all_that_is_documented_exists():
    assert not [
        pair for pair in documented() if not hasattr(importlib.import_module(pair[0]), pair[1])
    ]
