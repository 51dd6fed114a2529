"""Keeping a library to what glibc 2.28 has, which is what ONNX Runtime needs too.

A linker takes the newest version of each function, though glibc keeps the older ones. So a library
that came out too new is linked again, against stubs that have only the old versions.
"""

import re
import subprocess
from collections.abc import Callable
from pathlib import Path

OLDEST = (2, 28)

_FORMER_HOMES = {"pthread_": "libpthread.so.0", "sem_": "libpthread.so.0", "dl": "libdl.so.2"}
"""Until 2.34 these were not in libc, and an older loader looks only where it is told to."""
_SYMBOL = re.compile(r" (\S+) (\w+)@+(GLIBC_[\d.]+)(?: \((\d+)\))?$", re.MULTILINE)
_NEED = re.compile(r"File: (\S+)|Name: \S+ +Flags: \S+ +Version: (\d+)")

Versions = dict[str, str]
"""By symbol."""


def stubs(library: Path, find: Callable[[str], Path]) -> dict[str, Versions]:
    """By name, the libraries that need a stub. `find` gives the path of one of the system's."""
    text = _listing(library, "--version-info")
    files, file = {}, ""
    for name, number in _NEED.findall(text):
        files[number] = file = name or file
    homes: dict[str, Versions] = {}
    changed, kept = set(), {}
    for _, symbol, version, number in _SYMBOL.findall(text):
        home = files[number]
        if _numbers(version) > OLDEST:
            if home not in kept:
                kept[home] = _old_versions(find(home))
            if symbol in kept[home]:
                version = kept[home][symbol]
                home = next((to for s, to in _FORMER_HOMES.items() if symbol.startswith(s)), home)
                changed.add(home)
        homes.setdefault(home, {})[symbol] = version
    return {home: homes[home] for home in sorted(changed)}


def assembly(stub: Versions) -> str:
    lines = (f".globl {name}\n.type {name}, %function\n{name}: .long 0\n" for name in stub)
    return "".join(lines) + '.section .note.GNU-stack, "", %progbits\n'


def version_script(stub: Versions) -> str:
    return "".join(
        f"{version} {{ {' '.join(f'{name};' for name in stub if stub[name] == version)} }};\n"
        for version in sorted(set(stub.values()))
    )


def _old_versions(library: Path) -> Versions:
    """The newest that is old enough, of each symbol that has one."""
    found = sorted(_SYMBOL.findall(_listing(library)), key=lambda row: _numbers(row[2]))
    return {s: v for place, s, v, _ in found if place != "UND" and _numbers(v) <= OLDEST}


def _listing(library: Path, *more: str) -> str:
    command = ["env", "LC_ALL=C", "readelf", "--wide", "--dyn-syms", *more, str(library)]
    return subprocess.check_output(command, text=True)


def _numbers(version: str) -> tuple[int, ...]:
    return tuple(map(int, version.removeprefix("GLIBC_").split(".")))
