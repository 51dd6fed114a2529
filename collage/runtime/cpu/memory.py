"""Host memory that kernels can use."""

import contextlib
import mmap

import numpy as np

ALIGNMENT = 64  # kernels assume it without checking
_HUGE_PAGE = 2 << 20


def allocate(size: int) -> np.ndarray:
    """Aligned bytes. Large blocks get huge pages, so that streaming weights misses no TLB entry."""
    if size < _HUGE_PAGE:
        raw, alignment = np.zeros(size + ALIGNMENT, np.uint8), ALIGNMENT
    else:
        block = mmap.mmap(-1, size + _HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        with contextlib.suppress(OSError):  # the kernel may be built without them
            block.madvise(mmap.MADV_HUGEPAGE)
        raw, alignment = np.frombuffer(block, np.uint8), _HUGE_PAGE
    start = -raw.ctypes.data % alignment
    return raw[start : start + size]
