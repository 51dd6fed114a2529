"""Run every operator on every backend that takes it over hard values, against ONNX Runtime.

    python -m scripts.conformance.hard_sweep [--backends NAME...] [--only GLOB...]
        [--sample N --seed S]

Many operators go side by side in one model. Each model is built twice: as it is, and with a test
for NaN on every output, which makes missing values observable. The exit code is 0 only if every
difference is one of those in `STATED`, and no candidate was built and then rejected.
"""

import argparse
import fnmatch
import random
import re
import sys
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx

import collage
from collage.graph.intervals import ANYTHING, numbers_of
from collage.optimizer.accuracy import hard_values
from collage.optimizer.accuracy.hard_values import EXTREMES, INFINITIES, LARGE, NAN, OFFSET, TIES
from collage.runtime.externals import onnxruntime as engine
from collage.runtime.spec import Arrays
from collage.workers.scratch import keeping_worker
from scripts.conformance.hard_cases import OPSET, Case, Input, cases

BACKENDS = ("tvm", "tvm-tiled", "onednn", "mkl", "openvino", "onnxruntime")
KINDS = (OFFSET, LARGE, TIES, EXTREMES, INFINITIES, NAN)
_CASES_A_MODEL = 40
_RTOL, _ATOL, _JITTER, _MARGIN = 1e-4, 1e-6, 2.5e-7, 4


@dataclass(frozen=True)
class Difference:
    case: str
    backend: str
    kind: str
    detail: str

    def __str__(self) -> str:
        where = f"{self.case} on {self.backend}"
        return f"{where}, with {self.kind}: {self.detail}"


@dataclass(frozen=True)
class Stated:
    """Differences that the manual states."""

    reason: str
    kinds: Sequence[str]
    cases: str = "*"
    """Globs, with spaces between."""
    backends: Sequence[str] = BACKENDS

    def covers(self, found: Difference) -> bool:
        named = any(fnmatch.fnmatchcase(found.case, glob) for glob in self.cases.split())
        return named and found.kind in self.kinds and found.backend in self.backends


STATED = [
    Stated(
        "the reference has no rule for the best of values among which is a NaN",
        (NAN,),
        "ArgM* *MaxPool Hardmax ReduceMax* ReduceMin* TopK",
    ),
    Stated(
        "a NaN or an infinity has no integer",
        (NAN, INFINITIES),
        "Cast/int?? *QuantizeLinear",
    ),
    Stated(
        "next to float32's largest number, what overflows or cancels depends on the order of a sum",
        (EXTREMES,),
        "Attention* *AveragePool* Conv* Einsum Gemm MatMul MatMul/given MatMul/long LRN "
        "*Normalization* ReduceMean* ReduceProd ReduceSum ReduceSum/columns Resize/[lc]*",
    ),
    Stated(
        "the reference spreads a NaN to neighbours that have no weight, and others need not",
        (NAN, INFINITIES),
        "LRN Resize/[lc]*",
    ),
    Stated(
        "the reference takes this variance as a difference of squares, and loses digits",
        (OFFSET,),
        "GroupNormalization* MeanVarianceNormalization",
    ),
]


