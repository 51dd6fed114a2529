"""ONNX's conformance cases, each made large along one axis by repeating its data."""

import contextlib
import functools
import itertools
import warnings
from collections import defaultdict
from dataclasses import dataclass, replace

import numpy as np
import onnx
from gpu_support import counts, largest_first, worst_error
from onnx.backend.test.case.node import collect_testcases
from onnx.backend.test.runner import Runner
from onnx.numpy_helper import from_array, to_array

from collage.errors import ModelError
from collage.runtime.externals import onnxruntime
from collage.runtime.module import RuntimeModule
from collage.runtime.spec import NATIVE_DTYPES
from scripts.gpu.modules import workshop


@dataclass
class Grown:
    name: str
    original: onnx.ModelProto
    arrays: dict[str, np.ndarray]
    axes: dict[str, int]
    """The inputs that grow. Other integers and small arrays are settings, and so constants."""

    def at(self, elements):
        """The model, and its call, in which the inputs that grow have about so many elements."""
        times = -(-elements // max((self.arrays[name].size for name in self.axes), default=1))
        model, call = onnx.ModelProto(), {}
        model.CopyFrom(self.original)
        del model.graph.input[:]
        for name, array in self.arrays.items():
            if name in self.axes:
                array = np.concatenate([array] * times, self.axes[name])
            elif self.axes and (array.dtype.kind == "i" or array.size <= 8):
                model.graph.initializer.append(from_array(array, name))
                continue
            kind = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
            model.graph.input.append(onnx.helper.make_tensor_value_info(name, kind, array.shape))
            call[name] = array
        for output in model.graph.output:
            output.type.tensor_type.ClearField("shape")
        return model, call

    def results(self, elements):
        """How many elements its outputs have, or None if it does not run at that size."""
        model, call = self.at(elements)
        with contextlib.suppress(Exception):
            session = onnxruntime.open_session(model.SerializeToString(), 1, optimize=False)
            return sum(np.size(output) for output in session.run(None, call))
        return None

    def launches_and_walk(self, elements):
        """As the stand-in driver sees them, with the right values. None if TVM does not take it."""
        import standin

        model, call = self.at(elements)
        with contextlib.suppress(ModelError), workshop(model, ["tvm"], inputs=call) as shop:
            if shop.catalog.gaps(["tvm"]) or not shop.graph.nodes:
                return None
            built = shop.whole(self.name, largest_first(shop, ["tvm"]))
            module, before = RuntimeModule(built.contents, cuda_graphs="never"), counts("kernels")
            standin.put("longest walk", 0)
            module.run(call)
            (launches,) = counts("kernels") - before
            in_halves = any(array.dtype == np.float16 for array in self.arrays.values())
            worst_error(replace(built, rtol=2e-3) if in_halves else built, module)
            return int(launches), standin.count("longest walk")
        return None


@functools.cache
def by_operator():
    """Every way to grow each operator's cases. One that cannot grow comes last, as it is."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # some overflow on purpose
        cases = collect_testcases()
    found = defaultdict(list)
    for case in cases:
        graph, call = case.model.graph, case.data_sets[0]
        inputs, wanted = (
            [to_array(x) if isinstance(x, onnx.TensorProto) else x for x in xs] for xs in call
        )
        plain = all(getattr(getattr(x, "dtype", None), "name", "") in NATIVE_DTYPES for x in inputs)
        if len(graph.node) == 1 and inputs and plain and "_expanded" not in case.name:
            arrays = {v.name: np.asarray(x) for v, x in zip(graph.input, inputs, strict=True)}
            if model := _for_the_reference(case, arrays, wanted):
                ways = (Grown(case.name, model, arrays, axes) for axes in _ways_to_grow(arrays))
                found[graph.node[0].op_type] += ways
    return found


def _for_the_reference(case, call, wanted):
    """The case at the latest opset in which ONNX Runtime, which is some behind, passes it."""
    model = onnx.ModelProto.FromString(case.model.SerializeToString())
    for _ in range(5):
        with contextlib.suppress(Exception):
            session = onnxruntime.open_session(model.SerializeToString(), 1, optimize=False)
            Runner.assert_similar_outputs(wanted, session.run(None, call), case.rtol, case.atol)
            return model
        model.opset_import[0].version -= 1
    return None


def _ways_to_grow(arrays):
    """One input's axis, with the axes of that size that are in its place in the others."""
    seen = []
    for name, array in arrays.items():
        for axis, others in itertools.product(range(array.ndim), ("last", "first", None)):
            at, axes = axis - array.ndim * (others == "last"), {name: axis}
            for other, x in arrays.items() if others else ():
                if -x.ndim <= at < x.ndim and x.shape[at] == array.shape[axis]:
                    axes[other] = at % x.ndim
            is_setting = array.dtype.kind == "i" and array.ndim == 1 and name != next(iter(arrays))
            if array.size and axes not in seen and not is_setting:
                seen.append(axes)
    return [*seen, {}]
