"""What `install(record=...)` keeps of a program's calls."""

import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest
from models import ort, parse, python

import collage
from collage.runtime import recording
from collage.tools.cli import main

PICTURES = "g (float[n] x, int64 mode) => (float[n] y) { y = Neg(x) }"
LABELS = """g (string[n] s, float[SIZE] x) => (float[n] y) {
    i = ai.onnx.ml.LabelEncoder<keys_strings=["a", "é"], values_floats=[1.0, 2.0]>(s)
    y = Mul(x, i) }"""


def recorded(folder, model, calls, **settings):
    """The calls of the sample, and the others."""
    with collage.install(record=folder, **settings):
        session = ort.InferenceSession(model.SerializeToString())
    for call in calls:
        session.run(None, call)
    (own,) = recording.models(folder)
    return [list(map(recording.read_call, paths)) for paths in recording.files(own)]


def picture(size, mode=0):
    return {"x": np.zeros(size, "f"), "mode": np.array(mode)}


def megabytes(folder):
    return sum(path.stat().st_size for path in folder.glob("*/*")) / 1e6


def test_the_sample_has_the_proportions_of_all_the_runs_that_made_it():
    rng, shares = np.random.default_rng(0), []
    for _ in range(20):
        index = recording.Index()
        for size in [5000] * 100 + [1000] * 300:  # the large ones come first, and fill it sooner
            if (ticket := int(rng.integers(recording.TICKETS, dtype=np.uint64))) < index.limit:
                index = index.adding(recording.Entry(ticket, {"bytes": size}), 60_000)
        assert sum(entry.bytes for entry in index.entries) <= 60_000
        shares += [entry.bytes == 5000 for entry in index.entries if entry.ticket < index.limit]
    assert len(shares) > 500 and 0.19 < np.mean(shares) < 0.31


def test_a_rare_size_and_a_rare_branch_are_kept_beside_the_sample(tmp_path):
    calls = [picture(4)] * 500 + [picture(9), picture(4, mode=1)] + [picture(4)] * 500
    sample, extremes = recorded(tmp_path, parse(PICTURES), calls)
    kinds = {(call["x"].size, call["mode"].item()) for call in sample + extremes}
    assert (len(sample), kinds) == (48, {(4, 0), (9, 0), (4, 1)})
    assert len(extremes) <= 2


def test_large_calls_stay_within_the_bytes_allowed(tmp_path):
    calls = [picture(25_000 + 100 * n) for n in range(40)]
    with pytest.warns(UserWarning, match="over half of record_megabytes=1") as seen:
        sample, extremes = recorded(
            tmp_path, parse(PICTURES), [*calls, *[picture(200_000)] * 2], record_megabytes=1
        )
    sizes = [call["x"].size for call in sample + extremes]
    assert (len(seen), min(sizes), max(sizes)) == (1, 25_000, 28_900)
    assert 0.8 < megabytes(tmp_path) <= 1


@pytest.mark.parametrize("size", ["n", pytest.param("1", marks=pytest.mark.slow)])
def test_strings_take_their_own_size_and_a_module_is_made_from_them(tmp_path, size):
    model, batches = parse(LABELS.replace("SIZE", size)), [["a"], ["é", ""] * 499 + ["x" * 100_000]]
    model.opset_import.add(domain="ai.onnx.ml", version=2)

    def call(texts):
        return {
            "s": np.array(texts, object),
            "x": np.full(len(texts) if size == "n" else 1, 2, "f"),
        }

    sample, _ = recorded(tmp_path, model, map(call, batches))
    assert sorted(each["s"].tolist() for each in sample) == batches
    assert megabytes(tmp_path) < 0.13
    (copy,) = recording.models(tmp_path).values()
    module = collage.optimize(copy, inputs=tmp_path, search="op", backends="tvm,onnxruntime")
    assert module.run(call(["é", "a", "é"]))["y"].tolist() == [4, 2, 4]
    assert module.stats["fallback_calls"] == 0


def test_one_command_makes_a_module_of_each_model_and_names_it(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    cached = f"models--owner--tiny/snapshots/{'a1' * 20}/onnx/model.onnx"
    files = {"Neg": cached, "Abs": "big/onnx/model.onnx", "Exp": "gone.onnx"}
    with collage.install(record="calls"):
        for operator, name in files.items():
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            onnx.save(parse(f"g (float[n] x) => (float[n] y) {{ y = {operator}(x) }}"), name)
            ort.InferenceSession(name).run(None, {"x": np.ones(3, "f")})
    Path("gone.onnx").unlink()
    flags = "--inputs calls -o modules --report reports --backends tvm --search op"
    assert main(["optimize", *flags.split()]) == 2
    assert "gone.onnx is missing, or has changed" in capsys.readouterr().err
    for folder, suffix in (("modules", ".collage"), ("reports", ".json")):
        assert {p.name for p in Path(folder).iterdir()} == {
            f"big-model{suffix}",
            f"tiny-model{suffix}",
        }
    with collage.install("modules", strict=True) as installed:
        sessions = [ort.InferenceSession(files[operator]) for operator in ("Neg", "Abs")]
    assert [each.run(None, {"x": np.full(3, 2, "f")})[0][0] for each in sessions] == [-2, 2]
    one = {"calls": 1, "fallback_calls": 0, "guarded_calls": 0}
    assert installed.stats == {"tiny/model.onnx": one, "big/model.onnx": one}


KILLED = """
import os, numpy as np, onnxruntime as ort, collage
collage.install(record="calls")
session = ort.InferenceSession("m.onnx")
session.run(None, {"x": np.zeros(4, "f"), "mode": np.array(0)})
os.fsync = lambda descriptor: os._exit(9)  # in the middle of saving a call
session.run(None, {"x": np.zeros(5, "f"), "mode": np.array(0)})
"""


def test_a_recorder_that_is_killed_leaves_nothing_behind_and_holds_no_lock(tmp_path):
    onnx.save(model := parse(PICTURES), tmp_path / "m.onnx")
    assert python("-c", KILLED, cwd=tmp_path).returncode == 9
    assert sorted(p.suffix for p in tmp_path.glob("calls/*/*")) == ["", ".npz", ".txt", ".txt"]
    sample, _ = recorded(tmp_path / "calls", model, [picture(6)])
    assert sorted(call["x"].size for call in sample) == [4, 6]


def test_a_later_version_is_neither_read_nor_changed(tmp_path):
    recorded(tmp_path, model := parse(PICTURES), [picture(4)])
    (index,) = tmp_path.glob("*/index.txt")
    index.write_text("recording 3\n")
    with warnings.catch_warnings(record=True) as seen:
        with pytest.raises(collage.InputError, match=r"version 3\. Upgrade"):
            recorded(tmp_path, model, [picture(5)])
    assert "not being recorded" in str(seen[0].message)
    assert (index.read_text(), len(list(tmp_path.glob("*/*.npz")))) == ("recording 3\n", 1)


def test_an_input_is_recorded_as_it_was_before_an_output_was_written_over_it(tmp_path):
    with collage.install(record=tmp_path):
        session = ort.InferenceSession(parse(PICTURES).SerializeToString())
    binding, value = session.io_binding(), ort.OrtValue.ortvalue_from_numpy(np.ones(3, "f"))
    binding.bind_ortvalue_input("x", value)
    binding.bind_cpu_input("mode", np.array(0))
    binding.bind_ortvalue_output("y", value)
    session.run_with_iobinding(binding)
    (file,) = tmp_path.glob("*/*.npz")
    assert (value.numpy()[0], recording.read_call(file)["x"][0]) == (-1, 1)