class Batch:
    """Cases side by side in one model. The names in a case start with its number."""

    def __init__(self, listed: Sequence[Case], seed: int) -> None:
        self._cases, self._rng = listed, np.random.default_rng(seed)
        self._lines: list[str] = []
        self._weights: Arrays = {}
        self._hard: set[str] = set()
        self.friendly: Arrays = {}
        self.outputs: list[str] = []
        for number, case in enumerate(listed):
            self._add(f"c{number}_", case)
        session = engine.open_session(self.model().SerializeToString(), 1, optimize=False)

        def reference(call: Arrays) -> Arrays:
            return dict(zip(self.outputs, session.run(self.outputs, call), strict=True))

        self.calls = {kind: self._call(kind) for kind in KINDS}
        self.answers = {
            kind: [reference(call), *(reference(self._jittered(call)) for _ in range(3))]
            for kind, call in self.calls.items()
        }

    def case(self, name: str) -> Case:
        return self._cases[int(name[1:].partition("_")[0])]

    def model(self) -> onnx.ModelProto:
        outputs = ", ".join(self.outputs)
        inputs = ", ".join(
            f"{value.dtype.name.replace('float32', 'float')}{list(value.shape) or ''} {name}"
            for name, value in self.friendly.items()
        )
        model = onnx.parser.parse_model(
            f'<ir_version: 10, opset_import: ["": {OPSET}]> '
            f"g ({inputs}) => ({outputs}) {{ {' '.join(self._lines)} }}"
        )
        for name, value in self._weights.items():
            model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(value), name))
        for node in model.graph.node:
            node.name = node.output[0]
        return model

    def _add(self, prefix: str, case: Case) -> None:
        def rename(found: re.Match[str]) -> str:
            return found[0] if found[0].startswith("<") else prefix + found[0]

        self._lines.append(text := re.sub(r"<[^(]*\(|\b[a-z]+\b", rename, case.nodes))
        used = set(re.findall(r"\w+", text))
        self.outputs += [prefix + name for name in "yz" if prefix + name in used]
        for name, operand in ((prefix + n, v) for n, v in case.operands.items()):
            if name in used and not isinstance(operand, Input):
                self._weights[name] = operand
            elif name in used:
                self.friendly[name] = self._friendly(operand)
                self._hard.update([name] * operand.hard)

    def _friendly(self, operand: Input) -> np.ndarray:
        values: np.ndarray
        if operand.between:
            values = self._rng.uniform(*operand.between, operand.shape)
        elif "float" in operand.dtype:
            values = self._rng.standard_normal(operand.shape)
        else:
            values = self._rng.integers(2 if operand.dtype == "bool" else 9, size=operand.shape)
        return np.asarray(values, operand.dtype)

    def _call(self, kind: str) -> Arrays:
        def hard(value: np.ndarray) -> np.ndarray:
            interval = ANYTHING if value.dtype.kind == "f" else numbers_of(value.dtype.name)
            return hard_values.make(kind, hard_values.Source(value, interval), self._rng)

        return {n: hard(v) if n in self._hard else v for n, v in self.friendly.items()}

    def _jittered(self, call: Arrays) -> Arrays:
        def moved(value: np.ndarray) -> np.ndarray:
            factors = 1 + _JITTER * self._rng.choice([-1, 1], value.shape)
            return np.where(np.abs(value) < 1e30, value * factors, value).astype(value.dtype)

        with np.errstate(over="ignore"):
            return {n: moved(v) if v.dtype.kind == "f" else v for n, v in call.items()}


def differs(got: np.ndarray, want: np.ndarray, jittered: Sequence[np.ndarray]) -> str | None:
    """A float may be off by a share of the largest, and as far as jitter moves the reference."""
    if want.dtype.kind != "f":
        wrong = got != want
    else:
        finite = np.isfinite(want)
        with np.errstate(all="ignore"):
            a, b, *others = (np.where(finite, v, 0).astype(float) for v in (got, want, *jittered))
            spread = np.nanmax([np.abs(np.where(np.isfinite(v), v - b, 0)) for v in others], 0)
            ordinary = np.abs(b, where=np.abs(b) < 1e30, out=np.zeros_like(b)).max(initial=0)
            allowed = _ATOL + _RTOL * np.maximum(np.abs(b), ordinary) + _MARGIN * spread.max()
            same = (got == want) | (np.isnan(got) & np.isnan(want))
            wrong = ~(same | (finite & (np.abs(a - b) <= allowed)))
    if not wrong.any():
        return None
    return f"{wrong.sum()} of {wrong.size}, such as {got[wrong][0]} for {want[wrong][0]}"


