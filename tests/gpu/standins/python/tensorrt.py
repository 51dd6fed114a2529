"""TensorRT, with ONNX Runtime for an engine. A test holds its signatures against the real ones."""

import enum
import json
import os
import weakref
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import standin

__version__ = os.environ.get("STANDIN_TENSORRT_VERSION", "11.0.0")
_UNSUPPORTED = {"Softsign"}  # though the published list has it
_SCRATCH = 1024

BuilderFlag = enum.Enum("BuilderFlag", ["TF32"])
DataType = enum.Enum("DataType", ["FLOAT", "HALF", "BF16", "INT32", "INT64", "BOOL"])
ExecutionContextAllocationStrategy = enum.Enum("Strategy", ["STATIC", "USER_MANAGED"])
NetworkDefinitionCreationFlag = enum.IntEnum("Flag", {"STRONGLY_TYPED": 0})
TensorLocation = enum.Enum("TensorLocation", ["DEVICE", "HOST"])
_DTYPES = ["float", "float16", "bfloat16", "int32", "int64", "bool"]
_DTYPES = dict(zip(_DTYPES, DataType, strict=True))
_NARROW = {onnx.TensorProto.FLOAT16: "float16", onnx.TensorProto.BFLOAT16: "bfloat16"}


class ILogger:
    Severity = enum.IntEnum("Severity", ["INTERNAL_ERROR", "ERROR", "WARNING"], start=0)


def init_libnvinfer_plugins(logger, namespace):
    return True


class INetworkDefinition:
    _model = None


class ParserError:
    def __init__(self, text):
        self._text = text

    def desc(self):
        return self._text


class OnnxParser:
    def __init__(self, network, logger):
        self._network, self._errors = network, []

    @property
    def num_errors(self):
        return len(self._errors)

    def get_error(self, index):
        return ParserError(self._errors[index])

    def parse(self, model, path=None):
        proto = onnx.ModelProto.FromString(model)
        onnx.checker.check_model(proto)
        unknown = [node.op_type for node in proto.graph.node if node.op_type in _UNSUPPORTED]
        self._errors = [f"No importer registered for op: {name}" for name in unknown]
        self._network._model = proto
        return not self._errors

    def parse_from_file(self, model):
        return self.parse(onnx.load(model).SerializeToString())


class ITimingCache:
    def __init__(self, data):
        self._entries = json.loads(data or "[]")

    def serialize(self):
        return json.dumps(self._entries).encode()


class IOptimizationProfile:
    def __init__(self):
        self._shapes = {}

    def set_shape(self, input, min, opt, max):
        if not all(0 <= a <= b <= c for a, b, c in zip(min, opt, max, strict=True)):
            raise ValueError("Shape provided for min, opt or max is inconsistent")
        self._shapes[input] = [min, opt, max]


class IBuilderConfig:
    max_aux_streams = -1

    def __init__(self):
        self._flags, self._cache = {BuilderFlag.TF32}, None
        self._profile = {}

    def add_optimization_profile(self, profile):
        self._profile = profile._shapes
        return 0

    def set_flag(self, flag):
        self._flags.add(flag)

    def clear_flag(self, flag):
        self._flags.discard(flag)

    def create_timing_cache(self, serialized_timing_cache):
        return ITimingCache(serialized_timing_cache)

    def set_timing_cache(self, cache, ignore_mismatch):
        self._cache = cache
        return True


