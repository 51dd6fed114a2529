"""Operators that need no engine, each at sizes that it was not optimized on."""

import numpy as np
import pytest
from alone import RNG, F, noise, side_by_side, without_engine

import collage


def test_gathers_and_scatters():
    lines = [
        "a = GatherND(x, points)",
        "b = GatherElements<axis=1>(x, few)",
        'c = ScatterElements<axis=1, reduction="max">(x, few, b)',
        'd = ScatterND<reduction="add">(x, points, a)',
        "e = OneHot<axis=1>(points, depth, pair)",
        "f = ReverseSequence<batch_axis=0, time_axis=1>(x, lengths)",
        "g = TensorScatter(x, b, starts)",
        "h = Gather<axis=1>(x, ends)",
    ]
    inputs = (
        "float[2,n,3] x, int64[m,2] points, int32[2,2,3] few, int64[2] lengths, int64[2] starts"
    )
    model = side_by_side(inputs, lines, 24, depth=3, pair=F([-1, 5]), ends=[-2, 1])

    def call(n, m):
        places = {"points": RNG.integers([-2, -n], [2, n], (m, 2)), "starts": np.array([0, n - 2])}
        places |= {"few": RNG.integers(-n, n, (2, 2, 3), np.int32), "lengths": np.array([n, 1])}
        return {"x": noise(2, n, 3), **places}

    calls = [call(7, 5), call(2, 0), call(30, 9)]
    module = without_engine(model, calls, dims={"n": "2..30", "m": "0..9"})
    for name, wrong in [("points", 7), ("few", -8), ("lengths", 8), ("lengths", -1), ("starts", 6)]:
        with pytest.raises(collage.InputError, match="outside its table"):
            module.run(calls[0] | {name: np.full_like(calls[0][name], wrong)})


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["tvm", "tvm-tiled"])
def test_sampling(backend):
    forms = [("linear", "zeros", 0), ("nearest", "reflection", 1), ("cubic", "reflection", 0)]
    lines = [
        f'y{n} = GridSample<mode="{a}", padding_mode="{b}", align_corners={c}>(x, grid)'
        for n, (a, b, c) in enumerate([*forms, ("linear", "border", 1)])
    ]
    lines += ["tall = Unsqueeze(x, two)", "deep = GridSample(tall, points)"]
    lines += ["bent = DeformConv<pads=[1,1,1,1], offset_group=2>(x, w, offsets)"]
    inputs = (
        "float[1,18,h,5] x, float[1,h,3,2] grid, float[1,2,1,2,3] points, float[1,36,h,5] offsets"
    )
    model = side_by_side(inputs, lines, 22, two=[2], w=noise(4, 18, 3, 3))
    calls = [
        {"x": noise(1, 18, h, 5), "grid": 2 * noise(1, h, 3, 2), "points": noise(1, 2, 1, 2, 3)}
        | {"offsets": noise(1, 36, h, 5)}
        for h in (6, 2, 11)
    ]
    calls[-1]["grid"][0, :3, 0, 0] = np.nan, np.inf, -1e30
    without_engine(model, calls, backend, dims={"h": "2..11"})


@pytest.mark.slow
def test_fourier_transforms():
    lines = [
        "a = STFT(x, hop, short)",
        "b = STFT<onesided=0>(x, hop, long)",
        "c = DFT<onesided=1>(x, length)",
        "d = DFT<inverse=1, onesided=1>(c)",
        'e = DFT<inverse=1>(z, "", one)',
    ]
    windows = {"short": np.hanning(20).astype(F), "long": np.hanning(1024).astype(F)}
    inputs = "float[2,n,1] x, float[2,m,3,2] z"
    model = side_by_side(inputs, lines, hop=50, length=2048, one=1, **windows)
    calls = [
        {"x": noise(2, n, 1), "z": noise(2, m, 3, 2)} for n, m in ((1100, 9), (1024, 1), (1400, 32))
    ]
    without_engine(model, calls, dims={"n": "1024..1400", "m": "1..32"})


