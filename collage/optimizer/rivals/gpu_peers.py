"""TensorRT, ONNX Runtime's CUDA provider and PyTorch, each alone on the original model.

Each has a list of settings, which starts with those that its documentation recommends. It runs
with the first that gives the right answers.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Set
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from collage.backends.shared.onnx_precision import EXACT, MIXED_PRECISION, narrow_products
from collage.backends.tensorrt.spelling import spell_out
from collage.errors import CollageError, UnavailableError, first_line
from collage.runtime.compare import Tolerance, compare
from collage.runtime.engine_fallback import whole_tensorrt
from collage.runtime.engine_fallback.engines import Runner
from collage.runtime.externals import onnxruntime as ort
from collage.runtime.externals import tensorrt as trt
from collage.runtime.spec import Arrays
from collage.settings.options import TOLERANCES

Settings = Iterator[tuple[str, Callable[[], Runner]]]
"""Each in words, and the function that starts the rival with it."""

_PROVIDER = "CUDAExecutionProvider"
_WARM_UP_CALLS = 4  # the rivals record their CUDA graphs on the second or third


def start(
    name: str, path: Path, precision: str, sample: Arrays, rtol: float | None = None
) -> tuple[Runner, str]:
    """A rival that is right on inputs like the sample, and its settings in words."""
    settings = list(_RIVALS[name](path, precision, sample))
    expected, fault = _reference(path, sample), ""
    tolerance = Tolerance(TOLERANCES[precision] if rtol is None else rtol)
    for words, begin in settings:
        try:
            run = begin()
            for _ in range(_WARM_UP_CALLS):
                outputs = run(sample)
        except Exception as error:  # such as an operator that has no 16-bit kernel
            fault = first_line(error)
            continue
        if not (fault := compare(outputs, expected, tolerance).fault or ""):
            return run, words
    raise CollageError(f"none of its settings works; the last gave: {fault}")


def _reference(path: Path, sample: Arrays) -> Arrays:
    try:
        return ort.answers(str(path), [sample])[0]
    except UnavailableError:
        return {}  # the benchmark still shows how far each rival is from the module


def _tensorrt(path: Path, precision: str, sample: Arrays) -> Settings:
    """One engine for the sample's sizes, replayed as a CUDA graph with the module's own copies."""

    def begin(between: Set[str] | None) -> Runner:
        model = _model(path, precision, sample, between)
        spell_out(model)
        data, names = model.SerializeToString(), [output.name for output in model.graph.output]
        built, _ = trt.compile_model(data, precision != "fp32", {}, path=str(path))
        return whole_tensorrt.runner(built, sample, names)

    trt.library()
    for words, between in _narrowings(precision).items():
        yield f"{words}, auxiliary streams, CUDA graph", functools.partial(begin, between)


def _onnxruntime(path: Path, precision: str, sample: Arrays) -> Settings:
    def begin(between: Set[str] | None, graph: bool) -> Runner:
        options, narrow = library.SessionOptions(), precision != "fp32"
        folder = "session.model_external_initializers_file_folder_path"
        options.add_session_config_entry(folder, str(path.parent))
        flags = {"use_tf32": narrow, "prefer_nhwc": narrow, "enable_cuda_graph": graph}
        provider = {key: str(int(value)) for key, value in flags.items()}
        provider |= {"cudnn_conv_algo_search": "EXHAUSTIVE", "cudnn_conv_use_max_workspace": "1"}
        model = _model(path, precision, sample, between).SerializeToString()
        session = library.InferenceSession(model, options, providers=[(_PROVIDER, provider)])
        if _PROVIDER not in session.get_providers():  # it would go on silently, on the CPU
            raise UnavailableError("its CUDA provider does not start")
        return _bound(library, session, sample, outputs)

    library = ort.library()
    if _PROVIDER not in library.get_available_providers():
        raise UnavailableError("it has no CUDA provider (pip install onnxruntime-gpu)")
    library.preload_dlls()  # from NVIDIA's wheels
    outputs = _reference(path, sample)
    # It refuses a CUDA graph if any node stays on the CPU.
    for (words, between), graph in itertools.product(_narrowings(precision).items(), (True, False)):
        words += ", I/O binding, CUDA graph" if graph else ", I/O binding"
        yield words, functools.partial(begin, between, graph)


def _bound(library: Any, session: Any, inputs: Arrays, outputs: Arrays) -> Runner:
    """Arrays like these keep their places on the GPU, as a CUDA graph requires."""
    binding = session.io_binding()
    place = functools.partial(library.OrtValue.ortvalue_from_numpy, device_type="cuda")
    sources = {port.name: place(inputs[port.name].copy()) for port in session.get_inputs()}
    results = {name: place(np.zeros_like(array, order="C")) for name, array in outputs.items()}
    for name, value in sources.items():
        binding.bind_ortvalue_input(name, value)
    for name, value in results.items():
        binding.bind_ortvalue_output(name, value)

    def run(arrays: Arrays) -> Arrays:
        for name, value in sources.items():
            value.update_inplace(np.asarray(arrays[name], order="C"))
        session.run_with_iobinding(binding)
        return {name: value.numpy() for name, value in results.items()}

    return run


def _torch(path: Path, precision: str, sample: Arrays) -> Settings:
    from collage.optimizer.rivals import torch_peer

    torch_peer.require_cuda()
    for words, between in _narrowings(precision).items():
        dtype = None if between is None else precision
        arguments = (path, sample, precision != "fp32", dtype, between is EXACT)
        yield f"{words}, max-autotune", functools.partial(torch_peer.compiled, *arguments)


_RIVALS = {"tensorrt": _tensorrt, "onnxruntime": _onnxruntime, "torch": _torch}


def _narrowings(precision: str) -> dict[str, Set[str] | None]:
    """The operators that stay narrow between products, most first. With None, nothing is cast."""
    if precision in ("fp32", "tf32"):
        return {precision: None}
    throughout, products = f"{precision} throughout", f"{precision} products"
    return {throughout: MIXED_PRECISION, products: EXACT, "tf32": None}


def _model(path: Path, precision: str, sample: Arrays, between: Set[str] | None) -> onnx.ModelProto:
    """The original model at the sample's sizes. Weights in other files stay there."""
    model = onnx.load(path, load_external_data=False)
    for value in model.graph.input:
        if value.name in sample:
            dims = value.type.tensor_type.shape.dim
            del dims[:]
            for size in sample[value.name].shape:
                dims.add().dim_value = size
    if between is not None:
        graph, single = onnx.shape_inference.infer_shapes(model).graph, onnx.TensorProto.FLOAT
        values = (*graph.input, *graph.value_info, *graph.output)
        floats = {value.name for value in values if value.type.tensor_type.elem_type == single}
        floats |= {tensor.name for tensor in graph.initializer if tensor.data_type == single}
        narrow_products(model, precision, floats, between)
    return model