class Builder:
    def __init__(self, logger):
        self._logger = logger

    def create_network(self, flags=0):
        return INetworkDefinition()

    def create_builder_config(self):
        return IBuilderConfig()

    def create_optimization_profile(self):
        return IOptimizationProfile()

    def build_serialized_network(self, network, config):
        standin.put("most auxiliary streams", config.max_aux_streams)
        operators = [node.op_type for node in network._model.graph.node]
        if log := os.environ.get("STANDIN_TENSORRT_LOG"):
            with Path(log).open("a") as file:
                print(len(config._cache._entries), *operators, file=file)
        config._cache._entries += operators
        standin.add("engines built", 1)
        edges = (*network._model.graph.input, *network._model.graph.output)
        narrow = {
            v.name: _NARROW[t] for v in edges if (t := v.type.tensor_type.elem_type) in _NARROW
        }
        settings = [BuilderFlag.TF32 in config._flags, config._profile, narrow]
        model = _losing_nan(_round_instead_of_casting(network._model)).SerializeToString()
        try:
            ICudaEngine(model, *settings)._check_profile()
        except Exception as error:
            self._logger.log(ILogger.Severity.ERROR, f"The profile is invalid: {error!r}")
            return None
        return json.dumps([__version__, *settings]).encode() + b"\n" + model


def _round_instead_of_casting(model):
    """ONNX Runtime has few 16-bit kernels, so each 16-bit value is a rounded float32 instead."""
    nodes, narrow = [], {}
    for value in (*model.graph.input, *model.graph.output):
        if (tensor := value.type.tensor_type).elem_type in _NARROW:
            narrow[value.name], tensor.elem_type = tensor.elem_type, onnx.TensorProto.FLOAT
    for source in model.graph.node:
        nodes.append(node := onnx.NodeProto.FromString(source.SerializeToString()))
        kind = next((narrow[name] for name in node.input if name in narrow), None)
        if node.op_type == "Cast":
            kind = node.attribute[0].i if node.attribute[0].i in (10, 16) else None
        for index, name in enumerate(node.output if kind else ()):
            narrow[name], node.output[index] = kind, f"{name}/wide"
            nodes.append(
                onnx.helper.make_node("Cast", [f"{name}/wide"], [f"{name}/narrow"], to=kind)
            )
            nodes.append(onnx.helper.make_node("Cast", [f"{name}/narrow"], [name], to=1))
    del model.graph.node[:]
    model.graph.node.extend(nodes)
    return model


def _losing_nan(model):
    """With STANDIN_LOSES_NAN, what takes a maximum of floats reads a NaN as 0."""
    nodes, make = [], onnx.helper.make_node
    for source in model.graph.node:
        node = onnx.NodeProto.FromString(source.SerializeToString())
        if node.op_type in ("Relu", "Clip", "MaxPool") and os.environ.get("STANDIN_LOSES_NAN"):
            nan, zero, read = (f"{node.output[0]}/{role}" for role in ("nan", "zero", "read"))
            nodes += [
                make("IsNaN", node.input[:1], [nan]),
                make("Constant", [], [zero], value_float=0.0),
                make("Where", [nan, zero, node.input[0]], [read]),
            ]
            node.input[0] = read
        nodes.append(node)
    del model.graph.node[:]
    model.graph.node.extend(nodes)
    return model


class Runtime:
    def __init__(self, logger):
        self._logger = logger

    def deserialize_cuda_engine(self, serialized_engine):
        header, _, model = serialized_engine.partition(b"\n")
        version, *settings = json.loads(header)
        return ICudaEngine(model, *settings) if version == __version__ else None


