"""Writes the stored files, with the release that is imported.

Those in `files/` came from commit d98de82, and those in `files/format2/` from cce7c6c. They must
stay as they are. This records how they were made. In a checkout of either commit:

    PYTHONPATH=.:tests python PATH/TO/make.py [PART ...]
"""

import inspect
import json
import os
import pkgutil
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import onnx
import released_interface as interface
from collage.cli import main
from released_calls import CALLS, FILES, FORMAT2, floats
from released_plug_ins import Hinge, Powers

import collage
from collage.graph import sizes

SECOND = hasattr(collage, "install")
USUAL = {"target": "cpu", "cpu": "x86-64-v3", "threads": 2, "search": "op"}
MADE_BY_COLLAGE = ("Module", "Calibration", "Group", "Match", "Node", "Region", "Target")
COMMANDS = "optimize run benchmark inspect bundle backends workloads experiment"
CONFIG = """\
title: Stored
models:
  - model: fixed.onnx
    name: small
    dims: {n: 1}
backends: [[tvm-tiled]]
target: cpu
cpu: x86-64-v3
threads: 1
search: op
time_budget: 5
precision: fp32
rtol: 0.0002
atol: 0.000001
seed: 3
cache: shared
repeats: 1
builds: 1
peers: false
reuse_builds: false
timeout: 600
"""


def model(text, **constants):
    """A tuple stands for random weights of that shape. Nodes are named after their outputs."""
    made = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 18]> g {text}')
    for name, given in constants.items():
        array = floats(*given) * np.float32(0.3) if isinstance(given, tuple) else np.array(given)
        made.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    for node in made.graph.node:
        node.name = node.output[0]
    onnx.helper.set_model_props(made, {"author": "a user"})
    return made


def pinned(**homes):
    """Each backend with the nodes that it gets."""
    homes = {name.replace("_", "-"): nodes.split() for name, nodes in homes.items()}
    return {"backends": list(homes), "pin": {n: b for b, nodes in homes.items() for n in nodes}}


def cases():
    image = model(
        """(float[n,8,6,6] x) => (float[n,5] y) {
        conv = Conv<pads=[1,1,1,1]>(x, w, b)  relu = Relu(conv)  sine = Sin(relu)
        flat = Flatten(sine)  y = MatMul(flat, v) }""",
        w=(4, 8, 3, 3),
        b=(4,),
        v=(144, 5),
    )
    one = {"dims": {"n": 1}}
    layers = """(float[ROWS,8] x) => (float[ROWS,8] y) {
        m = MatMul(x, w)  a = Add(m, b)  t = Tanh(a)  y = MatMul(t, w) }"""

    def dense(count):
        return model(layers.replace("ROWS", str(count)), w=(8, 8), b=(8,))

    yield "fixed", image, one | pinned(tvm_tiled="conv relu y", tvm="sine flat")
    yield "onednn", image, one | pinned(onednn="conv relu y", tvm="sine flat")
    yield "onnxruntime", image, one | pinned(onnxruntime="*")
    yield "openvino", image, one | pinned(openvino="conv relu sine", tvm="flat y")
    yield "mkl", dense(4), pinned(mkl="m a y", tvm="t")
    engines = pinned(onnxruntime="m a", tvm="t", openvino="y")
    yield "engines-with-ranges", dense("n"), engines | {"dims": {"n": "1..9"}}
    text = """(int64[batch,length] ids) => (float[R,8] y, int64[2] shape) {
        shape = Shape(ids)  e = Gather(table, ids)  flat = Reshape(e, rows)
        m = MatMul(flat, w)  y = Neg(m) }"""
    ranged = model(text, table=(10, 16), w=(16, 8), rows=[-1, 16])
    dims = {"batch": "1..3", "length": "1..20"}
    yield "ranges", ranged, pinned(tvm="e y", tvm_tiled="m") | {"dims": dims}
    waves = model("(float[n,16] x) => (float[n,16] y) { y = Sin(x) }")
    yield "placements", waves, {"backends": "tvm,onnxruntime", "dims": {"n": "1..4000"}}
    text = """(float[6] gate, float[6,8] x) => (float[N,8] y, float[M,8] kept) {
        open = Greater(gate, zero)  kept = Compress<axis=0>(x, open)
        more = Concat<axis=0>(kept, edge)  y = MatMul(more, w) }"""
    found = model(text, zero=np.float32(0), edge=(1, 8), w=(8, 8))
    yield "found-size", found, pinned(onnxruntime="kept", tvm="open more", tvm_tiled="y")
    text = "(float[5,8] x) => (float[5,8] y) { s = Sub(x, w)  r = Relu(s)  y = Neg(r) }"
    yield "c-kernel", model(text, w=(5, 8)), {"backends": [Hinge]}
    text = "(float[n,8] x) => (float[n,8] y) { p = Pow(x, four)  y = Neg(p) }"
    power = model(text, four=np.float32(4))
    yield "python-kernel", power, {"backends": [Powers], "dims": {"n": "1..9"}}
    text = """(float[4,8] x, string[2] words)
        => (float[4,8] y, string[4] twice, seq(float[1,8]) parts) {
        parts = SplitToSequence(x)  first = SequenceAt(parts, zero)  row = Reshape(first, shape)
        m = MatMul(row, w)  more = SequenceInsert(parts, m)
        joined = ConcatFromSequence<axis=0>(more)  mean = ReduceMean<keepdims=0>(joined)
        y = Add(x, mean)  twice = Concat<axis=0>(words, words) }"""
    loose = model(text, zero=0, shape=[1, 8], w=(8, 8))
    data = {"inputs": CALLS["no-tensors"][0]}
    yield "no-tensors", loose, pinned(onnxruntime="parts", tvm_tiled="m") | data
    large = model("(float[32768,8] x) => (float[32768,2] y) { y = MatMul(x, w) }", w=(8, 2))
    yield "in-place", large, pinned(tvm_tiled="y")
    text = """(float[2,4] x) => (float[8] view, float[2,4] y, float[8] again, float[3] w) {
        view = Reshape(x, flat)  y = Neg(x)  again = Reshape(y, flat) }"""
    yield "borrowed", model(text, flat=[8], w=(3,)), {"backends": "tvm"}


