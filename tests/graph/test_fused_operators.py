"""ONNX Runtime's fused operators run with no engine, and give its answers."""

import kernel_support
import numpy as np
import pytest
from decoders import angles, dense, fused
from models import assert_same, expected, failures, normal, parse, placed

import collage

MS = "com.microsoft"


def whole(high, *shape, dtype=np.int32):
    return np.random.default_rng(shape).integers(high, size=shape).astype(dtype)


def declared(call):
    kinds = {"float32": "float"}
    return ", ".join(
        f"{kinds.get(v.dtype.name, v.dtype.name)}{list(v.shape) or ''} {n}" for n, v in call.items()
    )


def assert_opened(body, outputs, call, opset=18, **weights):
    model = fused(f"g ({declared(call)}) => ({outputs}) {{ {body} }}", opset, **weights)
    module = collage.optimize(model, inputs=[call] * 2, backends="tvm-tiled", search="op")
    assert failures(module) == [] and set(placed(module).values()) <= {"tvm", "tvm-tiled"}
    assert_same(module.run(call), expected(model, call))
    return module


@pytest.mark.parametrize("opset", [pytest.param(12, marks=pytest.mark.slow), 18])
def test_normalizations_and_activations(opset):
    body = f"""e, count, sum = {MS}.EmbedLayerNormalization(
            ids, kinds, words, places, pair, g, b, mask)
        a, "", "", kept = {MS}.SkipLayerNormalization(e, x, g, b, g)
        c = {MS}.SkipSimplifiedLayerNormalization<epsilon=0.1>(a, x, g, b)
        d = {MS}.BiasGelu(c, b)  f = {MS}.FastGelu(d, b)  h = {MS}.QuickGelu(f)  y = {MS}.Gelu(h)"""
    call = {
        "ids": whole(9, 2, 5),
        "kinds": whole(2, 2, 5),
        "mask": whole(3, 2, 5),
        "x": normal(2, 5, 24),
    }
    tables = {"words": normal(9, 24), "places": normal(7, 24), "pair": normal(2, 24)}
    module = assert_opened(
        body, "y, count, sum, kept", call, opset, **tables, g=normal(24), b=normal(24, seed=1)
    )
    with pytest.raises(collage.InputError, match="outside its table"):
        module.run(call | {"ids": call["ids"] - 9})


@pytest.mark.slow
def test_products_and_tables():
    body = f"""a = {MS}.FusedMatMul<alpha=0.5, transB=1>(x, x)
        b = {MS}.FusedMatMul<transA=1, transBatchA=1, transBatchB=1>(x, x)
        c = {MS}.FusedConv<activation="Clip", activation_params=[-1.0, 2.0], pads=[1,1,1,1]>(
            i, w, s, i)
        d = {MS}.FusedConv<activation="LeakyRelu", activation_params=[0.2]>(i, w)
        e = {MS}.FusedGemm<activation="HardSigmoid", activation_alpha=0.3, activation_beta=0.4,
            transB=1>(m, m)
        f = {MS}.GatherBlockQuantized<block_size=16, quantize_axis=1>(t, ids, three, points)
        g = {MS}.GatherBlockQuantized<block_size=16, bits=8>(wide, ids, three)"""
    call = {
        "x": normal(2, 3, 4),
        "i": normal(1, 4, 5, 5),
        "m": normal(3, 4),
        "ids": whole(6, 2, 3, dtype=np.int64),
    }
    sizes = {"t": 24, "wide": 48, "points": 2}
    tables = {name: whole(256, 6, size, dtype=np.uint8) for name, size in sizes.items()}
    assert_opened(
        body,
        "a, b, c, d, e, f, g",
        call,
        **tables,
        w=normal(4, 4, 3, 3),
        s=normal(4),
        three=normal(6, 3),
    )


@pytest.mark.slow
def test_rotary_embeddings():
    body = f"""a = {MS}.RotaryEmbedding(x, places, cos, sin)
        b = {MS}.RotaryEmbedding<interleaved=1>(heads, first, cos, sin)
        c = {MS}.RotaryEmbedding<num_heads=1, rotary_embedding_dim=8>(x, places, cos, sin)
        d = RotaryEmbedding<num_heads=2, interleaved=1>(x, cos, sin, places)
        e = RotaryEmbedding(heads, own, own)  f = RMSNormalization(x, g)"""
    call = {"x": normal(2, 3, 16), "heads": normal(2, 2, 3, 8), "own": normal(2, 3, 4)}
    call |= {"places": whole(9, 2, 3, dtype=np.int64), "first": np.array([2])}
    assert_opened(body, "a, b, c, d, e, f", call, 23, **angles(9, 4), g=normal(16))


