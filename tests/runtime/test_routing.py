"""A call that fails a guard is run again on a program that assumes nothing."""

from dataclasses import replace

import decoders
import numpy as np
import pytest
from c_calls import Library
from decoders import DIMS, Conversation
from handmade import with_guard
from models import assert_same, expected, normal, parse

import collage
from collage.errors import GuardFailed
from collage.runtime.format import archive
from collage.runtime.jobs import Bench
from collage.runtime.packing import Weight

OPTIONS = {"backends": "tvm-tiled", "search": "op"}
MODEL = parse("g (float[n,8] x) => (float[n,20] y) { y = MatMul(x, w) }", w=normal(8, 20))
USUAL, HUGE = {"x": normal(3, 8)}, {"x": normal(3, 8) + 1000}


@pytest.fixture(scope="module")
def both():
    """A module with a guard, and the same with none, whose weights have other names."""
    plain = collage.optimize(MODEL, dims="n=1..8", **OPTIONS).contents
    fast, program = with_guard(plain, "*DATA(float, 0) > 99"), plain.program
    weights = tuple(replace(each, source=f"plain {each.source}") for each in program.weights)
    more = {f"plain {name}": array for name, array in plain.weights.items()}
    fast = replace(fast, weights=plain.weights | more)
    return fast, replace(
        plain.every_branch[0], program=replace(program, weights=weights), others=()
    )


@pytest.mark.parametrize("home", ["plain", "branches"])
def test_the_plain_program_is_loaded_late_and_counted(both, home, tmp_path, monkeypatch):
    fast, plain = both
    contents = replace(fast, **{home: plain.program if home == "plain" else (plain,)})
    archive.write(contents, tmp_path / "m")
    packed, pack = [], Weight.pack
    monkeypatch.setattr(Weight, "pack", lambda w, a: packed.append(w.source) or pack(w, a))
    module, y = collage.load(tmp_path / "m"), np.zeros((3, 20), "f")
    assert_same(module.run(USUAL), expected(MODEL, USUAL))
    assert set(packed) == {"w"}
    for call in (HUGE, USUAL, {"x": HUGE["x"].astype(">f4")}):
        want = expected(MODEL, {"x": call["x"].astype("f")})
        assert_same(module.run(call), want)
        module.run(call, into={"y": y})
        assert_same({"y": y}, want)
    assert packed.count("plain w") == 1
    assert module.stats == {"calls": 7, "fallback_calls": 0, "guarded_calls": 4}


def test_with_no_plain_program_an_engine_serves_it_and_alone_it_raises(both):
    fast, _ = both
    with pytest.warns(UserWarning, match="assume"):
        assert_same(collage.Module(fast).run(HUGE), expected(MODEL, HUGE))
    with pytest.raises(GuardFailed):
        Bench("cpu", 1).evaluate(fast.program, fast.weights, HUGE, {"n": 3})


@pytest.mark.slow
@pytest.mark.parametrize("in_place", [True, False])
def test_a_streams_state_stays_right(in_place):
    model = decoders.grouped()
    contents = collage.optimize(model, dims=DIMS, **OPTIONS).contents
    plain = contents.program if in_place else replace(contents.program, in_place={})
    module = collage.Module(replace(with_guard(contents, "*DATA(long, 0) == 7"), plain=plain))
    stream, talk = module.stream(), Conversation(model)
    for count, first in ((5, 7), (1, 0), (1, 7), (4, 7), (2, 0), (1, 0)):
        step = talk.step(count)
        step["input_ids"][0, 0] = first
        assert_same(stream.run(step), talk.follow(expected(model, talk.call(step))))
    assert_same(stream.state, talk.past)
    assert module.stats == {"calls": 6, "fallback_calls": 0, "guarded_calls": 3}


@pytest.mark.slow
def test_a_c_library_takes_the_plain_path_too(both, tmp_path):
    fast, plain = both
    library = Library(replace(fast, plain=plain.program), tmp_path)
    for call in (USUAL, HUGE, USUAL):
        assert_same(library.run(call), expected(MODEL, call))
    counts = library.c.model_calls(library.model), library.c.model_guarded_calls(library.model)
    assert counts == (3, 1)
