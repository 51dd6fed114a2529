"""What float32's lowest number does in the mask of a standard `Attention`.

Newer versions of ONNX Runtime take it for minus infinity, so that a query whose every key it hides
gives zeros. Older ones add it like any other number. The reference is asked which it does.
"""

import functools

import numpy as np
import onnx

from collage.errors import UnavailableError
from collage.runtime.externals import onnxruntime as engine

PAST_LOWEST = 1 + 2.0**-23
"""Times this, the lowest number is minus infinity, and any other moves by a rounding."""

_PROBE = """<ir_version: 10, opset_import: ["": 23]>
    g (float[1,1,2,2] x, float[2,2] mask) => (float[1,1,2,2] y) { y = Attention(x, x, x, mask) }"""


@functools.cache
def lowest_hides() -> bool:
    model = onnx.parser.parse_model(_PROBE).SerializeToString()
    ones = np.ones((1, 1, 2, 2), np.float32)
    try:
        session = engine.open_session(model, 1, optimize=False)
    except UnavailableError:
        return False
    return not engine.run(session, {"x": ones, "mask": ones[0, 0] * np.finfo("f").min})[0].any()
