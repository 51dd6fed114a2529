"""Measure what Collage costs around the kernels: a cached run, loading, and one tiny call.

python -m scripts.benchmarks.overhead
"""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import collage
from collage.runtime import timing
from collage.runtime.format import archive
from scripts.benchmarks import shared

TINY = "(float[8] x) => (float[8] y) { y = Relu(x) }"


def seconds(*arguments: str) -> float:
    start = time.perf_counter()
    subprocess.run([sys.executable, *arguments], check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "resnet50.collage")
        command = ["-m", "collage", "optimize", "workload:resnet50", "-o", str(path)]
        for label in ("empty cache", "second run"):
            spent = seconds(*command, "--cache-dir", folder)
            measured = archive.read(path).report["measured"]
            print(f"ResNet-50, {label}: {spent:.0f} s, {measured} candidates measured")
        loading = seconds("-c", "import sys, collage; collage.load(sys.argv[1])", str(path))
        print(f"ResNet-50, starting Python and loading: {loading:.2f} s")
        module, inputs = (
            collage.optimize(shared.parsed(TINY, []), cache_dir=folder),
            {"x": np.ones(8, "f")},
        )
        call = statistics.median(timing.sample(lambda: module.run(inputs), 1.0, most=100_000))
        print(f"One tiny operator: {call * 1e3:.1f} microseconds a call")


if __name__ == "__main__":
    main()
