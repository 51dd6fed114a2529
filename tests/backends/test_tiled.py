"""Optimizing checks every variant against the reference, so no failure means all are right."""

import itertools
import math
import platform

import numpy as np
import operators
import pytest
from models import Text, expected, failures, normal, optimized, parse, placed

import collage
from collage.backends import registry
from collage.backends.tiled import Tiled
from collage.optimizer.candidates.catalog import Catalog
from collage.optimizer.frontend.importer import import_model
from collage.optimizer.frontend.job import prepare
from collage.settings.options import Options
from collage.targets.cpu.target import CpuTarget

FAMILIES = [
    operators.convolutions,
    operators.three_by_three,
    operators.long_windows,
    operators.normalized_images,
    operators.narrow_groups,
    operators.transposed_convolutions,
    operators.products,
    operators.pools,
    operators.rows,
    operators.attention,
    operators.one_operator_attention,
    operators.masked_attention,
    operators.merges,
]
FUSED_ONLY = ("IsNaN", "Reshape", "Transpose")
# The machine's own vectors, and those of 8 and 4 lanes.
LEVELS = [None, "x86-64-v3", "x86-64-v2"] if platform.machine() == "x86_64" else [None]


def variants(module):
    groups = module.report["groups"]
    return {c["variant"] for group in groups for c in (group, *group["alternatives"])}


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("family", FAMILIES)
def test_every_variant_is_right_on_sizes_that_no_tile_divides(family, level):
    t = family()
    module = optimized(t.model(), t.inputs, backends="tvm-tiled", cpu=level)
    assert failures(module) == []
    arithmetic = [n.name for n in t.model().graph.node if n.op_type not in FUSED_ONLY]
    assert {placed(module)[name] for name in arithmetic} == {"tvm-tiled"}


def test_three_by_three_has_winograd_and_direct_variants():
    t = operators.three_by_three()
    names = variants(optimized(t.model(), t.inputs, backends="tvm-tiled"))
    assert len({name.split(",")[0] for name in names if "winograd" in name}) >= 2
    assert any("winograd" not in name for name in names)


def test_long_windows_have_a_winograd_variant_along_one_axis():
    listing = collage.optimize(operators.long_windows().model(), backends="tvm-tiled", dry_run=True)
    assert len({c["nodes"][0] for c in listing["candidates"] if "along" in c["variant"]}) == 5


class Favouring(Tiled):
    """Its candidates that have a word in their pattern or variant always win."""

    def __init__(self, word):
        super().__init__()
        self.word = word

    def cost(self, match, variant, measured_ms):
        return measured_ms / (1000 if self.word in match.pattern + variant.name else 1)


@pytest.mark.parametrize(
    ("taps", "stride", "dilation"), [(3, 1, 1), (7, 1, 2), (11, 1, 1), (7, 2, 1), (10, 3, 1)]
)
def test_winograd_along_one_axis_serves_any_length_and_leaks_nothing(taps, stride, dilation):
    settings = f"pads=[{taps * dilation // 2},{taps * dilation}], strides=[{stride}]"
    text = f"g (float[b,96,n] x) => (y) {{ y = Conv<{settings}, dilations=[{dilation}]>(x, w) }}"
    model = parse(text, w=normal(160, 96, taps) / 17)
    options = {"dims": "b=1..3 n=1..700", "inputs": [{"x": normal(1, 96, 600)}]}
    module = collage.optimize(model, backends=[Favouring("along")], **options)
    assert "along" in str([group["variant"] for group in module.report["groups"]])

    def check(x):
        got, wanted = module.run({"x": x})["y"], expected(model, {"x": x})["y"]
        finite = np.isfinite(wanted)
        np.testing.assert_array_equal(np.isfinite(got), finite)
        scale = np.maximum(np.abs(np.where(finite, wanted, 0)).max(1, keepdims=True), 1)
        assert np.all((np.abs(got - wanted) <= 1e-4 * scale)[finite])  # at each position

    for length in (*range(1, 40), 191, 192, 193, 700):
        check(normal(1 + length % 3, 96, length))
    x, odd = normal(2, 96, 600), (8, 14, 20, 60, -9999, 1e20, np.nan, np.inf)
    with np.errstate(invalid="ignore"):
        for at, value in itertools.product((0, *range(300, 324), 599), odd):
            check(np.where(np.arange(600) == at, np.float32(value), x))
    assert module.stats["fallback_calls"] == module.stats["guarded_calls"] == 0


