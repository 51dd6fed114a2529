"""Placing precision within an error budget."""

import itertools
import json

import numpy as np
import onnx
import pytest
from models import assert_same, expected, failures, normal, parse
from rounding_backend import Rounding, branches, calls, formats, within

import collage
from collage.backends.tiled import Tiled
from collage.optimizer.accuracy import metrics
from collage.optimizer.measure.layer_errors import LayerErrors
from collage.optimizer.measure.model_errors import ModelErrors
from collage.optimizer.placement.search.problem import Option, Problem
from collage.optimizer.placement.search.tradeoff import Tradeoff
from collage.optimizer.report import terminal
from collage.tools import cli


def error_on(module, model, unseen):
    pairs = [(module.run(call)["y"], expected(model, call)["y"]) for call in unseen]
    return np.mean([np.linalg.norm(got - want) / np.linalg.norm(want) for got, want in pairs])


@pytest.fixture(scope="module")
def module():
    return within(0.009)


def test_each_layer_gets_the_format_that_its_own_error_allows(module):
    found = formats(module)
    assert (found["faint"], found["middling"]) == ("int4", "int8")
    assert sorted([found["loud"], found["y"]]) == ["int16", "int8"]
    assert 0.004 < error_on(module, branches(), calls(first=50)) <= 0.009
    assert not failures(module)


def test_the_report_and_the_summary_show_the_choice(module):
    budget = module.report["budget"]
    assert (budget["max_error"], budget["calls"], budget["held_out"]) == (0.009, 12, 4)
    assert budget["error"] == pytest.approx(error_on(module, branches(), calls()), rel=0.1)
    errors, times = zip(*((point["error"], point["ms"]) for point in budget["curve"]), strict=True)
    assert errors[0] == 0 and errors[-1] > 0.1 and list(errors) == sorted(errors)
    assert list(times) == sorted(times, reverse=True)
    assert [point["measured"] for point in budget["curve"] if point["chosen"]] == [True]
    parts = [group["error"] for group in module.report["groups"] if "rounding" in group]
    assert np.linalg.norm(parts) == pytest.approx(budget["error"], rel=0.15)
    summary = terminal.summary(module.report)
    assert "(0.009 allowed)" in summary and "int4: " in summary and "Other budgets" in summary


def test_a_budget_read_off_the_curve_gives_that_point(module):
    fastest = module.report["budget"]["curve"][-1]
    assert set(formats(within(1.1 * fastest["least_budget"])).values()) == {"int4"}


def test_another_budget_measures_no_layer_again_and_the_same_one_nothing(module, monkeypatch):
    monkeypatch.delattr(LayerErrors, "_on_call")
    looser = within(0.05)
    assert looser.report["measured"] == 0 and formats(looser)["middling"] == "int4"
    monkeypatch.delattr(ModelErrors, "_measure")
    assert formats(within(0.009)) == formats(module)


def test_errors_are_not_taken_from_other_weights(module):
    model = branches()
    (scale,) = (tensor for tensor in model.graph.initializer if tensor.name == "c")
    scale.raw_data = (normal(64, 64) * 100).tobytes()
    assert formats(within(0.009, model))["faint"] != "int4"


def test_precision_is_the_narrowest_allowed():
    assert set(formats(within(0.5, precision="int8")).values()) == {"int8"}


@pytest.mark.parametrize(
    ("options", "why"),
    [
        ({"max_error": 1e-12}, "nothing narrow fits"),
        ({"max_error": 0.5, "precision": "fp32"}, "no backend here offers"),
    ],
)
def test_with_nothing_narrow_it_ships_fp32_and_says_so(options, why):
    module, (call,) = within(**options), calls(1)
    assert set(formats(module).values()) == {"fp32"}
    assert why in terminal.summary(module.report)
    assert_same(module.run(call), expected(branches(), call))


def test_with_no_budget_nothing_is_narrow():
    module = within(None)
    assert set(formats(module).values()) == {"fp32"} and "budget" not in module.report


def test_a_metric_takes_the_place_of_the_usual_error():
    def worst(outputs, reference):
        return 1000 * np.abs(outputs["y"] - reference["y"]).max()

    module, model = within(3.0, metric=worst), branches()
    found = np.mean([worst(module.run(call), expected(model, call)) for call in calls(first=50)])
    assert 0.1 < found <= 3.0 and formats(module)["faint"] == "int4"


SCORES = np.array([[4.0, 3, 2, 1], [1, 0, 0, 0]])


