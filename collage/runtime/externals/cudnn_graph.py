"""Convolution and attention through cuDNN's graph API. A blob is the graph, as JSON."""

import functools
import os
import re
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from collage.errors import CollageError, DeviceError, UnavailableError, first_line
from collage.runtime.cuda import api as cuda_api
from collage.runtime.cuda import plans as cuda_plans
from collage.runtime.cuda.device import CudaDevice
from collage.runtime.cuda.memory import Memory, Owner, narrowed
from collage.runtime.cuda.plans import Description
from collage.runtime.externals import Weights, cudnn_layers, cudnn_lengths
from collage.runtime.ffi import hidden
from collage.runtime.packing import Weight
from collage.runtime.sizes import evaluate

_TYPES = {"float32": "FLOAT", "float16": "HALF", "bfloat16": "BFLOAT16"}
_LARGEST_WORKSPACE = 1 << 30
_OLDEST = 91900


@functools.cache
def library() -> Any:
    cuda_api.cudart()  # the frontend opens these by name, and does not find the first in a wheel
    cuda_api.open_library("libcudnn.so.9", "cuDNN 9")
    # Some of its versions throw if they can open both CUDA 12's runtime and CUDA 13's.
    os.environ.setdefault("CUDNN_FRONTEND_CUDART_LIB_NAME", cuda_api.CUDART)
    try:
        with hidden("torch"):
            import cudnn
    except ImportError:
        raise UnavailableError(
            f"cuDNN's frontend (nvidia-cudnn-frontend) is not installed. {cuda_api.INSTALL}"
        ) from None
    if cudnn.backend_version() < _OLDEST:
        raise UnavailableError(
            f"cuDNN {cudnn.backend_version_string()} is older than 9.19. {cuda_api.INSTALL}"
        )
    return cudnn


@functools.cache
def _graph_class() -> Any:
    """With cuDNN's own engines only.

    The frontend adds others, which it compiles from Python, wherever it finds PyTorch and
    nvidia-cutlass-dsl. A module would then be measured on engines that its deployment may lack.
    """
    return type("Graph", (library().pygraph,), {"_candidate_engines": lambda _: []})


def build(description: Description, **settings: Any) -> tuple[Any, dict[str, int]]:
    """The graph, and the id of each tensor that needs an address."""
    cudnn, specs = library(), description["tensors"]
    single = cudnn.data_type.FLOAT
    io = getattr(cudnn.data_type, _TYPES[description["dtype"]])
    graph = _graph_class()(
        io_data_type=io,
        intermediate_data_type=single,
        compute_data_type=single,
        is_cuda_graph_replay_expected=True,
        **settings,
    )
    ids = {role: number for number, role in enumerate(specs, 1)}
    tensors = {
        role: graph.tensor(spec["dim"], cudnn_lengths.strides(spec), name=role, uid=ids[role])
        for role, spec in specs.items()
        if role not in ("y", *description["afterwards"]["add"])
    }
    make = _attention if description["kind"] == "attention" else _convolution
    result = make(graph, tensors, description)
    # Left to itself, cuDNN would make the result channels-last.
    result.set_output(True).set_data_type(io).set_uid(ids["y"])
    result.set_dim(specs["y"]["dim"]).set_stride(cudnn_lengths.strides(specs["y"]))
    graph.validate()
    return graph, ids


