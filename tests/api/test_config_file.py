"""Settings files, through `optimize` and the command line."""

import inspect
import json
from pathlib import Path

import onnx
import pytest
from models import parse, python
from places import ROOT

import collage
from collage.api.config import file as config_file
from collage.api.config import schema
from collage.settings.options import DECLARED, Options, flag_of
from collage.tools.cli import main
from collage.tools.experiments.matrix import expand

CONFIGS = ROOT / "configs"
CLEAN = """\
# Café
backends: [tvm-tiled, onnxruntime]
search: [op]
threads: [1]
rtol: 0.0001
dims: {batch: 2, total: past+seq}
inputs: [data/x.npz]
pin:
  "/Conv*": tvm-tiled
"""


def options(folder, content, model="m.onnx", **given):
    path = folder / "c.yaml"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return Options.parse(**config_file.with_config(path, model, given))


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.encode("cp1252"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\t\n"),
        CLEAN.replace("tvm-tiled", "TVM-Tiled").replace("[op]", "OP"),
        CLEAN.replace(" ", "\xa0"),
        CLEAN.replace("0.0001", "1e-4"),
        CLEAN.replace("0.0001", "'1E-4'"),
        CLEAN.replace("[", "").replace("]", ""),
        CLEAN.replace("[tvm-tiled, onnxruntime]", "[[tvm-tiled, onnxruntime]]"),
        f"---\n{CLEAN}seed:\n",
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, content):
    assert options(tmp_path, content) == Options(
        backends=("tvm-tiled", "onnxruntime"),
        search="op",
        threads=1,
        rtol=1e-4,
        dims={"batch": 2, "total": "past+seq"},
        inputs=(tmp_path / "data/x.npz",),
        pin={"/Conv*": "tvm-tiled"},
    )


def test_flags_win_name_by_name(tmp_path):
    got = options(tmp_path, CLEAN, threads=3, dims=["batch=5"], rtol=0, search=None)
    assert (got.threads, got.rtol, got.search) == (3, 0, "op")
    assert got.dims == {"batch": 5, "total": "past+seq"}
    assert options(tmp_path, "threads: [1, 2]", threads=2).threads == 2
    assert options(tmp_path, "# nothing yet") == Options()
    assert options(tmp_path, "race: no\nseed: 2.0") == Options(race=False, seed=2)


def test_a_model_gets_the_settings_of_its_own_entry(tmp_path):
    text = "dims: {a: 1, b: 1}\nmodels:\n- {model: m.onnx, dims: {b: 2}, backends: mkl}\n- n.onnx"
    own, other = (options(tmp_path, text, tmp_path / name) for name in ("m.onnx", "n.onnx"))
    assert (own.dims, own.backends) == ({"a": 1, "b": 2}, ("mkl",))
    assert (other.dims, other.backends) == ({"a": 1, "b": 1}, None)


@pytest.mark.parametrize(
    ("text", "line", "words"),
    [
        ("seed: 1\n\nthredas: 2", 3, "unknown key 'thredas'. Did you mean 'threads'?"),
        ("Time-Budget:", 1, "Did you mean 'time_budget'?"),
        ("seed: 1\nthreads: 1\nseed: 1", 3, "'seed' is repeated from line 1"),
        ("dims:\n  a: 1\n  a: 2", 3, "'a' is repeated from line 2"),
        ("models:\n- a.onnx\n- model: b.onnx\n  dim: {a: 1}", 4, "Did you mean 'dims'?"),
        ("models:\n- model: b.onnx\n  threads: 1", 3, "Move it to the top level"),
        ("models:\n- name: b", 2, "'model' is missing"),
        ("models: workload:resnet", 1, "unknown workload 'resnet'"),
        ("backends:\n- tvm\n- onednm", 3, "Did you mean 'onednn'?"),
        ("backends:\n- [tvm]\n- [tvm, mlk]", 3, "not 'mlk'"),
        ("backends: []", 1, "the list is empty"),
        ("threads: 0", 1, "a whole number of 1 or more"),
        ("threads: true", 1, "must be a whole number"),
        ("threads: [1, 1]", 1, "repeats an earlier one"),
        ("seed: 0\nthreads: [1, 2]", 2, "Choose with --threads"),
        ("rtol: .nan", 1, "a number of 0 or more"),
        ("seed: 0\ndims: {batch: -1}", 2, "dims: it must be a whole number"),
        ("dims:\n\tbatch: 1", 2, "Indent with spaces"),
        ("seed: !!python/name:os.getpid", 1, "not valid YAML"),
        ("- threads", 1, "one setting a line"),
        ("search: evolutoin", 1, "Did you mean 'evolution'?"),
        ("race: maybe", 1, "true or false"),
        ("inputs: {x: x.npz}", 1, "it should be a path"),
        ("format: 2", 1, "it should be 1"),
    ],
)
def test_a_fault_gives_the_file_the_line_and_the_fix(tmp_path, text, line, words):
    with pytest.raises(collage.OptionError) as caught:
        options(tmp_path, text)
    assert str(caught.value).startswith(f"{tmp_path / 'c.yaml'}:{line}: ")
    assert words in str(caught.value)


