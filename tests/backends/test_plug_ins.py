"""Users' own backends, through the public names alone."""

import json
import os
import re

import numpy as np
import pytest
from models import assert_same, expected, failures, normal, optimized, parse, placed, python
from places import ROOT
from tvm import te

import collage
from collage import Backend, CKernel, FusionRule, Pattern, PythonKernel, TirKernel, anything, op

EXAMPLE = ROOT / "examples" / "numpy-backend"


def test_the_docs_show_the_example_whole_in_under_40_lines():
    source = (EXAMPLE / "collage_numpy.py").read_text()
    assert source in (ROOT / "docs" / "plug-ins.md").read_text()
    assert len(source.splitlines()) < 40


@pytest.mark.slow
def test_the_example_is_installed_and_placed_only_where_it_wins(tmp_path):
    def collage_command(*arguments, installed=True):
        folders = [ROOT, *([tmp_path / "site"] if installed else ())]
        environment = {"PYTHONPATH": os.pathsep.join(map(str, folders))}
        return python("-m", "collage", *arguments, cwd=tmp_path, env=environment)

    flags = ["--no-deps", "--no-build-isolation", "--no-index", "--target", tmp_path / "site"]
    done = python("-m", "pip", "install", *flags, EXAMPLE)
    assert done.returncode == 0, done.stderr
    text = "g (float[65536] x) => (wave, gate) { wave = Sin(x)  gate = Sigmoid(x) }"
    model, data = parse(text), {"x": normal(65536)}
    (tmp_path / "m.onnx").write_bytes(model.SerializeToString())
    np.savez(tmp_path / "x.npz", **data)
    assert re.search(r"numpy +cpu +plug-in.* yes", collage_command("backends").stdout)

    def group_of(node, backends):
        flags = ["--backends", backends, "--threads", 1, "--report", "r.json"]
        done = collage_command("optimize", "m.onnx", "--search", "op", *flags)
        assert done.returncode == 0, done.stderr
        groups = json.loads((tmp_path / "r.json").read_text())["groups"]
        return next(group for group in groups if group["nodes"] == [node])

    gate = group_of("gate", "NumPy,tvm-tiled")
    assert "numpy" in {rival["backend"] for rival in gate["alternatives"]} - {gate["backend"]}
    assert group_of("wave", "NumPy,tvm")["backend"] == "numpy"
    run = ("run", "m.collage", "--inputs", "x.npz", "-o", "y.npz")
    assert collage_command(*run).returncode == 0
    assert_same(dict(np.load(tmp_path / "y.npz")), expected(model, data))
    done = collage_command(*run, installed=False)
    assert done.returncode == 2
    assert re.search(r"plug-in backend 'numpy'.*pip install collage-numpy", done.stderr)
    collage_command("bundle", "m.collage", "-o", "deploy")
    assert "collage-numpy==1.0" in (tmp_path / "deploy" / "requirements.txt").read_text()
    (tmp_path / "site" / "collage_numpy.py").write_text("import a_missing_library")
    assert re.search(r"numpy .* no: .*a_missing_library", collage_command("backends").stdout)


MODEL = parse("g (float[5,8] x) => (y) { s = Sub(x, w)  y = Relu(s) }", w=normal(5, 8))
DATA = {"x": normal(5, 8)}
SOURCE = """
#include <math.h>
int kernel(const float* a, const float* b, float* y) {
  for (int i = 0; i < %d; ++i) y[i] = fmaxf(a[i] - b[i], 0);
  return a[0] > 1e6;
}"""


def hinge(a, b, y):
    np.maximum(a - b, 0, out=y)


def scribble(a, b, y):
    a -= b


class Hinge(Backend):
    name = "hinge"
    patterns = (Pattern("hinge", op("nn.relu")(op("subtract")(anything("a"), anything("b")))),)

    def __init__(self, kernel=PythonKernel, *details):
        self.kernel, self.details = kernel, details or [hinge]

    def variants(self, match, target):
        return [collage.Variant(repr((self.kernel, self.details)))]

    def lower(self, match, variant, target):
        return self.kernel([match.argument("a"), match.argument("b")], *self.details)


def test_a_c_function_travels_in_the_module(tmp_path):
    module = optimized(MODEL, DATA, backends=[Hinge(CKernel, SOURCE % 40, "kernel", ["-lm"])])
    module.save(tmp_path / "m.collage")
    np.savez(tmp_path / "x.npz", **DATA)
    done = python(
        "-m",
        "collage",
        "run",
        "m.collage",
        "--inputs",
        "x.npz",
        "-o",
        "y.npz",
        cwd=tmp_path,
        env={"CXX": "none"},
    )
    assert done.returncode == 0, done.stderr
    assert_same(dict(np.load(tmp_path / "y.npz")), expected(MODEL, DATA))
    assert placed(module) == {"s": "hinge", "y": "hinge"}
    with pytest.raises(collage.InputError, match="status 1"):
        module.run({"x": DATA["x"] + 1e7})


def raised(x, y, exponent):
    np.power(x, exponent, out=y)


