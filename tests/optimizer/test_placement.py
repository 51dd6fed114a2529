"""Optimizing end to end: backends, pins, the report, the cache and the annotated IR."""

import json
import math

import numpy as np
import onnx
import pytest
from models import (
    assert_same,
    expected,
    normal,
    optimized,
    parse,
    placed,
    python,
    small_network,
)

import collage

THREE = "tvm,tvm-tiled,onnxruntime"
PINS = {"conv": "tvm-tiled", "relu": "tvm-tiled", "sine": "onnxruntime", "y": "tvm"}


@pytest.fixture(scope="module")
def mixed():
    model, inputs = small_network()
    return optimized(model, inputs, backends=THREE, pin=PINS | {"pool": "tvm", "flat": "tvm"})


def test_groups_really_execute_on_all_three_backends(mixed):
    from tvm import relax

    assert PINS.items() <= placed(mixed).items()
    program = mixed.contents.program
    calls = [instruction.symbol for instruction in program.instructions]
    kernels = [name for name in calls if name.startswith("k")]
    assert len(kernels) >= 3
    assert all(name.encode() in program.library for name in kernels)
    assert [external.runtime for external in program.externals] == ["onnxruntime"]
    assert program.externals[0].symbol in calls
    assert isinstance(mixed.executable, relax.VMExecutable)


def test_the_ir_has_each_group_with_its_annotations(mixed, tmp_path):
    from tvm import relax

    mixed.save(tmp_path / "m.collage")
    ir = collage.load(tmp_path / "m.collage").ir
    relax.analysis.well_formed(ir)
    for group in mixed.report["groups"]:
        attributes = ir[f"group_{group['id']}"].attrs
        assert int(attributes["collage.id"]) == group["id"]
        assert attributes["collage.backend"] == group["backend"]
        assert attributes["collage.pattern"] == group["pattern"]
    assert "R.nn.conv2d" in ir["group_0"].script()
    assert '"collage.backend": "onnxruntime"' in ir.script()


def test_the_report_has_every_promised_key():
    model, inputs = small_network()
    report = optimized(model, inputs, backends=THREE).report
    assert json.loads(json.dumps(report)) == report
    assert report["format"] == 1
    assert 0 < report["latency_ms"]["p50"] <= report["latency_ms"]["p90"]
    assert set(report["baselines"]) == set(THREE.split(","))
    parts = [row["cost_ms"] for row in (*report["groups"], *report["conversions"])]
    assert report["predicted_ms"] >= sum(parts) * 0.999
    assert report["supports"]["sine"] == ["tvm", "onnxruntime"]
    assert report["supports"]["conv"] == THREE.split(",")
    assert report["max_error"]["y"] <= report["tolerance"]["rtol"] == 1e-4
    assert report["environment"]["versions"]["onnxruntime"]
    assert report["groups"][0]["alternatives"]


def test_naming_a_backend_leaves_untuned_tvm_only_its_gaps():
    model, inputs = small_network()
    backends = placed(optimized(model, inputs, backends="tvm-tiled"))
    assert {node for node, name in backends.items() if name == "tvm"} <= {"sine", "flat", "pool"}
    assert backends["sine"] == "tvm"
    assert set(placed(optimized(model, inputs, backends="onnxruntime")).values()) == {"onnxruntime"}


def test_a_second_run_measures_nothing_and_other_weights_share_costs_only(tmp_path):
    options = {"backends": THREE, "cache_dir": tmp_path}
    first = optimized(*small_network(), **options).report
    assert first["measured"] > 0 == first["cached"]
    for seed in (0, 1):
        again = optimized(*small_network(seed), **options).report
        assert (again["measured"], again["cached"]) == (0, first["measured"])


def test_costs_are_not_shared_between_thread_counts(tmp_path):
    options = {"backends": "tvm", "cache_dir": tmp_path}
    optimized(*small_network(), threads=1, **options)
    assert optimized(*small_network(), threads=2, **options).report["cached"] == 0


def test_equal_subgraphs_are_measured_once(tmp_path):
    def measured(layers):
        body = " ".join(f"v{i + 1} = MatMul(v{i}, w{i})" for i in range(layers))
        weights = {f"w{i}": normal(16, 16, seed=i) / 4 for i in range(layers)}
        model = parse(f"g (float[4,16] v0) => (float[4,16] v{layers}) {{ {body} }}", **weights)
        module = optimized(
            model, {"v0": normal(4, 16)}, backends="tvm", cache_dir=tmp_path / str(layers)
        )
        return module.report["measured"]

    assert measured(1) == measured(6)


