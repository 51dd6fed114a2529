"""The tvm-tuned backend really tunes, on models small enough to take seconds."""

import contextlib
import os
import re
import sqlite3
import subprocess
import sys
import time

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper

import collage
from collage.backends import registry
from collage.backends.tuned import tuner, workload
from collage.backends.tuned.records import Ledger
from collage.cache import Cost
from collage.optimizer.measure.for_backends import BackendMeasurer


def build(nodes, inputs, outputs, weights, seed=0):
    """Each node is (operator, inputs, output, attributes), and is named after its output."""
    random = np.random.default_rng(seed)

    def values(shapes):
        return [
            helper.make_tensor_value_info(n, onnx.TensorProto.FLOAT, s) for n, s in shapes.items()
        ]

    graph = helper.make_graph(
        [helper.make_node(op, reads, [name], name, **more) for op, reads, name, more in nodes],
        "model",
        values(inputs),
        values(outputs),
        [
            numpy_helper.from_array(random.standard_normal(shape, np.float32), name)
            for name, shape in weights.items()
        ],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)


def product(seed=0):
    nodes = [("MatMul", ["x", "w"], "y", {})]
    return build(nodes, {"x": [16, 48]}, {"y": [16, 32]}, {"w": (48, 32)}, seed)


def spent(log):
    """The first and last trial of each group that a run tuned, by its first node."""
    lines = re.findall(r"Tuning \w+ at '(\w+)': trials (\d+)-(\d+)", log)
    return {node: (int(first), int(last)) for node, first, last in lines}


def traces(module):
    """The tuned schedules that were measured for the placement, whether or not they won."""
    rows = [row for group in module.report["groups"] for row in (group, *group["alternatives"])]
    return {row["variant"] for row in rows if row["variant"].startswith("trace-")}


def assert_right(module, model):
    random = np.random.default_rng(7)
    inputs = {spec.name: random.standard_normal(spec.shape, np.float32) for spec in module.inputs}
    outputs = module.run(inputs)
    session = onnxruntime.InferenceSession(model.SerializeToString())
    for name, expected in zip(outputs, session.run(list(outputs), inputs), strict=True):
        assert np.abs(outputs[name] - expected).max() <= 1e-4 * np.abs(expected).max()


@pytest.fixture
def optimize(tmp_path, capsys):
    """Gives the module, and the trials that were spent on it."""

    def run(model, **options):
        usual = {"backends": "tvm-tuned", "target": "cpu", "threads": 1, "search": "op"}
        module = collage.optimize(model, cache_dir=tmp_path, progress=True, **usual | options)
        return module, spent(capsys.readouterr().err)

    return run


@pytest.mark.slow
def test_a_fused_convolution_is_tuned_and_right(optimize, tmp_path):
    nodes = [("Conv", ["x", "w", "b"], "conv", {"pads": [1] * 4}), ("Relu", ["conv"], "y", {})]
    weights = {"w": (32, 8, 3, 3), "b": (32,)}
    model = build(nodes, {"x": [1, 8, 10, 12]}, {"y": [1, 32, 10, 12]}, weights)
    module, trials = optimize(model, tune_trials=4)
    assert trials == {"conv": (1, 4)}
    (trace,) = traces(module)
    # Whichever kernel won, run the tuned one, from a saved file.
    group = {"backend": "tvm-tuned", "pattern": "conv_relu", "nodes": ["conv", "y"]}
    group |= {"variant": trace, "layouts": ["channels_last"] * 2}
    module, trials = optimize(model, tune_trials=4, placement={"format": 1, "groups": [group]})
    assert not trials
    assert [group["variant"] for group in module.report["groups"]] == [trace]
    module.save(tmp_path / "tuned.collage")
    assert_right(collage.load(tmp_path / "tuned.collage"), model)


@pytest.mark.slow
def test_records_serve_other_weights_but_not_other_threads(optimize):
    first, trials = optimize(product(), tune_trials=3)
    assert trials == {"y": (1, 3)}
    second, trials = optimize(product(seed=1), tune_trials=3)
    assert not trials
    assert second.report["measured"] == 0
    assert traces(second) == traces(first) != set()
    assert_right(second, product(seed=1))
    assert optimize(product(), tune_trials=5)[1] == {"y": (4, 5)}
    assert optimize(product(), tune_trials=1, threads=2)[1] == {"y": (1, 1)}


@pytest.mark.slow
def test_trials_are_shared_by_run_time_and_equal_groups_are_tuned_once(optimize):
    nodes = [("MatMul", ["x", "a"], "single", {}), ("MatMul", ["tiny", "b"], "slight", {})]
    nodes += [("MatMul", ["z", f"w{i}"], f"equal{i}", {}) for i in range(4)]
    inputs = {"x": [120, 256], "tiny": [2, 4], "z": [128, 256]}
    outputs = {"single": [120, 256], "slight": [2, 4]} | {f"equal{i}": [128, 256] for i in range(4)}
    weights = {"a": (256, 256), "b": (4, 4)} | {f"w{i}": (256, 256) for i in range(4)}
    model = build(nodes, inputs, outputs, weights)
    module, trials = optimize(model, tune_trials=10)
    assert trials.keys() == {"single", "equal0"}
    assert trials["single"][1] + trials["equal0"][1] == 10
    assert trials["equal0"][1] > trials["single"][1]
    backends = {group["nodes"][0]: group["backend"] for group in module.report["groups"]}
    assert backends == dict.fromkeys(outputs, "tvm-tuned") | {"slight": "tvm"}
    assert_right(module, model)
    assert optimize(model, tune_trials=10, pin={"slight": "tvm-tuned"})[1] == {"slight": (1, 1)}


