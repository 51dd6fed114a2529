"""Rewrite rules, the race of the graphs that they offer, and operators of Collage's own."""

import importlib
import sys

import numpy as np
import pytest
from models import assert_same, expected, normal, optimized, parse, placed

import collage
from collage.backends.api import Bounds
from collage.graph import operators
from collage.optimizer import rewrites
from collage.optimizer.frontend.job import prepare, rewritten
from collage.optimizer.placement.levels import Search
from collage.optimizer.placement.search.evolution import INTERRUPTED
from collage.optimizer.report import terminal
from collage.optimizer.rewrites import rule
from collage.optimizer.rewrites.scale_into_product import ScaleIntoProduct
from collage.settings.options import Options

NAME = "scale-into-product"


def test_a_constant_that_is_cast_like_an_input_folds():
    model = parse("g (float[3] x) => (y) { c = CastLike(two, x)  y = Mul(x, c) }", two=np.int64(2))
    assert set(placed(optimized(model, {"x": normal(3)}, backends="tvm"))) == {"y"}


def f32(value):
    return np.asarray(value, np.float32)


def standardized(rows="4", mean=0.5):
    text = f"""g (float[{rows},6] x) => (y) {{
        c = Sub(x, mean)  s = Div(c, deviation)  p = MatMul(s, w)  y = Add(p, b) }}"""
    terms = {"mean": f32(mean + normal(6) / 4), "deviation": 2 + normal(6) / 4}
    return parse(text, **terms, w=normal(6, 3), b=normal(3))


def row(module, name=NAME):
    return next(each for each in module.report["rewrites"] if each["name"] == name)


def folded(model, **options):
    """The nodes that are left, once the new graph has been seen to give the same answers."""
    options = Options.parse(**options)
    job = rewritten(prepare(model, options), ScaleIntoProduct, options)
    own = job.model
    proto = own.proto(own.nodes, own.inputs, own.outputs, list(own.constants))
    assert_same(expected(proto, job.points[0]), expected(model, job.points[0]))
    return [node.name for node in own.nodes]


@pytest.mark.parametrize(
    ("body", "left"),
    [
        ("s = BatchNormalization(x, v, v, v, v)  y = Conv<group=2>(s, w, v)", ["y"]),
        ("n = Sub(c, x)  s = Mul(half, n)  y = Conv<group=2, strides=[2,1]>(s, w, v)", ["y"]),
        ("n = Add(x, c)  s = Div(n, c)  y = Conv<group=2, pads=[1,0,0,0]>(s, w, v)", ["n", "y"]),
        ("n = Add(x, c)  s = Mul(n, c)  y = Conv<group=2>(s, w)", ["n", "y"]),
        ("s = Sub(x, c)  p = Conv<group=2>(s, w)  y = Add(c, p)", ["p", "y"]),
        ("f = Flatten<axis=3>(x)  s = Sub(f, v)  y = Gemm<transB=1>(s, m, v)", ["f", "y"]),
        ("s = Mul(x, v)  a = MatMul(s, m)  b = MatMul(s, n4)  y = Mul(a, b)", ["a", "b", "y"]),
        ("s = Add(x, c)  y = Conv<group=2, pads=[1,1,1,1]>(s, w, v)", "padding is zeros"),
        ("s = Sub(x, huge)  y = Conv<group=2>(s, w, v)", "digits could cancel"),
        ("s = Mul(x, v)  y = Conv<group=2>(s, w)", "not one number for each channel"),
        ("s = Mul(x, c)  p = MatMul(s, m)  y = Add(p, s)", "others read its input"),
        ("s = Div(c, x)  y = Conv<group=2>(s, w)", "does not have its pattern"),
    ],
)
def test_a_scale_and_a_shift_are_folded_only_where_that_is_right(body, left):
    weights = {"v": 1 + abs(normal(4)), "c": 1 + abs(normal(4, 1, 1)), "w": normal(4, 2, 3, 3)}
    weights |= {"m": normal(4, 4), "n4": normal(4, 4, seed=1), "half": f32(0.5), "huge": f32(1e4)}
    model = parse(f"g (float[2,4,4,4] x) => (y) {{ {body} }}", **weights)
    if isinstance(left, list):
        assert folded(model) == left
    else:
        with pytest.raises(NotImplementedError, match=left):
            folded(model)


@pytest.mark.slow
def test_a_rewrite_is_raced_over_ranges_reported_and_replayed():
    model, call = standardized("n"), {"x": normal(5, 6)}
    options = {"backends": "tvm", "dims": "n=3..9"}
    module = optimized(model, call, **options, rewrites={NAME: "on"})
    assert set(placed(module)) == {"p", "y"} and row(module)["used"] and row(module)["speedup"] > 0
    assert f"{NAME}: used, " in terminal.summary(module.report)
    again = optimized(model, call, **options, placement=module.report)
    assert placed(again) == placed(module) and again.report["measured"] == 0


def test_a_rewrite_that_is_not_used_says_why():
    call = {"x": normal(4, 6)}
    for options, reason in [
        ({"rewrites": "off"}, "it is off"),
        ({"rewrites": "on", "pin": {"s": "tvm"}}, "a node that is pinned"),
    ]:
        module = optimized(standardized(), call, backends="tvm", **options)
        assert "s" in placed(module) and reason in row(module)["reason"] and not row(module)["used"]
    with pytest.raises(collage.OptionError, match=f"names 'scales'. Choose from: .*{NAME}"):
        collage.optimize(standardized(), rewrites="scales=on")


