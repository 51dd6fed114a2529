"""What can arrive at a group, and the hard calls that are made from that."""

import numpy as np
from models import expected, normal, parse

from collage.graph.group import Group
from collage.optimizer.accuracy import hard_values
from collage.optimizer.accuracy.reference import OnnxRuntimeReference
from collage.optimizer.frontend.importer import import_model
from collage.optimizer.frontend.job import prepare
from collage.runtime.compare import Tolerance, compare
from collage.settings.options import Options


def imported(model, **options):
    job = prepare(model, Options.parse(**options))
    return import_model(job.model, job.indices), job.samples[0]


def checks_of(model, *names):
    graph, sample = imported(model)
    group = Group(graph, tuple(n.index for n in graph.nodes if not names or n.name in names))
    values = OnnxRuntimeReference(graph.model, 1).values(sample, [*group.inputs, *group.outputs])
    inputs, outputs = (
        {name: values[name] for name in side} for side in (group.inputs, group.outputs)
    )
    return hard_values.hard_checks(group, inputs, outputs, Tolerance(1e-4), {}, 1)


def faults(checks, kernel):
    with np.errstate(all="ignore"):
        verdicts = {k: compare(kernel(**x), want, t) for k, (x, want, t) in checks.items()}
    return {kind for kind, verdict in verdicts.items() if verdict.fault}


def test_integers_are_bounded_by_tables_sizes_and_constants():
    text = """g (int64[2,n] ids, int64[2] any, float[2,5] x) => (e, p, h, top, byte, square) {
        e = Gather(table, ids)  padding = Equal(ids, one)  real = Not(padding)  m = Cast<to=7>(real)
        count = CumSum(m, one)  place = Add(count, one)  p = Gather(table, place)
        h = Mod(any, seven)  top = ArgMax<axis=1>(x)  square = Mul(any, any)
        f = Cast<to=1>(any)  s = Sigmoid(f)
        scaled = Mul(s, full)  byte = Cast<to=2>(scaled) }"""
    numbers = {"one": np.array(1), "seven": np.array(7), "full": np.float32(255)}
    graph, _ = imported(parse(text, table=normal(50, 4), **numbers), dims={"n": "1..40"})
    found = {name: graph.intervals[name] for name in ("ids", "place", "h", "top", "byte", "square")}
    assert {name: (i.low, i.high, i.wraps) for name, i in found.items()} == {
        "ids": (-50, 49, False),
        "place": (1, 41, False),
        "h": (0, 6, False),
        "top": (0, 4, False),
        "byte": (0, 255, False),
        "square": (-(2**63), 2**63 - 1, True),
    }


def test_a_model_of_tokens_has_no_nan_to_observe():
    text = """g (int64[3] ids) => (y) { e = Gather(table, ids)  p = Mul(e, e)  v = ReduceMean(p)
        a = Add(v, tiny)  d = Sqrt(a)  n = Div(e, d)  y = IsNaN(n) }"""
    assert not imported(parse(text, table=normal(9, 4), tiny=np.float32(1e-12)))[0].observed


def test_a_variance_from_squares_fails_where_a_centred_one_passes():
    text = "g (float[1,2,4000] x) => (y) { y = InstanceNormalization(x, ones, zeros) }"
    checks = checks_of(parse(text, ones=np.ones(2, "f"), zeros=np.zeros(2, "f")))

    def normalized(x, variance):
        return {"y": (x - x.mean(-1, keepdims=True)) / np.sqrt(variance[..., None] + 1e-5)}

    assert faults(checks, lambda x: normalized(x, x.var(-1))) == set()
    squares = faults(checks, lambda x: normalized(x, (x * x).mean(-1) - x.mean(-1) ** 2))
    assert squares == {hard_values.OFFSET}


def test_a_softmax_must_subtract_its_peak():
    checks = checks_of(parse("g (float[4,9] x) => (y) { y = Softmax(x) }"))

    def shares(powers):
        return {"y": powers / powers.sum(-1, keepdims=True)}

    assert faults(checks, lambda x: shares(np.exp(x - x.max(-1, keepdims=True)))) == set()
    assert faults(checks, lambda x: shares(np.exp(x))) >= {hard_values.LARGE, hard_values.TIES}


def test_nan_is_asked_for_wherever_it_can_arrive():
    checks = checks_of(parse("g (float[4,9] x) => (y) { r = Relu(x)  y = Neg(r) }"), "r")
    assert faults(checks, lambda x: {"r": np.maximum(x, 0)}) == set()
    assert faults(checks, lambda x: {"r": np.fmax(x, 0)}) == {hard_values.NAN}


def test_integers_reach_their_ends_while_indices_and_divisors_stay_valid():
    text = """g (int64[64] n, int64[64] ids, int64[64] d) => (a, e, q) {
        a = Add(n, n)  e = Gather(table, ids)  positive = Max(d, one)  q = Div(n, positive) }"""
    model = parse(text, table=normal(10, 3), one=np.array(1))
    checks = checks_of(model)
    assert faults(checks, lambda **x: expected(model, x)) == set()
    n, ids, d = (np.array([x[name] for x, _, _ in checks.values()]) for name in ("n", "ids", "d"))
    assert (n.min(), n.max(), ids.min(), ids.max()) == (-(2**63), 2**63 - 1, -10, 9)
    assert (d == d[0]).all()


def test_a_step_after_rounding_is_not_judged():
    text = "g (float[4,9] x) => (a, b, m) { m = MatMul(x, w)  a = ArgMax(m)  b = ArgMax(x) }"
    checks = checks_of(parse(text, w=normal(9, 9)))
    assert (
        checks[hard_values.TIES][1].keys() == checks[hard_values.INFINITIES][1].keys() == {"b", "m"}
    )
    assert checks[hard_values.EXTREMES][1].keys() == {"b"}
