import dataclasses
import functools
import itertools
import json
import time
from types import SimpleNamespace

import awkward_module
import numpy as np
import pytest
from awkward_module import INPUTS, NAMES
from models import assert_same, optimized, parse

from collage.runtime import externals
from collage.runtime.format import archive
from collage.tools.cli import main


@pytest.fixture
def module(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    awkward_module.module().save("m.collage")
    np.savez("x.npz", **INPUTS)
    return awkward_module.module()


@pytest.fixture
def run(capsys):
    def run(flags):
        return main(f"benchmark m.collage --rounds 1 {flags}".split()), *capsys.readouterr()

    return run


def test_the_profile_has_every_group_and_conversion_in_order(module, run):
    assert "profile" not in json.loads(run("--inputs x.npz --json")[1])
    profile = json.loads(run("--inputs x.npz --profile --json")[1])["profile"]
    steps, report = profile["steps"], module.report
    groups = [step for step in steps if step["kind"] == "group"]
    assert [(g["id"], g["nodes"], g["predicted_ms"]) for g in groups] == [
        (g["id"], g["nodes"], g["cost_ms"]) for g in report["groups"]
    ]
    labels = [step.get("value") or step["nodes"][0] for step in steps]
    assert labels.index("relu") == labels.index(NAMES["sine"]) - 1
    assert len(steps) == len(groups) + len(report["conversions"])
    by_label = dict(zip(labels, steps, strict=True))
    assert (by_label[NAMES["flat"]]["calls"], by_label[NAMES["flat"]]["ms"]) == (0, 0)  # a view
    assert by_label[NAMES["y"]]["calls"] == 2  # its index is checked first
    assert profile["ms"] == pytest.approx(sum(step["ms"] for step in steps))


def test_time_goes_to_the_group_that_spent_it_and_the_clock_costs_nothing(module, run, monkeypatch):
    """On a made-up clock: reading it takes 1 ms, the engine 40 ms, and all else no time."""
    now, seen, load = [0.0], [], externals.load

    def clock():
        now[0] += 0.001
        return now[0]

    def slow_load(*arguments):
        engine = load(*arguments)

        def slow(call, source, result):
            now[0] += 0.04
            call(source, result)
            seen.append({"sine": result.copy()})
            source[...] = np.nan  # so the steps before it must run again

        return SimpleNamespace(bind=lambda context: functools.partial(slow, engine.bind(context)))

    monkeypatch.setattr(time, "perf_counter", clock)
    monkeypatch.setattr(externals, "load", slow_load)
    profile = json.loads(run("--inputs x.npz --profile --json")[1])["profile"]
    wanted = [40 * (step.get("backend") == "onnxruntime") for step in profile["steps"]]
    assert [step["ms"] for step in profile["steps"]] == pytest.approx(wanted, abs=1e-6)
    assert (sum(wanted), profile["overhead_ms"]) == (40, pytest.approx(1))
    assert np.isfinite(seen[0]["sine"]).all()
    assert_same(seen[-1], seen[0])  # a profiled run, and a plain one


def test_the_trace_holds_whole_runs_of_steps_that_do_not_overlap(module, run, tmp_path):
    code, out, _ = run("--inputs x.npz --trace t.json")
    assert code == 0
    for part in ("measured", "predicted", "channels_last to plain", NAMES["sine"], "t.json"):
        assert part in out
    events = json.loads((tmp_path / "t.json").read_text())["traceEvents"]
    spans = [event for event in events if event["ph"] == "X"]
    runs, steps = ([e for e in spans if (e["cat"] == "run") == wanted] for wanted in (True, False))
    assert len(runs) >= 5
    assert len(steps) == len(runs) * len(module.report["groups"] + module.report["conversions"])
    assert {e["cat"] for e in steps} == {"tvm", "tvm-tiled", "onnxruntime", "conversion"}
    assert {name for e in steps for name in e["args"].get("nodes", ())} == set(NAMES.values())
    for track in (runs, steps):
        for first, second in itertools.pairwise(track):
            assert first["ts"] + first["dur"] == pytest.approx(second["ts"])
    assert sum(e["dur"] for e in runs) == pytest.approx(sum(e["dur"] for e in steps))


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--trace no/t.json", "no folder"),
        ("--trace m.collage", "would overwrite"),
        ("--trace old --inputs absent.npz", "No such file"),
    ],
)
def test_a_trace_that_cannot_be_made_loses_nothing(module, run, tmp_path, flags, cause):
    (tmp_path / "old").write_text("precious")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    code, out, err = run(flags)
    assert (code, out, cause in err) == (2, "", True)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_a_report_that_does_not_fit_the_program_is_refused(module, run, tmp_path):
    report = module.report | {"conversions": []}
    archive.write(dataclasses.replace(module.contents, report=report), tmp_path / "m.collage")
    code, _, err = run("--inputs x.npz --profile")
    assert (code, "Optimize the model again" in err) == (2, True)


def test_a_module_that_makes_no_call_has_a_profile_too(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = parse("g (float[2,3,1] x) => (float[2,3] y) { y = Flatten(x) }")
    data = {"x": np.ones((2, 3, 1), np.float32)}
    optimized(model, data, backends=["tvm"], threads=1).save("m.collage")
    code, out, _ = run("--trace t.json")
    assert (code, "0 ms in all" in out) == (0, True)


def test_values_of_unknown_shape_pass_through_the_report_and_a_profile(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = """g (float[6] x) => (int64[1,n] y) {
        leak = LeakyRelu<alpha=0.25>(x)  y = NonZero(leak) }"""
    data, pin = {"x": np.arange(6, dtype=np.float32)}, {"leak": "tvm"}
    module = optimized(parse(text), data, backends=["onnxruntime"], pin=pin, inputs=data, threads=1)
    graph = module.report["graph"]
    assert graph["nodes"][0]["attributes"] == {"alpha": "0.25"}
    assert [type(size) for size in graph["values"]["y"]["shape"]] == [int, str]
    module.save("m.collage")
    steps = json.loads(run("--profile --json")[1])["profile"]["steps"]
    assert [(step["backend"], step["calls"]) for step in steps] == [("tvm", 1), ("onnxruntime", 1)]
