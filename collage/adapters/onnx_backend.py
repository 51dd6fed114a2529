"""Collage as an `onnx.backend`, which is what ONNX's own test runner drives.

    import collage.adapters.onnx_backend as backend

    outputs = backend.prepare(model, "CPU", threads=2).run([array])

Keywords are those of `collage.optimize`. A module is for fixed shapes, so the model is optimized
on the first call with each set of shapes, and checked on that call's data.
"""

import threading
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.backend import base

import collage
from collage.errors import InputError, OptionError, UnavailableError
from collage.optimizer.frontend.load import read_proto
from collage.optimizer.frontend.shapes import settings
from collage.runtime.spec import Arrays
from collage.settings.options import Options

_MODULES_KEPT = 16
_LARGEST_SETTING = 64  # elements; a larger input is data, even if a size comes from it
_SET_BY_COLLAGE = ("inputs", "target", "dry_run")


class CollageRep(base.BackendRep):
    """A model, and the modules built for its most recent kinds of call."""

    def __init__(self, model: Any, specialize: bool, options: Mapping[str, Any]) -> None:
        self._model, folder = read_proto(model)
        if folder is not None:
            onnx.load_external_data_for_model(self._model, str(folder))
        graph = self._model.graph
        self._defaults = {tensor.name for tensor in graph.initializer}
        self._defaults.update(sparse.values.name for sparse in graph.sparse_initializer)
        self._declared = {value.name: value for value in graph.input}
        self._required = [name for name in self._declared if name not in self._defaults]
        self._outputs = [value.name for value in graph.output]
        self._results = base.namedtupledict("Outputs", self._outputs)
        self._settings = settings.sources(graph.node) if specialize else set()
        self._options: dict[str, Any] = {"race": False, **options}
        self._modules: OrderedDict[object, collage.Module] = OrderedDict()
        self._lock = threading.Lock()

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Takes a list in the model's order, a dict or one array. Results go by index or name."""
        fixed, free = self._split(inputs)
        outputs = self._module(fixed, free).run(free)
        return self._results(*(outputs[name] for name in self._outputs))

    def module(self, inputs: Any) -> "collage.Module":
        """The module that serves this call, to save it or to read its report."""
        return self._module(*self._split(inputs))

    def dry_run(self, inputs: Any) -> dict[str, Any]:
        """The candidates for this call, as `collage.optimize` lists them."""
        return dict(self._optimize(*self._split(inputs), dry_run=True))

    def _split(self, inputs: Any) -> tuple[Arrays, Arrays]:
        """The values that are built into the module, and those that it is called with."""
        if not isinstance(inputs, Mapping):
            listed = inputs if isinstance(inputs, list | tuple) else [inputs]
            if len(listed) != len(self._required):
                raise InputError(
                    f"The model takes {len(self._required)} inputs, not {len(listed)}. "
                    f"Pass a list in this order, or a dict: {', '.join(self._required)}."
                )
            inputs = dict(zip(self._required, listed, strict=True))
        if not set(self._required) <= inputs.keys() <= self._declared.keys():
            raise InputError(
                f"The inputs given are {', '.join(map(str, inputs)) or 'none'}. "
                f"Pass these: {', '.join(self._required) or 'none'}."
            )
        fixed: Arrays = {}
        free: Arrays = {}
        for name, declared in self._declared.items():
            if name in inputs:
                value = _value(inputs[name], declared.type)
                small = isinstance(value, np.ndarray) and value.size <= _LARGEST_SETTING
                binds = name in self._settings and small and _fits(value, declared.type)
                (fixed if binds else free)[name] = value
        return fixed, free

    def _module(self, fixed: Arrays, free: Arrays) -> "collage.Module":
        key = (
            tuple((name, value.shape, value.tobytes()) for name, value in fixed.items()),
            tuple((name, getattr(value, "shape", None)) for name, value in free.items()),
        )
        with self._lock:
            if key not in self._modules:
                self._modules[key] = self._optimize(fixed, free)
                if len(self._modules) > _MODULES_KEPT:
                    self._modules.popitem(last=False)
            self._modules.move_to_end(key)
            return self._modules[key]

    def _optimize(self, fixed: Arrays, free: Arrays, **extra: Any) -> Any:
        model = self._model
        if fixed or not self._defaults.isdisjoint(free):
            model = onnx.ModelProto()
            model.CopyFrom(self._model)
            stored, inputs = model.graph.initializer, model.graph.input
            for index in reversed(range(len(inputs))):
                if inputs[index].name in fixed:
                    del inputs[index]
            for index in reversed(range(len(stored))):
                if stored[index].name in fixed or stored[index].name in free:
                    del stored[index]
            stored.extend(numpy_helper.from_array(value, name) for name, value in fixed.items())
        if not {"dims", "input_shapes"} & self._options.keys():  # each shape gets its own module
            extra["input_shapes"] = {n: v.shape for n, v in free.items() if getattr(v, "ndim", 0)}
        return collage.optimize(model, inputs=free, **self._options, **extra)


