"""Make the table in docs/performance.md: optimize each model, then race it against the engines.

python -m scripts.benchmarks.table                        # all the models, on all cores
python -m scripts.benchmarks.table --threads 1 resnet50   # some of them, or ONNX files
python -m scripts.benchmarks.table resnet50@8             # at a batch of 8

Run it with nothing else running. It needs the `cpu`, `dev` and `torch` extras, and `transformers`.
"""

import os
import statistics
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from collage.optimizer import workloads
from collage.optimizer.frontend.samples import generate
from collage.optimizer.rivals.contestants import Contestant
from collage.runtime.format import archive
from collage.tools.benchmark import benchmark
from collage.workers.process import Worker
from scripts.benchmarks import published_models, shared

MODELS = [*(name for name in workloads.ALL if name != "gcn"), "minilm", *published_models.MODELS]
PEERS = ("onnxruntime", "openvino")
HEADINGS = (
    "Model",
    "Collage, ms",
    "ONNX Runtime, ms",
    "OpenVINO, ms",
    "Speed-up",
    "Its own verdict",
    "Over its best backend",
    "Predicted / measured",
    "Memory / larger peer",
    "Optimizing, s",
)


def model_file(name: str, folder: Path) -> tuple[Path, list[str]]:
    """The ONNX file, and the flags that size it."""
    if name.endswith(".onnx"):
        return Path(name), []
    if name == "minilm":
        return shared.minilm(), ["--dim", "batch_size=1", "sequence_length=128"]
    path = folder / f"{name}.onnx"
    if name not in published_models.MODELS:
        path.write_bytes(workloads.build(name).SerializeToString())
    elif not path.exists():
        published_models.export(name, path)
    return path, []


def resident_bytes(name: str, path: Path, contents: archive.Contents, folder: Path) -> int:
    """The memory of a process that has loaded the model and run it."""
    bounds = {key: limit.size for key, limit in contents.limits.items()}
    inputs = generate(contents.program.inputs, bounds, np.random.default_rng(0))
    worker = Worker(folder)
    try:
        worker.call(Contestant(name, path, contents.threads).answer, inputs, timeout=600)
        return int(psutil.Process(worker.call(os.getpid, timeout=60)).memory_info().rss)
    finally:
        worker.stop()


def row(name: str, flags: list[str], rounds: int, folder: Path) -> list[Any]:
    model, sizes = model_file(name, folder)
    module = folder / f"{Path(name).stem}.collage"
    with tempfile.TemporaryDirectory() as cache:
        seconds, _ = shared.optimize(model, "-o", module, "--cache-dir", cache, *sizes, *flags)
    result, contents = benchmark(module, str(model), None, None, rounds), archive.read(module)
    report, ms = contents.report, result["latency_ms"]["p50"]
    memory = {
        entrant: resident_bytes(
            entrant, module if entrant == "collage" else model, contents, folder
        )
        for entrant in ("collage", *PEERS)
    }
    return [
        Path(name).stem,
        ms,
        *(result["peers"][peer]["ms"] for peer in PEERS),
        result["speedup"],
        report["speedup"]["median"],
        min(report["baselines"].values()) / report["search"]["winner_ms"],
        report["predicted_ms"] / ms,
        memory["collage"] / max(memory[peer] for peer in PEERS),
        round(seconds),
    ]


def main() -> None:
    parser = shared.parser(__doc__)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--keep", type=Path, help="a folder to leave the models and modules in")
    passed_on = ("threads", "backends", "search")
    for flag in passed_on:
        parser.add_argument(f"--{flag}", help="for collage optimize")
    options = vars(parser.parse_args())
    flags = [f"--{flag}={options[flag]}" for flag in passed_on if options[flag]]
    if options["keep"]:
        options["keep"].mkdir(parents=True, exist_ok=True)
    shared.print_headings(HEADINGS)
    speedups = []
    for name in options["models"]:
        with tempfile.TemporaryDirectory() as scratch:
            cells = row(name, flags, options["rounds"], options["keep"] or Path(scratch))
        speedups.append(cells[HEADINGS.index("Speed-up")])
        shared.print_row(cells)
    print(f"\nGeometric mean speed-up: {statistics.geometric_mean(speedups):.2f}")


if __name__ == "__main__":
    main()
