"""Run ONNX's node conformance cases through Collage, with each node on its kernels if it can be.

    python -m scripts.conformance.node_cases logs/conformance.jsonl [--seconds 300]
        [--only GLOB] [--again]

Each verdict is appended to the file at once, and a later run goes on from there. The exit code is
0 only if every case was run, and Collage passed each one that ONNX Runtime passes.
"""

import argparse
import fnmatch
import functools
import importlib
import pkgutil
import sys
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import onnx
import onnx.backend.test.case.node as node_cases
from onnx.backend.test.case.test_case import TestCase
from onnx.backend.test.runner import Runner

import collage
from collage.adapters import onnx_backend
from collage.backends.untuned import Untuned
from collage.errors import first_line
from collage.runtime.externals import onnxruntime as engine
from collage.workers.scratch import keeping_worker
from scripts.conformance.verdicts import Log, add_arguments

VERDICTS = {
    "kernels": "pass on Collage's kernels, with no engine",
    "folded": "pass with no kernel, since the result is a constant",
    "engine": "pass, with a node that has no kernel on ONNX Runtime",
    "caught": "pass, after the check rejected a kernel",
    "failed": "fail",
}
SKIPPED = "skipped"
_FAULTS = ["failed", "caught"]
_TVM = Untuned()  # one for all cases, since it remembers which nodes it has kernels for
_TILED = "tvm-tiled"
_OWN = (_TVM.name, _TILED)


def families() -> list[str]:
    """The modules that make the cases. Each seeds its own data."""
    found = pkgutil.walk_packages(node_cases.__path__, f"{node_cases.__name__}.")
    return [module.name for module in found if not module.ispkg]


def cases(family: str) -> list[TestCase]:
    """Importing a family makes its cases, so this gives them only once in a process."""
    made = len(node_cases._NodeTestCases)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # some cases overflow on purpose
        importlib.import_module(family)
    return node_cases._NodeTestCases[made:]


def judge(case: TestCase, **options: Any) -> dict[str, Any]:
    """Whether ONNX Runtime passes, and Collage's verdict with the reason for it."""
    row = {"onnxruntime": _passes(case, True, lambda session, feed: session.run(None, feed))}
    # Collage's own way of calling the reference also takes the types that NumPy lacks.
    if not row["onnxruntime"] and not _passes(case, False, engine.run):
        return row | {"verdict": SKIPPED}
    try:
        verdict, reason = _run_on_collage(case, options)
    except Exception as error:
        return row | Log.failure(error)
    return row | {"verdict": verdict, "reason": reason}


def _calls(case: TestCase) -> Iterator[list[list[Any]]]:
    def plain(value: Any) -> Any:
        if isinstance(value, onnx.TensorProto):
            return onnx.numpy_helper.to_array(value)
        return np.asarray(value) if isinstance(value, np.generic) else value

    for call in case.data_sets or ():
        yield [list(map(plain, values)) for values in call]


def _passes(case: TestCase, optimize: bool, run: Any) -> bool:
    assert case.model is not None
    names = [value.name for value in case.model.graph.input]
    try:
        session = engine.open_session(case.model.SerializeToString(), 1, optimize)
        for inputs, wanted in _calls(case):
            got = run(session, dict(zip(names, inputs, strict=True)))
            Runner.assert_similar_outputs(wanted, got, case.rtol, case.atol)
    except Exception:
        return False
    return True


def _run_on_collage(case: TestCase, options: dict[str, Any]) -> tuple[str, str]:
    options = {"backends": [_TVM, _TILED, "onnxruntime"], "threads": 1, "search": "op", **options}
    verdict = ("failed", "it has no data")
    for inputs, wanted in _calls(case):
        listing = onnx_backend.prepare(case.model, **options).dry_run(inputs)
        supports = listing["supports"].items()
        pins = {node: name for name in _OWN[::-1] for node, able in supports if name in able}
        prepared = onnx_backend.prepare(case.model, pin=pins, **options)
        try:
            verdict = _verdict(prepared.module(inputs).report)
        except collage.CollageError as error:
            prepared = onnx_backend.prepare(case.model, **options)
            verdict = ("caught", first_line(error))
        Runner.assert_similar_outputs(wanted, prepared.run(inputs), case.rtol, case.atol)
    return verdict


def _verdict(report: dict[str, Any]) -> tuple[str, str]:
    # A candidate that was built has a variant. One that was only refused has none.
    own = [row for row in report["rejected"] if row["backend"] in _OWN]
    if built := [row for row in own if "variant" in row]:
        return "caught", f"{built[0]['pattern']}: {built[0]['reason']}"
    if any(group["backend"] not in _OWN for group in report["groups"]):
        return "engine", "; ".join(dict.fromkeys(f"{r['pattern']}: {r['reason']}" for r in own))
    return "kernels" if report["groups"] else "folded", ""


def _due(log: Log, patterns: list[str], again: list[str]) -> Iterator[TestCase]:
    """A family takes a while to make, so the log also holds the names of its cases."""

    def is_due(name: str) -> bool:
        return any(fnmatch.fnmatch(name, glob) for glob in patterns) and log.is_due(name, again)

    for family in families():
        if family not in log.rows or any(map(is_due, log.rows[family]["cases"])):
            made = cases(family)
            log.add(family, cases=[case.name for case in made])
            yield from (case for case in made if is_due(case.name))


def _summary(rows: Iterable[dict[str, Any]]) -> Iterator[str]:
    counts = Counter((row.get("onnxruntime", True), row["verdict"]) for row in rows)
    yield f"{counts.total():5} cases"
    yield f"{sum(counts[True, v] for v in VERDICTS):5} pass on ONNX Runtime. On Collage, of those:"
    yield from (f"{counts[True, verdict]:11} {text}" for verdict, text in VERDICTS.items())
    others = sum(counts[False, verdict] for verdict in VERDICTS if verdict != "failed")
    yield f"{others:5} others pass on Collage, and {counts[False, 'failed']} that should do not"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add_arguments(parser)
    parser.add_argument("--only", nargs="+", default=["*"], metavar="GLOB", help="names of cases")
    parser.add_argument(
        "--again",
        nargs="*",
        choices=[*VERDICTS, SKIPPED],
        help="rerun the cases with these verdicts; with none named, failed and caught",
    )
    arguments = parser.parse_args()
    again = _FAULTS if arguments.again == [] else arguments.again or []
    log = Log(arguments.log, f"ONNX {onnx.__version__} conformance", arguments.seconds)
    with keeping_worker():
        for case in _due(log, arguments.only, again):
            if not log.run(
                case.name, functools.partial(judge, cache_dir=arguments.cache_dir), case
            ):
                break
    rows = {name: row for name, row in log.rows.items() if "verdict" in row}
    log.show(rows, _FAULTS)
    print(*_summary(rows.values()), sep="\n")
    left = any(f not in log.rows or log.rows[f]["cases"] - rows.keys() for f in families())
    if left:
        print("Some cases have not been run. Run the command again to go on.")
    return int(left or any(row["verdict"] == "failed" for row in rows.values()))


if __name__ == "__main__":
    sys.exit(main())