@pytest.mark.parametrize(
    ("name", "got", "want", "error"),
    [
        ("cosine", 3 * SCORES, SCORES, 0),
        ("cosine", [[0.0, 1], [0, 0], [1, 1]], [[1.0, 0], [1, 0], [1, 1]], 2 / 3),
        ("top1", SCORES[:, [1, 0, 2, 3]] * [[1], [0]] + [[0], [1]], SCORES, 0.5),
        ("top1", [[2.0], [1]], [[1.0], [1]], 0.5**0.5),
        ("ranking", SCORES[:1, [0, 2, 1, 3]].T, SCORES[:1].T, 1 / 6),
        ("ranking", SCORES**3 - 5, SCORES, 0),
        ("ranking", [np.nan, 1], [2.0, 1], np.inf),
    ],
)
def test_a_named_metric(name, got, want, error):
    found = metrics.function(name)({"y": np.array(got)}, {"y": np.array(want)})
    assert found == pytest.approx(error, abs=1e-12)


def test_a_named_metric_is_what_the_budget_limits():
    module, model, cosine = within(1e-3, metric="cosine"), branches(), metrics.function("cosine")
    unseen = calls(first=50)
    assert np.mean([cosine(module.run(call), expected(model, call)) for call in unseen]) <= 1e-3
    assert error_on(module, model, unseen) > 2e-3
    assert "by cosine on 4 held-out calls" in terminal.summary(module.report)


def test_a_metric_that_jumps_is_searched_with_no_error_allowed():
    def spoilt(outputs, reference):
        return np.abs(outputs["y"] - reference["y"]).max() > 0.1

    found = formats(within(0, metric=spoilt))
    assert (found["faint"], found["y"]) == ("int4", "int8")


def test_held_out_calls_take_no_part_until_the_end_and_can_overrule():
    model, seen = branches(), []
    answers = [expected(model, call)["y"] for call in calls()]

    def noting(outputs, reference):
        seen.append(int(np.argmin([np.abs(reference["y"] - each).max() for each in answers])))
        return np.linalg.norm(outputs["y"] - reference["y"]) / np.linalg.norm(reference["y"])

    assert formats(within(0.5, metric=noting))["loud"] == "int4"
    held_out = set(seen[-4:])
    assert len(held_out) == 4 and held_out.isdisjoint(seen[:13]) and len(set(seen)) == 16

    def harsher(outputs, reference):
        return noting(outputs, reference) * (20 if seen[-1] in held_out else 1)

    module = within(0.5, metric=harsher)
    assert formats(module)["loud"] == "int8" and module.report["budget"]["error"] <= 0.5


def test_a_kernel_that_is_not_its_own_emulation_is_rejected_whatever_the_budget():
    class Off(Rounding):
        name, off = "off", 1.02

    module = within(0.5, backend=Off(), precision="int8")
    assert {group["precision"] for group in module.report["groups"]} == {"fp32"}
    assert all("wrong values" in row["reason"] for row in failures(module)) and failures(module)


def test_with_no_emulation_errors_come_from_the_kernel_itself(module, tmp_path):
    class Opaque(Rounding):
        emulates = False

    assert formats(within(0.009, backend=Opaque(), cache_dir=tmp_path)) == formats(module)


def test_narrow_weights_make_the_file_smaller_and_other_sizes_still_run(tmp_path):
    """With no input of floats it needs no guard, and so no float32 for a plain path."""
    model = branches("N", 256)
    model.graph.input[0].type.tensor_type.elem_type = onnx.TensorProto.INT8
    for node in model.graph.node[:3]:
        node.input[0] = "wide"
    model.graph.node.insert(0, onnx.helper.make_node("Cast", ["x"], ["wide"], to=1))
    data, other = (
        [{"x": call["x"].astype("i1")} for call in each]
        for each in (calls(width=256), calls(2, rows=3, width=256))
    )
    for name, budget in (("wide", None), ("narrow", 0.2)):
        options = {"input_shapes": {"x": data[0]["x"].shape}, "precision": budget and "int8"}
        within(budget, model, inputs=data, **options).save(tmp_path / name)
    saved = (tmp_path / "wide").stat().st_size - (tmp_path / "narrow").stat().st_size
    assert saved > 0.7 * 4 * 256 * 256 * 4
    with pytest.warns(UserWarning, match="original graph"):
        error = error_on(collage.load(tmp_path / "narrow"), model, other)
    assert 1e-4 < error < 0.03


