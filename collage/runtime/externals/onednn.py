"""Runs one oneDNN primitive, through the C interface of oneDNN 3.

The blob names the primitive, its settings and post-ops, and for each of its tensors the sizes,
the strides, and the position among the call's arguments. With a `src_type`, a first primitive
converts the input to that.
"""

import ctypes
import functools
import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from collage.errors import UnavailableError
from collage.runtime.cpu import openmp
from collage.runtime.cpu.c_calls import ByTeam, CallList, Resources, Tensor, open_library
from collage.runtime.device import Device
from collage.runtime.externals import Weights

_TYPES = {"bf16": 2, "f32": 3, "s8": 5, "u8": 6}
_CPU, _IN_ORDER, _ANY_FORMAT, _INFERENCE, _STRICT, _OUR_SCRATCH = 1, 1, 1, 96, 0, 1
_UNIMPLEMENTED, QUERY_WEIGHTS, QUERY_SCRATCH, _SCALE_AND_SHIFT, _MOST_AXES = 3, 131, 136, 6, 12
_QUERY_NAME = 8
ROLES = {"src": 1, "dst": 17, "weights": 33, "bias": 41, "scale": 51, "shift": 52, "scratch": 80}
_SCALES_OF = 4096
ROLES |= {"src_scale": _SCALES_OF | ROLES["src"], "weight_scales": _SCALES_OF | ROLES["weights"]}
_POST_OP_ROLE, _SECOND_SOURCE = 32768, 2
_ALGORITHMS = {
    "convolution": 1,
    "deconvolution": 10,
    "max_pool": 0x1FF,
    "average_with_padding": 0x2FF,
    "average": 0x3FF,
    "softmax": 0x30000,
    **{"relu": 32, "tanh": 33, "abs": 36, "sqrt": 37, "linear": 38, "sigmoid": 41, "exp": 42},
    **{"gelu_tanh": 43, "swish": 44, "clip": 46, "gelu": 49, "hardswish": 52},
    **{"add": 0x1FFF0, "multiply": 0x1FFF1, "maximum": 0x1FFF2, "minimum": 0x1FFF3},
    **{"divide": 0x1FFF4, "subtract": 0x1FFF5},
}
Handle = ctypes.c_void_p


class _Version(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int) for name in ("major", "minor", "patch")),
        ("hash", ctypes.c_char_p),
        ("threading", ctypes.c_uint),
    )


class _Binding(ctypes.Structure):
    _fields_ = (("role", ctypes.c_int), ("memory", Handle))


@functools.cache
def library() -> ctypes.CDLL:
    fix = (
        "On x86-64, run: pip install onednn-cpu-gomp. Elsewhere, install oneDNN 3 built for "
        "OpenMP, from your system's packages or conda-forge."
    )
    dnnl = open_library("dnnl", "onednn-cpu-gomp", (3,))
    if dnnl is None:
        raise UnavailableError(f"oneDNN is not installed. {fix}")
    dnnl.dnnl_version.restype = ctypes.POINTER(_Version)
    if dnnl.dnnl_version().contents.threading != 2:  # DNNL_RUNTIME_OMP
        raise UnavailableError(f"This oneDNN does not run on OpenMP. {fix}")
    dnnl.dnnl_primitive_desc_query_md.restype = Handle
    dnnl.dnnl_memory_desc_get_size.restype = ctypes.c_size_t
    return dnnl


def version() -> str:
    found = library().dnnl_version().contents
    return f"{found.major}.{found.minor}.{found.patch}"


def load(blob: bytes, weights: Weights, device: Device) -> "_Primitive":
    return _Primitive(json.loads(blob), weights, device)


def _sizes(values: Sequence[int]) -> Any:
    return (ctypes.c_int64 * _MOST_AXES)(*values)


def _bindings(memories: dict[int, Handle]) -> Any:
    return (_Binding * len(memories))(*(_Binding(*pair) for pair in memories.items()))


