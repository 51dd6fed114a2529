"""Optimizing measures what may pay, times steps in place, and does nothing twice."""

import math

import numpy as np
import onnx
import pytest
from models import Text, assert_same, expected, normal, optimized, parse, python, small_network

import collage
from collage.cache import Cache
from collage.optimizer import results
from collage.optimizer.frontend.job import prepare
from collage.optimizer.measure.yardstick import Yardstick
from collage.optimizer.placement import profiled, shortlist
from collage.optimizer.placement.race import Racer
from collage.optimizer.placement.search.outlook import Entry, Outlook
from collage.optimizer.report import terminal
from collage.runtime.jobs import Outcome
from collage.runtime.source import hash_of
from collage.settings.options import Options

KERNELS = "tvm,tvm-tiled"


def convolutions():
    text = Text()
    value = text.input(1, 32, 20, 20)
    for before, after in [(32, 48), (48, 80), (80, 32)]:
        value = text.op("Relu", text.op("Conv", value, text.weight(after, before, 1, 1)))
    text.output(text.op("Sin", value))
    return text.model(), text.inputs


@pytest.fixture
def as_if_large(monkeypatch):
    monkeypatch.setattr(shortlist, "MANY", 0)


def test_a_large_model_measures_part_of_its_candidates_and_evolution_all(
    as_if_large, monkeypatch, tmp_path
):
    monkeypatch.setattr(shortlist, "WAVE", 1)
    settings = {"backends": KERNELS, "cache_dir": tmp_path, "time_budget": 0}
    some = optimized(*convolutions(), **settings).report
    every = optimized(*convolutions(), **settings, search="evolution").report
    assert some["cached"] == 0
    assert every["measured"] > 0  # which are those that the first run passed over
    assert "tvm-tiled" in some["baselines"]
    assert "tvm" in some["baselines"] | some["far_behind"]


class FirstIsWrong(collage.Backend):
    name, targets = "several", ("cpu",)
    rules = (collage.FusionRule("one", lambda group: True, lambda group: len(group.nodes) == 1),)

    def variants(self, match, target):
        return [collage.Variant(name) for name in ("negates", "right")]

    def lower(self, match, variant, target):
        return collage.PythonKernel(
            match.group.inputs, {"negates": negate, "right": sine}[variant.name]
        )


def negate(x, out):
    np.negative(x, out=out)


def sine(x, out):
    np.sin(x, out=out)


def test_a_variant_that_was_passed_over_is_measured_when_the_first_fails(as_if_large):
    model = parse("g (float[4] x) => (float[4] y) { y = Sin(x) }")
    report = optimized(model, {"x": normal(4)}, backends=[FirstIsWrong()]).report
    assert [(g["backend"], g["variant"]) for g in report["groups"]] == [("several", "right")]


def entry(variant, rank=1, shape=(10.0, 5.0, 5.0), backend="a", against="6x64"):
    return Entry(backend, variant, rank, "Conv", against, shape)


def test_a_tile_that_won_on_a_similar_shape_is_tried_before_one_that_lost_or_won_elsewhere():
    outlook, near, far = Outlook(), (10.5, 5.0, 5.0), (20.0, 12.0, 1.0)
    outlook.add(entry("5x80", 1, near), 0.8)
    outlook.add(entry("9x48", 2, near), 1.2)
    outlook.add(entry("4x96", 3, far), 0.8)
    gains = [outlook.gain(entry(*each), 1.0) for each in [("5x80", 1), ("4x96", 3), ("9x48", 2)]]
    assert gains == sorted(gains, reverse=True)
    assert outlook.gain(entry("5x80"), 0.7) < gains[0] / 10  # its group has done better already


def test_a_backend_that_is_hopeless_on_one_group_is_not_tried_on_others_of_its_operator():
    outlook, other = Outlook(), entry("", backend="b", against="winograd 4, 6x64")
    before = outlook.gain(other, 1.0)
    outlook.add(entry("", backend="b"), 20.0)
    assert outlook.gain(other, 1.0) < before / 1000
    assert math.isclose(outlook.ratio(other), 20.0)


