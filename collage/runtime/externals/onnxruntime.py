"""Runs a region on ONNX Runtime."""

import os
from collections.abc import Callable, Iterable, MutableMapping, Sequence
from typing import Any

import numpy as np

from collage.errors import RangeError, UnavailableError
from collage.runtime import Cell, narrow
from collage.runtime.device import Device
from collage.runtime.externals import Weights
from collage.runtime.externals.region import Region, size_inputs, size_name
from collage.runtime.spec import Arrays

OWN = "for_collage"
"""A keyword that marks a session as Collage's own, which `collage.install` leaves alone."""


def library() -> Any:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    try:
        import onnxruntime
    except ImportError:
        raise UnavailableError(
            "ONNX Runtime is not installed. Run: pip install onnxruntime"
        ) from None
    return onnxruntime


def open_session(
    model: bytes | str,
    threads: int,
    optimize: bool,
    alone: bool = False,
    gpu: bool = False,
    index: int = 0,
) -> Any:
    ort = library()
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4  # errors arrive as exceptions
    if not optimize:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.enable_cpu_mem_arena = False  # all of which any one answer would keep alive
    # With no VNNI, its sums of 8-bit weights would saturate.
    options.add_session_config_entry("session.x64quantprecision", "1")
    if not alone:  # or its idle threads spin on the cores that the next group needs
        options.add_session_config_entry("session.force_spinning_stop", "1")
    providers: list[Any] = ["CPUExecutionProvider"]
    if gpu:
        ort.preload_dlls()  # from NVIDIA's wheels
        providers.insert(0, ("CUDAExecutionProvider", {"use_tf32": "0", "device_id": str(index)}))
    session = ort.InferenceSession(
        model, options, providers=providers, enable_fallback=False, **{OWN: True}
    )
    if gpu and len(session.get_providers()) < 2:  # it would go on silently, on the CPU
        raise UnavailableError("ONNX Runtime's CUDA provider does not start.")
    session._model_bytes = None  # kept only to fall back with, and as large as the weights
    return session


def run(session: Any, feed: Arrays, names: Sequence[str] | None = None) -> list[Any]:
    """`session.run`, also for the element types that NumPy lacks, such as bfloat16 and int4."""
    kinds = {output.name: output.type for output in session.get_outputs()}
    names, wrap = list(kinds if names is None else names), library().OrtValue
    feed = {n: narrow.to_engine(v, wrap) if narrow.holds(v) else v for n, v in feed.items()}
    if not any(kinds[name] in narrow.TENSORS for name in names):
        return list(session.run(names, feed))
    for name, value in feed.items():
        if not isinstance(value, wrap):
            feed[name] = wrap.ortvalue_from_numpy(np.asarray(value, order="C"))
    return [
        narrow.from_engine(value) if kinds[name] in narrow.TENSORS else value.numpy().copy()
        for name, value in zip(names, session.run_with_ort_values(names, feed), strict=True)
    ]


def answers(model: bytes | str, calls: Iterable[Arrays]) -> list[Arrays]:
    """Every output for each call, from the model as it is written."""
    session = open_session(model, 0, optimize=False)
    names = [output.name for output in session.get_outputs()]
    return [dict(zip(names, run(session, call, names), strict=True)) for call in calls]


def load(blob: bytes, weights: Weights, device: Device) -> "_Session":
    return _Session(Region.from_blob(blob), weights, device.threads)


class _Session:
    """One session for all contexts, as ONNX Runtime allows."""

    fork_safe = True  # a call holds no lock that a new session would need

    def __init__(self, region: Region, weights: Weights, threads: int) -> None:
        with region.whole(weights) as model:
            self._session = open_session(model, threads, optimize=True, alone=region.alone)
        self._region = region
        self._narrow = any(
            value.type in narrow.TENSORS
            for value in (*self._session.get_inputs(), *self._session.get_outputs())
        )

    def bind(self, context: Any) -> Callable[..., None]:
        specs = (*self._region.inputs, *self._region.outputs)
        if self._region.fed or any(s.symbolic or s.opaque or not s.nbytes for s in specs):
            return self._by_value(context.sizes)
        return self._in_place()

    def _runner(self) -> Callable[[list[str], Arrays, None], list[Any]]:
        session = self._session
        if self._narrow:
            return lambda names, feed, _: run(session, feed, names)
        # The inputs are checked already, and the session's own Python would check them again.
        found: Callable[[list[str], Arrays, None], list[Any]] = session._sess.run
        return found

    def whole(self, names: list[str]) -> Callable[[Arrays], Arrays] | None:
        if self._region.fed or not self._region.alone:
            return None
        call = self._runner()
        if len(names) > 1:
            return lambda inputs: dict(zip(names, call(names, inputs, None), strict=False))
        (name,) = names
        return lambda inputs: {name: call(names, inputs, None)[0]}

    def _in_place(self) -> Callable[..., None]:
        """Read and write the program's own memory."""
        session, region = self._session, self._region
        binding = session.io_binding()
        slots = [(binding.bind_input, spec) for spec in region.inputs]
        slots += [(binding.bind_output, spec) for spec in region.outputs]
        bound: list[np.ndarray | None] = [None] * len(slots)

        def call(*arrays: np.ndarray) -> None:
            for index, array in enumerate(arrays):
                if array is not bound[index]:
                    bind, spec = slots[index]
                    bind(spec.name, "cpu", 0, array.dtype.type, spec.dims, array.ctypes.data)
                    bound[index] = array
            session.run_with_iobinding(binding)

        return call

    def _by_value(self, sizes: MutableMapping[str, int]) -> Callable[..., None]:
        region, runner = self._region, self._runner()
        names = [*(spec.name for spec in region.outputs), *map(size_name, region.found)]

        def call(*slots: Any) -> None:
            feed = {
                spec.name: slot.value if isinstance(slot, Cell) else slot
                for spec, slot in zip(region.inputs, slots, strict=False)
            }
            results = runner(names, feed | size_inputs(region, sizes), None)
            for symbol, (size,) in zip(region.found, results[len(region.outputs) :], strict=True):
                sizes[symbol] = int(size)
            for slot, value in zip(slots[len(feed) :], results, strict=False):
                if isinstance(slot, Cell):
                    slot.value = value
                elif slot.shape == value.shape:
                    slot[...] = value
                else:
                    raise RangeError(f"A value has the unforeseen shape {list(value.shape)}.")

        return call