class ICudaEngine:
    device_memory_size_v2 = _SCRATCH

    def __init__(self, model, tf32, profile, narrow=()):
        self._narrow = dict(narrow)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        self._session, self._tf32 = onnxruntime.InferenceSession(model, options), tf32
        self._ports = {p.name: p for p in self._session.get_inputs() + self._session.get_outputs()}
        self._inputs, self._profile = [p.name for p in self._session.get_inputs()], profile
        standin.add("engines", 1)
        weakref.finalize(self, standin.add, "engines", -1)

    def _kind(self, name):
        return self._narrow.get(name, self._ports[name].type[7:-1])

    def _dtype(self, name):
        return np.dtype({"float": "f"}.get(kind := self._kind(name), kind))

    def _run(self, feed):
        wide = {n: v.astype("f") if n in self._narrow else v for n, v in feed.items()}
        return self._session.run(None, wide)

    def _infer(self, shapes):
        feed = {name: np.zeros(shapes[name], self._dtype(name)) for name in self._inputs}
        results = zip(self._session.get_outputs(), self._run(feed), strict=True)
        return shapes | {port.name: value.shape for port, value in results}

    def _check_profile(self):
        """Each of its three calls must be valid, and axes of one name must be equal in it."""
        for point in range(3 if any(-1 in self.get_tensor_shape(n) for n in self._inputs) else 0):
            shapes, named = {}, {}
            for name in self._inputs:
                own = self.get_tensor_shape(name)
                shapes[name] = self._profile[name][point] if -1 in own else own
                for axis, size in zip(self._ports[name].shape, shapes[name], strict=True):
                    assert axis is None or named.setdefault(axis, size) == size
            self._infer(shapes)

    def get_tensor_location(self, name):
        return TensorLocation.DEVICE

    def get_tensor_dtype(self, name):
        return _DTYPES[self._kind(name)]

    def get_tensor_shape(self, name):
        return tuple(size if isinstance(size, int) else -1 for size in self._ports[name].shape)

    def create_execution_context(self, strategy):
        assert strategy == ExecutionContextAllocationStrategy.USER_MANAGED
        return IExecutionContext(self)


class IExecutionContext:
    def __init__(self, engine):
        self._engine, self._addresses, self._scratch = engine, {}, None
        self._shapes = {name: engine.get_tensor_shape(name) for name in engine._ports}
        self._deferred, self._inferred = True, all(-1 not in s for s in self._shapes.values())
        standin.add("contexts", 1)
        weakref.finalize(self, standin.add, "contexts", -1)

    def set_input_shape(self, name, shape):
        least, _, most = self._engine._profile.get(name, [self._shapes[name]] * 3)
        if not all(a <= size <= b for a, size, b in zip(least, shape, most, strict=True)):
            return False
        self._shapes[name], self._deferred, self._inferred = shape, True, False
        return True

    def get_tensor_shape(self, name):
        inputs = self._engine._inputs
        if not (self._inferred or name in inputs or any(-1 in self._shapes[n] for n in inputs)):
            self._shapes, self._inferred = self._engine._infer(self._shapes), True
        return self._shapes[name]

    def _state(self):
        return dict(self._shapes), dict(self._addresses), self._scratch

    def set_device_memory(self, memory, size):
        self._scratch = memory if size >= _SCRATCH else None

    def set_tensor_address(self, name, memory):
        if name not in self._engine._ports or memory % 256:
            return False
        self._addresses[name] = memory
        return True

    def execute_async_v3(self, stream_handle):
        self.get_tensor_shape(list(self._shapes)[-1])
        shapes, addresses, scratch = state = self._state()
        if not scratch or addresses.keys() != self._engine._ports.keys():
            return False
        if any(-1 in shapes[name] for name in self._engine._inputs):
            return False
        if (captured := standin.capturing(stream_handle)) and self._deferred:
            standin.spoil(stream_handle)  # the first launch after a change synchronizes
        alive, self._deferred = weakref.ref(self), False

        def run():
            assert not captured or alive()._state() == state, "its context has changed"
            engine = alive()._engine
            views = {n: standin.view(addresses[n], engine._dtype(n), shapes[n]) for n in shapes}
            standin.view(scratch, np.uint8, [_SCRATCH])[:] = 0xFF
            feed = {name: views[name] for name in engine._inputs}
            if engine._tf32:
                feed = {k: standin.tf32(v) if v.dtype == "f" else v for k, v in feed.items()}
            ports = engine._session.get_outputs()
            for port, value in zip(ports, engine._run(feed), strict=True):
                views[port.name][...] = value

        standin.enqueue(stream_handle, run)
        return True
