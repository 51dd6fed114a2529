"""What nobody reads is not computed, and no answer changes for it."""

import contextlib
import random
from dataclasses import replace

import encoders
import numpy as np
import pytest
from encoders import APART, ENDS, HIDING, MASKS, MIDDLES, awkward, batch, encoder
from models import assert_same, expected, failures, normal, parse

import collage
from collage.errors import GuardFailed
from collage.graph.rows import independent
from collage.optimizer.accuracy.reference import OnnxRuntimeReference
from collage.optimizer.frontend.job import prepare, rewritten
from collage.optimizer.report.terminal import summary
from collage.optimizer.rewrites.rule import raced_rules
from collage.runtime.format import archive
from collage.settings.options import Options

RANGES = {"b": "1..4", "s": f"1..{encoders.LONGEST}"}


def with_rules(model, call, **settings):
    """The cleaned model after each rule that applies."""
    options = Options.parse(inputs=call, **settings)
    job, used = prepare(model, options), {}
    for name in ("last-layer", "packing"):
        try:
            used[name] = (job := rewritten(job, raced_rules()[name], options)).model
        except NotImplementedError:
            continue
    return used


def rows_multiplied(model):
    """By the name of each weight, the rows of its product, as text."""
    products = (n for n in model.nodes if n.op_type == "MatMul" and n.input[1] in model.constants)
    return {node.input[1]: str(model.spec(node.input[0]).dims[:-1]) for node in products}


@pytest.mark.parametrize("seed", range(4))
def test_random_encoders_keep_their_answers(seed):
    rng, served = random.Random(seed), 0
    for number in range(seed * 9, seed * 9 + 9):
        mask, middle = list(MASKS)[number % 9], list(MIDDLES)[(number + seed * 2) % 9]
        parts = mask, middle, rng.choice(list(ENDS)), rng.random() < 0.4
        fixed = rng.choice([None, None, 1, 3])
        model = encoder(*parts, f"{fixed},9" if fixed else "b,s")
        calls = [batch([9, 4, 7][:fixed], 9), *awkward(fixed or 3).values()]
        for own in with_rules(model, calls[2], dims=None if fixed else RANGES).values():
            answers = OnnxRuntimeReference(own, 1).attempts(calls, ["y"])
            for call, got in zip(calls, answers, strict=True):
                if not isinstance(got, GuardFailed):
                    assert isinstance(got, dict), (parts, fixed, got)
                    np.testing.assert_allclose(
                        got["y"], expected(model, call)["y"], atol=1e-4, err_msg=str((parts, fixed))
                    )
                    served += 1
    assert served > 15


@pytest.mark.parametrize("mask", MASKS)
def test_every_spelling_of_a_mask_is_seen_through(mask):
    model = encoder(mask, APART[len(mask) % 4], "first", merged=len(mask) % 2)
    used = with_rules(model, batch([9, 4]), dims=RANGES)
    assert ("packing" in used) == (mask in HIDING)
    rows = rows_multiplied(used.get("packing", used["last-layer"]))
    assert rows["hqw"] == rows["how"] == "(b, 1)"
    assert all((rows[name] == "(1, size2)") == (mask in HIDING) for name in ("x1qw", "x1ow", "hkw"))


@pytest.mark.parametrize("middle", sorted(MIDDLES.keys() - APART))
def test_rows_that_affect_each_other_are_all_computed(middle):
    model = encoder(middle=middle, end="masked mean")
    rows = rows_multiplied(with_rules(model, batch([9, 4]), dims=RANGES)["packing"])
    assert rows["x1ow"] == "(b, s)" and rows["x1kw"] == rows["how"] == "(1, size2)"


def test_a_batch_is_known_to_be_independent_only_if_it_is():
    for middle in MIDDLES:
        options = Options.parse(dims=RANGES, dry_run=True)
        model = prepare(encoder("gathered", middle, "masked mean", merged=True), options).model
        found = {symbol.name: independent(model, symbol) for symbol in model.symbols}
        assert found == {"b": middle not in ("quantizer", "across the batch"), "s": False}, middle


def optimized(model, **options):
    calls = [batch([70, 9, 33]), batch([5, 3])]
    usual = {"backends": "tvm-tiled", "search": "op", "dims": RANGES, "threads": 2}
    return collage.optimize(model, inputs=calls, rewrites="on", **usual | options)