def plans(graph: Any, description: Description, only: str | None = None) -> Iterator[str]:
    """Build and select each plan that the precision allows, likeliest first, and give its name."""
    cudnn = library()
    notes = cudnn.numerical_note
    barred = [notes.DOWN_CONVERT_INPUTS, notes.REDUCED_PRECISION_REDUCTION]
    graph.build_operation_graph()
    # Without tensor cores, nothing may be left of the first list.
    graph.create_execution_plans([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
    graph.deselect_numeric_notes(barred + ([] if description["tf32"] else [notes.TENSOR_CORE]))
    graph.deselect_workspace_greater_than(_LARGEST_WORKSPACE)
    graph.check_support()
    names = [graph.get_plan_name_at_index(i) for i in range(graph.get_execution_plan_count())]
    seen, failure = set(), None
    for index in sorted(range(len(names)), key=lambda i: names[i] != only):
        if names[index] in seen:
            continue
        try:
            graph.build_plan_at_index(index)
        except _errors() as error:  # one engine's failure need not cost the others
            failure = failure or (None if is_refusal(error) else error)
            continue
        seen.add(names[index])
        yield names[index]
    if failure and not seen:
        raise failure


def is_refusal(error: Exception) -> bool:
    """Whether cuDNN says "not supported". Its frontend gives some failures that type too."""
    if statuses := re.findall(r"CUDNN_STATUS_(\w+)", str(error)):
        return any(status.startswith("NOT_SUPPORTED") for status in statuses)
    return isinstance(error, library().cudnnGraphNotSupportedError)


def survey(description: Description, most: int) -> list[str] | str:
    """A worker's job: the names of the best few plans, or why there is none."""
    try:
        graph, _ = build(description, handle=_survey_handle())
        found = [name for _, name in zip(range(most), plans(graph, description), strict=False)]
    except _errors() as error:
        return _refusal(error)
    return found or f"cuDNN {cuda_plans.NO_PLAN}"


def load(blob: bytes, weights: Weights, device: CudaDevice) -> Callable[..., None]:
    cudnn, description = library(), cuda_plans.read(blob)
    handle = device.handle("cudnn graph", cudnn.create_handle, cudnn.destroy_handle)
    cudnn.set_stream(handle, device.stream)
    recipes = description.pop("constants")
    fixed = device.constants(
        repr([recipes, description["dtype"], *(description["tensors"][role] for role in recipes)]),
        lambda: {role: _constant(role, r, weights, description) for role, r in recipes.items()},
    )
    layers = cudnn_layers.handle_of(device) if any(description["afterwards"].values()) else 0
    plan = functools.partial(_plan, handle, layers, device.memory)
    call = cuda_plans.planned(device, shared := cudnn_lengths.with_capacities(description), plan)
    real = [] if shared is description else cudnn_lengths.lengths(description)
    return lambda *tensors: call(fixed, list(evaluate(real, device.sizes)), *tensors)


def _plan(
    handle: Any, layers: int, memory: Memory, description: Description, owner: Owner
) -> tuple[Callable[..., None], int]:
    try:
        graph, ids = build(description, handle=handle)
        # Another size or version of cuDNN may lack the measured plan. Then its first choice runs.
        chosen = next(plans(graph, description, description["plan"]), None)
    except _errors() as error:
        raise CollageError(_refusal(error)) from None
    if chosen is None:
        raise CollageError(f"cuDNN {cuda_plans.NO_PLAN}. Optimize the model on this machine.")
    roles = (*description["arguments"], "y")
    specs, afterwards = description["tensors"], description["afterwards"]
    finish = None
    if layers:
        addends, dtype = [specs[role] for role in afterwards["add"]], description["dtype"]
        finish = cudnn_layers.in_place(
            layers, owner, dtype, specs["y"], addends, afterwards["relu"]
        )
    shared = cudnn_lengths.LENGTHS[0] in specs
    padding = cudnn_lengths.Padding(description, memory, owner) if shared else None
    start = padding.size if padding else 0

    def execute(workspace: int, at: dict[str, int]) -> None:
        added = [at.pop(role) for role in afterwards["add"]]
        graph.execute({ids[role]: at[role] for role in at}, workspace + start, handle=handle)
        if finish:
            finish(at["y"], added)

    def call(workspace: int, fixed: dict[str, int], lengths: list[int], *tensors: Any) -> None:
        at = fixed | {role: tensor.data_ptr() for role, tensor in zip(roles, tensors, strict=True)}
        if padding:
            padding.run(functools.partial(execute, workspace), at, lengths, workspace)
        else:
            execute(workspace, at)

    return call, start + graph.get_workspace_size()


def _constant(role: str, recipe: Any, weights: Weights, description: Description) -> np.ndarray:
    """A weight in the graph's own type or, with no recipe, zeros."""
    shape = description["tensors"][role]["dim"]
    array = np.zeros(shape) if recipe is None else Weight.from_json(recipe).pack(next(weights))
    if role == "mask":
        limit = description["mask_limit"]
        array = np.broadcast_to(np.clip(array, -limit, limit), shape)
    return narrowed(array, description["dtype"])


def _convolution(graph: Any, tensors: dict[str, Any], description: Description) -> Any:
    convolve = graph.conv_dgrad if description["kind"] == "transposed" else graph.conv_fprop
    result = convolve(tensors["x"], tensors["w"], **description["window"])
    shape = description["tensors"]["y"]
    for name, settings in description["epilogue"]:
        result.set_dim(shape["dim"]).set_stride(shape["stride"])
        if name == "residual":
            result = graph.add(result, tensors[name])
        elif name == "bias":
            result = graph.bias(result, tensors[name])
        else:
            result = getattr(graph, name)(result, **settings)
    return result


def _attention(graph: Any, tensors: dict[str, Any], description: Description) -> Any:
    mask = {"bias": tensors["mask"]} if "mask" in tensors else {}
    for role in tensors.keys() & cudnn_lengths.LENGTHS:
        mask |= {role: tensors[role].set_data_type(library().data_type.INT32)}
        mask |= {"use_padding_mask": True}
    query, key, value = (tensors[role] for role in "qkv")
    scale = description["scale"]
    return graph.sdpa(query, key, value, generate_stats=False, attn_scale=scale, **mask)[0]


def _errors() -> tuple[type[Exception], ...]:
    return library().cudnnGraphNotSupportedError, RuntimeError, ValueError


def _refusal(error: Exception) -> str:
    """The reason that there is no plan. Raises if the error is anything but a refusal."""
    if is_refusal(error):
        return f"cuDNN {cuda_plans.NO_PLAN}: {first_line(error, 160)}"
    if "ALLOCATION_FAILED" in str(error):
        raise cuda_api.out_of_memory() from error
    statuses = "".join(f" {name}." for name in re.findall(r"CUDNN_STATUS_\w+", str(error))[-1:])
    raise DeviceError(f"cuDNN failed while planning:{statuses} {first_line(error)}") from error


@functools.cache
def _survey_handle() -> Any:
    cuda_api.cudart().cudaSetDevice(0)
    return library().create_handle()
