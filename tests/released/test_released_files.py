"""Reports, caches, configs, experiments and plug-ins from earlier releases still serve."""

import contextlib
import json
import platform
import shutil
import sqlite3
import warnings

import pytest
from models import failures, optimized, placed
from released_calls import CALLS, FILES, FORMAT2
from released_plug_ins import Hinge, Powers

import collage
from collage.tools.cli import main

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="they name an x86-64 level")


def contents(cache):
    with contextlib.closing(sqlite3.connect(cache / "costs-v1.sqlite")) as file:
        tables = ("costs", "artifacts")
        return {row for table in tables for row in file.execute(f"SELECT key FROM {table}")}


@pytest.mark.parametrize("folder", [FILES, FORMAT2], ids=["first", "second"])
def test_a_report_is_replayed_over_a_cache_that_loses_nothing(folder, tmp_path):
    cache = shutil.copytree(folder / "cache", tmp_path / "cache")
    before, report = contents(cache), json.loads((folder / "report.json").read_text())
    options = {"dims": {"n": 1}, "backends": "tvm-tiled,tvm", "threads": 1, "cache_dir": cache}
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*cache")
        options["placement"] = folder / "report.json"
        module = optimized(FILES / "fixed.onnx", CALLS["fixed"][0], **options)
    old, new = ([(g["backend"], g["nodes"]) for g in r["groups"]] for r in (report, module.report))
    assert new == old
    assert before and before <= contents(cache)
    assert report.keys() <= module.report.keys()
    assert report["groups"][0].keys() <= module.report["groups"][0].keys()


def test_a_recording_gives_its_calls_and_their_sizes():
    options = {"inputs": FORMAT2 / "calls", "backends": "tvm", "threads": 1}
    module = optimized(FILES / "ranges.onnx", CALLS["ranges"][1], **options)
    module.run(CALLS["ranges"][0])
    assert module.ranges.keys() == {"batch", "length"} and not module.stats["fallback_calls"]


@pytest.mark.parametrize("config", ["config.yaml", "experiment/resolved.yaml"])
def test_a_config_gives_its_settings(config):
    report = collage.optimize(FILES / "fixed.onnx", config=FILES / config).report
    assert (report["tolerance"]["rtol"], report["tolerance"]["atol"]) == (2e-4, 1e-6)
    assert (report["environment"]["threads"], report["search"]["level"]) == (1, "op")
    assert list(report["baselines"]) == ["tvm-tiled"]


def test_a_finished_experiment_is_not_measured_again(tmp_path, capsys):
    folder = shutil.copytree(FILES / "experiment", tmp_path / "experiment")
    assert main(["experiment", str(FILES / "config.yaml"), "-o", str(folder)]) == 0
    assert "done already" in capsys.readouterr().err
    (old,), (new,) = (
        json.loads((each / "results.json").read_text())["rows"]
        for each in (FILES / "experiment", folder)
    )
    assert {key: new[key] for key in old} == old


@pytest.mark.parametrize(
    ("name", "backend", "dims"), [("c-kernel", Hinge, {}), ("python-kernel", Powers, {"n": "1..9"})]
)
def test_a_plug_in_needs_no_change(name, backend, dims):
    options = {"backends": [backend], "dims": dims, "threads": 1}
    module = optimized(FILES / f"{name}.onnx", CALLS[name][-1], **options)
    assert backend.name in placed(module).values() and not failures(module)
