"""Backends that misbehave cost only their own candidates."""

import numpy as np
import psutil
import pytest
from flaky import Flaky, FragileEngine, relu
from models import failures, optimized, placed, small_network

import collage
from collage.optimizer.lower import build
from collage.optimizer.measure import isolation

REASONS = {
    "wrong": "wrong values",
    "crashes": "Segmentation fault",
    "hangs": "hung",
    "is killed": "lack of memory",
    "wants a petabyte": "would have over",
    "unbuildable": "no such instruction",
    "crashes the compiler": "failed to build: crashed: Aborted",
    "hangs the compiler": "failed to build: hung",
}

pytestmark = pytest.mark.own_workers


@pytest.mark.slow
def test_each_fault_is_a_recorded_rejection_and_a_right_rival_still_wins(monkeypatch):
    monkeypatch.setattr(isolation, "TIMEOUT_SECONDS", 8.0)
    monkeypatch.setattr(build, "COMPILE_SECONDS", 8.0)
    others = set(psutil.Process().children())
    module = optimized(*relu(), backends=[Flaky(*REASONS, "right")])
    reasons = {row["variant"]: row["reason"] for row in failures(module)}
    assert reasons.keys() == REASONS.keys()
    for variant, reason in REASONS.items():
        assert reason in reasons[variant]
    assert [group["variant"] for group in module.report["groups"]] == ["right"]
    assert set(psutil.Process().children()) <= others


def test_what_the_machine_may_have_caused_is_tried_again(tmp_path):
    backend = Flaky("wrong", "unbuildable", "right", "is killed", "crashes the compiler")
    reports = [optimized(*relu(), backends=[backend], cache_dir=tmp_path).report for _ in range(2)]
    # The right one drops a NaN, so it is timed again behind a guard, and so is its plain path.
    assert [report["measured"] for report in reports] == [5 + 2, 2]


def test_a_backend_that_raises_or_crashes_while_matching_loses_only_those_nodes():
    module = optimized(*small_network(), backends=[Flaky(), FragileEngine()])
    assert placed(module)["sine"] == "tvm"
    assert module.report["supports"]["conv"] == ["fragile", "tvm"]
    reasons = {(row["backend"], *row["nodes"]): row["reason"] for row in module.report["rejected"]}
    assert "Segmentation fault" in reasons["fragile", "sine"]
    assert "KeyError" in reasons["flaky", "relu"]


def test_untuned_tvm_takes_over_from_a_backend_that_is_wrong():
    module = optimized(*relu(), backends=[Flaky("wrong")])
    assert placed(module) == {"y": "tvm"}
    assert module.report["supports"]["y"] == ["tvm"]


def test_a_group_that_is_wrong_only_on_other_inputs_is_caught_by_the_final_check():
    model, usual = relu()
    odd = {"x": np.full_like(usual["x"], 7.25)}
    options = {"backends": [Flaky("wrong on one value")], "inputs": [usual, odd]}
    module = optimized(model, odd, **options)
    assert placed(module) == {"y": "tvm"}
    assert "in the final check" in failures(module)[0]["reason"]


def test_a_rejection_for_wrong_values_does_not_outlive_its_data(tmp_path):
    model, usual = relu()
    options = {"backends": [Flaky("wrong on one value")], "cache_dir": tmp_path}
    odd = {"x": np.full_like(usual["x"], 7.25)}
    assert placed(optimized(model, odd, inputs=odd, **options)) == {"y": "tvm"}
    assert placed(optimized(model, usual, inputs=usual, **options)) == {"y": "flaky"}


def test_no_module_is_made_where_every_way_is_wrong():
    with pytest.raises(collage.ModelError, match=r"'y' \(Relu\) is pinned to flaky.*wrong values"):
        collage.optimize(relu()[0], backends=[Flaky("wrong")], pin={"y": "flaky"})
