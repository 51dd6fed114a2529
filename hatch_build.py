"""Builds the native libraries into the wheel, so loading and recording need no compiler."""

import os
import platform
import shlex
import sys
import sysconfig
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

sys.path.insert(0, os.fspath(Path(__file__).parent))

from collage.errors import UnavailableError
from collage.runtime.native import build, glibc
from collage.tools import bridge


class NativeLibrary(BuildHookInterface):
    def dependencies(self) -> list[str]:
        """A machine that only serves may have no compiler. Then one is borrowed for the build."""
        try:
            build.compiler()
        except UnavailableError:
            return ["ziglang"]
        return []

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if self.dependencies():
            target = f"{platform.machine()}-linux-gnu.{'.'.join(map(str, glibc.OLDEST))}"
            command = [sys.executable, "-m", "ziglang", "c++", "-target", target]
            os.environ["CXX"] = shlex.join(command)
        libraries = build.library(), bridge.library()
        if version != "editable":
            for library in libraries:
                place = library.relative_to(Path(self.root).resolve())
                build_data["force_include"][str(library)] = str(place)
            build_data["pure_python"] = False
            build_data["tag"] = f"py3-none-{sysconfig.get_platform().replace('-', '_')}"
