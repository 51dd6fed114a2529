"""A stream keeps a model's state, and whatever happens, that state stays right."""

import concurrent.futures
import copy
import functools

import decoders
import numpy as np
import pytest
from decoders import DIMS, Conversation
from models import assert_same, expected, failures, normal, parse, placed

import collage
from collage.tools.cli import main

MODELS = {
    "grouped": decoders.grouped,
    "concatenating": decoders.concatenating,
    "repeating": functools.partial(decoders.concatenating, 2),
    "merged": decoders.merged,
}


@functools.cache
def built(name, backends="tvm-tiled"):
    model = MODELS[name]()
    return model, collage.optimize(model, dims=DIMS, backends=backends, search="op")


def say(stream, talk, *counts):
    for count in counts:
        step = talk.step(count)
        assert_same(stream.run(step), talk.follow(expected(talk.model, talk.call(step))))


@pytest.mark.parametrize(
    "name", ["grouped", *(pytest.param(n, marks=pytest.mark.slow) for n in list(MODELS)[1:])]
)
@pytest.mark.slow
def test_a_saved_decoder_keeps_its_cache_in_place(name, tmp_path):
    model, module = built(name)
    assert failures(module) == []
    assert module.report["state"]["in_place"] == ["past_k", "past_v"]
    module.save(tmp_path / "m.collage")
    stream, talk = (module := collage.load(tmp_path / "m.collage")).stream(), Conversation(model)
    say(stream, talk, 7, 1, 1, 20, 20, 1, 19, 1, 1)
    assert_same(stream.state, talk.past)
    stream.reset()
    say(stream, talk := Conversation(model, 1), 1, 3, 1)
    call = talk.call(talk.step(2))
    assert_same(module.run(call), expected(model, call))
    assert module.stats == {"calls": 13, "fallback_calls": 0, "guarded_calls": 0}


def test_a_stream_works_on_an_engine_too():
    model, module = built("grouped", "onnxruntime")
    assert module.report["state"]["in_place"] == []
    say(module.stream(), Conversation(model), 5, 1, 1)
    step = Conversation(model).step(5)
    assert_same(
        module.stream(last=True).run(step), {"logits": module.stream().run(step)["logits"][:, -1:]}
    )


def test_a_step_that_fails_changes_nothing():
    model, module = built("grouped")
    say(stream := module.stream(), talk := Conversation(model), 6, 1)
    step = talk.step(3)
    for wrong, words in [
        ({"input_ids": step["input_ids"] + 50}, "indexes a table of 50"),
        ({"attention_mask": step["attention_mask"][:, 1:]}, "Make them agree"),
        ({"attention_mask": step["attention_mask"] * 0}, "seqlens_k"),
        ({"inputs": step["input_ids"]}, "'inputs' is not an input"),
    ]:
        with pytest.raises(collage.InputError, match=words):
            stream.run(step | wrong)
        assert_same(stream.state, talk.past)
    say(stream, talk, 3, 1)


def test_a_step_that_fails_after_writing_its_rows_changes_nothing():
    model = decoders.concatenating()
    extra = parse(
        "g (int64[1] pick) => (picked) { next = Add(pick, pick)  picked = Gather(logits, next) }"
    )
    for part in ("input", "node", "output"):
        getattr(model.graph, part).extend(getattr(extra.graph, part))
    options = {"dims": DIMS, "backends": "tvm-tiled", "search": "op"}
    talk = Conversation(model)
    call = talk.call(talk.step(2)) | {"pick": decoders.ints(0)}
    stream = (module := collage.optimize(model, inputs=call, **options)).stream()
    assert module.report["state"]["in_place"]
    for count in (4, 1, 2):
        with pytest.raises(collage.InputError, match="outside its table"):
            stream.run(talk.step(count + 1) | {"pick": decoders.ints(3)})
        step = talk.step(count) | {"pick": decoders.ints(0)}
        assert_same(stream.run(step), talk.follow(expected(model, talk.call(step))))


def test_a_step_past_the_range_is_refused_and_changes_nothing():
    model, module = built("grouped")
    say(stream := module.stream(), talk := Conversation(model), 20, 20, 20)
    with pytest.raises(collage.RangeError, match=r"seq=21.*wider --dim. The stream is as it was"):
        stream.run(talk.step(21))
    say(stream, talk, 10, 20)
    with pytest.raises(collage.RangeError, match=r"past=90, but the module is for 0\.\.70"):
        stream.run(talk.step(1))
    assert_same(stream.state, talk.past)
    assert module.stats["fallback_calls"] == 0