@pytest.mark.slow
def test_a_killed_run_goes_on_from_where_it_was(optimize, tmp_path):
    onnx.save(product(), tmp_path / "model.onnx")
    (tmp_path / "unguarded.py").write_text(
        "import collage\n"
        "from collage.backends.tuned import Tuned\n"
        "collage.optimize('model.onnx', backends=[Tuned()], target='cpu', threads=1,\n"
        "                 tune_trials=1000, cache_dir='.', progress=True)\n"
    )

    def entries():
        (path,) = tmp_path.glob("*.sqlite")
        with contextlib.closing(sqlite3.connect(path, timeout=30)) as cache:
            return cache.execute("SELECT COUNT(*) FROM artifacts").fetchone()[0]

    environment = os.environ | {"TMPDIR": str(tmp_path)}
    command = [sys.executable, "unguarded.py"]
    with subprocess.Popen(
        command, cwd=tmp_path, env=environment, stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            assert any(spent(line) for line in process.stderr)
            before, deadline = entries(), time.monotonic() + 120
            while entries() < before + 2:
                assert process.poll() is None and time.monotonic() < deadline
                time.sleep(0.02)
        finally:
            process.kill()
    module, trials = optimize(product(), tune_trials=10)
    first, last = trials["y"]
    assert 1 < first <= last == 10
    assert_right(module, product())


def test_it_tunes_only_when_asked_and_otherwise_offers_the_cache(optimize, monkeypatch):
    for name in registry.BUILT_IN.keys() - {"tvm", "tvm-tuned"}:
        monkeypatch.delitem(registry.BUILT_IN, name)
    module, trials = optimize(product(), backends=None)
    assert not trials and not traces(module)
    assert not module.report["rejected"]
    assert not optimize(product(), tune_trials=0)[1]
    with pytest.raises(collage.CollageError, match="no trial; give --tune-trials"):
        optimize(product(), backends=None, pin={"y": "tvm-tuned"})
    assert optimize(product(), backends=None, tune_trials=2)[1] == {"y": (1, 2)}
    module, trials = optimize(product(), backends=None)
    assert not trials and traces(module)
    monkeypatch.setattr(tuner, "DEFAULT_TRIALS_PER_GROUP", 3)
    assert optimize(product())[1] == {"y": (3, 3)}


def test_wrong_trials_are_never_offered(optimize, monkeypatch):
    real = workload.packings

    def scrambled(schedule):
        return [(1, [48, 32], [1, 0], shape) for *_, shape in real(schedule)]

    monkeypatch.setattr(workload, "packings", scrambled)
    module, _ = optimize(product(), tune_trials=2)
    assert [group["backend"] for group in module.report["groups"]] == ["tvm"]
    assert any("no trial has worked" in row["reason"] for row in module.report["rejected"])
    assert_right(module, product())


def test_trials_that_an_earlier_version_lost_to_the_machine_are_run_again(optimize, monkeypatch):
    fault = "failed to run: /tmp/collage-1/kernels.so: failed to map segment from shared object"
    with monkeypatch.context() as patch:
        patch.setattr(
            BackendMeasurer, "compare", lambda *given: [Cost(fault=fault)] * len(given[3])
        )
        assert not traces(optimize(product(), tune_trials=1)[0])
    module, trials = optimize(product(), tune_trials=1)
    assert trials == {"y": (1, 1)} and traces(module)


@pytest.mark.slow
def test_a_weight_that_is_read_backwards_keeps_its_layout(optimize, monkeypatch):
    records, add = [], Ledger.add
    monkeypatch.setattr(Ledger, "add", lambda self, new: (records.append(new), add(self, new)))
    nodes = [("ConvTranspose", ["x", "w"], "y", {"strides": [2, 2]})]
    optimize(
        build(nodes, {"x": [1, 4, 2, 2]}, {"y": [1, 4, 4, 4]}, {"w": (4, 4, 2, 2)}), tune_trials=2
    )
    assert [(record.packings, record.fault) for record in records] == [([], None)] * 2


@pytest.mark.slow
def test_a_space_that_is_used_up_is_not_searched_again(optimize):
    model = build([("Relu", ["x"], "y", {})], {"x": [4, 8]}, {"y": [4, 8]}, {})
    module, trials = optimize(model, tune_trials=200)
    assert trials and traces(module)
    assert not optimize(model, tune_trials=200)[1]


def test_a_dry_run_lists_what_would_be_tuned(optimize, tmp_path):
    listing, trials = optimize(product(), dry_run=True)
    assert [(row["backend"], row["nodes"]) for row in listing["candidates"]] == [
        ("tvm-tuned", ["y"])
    ]
    assert not trials and not list(tmp_path.iterdir())
