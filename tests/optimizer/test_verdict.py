"""The first line says truly how the module compares with the engines called directly."""

import json
import time

import numpy as np
import onnx
import pytest
from models import normal, optimized, parse, python, small_network

import collage
from collage.cache import Cost
from collage.optimizer.measure.measurer import Measurer
from collage.optimizer.report import terminal, verdict
from collage.tools.cli import main

pytest.importorskip("openvino")
ENGINES = {"onnxruntime", "openvino"}

pytestmark = pytest.mark.shipped_defaults


class Sleeper(collage.Backend):
    """Right, and far slower than any engine."""

    name, targets, symbolic = "sleeper", ("cpu",), True
    rules = (collage.FusionRule("one", lambda group: True, lambda group: len(group.nodes) == 1),)

    def lower(self, match, variant, target):
        return collage.PythonKernel(match.group.inputs, slow_relu)


def slow_relu(x, out):
    time.sleep(0.003)
    np.maximum(x, 0, out=out)


def test_the_summary_begins_with_one_race_of_the_module_and_every_engine(tmp_path):
    onnx.save(small_network()[0], tmp_path / "m.onnx")
    flags = ["--backends", "tvm-tiled", "--threads", "1", "--search", "op", "--report", "r.json"]
    done = python("-m", "collage", "optimize", "m.onnx", *flags, cwd=tmp_path)
    found = json.loads((tmp_path / "r.json").read_text())["speedup"]
    assert found["engines"].keys() == ENGINES
    assert found["over"] == min(ENGINES, key=found["engines"].get)
    assert 0 < found["low"] <= found["median"] <= found["high"]
    first = done.stdout.splitlines()[0]
    assert all(f"{found[key]:.2f}" in first for key in ("median", "low", "high"))
    assert verdict.ENGINES[found["over"]] in first
    for ms in (found["ms"], *found["engines"].values()):
        assert terminal.ms(ms) in done.stdout
    assert collage.load(tmp_path / "m.collage").report["speedup"] == found


def test_a_loss_is_called_one_and_names_the_engine_that_was_left_out():
    model = parse("g (float[4] x) => (float[4] y) { y = Relu(x) }")
    report = optimized(model, {"x": normal(4)}, backends=[Sleeper()]).report
    assert report["speedup"]["high"] < 1
    engine = report["speedup"]["over"]
    assert terminal.summary(report).startswith(f"Slower than {verdict.ENGINES[engine]}: ")
    assert f"Adding {engine} to --backends" in verdict.line(report)


def test_a_required_speedup_that_is_missed_leaves_the_old_module(tmp_path, capsys):
    onnx.save(parse("g (float[4] x) => (float[4] y) { y = Relu(x) }"), model := tmp_path / "m.onnx")
    (old := tmp_path / "m.collage").write_text("precious")
    words = ["optimize", str(model), "-o", str(old), "--backends", "tvm", "--search", "op"]
    assert main([*words, "--require-speedup", "1", "--no-race"]) == 2
    assert main([*words, "--require-speedup", "1000"]) == 3
    out, err = capsys.readouterr()
    assert "Latency" in out and "does not meet --require-speedup 1000" in err
    assert old.read_text() == "precious"
    assert main([*words, "--require-speedup", "0.001"]) == 0
    assert collage.load(old).report["speedup"]["median"] >= 0.001


def test_an_engine_that_wins_against_its_costs_gets_the_model(monkeypatch):
    def overpriced(self, piece):
        cost = measured(self, piece)
        is_engine = isinstance(getattr(piece, "backend", None), collage.Engine)
        return Cost(1e4) if is_engine and cost.ms else cost

    measured = Measurer.cost
    monkeypatch.setattr(Measurer, "cost", overpriced)
    model = parse("g (float[4] x) => (float[4] y) { y = Relu(x) }")
    backends = [Sleeper(), *ENGINES]
    unraced = optimized(model, {"x": normal(4)}, backends=backends, race=False).report
    assert unraced["groups"][0]["backend"] == "sleeper"
    report = optimized(model, {"x": normal(4)}, backends=backends).report
    assert report["groups"][0]["backend"] in ENGINES


def test_each_measured_size_has_its_own_race():
    model = parse("g (float[n,8] x) => (float[n,8] y) { y = MatMul(x, w) }", w=normal(8, 8))
    report = collage.optimize(model, dims={"n": "1..64"}, backends="tvm-tiled", search="op").report
    races = [point["speedup"] for point in report["points"]]
    assert len(set(map(json.dumps, races))) == len(races) > 1
    assert report["speedup"] == races[0]
    assert f"at n={report['points'][0]['sizes']['n']}; " in verdict.line(report)


