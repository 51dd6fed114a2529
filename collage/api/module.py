"""The public module: runtime, IR and report together."""

import os
from functools import cached_property
from pathlib import Path
from typing import Any

from collage.runtime import forks
from collage.runtime.format import archive
from collage.runtime.module import RuntimeModule


class Module(RuntimeModule):
    """An optimized model. Only `ir` and `executable` import TVM's compiler."""

    @cached_property
    def ir(self) -> Any:
        """The Relax `IRModule`, each group annotated with its id, backend and pattern."""
        import tvm

        return tvm.ir.load_json(self.contents.ir.decode())

    @property
    def executable(self) -> Any:
        """For Relax's VM. Its function `run` takes the inputs, and calls this module."""
        from collage.api.executable import build

        return build(self)

    def __repr__(self) -> str:
        groups = self.report["groups"]
        backends = ", ".join(dict.fromkeys(group["backend"] for group in groups))
        return f"<collage.Module: {len(groups)} groups on {backends or 'no backend'}>"

    def _repr_html_(self) -> str | None:
        try:
            from collage.optimizer.report.html import frame
        except ModuleNotFoundError:  # in a bundle
            return None

        return frame(self.contents, "Collage module")


def load(
    path: str | os.PathLike[str],
    threads: int | None = None,
    fallback: bool = False,
    device: int = 0,
    cuda_graphs: str = "auto",
    start_engine: bool = False,
) -> Module:
    """Open a saved module. It holds native code: load only files that you trust.

    `threads` defaults to the count that it was optimized for, or this machine's cores if fewer.
    With `fallback`, an engine runs the original graph where the module's kernels cannot run.
    `device` is the index of the GPU to run on.
    `cuda_graphs` says when it may record them: "auto", "load", "always" or "never".
    With `start_engine`, the first fallback call need not wait for its engine to start.
    """
    contents = forks.undisturbed(archive.read, Path(path).expanduser())
    module = Module(contents, threads, True, fallback, device, cuda_graphs, path)
    if start_engine:
        module.start_engine()
    return module