@pytest.mark.slow
def test_attention_with_each_kind_of_mask():
    body = f"""a = {MS}.Attention<num_heads=2>(x, w, bias, ends)
        b = {MS}.Attention<num_heads=2, scale=0.3>(x, w, bias, spans, "", added)
        c, present = {MS}.Attention<num_heads=2, unidirectional=1>(x, w, bias, longer, past)
        d = {MS}.Attention<num_heads=2, qkv_hidden_sizes=[12, 12, 24], mask_filter_value=-2.0>(
            x, w, bias, square)
        e = {MS}.MultiHeadAttention<num_heads=2>(x, other, other, bias, longer)
        f, k, v = {MS}.MultiHeadAttention<num_heads=2, unidirectional=1>(
            x, x, x, "", "", "", heads, heads)
        g = {MS}.MultiHeadAttention<num_heads=2>(x, heads, heads)"""
    call = {"x": normal(2, 3, 16), "other": normal(2, 7, 16), "added": normal(1, 2, 3, 3)}
    call |= {"past": normal(2, 2, 2, 4, 8), "heads": normal(2, 2, 4, 8)}
    call |= {"ends": np.int32([3, 1]), "spans": np.int32([3, 2, 1, 0]), "square": whole(2, 2, 3, 3)}
    call |= {"longer": np.int32([[1] * 7, [1, 0, 1, 1, 1, 0, 1]])}
    assert_opened(
        body, "a, b, c, d, e, f, g, present, k, v", call, w=dense(16, 48), bias=normal(48)
    )


@pytest.mark.slow
def test_left_padded_rows_of_a_causal_attention():
    own = f"num_heads=2, unidirectional=1, mask_filter_value={float(np.finfo('f').min)}"
    body = f"""a = {MS}.MultiHeadAttention<{own}>(x, x, x, "", left)
        b = {MS}.Attention<{own}>(x, w, bias, spans)
        c = {MS}.Attention<{own}>(x, w, bias, square)"""
    call = {"x": normal(2, 4, 16), "left": np.int32([[0, 0, 1, 1], [1, 1, 1, 1]])}
    call |= {"spans": np.int32([4, 4, 2, 0]), "square": np.repeat(call["left"][:, None], 4, 1)}
    assert_opened(body, "a, b, c", call, w=dense(16, 48), bias=normal(48))


def test_indices_outside_a_table_give_zeros_in_blocks_and_an_error_in_a_rotation():
    body = f"""a = {MS}.GatherBlockQuantized<block_size=16, bits=8>(t, ids, scales)
        b = {MS}.RotaryEmbedding(x, places, cos, sin)"""
    call = {"ids": np.int64([0, 5, -1, -6, 1, 2, 3]), "x": normal(1, 2, 8)}
    call["places"] = np.int64([[0, 8]])
    tables = {"t": whole(256, 6, 16, dtype=np.uint8), "scales": normal(6, 1)}
    module = assert_opened(body, "a, b", call, **tables, **angles(9, 4))
    rows = module.run(call | {"ids": np.int64([0, 5, -1, -6, 6, -7, 2**40])})["a"]
    assert (rows[:4] == module.run(call)["a"][:4]).all() and rows[:4].any() and not rows[4:].any()
    for place in (-1, 9):
        with pytest.raises(collage.InputError, match="outside its table"):
            module.run(call | {"places": np.int64([[0, place]])})


