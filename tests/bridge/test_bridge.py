"""The bridge, under a C program that knows nothing of it."""

import platform
import shutil
import subprocess

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from bridged import FETCHED, HERE, OPTIONS, RUNTIME, Client, model
from models import assert_same, expected, normal

import collage
from collage.runtime import host, recording, source
from collage.tools import bridge
from collage.tools.bridge import LIBRARY
from collage.tools.cli import main

pytestmark = pytest.mark.slow

CALLS = "describe run=1 run=8 async=5 in_place=6 with=scale"


def check(client, steps, counts, warning=None, model="rows.onnx", **settings):
    """The program sees what it would without Collage."""
    got, want = client.run(steps, model, **settings), client.alone(steps, model)
    assert got.is_like(want) and got.counts == counts, (got, want)
    assert [warning in line for line in got.warnings] == [True] * bool(warning), got.warnings


def check_gives_way(client, steps, warning, counts=(2, 2), model="rows.onnx", **settings):
    check(client, f"{steps} open run=2 bytes run=3", counts, warning, model, **settings)
    refused = client.run(f"{steps} open run=2", model, COLLAGE_STRICT="1", **settings)
    assert (refused.code, refused.warnings) == (3, []) and warning in refused.lines[-1]


@pytest.mark.parametrize("opening", ["open", "bytes", f"library={RUNTIME} open"])
def test_every_kind_of_call_is_served_with_the_same_answers_and_metadata(client, opening):
    check(client, f"{opening} {CALLS} close", (5, 0), COLLAGE_STRICT="1")


def test_the_oldest_onnx_runtime_is_served_beside_another(client):
    name = {"x86_64": "x64", "aarch64": "arm64"}[platform.machine()]
    if not (found := list(FETCHED.glob(f"onnxruntime-oldest/**/linux/{name}/*.so.1.17.0"))):
        pytest.skip("it needs ONNX Runtime 1.17: run .ci/onnxruntime")
    check(client, f"open run=2 library={found[0]} open {CALLS} run=40", (7, 1), "n=40")
    steps = f"library={found[0]} register=bundle/{LIBRARY} open run=3"
    assert client.run(steps, "bundle/rows.onnx", None).is_like(client.alone("open run=3"))


def test_a_later_onnx_runtime_is_served_unless_it_does_something_unknown_to_the_options(client):
    names = f'-DTODAY="{RUNTIME}"', f'-DVERSION="VERS_{ort.__version__}"'
    linking = "-Wl,--no-as-needed", RUNTIME, "-shared", "-fPIC", "-o", client.folder / "later.so"
    subprocess.run(["cc", *names, HERE / "later.c", *linking], check=True)
    assert client.run("library=./later.so later=0").lines == ["36.500000"]
    check(client, "library=./later.so later=0 open run=2", (1, 0))
    check_gives_way(client, "library=./later.so later=1", "function number 900")
    check_gives_way(client, "library=./later.so provider=./later.so", "Provider_CUDA")


@pytest.mark.parametrize(
    ("steps", "warning"),
    [
        ("run=9 async=40 in_place=20", "n=9"),
        ("mode=2", "--fix"),
        ("with=form", "'form'"),
    ],
)
def test_calls_that_the_module_cannot_serve_go_to_the_programs_own_runtime(client, steps, warning):
    count = len(steps.split())
    check(client, f"bytes {steps} run=2", (count + 1, count), warning, COLLAGE_STRICT="1")


def test_the_model_may_be_deleted_once_it_is_open(client, tmp_path):
    got = client.run("open delete run=9", shutil.copy(client.folder / "rows.onnx", tmp_path))
    assert got.is_like(client.alone("open run=9"))


def test_errors_are_onnx_runtimes_own(client):
    check(client, "open with=nothing terminate run=2", (0, 0))
    check(client, "open", (0, 0), model="missing.onnx")
    got, want = client.run("open index=10 run=2"), client.alone("open index=10 run=2")
    assert got.lines[0].split()[:2] == want.lines[0].split()[:2] == ["error", "2"]
    assert "holds 10" in got.lines[0] and (got.counts, got.warnings) == ((1, 0), [])


