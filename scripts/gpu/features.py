"""The check's jobs for what a user does besides `collage optimize`, each from start to end.

Each takes a folder of its own, and gives a status and details, as those of `gpu_verify` do.
"""

import importlib.util
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx

import collage
from collage.runtime.compare import Tolerance, compare
from collage.runtime.externals import onnxruntime
from collage.runtime.spec import Arrays
from collage.settings.options import TOLERANCES

from .cases import Sketch, fused_layers, mixed
from .results import FAILED, OK, SKIPPED
from .verify import Wrong, faults, groups, without_pytorch

_PROVIDER = "CUDAExecutionProvider"
_TOKENS, _BUDGET, _TRIALS = 70, 0.005, 16
_DECODER = """<ir_version: 10, opset_import: ["": 20]>
g (float[1,2,seq,64] x, float[1,2,past,64] past_k) => (y, present_k) {
    present_k = Concat<axis=2>(past_k, x)  keys = Transpose<perm=[0,1,3,2]>(present_k)
    scores = MatMul(x, keys)  weights = Softmax(scores)  y = MatMul(weights, present_k) }"""


def check(name: str, folder: Path) -> tuple[str, str]:
    folder.mkdir()
    try:
        return CHECKS[name](folder)
    except Wrong as wrong:
        return FAILED, str(wrong)


def _stream(_: Path) -> tuple[str, str]:
    """It goes past the least capacity of cuDNN's attention."""
    model = onnx.shape_inference.infer_shapes(onnx.parser.parse_model(_DECODER))
    module = _optimized(model, precision="fp16", dims="seq=1..8 past=0..120")
    stream, past, worst = module.stream(), np.zeros((1, 2, 0, 64), np.float32), 0.0
    for seed, length in enumerate([5, *[1] * _TOKENS]):
        step = {"x": _normal(seed, 1, 2, length, 64) / 4}
        expected = _reference(model, step | {"past_k": past})
        past = expected.pop("present_k")
        worst = max(worst, _error(stream.run(step), expected, TOLERANCES["fp16"]))
    _error(stream.state, {"past_k": past}, TOLERANCES["fp16"])
    if module.stats["fallback_calls"]:
        raise Wrong("a step within its ranges went to an engine")
    return OK, f"{groups(module.report)}; error {worst:.1e} over {_TOKENS} tokens"


def _error_budget(_: Path) -> tuple[str, str]:
    """Its layers are large, so that narrowing them is worth something."""
    x = (s := Sketch()).x(8, 64, 28, 28)
    for seed in range(3):
        x = s.op("Relu", s.op("Conv", x, s.constant(_normal(seed, 64, 64, 3, 3) / 17), s.w(64)))
    *calls, unseen = ({"x0": _normal(seed, 8, 64, 28, 28)} for seed in range(17))
    module = _optimized(model := s.model(), max_error=_BUDGET, inputs=calls)
    error = _error(module.run(unseen), _reference(model, unseen), _BUDGET)
    formats = ", ".join(sorted({group["precision"] for group in module.report["groups"]}))
    return OK, f"{groups(module.report)} in {formats}; error {error:.1e} of {_BUDGET}"


def _tuning(_: Path) -> tuple[str, str]:
    fused_layers(s := Sketch())
    module = _optimized(model := s.model(), "tvm-tuned", precision="fp16", tune_trials=_TRIALS)
    call = {spec.name: _normal(0, *spec.dims) for spec in module.inputs}
    error = _error(module.run(call), _reference(model, call), TOLERANCES["fp16"])
    return OK, f"{groups(module.report)}; error {error:.1e}"


def _profile(folder: Path) -> tuple[str, str]:
    from collage.tools.benchmark import benchmark

    mixed(s := Sketch())
    _optimized(s.model()).save(path := folder / "mixed.collage")
    result = benchmark(path, None, None, None, 1, trace=folder / "trace.json")
    steps = [step["ms"] for step in result["profile"]["steps"]]
    if not sum(steps) > 0:
        raise Wrong(f"its steps take {steps} ms")
    return OK, f"{len(steps)} steps, {sum(steps) * 1e3:.1f} us in all"