@pytest.mark.parametrize("backend", ["tvm-tiled", pytest.param("tvm", marks=pytest.mark.slow)])
def test_only_the_mask_makes_an_attention_give_zeros(backend):
    kind = "float[1,2,4,8]"
    text = f"""g ({kind} q, {kind} k, {kind} v, bool[4,4] m) => (y, capped, clipped) {{
        y = Attention<is_causal=1>(q, k, v, m)  capped = Attention<softcap=2.0>(q, k, v, m)
        clipped = Clip(k, low) }}"""
    model = parse(text, 23, low=np.float32(-1))
    call = {name: normal(1, 2, 4, 8, seed=ord(name)) for name in "qkv"}
    call["m"] = np.array([[0, 1, 1, 1], [0, 0, 0, 0], [1, 1, 0, 0], [1, 1, 1, 1]], bool)
    module = collage.optimize(model, inputs=[call] * 2, backends=backend, search="op")
    assert failures(module) == [] and placed(module)["y"] == backend
    call["k"][0, 0, 3, 0], call["k"][0, 1, 0, 0] = np.nan, np.inf
    got = module.run(call)
    assert not got["y"][:, :, :2].any() and np.isnan(got["y"][0, 0, 2:]).all()
    assert got["clipped"][0, 1, 0, 0] == np.finfo("f").max
    for name, want in expected(model, call).items():
        np.testing.assert_allclose(got[name], want, atol=1e-5, err_msg=name)


@pytest.mark.slow
def test_a_report_replays_though_an_operator_is_now_spelled_otherwise():
    kind = "float[1,2,4,8]"
    text = f"g ({kind} q, bool[4,4] m) => (z) {{ y = Attention(q, q, q, m)  z = Exp(y) }}"
    model, call = parse(text, 23), {"q": normal(1, 2, 4, 8), "m": np.tri(4, dtype=bool)}
    groups = [{"backend": "tvm-tiled", "nodes": ["y"]}, {"backend": "onnxruntime", "nodes": ["z"]}]
    options = {"backends": "tvm-tiled,onnxruntime", "placement": {"format": 1, "groups": groups}}
    module = collage.optimize(model, **options)
    assert placed(module)["z"] == "onnxruntime" and "y/Softmax" in placed(module)
    assert_same(module.run(call), expected(model, call))


@pytest.mark.slow
def test_the_standard_attention_of_a_decoder_keeps_its_cache_in_place():
    text = """g (float[1,n,32] q, float[1,n,16] k, float[1,2,p,8] past_k, float[1,2,p,8] past_v)
        => (y, present_k, present_v) { v = Neg(k)  y, present_k, present_v =
        Attention<is_causal=1, q_num_heads=4, kv_num_heads=2>(q, k, v, "", past_k, past_v) }"""
    model = parse(text, 23)
    module = collage.optimize(model, dims="n=1..5 p=0..20", backends="tvm-tiled", search="op")
    assert module.report["state"]["in_place"] == ["past_k", "past_v"]
    for n, p in ((5, 0), (1, 19), (3, 4)):
        call = {
            "q": normal(1, n, 32),
            "k": normal(1, n, 16),
            "past_k": normal(1, 2, p, 8),
            "past_v": normal(1, 2, p, 8, seed=1),
        }
        assert_same(module.run(call), expected(model, call))


def grouped(settings, depth, packed, half):
    operands = 'q, "", ""' if packed else "q, k, v"
    cache = f"float[b,2,p,{depth}]"
    text = f"""g (float[b,n,{(10 if packed else 6) * depth}] q,
        float[b,n,{2 * depth}] k, float[b,n,{2 * depth}] v,
        {cache} past_k, {cache} past_v, int32[b] seqlens_k) => (y, present_k, present_v) {{
        s = Shape<start=1, end=2>(q)  t = Shape<start=2, end=3>(past_k)
        u = Add(s, t)  total = Cast<to=6>(u)
        y, present_k, present_v = {MS}.GroupQueryAttention<num_heads=6, kv_num_heads=2{settings}>(
            {operands}, past_k, past_v, seqlens_k, total{", cos, sin" * bool(half)}) }}"""
    return fused(text, **angles(300, half or 1))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "depth", "packed", "half", "backend", "level"),
    [
        (", do_rotary=1", 64, True, 32, "tvm-tiled", None),
        (
            ", do_rotary=1, rotary_interleaved=1, softcap=2.0, local_window_size=70",
            48,
            False,
            16,
            "tvm-tiled",
            "x86-64-v3",
        ),
        (", scale=0.5, local_window_size=3", 24, False, 0, "tvm-tiled", None),
        (", do_rotary=1, softcap=2.0, local_window_size=70", 32, True, 8, "tvm", None),
    ],
)
def test_grouped_query_attention(settings, depth, packed, half, backend, level):
    if level and "avx2" not in collage.runtime.host.flags():
        pytest.skip("needs AVX2")
    model, calls = grouped(settings, depth, packed, half), []
    for n, p, lengths in [
        (1, 0, [1]),
        (77, 0, [77]),
        (40, 0, [40, 30]),
        (1, 150, [151, 64]),
        (9, 130, [139]),
        (3, 9, [7]),
        (12, 0, [12, 5]),
        (20, 100, [120]),
    ]:
        sizes = {"q": 10 if packed else 6, "k": 2, "v": 2}
        call = {
            name: normal(len(lengths), n, size * depth, seed=ord(name))
            for name, size in sizes.items()
        }
        call |= {f"past_{name}": normal(len(lengths), 2, p, depth, seed=ord(name)) for name in "kv"}
        calls.append(call | {"seqlens_k": np.int32(lengths) - 1})
    options = {"dims": "b=1..2 n=1..80 p=0..150", "backends": backend, "search": "op", "cpu": level}
    module = collage.optimize(model, inputs=calls[0], **options)
    assert failures(module) == [] and placed(module)["y"] == backend
    for call in calls:
        assert_same(module.run(call), expected(model, call))


