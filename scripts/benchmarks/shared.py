"""How the benchmarks optimize, race and print. Run each with nothing else running."""

import argparse
import contextlib
import functools
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import onnx
import psutil
from huggingface_hub import hf_hub_download

import collage
from collage.runtime import timing

MINILM = "Xenova/all-MiniLM-L6-v2"
WORDS = [word for name in sorted(topics) for word in topics[name].split() if word.isalpha()]


def parser(description: str | None) -> argparse.ArgumentParser:
    return argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawTextHelpFormatter
    )


def run_studies(description: str | None, *studies: Callable[[Path], None]) -> None:
    """Those that the command line names. Each gets a folder for its models and modules."""
    by_name, reader = {study.__name__: study for study in studies}, parser(description)
    reader.add_argument("folder", type=Path, help="what is already there is not made again")
    reader.add_argument("studies", nargs="+", choices=by_name)
    given = reader.parse_args()
    given.folder.mkdir(parents=True, exist_ok=True)
    for name in given.studies:
        by_name[name](given.folder)


def parsed(text: str, shapes: Sequence[tuple[int, ...]]) -> onnx.ModelProto:
    """From ONNX's text format, with random weights of these shapes, named w0, w1 and so on."""
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> g {text}')
    for number, shape in enumerate(shapes):
        weight = np.random.default_rng(number).normal(0, 0.1, shape).astype(np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(weight, f"w{number}"))
    return model


def built(model: Path, path: Path, **options: Any) -> Path:
    if not path.exists():
        start = time.perf_counter()
        collage.optimize(model, target="cpu", **options).save(path)
        print(f"{path.name}: optimized in {time.perf_counter() - start:.0f} s", flush=True)
    return path


def optimize(*arguments: str | Path, weighed: bool = False) -> tuple[float, float]:
    """Seconds for the command, and the peak gigabytes of all its processes if it is `weighed`.

    Pages that they share count once. Weighing takes some of a core.
    """
    command = [sys.executable, "-m", "collage", "optimize", *map(str, arguments)]
    start, peak = time.perf_counter(), 0
    with psutil.Popen(command, stdout=sys.stderr) as process:
        while process.poll() is None:
            with contextlib.suppress(psutil.NoSuchProcess):
                family = (process, *process.children(recursive=True)) if weighed else ()
                peak = max(peak, sum(each.memory_full_info().pss for each in family))
            time.sleep(0.1)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return time.perf_counter() - start, peak / 1e9


def race(*calls: Callable[[], object], rounds: int = 9, seconds: float = 0.2) -> list[list[float]]:
    """Each one's milliseconds in each round. They take turns."""
    turns = {at: functools.partial(timing.turn, call, seconds) for at, call in enumerate(calls)}
    return list(timing.take_turns(turns, rounds).values())


def speedup(theirs: Sequence[float], own: Sequence[float]) -> str:
    low, middle, high = np.quantile(np.divide(theirs, own), [0.25, 0.5, 0.75])
    return f"{middle:.2f} times (quartiles {low:.2f} to {high:.2f})"


def compare(
    label: str,
    ours: Callable[[], object],
    rivals: Mapping[str, Callable[[], object]],
    rounds: int = 9,
) -> None:
    own, *others = race(ours, *rivals.values(), rounds=rounds)
    for name, its in zip(rivals, others, strict=True):
        times = f"{np.median(own):.4g} ms, {name} {np.median(its):.4g} ms"
        print(f"{label}: {times}, {speedup(its, own)}", flush=True)


def print_row(cells: Iterable[object]) -> None:
    words = (f"{c:.{2 if c < 10 else 1}f}" if isinstance(c, float) else str(c) for c in cells)
    print(f"| {' | '.join(words)} |", flush=True)


def print_headings(headings: Sequence[str]) -> None:
    print_row(headings)
    print_row(["---"] * len(headings))


@functools.cache
def minilm() -> Path:
    """The published ONNX file. The tokenizer's files are in the folder above its own."""
    for name in ("tokenizer", "tokenizer_config", "special_tokens_map", "config"):
        hf_hub_download(MINILM, f"{name}.json")
    return Path(hf_hub_download(MINILM, "onnx/model.onnx"))


@functools.cache
def texts(seed: int, count: int, fewest: int, most: int) -> list[str]:
    """Runs of words from Python's manual."""
    rng = np.random.default_rng(seed)
    starts, lengths = rng.integers(len(WORDS) - most, size=count), rng.integers(fewest, most, count)
    return [" ".join(WORDS[at : at + n]) for at, n in zip(starts, lengths, strict=True)]


@functools.cache
def paragraphs(seed: int, count: int) -> list[str]:
    """Of Python's manual, unsorted. An odd and an even seed share none."""
    found = {" ".join(text.split()) for topic in topics.values() for text in topic.split("\n\n")}
    prose = sorted(text for text in found if text.count(" ") >= 12)[seed % 2 :: 2]
    return list(map(str, np.random.default_rng(seed).choice(prose, count)))
