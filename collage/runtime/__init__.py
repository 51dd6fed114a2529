"""The half of Collage that loads and runs a module.

Nothing here imports `tvm`, the search or the ONNX tools, or needs a compiler.
"""

from typing import Any


class Cell:
    """Holds a value that is no tensor, or whose size is not yet known, as it leaves an engine."""

    value: Any = None