def later_cases():
    """What only the second release could make, and the earlier cases that its executor runs."""
    import decoders

    yield from (case for case in cases() if f"format2/{case[0]}" in CALLS)
    ours = {"backends": "tvm-tiled"}
    yield "stream", decoders.grouped(), ours | {"dims": decoders.DIMS}
    yield "merged", decoders.merged(), ours | {"dims": decoders.DIMS}
    high, low = (f"{kind} () => (out) {{ out = {kind}(p) }}" for kind in ("Tanh", "Sigmoid"))
    text = f"""(float[n,8] x, int64 sr) => (float[n,8] y) {{
        p = MatMul(x, w)
        usual = Constant<value = int64 {{16000}}>()  is = Equal(sr, usual)
        y = If(is)<then_branch={high}, else_branch={low}> }}"""
    yield "branches", model(text, w=(8, 8)), ours | {"dims": "n=1..9"}
    layer = model("(float[n,8] x) => (float[n,8] y) { y = MatMul(x, w) }", w=(8, 8))
    yield "levels", layer, ours | {"dims": "n=1..9", "cpu": "x86-64-v2,x86-64-v3"}
    yield "onednn-ranges", layer, pinned(onednn="y") | {"dims": "n=1..9"}
    wide = model("(float[64,128] x) => (float[64,64] y) { y = MatMul(x, w) }", w=(128, 64))
    calls = list(np.random.default_rng(0).standard_normal((16, 64, 128), np.float32))
    yield "budget", wide, ours | {"max_error": 0.05, "inputs": [{"x": x} for x in calls]}
    text = "(float[64,256] x) => (float[64,384] y) { w = Mul(a, b)  y = MatMul(x, w) }"
    yield "strassen", model(text, a=(256, 1), b=(1, 384)), ours


def by_engine_from_100_rows(points, winners):
    """In place of the race that divides the ranges, whose outcome depends on the machine."""
    from collage import ranges

    small, large = map(points[0].placer.place_greedily, ("tvm", "onnxruntime"))
    work = points[0].placer.graph.work
    outcomes = [point.race([small, large]) for point in points]
    return [
        ranges.Span(small, 0, {n: outcomes[n][small].ms for n in (0, 1)}),
        ranges.Span(large, 100 * sizes.at(work, 1), {2: outcomes[2][large].ms}),
    ]


def likewise(graph, racer, winners):
    from collage.placement.ranges import Span

    placer = inspect.currentframe().f_back.f_locals["self"]._placers[0]
    small, large = map(placer.place_greedily, ("tvm", "onnxruntime"))
    return [Span(small, 0, {0: 1.0, 1: 1.0}), Span(large, 100 * sizes.at(graph.work, 1), {2: 1.0})]


def modules(*only):
    folder = FORMAT2 if SECOND else FILES
    home = pkgutil.resolve_name("collage.placement.ranges" if SECOND else "collage.ranges")
    for name, source, options in later_cases() if SECOND else cases():
        if only and name not in only:
            continue
        if not (SECOND and name in CALLS):
            onnx.save(source, FILES / f"{name}.onnx")
        if name == "fixed":
            options |= {"report": folder / "report.json", "cache_dir": folder / "cache"}
        forced = likewise if SECOND else by_engine_from_100_rows
        with mock.patch.object(home, "divide", forced if name == "placements" else home.divide):
            module = collage.optimize(source, **USUAL | options)
        if name == "strassen":
            (group,) = module.report["groups"]
            offered = (each["variant"] for each in (group, *group["alternatives"]))
            group["variant"] = next(variant for variant in offered if name in variant)
            module = collage.optimize(source, **USUAL | options, placement=module.report)
        module.save(folder / f"{name}.collage")
        print(name, module, len(module.report.get("placements", [0])), flush=True)