def test_options_that_could_change_the_answers_are_left_to_onnx_runtime(client):
    check(client, "entry=session.intra_op.allow_spinning cuda clone open run=2", (1, 0))
    check_gives_way(client, "weight clone", "AddInitializer")
    check_gives_way(client, "entry=session.disable_quant_qdq", "'session.disable_quant_qdq'")
    steps = "open run_entry=gpu_graph_id run=2 run_entry=unheard.of run=2 async=2 in_place=2"
    check(client, steps, (4, 3), "'unheard.of'")


@pytest.mark.skipif(host.cores() < 2, reason="needs two cores")
def test_a_session_gets_the_threads_that_it_asks_for(client, tmp_path):
    """With enough rows that the product is more than one tile on any CPU."""
    collage.optimize(model(), **OPTIONS | {"dims": "n=1..64"}).save(tmp_path / "m.collage")
    assert main(["bundle", str(tmp_path / "m.collage"), "--onnxruntime", "-o", str(tmp_path)]) == 0
    runs = (client.run(f"threads={n} open run=64 workers", bundle=tmp_path) for n in (1, 2, 0))
    seen = [each.lines[-1] for each in runs]
    assert seen[:2] == ["0", "1"] and int(seen[2]) >= 1


def test_counts_outlast_a_kill_and_a_child_has_its_own(client):
    assert client.run("open run=1 fork run=2 run=3 kill").counts == (5, 0)


def test_a_changed_model_gives_one_warning_and_another_model_none(client):
    onnx.save(changed := model(seed=1), client.folder / "changed.onnx")
    check(client, "open run=2 open run=3", (2, 2), "not the file that it", "changed.onnx")
    assert client.run("open", "changed.onnx", COLLAGE_STRICT="1").code == 3
    changed.graph.output.append(onnx.helper.make_tensor_value_info("e", 1, ["n", 64]))
    onnx.save(changed, client.folder / "other.onnx")
    check(client, "open run=2", (0, 0), model="other.onnx", COLLAGE_STRICT="1")


def test_weights_in_another_file_are_checked_too(client, tmp_path):
    path = tmp_path / "apart.onnx"
    onnx.save(model(), path, save_as_external_data=True, location="data")
    collage.optimize(path, **OPTIONS).save(tmp_path / "m.collage")
    assert main(["bundle", str(tmp_path / "m.collage"), "--onnxruntime", "-o", str(tmp_path)]) == 0
    check(client, "open run=2 run=9", (2, 1), "n=9", path, bundle=tmp_path)
    (tmp_path / "data").write_bytes(bytes(4) + (tmp_path / "data").read_bytes()[4:])
    check(client, "open run=2", (1, 1), "data has changed", path, bundle=tmp_path)


@pytest.mark.parametrize("kind", ["weights", "kernels"])
@pytest.mark.parametrize("harm", ["flip", "cut", "delete"])
def test_a_damaged_bundle_gives_one_warning_and_the_right_answers(client, tmp_path, kind, harm):
    file = shutil.copytree(client.folder / "bundle", tmp_path / "bundle") / f"rows.{kind}"
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data if harm == "flip" else data[:9])
    if harm == "delete":
        file.unlink()
    counts = (2, 2) if kind == "weights" else (0, 0)
    check_gives_way(client, "", f"rows.{kind}", counts, bundle=file.parent)


def test_a_folder_with_no_module_gives_a_warning(client, tmp_path):
    check_gives_way(client, "", "holds no module", (0, 0), COLLAGE_BUNDLES=tmp_path)


@pytest.mark.skipif("avx2" not in host.flags(), reason="needs AVX2")
@pytest.mark.skipif(not shutil.which("qemu-x86_64"), reason="needs qemu")
def test_a_cpu_that_lacks_the_instructions_gives_one_warning_and_the_right_answers(client):
    preload = f"LD_PRELOAD={client.folder / 'bundle' / LIBRARY}"
    emulator = shutil.which("qemu-x86_64"), "-cpu", "Nehalem", "-E", preload
    check_gives_way(client, "", "this CPU lacks", bundle=None, before=emulator)


