"""Calls and steps that wait together run together, and each gets what it would alone."""

import functools
import os
import shutil
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import decoders
import encoders
import numpy as np
import pytest
from c_calls import Library
from models import assert_same, expected, normal, ort, parse
from places import SUPPORT

import collage
from collage.optimizer.lower import stacks
from collage.tools.cli import main

OPTIONS = {"backends": "tvm-tiled", "search": "op"}
DEPTH, PREFIX, THREADS = 128, 576, 8


@functools.cache
def decoder():
    """It has enough weights to be batched, and with the prefix, enough of a cache to be shared."""
    model = decoders.grouped(DEPTH, 1000)
    return model, collage.optimize(model, dims={"seq": (1, 48), "past": (0, 900)}, **OPTIONS)


def step_of(tokens, seen):
    return {"input_ids": np.array([tokens]), "attention_mask": np.ones((1, seen), np.int64)}


def at_once(work, done, tries=200):
    """Threads do not always meet, so they try until they have."""
    barrier = threading.Barrier(THREADS)

    def run(number):
        barrier.wait()
        work(number)

    with ThreadPoolExecutor(THREADS) as pool:
        for _ in range(tries):
            list(pool.map(run, range(THREADS)))
            if done():
                return
    pytest.fail("too few calls were batched")


def script(session, past, seed):
    """What one thread does, and the reference's answers. It starts on a fork of the prefix."""
    rng, pasts, acts = np.random.default_rng(seed), [past], []
    for kind in rng.choice(["step"] * 8 + ["fail", "rewind", "fork", "drop"], 50):
        at = rng.integers(len(pasts))
        length = pasts[at]["past_k"].shape[2]
        count = rng.choice([1, 1, 1, 1, 2, 5, 40])
        step = step_of(rng.integers(50, size=count), length + count)
        if kind == "step" and length < 850:
            logits, *present = session.run(None, step | pasts[at])
            pasts[at] = dict(zip(past, present, strict=True))
            acts.append((kind, at, step, logits))
        elif kind == "fail":  # only a kernel finds this out, so it takes a batch down with it
            acts.append((kind, at, step | {"attention_mask": 0 * step["attention_mask"]}, None))
        elif kind == "rewind":
            pasts[at] = {name: rows[:, :, :-count].copy() for name, rows in pasts[at].items()}
            acts.append((kind, at, int(count), None))
        elif kind == "fork" or (kind == "drop" and len(pasts) > 1):
            pasts.append(pasts[at]) if kind == "fork" else pasts.pop(at)
            acts.append((kind, at, None, None))
    return acts


