"""A module as an executable for Relax's VM, whose functions `run` and `main` call the module."""

import uuid
import weakref

import numpy as np
import tvm
from tvm import relax

from collage.runtime import Cell
from collage.runtime.ffi import tvm_ffi
from collage.runtime.module import RuntimeModule


def build(module: RuntimeModule) -> relax.VMExecutable:
    """They take the inputs in order, and give a tuple. A value that is no tensor is a `Cell`."""
    names = [spec.name for spec in module.contents.inputs]

    def call(*given: object) -> list[object]:
        values = (each.value if isinstance(each, Cell) else each for each in given)
        outputs = module.run(dict(zip(names, values, strict=True)))
        return list(map(_for_the_vm, outputs.values()))

    symbol, builder = f"collage.run.{uuid.uuid4().hex}", relax.ExecBuilder()
    tvm.register_global_func(symbol, call)
    for name in ("main", "run"):
        with builder.function(name, num_inputs=len(names)):
            result = builder.r(len(names))
            builder.emit_call(symbol, [*map(builder.r, range(len(names)))], result)
            builder.emit_ret(result)
    executable = builder.get()
    weakref.finalize(executable, tvm_ffi.remove_global_func, symbol).atexit = False
    return executable


def _for_the_vm(value: object) -> object:
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return tvm.runtime.tensor(value)
    if isinstance(value, tvm_ffi.Tensor):
        return value
    (cell := Cell()).value = value
    return cell