def test_costs_from_a_slower_minute_and_a_later_run_are_put_on_the_first_scale(tmp_path):
    first = Yardstick(Cache(tmp_path), "a CPU")
    assert {first.scale(ms) for ms in [1.0] * 7 + [9.0]} == {1.0}  # a hiccup is no drift
    assert [first.scale(2.0) for _ in range(7)][-1] == 0.5
    assert Yardstick(Cache(tmp_path), "a CPU").scale(0.5) == 2.0
    assert Yardstick(Cache(tmp_path), "another").scale(0.5) == 1.0


def made_up_times(monkeypatch, in_place, raced):
    """Of a piece in its place, by whether the first level chose it, and likewise of a module."""
    leaders, profile, race = [], Racer.profile, Racer.race

    def profiled_(self, placements, point):
        leaders.append(next(iter(placements)))
        own = set(placements[leaders[0]])
        times = profile(self, placements, point)
        return [(piece, in_place(piece, piece in own)) for piece, _ in times]

    def raced_(self, placements, *others):
        outcomes = race(self, placements, *others)
        timed = {p: Outcome(times_ms=[raced(p in leaders)] * 5) for p in outcomes}
        return timed if leaders else outcomes

    monkeypatch.setattr(profiled, "_CLOSE", math.inf)
    monkeypatch.setattr(Racer, "profile", profiled_)
    monkeypatch.setattr(Racer, "race", raced_)
    return leaders


@pytest.mark.parametrize("confirmed", [True, False])
def test_a_runner_up_that_is_faster_in_place_must_also_win_a_race(monkeypatch, confirmed):
    leaders = made_up_times(
        monkeypatch,
        in_place=lambda piece, chosen: 2.0 if chosen else 1.0,
        raced=lambda first: 2.0 if first == confirmed else 1.0,
    )
    report = optimized(*convolutions(), backends="tvm-tiled", search="two-level").report
    first = [candidate.variant.name for candidate in leaders[0].candidates]
    assert ([group["variant"] for group in report["groups"]] != first) == confirmed
    assert report["search"]["generations"][-1]["gain"] == (2.0 if confirmed else 1.0)
    steps = [*report["groups"], *report["conversions"]]
    assert math.isclose(report["predicted_ms"], sum(step["cost_ms"] for step in steps))


@pytest.mark.skipif(collage.runtime.host.cores() < 2, reason="needs two cores")
def test_a_small_step_can_be_put_on_one_thread_and_replayed_so(monkeypatch):
    def in_place(piece, chosen):
        return 1.0 if getattr(getattr(piece, "variant", None), "one_thread", False) else 2.0

    monkeypatch.setattr(profiled, "_SMALL_MS", math.inf)
    made_up_times(monkeypatch, in_place, raced=lambda first: 2.0 if first else 1.0)
    settings = {"backends": "tvm-tiled", "threads": 2}
    module = optimized(*convolutions(), **settings, search="two-level")
    variants = [group["variant"] for group in module.report["groups"]]
    assert all(variant.endswith("one thread") for variant in variants), variants
    again = optimized(*convolutions(), **settings, placement=module.report)
    assert [group["variant"] for group in again.report["groups"]] == variants
    used = [set(each.contents.objects) for each in (module, again)]
    kernels = [code for code in module.contents.objects.values() if b"ParallelLaunch" not in code]
    assert used[0] == used[1]
    assert len(kernels) >= len(variants)


def dense(seed=0):
    weight = normal(512, 512, seed=seed)
    return parse("g (float[1,512] x) => (float[1,512] y) { y = MatMul(x, w) }", w=weight)


