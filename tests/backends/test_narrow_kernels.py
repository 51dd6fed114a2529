"""Each narrow kernel gives what exact arithmetic gives on its own rounded operands."""

import math
import re

import kernel_support
import ml_dtypes
import numpy as np
import operators
import pytest
from models import Text, normal, parse

from collage.runtime import host

FLAGS = host.processor().flags
ERRORS = {"int4": 0.12, "int8": 0.04, "int16": 2e-3, "bf16": 8e-3}
"""The most that a format may cost on these values."""
needs_avx2 = pytest.mark.skipif("avx2" not in FLAGS, reason="needs AVX2")


def assert_rounded(found, layers=1):
    """Gives the ways of rounding that each first node was run in. Errors add as their squares."""
    ways = {}
    for candidate, got, rounded, exact in found:
        narrow, size = candidate.variant.narrow, np.linalg.norm(exact)
        assert got.shape == rounded.shape == exact.shape, kernel_support.label(candidate)
        effect = np.linalg.norm(rounded - exact)
        assert effect <= ERRORS[narrow.precision] * layers**0.5 * size, kernel_support.label(
            candidate
        )
        assert np.linalg.norm(got - rounded) <= 0.05 * effect + 1e-5 * size, kernel_support.label(
            candidate
        )
        way = f"{narrow.precision} {narrow.method}".strip()
        ways.setdefault(candidate.group.nodes[0].name, set()).add(way)
    return ways


def dense_layers():
    t = Text()
    x = t.input(2, 13, 67)
    t.output(t.op("Add", t.op("Add", t.op("MatMul", x, t.weight(67, 67)), t.weight(67)), x))
    t.output(t.op("Gemm", t.input(3, 5), t.weight(35, 5), t.weight(35), transB=1, alpha=0.5))
    y = t.input(9, 136)
    t.output(t.op("Relu", t.op("MatMul", y, t.weight(136, 24))))
    t.output(t.op("MatMul", y, t.weight(136, 24)))
    return t


def two_layers():
    t = Text()
    t.output(t.op("Relu", t.op("MatMul", t.input(13, 75), t.weight(75, 70))))
    t.output(operators.conv(t, t.input(1, 18, 5, 4), 18, 20, (3, 3), pads=[1] * 4))
    return t


@needs_avx2
@pytest.mark.slow
@pytest.mark.parametrize("level", [None, "x86-64-v3"])
def test_dense_products(level):
    t = dense_layers()
    found = kernel_support.narrow_results(
        t.model(), [t.inputs], ERRORS, kernel_support.one_of_each(), cpu=level
    )
    ways = assert_rounded(found)
    assert len(ways) == 4
    assert all("int16" in each and any("int8" in way for way in each) for each in ways.values())


@needs_avx2
@pytest.mark.slow
def test_convolutions():
    t = operators.convolutions()
    ways = assert_rounded(
        kernel_support.narrow_results(t.model(), [t.inputs], ERRORS, kernel_support.one_of_each())
    )
    ungrouped = [n for n in t.model().graph.node if n.op_type == "Conv" and n.attribute[0].i == 1]
    in_integers = {name for name, each in ways.items() if each != {"bf16"}}
    assert in_integers == {node.name for node in ungrouped}


@needs_avx2
@pytest.mark.slow
def test_over_ranges():
    text = """g (float[n,40] x, float[1,16,n,m] y, float[1,3,n,m] z) => (a, b, c) {
        a = MatMul(x, w)  b = Conv<pads=[1,1,1,1]>(y, v)
        c = Conv<pads=[1,1,1,1], strides=[2,2]>(z, u) }"""
    model = parse(text, w=normal(40, 24), v=normal(8, 16, 3, 3), u=normal(8, 3, 3, 3))
    calls = [
        {"x": normal(n, 40), "y": normal(1, 16, n, m), "z": normal(1, 3, n, m)}
        for n, m in [(1, 2), (7, 19), (30, 5)]
    ]
    dims = {"n": (1, 30), "m": (2, 20)}
    found = kernel_support.narrow_results(
        model, calls, ["int8"], kernel_support.one_of_each(), dims=dims
    )
    assert assert_rounded(found).keys() == {"a", "b", "c"}


