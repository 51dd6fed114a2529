"""A kernel that was built for one thread has tasks for any team, and gives the same bits."""

import ctypes
import dataclasses
import functools
import re

import numpy as np
import pytest
from decoders import fused, ints
from encoders import batch, encoder
from kernel_support import assert_right, offered, run
from models import Text, assert_same, expected, normal, optimized, parse, python
from operators import conv
from places import ROOT

import collage
from collage.runtime import host
from collage.runtime.native.library import native


class Team:
    """Tells kernels that there are `size` threads, and notes the loops that they announce."""

    def __init__(self):
        self.size, self.loops = 1, []
        self.calls = {
            "threads": ctypes.CFUNCTYPE(ctypes.c_int)(lambda: self.size),
            "announce": ctypes.CFUNCTYPE(None, ctypes.c_int64)(self.loops.append),
        }

    def during(self, size, work):
        self.size = size
        self.loops.clear()
        return work(), list(self.loops)


@pytest.fixture
def team(monkeypatch):
    team, usual = Team(), native().entry
    own = {name: ctypes.cast(call, ctypes.c_void_p).value for name, call in team.calls.items()}
    monkeypatch.setattr(native(), "entry", lambda name: own.get(name) or usual(name))
    return team


def loops_by_team(team, model, inputs, wanted, sizes=(1, 2, 7, 16)):
    """The iterations of each loop of the first such candidate, which is right on every team."""
    catalog, candidates = offered(model)
    chosen = next(c for c in candidates if re.search(wanted, f"{c.match.pattern} {c.variant.name}"))
    calls = run(model, [inputs] * len(sizes), catalog, [chosen])
    found = {size: team.during(size, lambda: next(calls)) for size in sizes}
    calls.close()
    results = [(c, got, values[name]) for (c, name, got, values), _ in found.values()]
    assert_right(results, 1e-4)
    assert len({got.tobytes() for _, got, _ in results}) == 1
    return {size: loops for size, (_, loops) in found.items()}


def test_attention_cuts_its_heads_only_as_far_as_the_team_needs(team):
    t = Text()
    scores = t.op("MatMul", t.input(4, 130, 16), t.input(4, 16, 40))
    t.output(t.op("MatMul", t.op("Softmax", scores), t.input(4, 40, 16)))
    loops = loops_by_team(team, t.model(), t.inputs, "attention", (1, 2, 16, 64))
    assert loops == {1: [4], 2: [4], 16: [16], 64: [24]}


def test_a_separable_convolution_has_a_band_for_each_thread(team, monkeypatch):
    small = dataclasses.replace(host.processor(), l2_bytes=4096)
    monkeypatch.setattr(host, "processor", lambda: small)
    t = Text()
    wide = t.op("Relu", conv(t, t.input(1, 12, 19, 11), 12, 44, (1, 1)))
    t.output(conv(t, conv(t, wide, 44, 44, (3, 3), 44, pads=[1] * 4), 44, 12, (1, 1)))
    loops = loops_by_team(team, t.model(), t.inputs, "separable", (1, 2, 7, 64))
    assert loops == {1: [1], 2: [2], 7: [7], 64: [19]}


def test_edges_have_a_part_for_each_thread(team):
    text = """g (int64[40] sources, int64[40,1] targets, float[9,7] x, float[11,7] start) => (y) {
        rows = Gather(x, sources)  places = Expand(targets, shape)
        y = ScatterElements<reduction="add">(start, places, rows) }"""
    inputs = {"sources": np.arange(40) % 9, "targets": np.arange(40).reshape(40, 1) % 11}
    inputs |= {"x": normal(9, 7), "start": normal(11, 7)}
    loops = loops_by_team(team, parse(text, shape=np.array([40, 7])), inputs, "edges")
    assert loops == {1: [1], 2: [2], 7: [7], 16: [16]}


def test_winograd_takes_a_stage_at_a_time_when_its_blocks_are_too_few(team, monkeypatch):
    small = dataclasses.replace(host.processor(), l2_bytes=4096)
    monkeypatch.setattr(host, "processor", lambda: small)
    t = Text()
    t.output(conv(t, t.input(1, 32, 28, 27), 32, 32, (3, 3), pads=[1] * 4))
    loops = loops_by_team(team, t.model(), t.inputs, "winograd 4.* by")
    assert loops == {1: [3], 2: [3], 7: [30] * 3, 16: [66] * 3}


def test_one_token_has_more_parts_of_a_longer_cache(team):
    text = """g (float[1,1,64] q, float[1,1,32] k, float[1,1,32] v, float[1,2,p,16] past_k,
        float[1,2,p,16] past_v, int32[1] last) => (y, present_k, present_v) {
        past = Shape<start=2, end=3>(past_k)  all = Add(past, one)  total = Cast<to=6>(all)
        y, present_k, present_v = com.microsoft.GroupQueryAttention<num_heads=4, kv_num_heads=2>(
            q, k, v, past_k, past_v, last, total) }"""

    def token(past):
        call = {"q": normal(1, 1, 64), "k": normal(1, 1, 32), "v": normal(1, 1, 32, seed=1)}
        call |= {"past_k": normal(1, 2, past, 16), "past_v": normal(1, 2, past, 16, seed=1)}
        return call | {"last": np.int32([past])}

    model, settings = fused(text, one=ints(1)), {"backends": "tvm-tiled", "threads": 1}
    module = optimized(model, token(100), **settings, inputs=token(100), race=False)
    for past, parts in ((100, 1), (2047, 8), (9999, 32)):
        got, loops = team.during(16, functools.partial(module.run, token(past)))
        assert_same(got, expected(model, token(past)))
        assert loops[-1] == 2 * parts


@pytest.mark.slow
def test_packed_attention_cuts_its_heads_for_a_large_team(team):
    call = batch([80, 17])
    settings = {"backends": "tvm-tiled", "threads": 1, "race": False}
    module = optimized(encoder(end="first"), call, **settings, rewrites={"packing": "on"})
    (few, alone), (many, shared) = (team.during(n, lambda: module.run(call)) for n in (1, 16))
    assert sum(shared) > sum(alone)
    assert few["y"].tobytes() == many["y"].tobytes()


def test_an_untuned_kernel_announces_its_loop_too(team):
    model = parse("g (float[96,512] x) => (float[96,512] y) { y = Neg(x) }")
    call = {"x": normal(96, 512)}
    module = optimized(model, call, backends="tvm", threads=1, race=False)
    assert team.during(16, lambda: module.run(call))[1] == [96]


def test_the_scaling_script_finds_the_pieces_of_each_team(tmp_path):
    model = parse("g (float[96,512] x) => (float[96,512] y) { y = Neg(x) }")
    collage.optimize(model, backends="tvm", threads=1, race=False).save(tmp_path / "m")
    script = "scripts.benchmarks.scaling"
    done = python("-m", script, tmp_path / "m", "--cores", 2, 16, "--runs", 1, cwd=ROOT)
    assert done.returncode == 0, done.stderr
    assert re.findall(r"\(tvm\): (\d+)", done.stdout) == ["32", "96"]
