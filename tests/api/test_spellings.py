"""What a hurried user types is accepted where it can mean one thing, and else told the fix."""

import json
import shlex
from pathlib import Path

import numpy as np
import onnx
import pytest
from models import normal, parse

import collage
from collage.api.config.file import with_config
from collage.optimizer.frontend.job import prepare
from collage.settings.options import Options
from collage.tools.cli import main

RELU = "g (float[B,H] x) => (float[B,H] y) { y = Relu(x) }"
BOTH = {"B": 1, "H": 32}


@pytest.mark.parametrize(
    ("key", "given", "meant"),
    [
        ("dims", "B=1,H=32", BOTH),
        ("dims", ["B=1,", "H=32"], BOTH),
        ("dims", "B = 1; H = 32", BOTH),
        ("dims", "B=1 H=32", BOTH),
        ("dims", "B:1, H:32", BOTH),
        ("dims", {"B": np.int64(1), "H": "32"}, BOTH),
        ("dims", "max(a, b)=4,past + 1=past+1", {"max(a, b)": 4, "past + 1": "past+1"}),
        ("dims", {"B": range(1, 8)}, {"B": range(1, 8)}),
        ("dims", {"B": (1, np.int64(8))}, {"B": range(1, 9)}),
        ("dims", "B=[1,8]", {"B": range(1, 9)}),
        ("dims", "H=100..600/32", {"H": range(128, 577, 32)}),
        ("dims", "H=30..100/32+1", {"H": range(33, 98, 32)}),
        ("dims", "H=30..40/32", {"H": 32}),
        ("input_shapes", "x:1..4x3x32", {"x": (range(1, 5), 3, 32)}),
        ("input_shapes", "x:0:[1 .. 4, 3]", {"x:0": (range(1, 5), 3)}),
        ("input_shapes", "a:1x3,b:[1,4]", {"a": (1, 3), "b": (1, 4)}),
        ("input_shapes", "x=(-1, 3)", {"x": (None, 3)}),
        ("input_shapes", {"x": np.array([1, 3]), "s": ()}, {"x": (1, 3), "s": ()}),
        ("input_shapes", (1, 3), {"": (1, 3)}),
        ("pin", "a*=tvm,[b,c]=MKL", {"a*": "tvm", "[b,c]": "mkl"}),
        ("threads", np.int64(1), 1),
        ("time_budget", "2m", 120),
        ("precision", "Float16", "fp16"),
        ("target", "GPU", "cuda"),
        ("backends", "all", None),
    ],
)
def test_a_value_that_can_mean_one_thing(key, given, meant):
    assert getattr(Options.parse(**{key: given}), key) == meant


@pytest.mark.parametrize(
    ("options", "fix"),
    [
        ({"dims": "B=1,2,4"}, r"B=1\.\.512"),
        ({"dims": {"B": [1, 2, 4]}}, r"B=1\.\.512"),
        ({"dims": "B=-1"}, r"a range as in B=1\.\.8"),
        ({"dims": "B"}, "NAME=SIZE"),
        ({"dims": "H=33..60/32"}, "holds a multiple of 32"),
        ({"dims": "H=1..60/0"}, "for multiples of 32"),
        ({"dims": {"B": range(8, 1)}}, "counts up"),
        ({"input_shapes": {"x": None}}, "must be NAME:"),
        ({"input_shapes": "x:1..4x4", "dims": "B=1..8"}, r"both 1\.\.8 and 1\.\.4"),
        ({"inputs": [{"x": normal(1, 4)}, {"x": normal(2, 4)}], "dims": "B=1"}, "give a range"),
        ({"inputs": normal(200, 4).tolist()}, "a dict of arrays by name"),
    ],
)
def test_any_other_is_told_the_fix_in_a_few_words(options, fix):
    with pytest.raises(collage.OptionError, match=fix) as caught:
        collage.optimize(parse(RELU), **options)
    assert len(str(caught.value)) < 400


def test_an_array_with_no_name_is_for_the_only_input():
    job = prepare(parse(RELU), Options.parse(inputs=normal(2, 4)))
    np.testing.assert_array_equal(job.points[0]["x"], normal(2, 4))
    two = parse("g (float[4] a, float[4] b) => (float[4] y) { y = Add(a, b) }")
    with pytest.raises(collage.OptionError, match=r"has 2: a, b\. .*inputs=\{NAME: array\}"):
        collage.optimize(two, inputs=normal(4))