def test_the_model_of_one_node_runs_in_a_stock_onnx_runtime(made, tmp_path):
    folder = shutil.copytree(made / "bundle", tmp_path / "bundle")
    options = ort.SessionOptions()
    options.register_custom_ops_library(str(folder / LIBRARY))
    options.log_severity_level = 4
    ours, theirs = (ort.InferenceSession(each / "rows.onnx", options) for each in (folder, made))
    for side in ("get_inputs", "get_outputs"):
        assert list(map(str, getattr(ours, side)())) == list(map(str, getattr(theirs, side)()))
    assert ours.get_modelmeta().custom_metadata_map == {"language": "Welsh"}

    def compare(session, rows):
        call = {"x": normal(rows, 64), "ids": np.arange(rows) % 10, "mode": np.array([1])}
        got = dict(zip(("y", "ids"), session.run(None, call), strict=True))
        assert_same(got, expected(model(), call))

    compare(ours, 5)
    with pytest.raises(Exception, match=r"n=30.*rows\.original\.onnx"):
        compare(ours, 30)
    shutil.copy(made / "rows.onnx", folder / "rows.original.onnx")
    compare(ort.InferenceSession(folder / "rows.onnx", options), 30)


def test_the_library_can_be_both_preloaded_and_registered(client):
    got = client.run(f"register=bundle/{LIBRARY} open run=3", "bundle/rows.onnx")
    assert got.is_like(client.alone("open run=3")) and (got.counts, got.warnings) == ((1, 0), [])


def test_a_recording_is_as_pythons_own(client, tmp_path, monkeypatch):
    steps = "bytes many=300 async=60 in_place=61"
    assert client.run(steps, COLLAGE_RECORD=tmp_path, COLLAGE_BUNDLES="").warnings == []
    ((folder, file),) = recording.models(tmp_path).items()
    assert folder == source.calls_folder(tmp_path, source.digest(client.folder / "rows.onnx"))
    assert file.read_bytes() == (client.folder / "rows.onnx").read_bytes()
    assert {path.stat().st_mode & 0o077 for path in (folder, *folder.iterdir())} == {0}
    sample, extremes = recording.files(folder)
    calls = list(map(recording.read_call, sample + extremes))
    assert len(sample) == 48 and {len(call["x"]) for call in calls} >= {1, 4, 61}
    for call in calls:  # also the one whose output was written over its input
        want = (np.arange(call["x"].size) * 7 + len(call["x"])) % 13 / 13
        np.testing.assert_allclose(call["x"].ravel(), want, 1e-6)
    index = recording.Index.read(folder)
    assert {entry.name for entry in index.entries} == {path.name for path in sample + extremes}
    *others, last = index.entries
    again = recording.Index(index.limit, others).adding(last, 200_000_000)
    assert (again.limit, sorted(again.text().split())) == (
        index.limit,
        sorted(index.text().split()),
    )

    small = {"COLLAGE_RECORD": tmp_path / "small", "COLLAGE_RECORD_BYTES": "30000"}
    (warning,) = client.run("open many=50", COLLAGE_BUNDLES="", **small).warnings
    assert "--record-megabytes" in warning
    assert 0 < sum(path.stat().st_size for path in tmp_path.glob("small/*/*.npz")) < 30000
    check(client, "open run=1 run=2", (2, 0), "not being recorded", COLLAGE_RECORD=file)


def test_it_is_clean_with_sessions_made_and_freed_on_many_threads(made, tmp_path, monkeypatch):
    checks = "-fsanitize=address,undefined", "-fno-sanitize-recover=all"
    client, folder = Client(made, *checks), shutil.copytree(made / "bundle", tmp_path / "bundle")
    monkeypatch.setenv("CXX", " ".join(["c++", *checks]))
    (folder / LIBRARY).write_bytes(bridge.compiled())
    first = subprocess.check_output(["cc", "-print-file-name=libasan.so"], text=True).strip()
    own = {"LD_PRELOAD": f"{first}:{folder / LIBRARY}", "COLLAGE_RECORD": tmp_path / "calls"}
    got = client.run("open churn index=99 with=form close bytes run=2 close", **own)
    assert got.code == 0 and all(line.startswith("collage: warning") for line in got.warnings), got
    assert "differs" not in got.lines and got.counts == (8 * (2 + 6 * 4) + 2, 8 * (1 + 6) + 1)


def test_bundling_refuses_what_cannot_work_and_overwrites_no_model(made, tmp_path, capsys):
    collage.optimize(model(), **OPTIONS | {"backends": "onnxruntime"}).save(tmp_path / "e.collage")
    before = (made / "rows.onnx").read_bytes()
    for module, words in [(tmp_path / "e.collage", "tvm-tiled"), (made / "modules", "overwrite")]:
        assert main(["bundle", str(module), "--onnxruntime", "-o", str(made)]) == 2
        assert words in capsys.readouterr().err
    assert (made / "rows.onnx").read_bytes() == before