def test_a_placement_replays_without_a_search(mixed, tmp_path):
    model, inputs = small_network()
    path = tmp_path / "report.json"
    path.write_text(json.dumps(mixed.report), encoding="utf-8-sig")
    replayed = optimized(model, inputs, backends=THREE, placement=path, cache_dir=tmp_path).report
    keys = ("backend", "pattern", "variant", "nodes")
    assert [[g[k] for k in keys] for g in replayed["groups"]] == [
        [g[k] for k in keys] for g in mixed.report["groups"]
    ]
    assert replayed["measured"] <= len(replayed["groups"]) + len(replayed["conversions"])
    other = parse("g (float[2] x) => (float[2] z) { z = Relu(x) }")
    with pytest.raises(collage.OptionError, match="--placement and the model differ"):
        collage.optimize(other, placement=path)


def test_pins_go_by_exact_name_before_glob():
    model = parse(
        'g (float[8] x) => (float[8] y) { "a[0]" = Exp(x)  a0 = Abs("a[0]")  y = Neg(a0) }'
    )
    pins = {"a[0]": "onnxruntime", "*": "tvm", "a?": "tvm-tiled"}
    module = optimized(model, {"x": normal(8)}, backends=THREE, pin=pins)
    assert placed(module) == {"a[0]": "onnxruntime", "a0": "tvm-tiled", "y": "tvm"}


@pytest.mark.parametrize(
    ("pin", "message"),
    [
        ({"sine": "tvm-tiled"}, "pinned to tvm-tiled, which cannot run it.*Pin it to tvm"),
        ({"sin": "tvm"}, "matches no node.*Did you mean 'sine'"),
        ({"sine": "openvino"}, "not taking part|cannot run"),
    ],
)
def test_a_pin_that_cannot_hold_is_an_error(pin, message):
    with pytest.raises(collage.UsageError, match=message):
        collage.optimize(small_network()[0], backends=THREE, pin=pin)


def determinants():
    text = """g (float[2,5,4,8] x) => (float[2,3] y) {
        m = MatMul(x, a)  h = Det(m)  y = MatMul(h, b) }"""
    return parse(text, a=normal(8, 4) / 3, b=normal(5, 3))


def test_a_node_that_tvm_lacks_goes_to_an_engine_or_names_one():
    module = optimized(
        determinants(), {"x": normal(2, 5, 4, 8)}, backends=THREE, pin={"[my]": "tvm-tiled"}
    )
    assert placed(module) == {"m": "tvm-tiled", "h": "onnxruntime", "y": "tvm-tiled"}
    assert "onnx.Det" in module.ir.script()
    with pytest.raises(collage.ModelError, match=r"node 'h' \(Det\).*install onnxruntime"):
        collage.optimize(determinants(), backends="tvm-tiled")


def test_a_value_whose_shape_depends_on_data_passes_between_engine_groups():
    model = parse("""g (float[3,4] x) => (float[N] y) {
        r = Relu(x)  i = NonZero(r)  e = Exp(r)  t = Transpose(i)  y = GatherND(e, t) }""")
    module = optimized(model, {"x": normal(3, 4)}, backends=THREE, pin={"[re]": "tvm"})
    other = {"x": -np.ones((3, 4), np.float32)}
    assert_same(module.run(other), expected(model, other))


def test_a_dry_run_lists_candidates_and_measures_nothing(tmp_path):
    listing = collage.optimize(
        determinants(), backends=THREE, dry_run=True, cache_dir=tmp_path / "cache"
    )
    assert {c["backend"] for c in listing["candidates"]} == set(THREE.split(","))
    assert listing["engine_only"] == ["h"]
    assert 0 < listing["engine_only_share"] < 1
    assert not (tmp_path / "cache").exists()


def test_an_unguarded_script_with_no_onnx_runtime_is_checked_against_untuned_tvm(tmp_path):
    model, inputs = small_network()
    onnx.save(model, tmp_path / "m.onnx")
    (tmp_path / "onnxruntime.py").write_text("raise ImportError")
    (tmp_path / "openvino.py").write_text("raise ImportError")
    (tmp_path / "script.py").write_text(
        "import collage\nprint('once')\ncollage.optimize('m.onnx', search='op').save('m.collage')"
    )
    done = python("script.py", cwd=tmp_path)
    assert (done.returncode, done.stdout) == (0, "once\n"), done.stderr
    module = collage.load(tmp_path / "m.collage")
    assert "untuned TVM" in module.report["reference"]
    assert "onnxruntime" not in module.report["baselines"]
    assert math.isfinite(module.report["baselines"]["tvm-tiled"])
    assert_same(module.run(inputs), expected(model, inputs))