def sweep(batch: Batch, backend: str, **options: Any) -> Iterator[Difference | str]:
    """The name of each case that ran on the backend, and each difference."""
    model = batch.model()
    options |= {"target": "cpu", "threads": 1, "search": "op", "inputs": [batch.friendly] * 2}
    options["backends"] = list(dict.fromkeys([backend, "onnxruntime"]))
    listing = collage.optimize(model, dry_run=True, **options)
    own = {node for node, able in listing["supports"].items() if backend in able}
    own.update(*(c["nodes"] for c in listing["candidates"] if c["backend"] == backend))
    pins = {node: backend if node in own else "onnxruntime" for node in listing["supports"]}
    taken = {batch.case(node).name for node, chosen in pins.items() if chosen == backend}
    if not taken:
        return
    try:
        with warnings.catch_warnings(record=True) as doubts:
            warnings.simplefilter("always", UserWarning)
            module = collage.optimize(model, pin=pins, **options)
    except (collage.CheckError, collage.ModelError) as error:
        yield Difference(min(taken) + " and others", backend, "its own checks", str(error))
        return
    yield from sorted(taken)
    for doubt in (str(w.message) for w in doubts if w.category is UserWarning):
        node = re.search(r"c\d+_", doubt)  # a pinned candidate that fails is used, with a warning
        name = batch.case(node[0]).name if node else "a model"
        yield Difference(name, backend, "its own checks", doubt)
    for row in module.report["rejected"]:
        if "variant" in row and row["backend"] == backend:
            name = batch.case(row["nodes"][0]).name
            yield Difference(name, backend, "its own checks", row["reason"])
    for kind, call in batch.calls.items():
        got, (want, *jittered) = module.run(call), batch.answers[kind]
        for name in (name for name in batch.outputs if batch.case(name).name in taken):
            if detail := differs(got[name], want[name], [other[name] for other in jittered]):
                yield Difference(batch.case(name).name, backend, kind, detail)


def run(
    listed: Sequence[Case], backends: Sequence[str], seed: int = 0, **options: Any
) -> tuple[Counter[str], list[Difference]]:
    """How many cases each backend took, and all the differences."""
    taken: set[tuple[str, str]] = set()
    found = []
    for start in range(0, len(listed), _CASES_A_MODEL):
        batch = Batch(listed[start : start + _CASES_A_MODEL], seed)
        for backend in backends:
            for result in sweep(batch, backend, **options):
                if isinstance(result, str):
                    taken.add((backend, result))
                else:
                    found.append(result)
    return Counter(backend for backend, _ in taken), found


def unstated(found: Sequence[Difference]) -> list[Difference]:
    return [one for one in found if not any(stated.covers(one) for stated in STATED)]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--backends", nargs="+", default=BACKENDS, metavar="NAME")
    parser.add_argument("--only", nargs="+", default=["*"], metavar="GLOB", help="names of cases")
    parser.add_argument("--sample", type=int, metavar="N", help="only this many, drawn by the seed")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--cache-dir", type=Path)
    arguments = parser.parse_args()
    listed = [c for c in cases() if any(fnmatch.fnmatchcase(c.name, g) for g in arguments.only)]
    if not listed:
        parser.error(f"--only matches no case. They have names such as {cases()[0].name}.")
    if arguments.sample:
        listed = random.Random(arguments.seed).sample(listed, min(arguments.sample, len(listed)))
    try:
        with keeping_worker():
            taken, found = run(
                listed, arguments.backends, arguments.seed, cache_dir=arguments.cache_dir
            )
    except collage.UsageError as error:
        parser.error(str(error))
    print(f"Of {len(listed)} cases:", ", ".join(f"{n} on {name}" for name, n in taken.items()))
    for stated in STATED:
        print(f"{sum(map(stated.covers, found)):5} as stated: {stated.reason}")
    print(*(left := unstated(found)), f"{len(left):5} other differences", sep="\n")
    return int(bool(left))


if __name__ == "__main__":
    sys.exit(main())
