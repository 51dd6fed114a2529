"""Real data at other sizes."""

from collections.abc import Sequence

import numpy as np


def resized(value: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """Real data, repeated or cut off to another shape."""
    if not value.size:
        return np.zeros(shape, value.dtype)
    places = (np.arange(new) % old for new, old in zip(shape, value.shape, strict=True))
    return np.array(value[np.ix_(*places)])
