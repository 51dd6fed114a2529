"""Small Relax functions, and their answers from TVM's own build."""

import numpy as np
import tvm
from tvm import relax


def build(body, **arrays):
    """A module whose `main` has a parameter like each array, and returns `body(*parameters)`."""
    builder = relax.BlockBuilder()
    parameters = [relax.Var(n, relax.TensorType(a.shape, a.dtype.name)) for n, a in arrays.items()]
    with builder.function("main", parameters):
        with builder.dataflow():
            result = body(*parameters)
            result = builder.emit_output(relax.Tuple(result) if type(result) is list else result)
        builder.emit_func_output(result)
    return builder.get()


def stock(module, *arrays):
    target = tvm.target.Target("llvm")
    with target:
        built = relax.build(module, target, relax_pipeline=relax.get_default_pipeline(target))
    main = relax.VirtualMachine(built, tvm.cpu())["main"]
    return flat(main(*map(tvm.runtime.tensor, arrays)))


def flat(result):
    if hasattr(result, "numpy"):
        return [np.asarray(result.numpy())]
    return [array for item in result for array in flat(item)]