def test_optimize_reads_a_config_from_another_folder(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    onnx.save(parse("g (float[n,4] x) => (float[n,4] y) { y = Relu(x) }"), "m.onnx")
    Path("sub").mkdir()
    Path("sub/c.yaml").write_text("backends: TVM\ndims: {n: 2}\ndry_run: true\nreport: r.json")
    listing = collage.optimize("m.onnx", config="sub/c.yaml", target="cpu")
    assert {row["backend"] for row in listing["candidates"]} == {"tvm"}
    assert main(["optimize", "m.onnx", "--config", "sub/c.yaml", "--backends", "onnxruntime"]) == 0
    assert "onnxruntime" in json.loads(Path("sub/r.json").read_text())["supports"]["y"]
    assert not Path("m.collage").exists()

    Path("sub/c.yaml").write_text("report: ../m.onnx")
    assert main(["optimize", "m.onnx", "--config", "sub/c.yaml"]) == 2
    assert "would overwrite m.onnx" in capsys.readouterr().err


def test_a_wrong_config_is_refused_before_the_compiler_is_imported(tmp_path):
    (tmp_path / "c.yaml").write_text("model: workload:dcgan")
    script = "import sys, collage.tools.cli as c; print(c.main(sys.argv[1:]), 'tvm' in sys.modules)"
    done = python("-c", script, "experiment", "c.yaml", cwd=tmp_path)
    assert done.stdout.split() == ["2", "False"]
    assert "c.yaml:1: unknown key 'model'. Did you mean 'models'?" in done.stderr
    assert not (tmp_path / "logs").exists()


def test_every_option_is_a_keyword_a_key_and_a_flag_in_the_manual(capsys):
    with pytest.raises(SystemExit):
        main(["optimize", "--help"])
    usage, manual = capsys.readouterr().out, (CONFIGS.parent / "docs/usage.md").read_text()
    assert DECLARED.keys() <= inspect.signature(collage.optimize).parameters.keys()
    assert DECLARED.keys() <= schema.Settings.model_fields.keys()
    flags = [flag_of(name) for name in DECLARED.keys() - {"function"}]
    assert [flag for flag in flags if flag not in usage or f"`{flag}" not in manual] == []


def test_the_published_schema_is_current():
    """To renew it: python -m collage.schema > configs/schema.json"""
    assert json.loads((CONFIGS / "schema.json").read_text()) == json.loads(schema.json_schema())


@pytest.mark.parametrize(("device", "target"), [("cpu", "cpu"), ("gpu", "cuda")])
@pytest.mark.parametrize("study", ["end-to-end", "backends", "search", "batch", "time"])
def test_the_shipped_studies_are_valid(study, device, target):
    from collage.backends.registry import BUILT_IN

    contests = expand(config_file.read(CONFIGS / f"{study}-{device}.yaml"))
    assert len({contest.name for contest in contests}) >= (2 if study == "batch" else 5)
    for cell in (cell for contest in contests for cell in contest.cells):
        given = Options.parse(**cell.options)
        assert given.target == target
        assert all(target in BUILT_IN[name].targets for name in given.backends)
