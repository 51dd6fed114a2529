"""Sizes that depend on data, found by kernels."""

import numpy as np
import pytest
from alone import RNG, F, noise, side_by_side, without_engine
from models import assert_same, expected

import collage

BOTH = "tvm-tiled,tvm"


def test_nonzero_unique_and_top_k():
    lines = [
        "t = Greater(x, half)",
        "a = NonZero(t)",
        "b, c, d, e = Unique<sorted=0>(ids)",
        "f, g, h, i = Unique<axis=1>(ids)",
        "j = Compress<axis=1>(x, keep)",
        "k, l = TopK(x, count)",
        "m, n = TopK<axis=0, largest=0>(ids, one)",
    ]
    inputs = "float[2,w] x, int64[2,w] ids, bool[w] keep, int64[1] count"
    model = side_by_side(inputs, lines, half=F(0.5), one=[1])

    def call(width, count, scale=1):
        given = {"x": (noise(2, width) * scale).round(1), "ids": RNG.integers(-2, 2, (2, width))}
        return given | {"keep": RNG.random(width) < 0.5 * scale, "count": np.array([count])}

    calls = [call(90, 3), call(1, 1), call(300, 300), call(200, 20, 0), call(300, 7)]
    module = without_engine(model, calls, BOTH, dims={"w": "1..300"})
    (row := calls[-1]["x"][0])[[5, 250]] = np.nan  # where ONNX Runtime ranks it depends on its age
    results = module.run(calls[-1])
    assert results["l"][0].tolist() == [5, 250, *np.argsort(-row, kind="stable")[:5]]
    np.testing.assert_equal(results["k"][0], row[results["l"][0]])
    with pytest.raises(collage.InputError):
        module.run(call(4, 5))


@pytest.mark.slow
def test_sizes_that_are_computed():
    lines = [
        "a = Range(start, end, two)",
        "b = Range(low, high, delta)",
        "c = Slice(x, starts, ends)",
        "d = Slice(x, ends, starts, zero, back)",
        "e = Reshape(x, shape)",
        "t = Abs(ends)",
        "ts = Concat<axis=0>(t, one, one)",
        "f = Expand(x, ts)",
        "g = Add(c, d)",
        "h = Slice(x, back, lowest, zero, back)",
    ]
    inputs = "float[n,4] x, int64 start, int64 end, float high, int64[1] starts, int64[1] ends"
    weights = {"two": 2, "low": F(0.5), "delta": F(0.1), "zero": [0], "one": [1], "back": [-1]}
    model = side_by_side(inputs + ", int64[2] shape", lines, lowest=[-(2**63) + 1], **weights)

    def call(rows, start, end, shape):
        bounds = {"start": start, "end": end, "starts": [start], "ends": [end], "shape": shape}
        given = {name: np.array(value) for name, value in bounds.items()}
        return {"x": noise(rows, 4), "high": np.array(end, F), **given}

    calls = [call(6, 1, 4, [-1, 2]), call(9, -8, -2, [0, 4]), call(3, 2, 0, [4, 3])]
    without_engine(model, calls, BOTH, dims={"n": "1..9"})


@pytest.mark.slow
def test_a_detector_that_saw_no_box_is_checked_and_serves_a_crowd():
    lines = [
        "picks = NonMaxSuppression(boxes, scores, most, overlap, least)",
        "twhich = Gather<axis=1>(picks, two)",
        "towner = Gather<axis=1>(picks, zero)",
        "tflat = Reshape(boxes, rows)",
        "tkept = Gather(tflat, twhich)",
        "tcrops = RoiAlign<output_height=3, output_width=2>(image, tkept, towner)",
        "masks = Conv(tcrops, w)",
        'peaks = RoiAlign<mode="max", sampling_ratio=2, spatial_scale=0.5>(image, tkept, towner)',
        "centred = NonMaxSuppression<center_point_box=1>(boxes, scores, most, overlap)",
    ]
    weights = {"most": [30], "overlap": F([0.3]), "least": F([0.5]), "rows": [-1, 4]}
    inputs = "float[1,70,4] boxes, float[1,2,70] scores, float[1,20,9,8] image"
    model = side_by_side(inputs, lines, two=2, zero=0, w=noise(5, 20, 1, 1), **weights)
    calls = [
        {
            "boxes": np.sort(4 + 3 * noise(1, 70, 4)),
            "scores": noise(1, 2, 70) * n,
            "image": noise(1, 20, 9, 8),
        }
        for n in (0, 0.3, 9)
    ]
    module = without_engine(model, calls, BOTH)
    assert any("found nothing" in note for note in module.report["notes"])
    calls[-1]["boxes"][:] = np.inf
    with pytest.raises(collage.InputError, match="not finite"):
        module.run(calls[-1])


def test_a_size_that_a_kernel_cannot_take_goes_to_the_engine():
    lines = ["t = Greater(x, zero)", "tkept = Compress(x, t)", "y = ReduceMax(tkept)"]
    model = side_by_side("float[5] x", lines, zero=F(0))
    module = without_engine(model, [{"x": F([1, -1, 3, 0, 2])}], BOTH)
    with pytest.warns(UserWarning):
        assert_same(module.run(none := {"x": -np.ones(5, F)}), expected(model, none))
    assert module.stats["fallback_calls"] == 1


def test_a_wave_of_any_length_is_sampled_down_and_up_again():
    """As in a vocoder. Two found sizes that cannot be 1 must be the same, to be added."""
    lines = [
        "tframes = Range(zero, n, one)",
        "tsteps = Cast<to=1>(tframes)",
        "twave = Tile(tsteps, long)",
        "tfew = Resize(twave, , down)",
        "tagain = Resize(tfew, , up)",
        "y = Add(twave, tagain)",
        "tother = Range(zero, m, one)",
        "tfloats = Cast<to=1>(tother)",
        "tthrice = Tile(tfloats, three)",
        "z = Add(tthrice, twave)",
    ]
    weights = {"zero": 0, "one": 1, "long": [600], "three": [3]}
    model = side_by_side("int64 n, int64 m", lines, down=F([1 / 300]), up=F([300]), **weights)
    calls = [{"n": np.array(n), "m": np.array(200 * n)} for n in (5, 1, 77)]
    without_engine(model, calls, BOTH)


def test_many_broadcasts_of_found_sizes_do_not_stall():
    lines = ["t0 = Compress(x, keep)"]
    for n in range(1, 9):
        lines += [f"tk{n} = Greater(x, c{n})", f"tx{n} = Compress(x, tk{n})"]
        lines += [f"{'t' * (n < 8) or 'y'}{n} = Add(t{n - 1}, tx{n})"]
    limits = {f"c{n}": F(-9 - n) for n in range(1, 9)}
    model = side_by_side("float[5] x, bool[5] keep", lines, **limits)
    calls = [{"x": noise(5), "keep": np.arange(5) < count} for count in (5, 1)]
    module = collage.optimize(model, inputs=calls[0], backends="tvm,onnxruntime")
    for call in calls:
        assert_same(module.run(call), expected(model, call))
