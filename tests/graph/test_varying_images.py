"""Heights and widths that vary: steps, windows, resizing, and sizes worked out in floats."""

import itertools

import numpy as np
import pytest
from alone import without_engine
from models import assert_same, expected, failures, normal, parse

import collage
from collage.graph.sizes import Symbol, bounds, over
from collage.optimizer.frontend.job import prepare
from collage.settings.options import Options


def floats(*values):
    return np.array(values, np.float32)


def on_kernels(model, calls, **options):
    """With no engine to choose from, so every node is on a kernel."""
    module = collage.optimize(model, backends="tvm", search="op", threads=1, **options)
    assert failures(module) == []
    for call in calls:
        assert_same(module.run(call), expected(model, call))
    assert module.stats["fallback_calls"] == 0
    return module


def side_by_side(lines, opset=18, **constants):
    """Each line makes one output from `x`."""
    names = [f"y{index}" for index in range(len(lines))]
    body = " ".join(f"{name} = {line}" for name, line in zip(names, lines, strict=True))
    outputs = ", ".join(f"float[?,?,?,?] {name}" for name in names)
    return parse(f"g (float[1,4,h,w] x) => ({outputs}) {{ {body} }}", opset, **constants)


def job(model, **options):
    return prepare(model, Options.parse(dry_run=True, **options))


def found(model, **options):
    return {s.name: s.sizes for s in job(model, **options).model.symbols}


def pyramid(join="Add(u, a)"):
    return parse(
        f"""g (float[1,2,h,w] x) => (float[1,?,?,?] y) {{
        a = Conv<strides=[2,2], pads=[1,1,1,1]>(x, k)
        b = MaxPool<kernel_shape=[2,2], strides=[2,2]>(a)
        c = Conv<strides=[2,2], pads=[1,1,1,1]>(b, k)  d = Resize(c, "", twice)  e = Add(d, b)
        u = Resize(e, "", twice)  y = {join} }}""",
        k=normal(2, 2, 3, 3),
        twice=floats(1, 1, 2, 2),
    )