class CollageBackend(base.Backend):
    @classmethod
    def prepare(cls, model: Any, device: str = "CPU", **kwargs: Any) -> CollageRep:
        """Small inputs that decide shapes are built in as constants, unless `specialize=False`."""
        specialize = kwargs.pop("specialize", True)
        if taken := [key for key in _SET_BY_COLLAGE if key in kwargs]:
            raise OptionError(f"The device and each call decide {taken[0]!r} here. Drop it.")
        if (target := _target(device)) is None:
            raise OptionError(f"The device must be 'CPU' or 'CUDA', not {device!r}.")
        Options.parse(**kwargs)
        return CollageRep(model, specialize, kwargs | {"target": target})

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Sequence[tuple[np.dtype, tuple[int, ...]]] | None = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        """Runs in `opset_version`, or else in the opset that last changed the operator."""
        names = [name for name in node.input if name]
        if not isinstance(inputs, Mapping):
            names = names if len(names) == len(inputs) else list(dict.fromkeys(names))
            inputs = dict(zip(names, inputs, strict=True)) if len(names) == len(inputs) else {}
        if inputs.keys() != set(names):
            raise InputError(f"Pass the node a value for each of: {', '.join(names) or 'none'}.")
        version = kwargs.pop("opset_version", None)
        if version is None:
            known = onnx.defs.has(node.op_type, node.domain)
            version = onnx.defs.get_schema(node.op_type, node.domain).since_version if known else 1
        graph = helper.make_graph(
            [node],
            node.op_type,
            [helper.make_value_info(name, _type_of(value)) for name, value in inputs.items()],
            [onnx.ValueInfoProto(name=name) for name in node.output if name],
        )
        opsets = [helper.make_opsetid(node.domain, version)]
        oldest = helper.find_min_ir_version_for(opsets, ignore_unknown=True)
        model = helper.make_model(graph, opset_imports=opsets, ir_version=oldest)
        return cls.run_model(model, inputs, device, **kwargs)

    @classmethod
    def supports_device(cls, device: str) -> bool:
        from collage.targets import target_class

        if (target := _target(device)) is None:
            return False
        try:
            target_class(target)(Options()).probe()
        except UnavailableError:
            return False
        return True


def _target(device: str) -> str | None:
    return {"CPU": "cpu", "CPU:0": "cpu", "CUDA": "cuda", "CUDA:0": "cuda"}.get(str(device).upper())


def _value(value: Any, kind: onnx.TypeProto) -> Any:
    if isinstance(value, onnx.TensorProto):
        return numpy_helper.to_array(value)
    is_plain = isinstance(value, np.generic | list | tuple | int | float)
    return np.asarray(value) if is_plain and kind.HasField("tensor_type") else value


def _fits(value: np.ndarray, kind: onnx.TypeProto) -> bool:
    """One that does not fit stays an input, so that the module says what is wrong with it."""
    tensor = kind.tensor_type
    if not tensor.elem_type or value.dtype != helper.tensor_dtype_to_np_dtype(tensor.elem_type):
        return False
    sizes = zip(tensor.shape.dim, value.shape, strict=False)
    return not tensor.HasField("shape") or (
        len(tensor.shape.dim) == value.ndim
        and all(dim.dim_value == size for dim, size in sizes if dim.HasField("dim_value"))
    )


def _type_of(value: Any) -> onnx.TypeProto:
    if isinstance(value, list) and value and isinstance(value[0], np.ndarray):
        element = helper.np_dtype_to_tensor_dtype(value[0].dtype)
        return helper.make_sequence_type_proto(helper.make_tensor_type_proto(element, None))
    array = np.asarray(value)
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)


is_compatible = CollageBackend.is_compatible
prepare = CollageBackend.prepare
run_model = CollageBackend.run_model
run_node = CollageBackend.run_node
supports_device = CollageBackend.supports_device