class Powers(Backend):
    name, symbolic = "powers", True
    patterns = (Pattern("power", op("power")(anything("x"), collage.scalar().named("n"))),)

    def lower(self, match, variant, target):
        return PythonKernel([match.argument("x")], raised, {"exponent": match.number("n")})


def test_a_python_kernel_with_settings_and_sizes_that_vary():
    model = parse("g (float[n,8] x) => (y) { y = Pow(x, four) }", four=np.float32(4))
    module = optimized(model, DATA, backends=[Powers], dims={"n": "1..9"})
    assert placed(module) == {"y": "powers"}
    assert_same(module.run({"x": normal(9, 8)}), {"y": normal(9, 8) ** 4})


class Chains(Backend):
    """Any chain of sines and cosines, by a rule, as TIR."""

    name = "chains"
    rules = (FusionRule("chain", *[lambda g: all(n.op in ("Sin", "Cos") for n in g.nodes)] * 2),)

    def lower(self, match, variant, target):
        (source,), nodes = match.group.inputs, match.group.nodes
        x = te.placeholder(match.group.graph.specs[source].shape, "float32")

        def element(*place):
            value = x(*place)
            for node in nodes:
                value = getattr(te, node.op.lower())(value)
            return value

        function = te.create_prim_func([x, te.compute(x.shape, element)])
        return TirKernel([source], lambda: target.schedule(function))


def test_a_fusion_rule_with_a_tir_kernel():
    model = parse("g (float[5,8] x) => (y) { a = Sin(x)  b = Cos(a)  c = Sin(b)  y = Exp(c) }")
    groups = optimized(model, DATA, backends=[Chains]).report["groups"]
    assert [(g["backend"], g["nodes"]) for g in groups] == [("chains", [*"abc"]), ("tvm", ["y"])]


@pytest.mark.parametrize(("ms", "winner"), [(0, "hinge"), (1e3, "tvm")])
def test_its_own_costs_decide_the_placement_by_parts(ms, winner):
    class Priced(Hinge):
        def cost(self, match, variant, measured_ms):
            return ms

    module = optimized(MODEL, DATA, backends=[Priced(), "tvm"])
    assert set(placed(module).values()) == {winner}


@pytest.mark.slow
def test_a_function_of_a_script_with_no_main_guard(tmp_path):
    (tmp_path / "m.onnx").write_bytes(
        parse("g (float[4] x) => (y) { y = Neg(x) }").SerializeToString()
    )
    (tmp_path / "script.py").write_text(
        """
import collage, numpy as np

def negate(x, y):
    np.negative(x, out=y)

class Mine(collage.Backend):
    name = "mine"
    patterns = [collage.Pattern("negate", collage.op("negative")(collage.anything("x")))]

    def lower(self, match, variant, target):
        return collage.PythonKernel([match.argument("x")], negate)

collage.optimize("m.onnx", backends=[Mine()], search="op").save("m.collage")
module = collage.load("m.collage")
print(module, module.run({"x": np.ones(4, "float32")})["y"].sum())
"""
    )
    assert python("script.py", cwd=tmp_path).stdout == "<collage.Module: 1 groups on mine> -4.0\n"
    assert b"by_value" not in (tmp_path / "m.collage").read_bytes()
    with pytest.raises(collage.ModuleFileError, match=r"'mine'.*Define negate in this script"):
        collage.load(tmp_path / "m.collage")


@pytest.mark.parametrize(
    ("backend", "reason"),
    [
        (Hinge(CKernel, SOURCE % 39), "wrong values"),
        (Hinge(CKernel, "int kernel(float* a) { return b; }"), "error.*b.* undeclared"),
        (Hinge(CKernel, SOURCE % 40, "other"), "undefined symbol: other"),
        (Hinge(PythonKernel, lambda a, b, y: None), "Define it at the top of a file"),
        (Hinge(PythonKernel, scribble), "read-only"),
        (Hinge(lambda arguments, details: None), "not a TirKernel"),
    ],
)
def test_a_faulty_kernel_costs_only_its_candidate(backend, reason):
    data = {"x": abs(DATA["x"]) + 9}
    module = optimized(MODEL, data, backends=[backend], inputs=data)
    assert set(placed(module).values()) == {"tvm"}
    assert re.search(reason, failures(module)[0]["reason"])


class Nameless(Hinge):
    name = "My Library"


class Unfinished(Backend):
    name = "unfinished"


class Unpriced(Hinge):
    def cost(self, match, variant, measured_ms):
        return float("inf")


@pytest.mark.parametrize(
    ("backends", "message"),
    [
        ([Nameless], "lower-case letters"),
        ([Unfinished], "abstract method.*lower"),
        ([Hinge(), Hinge()], "Two backends are named 'hinge'"),
        ([Unpriced], "gave the cost inf"),
        ([len], "a name or a collage.Backend"),
    ],
)
def test_a_backend_that_is_not_whole_is_refused_with_the_fix(backends, message):
    with pytest.raises(collage.OptionError, match=message):
        collage.optimize(MODEL, backends=backends)