def test_a_video_with_a_cut_to_black_is_right_in_every_frame():
    model = parse(
        "g (float[2,3,13,18,17] x) => (y) { y = Conv<pads=[3,2,1,3,2,1], strides=[1,2,2]>(x, w) }",
        w=normal(64, 3, 7, 5, 5),
    )
    module, x = collage.optimize(model, backends=[Favouring("along")]), normal(2, 3, 13, 18, 17)
    assert "along" in str([group["variant"] for group in module.report["groups"]])
    for dark in (np.s_[1, :, 4:], np.s_[0, :, :, :9], np.s_[..., 7:]):
        (cut := 1e6 * x)[dark] = 0
        got, wanted = module.run({"x": cut})["y"], expected(model, {"x": cut})["y"]
        assert np.all(np.abs(got - wanted) <= 1e-4 * np.abs(wanted).max(1, keepdims=True))


@pytest.mark.parametrize(
    ("opset", "groups", "terms", "text"),
    [
        (17, 12, 12, "n = InstanceNormalization(c, g, s)"),
        (21, 4, 12, "n = GroupNormalization<num_groups=4>(c, g, s)"),
        (17, 4, 4, "r = Reshape(c, by) i = InstanceNormalization(r, g, s) n = Reshape(i, z)"),
    ],
)
def test_images_of_any_size_are_normalized_with_their_channels_last(opset, groups, terms, text):
    text = f"g (float[b,12,h,w] x) => (y) {{ c = Conv(x, k) z = Shape(c) {text} y = Conv(n, k) }}"
    weights = {"g": normal(terms), "s": normal(terms, seed=1), "by": np.array([0, 4, -1])}
    model = parse(text, opset, k=np.eye(12, dtype="f")[..., None, None], **weights)
    module = collage.optimize(
        model, backends=[Favouring("normalization")], dims="b=1..3 h=1..90 w=1..90"
    )
    assert (failures(module), placed(module)["n"]) == ([], "tvm-tiled")
    for batch, height, width, offset in [
        (1, 1, 1, 0),
        (3, 5, 7, 0),
        (2, 90, 89, 0),
        (2, 61, 3, 300),
    ]:
        x = normal(batch, 12, height, width) + np.float32(offset)
        by_group = x.astype(float).reshape(batch, groups, -1)
        centred = by_group - by_group.mean(-1, keepdims=True)
        unit = (centred / np.sqrt(centred.var(-1, keepdims=True) + 1e-5)).reshape(x.shape)
        gain, shift = (np.repeat(weights[name], 12 // terms)[:, None, None] for name in "gs")
        np.testing.assert_allclose(module.run({"x": x})["y"], unit * gain + shift, atol=1e-4)


def test_casts_that_change_nothing_do_not_split_attention():
    text = """g (float[2,9,8] q, float[2,8,9] k, float[2,9,8] v) => (y) {
        s = MatMul(q, k)  w = Softmax(s)  a = Cast<to=1>(w)  b = Cast<to=1>(a)
        y = MatMul(b, v) }"""
    listing = collage.optimize(parse(text), backends="tvm-tiled", dry_run=True)
    assert list("swaby") in [c["nodes"] for c in listing["candidates"]]


def test_two_by_two_and_transposed_windows_of_two_strides_have_winograd_variants():
    t = Text()
    x = t.input(2, 32, 15, 18)
    t.output(operators.conv(t, x, 32, 35, (2, 2), pads=[1, 0, 0, 1]))
    for window, settings in [((4, 4), {"pads": [1] * 4}), ((6, 2), {"output_padding": [2, 0]})]:
        weights, strides = (t.weight(32, 48, *window), t.weight(48)), [n // 2 for n in window]
        t.output(t.op("Relu", t.op("ConvTranspose", x, *weights, strides=strides, **settings)))
    module = optimized(t.model(), t.inputs, backends="tvm-tiled")
    assert failures(module) == []
    for group in module.report["groups"]:
        if "conv" in group["pattern"]:
            assert any("winograd" in c["variant"] for c in (group, *group["alternatives"]))


@pytest.mark.skipif(len(LEVELS) == 1, reason="needs x86-64")
@pytest.mark.parametrize(("level", "lanes"), [("x86-64-v2", 4), ("x86-64-v3", 8)])
def test_tiles_fit_the_registers_of_the_level(level, lanes):
    t = Text()
    t.output(t.op("MatMul", t.input(96, 64), t.weight(64, 192)))
    listing = collage.optimize(t.model(), backends="tvm-tiled", cpu=level, dry_run=True)
    tiles = [
        map(int, c["variant"].replace(",", " ").split()[0].split("x"))
        for c in listing["candidates"]
    ]
    assert len(tiles) > 1
    for rows, columns in tiles:
        assert columns % lanes == 0
        sums, weights, broadcast = rows * columns // lanes, columns // lanes, 1
        assert 12 < sums + weights + broadcast <= 16


def test_kernels_compile_for_neon(monkeypatch, tmp_path):
    monkeypatch.setattr(platform, "machine", lambda: "aarch64")
    options = Options.parse(backends="tvm-tiled", dry_run=True)
    target, job = CpuTarget(options), prepare(operators.merges().model(), options)
    catalog = Catalog(import_model(job.model, job.indices), registry.choose(options), target, {})
    catalog.add_usual()
    merged = {c.match.pattern: c for c in catalog.candidates if c.match.members}
    assert (target.lanes, target.registers, len(merged)) == (4, 32, 2)
    for c in merged.values():
        code = target.compile(c.backend.lower(c.match, c.variant, target).build(), "k", tmp_path)
        assert (code[:4], code[18]) == (b"\x7fELF", 183)  # EM_AARCH64


def test_projections_merge_and_a_concatenation_takes_its_makers_in():
    listing = collage.optimize(operators.merges().model(), backends="tvm-tiled", dry_run=True)
    sizes = {(c["pattern"], len(c["nodes"])) for c in listing["candidates"]}
    assert {("parallel_projections", 9), ("concat_in_place", 7)} <= sizes


@pytest.mark.parametrize(
    ("family", "wanted"),
    [
        (operators.attention, {("attention", 13), ("attention_core", 5)}),
        (operators.masked_attention, {("attention_core", 6), ("attention_core", 8)}),
    ],
)
def test_attention_is_one_candidate_with_its_transposes_and_masks(family, wanted):
    listing = collage.optimize(family().model(), backends="tvm-tiled", dry_run=True)
    assert wanted <= {(c["pattern"], len(c["nodes"])) for c in listing["candidates"]}


@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("Exp", np.exp),
        ("Tanh", np.tanh),
        ("Erf", np.vectorize(math.erf)),
        ("Sigmoid", lambda x: 1 / (1 + np.exp(-x))),
        ("Relu", lambda x: np.maximum(x, 0)),
    ],
)
def test_functions_are_accurate_at_every_scale_and_keep_nan(name, function):
    sizes = np.r_[np.geomspace(1e-20, 85, 2000), np.linspace(0, 10, 2000)]
    x = np.r_[sizes, -sizes, np.inf, -np.inf, np.nan, 88.5].astype(np.float32)
    model = parse(f"g (float[{x.size}] x) => (float[{x.size}] y) {{ y = {name}(x) }}")
    module = collage.optimize(model, backends="tvm-tiled")
    assert placed(module) == {"y": "tvm-tiled"}
    np.testing.assert_allclose(module.run({"x": x})["y"], function(x.astype(float)), rtol=5e-7)


@pytest.mark.parametrize(("name", "function"), [("Sin", np.sin), ("Cos", np.cos)])
def test_waves_are_accurate_at_any_angle_and_near_their_zeros(name, function):
    sizes = np.r_[
        0, np.geomspace(1e-20, 3e38, 4000), np.geomspace(1, 1e7, 4000).round() * np.pi / 2
    ]
    x = np.r_[sizes, -sizes, np.inf, np.nan, 1].astype(np.float32)
    model = parse(f"g (float[{x.size}] x) => (float[{x.size}] y) {{ y = {name}(x) }}")
    y = collage.optimize(model, pin={"y": "tvm-tiled"}).run({"x": x})["y"]
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(y, wanted := function(x.astype(float)), rtol=5e-7)
    assert (np.signbit(y) == np.signbit(wanted))[:-3].all()


def test_a_transposed_operand_needs_no_copy():
    text = Text()
    x, y = text.input(2, 37, 19), text.input(2, 37, 23)
    pairs = [(text.op("Transpose", x, perm=[0, 2, 1]), y)]
    pairs.append((text.input(5, 2, 7, 23), text.op("Transpose", y, perm=[0, 2, 1])))
    pairs.append((text.op("Transpose", text.input(21, 9)), text.weight(21, 33)))
    text.output(*(text.op("MatMul", *pair) for pair in pairs))
    module = optimized(text.model(), text.inputs, backends="tvm-tiled")
    offered = [c for group in module.report["groups"] for c in (group, *group["alternatives"])]
    assert len({tuple(c["nodes"]) for c in offered if "transposed" in c["pattern"]}) == 3
    assert not failures(module)


def test_attention_over_many_keys_packs_values_of_any_width():
    t = Text()
    keys = t.op("Transpose", t.input(2, 259, 8), perm=[0, 2, 1])
    weights = t.op("Softmax", t.op("MatMul", t.input(2, 101, 8), keys))
    t.output(t.op("MatMul", weights, t.input(2, 259, 43)))
    module = optimized(t.model(), t.inputs, backends="tvm-tiled")
    assert failures(module) == []
    groups = module.report["groups"]
    assert "attention_core" in {c["pattern"] for g in groups for c in (g, *g["alternatives"])}
