"""Tune one matrix product from an empty cache, and race the result against ONNX Runtime.

python -m scripts.benchmarks.tuning [--trials 64] [--shape 128 768 768] [--threads N]
"""

import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

import collage
from collage.backends.tuned import Tuned
from collage.tools.benchmark import benchmark
from scripts.benchmarks import shared


def product(rows: int, depth: int, columns: int) -> onnx.ModelProto:
    weight = np.random.default_rng(0).standard_normal((depth, columns), np.float32)
    graph = helper.make_graph(
        [helper.make_node("MatMul", ["x", "w"], ["y"], "product")],
        "product",
        [helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, [rows, depth])],
        [helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, [rows, columns])],
        [numpy_helper.from_array(weight, "w")],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)


def main() -> None:
    parser = shared.parser(__doc__)
    parser.add_argument("--trials", type=int, default=64)
    parser.add_argument(
        "--shape", type=int, nargs=3, default=[128, 768, 768], metavar=("M", "K", "N")
    )
    parser.add_argument("--threads", type=int)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--rounds", type=int, default=9)
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="collage-") as folder:
        model, saved = Path(folder, "product.onnx"), Path(folder, "product.collage")
        onnx.save(product(*flags.shape), model)
        seconds = []
        for _ in range(2):
            start = time.perf_counter()
            module = collage.optimize(
                model,
                backends=[Tuned()],
                target="cpu",
                tune_trials=flags.trials,
                threads=flags.threads,
                seed=flags.seed,
                cache_dir=Path(folder, "cache"),
                progress=True,
            )
            seconds.append(time.perf_counter() - start)
        module.save(saved)
        result = benchmark(saved, str(model), None, flags.threads, flags.rounds)
    if "onnxruntime" not in result["peers"]:
        raise SystemExit(f"Cannot compare with ONNX Runtime: {result['left_out']['onnxruntime']}")
    peer, (group,) = result["peers"]["onnxruntime"], module.report["groups"]
    device = module.report["environment"]["device"]
    print(f"{'x'.join(map(str, flags.shape))} on {device}, {result['threads']} threads")
    print(f"{flags.trials} trials took {seconds[0]:.0f} s, and a second run {seconds[1]:.1f} s")
    print(f"{group['backend']} ({group['variant']}): {result['latency_ms']['p50']:.3f} ms")
    print(f"onnxruntime: {peer['ms']:.3f} ms")
    print(f"Ratio to ONNX Runtime's speed: {peer['speedup']:.2f}")


if __name__ == "__main__":
    try:
        main()
    except collage.CollageError as error:
        raise SystemExit(str(error)) from None