def blocks(height, width):
    """A bottleneck with a residual, and an inverted one around a depthwise convolution."""
    text = f"""g (float[1,3,{height},{width}] x) => (y, h) {{
        a0 = Conv<pads=[1,1,1,1]>(x, wa)  a = Relu(a0)
        b0 = Conv(a, wb)  b = Relu(b0)  c0 = Conv<pads=[1,2,1,0]>(b, wc)  c = Relu(c0)
        d0 = Conv(c, wd)  d1 = Add(d0, a)  d = Relu(d1)  e = Conv<strides=[2,2]>(d, we)
        f0 = Conv(e, wf)  f = Relu(f0)  g0 = Conv<group=40, pads=[1,1,1,1]>(f, wg)  g = Relu(g0)
        h0 = Conv(g, wh)  h = Add(h0, e)  i = Conv(h, wi)  j = Conv<group=24>(i, wj)
        k = Add(j, i)  y = Conv(k, wk) }}"""
    shapes = {"a": (32, 3, 3, 3), "b": (18, 32, 1, 1), "c": (18, 18, 3, 3), "d": (32, 18, 1, 1)}
    shapes |= {"e": (16, 32, 1, 1), "f": (40, 16, 1, 1), "g": (40, 1, 3, 3), "h": (16, 40, 1, 1)}
    shapes |= {"i": (24, 16, 1, 1), "j": (24, 1, 1, 1), "k": (8, 24, 1, 1)}
    weights = {f"w{n}": normal(*s) / math.prod(s[1:]) ** 0.5 for n, s in shapes.items()}
    return parse(text, **weights)


@needs_avx2
@pytest.mark.slow
@pytest.mark.parametrize("dims", [None, {"n": (1, 12), "m": (2, 20)}])
def test_values_stay_bytes_along_a_chain_of_convolutions(dims):
    sizes = [(7, 19), (1, 2)] if dims else [(7, 19)]
    model, calls = blocks(*dims or sizes[0]), [{"x": normal(1, 3, *size)} for size in sizes]
    found = list(
        kernel_support.narrow_results(
            model, calls, ["int8"], lambda c: c.match.pattern == "conv_chain", dims=dims
        )
    )
    assert_rounded(found, layers=3)
    chained = {node.name for c, *_ in found for node in c.group.nodes if node.op == "Conv"}
    assert len(chained) >= 10
    names = " ".join(candidate.variant.name for candidate, *_ in found)
    assert "pixels of uint8" in names and "pixels of int8" in names


@needs_avx2
@pytest.mark.parametrize("level", [None, "x86-64-v3"])
def test_the_largest_sums_do_not_overflow(level):
    """Every weight has one sign and the greatest size, and so has nearly every value."""
    model = parse("g (float[2,4096] x) => (y) { y = MatMul(x, w) }", w=np.ones((4096, 3), "f4"))
    x = np.ones((2, 4096), np.float32)
    x[1] = -1
    found = kernel_support.narrow_results(model, [{"x": x}], ["int8", "int16"], cpu=level)
    assert len(assert_rounded(found)["y"]) >= 2


def test_an_outlying_channel_does_not_spoil_the_others():
    x, w = normal(64, 96), normal(96, 32)
    x[:, 5] = 300 + 100 * x[:, 5]
    w[5] /= 300
    model = parse("g (float[64,96] x) => (y) { y = MatMul(x, w) }", w=w)
    found = kernel_support.narrow_results(model, [{"x": x}], ERRORS, kernel_support.one_of_each())
    assert assert_rounded(found)


@needs_avx2
@pytest.mark.parametrize(
    ("level", "extensions", "ways"),
    [
        ("x86-64-v4", ["avx512_vnni", "avx512_bf16"], {"int8", "int16", "bf16"}),
        ("x86-64-v3", ["avx_vnni"], {"int8", "int16"}),
        ("x86-64-v2", ["asimddp"], {"int8", "int16"}),
    ],
)
def test_dot_instructions_by_emulation(monkeypatch, level, extensions, ways):
    if level == "x86-64-v4" and not FLAGS.issuperset(kernel_support.AVX512):
        pytest.skip("needs AVX-512")
    kernel_support.emulate_extensions(monkeypatch)
    t, keep = two_layers(), kernel_support.one_of_each()
    found = kernel_support.narrow_results(
        t.model(), [t.inputs], ERRORS, keep, cpu=level, extensions=extensions
    )
    assert list(assert_rounded(found).values()) == [ways, ways]


@needs_avx2
@pytest.mark.parametrize(
    ("flags", "name", "instruction"),
    [
        ((*kernel_support.AVX512, "avx512_vnni"), "int8 vnni", "vpdpbusd"),
        ((*kernel_support.AVX512, "avx512_vnni"), "int16 vnni", "vpdpwssd"),
        ((*kernel_support.AVX512, "avx512_bf16"), "bf16 dot", "vdpbf16ps"),
        (("avx_vnni",), "int8 vnni", "vpdpbusd"),
        (("avx_vnni",), "int16 vnni", "vpdpwssd"),
        (kernel_support.AVX512, "int8 in fours", "vpmaddubsw"),
        ((), "int8 in fours", "vpmaddubsw"),
        ((), "int8 in pairs", "vpmaddubsw"),
        ((), "int16", "vpmaddwd"),
    ],
)
def test_the_inner_loop_has_its_instruction_and_spills_nothing(tmp_path, flags, name, instruction):
    model = parse("g (float[120,512] x) => (y) { y = MatMul(x, w) }", w=normal(512, 384))
    catalog, candidates = kernel_support.narrow_offered(
        model, [], ERRORS, on=kernel_support.processor(*flags)
    )
    recipe = next(c.variant.settings for c in candidates if name in c.variant.name)
    code = catalog.target.compile(recipe.build(), "kernel", tmp_path)
    blocks = re.split(r"\tj[a-z]+ ", kernel_support.disassembled(code, tmp_path))
    body = max(blocks, key=lambda block: block.count(instruction))
    body = body[body.index(instruction) :]
    assert body.count(instruction) >= 8
    assert not re.search(r"%[yz]mm\d+,[^%\n]*\(%r[sb]p\)", body)


