"""Ctrl-C and SIGTERM end the search, and the best checked module is still written."""

import json
import signal
import subprocess
import sys

import onnx
import pytest
from models import assert_same, expected, normal, optimized, parse, python

import collage
from collage.optimizer import pipeline
from collage.optimizer.measure.measurer import Measurer
from collage.optimizer.placement.race import Racer
from collage.optimizer.placement.search.evolution import Evolution

MODEL = parse(
    "g (float[n,8] x) => (float[n,8] y) { s = Softmax(x) y = MatMul(s, w) }", w=normal(8, 8)
)
RANGED = {"backends": "tvm", "dims": {"n": "1..64"}, "threads": 1, "search": "two-level"}


@pytest.fixture(autouse=True)
def as_in_a_terminal():
    """A background job ignores Ctrl-C, and a library that an earlier test used may handle it."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def signalling(function, seen, when=lambda *given: True):
    def signal_first(*given, **named):
        if when(*given):
            seen.append(function.__name__)
            signal.raise_signal(signal.SIGINT)
        return function(*given, **named)

    return signal_first


@pytest.mark.parametrize(
    ("search", "owner", "step"),
    [("two-level", Racer, "profile"), ("evolution", Evolution, "_breed")],
)
def test_one_ctrl_c_ends_the_search_at_every_size_and_a_second_loses_nothing(
    monkeypatch, search, owner, step
):
    seen = []
    monkeypatch.setattr(owner, step, signalling(getattr(owner, step), seen))
    monkeypatch.setattr(pipeline, "verify", signalling(pipeline.verify, seen))
    module = optimized(MODEL, {"x": normal(64, 8)}, **RANGED | {"search": search})
    assert seen == [step, "verify"]
    assert module.report["search"]["stopped"] == "it was interrupted"
    assert module.stats["fallback_calls"] == 0
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_ctrl_c_while_a_later_size_is_measured_keeps_the_sizes_that_are_done(monkeypatch):
    measure = signalling(Measurer.measure, [], lambda self, pieces: self.point == 1)
    monkeypatch.setattr(Measurer, "measure", measure)
    report = optimized(MODEL, {"x": normal(3, 8)}, **RANGED).report
    assert (len(report["points"]), report["search"]["stopped"]) == (1, "it was interrupted")


def test_ctrl_c_before_there_is_any_placement_stops_the_run(monkeypatch):
    monkeypatch.setattr(Measurer, "measure", signalling(Measurer.measure, []))
    with pytest.raises(KeyboardInterrupt):
        collage.optimize(MODEL, **RANGED)


@pytest.mark.slow
def test_sigterm_to_the_whole_group_still_writes_the_module(tmp_path):
    """As `timeout` sends it: to the command and to all that it has started, and more than once."""
    script = """
import os, signal, sys
from collage.tools import cli
from collage.optimizer import pipeline
from collage.optimizer.placement.race import Racer
def terminated(function):
    return lambda *given: os.killpg(0, signal.SIGTERM) or function(*given)
Racer.profile, pipeline.verify = terminated(Racer.profile), terminated(pipeline.verify)
sys.exit(cli.main())
"""
    onnx.save(MODEL, tmp_path / "m.onnx")
    flags = ["--backends", "tvm", "--dim", "n=1..64", "--threads", "1", "--report", "r.json"]
    command = [sys.executable, "-c", script, "optimize", "m.onnx", "--search", "two-level", *flags]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, start_new_session=True)
    assert done.returncode == 0, done.stderr
    report = json.loads((tmp_path / "r.json").read_text())
    assert report["search"]["stopped"] == "it was interrupted"
    data = {"x": normal(5, 8)}
    assert_same(collage.load(tmp_path / "m.collage").run(data), expected(MODEL, data))


def test_ctrl_c_works_after_modules_on_openvino_are_dropped_in_any_order(tmp_path):
    pytest.importorskip("openvino")
    collage.optimize(MODEL, backends="openvino", dims={"n": 3}).save(tmp_path / "m.collage")
    script = """
import collage, gc, signal
signal.signal(signal.SIGINT, lambda *_: print("handled"))
modules = [collage.load("m.collage") for _ in range(3)]
while modules:
    del modules[0]
    gc.collect()
signal.raise_signal(signal.SIGINT)
"""
    assert python("-c", script, cwd=tmp_path).stdout == "handled\n"