def test_the_same_request_again_comes_from_the_cache_and_any_other_does_not(tmp_path):
    def run(model, **settings):
        module = collage.optimize(model, **usual | settings)
        assert_same(module.run(inputs), expected(model, inputs))
        return module, results.NOTE in module.report["notes"]

    inputs = {"x": normal(1, 512)}
    usual = {"backends": "tvm", "search": "op", "cache_dir": tmp_path, "threads": 1}
    (first, recalled), (again, from_cache) = run(dense()), run(dense(), report=tmp_path / "r.json")
    assert (recalled, from_cache, again.report["measured"]) == (False, True, 0)
    assert again.report["groups"] == first.report["groups"]
    assert (tmp_path / "r.json").exists()
    assert (tmp_path / "costs-v1.sqlite").stat().st_size < 512 * 512 * 4  # it holds no weights
    again.save(tmp_path / "m.collage")
    assert_same(collage.load(tmp_path / "m.collage").run(inputs), first.run(inputs))
    for model, settings in [(dense(1), {}), (dense(), {"seed": 1}), (dense(), {"inputs": inputs})]:
        assert not run(model, **settings)[1]
    Cache(tmp_path).new_edition()
    assert not run(dense())[1]


def test_the_cache_tells_calls_apart_by_their_shapes_types_and_every_string():
    long = np.array(["a"] * 2000, object)
    calls = [np.zeros((1, 16), "f"), np.zeros((4, 4), "f"), np.zeros((4, 4), "i"), long]
    calls += [np.where(np.arange(2000) == 1000, "b", long), [np.zeros(2000)], [np.eye(2000)[1000]]]
    assert len({hash_of([call]) for call in calls}) == len(calls)


def test_a_result_from_the_cache_needs_no_compiler(tmp_path):
    onnx.save(dense(), tmp_path / "m.onnx")
    call = "collage.optimize('m.onnx', backends='tvm', search='op', cache_dir='c', race=False)"
    program = f"import collage, sys; {call}; print('tvm' in sys.modules)"
    said = [python("-c", program, cwd=tmp_path).stdout.strip() for _ in range(2)]
    assert said == ["True", "False"]


def test_a_dry_run_says_that_it_measured_nothing_and_how_long_a_real_one_takes(tmp_path):
    def listed(model, **settings):
        return collage.optimize(model, dry_run=True, cache_dir=tmp_path / "c", **settings)

    small, more = listed(small_network()[0]), listed(small_network()[0], search="evolution")
    assert 0 < small["estimated_seconds"] < more["estimated_seconds"]
    assert small["estimated_seconds"] < listed("workload:mobilenetv2")["estimated_seconds"]
    assert "all unmeasured" in terminal.listing(small)
    assert "would take about" in terminal.listing(small)
    assert not (tmp_path / "c").exists()


def test_a_dry_run_lists_tuned_groups_only_where_a_real_run_would_have_them(tmp_path):
    def tuned(**settings):
        listing = collage.optimize(dense(), dry_run=True, cache_dir=tmp_path, **settings)
        return [row for row in listing["candidates"] if row["backend"] == "tvm-tuned"]

    assert not tuned()
    assert not tuned(backends="tvm-tuned", tune_trials=0)
    assert tuned(tune_trials=8)
    assert tuned(backends="tvm-tuned")


def test_a_large_batch_is_measured_and_checked_on_a_few_of_its_rows():
    calls = [{"x": normal(16000, 512)}, {"x": normal(15000, 512)}]
    for last, rows in (("Relu(m)", 3815), ("Softmax<axis=0>(m)", 16000)):
        text = f"g (float[n,512] x) => (y) {{ m = MatMul(x, w)  y = {last} }}"
        job = prepare(parse(text, w=normal(512, 512)), Options.parse(inputs=calls, threads=1))
        assert len(job.points[0]["x"]) == pytest.approx(rows, rel=0.01)
        assert [len(call["x"]) for call in job.sent] == [16000, 15000]
