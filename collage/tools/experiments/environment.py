"""The machine and the software that results come from. Nothing here names a host or a user."""

import contextlib
import hashlib
import importlib.metadata
import os
import platform
import re
from pathlib import Path
from typing import Any

import collage
from collage.errors import CollageError
from collage.runtime import host

_LIBRARIES = (
    r"apache-tvm|onnx|openvino$|onednn|mkl$|numpy$|tensorrt|nvidia-(cudnn|cublas|cuda-nvcc)"
)


def describe() -> dict[str, Any]:
    installed = {d.name.lower(): d.version for d in importlib.metadata.distributions() if d.name}
    return {
        "processor": host.model_name(),
        "cores": host.cores(),
        "memory_gb": round(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 1e9),
        "gpu": _gpu(),
        "system": f"{platform.system()} {platform.machine()}, {' '.join(platform.libc_ver())}",
        "python": platform.python_version(),
        "collage": collage.__version__,
        "collage_source": _source_digest(),
        "libraries": {n: v for n, v in sorted(installed.items()) if re.match(_LIBRARIES, n)},
    }


def _gpu() -> str | None:
    from collage.runtime.cuda import api as cuda_api

    with contextlib.suppress(CollageError):
        return cuda_api.gpu().name
    return None


def _source_digest() -> str:
    """Changes with any edit to the code that builds modules, which the version does not."""
    contents, here = hashlib.sha256(), Path(__file__).parent
    for path in sorted(here.parents[1].rglob("*")):
        if path.suffix in (".py", ".cc") and path.parent != here:
            contents.update(path.read_bytes())
    return contents.hexdigest()[:16]