def recording():
    import onnxruntime

    os.chdir(FILES)
    with collage.install(record="format2/calls"):
        session = onnxruntime.InferenceSession("ranges.onnx")
        for call in CALLS["ranges"]:
            session.run(None, call)
    (note,) = FORMAT2.glob("calls/*/model.txt")
    note.write_text(note.read_text().replace(f"{FILES}/", ""))


def relax():
    """A Relax function that calls a packed function."""
    import tvm

    text = """
@I.ir_module
class Module:
    @R.function(pure=False)
    def main(x: R.Tensor((4,), "float32")):
        y = R.call_dps_packed("released.negate", (x,), R.Tensor((4,), "float32"))
        z = R.exp(y)
        return z
"""
    module = collage.optimize(tvm.script.from_source(text), backends="tvm", **USUAL)
    module.save(FILES / "packed-call.collage")


def experiment():
    (FILES / "config.yaml").write_text(CONFIG)
    assert main(["experiment", str(FILES / "config.yaml"), "-o", str(FILES / "experiment")]) == 0
    for plot in (FILES / "experiment").glob("*.png"):
        plot.unlink()


def pytorch():
    import torch

    with tempfile.TemporaryDirectory() as folder:
        options = {"backends": "tvm", "cache_dir": folder, **USUAL}
        torch.compile(lambda x: x * 2 + 1, backend="collage", options=options)(torch.ones(3))
        shutil.copytree(Path(folder, "torch-v1"), FILES / "cache" / "torch-v1")


def cuda():
    """Over the stand-ins of `tests/gpu`, so these run only there."""
    sys.path.insert(0, str(interface.ROOT / "tests" / "gpu"))
    from conftest import standins
    from gpu_cases import Sketch, mixed

    with tempfile.TemporaryDirectory() as folder:
        environment = standins.__wrapped__(SimpleNamespace(mktemp=lambda _: Path(folder)))
        packages = Path(np.__file__).parents[1]
        environment["CXX"] = f"c++ -ffile-prefix-map={packages}=."  # keeps headers' paths out
        mixed(sketch := Sketch(), "n")
        if not SECOND:
            onnx.save(sketch.model(), FILES / "cuda.onnx")
        pins = [f"{name}/*={name}" for name in ("cudnn", "cublas", "tensorrt", "tvm")]
        for name, size in (("fixed", "2"), ("ranges", "1..8"))[SECOND:]:
            path = f"{'format2/' * SECOND}cuda-{name}.collage"
            line = f"optimize cuda.onnx -o {path} --search op --dim n={size} --pin"
            command = [sys.executable, "-m", "collage", *line.split(), *pins]
            subprocess.run(command, cwd=FILES, env=environment, check=True)


def shown():
    """The words that the user's manual has as code."""
    pages = [interface.ROOT / "README.md", *interface.ROOT.glob("docs/*.md")]
    text = "".join(page.read_text() for page in pages if page.stem != "architecture")
    return set(re.findall(r"\w+", " ".join(re.findall(r"(?s)```.*?```|`[^`]+`", text))))


def members(name):
    found = getattr(collage, name)
    if inspect.isclass(found) and not issubclass(found, Exception):
        fields = getattr(found, "__dataclass_fields__", ())  # the signature has those
        yield from (f"{name}.{key}" for key in dir(found) if key[0] != "_" and key not in fields)


def names():
    from test_public_backend_interface import documented

    backend = "is_compatible prepare run_model run_node supports_device CollageBackend"
    backend += " CollageRep.run CollageRep.module CollageRep.dry_run"
    paths = [f"collage:{path}" for name in collage.__all__ for path in (name, *members(name))]
    paths += [f"collage.adapters.onnx_backend:{name}" for name in backend.split()]
    words = shown() - {"instance", "loaded"}  # there they are not a module's
    paths = [path for path in paths if re.split("[.:]", path)[-1] in words]
    python = {path: interface.parameters(pkgutil.resolve_name(path)) for path in paths}
    python |= dict.fromkeys(f"collage:{name}" for name in MADE_BY_COLLAGE)
    python = dict.fromkeys(sorted(map(":".join, documented()))) | python
    errors = {name: getattr(collage, name) for name in collage.__all__ if name.endswith("Error")}
    found = {
        "python": python,
        "errors": {name: [base.__name__ for base in e.__mro__] for name, e in errors.items()},
        "commands": {name: interface.flags(main, name) for name in COMMANDS.split()},
        "yaml": interface.yaml_keys(),
        "packaging": interface.packaging(),
    }
    (FILES / "interface.json").write_text(json.dumps(found, indent=1) + "\n")


if __name__ == "__main__":
    own = (recording, names) if SECOND else (relax, experiment, pytorch)
    parts = {part.__name__: part for part in (modules, cuda, *own)}
    with tempfile.TemporaryDirectory() as cache:
        os.environ["XDG_CACHE_HOME"] = cache
        for asked in sys.argv[1:] or parts:
            parts[asked]() if asked in parts else modules(asked)
