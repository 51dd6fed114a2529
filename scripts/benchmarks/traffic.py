"""A module under a service's traffic, in turns with the engine that it would otherwise call.

python -m scripts.benchmarks.traffic FOLDER small     # small models with ranges, on one thread
python -m scripts.benchmarks.traffic FOLDER engine    # a module that is one engine, beside it
python -m scripts.benchmarks.traffic FOLDER callers   # four threads sending texts to MiniLM
python -m scripts.benchmarks.traffic FOLDER queries   # eight threads, with 4 to 16 tokens each
python -m scripts.benchmarks.traffic FOLDER busy      # MiniLM while another process holds a core
python -m scripts.benchmarks.traffic FOLDER forks     # the memory that a forked worker adds

A module that is already in FOLDER is not made again. Run it with nothing else running.
"""

import functools
import multiprocessing
import os
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import psutil

import collage
from collage.optimizer.rivals.contestants import LOADERS
from collage.runtime import host, timing
from collage.runtime.externals import onnxruntime
from collage.runtime.spec import Arrays
from scripts.benchmarks import shared
from scripts.benchmarks.shared import built, compare

ROUNDS = 9
NETWORK = """(float[rows, 64] x) => (float[rows, 10] y) {
    h = Gemm(x, w0, w1)  r = Relu(h)  y = Gemm(r, w2, w3) }"""
CNN = """(float[rows, 1, 28, 28] x) => (float[rows, 10] y) {
    a = Conv<pads = [1, 1, 1, 1]>(x, w0, w1)  b = Relu(a)
    c = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(b)
    d = Conv<pads = [1, 1, 1, 1]>(c, w2, w3)  e = Relu(d)
    f = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(e)
    g = Flatten(f)  y = Gemm(g, w4, w5) }"""
SMALL = {
    "two-layer network": (NETWORK, [(64, 128), (128,), (128, 10), (10,)], (64,), (1, 8, 64)),
    "small CNN": (
        CNN,
        [(16, 1, 3, 3), (16,), (32, 16, 3, 3), (32,), (1568, 10), (10,)],
        (1, 28, 28),
        (1, 4, 16),
    ),
}
"""Each one's graph, its weights' shapes, the shape of a row, and the numbers of rows to time."""

rng = np.random.default_rng(0)


def small_model(folder: Path, name: str, rows: int | None = None) -> Path:
    text, shapes, _, _ = SMALL[name]
    model = shared.parsed(text.replace("rows", str(rows or "rows")), shapes)
    if not (path := folder / f"{name}-{rows or 'ranged'}.onnx".replace(" ", "-")).exists():
        onnx.save(model, path)
    return path


def direct(engine: str, model: Path, feed: Arrays) -> Callable[[], object]:
    """On one thread, with nothing around the engine's own call."""
    if engine == "onnxruntime":
        session = onnxruntime.open_session(str(model), 1, optimize=True, alone=True)
        return functools.partial(session.run, None, feed)
    return functools.partial(LOADERS[engine](model, 1), feed)


def small(folder: Path) -> None:
    for name, (_, _, row, counts) in SMALL.items():
        model = small_model(folder, name)
        dims = {"rows": f"1..{max(counts)}"}
        module = collage.load(built(model, model.with_suffix(".collage"), dims=dims, threads=1))
        for rows in counts:
            feed = {"x": rng.standard_normal((rows, *row), np.float32)}
            theirs = direct("onnxruntime", model, feed)
            np.testing.assert_allclose(module.run(feed)["y"], theirs()[0], atol=1e-4)  # type: ignore[index]
            compare(
                f"{name}, {rows} rows", functools.partial(module.run, feed), {"onnxruntime": theirs}
            )


def engine(folder: Path) -> None:
    for backend in ("onnxruntime", "openvino"):
        for name, (_, _, row, counts) in SMALL.items():
            for rows in (1, None):
                model = small_model(folder, name, rows)
                dims = {} if rows else {"rows": f"1..{max(counts)}"}
                path = model.with_suffix(f".{backend}.collage")
                options = {"backends": [backend], "pin": {"*": backend}, "threads": 1}
                module = collage.load(built(model, path, dims=dims, **options))
                feed = {"x": rng.standard_normal((1, *row), np.float32)}
                label = f"{name} on {backend}, {'fixed' if rows else 'with a range'}"
                compare(
                    label,
                    functools.partial(module.run, feed),
                    {backend: direct(backend, model, feed)},
                )


def minilm(folder: Path, fewest: int = 8, most: int = 70) -> tuple[Path, Path, list[Arrays]]:
    """The model, its module for any size, and texts of so many tokens."""
    model, lengths = shared.minilm(), rng.integers(fewest, most + 1, 120)
    texts = [rng.integers(1000, 30000, (1, length)) for length in lengths]
    feeds = [
        {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids}
        for ids in texts
    ]
    return model, built(model, folder / "minilm.collage"), feeds


def throughputs(folder: Path, callers: int, *lengths: int) -> None:
    """Beside one shared session at each thread count. Every answer is checked."""
    model, path, feeds = minilm(folder, *lengths)
    runners = {"Collage": LOADERS["collage"](path, host.cores())}
    for threads in sorted({1, 2, host.cores() // 2 or 1, host.cores()}):
        runners[f"ONNX Runtime, threads={threads}"] = LOADERS["onnxruntime"](model, threads)
    expected = [runners["ONNX Runtime, threads=1"](feed) for feed in feeds]

    def turn(run: Callable[[Arrays], Arrays]) -> float:
        timing.settle()
        start = time.perf_counter()
        answers = list(pool.map(run, feeds))
        rate = len(feeds) / (time.perf_counter() - start)
        for answer, wanted in zip(answers, expected, strict=True):
            for name, array in wanted.items():
                np.testing.assert_allclose(answer[name], array, atol=1e-4 * np.abs(array).max())
        return rate

    with ThreadPoolExecutor(callers) as pool:
        turns = {name: functools.partial(turn, run) for name, run in runners.items()}
        rates = timing.take_turns(turns, ROUNDS)
    for name, found in rates.items():
        print(f"{name}: {np.median(found):.0f} calls a second")
    own = rates.pop("Collage")
    print(f"Over the best session: {shared.speedup(own, max(rates.values(), key=np.median))}")


def callers(folder: Path) -> None:
    throughputs(folder, 4)


def queries(folder: Path) -> None:
    throughputs(folder, 8, 4, 16)


def busy(folder: Path) -> None:
    minilm(folder)
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as other:
        try:
            os.sched_setaffinity(other.pid, [max(os.sched_getaffinity(0))])
            throughputs(folder, 1)
        finally:
            other.kill()


def forks(folder: Path) -> None:
    model, path, feeds = minilm(folder)
    context = multiprocessing.get_context("spawn")
    for name, file in (("collage", path), ("onnxruntime", model)):
        server = context.Process(target=_serve_forked, args=(name, file, feeds[:40]))
        server.start()
        server.join()


def _serve_forked(name: str, file: Path, feeds: list[Mapping[str, Any]]) -> None:
    """A parent that has loaded and run the model, and a worker that then serves calls."""
    run: Callable[[Any], Arrays] = LOADERS[name](file, 1)
    run(feeds[0])
    if worker := os.fork():
        os.waitpid(worker, 0)
        return
    for feed in feeds:
        run(feed)
    private = psutil.Process().memory_full_info().uss / 1e6
    print(f"{name}: {private:.1f} MB private to a worker, working memory included", flush=True)
    os._exit(0)


if __name__ == "__main__":
    shared.run_studies(__doc__, small, engine, callers, queries, busy, forks)
