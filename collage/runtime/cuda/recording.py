"""When a module may record CUDA graphs.

While any stream is being recorded, synchronizing the whole device is an error on every thread.
Collage never does that itself, but frameworks do, as in `torch.cuda.synchronize()`.
"""

import contextlib
import contextvars
import sys
import threading
from collections.abc import Iterator

_FRAMEWORKS = ("cupy", "numba.cuda", "jax", "tensorflow", "paddle", "pycuda", "cuda.core")
_invited = contextvars.ContextVar("invited", default=False)


@contextlib.contextmanager
def invited() -> Iterator[None]:
    """Inside, this thread is loading a module or warming it up, at a time that its user chose."""
    token = _invited.set(True)
    try:
        yield
    finally:
        _invited.reset(token)


def is_allowed(mode: str) -> bool:
    """`mode` is the `cuda_graphs` that the module was loaded with."""
    if mode in ("always", "never"):
        return mode == "always"
    return _invited.get() or (mode == "auto" and _disturbs_nobody())


def _disturbs_nobody() -> bool:
    if threading.active_count() == 1:
        return True
    # Many programs import PyTorch and never take it to a GPU.
    torch_is_there = getattr(sys.modules.get("torch.cuda"), "is_initialized", bool)()
    return not (torch_is_there or any(map(sys.modules.get, _FRAMEWORKS)))