def test_an_interrupt_in_a_second_graph_keeps_the_first(monkeypatch):
    def run(search, usual=Search.run):
        if len(search.catalog.graph.nodes) < 4:
            raise KeyboardInterrupt
        usual(search)

    monkeypatch.setattr(Search, "run", run)
    module = optimized(standardized(), {"x": normal(4, 6)}, backends="tvm", rewrites="on")
    assert "interrupted" in row(module)["reason"] and len(placed(module)) == 4
    assert module.report["search"]["stopped"] == INTERRUPTED


def test_a_graph_that_can_save_little_is_not_placed():
    class Priced(collage.OnnxEngine):
        name, runtime_name = "priced", "onnxruntime"

        def refuses(self, node, group):
            return None

        def cost(self, match, variant, measured_ms):
            return 1 + sum(node.work for node in match.group.nodes)

    text = "g (float[2,64] x) => (y) { s = Mul(x, v)  y = MatMul(s, w) }"
    model = parse(text, v=normal(64), w=normal(64, 2048))
    module = optimized(model, {"x": normal(2, 64)}, backends=[Priced])
    assert "it could save only" in row(module)["reason"] and "speedup" not in row(module)


OPERATORS = """
import numpy as np
from collage.errors import GuardFailed
from collage.graph.operators import Operator, Trait

def unchanged(site, x):
    if (x > 50).any():
        raise GuardFailed
    return [x]

def same(site):
    return [("float32", site.shape())]

def up_to_eight(site):
    return [("float32", [site.model.found_size(site.node.output[0], 0, high=8)])]

OPERATORS = [
    Operator("collage.Small", Trait.GUARDED, types=same, compute=unchanged),
    Operator("collage.Square", types=same, spelling=lambda r: [r.op("Mul", r.input(0), r.input(0))],
             relax=lambda site: site.operands[0] * site.operands[0], any_size=True),
    Operator("collage.Positive", types=up_to_eight, compute=lambda site, x: [x[x > 0]]),
]
"""
RULE = """
from collage.optimizer.rewrites.rule import RacedRule

class Own(RacedRule):
    pattern = {!r}

    def rewrite(self, r):
        r.replace({})
"""


@pytest.fixture
def add_files(tmp_path, monkeypatch):
    """Puts the operators above, and rules, in their folders."""
    for package in (operators, rewrites):
        (folder := tmp_path / package.__name__).mkdir()
        monkeypatch.setattr(package, "__path__", [*package.__path__, str(folder)])
    (tmp_path / operators.__name__ / "own.py").write_text(OPERATORS)
    before = set(sys.modules)

    def forget():
        importlib.invalidate_caches()
        operators._records.cache_clear()
        rule._by_name.cache_clear()

    def add(**rules):
        for name, parts in rules.items():
            (tmp_path / rewrites.__name__ / f"{name}.py").write_text(RULE.format(*parts))
        forget()

    yield add
    for name in set(sys.modules) - before:
        if str(tmp_path) in str(getattr(sys.modules[name], "__file__", "")):
            del sys.modules[name]
    forget()


def copy(x, result):
    result[...] = x


class Guarding(collage.Backend):
    name = "guarding"

    def matches(self, graph):
        own = (node for node in graph.nodes if node.op == "Small")
        return [collage.Match(collage.Group(graph, (node.index,)), "small") for node in own]

    def variants(self, match, target):
        return [collage.Variant(assumes={match.group.inputs[0]: Bounds(high=50)})]

    def lower(self, match, variant, target):
        return collage.PythonKernel(match.group.inputs, copy)


@pytest.mark.slow
def test_rules_stack_and_a_call_that_fails_a_guard_takes_the_earlier_graph(add_files):
    add_files(
        a_square=("Pow", 'r.op("collage.Square", r.input(0))'),
        b_no_limit=("Min", 'r.op("collage.Small", r.input(0))'),
        c_wrong=("Neg", 'r.op("Abs", r.input(0))'),
    )
    text = "g (float[8] x) => (y) { m = Min(x, top)  p = Pow(m, two)  y = Neg(p) }"
    model, call = parse(text, top=f32(50), two=f32(2)), {"x": normal(8)}
    options = {"backends": [Guarding, "tvm"], "rewrites": "on"}
    module = optimized(model, call, **options)
    assert [each["used"] for each in module.report["rewrites"][:3]] == [True, True, False]
    assert "does not give the model's answers" in row(module, "c-wrong")["reason"]
    for each in (module, optimized(model, call, **options, placement=module.report)):
        assert placed(each)["m"] == "guarding" and each.stats["guarded_calls"] == 0
        assert (each.run({"x": np.full(8, 60, "f")})["y"] == -2500).all()
        assert (each.stats["guarded_calls"], each.stats["fallback_calls"]) == (1, 0)


def test_an_operator_that_a_rule_adds_may_find_a_size(add_files):
    add_files(positive=("ReduceMax", 'r.op("ReduceMax", r.op("collage.Positive", r.input(0)))'))
    model, call = parse("g (float[8] x) => (y) { y = ReduceMax(x) }"), {"x": normal(8)}
    options = Options.parse(inputs=call)
    job = rewritten(prepare(model, options), rule.raced_rules()["positive"], options)
    (symbol,) = job.model.symbols
    assert (symbol.high, symbol.points) == (8, ((call["x"] > 0).sum(),))
