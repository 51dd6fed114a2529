"""Gather, scale and scatter-add as one kernel."""

import numpy as np
import pytest
from models import assert_same, expected, failures, normal, optimized, parse

import collage
from collage.backends.tiled import Tiled
from collage.optimizer import workloads

RNG = np.random.default_rng(0)


@pytest.fixture
def fewest_kernels(monkeypatch):
    """Every kernel costs the same, so that a busy machine cannot change the placement."""
    monkeypatch.setattr(Tiled, "cost", lambda self, match, variant, ms: 1000.0)


def test_the_gcn_builds_no_tensor_with_a_row_for_each_edge(fewest_kernels):
    data = {"features": normal(2708, 1433), "weights": normal(13264)}
    data |= {name: RNG.integers(2708, size=13264) for name in ("sources", "targets")}
    module = optimized(workloads.build("gcn"), data, backends="tvm-tiled")
    groups = module.report["groups"]
    assert sum(group["pattern"].startswith("edges") for group in groups) == 2
    made = {name for group in groups for name in group["outputs"]}
    assert not [name for name in made if any(op in name for op in ("Gather", "/Mul", "Expand"))]
    assert not failures(module)


def step(width, edges="40", scaled=True, shared=False, **constants):
    given = "" if constants else f"int64[2,{edges}] ends,"
    text = f"""g ({given} float[9,{width}] x,
        float[{edges},1] w, float[11,{width}] start) => (y {", places" * shared}) {{
        sources = Gather(ends, zero)  column = Gather(ends, one)  targets = Transpose(column)
        rows = Gather(x, sources)  scaled = {"Mul(rows, w)" if scaled else "Identity(rows)"}
        shape = Shape(scaled)  places = Expand(targets, shape)
        y = ScatterElements<reduction="add">(start, places, scaled) }}"""
    return parse(text, zero=np.array(0), one=np.array([1]), **constants)


def call(width, edges=40):
    ends = RNG.integers(-9, 9, (2, edges))
    return {"ends": ends, "x": normal(9, width), "w": normal(edges, 1), "start": normal(11, width)}


@pytest.mark.parametrize(
    ("width", "form"), [(1, {}), (7, {"scaled": False}), (37, {}), (16, {"shared": True})]
)
def test_any_width_with_repeated_and_negative_indices(width, form):
    data = call(width)
    module = optimized(step(width, **form), data, backends="tvm-tiled")
    offered = [c for g in module.report["groups"] for c in (g, *g["alternatives"])]
    assert any(candidate["pattern"].startswith("edges") for candidate in offered)
    assert not failures(module)
    for end, outside in enumerate((9, -12)):
        ends = data["ends"].copy()
        ends[end, 5] = outside
        with pytest.raises(collage.InputError, match="outside its table"):
            module.run(data | {"ends": ends})


def test_a_graph_that_is_a_constant():
    data = call(5)
    module = optimized(step(5, ends=data.pop("ends")), data, backends="tvm-tiled")
    offered = [c for g in module.report["groups"] for c in (g, *g["alternatives"])]
    assert any(candidate["pattern"].startswith("edges") for candidate in offered)
    assert not failures(module)


def test_a_count_of_edges_that_varies(fewest_kernels):
    model = step(12, "e")
    module = optimized(model, call(12), backends="tvm-tiled", dims={"e": "1..300"})
    assert "edges" in {group["pattern"] for group in module.report["groups"]}
    for data in (call(12, 1), call(12, 300)):
        assert_same(module.run(data), expected(model, data))
    assert not module.stats["fallback_calls"]


def test_elements_that_go_their_own_ways_are_refused():
    model = parse("""g (float[9,4] x, int64[6] sources, int64[6,4] places) => (float[9,4] y) {
        rows = Gather(x, sources)  y = ScatterElements<reduction="add">(x, places, rows) }""")
    listing = collage.optimize(model, backends="tvm-tiled", dry_run=True)
    assert [row["reason"] for row in listing["rejected"] if "edges" in row["pattern"]] == [
        "the elements of a row may go to different rows"
    ]