class Objects:
    """Makes oneDNN's objects, which last as long as `resources`."""

    def __init__(self, resources: Resources, engine: Handle | None = None) -> None:
        self.resources, self.dnnl = resources, library()
        self.engine = engine or self.create("engine", "engine_create", _CPU, ctypes.c_size_t(0))
        self.stream = self.create("stream", "stream_create", self.engine, _IN_ORDER)

    def layout(self, tensor: dict[str, Any], free: bool = False) -> Handle:
        name, last = ("tag", _ANY_FORMAT) if free else ("strides", _sizes(tensor["strides"]))
        shape = len(tensor["sizes"]), _sizes(tensor["sizes"])
        kind = _TYPES[tensor.get("type", "f32")]
        return self.create("memory_desc", f"memory_desc_create_with_{name}", *shape, kind, last)

    def memory(self, layout: Handle, address: int | None) -> Handle:
        return self.create("memory", "memory_create", layout, self.engine, Handle(address))

    def query(self, description: Handle, what: int, index: int = 0) -> Handle:
        return Handle(self.dnnl.dnnl_primitive_desc_query_md(description, what, index))

    def reorder(self, address: int, given: Handle, wanted: Handle, device: Device) -> int:
        """Copy weights into the form that a primitive asks for. Gives the copy's address."""
        size = self.dnnl.dnnl_memory_desc_get_size(wanted)
        packed = self.resources.memory(size, weights_of=device)
        source, result = self.memory(given, address), self.memory(wanted, packed)
        sides = (given, self.engine, wanted, self.engine, None)
        copy = self.create("primitive_desc", "reorder_primitive_desc_create", *sides)
        bindings = _bindings({ROLES["src"]: source, ROLES["dst"]: result})
        primitive = self.create("primitive", "primitive_create", copy)
        self.call("primitive_execute", primitive, self.stream, len(bindings), bindings)
        self.call("stream_wait", self.stream)
        return packed

    def create(self, kind: str, function: str, *arguments: Any) -> Handle:
        handle = Handle()
        self.call(function, ctypes.byref(handle), *arguments)
        self.resources.on_unload(getattr(self.dnnl, f"dnnl_{kind}_destroy"), handle)
        return handle

    def call(self, function: str, *arguments: Any) -> None:
        if status := getattr(self.dnnl, f"dnnl_{function}")(*arguments):
            cause = (
                "it has no kernel for this case" if status == _UNIMPLEMENTED else f"status {status}"
            )
            raise RuntimeError(f"oneDNN's {function} failed: {cause}")


class Layer(Objects):
    """Makes the primitives for one description of a call, in which every size is a number."""

    def __init__(
        self, spec: dict[str, Any], engine: Handle | None = None, shunned: bytes | None = None
    ) -> None:
        """It passes over the implementations whose names start with `shunned`."""
        super().__init__(Resources(), engine)
        self._shunned = shunned
        self.spec, self.primitives = spec, Resources()
        """The primitives, which need nothing else of this but its engine."""
        self.primitives.keep(None if engine else self.resources)
        self.tensors = {ROLES[role]: tensor for role, tensor in spec["tensors"].items()}
        for position, step in enumerate(spec["post_ops"], 1):
            if "tensor" in step:
                self.tensors[_POST_OP_ROLE * position | _SECOND_SOURCE] = step["tensor"]
        narrow = spec.get("src_type")
        self.narrow_src = spec["tensors"]["src"] | {"type": narrow} if narrow else {}

    def plans(self, device: Device) -> list[tuple[Handle, Handle]]:
        """Descriptions and primitives: for the whole team, and then any for a caller alone."""
        with openmp.team(device.threads):
            plans = [self._plan(self._describe())]
        if device.shared and device.threads > 1:  # a primitive keeps the team that it planned for
            with openmp.team(1):
                alone = self._describe()
                packings = (self.query(each, QUERY_WEIGHTS) for each in (plans[0][0], alone))
                packed = any(tensor["at"] is None for tensor in self.tensors.values())
                if not packed or self.dnnl.dnnl_memory_desc_equal(*packings):
                    plans.append(self._plan(alone))
        return plans

    def converting(self) -> tuple[Handle, Handle]:
        """The description and the primitive that narrow the input."""
        attributes = self.create("primitive_attr", "primitive_attr_create")
        self.call("primitive_attr_set_scratchpad_mode", attributes, _OUR_SCRATCH)
        if "src_scale" in self.spec["tensors"]:
            self.call("primitive_attr_set_scales_mask", attributes, ROLES["src"], 0)
        wide, narrow = self.layout(self.spec["tensors"]["src"]), self.layout(self.narrow_src)
        sides = (wide, self.engine, narrow, self.engine, attributes)
        description = self.create("primitive_desc", "reorder_primitive_desc_create", *sides)
        return self._plan(description)

    def _plan(self, description: Handle) -> tuple[Handle, Handle]:
        primitive = Handle()
        self.call("primitive_create", ctypes.byref(primitive), description)
        self.primitives.on_unload(self.dnnl.dnnl_primitive_destroy, primitive)
        return description, primitive

    def _describe(self) -> Handle:
        spec, kind = self.spec, self.spec["kind"]
        layouts = {
            role: self.layout(t, free=t["at"] is None) for role, t in spec["tensors"].items()
        }
        src = self.layout(self.narrow_src) if self.narrow_src else layouts["src"]
        dst = layouts["dst"]
        operands = (src, layouts.get("weights"), layouts.get("bias"), dst)
        window = {key: _sizes(values) for key, values in spec.get("window", {}).items()}
        arguments: tuple[Any, ...]
        if kind == "matmul":
            name, arguments = kind, operands
        elif kind == "layer_norm":
            name, epsilon = "layer_normalization_forward", ctypes.c_float(spec["epsilon"])
            arguments = (_INFERENCE, src, dst, None, epsilon, _SCALE_AND_SHIFT)
        elif kind == "softmax":
            name, arguments = (
                "softmax_forward",
                (_INFERENCE, _ALGORITHMS[kind], src, dst, spec["axis"]),
            )
        else:
            pooling = not kind.endswith("convolution")
            name = "pooling_forward" if pooling else f"{kind}_forward"
            first = (
                (src, dst, window["strides"], window["taps"])
                if pooling
                else (*operands, window["strides"])
            )
            rest = (window[key] for key in ("gaps", "before", "after"))
            arguments = (_INFERENCE, _ALGORITHMS[kind], *first, *rest)
        function = f"{name}_primitive_desc_create"
        found = self.create("primitive_desc", function, self.engine, *arguments, self._attributes())
        while self._shunned and self._implementation(found).startswith(self._shunned):
            self.call("primitive_desc_next_impl", found)
        return found

    def _implementation(self, description: Handle) -> bytes:
        name = ctypes.c_char_p()
        self.call("primitive_desc_query", description, _QUERY_NAME, 0, ctypes.byref(name))
        return name.value or b""

    def _attributes(self) -> Handle:
        steps = self.create("post_ops", "post_ops_create")
        for step in self.spec["post_ops"]:
            algorithm = _ALGORITHMS[step["op"]]
            if "tensor" in step:
                self.call("post_ops_append_binary", steps, algorithm, self.layout(step["tensor"]))
            else:
                self.call(
                    "post_ops_append_eltwise",
                    steps,
                    algorithm,
                    *map(ctypes.c_float, step["settings"]),
                )
        attributes = self.create("primitive_attr", "primitive_attr_create")
        self.call("primitive_attr_set_post_ops", attributes, steps)
        if "weight_scales" in (tensors := self.spec["tensors"]):
            rank, grouped = len(tensors["dst"]["sizes"]), tensors["weights"]["sizes"]
            mask = (
                1 << rank - 1 if self.spec["kind"] == "matmul" else 3 if len(grouped) > rank else 1
            )
            self.call("primitive_attr_set_scales_mask", attributes, ROLES["weights"], mask)
        self.call("primitive_attr_set_fpmath_mode", attributes, _STRICT)
        # Its own scratch memory would tie a primitive to the thread that made it.
        self.call("primitive_attr_set_scratchpad_mode", attributes, _OUR_SCRATCH)
        return attributes


