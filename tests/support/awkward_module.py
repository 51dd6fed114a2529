"""A real module with every kind of step, whose names would all do harm if they were not text."""

import functools

import numpy as np
from models import normal, optimized, parse

TEXT = """g (float[1,8,9,9] x, int64[2] at) => (float[2,1] y) {
    conv = Conv<pads=[1,1,1,1]>(x, w)  relu = Relu(conv)  sine = Sin(relu)
    flat = Flatten<axis=4>(sine)  index = Neg(at)  y = Gather(flat, index) }"""
NAMES = {
    "conv": "<script>document.title='taken'</script>",
    "relu": "</script><!--",
    "sine": "=1+1",
    "flat": "__proto__",
    "index": "\"'><img src=x onerror=alert(1)>&amp; $script",
    "y": "<script>",
}
INPUTS = {"x": normal(1, 8, 9, 9), "at": np.array([3, -7])}


@functools.cache
def module():
    model = parse(TEXT, w=normal(6, 8, 3, 3))
    for node in model.graph.node:
        node.name = NAMES[node.name]
    homes = {"conv": "tvm-tiled", "relu": "tvm-tiled", "sine": "onnxruntime"}
    pin = {name: homes.get(key, "tvm") for key, name in NAMES.items()}
    return optimized(model, INPUTS, backends=["tvm-tiled", "onnxruntime"], pin=pin, threads=1)
