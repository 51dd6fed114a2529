"""The last check, on models that round what they compute, and the reference that it goes by."""

import numpy as np
import pytest
from decoders import DIMS, angles, fused, ints
from models import failures, normal, parse

import collage
from collage.optimizer import pipeline
from collage.optimizer.accuracy.checks import Checks
from collage.optimizer.accuracy.reference import OnnxRuntimeReference
from collage.optimizer.frontend.plan import planned
from collage.optimizer.report import terminal
from collage.runtime.compare import Tolerance, compare
from collage.settings.options import Options

LAYERS, WIDTH = 3, 64


def quantized_decoder():
    """As onnxruntime-genai's builder writes one in 4 bits, with products that may round."""
    rng, weights, lines = np.random.default_rng(0), {}, []

    def product(name, x, columns):
        weights[name] = rng.integers(0, 256, (columns, WIDTH // 32, 16), np.uint8)
        weights[f"{name}_s"] = normal(columns * WIDTH // 32, seed=len(weights)) / 40
        settings = f"K={WIDTH}, N={columns}, bits=4, block_size=32, accuracy_level=4"
        return f"com.microsoft.MatMulNBits<{settings}>({x}, {name}, {name}_s)"

    for n in range(LAYERS):
        lines.append(f"""n{n} = SimplifiedLayerNormalization<axis=-1, epsilon=1e-5>(h{n}, gain)
            qkv{n} = {product(f"in{n}", f"n{n}", 2 * WIDTH)}
            a{n}, present_k{n}, present_v{n} = com.microsoft.GroupQueryAttention<
                num_heads=4, kv_num_heads=2, do_rotary=1>(
                qkv{n}, "", "", past_k{n}, past_v{n}, last, length, cos, sin)
            o{n} = {product(f"out{n}", f"a{n}", WIDTH)}  h{n + 1} = Add(h{n}, o{n})""")
    pasts, presents = (
        ", ".join(f"float[1,2,{rows},16] {name}_{kind}{n}" for n in range(LAYERS) for kind in "kv")
        for rows, name in (("past", "past"), ("total", "present"))
    )
    text = f"""g (int64[1,seq] input_ids, int64[1,total] attention_mask, {pasts})
        => (float[1,seq,50] logits, {presents}) {{
        h0 = Gather(table, input_ids)
        count = ReduceSum<keepdims=0>(attention_mask, second)  less = Sub(count, second)
        last = Cast<to=6>(less)  shape = Shape(attention_mask)  t = Gather(shape, one)
        length = Cast<to=6>(t)  {" ".join(lines)}
        logits = {product("head", f"h{LAYERS}", 50)} }}"""
    weights |= {"table": normal(50, WIDTH), "gain": 1 + normal(WIDTH) / 10, **angles(100, 8)}
    return fused(text, **weights, second=ints(1), one=np.int64(1))


SETTINGS = {"dims": DIMS, "backends": "tvm-tiled", "search": "op", "threads": 1}


def test_a_decoder_that_rounds_is_checked_on_a_cache_of_its_own():
    job = planned(quantized_decoder(), Options.parse(**SETTINGS), lambda: "cpu").parts[0].job
    shorter, *_, longest = sorted(
        (call["past_v0"] for call in job.samples if call["past_v0"].size), key=np.size
    )
    assert longest.shape[2] == 70
    np.testing.assert_array_equal(shorter, longest[:, :, : shorter.shape[2]])
    # The first layer's values depend on the token alone, and there are only 50 tokens.
    assert 20 < len(np.unique(longest[0, 0].round(4), axis=0)) <= 50


@pytest.mark.slow
def test_a_quantized_decoder_with_two_layers_swapped_fails_the_last_check(monkeypatch):
    module = collage.optimize(quantized_decoder(), **SETTINGS)
    report = module.report
    assert max(report["max_error"].values()) <= report["tolerance"]["rtol"] <= 0.15
    assert "no product's input rounded" in report["reference"] and not failures(module)

    def with_layers_swapped(contents, *arguments):
        """Each group is still right by itself, so no other check can see it."""
        for own, other in (("in1", "in2"), ("out1", "out2")):
            for a, b in ((own, other), (f"{own}_s", f"{other}_s")):
                contents.weights[a], contents.weights[b] = contents.weights[b], contents.weights[a]
        outcomes.append(verify(contents, *arguments))
        raise collage.CheckError(outcomes[-1].fault)

    verify, outcomes = pipeline.verify, []
    monkeypatch.setattr(pipeline, "verify", with_layers_swapped)
    with pytest.raises(collage.CheckError, match="wrong values in 'logits'"):
        collage.optimize(quantized_decoder(), **SETTINGS)
    assert outcomes[0].errors["logits"] > 3 * report["tolerance"]["rtol"]


def test_a_loose_output_may_have_a_few_wild_values_but_no_other_fault():
    want = normal(10_000)
    wild, broken = want.copy(), want.copy()
    wild[0], broken[0] = 5, np.nan
    tolerance = Tolerance(1e-4, slack={"y": 1.0}, shares={"y": 0.1}, loose=frozenset("y"))
    passed, scaled, nan = (
        compare({"y": got}, {"y": want}, tolerance) for got in (wild, 1.2 * want, broken)
    )
    assert (passed.fault, passed.errors) == (None, {})
    assert "root mean square" in scaled.fault and "must be exact" in nan.fault


def chaotic(gain):
    """Each layer multiplies what the one before has rounded otherwise by about `gain`."""
    lines = [
        f"""q{n}, k{n}, z{n} = DynamicQuantizeLinear(h{n})
        d{n} = DequantizeLinear(q{n}, k{n}, z{n})  m{n} = MatMul(d{n}, w)  h{n + 1} = Sin(m{n})"""
        for n in range(5)
    ]
    text = f"g (float[128,32] h0) => (float[128,32] h5) {{ {' '.join(lines)} }}"
    return parse(text, w=gain * normal(32, 32) / 32**0.5)


@pytest.mark.parametrize(("gain", "possible"), [(1, True), (8, False)])
def test_a_check_that_could_not_fail_is_not_called_one(gain, possible):
    report = collage.optimize(chaotic(gain), backends="onnxruntime", search="op").report
    summary = " ".join(terminal.summary(report).split())
    assert report["tolerance"].get("unchecked") == (None if possible else ["h5"])
    assert ("allowed)" in summary) == possible
    assert ("not possible to check" in summary and "--inputs" in summary) != possible


@pytest.mark.parametrize(("gain", "spike_passes"), [(1, False), (30, True)])
def test_only_a_chaotic_output_may_have_a_spike_of_any_height(gain, spike_passes):
    job = planned(chaotic(gain), Options.parse(), lambda: "cpu").parts[0].job
    reference = OnnxRuntimeReference(job.model, 1)
    checks = Checks(job.model, reference, job.samples, Tolerance(1e-4), 1, lenient=True)
    _, want, tolerance = checks.calls[0]
    spiked, broken = want["h5"].copy(), want["h5"].copy()
    spiked[0, 0], broken[0, 0] = 1e4, np.nan
    spike, *others = (
        compare({"h5": got}, want, tolerance).fault
        for got in (spiked, broken, 100 * want["h5"], want["h5"][1:])
    )
    assert (spike is None) == spike_passes and all(others)


@pytest.mark.parametrize(
    ("opset", "line"),
    [
        (13, "GlobalAveragePool(x)"),
        (18, "GlobalAveragePool(x)"),
        (13, "ReduceMean<axes=[2, 3]>(x)"),
    ],
)
def test_the_reference_has_the_true_mean_of_a_plain_picture(opset, line):
    model = parse(f"g (float[1,2,600,600] x) => (float[1,2,1,1] y) {{ y = {line} }}", opset)
    call = {"x": np.full((1, 2, 600, 600), 0.7, "f")}
    job = planned(model, Options.parse(inputs=call), lambda: "cpu").parts[0].job
    found = OnnxRuntimeReference(job.model, 1).values(call, ["y"])["y"]
    np.testing.assert_array_equal(found, np.full((1, 2, 1, 1), 0.7, "f"), strict=True)