def test_streams_do_not_disturb_each_other():
    model, module = built("grouped")
    pairs = [(module.stream(), Conversation(model, seed)) for seed in range(4)]
    for counts in ((3, 9), (1, 1), (5, 1), (1, 2)):
        for pair, count in zip(pairs, counts, strict=False):
            say(*pair, count)
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda pair: say(*pair, 4, *[1] * 12), pairs))
    del pairs  # their memory goes to the next
    say(module.stream(), Conversation(model, 9), 2, 1)


def test_a_stream_can_go_on_from_another_and_give_only_the_last_position():
    model, module = built("grouped")
    say(first := module.stream(), talk := Conversation(model), 6)
    second, state = module.stream(last=True), first.state
    for count in (9, 1, 4):
        want = talk.follow(expected(model, talk.call(step := talk.step(count))))
        assert_same(second.run(step | state), {"logits": want["logits"][:, -1:]})
        state = {}
    assert first.state["past_k"].shape[2] == 6
    assert "collage/last" in module.contents.program.symbols


def test_sizes_that_follow_from_others_need_not_be_given():
    notes = " ".join(built("grouped")[1].report["notes"])
    assert "'attention_mask' is taken to be past+seq" in notes and "head is taken to be 16" in notes


def test_other_state_is_named_by_a_flag(tmp_path, capsys):
    text = """g (float[1,1,8] x, float[1,1,20] h0, float[1,1,20] c0) => (y, hn, cn) {
        y, hn, cn = LSTM<hidden_size=20>(x, w, r, "", "", h0, c0) }"""
    model = parse(text, w=normal(1, 80, 8), r=normal(1, 80, 20) / 4)
    (tmp_path / "m.onnx").write_bytes(model.SerializeToString())
    flags = ["--backends", "tvm-tiled", "--search", "op", "-o", str(tmp_path / "m.collage")]
    assert main(["optimize", str(tmp_path / "m.onnx"), *flags, "--state", "*n=*0"]) == 0
    assert "a stream keeps 2 values" in capsys.readouterr().out
    module = collage.load(tmp_path / "m.collage")
    stream, state = module.stream(), dict.fromkeys(["h0", "c0"], np.zeros((1, 1, 20), "f4"))
    for seed in range(3):
        want = expected(model, (step := {"x": normal(1, 1, 8, seed=seed)}) | state)
        state = {"h0": want.pop("hn"), "c0": want.pop("cn")}
        assert_same(stream.run(step), want)
    assert placed(module) == {"y": "tvm-tiled"}
    for flag, words in [
        ("z*=*0", "matches no output"),
        ("hn=h", "'h', which is no input"),
        ("*n=h0", "as many"),
    ]:
        with pytest.raises(collage.OptionError, match=words):
            collage.optimize(model, state=flag)


def forget(talk, count):
    talk.past = {name: rows[:, :, : rows.shape[2] - count] for name, rows in talk.past.items()}


@pytest.mark.parametrize(
    ("name", "backends"),
    [
        ("grouped", "tvm-tiled"),
        ("grouped", "onnxruntime"),
        pytest.param("merged", "tvm-tiled", marks=pytest.mark.slow),
    ],
)
def test_a_stream_can_be_rewound_and_forked(name, backends):
    model, module = built(name, backends)
    with pytest.raises(collage.InputError, match="has 0 positions"):
        module.stream().fork().rewind(1)
    say(stream := module.stream(), talk := Conversation(model), 7, 3)
    other, theirs = stream.fork(), copy.deepcopy(talk)
    for count in (0, 2, np.int64(1)):
        stream.rewind(count), forget(talk, count)
    assert_same(stream.state, talk.past)
    for wrong, words in [(8, "has 7 positions"), (-1, "0 or more"), (1.5, "number of positions")]:
        with pytest.raises(collage.InputError, match=words):
            stream.rewind(wrong)
    say(stream, talk, 1, 4)
    stream.rewind(12), forget(talk, 12)
    say(stream, talk, 2, 1)
    del stream
    say(other, theirs, 2, 1)


def test_state_that_is_no_plain_cache_can_be_forked_but_not_rewound():
    text = """g (float[1,4] x, float[past,4] past_a) => (y, float[total,4] present_a) {
        faded = Mul(past_a, half)  present_a = Concat<axis=0>(faded, x)
        y = ReduceSum(present_a) }"""
    module = collage.optimize(parse(text, half=np.float32(0.5)), dims="past=0..9", backends="tvm")
    (stream := module.stream()).run(step := {"x": np.ones((1, 4), "f")})
    other = stream.fork()
    with pytest.raises(collage.InputError, match=r"'past_a' is no cache.*Keep a fork"):
        stream.rewind(1)
    sums = [each.run(step)["y"].item() for each in (stream, stream, stream, other)]
    assert sums == [6, 7, 7.5, 6]
