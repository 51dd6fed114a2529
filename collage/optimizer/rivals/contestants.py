"""Collage and its peers as a user would call them: the original model, at their best settings."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from collage.runtime import timing
from collage.runtime.engine_fallback.engines import Runner
from collage.runtime.externals import onnxruntime
from collage.runtime.ffi import hidden
from collage.runtime.format import archive
from collage.runtime.module import RuntimeModule
from collage.runtime.spec import Arrays

PEERS = {"cpu": ("onnxruntime", "openvino"), "cuda": ("tensorrt", "onnxruntime")}
"""The engines, which take the ONNX file as it is."""
RIVALS = PEERS | {"cuda": (*PEERS["cuda"], "torch")}
"""With PyTorch, which takes minutes to compile a model."""


def _onnxruntime(path: Path, threads: int) -> Runner:
    session = onnxruntime.open_session(str(path), threads, optimize=True, alone=True)
    names = [output.name for output in session.get_outputs()]
    return lambda inputs: dict(zip(names, session.run(None, inputs), strict=True))


def _openvino(path: Path, threads: int, strict: bool = True) -> Runner:
    """Unless `strict`, it computes in bfloat16 where the CPU has that."""
    with hidden("openvino_telemetry"):
        import openvino

    settings = {"PERFORMANCE_HINT": "LATENCY"} | (
        {"INFERENCE_PRECISION_HINT": "f32"} if strict else {}
    )
    model = openvino.Core().compile_model(
        path, "CPU", settings | {"INFERENCE_NUM_THREADS": threads}
    )
    request, names = model.create_infer_request(), [port.any_name for port in model.outputs]
    return lambda inputs: dict(
        zip(names, request.infer(inputs, share_inputs=True).values(), strict=True)
    )


LOADERS: dict[str, Callable[[Path, int], Runner]] = {
    "collage": lambda path, threads: RuntimeModule(archive.read(Path(path)), threads).run,
    "onnxruntime": _onnxruntime,
    "openvino": _openvino,
    "openvino-default": functools.partial(_openvino, strict=False),
}


@dataclass(frozen=True)
class Contestant:
    """Its methods are jobs for a worker of its own."""

    name: str
    path: Path
    threads: int
    target: str = "cpu"
    precision: str = "fp32"
    rtol: float | None = None
    """What a GPU rival's answers are held to. By default, what the precision allows."""

    def start(self, sample: Arrays) -> tuple[Runner, str]:
        """Its call, and which settings it has chosen."""
        if self.target == "cuda" and self.name in RIVALS["cuda"]:
            from collage.optimizer.rivals import gpu_peers

            return gpu_peers.start(self.name, self.path, self.precision, sample, self.rtol)
        return LOADERS[self.name](self.path, self.threads), ""

    def answer(self, inputs: Arrays) -> Arrays:
        outputs = _start(self, inputs)[0](inputs)
        timing.settle()
        return outputs

    def take_turn(self, inputs: Arrays, seconds: float) -> list[float]:
        own = {name: array.copy() for name, array in inputs.items()}
        call = functools.partial(_start(self, own)[0], own)
        times = timing.sample(call, seconds, least=5, most=100_000)
        timing.settle()
        return times

    def settings(self) -> str:
        """Once it has answered: which of its settings a GPU rival runs with."""
        return _STARTED[self][1]


_STARTED: dict[Contestant, tuple[Runner, str]] = {}


def _start(contestant: Contestant, sample: Arrays) -> tuple[Runner, str]:
    if contestant not in _STARTED:
        _STARTED[contestant] = contestant.start(sample)
    return _STARTED[contestant]