def test_the_verdict_is_on_the_calls_in_their_proportions_and_names_a_part_that_loses():
    text = """g (float[n] x, bool c) => (float[n] y) {
        y = If(c) <then_branch = t () => (float[n] a) { a = Relu(x) },
                   else_branch = e () => (float[n] b) { b = Relu(x) }> }"""
    sent = [(4, True)] * 5 + [(400, True)] * 2 + [(4, False)]
    calls = [{"x": normal(size), "c": np.array(c)} for size, c in sent]
    report = collage.optimize(parse(text), inputs=calls, backends=[Sleeper()]).report
    found, parts = report["speedup"], report["speedup"]["parts"]
    assert [part["calls"] for part in parts] == [5, 2, 1] and found["calls"] == 8
    assert found["ms"] == pytest.approx(sum(part["ms"] * part["calls"] / 8 for part in parts))
    assert "on your 8 calls, a loss with c=true, x of 4, a loss" in verdict.line(report)
    assert "25% with c=true, x of 400: " in terminal.summary(report)


def test_engines_are_given_the_inputs_that_are_fixed_or_choose_a_branch():
    text = """g (float[4] x, bool c, float k) => (float[4] y) {
        s = Mul(x, k)
        y = If(c) <then_branch = t () => (float[4] a) { a = Relu(s) },
                   else_branch = e () => (float[4] b) { b = Neg(s) }> }"""
    report = collage.optimize(parse(text), fix={"k": 2.0}, backends="tvm", search="op").report
    assert "onnxruntime" in report["speedup"]["engines"]


def test_an_engine_that_cannot_run_the_model_is_left_out_with_the_reason():
    model = parse("g (float[2,3,3] x) => (float[2] y) { y = Det(x) }")
    report = optimized(model, {"x": normal(2, 3, 3)}, backends="onnxruntime").report
    assert report["speedup"]["over"] == "onnxruntime"
    assert "cannot run the model" in report["speedup"]["left_out"]["openvino"]
    assert "OpenVINO: it cannot run the model" in terminal.summary(report)


def test_with_no_race_the_first_line_claims_nothing():
    report = optimized(*small_network(), backends="tvm", race=False).report
    assert report["speedup"] is None
    assert terminal.summary(report).startswith("Not raced against an engine: --no-race was given")


@pytest.mark.parametrize(
    ("theirs", "begins", "advises"),
    [
        ([2.0, 2.2, 2.1], "2.10 times as fast as OpenVINO (2.05 to 2.15).", False),
        ([1.01, 1.02, 1.015], "A tie with OpenVINO", True),
        ([0.7, 1.2, 1.4], "A tie with OpenVINO", True),
        ([0.8, 0.9, 0.85], "Slower than OpenVINO: 0.85 times", True),
    ],
)
def test_a_lead_that_is_small_or_unsteady_is_a_tie(theirs, begins, advises):
    times = {verdict.MODULE: [1.0] * 3, "onnxruntime": [3.0] * 3, "openvino": theirs}
    environment = {"target": "cpu", "precision": "fp32", "versions": dict.fromkeys(ENGINES)}
    line = verdict.line({"speedup": verdict.speedup(times), "environment": environment})
    assert line.startswith(begins)
    assert ("--max-error" in line) == advises


@pytest.mark.parametrize(
    ("precision", "budgets", "advice"),
    [
        ("fp32", [], " --precision fp16 could help."),
        ("fp16", [], ""),
        ("fp32", [0.0, 0.01, 0.2], " A larger --max-error could help."),
        ("fp32", [0.0, 0.01], ""),
    ],
)
def test_a_tie_advises_only_what_has_not_been_tried(precision, budgets, advice):
    report = {
        "speedup": verdict.speedup({verdict.MODULE: [1.0], "tensorrt": [1.0]}),
        "environment": {"target": "cuda", "precision": precision, "versions": {"tensorrt": ""}},
    }
    if curve := [{"least_budget": least, "chosen": least == 0.01} for least in budgets]:
        report["budget"] = {"max_error": 0.05, "curve": curve}
    assert verdict.line(report).endswith(f"(1.00 to 1.00).{advice}")


def test_an_engine_that_left_the_race_before_the_machine_slowed_is_not_the_fastest():
    times = {"onnxruntime": [3.0] * 3, "openvino": [2.0] * 3 + [4.0] * 4}
    found = verdict.speedup(times | {verdict.MODULE: [1.0] * 3 + [2.0] * 4})
    assert (found["over"], found["median"]) == ("openvino", 2.0)
    assert found["engines"] == {"onnxruntime": 3 * found["ms"], "openvino": 2 * found["ms"]}