class _Primitive(Layer):
    """The kernel and its weights, which all contexts share. Each has its own scratch memory."""

    on_openmp = survives_fork = True

    def __init__(self, spec: dict[str, Any], weights: Weights, device: Device) -> None:
        super().__init__(spec)
        self._plans = self.plans(device)
        with openmp.team(device.threads):
            self._conversion = self.converting() if self.narrow_src else None
            wanted = self.query(self._plans[0][0], QUERY_WEIGHTS)
            self._weights = {
                role: self._packed(np.ascontiguousarray(next(weights)), tensor, wanted, device)
                for role, tensor in self.tensors.items()
                if tensor["at"] is None
            }

    def _packed(
        self, array: np.ndarray, tensor: dict[str, Any], wanted: Handle, device: Device
    ) -> Handle:
        address = self.reorder(array.ctypes.data, self.layout(tensor), wanted, device)
        return self.memory(wanted, address)

    def bind(self, context: Any) -> CallList:
        calls, dnnl = CallList(), self.dnnl
        calls.keep(self)
        own, memories = Objects(calls, self.engine), dict(self._weights)
        for role, tensor in self.tensors.items():
            if role not in memories:
                memories[role] = own.memory(own.layout(tensor), None)
                place = memories[role].value or 0, Tensor(tensor["at"])
                calls.add(dnnl.dnnl_memory_set_data_handle, *place, checked=True)
        if self._conversion:
            layout = own.layout(self.narrow_src)
            narrow = own.memory(layout, calls.memory(dnnl.dnnl_memory_desc_get_size(layout)))
            sides = {ROLES["src"]: memories[ROLES["src"]], ROLES["dst"]: narrow}
            if (role := ROLES["src_scale"]) in memories:
                sides[role] = memories.pop(role)
            description, primitive = self._conversion
            if size := dnnl.dnnl_memory_desc_get_size(
                needed := self.query(description, QUERY_SCRATCH)
            ):
                sides[ROLES["scratch"]] = own.memory(needed, calls.memory(size))
            self._execute(calls, own, primitive.value or 0, sides)
            memories[ROLES["src"]] = narrow
        scratches = [self.query(description, QUERY_SCRATCH) for description, _ in self._plans]
        scratch = max(scratches, key=dnnl.dnnl_memory_desc_get_size)
        if size := dnnl.dnnl_memory_desc_get_size(scratch):
            memories[ROLES["scratch"]] = own.memory(scratch, calls.memory(size))
        teams = ByTeam(self._plans[0][1].value or 0, self._plans[-1][1].value or 0)
        self._execute(calls, own, teams, memories)
        return calls

    def _execute(
        self, calls: CallList, own: Objects, primitive: int | ByTeam, memories: dict[int, Handle]
    ) -> None:
        """It returns when done, on a CPU with OpenMP."""
        bindings = calls.keep(_bindings(memories))
        operands = own.stream.value or 0, len(bindings), ctypes.addressof(bindings)
        calls.add(self.dnnl.dnnl_primitive_execute, primitive, *operands, checked=True)