@pytest.mark.parametrize(
    ("parts", "read", "guarded"),
    [
        (("expanded",), "y[mask]", {"empty", "twos"}),
        pytest.param(
            ("relative", "gate", "first"), None, {"empty", "twos", "left"}, marks=pytest.mark.slow
        ),
        pytest.param(
            ("causal", "nothing", "masked mean", True),
            None,
            {"empty", "twos"},
            marks=pytest.mark.slow,
        ),
        pytest.param(("relative",), None, {"empty", "twos"}, marks=pytest.mark.slow),
    ],
)
def test_a_packed_module_is_right_on_any_mask(parts, read, guarded, tmp_path):
    model = encoder(*parts)
    optimized(model, read=read).save(tmp_path / "m.collage")
    module, plain = collage.load(tmp_path / "m.collage"), set()
    assert {"name": "packing", "used": True}.items() <= module.report["rewrites"][1].items()
    sizes = {"one": batch([1]), "long": batch([80, 1, 17, 65]), "padded": batch([3], 40)}
    for name, call in (awkward() | sizes).items():
        want, before = expected(model, call), module.stats["guarded_calls"]
        want["y"] = want["y"] * (call["mask"][..., None] != 0) if read else want["y"]
        assert_same(module.run(call), want)
        plain |= {name} if module.stats["guarded_calls"] > before else set()
    assert plain == guarded and module.stats["fallback_calls"] == 0


@pytest.mark.slow
def test_no_engine_is_given_the_operators_that_packing_adds():
    module = optimized(encoder("relative"), backends="tvm-tiled,onnxruntime")
    refused = [row for row in module.report["rejected"] if row["backend"] == "onnxruntime"]
    assert any("no ONNX form" in row["reason"] for row in refused) and not failures(module)


@pytest.mark.parametrize(
    ("read", "kept"),
    [
        ("y[:, 0]", [np.s_[:, 0]]),
        (" y [ :,-1 ]", [np.s_[:, -1]]),
        (["y[1, 1:-1, :2]", "y[:, :, -1:]"], [np.s_[1, 1:-1, :2], np.s_[:, :, -1:]]),
    ],
)
def test_what_is_not_read_is_zero_on_an_engine_too(read, kept):
    model = parse("g (float[2,n,3] x) => (y, z) { y = Neg(x)  z = Abs(y) }")
    module = collage.optimize(model, backends="tvm", search="op", dims="n=2..4", read=read)
    for size in (4, 6):
        x, y = np.ones((2, size, 3), "f"), np.zeros((2, size, 3), "f")
        for part in kept:
            y[part] = -1
        with pytest.warns(UserWarning) if size > 4 else contextlib.nullcontext():
            assert_same(module.run({"x": x}), {"y": y, "z": x})


@pytest.mark.parametrize(
    ("read", "words"),
    [
        ("y", "such as 'hidden"),
        ("y[::2]", "such as 'hidden"),
        ("yy[mask]", "no output of the model. Did you mean 'y'"),
        ("y[masks]", "no input of the model. Did you mean 'mask'"),
        ("y[:, :, :, 0]", "has 4 axes"),
        ("y[:, 9]", "does not fit the output"),
    ],
)
def test_a_wrong_read_is_refused_with_the_fix(read, words):
    with pytest.raises(collage.OptionError, match=words):
        collage.optimize(encoder(sizes="2,9"), read=read, dry_run=True)


@pytest.mark.slow
def test_the_summary_gives_the_flag_that_would_pay():
    call = batch([80, 2, 3, 2])
    options = {"backends": "tvm-tiled", "search": "op", "rewrites": "off", "inputs": call}
    report = collage.optimize(encoder(sizes="4,80"), **options).report
    assert report["could_read"]["read"] == ["y[mask]"]
    assert "--read 'y[mask]' would make this about" in summary(report)


def test_a_batch_in_pieces_gives_the_whole_one_s_answers(tmp_path):
    text = """g (float[b,5] x, int64[b] at, float[5] shift) => (y, z) {
        y = Add(x, shift)  z = Gather(table, at) }"""
    model = parse(text, table=normal(4, 4096))
    made = collage.optimize(model, backends="tvm", search="op", dims="b=1..40").contents
    assert made.pieces.inputs == ("x", "at")
    archive.write(replace(made, pieces=replace(made.pieces, elements=20)), tmp_path / "m.collage")
    module = collage.load(tmp_path / "m.collage", threads=1)
    for rows in (1, 4, 5, 39, 40):
        call = {"x": normal(rows, 5), "at": np.arange(rows) % 4, "shift": normal(5)}
        own = np.empty((rows, 5), "f")
        assert_same(module.run(call), want := expected(model, call))
        assert_same(module.run(call, into={"y": own}) | {"y": own}, want)
    assert module.stats == {"calls": 10, "fallback_calls": 0, "guarded_calls": 0}
    with pytest.raises(collage.InputError, match="holds 4"):
        module.run(call | {"at": np.r_[call["at"][1:], 4]})


def test_a_batch_whose_rows_affect_each_other_stays_whole():
    model = parse("g (float[b,5] x) => (y) { y = Softmax<axis=0>(x) }")
    assert not collage.optimize(model, backends="tvm", search="op", dims="b=1..9").contents.pieces
