"""Whether this code has made any model slower than another version of Collage makes it.

git worktree add ../before COMMIT
python -m scripts.benchmarks.release ../before              # the models of the table
python -m scripts.benchmarks.release ../before resnet50

The other version optimizes each model, and this one builds the same placement, so that the luck of
a search plays no part. Each module is then run by its own version, in a process of its own, and
they take turns. Run it with nothing else running.
"""

import contextlib
import functools
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import IO

import numpy as np

from collage.optimizer.frontend.samples import generate
from collage.runtime import timing
from collage.runtime.format import archive
from scripts.benchmarks import shared
from scripts.benchmarks.table import MODELS, model_file

HERE = Path(__file__).parents[2]
TIMER = """
import statistics, sys, numpy, collage
from collage.runtime import timing
module, inputs = collage.load(sys.argv[1]), dict(numpy.load("inputs.npz"))
for _ in sys.stdin:
    times = timing.sample(lambda: module.run(inputs), 0.25, least=5)
    timing.settle()
    print(statistics.median(times), flush=True)
"""


def using(checkout: Path) -> dict[str, str]:
    return os.environ | {"PYTHONPATH": str(checkout)}


def turn(requests: IO[str], answers: IO[str]) -> float:
    print(file=requests, flush=True)
    return float(answers.readline())


def compare(name: str, other: Path, rounds: int, folder: Path) -> str:
    model, sizes = model_file(name, folder)
    command = [sys.executable, "-m", "collage", "optimize", str(model.resolve()), *sizes]
    command += ["--backends", "tvm-tiled", "--search", "op"]
    versions = {"before": (other, "--report"), "now": (HERE, "--placement")}
    for label, (checkout, flag) in versions.items():
        whole = [*command, flag, "report.json", "-o", f"{label}.collage"]
        subprocess.run(whole, cwd=folder, env=using(checkout), stdout=sys.stderr, check=True)
    contents = archive.read(folder / "now.collage")
    bounds = {key: limit.size for key, limit in contents.limits.items()}
    inputs = generate(contents.program.inputs, bounds, np.random.default_rng(0))
    np.savez(folder / "inputs.npz", **inputs)
    with contextlib.ExitStack() as stack:
        turns = {}
        for label, (checkout, _) in versions.items():
            timer = [sys.executable, "-c", TIMER, f"{label}.collage"]
            pipe, env = subprocess.PIPE, using(checkout)
            process = subprocess.Popen(timer, -1, None, pipe, pipe, cwd=folder, env=env, text=True)
            stack.enter_context(process)
            assert process.stdin and process.stdout
            turns[label] = functools.partial(turn, process.stdin, process.stdout)
            turns[label]()  # it has loaded, so it is quiet during the other's turns
        before, now = timing.take_turns(turns, rounds).values()
    medians = f"{np.median(before):.3g} ms before, {np.median(now):.3g} ms now"
    return f"{name}: {medians}, {shared.speedup(before, now)}"


def main() -> None:
    parser = shared.parser(__doc__)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--rounds", type=int, default=21)
    options = parser.parse_args()
    if not (options.checkout / "collage" / "__init__.py").exists():
        parser.error(f"{options.checkout} is no checkout of Collage. Make one with git worktree.")
    for name in options.models:
        with tempfile.TemporaryDirectory() as folder:
            row = compare(name, options.checkout.resolve(), options.rounds, Path(folder))
        print(row, flush=True)


if __name__ == "__main__":
    main()