@pytest.mark.parametrize(
    "text",
    [
        "dims: {H: 64..640/32}\ninput_shapes: {x: 1..4x?}\ntime_budget: 90",
        "dims: H=64..640/32\ninput_shapes: ['x:1..4x-1']\ntime_budget: 1.5m",
        "dims:\n- H: 64 .. 640 / 32\ninput_shapes:\n  x: [[1, 4], null]\ntime_budget: 90 s",
    ],
)
def test_a_config_takes_the_forms_of_the_flags(tmp_path, text):
    (tmp_path / "c.yaml").write_text(text)
    assert Options.parse(**with_config(tmp_path / "c.yaml", "m.onnx", {})) == Options(
        dims={"H": range(64, 641, 32)}, input_shapes={"x": (range(1, 5), None)}, time_budget=90
    )


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("spellings")
    onnx.save(parse(RELU), folder / "m.onnx")
    (folder / "calls").mkdir()
    np.savez(folder / "calls/x.npz", x=normal(1, 32))
    flags = ["--backends", "onnxruntime", "--search", "op", "--threads", "1"]
    words = ["--dim", "B=1,H=32", str(folder / "m.onnx"), "-o", f"{folder}/new/dir/", *flags]
    assert main(["optimize", *words]) == 0
    return folder


@pytest.fixture
def run(folder, monkeypatch, capsys):
    monkeypatch.chdir(folder)

    def run(line):
        capsys.readouterr()
        try:
            return main(shlex.split(line)), capsys.readouterr().err
        except SystemExit as stop:
            return stop.code, capsys.readouterr().err

    return run


def test_an_output_that_is_a_folder_gets_the_file_in_it(run):
    assert run("run new/dir/m.collage --inputs calls/x.npz -o out/") == (0, "")
    np.testing.assert_array_equal(np.load("out/x.outputs.npz")["y"], normal(1, 32).clip(0))
    assert run("inspect new/dir/m.collage --html out") == (0, "")
    assert Path("out/m.html").is_file()


@pytest.mark.parametrize(
    "flags",
    [
        "--dim B=1 H=32 m.onnx --backends onnxruntime",
        "--dims B=1 --backends onnxruntime m.onnx --dim H=32",
        "--backends=onnxruntime --input_shapes 1x32 m.onnx",
        "--backends onnxruntime --inputs calls m.onnx",
    ],
)
def test_the_model_may_follow_any_flag(run, tmp_path, flags):
    assert run(f"optimize {flags} --dry_run --report {tmp_path}/r/")[0] == 0
    assert "onnxruntime" in json.loads((tmp_path / "r/report.json").read_text())["supports"]["y"]


@pytest.mark.parametrize(
    ("line", "fix"),
    [
        ("m.onnx", "To start: collage optimize model.onnx"),
        ("optimize --dim B=1 H=32", "Name one MODEL"),
        ("optimize m.onnx --treads 2", "Did you mean --threads?"),
        ("optimize m.onnx --time-budget 1d", "such as 90s or 2m"),
        ("optimize m.onnx -o m.onnx/", "Cannot make the folder"),
    ],
)
def test_a_wrong_command_is_one_line(run, line, fix):
    code, err = run(line)
    assert (code, err.count("\n")) == (2, 1)
    assert fix in err


@pytest.mark.parametrize(
    ("text", "difference"),
    [
        (RELU.replace("x", "z"), "its inputs are z, and the module's are x"),
        (RELU.replace("y", "z"), "its outputs are z, and the module's are y"),
        (RELU.replace("H", "8"), "it takes 'x' as float32[B,8], not float32[1,32]"),
        (RELU.replace("float", "double"), "it takes 'x' as float64[B,H]"),
    ],
)
def test_a_benchmark_against_another_model_says_how_it_differs(run, text, difference):
    onnx.save(parse(text), "other.onnx")
    code, err = run("benchmark new/dir/m.collage --against other.onnx")
    assert (code, "is not the model that the module was made from" in err) == (2, True)
    assert difference in err
