"""The stored modules, and calls to try on each."""

from pathlib import Path

import numpy as np

FILES = Path(__file__).with_name("files")
FORMAT2 = FILES / "format2"


def floats(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def rows(*shapes):
    return [{"x": floats(*shape)} for shape in shapes]


def tokens(*shapes):
    return [{"ids": np.random.default_rng(shape).integers(-10, 10, shape)} for shape in shapes]


def gated(count):
    return {"gate": np.where(np.arange(6) < count, 1, -1).astype("f"), "x": floats(6, 8)}


def words(*texts):
    return {"x": floats(4, 8), "words": np.array(texts, object)}


CALLS = {
    "fixed": rows((1, 8, 6, 6)),
    "ranges": tokens((1, 1), (3, 20), (2, 7), (1, 1)),
    "placements": rows((1, 16), (4000, 16), (60, 16), (2, 16)),
    "found-size": [gated(count) for count in (3, 0, 6, 1)],
    "onednn": rows((1, 8, 6, 6)),
    "mkl": rows((4, 8)),
    "onnxruntime": rows((1, 8, 6, 6)),
    "openvino": rows((1, 8, 6, 6)),
    "engines-with-ranges": rows((1, 8), (9, 8), (4, 8)),
    "c-kernel": rows((5, 8)),
    "python-kernel": rows((1, 8), (9, 8)),
    "no-tensors": [words("a", "é"), words("", "longer")],
    "in-place": rows((32768, 8)),
    "borrowed": rows((2, 4)),
}
AGAIN = "fixed ranges placements found-size engines-with-ranges no-tensors c-kernel"
CALLS |= {f"format2/{name}": CALLS[name] for name in AGAIN.split()}
CALLS |= {
    "format2/branches": [{"x": floats(n, 8), "sr": np.array(sr)} for n, sr in ((3, 16000), (9, 7))],
    "format2/levels": rows((1, 8), (9, 8)),
    "format2/onednn-ranges": rows((1, 8), (9, 8)),
    "format2/strassen": rows((64, 256)),
}
OUTSIDE = {
    "fixed": rows((2, 8, 6, 6)),
    "ranges": tokens((4, 21)),
    "placements": rows((4001, 16)),
    "engines-with-ranges": rows((10, 8)),
    "python-kernel": rows((10, 8)),
    "format2/ranges": tokens((4, 21)),
}
"""Calls that the original graph serves."""
LIBRARIES = {
    "onednn": ["onednn"],
    "mkl": ["mkl"],
    "openvino": ["openvino"],
    "engines-with-ranges": ["openvino"],
    "onednn-ranges": ["onednn"],
}
"""The backends that a module needs, beside ONNX Runtime, which gives the right answers."""