def _bad_index(_: Path) -> tuple[str, str]:
    """One that the model computes, so that only the GPU sees it."""
    (s := Sketch()).op("Gather", s.w(10, 6), s.op("Neg", s.x(4, dtype="int64")))
    good, bad = ({"x0": np.array([0, 3, last, -2])} for last in (9, 1 << 40))
    module = _optimized(model := s.model(), inputs=[good])
    try:
        module.run(bad)
    except collage.InputError:
        _error(module.run(good), _reference(model, good), 0.0)
        return OK, "it is refused, and the next call is right"
    raise Wrong("an index outside its table raises nothing")


def _session(folder: Path) -> tuple[str, str]:
    """A client of ONNX Runtime's, with values on the GPU and a size outside the ranges."""
    library = onnxruntime.library()
    if _PROVIDER not in library.get_available_providers():
        return SKIPPED, "this ONNX Runtime has no CUDA provider"
    library.preload_dlls()
    mixed(s := Sketch(), "n")
    onnx.save(model := s.model(), path := folder / "mixed.onnx")
    _optimized(path, dims="n=1..4").save(folder / "mixed.collage")
    with collage.install(folder):
        session = library.InferenceSession(path, providers=[_PROVIDER])
    for batch in (3, 5):
        expected = _reference(model, call := {"x0": _normal(batch, batch, 4, 9, 10)})
        binding = session.io_binding()
        binding.bind_ortvalue_input("x0", library.OrtValue.ortvalue_from_numpy(call["x0"], "cuda"))
        binding.bind_output(*expected, "cuda")
        session.run_with_iobinding(binding)
        (value,) = binding.get_outputs()
        if value.device_name() != "cuda":
            raise Wrong("an output that is bound to the GPU comes on the host")
        _error(dict.fromkeys(expected, value.numpy()), expected, TOLERANCES["fp32"])
    if (stats := session.module.stats)["fallback_calls"] != 1:
        raise Wrong(f"one of two calls is outside the ranges, and it counts {dict(stats)}")
    return OK, "bound values give the right answers, inside the ranges and outside"


def _torch_compile(_: Path) -> tuple[str, str]:
    if why := without_pytorch():
        return SKIPPED, why
    if not importlib.util.find_spec("onnxscript"):
        return SKIPPED, "ONNX Script is not installed"
    import torch

    from collage.adapters.pytorch import backend

    nn, torch.backends.cudnn.allow_tf32 = torch.nn, False
    layers = nn.Conv2d(4, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(448, 24), nn.LayerNorm(24)
    network, worst = nn.Sequential(*layers).cuda().eval(), 0.0
    compiled = torch.compile(network, backend=backend, options={"backends": "cudnn,cublas"})
    with torch.no_grad(), warnings.catch_warnings():
        warnings.filterwarnings("error", "Part of the model runs in PyTorch")
        for stream in (torch.cuda.default_stream(), torch.cuda.Stream()) * 2:
            with torch.cuda.stream(stream):
                x = torch.randn(2, 4, 9, 10, device="cuda")
                ours, eager = ({"y": run(x).cpu().numpy()} for run in (compiled, network))
            worst = max(worst, _error(ours, eager, TOLERANCES["fp32"]))
    return OK, f"error {worst:.1e} beside eager mode, on two streams"


CHECKS: dict[str, Callable[[Path], tuple[str, str]]] = {
    "a stream": _stream,
    "an error budget": _error_budget,
    "tuning": _tuning,
    "a profile": _profile,
    "a bad index": _bad_index,
    "a session": _session,
    "torch.compile": _torch_compile,
}


def _optimized(model: Any, backends: str = "cudnn,cublas", **options: Any) -> collage.Module:
    module = collage.optimize(model, target="cuda", backends=backends, race=False, **options)
    assert isinstance(module, collage.Module)
    for subject, reason in faults(module.report):
        raise Wrong(f"{subject}: {reason}")
    return module


def _normal(seed: int, *shape: int) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def _reference(model: onnx.ModelProto, call: Arrays) -> Arrays:
    return onnxruntime.answers(model.SerializeToString(), [call])[0]


def _error(outputs: Arrays, expected: Arrays, rtol: float) -> float:
    if (verdict := compare(outputs, expected, Tolerance(rtol))).fault:
        raise Wrong(verdict.fault)
    return max(verdict.errors.values())