def test_the_factors_that_restore_a_weight_give_it_back():
    t = dense_layers()
    t.output(t.op("MatMul", t.input(2, 64), t.weight(64, 9)))
    t.output(t.op("Gemm", t.input(1, 64), t.weight(9, 64), transB=1))
    t.output(operators.conv(t, t.input(1, 5, 6, 6), 5, 7, (3, 2)))
    catalog, candidates = kernel_support.narrow_offered(t.model(), [t.inputs], ERRORS)
    restored = set()
    for candidate in candidates:
        for name, factors in candidate.variant.narrow.restores.items():
            arrays = [factor.pack(catalog.graph.weight(factor.source)) for factor in factors]
            arrays = [a.view(ml_dtypes.bfloat16) if a.dtype == np.uint16 else a for a in arrays]
            arrays = [array.astype(np.float32) for array in arrays]
            most = ERRORS[candidate.variant.narrow.precision]
            got, want = math.prod(arrays, start=1.0).ravel(), t.weights[name].ravel()
            assert np.linalg.norm(got - want) < most * np.linalg.norm(want)
            restored.add(name)
    assert restored == {name for name, weight in t.weights.items() if weight.ndim > 1}


@pytest.mark.parametrize("level", [None, "x86-64-v2"] if "avx2" in FLAGS else [None])
def test_weights_in_blocks_for_few_rows(level):
    text = """g (float[n,96] x) => (y, z) {
        a = MatMul(x, w)  y = Relu(a)  b = Tanh(x)  z = Gemm<transB=1>(b, v, c) }"""
    weights = {"w": normal(96, 75), "v": normal(9, 96), "c": normal(9)}
    calls, formats = [{"x": normal(n, 96)} for n in (3, 7)], ["int8", "int4"]

    def keep(candidate):
        return candidate.variant.narrow.method == "weights only"

    model, options = parse(text, **weights), {"dims": {"n": (1, 7)}, "cpu": level}
    ways = assert_rounded(kernel_support.narrow_results(model, calls, formats, keep, **options))
    assert list(ways.values()) == [{"int8 weights only", "int4 weights only"}] * 2


@needs_avx2
@pytest.mark.parametrize(("keys", "level"), [(37, None), ("n", "x86-64-v3")])
def test_attention_in_16_bits(keys, level):
    text = f"""g (float[3,29,18] q, float[3,{keys},18] k, float[3,{keys},21] v, float[{keys}] mask)
        => (y) {{
        turned = Transpose<perm=[0,2,1]>(k)  s = MatMul(q, turned)  scaled = Mul(s, scale)
        masked = Add(scaled, mask)  p = Softmax(masked)  y = MatMul(p, v) }}"""
    calls = [
        {"q": normal(3, 29, 18), "k": normal(3, n, 18), "v": normal(3, n, 21), "mask": normal(n)}
        for n in ([keys] if keys != "n" else [1, 40, 67])
    ]
    model, dims = parse(text, scale=np.float32(0.25)), {"n": (1, 70)} if keys == "n" else {}
    found = list(kernel_support.narrow_results(model, calls, ERRORS, dims=dims, cpu=level))
    assert len(found) >= len(calls)
    for candidate, got, _, exact in found:
        assert "int16" in candidate.variant.name
        assert np.linalg.norm(got - exact) < ERRORS["int16"] * np.linalg.norm(exact)


def test_neons_dot_product_compiles(tmp_path):
    model = parse("g (float[24,64] x) => (y) { y = MatMul(x, w) }", w=normal(64, 32))
    arm = kernel_support.processor("asimd", "asimddp", machine="aarch64")
    catalog, candidates = kernel_support.narrow_offered(model, [], ERRORS, on=arm)
    recipe = next(c.variant.settings for c in candidates if "sdot" in c.variant.name)
    code = catalog.target.compile(recipe.build(), "kernel", tmp_path)
    words = np.frombuffer(code[: len(code) // 4 * 4], "<u4")
    by_vector, by_element = words & 0xFFE0FC00 == 0x4E809400, words & 0xFFC0F400 == 0x4F80E000
    assert np.count_nonzero(by_vector | by_element) >= 8
