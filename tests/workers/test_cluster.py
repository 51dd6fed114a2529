"""Measuring on a real Dask scheduler and its workers, on loopback."""

import contextlib
import itertools
import os
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from dask_cluster import Dask
from models import failures, optimized, python, small_network

import collage
from collage.workers import cluster as clustering

distributed = pytest.importorskip("distributed")

OPTIONS = {"backends": "tvm,tvm-tiled,onnxruntime", "threads": 1}


@pytest.fixture
def dask(tmp_path):
    with contextlib.ExitStack() as stack:
        yield Dask(tmp_path, stack)


def span(seconds):
    start = time.time()
    time.sleep(seconds)
    return start, time.time()


def die_once(path):
    if not path.exists():
        path.write_text(str(os.getpid()))
        os.kill(os.getpid(), 9)
    return os.getpid()


@pytest.mark.slow
def test_a_worker_killed_midway_loses_no_candidate(dask, tmp_path, monkeypatch):
    dask.add_workers(2)
    alone = optimized(*small_network(), cache_dir=tmp_path / "alone", **OPTIONS).report
    submit, used = clustering.Cluster._submit, []

    def submit_then_kill(self, payload, address):
        future = submit(self, payload, address)
        if len(used) == 3:
            os.kill(self._client.run(os.getpid, workers=[address])[address], 9)
        used.append(address)
        return future

    monkeypatch.setattr(clustering.Cluster, "_submit", submit_then_kill)
    options = {"cluster": dask.address, "cache_dir": tmp_path / "spread"}
    module = optimized(*small_network(), **options, **OPTIONS)
    assert sorted(worker.poll() is None for worker in dask.workers) == [False, True]
    assert len(set(used)) == 2
    assert failures(module) == []
    assert (module.report["measured"], module.report["cached"]) == (alone["measured"], 0)


@pytest.mark.slow
def test_a_device_runs_one_task_at_a_time_and_a_lost_one_runs_again(dask, tmp_path):
    dask.add_workers(2)

    def spans(_):
        with clustering.Cluster(dask.address) as cluster:
            return [result for _, result in cluster.map(span, [0.2] * 3)]

    with ThreadPoolExecutor(2) as clients:
        times = sorted(pair for pairs in clients.map(spans, "ab") for pair in pairs)
    assert len(times) == 6
    assert all(end <= start for (_, end), (start, _) in itertools.pairwise(times))
    with clustering.Cluster(dask.address) as cluster:
        ((_, survivor),) = cluster.map(die_once, [tmp_path / "victim"])
        ((_, error),) = cluster.map(int, ["no number"])
    assert {survivor, int((tmp_path / "victim").read_text())} == {w.pid for w in dask.workers}
    assert isinstance(error, ValueError)


@pytest.mark.slow
def test_costs_are_keyed_by_the_workers_device_and_unlike_ones_are_never_mixed(
    dask, tmp_path, monkeypatch
):
    for name, count in (("Rare", 1), ("Common", 2)):
        rename = f"from collage.runtime import host\nhost.model_name = lambda: '{name} CPU'"
        (tmp_path / f"{name}.py").write_text(rename)
        dask.add_workers(count, "--preload", tmp_path / f"{name}.py")
    options = {"backends": "tvm", "threads": 1, "cache_dir": tmp_path / "cache"}
    here = optimized(*small_network(), **options).report
    there = optimized(*small_network(), cluster=dask.address, **options).report
    assert there["environment"]["device"] == "Common CPU" != here["environment"]["device"]
    assert (there["measured"], there["cached"]) == (here["measured"], 0)
    with clustering.Cluster(dask.address) as cluster:
        for worker in dask.workers[1:]:
            worker.kill()
        monkeypatch.setattr(clustering, "PATIENCE_SECONDS", 2.0)
        with pytest.raises(collage.UnavailableError, match="no suitable worker"):
            list(cluster.map(span, [0]))


def test_an_address_with_no_scheduler_is_explained(monkeypatch):
    monkeypatch.setattr(clustering, "_CONNECT_SECONDS", 1)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{closed.getsockname()[1]}"
        with pytest.raises(collage.OptionError, match="No Dask scheduler answers"):
            collage.optimize(small_network()[0], cluster=address, **OPTIONS)


def test_without_the_flag_dask_is_not_needed(tmp_path):
    script = """
import sys, collage, onnx.parser
sys.modules["distributed"] = sys.modules["dask"] = None
text = '<ir_version: 8, opset_import: ["": 17]> g (float[4] x) => (float[4] y) { y = Relu(x) }'
for cluster in (None, "tcp://127.0.0.1:1"):
    collage.optimize(onnx.parser.parse_model(text), backends="tvm", search="op", cluster=cluster)
    print("done")
"""
    done = python("-c", script, cwd=tmp_path)
    assert done.stdout == "done\n"
    assert "pip install '.[cluster]'" in done.stderr