def test_a_narrow_placement_is_replayed_only_within_a_budget(module):
    assert formats(within(0.009, placement=module.report)) == formats(module)
    with pytest.raises(collage.OptionError, match="needs a budget"):
        within(None, placement=module.report)
    with pytest.raises(collage.OptionError, match=r"over --max-error 0\.001"):
        within(0.001, placement=module.report)


@pytest.mark.parametrize(
    ("options", "fix"),
    [
        ({"inputs": None}, "made-up data.*numpy.savez"),
        ({"inputs": calls(15)}, "16 or more different real calls, and --inputs has 15"),
        ({"inputs": calls(2) * 10}, "only 2 differ"),
        ({"max_error": -1}, "--max-error must be a number of 0 or more"),
        ({"max_error": None, "precision": "int8"}, "--max-error 0.05"),
        ({"max_error": None, "metric": np.subtract}, "--metric needs a limit"),
        ({"precision": "fp16"}, "cannot place fp16"),
        ({"metric": "psnr"}, "must be one of l2"),
        ({"metric": lambda outputs, reference: 1.0}, "0 for equal answers"),
        ({"metric": lambda outputs, reference: outputs["z"]}, "metric= failed: KeyError"),
        ({"precision": "tf32"}, "cannot place tf32"),
    ],
)
def test_what_a_budget_cannot_go_with_is_refused_with_the_fix(options, fix):
    with pytest.raises(collage.OptionError, match=fix):
        within(**{"max_error": 0.05} | options)


def test_the_command_takes_a_folder_and_a_settings_file(tmp_path, capsys):
    (tmp_path / "calls").mkdir()
    for number, call in enumerate(calls()):
        np.savez(tmp_path / "calls" / f"{number}.npz", **call)
    (tmp_path / "m.onnx").write_bytes(branches("N").SerializeToString())
    (tmp_path / "c.yaml").write_text("max_error: 0.5\ninputs: calls\nbackends: onnxruntime\n")
    words = ["optimize", tmp_path / "m.onnx", "--config", tmp_path / "c.yaml", "-o", tmp_path]
    for more, budget in (([], 0.5), (["--max-error", 0.25], 0.25)):
        flags = [*words, *more, "--search", "op", "--report", tmp_path / "r.json"]
        assert cli.main(list(map(str, flags))) == 0
        assert json.loads((tmp_path / "r.json").read_text())["budget"]["max_error"] == budget
        assert "stays in fp32" in capsys.readouterr().out


def test_outputs_that_are_no_floats_count_too():
    text = """g (float[64,64] x) => (int64[64] label) {
        y = MatMul(x, w)  label = ArgMax<axis=1, keepdims=0>(y) }"""
    model, data = parse(text, w=normal(64, 64)), calls(rows=64)
    assert formats(within(0.03, model, inputs=data)) == {"y": "int16"}


@pytest.mark.slow
def test_the_real_kernels_keep_to_a_budget_over_a_range_and_through_refinement():
    text = """g (float[N,256] x) => (float[N,256] y) {
        h = MatMul(x, a)  r = Relu(h)  y = MatMul(r, b) }"""
    model = parse(text, a=normal(256, 512) / 16, b=normal(512, 256) / 16)
    data = [{"x": normal(rows, 256, seed=rows)} for rows in range(8, 136, 4)]

    class Eager(Tiled):
        def cost(self, match, variant, measured_ms):
            return measured_ms / 100 if variant.narrow else measured_ms

    for search in ("op", "two-level"):
        module = within(0.02, model, Eager(), inputs=data[::2], search=search, time_budget=2)
        assert error_on(module, model, data[1::2]) <= 0.02 and not failures(module)
        assert module.stats["fallback_calls"] == 0
        assert search != "op" or module.report["budget"]["error"] > 1e-5


@pytest.mark.parametrize("seed", range(5))
def test_the_tradeoff_is_within_its_limit_and_near_the_optimum(seed):
    rng = np.random.default_rng(seed)
    costs = np.sort(rng.uniform(1, 2, (7, 3)))[:, ::-1]
    errors = np.sort(rng.uniform(0, 1, (7, 3))) * [0, 1, 1]
    options = [Option((node,), cost) for node in range(7) for cost in costs[node]]
    tradeoff = Tradeoff(Problem(7, options), errors.ravel().tolist())
    every = np.array(list(itertools.product(range(3), repeat=7)))
    times, sums = costs[range(7), every].sum(1), np.linalg.norm(errors[range(7), every], axis=1)
    for limit in (0.0, 0.3, 0.8, 1.4, 9.0):
        point = tradeoff.within(limit)
        assert point.error <= limit and point.cost <= 1.02 * times[sums <= limit].min()