def test_a_step_of_a_few_tokens_gives_exactly_what_steps_of_one_do():
    """Their keys cross the count at which one token's are cut into another part."""
    model, q = grouped(", do_rotary=1", 32, True, 16), normal(1, 12, 320)
    module = collage.optimize(model, dims="b=1 n=1..20 p=0..150", backends="tvm-tiled")

    def step(new, past):
        length = np.int32([past["past_k"].shape[2] + new.shape[1] - 1])
        unread = dict.fromkeys("kv", new[..., :64])
        outputs = module.run({"q": new, "seqlens_k": length} | unread | past)
        return outputs["y"], {f"past_{name}": outputs[f"present_{name}"] for name in "kv"}

    past = {f"past_{name}": normal(1, 2, 40, 32, seed=ord(name)) for name in "kv"}
    together, _ = step(q, past)
    for at in range(12):
        alone, past = step(q[:, at : at + 1], past)
        np.testing.assert_array_equal(alone[:, 0], together[:, at])


def test_a_form_that_is_not_supported_stays_on_the_engine_with_the_reason():
    model = grouped(", smooth_softmax=1", 16, True, 0)
    report = collage.optimize(
        model, dims="b=1 n=2 p=3", backends="tvm-tiled,onnxruntime", dry_run=True
    )
    assert report["engine_only"] == ["y"]
    assert any("'smooth_softmax' is not supported" in row["reason"] for row in report["rejected"])


@pytest.mark.parametrize(
    ("kind", "settings", "ways", "states"),
    [
        ("LSTM", 'direction="bidirectional"', 2, "h, c"),
        ("GRU", "linear_before_reset=1", 1, "h"),
        pytest.param("LSTM", 'direction="reverse"', 1, "", marks=pytest.mark.slow),
        pytest.param("GRU", 'direction="bidirectional"', 2, "h", marks=pytest.mark.slow),
    ],
)
def test_recurrent_layers(kind, settings, ways, states):
    gates, outputs = (4, "y, hn, cn") if kind == "LSTM" else (3, "y, hn")
    text = f"""g (float[t,n,7] x, float[{ways},n,21] h, float[{ways},n,21] c) => ({outputs}) {{
        {outputs} = {kind}<hidden_size=21, {settings}>(
            x, w, r{f', b, "", {states}' * bool(states)}) }}"""
    shapes = {"w": (ways, gates * 21, 7), "r": (ways, gates * 21, 21), "b": (ways, gates * 42)}
    model = parse(text, **{name: normal(*shape) / 3 for name, shape in shapes.items()})
    calls = [
        {"x": normal(t, n, 7), "h": normal(ways, n, 21), "c": normal(ways, n, 21, seed=1)}
        for t, n in ((1, 1), (6, 5), (3, 2))
    ]
    assert kernel_support.assert_right(
        kernel_support.results(model, calls, dims="t=1..6 n=1..5")
    ) == {"y"}
