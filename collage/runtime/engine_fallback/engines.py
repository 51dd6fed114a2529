"""An engine on the model's own graph, for the calls that a module's kernels cannot take."""

import functools
import queue
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from collage.errors import CollageError, DeviceError, ModuleFileError, RangeError, UnavailableError
from collage.runtime import forks
from collage.runtime.externals import onnxruntime, openvino
from collage.runtime.externals.region import Region
from collage.runtime.format.archive import Contents
from collage.runtime.spec import Arrays

Runner = Callable[[Arrays], Arrays]

FIXES = {"cpu": "pip install onnxruntime", "cuda": "pip install onnxruntime-gpu"}
MOST_TENSORRT_ENGINES = 2
"""Each is for one set of shapes, and holds the weights."""


def start(contents: Contents, target: str, threads: int, index: int) -> tuple[str, Runner] | None:
    """The name of an installed engine for that device, and the model running on it."""
    if contents.metadata.get("relax_only"):
        raise ModuleFileError(
            "No engine can stand in for this module's kernels: part of its Relax function has no "
            "ONNX form. Optimize the function on this machine."
        )
    for name, library, runner in _ENGINES[target]:
        try:
            library()
            return name, runner(contents, threads, index)
        except UnavailableError:
            continue
    if target == "cuda" and (run := _tensorrt(contents, index)):
        return "TensorRT", run
    return None


def _whole(contents: Contents) -> AbstractContextManager[bytes | str]:
    weights = map(contents.graph_weight, contents.graph_weights)
    return Region.from_blob(contents.graph).whole(weights)


def _outputs(contents: Contents) -> list[str]:
    return [spec.name for spec in Region.from_blob(contents.graph).outputs]


def _onnxruntime(contents: Contents, threads: int, index: int, gpu: bool = False) -> Runner:
    with _whole(contents) as model:
        session = onnxruntime.open_session(model, threads, optimize=True, gpu=gpu, index=index)
    names = _outputs(contents)
    return lambda inputs: dict(zip(names, onnxruntime.run(session, inputs, names), strict=True))


def _openvino(contents: Contents, threads: int, index: int) -> Runner:
    """It computes on integers in 32 bits, so it gets only those for which that is proven right."""
    if not (within := contents.metadata.get("narrow_integers_within", 1 << 64)):
        raise UnavailableError("OpenVINO would get this model's integers wrong.")
    with _whole(contents) as model:
        compiled = openvino.compile_model(model, threads, alone=False)
    names, read = _outputs(contents), {name for port in compiled.inputs for name in port.names}
    idle: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def run(inputs: Arrays) -> Arrays:
        feed = {name: np.array(value) for name, value in inputs.items() if name in read}
        for name, array in feed.items():
            unchecked = array.dtype.kind in "iu" and array.size and name not in contents.limits
            for extreme in (int(array.max()), int(array.min())) if unchecked else ():
                if not -within <= extreme < within:
                    raise RangeError(
                        f"Input {name!r} holds {extreme}, which OpenVINO, standing in for this "
                        f"call, would get wrong. Run: {FIXES['cpu']}"
                    )
        try:
            request = idle.get_nowait()
        except queue.Empty:
            request = compiled.create_infer_request()
        results = request.infer(feed)
        idle.put(request)
        return {name: results[number] for number, name in enumerate(names)}

    return run


def _tensorrt(contents: Contents, index: int) -> Runner | None:
    """The last choice, since each new shape waits for a build. None if it cannot take the model."""
    from collage.runtime.cuda.plans import Recent
    from collage.runtime.engine_fallback import whole_tensorrt
    from collage.runtime.externals import tensorrt

    region, engines, timings = Region.from_blob(contents.graph), Recent(MOST_TENSORRT_ENGINES), b""
    if any(spec.dtype not in tensorrt.DTYPES.values() for spec in region.inputs):
        return None
    try:
        with _whole(contents) as model:
            tensorrt.parse(model)
    except CollageError:
        return None

    turn = forks.Lock()

    def build(inputs: Arrays) -> Runner:
        nonlocal timings
        profile = {s.name: [inputs[s.name].shape] * 3 for s in region.inputs if s.opaque}
        try:
            with _whole(contents) as model:
                built, timings = tensorrt.compile_model(model, False, profile, timings)
            return whole_tensorrt.runner(
                built, inputs, [spec.name for spec in region.outputs], index
            )
        except DeviceError:
            raise
        except CollageError as error:
            raise RangeError(
                f"The module is not for these sizes, and TensorRT fails on them ({error}). "
                f"Check the inputs, optimize with a wider --dim, or run: {FIXES['cuda']}"
            ) from None

    def run(inputs: Arrays) -> Arrays:
        key = tuple(inputs[spec.name].shape for spec in region.inputs)
        with turn:  # each has one set of buffers
            runner: Runner = engines.use(key) or engines.put(key, build(inputs))
            return runner(inputs)

    return run


def _with_cuda() -> None:
    if "CUDAExecutionProvider" not in onnxruntime.library().get_available_providers():
        raise UnavailableError("This ONNX Runtime has no CUDA provider.")


_ENGINES: dict[str, list[tuple[str, Callable[[], object], Callable[..., Runner]]]] = {
    "cpu": [
        ("ONNX Runtime", onnxruntime.library, _onnxruntime),
        ("OpenVINO", openvino.library, _openvino),
    ],
    "cuda": [("ONNX Runtime", _with_cuda, functools.partial(_onnxruntime, gpu=True))],
}
