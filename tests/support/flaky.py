"""Backends that misbehave on request."""

import ctypes
import os
import signal

from models import normal, parse
from tvm import te, tirx

from collage.backends.api import Backend, Pattern, TirKernel, Variant
from collage.backends.dsl import anything, op
from collage.backends.onnxruntime import OnnxRuntime

SIZE = 64


def relu():
    return parse(f"g (float[{SIZE}] x) => (float[{SIZE}] y) {{ y = Relu(x) }}"), {"x": normal(SIZE)}


def fails_to_build(x):
    raise RuntimeError("no such instruction")


def calling(function, *arguments):
    return lambda x: x + tirx.call_extern("int32", function, *arguments).astype("float32")


KERNELS = {
    "right": lambda x: te.max(x, 0.0),
    "wrong": lambda x: te.max(x, 0.1),
    "crashes": calling("raise", int(signal.SIGSEGV)),
    "hangs": calling("pause"),
    "is killed": calling("raise", int(signal.SIGKILL)),
    "unbuildable": fails_to_build,
    "crashes the compiler": lambda x: os.abort(),
    "hangs the compiler": lambda x: ctypes.PyDLL(None).pause(),
    "wrong on large values": lambda x: te.min(te.max(x, 0.0), 100.0),
    "wrong on one value": lambda x: te.if_then_else(x == 7.25, 0.0, te.max(x, 0.0)),
}


def kernel(name):
    x = te.placeholder((SIZE,), "float32")
    if name != "wants a petabyte":
        return te.create_prim_func([x, te.compute((SIZE,), lambda i: KERNELS[name](x[i]))])
    vast = tirx.const(1 << 48, "int64")
    copies, at = te.compute((vast,), lambda i: x[i % SIZE]), te.reduce_axis((0, vast))
    return te.create_prim_func([x, te.compute((SIZE,), lambda i: te.sum(copies[at], axis=at))])


class Flaky(Backend):
    name = "flaky"
    targets = ("cpu",)
    patterns = (Pattern("relu", op("nn.relu")(anything())),)

    def __init__(self, *kernels):
        self.kernels = kernels

    def probe(self):
        return "1"

    def variants(self, match, target):
        if not self.kernels:
            raise KeyError("a bug")
        return [Variant(name) for name in self.kernels]

    def lower(self, match, variant, target):
        return TirKernel(match.group.inputs, lambda: kernel(variant.name))


class FragileEngine(OnnxRuntime):
    """Its importer crashes on `Asinh`."""

    name = "fragile"

    def refuses(self, node, group):
        return ctypes.string_at(0) if node.op == "Asinh" else None
