"""Optimize the nine model-zoo graphs in the onnx package, and compare with their stored outputs.

    python -m scripts.conformance.model_zoo logs/zoo.jsonl [--backends tvm-tiled]
        [--only GLOB] [--again]

Every weight in them is the same number, so they check structure only. A graph fails if its output
differs, or if any candidate was built and then rejected.
"""

import argparse
import sys
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import onnx

import collage
from scripts.conformance.verdicts import Log, add_arguments

FOLDER = Path(onnx.__file__).parent / "backend" / "test" / "data" / "light"


def check(path: Path, **options: Any) -> Counter[str]:
    """How many nodes went to each backend. Raises if anything is wrong."""
    module = collage.optimize(path, target="cpu", search="op", **options)
    if built := [row for row in module.report["rejected"] if "variant" in row]:
        raise AssertionError(f"a candidate was rejected: {built[0]}")
    (spec,), (result,) = module.inputs, module.outputs
    size = np.prod(spec.dims)  # the data that ONNX's test runner gives them
    got = module.run({spec.name: (np.arange(size) / size).astype(spec.dtype).reshape(spec.dims)})
    want = onnx.numpy_helper.to_array(onnx.load_tensor(path.with_name(f"{path.stem}_output_0.pb")))
    np.testing.assert_allclose(got[result.name], want, 2e-3, 1e-7, strict=True)
    return Counter(group["backend"] for group in module.report["groups"] for _ in group["nodes"])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add_arguments(parser)
    parser.add_argument("--backends", default="tvm-tiled")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--only", default="*", metavar="GLOB", help="names such as resnet50")
    parser.add_argument("--again", action="store_true", help="rerun those that failed")
    arguments = parser.parse_args()
    log = Log(arguments.log, "model zoo", arguments.seconds)
    options = {key: getattr(arguments, key) for key in ("backends", "threads", "cache_dir")}

    paths = sorted(FOLDER.glob(f"light_{arguments.only}.onnx"))
    if not paths:
        parser.error(f"no graph in {FOLDER} matches {arguments.only!r}")
    names = {
        f"{path.stem.removeprefix('light_')} with {arguments.backends}": path for path in paths
    }
    passed = log.run_all(names, lambda path: {"nodes": check(path, **options)}, arguments.again)
    for name, row in passed.items():
        print(f"{name}: nodes on {dict(row['nodes'])}")
    return int(len(passed) < len(names))


if __name__ == "__main__":
    sys.exit(main())
