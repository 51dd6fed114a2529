"""Plug-ins that take regions, set a library up on loading, merge their matches, and prepare."""

import json
import os

import numpy as np
import pytest
from models import assert_same, expected, failures, normal, optimized, parse, placed, python
from places import ROOT

from collage import Backend, Pattern, PythonKernel, Variant, anything, op

EXAMPLE = ROOT / "examples" / "onnx-engine"


def test_the_docs_show_the_example_engine_whole_in_about_60_lines():
    sources = [
        (EXAMPLE / f"collage_onnx_engine/{n}.py").read_text() for n in ("backend", "runtime")
    ]
    assert all(source in (ROOT / "docs" / "plug-ins.md").read_text() for source in sources)
    assert sum(len(source.splitlines()) for source in sources) <= 60


@pytest.mark.slow
def test_the_example_engine_is_installed_placed_saved_and_loaded(tmp_path):
    flags = ["--no-deps", "--no-build-isolation", "--no-index", "--target", tmp_path / "site"]
    done = python("-m", "pip", "install", *flags, EXAMPLE)
    assert done.returncode == 0, done.stderr
    site = {"PYTHONPATH": os.pathsep.join([str(tmp_path / "site"), str(ROOT)])}
    text = """g (float[4,40] x) => (y) {
        m = MatMul(x, w)  t = Tanh(m)  s = Sin(t)  n = MatMul(s, v)  y = Relu(n) }"""
    model, data = parse(text, w=normal(40, 40) / 6, v=normal(40, 3)), {"x": normal(4, 40)}
    (tmp_path / "m.onnx").write_bytes(model.SerializeToString())
    np.savez(tmp_path / "x.npz", **data)
    flags = ["--backends", "evaluator", "--threads", 1, "--search", "op", "--report", "r.json"]
    done = python("-m", "collage", "optimize", "m.onnx", *flags, cwd=tmp_path, env=site)
    assert done.returncode == 0, done.stderr
    groups = json.loads((tmp_path / "r.json").read_text())["groups"]
    assert [(g["backend"], "".join(g["nodes"])) for g in groups] == [
        ("evaluator", "mt"),
        ("tvm", "s"),
        ("evaluator", "ny"),
    ]
    script = """
import sys, collage, numpy as np
np.savez("y.npz", **collage.load("m.collage").run(dict(np.load("x.npz"))))
print("tvm" in sys.modules)
"""
    done = python("-c", script, cwd=tmp_path, env=site)
    assert done.stdout == "False\n", done.stderr
    assert_same(dict(np.load(tmp_path / "y.npz")), expected(model, data))
    refused = python("-c", script, cwd=tmp_path).stderr
    assert "ModuleFileError" in refused and "'evaluator'" in refused


LIBRARY = """
import collage, numpy as np

loads = []

class Product:
    def __init__(self, matrix):
        self.matrix = matrix

    def bind(self, context):
        return lambda x, y: np.matmul(x, self.matrix, out=y)

def load(blob, weights, device):
    loads.append((blob, device.threads))
    return Product(np.array(next(weights)))

class Products(collage.Backend):
    name, symbolic = "products", True
    patterns = [collage.Pattern("p", collage.op("matmul")(*map(collage.anything, "xw")))]

    def lower(self, match, variant, target):
        weights = (match.argument("w").source,)
        return collage.ExternalKernel([match.argument("x")], "products", b"settings", weights)
"""


def test_a_library_is_set_up_once_with_its_weights(tmp_path):
    (tmp_path / "products.py").write_text(LIBRARY)
    (info := tmp_path / "products-1.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: products\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[collage.runtimes]\nproducts = products\n")
    model = parse("g (float[n,40] x) => (y) { y = MatMul(x, w) }", w=normal(40, 40))
    (tmp_path / "m.onnx").write_bytes(model.SerializeToString())
    script = """
import collage, products, numpy as np
options = {"dims": {"n": "1..9"}, "threads": 1, "search": "op"}
module = collage.optimize("m.onnx", backends=[products.Products], **options)
answers = [module.run({"x": np.ones((n, 40), "float32")}) for n in (1, 9)]
np.savez("y.npz", **answers[1])
print(module, products.loads)
"""
    done = python("-c", script, cwd=tmp_path)
    assert done.stdout == "<collage.Module: 1 groups on products> [(b'settings', 1)]\n", done.stderr
    assert_same(dict(np.load(tmp_path / "y.npz")), expected(model, {"x": np.ones((9, 40), "f")}))


WAVES = parse("g (float[8] x) => (s, c) { s = Sin(x)  c = Cos(x) }")


def waves(x, *results, names):
    for name, result in zip(names, results, strict=True):
        getattr(np, name)(x, out=result)


class Waves(Backend):
    name = "waves"
    patterns = tuple(Pattern(name, op(name)(anything())) for name in ("sin", "cos"))

    def lower(self, match, variant, target):
        names = variant.settings or [node.op.lower() for node in match.group.nodes]
        return PythonKernel(match.group.inputs, waves, {"names": names})


def test_matches_are_merged_into_one_call():
    class Together(Waves):
        def merges(self, matches):
            return [("both", matches)] if len(matches) == 2 else []

        def cost(self, match, variant, measured_ms):
            return 1.0  # for each call, however much it does

    (group,) = optimized(WAVES, {"x": normal(8)}, backends=[Together()]).report["groups"]
    assert (group["backend"], group["pattern"], group["nodes"]) == ("waves", "both", ["s", "c"])


def test_a_backend_measures_for_itself_while_it_prepares(tmp_path):
    class Trying(Waves):
        """It finds out which of NumPy's functions each node is, and keeps that for next time."""

        tried = 0

        def prepare(self, catalog, measurer, options):
            assert measurer.worker.call(os.getpid, timeout=600) != os.getpid()
            self.found = {}
            for match in catalog.largest(self.name, catalog.allowed(self.name)):
                if not measurer.cache.artifact(key := f"trying {match.pattern}"):
                    variants = [Variant(name, settings=[name]) for name in ("tanh", "sin", "cos")]
                    costs = measurer.compare(self, match, variants)
                    (right,) = (v for v, cost in zip(variants, costs, strict=True) if cost.ms)
                    measurer.cache.store_artifact(key, right.name.encode())
                    self.tried += 1
                self.found[match.pattern] = measurer.cache.artifact(key).decode()

    for tried in (2, 0):
        module = optimized(WAVES, {"x": normal(8)}, backends=[mine := Trying()], cache_dir=tmp_path)
        assert (mine.tried, mine.found) == (tried, {"sin": "sin", "cos": "cos"})
        assert set(placed(module).values()) == {"waves"} and not failures(module)
