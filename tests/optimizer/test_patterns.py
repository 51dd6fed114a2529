"""Matching, generation and regions, seen through toy backends in a dry run."""

from models import normal, parse

import collage
from collage.backends.api import Backend, Engine, FusionRule, Pattern
from collage.backends.dsl import anything, op


class Toy(Backend):
    name = "toy"
    targets = ("cpu",)

    def __init__(self, *patterns, rules=()):
        self.patterns, self.rules = patterns, rules

    def probe(self):
        return "1"

    def lower(self, match, variant, target):
        raise AssertionError("a dry run builds nothing")


class ToyEngine(Toy, Engine):
    def refuses(self, node, group):
        return "no sines" if node.op == "Sin" else None


def offers(backend, body, outputs="y", **weights):
    declared = ", ".join(f"float[4,4] {name}" for name in outputs)
    model = parse(f"g (float[4,4] x, float[4,4] z) => ({declared}) {{ {body} }}", **weights)
    listing = collage.optimize(model, backends=[backend], dry_run=True)
    found = {"".join(c["nodes"]) for c in listing["candidates"] if c["backend"] == "toy"}
    return found, {"".join(r["nodes"]): r["reason"] for r in listing["rejected"]}


def test_operand_order_counts():
    toy = Toy(Pattern("exp_minus", op("subtract")(op("exp")(anything()), anything())))
    assert offers(toy, "e = Exp(x)  y = Sub(e, z)")[0] == {"ey"}
    assert offers(toy, "e = Exp(x)  y = Sub(z, e)")[0] == set()


def test_a_diamond_matches_only_where_both_arms_meet():
    top = op("exp")(anything())
    toy = Toy(Pattern("diamond", op("divide")(op("sin")(top), op("cos")(top))))
    assert offers(toy, "e = Exp(x)  s = Sin(e)  c = Cos(e)  y = Div(s, c)")[0] == {"escy"}
    apart = "e = Exp(x)  f = Exp(z)  s = Sin(e)  c = Cos(f)  y = Div(s, c)"
    assert offers(toy, apart)[0] == set()


def test_a_check_refuses_with_its_reason():
    def constant_only(match):
        return None if match.group.argument(match.parts["w"]) != "z" else "w must be constant"

    toy = Toy(Pattern("dense", op("matmul")(anything(), anything("w")), constant_only))
    found, reasons = offers(toy, "a = MatMul(x, w)  y = MatMul(a, z)", w=normal(4, 4))
    assert (found, reasons["y"]) == ({"a"}, "w must be constant")


def test_a_match_may_not_hide_a_value_that_is_needed():
    toy = Toy(Pattern("exp_sin", op("sin")(op("exp")(anything()))))
    found, reasons = offers(toy, "e = Exp(x)  y = Sin(e)", outputs="ey")
    assert found == set()
    assert "would hide 'e'" in reasons["ey"]


def test_a_region_may_not_form_a_cycle():
    found, reasons = offers(ToyEngine(), "e = Exp(x)  s = Sin(e)  y = Add(e, s)")
    assert found == {"e", "y"}
    assert reasons["s"] == "no sines"


def rule(*barred):
    def fuses(group):
        return not any(node.op in barred for node in group.nodes)

    return FusionRule("after_matmul", lambda group: group.nodes[0].op == "MatMul", fuses)


def test_a_rule_grows_across_a_diamond_whole_or_not_at_all():
    body = "m = MatMul(x, z)  r = Relu(m)  s = Sin(r)  c = Cos(r)  d = Mul(s, c)  y = Exp(d)"
    assert "mrscdy" in offers(Toy(rules=[rule()]), body)[0]
    assert max(offers(Toy(rules=[rule("Cos")]), body)[0], key=len) == "mr"


def test_a_rule_stops_at_an_output():
    body = "m = MatMul(x, z)  r = Relu(m)  y = Exp(r)"
    assert offers(Toy(rules=[rule()]), body, outputs="ry")[0] == {"mr"}


def test_rivals_for_a_join_are_each_offered_without_it():
    body = "a = MatMul(x, z)  b = MatMul(z, x)  y = Add(a, b)"
    assert offers(Toy(rules=[FusionRule("r", rule().starts, lambda g: len(g.nodes) < 3)]), body)[
        0
    ] == {"a", "b", "ay", "by"}


def test_an_engine_gets_the_whole_model_and_about_eight_segments():
    names = "abcdefghijklmnopqrstuvwy"
    body = " ".join(f"{n} = MatMul({m}, z)" for m, n in zip("x" + names, names, strict=False))
    found = offers(ToyEngine(), body)[0]
    assert names in found
    assert "".join(sorted(found - {names})) == names
    assert len(found) == 9