@pytest.mark.parametrize("low", [32, 33])
def test_arithmetic_on_a_symbol_with_a_step_is_exact(low):
    symbol = Symbol("h", "x", 0, True, low, low + 320, step=32)
    sizes = np.array(symbol.sizes)
    for formula in (
        lambda h: h,
        lambda h: (h + 3) // 4 * 5,
        lambda h: h * h // 16 + h // 64,
        lambda h: h - 64 * (h // 64),
    ):
        size, want = formula(symbol.dim), formula(sizes)
        assert over(size, {symbol: sizes}).tolist() == want.tolist()
        assert [size.stored().value({"h": int(n)}) for n in sizes] == want.tolist()
        assert bounds(size) == (want.min(), want.max())
    assert (symbol.dim % 8, symbol.dim.stored().symbol) == (low % 8, "h")


@pytest.mark.parametrize("join", ["Add(u, a)", "Concat<axis=1>(u, a)"])
def test_the_sizes_that_a_model_can_run_are_found(join):
    sizes = found(pyramid(join), dims={"h": "1..100", "w": "30..50/2"})
    assert sizes == {"h": range(8, 97, 8), "w": range(32, 49, 8)}


def test_sizes_that_are_one_past_a_multiple_are_found():
    text = """g (float[1,1,n] x) => (float[1,2,?] y) {
        d = Conv<strides=[4], pads=[2,2]>(x, k)  u = ConvTranspose<strides=[4], pads=[2,2]>(d, k)
        y = Concat<axis=1>(u, x) }"""
    assert found(parse(text, k=normal(1, 1, 5)), dims="n=10..40") == {"n": range(13, 38, 4)}


def test_a_batch_that_the_exporter_wrote_into_a_reshape_is_pointed_out():
    model = parse("g (float[n,6] x) => (float[2,3] y) { y = Reshape(x, to) }", to=np.array([2, 3]))
    prepared = job(model, dims="n=1..8")
    assert prepared.model.spec("x").shape == (1, 6)
    assert "for n=1, since the shapes at node 'y' (Reshape)" in prepared.notes[0]
    with pytest.raises(collage.OptionError, match=r"cannot run at any size in n=2\.\.8.*'y'"):
        job(model, dims="n=2..8")


def test_other_sizes_that_can_run_go_to_the_engine():
    model, odd = pyramid(), {"x": normal(1, 2, 15, 16)}
    calls = [{"x": normal(1, 2, h, w)} for h, w in [(8, 40), (24, 16), (40, 8)]]
    module = on_kernels(model, calls, dims={"h": "5..40", "w": "5..40/8"}, inputs=odd)
    assert module.inputs[0].shape == (1, 2, "h", "w")
    with pytest.warns(UserWarning, match=r"h=15, but the module is for 8\.\.40/8"):
        assert_same(module.run(odd), expected(model, odd))


def test_unnamed_dimensions_take_ranges_and_are_shared_where_the_model_pairs_them():
    text = """g (float[?,4] a, float[?,4] b, float[?,4] c) => (float[?,4] y) {
        s = Mul(a, b)  y = Concat<axis=0>(s, c) }"""
    model = parse(text)
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_value = -1
    model.graph.input[1].type.tensor_type.shape.dim[0].dim_param = "?"
    calls = [{"a": normal(n, 4), "b": -normal(n, 4), "c": normal(5 - n, 4)} for n in range(1, 5)]
    shapes = {"a": "1..4x4", "b": [(1, 4), 4], "c": [range(1, 5), -1]}
    assert on_kernels(model, calls, input_shapes=shapes).ranges == {"a_0": (1, 4), "c_0": (1, 4)}


@pytest.mark.slow
def test_windows_whose_padding_follows_from_the_size():
    halving = "kernel_shape=[3,2], strides=[2,2]"
    lines = [
        f"MaxPool<{halving}, ceil_mode=1>(x)",
        f"AveragePool<{halving}, ceil_mode=1, pads=[1,1,1,1]>(x)",
        f"AveragePool<{halving}, ceil_mode=1, pads=[1,0,1,0], count_include_pad=1>(x)",
        f'MaxPool<{halving}, auto_pad="SAME_LOWER">(x)',
        'AveragePool<kernel_shape=[2,2], strides=[2,2], auto_pad="SAME_UPPER">(x)',
        'Conv<strides=[2,2], auto_pad="SAME_UPPER", group=4>(x, depthwise)',
        'Conv<strides=[2,2], auto_pad="SAME_UPPER">(x, point)',
    ]
    model = side_by_side(lines, 19, depthwise=normal(4, 1, 3, 3), point=normal(2, 4, 1, 1))
    calls = [{"x": normal(1, 4, h, w)} for h, w in itertools.product(range(3, 9), repeat=2)]
    on_kernels(model, calls, dims={"h": "3..8", "w": "3..8"})


def test_moving_elements_about():
    lines = [
        'Pad<mode="reflect">(x, pads)',
        'Pad<mode="edge">(x, pads)',
        "Tile(x, counts)",
        "SpaceToDepth<blocksize=2>(x)",
        "DepthToSpace<blocksize=2>(x)",
        'DepthToSpace<blocksize=2, mode="CRD">(x)',
    ]
    constants = {"pads": np.array([0, 0, 3, 1, 0, 0, 2, 0]), "counts": np.array([2, 1, 3, 1])}
    calls = [{"x": normal(1, 4, h, w)} for h, w in [(4, 2), (6, 10), (10, 4)]]
    on_kernels(side_by_side(lines, **constants), calls, dims={"h": "4..10", "w": "1..10"})


def resize(mode, coordinates, operands, more=""):
    return (
        f'Resize<mode="{mode}", coordinate_transformation_mode="{coordinates}"{more}>({operands})'
    )


@pytest.mark.slow
def test_resizing_at_every_size():
    to, by = 'x, "", "", size', 'x, "", scales'
    lines = [
        resize("nearest", "asymmetric", to, ', nearest_mode="floor"'),
        resize("nearest", "half_pixel", to),
        resize("nearest", "align_corners", to, ', nearest_mode="round_prefer_ceil"'),
        resize("nearest", "asymmetric", by, ', nearest_mode="ceil"'),
        resize("nearest", "half_pixel", 'x, "", whole'),
        resize("linear", "pytorch_half_pixel", by),
        resize("linear", "align_corners", 'x, "", whole'),
        resize("linear", "half_pixel", to),
        resize("cubic", "half_pixel", 'x, "", tall', ", exclude_outside=1"),
    ]
    scales = {"scales": floats(1, 1, 0.7, 1.5), "whole": floats(1, 1, 2, 3)}
    model = side_by_side(lines, size=np.array([1, 4, 14, 9]), tall=floats(1, 1, 2, 1), **scales)
    calls = [{"x": normal(1, 4, h, w)} for h in range(2, 61) for w in (62 - h, 9)]
    on_kernels(model, calls, dims={"h": "2..60", "w": "2..60"})


MASK = """g (float[1,2,h,w] x, int64[1,h,w] mask) => (float[1,2,?,?] y, float[1,1,?,?] places) {
    shape = Shape(x)  real = Cast<to=1>(shape)  sides = Slice(real, two, four)
    scaled = Mul(sides, factors)  down = Floor(scaled)  whole = Cast<to=7>(down)
    front = Slice(shape, zero, two)  size = Concat<axis=0>(front, whole)
    y = Resize<mode="linear">(x, "", "", size)
    m = Cast<to=1>(mask)  image = Unsqueeze(m, zero)  small = Shape<start=2>(y)
    like = Concat<axis=0>(ones, small)
    r = Resize<coordinate_transformation_mode="asymmetric", nearest_mode="floor">(
        image, "", "", like)
    rows = CumSum(r, axis)  last = Slice(rows, back, end, two)  safe = Add(last, tiny)
    places = Div(rows, safe) }"""


def test_a_size_from_floats_and_positions_from_a_mask():
    numbers = {"zero": [0], "two": [2], "four": [4], "ones": [1, 1], "axis": 2, "back": [-1]}
    constants = {name: np.array(value) for name, value in (numbers | {"end": [2**62]}).items()}
    model = parse(MASK, factors=floats(0.3, 1.25), tiny=floats(1e-3), **constants)
    calls = [
        {"x": normal(1, 2, h, 44 - h), "mask": (normal(1, h, 44 - h) < 1).astype(np.int64)}
        for h in range(4, 41)
    ]
    on_kernels(model, calls, dims={"h": "4..40", "w": "4..40"})


def test_a_size_that_no_formula_gives_is_left_to_be_found_at_run_time():
    text = """g (float[n] x) => (float[?] y) { s = Shape(x)  f = Cast<to=1>(s)  r = Sqrt(f)
        i = Cast<to=7>(r)  y = ConstantOfShape(i) }"""
    assert [symbol.given for symbol in job(parse(text), dims="n=1..99").model.symbols] == [
        True,
        False,
    ]


def test_pixels_become_tokens_and_pixels_again_with_no_copy():
    text = """g (float[n,8,h,6] x) => (y) {
        a = Conv(x, w)  line = Reshape(a, flat)  tokens = Transpose<perm=[0,2,1]>(line)
        mixed = MatMul(tokens, v)  back = Transpose<perm=[0,2,1]>(mixed)  b = Reshape(back, square)
        y = Conv(b, w) }"""
    shapes = {"flat": np.int64([0, 8, -1]), "square": np.int64([0, 8, -1, 6])}
    model = parse(text, w=normal(8, 8, 1, 1), v=normal(8, 8), **shapes)
    calls = [{"x": normal(n, 8, h, 6)} for n, h in ((2, 5), (1, 1), (3, 8))]
    module = without_engine(model, calls, "tvm-tiled", dims={"n": "1..3", "h": "1..8"})
    groups = module.report["groups"]
    for pattern in ("reshape_transpose", "transpose_reshape"):
        (group,) = (group for group in groups if group["pattern"] == pattern)
        assert any("channels_last" in each["layouts"] for each in (group, *group["alternatives"]))
        assert bool(group["calls"]) == ("channels_last" not in group["layouts"])
