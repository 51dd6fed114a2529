"""A plug-in's C and Python kernels, as the names and bytes that the runtime half takes."""

import base64
import functools
import importlib.metadata
import json
import pkgutil
from typing import Any

import cloudpickle

from collage.backends.api import CKernel, ExternalKernel, PythonKernel, Refusal
from collage.graph.group import Group
from collage.runtime.cpu import c_calls
from collage.runtime.externals import c_function
from collage.targets import toolchain
from collage.targets.base import Target
from collage.targets.cpu.target import CpuTarget


def external(
    kernel: CKernel | PythonKernel, backend: str, group: Group, target: Target
) -> ExternalKernel:
    if not isinstance(target, CpuTarget):
        raise Refusal(f"a {type(kernel).__name__} runs only on a CPU")
    if isinstance(kernel, PythonKernel):
        return _python(kernel, backend)
    if group.symbols:
        raise Refusal("a CKernel takes only fixed sizes")
    if (count := len(kernel.arguments) + len(group.outputs)) > c_calls.MOST_ARGUMENTS:
        raise Refusal(f"a CKernel takes at most {c_calls.MOST_ARGUMENTS} tensors, not {count}")
    level = [] if target.level == "neon" else [f"-march={target.level}"]
    library = toolchain.c_library(kernel.source, *level, *kernel.flags)
    blob = c_function.to_blob(backend, kernel.function, count, library)
    return ExternalKernel(kernel.arguments, "c_function", blob)


def _python(kernel: PythonKernel, backend: str) -> ExternalKernel:
    function = kernel.function
    module = getattr(function, "__module__", None) or ""
    name = f"{module}:{getattr(function, '__qualname__', '')}"
    if _named(name) is not function:
        raise Refusal(
            f"a saved module could not find {function!r} by name. "
            "Define it at the top of a file, and pass it what it needs in `settings`"
        )
    spec = {"backend": backend, "function": name, "package": _package(module.partition(".")[0])}
    blob = spec | {"arguments": len(kernel.arguments), "settings": dict(kernel.settings)}
    replay = b""
    if module == "__main__":
        by_value = base64.b64encode(cloudpickle.dumps(function)).decode()
        replay = json.dumps(blob | {"by_value": by_value}).encode()
    return ExternalKernel(
        kernel.arguments, "python_function", json.dumps(blob).encode(), replay=replay
    )


def _named(name: str) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except (AttributeError, ImportError, ValueError):
        return None


@functools.cache
def _package(module: str) -> str | None:
    return next(iter(importlib.metadata.packages_distributions().get(module, ())), None)