@pytest.mark.slow
@pytest.mark.parametrize("client", ["python", "c"])
def test_whatever_threads_do_each_conversation_gets_what_it_would_alone(client, tmp_path):
    model, module = decoder()
    library = Library(module.contents, tmp_path) if client == "c" else None
    session, rng = ort.InferenceSession(model.SerializeToString()), np.random.default_rng(0)
    past = dict.fromkeys(["past_k", "past_v"], np.zeros((1, 2, 0, DEPTH), "f"))
    roots, lock = [(library or module).stream(last) for last in (False, True)], threading.Lock()
    for seen in range(48, PREFIX + 1, 48):
        step = step_of(rng.integers(50, size=48), seen)
        past = dict(zip(past, session.run(None, step | past)[1:], strict=True))
        for root in roots:
            root.run(step)
    scripts = [script(session, past, seed) for seed in range(THREADS)]

    def play(number):
        with lock:  # in C, a stream takes one call at a time
            streams, answers = [roots[number % 2].fork()], []
        for kind, at, given, want in scripts[number]:
            if kind == "step":
                got = streams[at].run(given)["logits"].copy()
                answers.append((got, want[:, -1:] if number % 2 else want))
            elif kind == "fail":
                with pytest.raises((ValueError, collage.InputError), match="seqlens_k"):
                    streams[at].run(given)
            elif kind == "rewind":
                streams[at].rewind(given)
            else:
                streams.append(streams[at].fork()) if kind == "fork" else streams.pop(at)
        for got, want in answers:
            assert_same({"logits": got}, {"logits": want})

    def batched():
        return library.c.model_batched_calls(library.model) if library else module.batched_calls

    assert not batched()  # a lone caller has no company
    at_once(play, lambda: batched() > 200)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_the_native_code_is_clean_under_thread_sanitizer(tmp_path, monkeypatch):
    decoder()[1].save(tmp_path / "chat.collage")
    monkeypatch.setenv("CXX", "c++ -fsanitize=thread")
    assert main(["bundle", str(tmp_path / "chat.collage"), "--c", "-o", str(tmp_path)]) == 0
    source = SUPPORT / "c_streams.c"
    flags = "-fsanitize=thread", "-I.", "-L.", "-lchat", "-Wl,-rpath,.", "-pthread", "-lm"
    subprocess.run(["cc", source, *flags], cwd=tmp_path, check=True)
    fixed = ["setarch", os.uname().machine, "-R"]  # older sanitizers cannot take every layout
    done = subprocess.run([*fixed, "./a.out"], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("middle", "end", "rewrites"),
    [
        ("flat product", "first", "on"),
        ("sequence first", "everything", "off"),
        ("across the batch", "plain mean", "off"),
        ("quantizer", "everything", "off"),
    ],
)
def test_texts_of_any_lengths_do_not_affect_each_other(middle, end, rewrites, monkeypatch):
    monkeypatch.setattr(stacks, "_WORTH_SHARING", 1)
    model = encoders.encoder(middle=middle, end=end)
    module = collage.optimize(model, dims="b=1..2 s=1..24", rewrites=rewrites, **OPTIONS)
    shapes = [[3], [16], [5, 2], [1], [24], [7, 7], [9], [4]]
    calls = [encoders.batch(lengths, seed=seed) for seed, lengths in enumerate(shapes)]
    calls[-1]["mask"][0, 1] = 2  # which a packed program passes on to the plain one
    alone = [module.run(call) for call in calls]
    if middle != "quantizer":  # which magnifies rounding
        assert_same(alone[2], expected(model, calls[2]))

    def ask(number):
        for got in [module.run(calls[number]) for _ in range(20)]:
            assert_same(got, alone[number])

    at_once(ask, lambda: module.batched_calls > 100, 2000)


def test_only_work_that_is_by_rows_is_shared(monkeypatch):
    text = """g (float[n,512] x, float[512] bias) => (y, z) {
        p = MatMul(x, w)  y = Softmax<axis=0>(p)  z = Add(p, bias) }"""
    model = parse(text, w=normal(512, 512) / 20)
    module = collage.optimize(model, dims="n=1..4", **OPTIONS)
    program = module.contents.program
    (rows,) = program.stacking.instructions
    assert (rows.symbol, rows.most, str(rows.count)) == ("n", 4, "n")
    operands = program.instructions[rows.instruction].operands
    assert any(program.operands[at].kind == "weight" for at in operands)
    apart = collage.optimize(model, dims="n=1..4", batching=False, **OPTIONS)
    assert apart.contents.program.stacking is None


def private_bytes():
    lines = Path("/proc/self/smaps_rollup").read_text().splitlines()
    return next(int(line.split()[1]) << 10 for line in lines if line.startswith("Anonymous"))


@pytest.mark.slow
def test_forks_share_a_long_prefix_and_see_what_was_written_over_it():
    model, module = decoder()
    root, rng = module.stream(), np.random.default_rng(0)
    for seen in range(48, PREFIX + 1, 48):
        root.run(step_of(rng.integers(50, size=48), seen))
    root.fork().run(step := step_of([7], PREFIX + 1))
    before, forks = private_bytes(), [root.fork() for _ in range(100)]
    answers = [each.run(step) for each in forks]
    assert private_bytes() - before < 100 * (4 * PREFIX * DEPTH * 4) / 10
    assert_same(answers[-1], {"logits": expected(model, step | root.state)["logits"]})
    padded = step_of([9], PREFIX + 2)
    padded["attention_mask"][0, 100:] = 0  # so that the new row goes among the prefix's
    forks[0].run(padded)
    assert_same(forks[0].fork().state, forks[0].state)
    assert not np.array_equal(*(each.state["past_k"][:, :, :PREFIX] for each in forks[:2]))
