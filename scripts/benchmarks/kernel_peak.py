"""How near each of `tvm-tiled`'s number formats comes to this CPU's peak for its instructions.

    python -m scripts.benchmarks.kernel_peak [--cpu x86-64-v3] [--only dense] [--all]

The peak is a loop of the format's instructions on registers alone. A kernel is the whole layer on
one thread: rounding the input, the product, the bias and a ReLU.
Each time is the least of many.
"""

import argparse
import contextlib
import ctypes
import functools
import math
import platform
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import onnx

from collage.backends import registry
from collage.backends.tiled.formats.table import FLOAT32
from collage.cache import Cache
from collage.graph.form import arranged
from collage.optimizer.accuracy.calibration import Calibrator
from collage.optimizer.accuracy.reference import OnnxRuntimeReference
from collage.optimizer.candidates.catalog import Catalog
from collage.optimizer.candidates.offers import Candidate
from collage.optimizer.frontend.importer import import_model
from collage.optimizer.frontend.job import prepare
from collage.optimizer.lower.build import Builder
from collage.optimizer.lower.steps import Lowering
from collage.runtime.loading import instantiate
from collage.settings.options import Options
from collage.targets import toolchain
from collage.targets.cpu.target import CpuTarget

LAYERS = {
    "dense 128x384x384": ("MatMul", (128, 384), (384, 384)),
    "dense 128x384x1536": ("MatMul", (128, 384), (384, 1536)),
    "dense 128x3072x768": ("MatMul", (128, 3072), (3072, 768)),
    "dense 1x2048x8192": ("MatMul", (1, 2048), (2048, 8192)),
    "conv 1x1, 256 to 64 at 56": ("Conv", (1, 256, 56, 56), (64, 256, 1, 1)),
    "conv 1x1, 256 to 1024 at 14": ("Conv", (1, 256, 14, 14), (1024, 256, 1, 1)),
    "conv 3x3, 128 at 28": ("Conv<pads=[1,1,1,1]>", (1, 128, 28, 28), (128, 128, 3, 3)),
    "conv 7x7, 3 to 64 at 224": (
        "Conv<pads=[3,3,3,3], strides=[2,2]>",
        (1, 3, 224, 224),
        (64, 3, 7, 7),
    ),
}
_BYTES, _WIDEN = "vpmaddubsw A,B,T", "vpmaddwd A,T,T; vpaddd T,S,S"
STEPS = {
    "": "vfmadd231ps A,B,S",
    "bf16 dot": "vdpbf16ps A,B,S",
    "int16": "vpmaddwd A,B,T; vpaddd T,S,S",
    "int16 vnni": "vpdpwssd A,B,S",
    "int8 vnni": "vpdpbusd A,B,S",
    "int8 in pairs": f"{_BYTES}; {_WIDEN}",
    "int8 in fours": f"{_BYTES}; vpmaddubsw B,A,U; vpaddw U,T,T; {_WIDEN}",
}
"""By microkernel: one step, which adds to the sums S."""
_SUMS, _REPEATS, _ROUNDS = 12, 20_000, 150


def peak_loop(name: str, lanes: int, folder: Path) -> Callable[[], float]:
    """Times `_SUMS * _REPEATS` steps."""
    prefix = {16: "%%zmm", 8: "%%ymm"}[lanes]
    steps = [STEPS[name].replace("S", f"{prefix}{number}") for number in range(_SUMS)]
    body = "; ".join(steps).replace("vpdp", "vpdp" if lanes == 16 else "%{vex%} vpdp")
    for number, letter in enumerate("ABTU", _SUMS):
        body = body.replace(letter, f"{prefix}{number}")
    source = f"""extern "C" void loop() {{
        asm volatile("vzeroall" :);
        for (int i = 0; i < {_REPEATS}; i++) asm volatile("{body}" :);
        asm volatile("vzeroupper" :);
    }}"""
    (path := folder / f"peak {name}.cc").write_text(source)
    path.with_suffix(".so").write_bytes(toolchain.link([toolchain.compile_source(path)], folder))
    loop = ctypes.CDLL(str(path.with_suffix(".so"))).loop

    def seconds() -> float:
        start = time.perf_counter()
        loop()
        return time.perf_counter() - start

    return seconds