@pytest.mark.slow
def test_windows_and_resizing():
    lines = [
        'a = ConvTranspose<auto_pad="SAME_UPPER", strides=[2,3]>(x, w)',
        'b = ConvTranspose<auto_pad="SAME_LOWER", strides=[2,2]>(x, w)',
        "tops, c = MaxPool<kernel_shape=[1,2], strides=[1,2]>(x)",
        "d = MaxUnpool<kernel_shape=[1,2], strides=[1,2]>(tops, c)",
        'e = Resize<mode="cubic", antialias=1>(x, "", "", small)',
        'f = Resize<mode="linear", coordinate_transformation_mode="tf_crop_and_resize">'
        '(x, roi, "", small)',
        'g = Resize(x, "", grow)',
        'h = Pad<mode="wrap">(x, pads)',
        "i = Pad(x, crops)",
        "j, k = Split<axis=2, num_outputs=2>(x)",
        "t = Reshape(x, columns)",
        "tn = Shape<start=2>(t)",
        "ts = Add(tn, more)",
        "l = Col2Im(t, ts, block)",
    ]
    weights = {"w": noise(2, 3, 3, 4), "small": [1, 2, 3, 4], "grow": F([1, 1, 1.2, 1])}
    weights |= {"pads": [0, 0, 3, 0, 0, 0, 1, 2], "crops": [0, 0, -1, 2, 0, 0, 3, -1]}
    weights |= {"roi": F([0, 0, 0.2, -0.3, 1, 1, 0.9, 0.8]), "columns": [1, 2, -1]}
    model = side_by_side("float[1,2,n,6] x", lines, more=[1], block=[2], **weights)
    calls = [{"x": noise(1, 2, n, 6)} for n in (9, 5, 40)]
    without_engine(model, calls, dims={"n": "5..40"})


def test_products_and_rows():
    lines = [
        'a = Einsum<equation="bnk,bmk->bmn">(x, x)',
        'b = Einsum<equation="...k,kj,ij">(x, w, v)',
        'c = Einsum<equation="bnk->k">(x)',
        "d = Hardmax<axis=1>(x)",
        "e = LpNormalization<axis=1, p=1>(x)",
        "f = CumProd<reverse=1, exclusive=1>(x, one)",
        "g = Celu<alpha=2.0>(x)",
        "h = BitCast<to=6>(x)",
        "i = SoftmaxCrossEntropyLoss(x, labels)",
    ]
    inputs = "float[2,n,4] x, int64[2,4] labels"
    model = side_by_side(inputs, lines, 26, w=noise(4, 3), v=noise(5, 3), one=1)
    calls = [{"x": noise(2, n, 4), "labels": RNG.integers(n, size=(2, 4))} for n in (5, 1, 9)]
    without_engine(model, calls, dims={"n": "1..9"})


@pytest.mark.slow
def test_recurrent_layers_with_lengths_and_unusual_forms():
    both = 'hidden_size=5, direction="bidirectional"'
    lines = [
        f"a, b, c = LSTM<{both}>(x, w4, r4, b4, lengths, first, first)",
        f"d, e = GRU<{both}>(x, w3, r3, b3, lengths, first)",
        f'f, g, h = LSTM<{both}, clip=0.5, input_forget=1>(x, w4, r4, b4, lengths, first, "", b3h)',
        'i, j = GRU<hidden_size=5, activations=["HardSigmoid", "Softsign"], activation_alpha=[0.3],'
        " activation_beta=[0.4], linear_before_reset=1>(x, w, r)",
    ]
    weights = {
        "first": noise(2, 3, 5),
        "b3h": noise(2, 15),
        "w": noise(1, 15, 4),
        "r": noise(1, 15, 5),
    }
    for n in (3, 4):
        weights |= {
            f"w{n}": noise(2, 5 * n, 4),
            f"r{n}": noise(2, 5 * n, 5),
            f"b{n}": noise(2, 10 * n),
        }
    model = side_by_side("float[n,3,4] x, int32[3] lengths", lines, **weights)
    calls = [{"x": noise(n, 3, 4), "lengths": np.int32([n, 0, n // 2])} for n in (4, 1, 7)]
    module = without_engine(model, calls, "tvm-tiled,tvm", dims={"n": "1..7"})
    with pytest.raises(collage.InputError):
        module.run(calls[0] | {"lengths": np.int32([1, 5, 1])})
    calls[0]["x"][1, 0, 2] = np.nan  # ONNX Runtime loses it where there is a bias
    results = module.run(calls[0])
    for name in "ad":
        forwards = np.isnan(results[name][:, 0])
        assert forwards[1:, 0].all() and not forwards[0].any() and not forwards[:, 1:].any()
    assert module.stats["fallback_calls"] == 0
