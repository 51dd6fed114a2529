"""How optimizing grows with a model: ten times the layers, large weights, and large values.

python -m scripts.benchmarks.scale layers    # 30 and 300 blocks
python -m scripts.benchmarks.scale weights   # 2.5 GB, in an external file
python -m scripts.benchmarks.scale picture   # three small convolutions on 2048x2048
python -m scripts.benchmarks.scale text      # attention over 8,192 tokens
"""

import functools
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx
from onnx import helper

import collage
from collage.runtime.externals import onnxruntime
from scripts.benchmarks import shared

LARGE: dict[str, tuple[str, list[tuple[int, ...]]]] = {
    "picture": (
        """(float[1,3,2048,2048] x) => (float[1,3,2048,2048] y) {
        a = Conv<pads=[1,1,1,1]>(x, w0)  b = Relu(a)  c = Conv<pads=[1,1,1,1]>(b, w1)  d = Relu(c)
        y = Conv<pads=[1,1,1,1]>(d, w2) }""",
        [(8, 3, 3, 3), (8, 8, 3, 3), (3, 8, 3, 3)],
    ),
    "text": (
        """(float[1,8192,64] x) => (float[1,8192,64] y) {
        q = MatMul(x, w0)  k = MatMul(x, w1)  t = Transpose<perm=[0,2,1]>(k)  s = MatMul(q, t)
        p = Softmax(s)  y = MatMul(p, x) }""",
        [(64, 64), (64, 64)],
    ),
}

weighed = functools.partial(shared.optimize, weighed=True)


def write_model(folder: Path, blocks: int, width: int) -> Path:
    """Residual blocks, each with its own weights, which are written one at a time."""
    nodes, weights, rng = [], [], np.random.default_rng(0)
    with open(folder / "weights", "wb") as file:
        for n in range(blocks):
            array = rng.standard_normal((width, width), np.float32) * (width * blocks) ** -0.5
            weights.append(
                onnx.TensorProto(
                    name=f"w{n}",
                    data_type=onnx.TensorProto.FLOAT,
                    dims=array.shape,
                    data_location=onnx.TensorProto.EXTERNAL,
                )
            )
            for key, value in (
                ("location", "weights"),
                ("offset", file.tell()),
                ("length", array.nbytes),
            ):
                weights[-1].external_data.add(key=key, value=str(value))
            file.write(array.data)
            nodes += [
                helper.make_node("MatMul", [f"x{n}", f"w{n}"], [f"m{n}"]),
                helper.make_node("Tanh", [f"m{n}"], [f"t{n}"]),
                helper.make_node("Add", [f"t{n}", f"x{n}"], [f"x{n + 1}"]),
            ]
    first, last = (
        helper.make_tensor_value_info(f"x{n}", onnx.TensorProto.FLOAT, [4, width])
        for n in (0, blocks)
    )
    graph = helper.make_graph(nodes, "blocks", [first], [last], weights)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    return folder / "model.onnx"


def measure(blocks: int, width: int, flags: list[str]) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as name:
        model, module = write_model(Path(name), blocks, width), Path(name, "model.collage")
        seconds, peak = weighed(model, "-o", module, "--cache-dir", name, *flags)
        feed = {"x0": np.random.default_rng(1).standard_normal((4, width), np.float32)}
        (got,) = collage.load(module).run(feed).values()
        (want,) = onnxruntime.open_session(str(model), 0, optimize=False).run(None, feed)
    error, size = np.abs(got - want).max() / np.abs(want).max(), 4 * blocks * width**2 / 1e9
    print(f"{blocks} blocks, {size:.2f} GB: {seconds:.0f} s, peak {peak:.2f} GB, error {error:.0e}")
    return seconds, peak


def large_values(text: str, shapes: Sequence[tuple[int, ...]], flags: list[str]) -> None:
    with tempfile.TemporaryDirectory() as name:
        onnx.save(shared.parsed(text, shapes), model := Path(name, "model.onnx"))
        seconds, peak = weighed(model, "-o", Path(name, "m"), "--cache-dir", name, *flags)
    print(f"{seconds:.0f} s, peak {peak:.2f} GB")


def main() -> None:
    parser = shared.parser(__doc__)
    parser.add_argument("study", choices=["layers", "weights", *LARGE])
    options, flags = parser.parse_known_args()
    if options.study in LARGE:
        large_values(*LARGE[options.study], flags)
    elif options.study == "weights":
        measure(38, 4096, flags)
    else:
        small, large = (measure(blocks, 128, flags) for blocks in (30, 300))
        print(f"Time × {large[0] / small[0]:.1f}, memory × {large[1] / small[1]:.1f}")


if __name__ == "__main__":
    main()