def layer(operator: str, shape: tuple[int, ...], weights: tuple[int, ...]) -> onnx.ModelProto:
    bias = (weights[1],) if operator == "MatMul" else (weights[0], 1, 1)
    model = onnx.parser.parse_model(
        f"""<ir_version: 10, opset_import: ["": 18]> layer (float{list(shape)} x) => (y)
        {{ sums = {operator}(x, w)  biased = Add(sums, b)  y = Relu(biased) }}"""
    )
    rng = np.random.default_rng(0)
    for name, size in (("w", weights), ("b", bias)):
        array = rng.standard_normal(size, np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return onnx.shape_inference.infer_shapes(model)


def kernels(
    model: onnx.ModelProto, options: Options, folder: Path
) -> Iterator[tuple[Candidate, Callable[[], float]]]:
    job = prepare(model, options)
    graph, call = import_model(job.model, job.indices), job.points[0]
    catalog = Catalog(graph, registry.choose(options), CpuTarget(options), {})
    catalog.add_usual()
    reference = OnnxRuntimeReference(graph.model, 1)
    catalog.add_narrow(Calibrator(graph, reference, [call], ("int4", "int8", "int16", "bf16")))
    own = (c for c in catalog.candidates if c.backend.name == "tvm-tiled")
    found = [c for c in own if c.variant.narrow or c.variant.settings.microkernel]
    with contextlib.closing(Cache(folder / "cache")) as cache:
        builder = Builder(Lowering(graph, catalog.lineup, catalog.target), cache, folder)
        for candidate in found:
            program = builder.link([candidate], candidate.inputs, candidate.outputs, found)
            weights = {name: graph.weight(name) for name in program.sources}
            context = instantiate(program, weights, "cpu", 1)
            context.run({name: arranged(call[name], form) for name, form in candidate.inputs})
            yield candidate, functools.partial(context.time, False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cpu", help="an instruction set level; by default, this CPU's own")
    parser.add_argument("--only", default="", help="the layers whose names contain this")
    parser.add_argument("--all", action="store_true", help="every tile, not just the fastest")
    args = parser.parse_args()
    options = Options.parse(backends="tvm-tiled", target="cpu", threads=1, cpu=args.cpu)
    cpu = CpuTarget(options)
    if platform.machine() != "x86_64" or cpu.lanes < 8:
        parser.error("the peak is known only for AVX2 and AVX-512")
    print(f"{cpu.device}, {cpu.level}\n")
    print("| Layer | Kernel | ms | Billion products a second | Of the peak |\n" + "|---" * 5 + "|")
    with tempfile.TemporaryDirectory() as folder:
        peak_of = functools.cache(lambda name: peak_loop(name, cpu.lanes, Path(folder)))
        for label in (label for label in LAYERS if args.only in label):
            timers = dict(kernels(layer(*LAYERS[label]), options, Path(folder)))
            rows = {c: c.variant.settings.microkernel or FLOAT32 for c in timers}
            rounds = [
                [(timer(), peak_of(rows[c].name)()) for c, timer in timers.items()]
                for _ in range(_ROUNDS)
            ]
            least = dict(zip(timers, np.min(rounds, 0), strict=True))
            for candidate, (seconds, peak_seconds) in least.items():
                row, narrow = rows[candidate], candidate.variant.narrow
                alike = (least[c][0] for c in least if c.variant.narrow == narrow)
                if args.all or seconds == min(alike):
                    rate = candidate.group.nodes[0].work / 2 / seconds
                    peak = math.prod((_SUMS, _REPEATS, cpu.lanes, row.unit)) / peak_seconds
                    figures = f"{seconds * 1e3:.3f} | {rate / 1e9:.0f} | {rate / peak:.0%}"
                    print(f"| {label} | {candidate.variant.name} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
